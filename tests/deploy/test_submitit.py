"""submitit's jobs across the allocations of a real Slurm."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.conftest import until
from tests.deploy.beds import SBIN, write_program
from tests.faults.support import lines

pytest.importorskip("submitit")
pytestmark = pytest.mark.slow

SUBMIT = """
import pathlib, pickle, submitit
from tests.integrations.submitit_calls import Collective, gated

def plain(place):
    gated(place)
    return submitit.JobEnvironment().cluster

here = pathlib.Path.cwd()
executor = submitit.AutoExecutor("logs", cluster="matrix", matrix_max_num_timeout=0)
executor.update_parameters(slurm_partition="elsewhere", matrix_queue=True)
jobs = [executor.submit(plain, here / "plain")]
executor.update_parameters(nodes=2, timeout_min=600)
jobs.append(executor.submit(Collective(here / "ranks")))
(here / "jobs.pkl").write_bytes(pickle.dumps(jobs))
"""
READ = """
import pickle
print([job.results() for job in pickle.load(open("jobs.pkl", "rb"))])
"""


@pytest.mark.timeout(400)
def test_jobs_go_on_after_an_allocations_time_limit_and_after_scancel(matrix, slurm):
    def python(source):
        (matrix.cwd / "program.py").write_text(source)
        # As if the submitter were itself a job of submitit's Slurm executor.
        variables = f"SUBMITIT_EXECUTOR=slurm PYTHONPATH={Path(__file__).parents[2]}"
        return slurm.run(f"{variables} {sys.executable} program.py")

    def work(*options, minutes):
        return slurm.submit(f"exec matrix work {' '.join(options)}", "-N2", "-n3", f"-t{minutes}")

    def have_started(times):
        return (len(lines(plain / "starts")), len(lines(ranks / "starts"))) == (times, 2 * times)

    real = shutil.which("scontrol", path=SBIN)
    write_program(matrix.cwd / "bin/scontrol", f'echo $* >> {matrix.cwd}/calls; exec {real} "$@"')
    plain, ranks = places = matrix.cwd / "plain", matrix.cwd / "ranks"
    for place in places:
        place.mkdir()
    python(SUBMIT)

    status, said = slurm.finish(work("--margin 35s", minutes=1))
    assert status == 4, said
    assert have_started(1)
    assert lines(ranks / "checkpoints") == ["0"]

    second = work(minutes=10)
    until(lambda: have_started(2), "the second starts")
    slurm.run(f"scancel {second}")
    slurm.finish(second)
    assert lines(ranks / "checkpoints") == ["0", "0"]

    for place in places:
        (place / "open").touch()
    status, said = slurm.finish(work("--idle 1s", minutes=10))
    assert status == 0, said
    assert python(READ) == "[['matrix'], [2, 2]]"
    calls = (matrix.cwd / "calls").read_text().split()
    assert ("show" in calls, "requeue" in calls) == (True, False)
