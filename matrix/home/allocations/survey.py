"""Asks every member what work it has, and adds the answers up.

Nodes are asked one by one, so a survey is no snapshot: tasks that are being stolen are missed.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from matrix.model.peer_messages import ActiveJob, GroupLoad, Survey, Surveyed
from matrix.model.policies import Prospect
from matrix.model.task_classes import TaskClass, merged
from matrix.peers import Peers


@dataclass
class SurveyedGroup:
    """The tasks of one job and spec, on all nodes."""

    load: GroupLoad
    """That of the node whose tasks seem to be the longest."""
    queued: int = 0
    running: Counter[str] = field(default_factory=Counter)
    """By pilot."""
    queued_classes: list[TaskClass] = field(default_factory=list)
    running_classes: dict[str, list[TaskClass]] = field(default_factory=dict)
    """By pilot."""

    def add(self, pilot: str, load: GroupLoad) -> None:
        if _length(load) > _length(self.load):
            self.load = load
        self.queued += load.queued
        self.running[pilot] += load.running
        if load.queued_classes:
            self.queued_classes = merged(self.queued_classes + load.queued_classes)
        if load.running_classes:
            earlier = self.running_classes.get(pilot, [])
            self.running_classes[pilot] = merged(earlier + load.running_classes)


def _length(load: GroupLoad) -> tuple[float, float]:
    return load.upper_s or 0, load.seconds or 0


@dataclass
class Findings:
    round: int
    began: float
    """The cluster's time."""
    jobs: dict[int, ActiveJob] = field(default_factory=dict)
    groups: dict[tuple[int, int], SurveyedGroup] = field(default_factory=dict)
    """Empty unless there are policies."""
    idle_s: dict[str, float] = field(default_factory=dict)
    """By pilot, the least of its nodes'."""
    finished: Counter[str] = field(default_factory=Counter)
    """By pilot, how many tasks it has finished."""

    @property
    def has_every_job(self) -> bool:
        """Every job with ready tasks has been found in some node's queues."""
        found = {job for job, _ in self.groups}
        return all(job.job in found for job in self.jobs.values() if job.has_ready)

    def has_worked(self, pilot: str) -> bool:
        """Whether it has run a task. Its idle time is short too if it has only just come."""
        running = (group.running[pilot] for group in self.groups.values())
        return bool(self.finished[pilot]) or any(running)

    def add(self, pilot: str, answer: Surveyed) -> None:
        self.jobs.update((job.job, job) for job in answer.jobs or ())
        self.idle_s[pilot] = min(answer.idle_s, self.idle_s.get(pilot, answer.idle_s))
        self.finished[pilot] += answer.finished
        for load in answer.groups:
            self.groups.setdefault((load.job, load.spec_id), SurveyedGroup(load)).add(pilot, load)


class Surveyor:
    """A survey ends without findings if the view changes, or some partition has no home."""

    def __init__(self, peers: Peers, on_end: Callable[[Findings | None], None]) -> None:
        self._peers = peers
        self._on_end = on_end
        self.round = 0
        """Of the latest survey to begin. A new catalogue's rounds follow its predecessor's."""
        self._findings: Findings | None = None
        self._awaited: set[str] = set()

    @property
    def is_asking(self) -> bool:
        return self._findings is not None

    def begin(self, prospects: tuple[Prospect, ...], *, gives_up: bool) -> None:
        """It replaces any survey that is under way."""
        peers = self._peers
        self.round = max(self.round + 1, peers.view.number << 32)
        self._findings = Findings(self.round, peers.unix_time)
        self._awaited = set(peers.view.by_name)
        peers.broadcast(Survey(self.round, prospects, gives_up))

    def abandon(self) -> None:
        self._findings = None

    def on_surveyed(self, node: str, answer: Surveyed) -> None:
        if (findings := self._findings) is None or answer.round != findings.round:
            return
        self._awaited.remove(node)
        findings.add(self._peers.pilot_of(node).name, answer)
        is_void = answer.jobs is None or bool(self._peers.view.stranded)
        if is_void or not self._awaited:
            self._findings = None
            self._on_end(None if is_void else findings)
