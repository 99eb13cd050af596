"""An agent's calls on the batch system, which may fail, time out, or take effect late."""

import math
from collections.abc import Callable
from functools import partial

from matrix.model import policies as p
from matrix.model.policies import CALL_S, BatchAnswer, BatchCall, Policy
from matrix.simulation.fabric.allocations.batch_system import BatchRequest, BatchSystem
from matrix.simulation.fabric.client import Script
from matrix.simulation.fabric.world import World

LATE_S = CALL_S + 10
"""A call that has timed out takes effect within this of its start, or never."""


class BatchCalls:
    """`describe` makes the request for a policy's job of some name."""

    def __init__(
        self, world: World, batch: BatchSystem, describe: Callable[[Policy, str], BatchRequest]
    ) -> None:
        self._world = world
        self._batch = batch
        self._describe = describe
        self.remembers_s = 300.0
        """For how long listings show a job that has ended."""
        self.may_nodes_submit = True
        self.failure_rate = 0.0
        self.failed_at = -math.inf
        """When the latest call that failed by chance was over."""
        self.on_call: Callable[[BatchCall, bool], None] = lambda call, is_on_node: None
        self.on_submission: Callable[[Policy, str], None] = lambda policy, name: None
        """Is called as the batch system takes a job."""

    def perform(self, call: BatchCall, *, is_on_node: bool) -> Script[BatchAnswer]:
        """A call that is under way takes effect even if its agent dies."""
        world, random = self._world, self._world.random
        self.on_call(call, is_on_node)
        seconds, answers = random.choice((0.05, 0.05, 0.5, 3.0)), list[BatchAnswer]()
        if isinstance(call.action, p.SubmitJob) and is_on_node and not self.may_nodes_submit:
            yield seconds
            return p.Failed("sbatch: Access/permission denied")
        if random.random() >= self.failure_rate:
            world.after(seconds / 2, lambda: answers.append(self._apply(call)))
            yield seconds
            return answers[0]
        fault = random.choice(("fails", "times out", "is late"))
        world.note(f"{call.action} {fault}")
        self.failed_at = world.now + LATE_S
        if fault == "is late":
            world.after(random.uniform(0, LATE_S), partial(self._apply, call))
        yield seconds if fault == "fails" else CALL_S
        return p.Failed(f"the batch system {fault}", is_in_doubt=fault != "fails")

    def _apply(self, call: BatchCall) -> BatchAnswer:
        batch = self._batch
        match call.action:
            case p.SubmitJob(name, after):
                self.on_submission(call.policy, name)
                return p.Submitted(batch.submit(self._describe(call.policy, name), after))
            case p.CancelJobs(ids):
                for request in map(batch.requests.__getitem__, ids):
                    if request.state == "pending":
                        batch.cancel(request)
                return p.Done()
            case p.ListJobs(names):
                now = self._world.now
                own = [one for one in batch.requests.values() if call.policy.owns(one.name)]
                jobs = [_listed(one, now) for one in own if now < one.ended_at + self.remembers_s]
                ended = (one for one in own if one.state == "ended" and one.name in names)
                return p.Listed(jobs, {one.name: one.runs[-1].log for one in ended if one.runs})


def _listed(request: BatchRequest, now: float) -> p.ListedJob:
    """As in Slurm, a requeue resets the time that a job has used."""
    has_run = request.runs and request.state != "pending"
    is_reset = has_run and request.state == "ended" and request.runs[-1].ended_at < request.ended_at
    used_s = int(request.runs[-1].used_s(now)) if has_run and not is_reset else 0
    return p.ListedJob(request.id, request.name, request.state, used_s)
