"""Resources as users of Snakemake's Slurm plugin write them."""

import sys

import pytest

from matrix.integrations.snakemake_resources import ignored, options_for, priority_for

MIB = 1 << 20


def ranks(count, **more):
    return {"ranks": count, "launch": "once", **more}


@pytest.mark.parametrize(
    ("resources", "options"),
    [
        ({"tasks": 1, "nodes": 1, "gpu": 0, "downloads": 3}, {}),
        ({"cpus_per_task": 5}, {"cpus": 5}),
        ({"cpus_per_task": -1}, {}),
        ({"runtime": 90}, {"timeout": 5400}),
        ({"mem_mb": 100}, {"mem": 108 * MIB}),
        ({"mem_mb": 9, "mem_mb_per_cpu": 100}, {"mem": 208 * MIB}),
        ({"gpu": 2}, {"gpus": 2}),
        ({"gpus": "2"}, {"gpus": 2}),
        ({"gpu": "0.25"}, {"gpus": 0.25}),
        ({"gpu_model": "a100"}, {"gpus": 1}),
        ({"gpu": 2, "cpus_per_gpu": 3}, {"gpus": 2, "cpus": 6}),
        ({"gres": "gpu:a100:2,licence"}, {"gpus": 2, "resource": {"licence": 1}}),
        ({"mpi": "srun"}, ranks(1)),
        ({"mpi": "srun", "tasks": 4, "mem_mb": 400}, ranks(4, mem=102 * MIB)),
        ({"tasks": 4, "nodes": 2, "mem_mb": 400}, ranks(4, ranks_per_node=2, mem=204 * MIB)),
        ({"tasks": 4, "mem_mb_per_cpu": 100}, ranks(4, mem=202 * MIB)),
        ({"tasks": 4, "nodes": 2, "gpu": 4}, ranks(4, ranks_per_node=2, gpus=2)),
        ({"tasks": 4, "nodes": 2, "gres": "gpu:4"}, ranks(4, ranks_per_node=2, gpus=4)),
        ({"tasks_per_node": 3, "nodes": 2}, ranks(6, ranks_per_node=3)),
        ({"tasks_per_gpu": 3, "gpu": 2}, ranks(6, gpus=2)),
        ({"nodes": 3}, ranks(3, ranks_per_node=1)),
    ],
)
def test_resources_become_options(resources, options):
    assert options_for(resources, threads=2, overhead_bytes=8 * MIB) == {"cpus": 2} | options


def test_a_rule_of_no_threads_takes_a_core():
    assert options_for({}, threads=0, overhead_bytes=0) == {"cpus": 1}


@pytest.mark.parametrize(
    ("name", "value"),
    [("gpu", "a100:2"), ("gpu", "1.5"), ("gpus", "inf"), ("tasks", "many"), ("gres", "disk:2G")],
)
def test_a_value_that_means_nothing_here_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*{value}"):
        options_for({name: value}, threads=1, overhead_bytes=0)


def test_what_chooses_among_nodes_is_named_as_ignored():
    resources = {"slurm_partition": "a", "qos": "b", "gres": "gpu:a100:1", "mem_mb": 1, "own": 1}
    assert ignored(resources) == {"slurm_partition", "qos", "the model in gres"}


def test_priorities_keep_their_order_within_what_a_task_takes():
    given = (-5, 0, 1.2, 100, 101, 123_456, sys.maxsize)
    assert list(map(priority_for, given)) == [-5, 0, 1, 100, 101, 123_000, 10**9]
