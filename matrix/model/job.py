"""What a user submits."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from matrix.model.command import Command, Pattern
from matrix.model.errors import InputError
from matrix.model.estimate import Estimate
from matrix.model.process import ProcessState
from matrix.model.resources import Demand, Positive
from matrix.model.script import BatchScript

MAX_SPECS = 1 << 20
SpecId = Annotated[int, Meta(ge=0, lt=MAX_SPECS)]

Order = Literal["given", "name", "size", "random", "longest"]
Distribution = Literal["steal", "block", "cyclic", "self"]

Destination = Pattern | Literal["keep", "none"]
"""Where an output stream goes: a file per task, the store, or nowhere."""


class Python(Struct, frozen=True, omit_defaults=True):
    """The long-lived workers that run a job's function calls. The daemon never looks inside."""

    executable: bytes
    setup: bytes
    """Given to each worker before its first call."""
    takes_spec: bool = False
    """The worker is given the whole spec instead. One of the first release could not read that."""
    max_calls: Positive | None = None
    """A worker is replaced after so many."""
    run: int = 0
    """Of a durable job. It keeps each run of the script from the workers of the last."""


class JobSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options that tasks of a job have in common. Most jobs have one spec, with id 0.

    The options that concern the whole job are read only from spec 0: `after`, `after_any`, `order`,
    `distribution` and `batch`.
    """

    command: Command
    directory: bytes
    """The submitter's working directory. Relative patterns start here."""
    environment: dict[bytes, bytes] = {}
    """The submitter's environment."""
    name: str | None = None
    demand: Demand = Demand()
    timeout_s: float | None = None
    grace_s: float = 10.0
    retries: int = 0
    priority: int = 0
    max_running: Positive | None = None
    max_fails: Positive | None = None
    cwd: Pattern | None = None
    env: dict[bytes, Pattern] = {}
    stdout: Destination = "keep"
    stderr: Destination = "keep"
    python: Python | None = None
    """If set, a task's values go to a function worker, and `command` only describes it."""
    after: tuple[int, ...] = ()
    """Jobs whose tasks must all have succeeded."""
    after_any: tuple[int, ...] = ()
    """Jobs that must have ended."""
    after_each: tuple[int, ...] = ()
    """Jobs in which these tasks have parents. Only clients read it."""
    entry: str | None = None
    """The node that is granted every task. By default each chunk starts at its home."""
    restartable: bool = False
    """The tasks start however little of a node's walltime is left."""
    order: Order = "given"
    """What `Chunk.start_orders` was made from."""
    distribution: Distribution = "steal"
    batch: Positive = 1
    """Tasks per message, under the `self` distribution."""
    inputs: tuple[Pattern, ...] = ()
    """Globs of the files that a task reads. One without a wildcard names a file or a directory."""
    outputs: tuple[Pattern, ...] = ()
    """The same, of what it writes."""
    columns: tuple[str, ...] = ()
    """The header of the sheet whose cells are a task's first values. Only clients read it."""
    append: bool = False
    """The files of `stdout` and `stderr` are added to, and not emptied."""
    process: ProcessState | None = None
    """The submitter's, which its tasks inherit. The first release does not record it."""
    script: BatchScript | None = None
    """If set, `command` runs it, and `demand` has ranks and launches once."""
    depth: int = 0
    """How many tasks are above these, each of which has submitted the next."""
    is_streamed: bool = False
    """An executor prints their output while they run. Only clients read it."""
    kind: str | None = None
    """The name under which history keeps these tasks, if one was given. Only clients read it."""
    fill_until: float | None = None
    """For `--fill`: when its window closes, in the cluster's time. Infinity if it has no window."""

    @property
    def has_window(self) -> bool:
        return self.fill_until not in (None, math.inf)

    @property
    def needed_s(self) -> float | None:
        """The time that a node must have left for a task to start, whatever history says."""
        return None if self.restartable else self.timeout_s

    @property
    def emptied(self) -> tuple[Destination, ...]:
        """The streams whose files an attempt empties, and which tasks therefore may not share."""
        return () if self.append else (self.stdout, self.stderr)

    @property
    def earlier_jobs(self) -> set[int]:
        """The jobs that this one comes after, in any way."""
        return {*self.after, *self.after_any, *self.after_each}


def unfit_as_name(name: str) -> str | None:
    """Says why a job cannot have this name, if it cannot."""
    if name in ("", "last") or name.isdecimal():
        return f"{name!r} cannot name a job: it would be taken for another's id."
    if not (name.isprintable() and len(name) <= 200):
        return "a job's name is at most 200 printable characters."
    return None


def checked_kind(kind: object) -> str:
    if not (isinstance(kind, str) and kind.strip() and kind.isprintable() and len(kind) <= 200):
        raise InputError(f"a kind is a name of 1 to 200 printable characters, not {kind!r:.220}.")
    return kind


class Parent(Struct, frozen=True, array_like=True, gc=False):
    """A task that another waits for."""

    chunk: int
    offset: int
    job: int | None = None
    """None for the same job."""
    may_fail: bool = False
    """The child may run if the parent has failed, as well as if it has succeeded."""


class Adopted(Struct, frozen=True, array_like=True, gc=False):
    """A task of a superseded job, whose running attempt a resumed job takes for its own."""

    job: int
    chunk: int
    offset: int
    index: int


class Limits(Struct, frozen=True, array_like=True, gc=False):
    """One task's own limits, where its spec has larger ones, by which the task is scheduled."""

    memory_bytes: int | None = None
    timeout_s: float | None = None

    def applied_to(self, spec: JobSpec) -> JobSpec:
        """A size takes the place of `--mem auto`."""
        demand = spec.demand
        if self.memory_bytes:
            demand = replace(demand, memory_bytes=self.memory_bytes, is_memory_auto=False)
        return replace(spec, demand=demand, timeout_s=self.timeout_s or spec.timeout_s)


class Chunk(Struct, frozen=True, array_like=True):
    """The inputs of up to CHUNK_TASKS tasks. A task's place in its chunk is its *offset*."""

    indexes: list[tuple[int, int, int]]
    """Ascending, as (start, stop, step) ranges."""
    rows: list[list[bytes]] | None = None
    """Each task's values. None in an array, where the one value is the index."""
    spec_id: SpecId = 0
    names: list[str] | None = None
    parents: dict[int, list[Parent]] = {}
    """By offset. The home stores parents apart, so a chunk that is read back has none."""
    start_orders: list[Positive] | None = None
    """Each task's place, from 1, in the order in which the job's tasks should start.

    The home stores these apart too. Either all chunks of a job have them or none has, and `block`
    and `cyclic` need them.
    """
    estimates: list[Estimate] | None = None
    """One estimate for each task, or one for all."""
    features: bytes | None = None
    """What predictions are made from. Only clients read it."""
    spec_ids: list[SpecId] | None = None
    """One for each task, in place of `spec_id`, if the tasks differ in their specs."""
    limits: dict[int, Limits] = {}
    """By offset."""
    pipelined: dict[int, list[int]] = {}
    """By offset: those of a call's `parents` that are earlier calls of this chunk, with its spec.

    Each is named once. The call may start before they are recorded, on the node that ran them.
    """
    dropped: frozenset[int] = frozenset()
    """The calls whose futures are gone, and whose only dependants are those in `pipelined`."""
    fused: dict[int, int] = {}
    """From a dropped call to its one dependant, which may take its value in the worker's memory.

    That is dropped too, and all its parents are pipelined.
    """
    identities: bytes | None = None
    """By which a rerun finds these calls. The home stores them apart, for clients."""

    def __len__(self) -> int:
        return sum(len(range(*span)) for span in self.indexes)

    def all_indexes(self) -> list[int]:
        return [index for span in self.indexes for index in range(*span)]

    def values(self, offset: int, index: int) -> list[bytes]:
        return [b"%d" % index] if self.rows is None else self.rows[offset]

    def spec_id_at(self, offset: int) -> int:
        return self.spec_ids[offset] if self.spec_ids else self.spec_id

    def estimate(self, offset: int) -> Estimate | None:
        return self.estimates[offset % len(self.estimates)] if self.estimates else None

    def tasks(self) -> Iterator[tuple[int, list[bytes]]]:
        """Each task's index and values."""
        for offset, index in enumerate(self.all_indexes()):
            yield index, self.values(offset, index)


CHUNK_TASKS = 1024
CHUNK_BYTES = 256 * 1024
"""A chunk closes once its values reach this size."""
MAX_TASKS = 100_000_000
MAX_PATHS = 4096
"""Inputs of one task, and outputs. Their stamps are part of its result."""
IDENTITY_BYTES = 38
"""What `Chunk.identities` has for each call."""
MAX_DEPTH = 32
MAX_CHILDREN = 10_000_000
"""The tasks that a job's own tasks may submit to it, in all."""
FIRST_CHILD_CHUNK, FIRST_CHILD_INDEX = 1 << 30, 1_000_000_001
"""Those have chunks and indexes of their own, so that a job's client need not ask for its."""
CHILD_CHUNKS = 4
"""A task reserves so many chunk numbers at a time."""
MAX_ORDERED_TASKS = 1_000_000
"""Tasks that have a start order, or resources of their own, are queued one by one."""
