"""Asks a running cluster what `matrix top` shows. A dead node only delays a sample."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from matrix.cli.render.allocations import Allocations
from matrix.cli.render.failure_lines import telling_lines
from matrix.cli.render.summary import cause, ran_on
from matrix.client.query.allocations import read_policies
from matrix.client.query.clock import time_of
from matrix.client.query.jobs import job_names
from matrix.client.query.reader import STATES, JobReader, TaskRecord, read_job
from matrix.client.session import Session
from matrix.daemon.clock import ClusterClock
from matrix.formats.places import by_number, first_of
from matrix.formats.wording import duration, printable
from matrix.model.errors import ClusterError, InputError
from matrix.model.node_requests import Counters, GetStatus, NodeStatus
from matrix.model.records import Summary
from matrix.model.requests import Get, Scan
from matrix.model.resources import CORES
from matrix.peers import host_name, pilot_of, settings_of
from matrix.report.live import (
    FAILURES_SHOWN,
    JOBS_SHOWN,
    ClusterSample,
    JobLoad,
    NodeLoad,
    NodeState,
    RecentFailure,
)
from zht.view import Member

TIMEOUT_S = 1.0
_RATES = {
    "tasks_per_second": "finished",
    "steals_per_second": "steals",
    "stolen_per_second": "stolen",
    "backoffs_per_second": "backoffs",
    "moved_bytes_per_second": "moved_bytes",
}
"""Each with the counter that it comes from."""


class Sampler:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._table = _ShortTimeoutTable(session)
        self._counters: dict[tuple[str, int], tuple[float, Counters]] = {}
        """By node name and incarnation: when its counters were last asked for, and their values."""
        self._jobs: dict[int, _JobSampler] = {}
        self._clock = ClusterClock.of_wall_clock()
        self._allocations: list[str] = []

    def sample(self) -> ClusterSample:
        session = self._session
        session.check()
        asked = time.monotonic()
        statuses = session.ask_nodes(GetStatus(), TIMEOUT_S)
        if statuses:
            self._clock = ClusterClock.showing(max(map(time_of, statuses.values())))
        view, pilot = session.view, partial(pilot_of, cluster=session.settings)
        present = {pilot(member).name for member in view.members}
        loads = [
            (gone.member, _without_figures(gone.member, "lost" if gone.lost else "left"))
            for gone in view.departed
            if pilot(gone.member).name in present  # Ended allocations would crowd the screen.
        ]
        loads += [(one, self._load(one, statuses.get(one.name), asked)) for one in view.members]
        nodes = {one.name: replace(load, allocation=pilot(one).allocation) for one, load in loads}
        running = Counter(run.job for status in statuses.values() for run in status.running)
        # While a dead node's partitions move, or if a job is forgotten, keep the last sample.
        with suppress(ClusterError, InputError):
            self._sample_jobs(running)
            found = read_policies(self._table)
            self._allocations = Allocations(found, session.pilots.values()).lines()
        failures = [one for job in self._jobs.values() for one in job.failures]
        now = self._clock.now
        return ClusterSample(
            [nodes[name] for name in sorted(nodes, key=by_number)],
            [job.load(running[number]) for number, job in self._jobs.items()],
            [
                failure._replace(age=f"{duration(max(0, now - ended))} ago" if ended else "-")
                for ended, failure in sorted(failures, reverse=True)[:FAILURES_SHOWN]
            ],
            self._allocations,
        )

    def _load(self, member: Member, status: NodeStatus | None, now: float) -> NodeLoad:
        if status is None:
            return _without_figures(member, "silent")
        key = member.name, member.incarnation
        rates = {}
        if key in self._counters:
            then, before = self._counters[key]
            rates = {
                rate: (getattr(status.counters, field) - getattr(before, field)) / (now - then)
                for rate, field in _RATES.items()
            }
        self._counters[key] = now, status.counters
        load = NodeLoad(
            member.name,
            "draining" if member.draining else "up" if status.has_lease else "no lease",
            _cores(member),
            _cores(member) - status.free_cores,
            len(status.running),
            status.waiting,
            status.ready,
            status.complete,
            host=host_name(member),
            moved_bytes=status.counters.moved_bytes,
        )
        return replace(load, **rates)

    def _sample_jobs(self, running: Mapping[int, int]) -> None:
        """Samples the jobs to show: running ones first, and then the newest."""
        ordered = sorted(job_names(self._table), key=lambda job: (job not in running, -job))
        jobs = {}
        for number in ordered[:JOBS_SHOWN]:
            if reader := read_job(self._table, number):
                jobs[number] = self._jobs.get(number) or _JobSampler(self._session, reader)
                jobs[number].sample()
        self._jobs = jobs


class _JobSampler:
    def __init__(self, session: Session, reader: JobReader) -> None:
        self._reader = reader
        self._output_dir = session.directory.output(reader.id)
        self._summary = Summary(0)
        self.failures: list[tuple[float, RecentFailure]] = []
        """Each with the time at which it ended, or 0 if the task has no recorded attempt."""

    def load(self, running: int) -> JobLoad:
        job, summary = self._reader.job, self._summary
        name = printable(job.spec.name or "")
        return JobLoad(job.id, name, summary.done, summary.total, running, summary.failed)

    def sample(self) -> None:
        summary = self._reader.summary()
        if summary.failed != self._summary.failed:
            chunks = [counts.chunk for counts in self._reader.changed_counts() if counts.failed]
            tasks = self._reader.tasks(chunks[-FAILURES_SHOWN:])
            failed = sorted((task for task in tasks if STATES[task.code] == "failed"), key=_ended)
            self.failures = [(_ended(one), self._failure(one)) for one in failed[-FAILURES_SHOWN:]]
        self._summary = summary

    def _failure(self, task: TaskRecord) -> RecentFailure:
        node = printable(first_of(ran_on(task)))
        why = ": ".join([cause(task), *telling_lines(self._output_dir, task, 1)])
        return RecentFailure("", self._reader.id, task.index, node, why)


class _ShortTimeoutTable:
    """Reads the table, but does not wait for a lost node's partitions to move."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.partitions = session.partitions

    def get(self, partition: int, key: bytes) -> bytes | None:
        return self._session.send(partition, Get(key), TIMEOUT_S).result()

    def scan(
        self, partition: int, prefix: bytes, start: bytes = b""
    ) -> Iterator[tuple[bytes, bytes]]:
        cursor: bytes | None = start
        while cursor is not None:
            page = self._session.send(partition, Scan(prefix, cursor), TIMEOUT_S).result()
            yield from page.items
            cursor = page.next


def _without_figures(member: Member, state: NodeState) -> NodeLoad:
    return NodeLoad(member.name, state, _cores(member), host=host_name(member))


def _cores(member: Member) -> int:
    return settings_of(member).capacity[CORES]


def _ended(task: TaskRecord) -> float:
    return task.result.outcome.ended if task.result else 0.0
