"""The catalogue gives out job ids, knows the clients, and stops a temporary cluster."""

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.model.peer_messages import Halt, Survey, Surveyed
from matrix.model.records import Outline
from matrix.model.requests import (
    ABSENT_S,
    PRESENCE_S,
    ClientLeaves,
    ClientPresent,
    Erase,
    GetFollowedJobs,
    NewJob,
    PutOutlines,
    Scan,
    SetSettled,
)
from tests.home.harness import NODES, QUEUED, Answer, Home, To, active, to_all

HALT = to_all(Halt())


def survey_in(output, nodes=NODES):
    """Asserts that the output is one survey of every node, and returns its round."""
    assert [each.node for each in output] == list(nodes)
    [survey] = {each.message for each in output}
    assert isinstance(survey, Survey)
    return survey.round


def surveyed(number, *jobs):
    """From a node that is the home of these unfinished jobs."""
    return Surveyed(number, [], list(jobs), 0.0, 0)


def answer_all(home, number, *jobs, nodes=NODES):
    """The last of the nodes has the jobs. Returns what leaves with the next commit."""
    for node in nodes:
        assert home.message(node, surveyed(number, *jobs * (node == nodes[-1]))) == []
    return home.commit()


@pytest.fixture
def temporary():
    """A temporary cluster with one job, and one client."""
    home = Home(is_temporary=True)
    home.given(NewJob(None), ClientPresent())
    return home


def test_job_ids_count_up_from_the_last_that_was_committed(home):
    assert home.committed(NewJob("first")) == [Answer(1)]
    assert home.committed(NewJob(None)) == [Answer(2)]
    assert home.request(NewJob(None)) == []
    assert home.fail_over() == []
    assert home.committed(NewJob(None)) == [Answer(3)]


def outlines(home):
    [answer] = home.committed(Scan(keys.OUTLINES), partition=0)
    items = answer.value.items
    return {keys.job_in(key): msgpack.decode(stored, type=Outline) for key, stored in items}


def test_an_outline_is_kept_and_settled_for_as_long_as_its_job_is_listed(home):
    home.given(NewJob(None), NewJob(None), NewJob(None, is_open=True))
    home.given(PutOutlines({1: Outline([7])}), SetSettled(1), SetSettled(2))
    assert outlines(home) == {1: Outline([7], is_settled=True), 3: Outline()}

    assert home.committed(Erase(1), partition=0) == [Answer(None)]
    home.given(PutOutlines({1: Outline([7])}), SetSettled(1))  # Late ones.
    assert outlines(home) == {3: Outline()}


def test_a_job_is_followed_until_its_client_leaves_or_falls_silent(home):
    assert home.committed(ClientPresent(owns=1), caller="x") == [Answer(True)]
    assert home.committed(ClientPresent(owns=2), caller="y") == [Answer(True)]
    assert home.committed(ClientPresent(), caller="z") == [Answer(True)]
    assert home.read(GetFollowedJobs()) == [1, 2]

    assert home.committed(ClientLeaves(), caller="x") == [Answer(False)]
    assert home.read(GetFollowedJobs()) == [2]
    assert home.advance(ABSENT_S) == []
    assert home.read(GetFollowedJobs()) == []


def test_a_new_primary_lets_clients_report_before_it_says_which_jobs_are_followed(home):
    assert home.fail_over() == []
    assert home.committed(GetFollowedJobs()) == []
    assert home.advance(3 * PRESENCE_S) == []
    assert home.committed(ClientPresent(owns=1), caller="x") == [Answer(True), Answer([1])]


def test_a_primary_that_was_blocked_takes_no_client_for_gone(temporary):
    temporary.given(ClientPresent(owns=1))
    temporary.peers.blocked_at = 60
    assert temporary.advance(60) == []
    assert temporary.committed(GetFollowedJobs()) == []
    assert temporary.advance(3 * PRESENCE_S - 0.1) == []
    assert temporary.committed(ClientPresent(owns=1)) == [Answer(True)]
    assert temporary.advance(PRESENCE_S) == []
    assert temporary.committed(ClientPresent(owns=1)) == [Answer(True), Answer([1])]


def test_no_client_is_taken_for_gone_during_a_failover_or_just_after(temporary):
    temporary.failover_view()
    assert temporary.advance(100 * ABSENT_S) == []
    temporary.new_view(lost="b")
    assert temporary.advance(2 * PRESENCE_S) == []
    number = survey_in(temporary.advance(2 * PRESENCE_S), "ac")
    assert answer_all(temporary, number, nodes="ac") == [To("a", Halt()), To("c", Halt())]


def test_an_eviction_voids_a_survey_that_began_while_reports_may_have_been_dropped(temporary):
    number = survey_in(temporary.advance(2 * ABSENT_S))
    assert answer_all(temporary, number, nodes="ab") == []
    temporary.new_view(lost="b")
    assert answer_all(temporary, number, nodes="c") == []
    assert temporary.committed(ClientPresent()) == [Answer(True)]


def test_a_temporary_cluster_stops_when_its_last_client_leaves_and_its_jobs_have_ended(temporary):
    number = survey_in(temporary.request(ClientLeaves()))
    assert answer_all(temporary, number, nodes="ab") == []
    assert answer_all(temporary, number, nodes="c") == [*HALT, Answer(True)]

    assert temporary.committed(ClientPresent(), caller="late") == [Answer(False)]
    assert temporary.committed(ClientLeaves(), caller="late") == [Answer(True)]
    temporary.assert_silent()


def test_a_cluster_that_is_not_temporary_is_never_surveyed_or_stopped(home):
    home.given(ClientPresent())
    assert home.committed(ClientLeaves()) == [Answer(False)]
    assert home.advance(100 * ABSENT_S) == []


def test_a_temporary_cluster_stays_for_another_client(temporary):
    assert temporary.committed(ClientLeaves(), caller="other") == [Answer(False)]
    temporary.assert_silent()


def test_a_temporary_cluster_stays_for_an_unfinished_job_and_stops_after_it(temporary):
    number = survey_in(temporary.request(ClientLeaves()))
    assert answer_all(temporary, number, active()) == [Answer(False)]
    assert answer_all(temporary, survey_in(temporary.advance(2 * ABSENT_S)), active()) == []
    assert answer_all(temporary, survey_in(temporary.advance(PRESENCE_S))) == HALT


def test_a_client_that_arrives_during_the_survey_keeps_the_cluster(temporary):
    number = survey_in(temporary.request(ClientLeaves()))
    assert temporary.committed(ClientPresent(), caller="new") == [Answer(True), Answer(False)]
    assert answer_all(temporary, number) == []
    temporary.assert_silent()


def test_a_client_that_comes_and_goes_during_the_survey_may_have_left_a_job(temporary):
    first = survey_in(temporary.advance(2 * ABSENT_S))
    assert answer_all(temporary, first, nodes="ab") == []
    temporary.given(ClientPresent())
    second = survey_in(temporary.request(ClientLeaves()))
    assert answer_all(temporary, first, nodes="c") == []
    assert answer_all(temporary, second, active()) == [Answer(False)]


def test_a_client_that_comes_and_is_killed_during_the_survey_may_have_left_a_job(temporary):
    number = survey_in(temporary.advance(2 * ABSENT_S))
    temporary.given(ClientPresent())
    assert temporary.advance(2 * ABSENT_S) == []
    assert answer_all(temporary, number) == []
    assert answer_all(temporary, survey_in(temporary.advance(PRESENCE_S))) == HALT


def test_a_temporary_cluster_whose_client_was_killed_stops_by_itself(temporary):
    """Its job was never committed, so no home has it."""
    assert answer_all(temporary, survey_in(temporary.advance(2 * ABSENT_S))) == HALT
    temporary.assert_silent()


def test_a_temporary_cluster_with_no_client_stays_until_its_keeper_has_exited():
    home = Home(is_temporary=True)
    home.peers.has_keeper = True
    assert home.committed(ClientLeaves()) == [Answer(False)]
    assert home.advance(100 * ABSENT_S) == []
    home.peers.has_keeper = False
    assert answer_all(home, survey_in(home.advance(PRESENCE_S))) == HALT


def test_a_new_temporary_cluster_waits_for_the_command_that_started_it():
    home = Home(is_temporary=True)
    assert answer_all(home, survey_in(home.advance(2 * ABSENT_S - 0.1))) == []
    assert answer_all(home, survey_in(home.advance(PRESENCE_S))) == HALT


@pytest.mark.parametrize(
    ("job", "output"),
    [
        pytest.param(active(1), [*HALT, Answer(True)], id="paused"),
        pytest.param(active(2), [Answer(False)], id="its own"),
        pytest.param(active(2, QUEUED), [*HALT, Answer(True)], id="queued"),
    ],
)
def test_a_temporary_cluster_waits_only_for_the_jobs_that_it_may_run(job, output):
    home = Home(is_temporary=True, paused_below=2)
    home.given(ClientPresent())
    assert answer_all(home, survey_in(home.request(ClientLeaves())), job) == output


def test_a_survey_is_repeated_if_a_node_has_yet_to_open_its_partitions(temporary):
    assert answer_all(temporary, survey_in(temporary.advance(2 * ABSENT_S)), active()) == []
    number = survey_in(temporary.request(ClientLeaves()))
    assert temporary.message("a", Surveyed(number, [], None, 0.0, 0)) == []
    assert answer_all(temporary, number, nodes="bc") == []
    number = survey_in(temporary.advance(PRESENCE_S / 2))
    assert answer_all(temporary, number) == [*HALT, Answer(True)]


def test_a_temporary_cluster_stays_while_a_partition_that_may_have_a_job_is_stranded(temporary):
    view = temporary.peers.view
    temporary.peers.view = replace(view, copies=(*view.copies[:-1], ("gone",)))
    assert answer_all(temporary, survey_in(temporary.advance(2 * ABSENT_S))) == []


def test_a_new_primary_does_not_count_the_answers_to_its_predecessors_survey(temporary):
    earlier = survey_in(temporary.advance(2 * ABSENT_S))
    assert temporary.fail_over() == []
    later = survey_in(temporary.advance(2 * ABSENT_S))
    assert answer_all(temporary, earlier) == []
    assert answer_all(temporary, later) == HALT


def test_a_job_submitted_from_outside_during_the_last_survey_keeps_the_cluster():
    home = Home(is_temporary=True, allocation="job 1")
    home.given(ClientPresent(pilot="1/n0"))
    home.advance(1)
    home.committed(ClientPresent(), caller="login")
    number = survey_in(home.request(ClientLeaves("1/n0")))
    assert answer_all(home, number, nodes="a") == []  # The job's home has no job yet.
    # The login client commits its job at `a`, prints its id, and leaves.
    assert home.committed(ClientLeaves(), caller="login") == [Answer(False)]
    assert answer_all(home, number, nodes="bc") == []  # No Halt: the survey has missed the job.
