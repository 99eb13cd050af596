import re
from pathlib import Path

import pytest

from matrix.report.simulation import simulation_page
from matrix.simulation.platform.results import AllocationChange, JobOutcome, SimulationResults
from tests.simulation.platform.support import cpu, delay, io, job, platform, write

PAGE = Path(__file__).parents[2] / "docs/elastisim.md"


@pytest.mark.slow
def test_it_writes_elastisims_files_and_a_page_in_which_names_stay_text(matrix):
    jobs = job(2, delay(10), walltime=4), job((1, 2), cpu(1e9 / 3), type="MOLDABLE", at=1)
    on = platform(2).replace('prefix="n"', 'prefix="=&lt;b>" router_id="nc_router"')
    path = write(matrix.cwd, *jobs, on=on)
    done = matrix("simulate", path, "--root", ".", "--out", "a/b", "--html", "page.html")
    assert re.search(r"jobs completed +1\njobs killed +1\nlast end +4.33s", done.stdout)
    assert (matrix.cwd / "a/b/job_statistics.csv").read_text().splitlines() == [
        "ID,Type,Submit Time,Start Time,End Time,Wait Time,Makespan,Turnaround Time,Status",
        "0,rigid,0,0,4,0,4,4,killed",
        "1,moldable,1,4,4.33333,3,0.333333,3.33333,completed",
    ]
    assert "4,'=<b>1,allocated,1,none" in (matrix.cwd / "a/b/node_utilization.csv").read_text()
    page = (matrix.cwd / "page.html").read_text()
    assert "=&lt;b&gt;0" in page and "<b>" not in page and "job 1, moldable" in page
    assert not matrix.dir.exists()
    [figures] = matrix.json("simulate", path, "--root", ".")
    waits = {"mean_wait_s": 1.5, "longest_wait_s": 3}
    expected = {"completed": 1, "killed": 1, "makespan_s": 13 / 3, "utilisation": 1, **waits}
    assert figures == pytest.approx(expected)


def test_two_runs_write_the_same_bytes(matrix):
    jobs = [job(n % 3 + 1, io("pfs_write", 1e9 / n), cpu(7e8), at=n / 7) for n in range(1, 30)]
    path = write(matrix.cwd, *jobs, allow_oversubscription=True)
    for out in "ab":
        matrix("simulate", path, "--root", ".", "--out", out, "--html", f"{out}/page.html")
    a, b = ({f.name: f.read_bytes() for f in (matrix.cwd / out).iterdir()} for out in "ab")
    assert len(a) == 3 and a == b


def test_bad_input_exits_2_and_writes_nothing(matrix):
    path = write(matrix.cwd, job(1, cpu("x", name="Solve")))
    said = matrix("simulate", path, "--root", ".", "--out", "out", status=2).stderr
    assert "model0.json, phase 1, task 1 'Solve', flops: no argument is named 'x'" in said
    assert not (matrix.cwd / "out").exists()


def test_the_documented_example_prints_what_is_shown(matrix):
    text = PAGE.read_text()
    for name, content in re.findall(r"`([\w.]+)`:\n\n```(?:json|xml)\n(.*?)```", text, re.DOTALL):
        (matrix.cwd / name).write_text(content)
    ((typed, shown),) = re.findall(r"\$ matrix (simulate .*)\n([^`]*)```", text)
    done = matrix(*typed.split())
    assert done.stdout + done.stderr.splitlines(keepends=True)[-1] == shown


@pytest.mark.slow
def test_a_page_is_drawn_for_no_jobs_and_stays_small_for_many():
    assert "Jobs completed" in simulation_page(SimulationResults(["n"], [], []), "here")
    outcomes = [JobOutcome("rigid", 0, n, n + 1, False) for n in range(20_000)]
    changes = [
        m
        for n in range(20_000)
        for m in (AllocationChange(n, n, [0], []), AllocationChange(n + 1, n, [], [0]))
    ]
    page = simulation_page(SimulationResults(["n"], outcomes, changes), "here")
    assert "100.0%" in page and len(page) < 100_000
