"""Real servers on loopback, each with a folder of its own, and the clients' side of them."""

import errno
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import zmq
from msgspec import msgpack

from matrix.client import remote_values
from matrix.client.value_files import JobFiles
from matrix.cluster.directory import Directory
from matrix.daemon.epoch import Epoch
from matrix.daemon.values import messages as m
from matrix.daemon.values import server, transfers
from matrix.daemon.values.disk import ValueDisk
from matrix.daemon.values.replicator import Replicator
from matrix.model.errors import ClusterError
from matrix.model.settings import ClusterSettings
from matrix.model.values import Persist, Repair, ValueFile
from tests.conftest import PATIENCE_S, until
from tests.daemon.values.support import member, view
from zht.keys import Key
from zht.net.curve import CurveSockets

pytestmark = pytest.mark.slow

KEY = Key.generate()
JOB = 7
DATA = os.urandom((m.WINDOW + 2) * m.BLOCK_BYTES + 5)


class Host:
    def __init__(self, path):
        path.mkdir()
        KEY.save(path / "key")
        self.directory = Directory(path)
        self.folder = self.directory.values(JOB)

    def write(self, name, data=DATA):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)
        return ValueFile(name, len(data))

    @property
    def names(self):
        return sorted(path.name for path in self.folder.glob("*"))


class Node(Host):
    has_lease = True

    def __init__(self, path, bugs, patience_s):
        super().__init__(path)
        (epoch := Epoch(path / "epochs/1")).path.mkdir(parents=True)
        epoch.mark_as_part()
        self.answers = SimpleQueue()
        self.disk = ValueDisk(path, bugs.append)
        self.values = Replicator(
            epoch, path.name, KEY, "127.0.0.1", patience_s, self.disk, bugs.append
        )
        self.values.serve(self)

    def on_persisted(self, order, errors):
        self.answers.put(errors)

    def on_repaired(self, view):
        self.answers.put(view)

    def persist(self, file):
        self.values.persist(Persist(1, JOB, [file]))
        return self.answers.get(timeout=PATIENCE_S)


class Bed:
    """It stands in for the clients' session too."""

    settings = ClusterSettings()
    has_our_format = True
    deadline_restarts = 0
    patience_s = PATIENCE_S

    def __init__(self, root):
        self.root, self.bugs, self.nodes = root, [], {}
        self.client = Host(root / "client")
        self.directory = self.client.directory
        self.view = view(0, "nobody")

    def start(self, names, patience_s=PATIENCE_S):
        self.nodes = {name: Node(self.root / name, self.bugs, patience_s) for name in names}
        self.install(names)
        self.files = JobFiles(self, JOB)
        return self.nodes.values()

    def install(self, names):
        members = (member(name, self.nodes[name].values.address) for name in names)
        self.view = view(self.view.number + 1, *members)
        for name in names:
            self.nodes[name].values.follow(self.view)
            self.nodes[name].values.repair(Repair(self.view.number))
        for name in names:
            assert self.nodes[name].answers.get(timeout=PATIENCE_S) == self.view.number

    def holders(self, file):
        return [name for name, node in self.nodes.items() if file.name in node.names]

    def check(self):
        pass

    def refresh_view(self):
        pass


@pytest.fixture
def bed(tmp_path):
    yield (bed := Bed(tmp_path))
    for node in bed.nodes.values():
        node.values.close()
        node.disk.close()
    assert not bed.bugs


def fill(monkeypatch, *hosts):
    real, full = shutil.disk_usage, {host.folder for host in hosts}
    usage = SimpleNamespace(free=len(DATA))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage if path in full else real(path))


def on_reads(monkeypatch, action):
    real = server.ValueServer._read

    def read(self, path, request):
        action(self, request)
        return real(self, path, request)

    monkeypatch.setattr(server.ValueServer, "_read", read)


def test_a_persisted_file_is_whole_and_private_on_a_second_node_and_on_a_reader(bed):
    a, b = bed.start("ab")
    file = a.write("a-1")
    assert a.persist(file) == {}
    for path in b.folder / file.name, bed.files.fetch(file):
        assert path.read_bytes() == DATA
        assert os.listdir(path.parent) == [file.name]
        modes = [stat.S_IMODE(one.stat().st_mode) for one in (path, *path.parents[:2])]
        assert modes == [0o600, 0o700, 0o700]


def test_a_clients_file_goes_to_two_nodes_and_is_repaired(bed):
    bed.start("abc")
    bed.files.persist(file := bed.client.write("client-1"))
    lost, _ = bed.holders(file)
    bed.nodes[lost].values.close()
    bed.install(rest := sorted(set("abc") - {lost}))
    assert [(bed.nodes[n].folder / file.name).read_bytes() for n in rest] == [DATA, DATA]


def test_a_file_that_a_worker_is_still_writing_is_not_copied(bed):
    a, b, _ = bed.start("abc")
    a.write("a-1")
    bed.install("ab")
    assert b.names == []


def test_readers_on_one_host_fetch_a_file_once(bed, monkeypatch):
    [a], offsets = bed.start("a"), []
    on_reads(monkeypatch, lambda _, request: offsets.append(request.offset))
    file = a.write("a-1")
    with ThreadPoolExecutor(4) as threads:
        read = threads.map(lambda _: JobFiles(bed, JOB).fetch(file).read_bytes(), range(4))
        assert list(read) == [DATA] * 4
    assert offsets == list(range(0, len(DATA), m.BLOCK_BYTES))
    assert bed.client.names == [file.name]


def test_a_fetch_goes_on_from_another_node_when_its_source_dies(bed, monkeypatch):
    a, _ = bed.start("ab")
    a.persist(file := a.write("a-1"))
    reads, seen = [], []

    def die_at_the_third(source, request):
        reads.append(request.offset)
        if len(reads) == 3:
            seen.extend(bed.client.names)
            source.close()
            bed.view = view(2, *(one for one in bed.view.members if one.name != source._node))

    on_reads(monkeypatch, die_at_the_third)
    assert bed.files.fetch(file).read_bytes() == DATA
    assert reads.count(0) == 1
    assert seen == [".a-1"]


def test_a_fetch_takes_over_what_a_killed_reader_has_left(bed):
    [a] = bed.start("a")
    bed.client.write(".a-1", DATA[:1000])
    assert bed.files.fetch(a.write("a-1")).read_bytes() == DATA


def test_a_file_that_no_node_has_is_no_longer_stored(bed):
    bed.start("ab")
    with pytest.raises(LookupError, match="no longer stored"):
        bed.files.fetch(ValueFile("a-1", 5))
    assert bed.client.names == []


def test_a_member_that_never_answers_ends_a_fetch_and_a_copy(bed, monkeypatch):
    a, b = bed.start("ab", patience_s=0.2)
    bed.patience_s = 0
    monkeypatch.setattr(remote_values, "SILENCE_S", 0.2)
    b.values.close()
    with pytest.raises(ClusterError, match=r"out of reach on .*b on host-b"):
        bed.files.fetch(ValueFile("b-1", 5))
    assert (
        "b on host-b could not take a copy: it has not answered" in a.persist(a.write("a-1"))["a-1"]
    )


def test_full_disks_give_errors_and_are_left_as_they_were(bed, monkeypatch):
    a, b = bed.start("ab")
    fill(monkeypatch, b, bed.client)
    cause = "b on host-b could not take a copy: No space left on device"
    file = a.write("a-1")
    assert a.persist(file) == {file.name: cause}
    with pytest.raises(OSError, match="No space left") as raised:
        bed.files.fetch(file)
    assert raised.value.errno == errno.ENOSPC
    assert b.names == bed.client.names == []
    with pytest.raises(OSError, match=cause):
        bed.files.persist(bed.client.write("client-1"))


def test_removal_reaches_every_copy_and_late_ones(bed):
    a, b, c = nodes = bed.start("abc")
    bed.install("ab")
    a.persist(one := a.write("a-1"))
    a.persist(two := a.write("a-2"))
    bed.install("abc")
    c.write(one.name)  # As if a worker there had fetched it.
    bed.files.fetch(one)
    bed.files.remove([one])
    until(lambda: not bed.holders(one))
    assert bed.client.names == []
    assert a.names == b.names == [two.name]

    bed.install("bc")  # So `a` misses the job's close, and comes back with its file.
    bed.files.remove_all()
    bed.nodes["a"].values.follow(view(bed.view.number, "c"))
    a.write("b-1")
    bed.install("abc")
    until(lambda: not a.names)
    a.persist(a.write("a-3"))
    until(lambda: not any(node.names for node in nodes))


def test_a_transfer_resumes_after_a_block_is_lost(bed, monkeypatch):
    a, b = bed.start("ab")
    real, count = transfers._Exchange.send, iter(range(1, 1000))

    def lose_the_third(self, request, data=b""):
        if next(count) != 3:
            real(self, request, data)

    monkeypatch.setattr(transfers._Exchange, "send", lose_the_third)
    file = a.write("a-1")
    assert a.persist(file) == {}
    count = iter(range(1, 1000))
    assert bed.files.fetch(file).read_bytes() == (b.folder / file.name).read_bytes() == DATA


def test_transfers_beyond_the_limit_wait_their_turn(bed, monkeypatch):
    [a], most = bed.start("a"), []
    monkeypatch.setattr(server, "TRANSFERS_AT_ONCE", 2)
    on_reads(monkeypatch, lambda source, _: most.append(len(source._transfers) + 1))
    files, together = [a.write(f"a-{number}") for number in range(5)], threading.Barrier(5)
    with ThreadPoolExecutor(5) as threads:
        paths = threads.map(lambda file: (together.wait(), bed.files.fetch(file))[1], files)
        assert [path.read_bytes() for path in paths] == [DATA] * 5
    assert max(most) <= 2


def test_the_end_of_a_file_of_a_hundred_gigabytes_is_served(bed):
    [a] = bed.start("a")
    file = ValueFile(a.write("a-1").name, 100 << 30)
    os.truncate(a.folder / file.name, file.size - 3)
    with (a.folder / file.name).open("ab") as sparse:
        sparse.write(b"end")
    bed.client.write(".a-1", b"")
    os.truncate(bed.client.folder / ".a-1", file.size - 3)
    with bed.files.fetch(file).open("rb") as copy:
        copy.seek(file.size - 4)
        assert copy.read() == b"\0end"
    bed.files.remove_all()


def test_a_caller_with_another_key_is_refused(bed):
    [a] = bed.start("a")
    sockets = CurveSockets(KEY, m.MAX_FRAME_BYTES, 10)
    stranger, other = sockets.dealer(), Key.generate()
    stranger.curve_secretkey, stranger.curve_publickey = other.secret, other.public
    ends = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED
    monitor = stranger.get_monitor_socket(ends)
    stranger.connect(a.values.address)
    try:
        assert monitor.poll(PATIENCE_S * 1000)
        assert int.from_bytes(monitor.recv()[:2], "little") == zmq.EVENT_HANDSHAKE_FAILED_AUTH
    finally:
        sockets.context.destroy(linger=0)


def test_malformed_requests_and_names_outside_the_folder_are_ignored(bed):
    [a] = bed.start("a")
    a.write("a-1", b"x")
    sockets = CurveSockets(KEY, m.MAX_FRAME_BYTES, 10)
    (caller := sockets.dealer()).connect(a.values.address)
    caller.send(b"one frame")
    for request in ["read", JOB, ["../../key", 41], 0], 5, ["read", JOB, ["a-1", 1], 0]:
        caller.send_multipart([msgpack.encode(request), b""])
    try:
        assert caller.poll(PATIENCE_S * 1000)
        assert caller.recv_multipart() == [msgpack.encode(m.Reached(1)), b"x"]
    finally:
        sockets.context.destroy(linger=0)


def test_time_for_which_the_caller_was_suspended_is_not_the_servers_silence(monkeypatch):
    times, seen = iter([0, 1, 2, 600, 601]), []
    monkeypatch.setattr(transfers, "time", SimpleNamespace(monotonic=lambda: next(times)))
    silence = transfers._Silence(seen.append)
    for _ in range(4):
        silence.check()
    assert seen == [1, 2, 0, 1]


@pytest.mark.parametrize("is_durable", [False, True])
def test_every_copy_of_a_durable_file_is_synced_with_its_name(bed, monkeypatch, is_durable):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    hosts = [bed.client, *bed.start(["n0", "n1"])]
    pushed, fetched = (
        ValueFile(bed.client.write(f"client-{n}").name, len(DATA), is_durable) for n in (1, 2)
    )
    bed.files.persist(pushed)
    paths = [path for host in hosts for path in (host.folder / pushed.name, host.folder)]
    assert {path.stat().st_ino in synced for path in paths} == {is_durable}

    bed.files.persist(fetched)
    (bed.client.folder / fetched.name).unlink()
    synced.clear()
    assert (bed.files.fetch(fetched).stat().st_ino in synced) == is_durable
