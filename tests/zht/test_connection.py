"""A client's thread, under Ctrl-C."""

import threading

import pytest

from tests.conftest import PATIENCE_S
from tests.interrupts import interrupted_everywhere
from zht.client.connection import Connection
from zht.keys import Key


def test_ctrl_c_while_a_connection_opens_ends_its_thread(monkeypatch):
    start, started = threading.Thread.start, []

    def interrupted_start(thread):
        start(thread)
        started.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    with pytest.raises(KeyboardInterrupt):
        Connection(Key.generate())
    [thread] = started
    thread.join(PATIENCE_S)
    assert not thread.is_alive()


def test_ctrl_c_at_any_moment_of_a_post_holds_up_no_later_one():
    connection, moments = Connection(Key.generate()), 0
    try:
        for _ in interrupted_everywhere(lambda: connection.post(int)):
            connection.post((done := threading.Event()).set)
            assert done.wait(PATIENCE_S)
            moments += 1
    finally:
        connection.close()
    assert moments > 3
