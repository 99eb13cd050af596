import threading

import pytest

from zht import Key
from zht.client.connection import Connection


def test_ctrl_c_while_connecting_leaves_no_thread(monkeypatch):
    started, start = [], threading.Thread.start

    def start_and_interrupt(thread):
        start(thread)
        started.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        Connection(Key.generate())
    [thread] = started
    thread.join(30)
    assert not thread.is_alive()
