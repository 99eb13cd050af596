"""A request is resent until it is answered, message by message. See tests/zht/scripted.py."""

import pytest
from msgspec.structs import replace

from tests.zht.scripted import view
from zht import Refused, Unreachable
from zht.messages import AskView, Reply, Request

SERVICE = 9


def request(request_id, *, view=1, floor=None, resent=False):
    return Request(view, request_id, 0, SERVICE, b"ask", floor, resent)


def reply(request_id):
    return Reply(1, ("c", 1), request_id, b"answer")


def call(node, answers, *, target=0, timeout_s=60, once=False):
    caller = node.replica.caller
    return node.does(
        caller.call, target, SERVICE, b"ask", answers.append, timeout_s=timeout_s, once=once
    )


@pytest.fixture
def abc(script):
    """a is the primary, b is its backup, and c calls."""
    return script(view(1, "abc", copies="ab"), (Request, Reply, AskView))["abc"]


def test_a_request_goes_straight_to_the_primary_and_is_answered_once(abc):
    a, _, c = abc
    call(c, answers := []).sends(a, request(1))
    c.inject(a, reply(1), reply(1))
    assert answers == [b"answer"]
    c.run_until(3).is_silent()


def test_a_request_may_go_to_a_node_by_name(abc):
    _, b, c = abc
    to_node = replace(request(1), partition=None)
    echo = replace(reply(1), body=b"ask")
    call(c, answers := [], target="b").sends(b, to_node)
    b.receive(c, to_node).sends(c, echo)
    c.receive(b, echo)
    assert answers == [b"ask"]


def test_an_overdue_request_is_resent_and_the_caller_asks_for_a_newer_view(abc):
    a, b, c = abc
    call(c, []).sends(a, request(1))
    c.run_until(1).sends(a, request(1, resent=True), AskView(1)).sends(b, AskView(1))


def test_a_new_view_sends_open_requests_to_the_new_primary_at_once(abc):
    a, b, c = abc
    call(c, []).sends(a, request(1))
    c.install(view(2, "bc", copies="b")).sends(b, request(1, view=2))


def test_the_floor_is_the_oldest_unanswered_once_only_request(abc):
    a, _, c = abc
    call(c, [], once=True).sends(a, request(1, floor=1))
    call(c, [], once=True).sends(a, request(2, floor=1))
    c.inject(a, reply(1))
    call(c, [], once=True).sends(a, request(3, floor=2))


def test_a_reply_to_another_incarnation_is_ignored(abc):
    a, _, c = abc
    call(c, answers := []).sends(a, request(1))
    c.inject(a, replace(reply(1), caller=("c", 2)))
    assert answers == []


def test_a_refusal_and_a_timeout_are_answers_too(abc):
    a, _, c = abc
    call(c, answers := []).sends(a, request(1))
    call(c, answers, timeout_s=0.5).sends(a, request(2))
    c.inject(a, replace(reply(1), refusal="no"))
    c.run_until(3).is_silent()
    assert list(map(type, answers)) == [Refused, Unreachable]
