"""The task that this process is running, if it is a worker."""

from typing import Protocol

from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt


class Children(Protocol):
    def end(self, *, has_failed: bool) -> None:
        """The call has returned or raised."""


spec: JobSpec | None = None
"""None outside a worker, and under daemons of the first release."""
attempt: Attempt | None = None
"""Of the call in progress."""
children: Children | None = None
"""Set once that call has asked for its executor."""
