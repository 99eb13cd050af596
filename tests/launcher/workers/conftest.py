import os
import shlex
import sys
from pathlib import Path

import psutil
import pytest

import matrix
from matrix.model.job import Python
from matrix.model.launcher_messages import Define, Undefine


class Calls:
    """Runs lines of Python through a real launcher and its workers."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.executable = daemon.work / "python"
        words = shlex.join([sys.executable, "-P", str(Path(__file__).with_name("handler.py"))])
        root = shlex.quote(str(Path(matrix.__file__).parents[1]))
        self.executable.write_text(f'#!/bin/sh\nPYTHONPATH={root} exec {words} "$@"\n')
        self.executable.chmod(0o755)

    def define(self, setup="", executable=None, takes_spec=False, max_calls=None, **options):
        python = Python(
            os.fsencode(executable or self.executable), setup.encode(), takes_spec, max_calls
        )
        return self.daemon.define("{}", python=python, **options)

    def redefine(self, group):
        self.daemon.send(Undefine(group), Define(group, group, self.daemon._specs[group]))

    def feed(self, group, *sources):
        return self.daemon.feed(group, sources, slots=1)

    def call(self, group, source):
        [attempt] = self.daemon.work_off(self.daemon.prepare(group, [source], slots=1))
        return self.daemon.ended[attempt].outcome

    def worker(self, group):
        return psutil.Process(int(self.call(group, "result = os.getpid()").value))

    def batch(self, group, *sources):
        """Feed these to a warm worker as one batch, however slow the machine is."""
        # A clock that stands still makes calls look fast.
        self.call(group, "time.clock_gettime = lambda _: 0.0")
        self.call(group, "")
        return self.feed(group, *sources) if sources else []

    def stick(self, group, *sources):
        """A batch of a quick call and these, the first of which has started and still runs."""
        daemon = self.daemon
        attempts = self.batch(group, "", *sources)
        daemon.until(lambda: attempts[1] in daemon.started or attempts[1] in daemon.returned)
        # On a loaded machine it can be overdue before the worker is scheduled.
        return attempts if attempts[1] in daemon.started else self.stick(group, *sources)

    def finish(self, group, sources, slots=1):
        """Every outcome, in order, feeding again whatever is returned."""
        outcomes = {}
        while left := [at for at in range(len(sources)) if at not in outcomes]:
            feed = self.daemon.prepare(group, [sources[at] for at in left], slots)
            for at, attempt in zip(left, self.daemon.work_off(feed), strict=True):
                if attempt in self.daemon.ended:
                    outcomes[at] = self.daemon.ended[attempt].outcome
        return [outcomes[at] for at in range(len(sources))]

    def notes(self, name):
        path = self.daemon.work / name
        return path.read_text().split() if path.exists() else []

    def touch(self, name):
        (self.daemon.work / name).touch()


@pytest.fixture
def calls(daemon):
    return Calls(daemon)
