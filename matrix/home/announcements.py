"""Tells every node of a job's overrides, and knows when all have confirmed them.

Nothing is stored. In each view, the job's home announces again those of its unfinished jobs.
"""

from functools import partial
from typing import NamedTuple

from matrix.home import keys
from matrix.model.overrides import Overrides
from matrix.model.peer_messages import Overridden, OverridesSeen
from matrix.model.records import Job
from matrix.peers import Peers
from zht.service import Partition


class _Announcement(NamedTuple):
    overrides: Overrides
    awaited: set[str]


class Announcements:
    """Serves one partition in one view."""

    def __init__(self, partition: Partition, peers: Peers) -> None:
        self._partition = partition
        self._peers = peers
        self._jobs: dict[int, _Announcement] = {}

    def announce(self, job: Job) -> None:
        """Does nothing if the job's present overrides have been announced."""
        made = self._jobs.get(job.id)
        if job.overrides.version > (made.overrides.version if made else 0):
            self._jobs[job.id] = _Announcement(job.overrides, set(self._peers.view.by_name))
            message = Overridden(job.id, job.overrides)
            self._partition.after_commit(partial(self._peers.broadcast, message))

    def on_seen(self, node: str, seen: OverridesSeen) -> None:
        made = self._jobs.get(seen.job)
        if made and made.overrides.version == seen.version:
            made.awaited.discard(node)
            if not made.awaited:
                self._partition.wake(keys.record(seen.job))

    def is_confirmed(self, job: int) -> bool:
        return job not in self._jobs or not self._jobs[job].awaited

    def permit_limit(self, job: int, submitted: int) -> int:
        """0 until every node has declared the permits that it has in use under a new limit."""
        made = self._jobs.get(job)
        if made is None or made.overrides.max_running is None:
            return submitted
        return 0 if made.awaited else made.overrides.max_running
