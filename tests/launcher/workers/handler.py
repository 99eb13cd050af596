"""A worker whose setup, and each of whose calls, is Python source. A call gives `result`."""

import os
import sys
import time

from matrix.launcher.workers.worker_main import serve


def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.005)


def note(name, text=None):
    with open(name, "a") as file:
        print(os.getpid() if text is None else text, file=file)


class Handler:
    log = None

    def __init__(self, setup):
        self.names = {"os": os, "sys": sys, "time": time, "wait_for": wait_for, "note": note}
        exec(setup if isinstance(setup, bytes) else setup.python.setup, self.names)

    def prepare(self, batch):
        self.names["batch"] = len(batch)
        if "prepare" in self.names:
            self.names["prepare"]()

    def call(self, attempt):
        return *self._run(attempt.values), None, ()

    def call_and_keep(self, attempt):
        """Each call takes the value of the one before."""
        self.kept = attempt.index, self.call(attempt)
        return self.kept[1]

    def store(self, attempt):
        return self.kept[1] if self.kept[0] == attempt.index else None

    def _run(self, values):
        if not values[0]:
            return True, b""
        try:
            exec(values[0], self.names)
        except Exception as error:
            return False, repr(error).encode()
        return True, str(self.names.pop("result", "")).encode()


if __name__ == "__main__":
    serve(int(sys.argv[-1]), Handler)
