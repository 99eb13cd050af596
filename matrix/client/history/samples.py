"""Samples of each kind of task's earlier runs, which clients keep in the catalogue.

There is an entry for each kind and job, so no two submissions write the same one. It starts as a
*note* that the job has such tasks. Whoever next needs the kind reads the job's results, and if the
job has ended, stores a sample of them in the note's place. Any two clients would store the same.
"""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from msgspec import msgpack

from matrix.client.history.features import Kinds, features_of
from matrix.client.query.jobs import JobReader, Table, read_job
from matrix.client.session import Pending, Session
from matrix.home import keys
from matrix.model.errors import InputError
from matrix.model.requests import CATALOGUE, PutHistory
from matrix.model.states import StateCode
from matrix.peers import host_name
from matrix.planning.prediction import Sample

KINDS_PER_SHELF = 4
"""A kind's first byte picks one of 256 shelves, each of which keeps its most recently used."""
KINDS_PER_JOB = 128
JOBS_PER_KIND = 32
SAMPLES_PER_KIND = 512
SAMPLES_PER_JOB = 256
LONGEST_KEPT = 32
"""Of a job's sample. They are few, and decide when the job ends."""
NOTES_PER_KIND = 8
JOBS_READ = 3
"""For one kind, in one go."""
TASKS_READ, TASKS_READ_IF_PLANNED = 1024, 16_384
CHUNKS_READ, CHUNKS_READ_IF_OPEN = 256, 16

_KIND_BYTES = 8
_NOTE = msgpack.encode(None)

_Entries = dict[int, bytes]
"""One kind's, by job."""


class Past(NamedTuple):
    samples: list[Sample]
    """Oldest first."""
    jobs: list[int]
    hosts: frozenset[str] = frozenset()
    """Where the kind's next tasks may run: the hosts that take work now, if a cluster is up."""


class History:
    """With a table that is no session, or without `may_write`, it stores nothing."""

    def __init__(self, table: Table, *, may_write: bool = True) -> None:
        self._table = table
        self._session = table if may_write and isinstance(table, Session) else None
        self._shelves: dict[bytes, dict[bytes, _Entries]] = {}
        self._read: dict[int, dict[bytes, list[Sample]]] = {}
        self._writes: list[Pending[None]] = []

    def recall(self, kind: bytes) -> Past:
        entries = self._entries(_name(kind))
        noted = [job for job in sorted(entries, reverse=True) if entries[job] == _NOTE]
        fresh: dict[int, list[Sample]] = {}
        for job in noted:
            if len(fresh) < JOBS_READ and (samples := self._learn(job, kind)):
                fresh[job] = samples
        members = self._table.view.members if isinstance(self._table, Session) else ()
        past = Past([], [], frozenset(host_name(one) for one in members if not one.draining))
        for job in sorted(entries.keys() | fresh.keys()):
            stored = entries.get(job, _NOTE)
            if some := fresh.get(job) or msgpack.decode(stored, type=list[Sample] | None):
                past.samples.extend(some)
                past.jobs.append(job)
        return past

    def note(self, kinds: Iterable[bytes], job: int) -> None:
        for kind in kinds:
            self._put(_name(kind), job, _NOTE)

    def digest(self, reader: JobReader) -> dict[bytes, list[Sample]]:
        """A sample of the job's successes by kind, which is stored if the job has ended."""
        summary = reader.summary()
        found = self._read[reader.id] = _sample(reader) if summary.succeeded else {}
        if summary.is_finished:
            for kind, samples in found.items():
                self._put(_name(kind), reader.id, msgpack.encode(samples))
        return found

    def flush(self) -> None:
        """Returns when all that was written is stored."""
        while self._writes:
            self._writes.pop().result()

    def _learn(self, job: int, kind: bytes) -> list[Sample]:
        if job not in self._read:
            self._read[job] = {}
            with suppress(InputError):  # It is being forgotten, and was digested for that.
                if reader := read_job(self._table, job):
                    self.digest(reader)
        return self._read[job].get(kind, [])

    def _entries(self, name: bytes) -> _Entries:
        if (shelf := self._shelves.get(name[:1])) is None:
            shelf = {}
            for key, entry in self._table.scan(CATALOGUE, keys.HISTORY + name[:1]):
                its_name, job = key[len(keys.HISTORY) : -4], int.from_bytes(key[-4:])
                shelf.setdefault(its_name, {})[job] = entry
            self._shelves[name[:1]] = shelf
        return shelf.setdefault(name, {})

    def _put(self, name: bytes, job: int, entry: bytes) -> None:
        """Also removes what no longer fits, so that history stays within its bounds."""
        entries = self._entries(name)
        entries[job] = entry
        self._write(name, job, entry)
        shelf = self._shelves[name[:1]]
        newest = sorted(shelf, key=lambda one: max(shelf[one], default=0), reverse=True)
        surplus = [(one, job) for one in newest[KINDS_PER_SHELF:] for job in shelf[one]]
        for one, old in {*surplus, *((name, job) for job in _surplus(entries))}:
            del shelf[one][old]
            self._write(one, old, None)

    def _write(self, name: bytes, job: int, entry: bytes | None) -> None:
        if self._session is not None:
            request = PutHistory(name + job.to_bytes(4), entry)
            self._writes.append(self._session.send(CATALOGUE, request))


def _name(kind: bytes) -> bytes:
    return hashlib.blake2b(kind, digest_size=_KIND_BYTES).digest()


def _surplus(entries: _Entries) -> Iterator[int]:
    notes = jobs = samples = 0
    for job in sorted(entries, reverse=True):
        if entries[job] == _NOTE:
            if (notes := notes + 1) > NOTES_PER_KIND:
                yield job
        elif (jobs := jobs + 1) > JOBS_PER_KIND or samples >= SAMPLES_PER_KIND:
            yield job
        else:
            samples += len(msgpack.decode(entries[job]))


def _sample(reader: JobReader) -> dict[bytes, list[Sample]]:
    found: dict[bytes, list[Sample]] = {}
    for kind, sample in _successes(reader):
        if kind in found or len(found) < KINDS_PER_JOB:
            found.setdefault(kind, []).append(sample)
    draw = random.Random(reader.id)
    for samples in found.values():
        samples.sort(key=lambda sample: sample.seconds, reverse=True)
        rest = samples[LONGEST_KEPT:]
        rest = [sample for sample in rest if sample.features] or rest
        samples[LONGEST_KEPT:] = draw.sample(rest, min(len(rest), SAMPLES_PER_JOB - LONGEST_KEPT))
        # A whole job is predicted at once, so no method may get credit for a task's neighbours.
        draw.shuffle(samples)
    return found


def _successes(reader: JobReader) -> Iterator[tuple[bytes, Sample]]:
    """Those of the job's first tasks. What a resumed job inherited ran in another."""
    job = reader.job
    is_planned = job.spec.order == "longest" or job.spec.demand.max_cpus
    left = TASKS_READ_IF_PLANNED if is_planned else TASKS_READ
    namers = cache(lambda kind: Kinds(reader.spec(kind)))
    for number in range(CHUNKS_READ_IF_OPEN if job.open_in_epoch else min(job.chunks, CHUNKS_READ)):
        last = {result.offset: result for batch in reader.batches(number) for result in batch}
        if not last or reader.state(number).is_lost:
            continue
        chunk, indexes = reader.inputs(number)
        spec, kinds = reader.spec(chunk.spec_id), namers(chunk.spec_id)
        traits = features_of(spec, chunk)
        for offset, result in sorted(last.items()):
            if result.code == StateCode.SUCCEEDED and result.origin is None:
                task = indexes[offset], chunk.values(offset, indexes[offset])
                outcome, features = result.outcome, traits.get(offset, {})
                sample = Sample(
                    max(0.0, outcome.ended - outcome.started),
                    features,
                    kinds.likeness(*task, features),
                    result.cpus
                    if spec.demand.max_cpus
                    else spec.demand.cpus * (spec.demand.ranks or 1),
                    result.nodes[0] if len(result.nodes) == 1 else "",
                    outcome.max_rss_bytes,
                    result.hosts[0] if len(set(result.hosts)) == 1 else None,
                )
                yield kinds.of(*task), sample
        if (left := left - len(last)) <= 0:
            return
