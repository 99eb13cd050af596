"""`--mem auto` on nodes, in virtual time. Sizes are in MiB."""

from matrix.model.estimate import Estimate
from matrix.model.events import HandedOver, Killed
from matrix.model.job import Limits
from matrix.model.launcher_messages import Gauged, MemoryReading, Report
from matrix.model.overrides import Change
from matrix.model.requests import Override
from matrix.simulation.fabric.launcher import Behaviour

AUTO = {"is_memory_auto": True}


def node(cores, size=1000):
    return {"cores": cores, "memory": size << 20}


def using(*sizes, seconds=4):
    """By index. The last is that of all later tasks too."""
    return lambda p: Behaviour(
        seconds, memory_bytes=sizes[min(p.attempt.index, len(sizes)) - 1] << 20
    )


def predicted(*sizes):
    return [Estimate(1, upper_bytes=size << 20) for size in sizes]


def reserved(cluster, job, index=None):
    ran = sorted(cluster.processes(job), key=lambda p: (p.started, p.attempt.id))
    return [p.slot.memory_bytes >> 20 for p in ran if index in (None, p.attempt.index)]


def shed(cluster, job):
    return [process.attempt.index for process in cluster.processes(job) if process.is_shed]


def events(cluster, job, kind):
    logs = (host.node._events.concerning(job) for host in cluster.fabric.up)
    return [str(event) for log in logs for event in log if isinstance(event, kind)]


def test_each_task_reserves_its_own_bound_in_the_order_that_its_job_has_chosen(simulated):
    cluster = simulated(node(8))
    sizes = [300, 300, 900, 100, 100]
    job = cluster.submit(
        5, using(50), demand=AUTO, estimates=predicted(*sizes), start_orders=range(1, 6)
    )
    cluster.world.run(1)
    assert [queued.reason for queued in cluster.queued(job)] == ["free memory"]
    assert cluster.finish(job).succeeded == 5
    assert reserved(cluster, job) == sizes
    assert 12 < cluster.makespan(job) < 13


def test_only_a_few_smaller_tasks_pass_one_that_waits_for_memory_and_the_largest_first(simulated):
    cluster = simulated(node(8))
    sizes = [600, 900, 150, 350, *[300] * 20]
    job = cluster.submit(
        len(sizes),
        lambda p: Behaviour(10 if p.attempt.index == 1 else 1),
        demand=AUTO,
        estimates=predicted(*sizes),
    )
    assert cluster.finish(job).succeeded == len(sizes)
    assert reserved(cluster, job)[:6] == [600, 350, 300, 300, 300, 900]


def test_a_bound_is_for_each_rank(simulated):
    cluster = simulated(node(8))
    job = cluster.submit(1, 1, demand=AUTO | {"ranks": 3}, estimates=predicted(100))
    cluster.finish(job)
    assert reserved(cluster, job) == [300]


def test_a_task_lives_on_beyond_its_reservation_and_what_it_took_is_not_promised(simulated):
    cluster = simulated(node(4))
    job = cluster.submit(1, using(800), demand=AUTO, estimates=predicted(100))
    cluster.world.run(3)
    fits = cluster.submit(1, 5, demand={"memory_bytes": 150 << 20})
    waits = cluster.submit(1, 1, demand={"memory_bytes": 300 << 20})
    cluster.finish(waits)
    cluster.finish(fits)
    assert reserved(cluster, job) == [100]
    assert cluster.span(fits)[0] < cluster.span(job)[1] < cluster.span(waits)[0]


def test_the_task_beyond_its_reservation_runs_again_with_more_and_no_retry(simulated):
    cluster = simulated(node(4))
    job = cluster.submit(
        2, using(380, 600), demand=AUTO, estimates=predicted(500, 100), max_fails=1
    )
    assert cluster.finish(job).succeeded == 2
    assert (shed(cluster, job), reserved(cluster, job, 2)) == ([2], [100, 900])
    assert events(cluster, job, Killed) == [
        "attempt 1 killed: the node was running out of memory (--mem auto)"
    ]


def test_of_two_tasks_beyond_their_reservations_the_one_that_has_done_less_is_shed(simulated):
    cluster = simulated(node(4))
    old = cluster.submit(1, using(500, seconds=20), demand=AUTO, estimates=predicted(100))
    cluster.world.run(11)
    young = cluster.submit(1, using(480), demand=AUTO, estimates=predicted(100))
    cluster.finish(young)
    assert (shed(cluster, old), shed(cluster, young)) == ([], [1])


def test_tasks_with_a_limit_or_with_no_memory_are_counted_and_never_shed(simulated):
    for demand in ({"memory_bytes": 600 << 20}, {}):
        cluster = simulated(node(4))
        other = cluster.submit(1, using(580, seconds=10), demand=demand)
        job = cluster.submit(1, using(400, seconds=8), demand=AUTO, estimates=predicted(300))
        assert cluster.finish(job).succeeded == 1
        assert (shed(cluster, job), reserved(cluster, job)) == ([1], [300, 600])
        assert len(cluster.processes(other)) == 1


def test_the_tasks_of_all_launchers_count(simulated):
    cluster = simulated(node(64))
    first = cluster.submit(1, using(490, seconds=30), demand=AUTO, estimates=predicted(100))
    second = cluster.submit(1, using(490, seconds=32), demand=AUTO, estimates=predicted(100))
    assert cluster.finish(second).succeeded == 1
    assert shed(cluster, first) + shed(cluster, second) == [1]


def test_tasks_that_two_launchers_shed_at_once_are_not_taken_for_too_large(simulated):
    cluster = simulated(node(64))
    job = cluster.submit(2, using(600), demand=AUTO, estimates=predicted(100, 100))
    assert cluster.finish(job).succeeded == 2
    assert sorted(shed(cluster, job)) == [1, 2]


def test_a_machine_that_runs_out_before_its_node_costs_one_task_however_slowly_that_dies(simulated):
    cluster = simulated(node(4))
    cluster.submit(1, 100, demand=AUTO)
    cluster.world.run(1)
    guard = cluster.fabric.up[0].node.memory
    readings = [MemoryReading(n, n, 200 << 20, 100 << 20, True, core_s=n) for n in (11, 12, 13)]
    for alive in (readings, readings[1:]):
        guard.on_report(0, Report(gauged=Gauged(alive, host_bytes=10 << 20)))
        guard.act()
        assert guard.readings() == readings[1:]


def test_a_small_task_does_not_fail_because_others_have_filled_the_machine(simulated):
    cluster = simulated(node(4))
    cluster.submit(1, 100, demand=AUTO)
    cluster.world.run(1)
    guard = cluster.fabric.up[0].node.memory
    readings = [MemoryReading(11, 11, 10 << 20, 9 << 20, True, core_s=1)]
    guard.on_report(0, Report(gauged=Gauged(readings, host_bytes=1 << 20)))
    guard.act()
    assert guard.readings() == readings


def test_later_tasks_with_no_memory_do_not_starve_one_that_needs_what_they_use(simulated):
    cluster = simulated(node(4))
    job = cluster.submit(2, using(100, 900), demand=AUTO, estimates=predicted(950, 950))
    cluster.submit(300, lambda p: Behaviour(1 + p.attempt.index % 3 / 3, memory_bytes=100 << 20))
    assert cluster.finish(job, within_s=25).succeeded == 2


def test_a_task_that_no_node_could_hold_fails_at_once_whatever_its_retries(simulated):
    cluster = simulated(node(4), node(4))
    job = cluster.submit(1, using(3000), demand=AUTO, retries=3)
    assert cluster.finish(job).failed == 1
    assert shed(cluster, job) == [1]


def test_a_task_too_large_for_its_node_moves_to_a_larger_one_and_waits_there(simulated):
    cluster = simulated(node(1), node(2, 4000))
    cluster.submit(1, 30, entry="n1", demand={"cpus": 2})
    job = cluster.submit(1, using(2000), demand=AUTO)
    assert cluster.finish(job).succeeded == 1
    assert [process.node for process in cluster.processes(job)] == ["n0", "n1"]
    assert events(cluster, job, HandedOver) == [
        "handed to n1: it needs more memory than this node has"
    ]


def test_with_no_history_a_node_learns_from_the_tasks_that_have_ended(simulated):
    cluster = simulated(node(8))
    job = cluster.submit(30, using(280), demand=AUTO)
    assert cluster.finish(job).succeeded == 30
    assert reserved(cluster, job)[:8] == [125] * 8
    assert reserved(cluster, job)[-1] == 308
    assert max(shed(cluster, job)) <= 8


def test_a_node_corrects_a_history_that_is_always_too_low(simulated):
    cluster = simulated(node(8))
    job = cluster.submit(30, using(280), demand=AUTO, estimates=predicted(*[100] * 30))
    assert cluster.finish(job).succeeded == 30
    assert max(shed(cluster, job)) <= 8


def test_a_moldable_task_is_no_wider_than_its_memory_allows(simulated):
    cluster = simulated(node(16))
    estimate = Estimate(1, upper_bytes=200 << 20, core_bytes=150 << 20)
    job = cluster.submit(1, 1, demand=AUTO | {"max_cpus": 16}, estimates=[estimate])
    cluster.finish(job)
    assert [(p.slot.cores, p.slot.memory_bytes >> 20) for p in cluster.processes(job)] == [(6, 950)]


def test_a_moldable_task_that_seems_too_large_keeps_the_cores_that_cost_no_memory(simulated):
    cluster = simulated(node(16))
    estimate = Estimate(8, upper_bytes=1200 << 20, core_bytes=150 << 20, narrowest=8)
    job = cluster.submit(1, 1, demand=AUTO | {"max_cpus": 16}, estimates=[estimate])
    cluster.finish(job)
    assert [process.slot.cores for process in cluster.processes(job)] == [8]


def test_a_moldable_task_that_outgrows_its_node_runs_again_narrower(simulated):
    cluster = simulated(node(16))
    job = cluster.submit(
        1,
        lambda p: Behaviour(4, memory_bytes=p.slot.cores * 200 << 20),
        demand=AUTO | {"max_cpus": 16},
    )
    assert cluster.finish(job).succeeded == 1
    assert [process.slot.cores for process in cluster.processes(job)] == [16, 8, 4]


def test_nodes_do_not_pass_around_tasks_for_which_none_has_the_memory(simulated):
    cluster = simulated(*[node(8)] * 3)
    job = cluster.submit(8, using(500, seconds=10), demand=AUTO, estimates=predicted(*[600] * 8))
    assert cluster.finish(job).succeeded == 8
    assert cluster.makespan(job) < 33
    assert cluster.count("steals") < 10


def test_an_update_gives_later_attempts_a_limit_and_the_running_ones_still_run_again(simulated):
    cluster = simulated(node(2))
    job = cluster.submit(3, using(600), demand=AUTO)
    cluster.world.run(0.5)
    change = Change(limits=Limits(700 << 20))
    cluster.do(cluster.client.ask(cluster.client.home_of(job), Override(job, change)))
    assert cluster.finish(job).succeeded == 3
    assert reserved(cluster, job) == [500, 500, 700, 700]
    assert [p.spec.demand.is_memory_auto for p in cluster.processes(job)][2:] == [False] * 2
