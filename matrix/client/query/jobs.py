"""Listing a table's jobs, and finding the one that a user means."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import TypeVar

from msgspec import msgpack

from matrix.client.log import log
from matrix.client.query.read_ahead import ReadAhead, in_batches, scan_all
from matrix.client.query.reader import JobReader, Table, read_job
from matrix.home import keys
from matrix.model.errors import InputError
from matrix.model.records import Job, Outline
from matrix.model.requests import CATALOGUE, home_of

T = TypeVar("T")

_RECENT_JOBS = 32
"""`last` is looked for among so many of the newest jobs, before the names of all are read."""


class NoJobs:
    """The table of a directory in which no cluster has run."""

    partitions = 1

    def get(self, partition: int, key: bytes) -> bytes | None:
        return None

    def scan(
        self, partition: int, prefix: bytes, start: bytes = b""
    ) -> Iterator[tuple[bytes, bytes]]:
        return iter(())


def job_names(table: Table) -> dict[int, str | None]:
    """By job id, oldest first. Some may be submissions that have not been committed."""
    names = table.scan(CATALOGUE, keys.NAMES)
    return {keys.job_in(key) or 0: msgpack.decode(name) for key, name in names}


def job_outlines(table: Table, after: int = 0) -> dict[int, Outline | None]:
    """As `job_names`, for the jobs after this one. None for a job that has no outline."""
    decode = cache(msgpack.Decoder(Outline).decode)  # Each run of one script has the same bytes.
    names = table.scan(CATALOGUE, keys.NAMES, keys.name(after + 1))
    outlines: dict[int, Outline | None] = {keys.job_in(key) or 0: None for key, _ in names}
    for key, stored in table.scan(CATALOGUE, keys.OUTLINES, keys.outline(after + 1)):
        # A job that was submitted between the two scans is left out, so that the order holds.
        if (job := keys.job_in(key)) in outlines:
            outlines[job] = decode(stored)
    return outlines


def all_jobs(table: Table) -> Iterator[JobReader]:
    return filter(None, read_jobs(table, job_names(table)))


def unfinished_jobs(table: Table) -> Iterator[JobReader]:
    return filter(None, read_jobs(table, sorted(_unfinished_at(table, range(table.partitions)))))


def _unfinished_at(table: Table, homes: Collection[int]) -> set[int]:
    return {keys.job_in(key) or 0 for key, _ in scan_all(table, homes, keys.ACTIVE_JOBS)}


def read_jobs(table: Table, jobs: Iterable[int]) -> Iterator[JobReader | None]:
    for some in in_batches(jobs):
        ahead = ReadAhead(table, [(job, keys.record(job)) for job in some])
        for job in some:
            stored = ahead.get(home_of(job, 0, table.partitions), keys.record(job))
            yield None if stored is None else JobReader(table, msgpack.decode(stored, type=Job))


def require_jobs(table: Table, jobs: Sequence[int]) -> Iterator[JobReader]:
    for job, reader in zip(jobs, read_jobs(table, jobs), strict=True):
        if reader is None:
            raise _no_job(str(job))
        yield reader


def is_uncommitted(table: Table, job: int) -> bool:
    """A forgotten job has no record either, but it also has no name."""
    return table.get(CATALOGUE, keys.name(job)) is not None and not read_job(table, job)


def find_job(table: Table, typed: str) -> JobReader:
    """By id, as `last`, or by name. A note names the unfinished jobs that a name passes over."""
    return _find(table, typed, partial(read_job, table))


def find_job_id(table: Table, typed: str) -> int:
    """Like `find_job`, but also finds a job that is half forgotten, and so has no record.

    A submission in progress has no record either, but it also has no layout.
    """

    def if_laid_out(job: int) -> int | None:
        layout = table.get(home_of(job, 0, table.partitions), keys.layout(job))
        return None if layout is None else job

    return _find(table, typed, if_laid_out)


def _find(table: Table, typed: str, read: Callable[[int], T | None]) -> T:
    candidates = _candidates(table, typed)
    for job in candidates:
        if (found := read(job)) is not None:
            if typed != "last" and (older := _unfinished_among(table, set(candidates))):
                _mention_namesakes(typed, job, older)
            return found
    raise _no_job(typed)


def _candidates(table: Table, typed: str) -> Iterator[int]:
    """The ids that the user may have meant, newest first."""
    if typed.isascii() and typed.isdecimal():
        yield from [int(typed)] if len(typed) < 10 else []
    elif typed != "last":
        yield from (job for job, name in reversed(job_names(table).items()) if name == typed)
    else:
        last = table.get(CATALOGUE, keys.LAST_ID)
        recent = max(0, msgpack.decode(last) - _RECENT_JOBS) if last else 0
        for first in (recent, 0) if recent else (0,):
            names = list(table.scan(CATALOGUE, keys.NAMES, keys.name(first)))
            yield from (keys.job_in(key) or 0 for key, _ in reversed(names))


def _unfinished_among(table: Table, jobs: set[int]) -> tuple[int, ...]:
    """But for those that a resumed job carries on. It asks once for each home, not for each job."""
    homes = {home_of(job, 0, table.partitions) for job in jobs}
    readers = (read_job(table, job) for job in sorted(jobs & _unfinished_at(table, homes)))
    return tuple(reader.id for reader in readers if reader and not reader.job.superseded)


@cache  # A command may look a name up more than once.
def _mention_namesakes(name: str, job: int, older: tuple[int, ...]) -> None:
    which = f"jobs {','.join(map(str, older))} are" if older[1:] else f"job {older[0]} is"
    log.warning(
        "matrix: %s means job %d. The older %s unfinished, with that name too.", name, job, which
    )


def _no_job(typed: str) -> InputError:
    if typed == "last":
        return InputError("there are no jobs yet")
    return InputError(f"there is no job {typed}. `matrix status` lists the jobs.")
