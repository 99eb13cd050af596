"""Dismisses the pilots that are no longer needed, and halts the cluster with the last of them.

A temporary pilot is needed while a client of its own is present, or a job that it may run is
unfinished. One of `matrix work` is needed until it has been idle for its `--idle`. Only a survey
that began after the last such client had gone counts, as that client may have submitted a job.
"""

from functools import partial
from typing import Literal

from matrix.home.allocations.holdings import Holdings
from matrix.home.allocations.policies import PolicyHome
from matrix.home.allocations.survey import Findings, Surveyor
from matrix.home.clients import TOPIC, Clients
from matrix.model.peer_messages import Dismiss, Halt, Surveyed
from matrix.model.requests import (
    ABSENT_S,
    PRESENCE_S,
    Assigned,
    ClientLeaves,
    ClientPresent,
    NextCall,
)
from matrix.model.resources import CORES
from matrix.model.settings import Pilot
from matrix.peers import Peers
from zht.effects import Timing
from zht.service import Partition, Wait

ITEMS_PER_S = 500
"""Surveys slow down, so that they take in no more members, jobs and groups than this."""
RELEASE_S = 1.0
"""A new job that waits for finished ones is given this long to find out that they have finished."""
_UNWATCHED_S = 60.0


class PilotWatch:
    def __init__(
        self, partition: Partition, peers: Peers, clients: Clients, policies: PolicyHome
    ) -> None:
        self._partition = partition
        self._peers = peers
        self._clients = clients
        self._policies = policies
        self._holdings = Holdings(partition, peers)
        self._surveyor = Surveyor(peers, self._on_survey_end)
        self._ping_s = max(PRESENCE_S, Timing(peers.cluster.lease_s).ping_s)
        self._findings: Findings | None = None
        self._kept_in: dict[str, int] = {}
        """By pilot, the latest round during which a client kept it."""
        self._written_at = peers.unix_time
        """When tasks may last have come, from a client or from a node that has left."""
        self._written_in = 0
        """The latest round during which a client may have submitted a job."""
        self._members = peers.view.by_name.keys()
        self._starter_due = peers.unix_time + (2 * ABSENT_S if peers.view.number == 1 else 0)
        """A new cluster waits for its first client until then."""
        self._dismissed: set[str] = set()
        """In this view."""
        self._spared: set[str] = set()
        """The pilots that the latest survey found a use for."""
        self._leaving: dict[str, int] = {}
        """For each client that waits to hear of its pilot, the last round from before it left."""
        self._is_halting = False
        self._timer = peers.clock.timer(self._on_timer)
        self._timer.set(2 * ABSENT_S)
        self.on_view()

    def on_loss(self) -> None:
        self._timer.cancel()
        self._surveyor.abandon()

    def on_view(self) -> None:
        self._dismissed.clear()
        before, self._members = self._members, self._peers.view.by_name.keys()
        if before - self._members:
            self._written_at = self._peers.unix_time
        self._kept_in = {n: at for n, at in self._kept_in.items() if n in self._peers.pilots}
        self._surveyor.abandon()
        self._holdings.update()
        if self._is_elastic or self._leaving:
            self._timer.set_within(0)
        elif self._holdings or any(pilot.is_temporary for pilot in self._pilots()):
            self._timer.set_within(self._ping_s)

    def on_surveyed(self, node: str, surveyed: Surveyed) -> None:
        self._surveyor.on_surveyed(node, surveyed)

    def on_present(self, client: str, presence: ClientPresent) -> bool:
        self._note_end_of_writing(client)
        self._clients.add(client, presence)
        if not presence.only_watches:
            self._written_at = self._starter_due = self._peers.unix_time
        for pilot in self._pilots():
            if self._keeps(presence, pilot):
                self._kept_in[pilot.name] = self._surveyor.round
        self._partition.wake(TOPIC)
        return not (self._is_halting or presence.pilot in self._dismissed)

    def on_leave(self, client: str, request: ClientLeaves) -> bool | Literal["pilot"] | Wait:
        self._note_end_of_writing(client)
        self._clients.remove(client)
        presence, since = ClientPresent(pilot=request.pilot), self._leaving.pop(client, None)
        own = [one for one in self._pilots() if one.is_temporary and self._keeps(presence, one)]
        if self._is_halting:
            return True
        if request.pilot and request.pilot not in self._peers.pilots.keys() - self._dismissed:
            return "pilot"
        if not own or any(map(self._is_kept, own)):
            return False
        is_judged = (
            since is not None and self._findings is not None and self._findings.round > since
        )
        if is_judged and not self._spared.isdisjoint(pilot.name for pilot in own):
            return False
        # The end of its batch script would kill the nodes, so that client waits for the outcome.
        if request.pilot is None and (is_judged or not self._clients.are_all_known):
            return False
        self._leaving[client] = self._surveyor.round if since is None else since
        if since is None:
            self._survey()
        return Wait(TOPIC)

    def next_call(self, agent: str, request: NextCall) -> Assigned:
        findings, since = self._findings, request.since
        is_informed = since is not None and self._knows_work_of(since)
        if since is not None and not is_informed and not self._surveyor.is_asking:
            self._survey()
            self._timer.set_within(self._ping_s)
        may_act = not self._is_halting and (since is None or is_informed)
        call, is_settled = self._policies.next_call(agent, request, may_act=may_act)
        # A pilot that has left is judged as any other of `matrix work` would be.
        known = self._peers.pilots.get(request.pilot or "")
        has_work = findings is None or self._has_job(
            findings, known.pilot if known else Pilot(name="")
        )
        is_settled |= self._is_halting
        troubles = self._policies.troubles()
        return Assigned(call, self._peers.unix_time, is_settled, has_work, troubles)

    def _note_end_of_writing(self, client: str) -> None:
        if self._clients.is_writing(client):
            self._written_in = self._surveyor.round

    def _knows_work_of(self, since: float) -> bool:
        if (findings := self._findings) is None:
            return False
        if not self._policies:
            return findings.began >= since
        if any(job.may_grow and not job.has_ready for job in findings.jobs.values()):
            since += RELEASE_S
        return findings.began >= since and findings.has_every_job

    def _pilots(self) -> list[Pilot]:
        return [one.pilot for one in self._peers.pilots.values()]

    @property
    def _is_elastic(self) -> bool:
        return bool(self._policies) or any(pilot.idle_s is not None for pilot in self._pilots())

    def _keeps(self, presence: ClientPresent, pilot: Pilot) -> bool:
        """A pilot outside any allocation is kept by all the clients that have no pilot.

        Not so an executor's node with no cores, of which each executor would leave one more.
        """
        if presence.pilot is not None or pilot.allocation is not None:
            return presence.pilot == pilot.name
        nodes = self._peers.pilots[pilot.name].capacities.values()
        return self._peers.cluster.is_brief or any(capacity[CORES] for capacity in nodes)

    def _is_kept(self, pilot: Pilot) -> bool:
        has_keeper = self._peers.has_keeper and pilot == self._peers.cluster.first_pilot
        return has_keeper or any(self._keeps(one, pilot) for one in self._clients.present())

    def _on_timer(self) -> None:
        temporary = [pilot for pilot in self._pilots() if pilot.is_temporary]
        findings, is_elastic = self._findings, self._is_elastic
        items = len(self._peers.capacities) + (
            len(findings.jobs) + len(findings.groups) if findings else 0
        )
        is_watching = is_elastic or temporary or self._holdings
        self._timer.set(max(self._ping_s, items / ITEMS_PER_S) if is_watching else _UNWATCHED_S)
        self._holdings.update()
        may_dismiss = self._clients.are_all_known and not all(map(self._is_kept, temporary))
        if (is_elastic or may_dismiss) and not (self._surveyor.is_asking or self._is_halting):
            self._survey()

    def _survey(self) -> None:
        """The tasks that no policy can run fail once an allocation has shown what it can do."""
        findings = self._findings
        gives_up = findings is not None and any(
            pilot.batch_job and findings.idle_s.get(pilot.name, 0) + self._ping_s >= pilot.idle_s
            for pilot in self._pilots()
            if pilot.idle_s is not None
        )
        self._surveyor.begin(self._policies.prospects(), gives_up=gives_up)

    def _on_survey_end(self, findings: Findings | None) -> None:
        if findings is None or self._is_halting:
            self._timer.set_within(self._ping_s / 10)
            return
        self._findings = findings
        self._policies.on_findings(findings)
        unneeded = [pilot for pilot in self._pilots() if not self._is_needed(findings, pilot)]
        self._spared = self._peers.pilots.keys() - {pilot.name for pilot in unneeded}
        if unneeded and self._clients.are_all_known:
            self._dismiss(findings, unneeded)
        self._partition.wake(TOPIC)

    def _is_needed(self, findings: Findings, pilot: Pilot) -> bool:
        if pilot.is_temporary:
            is_kept = self._kept_in.get(pilot.name, 0) >= findings.round or self._is_kept(pilot)
            return is_kept or self._has_job(findings, pilot)
        is_idle = pilot.idle_s is not None and findings.idle_s[pilot.name] >= pilot.idle_s
        # The batch job that waits behind it would start, and so has to be cancelled first.
        return not is_idle or self._policies.is_cancelling

    def _has_job(self, findings: Findings, pilot: Pilot) -> bool:
        present = self._peers.pilots
        return any(
            job.eligibility.admits(pilot, job.job, present) for job in findings.jobs.values()
        )

    def _dismiss(self, findings: Findings, unneeded: list[Pilot]) -> None:
        peers = self._peers
        if self._spared <= self._dismissed:
            if self._may_halt(findings, unneeded):
                self._is_halting = True
                self._policies.on_dismissed(unneeded)
                self._holdings.update(is_last=True)
                self._partition.after_commit(partial(peers.broadcast, Halt()))
                return
            # One pilot stays, to keep the cluster up.
            staying = [pilot for pilot in unneeded if pilot.name not in self._dismissed]
            unneeded = sorted(staying, key=lambda pilot: pilot.is_temporary)[1:]
        self._policies.on_dismissed(unneeded)
        for pilot in unneeded:
            self._dismissed.add(pilot.name)
            for node in peers.pilots[pilot.name].capacities:
                self._partition.after_commit(partial(peers.send, node, Dismiss()))

    def _may_halt(self, findings: Findings, last: list[Pilot]) -> bool:
        """Not while a client writes or brings nodes, nor before its job has had time to start."""
        is_wanted = any(not one.only_watches for one in self._clients.present())
        if is_wanted or findings.round <= self._written_in or findings.began < self._starter_due:
            return False
        if not all(
            findings.idle_s[name] for name in findings.idle_s.keys() - self._peers.pilots.keys()
        ):
            return False  # A pilot that is leaving has tasks to finish, or to hand over.
        if self._policies and not findings.has_every_job:
            return False  # The policies cannot tell yet whether to cancel their pending jobs.
        is_any_idle = any(pilot.idle_s is not None for pilot in last)
        return not is_any_idle or findings.began > self._written_at + 2 * self._ping_s
