"""Where each record lives in a partition. All that belongs to a job shares a prefix.

A function that is called without its last argument gives the prefix of all such keys.
"""

from typing import Protocol, TypeVar

from msgspec import msgpack

from matrix.model.compression import inflated

T = TypeVar("T")

LAST_ID = b"last"
NAMES = b"n"
"""In the catalogue: each job's name."""
DURABLE = b"d"
"""In the catalogue: the name of each durable job, again."""
OUTLINES = b"f"
"""In the catalogue: the outline of each job that has one."""
ACTIVE_JOBS = b"a"
"""Jobs that are not finished."""
ACTIVE_CHUNKS = b"o"
"""Released chunks that have unfinished tasks, or counts that their job's home still lacks."""
JOBS = b"j"
HISTORY = b"h"
"""In the catalogue: what clients have learnt from jobs. It outlives the jobs."""
POLICIES, POLICY_STATES, HOLDINGS = b"pp", b"ps", b"ph"
"""In the catalogue: the first two by the policy's name, and the last by the pilot's."""
_OF_NO_JOB = (LAST_ID, HISTORY, POLICIES, POLICY_STATES, HOLDINGS)


def name(job: int) -> bytes:
    return NAMES + job.to_bytes(4)


def durable(job: int) -> bytes:
    return DURABLE + job.to_bytes(4)


def outline(job: int) -> bytes:
    return OUTLINES + job.to_bytes(4)


def policy(name: str) -> bytes:
    return POLICIES + name.encode()


def policy_state(name: str) -> bytes:
    return POLICY_STATES + name.encode()


def active_job(job: int) -> bytes:
    return ACTIVE_JOBS + job.to_bytes(4)


def active_chunk(job: int, chunk: int | None = None) -> bytes:
    return ACTIVE_CHUNKS + job.to_bytes(4) + (b"" if chunk is None else chunk.to_bytes(4))


def job_prefix(job: int) -> bytes:
    return JOBS + job.to_bytes(4)


def record(job: int) -> bytes:
    return job_prefix(job) + b"r"


def layout(job: int) -> bytes:
    return job_prefix(job) + b"l"


def summary(job: int) -> bytes:
    return job_prefix(job) + b"s"


def chunk_counts(job: int, chunk: int) -> bytes:
    return job_prefix(job) + b"t" + chunk.to_bytes(4)


def counts_by_stamp(job: int, stamp: int | None = None) -> bytes:
    """Each chunk's latest counts again, in the order of change, for clients that follow the job."""
    return job_prefix(job) + b"u" + (b"" if stamp is None else stamp.to_bytes(8))


def spec(job: int, spec_id: int) -> bytes:
    return job_prefix(job) + b"k" + spec_id.to_bytes(4)


def spec_by_digest(job: int, digest: bytes) -> bytes:
    """The id of a spec that AddSpec has stored."""
    return job_prefix(job) + b"h" + digest


def last_spec(job: int) -> bytes:
    return job_prefix(job) + b"m"


def next_child_chunk(job: int) -> bytes:
    return job_prefix(job) + b"n"


def family_block(job: int, family: bytes, first: int | None = None) -> bytes:
    """The position of the task that has a block of chunk numbers, by that task's family."""
    prefix = job_prefix(job) + b"e" + len(family).to_bytes(1) + family
    return prefix if first is None else prefix + first.to_bytes(4)


def offspring(job: int, chunk: int) -> bytes:
    """What the tasks of this chunk have started: blocks of chunk numbers, and inner jobs."""
    return job_prefix(job) + b"f" + chunk.to_bytes(4)


def inner_job(job: int, inner: int | None = None) -> bytes:
    return job_prefix(job) + b"j" + (b"" if inner is None else inner.to_bytes(4))


def identities(job: int, chunk: int | None = None) -> bytes:
    return job_prefix(job) + b"d" + (b"" if chunk is None else chunk.to_bytes(4))


def release(job: int) -> bytes:
    """The job's latest Release that has reached this partition."""
    return job_prefix(job) + b"g"


def blob(job: int, name: bytes = b"") -> bytes:
    return job_prefix(job) + b"x" + name


def parents(job: int, chunk: int) -> bytes:
    return job_prefix(job) + b"p" + chunk.to_bytes(4)


def start_orders(job: int, chunk: int) -> bytes:
    return job_prefix(job) + b"o" + chunk.to_bytes(4)


def inputs(job: int, chunk: int) -> bytes:
    return job_prefix(job) + b"i" + chunk.to_bytes(4)


def state(job: int, chunk: int | None = None) -> bytes:
    return job_prefix(job) + b"c" + (b"" if chunk is None else chunk.to_bytes(4))


def results(job: int, chunk: int, batch: int | None = None) -> bytes:
    prefix = job_prefix(job) + b"b" + chunk.to_bytes(4)
    return prefix if batch is None else prefix + batch.to_bytes(4)


def unfinished_attempts(job: int, chunk: int, name: bytes = b"") -> bytes:
    """Lists of the attempts that gave their tasks no result, for the sake of their output."""
    return job_prefix(job) + b"a" + chunk.to_bytes(4) + name


def early_result(job: int, chunk: int) -> bytes:
    """The RecordResults of a speculative start, if it arrived before the chunk's Append."""
    return job_prefix(job) + b"y" + chunk.to_bytes(4)


def job_in(key: bytes) -> int | None:
    """The job that a key belongs to, if any."""
    return None if key.startswith(_OF_NO_JOB) else int.from_bytes(key[1:5])


def chunk_in(key: bytes) -> int:
    """The chunk of a `state`, `identities` or `active_chunk` key."""
    return int.from_bytes(key[-4:])


class Readable(Protocol):
    def get(self, key: bytes) -> bytes | None: ...


def load(partition: Readable, key: bytes, record_type: type[T]) -> T | None:
    stored = partition.get(key)
    return None if stored is None else msgpack.decode(inflated(stored), type=record_type)
