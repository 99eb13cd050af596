"""What a node does while its store or a launcher keeps it waiting."""

import pytest

from matrix.model import events as e
from matrix.model.launcher_messages import FileWait, Report
from zht.messages import Stall


def own_events(host):
    return [type(one) for one in host.node._events.concerning(0) if isinstance(one, e.NodeEvent)]


@pytest.mark.parametrize("fault", ["writes hang", "reads and writes hang", "it is full"])
def test_a_long_task_outlives_a_minute_in_which_no_disk_works(simulated, fault):
    cluster = simulated(1, 1, 1)
    job = cluster.submit(3, 100)
    cluster.world.run(5)
    for host in cluster.fabric.up:
        host.break_disk(fault)
    cluster.world.run(60)
    for host in cluster.fabric.up:
        host.mend_disk()
    assert cluster.finish(job).succeeded == 3
    assert sorted(cluster.starts(job)) == [1, 2, 3]
    assert cluster.fabric.view.number == 1


def test_a_hung_node_is_found_although_its_task_gives_it_nothing_to_write(simulated):
    cluster = simulated(1, 1, 1, 1)
    cluster.submit(4, 1000)
    cluster.world.run(5)
    cluster.fabric.hosts["n2"].break_disk("writes hang")
    cluster.world.run_until("the eviction", lambda: cluster.fabric.view.departed, 30)
    assert [(gone.member.name, gone.is_hung) for gone in cluster.fabric.view.departed] == [
        ("n2", True)
    ]


def test_a_node_with_a_full_disk_starts_nothing_until_there_is_space(simulated):
    cluster = simulated(1)
    job = cluster.submit(100, 1)
    [host] = cluster.fabric.up
    host.break_disk("it is full")
    cluster.world.run(5)
    started = cluster.checker.starts.total()
    cluster.world.run(30)
    assert cluster.checker.starts.total() == started
    host.mend_disk()
    assert cluster.finish(job).succeeded == 100
    assert own_events(host) == [e.DiskStalled, e.DiskResumed]


def test_a_silent_launcher_is_replaced_but_not_while_the_store_is_stalled_too(simulated):
    cluster = simulated(1)
    [host] = cluster.fabric.up
    host.freeze_launcher()
    job = cluster.submit(1, 1)
    host.break_disk("writes hang")
    cluster.world.run(60)
    assert e.LauncherSilent not in own_events(host)
    host.mend_disk()
    assert cluster.finish(job, within_s=20).succeeded == 1
    assert e.LauncherSilent in own_events(host)


def test_what_a_launcher_waits_for_reaches_the_voters(simulated):
    cluster = simulated(1, 1)
    first, second = cluster.fabric.up
    on_report = second.node._stalls.on_report
    waiting = Report(waiting=FileWait(7, "write to 'out'", is_full=True))
    second.node._stalls.on_report = lambda launcher, _: on_report(launcher, waiting)
    cluster.world.run(4)
    assert first.replica.membership.health().worst == {
        "n1": Stall("application", 7, "write to 'out': the disk is full")
    }
