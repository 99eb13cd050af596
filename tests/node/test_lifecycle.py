"""When a node gives up, and when it joins again."""

import pytest

from matrix.node.lifecycle import ABANDONED_LEASES
from matrix.node.state import Phase

ABANDONED_S = ABANDONED_LEASES * 5


@pytest.mark.parametrize("is_temporary", [True, False])
def test_only_a_node_of_a_temporary_cluster_gives_up_without_a_majority(simulated, is_temporary):
    cluster = simulated(1, 1, 1, is_temporary=is_temporary)
    cluster.submit(3, 1000)
    *others, last = cluster.fabric.up
    for host in others:
        host.crash()
    cluster.world.run(ABANDONED_S)
    assert last.is_up
    cluster.world.run(15)
    assert last.is_up != is_temporary


def test_a_pause_does_not_count_as_time_without_a_majority(simulated):
    cluster = simulated(1, 1, 1, is_temporary=True)
    cluster.submit(3, 1000)
    for host in cluster.fabric.up:
        host.shell.pause()
    cluster.world.run(2 * ABANDONED_S)
    for host in cluster.fabric.up:
        host.shell.resume()
    cluster.world.run(5)
    assert [host.node.state.phase for host in cluster.fabric.up] == [Phase.UP] * 3


@pytest.mark.parametrize(("is_draining", "incarnation"), [(False, 2), (True, 1)])
def test_an_evicted_node_joins_again_unless_it_was_leaving(simulated, is_draining, incarnation):
    cluster = simulated(1, 1, 1)
    cluster.submit(3, 1000)
    cluster.world.run(1)
    host = cluster.fabric.hosts["n2"]
    if is_draining:
        host.shell.event(host.node.lifecycle.drain)
        cluster.world.run(1)
    host.shell.pause()
    cluster.world.run(15)
    host.shell.resume()
    cluster.world.run(15)
    assert host.node.peers.started_on.incarnation == incarnation
    assert host.is_up == cluster.fabric.view.has("n2", 2) == (not is_draining)
