"""A function's exception, on its way from the worker to the future."""

import pickle
import traceback
from typing import NamedTuple

import cloudpickle

from matrix.futures.errors import RemoteTraceback
from matrix.futures.wire import PROTOCOL


class PickledError(NamedTuple):
    """A function's exception, also as text in case it cannot be pickled or unpickled."""

    pickled: bytes | None
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "PickledError":
        try:
            pickled = cloudpickle.dumps(error, PROTOCOL)
        except Exception:
            pickled = None
        below_ours = error.__traceback__ and error.__traceback__.tb_next
        lines = traceback.format_exception(type(error), error, below_ours)
        return cls(pickled, "".join(traceback.format_exception_only(error)).strip(), "".join(lines))

    def exception(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.pickled or b"")
        except Exception:
            error = RuntimeError(f"the task raised what cannot be pickled: {self.summary}")
        error.__cause__ = RemoteTraceback(f'\n"""\n{self.traceback}"""')
        return error
