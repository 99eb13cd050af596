"""`snakemake --executor matrix` on real daemons. Each job costs a second, so tests share runs."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import mpis
from tests.conftest import until
from tests.faults.conftest import gate  # noqa: F401 - a fixture
from tests.faults.support import kill_nodes, lines, skip_unless_allowed
from tests.integrations.snakemake_runs import (
    RUN_S,
    block,
    finish,
    needs_snakemake,
    processes_in,
    run,
    started,
)

pytestmark = [needs_snakemake, pytest.mark.timeout(2 * RUN_S)]

SNAKEMAKE = "snakemake --executor matrix --jobs unlimited"
HOG = f"{sys.executable} -c 'import time; held = b\\\"x\\\" * (400 << 20); time.sleep(300)'"

MIXED = f"""
envvars: "SECRET"
localrules: here

rule all:
    input: "wide/a b", "share", "here", "second", "exits", "hog", "huge"

rule wide:
    output: "wide/{{sample}}"
    threads: 3
    priority: 7
    resources: mem="1GiB", gpu=2, gres="licence:1", runtime="2h", slurm_partition="long"
    shell: 'echo {{threads}} $MATRIX_CPUS $CUDA_VISIBLE_DEVICES "$SECRET" > {{output:q}}; echo hi'

rule share:
    output: "share"
    resources: gpu="0.25"
    shell: "env > {{output}}"

rule here:
    output: "here"
    shell: "echo ${{{{MATRIX_TASK-none}}}} > {{output}}"

rule first:
    output: temp("first")
    group: "pair"
    shell: "echo $MATRIX_TASK > {{output}}"

rule second:
    input: "first"
    output: "second"
    group: "pair"
    shell: "cat {{input}} > {{output}}; echo $MATRIX_TASK >> {{output}}"

rule exits:
    output: "exits"
    shell: "touch {{output}}; echo no $((6 * 7)) >&2; exit 3"

rule hog:
    output: "hog"
    retries: 1
    resources: mem_mb=lambda wildcards, attempt: 10 if attempt == 1 else 1000
    shell: "echo {{resources.mem_mb}} >> {{output}}; [ {{resources.mem_mb}} = 1000 ] || {HOG}"

rule huge:
    output: "huge"
    threads: 99
    shell: "touch {{output}}"
"""


class Mixed:
    """One run of MIXED, with Snakemake's built-in default resources."""

    def __init__(self, matrix):
        self.matrix = matrix
        matrix.env |= {"CUDA_VISIBLE_DEVICES": "4,5", "SECRET": "it's $(secret)"}
        matrix("up", "--cores", 4, "--mem", "8G", "--resource", "licence=1")
        (matrix.cwd / "Snakefile").write_text(MIXED)
        self.said = run(matrix, f"{SNAKEMAKE} --keep-going --default-resources", status=1)
        self._tasks = matrix.json("tasks", "snakemake")

    def tasks(self, name):
        return [task for task in self._tasks if f"snakejob.{name}." in task["command"]]

    def text(self, path):
        return (self.matrix.cwd / path).read_text()

    def error(self, rule):
        return re.search(f"Error in rule {rule}:(.*?)jobid:", self.said, re.DOTALL)[1]


@pytest.mark.slow
def test_each_rule_gets_what_it_asks_for_and_each_failure_says_why(matrix):
    mixed = Mixed(matrix)
    _check_resources(mixed)
    _check_scheduling(mixed)
    _check_failures(mixed)


def _check_resources(mixed):
    assert mixed.text("wide/a b") == "3 3 4,5 it's $(secret)\n"
    [wide], [share] = mixed.tasks("wide"), mixed.tasks("share")
    assert wide["command"].endswith("'sample=a b'")
    assert wide["memory_limit_bytes"] == (1074 + 200) << 20
    assert mixed.matrix("logs", 1, wide["index"]).stdout == "hi\n"
    assert share["memory_limit_bytes"] is None
    assert re.search(r"(?m)^MATRIX_GPU\w*=0\.25$", mixed.text("share"))
    assert mixed.said.count("MATRIX ignores slurm_partition") == 1
    assert mixed.said.count("does not limit memory") == 1
    assert "ignores disk_mb" not in mixed.said


def _check_scheduling(mixed):
    kinds = {one["kind"] for one in mixed.matrix.json("report", 1)[0]["kinds"]}
    assert kinds == {"wide", "share", "first+second", "hog", "exits"}
    assert mixed.text("here") == "none\n"
    [pair] = mixed.tasks("pair_first_second")
    assert mixed.text("second").split() == [str(pair["index"])] * 2
    assert not (mixed.matrix.cwd / "first").exists()
    retried = [(one["state"], one["memory_limit_bytes"] >> 20) for one in mixed.tasks("hog")]
    assert retried == [("failed", 210), ("succeeded", 1200)]
    assert mixed.text("hog") == "1000\n"


def _check_failures(mixed):
    assert "no 42" in mixed.error("exits")
    typed = re.search("Its whole log: matrix (.*)", mixed.error("exits"))[1]
    assert "no 42" in mixed.matrix(*typed.split()).stdout
    assert "more memory than it asked for" in mixed.error("hog")
    assert "99 cores" in mixed.error("huge")
    assert not any((mixed.matrix.cwd / name).exists() for name in ("exits", "huge"))


@pytest.mark.slow
def test_snakemakes_own_executor_tests_pass(matrix):
    alone = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"')
    matrix.env |= {"MATRIX_DIR": str(matrix.dir), "PATH": f"{os.environ['PATH']}:/usr/sbin"}
    skip_unless_allowed("env", f"PATH={matrix.env['PATH']}", *alone, "sh", "true")
    suite = Path(__file__).with_name("snakemake_suite.py")
    options = ("-p", "no:cacheprovider", "--noconftest", "--timeout=0", "--basetemp=runs")
    ran = subprocess.run(
        [*alone, "sh", sys.executable, "-m", "pytest", *options, suite],
        cwd=matrix.cwd,
        env=matrix.env,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    jobs = matrix.json("status")
    assert f" {len(jobs)} passed" in ran.stdout
    assert len(jobs) >= 2
    assert all(job["succeeded"] == job["total"] > 1 for job in jobs)


@pytest.mark.slow
def test_the_manuals_example_needs_no_cluster_and_leaves_no_process(matrix):
    (matrix.cwd / "Snakefile").write_text(block("snakemake.md", "python"))
    typed = block("snakemake.md", "sh").splitlines()[-1].partition("#")[0]
    run(matrix, f"{typed} --directory elsewhere")
    assert sorted(os.listdir(matrix.cwd / "elsewhere/squares")) == ["2.txt", "3.txt"]
    assert (matrix.cwd / "elsewhere/squares/3.txt").read_text() == "9\n"
    [job] = matrix.json("status")
    assert (job["name"], job["succeeded"]) == ("snakemake", 2)
    until(lambda: not processes_in(matrix.cwd), "the temporary cluster to stop")


@pytest.mark.slow
def test_an_mpi_rule_runs_once_and_its_program_gets_ranks_on_two_nodes(matrix):
    program, mpiexec = mpis.build("mpich", matrix.cwd), mpis.mpiexec("mpich")
    matrix.env |= mpis.SETTINGS
    matrix("up", "--local-nodes", 2, "--cores", 2)
    (matrix.cwd / "Snakefile").write_text(f"""
rule solve:
    output: "sum"
    resources: tasks=3, mpi="{mpiexec}", mem_mb_per_cpu=500
    shell: "echo >> starts; {{resources.mpi}} -n {{resources.tasks}} {program} > {{output}}"
""")
    run(matrix, SNAKEMAKE)
    assert lines(matrix.cwd / "sum") == ["size=3 sum=6"]
    assert len(lines(matrix.cwd / "starts")) == 1
    assert sorted(matrix.json("tasks", 1)[0]["nodes"]) == ["n0", "n1"]


GATED = """
rule all:
    input: "a.out", "b.out"

rule wait:
    output: "{name}.out"
    shell: "echo $$ >> starts; flock -s gate true; touch {output}"
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_running_and_queued_jobs(matrix, gate, number):  # noqa: F811
    matrix("up", "--cores", 1)
    (matrix.cwd / "Snakefile").write_text(GATED)
    with started(matrix, SNAKEMAKE) as snakemake:
        until(lambda: lines(matrix.cwd / "starts") and matrix.json("status")[0]["total"] == 2)
        os.killpg(snakemake.pid, number)
        assert "Traceback" not in finish(snakemake, status=1)
    assert not Path("/proc", *lines(matrix.cwd / "starts")).exists()
    assert [task["state"] for task in matrix.json("tasks", 1)] == ["cancelled"] * 2


HALF_WRITTEN = """
rule second:
    input: "first"
    output: "second", directory("folder")
    group: "pair"
    shell:
        "mkdir folder; cat first >> second; echo $MATRIX_NODE >> starts; flock -s gate true;"
        "echo end >> second"

rule first:
    output: protected("first")
    group: "pair"
    shell: "echo start >> first"
"""


@pytest.mark.slow
def test_a_job_of_a_lost_node_starts_afresh_and_leaves_nothing_incomplete(matrix, gate):  # noqa: F811
    # Root may write to protected files, unless it gives that up.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    up = [*unprivileged, sys.executable, "-m", "matrix", "up", "--local-nodes=3", "--cores=1"]
    skip_unless_allowed(*unprivileged, "true")
    subprocess.run(up, cwd=matrix.cwd, env=matrix.env, check=True)
    (matrix.cwd / "Snakefile").write_text(HALF_WRITTEN)
    with started(matrix, SNAKEMAKE) as snakemake:
        kill_nodes(matrix, until(lambda: lines(matrix.cwd / "starts")))
        gate.open()
        finish(snakemake)
    assert len(set(lines(matrix.cwd / "starts"))) == 2
    assert lines(matrix.cwd / "second") == ["start", "end"]
    assert not (matrix.cwd / "first").stat().st_mode & 0o222
    assert "Nothing to be done" in run(matrix, SNAKEMAKE)


@pytest.mark.slow
def test_a_cluster_that_stops_ends_the_workflow_with_the_reason(matrix, gate):  # noqa: F811
    matrix("up", "--cores", 1)
    (matrix.cwd / "Snakefile").write_text(GATED)
    with started(matrix, SNAKEMAKE) as snakemake:
        until(lambda: lines(matrix.cwd / "starts"))
        matrix("down")
        said = finish(snakemake, status=1)
    assert re.search("MATRIX: .*cluster", said), said
    assert "Traceback" not in said


@pytest.mark.slow
def test_immediate_submit_is_refused(matrix):
    (matrix.cwd / "Snakefile").write_text(GATED)
    said = run(matrix, f"{SNAKEMAKE} --immediate-submit --notemp", status=1)
    assert "Leave out --immediate-submit" in said
    assert not matrix.dir.exists()


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("matrix", "snakemake"),
        ("snakemake_executor_plugin_matrix", r"zht|matrix\.(?!integrations)"),
    ],
)
def test_importing_one_side_prints_nothing_and_loads_nothing_of_the_other(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    [loaded] = ran.stdout.splitlines()
    assert not (ran.stderr or [name for name in loaded.split() if re.match(unwanted, name)])
