"""A running job's time left, by the estimates that were stored with its tasks."""

import math
import time
from collections.abc import Iterator
from functools import cached_property

from matrix.client.query.clock import read_clock, time_of
from matrix.client.query.reader import JobReader
from matrix.client.session import Session
from matrix.client.submit.estimates import ESTIMATED_TASKS
from matrix.client.submit.fit import Supply
from matrix.model.node_requests import GetStatus
from matrix.model.resources import CORES
from matrix.model.states import UNFINISHED
from matrix.planning.forecast import ForecastTask, ends_of, time_left
from matrix.planning.ordering import serial_order

MAX_CHUNKS = 1024

_Location = tuple[int, int]
"""A task's chunk and offset."""


class TimeLeft:
    """Reads the job only at the first `left_s`, so a job that ends at once costs nothing."""

    def __init__(self, session: Session, reader: JobReader) -> None:
        self._session = session
        self._reader = reader
        self._began = self._changed = 0.0
        self._unfinished = -1

    def left_s(self, unfinished: int) -> float | None:
        """None without estimates, or if they have proved too short. `--fill` runs for its time."""
        left_s = self._forecast_s(unfinished)
        if self._fill_ends_at < math.inf:
            return min(left_s or math.inf, max(1.0, self._fill_ends_at - time.monotonic()))
        return left_s

    @cached_property
    def _fill_ends_at(self) -> float:
        job = self._reader.job
        if job.spec.fill_until is None or job.overrides.is_window_closed:
            return math.inf
        last = max((one.pilot.stops_at for one in self._session.pilots.values()), default=math.inf)
        return min(job.spec.fill_until, last) - read_clock(self._session).now + time.monotonic()

    def _forecast_s(self, unfinished: int) -> float | None:
        ends, now = self._ends, time.monotonic()
        if self._unfinished < 0:
            self._began = now
        if unfinished != self._unfinished:
            self._unfinished, self._changed = unfinished, now
        done = max(0, len(ends) - unfinished)
        return time_left(ends, done, self._changed - self._began, now - self._began)

    @cached_property
    def _ends(self) -> list[float]:
        """When each unfinished task should end. Empty for a large job, whose rate says as much."""
        job = self._reader.job
        if not 0 < job.chunks <= MAX_CHUNKS or self._reader.summary().total > ESTIMATED_TASKS:
            return []
        if not self._reader.inputs(0).chunk.estimates or not (steps := list(self._steps())):
            return []
        cores = sum(capacity[CORES] for capacity in Supply(self._session).capacities())
        if job.max_running:
            cores = min(cores, job.max_running * max(step.cpus for step in steps))
        return sorted(ends_of(steps, [max(1, cores)]))

    def _steps(self) -> Iterator[ForecastTask]:
        """The unfinished tasks in the order of their starts. Empty if one has no estimate."""
        reader, running = self._reader, self._running()
        steps: dict[_Location, ForecastTask] = {}
        start_orders, parents = [], []
        for number in reader.chunks():
            chunk, codes = reader.inputs(number).chunk, reader.state(number).codes
            its_start_orders, its_parents = reader.start_orders(number), reader.parents(number)
            for offset in (at for at, code in enumerate(codes) if code in UNFINISHED):
                if (estimate := chunk.estimate(offset)) is None or estimate.seconds is None:
                    return
                ranks = reader.spec(chunk.spec_id_at(offset)).demand.ranks or 1
                spent_s = running.get((number, offset))
                seconds = max(0.0, estimate.seconds - (spent_s or 0))
                steps[number, offset] = ForecastTask(seconds, estimate.cpus * ranks)
                start_order = its_start_orders[offset] if its_start_orders else len(steps)
                start_orders.append(start_order if spent_s is None else 0)
                edges = its_parents.get(offset, ())
                parents.append([(one.chunk, one.offset) for one in edges if one.job is None])
        numbers = {location: at for at, location in enumerate(steps)}
        graph = [[numbers[one] for one in some if one in numbers] for some in parents]
        listed, positions = list(steps.values()), {}
        for position, at in enumerate(serial_order(graph, start_orders)):
            positions[at] = position
            yield listed[at]._replace(parents=[positions[parent] for parent in graph[at]])

    def _running(self) -> dict[_Location, float]:
        """For how many seconds each running task has run."""
        return {
            (run.chunk, run.offset): max(0.0, time_of(status) - run.started)
            for status in self._session.ask_nodes(GetStatus()).values()
            for run in status.running
            if run.job == self._reader.id
        }
