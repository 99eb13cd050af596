"""Samples of each kind of task's earlier runs, which clients keep in the catalogue.

There is an entry for each kind and job, so no two submissions write the same one. An entry starts
*unsampled*: it says only that the job has tasks of that kind. The next client that needs the kind
reads the job's results, and if the job has ended, stores a sample of them in the entry. Any two
clients would store the same sample.
"""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.hashes import blake2b
from matrix.client.history.features import KindNamer, features_of, is_sized_by_history
from matrix.client.query.reader import ChunkInputs, JobReader, Table, read_job
from matrix.client.session import PendingAnswer, Session
from matrix.home import keys
from matrix.model.errors import InputError
from matrix.model.records import Result
from matrix.model.requests import CATALOGUE, PutHistory
from matrix.model.states import StateCode
from matrix.peers import host_name, settings_of
from matrix.planning.sample import Sample

KINDS_PER_BUCKET = 4
"""The first byte of a kind's hash picks one of 256 buckets. Each keeps its latest kinds."""
KINDS_PER_JOB = 128
JOBS_PER_KIND = 32
SAMPLES_PER_KIND = 512
SAMPLES_PER_JOB = 256
LONGEST_KEPT = 32
"""A job's sample always has its longest tasks. They are few, and decide when the job ends."""
RARE_KEPT = 8
"""It also has so many runs of each width and CPU model, if there is room."""
UNSAMPLED_PER_KIND = 8
JOBS_READ = 3
"""One `recall` takes samples from at most this many unsampled jobs."""
TASKS_READ, TASKS_READ_IF_PLANNED = 1024, 16_384
CHUNKS_READ, CHUNKS_READ_IF_OPEN = 256, 16
CHUNKS_SPREAD = 8
"""The results of a job that has ended are taken from so many chunks or more."""

_KIND_BYTES = 8
_UNSAMPLED = msgpack.encode(None)

_Entries = dict[int, bytes]
"""One kind's entries, by job."""


class KindHistory(NamedTuple):
    """What history knows of one kind."""

    samples: list[Sample]
    """Oldest first."""
    jobs: list[int]
    hosts: frozenset[str] = frozenset()
    """Where the kind's next tasks may run: the hosts that take work now, if a cluster is up."""
    cpu_models: Mapping[str, str] = {}
    """Of those hosts."""
    counts: Sequence[int] = ()
    """How many of `samples` each of `jobs` gave."""


class History:
    """Reads and writes history. It writes only with `may_write`, and to a cluster that is up.

    It reads each kind once, so that it can serve a burst of submissions.
    """

    def __init__(self, table: Table, *, may_write: bool = True) -> None:
        self._table = table
        self._session = table if may_write and isinstance(table, Session) else None
        self._buckets: dict[bytes, dict[bytes, _Entries]] = {}
        self._read: dict[int, dict[bytes, list[Sample]]] = {}
        self._recalled: dict[bytes, KindHistory] = {}
        self._added = Counter[bytes]()
        self._writes: list[PendingAnswer[None]] = []

    def recall(self, kind: bytes) -> KindHistory:
        if kind not in self._recalled:
            self._recalled[kind] = self._recall(kind)
        return self._recalled[kind]

    def _recall(self, kind: bytes) -> KindHistory:
        entries = self._entries(_hash(kind))
        unsampled = [job for job in sorted(entries, reverse=True) if entries[job] == _UNSAMPLED]
        fresh: dict[int, list[Sample]] = {}
        for job in unsampled:
            if len(fresh) < JOBS_READ and (samples := self._learn(job, kind)):
                fresh[job] = samples
        members = self._table.view.members if isinstance(self._table, Session) else ()
        hosts = {host_name(one): settings_of(one).cpu_model for one in members if not one.draining}
        by_job: dict[int, list[Sample]] = {}
        for job in sorted(entries.keys() | fresh.keys()):
            stored = entries.get(job, _UNSAMPLED)
            if some := fresh.get(job) or msgpack.decode(stored, type=list[Sample] | None):
                # The first release stored no time at all for a task whose clock was set back.
                by_job[job] = [sample for sample in some if sample.seconds > 0]
        samples, counts = list(chain(*by_job.values())), list(map(len, by_job.values()))
        return KindHistory(samples, list(by_job), frozenset(hosts), hosts, counts)

    def add_job(self, kinds: Iterable[bytes], job: int) -> None:
        for kind in kinds:
            if self._added[kind] < UNSAMPLED_PER_KIND:  # Any more would only replace those.
                self._added[kind] += 1
                self._put(_hash(kind), job, _UNSAMPLED)

    def sample_job(self, reader: JobReader) -> dict[bytes, list[Sample]]:
        """A sample of the job's successes by kind, which is stored if the job has ended."""
        summary = reader.summary()
        found = self._read[reader.id] = _sample(reader) if summary.succeeded else {}
        if summary.is_finished:
            for kind, samples in found.items():
                self._put(_hash(kind), reader.id, msgpack.encode(samples))
        return found

    def flush(self) -> None:
        """Returns when all that was written is stored."""
        while self._writes:
            self._writes.pop().result()

    def _learn(self, job: int, kind: bytes) -> list[Sample]:
        if job not in self._read:
            self._read[job] = {}
            with suppress(InputError):  # `forget` is erasing the job, and has sampled it.
                if reader := read_job(self._table, job):
                    self.sample_job(reader)
        return self._read[job].get(kind, [])

    def _entries(self, hashed: bytes) -> _Entries:
        if (bucket := self._buckets.get(hashed[:1])) is None:
            bucket = {}
            for key, entry in self._table.scan(CATALOGUE, keys.HISTORY + hashed[:1]):
                its_hash, job = key[len(keys.HISTORY) : -4], int.from_bytes(key[-4:])
                bucket.setdefault(its_hash, {})[job] = entry
            self._buckets[hashed[:1]] = bucket
        return bucket.setdefault(hashed, {})

    def _put(self, hashed: bytes, job: int, entry: bytes) -> None:
        """Also removes what no longer fits, so that history stays within its bounds."""
        entries = self._entries(hashed)
        entries[job] = entry
        self._write(hashed, job, entry)
        bucket = self._buckets[hashed[:1]]
        newest = sorted(bucket, key=lambda one: max(bucket[one], default=0), reverse=True)
        surplus = [(one, job) for one in newest[KINDS_PER_BUCKET:] for job in bucket[one]]
        for one, old in {*surplus, *((hashed, job) for job in _surplus(entries))}:
            del bucket[one][old]
            self._write(one, old, None)

    def _write(self, hashed: bytes, job: int, entry: bytes | None) -> None:
        if self._session is not None:
            request = PutHistory(hashed + job.to_bytes(4), entry)
            self._writes.append(self._session.send(CATALOGUE, request))


def _hash(kind: bytes) -> bytes:
    return blake2b(kind, digest_size=_KIND_BYTES).digest()


def _surplus(entries: _Entries) -> Iterator[int]:
    """The jobs whose entries are beyond the limits for one kind."""
    unsampled = jobs = samples = 0
    for job in sorted(entries, reverse=True):
        if entries[job] == _UNSAMPLED:
            if (unsampled := unsampled + 1) > UNSAMPLED_PER_KIND:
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
    return {kind: _thinned(_with_models(samples), draw) for kind, samples in found.items()}


def _thinned(samples: list[Sample], draw: random.Random) -> list[Sample]:
    samples = sorted(samples, key=lambda sample: sample.seconds, reverse=True)
    kept, rest = samples[:LONGEST_KEPT], samples[LONGEST_KEPT:]
    measured = [sample for sample in rest if sample.features] or rest
    # Each width and model is drawn from by itself, or the few runs that show one would be lost.
    strata: dict[tuple[int, str], list[Sample]] = {}
    for sample in measured:
        strata.setdefault((sample.cpus, sample.cpu_model), []).append(sample)
    room, left = SAMPLES_PER_JOB - LONGEST_KEPT, len(measured)
    for number, some in enumerate(sorted(strata.values(), key=len)):
        fewest = min(RARE_KEPT, room // (len(strata) - number))
        count = min(len(some), max(fewest, room * len(some) // left))
        room, left = room - count, left - len(some)
        weight = len(some) / max(1, count) * len(rest) / len(measured)
        drawn = draw.sample(some, count)
        kept += drawn if weight == 1 else (replace(one, weight=weight) for one in drawn)
    # A whole job is predicted at once, so a predictor must not learn from the tasks' order.
    draw.shuffle(kept)
    return kept


def _with_models(samples: list[Sample]) -> list[Sample]:
    """The result of a very short run has no CPU model, but another of its host may."""
    models = {one.host: one.cpu_model for one in samples if one.host and one.cpu_model}
    return [
        replace(one, cpu_model=models[one.host])
        if one.host in models and not one.cpu_model
        else one
        for one in samples
    ]


def _successes(reader: JobReader) -> Iterator[tuple[bytes, Sample]]:
    """Each success that is read, with its kind. Inherited ones ran in other jobs."""
    namers = cache(lambda spec_id: KindNamer(reader.spec(spec_id)))
    for (chunk, indexes), results in _results(reader):
        by_offset = features_of(reader.spec, chunk)
        for result in results:
            offset, seconds = result.offset, result.outcome.seconds
            if result.code == StateCode.SUCCEEDED and result.origin is None and seconds is not None:
                namer = namers(chunk.spec_id_at(offset))
                spec = namer.spec
                task = indexes[offset], chunk.values(offset, indexes[offset])
                outcome, features = result.outcome, by_offset.get(offset, {})
                sample = Sample(
                    seconds,
                    features,
                    namer.likeness(*task, features),
                    result.cpus
                    if spec.demand.max_cpus
                    else spec.demand.cpus * (spec.demand.ranks or 1),
                    result.nodes[0] if len(result.nodes) == 1 else "",
                    outcome.max_rss_bytes,
                    result.hosts[0] if len(set(result.hosts)) == 1 else None,
                    result.cpu_model,
                    spec.demand.ranks or 1,
                )
                yield namer.of(*task), sample


def _results(reader: JobReader) -> list[tuple[ChunkInputs, list[Result]]]:
    """The last results of some chunks' tasks. Of twice as many as are wanted, a part at random."""
    job, is_spread = reader.job, _may_spread(reader)
    is_planned, read, wanted = job.spec.order == "longest", 0, TASKS_READ
    count = CHUNKS_READ if job.open_in_epoch else min(job.chunks, CHUNKS_READ)
    found: list[tuple[ChunkInputs, list[Result]]] = []
    for number in _at_even_steps(job.chunks) if is_spread else range(count):
        if job.open_in_epoch and number >= CHUNKS_READ_IF_OPEN and not is_planned:
            break
        last = {result.offset: result for batch in reader.batches(number) for result in batch}
        if not last or reader.state(number).is_lost:
            continue
        inputs = reader.inputs(number)
        found.append((inputs, [last[offset] for offset in sorted(last)]))
        # A workflow's tasks may be sized by history though the job's own spec is not.
        specs = map(reader.spec, set(inputs.chunk.spec_ids or [inputs.chunk.spec_id]))
        is_planned = is_planned or any(map(is_sized_by_history, specs))
        read, wanted = read + len(last), TASKS_READ_IF_PLANNED if is_planned else TASKS_READ
        if read >= wanted and (len(found) >= CHUNKS_SPREAD or not is_spread):
            break
    if read < 2 * wanted:
        return found
    draw = random.Random(reader.id)
    kept = set(draw.sample(range(read), wanted))
    turns = iter(range(read))
    return [(inputs, [one for one in some if next(turns) in kept]) for inputs, some in found]


def _may_spread(reader: JobReader) -> bool:
    """Not while only the first tasks may have ended, nor if only they have features.

    A run with no features says little of a task whose features are known.
    """
    job = reader.job
    if job.open_in_epoch or job.chunks < 2 or not reader.summary().is_finished:
        return False
    ends = 0, job.chunks - 1
    if any(reader.state(one).is_lost for one in ends):
        return False
    first, last = (reader.inputs(one).chunk.features for one in ends)
    return first is None or last is not None


def _at_even_steps(chunks: int) -> list[int]:
    """A few from first to last, and then some between them. The input may be sorted by size."""
    numbers = (
        round(step * (chunks - 1) / (count - 1))
        for count in (CHUNKS_SPREAD, 2 * CHUNKS_SPREAD, CHUNKS_READ)
        for step in range(count)
    )
    return list(dict.fromkeys(numbers))[:CHUNKS_READ]
