import os

import pytest

from matrix.cluster.machine import Shape
from matrix.daemon import machine as module
from matrix.daemon.machine import visible_gpus
from matrix.model.errors import InputError
from matrix.model.resources import CORES, GPUS, MEMORY

CPUS = (2, 3, 4, 5, 10, 11, 12, 13)


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(module, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(CPUS))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.delenv("ROCR_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("setting", "gpus"),
    [
        ("4,5,6,7", ["4", "5", "6", "7"]),
        ("1, 0", ["1", "0"]),
        ("GPU-8932f937,MIG-GPU-12ab/1/0", ["GPU-8932f937", "MIG-GPU-12ab/1/0"]),
        ("0,2,-1,1", ["0", "2"]),
        ("3,3", ["3"]),
        ("NoDevFiles", []),
        ("-1", []),
        ("", []),
    ],
)
def test_gpu_visibility_is_read_as_cuda_reads_it(monkeypatch, setting, gpus):
    assert visible_gpus(setting) == gpus
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    [node] = Shape().divide()
    assert (list(node.gpu_ids), node.capacity[GPUS]) == (gpus, len(gpus))


def test_rocm_visibility_counts_too(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,3")
    assert Shape().divide()[0].gpu_ids == ("2", "3")


def test_more_gpus_than_are_visible_are_refused():
    with pytest.raises(InputError, match=r"asks for 6 GPUs .* CUDA_VISIBLE_DEVICES leaves 4"):
        Shape(nodes=2, gpus=3).divide()


def test_nodes_get_equal_parts_that_do_not_overlap():
    [whole] = Shape().divide()
    nodes = Shape(nodes=3).divide()
    assert whole.cpu_ids == CPUS
    assert [node.cpu_ids for node in nodes] == [(2, 3), (4, 5), (10, 11)]
    assert [node.gpu_ids for node in nodes] == [("4",), ("5",), ("6",)]
    assert {node.capacity[MEMORY] for node in nodes} == {whole.capacity[MEMORY] // 3}


@pytest.mark.parametrize(
    ("shape", "cores"),
    [(Shape(nodes=2, cores=5), 5), (Shape(nodes=9), 1), (Shape(nodes=2, pin=False), 4)],
)
def test_tasks_are_pinned_only_to_cores_of_their_own(shape, cores):
    assert {(node.capacity[CORES], node.cpu_ids) for node in shape.divide()} == {(cores, ())}


def test_a_node_that_joins_gets_what_its_neighbours_have_left():
    beside = Shape(cores=6, gpus=1).divide()
    [node] = Shape().divide(beside)
    assert (node.capacity[CORES], node.cpu_ids, node.gpu_ids) == (2, (12, 13), ("5", "6", "7"))
    [extra] = Shape().divide([*beside, node])
    assert (extra.capacity[CORES], extra.cpu_ids, extra.gpu_ids) == (1, (), ())


def test_tasks_see_the_gpus_that_the_node_was_given(matrix):
    matrix.env["CUDA_VISIBLE_DEVICES"] = "GPU-aa,GPU-bb"
    matrix("up", "--cores", 1)
    matrix.env["CUDA_VISIBLE_DEVICES"] = "0"
    seen = matrix("run", "--gpus", 2, "printenv", "CUDA_VISIBLE_DEVICES").stdout
    assert seen == "GPU-aa,GPU-bb\n"
