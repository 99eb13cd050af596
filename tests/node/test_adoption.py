"""A resumed job adopts running attempts, in virtual time, while nodes and launchers die."""

from random import Random

import pytest
from msgspec.structs import replace

from matrix.home import adoption
from matrix.model.command import Command
from matrix.model.job import Adopted, Chunk, JobSpec
from matrix.model.records import Cancels, Job
from matrix.model.requests import Cancel
from matrix.model.resources import Demand
from matrix.simulation.fabric.launcher import Behaviour

SPEC = JobSpec(command=Command((b"task",)), directory=b"/")
TASKS = 10


def adopt_under_faults(simulated, seed):
    draw, cluster = Random(seed), simulated(2, 2, 2, 2, seed=seed)
    client, checker = cluster.client, cluster.checker
    # Of the first attempts, every third fails.
    old = cluster.submit(
        TASKS, lambda p: Behaviour(draw.uniform(3, 9), int(p.attempt.index % 3 == 0))
    )
    cluster.world.run(1)
    spared = {process.attempt.index - 1 for process in checker.running}
    spared.remove(draw.choice(sorted(spared)))
    cluster.do(
        client.insist(client.home_of(old), Cancel(old, supersede=True, spared=frozenset(spared)))
    )
    cluster.world.run(1)
    assert {process.attempt.index - 1 for process in checker.running} == spared
    new, limit = cluster.do(client.new_job()), draw.choice((3, 99))

    def behave(process):
        index = process.attempt.index
        assert not any(one.job == old and one.attempt.index == index for one in checker.running)
        assert len(checker.running) <= limit
        return Behaviour(1)

    cluster.behaviours[new] = behave
    adopted = {at: Adopted(old, 0, at, at + 1) for at in spared}
    record = Job(
        id=new, spec=replace(SPEC, max_running=limit), chunks=1, submitted=0, adopted=adopted
    )
    assert cluster.do(client.submit(record, [Chunk([(1, TASKS + 1, 1)])]))
    cluster.world.run(draw.uniform(0, 7))
    if seed:
        draw.choice(cluster.fabric.up).crash()
    assert cluster.finish(new).succeeded == TASKS
    cluster.finish(old)
    for index, code in enumerate(cluster.codes(old), 1):
        assert checker.starts[old, index] <= 1
        assert ((new, index) in checker.succeeded) != (code == 1), "it runs unless it has succeeded"
    assert seed or cluster.codes(old).count(1) == sum((at + 1) % 3 > 0 for at in spared)


@pytest.mark.parametrize("seed", range(25))
def test_an_adopted_task_runs_only_if_its_attempt_does_not_succeed(simulated, seed):
    adopt_under_faults(simulated, seed)


def test_that_check_catches_a_home_that_never_takes_the_result(simulated, monkeypatch):
    monkeypatch.setattr(adoption, "_success", lambda task, result: None)
    with pytest.raises(AssertionError, match="unless it has succeeded"):
        adopt_under_faults(simulated, 0)


def test_a_task_is_spared_only_while_every_cancel_spares_it():
    first, second = Cancels(job=0, spared=frozenset({1, 2})), Cancels(job=0, spared=frozenset({2}))
    for both in (first | second, second | first | Cancels(queued=0)):
        assert [both.stops(0, offset, 0) for offset in range(3)] == [True, True, False]
    assert (first | Cancels(job=0)).stops(0, 2, 0)
    assert (first | Cancels(tasks={2: 0})).stops(0, 2, 0)


def test_each_task_of_a_mixed_chunk_keeps_its_spec_through_a_crash(simulated):
    cluster = simulated(2, 2, 2)
    job = cluster.do(cluster.client.new_job())
    cluster.behaviours[job] = lambda process: Behaviour(1)
    chunk = Chunk([(1, 31, 1)], spec_ids=[index % 2 for index in range(1, 31)])
    wide = JobSpec(command=SPEC.command, directory=b"/", demand=Demand(cpus=2))
    assert cluster.do(
        cluster.client.submit(Job(id=job, spec=SPEC, chunks=1, submitted=0), [chunk], {1: wide})
    )
    cluster.world.run(2)
    cluster.fabric.hosts["n1"].crash()
    assert cluster.finish(job).succeeded == 30
    assert all(one.slot.cores == 1 + one.attempt.index % 2 for one in cluster.processes(job))
