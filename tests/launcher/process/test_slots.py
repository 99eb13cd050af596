import os

import pytest

from tests.launcher.harness import pattern, variables

CPUS = sorted(os.sched_getaffinity(0))


def test_a_task_is_pinned_to_its_slot_and_the_launcher_is_not(daemon):
    job = daemon.define("grep", "Cpus_allowed_list", "/proc/self/status")
    for cpu in (CPUS[0], CPUS[-1]):
        outcome = daemon.end(daemon.slot(job, 1, cpu_ids=(cpu,))).outcome
        assert outcome.stdout.split()[1] == b"%d" % cpu
    assert daemon.launcher.cpu_affinity() == CPUS


def test_a_cpu_that_the_node_has_lost_fails_the_launch(daemon):
    outcome = daemon.end(daemon.slot(daemon.define("true"), 1, cpu_ids=(100_000,))).outcome
    assert outcome.reason == "launch"
    assert b"cannot run on the CPUs '100000'" in outcome.stderr


def test_each_task_is_told_the_cores_and_gpus_of_its_own_slot(start_daemon):
    daemon = start_daemon(prelude="export CUDA_VISIBLE_DEVICES=4,5,GPU-f3")
    job = daemon.define("echo $MATRIX_CPUS $OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES")
    slots = [(2, ("5", "GPU-f3")), (2, ("4",)), (3, ())]
    attempts = [daemon.slot(job, cores, gpu_ids=gpus) for cores, gpus in slots]
    assert [daemon.end(attempt).outcome.stdout for attempt in attempts] == [
        b"2 2 5,GPU-f3\n",
        b"2 2 4\n",
        b"3 3 4,5,GPU-f3\n",
    ]


@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
def test_gpus_are_named_as_the_node_names_them_whatever_the_job_says(start_daemon, name):
    daemon = start_daemon(prelude=f"unset {{CUDA,ROCR}}_VISIBLE_DEVICES; export {name}=2,3")
    job = daemon.define("env", "-0", env={name.encode(): pattern("0")})
    seen = variables(daemon.end(daemon.slot(job, 1, gpu_ids=("3",))).outcome)
    assert {k: v for k, v in seen.items() if k.startswith((b"CUDA", b"ROCR"))} == {
        name.encode(): b"3"
    }


def test_a_task_is_confined_to_its_gpu_by_every_variable_that_slurm_sets(start_daemon):
    names = ["CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"]
    settings = " ".join(f"{name}=4,5" for name in [*names, "ROCR_VISIBLE_DEVICES"])
    daemon = start_daemon(prelude=f"export {settings}")
    seen = variables(daemon.end(daemon.slot(daemon.define("env", "-0"), 1, gpu_ids=("5",))).outcome)
    assert {
        name.decode(): value
        for name, value in seen.items()
        if f"{name.decode()}=4,5" in settings.split()
    } == dict.fromkeys(names, b"5")
