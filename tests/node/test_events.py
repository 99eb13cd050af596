from random import Random

import pytest
from msgspec import msgpack

from matrix.model import events as e
from matrix.model.records import TaskRange
from matrix.node.events import MAX_SIZE, EventLog
from matrix.simulation.fabric.launcher import Behaviour


def events(host, job=1, of=e.Event):
    answer = host.node.on_node_request(msgpack.encode(e.GetEvents(job)))
    return [event for event in msgpack.decode(answer, type=list[e.Event]) if isinstance(event, of)]


@pytest.mark.parametrize("seed", range(10))
def test_spans_have_exactly_the_tasks_of_their_ranges(seed):
    random = Random(seed)
    ranges = [
        TaskRange(random.randrange(2), start, start + random.randint(1, 24))
        for start in random.sample(range(1000), random.choice((1, 3, 40)))
    ]
    spans = e.spans_of(ranges)
    assert len(spans) == len({tasks.chunk for tasks in ranges})
    assert {(span.chunk, at) for span in spans for at in range(1024) if span.has(at)} == {
        (tasks.chunk, at) for tasks in ranges for at in range(tasks.start, tasks.stop)
    }


def test_the_log_drops_its_oldest_events():
    log = EventLog(lambda: 0)
    spans = e.spans_of(TaskRange(chunk, 0, 1) for chunk in range(MAX_SIZE // 4 - 1))
    for time in range(10):
        log.add(e.Deferred(time, 1, spans))
    assert [event.time for event in log.concerning(1)] == [6, 7, 8, 9]
    assert log.concerning(2) == []


@pytest.mark.slow
def test_short_tasks_that_succeed_have_no_events_of_their_own(simulated):
    cluster = simulated(2, 2)
    assert cluster.finish(cluster.submit(20_000, 0.0001)).succeeded == 20_000
    assert sum(len(events(host)) for host in cluster.fabric.up) < 20_000 / 20


def test_a_node_that_is_cut_off_notes_its_kills_and_its_eviction(simulated):
    cluster = simulated(1, 1, 1)
    cluster.submit(1, 100, entry="n2")
    host = cluster.fabric.hosts["n2"]
    node, network = host.node, cluster.fabric.network
    others = [other.address for other in cluster.fabric.up if other is not host]
    cluster.world.run(1)
    network.blocked = {pair for to in others for pair in ((host.address, to), (to, host.address))}
    cluster.world.run(15)
    assert [kill.reason for kill in events(host, of=e.Killed)] == ["lease"]
    assert len(events(host, of=e.MajorityLost)) == 1
    views = events(cluster.fabric.hosts["n0"], of=e.ViewInstalled)
    assert [view.evicted for view in views if view.evicted] == [("n2",)]
    network.blocked = set()
    cluster.world.run(10)
    assert node._events.concerning(1)[-1] == e.Evicted(node._events.now, rejoins=True)
    assert len(events(host, of=e.MajorityRegained)) == 1


def test_a_lost_attempt_a_drain_and_a_walltime_are_noted(simulated):
    cluster = simulated(1, 1, 1)
    cluster.submit(9, lambda _: Behaviour(100), timeout_s=200)
    cluster.world.run(1)
    first, second, _ = cluster.fabric.up
    first.kill_launcher()
    cluster.world.run(1)
    assert [lost.is_final for lost in events(first, of=e.Lost)] == [False]
    first.shell.event(first.node.lifecycle.drain)
    cluster.world.run(1)
    assert [handed.why for handed in events(first, of=e.HandedOver)] == ["drain"]
    second.shell.event(lambda: second.node.lifecycle.set_walltime(5, 1000))
    cluster.world.run(10)
    assert events(second, of=e.Deferred)
    assert [stop.reason for stop in events(second, of=e.Stopping)] == ["walltime"]
    assert [kill.reason for kill in events(second, of=e.Killed)] == ["stop"]
