"""Which of a policy's batch jobs to cancel, and where the next one goes.

A policy has as many *chains* as it may have allocations. Each job waits for all the earlier jobs
of its chain to end, so the batch system itself keeps to --max-nodes. While there is work, one job
is a *successor*: it waits for the running ones, and so outlives a kill of them all. Any job may
fail before it has asked for another, so there are always enough to fail until the policy pauses.
Work that ends with its executor needs no successor, as that executor can ask for the next job.
"""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from matrix.home.allocations.batch_jobs import FAILURES
from matrix.model.policies import BatchJob, Policy, PolicyState

AHEAD = 20
"""How many jobs a login node queues, where allocations may not submit their successors."""


class Target(NamedTuple):
    allocations: int
    """How many should be running, or free to start. 0 if no task is queued."""
    is_calm: bool
    """No task has been queued for long enough that none is expected."""
    busy: Container[str]
    """The names of the jobs that run tasks."""
    is_shrinking: bool = False
    """For a while now, the policy has had a surplus."""
    has_agent: bool = False
    """No work would outlive its agent, which can replace any allocation."""


class ChainPosition(NamedTuple):
    """Where a new job goes: its chain, and the jobs that it waits for."""

    chain: int
    after: list[BatchJob]


def unwanted(policy: Policy, state: PolicyState, target: Target) -> list[BatchJob]:
    """The pending jobs to cancel, newest first, so that none starts as its predecessor goes."""
    pending = [job for job in reversed(state.jobs) if job.is_pending and job.id]
    if state.is_paused:
        return pending
    if target.is_calm:
        kept = [job for job in pending if any(name in target.busy for name in job.after)]
        if not kept and any(job.name in target.busy for job in state.jobs):
            # They stand in for a successor, and leave room to ask for one.
            kept = pending[1 - FAILURES :]
        return [job for job in pending if job not in kept[-FAILURES:]]
    live = _live(state)
    is_short = len(_unblocked(live)) < min(target.allocations, policy.chains)
    # Successors that are alone in their chain keep that empty while they wait for other chains.
    in_use = {job.chain for job in _unblocked(live)}
    alone = [job for job in _blocked(live) if job.chain not in in_use]
    in_the_way = alone if is_short and len({job.chain for job in live}) >= policy.chains else []
    strays = [job for job in live if job.is_stray and job.is_running]
    beside = [j for j in pending for s in strays if j.chain == s.chain and s.name not in j.after]
    excess = surplus(state, target) if target.is_shrinking else []
    going = {job.name for job in (*in_the_way, *beside, *excess)}
    return [job for job in pending if job.is_stray or job.name in going]


def surplus(state: PolicyState, target: Target) -> list[BatchJob]:
    """The newest jobs that are free to start, beyond twice as many as the work needs."""
    live = _live(state)
    awaited = {name for job in live for name in job.after}
    excess = len(_unblocked(live)) - 2 * target.allocations
    free = [job for job in reversed(_unblocked(live)) if job.is_pending and job.name not in awaited]
    return free[: max(0, excess)] if target.allocations else []


def next_position(policy: Policy, state: PolicyState, target: Target) -> ChainPosition | None:
    """None if the policy has all the jobs that it should, or must first learn a job's id."""
    live = _live(state)
    running = [job for job in live if job.has_joined]
    untried = len(live) - len(running)
    # Until an allocation has come to something, no more are at stake than may fail in a row.
    # Successors are not at stake while they wait for one that has.
    is_proven = any(job.has_results for job in running)
    at_stake = untried - len(_blocked(live)) if is_proven else untried
    if (state.failures or not state.seen) and at_stake >= FAILURES - state.failures:
        return None
    free = sorted(set(range(policy.chains)) - {job.chain for job in live})
    busy = [job for job in running if job.name in target.busy]
    behind = busy or (running if target.allocations else [])
    is_shallow = untried < FAILURES - state.failures or not _blocked(live)
    if len(_unblocked(live)) < target.allocations and free:
        chain, behind = free[0], []
    elif target.has_agent:
        return None
    elif behind and is_shallow:
        chain = max(behind, key=lambda job: job.started_at or 0).chain
    elif (
        live
        and target.allocations
        and (is_shallow or (state.are_nodes_refused and untried < AHEAD))
    ):
        lengths = Counter(job.chain for job in live)
        chain, behind = min(lengths, key=lengths.__getitem__), []
    else:
        return None
    after = [job for job in state.jobs if job.chain == chain or job in behind]
    return ChainPosition(chain, after) if all(job.id for job in after) else None


def _live(state: PolicyState) -> list[BatchJob]:
    """The jobs that are pending or running, and not on their way out."""
    return [job for job in state.jobs if job.left_at is None]


def _blocked(live: list[BatchJob]) -> list[BatchJob]:
    """Those that wait for another of them to end."""
    names = {job.name for job in live}
    return [job for job in live if job.is_pending and not names.isdisjoint(job.after)]


def _unblocked(live: list[BatchJob]) -> list[BatchJob]:
    blocked = {job.name for job in _blocked(live)}
    return [job for job in live if job.name not in blocked]
