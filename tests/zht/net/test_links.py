"""Link messages arrive once and in order, message by message. See tests/zht/scripted.py."""

import pytest
from msgspec.structs import replace

from tests.zht.scripted import member, view
from zht.messages import HINT_SEQUENCE, LinkAck, LinkMessage
from zht.net.links import WINDOW


def message(sequence, body, *, view=1, incarnation=1, lasting=False):
    return LinkMessage(view, incarnation, sequence, body, lasting)


def ack(through, *, view=1):
    return LinkAck(view, 1, through)


ONE, TWO, THREE = message(1, b"one"), message(2, b"two"), message(3, b"three")


def send(sender, receiver, *messages):
    for sent in messages:
        links = sender.replica.links
        sender.does(links.send, receiver.address, sent.body, lasting=sent.lasting)
        sender.sends(receiver, sent)


@pytest.fixture
def ab(script):
    return script(view(1, "ab"), (LinkMessage, LinkAck))["ab"]


def test_messages_are_delivered_at_once_and_acknowledged_together(ab):
    a, b = ab
    send(a, b, ONE, TWO)
    b.receive(a, ONE).delivers(a, b"one").is_silent()
    b.receive(a, TWO).delivers(a, b"two").is_silent()
    b.run_until(0.25).sends(a, ack(through=2))
    a.receive(b, ack(2)).run_until(3).is_silent()


def test_a_message_waits_for_those_before_it(ab):
    a, b = ab
    send(a, b, ONE, TWO, THREE)
    b.receive(a, THREE).is_silent()
    b.receive(a, TWO).is_silent()
    b.run_until(0.25).sends(a, ack(through=0))
    b.receive(a, ONE).delivers(a, b"one", b"two", b"three")


def test_what_is_not_acknowledged_is_resent_each_second(ab):
    a, b = ab
    send(a, b, ONE, TWO)
    b.receive(a, ONE).delivers(a, b"one")
    b.run_until(0.25).sends(a, ack(1))
    a.receive(b, ack(1))
    a.run_until(1).sends(b, TWO)
    a.run_until(2).sends(b, TWO)


def test_a_repeat_is_acknowledged_again_but_not_delivered_again(ab):
    a, b = ab
    send(a, b, ONE)
    b.receive(a, ONE).delivers(a, b"one")
    b.run_until(0.25).sends(a, ack(1))  # It is lost.
    a.run_until(1).sends(b, ONE)
    b.receive(a, ONE).is_silent()
    b.run_until(0.5).sends(a, ack(1))


def test_a_message_beyond_the_window_is_not_buffered(ab):
    a, b = ab
    b.inject(a, message(WINDOW + 1, b"beyond"))
    b.inject(a, *(message(sequence, b"") for sequence in range(1, WINDOW + 1)))
    b.delivers(a, *[b""] * WINDOW)


def test_a_hint_is_neither_ordered_nor_acknowledged_nor_resent(ab):
    a, b = ab
    hint = message(HINT_SEQUENCE, b"hint")
    a.does(a.replica.links.hint, "b", b"hint").sends(b, hint)
    a.run_until(2).is_silent()
    send(a, b, ONE)
    b.receive(a, hint).delivers(a, b"hint")
    b.run_until(2).is_silent()


def test_a_message_from_an_old_view_is_acknowledged_but_delivered_only_if_it_is_lasting(ab):
    a, b = ab
    lasting = message(2, b"lasting", lasting=True)
    send(a, b, ONE, lasting)
    b.install(view(2, "ab"))
    b.receive(a, ONE).is_silent()
    b.receive(a, lasting).delivers(a, b"lasting")
    b.run_until(0.25).sends(a, ack(2, view=2))


def test_a_message_from_a_later_view_waits_for_that_view(ab):
    a, b = ab
    a.install(view(2, "ab"))
    early = message(1, b"early", view=2)
    send(a, b, early)
    b.receive(a, early).is_silent()
    b.install(view(2, "ab")).delivers(a, b"early")


def test_an_evicted_member_is_neither_heard_nor_sent_to(ab):
    a, b = ab
    lasting = message(1, b"lasting", lasting=True)
    send(a, b, lasting)
    send(b, a, lasting)
    a.install(view(2, "a"))
    a.receive(b, lasting).is_silent()
    a.run_until(3).is_silent()


def test_a_new_incarnation_gets_a_new_link_and_nothing_that_was_sent_to_the_old_one(ab):
    a, b = ab
    old = message(1, b"old", lasting=True)
    send(a, b, old)
    rejoined = replace(view(2, "ab"), members=(member("a"), member("b", incarnation=2)))
    b.restart().install(rejoined)
    a.install(rejoined)

    b.receive(a, old).is_silent()
    new = message(1, b"new", view=2, incarnation=2)
    send(a, b, new)
    b.receive(a, new).delivers(a, b"new")
