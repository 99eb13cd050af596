"""One seeded campaign: a user queues work, logs out, and returns to an empty batch queue."""

import math
from collections.abc import Callable
from functools import partial

from matrix.model import requests as r
from matrix.model.records import Eligibility
from matrix.simulation.fabric.allocations.batch_system import Allocation
from matrix.simulation.fabric.allocations.command import Command
from matrix.simulation.fabric.allocations.epochs import Epochs
from matrix.simulation.fabric.allocations.faults import SiteFaults
from matrix.simulation.fabric.allocations.jobs import PlannedJob, draw_job, draw_supplier, spec_with
from matrix.simulation.fabric.allocations.policy_checks import PolicyChecks
from matrix.simulation.fabric.allocations.site import Site, Supplier, Typed
from matrix.simulation.fabric.allocations.task_checks import TaskChecks
from matrix.simulation.fabric.client import Script
from matrix.simulation.fabric.world import Costs, Violation, World

LOOK_S = 10.0
MOST_VISITS = 12
MOST_HELD_S = 30_000.0
"""No campaign needs a cluster for longer."""


class Campaign:
    """A site, a user and the checks. Unless it `is_thorough`, it leaves out the costly ones."""

    def __init__(
        self,
        world: World,
        wait_s: Callable[[], float],
        *,
        lease_s: float,
        setup_s: float,
        partitions: int = 2,
        is_thorough: bool = True,
    ) -> None:
        self.world = world
        self._is_thorough = is_thorough
        self.tasks = TaskChecks(world)
        epochs = Epochs(world, self.tasks, lease_s, partitions, check_invariants=is_thorough)
        self.records = epochs.records
        self.site = Site(epochs, wait_s, setup_s)
        self.faults = SiteFaults(self.site)
        self.tasks.watch(self.site, self.faults)
        self.checks = PolicyChecks(self.site, self.tasks, self.faults)
        self._held_s = 0.0

    def type(self, typed: Typed) -> None:
        """The user repeats a command that fails."""
        self.checks.typed_at = math.inf
        for _ in range(MOST_VISITS):
            self.checks.commands += 1
            if self.site.type(typed):
                self.checks.typed_at = self.world.now
                return
        raise Violation("a command fails again and again")

    def add(self, supplier: Supplier) -> None:
        def alloc_add(command: Command) -> Script[None]:
            if not self.records.has_policy(supplier.policy):
                yield from command.ask(r.CATALOGUE, r.AddPolicy(supplier.policy))

        self.world.note(repr(supplier))
        self.site.suppliers[supplier.policy.name] = supplier
        self.type(alloc_add)

    def submit(self, job: PlannedJob) -> None:
        def submit(command: Command) -> Script[None]:
            if not job.id or self.records.summary(job.id) is None:
                self.tasks.jobs.pop(job.id, None)
                yield from job.submit(command, self.tasks.jobs)
                self.world.note(repr(job))

        job.is_early = not any(map(job.fits, self.site.suppliers.values()))
        self.type(submit)

    def resume(self, supplier: Supplier) -> None:
        self.checks.resumed_at[name := supplier.policy.name] = self.world.now
        self.type(lambda command: command.ask(r.CATALOGUE, r.SetPolicy(name, "resume")))

    def wait(self, seconds: float = math.inf) -> None:
        """For so long, or until the batch queue is empty and no cluster is up."""
        end, site = self.world.now + seconds, self.site
        while self.world.now < end and (site.batch.queue or site.epochs.is_up):
            self.world.run(LOOK_S)
            if site.batch.running or site.epochs.is_up:
                self._held_s += LOOK_S
                if self._is_thorough:
                    self.tasks.read_results()
            self.checks.check_books()
            if self._held_s > MOST_HELD_S:
                raise Violation("the campaign never ends")

    def finish(self) -> None:
        """The user comes back, and resumes what has paused, until nothing more can be done."""
        for _ in range(MOST_VISITS):
            self.wait()
            if not (self._unfinished() and self._visit()):
                break
        else:
            raise Violation(f"the work is not done after {MOST_VISITS} visits")
        self.tasks.read_results()
        for job in self.tasks.jobs.values():
            if self.records.is_finished(job.id):
                self.tasks.audit(job)
        if running := self.tasks.checker.running:
            raise Violation(f"processes outlive their allocations: {running}")

    def _unfinished(self) -> list[PlannedJob]:
        """A task that is too large fails only in an allocation, and none need come for it."""
        jobs = (job for job in self.tasks.jobs.values() if self.records.summary(job.id))
        return [j for j in jobs if j.flaw != "too large" and not self.records.is_finished(j.id)]

    def _visit(self) -> bool:
        """Returns whether the work goes on."""
        self.world.note("the user comes back")
        excuse, suppliers = self._excuse(), self.site.suppliers.values()
        typed_at = -math.inf
        while self.site.calls.failed_at >= typed_at:  # The user repeats a command that failed.
            self.site.calls.failure_rate, typed_at = 0.0, self.world.now
            self.type(lambda command: command.ask(r.CATALOGUE, r.Get(b"")))
        states = [(one, self.records.state(one.policy)) for one in suppliers]
        paused = [(one, str(state.reason)) for one, state in states if state.is_paused]
        if self.site.batch.queue and not (paused or excuse):
            raise Violation("the work had stalled, and no policy had paused")
        for supplier, reason in paused:
            self.world.note(f"policy {supplier.policy.name} is paused: {reason}")
            self.checks.check_pause(supplier, reason)
            if "node-hours" not in reason:
                supplier.does_setup_fail = lambda: False
                self.resume(supplier)
        if not (paused or self.site.batch.queue or not self._unfinished()):
            raise Violation(f"no allocation comes for {self._unfinished()}")
        return bool(self.site.batch.queue)

    def _excuse(self) -> bool:
        """Whether something has happened, since the user left, that no chain could outlive."""
        site, since = self.site, self.checks.typed_at
        runs = [run for run in site.scripts if run.ended_at > since]
        suppliers = site.suppliers.values()
        return (
            self.faults.all_cancelled_at > since
            or any(one.ended_at > since for one in self.faults.cancelled)
            or site.calls.failed_at > since - LOOK_S
            or any(self.records.state(one.policy).are_nodes_refused for one in suppliers)
            # Jobs that end early give back budget, perhaps when nobody is left to spend it.
            or any(one.has_committed_budget for one in suppliers)
            or any(self._has_left_work(run) for run in runs if run.request.name in ("run", "work"))
        )

    def _has_left_work(self, run: Allocation) -> bool:
        """No policy asks for what a hand-started pilot is to do."""
        is_cut_off = run.cause != "exit" or run.ending_at > self.site.scripts[run].stops_at
        return is_cut_off or self.faults.was_rough(run.began, run.ended_at)


def run_seed(seed: int, trace: Callable[[str], None] = lambda line: None) -> None:
    """Raises Violation if a promise is broken. One seed in five has no faults."""
    world = World(seed, Costs())
    world.trace, random = trace, world.random
    waits_s = random.choice(((1, 10), (1, 100), (60, 600), (60, 10_000)))
    campaign = Campaign(
        world,
        lambda: math.exp(random.uniform(*map(math.log, waits_s))),
        lease_s=random.choice((5.0, 10.0, 10.0, 15.0)),
        setup_s=random.choice((0.1, 5.0)),
        partitions=random.choice((2, 5)),
    )
    calls, is_faultless = campaign.site.calls, seed % 5 == 0
    calls.remembers_s = random.choice((2.0, 300.0, 300.0))
    calls.may_nodes_submit = random.random() < 0.9
    suppliers = [draw_supplier(random, "cpu", gpus=0)]
    if random.random() < 0.35:
        suppliers.append(draw_supplier(random, "other", gpus=random.choice((0, 1, 1))))
    if not is_faultless:
        _plan_faults(campaign, suppliers)
    steps: list[Callable[[], None]] = [partial(campaign.add, one) for one in suppliers]
    steps += [partial(_submit_one, campaign, suppliers)] * random.randint(1, 3)
    steps += [partial(_start_by_hand, campaign, suppliers[0])] * random.choice((0, 0, 0, 1, 2))
    random.shuffle(steps)
    for step in steps:
        step()
        campaign.wait(random.choice((0.0, 0.0, random.uniform(0, 2 * waits_s[1] + 200))))
    campaign.finish()


def _submit_one(campaign: Campaign, suppliers: list[Supplier]) -> None:
    random, jobs = campaign.world.random, campaign.tasks.jobs.values()
    queued = [job for job in jobs if job.eligibility.is_queued]
    campaign.submit(draw_job(random, random.choice(suppliers), queued))


def _start_by_hand(campaign: Campaign, like: Supplier) -> None:
    site, random, nodes = campaign.site, campaign.world.random, like.policy.nodes_each

    def run(command: Command) -> Script[None]:
        assert command.pilot is not None
        job = PlannedJob(spec_with(), random.randint(1, 20), 8.0)
        job.eligibility = Eligibility(owner=command.pilot.name)
        yield from job.submit(command, campaign.tasks.jobs)
        while command.has_daemons:
            summary = yield from command.ask(command.home_of(job.id), r.PollSummary(job.id, -1))
            if summary is None or summary.is_finished:
                return
            yield command.period_s

    if random.random() < 0.5:
        site.sbatch_run(like.pool, nodes, random.choice((120.0, 300.0)), run)
    else:
        for _ in range(random.randint(1, 2)):
            site.sbatch_work(like.pool, nodes, random.choice((120.0, 900.0)), like.policy.idle_s)


def _plan_faults(campaign: Campaign, suppliers: list[Supplier]) -> None:
    """Most of the time nothing runs, so faults are timed from the starts of allocations."""
    world, random, batch = campaign.world, campaign.world.random, campaign.site.batch
    left, check = random.randint(1, 4), batch.on_start

    def strike() -> None:
        is_user_away = campaign.checks.typed_at != math.inf
        campaign.faults.any(is_user_away=is_user_away)

    def on_start(allocation: Allocation) -> None:
        nonlocal left
        check(allocation)
        if left and random.random() < 0.5:
            left -= 1
            world.after(random.uniform(0, random.choice((8.0, allocation.request.time_s))), strike)

    batch.on_start = on_start
    if random.random() < 0.2:
        campaign.faults.set_trap()
    if random.random() < 0.25:
        supplier, good = random.choice(suppliers), random.choice((0, 0, 1, 3))
        rate = random.choice((0.3, 1.0))
        supplier.does_setup_fail = lambda: len(supplier.runs) > good and random.random() < rate
