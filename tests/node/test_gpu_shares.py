"""Shares of GPUs: how they pack, and that they keep no larger task waiting for ever."""

from fractions import Fraction

import pytest
from msgspec.structs import replace

from matrix.model.job import Chunk
from matrix.model.launcher_messages import SLOTS_PER_LAUNCHER
from matrix.model.records import Job
from matrix.model.requests import Append
from matrix.model.resources import Amount, Demand
from matrix.planning.timed import SLEEP
from matrix.simulation.fabric.launcher import Behaviour


def gpus(amount, **demand):
    return {"per_node": Amount.of_gpus(Fraction(amount)), **demand}


def devices(cluster, job):
    return sorted(p.slot.gpu_ids[0] for p in cluster.checker.running if p.job == job)


def staggered(process):
    """About a second. The shares of a device never end together."""
    return Behaviour(1 + process.attempt.index * 0.618 % 1)


def start(cluster, tasks, seconds, amount, **spec):
    job = cluster.submit(tasks, seconds, demand=gpus(amount), **spec)
    cluster.world.run(0.5)
    return job


@pytest.mark.parametrize(("share", "each"), [("1/3", 3), ("0.333", 3), ("0.1", 10), ("0.34", 2)])
def test_shares_fill_one_device_before_the_next(simulated, share, each):
    cluster = simulated({"cores": 32, "gpus": 2})
    assert devices(cluster, start(cluster, each, 100, share)) == ["0"] * each
    assert devices(cluster, start(cluster, 20, 100, share)) == ["1"] * each


def test_a_share_goes_to_the_fullest_device_that_has_room(simulated):
    cluster = simulated({"cores": 8, "gpus": 3})
    placed = [devices(cluster, start(cluster, 1, 100, s)) for s in ("0.5", "0.7", "0.3", "0.5", 1)]
    assert placed == [["0"], ["1"], ["1"], ["0"], ["2"]]


def test_a_device_with_a_share_on_it_is_not_given_whole(simulated):
    cluster = simulated({"cores": 4, "gpus": 1})
    share, whole = start(cluster, 1, 10, "0.001"), start(cluster, 1, 1, 1)
    assert [one.reason for one in cluster.queued(whole)] == ["free GPUs"]
    cluster.finish(whole)
    assert cluster.span(whole)[0] >= cluster.span(share)[1]


def test_what_is_left_of_two_devices_does_not_add_up(simulated):
    cluster = simulated({"cores": 8, "gpus": 2})
    job = start(cluster, 3, 10, "0.6")
    assert devices(cluster, job) == ["0", "1"]
    assert [one.reason for one in cluster.queued(job)] == ["free GPUs"]


def test_small_shares_use_what_the_waiting_large_ones_never_could(simulated):
    cluster = simulated({"cores": 8, "gpus": 2})
    large, small = start(cluster, 10, 10, "0.6"), start(cluster, 10, 10, "0.4")
    assert devices(cluster, large) == devices(cluster, small) == ["0", "1"]


@pytest.mark.parametrize("timeout_s", [None, 3])
@pytest.mark.parametrize(
    "demand",
    [gpus(1), gpus(2), gpus("0.75"), gpus(1, cpus=12), gpus(1, ranks=2, ranks_per_node=1),
     gpus("0.75", ranks=2, ranks_per_node=1)],
    ids=["whole", "two", "larger-share", "wide", "gang", "gang-of-shares"],
)  # fmt: skip
def test_a_stream_of_shares_drains_a_device_for_a_task_that_goes_first(
    simulated, demand, timeout_s
):
    cluster = simulated(*[{"cores": 16, "gpus": 2}] * demand.get("ranks", 1))
    stream = start(cluster, 2000, staggered, "0.25", timeout_s=timeout_s)
    cluster.world.run(4)
    assert len(devices(cluster, stream)) == 8 * demand.get("ranks", 1)
    large = cluster.submit(1, 1, demand=demand, priority=1)
    assert cluster.finish(large, within_s=6).succeeded == 1


def test_a_long_share_on_one_device_does_not_keep_the_other_from_draining(simulated):
    cluster = simulated({"cores": 16, "gpus": 2})
    start(cluster, 1, 1000, "0.8")
    start(cluster, 2000, staggered, "0.25")
    assert cluster.finish(start(cluster, 1, 1, 1, priority=1), within_s=5).succeeded == 1


def test_only_the_device_that_is_known_to_be_free_first_is_drained(simulated):
    cluster = simulated({"cores": 16, "gpus": 2})
    start(cluster, 1, 50, "0.75", timeout_s=51)
    first = start(cluster, 1, 20, "0.5", timeout_s=21)
    whole = start(cluster, 1, 1, 1)
    short = start(cluster, 3, 2, "0.25", timeout_s=3)
    assert devices(cluster, short) == ["0", "1", "1"]
    cluster.finish(short)
    unlimited = start(cluster, 3, 100, "0.25")
    assert devices(cluster, unlimited) == ["0"]
    cluster.finish(whole)
    assert cluster.span(whole)[0] < cluster.span(first)[1] + 0.1


def test_a_share_keeps_off_the_fuller_device_if_that_is_being_drained(simulated):
    cluster = simulated({"cores": 16, "gpus": 2})
    start(cluster, 1, 20, "0.75", timeout_s=21)
    start(cluster, 1, 50, "0.5", timeout_s=51)
    start(cluster, 1, 1, 1)
    assert devices(cluster, start(cluster, 3, 100, "0.25")) == ["1", "1"]


def test_backfilled_shares_leave_one_of_two_devices_that_will_be_free(simulated):
    cluster = simulated({"cores": 16, "gpus": 2})
    cluster.submit(2, 20, demand=gpus("0.6", cpus=4), timeout_s=21)
    cluster.world.run(1)
    cluster.submit(1, 1, demand=gpus(1, cpus=13))
    assert len(devices(cluster, start(cluster, 2, 100, "0.4"))) == 1


def test_a_gang_starts_on_the_device_that_it_reserved(simulated):
    cluster = simulated({"cores": 8, "gpus": 2, "a": 9}, {"cores": 8, "gpus": 1})
    for share, seconds in (("0.75", 20), ("0.5", 50), (1, 1)):
        per_node = Amount({"a": 1}) + Amount.of_gpus(Fraction(share))
        cluster.submit(1, seconds, demand={"per_node": per_node}, timeout_s=seconds + 1)
        cluster.world.run(0.5)
    gang = cluster.submit(1, 1, demand=gpus("0.25", ranks=2, ranks_per_node=1))
    cluster.finish(gang, within_s=5)
    assert {p.node: p.slot.gpu_ids for p in cluster.processes(gang)} == {"n0": ("1",), "n1": ("0",)}


def test_a_thief_does_not_take_a_share_that_it_has_no_one_device_for(simulated):
    cluster = simulated({"cores": 4, "gpus": 1, "a": 9}, {"cores": 4, "gpus": 2, "b": 9})
    for tasks, seconds, node in ((1, 10, "a"), (2, 100, "b")):
        per_node = Amount({node: 1}) + Amount.of_gpus(Fraction("0.6"))
        cluster.submit(tasks, seconds, demand={"per_node": per_node})
    cluster.world.run(1)
    thief = cluster.fabric.hosts["n1"].node
    large = start(cluster, 1, 1, "0.6", entry="n0")
    for _ in range(50):
        cluster.world.run(0.1)
        assert not thief.queues.of_job(large)
    assert cluster.finish(large, within_s=15).succeeded == 1
    assert [process.node for process in cluster.processes(large)] == ["n0"]


def test_a_thief_takes_a_share_that_fits_beside_its_own(simulated):
    cluster = simulated({"cores": 4, "gpus": 1, "a": 9}, {"cores": 4, "gpus": 1, "b": 9})
    for share, node in (("0.9", "a"), ("0.6", "b")):
        per_node = Amount({node: 1}) + Amount.of_gpus(Fraction(share))
        cluster.submit(1, 100, demand={"per_node": per_node})
    cluster.world.run(1)
    assert cluster.finish(start(cluster, 1, 1, "0.4", entry="n0"), within_s=5).succeeded == 1


def test_gangs_share_the_devices_of_their_nodes(simulated):
    cluster = simulated(*[{"cores": 8, "gpus": 1}] * 2)
    job = cluster.submit(3, 10, demand=gpus("0.5", ranks=4, ranks_per_node=2))
    cluster.world.run(2)
    assert sorted(p.node for p in cluster.checker.running) == ["n0", "n0", "n1", "n1"]
    assert cluster.finish(job).succeeded == 3


@pytest.mark.parametrize(("many", "one"), [("0.25", 1), ("0.25", "0.75"), (1, "0.25")])
def test_a_stream_does_not_starve_a_task_of_its_own_job(simulated, many, one):
    cluster = simulated({"cores": 8, "gpus": 1})
    stream, lone = (replace(SLEEP, demand=Demand(**gpus(amount))) for amount in (many, one))
    job = cluster.do(cluster.client.new_job())
    cluster.behaviours[job] = staggered
    record = Job(id=job, spec=stream, chunks=0, submitted=0, open_in_epoch=cluster.fabric.epoch)
    assert cluster.do(cluster.client.submit(record, [], {1: lone}))
    for number, chunk in enumerate([Chunk([(1, 500, 1)]), Chunk([(500, 501, 1)], spec_id=1)]):
        cluster.do(
            cluster.client.ask(cluster.client.home_of(job, number), Append(job, number, chunk))
        )
        cluster.world.run(3)
    cluster.world.run_until("it has run", lambda: 500 in cluster.starts(job), 5)


def test_one_launcher_has_every_slot_with_a_gpu(simulated):
    cluster = simulated({"cores": 3 * SLOTS_PER_LAUNCHER, "gpus": 4})
    start(cluster, 6, 100, "0.5")
    start(cluster, 1, 100, 1)
    assert len(cluster.checker.running) == 7
    assert sorted(cluster.fabric.hosts["n0"].node.launchers._slot_counts) == [0, 0, 7]
