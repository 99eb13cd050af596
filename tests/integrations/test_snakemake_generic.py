"""The recipe for Snakemake's generic cluster plugin, as docs/recipes.md has it."""

import os
import signal
from importlib.util import find_spec

import pytest

from tests.conftest import until
from tests.faults.conftest import gate  # noqa: F401 - a fixture
from tests.faults.support import lines
from tests.integrations.snakemake_runs import RUN_S, block, run, started

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(2 * RUN_S),
    pytest.mark.skipif(
        not find_spec("snakemake_executor_plugin_cluster_generic"),
        reason="Snakemake's generic cluster plugin is not installed",
    ),
]


@pytest.fixture
def recipe(matrix):
    matrix("up", "--cores", 2)
    return block("recipes.md", "sh", "## Snakemake's generic cluster plugin").strip()


def test_snakemake_hears_of_a_success_a_failure_and_a_timeout(matrix, recipe):
    (matrix.cwd / "Snakefile").write_text("""
rule all:
    input: "good", "bad", "late"
rule good:
    output: "good"
    threads: 2
    resources: runtime=1000
    shell: "echo $MATRIX_CPUS > {output}"
rule bad:
    output: "bad"
    resources: runtime=1000
    shell: "false"
rule late:
    output: "late"
    resources: runtime=1
    shell: "sleep 1000"
""")
    # Snakemake's least runtime is a minute.
    in_seconds = recipe.replace("{resources.runtime}m", "{resources.runtime}s")
    said = run(matrix, f"{in_seconds} --keep-going --seconds-between-status-checks 2", status=1)
    assert lines(matrix.cwd / "good") == ["2"]
    assert "(Rule: good)" in said
    assert "Error in rule bad" in said and "Error in rule late" in said
    reasons = {matrix.json("tasks", job)[0]["reason"] for job in (1, 2, 3)}
    assert reasons == {None, "exit", "timeout"}


def test_ctrl_c_cancels_the_jobs(matrix, recipe, gate):  # noqa: F811
    (matrix.cwd / "Snakefile").write_text("""
rule all:
    input: "a.out", "b.out"
rule wait:
    output: "{name}.out"
    shell: "echo $$ >> starts; flock -s gate true"
""")
    # Snakemake forgets to cancel the jobs that it is polling, so it must not poll.
    line = f"{recipe} --seconds-between-status-checks 1000"
    with started(matrix, line) as snakemake:
        until(lambda: lines(matrix.cwd / "starts")[1:], "both jobs")
        os.killpg(snakemake.pid, signal.SIGINT)
        until(lambda: [job["cancelled"] for job in matrix.json("status")] == [1, 1], "the cancel")
    assert not [pid for pid in lines(matrix.cwd / "starts") if os.path.exists(f"/proc/{pid}")]
