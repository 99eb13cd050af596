"""What earlier jobs add to the time of a command."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from bench.harness import RUNS, Cluster, report, up
from matrix.client import access
from matrix.client.history.features import KindNamer
from matrix.client.history.samples import History
from matrix.client.query.follow import await_end
from matrix.client.session import Session
from matrix.client.submit.submission import submit
from matrix.cluster.directory import Directory
from matrix.formats.chunking import chunk_rows
from matrix.model.command import Command
from matrix.model.job import JobSpec
from matrix.model.pattern import Pattern, Placeholder

JOBS = 5000
_VALUES = ("a", "b", "c")
_FIRST = ("true", "0", ":::", *_VALUES)
"""The command of each directory's first job."""
_QUEUE = ("submit", "--queue", "true")
_STATUS = {
    "status by id": ("status", 1),
    "status by name": ("status", "first"),
    "status last": ("status", "last"),
}
_WHILE_UP = _STATUS | {
    "submit": ("submit", *_FIRST),
    "run --resume, all done": ("run", "--resume", *_FIRST),
    "run --dry-run --resume, one new task": ("run", "--dry-run", "--resume", *_FIRST, "new"),
}
_WHILE_DOWN = _STATUS | {"run true": ("run", "true"), "submit --queue": _QUEUE}


def history() -> None:
    """Time with 5,000 earlier jobs of three tasks, over the time with one."""
    with ExitStack() as stack:
        short, different, same = (stack.enter_context(up(1, 2)) for _ in range(3))
        add_jobs(short, 1, lambda number: 0)
        add_jobs(different, JOBS, lambda number: number)
        add_jobs(same, JOBS, lambda number: 0)
        long = {"different commands": different, "the same command": same}
        for what, command in _WHILE_UP.items():
            _compare(f"up, {what}", command, short, long)
        for cluster in (short, different, same):
            cluster.run("down")
        for what, command in _WHILE_DOWN.items():
            _compare(f"down, {what}", command, short, long)
        _compare("down from 3 nodes, submit --queue", _QUEUE, short, long, _run_on_three)


def _run_on_three(cluster: Cluster) -> None:
    cluster.run("run", "--local-nodes", 3, "true")


def _compare(
    what: str,
    command: Sequence[object],
    short: Cluster,
    long: dict[str, Cluster],
    before: Callable[[Cluster], None] = lambda cluster: None,
) -> None:
    ratios: dict[str, list[float]] = {name: [] for name in long}
    for _ in range(RUNS):
        for cluster in (short, *long.values()):
            before(cluster)
        reference = short.seconds(*command)
        for name, cluster in long.items():
            ratios[name].append(cluster.seconds(*command) / reference)
    for name, values in ratios.items():
        report(f"{what}, after {name}", values)


def add_jobs(cluster: Cluster, count: int, argument: Callable[[int], int]) -> None:
    """Run `true ARGUMENT ::: a b c` so many times. The first of these jobs is named "first"."""
    directory = os.fsencode(cluster.cwd.resolve())

    def run(session: Session, number: int) -> None:
        spec = JobSpec(
            command=Command((b"true", b"%d" % argument(number), Pattern((Placeholder(1),)))),
            directory=directory,
            environment=dict(os.environb),
            name=f"job{number}" if number else "first",
        )
        reader = submit(session, spec, chunk_rows([value.encode()] for value in _VALUES))
        samples = History(session)
        samples.add_job([KindNamer(spec).of(1, [])], reader.id)
        samples.flush()
        summary = await_end(session, reader)
        assert summary.succeeded == summary.total

    with access.require(Directory(cluster.cwd / ".matrix")) as session:
        run(session, 0)
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(lambda number: run(session, number), range(1, count)))
    assert not cluster.run("run", "--dry-run", "--resume", *_FIRST)
