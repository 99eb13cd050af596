"""The directory in which each call starts, wherever the one before it has gone."""

import os
import timeit
from functools import partial


class StartDirectory:
    def __init__(self) -> None:
        self._descriptor = os.open(".", os.O_PATH)
        self.enter = partial(os.fchdir, self._descriptor)
        self.least_s = min(timeit.repeat(self.enter, repeat=5, number=4)) / 4
        """A call that has taken less time than this cannot have changed directory."""

    def move_here(self) -> None:
        here = os.open(".", os.O_PATH)
        os.dup2(here, self._descriptor, inheritable=False)
        os.close(here)
