"""Makes a job's outline, from which other clients can tell that they need not read the job."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, takewhile

from msgspec import msgpack

from matrix.client.query.jobs import JobReader
from matrix.model.command import Command
from matrix.model.job import Chunk, JobSpec
from matrix.model.quoting import quote
from matrix.model.records import Outline, Template
from matrix.model.states import StateCode

MARKED_TASKS = 128
"""`--resume` reads every outline, so one of more tasks than this has no marks."""
_END_BYTES = 200


def identity(spec: JobSpec, index: int, values: list[bytes], *, is_named: bool) -> bytes:
    """A hash that is equal for two tasks that count as the same, whatever their positions."""
    directory = spec.directory
    if spec.cwd is not None:
        directory = os.path.normpath(os.path.join(directory, spec.cwd.fill(index, values)))
    variables = sorted((name, pattern.fill(index, values)) for name, pattern in spec.env.items())
    # A workflow's task has one input, its command. Its other values fill in its options.
    inputs = values[:1] if is_named else values
    described = msgpack.encode((directory, spec.command.line(index, values), inputs, variables))
    return hashlib.blake2b(described, digest_size=16).digest()


def identities(spec: JobSpec, chunk: Chunk, chosen: bytes | None = None) -> Iterator[bytes]:
    """Of all the chunk's tasks, or of those at the offsets where `chosen` is not 0."""
    tasks = chunk.tasks() if chosen is None else compress(chunk.tasks(), chosen)
    return (identity(spec, *task, is_named=bool(chunk.names)) for task in tasks)


def mark_of(task_identity: bytes) -> int:
    return int.from_bytes(task_identity[:4])


def identities_with(mark: int) -> tuple[bytes, bytes]:
    """The first and the last identity that have this mark."""
    return mark.to_bytes(4).ljust(16, b"\0"), mark.to_bytes(4).ljust(16, b"\xff")


def successes(reader: JobReader) -> Iterator[tuple[Chunk, bytes]]:
    """Each chunk in which a task has succeeded, and by offset, which tasks have."""
    for number in reader.chunks():
        if StateCode.SUCCEEDED in (codes := reader.state(number).codes):
            yield reader.inputs(number).chunk, bytes(code == StateCode.SUCCEEDED for code in codes)


def outline_of(reader: JobReader) -> Outline:
    """The outline that the job would have got when it was submitted."""
    if reader.job.open_in_epoch is not None:
        return Outline()
    outliner = Outliner(reader.specs())
    for _, chunk in reader.all_inputs():
        outliner.add(chunk)
    return outliner.outline()


def settled_outline_of(reader: JobReader) -> Outline:
    """For a job that has succeeded, or has ended superseded. Only its successes still matter."""
    outliner = Outliner(reader.specs())
    for chunk, chosen in successes(reader):
        outliner.add(chunk, chosen)
    return outliner.outline(is_settled=True)


class Outliner:
    """Looks at single tasks only in a small job, so an array of millions costs it nothing."""

    def __init__(self, specs: Sequence[JobSpec]) -> None:
        self._specs = specs
        self._tasks = 0
        self._marks: set[int] = set()
        described = [(spec.directory, spec.command, spec.cwd, spec.env) for spec in specs]
        self._digest = hashlib.blake2b(msgpack.encode(described), digest_size=16)

    def add(self, chunk: Chunk, chosen: bytes | None = None) -> None:
        """`chosen` is as for `identities`."""
        self._tasks += len(chunk) if chosen is None else sum(chosen)
        described = chunk.spec_id, chunk.indexes, chunk.rows, bool(chunk.names), chosen
        self._digest.update(msgpack.encode(described))
        if self._tasks <= MARKED_TASKS:
            self._marks.update(map(mark_of, identities(self._specs[chunk.spec_id], chunk, chosen)))

    def outline(self, *, is_settled: bool = False) -> Outline:
        is_small = self._tasks <= MARKED_TASKS
        return Outline(
            sketch=sorted(self._marks) if is_small else template_in_common(self._specs),
            tasks=self._tasks,
            digest=self._digest.digest(),
            earlier_jobs=sorted(self._specs[0].earlier_jobs),
            is_settled=is_settled,
        )


def template_in_common(specs: Sequence[JobSpec]) -> Template:
    directories = {spec.directory if spec.cwd is None else None for spec in specs}
    heads, tails = zip(*(_fixed_ends(spec.command) for spec in specs), strict=True)
    return Template(
        directories.pop() if len(directories) == 1 else None,
        _common_start(heads)[:_END_BYTES],
        _common_start([tail[::-1] for tail in tails])[:_END_BYTES][::-1],
    )


def _common_start(texts: Sequence[bytes]) -> bytes:
    return os.path.commonprefix(texts) or b""  # noqa: RUF071 - these are not paths


def _fixed_ends(command: Command) -> tuple[bytes, bytes]:
    """What `command.line` begins with, and what it ends with, whatever the task."""
    if command.script is not None:
        fragments = (command.shown or command.script).fragments
        return b"".join(_fixed(fragments)), b"".join(_fixed(fragments[::-1])[::-1])
    first, last = _fixed(command.words), _fixed(command.words[:0:-1])[::-1]
    return Command(tuple(first)).line(0, []) if first else b"", b" ".join(map(quote, last))


def _fixed(parts: Iterable[object]) -> list[bytes]:
    """The parts before the first that depends on the task."""
    return list(takewhile(lambda part: isinstance(part, bytes), parts))  # type: ignore[arg-type]
