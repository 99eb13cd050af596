"""A function's exception, on its way from the worker to the future."""

import linecache
import os
import pickle
import re
import traceback
from types import TracebackType
from typing import NamedTuple

from matrix.futures.errors import RemoteTraceback

_WORKER = os.path.join(os.path.dirname(__file__), "worker", "")
_BARE_FRAME = re.compile(r'^([ |]*)  File "(.+)", line (\d+), in .*\n(?!\1    )', re.MULTILINE)
"""A frame with no source line below it. Within a group, lines have a margin."""


class PickledError(NamedTuple):
    """A function's exception, also as text."""

    pickled: bytes
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "PickledError":
        from matrix.futures.exception_parts import take_apart

        lines = traceback.format_exception(type(error), error, _below_ours(error.__traceback__))
        pickled = pickle.dumps(take_apart(error))
        return cls(pickled, "".join(traceback.format_exception_only(error)).strip(), "".join(lines))

    def exception(self) -> BaseException:
        from matrix.futures.exception_parts import put_together

        error, losses = put_together(pickle.loads(self.pickled))
        said = "".join(f"matrix: {loss}\n" for loss in losses)
        remote = RemoteTraceback(f'\n"""\n{with_source(self.traceback)}{said}"""')
        remote.__cause__ = error.__cause__
        # Not by assignment, which a frozen dataclass refuses.
        BaseException.__setattr__(error, "__cause__", remote)
        return error


def with_source(text: str) -> str:
    """Add to a traceback the lines that only this process has, such as a notebook's."""

    def fill(frame: re.Match[str]) -> str:
        line = linecache.getline(frame[2], int(frame[3])).strip()
        return f"{frame[0]}{frame[1]}    {line}\n" if line else frame[0]

    return _BARE_FRAME.sub(fill, text)


def _below_ours(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_code.co_filename.startswith(_WORKER):
        frames = frames.tb_next
    return frames
