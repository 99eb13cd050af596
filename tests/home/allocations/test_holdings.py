"""The catalogue records the cores that each allocation has held, for `matrix report`."""

from matrix.home import keys
from matrix.model.policies import Holding
from tests.home.allocations.cluster import Cluster
from tests.home.harness import BEGAN


def holdings(cluster):
    return cluster.home.stored(keys.HOLDINGS, Holding)


def test_a_holding_runs_from_the_start_of_the_allocation_until_its_nodes_leave():
    cluster = Cluster()
    cluster.tick(10)
    cluster.join("x", nodes=2, cores=4, began_at=BEGAN + 5)
    cluster.tick(100)
    cluster.leave("x")
    cluster.tick(100)
    assert holdings(cluster) == [Holding("x", "job x", 8, BEGAN + 5, BEGAN + 110)]


def test_nodes_outside_any_allocation_hold_nothing():
    cluster = Cluster(began_at=BEGAN)
    cluster.join("x", allocation=None)
    cluster.wait(10)
    assert holdings(cluster) == []


def test_each_allocation_has_its_own_holding():
    cluster = Cluster()
    cluster.join("x", cores=4)
    cluster.tick(10)
    cluster.join("y", cores=16)
    cluster.tick(10)
    cluster.leave("x", is_lost=True)
    cluster.tick(10)
    cluster.leave("y")
    assert holdings(cluster) == [
        Holding("x", "job x", 4, BEGAN, BEGAN + 20),
        Holding("y", "job y", 16, BEGAN + 10, BEGAN + 30),
    ]


def test_an_allocation_still_holds_the_cores_of_a_node_that_it_has_lost():
    cluster = Cluster()
    cluster.join("x", nodes=2, cores=4)
    cluster.home.new_view(lost="x1")
    cluster.wait(10)
    cluster.fail_over()
    cluster.wait(10)
    assert [one.cores for one in holdings(cluster)] == [8]


def test_a_holding_is_rewritten_seldom_yet_lags_little_in_case_nobody_sees_its_end():
    cluster, ends = Cluster(), set()
    cluster.join("x")
    for _ in range(720):
        cluster.tick(10)
        [holding] = holdings(cluster)
        assert cluster.now - holding.ended <= min(60, max(1, 0.02 * (cluster.now - BEGAN)))
        ends.add(holding.ended)
    assert len(ends) < 240


def test_a_new_primary_does_not_extend_the_holding_of_a_pilot_that_died_long_ago():
    cluster = Cluster()
    cluster.join("x")
    cluster.wait(10)
    cluster.home.peers.clock.skip_to(3600)
    cluster.fail_over(lost=["x"])
    cluster.wait(10)
    [holding] = holdings(cluster)
    assert BEGAN + 9 <= holding.ended <= BEGAN + 10


def test_the_last_pilots_end_is_recorded_as_the_cluster_halts():
    cluster = Cluster(idle_s=205, allocation="job 1", began_at=BEGAN)
    assert len(cluster.wait(205)) == 1
    assert [one.ended for one in holdings(cluster)] == [BEGAN + 205]
