"""What happened to some tasks, from every node's event log and from the tasks' recorded results."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from matrix.client.query.reader import JobReader, Table, TaskRecord
from matrix.client.session import Session
from matrix.cluster.directory import Directory
from matrix.daemon.event_files import NodeLog, read_logs
from matrix.formats.places import Place, places_of
from matrix.formats.wording import plural
from matrix.model import events as e
from matrix.model.errors import InputError
from matrix.model.records import Result
from matrix.peers import host_name

_SAME_START_S = 1.0
_NodeId = tuple[int, str]
"""An epoch and a name."""


class Entry(NamedTuple):
    time: float
    place: Place
    event: e.Event | Result
    epoch: int = 0
    """Unknown for a result."""


class Stories:
    def __init__(
        self, directory: Directory, table: Table, reader: JobReader, tasks: list[TaskRecord]
    ) -> None:
        self._reader = reader
        self.gaps: list[str] = []
        """In words: what the logs may lack."""
        self._indexes: dict[int, dict[int, int]] = {}
        """Those of `tasks`, by chunk and offset."""
        for task in tasks:
            self._indexes.setdefault(task.chunk, {})[task.offset] = task.index
        self._of_task: dict[int, list[Entry]] = {task.index: [] for task in tasks}
        self._of_nodes: list[Entry] = []
        self._views: dict[tuple[int, int], Entry] = {}
        """Evictions and failovers, by epoch and view. Of the members' events, the earliest."""
        for log in self._logs(directory, table):
            self._add_log(log)
        for chunk in self._indexes:
            for batch in reader.batches(chunk):
                self._add_results(chunk, batch)

    def of(self, task: TaskRecord) -> list[Entry]:
        """In the order of time. It has what happened to a node only while the node had the task."""
        holder: _NodeId | None = None
        runners: set[_NodeId] = set()
        unexplained: Entry | None = None  # The latest eviction of a node that seemed uninvolved.
        shown = []
        entries = [*self._views.values(), *self._of_nodes, *self._of_task[task.index]]
        for entry in sorted(entries, key=attrgetter("time")):
            epoch, node = entry.epoch, (entry.epoch, entry.place.node)
            match entry.event:
                case e.ViewInstalled(failover_by=str()) if holder and holder[0] == epoch:
                    pass  # It holds up every task's result.
                case e.ViewInstalled(evicted=()):
                    continue
                case e.ViewInstalled(evicted=evicted):
                    if {holder, *runners}.isdisjoint((epoch, name) for name in evicted):
                        unexplained = entry
                        continue
                    unexplained = None
                case e.Received(is_stolen=False, has_crashes=True):
                    # A node that died just after it got the task never wrote down that it had it.
                    if unexplained and unexplained.epoch == epoch:
                        shown.append(unexplained)
                    holder, runners, unexplained = node, set(), None
                case e.Received() | e.HandedOver():
                    holder, runners, unexplained = node, set(), None
                case e.Started(nodes=names):
                    runners = {(epoch, name) for name in names}
                case Result() | e.Dequeued() | e.Lost(is_final=True):
                    holder, runners = None, set()
                case e.Retrying() | e.Lost():
                    runners = set()
                case event if isinstance(event, e.NodeEvent) and node not in (holder, *runners):
                    continue
            shown.append(entry)
        return sorted(shown, key=attrgetter("time"))

    def _logs(self, directory: Directory, table: Table) -> Iterator[NodeLog]:
        """A running node also has the events that it has not written, or has written elsewhere."""
        running = self._ask_nodes(table) if isinstance(table, Session) else {}
        for log in read_logs(directory.path, since=self._reader.job.submitted):
            if latest := running.pop((log.epoch, log.node), None):
                log = log._replace(events=list(dict.fromkeys(log.events + latest.events)))
            yield log
        yield from running.values()

    def _ask_nodes(self, session: Session) -> dict[tuple[int, str], NodeLog]:
        epoch, members = session.epoch.number, session.view.by_name
        try:
            answers = session.ask_nodes(e.GetEvents(self._reader.id))
        except InputError:
            self.gaps.append("the cluster has nodes of an earlier release, which keep no events.")
            return {}
        return {
            (epoch, name): NodeLog(epoch, name, host_name(members[name]), events)
            for name, events in answers.items()
            if name in members
        }

    def _add_log(self, log: NodeLog) -> None:
        job, place = self._reader.job, Place(log.node, log.host)
        if not log.is_whole and log.events and log.events[0].time > job.submitted:
            self.gaps.append(f"the oldest events of {place} have been dropped to make room.")
        if log.unreadable:
            self.gaps.append(f"{plural(log.unreadable, 'event')} of {place} cannot be read.")
        for event in log.events:
            entry = Entry(event.time, place, event, log.epoch)
            match event:
                case e.RangeEvent() | e.AttemptEvent() | e.Excluded() if event.job != job.id:
                    pass
                case e.RangeEvent():
                    for index in self._indexes_in(event.tasks):
                        self._of_task[index].append(entry)
                case e.AttemptEvent():
                    self._of_task.get(event.index, []).append(entry)
                case e.ViewInstalled(evicted=(), failover_by=None):
                    pass
                case e.ViewInstalled(number=number):
                    if entry.time < self._views.setdefault((log.epoch, number), entry).time:
                        self._views[log.epoch, number] = entry
                case e.EventsDropped():
                    if event.time > job.submitted:
                        self.gaps.append(f"{place} {event}.")
                case _:
                    self._of_nodes.append(entry)

    def _indexes_in(self, spans: Iterable[e.Span]) -> Iterator[int]:
        for span in spans:
            for offset, index in self._indexes.get(span.chunk, {}).items():
                if span.has(offset):
                    yield index

    def _add_results(self, chunk: int, results: list[Result]) -> None:
        for result in results:
            if (index := self._indexes[chunk].get(result.offset)) is None:
                continue
            entries, outcome = self._of_task[index], result.outcome
            place = places_of(result.nodes, result.hosts)[0]
            start = e.Started(
                outcome.started, self._reader.id, index, result.attempts, result.nodes
            )
            if not any(_is_same_start(entry.event, start) for entry in entries):
                entries.append(Entry(start.time, place, start))
            entries.append(Entry(max(outcome.started, outcome.ended), place, result))


def _is_same_start(event: e.Event | Result, start: e.Started) -> bool:
    """The pieces of a multi-node task start at slightly different times."""
    return (
        isinstance(event, e.Started)
        and (event.attempt, event.nodes) == (start.attempt, start.nodes)
        and abs(event.time - start.time) < _SAME_START_S
    )
