"""The kinds of an executor's job: one for each way in which its tasks are run."""

import os
import sys
import threading

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.query.walltime import refuse_overlong
from matrix.client.session import Session
from matrix.client.submit.fit import refuse_misfit
from matrix.client.submit.submission import capacities_of
from matrix.futures.wire import Setup
from matrix.model.command import Command
from matrix.model.job import JobSpec, Python
from matrix.model.pattern import Pattern, Placeholder
from matrix.model.requests import PutSpecs
from matrix.model.resources import Demand

_FIRST_VALUE = Pattern((Placeholder(1),))


def function_spec(max_workers: int | None, initializer: bytes | None) -> JobSpec:
    """Functions run where this process does now, and import what it can."""
    setup = Setup([os.fsencode(os.path.abspath(entry)) for entry in sys.path], initializer)
    return JobSpec(
        command=Command((_FIRST_VALUE,)),
        directory=os.getcwdb(),
        environment=dict(os.environb),
        max_running=max_workers,
        python=Python(os.fsencode(sys.executable), msgpack.encode(setup)),
    )


def shell_spec(spec: JobSpec) -> JobSpec:
    return replace(spec, command=Command(script=_FIRST_VALUE), python=None)


class Specs:
    def __init__(self, session: Session, job: int, base: JobSpec) -> None:
        self._session = session
        self._job = job
        self.base = replace(base, demand=session.settings.for_process(base.demand))
        self._numbers = {msgpack.encode(self.base): 0}
        self._numbering = threading.Lock()

    def number_of(self, spec: JobSpec) -> int:
        """Returns once the cluster knows the kind, as it must before a chunk names it."""
        settings = self._session.settings
        refuse_overlong(spec, settings)
        spec = replace(spec, demand=settings.for_process(spec.demand))
        key = msgpack.encode(spec)
        with self._numbering:
            if key not in self._numbers:
                number = len(self._numbers)
                # Taken first: a request that is interrupted may still be stored.
                self._numbers[b"%d" % number] = number
                home = self._session.home_of(self._job)
                self._session.call(home, PutSpecs(self._job, {number: spec}))
                self._numbers[key] = self._numbers.pop(b"%d" % number)
            return self._numbers[key]

    def refuse_misfit(self, demand: Demand) -> None:
        refuse_misfit(self._session.settings.for_process(demand), capacities_of(self._session))

    def slots(self, demand: Demand) -> int:
        """How many tasks with this demand can run at once."""
        demand = self._session.settings.for_process(demand)
        room = sum(each // demand.need(1, each) for each in capacities_of(self._session))
        return max(1, min(room, self.base.max_running or room))
