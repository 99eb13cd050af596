"""The fault simulation can fail: each protocol bug planted here is caught by some seed."""

from contextlib import suppress

import pytest

from matrix.home.chunks import ChunkHome
from matrix.home.permits import PermitServer
from matrix.home.service import HomeService
from matrix.node.gangs.reservations import Reservations
from matrix.simulation.fabric.chaos import run_seed
from matrix.simulation.fabric.world import Violation
from zht.membership.leases import Leases
from zht.membership.paxos import Proposer
from zht.net.links import Links
from zht.replication.primary import Primary
from zht.replication.service_host import ServiceHost
from zht.view import View

SEEDS = 2000

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def wrap(patch, owner, name, change):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: change(original, *arguments))


def requests_are_not_deduplicated(patch):
    patch.setattr(
        ServiceHost, "_handle_once", lambda self, sender, request, _: self._handle(sender, request)
    )


def answers_do_not_wait_for_the_copies(patch):
    patch.setattr(Primary, "after_commit", lambda self, then: then())


def a_minority_is_a_quorum(patch):
    patch.setattr(View, "is_quorum", lambda self, names: bool(self.by_name.keys() & set(names)))


def a_lease_outlasts_the_wait_for_it(patch):
    def on_answer(original, self, voter, granted):
        before = self.until
        original(self, voter, granted)
        self.until += 3 * (self.until != before)

    wrap(patch, Leases, "on_answer", on_answer)


def a_proposer_ignores_what_was_accepted(patch):
    def choose(original, self):
        self._promises = {
            voter: type(promise)(promise.view, promise.ballot, None, promise.suspects)
            for voter, promise in self._promises.items()
        }
        return original(self)

    wrap(patch, Proposer, "_choose", choose)


def a_grant_from_an_old_view_is_accepted(patch):
    patch.setattr(Links, "_open", lambda self, name, parcel: self._deliver(name, parcel.body))


def recovery_does_not_wait_for_every_report(patch):
    patch.setattr(HomeService, "_has_every_report", property(lambda self: bool(self._reported)))


def permits_are_lent_before_every_node_has_reported(patch):
    def on_request(original, self, node, borrow):
        self._is_open = True
        original(self, node, borrow)

    wrap(patch, PermitServer, "on_borrow", on_request)


def a_new_home_overlooks_a_head_start(patch):
    def append(original, self, request):
        self._held = {}
        original(self, request)

    wrap(patch, ChunkHome, "append", append)


def a_dead_holder_keeps_its_cores(patch):
    patch.setattr(Reservations, "on_view", lambda self: None)


# With each bug, a seed that catches it. The search goes on if that one no longer does.
BUGS = {
    requests_are_not_deduplicated: 1,
    answers_do_not_wait_for_the_copies: 4,
    a_minority_is_a_quorum: 5,
    a_lease_outlasts_the_wait_for_it: 13,
    a_proposer_ignores_what_was_accepted: 848,
    a_grant_from_an_old_view_is_accepted: 54,
    recovery_does_not_wait_for_every_report: 0,
    permits_are_lent_before_every_node_has_reported: 24,
    a_dead_holder_keeps_its_cores: 21,
    a_new_home_overlooks_a_head_start: 649,
}


@pytest.mark.parametrize("plant", BUGS, ids=lambda plant: plant.__name__)
def test_the_simulation_catches(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation):
        for seed in range(BUGS[plant], BUGS[plant] + SEEDS):
            # A crash would fail the seed too, but it is the checks that are on trial here.
            with suppress(LookupError, ValueError):
                run_seed(seed)
