"""Each type of task against a time worked out by hand. Nodes do 1e9 flops and bytes a second."""

import pytest

from matrix.model.errors import InputError
from tests.simulation.platform.support import (
    NODE_LATENCY_S,
    PFS_LATENCY_S,
    PFS_READ,
    PFS_WRITE,
    cpu,
    delay,
    io,
    job,
    model,
    phase,
    platform,
    sending,
    sequence,
)

HOP_S = 2 * NODE_LATENCY_S
TO_PFS_S = NODE_LATENCY_S + PFS_LATENCY_S
DISKS = {"node_local_bb": "true", "bb_read_bw": "4GBps", "bb_write_bw": "2GBps"}
GPUS = {"num_gpus": 4, "flops_per_gpu": "10Gf", "gpu_to_gpu_bw": "5GBps"}


def gpu(*work, **more):
    return cpu(*work, **more) | {"type": "gpu"}


def test_computing_takes_the_busiest_ranks_flops_over_its_speed(ends):
    assert ends(job(4, cpu(8e9, "all_ranks"))) == [2]
    assert ends(job(3, cpu([1e9, 5e9, 2e9], "vector"))) == [5]


def test_the_slowest_node_decides(ends):
    slow = '<host id="slow" speed="0.25Gf"/><cluster'
    assert ends(job(2, cpu(1e9)), on=platform(1).replace("<cluster", slow)) == [4]


def test_ranks_wait_for_each_other_only_where_told(ends):
    first, second = cpu(3e9, "even_ranks"), cpu(2e9, "odd_ranks")
    assert ends(job(2, first, second)) == [3]
    assert ends(job(2, first, second | {"synchronized": True})) == [5]
    assert ends(job(2, model=model(phase(first), phase(second)))) == [5]
    assert ends(job(2, model=model(phase(first), phase(second, barrier=False)))) == [3]
    assert ends(job(2, model=model(phase(second, barrier=False), on_init=phase(first)))) == [5]


def test_a_transfer_takes_its_latency_and_its_busiest_link(ends):
    assert ends(job(4, cpu(**sending(12e9, "all_to_all")))) == [HOP_S + 3]
    assert ends(job(4, cpu(**sending(12e9, "gather")))) == [HOP_S + 12]


def test_uncoupled_computing_starts_on_arrival_and_coupled_computing_at_the_barrier(ends):
    late, both = delay(3, "odd_ranks"), cpu(5e9, "root_only", **sending(2e9, "ring"))
    assert ends(job(2, late, both)) == [5]
    assert ends(job(2, delay(7, "odd_ranks"), both)) == [7 + HOP_S + 1]
    assert ends(job(2, late, both | {"coupled": True})) == [3 + HOP_S + 5]


def test_a_coupled_task_uses_other_resources_only_in_proportion(ends):
    # Bound by its links, it takes a tenth of each processor, and leaves the rest to the other job.
    coupled = job(2, cpu(1e9, **sending(20e9, "ring"), coupled=True))
    other = job(2, cpu(4.5e9), at=1)
    assert ends(coupled, other, on=platform(2), allow_oversubscription=True) == [HOP_S + 10, 6]


def test_two_busy_waits_of_15_minutes_on_one_node_take_30_and_idling_does_not(ends):
    busy, idle = job(1, delay(900, type="busy_wait")), job(1, delay(900))
    shared = {"on": platform(1), "allow_oversubscription": True}
    assert ends(busy, busy, **shared) == [1800, 1800]
    assert ends(busy, idle, **shared) == [900, 900]
    assert ends(busy, busy, on=platform(1)) == [900, 1800]


def test_a_delay_follows_its_pattern_and_is_uniform_without_one(ends):
    assert ends(job(4, delay(8, "all_ranks"))) == [2]
    assert ends(job(4, {"type": "idle", "delay": 8})) == [8]


def test_ranks_share_the_file_systems_links(ends):
    assert ends(job(4, io("pfs_read", 6e9))) == [TO_PFS_S + 24e9 / PFS_READ]
    assert ends(job(4, io("pfs_write", 6e9))) == [TO_PFS_S + 24e9 / PFS_WRITE]
    assert ends(job(4, io("pfs_write", 6e9, "root_only"))) == [TO_PFS_S + 6]


def test_the_tcp_window_caps_a_flow(ends):
    fast = platform(link=12.5e9).replace(f"{PFS_READ}Bps", "80GBps")
    rate = 4194304 / (2 * TO_PFS_S)
    assert ends(job(1, io("pfs_read", 3e11)), on=fast) == [TO_PFS_S + 3e11 / rate]


def test_a_burst_buffer_is_the_nodes_own_disk(ends):
    assert ends(job(4, io("bb_read", 8e9)), on=platform(**DISKS)) == [2]
    assert ends(job(4, io("bb_write", 8e9)), on=platform(**DISKS)) == [4]


def test_wide_striping_uses_every_disk_the_network_and_the_processors(ends):
    def striped(**more):
        on = platform(**DISKS | {"wide_striping": "true"} | more)
        return ends(job(4, io("bb_write", 8e9, "root_only")), on=on)

    assert striped() == [HOP_S + 6]
    assert striped(flops_per_byte=5) == [HOP_S + 10]
    assert striped(bb_write_bw="100MBps") == [20]


def test_async_io_overlaps_until_a_phase_barrier_or_the_end_of_its_sequence(ends):
    def ended(*tasks, **more):
        return ends(job(1, *tasks, **more), on=platform(**DISKS))

    write, wait = io("bb_write", 8e9, **{"async": True}), delay(3)
    assert ended(write | {"async": False}, wait) == [7]
    assert ended(write, wait) == [4]
    assert ended(write, wait | {"synchronized": True}, wait) == [6]
    assert ended(model=model(phase(write), phase(wait))) == [7]
    assert ended(model=model(phase(write), phase(wait, barrier=False))) == [4]
    assert ended(sequence(write, delay(1), iterations=2), wait) == [11]
    assert ended(write, sequence(io("bb_read", 4e9, **{"async": True})), wait) == [4]
    assert ended(write | {"iterations": 2}) == [8]


def test_sequences_nest_and_iterations_multiply(ends):
    inner = sequence(delay(1, iterations="num_nodes + 0.9"), delay(50, iterations=0), iterations=3)
    phases = model(phase(delay(99), iterations=0), phase(sequence(inner, delay(1)), iterations="n"))
    assert ends(job(2, model=phases, arguments={"n": 5})) == [5 * (3 * 2 + 1)]


def test_flops_are_split_over_the_gpus_but_uniform_ones_are_for_each(ends):
    two = {"num_gpus_per_node": 2}
    assert ends(job(2, gpu(80e9, "all_ranks"), **two), on=platform(**GPUS)) == [2]
    assert ends(job(2, gpu(80e9, "uniform"), **two), on=platform(**GPUS)) == [8]


def test_a_gpu_task_overlaps_its_computing_and_both_kinds_of_traffic(ends):
    def ended(flops, **properties):
        task = gpu(flops, **sending(12e9, "all_to_all"))
        return ends(job(2, task, num_gpus_per_node=2), on=platform(**GPUS | properties))

    # Each of the 12 pairs of GPUs carries 1e9 bytes, and 4 of them leave each node.
    assert ended(10e9) == [HOP_S + 4]
    assert ended(70e9) == [7]
    assert ended(10e9, gpu_to_gpu_bw="200MBps") == [10]


def test_gpus_and_their_link_serve_one_job_at_a_time_in_order(ends):
    shared = {"on": platform(1, **GPUS), "allow_oversubscription": True}

    def using(gpus, task, at):
        return job(1, task, num_gpus_per_node=gpus, at=at)

    ten_s = gpu(100e9)
    assert ends(using(2, ten_s, 0), using(2, ten_s, 1), **shared) == [10, 11]
    assert ends(*(using(3, ten_s, at) for at in range(3)), **shared) == [10, 20, 30]
    sender = gpu(**sending(25e9, "all_to_all"))
    assert ends(using(2, sender, 0), using(2, sender, 1), **shared) == [5, 10]


def test_a_killed_job_frees_its_gpus_its_place_in_the_queue_and_its_share(ends):
    shared = {"on": platform(1, **GPUS), "allow_oversubscription": True}
    hog = job(1, gpu(100e9), num_gpus_per_node=4)
    jobs = hog | {"walltime": 4}, hog | {"walltime": 2}, hog
    assert ends(*jobs, **shared) == [4, 2, 14]
    assert ends(job(1, cpu(9e9), walltime=2), job(1, cpu(5e9)), **shared) == [2, 6]


def test_all_to_all_is_not_worked_out_pair_by_pair(ends):
    everyone = job(5000, cpu(**sending(5000e9, "all_to_all")))
    assert ends(everyone, on=platform(5000)) == [HOP_S + 1]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (gpu(1), "task 1: a gpu task needs a job with num_gpus_per_node"),
        (io("bb_read", 1, name="Load"), "task 1 'Load': the node 'n0' has no node_local_bb"),
        (cpu("1 - num_nodes"), r"task 1, flops: it is -1 with num_nodes = 2.*\n.*jobs\[0\]"),
        (cpu("size"), "task 1, flops: no argument is named 'size'"),
        (cpu([1], "vector"), "task 1, flops: a vector for 2 ranks has 2 numbers, not 1"),
        (sequence(delay(1, iterations=1e5), iterations=1e5), "task 1, iterations: .* at most"),
    ],
)
def test_a_task_that_cannot_run_is_named(ends, task, message):
    with pytest.raises(InputError, match=f"model0.json, phase 1, {message}"):
        ends(job(2, task))
