"""What happens to a site's allocations, and when."""

import math
from collections.abc import Callable
from functools import partial

from matrix.model.requests import CATALOGUE
from matrix.simulation.fabric.allocations.batch_system import Allocation, BatchRequest, Cause
from matrix.simulation.fabric.allocations.command import Command
from matrix.simulation.fabric.allocations.site import Site
from matrix.simulation.fabric.faults import between
from matrix.simulation.fabric.network import NetworkFaults

AFTERMATH_LEASES = 15
"""Within this of a death or a bad network, nodes have recovered or given up."""


class SiteFaults:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._world = site.world
        self._random = site.world.random
        self._batch = site.batch
        self._cluster = site.epochs.cluster
        self._aftermath_s = AFTERMATH_LEASES * site.epochs.lease_s
        self._rough: list[tuple[float, float]] = []
        """From each death or network fault until the end of its aftermath."""
        self.cancelled: list[BatchRequest] = []
        """By hand, while they were pending."""
        self.all_cancelled_at = -math.inf

    def was_rough(self, since: float, until: float = math.inf) -> bool:
        return any(since <= end and start <= until for start, end in self._rough)

    def any(self, *, is_user_away: bool) -> None:
        faults: list[Callable[[], None]] = [
            partial(self._signal_one, "scancel"), partial(self._signal_one, "scancel"),
            partial(self._signal_one, "requeue"), partial(self._signal_one, "requeue"),
            self._kill_one, self.kill_all, self._cancel_pending, self._spoil_network,
            self._cut_one_off, self._fail_calls, self._fail_calls, self.set_trap, self.set_trap,
        ]  # fmt: skip
        self._random.choice(faults + [self.cancel_all] * is_user_away)()

    def kill_all(self) -> None:
        self._note_rough("everything that runs is killed")
        for request in [one for one in self._batch.queue if one.state != "pending"]:
            self._batch.end(request.runs[-1], "kill")
        for host in self._cluster.up:
            host.crash()

    def cancel_all(self) -> None:
        self._world.note("the user cancels every job")
        self.all_cancelled_at = self._world.now
        self.cancelled += (one for one in self._batch.queue if one.state == "pending")
        for request in list(self._batch.queue):
            self._batch.cancel(request)

    def set_trap(self) -> None:
        """Strikes between the record of a request and its submission, or just after that."""
        random = self._random
        is_after, spared = random.random() < 0.5, random.choice((0, 0, 1, 2))
        victim = random.choice(("agent", "catalogue", "cluster"))

        def trap(agent: Command, has_submitted: bool) -> None:
            nonlocal spared
            if has_submitted != is_after or (spared := spared - 1) >= 0:
                return
            self._site.trap = lambda *_: None
            self._note_rough(f"the {victim} dies {'after' if is_after else 'before'} a submission")
            if victim == "catalogue":
                self._cluster.hosts[self._cluster.view.copies[CATALOGUE][0]].crash()
                return
            agent.kill()
            for allocation, script in self._site.scripts.items():
                if script.command is agent:
                    self._batch.end(allocation, "kill")
            if victim == "cluster":
                self.kill_all()

        self._site.trap = trap

    def _pick(self) -> list[Allocation]:
        running = self._batch.running
        return self._random.sample(running, min(1, len(running)))

    def _signal_one(self, cause: Cause) -> None:
        for allocation in self._pick():
            self._batch.signal(allocation, cause)

    def _kill_one(self) -> None:
        for allocation in self._pick():
            self._note_rough(f"job {allocation.request.id} is killed")
            self._batch.end(allocation, "kill")

    def _cancel_pending(self) -> None:
        if pending := [one for one in self._batch.queue if one.state == "pending"]:
            self.cancelled.append(self._random.choice(pending))
            self._batch.cancel(self.cancelled[-1])

    def _fail_calls(self) -> None:
        calls, seconds = self._site.calls, self._random.uniform(10, 200)
        calls.failure_rate = self._random.choice((0.3, 1.0))
        self._world.note(f"calls fail for {seconds:.0f} s")
        self._world.after(seconds, partial(setattr, calls, "failure_rate", 0.0))

    def _spoil_network(self) -> None:
        network, seconds = self._cluster.network, self._random.uniform(5, 60)
        network.faults = NetworkFaults(0.1, 0.1, 0.2, self._random.choice((1.0, 20.0)))
        self._note_rough(f"{network.faults} for {seconds:.0f} s", seconds)
        self._world.after(seconds, partial(setattr, network, "faults", NetworkFaults()))

    def _cut_one_off(self) -> None:
        for allocation in self._pick():
            own = {host.address for host in self._site.scripts[allocation].command.hosts}
            routes = between(own, {host.address for host in self._cluster.up} - own)
            seconds = self._random.uniform(0.3, 3) * self._site.epochs.lease_s
            self._note_rough(f"job {allocation.request.id} is cut off for {seconds:.0f} s", seconds)
            self._cluster.network.blocked |= routes
            self._world.after(
                seconds, partial(self._cluster.network.blocked.difference_update, routes)
            )

    def _note_rough(self, what: str, seconds: float = 0.0) -> None:
        self._world.note(what)
        self._rough.append((self._world.now, self._world.now + seconds + self._aftermath_s))
