"""A start that is given the last epoch's stores, most of them unread."""

import shutil
from random import Random

import pytest
from msgspec import msgpack

from matrix.cluster.bootstrap import new_epoch as module
from matrix.cluster.bootstrap.new_epoch import begin_epoch
from matrix.cluster.directory import Directory
from matrix.cluster.recovery import takeover
from matrix.cluster.recovery.snapshot import Snapshot
from matrix.home import keys
from matrix.model.command import Command
from matrix.model.errors import ClusterError
from matrix.model.job import JobSpec
from matrix.model.records import Job, Layout, ScriptRun
from matrix.model.requests import CATALOGUE, SERVICE, home_of
from matrix.model.settings import ClusterSettings
from novht import Store, StoreError
from tests.novht.conftest import engine  # noqa: F401
from tests.novht.support import zero
from zht import disk
from zht.view import Member

pytestmark = pytest.mark.usefixtures("engine")

PARTITIONS = 8
FAR = 5
"""A partition whose turn to be read does not come at the second start, nor at the third."""
OUTPUT = Random(1).randbytes(50_000)


class Table:
    """A stopped cluster of two nodes, which both have every partition."""

    def __init__(self, path):
        self.directory = Directory(path, keeps_reserve=False)
        self.start()

    def start(self, nodes=2):
        last, settings = self.directory.newest(), ClusterSettings(is_temporary=True)
        with begin_epoch(self.directory, last, {}, nodes, settings) as new:
            new.inherit(dict.fromkeys(new.names, "host"))
            new.complete([Member(name, 1, "", "host") for name in new.names])
        return new

    def store(self, name):
        return self.directory.bootstrapped().store(name)

    def put(self, partition, items, names=("n0", "n1"), sequence=1):
        changes = [(bytes([SERVICE]) + key, value) for key, value in items.items()]
        for name in names:
            with Store(self.store(name)) as store, store.batch() as batch:
                for key, value in disk.batch_writes(partition, 7, sequence, changes):
                    batch.put(key, value)

    def add_job(self, job, more=None, **fields):
        record = Job(id=job, spec=JobSpec(command=Command(()), directory=b"/"), **fields)
        items = {keys.record(job): record, keys.layout(job): Layout([], [])}
        items = {key: msgpack.encode(value) for key, value in items.items()}
        self.put(home_of(job, 0, PARTITIONS), items | (more or {}))
        self.put(CATALOGUE, {keys.LAST_ID: msgpack.encode(job)})

    def copies(self, partition, key, names=("n0", "n1")):
        found = []
        for name in names:
            with Store.snapshot(self.store(name)) as store:
                found.append(store.get(disk.service_prefix(partition, SERVICE) + key))
        return found

    def damage(self, name):
        with Store(self.store(name)) as store:
            store.compact()
        part = OUTPUT[25_000:25_050]
        [file] = [one for one in self.store(name).iterdir() if part in one.read_bytes()]
        zero(file, file.read_bytes().index(part), len(part))


@pytest.fixture
def table(tmp_path, engine, monkeypatch):  # noqa: F811
    """Each start reads one partition that has something in it."""
    monkeypatch.setattr(module, "PARTITIONS", PARTITIONS)
    monkeypatch.setattr(takeover, "SCRUB_BYTES", 1)
    table = Table(tmp_path / "c")
    for partition in range(PARTITIONS):
        table.put(partition, {keys.HISTORY: b""})
    table.add_job(1, chunks=1, submitted=0)
    # Its neighbours keep it out of the blocks that every start reads.
    batches = bytes(9000), OUTPUT, bytes(9000), b""
    table.put(FAR, {keys.results(1, 4, number): one for number, one in enumerate(batches)})
    return table


@pytest.fixture
def no_seeding(monkeypatch):
    monkeypatch.delattr(module.NewEpoch, "_seed")


def test_a_store_keeps_its_records_and_nothing_of_its_last_life(table, no_seeding):
    table.add_job(2, {keys.active_job(2): b""}, chunks=1, submitted=0)
    once_only, not_held = disk.service_prefix(FAR, 0), disk.service_prefix(PARTITIONS, SERVICE)
    with Store(table.store("n0")) as store:
        records = {key: value for key, value in store.scan() if key[5:7] == b"d%c" % SERVICE}
        for key in (disk.IDENTITY, disk.VIEW, disk.VOTE, once_only + b"x", not_held + b"x"):
            store.put(key, b"old")
    new = table.start()
    assert (new.unfinished, new.epoch.settings().paused_below) == ([2], 3)
    with Store(table.store("n0")) as store:
        assert dict(store.scan()) == records


@pytest.mark.parametrize("ahead", ["n0", "n1"])
def test_copies_that_stopped_after_different_batches_are_made_equal(table, no_seeding, ahead):
    table.put(FAR, {keys.state(1, 4): b"last"}, [ahead], sequence=2)
    table.start()
    assert table.copies(FAR, keys.state(1, 4)) == [b"last", b"last"]


def test_the_blobs_of_a_job_that_was_cut_short_go_at_once(table, no_seeding):
    table.add_job(2, {keys.active_job(2): b""}, chunks=0, submitted=0, open_in_epoch=1)
    table.put(FAR, {keys.blob(2, b"segment"): bytes(2 << 20)})
    table.start()
    assert table.copies(FAR, keys.blob(2, b"segment")) == [None, None]
    assert sum(file.stat().st_size for file in table.store("n0").iterdir()) < 1 << 20


@pytest.mark.parametrize("nodes", [2, 3], ids=["cloned", "seeded"])
def test_only_a_durable_job_keeps_its_blobs_and_value_files(table, nodes, monkeypatch):
    monkeypatch.setattr(takeover, "SCRUB_BYTES", 1 << 30)
    for job, run in (2, None), (3, ScriptRun(1, "sweep.py", "host", (1, 1))):
        table.add_job(job, chunks=0, submitted=0, open_in_epoch=1, run=run)
    for job in 2, 3, 4:
        table.put(FAR, {keys.blob(job, b"segment"): b"kept"})
        table.directory.values(job).mkdir(parents=True)
    with Snapshot(table.start(nodes).epoch) as snapshot:
        blobs = [snapshot.get(FAR, keys.blob(job, b"segment")) for job in (2, 3, 4)]
    assert (blobs, table.directory.jobs_with_values()) == ([None, b"kept", None], {3})


def test_value_files_stay_while_their_jobs_record_cannot_be_read(table):
    table.directory.values(1).mkdir(parents=True)
    for name in "n0", "n1":
        shutil.rmtree(table.store(name))
    with pytest.raises(ClusterError, match="every copy"):
        table.start()
    assert table.directory.jobs_with_values() == {1}


def test_other_garbage_goes_when_its_partitions_turn_comes(table, no_seeding):
    table.put(FAR, {keys.inputs(9, 0): b"never committed"})
    table.start()
    assert table.copies(FAR, keys.inputs(9, 0)) == [b"never committed"] * 2
    for _ in range(PARTITIONS - 1):
        table.start()
    assert table.copies(FAR, keys.inputs(9, 0)) == [None, None]
    assert table.copies(FAR, keys.results(1, 4, 1)) == [OUTPUT, OUTPUT]


@pytest.mark.parametrize("found", ["by a node", "in its turn", "as the other copy is given up"])
def test_damage_that_was_taken_over_unread_is_healed_from_the_other_copy(table, found):
    table.damage("n0")
    table.start()
    with pytest.raises(StoreError):
        table.copies(FAR, keys.results(1, 4, 1), ["n0"])
    if found == "by a node":
        with Store(table.store("n0")) as store, pytest.raises(StoreError):
            list(store.scan())
    for _ in range(PARTITIONS if found == "in its turn" else 1):
        table.start(nodes=1 if "given up" in found else 2)
    assert table.copies(FAR, keys.results(1, 4, 1), ["n0"]) == [OUTPUT]


@pytest.mark.parametrize("lost", ["n0", "n1"])
def test_a_missing_store_is_made_again(table, lost):
    shutil.rmtree(table.store(lost))
    table.start()
    assert table.copies(FAR, keys.results(1, 4, 1)) == [OUTPUT, OUTPUT]


def test_a_start_that_fails_after_it_has_the_stores_leaves_the_last_ones_as_they_were(table):
    last = table.directory.newest()
    before = {file: file.read_bytes() for file in last.path.glob("n?/*")}
    with (
        pytest.raises(ClusterError, match="no daemon"),
        begin_epoch(table.directory, last, {}, 2, ClusterSettings()) as new,
    ):
        new.inherit(dict.fromkeys(new.names, "host"))
        with Store(new.epoch.store("n0")) as store:
            with store.batch() as batch:
                batch.clear(b"")
            store.compact()
        raise ClusterError("no daemon")
    assert {file: file.read_bytes() for file in last.path.glob("n?/*")} == before
    assert not new.epoch.store("n0").exists()
    with Snapshot(table.start().epoch) as snapshot:
        assert snapshot.get(FAR, keys.results(1, 4, 1)) == OUTPUT
