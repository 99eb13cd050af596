"""Leases, and the failure detector that is built on them.

A member has a lease for `lease_s` from the moment it asked, once a quorum has granted it. A
voter accepts a view that evicts the member only `silence_s` after its own last grant. The two
quorums share a voter, so the lease has run out before anyone installs such a view.
"""

import math
from collections.abc import Iterator

from zht.effects import Effects
from zht.view import View

STARTED_AT_ONCE, START_LEASES = 32, 6
"""More members than this get their first view one after another, within so many leases."""


class Leases:
    def __init__(self, effects: Effects, view: View) -> None:
        self._clock = effects.clock
        self._timing = effects.timing
        self._view = view
        self.until = -math.inf
        """When this node's own lease ends."""
        self._grants: dict[str, float] = {}
        """For each voter, when this node asked for the latest lease that the voter granted."""
        # Before a restart this store may have granted leases that it no longer remembers.
        self._granted_at = dict.fromkeys(view.by_name, self._clock.now)
        """For each member, when this node last granted it a lease."""
        self._answered_at = dict(self._granted_at)
        """For each member, when it last showed that this node's messages reach it."""
        self._withheld_until: dict[str, float] = {}
        self._ticked_at = self._clock.now
        is_gradual = view.number == 1 and len(view.members) > STARTED_AT_ONCE
        is_waiting = is_gradual and effects.me.name in view.voters
        self._starting = set(view.by_name if is_waiting else ())
        """The members that have yet to ask for a lease, and may still be waiting for the view."""
        self._started_by = self._clock.now + START_LEASES * self._timing.lease_s

    @property
    def has_lease(self) -> bool:
        return self._clock.now < self.until

    def on_view(self, view: View) -> None:
        before, self._view = self._view, view
        now = self._clock.now
        # Quorums of different voters need not overlap, so what we know of past grants is void.
        same_voters = view.number == before.number + 1 and _voters(view) == _voters(before)
        for name, member in view.by_name.items():
            is_new = not before.has(name, member.incarnation)
            if is_new or not same_voters or name in self._withheld_until:
                self._granted_at[name] = now
            if name not in before.voters:
                self._answered_at[name] = now
        self._granted_at = {name: self._granted_at[name] for name in view.by_name}
        self._answered_at = {name: self._answered_at[name] for name in view.by_name}
        self._grants.clear()
        self._withheld_until.clear()

    def on_tick(self) -> None:
        """Time during which this node did not run counts against nobody."""
        now = self._clock.now
        paused_s = now - self._ticked_at - self._timing.ping_s
        self._ticked_at = now
        if paused_s > self._timing.ping_s / 2:
            for times in (self._granted_at, self._answered_at):
                for name, then in times.items():
                    times[name] = min(now, then + paused_s)

    def grant(self, name: str) -> bool:
        """Record a grant to this member. Returns False instead if its lease is withheld."""
        if self._clock.now < self._withheld_until.get(name, -math.inf):
            return False
        self._granted_at[name] = self._clock.now
        if name in self._starting:  # Its first ping cannot say that it hears us.
            self._starting.remove(name)
            self.on_reachable(name)
        return True

    def withhold(self, name: str) -> None:
        """Grant nothing for a while, so that a proposal to evict this member can be accepted."""
        self._withheld_until[name] = self._clock.now + 3 * self._timing.ping_s

    def on_reachable(self, name: str) -> None:
        """The member has shown that our messages reach it."""
        self._answered_at[name] = self._clock.now

    def on_answer(self, voter: str, granted: float | None) -> None:
        """Take in a voter's Pong. `granted` is as in `Pong`."""
        self.on_reachable(voter)
        if granted is None or granted > self._clock.now:
            return
        self._grants[voter] = max(granted, self._grants.get(voter, granted))
        if granted + self._timing.lease_s > self.until and self._view.is_quorum(
            {name for name, asked in self._grants.items() if asked >= granted}
        ):
            self.until = granted + self._timing.lease_s

    def has_lapsed(self, name: str) -> bool:
        return self._clock.now - self._granted_at[name] >= self._timing.silence_s

    def is_answering(self, name: str, pings: float = 3) -> bool:
        return self._clock.now - self._answered_at[name] < pings * self._timing.ping_s

    def suspects(self) -> tuple[str, ...]:
        """Members that have stopped asking for leases, or that our messages no longer reach."""
        unreachable_since = self._clock.now - 2 * self._timing.silence_s
        may_evict = all(map(self.has_lapsed, self._first_to_fall_silent()))
        silent = (
            name
            for name in self._view.by_name
            if (may_evict and self.has_lapsed(name)) or self._answered_at[name] < unreachable_since
        )
        excused = self._starting if self._clock.now < self._started_by else ()
        return tuple(name for name in silent if name not in excused)

    def _first_to_fall_silent(self) -> Iterator[str]:
        """The member with the oldest grant, and those that may have died with it.

        Members ping at different moments, but those that die together must leave in one view.
        Otherwise the later ones would wait again, and be the only copies of what they shared.
        """
        until = min(self._granted_at.values()) + self._timing.silence_s / 2
        return (name for name, granted_at in self._granted_at.items() if granted_at <= until)


def _voters(view: View) -> list[tuple[str, int]]:
    return [(member.name, member.incarnation) for member in view.voters.values()]
