"""Beginning an epoch, and judging whether the last one is dead."""

import errno
import os

import pytest
from msgspec.structs import replace

from matrix.cluster.bootstrap import new_epoch as module
from matrix.cluster.bootstrap.new_epoch import Contended, begin_epoch
from matrix.cluster.directory import Directory
from matrix.cluster.liveness import LivenessWatch, living, stays_silent
from matrix.cluster.space import DiskFull
from matrix.daemon.epoch import Epoch
from matrix.daemon.heartbeat import Heartbeat
from matrix.model.settings import ClusterSettings
from zht.effects import Timing
from zht.view import Member

SETTINGS = ClusterSettings(lease_s=0.1)
MEMBERS = [Member("n0", 1, "", "host")]
REMOTE = Heartbeat("far", "another machine", 1, 1)


@pytest.fixture
def directory(tmp_path):
    return Directory(tmp_path / "c")


@pytest.fixture
def first(directory):
    with begin_epoch(directory, None, {}, 1, SETTINGS) as new_epoch:
        complete(new_epoch)
    module.Store(new_epoch.epoch.store("n0")).close()
    return new_epoch.epoch


def complete(new_epoch):
    new_epoch.inherit({"n0": "host"})
    new_epoch.complete(MEMBERS)


def epochs(directory):
    return sorted(os.listdir(directory.path / "epochs"))


def test_failed_starts_do_not_pile_up_and_spare_the_table(directory, first):
    (directory.path / "epochs" / "draft-left").mkdir()
    for _ in range(3):
        with begin_epoch(directory, directory.newest(), {}, 1, SETTINGS):
            pass
    assert epochs(directory) == ["1", "4"]
    assert directory.bootstrapped() == first
    with begin_epoch(directory, directory.newest(), {}, 1, SETTINGS) as new_epoch:
        complete(new_epoch)
    assert epochs(directory) == ["5"]


@pytest.mark.parametrize("heartbeat", [Heartbeat.of_this_process(), replace(REMOTE, count=1)])
def test_an_epoch_that_shows_life_after_it_was_judged_dead_is_not_replaced(
    directory, first, heartbeat
):
    first.save_heartbeat("n0", heartbeat)
    with pytest.raises(Contended), begin_epoch(directory, first, {"n0": REMOTE}, 1, SETTINGS):
        pass
    assert epochs(directory) == ["1"]


def test_a_start_that_ran_out_of_space_is_over_though_its_process_lives_on(directory, monkeypatch):
    def no_space(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with pytest.raises(DiskFull, match="quota"), begin_epoch(directory, None, {}, 1, SETTINGS):
        monkeypatch.setattr(Epoch, "save_heartbeat", no_space)
        no_space()
    assert living(directory.newest()) == {}


def test_a_starter_that_was_taken_for_dead_deletes_nothing(directory, first):
    with pytest.raises(Contended), begin_epoch(directory, first, {}, 1, SETTINGS) as new_epoch:
        directory.create_epoch(new_epoch.epoch)
        complete(new_epoch)
    assert directory.bootstrapped() == first


def test_a_daemon_that_wakes_as_the_next_epoch_begins_is_given_a_whole_lease(
    directory, first, monkeypatch
):
    first.save_heartbeat("n0", REMOTE)
    waits = []

    def wake(seconds):
        waits.append(seconds)
        first.save_heartbeat("n0", replace(REMOTE, count=1))

    monkeypatch.setattr(module.time, "sleep", wake)
    with begin_epoch(directory, first, {"n0": REMOTE}, 1, SETTINGS):
        assert sum(waits) > Timing(SETTINGS.lease_s).silence_s


def test_another_host_is_dead_only_when_its_heartbeat_stands_still(first):
    first.save_heartbeat("n0", REMOTE)
    seen = living(first)
    assert seen == {"n0": REMOTE}
    assert stays_silent(first, seen)
    first.save_heartbeat("n0", replace(REMOTE, count=1))
    assert not stays_silent(first, seen)


def test_a_watch_drops_only_silent_processes_on_other_hosts(monkeypatch):
    clock = iter([0, 9, 11])
    watch = LivenessWatch(10)
    heartbeats = {"near": Heartbeat.of_this_process(), "silent": REMOTE}
    with monkeypatch.context() as patch:
        patch.setattr("matrix.cluster.liveness.time.monotonic", lambda: next(clock))
        looks = [
            watch.not_silent(heartbeats | {"busy": replace(REMOTE, count=n)}) for n in (1, 2, 3)
        ]
    assert [sorted(look) for look in looks[1:]] == [["busy", "near", "silent"], ["busy", "near"]]
