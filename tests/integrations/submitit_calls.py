"""What the tests submit. It is pickled by value, and tells of itself in files under `place`."""

import os
import sys
import time

import cloudpickle
import submitit

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def note(path, line):
    with path.open("a") as file:
        file.write(f"{line}\n")


def await_file(path):
    while not path.exists():
        time.sleep(0.02)


def rank():
    return submitit.JobEnvironment().global_rank


def gated(place):
    note(place / "starts", os.getpid())
    await_file(place / "open")
    return "passed"


class Resumable(submitit.helpers.Checkpointable):
    """Returns how many checkpoints it has behind it."""

    def __init__(self, place):
        self.place = place
        self.checkpoints = 0

    def __call__(self):
        note(self.place / "starts", f"{self.checkpoints} {rank()} {os.environ['MATRIX_NODE']}")
        await_file(self.place / "open")
        return self.checkpoints

    def checkpoint(self):
        self.checkpoints += 1
        note(self.place / "checkpoints", rank())
        return super().checkpoint()


class Collective(Resumable):
    """Rank 0 can checkpoint only if rank 1 still answers after its own signal."""

    def __call__(self):
        if rank() == 0:
            return super().__call__()
        note(self.place / "starts", f"{self.checkpoints} 1 {os.environ['MATRIX_NODE']}")
        log = submitit.JobEnvironment().paths.stderr
        while not (self.place / "open").exists():
            if log.read_text().count("Caught signal") > self.checkpoints:
                (self.place / f"answer{self.checkpoints}").touch()
            time.sleep(0.02)
        return self.checkpoints

    def checkpoint(self):
        await_file(self.place / f"answer{self.checkpoints}")
        return super().checkpoint()
