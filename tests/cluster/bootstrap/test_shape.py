"""What a machine offers, and how it is divided among nodes."""

import os

import pytest

from matrix.cluster.bootstrap.shape import Allotment, Shape, Triples
from matrix.daemon import machine as module
from matrix.daemon import topology
from matrix.daemon.machine import survey
from matrix.launcher.process.gpus import VARIABLES, visible_gpus
from matrix.model.errors import InputError
from matrix.model.resources import CORES, GPUS, MEMORY

CPUS = (2, 3, 4, 5, 10, 11, 12, 13)


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(module, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(CPUS))
    monkeypatch.setattr(topology, "ROOT", tmp_path)
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")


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


@pytest.mark.slow
def test_tasks_see_the_gpus_that_the_node_was_given(matrix):
    matrix.env["CUDA_VISIBLE_DEVICES"] = "GPU-aa,GPU-bb"
    matrix("up", "--cores", 1)
    matrix.env["CUDA_VISIBLE_DEVICES"] = "0"
    seen = matrix("run", "--gpus", 2, "printenv", "CUDA_VISIBLE_DEVICES").stdout
    assert seen == "GPU-aa,GPU-bb\n"


VERSION_2 = {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}
VERSION_2 |= {"job/memory.max": "max", "job/step/memory.max": "1048576"}
VERSION_1 = {"cpu,cpuacct/job/cpu.cfs_quota_us": "150000", "cpu,cpuacct/cpu.cfs_quota_us": "-1"}
VERSION_1 |= {f"cpu,cpuacct/{group}cpu.cfs_period_us": "100000" for group in ("", "job/")}
VERSION_1 |= {"memory/job/memory.limit_in_bytes": "1048576"}


@pytest.mark.parametrize(
    ("membership", "files"),
    [("0::/job/step", VERSION_2), ("2:memory:/job\n1:cpu,cpuacct:/job\n0::/", VERSION_1)],
)
def test_a_node_has_what_its_cgroup_allows(monkeypatch, tmp_path, membership, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(192)))
    monkeypatch.setattr(module, "MEMBERSHIP", tmp_path / "membership")
    module.MEMBERSHIP.write_text(membership + "\n")
    for name, text in files.items():
        (module.CGROUPS / name).parent.mkdir(parents=True, exist_ok=True)
        (module.CGROUPS / name).write_text(text + "\n")
    [node] = Shape().divide()
    assert (node.capacity[CORES], node.capacity[MEMORY], node.cpu_ids) == (2, 1 << 20, ())


@pytest.mark.parametrize(("cores", "pinned"), [(8, CPUS), (3, ())])
def test_an_allotment_bounds_a_node_which_pins_only_if_it_is_confined(cores, pinned):
    [node] = Shape().divide(machine=Allotment(cores, 1 << 20, gpus=1).limit(survey()))
    assert node.capacity.counts == {CORES: cores, MEMORY: 1 << 20, GPUS: 1}
    assert node.cpu_ids == pinned


def test_a_process_that_is_confined_to_part_of_an_allotment_has_only_that_part():
    assert Allotment(64).limit(survey()).cores == len(CPUS)


def test_triples_give_each_process_its_own_cores_and_an_equal_part_of_the_memory():
    triples = Triples(2, 2, 2)
    nodes = Shape(nodes=2, memory_bytes=1000, triples=triples).divide()
    assert [node.cpu_ids for node in nodes] == [CPUS[:4], CPUS[4:]]
    assert (triples.process(nodes).cpus, triples.process(nodes).memory_bytes) == (2, 500)
    with pytest.raises(InputError, match=r"needs 9 cores .* which has 8"):
        Shape(triples=Triples(1, 3, 3)).divide()
