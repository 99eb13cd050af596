"""What a policy may ask of the batch system, judged by that system's own books."""

import math
from collections import deque

from matrix.home.allocations.batch_jobs import FAILURES, UNANSWERED_S
from matrix.home.allocations.chains import AHEAD
from matrix.home.allocations.policies import HURRIED_S, LIST_S
from matrix.model.policies import BatchCall, ListJobs, Policy, SubmitJob
from matrix.simulation.fabric.allocations.batch_system import Allocation
from matrix.simulation.fabric.allocations.faults import SiteFaults
from matrix.simulation.fabric.allocations.scripts import SETUP_FAILED
from matrix.simulation.fabric.allocations.site import Site, Supplier
from matrix.simulation.fabric.allocations.task_checks import TaskChecks
from matrix.simulation.fabric.world import Violation

NEWS_S = LIST_S + UNANSWERED_S
"""A submission rests on no knowledge that is older."""
WINDOW_S = 300.0


class PolicyChecks:
    def __init__(self, site: Site, tasks: TaskChecks, faults: SiteFaults) -> None:
        self._site = site
        self._world = site.world
        self._records = site.epochs.records
        self._tasks = tasks
        self._faults = faults
        self._listings: deque[float] = deque()
        self._submitted: set[str] = set()
        self._finished_at: dict[int, float] = {}
        self.typed_at = -math.inf
        """When the user's latest command ended, or infinity while one runs."""
        self.commands = 0
        self.resumed_at: dict[str, float] = {}
        site.batch.on_start = self._on_start
        site.calls.on_call = self._on_call
        site.calls.on_submission = self._on_submission

    def check_books(self) -> None:
        now = self._world.now
        for name, supplier in self._site.suppliers.items():
            if supplier.used_s(now) > (supplier.policy.budget_s or math.inf):
                raise Violation(f"policy {name} has exceeded its budget")
            if len(supplier.requests) > self._most_requests(supplier):
                raise Violation(f"policy {name} has made {len(supplier.requests)} requests")
        self._check_queue_empties()

    def check_pause(self, supplier: Supplier, reason: str) -> None:
        policy, since = supplier.policy, self.resumed_at.get(supplier.policy.name, 0.0)
        runs, cancelled = supplier.runs, set(self._faults.cancelled) & set(supplier.requests)
        if "node-hours" in reason:
            is_justified = supplier.has_committed_budget
        elif "came to nothing" in reason:
            spoiled = [run for run in runs if run.began >= since and self._came_to_nothing(run)]
            is_justified = len(spoiled) + len(cancelled) >= FAILURES
        elif "pending jobs were cancelled" in reason:
            is_justified = bool(cancelled)
        else:
            is_justified = "the batch system fails" in reason
        if not is_justified:
            raise Violation(f"policy {policy.name} has no ground to pause: {reason}")

    def _came_to_nothing(self, run: Allocation) -> bool:
        """For a fault, or because it had to find out what its nodes cannot run."""
        is_struck = run.cause != "exit" or self._faults.was_rough(run.began, run.ended_at)
        has_flaw = any(job.flaw for job in self._tasks.jobs.values())
        has_nothing = self._site.scripts[run] not in self._tasks.first_success
        return run.log == SETUP_FAILED or is_struck or (has_nothing and has_flaw)

    def _most_requests(self, supplier: Supplier) -> int:
        """Each allocation that has run, and each job or command, may fill the chains anew."""
        depth = FAILURES if self._site.calls.may_nodes_submit else AHEAD
        occasions = self.commands + len(self._tasks.jobs) + len(self._faults.cancelled)
        return (supplier.policy.chains + depth) * occasions + FAILURES * len(supplier.runs)

    def _on_start(self, allocation: Allocation) -> None:
        name = allocation.request.name
        for supplier in self._site.suppliers.values():
            if (policy := supplier.policy).owns(name):
                if supplier.running_nodes() > policy.max_nodes:
                    raise Violation(f"policy {policy.name} exceeds --max-nodes with {name}")
                self._check_is_recorded(policy, name)

    def _on_submission(self, policy: Policy, name: str) -> None:
        if name in self._submitted:
            raise Violation(f"{name} is submitted twice")
        self._submitted.add(name)
        self._check_is_recorded(policy, name)

    def _check_is_recorded(self, policy: Policy, name: str) -> None:
        if all(job.name != name for job in self._records.state(policy).jobs):
            raise Violation(f"the batch system has {name}, and the policy's record does not")

    def _on_call(self, call: BatchCall, is_on_node: bool) -> None:
        supplier, now = self._site.suppliers[call.policy.name], self._world.now
        if isinstance(call.action, SubmitJob):
            self._check_has_use(supplier)
            self._check_has_not_failed(supplier)
            self._check_is_not_ended(supplier)
        elif isinstance(call.action, ListJobs) and is_on_node:
            self._listings.append(now)
            while self._listings[0] < now - WINDOW_S:
                self._listings.popleft()
            if len(self._listings) > WINDOW_S / HURRIED_S + 2 * len(self._site.suppliers):
                raise Violation(f"{len(self._listings)} listings within {WINDOW_S} s")

    def _check_has_use(self, supplier: Supplier) -> None:
        """Until it has seen a node, it cannot know what will not fit."""
        since, ended_at = self._world.now - NEWS_S, self._tasks.ended_at
        joined = (self._site.scripts[run].joined_at or math.inf for run in supplier.runs)
        has_seen = any(at < since and not self._faults.was_rough(at, at + NEWS_S) for at in joined)
        for job in self._tasks.jobs.values():
            is_over = self._records.is_finished(job.id) and ended_at.get(job.id, 0) < since
            if not is_over and (job.fits(supplier) or not has_seen):
                return
        if not self._faults.was_rough(since):
            raise Violation(f"policy {supplier.policy.name} asks for nodes that have no use")

    def _check_has_not_failed(self, supplier: Supplier) -> None:
        successes = (self._tasks.first_success.get(self._site.scripts[r], 0) for r in supplier.runs)
        since = max(successes, default=0) + NEWS_S * any(self._tasks.first_success)
        resumed_at = self.resumed_at.get(supplier.policy.name, 0.0)
        failed = [
            run
            for run in supplier.runs
            if run.log == SETUP_FAILED and since < run.ended_at < self._world.now - NEWS_S
            if run.request.submitted_at > resumed_at
        ]
        if len(failed) >= FAILURES:
            raise Violation(f"policy {supplier.policy.name} goes on after {len(failed)} failures")

    def _check_is_not_ended(self, supplier: Supplier) -> None:
        at = self._faults.all_cancelled_at
        had_pending = any(one.ended_at == at for one in supplier.requests if not one.runs)
        if had_pending and self.typed_at < at < self._world.now - UNANSWERED_S:
            raise Violation(f"policy {supplier.policy.name} goes on after all was cancelled")

    def _check_queue_empties(self) -> None:
        """A job that is pending when the last allocation is cut off has nobody to cancel it."""
        now, site, tasks = self._world.now, self._site, self._tasks
        for job in tasks.jobs:
            if self._records.is_finished(job):
                self._finished_at.setdefault(job, now)
        if not tasks.jobs or tasks.jobs.keys() != self._finished_at.keys():
            return
        end = max(*self._finished_at.values(), self.typed_at)
        little_s = 2 * site.epochs.lease_s + LIST_S
        queued = (
            at for job, at in self._finished_at.items() if tasks.jobs[job].eligibility.is_queued
        )
        since = max(queued, default=end) - little_s  # The pilot of a `run` is no agent.
        is_cut_off = any(
            since < min(script.stops_at, run.ending_at) < end + little_s
            for run, script in site.scripts.items()
            if run.cause != "exit" or script.stops_at < run.ending_at
        )
        if is_cut_off or self._faults.was_rough(end) or site.calls.failed_at > end - 1800:
            return
        for name, supplier in site.suppliers.items():
            left = [one.id for one in supplier.requests if one.state != "ended"]
            if left and now > end + supplier.policy.idle_s + little_s:
                raise Violation(
                    f"policy {name} still has jobs {left}, {now - end:.0f} s after the end"
                )
