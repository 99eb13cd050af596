"""The catalogue dismisses the pilots that nobody needs, and halts the cluster with the last."""

import pytest

from matrix.model.peer_messages import Dismiss, Halt
from matrix.model.records import Eligibility
from matrix.model.requests import ABSENT_S, ClientLeaves, ClientPresent, NextCall
from tests.home.allocations.cluster import FIRST, Cluster
from tests.home.harness import ANYONE, QUEUED, Answer, To

IDLE_S = 20
WATCHER = ClientPresent(only_watches=True)


def dismissed(*nodes):
    return [To(node, Dismiss()) for node in nodes]


def halted(*nodes):
    return [To(node, Halt()) for node in nodes]


@pytest.fixture
def worker():
    """One allocation of `matrix work`."""
    return Cluster(idle_s=IDLE_S, allocation="job 1")


@pytest.fixture
def runs():
    """Two allocations, each with a `matrix run`: the clients `first` and `second`."""
    cluster = Cluster(is_temporary=True, allocation="job 1")
    cluster.request(ClientPresent(pilot=FIRST), "first")
    cluster.join("x", nodes=2, is_temporary=True)
    assert cluster.wait(10, first=ClientPresent(pilot=FIRST), second=ClientPresent(pilot="x")) == []
    return cluster


# Pilots of `matrix work`.


def test_an_idle_pilot_is_dismissed_whole_and_the_busy_one_is_left_alone(worker):
    worker.queue(0, running={"a": 1})
    worker.join("x", nodes=2, idle_s=IDLE_S)
    assert worker.wait(IDLE_S - 1) == []
    assert worker.tick() == dismissed("x0", "x1")
    assert worker.drain("x") + worker.leave("x") + worker.wait(2 * IDLE_S) == []


def test_a_pilot_is_idle_from_when_the_last_of_its_nodes_was_busy():
    cluster = Cluster()
    cluster.join("x", nodes=2, idle_s=IDLE_S)
    cluster.queue(0, running={"x1": 1})
    assert cluster.wait(2 * IDLE_S) == []
    cluster.jobs.clear()
    assert cluster.wait(IDLE_S - 1) == []
    assert cluster.tick() == dismissed("x0", "x1")


def test_a_pilot_does_not_stay_for_tasks_that_it_does_not_run():
    cluster = Cluster()
    cluster.queue(100)
    cluster.join("x", idle_s=IDLE_S)
    assert cluster.wait(IDLE_S) == dismissed("x0")


def test_each_pilot_has_its_own_idle_time_and_that_of_matrix_up_has_none():
    cluster = Cluster()
    cluster.join("x", idle_s=10)
    cluster.join("y", idle_s=30)
    assert cluster.wait(10) == dismissed("x0")
    assert cluster.leave("x") + cluster.wait(19) == []
    assert cluster.tick() == dismissed("y0")
    assert cluster.leave("y") + cluster.tick(3600) + cluster.wait(5) == []


def test_a_dismissal_that_a_pilot_has_not_acted_on_is_repeated_by_a_new_primary():
    cluster = Cluster()
    cluster.join("x", idle_s=IDLE_S)
    assert cluster.wait(IDLE_S) == dismissed("x0")
    assert cluster.fail_over() + cluster.wait(2) == []  # Clients have yet to report.
    assert cluster.tick() == dismissed("x0")


def test_the_last_pilot_halts_the_cluster_instead_of_draining(worker):
    assert worker.wait(IDLE_S - 1) == []
    assert worker.tick() == halted("a")
    assert worker.request(ClientPresent()) == [Answer(False)]
    assert worker.wait(IDLE_S) == []


def test_pilots_that_are_all_idle_at_once_halt_together(worker):
    worker.join("x", idle_s=IDLE_S)
    assert worker.wait(IDLE_S) == halted("a", "x0")


def test_a_pilot_does_not_drain_into_one_that_is_itself_leaving(worker):
    worker.join("x", idle_s=IDLE_S - 1)
    assert worker.wait(IDLE_S - 1) == dismissed("x0")
    assert worker.drain("x") + worker.tick() == halted("a", "x0")


def test_a_client_that_only_watches_does_not_hold_off_the_halt(worker):
    assert worker.wait(IDLE_S, watcher=WATCHER) == halted("a")


@pytest.mark.parametrize(
    "presence", [ClientPresent(), ClientPresent(pilot="coming")], ids=["writes", "brings nodes"]
)
def test_a_client_that_needs_the_cluster_holds_off_the_halt(worker, presence):
    assert worker.wait(2 * IDLE_S, client=presence) == []
    assert worker.wait(int(ABSENT_S)) == halted("a")


def test_only_one_idle_pilot_stays_for_a_client_that_writes(worker):
    worker.join("x", idle_s=IDLE_S)
    worker.join("y", idle_s=IDLE_S)
    assert worker.wait(IDLE_S, client=ClientPresent()) == dismissed("x0", "y0")
    assert worker.leave("x") + worker.leave("y") + worker.wait(10, client=ClientPresent()) == []


def test_a_job_that_is_queued_at_the_last_moment_has_time_to_start(worker):
    assert worker.wait(IDLE_S, client=ClientPresent()) == []
    tasks = worker.queue(1)
    assert worker.request(ClientLeaves()) == [Answer(False)]
    assert worker.tick() == []
    tasks.queued, tasks.running = 0, {"a": 1}
    assert worker.wait(2 * IDLE_S) == []


def test_a_new_cluster_with_no_idle_time_waits_for_the_command_that_started_it():
    cluster = Cluster(idle_s=0.0)
    assert cluster.wait(int(2 * ABSENT_S) - 1) == []
    assert cluster.wait(2) == halted("a")


def test_a_slow_node_is_not_sent_survey_after_survey(worker):
    [_] = worker.home.advance(1)
    assert [sent for _ in range(IDLE_S) for sent in worker.home.advance(1)] == []


def test_surveys_slow_down_when_there_are_thousands_of_jobs(worker):
    for _ in range(2000):
        worker.queue(1)
    worker.wait(12)
    assert 2 <= len(worker.surveys) <= 5


@pytest.mark.parametrize(
    ("eligibility", "has_work"), [(QUEUED, True), (Eligibility(owner="x"), False), (None, False)]
)
def test_a_worker_is_told_whether_it_would_leave_tasks_behind(worker, eligibility, has_work):
    worker.join("x", is_temporary=True)
    if eligibility:
        worker.queue(1, eligibility=eligibility)
    worker.wait(2, client=ClientPresent(pilot="x"))
    [answer] = worker.request(NextCall(pilot=FIRST))
    assert answer.value.has_work == has_work


# Temporary pilots: `matrix run` in an allocation.


def test_a_run_that_ends_takes_only_its_own_pilot_away_and_the_last_halts(runs):
    assert runs.request(ClientLeaves("x"), "second") == [*dismissed("x0", "x1"), Answer("pilot")]
    assert runs.leave("x") == []
    assert runs.request(ClientLeaves(FIRST), "first") == [*halted("a"), Answer(True)]


def test_the_pilot_that_started_the_cluster_may_be_the_first_to_go(runs):
    assert runs.request(ClientLeaves(FIRST), "first") == [*dismissed("a"), Answer("pilot")]


def test_two_runs_that_end_together_halt_the_cluster(runs):
    runs.request(ClientLeaves("x"), "second")
    assert runs.request(ClientLeaves(FIRST), "first") == [*halted("a", "x0", "x1"), Answer(True)]


def test_a_pilot_stays_for_another_client_in_its_allocation(runs):
    assert runs.request(ClientPresent(pilot="x"), "third") == [Answer(True)]
    assert runs.request(ClientLeaves("x"), "second") == [Answer(False)]


@pytest.mark.parametrize(
    ("eligibility", "answer"),
    [
        pytest.param(Eligibility(owner="x"), False, id="its own"),
        pytest.param(Eligibility(owner=FIRST, helpers=("x",)), False, id="shared"),
        pytest.param(ANYONE, False, id="submitted from outside"),
        pytest.param(Eligibility(owner=FIRST), "pilot", id="another run's"),
        pytest.param(Eligibility(owner="gone"), "pilot", id="of a run that has died"),
        pytest.param(QUEUED, "pilot", id="queued"),
    ],
)
def test_a_pilot_stays_only_for_a_job_that_it_may_run(runs, eligibility, answer):
    runs.queue(1, eligibility=eligibility)
    assert runs.request(ClientLeaves("x"), "second")[-1] == Answer(answer)


def test_the_pilot_of_a_run_that_was_killed_goes_when_its_job_has_ended(runs):
    runs.queue(1, eligibility=Eligibility(owner="x"))
    assert runs.wait(20, first=ClientPresent(pilot=FIRST)) == []
    runs.jobs.clear()
    assert runs.tick() == dismissed("x0", "x1")


def test_a_client_on_a_login_node_keeps_no_allocation_but_the_last(runs):
    runs.request(ClientPresent(), "login")
    assert runs.request(ClientLeaves("x"), "second")[-1] == Answer("pilot")
    assert runs.leave("x") + runs.request(ClientLeaves(FIRST), "first") == []
    assert runs.wait(10, login=ClientPresent()) == []
    assert runs.request(ClientLeaves(), "login") + runs.tick() == [
        Answer(False),
        *halted("a"),
        Answer(True),
    ]


def test_a_run_that_ends_hears_of_a_job_that_was_submitted_as_it_waited(runs):
    runs.request(ClientLeaves("x"), "second")
    runs.leave("x")
    runs.request(ClientPresent(), "login")
    assert runs.request(ClientLeaves(FIRST), "first") == []
    runs.queue(1, eligibility=ANYONE)
    assert runs.request(ClientLeaves(), "login") + runs.tick() == [Answer(False), Answer(False)]


def test_the_last_run_hands_the_cluster_to_an_allocation_that_is_on_its_way(runs):
    runs.request(ClientLeaves("x"), "second")
    runs.leave("x")
    coming = ClientPresent(pilot="y")
    assert runs.request(coming, "third") == [Answer(True)]
    assert runs.request(ClientLeaves(FIRST), "first") + runs.wait(5, third=coming) == []
    assert runs.join("y", is_temporary=True) + runs.tick() == [*dismissed("a"), Answer("pilot")]


def test_a_client_that_comes_too_late_for_its_pilot_is_told_so(runs):
    runs.request(ClientLeaves("x"), "second")
    assert runs.request(ClientPresent(pilot="x"), "late") == [Answer(False)]
    assert runs.request(ClientPresent(pilot=FIRST), "first") == [Answer(True)]


def test_a_client_whose_pilot_has_been_lost_does_not_wait_for_it(runs):
    runs.leave("x", is_lost=True)
    assert runs.request(ClientLeaves("x"), "second") == [Answer("pilot")]


def test_a_run_that_ends_just_after_an_eviction_waits_for_the_outcome(runs):
    """The end of its batch script would kill its nodes."""
    runs.leave("x", is_lost=True)
    assert runs.request(ClientLeaves(FIRST), "first") == []
    assert runs.wait(int(ABSENT_S)) == [*halted("a"), Answer(True)]


def test_a_run_leaves_the_cluster_to_a_worker_that_has_joined_it(runs):
    runs.join("y", idle_s=IDLE_S)
    assert runs.request(ClientLeaves(FIRST), "first")[-1] == Answer("pilot")


def test_a_run_in_a_cluster_that_is_not_temporary_never_halts_it():
    cluster = Cluster()
    cluster.request(ClientPresent(pilot="x"))
    cluster.join("x", is_temporary=True)
    assert cluster.request(ClientLeaves("x")) == [*dismissed("x0"), Answer("pilot")]
    assert cluster.leave("x") + cluster.wait(10) == []


def test_an_executors_own_node_goes_with_it_although_a_run_is_waiting(worker):
    worker.queue(0, running={"a": 1})
    worker.request(ClientPresent(pilot="x"), "executor")
    worker.join("x", cores=0, allocation=None, is_temporary=True)
    assert worker.wait(10, executor=ClientPresent(pilot="x"), run=WATCHER) == []
    assert worker.request(ClientLeaves("x"), "executor") == [*dismissed("x0"), Answer("pilot")]
