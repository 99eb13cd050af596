"""`--dry-run`: prints the commands that would run. It starts no cluster and supersedes no job."""

import itertools
import os
from collections.abc import Iterable, Iterator

from matrix.cli.specs import Described
from matrix.cli.terminal import say, show, write
from matrix.client.matching import matching
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from matrix.model.job import CHUNK_TASKS, Chunk

_LINES_PER_WRITE = 256


def dry_run(directory: Directory, described: Described, *, as_json: bool, resume: bool) -> None:
    if described.order is None:
        chunks: Iterable[Chunk] = described.chunks
    else:
        chunks = list(described.chunks)
    if not resume:
        _print(_commands(described, chunks, set()), as_json=as_json)
        return
    with matching(described.spec, described.kinds) as matcher:
        is_plain = described.order is None
        total = sum(map(len, matcher.note(chunks, keep_lines=is_plain)))
        count, done = 0, set()
        if directory.founded():
            with open_table(directory) as table:
                for match in matcher.match(matcher.earlier_jobs(table)):
                    count += 1
                    if not is_plain:
                        done.add(match.position)
        say(f"{count} already done, {total - count} to run")
        lines = matcher.unmatched_lines() if is_plain else _commands(described, chunks, done)
        _print(lines, as_json=as_json)


def _commands(described: Described, chunks: Iterable[Chunk], done: set[int]) -> Iterator[bytes]:
    """In an order in which they could run, without those at the `done` positions."""
    line = described.spec.command.line
    if described.order is None:
        return (line(*task) for chunk in chunks for task in chunk.tasks())
    tasks = [
        (position, line(*task))
        for number, chunk in enumerate(chunks)
        for position, task in enumerate(chunk.tasks(), number * CHUNK_TASKS)
    ]
    return (tasks[place][1] for place in described.order if tasks[place][0] not in done)


def _print(commands: Iterable[bytes], *, as_json: bool) -> None:
    if as_json:
        show(({"command": os.fsdecode(command)} for command in commands), (), as_json=True)
        return
    remaining = iter(commands)
    while some := list(itertools.islice(remaining, _LINES_PER_WRITE)):
        write(b"\n".join(some) + b"\n")
