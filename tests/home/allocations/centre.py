"""A computing centre: a batch system, and the agents that call it for the catalogue.

The test is the scheduler. It starts and ends the batch jobs, which are numbered from 1:

    centre.add(max_nodes=2)
    centre.submit(1000)
    assert centre.startable() == [1, 2]
    centre.start(1)

Node `a` has no cores and never leaves. It stands for whichever node has the catalogue.
"""

import math
from dataclasses import dataclass

from matrix.home import keys
from matrix.model import policies as p
from matrix.model.peer_messages import Dismiss
from matrix.model.requests import AddPolicy, NextCall, SetPolicy
from tests.home.allocations.cluster import Cluster
from tests.home.harness import DONE

HOUR = 3600.0
AMPLE = 1_000_000
"""More tasks than any policy's allocations could work off."""
AGENT_S = 3.0
"""How often the agent of a running allocation asks for a call."""


def policy(name="cpu", **fields):
    defaults = {"token": "t", "system": "slurm", "time_s": HOUR, "max_nodes": 1}
    return p.Policy(name=name, **defaults | fields)


@dataclass
class Job:
    """As the batch system has it."""

    policy: p.Policy
    name: str
    after: tuple[int, ...] = ()
    state: str = "pending"
    started_at: float | None = None
    ran_s: float | None = None
    """Of its latest run, once that has ended."""
    log: str | None = None
    pilot: str | None = None


class Centre(Cluster):
    def __init__(self):
        super().__init__()
        self.batch: dict[int, Job] = {}
        self.calls = []
        """Every call on the batch system, as (time, action)."""
        self.refuses = lambda action, is_on_node: None
        """May return a `Failed`, and the call then has no effect."""
        self.remembers = True
        """Whether listings have the jobs that have ended."""
        self.used_s = 0.0
        """The node-seconds of the runs that have ended."""
        self._pilots = 0

    # What the user types.

    def add(self, name="cpu", **fields):
        assert self.request(AddPolicy(policy(name, **fields))) == [DONE]
        self.settle()

    def add_proven(self, name="cpu", *, cores=4, gpus=0, **fields):
        """A policy that has had an allocation, which finished a job. The next job's id is 1."""
        others = [one.name for one in self.home.stored(keys.POLICIES, p.Policy)]
        for other in others:
            self.change("pause", other)
        self.add(name, **fields)
        self.submit(1)
        self.start(1, cores=cores, gpus=gpus)
        self.finish_all()
        self.end(1)
        self.run(60)
        self.settle()
        assert self.state(name).jobs == ()
        for other in others:
            self.change("resume", other)
        self.batch.clear()
        self.calls.clear()

    def change(self, how, name="cpu"):
        assert self.request(SetPolicy(name, how)) == [DONE]
        self.settle()

    def submit(self, queued=AMPLE, **fields):
        tasks = self.queue(queued, **fields)
        self.settle()
        return tasks

    def settle(self):
        """As every command on a login node does. Returns the catalogue's last answer."""
        self.tick(0.01)
        since = self.serve(since=math.inf, is_on_node=False).now
        for _ in range(200):
            if (assigned := self.serve(since=since, is_on_node=False)).is_settled:
                return assigned
            self.tick()
        raise AssertionError("the policies never settle")

    # Agents.

    def ask(self, done=None, *, agent="agent", is_on_node=True, since=None, pilot=None):
        *sent, answer = self.request(NextCall(done, pilot, is_on_node, since), agent)
        self._obey(sent)
        return answer.value

    def serve(self, *, is_on_node=True, since=None):
        assigned = self.ask(is_on_node=is_on_node, since=since)
        for _ in range(200):
            if (call := assigned.call) is None:
                return assigned
            done = call.number, self.perform(call, is_on_node)
            assigned = self.ask(done, is_on_node=is_on_node, since=since)
        raise AssertionError("the calls never end")

    def run(self, seconds, *, step=AGENT_S):
        """Time passes. Jobs end at their limits, and there is an agent while any has its nodes."""
        until = self.now + seconds
        while self.now < until - 1e-6:
            limits = {id: self._limit(id) for id in self.running()}
            self._obey(self.tick(min(step, min([until, *limits.values()]) - self.now)))
            for id in self.running():
                if limits[id] <= self.now + 1e-6:
                    self.end(id)
            if any(self.batch[id].pilot for id in self.running()):
                self.serve()

    # The batch system.

    def perform(self, call, is_on_node=True):
        self.calls.append((self.now, call.action))
        if failed := self.refuses(call.action, is_on_node):
            return failed
        match call.action:
            case p.SubmitJob(name, after):
                assert name not in [job.name for job in self.batch.values()]
                self.batch[len(self.batch) + 1] = Job(call.policy, name, tuple(map(int, after)))
                return p.Submitted(str(len(self.batch)))
            case p.CancelJobs(ids):
                self.cancel(*(int(id) for id in ids if int(id) in self.pending()))
                return p.Done()
        own = {id: job for id, job in self.batch.items() if call.policy.owns(job.name)}
        known = [id for id, job in own.items() if self.remembers or job.state != "ended"]
        ended = [job for job in own.values() if job.state == "ended" and job.log is not None]
        return p.Listed([self._listed(id) for id in known], {job.name: job.log for job in ended})

    def start(self, id, *, works=True, **node):
        """Its nodes join. If it `works`, they start a task of each job, and have finished one."""
        job = self.start_script(id)
        self._pilots += 1
        job.pilot = f"p{self._pilots}-"
        nodes, idle_s = job.policy.nodes_each, job.policy.idle_s
        self.join(job.pilot, nodes=nodes, idle_s=idle_s, batch_job=job.name, **node)
        for tasks in self.jobs.values():
            if works and tasks.queued:
                tasks.queued -= 1
                tasks.running[f"{job.pilot}0"] = self.finished[f"{job.pilot}0"] = 1
        self.run(AGENT_S)

    def start_script(self, id, log=""):
        assert id in self.startable()
        job = self.batch[id]
        job.state, job.started_at, job.log = "running", self.now, log
        return job

    def fail_to_start(self, id, log="python: not found"):
        self.start_script(id, log)
        self.run(1)
        self.end(id)

    def end(self, id, *, is_lost=False):
        job = self.batch[id]
        job.state, job.ran_s = "ended", self.now - job.started_at
        self.used_s += job.policy.nodes_each * job.ran_s
        pilot, job.pilot = job.pilot, None
        if pilot:
            self._obey(self.leave(pilot, is_lost=is_lost))

    def kill_all(self):
        """No node is left to notice. The next cluster has only what was committed."""
        pilots = [self.batch[id].pilot for id in self.running()]
        for id in self.running():
            self.batch[id].pilot = None
            self.end(id)
        self.fail_over(lost=pilots)

    def requeue(self, id):
        if id in self.running():
            self.end(id)
        self.batch[id].state, self.batch[id].ran_s = "pending", None

    def cancel(self, *ids):
        for id in ids:
            if id in self.running():
                self.end(id)
            self.batch[id].state = "ended"

    def finish_all(self):
        self.jobs.clear()

    # What there is to see.

    def state(self, name="cpu"):
        """As it is committed."""
        found = self.home.stored(keys.policy_state(name), p.PolicyState)
        return found[0] if found else p.PolicyState()

    def pending(self, name=None):
        return self._ids("pending", name)

    def running(self, name=None):
        return self._ids("running", name)

    def startable(self, name=None):
        """The pending jobs that wait for no other."""
        live = {*self.pending(), *self.running()}
        return [id for id in self.pending(name) if live.isdisjoint(self.batch[id].after)]

    def times_of(self, kind):
        return [at for at, action in self.calls if isinstance(action, kind)]

    def _ids(self, state, name):
        jobs = self.batch.items()
        return [id for id, job in jobs if job.state == state and name in (None, job.policy.name)]

    def _limit(self, id):
        return self.batch[id].started_at + self.batch[id].policy.time_s

    def _listed(self, id):
        job = self.batch[id]
        ran_s = self.now - job.started_at if job.state == "running" else job.ran_s
        return p.ListedJob(str(id), job.name, job.state, ran_s and math.floor(ran_s))

    def _obey(self, sent):
        """A job ends with its dismissed nodes."""
        for one in sent:
            assert one.message == Dismiss()
            for id in self.running():
                if one.node == f"{self.batch[id].pilot}0":
                    self.end(id)
