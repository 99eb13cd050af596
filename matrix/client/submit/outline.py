"""Makes a job's outline, from which other clients can tell that they need not read the job."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, takewhile

from msgspec import msgpack

from matrix.client.hashes import blake2b
from matrix.client.query.reader import JobReader
from matrix.client.submit.identity import Identifier, SubmitterVariables
from matrix.model.command import Command, Pattern
from matrix.model.job import Chunk, JobSpec
from matrix.model.quoting import quote
from matrix.model.records import Lineage, Outline, Template

MARKED_TASKS = 128
"""`--resume` reads every outline, so one of more tasks than this has no marks."""
_END_BYTES = 200


def outline_of(reader: JobReader) -> Outline:
    """The outline that the job would have got when it was submitted."""
    if reader.job.open_in_epoch is not None:
        return Outline()
    outliner = Outliner(reader.specs(), reader.job.lineage)
    for _, chunk in reader.all_inputs():
        outliner.add(chunk)
    return outliner.outline(reader.job.needed_jobs)


class Outliner:
    """Looks at single tasks only in a small job, so an array of millions costs it nothing."""

    def __init__(self, specs: Sequence[JobSpec], lineage: Lineage) -> None:
        self._specs = specs
        self._lineage = lineage
        self._tasks = 0
        self._marks: set[int] = set()
        self._identifier = cache(lambda spec_id: Identifier(specs[spec_id]))
        self._environment = SubmitterVariables(specs[0])
        self._digest = blake2b(digest_size=16)
        self._add_to_digest([(spec.directory, spec.command, spec.cwd, spec.env) for spec in specs])
        self._add_variables(text for spec in specs for text in _texts(spec.command))

    def add(self, chunk: Chunk) -> None:
        self._tasks += len(chunk)
        self._add_to_digest((chunk.spec_id, chunk.spec_ids, chunk.indexes, chunk.rows, chunk.names))
        self._add_variables(chain.from_iterable(chunk.rows or ()))
        if self._tasks <= MARKED_TASKS:
            for offset, task in enumerate(chunk.tasks()):
                self._marks.add(self._identifier(chunk.spec_id_at(offset)).mark(*task))

    def digest(self) -> bytes:
        return self._digest.digest()

    def outline(self, needed_jobs: Iterable[int]) -> Outline:
        is_small = self._tasks <= MARKED_TASKS
        return Outline(
            sketch=sorted(self._marks) if is_small else template_in_common(self._specs),
            tasks=self._tasks,
            digest=self.digest(),
            earlier_jobs=sorted(needed_jobs),
            root=self._lineage.root,
            workflow=self._lineage.workflow,
            has_outputs=any(spec.outputs for spec in self._specs),
        )

    def _add_variables(self, texts: Iterable[bytes]) -> None:
        self._add_to_digest(self._environment.named_in(b"\n".join(texts)))

    def _add_to_digest(self, described: object) -> None:
        self._digest.update(msgpack.encode(described))


def _texts(command: Command) -> Iterator[bytes]:
    """What all its lines have, between their values."""
    for word in (*command.words, command.shown or command.script or b""):
        fragments = word.fragments if isinstance(word, Pattern) else (word,)
        yield from (fragment for fragment in fragments if isinstance(fragment, bytes))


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
