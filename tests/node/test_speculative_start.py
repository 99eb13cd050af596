"""A task that is appended alone starts before its chunk is committed."""

from functools import partial

import pytest
from msgspec import msgpack

from matrix.home import keys
from matrix.model.command import Command
from matrix.model.job import Chunk, JobSpec
from matrix.model.records import Job, Result
from matrix.model.requests import Append, Close, Get, PeekResult, PollResults
from matrix.model.states import StateCode
from matrix.simulation.fabric.launcher import Behaviour
from zht.errors import Unreachable
from zht.messages import Replicate, Request


class Unreplicated:
    """An Append that reaches its home, and no other copy. It is resent only by `resend`."""

    def __init__(self, cluster, seconds, tasks=1):
        self.cluster = cluster
        client, fabric = cluster.client, cluster.fabric
        self.job = job = cluster.do(client.new_job())
        cluster.behaviours[job] = lambda _: Behaviour(seconds)
        spec = JobSpec(command=Command((b"task",)), directory=b"/")
        record = Job(id=job, spec=spec, chunks=0, submitted=0, open_in_epoch=fabric.epoch)
        assert cluster.do(client.submit(record, []))
        self.partition = client.home_of(job, 1)
        self.home = fabric.hosts[fabric.view.copies[self.partition][0]]
        self.append = Append(job, 1, Chunk([(1, tasks + 1, 1)]))
        self.is_resent = False

    def send(self):
        for host in self.cluster.fabric.up:
            self._filter(host)
        self.cluster.client.run(self.cluster.client.insist(self.partition, self.append))
        self.cluster.world.run(0.5)
        return self

    def resend(self):
        self.is_resent = True
        cluster, client = self.cluster, self.cluster.client
        cluster.do(client.insist(self.partition, self.append))
        cluster.do(client.insist(client.home_of(self.job), Close(self.job, 1)))
        return cluster.finish(self.job, within_s=100)

    def _filter(self, host):
        receivers = self.cluster.fabric.network.receivers
        deliver = receivers[host.address]
        receivers[host.address] = lambda sender, frame: deliver(
            sender, [m for m in frame if host is self.home or not self._is_lost(sender, m)]
        )

    def _is_lost(self, sender, message):
        if self.is_resent or getattr(message, "partition", None) != self.partition:
            return False
        if isinstance(message, Replicate):
            return sender.name == self.home.name
        return isinstance(message, Request) and sender.incarnation == 0


def test_a_lone_task_does_not_wait_for_the_other_copy(simulated):
    cluster = simulated(1, 1)
    Unreplicated(cluster, 60).send()
    assert len(cluster.checker.running) == 1


def test_tasks_that_come_together_do(simulated):
    cluster = simulated(1, 1)
    Unreplicated(cluster, 60, tasks=2).send()
    assert not cluster.checker.running


def test_its_result_can_be_glimpsed_but_not_collected_before_the_commit(simulated):
    cluster = simulated(1, 1)
    lone = Unreplicated(cluster, 0.01).send()
    ask = partial(cluster.client.ask, lone.partition)
    [result] = msgpack.decode(cluster.do(ask(PeekResult(lone.job, 1))), type=list[Result])
    assert result.code == StateCode.SUCCEEDED
    with pytest.raises(Unreachable):
        cluster.do(ask(PollResults(lone.job, 1, 0, 0)))


@pytest.mark.parametrize("seconds", [0.01, 60], ids=["ended", "running"])
def test_it_runs_once_if_its_home_drains_before_the_commit(simulated, seconds):
    cluster = simulated(1, 1)
    lone = Unreplicated(cluster, seconds).send()
    lone.home.shell.event(lone.home.node.lifecycle.drain)
    cluster.world.run(10)
    assert cluster.fabric.view.primary(lone.partition).name != lone.home.name
    assert lone.resend().succeeded == 1
    assert cluster.checker.starts == {(lone.job, 1): 1}
    assert (
        cluster.do(cluster.client.ask(lone.partition, Get(keys.early_result(lone.job, 1)))) is None
    )


def test_it_runs_again_if_its_home_dies_before_the_commit(simulated):
    cluster = simulated(1, 1, 1)
    lone = Unreplicated(cluster, 20).send()
    lone.home.crash()
    cluster.world.run(10)
    assert lone.resend().succeeded == 1
    assert cluster.checker.starts == {(lone.job, 1): 2}


def test_a_thief_waits_for_the_inputs_that_died_with_the_home(simulated):
    cluster = simulated(1, 1, 1)
    lone = Unreplicated(cluster, 1)
    cluster.submit(1, 5, entry=lone.home.name)
    cluster.world.run(0.5)
    lone.send()
    queues = [queue for host in cluster.fabric.up for queue in host.node.queues]
    [stolen] = [queue for queue in queues if queue.job == lone.job and queue.tasks]
    assert stolen.inputs.get(1) is None
    lone.home.crash()
    cluster.world.run(15)
    assert lone.resend().succeeded == 1
    assert cluster.checker.starts[lone.job, 1] == 1
