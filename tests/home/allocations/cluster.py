"""The nodes around a catalogue. They answer its surveys, from tasks that the test makes up.

Node `a` has the catalogue, and is the first pilot. A pilot `x` has the nodes `x0`, `x1` and so on.
"""

from dataclasses import dataclass, field

from matrix.model.peer_messages import ActiveJob, GroupLoad, Survey, Surveyed
from matrix.model.records import Eligibility
from matrix.model.resources import Demand
from matrix.model.settings import Pilot
from matrix.model.task_classes import TaskClass
from tests.home.harness import QUEUED, Home, To, member

FIRST = "1/n0"
"""The name of the first pilot."""


@dataclass
class Tasks:
    """An unfinished job. Its tasks stay as they are until the test changes them."""

    queued: int
    seconds: float | None = None
    demand: Demand = field(default_factory=Demand)
    upper_s: float | None = None
    timeout_s: float | None = None
    max_running: int | None = None
    eligibility: Eligibility = QUEUED
    may_grow: bool = False
    has_agent: bool = False
    is_in_transit: bool = False
    """They are on their way from one node to another, so that neither tells of them."""
    running: dict[str, int] = field(default_factory=dict)
    """By node."""
    classes: list[TaskClass] = field(default_factory=list)
    """Of the queued tasks that have estimates."""

    def active(self, job):
        has_ready = bool(self.queued or self.running)
        return ActiveJob(job, self.eligibility, has_ready, self.may_grow, self.has_agent)

    def load(self, job, node):
        queued, running = self.queued * (node == "a"), self.running.get(node, 0)
        if self.is_in_transit or not (queued or running):
            return None
        times = self.seconds, self.upper_s, self.timeout_s
        classes = self.classes if queued else []
        return GroupLoad(job, 0, self.demand, queued, running, *times, self.max_running, classes)


class Cluster:
    """Each step commits, answers any survey, and returns all else that left the catalogue."""

    def __init__(self, **settings):
        self.home = Home([member("a", cores=0)], **settings)
        self.jobs: dict[int, Tasks] = {}
        self.finished: dict[str, int] = {}
        """By node, the tasks that it has given a result."""
        self.surveys: list[Survey] = []
        self._busy_at = {"a": self.now}

    @property
    def now(self):
        return self.home.peers.unix_time

    def nodes_of(self, pilot):
        peers = self.home.peers
        return [node for node in peers.view.by_name if peers.pilot_of(node).name == pilot]

    def queue(self, queued, **fields):
        tasks = self.jobs[max(self.jobs, default=0) + 1] = Tasks(queued, **fields)
        return tasks

    def join(self, name, *, nodes=1, cores=4, gpus=0, **fields):
        pilot = Pilot(name=name, **{"allocation": f"job {name}", "began_at": self.now} | fields)
        members = [member(f"{name}{n}", pilot, cores=cores, gpus=gpus) for n in range(nodes)]
        self._busy_at |= {one.name: self.now for one in members}
        return self.settled(self.home.change_members(joined=members))

    def drain(self, pilot):
        return self.settled(self.home.change_members(draining=self.nodes_of(pilot)))

    def leave(self, pilot, *, is_lost=False):
        nodes = self.nodes_of(pilot)
        self._requeue_tasks(nodes)
        return self.settled(self.home.change_members(**{"lost" if is_lost else "left": nodes}))

    def fail_over(self, *, lost=()):
        """The catalogue moves to a new primary, and these pilots die with the old one."""
        nodes = [node for pilot in lost for node in self.nodes_of(pilot)]
        self._requeue_tasks(nodes)
        return self.settled(self.home.fail_over(lost=nodes))

    def request(self, request, caller="client"):
        return self.settled(self.home.request(request, caller=caller))

    def tick(self, seconds=1.0):
        return self.settled(self.home.advance(seconds))

    def wait(self, seconds, **presences):
        """Each of the named clients repeats its presence every second."""
        output = []
        for _ in range(seconds):
            for client, presence in presences.items():
                output += [one for one in self.request(presence, client) if isinstance(one, To)]
            output += self.tick()
        return output

    def settled(self, output):
        rest = []
        while output := output + self.home.commit():
            asked = [one for one in output if _is_survey(one)]
            rest += [one for one in output if not _is_survey(one)]
            self.surveys += [one.message for one in asked if one.node == "a"]
            output = [more for one in asked for more in self.answer(one)]
        return rest

    def answer(self, asked):
        """One node answers a survey. Node `a` is the home of every job."""
        node, survey = asked.node, asked.message
        if any(node in tasks.running for tasks in self.jobs.values()):
            self._busy_at[node] = self.now
        loads = [tasks.load(job, node) for job, tasks in self.jobs.items() if survey.prospects]
        jobs = [tasks.active(job) for job, tasks in self.jobs.items() if node == "a"]
        idle_s, finished = self.now - self._busy_at[node], self.finished.get(node, 0)
        surveyed = Surveyed(survey.round, list(filter(None, loads)), jobs, idle_s, finished)
        return self.home.message(node, surveyed)

    def _requeue_tasks(self, nodes):
        for tasks in self.jobs.values():
            tasks.queued += sum(tasks.running.pop(node, 0) for node in nodes)


def _is_survey(sent):
    return isinstance(sent, To) and isinstance(sent.message, Survey)
