"""What `update`, `hold` and `retry` have changed in a job since it was submitted.

Specs are never rewritten. A node lays the job's overrides over a spec when it queues tasks.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from matrix.model.job import CHUNK_TASKS, MAX_SPECS, JobSpec, Limits, SpecId
from matrix.model.resources import Positive
from matrix.model.script import BatchScript

NO_LIMITS = Limits()
MAX_VARIANTS = 100_000
Bitmaps = dict[int, bytes]
"""Some tasks of a job: by chunk, a bit for each offset. A list would be slow to decode, as a job's
home does with its record for each batch of results."""


class Change(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is None stays as it is."""

    is_held: bool | None = None
    max_running: Positive | None = None
    priority: int | None = None
    limits: Limits = NO_LIMITS


class Variant(Struct, frozen=True, array_like=True, gc=False):
    """A stored spec with other limits, for tasks that were retried with those."""

    base: SpecId
    limits: Limits


class Overrides(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """They apply to attempts that have not begun. The highest version replaces all others."""

    version: int = 0
    is_held: bool = False
    max_running: Positive | None = None
    priority: int | None = None
    limits: Limits = NO_LIMITS
    variants: dict[SpecId, Variant] = {}
    """Their ids count down from the largest. Only task ranges and chunk states have such ids."""
    is_window_closed: bool = False
    """That of `--fill`. The job was held then, and if it is released, runs as any other."""

    @property
    def is_left_over(self) -> bool:
        """Whether the job is held beyond its window."""
        return self.is_window_closed and self.is_held

    def variant(self, spec_id: int) -> Variant:
        return self.variants.get(spec_id) or Variant(spec_id, self.limits)

    def applied_to(self, stored: JobSpec, spec_id: int) -> JobSpec:
        if not self.version:
            return stored
        limits = self.variant(spec_id).limits
        spec = limits.applied_to(stored)
        return replace(
            spec,
            script=_told_of_memory(spec) if limits.memory_bytes else spec.script,
            max_running=self.max_running or stored.max_running,
            priority=stored.priority if self.priority is None else self.priority,
            fill_until=None if self.is_window_closed else stored.fill_until,
        )

    def with_window_closed(self, *, holds: bool) -> "Overrides":
        is_held = self.is_held or holds
        return replace(self, version=self.version + 1, is_held=is_held, is_window_closed=True)

    def changed(self, change: Change) -> "Overrides":
        return replace(
            self,
            version=self.version + 1,
            is_held=self.is_held if change.is_held is None else change.is_held,
            max_running=change.max_running or self.max_running,
            priority=self.priority if change.priority is None else change.priority,
            limits=over(change.limits, self.limits),
            variants={
                spec_id: Variant(one.base, over(change.limits, one.limits))
                for spec_id, one in self.variants.items()
            },
        )

    def with_variants(
        self, spec_ids: Iterable[int], limits: Limits
    ) -> tuple["Overrides", dict[int, int]]:
        """Also returns, for each of these ids, that of its variant with the limits."""
        variants, new_ids = dict(self.variants), {}
        known = {variant: spec_id for spec_id, variant in variants.items()}
        for spec_id in spec_ids:
            old = self.variant(spec_id)
            wanted = Variant(old.base, over(limits, old.limits))
            new_ids[spec_id] = known.setdefault(wanted, MAX_SPECS - 1 - len(variants))
            variants[new_ids[spec_id]] = wanted
        return replace(self, version=self.version + 1, variants=variants), new_ids


class RetryScope(Struct, frozen=True, array_like=True):
    """How a retry differs from running again, unchanged, all that did not succeed."""

    only: Bitmaps | None = None
    """None stands for all tasks."""
    spec_ids: dict[SpecId, SpecId] = {}
    """The variants that replace these specs, except for tasks that were skipped."""
    failures_left: int = 0
    """The failed tasks outside `only`. They no longer count against --max-fails."""

    def includes(self, chunk: int, offset: int) -> bool:
        return self.only is None or bool(int.from_bytes(self.only.get(chunk, b"")) >> offset & 1)


def bitmaps_of(positions: Iterable[int]) -> Bitmaps:
    """A position is chunk * CHUNK_TASKS + offset."""
    bits = defaultdict[int, int](int)
    for position in positions:
        bits[position // CHUNK_TASKS] |= 1 << position % CHUNK_TASKS
    return {chunk: some.to_bytes(CHUNK_TASKS // 8) for chunk, some in sorted(bits.items())}


def _told_of_memory(spec: JobSpec) -> BatchScript | None:
    """Scripts size their heaps and buffers by Slurm's variable, which must state the new limit."""
    script, demand = spec.script, spec.demand
    if script is None:
        return None
    megabytes = (demand.memory_bytes or 0) / 2**20
    if (name := b"SLURM_MEM_PER_CPU") in script.variables:
        megabytes /= demand.cpus
    else:
        name, ranks = b"SLURM_MEM_PER_NODE", demand.ranks or 1
        megabytes *= demand.ranks_per_node or math.ceil(ranks / (demand.whole_nodes or 1))
    return replace(script, variables=script.variables | {name: b"%d" % math.ceil(megabytes)})


def over(limits: Limits, others: Limits) -> Limits:
    return Limits(limits.memory_bytes or others.memory_bytes, limits.timeout_s or others.timeout_s)
