"""A user who holds, updates and partly retries a job, and what its tasks must then obey."""

import math

from matrix.model import requests as r
from matrix.model.job import CHUNK_TASKS, Limits
from matrix.model.launcher_messages import BACKLOG_S
from matrix.model.overrides import Change, bitmaps_of
from matrix.simulation.fabric.checker import ProcessChecker
from matrix.simulation.fabric.client import Script, SimulatedClient
from matrix.simulation.fabric.jobs import RandomJob
from matrix.simulation.fabric.launcher import Process
from matrix.simulation.fabric.world import Violation, World
from zht.errors import Refused


class Steering:
    """A change binds from when the command would return, until the next is asked for."""

    def __init__(self, world: World, client: SimulatedClient, checker: ProcessChecker) -> None:
        self._world = world
        self._random = world.random
        self._client = client
        self._checker = checker
        self._binding: dict[int, Change] = {}
        """By job."""

    def steer(self, job: RandomJob) -> Script[None]:
        random = self._random
        for _ in range(random.randint(0, 3)):
            yield random.uniform(0, 2 * job.seconds)
            match random.choice(("hold", "jobs", "jobs", "priority", "timeout", "retry")):
                case "hold":
                    yield from self._override(job, Change(is_held=True))
                    yield random.uniform(0, 4)
                    yield from self._override(job, Change(is_held=False))
                case "jobs":
                    self._checker.changed_limits.add(job.id)
                    yield from self._override(job, Change(max_running=random.randint(1, 4)))
                case "priority":
                    yield from self._override(job, Change(priority=random.randint(-1, 2)))
                case "timeout":
                    limits = Limits(timeout_s=random.choice((40.0, 50.0)))
                    yield from self._override(job, Change(limits=limits))
                case "retry" if job.record.open_in_epoch is None and not job.record.has_parents:
                    yield from self._retry_some(job)

    def check_start(self, process: Process) -> None:
        """A task on several nodes is exempt: it has begun when its holder sends for its pieces."""
        change, rank_map = self._binding.get(process.job), process.attempt.rank_map
        if change is None or (rank_map and rank_map.pieces[1:]):
            return
        task = f"task {process.job, process.attempt.index}"
        if change.is_held:
            raise Violation(f"{task} starts while its job is held")
        if change.limits.timeout_s not in (None, process.spec.timeout_s):
            raise Violation(f"{task} starts with the timeout that an update has replaced")
        running = {one.attempt.index for one in self._checker.running if one.job == process.job}
        if len(running) > (change.max_running or math.inf):
            raise Violation(f"{task} starts beyond the updated --jobs {change.max_running}")

    def _override(self, job: RandomJob, change: Change) -> Script[None]:
        client, home = self._client, self._client.home_of(job.id)
        self._world.note(f"job {job.id}: {change}")
        self._binding.pop(job.id, None)
        yield from client.insist(home, r.Override(job.id, change))
        while not (yield from client.insist(home, r.PollOverrides(job.id))):
            pass
        yield BACKLOG_S
        self._binding[job.id] = change

    def _retry_some(self, job: RandomJob) -> Script[None]:
        places = [chunk * CHUNK_TASKS + offset for chunk, offset in job.places().values()]
        some = bitmaps_of(self._random.sample(places, (len(places) + 1) // 2))
        request = r.Retry(job.id, some, 0, Limits(timeout_s=60.0), [0, *job.specs])
        self._world.note(repr(request))
        self._binding.pop(job.id, None)
        job.is_controlled = True
        try:
            yield from self._client.insist(self._client.home_of(job.id), request)
        except Refused as error:
            self._world.note(str(error))
