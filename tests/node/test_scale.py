"""What keeps a large cluster's traffic in proportion, on clusters just large enough to show it."""

from collections import Counter, defaultdict
from functools import partial

import pytest
from msgspec import msgpack

from matrix import peers as peers_module
from matrix.model.peer_messages import AnyPeerMessage, HeldTasksSent, Retried, WorkNotice
from matrix.model.requests import SERVICE, Cancel, GetSpec, HomeRequest
from matrix.model.resources import Amount
from matrix.model.settings import ClusterSettings, NodeSettings
from matrix.node.stealing import idle_registry
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.fault_free import MEASURED, MEASURED_START
from matrix.simulation.fabric.world import World
from zht.messages import Decided, DecidedStep, LinkMessage, Ping, Request


def tap(cluster):
    sent = []
    cluster.fabric.network.tap = lambda sender, messages: sent.extend(
        (sender.name, address, message) for address, message in messages
    )
    return sent


def test_an_idle_node_talks_only_to_the_voters_and_its_neighbours(simulated):
    cluster = simulated(*[1] * 64)
    sent = tap(cluster)
    cluster.world.run(3)
    voters, peers = cluster.fabric.view.voters, defaultdict(set)
    for name, address, _ in sent:
        peers[name].add(address)
    assert len(voters) == 7
    assert max(len(peers[name]) for name in peers.keys() - voters) <= 7 + 11
    assert {to for _, to, message in sent if isinstance(message, Ping)} == {
        voter.address for voter in voters.values()
    }


@pytest.mark.slow
def test_voters_can_die_one_after_another_at_a_constant_cost_to_each_node(simulated):
    cluster = simulated(*[1] * 12)
    fabric, job = cluster.fabric, cluster.submit(12 * 8, 5)
    sent = tap(cluster)
    for name in list(fabric.view.voters)[:5]:
        fabric.hosts[name].crash()
        cluster.world.run_until("the loss is absorbed", lambda: fabric.is_calm, 10)
        assert len(fabric.view.voters) == 7
    assert cluster.finish(job).succeeded == 12 * 8
    whole_views = Counter(to for _, to, message in sent if isinstance(message, Decided))
    assert all(address.startswith("user") for address in whole_views)


def test_a_node_without_a_vote_that_hears_nothing_is_evicted(simulated):
    cluster = simulated(*[1] * 9)
    fabric = cluster.fabric
    deaf = next(host for host in fabric.up if host.name not in fabric.view.voters)
    cluster.world.run(20)
    assert fabric.view.number == 1
    fabric.network.blocked |= {(host.address, deaf.address) for host in fabric.up}
    cluster.world.run_until("it is evicted", lambda: deaf.name not in fabric.view.by_name, 25)


def test_tasks_reach_the_only_node_that_can_run_them_though_it_is_no_neighbour(simulated):
    cluster = simulated(*[1] * 21, {"cores": 1, "gpus": 1}, *[1] * 26)
    assert "n21" not in cluster.fabric.hosts["n0"].node.peers.neighbours
    job = cluster.submit(4, 0.1, demand={"per_node": Amount({"gpus": 1})})
    assert cluster.finish(job, within_s=2).succeeded == 4


@pytest.mark.slow
def test_the_last_queued_tasks_find_the_last_idle_nodes(simulated):
    cluster = simulated(*[2] * 48)
    cluster.submit(2 * 48, 1000)
    cluster.world.run_until("all run", lambda: len(cluster.checker.running) == 2 * 48, 2.5)


def test_a_task_finds_the_node_that_joins_for_it_and_makes_the_cluster_large(simulated):
    cluster = simulated(*[1] * 32)
    with_gpu = Amount({"gpus": 1})
    job = cluster.submit(1, 0.1, entry="n11", demand={"per_node": with_gpu})
    cluster.world.run(1)
    capacity = with_gpu + Amount({"cores": 1})
    cluster.fabric.join(NodeSettings(capacity=capacity, cpu_ids=(0,), gpu_ids=("0",)))
    assert cluster.finish(job, within_s=3).succeeded == 1


@pytest.fixture
def with_relays(simulated):
    cluster = simulated(*[1] * 20, members_per_relay=8)
    assert len(cluster.fabric.view.relays.names) == 2
    return cluster


def routes(sent, peer_message_type):
    return {
        (name, address)
        for name, address, message in sent
        if isinstance(message, LinkMessage)
        and isinstance(msgpack.decode(message.body, type=AnyPeerMessage), peer_message_type)
    }


def test_voters_and_a_jobs_home_deal_only_with_each_other_and_the_relays(with_relays):
    cluster, fabric = with_relays, with_relays.fabric
    sent, view = tap(cluster), fabric.view
    served = set(filter(view.relays.of, view.by_name))
    job = cluster.submit(40, 4)
    fabric.hosts[max(served)].crash()
    assert cluster.finish(job).succeeded == 40
    assert [gone.member.name for gone in fabric.view.departed] == [max(served)]
    requests = [
        (name, msgpack.decode(message.body, type=HomeRequest))
        for name, _, message in sent
        if isinstance(message, Request) and message.service == SERVICE
    ]
    assert {name for name, one in requests if isinstance(one, GetSpec)}.isdisjoint(served)
    assert {name for name, _, one in sent if isinstance(one, Ping) and one.hears}.isdisjoint(served)
    served.remove(max(served))
    to_relays = {(name, view.relays.of(name).address) for name in served}
    assert {route for route in routes(sent, HeldTasksSent) if route[0] in served} == to_relays
    told = {(name, to) for name, to, one in sent if isinstance(one, DecidedStep)}
    assert {(view.relays.of(name).name, view.by_name[name].address) for name in served} <= told


def test_a_node_whose_relay_dies_as_it_fetches_a_spec_asks_again(with_relays):
    cluster, fabric = with_relays, with_relays.fabric
    view = fabric.view
    homes = {view.copies[p][c] for p in (0, cluster.client.home_of(1)) for c in (0, 1)}
    entry = next(n for n in view.by_name if (r := view.relays.of(n)) and r.name not in homes)
    fabric.hosts[view.relays.of(entry).name].crash()
    job = cluster.submit(1, 1, entry=entry)
    cluster.world.run(1)
    assert fabric.hosts[entry].node.queues.fetching
    assert cluster.finish(job, within_s=10).succeeded == 1


def test_a_node_with_tasks_to_spare_tells_each_registry_in_turn(simulated, monkeypatch):
    monkeypatch.setattr(idle_registry, "NODES_PER_REGISTRY", 12)
    cluster = simulated(*[1] * 33)
    cluster.submit(33 * 4, 1000)
    cluster.world.run(2)
    sent = tap(cluster)
    cluster.world.run(3)
    told = {address for name, address in routes(sent, WorkNotice) if name == "n0"}
    assert told == {cluster.fabric.hosts[name].address for name in ("n32", "n20", "n8")}


def test_in_a_start_with_costs_no_member_begins_before_its_relay_and_none_is_evicted():
    world, nodes = World(0, MEASURED), [NodeSettings(capacity=Amount({"cores": 1}))] * 20
    fabric = SimulatedCluster(
        world, None, nodes, ClusterSettings(), members_per_relay=8, start=MEASURED_START
    )
    first = {*fabric.view.voters, *fabric.view.relays.names}
    assert not fabric.up
    world.run_while(lambda: len(fabric.up) < len(first))
    assert {host.name for host in fabric.up} == first
    world.run(8)
    assert fabric.is_calm and fabric.view.number == 1


def test_broadcasts_reach_a_few_nodes_at_a_time_and_each_node_once_in_order(simulated, monkeypatch):
    monkeypatch.setattr(peers_module, "BROADCAST_NODES", 2)
    cluster = simulated(*[1] * 5)
    host, heard, at = cluster.fabric.hosts["n0"], defaultdict(list), defaultdict(set)

    def send(name, message):
        if isinstance(message, Retried):
            heard[name].append(message.job)
            at[cluster.world.now].add(name)

    host.node.peers.send = send
    for job in (1, 2, 3):
        host.shell.event(partial(host.node.peers.broadcast, Retried(job)))
        cluster.world.run(0.4)
    cluster.world.run(2)
    assert heard == {name: [1, 2, 3] for name in cluster.fabric.hosts}
    assert max(map(len, at.values())) == 2


def test_a_cancel_that_a_new_view_cuts_short_still_reaches_every_node(simulated, monkeypatch):
    monkeypatch.setattr(peers_module, "BROADCAST_NODES", 1)
    cluster = simulated(*[1] * 5)
    job = cluster.submit(5, 1000)
    cluster.world.run(2)
    cluster.do(cluster.client.ask(cluster.client.home_of(job), Cancel(job)))
    cluster.add_pilot("late", 1)
    assert cluster.checker.running
    assert cluster.finish(job, within_s=10).cancelled == 5
