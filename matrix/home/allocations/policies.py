"""The home of the policies: keeps their records, and has agents call the batch system.

An *agent* is a client that can run sbatch or qsub: `matrix work`, or a command on a login node.
A policy has one call out at a time. The answer that carries a submission leaves only once the job
is recorded, so after any crash a listing finds the job by its name, or shows that there is none.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.home.allocations import batch_jobs, chains
from matrix.home.allocations.batch_jobs import UNANSWERED_S, InCluster
from matrix.home.allocations.demand import needs
from matrix.home.allocations.survey import Findings
from matrix.model import policies as p
from matrix.model.policies import BatchCall, BatchJob, Policy, PolicyState, Prospect
from matrix.model.requests import NextCall, SetPolicy
from matrix.model.settings import Pilot
from matrix.peers import Peers
from zht.errors import Refused
from zht.service import Partition

LIST_S = 30.0
"""How often the batch system is asked for its jobs, by all the policies together."""
HURRIED_S = 15.0
"""The same, while a submission waits for a listing."""
TRUSTED_S = 10.0
"""With no allocation running, a user's command goes by a listing that is no older."""
REPEAT_S = 10.0
"""For so long, an agent that has missed its call is given it again."""
CALM_S, SURPLUS_S = 3.0, 60.0
"""Pending jobs are cancelled once no task has been queued, or too few, for this long."""
BUSY_S = 5.0
"""A pilot that has run a task so recently, or in half its --idle, is not about to leave."""
RETRY_S, LONGEST_RETRY_S = 60.0, 1800.0


class _Outstanding(NamedTuple):
    call: BatchCall
    agent: str
    at: float


@dataclass
class _PolicyEntry:
    policy: Policy
    state: PolicyState
    queued_at: float
    """When tasks were last found waiting for it."""
    surplus_since: float = math.inf
    target: chains.Target | None = None
    out: _Outstanding | None = None
    failed_at: dict[tuple[type, bool], float] = field(default_factory=dict)
    failures: dict[tuple[type, bool], int] = field(default_factory=dict)
    """Both by sort of call: the type of its action, and whether its agent is on a node."""

    def has_failed(self, action: type) -> bool:
        return any(failed is action for failed, _ in self.failures)


class PolicyHome:
    def __init__(self, partition: Partition, peers: Peers) -> None:
        self._partition = partition
        self._peers = peers
        self._numbers = itertools.count(peers.view.number << 32)
        self._agent_at = -math.inf
        self._entries: dict[str, _PolicyEntry] = {}
        for _, stored in partition.scan(keys.POLICIES):
            policy = msgpack.decode(stored, type=Policy)
            state = keys.load(partition, keys.policy_state(policy.name), PolicyState)
            self._entries[policy.name] = _PolicyEntry(
                policy, state or PolicyState(), peers.unix_time
            )

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def is_cancelling(self) -> bool:
        """Some pending jobs are to go, and an agent is there to see to it."""
        now = self._peers.unix_time
        return now - self._agent_at < self._peers.cluster.lease_s and any(
            self._unwanted(entry) and not entry.has_failed(p.CancelJobs)
            for entry in self._entries.values()
        )

    def prospects(self) -> tuple[Prospect, ...]:
        return tuple(Prospect.of(one.policy, one.state) for one in self._entries.values())

    def troubles(self) -> list[str]:
        found = (one.state.trouble(name) for name, one in self._entries.items())
        return list(filter(None, found))

    def add(self, policy: Policy) -> None:
        if policy.name in self._entries:
            raise Refused(f"there is a policy {policy.name} already. Give this one another --name.")
        if len(self._entries) >= p.MAX_POLICIES:
            raise Refused(f"a directory has at most {p.MAX_POLICIES} policies. Remove one first.")
        self._partition.put(keys.policy(policy.name), msgpack.encode(policy))
        self._entries[policy.name] = _PolicyEntry(policy, PolicyState(), self._peers.unix_time)

    def set(self, request: SetPolicy) -> None:
        if (entry := self._entries.get(request.name)) is None:
            raise Refused(f"there is no policy {request.name}. `matrix alloc list` shows them.")
        state = entry.state
        if request.change == "pause":
            self._save(entry, batch_jobs.paused(state, p.BY_USER))
        elif request.change == "resume":
            entry.failures.clear()
            state = batch_jobs.resumed(state, self._peers.unix_time)
            self._save(entry, batch_jobs.within_budget(entry.policy, state))
        elif not state.is_paused:
            raise Refused(f"policy {request.name} was resumed meanwhile, and so is not removed.")
        elif any(job.is_pending for job in state.jobs):
            raise Refused(f"policy {request.name} still has pending jobs, and so is only paused.")
        else:
            del self._entries[request.name]
            self._partition.remove(keys.policy(request.name))
            self._partition.remove(keys.policy_state(request.name))

    def on_findings(self, findings: Findings) -> None:
        now, pilots = self._peers.unix_time, self._peers.pilots
        present = {one.pilot.batch_job: one for one in pilots.values()}
        requested = [one.pilot for one in pilots.values() if one.pilot.batch_job]
        with_results = {one.batch_job for one in requested if findings.finished[one.name]}
        busy = {
            str(one.batch_job)
            for one in requested
            if findings.has_worked(one.name)
            and findings.idle_s[one.name] < min(BUSY_S, (one.idle_s or 0) / 2)
        }
        members = {self._peers.pilot_of(name).batch_job for name in self._peers.view.by_name}
        seen, entries = InCluster(present, members, busy, with_results), self._entries.values()
        for entry in entries:
            self._save(entry, batch_jobs.after_survey(entry.policy, entry.state, seen, now))
        found = needs(findings, [(one.policy, one.state) for one in entries], pilots, now)
        may_grow = any(job.may_grow for job in findings.jobs.values())
        has_agent = all(job.has_agent for job in findings.jobs.values())
        for entry in entries:
            allocations = found[entry.policy.name].allocations
            if allocations:
                entry.queued_at = now
            # Before an idle allocation leaves, or its successor would start.
            calm_s = max(entry.policy.idle_s / 2, entry.policy.idle_s - CALM_S)
            calm_s = calm_s if may_grow else min(calm_s, CALM_S)
            has_waited = not findings.jobs or now - entry.queued_at >= calm_s
            is_calm = has_waited and findings.has_every_job and not allocations
            target = chains.Target(allocations, is_calm, busy, has_agent=has_agent)
            has_surplus = chains.surplus(entry.state, target)
            entry.surplus_since = min(entry.surplus_since, now) if has_surplus else math.inf
            entry.target = target._replace(is_shrinking=now - entry.surplus_since >= SURPLUS_S)

    def on_dismissed(self, pilots: list[Pilot]) -> None:
        now = self._peers.unix_time
        for entry, pilot in itertools.product(self._entries.values(), pilots):
            has_queued = bool(entry.target and entry.target.allocations)
            name = pilot.batch_job or ""
            self._save(
                entry, batch_jobs.after_dismissal(entry.state, name, now, has_queued=has_queued)
            )

    def next_call(
        self, agent: str, request: NextCall, *, may_act: bool
    ) -> tuple[BatchCall | None, bool]:
        """Returns a call for the agent, if there is one, and whether the policies are settled."""
        now = self._agent_at = self._peers.unix_time
        for entry in self._entries.values():
            if request.done and request.submitted:
                self._on_inherited_answer(entry, request, request.submitted, *request.done)
            if (out := entry.out) is None:
                continue
            if request.done and request.done[0] == out.call.number:
                entry.out = None
                self._on_answer(entry, out, request.done[1], request.is_on_node)
            elif out.agent == agent and now - out.at < REPEAT_S:
                return out.call, False
            elif now - out.at > UNANSWERED_S:
                entry.out = None
        for entry in self._entries.values() if may_act else ():
            if entry.out is None and (action := self._next_action(entry, request)):
                call = BatchCall(next(self._numbers), entry.policy, action)
                entry.out = _Outstanding(call, agent, now)
                return call, False
        return None, may_act and not any(map(_is_in_doubt, self._entries.values()))

    def _on_inherited_answer(
        self, entry: _PolicyEntry, request: NextCall, name: str, number: int, answer: p.BatchAnswer
    ) -> None:
        """Takes the answer to a submission that an earlier home of the catalogue gave out.

        The catalogue often moves as an allocation joins, which is just when calls are made.
        """
        is_ours = entry.out is not None and entry.out.call.number == number
        if not is_ours and any(job.name == name and job.id is None for job in entry.state.jobs):
            call = BatchCall(number, entry.policy, p.SubmitJob(name, ()))
            out = _Outstanding(call, "", self._peers.unix_time)
            self._on_answer(entry, out, answer, request.is_on_node)

    def _unwanted(self, entry: _PolicyEntry) -> list[BatchJob]:
        return chains.unwanted(entry.policy, entry.state, entry.target) if entry.target else []

    def _next_action(
        self, entry: _PolicyEntry, request: NextCall
    ) -> p.ListJobs | p.SubmitJob | p.CancelJobs | None:
        policy, state, now = entry.policy, entry.state, self._peers.unix_time
        if entry.target is None:
            return None
        if (unwanted := self._unwanted(entry)) and self._may_try(entry, p.CancelJobs, request):
            return p.CancelJobs(tuple(str(job.id) for job in unwanted))
        is_wanted = not state.is_paused and self._may_try(entry, p.SubmitJob, request)
        position = chains.next_position(policy, state, entry.target) if is_wanted else None
        is_known = self._is_listing_current(state, request)
        if position and is_known and batch_jobs.can_afford_another(policy, state):
            job = BatchJob(
                name=f"{policy.prefix}{state.made + 1}",
                chain=position.chain,
                after=tuple(one.name for one in position.after),
                pending_at=now,
                made_at=now,
            )
            listed_at = state.listed_at if state.jobs else now
            jobs = (*state.jobs, job)
            self._save(entry, replace(state, jobs=jobs, made=state.made + 1, listed_at=listed_at))
            return p.SubmitJob(job.name, tuple(str(one.id) for one in position.after))
        if self._is_listing_due(entry, request, is_hurried=position is not None):
            return p.ListJobs({job.name: job.id for job in state.jobs})
        return None

    def _is_listing_current(self, state: PolicyState, request: NextCall) -> bool:
        """Whoever has ended one job may have cancelled the others too, to end the chain."""
        if not state.jobs:
            return True
        if state.listed_at is None:
            return False
        if request.since is not None and not any(job.is_running for job in state.jobs):
            oldest = request.since - TRUSTED_S
        else:
            oldest = self._peers.unix_time - LIST_S
        return state.listed_at >= max(oldest, *(job.left_at or oldest for job in state.jobs))

    def _is_listing_due(self, entry: _PolicyEntry, request: NextCall, *, is_hurried: bool) -> bool:
        state, now = entry.state, self._peers.unix_time
        if not (state.jobs and self._may_try(entry, p.ListJobs, request)):
            return False
        if state.listed_at is None:
            return True
        is_stale = not self._is_listing_current(state, request)
        is_awaited = request.since is not None and is_stale and state.listed_at < request.since
        if is_awaited and (is_hurried or not any(job.is_running for job in state.jobs)):
            return True
        policies = sum(bool(one.state.jobs) for one in self._entries.values())
        return now - state.listed_at >= policies * (
            HURRIED_S if is_hurried and is_stale else LIST_S
        )

    def _may_try(self, entry: _PolicyEntry, action: type, request: NextCall) -> bool:
        """After a failure the waits double. A user's command need not wait for an earlier one's."""
        key = action, request.is_on_node
        if not (failures := entry.failures.get(key)):
            return True
        at, wait_s = entry.failed_at[key], min(RETRY_S * 2 ** min(failures - 1, 8), LONGEST_RETRY_S)
        return at < (request.since or -math.inf) or self._peers.unix_time >= at + wait_s

    def _on_answer(
        self, entry: _PolicyEntry, out: _Outstanding, answer: p.BatchAnswer, is_on_node: bool
    ) -> None:
        state, action, now = entry.state, out.call.action, self._peers.unix_time
        key = type(action), is_on_node
        if isinstance(answer, p.Failed):
            entry.failed_at[key], entry.failures[key] = now, entry.failures.get(key, 0) + 1
            self._save(entry, _after_failure(state, action, answer, is_on_node))
            return
        if entry.failures.pop(key, 0) and not state.is_paused:
            state = replace(state, reason=None)
        match action, answer:
            case p.ListJobs() as asked, p.Listed() as listed:
                state = batch_jobs.after_listing(entry.policy, state, asked, listed, out.at, now)
            case p.SubmitJob(name), p.Submitted(job_id):
                for job in state.jobs:
                    if job.name == name:
                        state = batch_jobs.with_job(state, replace(job, id=job_id))
                state = replace(state, are_nodes_refused=state.are_nodes_refused and not is_on_node)
            case p.CancelJobs(ids), p.Done():
                for job in state.jobs:
                    if job.id in ids and job.is_pending:
                        state = batch_jobs.with_job(
                            state, replace(job, is_cancelled=True, left_at=now)
                        )
        self._save(entry, state)

    def _save(self, entry: _PolicyEntry, state: PolicyState) -> None:
        if state != entry.state:
            entry.state = state
            self._partition.put(keys.policy_state(entry.policy.name), msgpack.encode(state))


def _is_in_doubt(entry: _PolicyEntry) -> bool:
    """A call is out, or nobody knows yet whether a submission went through."""
    is_stuck = entry.has_failed(p.ListJobs)
    has_unanswered = any(job.id is None and job.is_pending for job in entry.state.jobs)
    return entry.target is None or entry.out is not None or (has_unanswered and not is_stuck)


def _after_failure(
    state: PolicyState, action: object, failed: p.Failed, is_on_node: bool
) -> PolicyState:
    reason = failed.message
    if isinstance(action, p.SubmitJob) and not failed.is_in_doubt:
        state = batch_jobs.without_job(state, action.name)
        if is_on_node:
            reason = f"allocations cannot submit their successors: {reason}"
            state = replace(state, are_nodes_refused=True)
        elif all(job.left_at is not None for job in state.jobs):
            return batch_jobs.paused(state, reason)  # No allocation would come to try again.
    return batch_jobs.troubled(state, reason)
