"""Quotes from a history that the test writes."""

from fractions import Fraction
from random import Random

import pytest
from msgspec.structs import replace

from matrix.client.history.samples import KindHistory
from matrix.client.submit.start_order import OrderingOptions
from matrix.formats.chunking import chunk_indexes, chunk_rows
from matrix.formats.graphs import GraphTask, chunk_graph
from matrix.model.errors import InputError
from matrix.model.pattern import Pattern, Placeholder
from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand
from matrix.planning.prediction import Sample
from matrix.planning.timed import SLEEP
from matrix.quote import quoter, schedule
from matrix.quote.deadline import fewest_for
from matrix.quote.quoter import Quoter, quoted_part
from matrix.quote.run_times import look_up, refuse_small_sample, refuse_to_guess
from matrix.quote.tasks import ListedTasks

GIB = 1 << 30
NODE = Amount({CORES: 8, MEMORY: 16 * GIB, GPUS: 1})
TEN_S = [Sample(10.0, memory_bytes=GIB)] * 100


class Remembered:
    def __init__(self, *jobs):
        self._jobs = jobs

    def recall(self, kind):
        jobs = () if kind == b"new" else self._jobs
        runs = [run for job in jobs for run in job]
        return KindHistory(runs, list(range(1, len(jobs) + 1)), counts=list(map(len, jobs)))


@pytest.fixture(autouse=True)
def _fewer_draws(monkeypatch):
    monkeypatch.setattr(quoter, "MOST_DRAWS", 100)


def array(count):
    return ListedTasks(chunk_indexes([range(1, count + 1)]))


def quoter_for(tasks, *jobs, features={}, **spec):  # noqa: B006 - it is not changed
    ordering = OrderingOptions([replace(SLEEP, **spec)], None, features, any(tasks.parents))
    history, part = Remembered(*jobs), quoted_part(tasks, range(len(tasks)))
    return Quoter(ordering, part, look_up(ordering, part, history), history, NODE, len(tasks))


@pytest.mark.parametrize(
    ("spec", "waves"),
    [
        ({}, 2),
        ({"demand": Demand(cpus=3)}, 8),
        ({"demand": Demand(memory_bytes=4 * GIB)}, 4),
        ({"demand": Demand(per_node=Amount.of_gpus(Fraction(1, 2)))}, 8),
        ({"demand": Demand(ranks=10)}, 32),
        ({"max_running": 2}, 16),
        ({"timeout_s": 5.0}, 1),
    ],
)
def test_whatever_runs_out_first_sets_the_time(spec, waves):
    demand = spec.get("demand", Demand())
    runs = [replace(run, cpus=demand.cpus * (demand.ranks or 1)) for run in TEN_S]
    quote = quoter_for(array(32), runs, **spec).quote(2)
    assert 0.97 < quote.makespan_s / (10 * waves) < 1.2
    assert quote.core_hours == pytest.approx(16 * quote.makespan_s / 3600)


@pytest.mark.slow
def test_nodes_that_memory_fills_keep_stealing():
    runs = [Sample(Random(n).uniform(5, 15)) for n in range(100)]
    quotes = quoter_for(array(240), runs, demand=Demand(memory_bytes=8 * GIB))
    assert quotes.quote(6).makespan_s < 1.15 * quotes.work_s / 12


def test_mem_auto_counts_what_history_has_measured():
    runs = [Sample(10.0, memory_bytes=6 * GIB)] * 100
    quote = quoter_for(array(16), runs, demand=Demand(is_memory_auto=True)).quote(1)
    assert quote.makespan_s == pytest.approx(80, rel=0.03)
    assert 6 * GIB <= quote.memory.task_bytes < 8 * GIB


def test_a_node_needs_memory_for_all_the_tasks_that_it_runs_at_once():
    memory = quoter_for(array(16), TEN_S).quote(1).memory
    assert memory.node_bytes == 8 * memory.task_bytes


def test_skewed_runs_count_by_their_mean_and_by_their_weights():
    runs = [Sample(1.0, weight=9)] * 50 + [Sample(11.0)] * 50
    Random(0).shuffle(runs)
    assert quoter_for(array(200), runs).work_s == pytest.approx(200 * 2, rel=0.08)


def test_fewer_runs_give_a_wider_bound():
    few, many = (quoter_for(array(16), TEN_S[:count]).quote(1) for count in (2, 100))
    assert many.upper_makespan_s < 1.15 * 20 < 1.5 * 20 < few.upper_makespan_s


def test_runs_from_before_the_program_changed_are_left_out():
    quotes = quoter_for(array(16), TEN_S, [Sample(1.0)] * 20)
    assert quotes.run_times.kinds[0].jobs == [2]
    assert quotes.quote(1).makespan_s == pytest.approx(2, rel=0.05)


def test_the_largest_task_by_its_feature_ends_a_large_cluster():
    runs = [Sample(float(n), {"n": n}) for n in range(1, 41)]
    quotes = quoter_for(array(40), runs, features={"n": Pattern((Placeholder(1),))})
    assert quotes.quote(8).makespan_s == pytest.approx(40, rel=0.05)


def test_a_task_that_has_run_takes_its_own_time_and_stands_for_no_other():
    tasks, ordering = array(200), OrderingOptions([SLEEP], None, {})
    known = look_up(ordering, tasks, Remembered(TEN_S))
    own = [task.measured.likeness for task in known]
    longest = [Sample(100.0, task=one) for one in own[:10]]
    others = [Sample(1.0, task=one, weight=190 / 40) for one in own[10:50]]
    runs = Random(0).sample(longest + others, 50)
    assert quoter_for(tasks, runs).work_s == pytest.approx(10 * 100 + 190, rel=0.05)


def test_the_bound_allows_for_a_long_task_that_stealing_may_leave_until_last():
    tasks = ListedTasks(chunk_rows([[b"50"]] + [[b"10"]] * 79))
    runs = [Sample(float(n), {"n": n}) for n in Random(0).sample(range(1, 101), 100)]
    quotes = quoter_for(tasks, runs, features={"n": Pattern((Placeholder(1),))})
    assert quotes.quote(2).upper_makespan_s > 85


def test_a_chain_gains_nothing_from_nodes():
    chain = ListedTasks(chunk_graph([GraphTask([n - 1] * (n > 0), [b"x"]) for n in range(5)]))
    quotes = quoter_for(chain, TEN_S)
    assert quotes.sizes() == [1]
    assert quotes.quote(4).makespan_s == pytest.approx(50, rel=0.03)


def test_moldable_tasks_widen_on_a_cluster_with_cores_to_spare():
    quotes = quoter_for(array(8), TEN_S, demand=Demand(max_cpus=8))
    assert quotes.quote(8).makespan_s < 0.4 * quotes.quote(1).makespan_s


@pytest.mark.parametrize(("deadline_s", "nodes"), [(100, 1), (36, 2), (24, 3), (12, 6)])
def test_a_deadline_gets_the_fewest_nodes_whose_bound_meets_it(deadline_s, nodes):
    enough, too_few = fewest_for(quoter_for(array(48), TEN_S), deadline_s)
    assert enough.nodes == nodes
    assert (too_few.nodes if too_few else 0) == nodes - 1


def test_a_deadline_shorter_than_a_task_gets_the_most_nodes_that_help():
    enough, too_few = fewest_for(quoter_for(array(48), TEN_S), 5)
    assert (enough, too_few.nodes) == (None, 6)


def test_the_same_inputs_give_the_same_quote():
    runs = [Sample(Random(n).expovariate(1)) for n in range(30)]
    assert quoter_for(array(20), runs).quote(2) == quoter_for(array(20), runs).quote(2)


@pytest.mark.slow
@pytest.mark.parametrize(("tasks", "nodes"), [(4000, 10), (1_000_000, 100)])
def test_a_scale_model_quotes_a_large_job(tasks, nodes):
    quote = quoter_for(array(tasks), TEN_S).quote(nodes)
    assert not quote.is_whole
    assert quote.makespan_s == pytest.approx(10 * tasks / nodes / 8, rel=0.04)


@pytest.mark.slow
def test_the_bound_allows_for_what_a_sample_of_skewed_lengths_has_missed():
    within = 0
    for seed in range(20):
        random = Random(seed)
        lengths = [random.lognormvariate(0, 1) for _ in range(130)]
        quote = quoter_for(array(100), [Sample(one) for one in lengths[:30]], max_running=1)
        within += sum(lengths[30:]) <= quote.quote(1).upper_makespan_s
    assert within >= 18


def test_only_a_few_last_steps_may_be_guessed_without_a_sample():
    def check(last):
        graph = ListedTasks(chunk_graph([GraphTask([], [b"x"])] * 20 + [last]))
        ordering = OrderingOptions([SLEEP, replace(SLEEP, kind="new")], None, {})
        refuse_to_guess(look_up(ordering, graph, Remembered(TEN_S)), graph, has_sample=False)

    check(GraphTask(range(20), [b"x"], 1))
    with pytest.raises(InputError, match="no run of `new`"):
        check(GraphTask([], [b"x"], 1))


def test_tasks_own_runs_from_before_the_program_changed_are_left_out():
    tasks = array(60)
    known = look_up(OrderingOptions([SLEEP], None, {}), tasks, Remembered(TEN_S))
    own = {task.measured.likeness: Random(n).uniform(5, 15) for n, task in enumerate(known)}
    jobs = [[Sample(times * s, task=one) for one, s in own.items()] for times in (1, 1, 2)]
    assert quoter_for(tasks, *jobs).work_s == pytest.approx(2 * sum(own.values()), rel=0.05)


def test_jobs_of_one_task_are_left_out_only_if_several_show_a_change():
    random = Random(1)
    jobs = [[Sample(random.lognormvariate(0, 1))] for _ in range(30)]
    assert len(quoter_for(array(4), *jobs).run_times.kinds[0].runs) == 30
    jobs = [[Sample(100.0)]] * 20 + [[Sample(1.0)]] * 8
    assert len(quoter_for(array(4), *jobs).run_times.kinds[0].runs) == 8


def test_mem_auto_does_not_hide_a_task_that_is_too_large_for_a_node():
    def quote(gib):
        runs = [Sample(10.0, memory_bytes=int(gib * GIB))] * 100
        return quoter_for(array(4), runs, demand=Demand(is_memory_auto=True)).quote(1)

    assert quote(15.9).memory.node_bytes > NODE[MEMORY]
    with pytest.raises(InputError, match="more --node-mem"):
        quote(100)


def test_tasks_over_their_limit_are_counted_for_the_whole_job(monkeypatch):
    monkeypatch.setattr(quoter, "ESTIMATED_TASKS", 16)
    quote = quoter_for(array(64), TEN_S, demand=Demand(memory_bytes=GIB // 2)).quote(1)
    assert quote.memory.over_limit == 64


def test_a_moldable_job_that_run_would_stream_is_planned_at_its_narrowest(monkeypatch):
    monkeypatch.setattr(quoter, "ESTIMATED_TASKS", 8)
    quotes = quoter_for(array(9), TEN_S, demand=Demand(max_cpus=8))
    assert quotes._job_for(9).widths == [1] * 8


def test_a_task_of_a_thousand_nodes_is_quoted_without_simulating_them(monkeypatch):
    monkeypatch.delattr(schedule, "SimulatedJob")
    runs = [Sample(10.0, cpus=8000)] * 100
    quotes = quoter_for(array(4), runs, demand=Demand(ranks=8000))
    assert not quotes.is_simulated
    assert quotes.quote(2500).makespan_s == pytest.approx(20, rel=0.05)


def test_a_sample_does_not_allow_independent_kinds_to_be_guessed():
    tasks = ListedTasks(chunk_graph([GraphTask([], [b"x"]), GraphTask([], [b"x"], 1)]))
    ordering = OrderingOptions([SLEEP, replace(SLEEP, kind="new")], None, {})
    history = Remembered(TEN_S)
    refuse_small_sample(ordering, tasks, tasks.only([1]), history)
    with pytest.raises(InputError, match="try --sample 2"):
        refuse_small_sample(ordering, tasks, tasks.only([0]), history)
    with pytest.raises(InputError, match="no run of `new`"):
        refuse_to_guess(look_up(ordering, tasks, history), tasks, has_sample=True)
