"""The six operations, and a client's own life."""

import os
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import zht
from tests.conftest import PATIENCE_S
from zht.client.connection import ConnectionClosed

LIMIT = 4 << 20


@pytest.fixture(scope="module")
def client(table):
    return table.client()


@pytest.fixture
def key(request):
    return request.node.name.encode()


def test_a_value_is_inserted_appended_to_and_removed(client, key):
    assert client.lookup(key) is None
    client.append(key, b"a")
    client.append(key, b"b")
    assert client.lookup(key) == b"ab"
    client.insert(key, b"")
    assert client.lookup(key) == b""
    assert client.remove(key) is True
    assert client.remove(key) is False
    assert client.lookup(key) is None


def test_compare_swap_creates_changes_and_removes_only_what_it_expects(client, key):
    assert not client.compare_swap(key, b"", b"0")
    assert client.compare_swap(key, None, b"1")
    assert not client.compare_swap(key, None, b"2")
    assert client.compare_swap(key, b"1", b"3")
    assert not client.compare_swap(key, b"1", None)
    assert client.compare_swap(key, b"3", None)
    assert client.lookup(key) is None


def test_a_counter_shared_by_threads_and_clients_loses_no_increment(table, client, key):
    def increment(counter):
        while True:
            seen = counter.lookup(key)
            if counter.compare_swap(key, seen, b"%d" % (int(seen or 0) + 1)):
                return int(seen or 0)

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(increment, [client, table.client()] * 20)) == list(range(40))


def test_watchers_alternate_through_one_key(table, client, key):
    def play(player, values):
        for seen, value in values:
            assert player.watch(key, seen, PATIENCE_S) != seen
            player.compare_swap(key, player.lookup(key), value)

    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(play, table.client(), [(None, b"2"), (b"2", None)])
        client.insert(key, b"1")
        assert client.watch(key, b"1", PATIENCE_S) == b"2"
        client.insert(key, b"3")
        assert client.watch(key, b"3", PATIENCE_S) is None
        other.result()


def test_a_watch_that_sees_no_change_times_out(client, key):
    with pytest.raises(TimeoutError, match="no change"):
        client.watch(key, None, timeout=0.05)


def test_pipelined_operations_on_a_key_keep_their_order(client, key):
    expected, futures = [], []
    for number in range(2500):
        value = b"%d" % number
        futures += [
            client.pipelined.insert(key, value),
            client.pipelined.append(key, b"+"),
            client.pipelined.lookup(key),
            client.pipelined.remove(key),
        ]
        expected += [None, None, value + b"+", True]
    assert [future.result() for future in futures] == expected


def test_the_largest_values_go_there_and_back_in_order(client, key):
    first, second = os.urandom(LIMIT), os.urandom(LIMIT)
    futures = [
        client.pipelined.insert(key, first),
        client.pipelined.lookup(key),
        client.pipelined.lookup(key),
        client.pipelined.lookup(key),
        client.pipelined.compare_swap(key, first, second),
        client.pipelined.lookup(key),
    ]
    answers = [None, first, first, first, True, second]
    assert [f.result() == answer for f, answer in zip(futures, answers, strict=True)] == [True] * 6


def test_an_operation_past_the_limit_is_refused_alone(client, key):
    for too_large in [(key, bytes(LIMIT + 1)), (bytes(LIMIT + 1), b"")]:
        with pytest.raises(zht.Refused, match=str(LIMIT)):
            client.insert(*too_large)
    client.pipelined.insert(key, bytes(LIMIT - 1))
    refused, fitting = client.pipelined.append(key, b"ab"), client.pipelined.append(key, b"c")
    assert isinstance(refused.exception(), zht.Refused)
    assert fitting.result() is None
    assert client.lookup(key)[-2:] == b"\0c"


def test_bad_arguments_are_refused_and_the_client_goes_on(client, key):
    for mistake in [
        lambda: client.insert("text", b""),
        lambda: client.insert(key, None),
        lambda: client.watch(key, ""),
        lambda: client.watch(key, None, timeout=None),
    ]:
        with pytest.raises(TypeError):
            mistake()
    assert client.lookup(key) is None


@pytest.mark.parametrize("addresses", [[], "", ["127.0.0.1"], ["tcp://127.0.0.1"]])
def test_what_is_no_address_is_refused_at_once(table, addresses):
    with pytest.raises(ValueError, match="expected addresses"):
        zht.Client(addresses, table.key)


def test_one_live_address_is_enough(table):
    silent = f"tcp://127.0.0.1:{table.reserve_port()}"
    with zht.Client([silent, table.addresses[2]], table.key, timeout=PATIENCE_S) as client:
        assert len(client.view.members) == 3


async def test_a_client_can_be_made_inside_an_event_loop(table, key):
    assert table.client().lookup(key) is None


def test_a_forked_child_is_told_to_make_its_own_client(table, tmp_path):
    script = """
import os, sys, zht
with zht.Client(sys.argv[1], zht.Key.load(sys.argv[2]), timeout=90) as client:
    if os.fork() == 0:
        try:
            client.lookup(b"forked")
        except ValueError as error:
            print(repr(error), flush=True)
        client.close()
        os._exit(0)
    os.wait()
    print(client.lookup(b"forked"))
"""
    table.key.save(tmp_path / "key")
    command = [sys.executable, "-c", script, table.addresses[0], tmp_path / "key"]
    child, parent = subprocess.check_output(command, text=True, timeout=PATIENCE_S).splitlines()
    assert child.startswith("ConnectionClosed") and "fork" in child
    assert parent == "None"


def test_a_callback_may_pipeline_and_close_but_not_wait(servers):
    servers.bootstrap(1)
    client = servers.client()
    servers.stop(0)
    seen = Future()

    def callback(_):
        with pytest.raises(RuntimeError, match="cannot wait"):
            client.lookup(b"k")
        seen.set_result(client.pipelined.lookup(b"k"))
        client.close()

    client.pipelined.lookup(b"k").add_done_callback(callback)
    servers.start(0)
    assert isinstance(seen.result(PATIENCE_S).exception(PATIENCE_S), zht.Unreachable)


def test_closing_fails_every_request_in_flight_and_frees_blocked_threads(servers, monkeypatch):
    monkeypatch.setattr("zht.client.blocking.MAX_PIPELINED", 200)
    servers.bootstrap(1)
    client = servers.client()
    servers.stop(0)
    futures = []
    is_full = threading.Event()

    def flood():
        while True:
            futures.append(client.pipelined.append(b"%d" % len(futures), b"x"))
            if len(futures) >= 200:
                is_full.set()

    with ThreadPoolExecutor(5) as threads:
        watcher = threads.submit(client.watch, b"k", None, 10 * PATIENCE_S)
        flooders = [threads.submit(flood) for _ in range(4)]
        assert is_full.wait(PATIENCE_S)
        client.close()
    assert isinstance(watcher.exception(), zht.Unreachable | ConnectionClosed)
    assert all(isinstance(flooder.exception(), ConnectionClosed) for flooder in flooders)
    assert all(isinstance(future.exception(0), zht.Unreachable) for future in futures)
    for _ in range(201):
        with pytest.raises(ValueError, match="closed"):
            client.lookup(b"k")


def test_requests_fail_when_every_server_is_gone(servers):
    servers.bootstrap(2)
    client = servers.client()
    servers.stop(0, 1)
    # The timeout also bounds the wait for a view, so a short one at first could fail under load.
    client._pipeline._timeout_s = 0.1
    futures = [client.pipelined.insert(b"%d" % (number % 2), b"") for number in range(10_000)]
    assert all(isinstance(future.exception(PATIENCE_S), zht.Unreachable) for future in futures)
    with pytest.raises(zht.Unreachable, match="no server"):
        zht.Client(servers.addresses[0], servers.key, timeout=0.1)
