"""Passes clients' questions about files to the launchers, and keeps the answers for a while."""

from matrix.model.launcher_messages import Report, Stamp
from matrix.model.node_requests import Stamped, StampFiles
from matrix.node.local.launchers import Launchers

MOST_PENDING = MOST_KEPT = 64
"""Batches. A client asks again for one that was turned away, or whose answer has been dropped."""


class FileChecks:
    def __init__(self, launchers: Launchers) -> None:
        self._launchers = launchers
        self._pending: set[tuple[int, int]] = set()
        self._answers: dict[tuple[int, int], list[int]] = {}
        """Oldest first. Both are by check and batch."""

    def on_request(self, request: StampFiles) -> Stamped:
        if (key := (request.check, request.batch)) in self._answers:
            return self._answers[key]
        has_room = self._launchers.count and len(self._pending) < MOST_PENDING
        if key not in self._pending and request.queries is not None and has_room:
            self._pending.add(key)
            launcher = request.batch % self._launchers.count
            self._launchers.stamp(launcher, Stamp(*key, request.queries))
        return "busy" if key in self._pending else "unknown"

    def on_report(self, report: Report) -> None:
        for check, batch, stamps in report.stamped:
            self._pending.discard((check, batch))
            self._answers[check, batch] = stamps
            if len(self._answers) > MOST_KEPT:
                del self._answers[next(iter(self._answers))]

    def forget_all(self) -> None:
        """A launcher has died, perhaps with some of the pending batches."""
        self._pending.clear()
