"""`--fill`: the most work in the time that is left, and nothing cut off."""

import math
from random import Random

import pytest
from msgspec.structs import replace

from matrix.formats.chunking import chunk_indexes
from matrix.model import requests as r
from matrix.model.command import Command
from matrix.model.estimate import Estimate
from matrix.model.job import JobSpec
from matrix.model.overrides import Change
from matrix.model.records import Job
from matrix.model.resources import Demand
from matrix.model.settings import Walltime
from matrix.model.states import StateCode
from matrix.node.fill.job import MAX_PLANNED
from matrix.node.fill.planner import BURST_S, CPU_SHARE
from matrix.planning.ordering import largest_first, start_orders_of
from matrix.simulation.fabric.host import SimulatedHost
from matrix.simulation.fabric.launcher import Behaviour

SERIAL = 0.05
GIB = 1 << 30


def estimate(work_s, **more):
    return Estimate(1, work_s, 1.03 * work_s, serial=SERIAL, is_measured=True, **more)


class Filled:
    """A job whose tasks take `slower` times as long as history says."""

    def __init__(self, cluster, works, window_s=math.inf, *, slower=1, max_cpus=8, **more):
        self.cluster, self.works, self.window_s = cluster, works, window_s
        self.ends_at = cluster.world.now + window_s

        def behave(process):
            share = SERIAL + (1 - SERIAL) / process.slot.cores
            return Behaviour(slower * works[process.attempt.index - 1] * share)

        options = {
            "estimates": list(map(estimate, works)),
            "start_orders": start_orders_of(largest_first(works)),
            "demand": {"max_cpus": max_cpus},
            "order": "longest",
            "entry": None,
        }
        self.id = cluster.submit(len(works), behave, fill_until=self.ends_at, **options | more)

    def run(self):
        self.cluster.world.run(self.ends_at - self.cluster.world.now + 3)
        return self

    @property
    def done(self):
        return {index for job, index in self.cluster.checker.succeeded if job == self.id}

    @property
    def work_s(self):
        return sum(self.works[index - 1] for index in self.done)

    @property
    def cut_off(self):
        return len(self.cluster.processes(self.id)) - len(self.done)

    @property
    def widths(self):
        return {one.attempt.index: one.slot.cores for one in self.cluster.processes(self.id)}


def skewed(count, seed=1):
    draw = Random(seed)
    return [8 * math.exp(draw.gauss(0, 1)) for _ in range(count)]


@pytest.fixture
def searches(monkeypatch):
    """The orders that nodes have given, each with its time."""
    orders, search = [], SimulatedHost._search

    def note(host, shell, node, order):
        orders.append((node.peers.unix_time, order))
        search(host, shell, node, order)

    monkeypatch.setattr(SimulatedHost, "_search", note)
    return orders


def test_a_task_gets_the_fewest_cores_with_which_it_ends_in_time(simulated):
    job = Filled(simulated(8), [100, 50, 25, 25, 1000], 31).run()
    assert job.widths == {1: 4, 2: 2, 3: 1, 4: 1}
    assert not job.cut_off


def test_tasks_that_waste_their_cores_give_way_to_those_that_do_not(simulated):
    job = Filled(simulated(8), [150, *[9.5] * 24], 31).run()
    assert job.done == set(range(2, 26))


def test_a_task_that_needs_much_memory_gets_as_much_of_the_cores(simulated):
    estimates = [estimate(20, upper_bytes=3 * GIB, core_bytes=GIB // 4)] * 6
    job = Filled(simulated({"cores": 8, "memory": 8 * GIB}), [20] * 6, 14, estimates=estimates)
    assert set(job.run().widths.values()) == {4}
    assert len(job.done) == 4


@pytest.mark.parametrize("max_cpus", [None, 4])
@pytest.mark.parametrize("entry", [None, "n0"], ids=["dealt", "stolen"])
@pytest.mark.slow
def test_all_nodes_fill_the_window_and_cut_nothing_off(simulated, entry, max_cpus):
    job = Filled(simulated(4, 4, 4), skewed(70), 40, entry=entry, max_cpus=max_cpus).run()
    assert job.work_s > 0.85 * 12 * 40
    assert not job.cut_off
    assert job.cluster.count("steals") < 40


def test_the_plan_follows_tasks_that_prove_slower(simulated):
    job = Filled(simulated(2), [4] * 30, 45, slower=2, max_cpus=None).run()
    assert (len(job.done), job.cut_off) == (10, 0)


def test_the_plan_takes_in_more_tasks_if_they_prove_quicker(simulated):
    job = Filled(simulated(2), [8] * 30, 45, slower=0.5, max_cpus=None).run()
    assert (len(job.done), job.cut_off) == (22, 0)


def test_bounds_tighten_once_the_jobs_own_runs_agree(simulated):
    job = Filled(simulated(2), [4] * 30, 22, estimates=[Estimate(1, 4, 12)], max_cpus=None).run()
    assert (len(job.done), job.cut_off) == (10, 0)


def test_quick_tasks_do_not_vouch_for_others_of_a_skewed_lot(simulated):
    works = [1, 2, 3, 4, *[12] * 20]
    options = {"estimates": [Estimate(1, 5, 13)], "start_orders": range(1, 25), "max_cpus": None}
    assert not Filled(simulated(8), works, 15.5, **options).run().cut_off


def test_with_no_history_the_first_tasks_tell_how_long_the_others_take(simulated):
    job = Filled(simulated(2), [4] * 30, 19, estimates=(), max_cpus=None).run()
    assert (len(job.done), job.cut_off) == (8, 0)


def test_no_task_counts_on_a_speedup_that_has_not_been_measured(simulated):
    job = Filled(simulated(8), [40, 5], 30, estimates=[Estimate(1, 40, 44), Estimate(1, 5, 6)])
    assert job.run().widths.keys() == {2}


def test_work_that_plainly_fits_needs_no_search_and_ends_as_soon_as_ever(simulated, searches):
    cluster = simulated(8)
    job = Filled(cluster, [16, 16], 3600)
    assert cluster.finish(job.id, within_s=6).succeeded == 2
    assert not searches


def test_a_plan_orders_the_tasks_of_several_specs(simulated):
    cluster, works = simulated(2), [9, 9, 28, 9, 9, 9, 9]
    job = cluster.do(cluster.client.new_job())
    cluster.behaviours[job] = lambda process: Behaviour(works[process.attempt.index - 1])
    spec = JobSpec(command=Command((b"task",)), directory=b"/", fill_until=cluster.world.now + 31)
    [chunk] = chunk_indexes([range(1, 8)])
    chunk = replace(chunk, estimates=list(map(estimate, works)), spec_ids=[0, 0, 1, 0, 0, 0, 0])
    other = replace(spec, demand=Demand(cpus=1), retries=1)
    cluster.do(
        cluster.client.submit(Job(id=job, spec=spec, chunks=1, submitted=0), [chunk], {1: other})
    )
    cluster.world.run(35)
    assert sorted(works[index - 1] for _, index in cluster.checker.succeeded) == [9, 9, 9, 28]


@pytest.mark.slow
def test_a_long_queue_is_planned_only_once_few_of_its_tasks_fit(simulated, searches):
    job = Filled(simulated(4), [50] * 2 + [1] * (MAX_PLANNED + 8), 4.9, max_cpus=None).run()
    assert (len(job.done), job.cut_off) == (16, 0)
    assert searches[0][0] > job.ends_at - 4
    assert len(searches[0][1].problem.tasks) <= MAX_PLANNED


def test_a_short_task_that_is_late_says_little_of_long_ones(simulated):
    estimates = [estimate(0.01), *[estimate(20)] * 2]
    cluster = simulated(1)
    job = Filled(cluster, [1, 20, 20], 200, estimates=estimates, start_orders=[1, 2, 3])
    assert cluster.finish(job.id, within_s=45).succeeded == 3


def test_a_timeout_bounds_a_task_in_a_plan(simulated):
    options = {"estimates": [Estimate(1, 5, 100)], "timeout_s": 8, "max_cpus": None}
    assert len(Filled(simulated(1), [5] * 20, 20, **options).run().done) == 3


def test_a_node_at_its_end_does_not_keep_taking_tasks_that_it_must_leave_out(simulated):
    cluster = simulated(2, allocation="first", walltime=Walltime(25, 25))
    cluster.add_pilot("later", 1, left_s=100_000)
    Filled(cluster, [30] * 40, max_cpus=None, entry="n1")
    cluster.world.run(15)
    assert cluster.count("steals") <= 3


@pytest.mark.slow
def test_searches_keep_to_their_share_of_a_core(simulated, searches):
    job = Filled(simulated(4), skewed(150), 150, slower=0.9).run()
    spent_s = sum(order.answer_s for _, order in searches)
    assert len(searches) > 10
    assert spent_s < 1.2 * (CPU_SHARE * job.window_s + BURST_S)


@pytest.mark.parametrize("answers", [True, False], ids=["fail", "hang"])
def test_tasks_run_and_keep_to_the_window_even_if_searches(simulated, monkeypatch, answers):
    def search(host, shell, node, order):
        if answers:
            shell.event(lambda: node.on_planned(order.id, None))

    monkeypatch.setattr(SimulatedHost, "_search", search)
    job = Filled(simulated(2), [5] * 20, 23).run()
    assert len(job.done) >= 8
    assert not job.cut_off


def test_a_plan_counts_on_the_cores_of_another_job_once_it_has_ended(simulated):
    cluster = simulated(2)
    cluster.submit(2, 10)
    cluster.world.run(1)
    job = Filled(cluster, [4] * 20, 30, max_cpus=None).run()
    assert (len(job.done), job.cut_off) == (10, 0)


def test_without_a_window_it_fills_the_allocation_and_no_guess_is_overruled(simulated):
    cluster = simulated(2, allocation="first", walltime=Walltime(30, 30))
    job = Filled(cluster, [500, 10, 10, 10, 10, 10, 10], max_cpus=None)
    cluster.world.run(24)
    [queued] = cluster.queued(job.id)
    assert queued.is_out_of_time
    assert "more time than --fill has left" in queued.reason
    assert (len(job.done), len(cluster.checker.running)) == (4, 0)


@pytest.mark.slow
def test_what_is_left_out_goes_to_an_allocation_with_more_time(simulated):
    cluster = simulated(2, allocation="first", walltime=Walltime(30, 30))
    job = Filled(cluster, [10] * 12, max_cpus=None)
    cluster.world.run(2)
    cluster.add_pilot("later", 2, left_s=200)
    assert cluster.finish(job.id, within_s=45).succeeded == 12
    assert not job.cut_off


def test_the_windows_end_cuts_tasks_off_and_holds_the_job_until_it_is_released(simulated):
    cluster = simulated(1, 1)
    job = Filled(cluster, [2] * 5, 10, slower=10).run()
    assert (len(job.done), job.cut_off, len(cluster.checker.running)) == (0, 2, 0)
    assert cluster.record(job.id).overrides.is_left_over
    assert set(cluster.codes(job.id)) == {StateCode.PROCESSING}
    release = r.Override(job.id, Change(is_held=False))
    cluster.do(cluster.client.ask(cluster.client.home_of(job.id), release))
    assert cluster.finish(job.id, within_s=70).succeeded == 5


def test_a_retry_of_a_job_that_has_ended_is_not_bound_by_its_window(simulated):
    cluster = simulated(1)
    job = cluster.submit(1, lambda p: Behaviour(1, int(p.attempt.number == 1)), fill_until=10.0)
    assert cluster.finish(job).failed == 1
    cluster.world.run(20)
    cluster.do(cluster.client.ask(cluster.client.home_of(job), r.Retry(job)))
    assert cluster.finish(job, within_s=5).succeeded == 1


def test_a_multi_node_task_starts_only_if_it_ends_in_the_window(simulated):
    cluster = simulated(2, 2)
    options = {"demand": {"ranks": 3}, "estimates": [Estimate(1, 8, 9)]}
    job = cluster.submit(5, 8, fill_until=cluster.world.now + 20, **options)
    cluster.world.run(25)
    assert cluster.codes(job).count(StateCode.SUCCEEDED) == 2
    assert len({process.attempt.index for process in cluster.processes(job)}) == 2
