"""CPython's own tests of the process pool, run from the installed Python against our executor."""

import importlib.util
import pickle
import sys
import unittest
from concurrent import futures
from concurrent.futures import process
from functools import partial
from pathlib import Path

import pytest

import matrix
from matrix.futures.errors import RemoteTraceback
from tests.futures.standard_pool import AdaptedPool

pytestmark = pytest.mark.slow
# Some builds of Python 3.11 leave this suite out of their tests. Debian's package has it.
if not importlib.util.find_spec(f"{pytest.importorskip('test').__name__}.test_concurrent_futures"):
    sys.modules["test"].__path__.insert(0, f"/usr/lib/python3.{sys.version_info.minor}/test")
suite = pytest.importorskip(
    "test.test_concurrent_futures",
    reason="this Python was installed without that part of its tests",
)

EXCLUDED = {
    "test_killed_child": "it expects a crash to break the pool, whereas ours fails one task",
    "test_max_workers_too_large": "a limit of Windows",
    "test_saturation": "private: it counts the processes that `submit` itself has spawned",
    "test_processes_terminate": "private: it counts the processes that `submit` itself has spawned",
    "test_max_tasks_per_child_defaults_to_spawn_context": "private: we have no `_mp_context`",
    "test_python_finalization_error": "private: it fails the start of the pool's queue thread",
}

FAILS_ONE_TASK = {
    "test_crash_at_task_unpickle": matrix.TaskError,
    "test_crash_big_data": matrix.TaskError,
    "test_crash_during_func_exec_on_worker": matrix.TaskError,
    "test_crash_during_result_pickle_on_worker": matrix.TaskError,
    "test_shutdown_deadlock": matrix.TaskError,
    "test_error_at_task_unpickle": pickle.UnpicklingError,
    "test_error_during_result_unpickle_in_result_handler": pickle.UnpicklingError,
    "test_exit_at_task_unpickle": SystemExit,
    "test_exit_during_result_unpickle_in_result_handler": SystemExit,
}
"""These run too, expecting the documented error of the one task in place of `BrokenProcessPool`."""


def modules():
    if not hasattr(suite, "__path__"):  # It was one module until 3.11.5.
        return [suite]
    parts = "as_completed", "deadlock", "init", "process_pool", "shutdown", "wait"
    return [importlib.import_module(f"{suite.__name__}.test_{part}") for part in parts]


def is_for_us(name):
    # The other variant of this one passes a `multiprocessing.Queue`, only to read the worker's log.
    if "FailingInitializer" in name:
        return name.startswith("ThreadPool")
    return name.startswith("ProcessPoolSpawn")


def cases():
    for module in modules():
        for title, cls in vars(module).items():
            if is_for_us(title) and issubclass(cls, unittest.TestCase):
                for name in unittest.defaultTestLoader.getTestCaseNames(cls):
                    marks = [pytest.mark.skip(EXCLUDED[name])] if name in EXCLUDED else []
                    yield pytest.param(module, cls, name, id=f"{title}.{name}", marks=marks)


@pytest.fixture(scope="module")
def cluster():
    """The tests count on five workers, which mostly sleep."""
    with matrix.LocalCluster(cores=5) as cluster:
        yield cluster


def run_script(run, cluster_dir, option, script):
    root = str(Path(__file__).parents[2])
    prelude = (
        f"import multiprocessing, sys; sys.path[:0] = {[root, *sys.path]!r}\n"
        f"import test; test.__path__[:] = {sys.modules['test'].__path__!r}\n"
        f"from tests.futures.standard_pool import install; install({str(cluster_dir)!r})\n"
    )
    return run(option, prelude + script)


@pytest.mark.parametrize(("module", "cls", "name"), list(cases()))
def test_it_does_what_cpython_expects(module, cls, name, cluster, monkeypatch):
    monkeypatch.setattr(AdaptedPool, "cluster_dir", cluster.dir)
    monkeypatch.setattr(cls, "executor_type", AdaptedPool)
    # Not the class itself: a test that hangs with the standard pool skips itself for that.
    monkeypatch.setattr(futures, "ProcessPoolExecutor", partial(AdaptedPool))
    monkeypatch.setattr(process, "_RemoteTraceback", RemoteTraceback)
    # It asserts nothing, and collects garbage 300 times if an earlier test's thread has gone.
    monkeypatch.setattr("test.support.threading_helper.threading_cleanup", lambda *_: None)
    if name in FAILS_ONE_TASK:
        monkeypatch.setattr(module, "BrokenProcessPool", FAILS_ONE_TASK[name])
    if run := getattr(module, "assert_python_ok", None):
        monkeypatch.setattr(module, "assert_python_ok", partial(run_script, run, cluster.dir))
    cls(name).run(result := unittest.TestResult())
    if problems := result.errors + result.failures:
        pytest.fail("\n".join(text for _, text in problems), pytrace=False)
    for _, reason in result.skipped:
        pytest.skip(f"by CPython: {reason}")
