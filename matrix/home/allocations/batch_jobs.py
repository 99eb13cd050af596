"""What becomes of a policy's batch jobs, as the cluster and the batch system tell of them.

Each function returns the policy's next state. A job is recorded before it is submitted, and stays
until a listing shows that it has ended. So every job that may be running counts against the limits.
"""

from collections import Counter
from collections.abc import Container, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from matrix.model.policies import (
    CALL_S,
    MARGIN_S,
    BatchJob,
    Listed,
    ListedJob,
    ListJobs,
    Policy,
    PolicyState,
)
from matrix.peers import PilotNodes

FAILURES = 3
"""So many allocations in a row that fail to start, or finish nothing, pause the policy."""
UNANSWERED_S = 2 * CALL_S
"""After this long a submission has either reached the batch system, or never will."""
SORTS_KEPT = 8


class InCluster(NamedTuple):
    """What the cluster knows of allocations, by the names of their batch jobs."""

    present: Mapping[str | None, PilotNodes] = {}
    """Those that take work."""
    members: Container[str | None] = ()
    """Those that have any node in the view."""
    busy: Container[str | None] = ()
    with_results: Container[str | None] = ()


def paused(state: PolicyState, reason: str) -> PolicyState:
    return state if state.is_paused else replace(state, is_paused=True, reason=reason)


def troubled(state: PolicyState, reason: str) -> PolicyState:
    return state if state.is_paused else replace(state, reason=reason)


def resumed(state: PolicyState, now: float) -> PolicyState:
    return replace(state, is_paused=False, reason=None, failures=0, listed_at=None, resumed_at=now)


def with_job(state: PolicyState, job: BatchJob) -> PolicyState:
    return replace(state, jobs=tuple(job if one.name == job.name else one for one in state.jobs))


def without_job(state: PolicyState, name: str) -> PolicyState:
    return replace(state, jobs=tuple(job for job in state.jobs if job.name != name))


def after_survey(policy: Policy, state: PolicyState, seen: InCluster, now: float) -> PolicyState:
    present = seen.present
    for job in state.jobs:
        if job.dismissed_at and job.name in seen.members:
            # It is slow to go, or has stayed as the last and has found work again.
            is_back = job.name in present and job.name in seen.busy
            state = with_job(state, replace(job, dismissed_at=None if is_back else now))
        elif job.has_joined and job.is_running and job.name not in present:
            state = with_job(state, replace(job, left_at=now))
            if not (job.has_results or job.dismissed_at):
                state = _failed(state, job, "ended with no task finished")
    for job in state.jobs:
        if job.name not in present or job.dismissed_at:
            continue
        pilot, capacities = present[job.name]
        began = now if pilot.began_at is None else pilot.began_at
        if job.pilot not in (None, pilot.name):
            state, job = _requeued(policy, state, job, began)
        has_results = job.has_results or job.name in seen.with_results
        if has_results and not (job.has_results or state.is_paused):
            state = replace(
                state, failures=0, reason=state.reason if state.are_nodes_refused else None
            )
        if fresh := [one for one in capacities.values() if one not in state.seen]:
            state = replace(state, seen=(*state.seen, fresh[0])[-SORTS_KEPT:])
        job = replace(job, pilot=pilot.name, has_results=has_results, is_cancelled=False)
        state = with_job(state, replace(job, started_at=job.started_at or began, left_at=None))
    return state


def after_dismissal(state: PolicyState, name: str, now: float, *, has_queued: bool) -> PolicyState:
    """An allocation that came when the work was done is not to blame for finishing nothing."""
    for job in state.jobs:
        if job.name == name and job.dismissed_at is None:
            state = with_job(state, replace(job, dismissed_at=now, left_at=now))
            if has_queued and not job.has_results:
                state = _failed(state, job, "could run none of the queued tasks")
    return state


def after_listing(
    policy: Policy, state: PolicyState, asked: ListJobs, listed: Listed, asked_at: float, now: float
) -> PolicyState:
    found, cancelled = {one.name: one for one in listed.jobs}, []
    for job in [job for job in state.jobs if job.name in asked.names]:
        one = found.get(job.name)
        if one is not None and one.state != "ended":
            state = _as_listed(policy, state, job, one, asked_at, now)
        elif one or asked.names[job.name] or asked_at > job.made_at + UNANSWERED_S:
            job = replace(job, id=one.id if one else job.id)
            state, log = without_job(state, job.name), listed.logs.get(job.name)
            if job.started_at is not None or log is not None or (one and one.used_s):
                state = _ended(policy, state, job, one, log, now)
            elif job.id is not None and not (job.is_cancelled or _is_excused(state, job)):
                cancelled.append(job)
    known = {job.name for job in state.jobs}
    for one in listed.jobs:
        if one.state != "ended" and one.name not in known:
            taken = Counter(job.chain for job in state.jobs if job.is_running)
            chain, since = min(range(policy.chains), key=taken.__getitem__), now - (one.used_s or 0)
            stray = BatchJob(name=one.name, chain=chain, pending_at=since, is_stray=True)
            state = replace(state, jobs=(*state.jobs, stray))
            state = _as_listed(policy, state, stray, one, asked_at, now)
    if cancelled and not any(job.is_pending for job in state.jobs):
        ids = ", ".join(str(job.id) for job in cancelled[:5])
        state = paused(state, f"its pending jobs were cancelled, or never wrote their logs: {ids}")
    for job in cancelled:
        state = _failed(state, job, "was cancelled before it started")
    return within_budget(policy, replace(state, listed_at=asked_at))


def can_afford_another(policy: Policy, state: PolicyState) -> bool:
    """Each job that has not ended is charged its whole time limit."""
    charged_s = state.spent_s + (len(state.jobs) + 1) * policy.cost_s
    return policy.budget_s is None or charged_s <= policy.budget_s + 1e-6


def within_budget(policy: Policy, state: PolicyState) -> PolicyState:
    if state.jobs or policy.budget_s is None or can_afford_another(policy, state):
        return state
    hours = f"{state.spent_s / 3600:.4g} of its {policy.budget_s / 3600:.4g} node-hours"
    return paused(state, f"it has spent {hours}, and another allocation could exceed that budget")


def _as_listed(
    policy: Policy, state: PolicyState, job: BatchJob, one: ListedJob, asked_at: float, now: float
) -> PolicyState:
    job = replace(job, id=one.id, why_pending=one.why_pending if one.state == "pending" else "")
    if job.has_joined and job.is_running:
        return with_job(state, job)  # The cluster knows better, and sooner.
    if job.is_cancelled:
        job = replace(job, is_cancelled=False, left_at=None)
    if one.state == "pending":
        if job.started_at is not None:
            state, job = _requeued(policy, state, job, now)
        return with_job(state, replace(job, pending_at=asked_at))
    started_at = (
        job.pending_at if one.used_s is None else max(job.pending_at, asked_at - one.used_s)
    )
    left_at = job.left_at or (now if one.state == "ending" else None)
    return with_job(state, replace(job, started_at=job.started_at or started_at, left_at=left_at))


def _requeued(
    policy: Policy, state: PolicyState, job: BatchJob, by: float
) -> tuple[PolicyState, BatchJob]:
    """The job's first run ended `by` then at the latest, and it has not started again before."""
    run_s = min(max((job.left_at or by) - (job.started_at or by), 0.0), policy.time_s)
    again = BatchJob(name=job.name, chain=job.chain, id=job.id, pending_at=by, made_at=job.made_at)
    return replace(state, spent_s=state.spent_s + policy.nodes_each * run_s), again


def _ended(
    policy: Policy,
    state: PolicyState,
    job: BatchJob,
    one: ListedJob | None,
    log: str | None,
    now: float,
) -> PolicyState:
    if one is not None and one.used_s is not None:
        run_s = one.used_s + 1  # It is rounded down.
    else:
        ended_by = now if job.dismissed_at is None else min(now, job.dismissed_at + MARGIN_S)
        run_s = ended_by - (job.started_at or job.pending_at)
    spent_s = state.spent_s + policy.nodes_each * min(max(run_s, 0.0), policy.time_s)
    state = replace(state, spent_s=spent_s)
    if job.has_joined or job.is_cancelled:
        return state
    said = f"Its log, allocations/{job.name}.log, ends:\n{log}" if log else "It printed nothing"
    return _failed(state, job, f"did not start its nodes. {said}")


def _is_excused(state: PolicyState, job: BatchJob) -> bool:
    """A job from before `alloc resume` may have failed for a cause that the user has mended."""
    return job.pending_at < state.resumed_at


def _failed(state: PolicyState, job: BatchJob, what: str) -> PolicyState:
    if state.is_paused or _is_excused(state, job):
        return state
    state = replace(state, failures=state.failures + 1, reason=f"job {job.id or job.name} {what}")
    if state.failures < FAILURES:
        return state
    return paused(
        state, f"{FAILURES} allocations in a row came to nothing. The last: {state.reason}"
    )
