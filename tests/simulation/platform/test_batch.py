"""Scheduling, resizing and killing, against times worked out by hand."""

import pytest

from matrix.model.errors import InputError
from tests.simulation.platform.support import cpu, delay, job, model, phase, platform

PERIODIC = {"schedule_on_job_submit": False, "schedule_on_job_finalize": False}


def sizes(results, id):
    """The job's number of nodes after each change of its allocation."""
    growth = [
        len(change.taken) - len(change.released) for change in results.changes if change.job == id
    ]
    return [sum(growth[: n + 1]) for n in range(len(growth))]


def elastic(type, nodes=(1, 4), handlers=None, **options):
    """Three iterations, each of 12 seconds on one node."""
    work = phase(cpu(12e9, "all_ranks"), iterations=3, **options)
    return job(nodes, type=type, model=model(work, **handlers or {}))


def test_no_job_passes_an_earlier_one_that_waits(ends):
    assert ends(job(3, delay(10)), job(4, delay(10)), job(1, delay(1))) == [10, 20, 21]


def test_jobs_are_numbered_by_submission_and_get_the_first_nodes_by_name(results):
    run = results(job(2, delay(1), at=5), job(3, delay(9)), on=platform(12))
    assert [outcome.submitted for outcome in run.outcomes] == [0, 5]
    taken = [[run.nodes[node] for node in change.taken] for change in run.changes[:2]]
    assert taken == [["n0", "n1", "n10"], ["n11", "n2"]]


def test_a_moldable_job_takes_what_is_free_after_all_that_ends_at_that_instant(ends):
    moldable = elastic("moldable") | {"submit_time": 0.3}
    assert ends(job(1, delay(5)), moldable) == [5, 0.3 + 36 / 3]
    assert ends(job(1, delay(0.1, iterations=3)), moldable) == [0.3, 0.3 + 36 / 4]


def test_a_malleable_job_grows_at_its_next_scheduling_point(ends):
    blocker = job(3, delay(5))
    assert ends(blocker, elastic("malleable")) == [5, 12 + 3 + 3]
    assert ends(blocker, elastic("malleable", scheduling_point=False)) == [5, 36]
    assert ends(blocker, elastic("malleable"), schedule_on_scheduling_point=False) == [5, 36]


def test_a_resize_runs_on_reconfiguration_everywhere_and_on_expansion_on_the_new_nodes(ends):
    handlers = {
        "on_init": phase(delay(1)),
        "on_reconfiguration": phase(delay("10 * num_nodes")),
        "on_expansion": phase(delay(100, iterations="num_nodes")),
    }
    grown = elastic("malleable", handlers=handlers)
    assert ends(job(3, delay(5)), grown) == [5, 1 + 12 + 40 + 300 + 3 + 3]


def test_without_a_barrier_old_nodes_go_on_while_new_ones_expand(ends):
    work = phase(delay(10, "root_only"), iterations=2, barrier=False)
    grown = job((1, 2), type="malleable", model=model(work, on_expansion=phase(delay(7))))
    assert ends(job(3, delay(5)), grown) == [5, 20]


def test_an_evolving_job_always_shrinks_and_grows_only_by_the_whole_request(results):
    evolving = elastic("evolving", evolving_request="phase_iteration == 1 ? -5 : num_nodes_max")
    alone = results(evolving)
    assert (sizes(alone, 0), alone.end) == ([4, 1, 4, 0], pytest.approx(3 + 12 + 3))
    assert alone.changes[1].released == [1, 2, 3]
    crowded = results(evolving, job(1, delay(20), at=4))
    assert sizes(crowded, 0) == [4, 1, 0]


def test_shrinking_starts_no_queued_job_unless_a_reconfiguration_is_a_trigger(ends):
    jobs = elastic("evolving", evolving_request=1), job(1, delay(1))
    assert ends(*jobs) == [27, 28]
    settings = {"schedule_on_scheduling_point": False, "schedule_on_reconfiguration": True}
    assert ends(*jobs, **settings) == [27, 4]
    assert ends(*jobs, scheduling_interval=10) == [27, 11]


def test_an_adaptive_job_has_scheduling_points_only_where_it_makes_no_request(ends):
    blocker = job(3, delay(5))
    assert ends(blocker, elastic("adaptive")) == [5, 18]
    assert ends(blocker, elastic("adaptive", evolving_request="num_nodes")) == [5, 36]
    assert ends(blocker, elastic("evolving")) == [5, 36]


def test_a_job_is_killed_after_its_walltime_and_grace(results):
    jobs = job(4, delay(20), walltime=10.5), job(4, delay(12), walltime=10)
    outcomes = results(*jobs, job_kill_grace_period=2).outcomes
    assert [(one.ended, one.is_killed) for one in outcomes] == [(12.5, True), (24.5, False)]


def test_a_periodic_scheduler_starts_jobs_at_its_ticks(ends):
    jobs = job(4, delay(70)), job(4, delay(1)), job(4, delay(1), at=600)
    assert ends(*jobs, scheduling_interval=60, **PERIODIC) == [130, 181, 601]
    assert ends(job(1, delay(1), at=1e9), scheduling_interval=1e-3, **PERIODIC) == [1e9 + 1]


def test_a_call_too_soon_after_the_last_is_dropped(ends):
    settings = {"scheduling_interval": 60, "min_scheduling_interval": 10}
    jobs = [job(1, delay(1), at=at) for at in (5, 125, 140, 235, 238)]
    # The ticks at 120 and the submission at 235 each cost a later call, and the tick at 240 too.
    assert ends(*jobs, **settings) == [61, 141, 141, 236, 301]


def test_oversubscription_takes_free_nodes_and_then_the_least_loaded(results):
    run = results(*(job(3, delay(9), at=at) for at in range(3)), allow_oversubscription=True)
    assert [change.taken for change in run.changes[:3]] == [[0, 1, 2], [3, 0, 1], [2, 3, 0]]


def test_a_job_gets_only_nodes_with_its_gpus_and_as_many_as_it_may(results):
    plain = '<host id="a" speed="1Gf"/><cluster'
    on = platform(1, num_gpus=3, flops_per_gpu="1Gf", gpu_to_gpu_bw="1GBps")
    gpus = {"num_gpus_per_node_min": 1, "num_gpus_per_node_max": 8}
    wanting = job((1, 2), delay("num_gpus"), type="moldable", **gpus)
    run = results(wanting, on=on.replace("<cluster", plain))
    assert (run.changes[0].taken, run.end) == ([1], 3)


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        (job(5, delay(1)), {}, r"jobs\[0\], num_nodes: it needs 5, and .*platform.xml has 4"),
        (job(1, delay(1), num_gpus_per_node=2), {}, "needs 1 with 2 GPUs each, and .* has 0"),
        (job(1, delay(1)), {"min_scheduling_interval": 5}, "job 0 never starts"),
        (
            elastic("evolving", evolving_request="9"),
            {"clip_evolving_requests": False},
            "phase 1, evolving_request: it is 9, and must be from 1 to 4",
        ),
    ],
)
def test_a_job_that_could_never_run_is_refused(ends, given, settings, message):
    with pytest.raises(InputError, match=message):
        ends(given, **settings)
