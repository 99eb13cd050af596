"""What a launcher and a worker say to each other.

On a socket they alternate. The launcher sends one byte that carries the `WorkerDescriptors`, and
then the setup. After that the worker sends READY and gets a batch, or sends DRAIN and gets DRAINED.

During a call, a worker that was set up with a spec may send LEND, and then RECLAIM, or FORGO if the
call ends first, or both. Each LEND gets one ANSWER: when the cores are back, or else upon FORGO.

The rest goes through pipes, and wakes nobody:

- A batch comes with one *ticket*, a byte, for each call, and a call begins by reading one. The
  launcher takes back the end of a batch by reading tickets itself. Each byte has only one reader,
  so no call is both made and returned, and nothing is asked of a worker that may be stuck.
- A result is written as soon as its call ends, and read when the launcher pleases.
- A result is written only after its call's output has left the pipes. So whatever is in them
  belongs to the first call that has no result.
"""

from typing import NamedTuple

from msgspec import Struct

from matrix.model.values import ValueFile

READY, DRAIN, DRAINED = b"r", b"d", b"D"
LEND, RECLAIM, FORGO, ANSWER = b"l", b"c", b"f", b"A"


class CallResult(Struct, array_like=True, gc=False):
    succeeded: bool
    started: float
    """A Unix time by this host's wall clock as it was when the batch began, as is `ended`.

    A worker of the first release reads the wall clock each time, so its times may step.
    """
    ended: float
    value: bytes | None
    value_file: ValueFile | None = None
    """The file that the call has written for `value`, and has not synced."""
    read: tuple[ValueFile, ...] = ()
    fused: tuple["CallResult", ...] = ()
    """This and `read` are as in `Ended`."""
    log: bytes | None = None


class WorkerDescriptors(NamedTuple):
    """A worker's descriptors. None of them blocks."""

    tickets: int
    results: int
    stdout: int
    """This and `stderr` are the reading ends, only for seeing whether the pipes are empty."""
    stderr: int
    last_log: int = -1
    """A file in memory with the `Outcome.log` of the call in progress, in case the worker dies."""
