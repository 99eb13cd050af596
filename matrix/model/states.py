"""The states of a task. The values of those that are stored or reach clients may not change."""

from enum import Enum, IntEnum
from typing import Annotated, Literal

from msgspec import Meta

State = Literal["waiting", "ready", "running", "succeeded", "failed", "cancelled", "skipped"]
"""A task's state as users see it."""


class StateCode(IntEnum):
    """A task's state as its home stores it: one byte of `ChunkState.codes`.

    matrix.home.transitions has the rules by which it changes.
    """

    PROCESSING = 0
    """One node holds the task: it is queued there, running, or about to be recorded."""
    SUCCEEDED = 1
    FAILED = 2
    CANCELLED = 3
    UNPLACEABLE = 4
    """No set of the cluster's nodes is large enough for it."""
    NODE_LOST = 5
    """It is a poison task: the nodes that ran it kept dying."""
    SKIPPED = 6
    """A task or job that it depends on did not succeed."""
    WAITING = 7
    """It waits for other tasks or jobs. No node holds it, so its home decides what happens next.

    The exception is a pipelined call that its home has granted: see matrix.home.pipelining.
    """


UNFINISHED = (StateCode.PROCESSING, StateCode.WAITING)
FinalCode = Annotated[int, Meta(ge=StateCode.SUCCEEDED.value, le=StateCode.NODE_LOST.value)]
"""The codes that a node may give a task. Only SUCCEEDED and FAILED always come with a Result."""

AfterState = Literal["open", "closed", "failed"]
"""Whether a job may run, as far as `--after` goes: yes, not yet, or never."""


class Crashes(Enum):
    """How often a node or a launcher has died under a task, which may have been the cause."""

    NONE = 0
    RECOVERED = 1
    """Once, or it may have. Its home now records each start, to know where it was."""
    POISON = 2
    """Twice. It runs with no other such task on its node, and fails after one more crash."""

    def and_one_more(self) -> "Crashes":
        return Crashes.RECOVERED if self is Crashes.NONE else Crashes.POISON


class NoLane(IntEnum):
    """What `TaskRange.lane` says of tasks that are in no lane. Lanes are numbered from 0."""

    DEFERRED = -4
    """They would not finish within their node's walltime, and wait for the next allocation."""
    SAMPLE = -3
    """They are part of a health check, and start before the rest of their queue."""
    NEAR = -2
    """They were placed near their large inputs. They start next, so that those can be deleted."""
    ANY_SLOT = -1
    """Any slot of any node may run them."""
