"""Deletes the stores and heartbeats of nodes that have gone for good.

Under a policy an epoch may see thousands of nodes. Their stores would fill the disk, and whoever
reads all heartbeats or deletes the epoch would take ever longer. A node's log stays, as it reserves
the name.
"""

import shutil

from matrix.daemon.epoch import STARTER, Epoch
from matrix.daemon.files import names_in
from matrix.model.settings import ClusterSettings
from matrix.peers import pilot_of

SWEEP_S = 30.0
"""A node's files outlast it by so long at least, for the commands that ask how it ended."""


class DepartedSweeper:
    def __init__(self, epoch: Epoch, cluster: ClusterSettings) -> None:
        self._epoch = epoch
        self._cluster = cluster
        self._dead: set[str] = set()

    def sweep(self, unix_time: float) -> None:
        """Deletes those that were already dead at the previous call. It blocks."""
        # A store that is no copy in a view from after its node's death will never be one.
        if (view := self._epoch.views.last_for_certain(0)) is None:
            return
        files = (file.rpartition(".") for file in names_in(self._epoch.path))
        names = {name for name, _, kind in files if kind == "beat" and not name.startswith(STARTER)}
        names = names.difference(view.by_name, *view.copies)
        # With --stores, a killed node leaves a link. The next start clears up what it leads to.
        for name in names & self._dead:
            if not (store := self._epoch.store(name)).is_symlink():
                shutil.rmtree(store, ignore_errors=True)
                self._epoch.heartbeat_file(name).unlink(missing_ok=True)
        # One that was killed on another host never says so, but it could not outstay its pilot.
        ends = {d.member.name: pilot_of(d.member, self._cluster).stops_at for d in view.departed}
        self._dead = {
            name for name in names if ends.get(name, unix_time) < unix_time or self._has_ended(name)
        }

    def _has_ended(self, name: str) -> bool:
        heartbeat = self._epoch.heartbeat(name)
        return heartbeat is not None and not heartbeat.may_be_alive
