"""`--dry-run`: prints the commands that would run. It starts no cluster and supersedes no job."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from matrix.cli.options.job_spec import JobDescription
from matrix.cli.render.task_output import mention_without_output
from matrix.cli.render.terminal import say, show, write
from matrix.client.history.samples import History
from matrix.client.submit.earlier import EarlierJobs
from matrix.client.submit.matching import matching
from matrix.client.submit.start_order import StartOrderPlanner
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from matrix.formats.graphs import graph_of
from matrix.model.job import CHUNK_TASKS, Chunk
from matrix.planning.ordering import serial_order

_LINES_PER_WRITE = 256


def dry_run(
    directory: Directory, description: JobDescription, *, as_json: bool, resume: bool
) -> None:
    ordering = description.ordering
    with ExitStack() as opened:
        history = None
        if ordering.may_go_by_history and directory.bootstrapped():
            history = History(opened.enter_context(open_table(directory)), may_write=False)
        chunks = StartOrderPlanner(ordering, history, (), say).arrange(description.chunks)
        if description.specs:
            chunks = list(chunks)
        _preview(directory, description, chunks, as_json=as_json, resume=resume)


def _preview(
    directory: Directory,
    description: JobDescription,
    chunks: Iterable[Chunk],
    *,
    as_json: bool,
    resume: bool,
) -> None:
    """Chunks given as a list may have start orders and parents. Other chunks are streamed."""
    if not resume:
        _print(_commands(description, chunks, set()), as_json=as_json)
        return
    with matching(description.spec, description.specs) as matcher:
        is_plain = not isinstance(chunks, list)
        total = sum(map(len, matcher.register(chunks, keep_lines=is_plain)))
        count, done = 0, set()
        if directory.bootstrapped():
            with open_table(directory) as table:
                earlier = EarlierJobs(table, matcher, may_write=False)
                for match in matcher.match(earlier.with_successes, directory):
                    count += 1
                    if not is_plain:
                        done.add(match.position)
        say(f"{count} already done, {total - count} to run")
        mention_without_output(matcher.without_output())
        lines = matcher.unmatched_lines() if is_plain else _commands(description, chunks, done)
        _print(lines, as_json=as_json)


def _commands(
    description: JobDescription, chunks: Iterable[Chunk], done: set[int]
) -> Iterator[bytes]:
    """Returns the commands in start order, without those at the `done` positions."""
    line = description.spec.command.line
    if not isinstance(chunks, list):
        return (line(*task) for chunk in chunks for task in chunk.tasks())
    tasks = [
        (position, line(*task))
        for number, chunk in enumerate(chunks)
        for position, task in enumerate(chunk.tasks(), number * CHUNK_TASKS)
    ]
    start_orders = [one for chunk in chunks for one in chunk.start_orders or ()]
    order = serial_order(graph_of(chunks), start_orders or range(len(tasks)))
    return (tasks[place][1] for place in order if tasks[place][0] not in done)


def _print(commands: Iterable[bytes], *, as_json: bool) -> None:
    if as_json:
        show(({"command": os.fsdecode(command)} for command in commands), (), as_json=True)
        return
    remaining = iter(commands)
    while some := list(itertools.islice(remaining, _LINES_PER_WRITE)):
        write(b"\n".join(some) + b"\n")
