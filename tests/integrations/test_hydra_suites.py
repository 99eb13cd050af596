"""Hydra's own suites for launchers, against real daemons. None of their tests is excluded."""

import subprocess
import sys

import pytest

import matrix

pytest.importorskip("hydra.test_utils.launcher_common_tests")

# In a process of its own: the suites reconfigure logging, and reload Hydra's plugins.
SUITES = """
from hydra.test_utils import launcher_common_tests as suites
from pytest import mark

@mark.parametrize("launcher_name, overrides", [("matrix", [])])
class TestLauncherTestSuite(suites.LauncherTestSuite):
    pass

@mark.parametrize("launcher_name, overrides", [("matrix", ["hydra.sweeper.max_batch_size=2"])])
class TestBatchedSweeperTestSuite(suites.BatchedSweeperTestSuite):
    pass

@mark.parametrize("task_launcher_cfg, extra_flags", [({}, ["-m", "hydra/launcher=matrix"])])
class TestIntegrationTestSuite(suites.IntegrationTestSuite):
    pass
"""


def jobs_of(cluster):
    with matrix.Client(cluster.dir) as client:
        return client.jobs()


@pytest.mark.parametrize(
    ("suite", "tests", "sweeps"),
    [
        ("LauncherTestSuite", 9, 7),
        ("BatchedSweeperTestSuite", 1, 1),
        ("IntegrationTestSuite", 11, 12),
    ],
)
@pytest.mark.slow
def test_hydras_suite_passes(cluster, tmp_path, suite, tests, sweeps):
    (tmp_path / "test_suites.py").write_text(SUITES)
    before = len(jobs_of(cluster))
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--basetemp=tmp", f"test_suites.py::Test{suite}"],
        cwd=tmp_path,
        env={**cluster.env, "MATRIX_DIR": str(cluster.dir)},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert int(ran.stdout.splitlines()[-1].partition(" passed")[0]) >= tests
    jobs = jobs_of(cluster)
    assert len(jobs) - before >= sweeps
    assert all(job.succeeded == job.total for job in jobs)
