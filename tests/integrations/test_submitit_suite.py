"""The tests that submitit ships, with our executor in the place of its LocalExecutor.

Its other tests run no job on an executor that could be replaced: they test mocks of Slurm, its
debug executor, its utilities and its docs.
"""

import inspect
from functools import partial
from importlib import import_module

import pytest

pytest.importorskip("submitit")

from submitit.core.plugins import get_job_environments
from submitit.local import local

from matrix.integrations.submitit import MatrixExecutor, MatrixJob
from tests.conftest import shared_cluster

pytestmark = pytest.mark.slow

TIMED = "it sleeps for a fixed time, and expects the job to have got far enough"
EXCLUDED = {
    "test_local_job": "it reads LocalJob's `_process`",
    "test_killed": "it reads LocalJob's `_process`",
    "test_cancel": "it reads LocalJob's `_process`",
    "test_make_subprocess": "it tests LocalExecutor's controller",
    "test_setup": 'it asks for cluster="local"',
    "test_long_running_job": "it takes two minutes, and submitit skips it too",
    "test_requeuing": TIMED,
    "test_custom_checkpoint": TIMED,
    "test_as_completed": TIMED,
    "test_job_use_snapshot_cwd": "it needs submitit's git repository",
    "test_job_use_snapshot_modules": "it needs submitit's git repository",
    "test_weakref_with_pickle": "submitit expects it to fail",
    "test_submitit_respects_main": "submitit expects it to fail",
}
MODULES = ("local.test_local", "auto.test_auto", "test_helpers", "test_pickle")


def runs_jobs(module, test):
    takes_executor = "executor" in inspect.signature(test).parameters
    return takes_executor or "local" in module or "= LocalExecutor(" in inspect.getsource(test)


TESTS = {
    name: test
    for module in MODULES
    for name, test in vars(import_module(f"submitit.{module}")).items()
    if name.startswith("test_") and inspect.isfunction(test) and runs_jobs(module, test)
}
INCLUDED = sorted(TESTS.keys() - EXCLUDED.keys())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    yield from shared_cluster(tmp_path_factory, "--cores", 3)


def test_the_suite_is_found_and_every_exclusion_names_a_test():
    assert len(INCLUDED) >= 10
    assert EXCLUDED.keys() <= TESTS.keys()


def test_our_classes_pass_the_checks_of_any_plugin():
    checks = import_module("submitit.core.test_plugins")
    checks.test_env(get_job_environments()["matrix"])
    checks.test_executors(MatrixExecutor)


@pytest.mark.parametrize("name", INCLUDED)
def test_submitits_own(cluster, monkeypatch, tmp_path, name):
    ours = partial(MatrixExecutor, dir=cluster.dir)
    monkeypatch.setattr(local, "LocalExecutor", ours)
    monkeypatch.setattr(local, "LocalJob", MatrixJob)
    monkeypatch.setattr("submitit.test_pickle.LocalExecutor", ours)
    weird = tmp_path / "a \"=\\0'; echo $(exit)\n{} {#}"
    fixtures = {"tmp_path": tmp_path, "weird_tmp_path": weird, "executor": ours(tmp_path)}
    TESTS[name](*(fixtures[wanted] for wanted in inspect.signature(TESTS[name]).parameters))
    assert list(tmp_path.rglob("*_matrix.json"))
    cluster("wait", "last", status=None)
