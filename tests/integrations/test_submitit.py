"""submitit's jobs on real daemons."""

# ruff: noqa: E402

import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

submitit = pytest.importorskip("submitit")

from submitit.core.utils import (
    FailedJobError,
    FailedSubmissionError,
    JobPaths,
    UncompletedJobError,
)
from submitit.helpers import CommandFunction, DelayedSubmission, as_completed

from matrix.integrations.submitit import MatrixJob, files
from matrix.integrations.submitit.parameters import Parameters
from tests.conftest import PATIENCE_S, shared_cluster, until
from tests.deploy.beds import write_program
from tests.faults.support import is_dead, kill_nodes, lines
from tests.integrations.submitit_calls import (
    Collective,
    Resumable,
    await_file,
    gated,
    note,
    rank,
)

slow = pytest.mark.slow
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    yield from shared_cluster(tmp_path_factory, "--local-nodes", 2, "--cores", 4, "--gpus", 2)


def executor_on(matrix, folder, max_num_timeout=3, **parameters):
    executor = submitit.AutoExecutor(
        folder, cluster="matrix", matrix_dir=matrix.dir, matrix_max_num_timeout=max_num_timeout
    )
    executor.update_parameters(**parameters)
    return executor


@pytest.fixture
def executor(cluster, tmp_path):
    return executor_on(cluster, tmp_path / "logs")


def start_python(matrix, source, **options):
    options = {"cwd": matrix.cwd, "env": matrix.env | {"PYTHONPATH": str(ROOT)}, **options}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", source], text=True, **pipes, **options)


def python(matrix, source, **options):
    process = start_python(matrix, source, **options)
    printed, said = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 0, said
    assert "Traceback" not in said
    return printed


def await_starts(place, count):
    until(lambda: len(lines(place / "starts")) >= count, f"{count} starts")
    return [line.split() for line in lines(place / "starts")]


def recorded(matrix, job):
    """MATRIX's tasks of the job's array, once they have ended."""
    id = job.get_info()["MatrixJob"]
    matrix("wait", id, status=None)
    return matrix.json("tasks", id)


def place_in(tmp_path, name):
    (tmp_path / name).mkdir()
    return tmp_path / name


@pytest.mark.parametrize("choice", ["local", "slurm"])
def test_installing_matrix_changes_neither_the_choice_nor_who_gets_a_parameter(matrix, choice):
    write_program(matrix.cwd / "slurm/srun", "exit 1")
    source = """
import json, sys, warnings, submitit
warnings.simplefilter("ignore")
executor = submitit.AutoExecutor("logs")
executor.update_parameters(array_parallelism=2, setup=["true"], matrix_retries=1)
loaded = [name for name in sys.modules if name.startswith(("matrix.", "zht", "zmq"))]
print(json.dumps([executor.cluster, executor.parameters, loaded]))
"""
    in_task = {"MATRIX_DIR": str(matrix.dir), "MATRIX_JOB": "1", "MATRIX_TASK": "1"}
    printed = python(matrix, source, env={"PATH": str(matrix.cwd / choice), **in_task})
    chosen, parameters, loaded = json.loads(printed)
    expected = {"local": {"setup": ["true"]}, "slurm": {"array_parallelism": 2}}
    assert (chosen, parameters) == (choice, expected[choice])
    assert all(name.startswith("matrix.integrations") for name in loaded)
    assert not matrix.dir.exists()


def test_importing_matrix_imports_no_submitit(matrix):
    assert python(matrix, "import sys, matrix; print('submitit' in sys.modules)") == "False\n"


def test_parameters_become_options():
    given = {"name": "fit", "timeout_min": 2, "mem_gb": 6, "nodes": 2, "tasks_per_node": 3}
    given |= {"cpus_per_task": 4, "gpus_per_node": 0.5, "array_parallelism": 7, "retries": 1}
    assert Parameters.checked(given).options([DelayedSubmission(Resumable(None))], 3) == {
        "name": "fit",
        "kind": "Resumable",
        "timeout": 120,
        "mem": 2 * 2**30,
        "cpus": 4,
        "ranks": 6,
        "ranks_per_node": 3,
        "launch": "rank",
        "gpus": 0.5,
        "jobs": 7,
        "retries": 4,
        "restartable": True,
        "grace": 45,
        "queue": False,
    }
    calls = map(DelayedSubmission, [partial(pow, 2), CommandFunction(["/bin/echo"]), pow])
    assert Parameters.checked({"timeout_min": 1}).options(list(calls), 3) == {
        "kind": "echo+pow",
        "timeout": 60,
        "mem": 0,
        "cpus": 1,
        "gpus": 0,
        "retries": 0,
        "restartable": False,
        "queue": False,
    }


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"nodes": 0}, ValueError, "nodes must be a whole number from 1"),
        ({"mem_gb": -1}, ValueError, "mem_gb must be a number from 0"),
        ({"matrix_setup": "module load x"}, ValueError, "setup must be a list of lines"),
        ({"matrix_queue": "no"}, ValueError, "queue must be True or False"),
        ({"matrix_partition": "short"}, NameError, "Valid arguments: 'array_parallelism', "),
    ],
)
def test_a_bad_parameter_is_refused_at_once(matrix, given, error, message):
    with pytest.raises(error, match=message):
        executor_on(matrix, matrix.cwd, **given)


def test_with_no_cluster_the_error_says_what_to_type_and_no_file_is_left(matrix):
    with pytest.raises(FailedSubmissionError, match=r"matrix up.*matrix_queue=True.*alloc add"):
        executor_on(matrix, matrix.cwd / "logs/%j").map_array(abs, [1, 2])
    assert not list((matrix.cwd / "logs").iterdir())
    with pytest.raises(ValueError, match="no job 1 was submitted"):
        MatrixJob(matrix.cwd / "logs", "1")


def test_results_of_different_attempts_are_not_final(tmp_path):
    ranks = [JobPaths(tmp_path, "1", number) for number in range(2)]
    files.replace_pickle(ranks[0].result_pickle, ("error", "success"), b"1:4000")
    assert files.final_outcome(ranks) is None
    for number, expected in ((1, None), (0, "success")):
        files.replace_pickle(ranks[number].result_pickle, ("success", "error"), b"2" * 16)
        assert files.final_outcome(ranks) == expected


@slow
def test_the_example_of_the_manual_is_one_job_of_the_functions_kind(cluster):
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/submitit.md").read_text(), re.S)
    assert python(cluster, source) == source.rpartition("# ")[2]
    cluster("wait", "last")
    assert [task["kind"] for task in cluster.json("tasks", "last")] == ["pow"] * 3


@slow
def test_a_batch_keeps_to_its_parallelism_and_its_elements_end_one_by_one(executor, tmp_path):
    executor.update_parameters(matrix_array_parallelism=1, matrix_setup=["export WORD=ready"])
    with executor.batch():
        jobs = [executor.submit(gated, tmp_path) for _ in range(3)]
    [[pid]] = await_starts(tmp_path, 1)
    until(lambda: sorted(job.state for job in jobs) == ["PENDING", "PENDING", "RUNNING"])
    [running] = [job for job in jobs if job.state == "RUNNING"]
    process = psutil.Process(int(pid))
    running.cancel()
    assert is_dead(process)
    assert [job.done() for job in jobs] == [job is running for job in jobs]
    with pytest.raises(UncompletedJobError, match="state: CANCELLED"):
        running.result()
    (tmp_path / "open").touch()
    ended = as_completed(jobs, PATIENCE_S, poll_frequency=0.05)
    assert [job.result() for job in ended if job is not running] == ["passed"] * 2
    assert executor.submit(CommandFunction(["printenv", "WORD"])).result() == "ready"


@slow
def test_the_states_of_many_jobs_take_one_call(executor, tmp_path):
    executor.update_parameters(cpus_per_task=4)
    jobs = [executor.submit(gated, tmp_path) for _ in range(20)]
    calls = jobs[0].watcher.num_calls
    jobs[0].get_info()
    assert {job.get_info("cache")["State"] for job in jobs} <= {"PENDING", "RUNNING"}
    assert jobs[0].watcher.num_calls == calls + 1
    for job in reversed(jobs):
        job.cancel()
    assert {job.state for job in jobs} == {"CANCELLED"}


@slow
def test_each_rank_knows_its_place_and_exports_one_of_its_own_gpus(cluster, tmp_path):
    def describe():
        env, given = submitit.JobEnvironment(), os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        submitit.helpers.TorchDistributedEnvironment().export()
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
        *numbers, gpu = (os.environ[name] for name in names)
        print("rank", env.global_rank)
        master = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        shared = env.cluster, env.job_id, env.array_task_id, len(env.hostnames), master
        return [env.node, *map(int, numbers), given.index(gpu)], shared

    executor = executor_on(cluster, tmp_path / "%A/%a", nodes=2, tasks_per_node=2, gpus_per_node=2)
    _, job = jobs = executor.submit_array([describe] * 2)
    places, shared = zip(*job.results(), strict=True)
    assert list(places) == [[n // 2, n, 4, n % 2, 2, n % 2] for n in range(4)]
    [(*ours, _)] = set(shared)
    assert ours == ["matrix", job.job_id, "1", 2]
    assert "rank 3\n" in job.task(3).stdout()
    assert "rank 0\n" not in job.task(3).stdout()
    assert MatrixJob(executor.folder, jobs[0].job_id).results()[3][0] == places[3]
    for wrong in (job.job_id[:-2], f"{job.job_id[:-2]}_2"):
        with pytest.raises(ValueError, match=f"no job {wrong} was submitted"):
            MatrixJob(job.paths.folder, wrong)


@slow
def test_shares_pack_and_torchs_helper_never_names_another_jobs_gpu(executor, tmp_path):
    def use_gpu():
        submitit.helpers.TorchDistributedEnvironment().export()
        note(tmp_path / "gpus", f"{os.environ['MATRIX_NODE']} {os.environ['CUDA_VISIBLE_DEVICES']}")
        gated(tmp_path)

    executor.update_parameters(matrix_gpus_per_node=0.5)
    jobs = executor.submit_array([use_gpu] * 8)
    await_starts(tmp_path, 8)
    (tmp_path / "open").touch()
    assert [job.exception() for job in jobs] == [None] * 8
    assert sorted(lines(tmp_path / "gpus")) == sorted(["n0 0", "n0 1", "n1 2", "n1 3"] * 2)


@slow
def test_a_task_that_a_job_submits_is_not_in_submitits_environment(executor):
    ask = [sys.executable, "-c", "import submitit; print(submitit.JobEnvironment().cluster)"]
    assert executor.submit(CommandFunction(ask)).result() == "matrix"
    job = executor.submit(CommandFunction([sys.executable, "-m", "matrix", "run", *ask]))
    assert "Could not figure out which environment" in str(job.exception())


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_exception_is_not_retried_and_stops_the_other_ranks(cluster, executor, tmp_path, ranks):
    class Failing(Resumable):
        def __call__(self):
            note(tmp_path / "starts", rank())
            (tmp_path / f"started{rank()}").touch()
            await_file(tmp_path / ("started0" if rank() == ranks - 1 else "never"))
            raise KeyError("on purpose")

    executor.update_parameters(timeout_min=10, tasks_per_node=ranks)
    job = executor.submit(Failing(tmp_path))
    with pytest.raises(FailedJobError, match="KeyError: 'on purpose'"):
        job.results()
    assert [task["state"] for task in recorded(cluster, job)] == [job.state.lower()] == ["failed"]
    assert len(lines(tmp_path / "starts")) == ranks
    assert not (tmp_path / "checkpoints").exists()


@slow
def test_a_crash_is_retried_only_if_asked_and_is_explained(executor, tmp_path):
    def crash_once(marker):
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return "again"

    failed = executor.submit(crash_once, tmp_path / "first")
    executor.update_parameters(matrix_retries=1)
    assert executor.submit(crash_once, tmp_path / "second").result() == "again"
    with pytest.raises(UncompletedJobError, match=r"(?s)state: FAILED.*matrix explain"):
        failed.result()


@slow
def test_a_job_is_held_to_its_memory(executor, tmp_path):
    executor.update_parameters(mem_gb=0.05)
    job = executor.submit(lambda: (b"x" * 10**8, gated(tmp_path)))
    assert isinstance(job.exception(), UncompletedJobError)
    assert job.state == "OUT_OF_MEMORY"


@slow
def test_only_a_checkpointable_is_requeued_at_its_time_limit_and_only_so_often(cluster, tmp_path):
    executor = executor_on(cluster, tmp_path / "logs", 1, matrix_timeout_min=0.15)
    endless, plain, ranks = (place_in(tmp_path, name) for name in ("endless", "plain", "ranks"))
    jobs = executor.submit_array([Resumable(endless), partial(gated, plain)])
    executor.update_parameters(nodes=2)
    collective = executor.submit(Collective(ranks))
    await_starts(ranks, 4)
    (ranks / "open").touch()
    assert collective.results() == [1, 1]
    assert lines(ranks / "checkpoints") == ["0"]
    assert "timed-out too many times" in str(jobs[0].exception())
    assert "timed-out and not checkpointable" in str(jobs[1].exception())
    assert [task["state"] for task in recorded(cluster, jobs[0])] == ["failed"] * 2
    assert [start[0] for start in await_starts(endless, 2)] == ["0", "1"]
    assert len(lines(plain / "starts")) == 1


@slow
def test_a_cancel_never_requeues(cluster, executor, tmp_path):
    executor.update_parameters(timeout_min=10, nodes=2, matrix_grace_s=10 * PATIENCE_S)
    job = executor.submit(Collective(tmp_path))
    await_starts(tmp_path, 2)
    job.cancel()
    assert (job.state, job.done()) == ("CANCELLED", True)
    assert [task["state"] for task in recorded(cluster, job)] == ["cancelled"]
    assert len(lines(tmp_path / "starts")) == 2


@slow
def test_a_forked_child_dies_of_sigterm_and_does_not_checkpoint(executor, tmp_path):
    class Forking(Resumable):
        def __call__(self):
            if not (child := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert executor.submit(Forking(tmp_path)).result() == -signal.SIGTERM
    assert not (tmp_path / "checkpoints").exists()


@slow
def test_jobs_go_on_in_the_next_cluster_and_a_torn_checkpoint_costs_no_earlier_one(matrix):
    class Fatal:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    class Torn(Resumable):
        def checkpoint(self):
            if self.checkpoints:
                self.state = [bytes(1 << 20), Fatal()]
            return super().checkpoint()

    torn, plain, command = (place_in(matrix.cwd, name) for name in ("torn", "plain", "command"))
    waiting = f"echo >> {command}/starts; until [ -e {command}/open ]; do sleep 0.05; done"
    executor = executor_on(matrix, matrix.cwd / "logs", 0, timeout_min=10, matrix_queue=True)
    calls = [Torn(torn), partial(gated, plain), CommandFunction(["bash", "-c", waiting])]
    jobs = executor.submit_array(calls)
    for count in (1, 2):
        worker = matrix.start("work", "--cores", 3)
        for place in (torn, plain, command):
            await_starts(place, count)
        worker.terminate()
        assert worker.wait(PATIENCE_S) == 4
        assert not any(job.done(force_check=True) for job in jobs)
    assert len(list(executor.folder.glob("*.partial"))) == 1
    for place in (torn, plain, command):
        (place / "open").touch()
    matrix("work", "--cores", 3, "--idle", "1s")
    assert [job.result() for job in jobs] == [1, "passed", ""]
    assert not list(executor.folder.glob("*.partial"))


@slow
def test_a_lost_node_fails_nothing_even_if_a_surviving_rank_raises(matrix):
    class Connected(Resumable):
        """As in a collective operation, rank 0 fails when rank 1 dies."""

        def __call__(self):
            if rank() or (self.place / "open").exists():
                return super().__call__()
            note(self.place / "starts", f"0 0 {os.environ['MATRIX_NODE']}")
            await_file(self.place / "open")
            raise ConnectionResetError

    matrix("up", "--local-nodes", 3, "--cores", 4)
    plain, ranks = place_in(matrix.cwd, "plain"), place_in(matrix.cwd, "ranks")
    job = executor_on(matrix, matrix.cwd / "logs", nodes=2).submit(Connected(ranks))
    [victim] = [node for _, number, node in await_starts(ranks, 2) if number == "1"]
    jobs = executor_on(matrix, matrix.cwd / "logs", cpus_per_task=3).map_array(gated, [plain] * 3)
    await_starts(plain, 3)
    kill_nodes(matrix, [victim])
    for place in (ranks, plain):
        (place / "open").touch()
    assert job.results() == [0, 0]
    assert [one.result() for one in jobs] == ["passed"] * 3
    assert len(lines(plain / "starts")) == 4


@slow
def test_another_process_picks_jobs_up_from_anywhere_with_the_cluster_up_or_down(matrix):
    matrix("up")
    submit = """
import pathlib, pickle, submitit
from tests.integrations.submitit_calls import gated
job = submitit.AutoExecutor("logs/%j", cluster="matrix").submit(gated, pathlib.Path.cwd())
pathlib.Path("job.pkl").write_bytes(pickle.dumps(job))
print(job.job_id, end="")
"""
    job_id = python(matrix, submit)
    job = pickle.loads((matrix.cwd / "job.pkl").read_bytes())
    until(lambda: job.state == "RUNNING")
    matrix("down")
    show = f"""
from matrix.integrations.submitit import MatrixJob
job = MatrixJob({str(matrix.cwd / "logs" / job_id)!r}, {job_id})
print(job.state, job.done() and job.result())
"""
    elsewhere = place_in(matrix.cwd, "elsewhere")
    assert python(matrix, show, cwd=elsewhere) == "PENDING False\n"
    waiter = start_python(matrix, f"{show}job.wait()", cwd=elsewhere)
    assert re.search("still waiting.*no cluster is up. `matrix up`", waiter.stderr.readline())
    (matrix.cwd / "open").touch()
    matrix("up")
    waiter.communicate(timeout=PATIENCE_S)
    assert job.result() == "passed"
    matrix("down")
    assert python(matrix, show, cwd=elsewhere) == "COMPLETED passed\n"


@slow
def test_a_job_of_a_deleted_directory_is_never_taken_for_the_new_one_with_its_id(matrix):
    matrix("up", "--cores", 2)
    executor = executor_on(matrix, matrix.cwd / "logs")
    finished = executor.submit(str, "old")
    assert finished.result() == "old"
    unfinished = executor.submit(await_file, matrix.cwd / "never")
    matrix("down")
    shutil.rmtree(matrix.dir)
    matrix("up", "--cores", 2)
    new = [executor.submit(gated, matrix.cwd) for _ in range(2)]
    unfinished.cancel()
    assert [job.get_info()["MatrixJob"] for job in (finished, unfinished, *new)] == list("1212")
    assert not any(job.done(force_check=True) for job in new)
    assert "no longer has this job" in str(unfinished.exception())
    (matrix.cwd / "open").touch()
    assert [job.result() for job in (finished, *new)] == ["old", "passed", "passed"]


SUBMIT = """
import pathlib, signal, submitit
from matrix.integrations.submitit import MatrixJob
from tests.integrations.submitit_calls import gated
signal.signal(signal.SIGINT, signal.default_int_handler)
place = pathlib.Path({place!r})
executor = submitit.AutoExecutor(place / "logs", cluster="matrix")
jobs = executor.map_array(gated, [place] * 2)
other = executor.submit(gated, place)
executor.update_parameters(matrix_detach=True)
detached = executor.submit(gated, place)
picked_up = MatrixJob(place / "logs", {job_id})
"""
# Ctrl-C comes as soon as the program waits.
INTERRUPTED = """
from submitit import helpers
from matrix.integrations.submitit import job as ours
import time, types
ours.time = helpers.time = types.SimpleNamespace(**vars(time))
ours.time.sleep = lambda _: signal.raise_signal(signal.SIGINT)
"""
CAUGHT = """
for job in (picked_up, detached, jobs[0]):
    try:
        job.result()
    except KeyboardInterrupt:
        pass
"""
DELETED = """
jobs[1].cancel_at_deletion()
other.cancel_at_deletion()
del other
"""


@slow
@pytest.mark.parametrize(
    ("ending", "status", "cancelled"),
    [
        (INTERRUPTED + CAUGHT, 0, [0, 2, 0, 0]),
        (INTERRUPTED + "list(submitit.helpers.as_completed(jobs))", -signal.SIGINT, [0, 2, 1, 0]),
        (DELETED + "raise KeyError", 1, [0, 1, 1, 0]),
    ],
    ids=["Ctrl-C in result", "Ctrl-C that ends the program", "another end"],
)
def test_what_the_end_of_a_program_cancels(cluster, executor, tmp_path, ending, status, cancelled):
    job = executor.submit(gated, tmp_path)
    program = start_python(cluster, SUBMIT.format(place=str(tmp_path), job_id=job.job_id) + ending)
    _, said = program.communicate(timeout=PATIENCE_S)
    (tmp_path / "open").touch()
    assert program.returncode == status, said
    assert ("Ctrl-C cancels" in said) == (status != 1)
    first = int(job.get_info()["MatrixJob"])
    ended = cluster.json("wait", ",".join(str(first + n) for n in range(4)), status=1)
    assert [one["cancelled"] for one in ended] == cancelled
