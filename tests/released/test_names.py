"""A program that was written against the release still finds every name, and every argument."""

import inspect
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

PACKAGES = ("matrix", "matrix.testing", "zht", "novht")
RELEASED = set(Path(__file__).with_name("names-1.txt").read_text().splitlines())
FIELDS = {
    "JobStatus": "job name total waiting ready running succeeded failed cancelled skipped command "
    "submitted held",
    "TaskStatus": "index name command input state exit_code reason attempts nodes cpus started "
    "ended seconds max_rss_bytes hosts running_seconds memory_limit_bytes kind",
    "TaskLogs": "index stdout stderr",
}
ADDED = {
    *(f"matrix.{name}(*, {', '.join(fields.split())})" for name, fields in FIELDS.items()),
    *(f"matrix.{name}.{field}" for name, fields in FIELDS.items() for field in fields.split()),
    "matrix.Client(dir=None, *, queue=False)",
    "matrix.Client.cancel(self, ids)",
    "matrix.Client.close(self)",
    "matrix.Client.dir",
    "matrix.Client.job(self, id_or_name)",
    "matrix.Client.jobs(self, ids=None)",
    "matrix.Client.submit(self, commands, **options)",
    "matrix.Job(table, id)",
    "matrix.Job.cancel(self, *indexes)",
    "matrix.Job.id",
    "matrix.Job.logs(self, index)",
    "matrix.Job.status(self)",
    "matrix.Job.tasks(self)",
    "matrix.Job.wait(self, timeout=None)",
    "matrix.JobStatus.unfinished",
    "matrix.Executor.get(self, graph, keys, **kwargs)",
    "matrix.Executor.kill(self, *futures)",
    "matrix.Executor.restart_workers(self)",
    "matrix.current_executor()",
    "matrix.load(job, dir=None)",
    "novht.Store.clone(source, path)",
    "novht.Store.live_snapshot(path)",
    "novht.StoreFull",
    "zht.Member.zone",
    "zht.View.failovers",
    "zht.View.is_failover",
    "zht.View.members_per_relay",
    "zht.View.relays",
    "zht.View.stranded",
}
"""Since the release. Whatever is listed here must be kept for good from the next one on."""
ADDED_ARGUMENTS = {
    "zht.View": "failovers=(), members_per_relay=256",
    "zht.Member": "zone=''",
    "matrix.Executor": "name=None, resume=False, max_tasks_per_child=None",
    "matrix.Executor.shell": "inputs=None, outputs=None",
}
"""Likewise. Each has a default, and follows the released arguments."""


def described(name, thing):
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):  # An attribute, or an exception with no arguments of its own.
        return name
    bare = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def public_names():
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            thing = getattr(package, name)
            yield described(f"{package.__name__}.{name}", thing)
            for member in vars(thing) if isinstance(thing, type) else ():
                if not member.startswith("_"):
                    yield described(f"{package.__name__}.{name}.{member}", getattr(thing, member))


def extended(released):
    added = ADDED_ARGUMENTS.get(released.partition("(")[0])
    return f"{released.removesuffix(')')}, {added})" if added else released


def test_the_public_names_and_their_arguments_are_the_released_ones():
    assert set(public_names()) == set(map(extended, RELEASED)) | ADDED


@pytest.mark.parametrize(
    "module",
    [
        "matrix.replay.__main__",  # Stored jobs run it.
        "matrix.futures.worker",  # A launcher runs it with the Python of a client of any release.
        "matrix.futures.errors",  # Pickles of TaskError and DependencyError name it.
        "matrix.futures.exception_parts",  # This and the next four are in durable jobs' pickles.
        "matrix.futures.exceptions",
        "matrix.futures.namespace",
        "matrix.futures.reducers",
        "matrix.futures.wire",
        "matrix.integrations.submitit.attempt",  # Stored jobs run it.
        "matrix.integrations.submitit.files",  # This and the next are in submitit's pickles.
        "matrix.integrations.submitit.job",
        "matrix.simulation.fabric.__main__",  # The manual runs it.
    ],
)
def test_a_module_that_is_named_outside_the_source_is_still_there(module):
    if "submitit" in module:
        pytest.importorskip("submitit")
    assert find_spec(module) is not None
