"""The specs of an executor's job: one for each way in which its tasks are run."""

import os
import sys
import threading

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.session import Session
from matrix.client.submit.fit import Supply
from matrix.futures.wire import WorkerSetup
from matrix.model.command import Command
from matrix.model.job import JobSpec, Python
from matrix.model.pattern import Pattern, Placeholder
from matrix.model.requests import PutSpecs
from matrix.model.resources import Demand

_FIRST_VALUE = Pattern((Placeholder(1),))


def function_spec(max_workers: int | None, initializer: bytes | None) -> JobSpec:
    """Functions get this process's present directory, environment and import path."""
    setup = WorkerSetup([os.fsencode(os.path.abspath(entry)) for entry in sys.path], initializer)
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
        self._supply = Supply(session)
        self.base = replace(base, demand=session.settings.for_process(base.demand))
        self._ids = {msgpack.encode(self.base): 0}
        self._adding = threading.Lock()

    def id_of(self, spec: JobSpec) -> int:
        """Returns once the cluster has the spec, as it must before a chunk names its id."""
        spec = replace(spec, demand=self._session.settings.for_process(spec.demand))
        key = msgpack.encode(spec)
        with self._adding:
            if key not in self._ids:
                self._supply.refuse_misfit(spec)
                spec_id = len(self._ids)
                # The id is taken first: a request that is interrupted may still be stored.
                self._ids[b"%d" % spec_id] = spec_id
                home = self._session.home_of(self._job)
                self._session.call(home, PutSpecs(self._job, {spec_id: spec}))
                self._ids[key] = self._ids.pop(b"%d" % spec_id)
            return self._ids[key]

    def refuse_misfit(self, demand: Demand) -> None:
        demand = self._session.settings.for_process(demand)
        self._supply.refuse_misfit(replace(self.base, demand=demand))

    def slots(self, demand: Demand) -> int:
        """How many tasks with this demand can run at once."""
        demand = self._session.settings.for_process(demand)
        room = sum(each // demand.need(1, each) for each in self._supply.capacities())
        return max(1, min(room, self.base.max_running or room))
