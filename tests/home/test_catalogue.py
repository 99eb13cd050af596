"""The catalogue gives out job ids, knows the clients, and stops a temporary cluster."""

import pytest
from msgspec import msgpack

from matrix.home import keys
from matrix.home.clients import ABSENT_S, PRESENCE_S
from matrix.model.peer_messages import Halt
from matrix.model.records import Outline, Summary
from matrix.model.requests import (
    ClientLeaves,
    ClientPresent,
    Erase,
    GetFollowedJobs,
    NewJob,
    PollSummary,
    PutOutlines,
    Scan,
    SetSettled,
)
from tests.home.harness import Answer, Ask, Home, to_all

# Every check also asks for job 0, which does not exist, so that it gets at least one answer.
CHECK = [Ask(0, PollSummary(0)), Ask(1, PollSummary(1))]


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
    assert temporary.advance(2 * PRESENCE_S) == CHECK


def test_an_eviction_voids_a_check_that_began_while_reports_may_have_been_dropped(temporary):
    assert temporary.advance(2 * ABSENT_S) == CHECK
    assert temporary.answer(PollSummary(1), Summary(1, succeeded=1)) == []
    temporary.new_view(lost="b")
    assert temporary.answer(PollSummary(0), None) + temporary.commit() == []
    assert temporary.committed(ClientPresent()) == [Answer(True)]


def test_a_temporary_cluster_stops_when_its_last_client_leaves_and_its_jobs_have_ended(temporary):
    assert temporary.request(ClientLeaves()) == CHECK
    assert temporary.answer(PollSummary(0), None) + temporary.commit() == []
    assert temporary.answer(PollSummary(1), Summary(1, failed=1)) == []
    assert temporary.commit() == [*to_all(Halt()), Answer(True)]

    assert temporary.committed(ClientPresent(), caller="late") == [Answer(False)]
    temporary.assert_silent()


def test_a_temporary_cluster_stays_for_another_client(temporary):
    assert temporary.committed(ClientLeaves(), caller="other") == [Answer(False)]
    temporary.assert_silent()


def test_a_temporary_cluster_stays_for_an_unfinished_job_and_checks_again(temporary):
    assert temporary.request(ClientLeaves()) == CHECK
    assert temporary.answer(PollSummary(1), Summary(1)) == []
    assert temporary.commit() == [Answer(False)]
    assert temporary.advance(2 * ABSENT_S) == CHECK


def test_a_client_that_arrives_during_the_check_keeps_the_cluster(temporary):
    assert temporary.request(ClientLeaves()) == CHECK
    assert temporary.committed(ClientPresent(), caller="new") == [Answer(True), Answer(False)]
    assert temporary.answer(PollSummary(0), None) == []
    assert temporary.answer(PollSummary(1), Summary(1, succeeded=1)) == []
    temporary.assert_silent()


def test_a_temporary_cluster_whose_client_was_killed_stops_by_itself(temporary):
    assert temporary.advance(2 * ABSENT_S) == CHECK
    assert temporary.answer(PollSummary(0), None) == []
    assert temporary.answer(PollSummary(1), None) == []  # The job was never committed.
    assert temporary.commit() == to_all(Halt())
    temporary.assert_silent()


def test_a_temporary_cluster_with_no_client_stays_until_its_keeper_has_exited():
    home = Home(is_temporary=True)
    home.peers.has_keeper = True
    assert home.committed(ClientLeaves()) == [Answer(False)]
    assert home.advance(100 * ABSENT_S) == []
    home.peers.has_keeper = False
    assert home.advance(PRESENCE_S) == [Ask(0, PollSummary(0))]


def test_a_temporary_cluster_does_not_wait_for_the_jobs_that_it_has_paused():
    home = Home(is_temporary=True, paused_below=2)
    home.given(NewJob(None), NewJob(None))
    assert home.request(ClientLeaves()) == [Ask(0, PollSummary(0)), Ask(2, PollSummary(2))]
