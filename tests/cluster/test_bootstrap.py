import os

import pytest
from msgspec.structs import replace

from matrix.cluster.bootstrap import new_epoch as module
from matrix.cluster.bootstrap.new_epoch import Contended, found
from matrix.cluster.directory import Directory
from matrix.cluster.liveness import Vigil, living, stays_silent
from matrix.daemon.heartbeat import Beat
from matrix.model.settings import ClusterSettings
from zht.effects import Timing
from zht.view import Member

SETTINGS = ClusterSettings(lease_s=0.1)
MEMBERS = [Member("n0", 1, "", "host")]
FAR = Beat("far", "another machine", 1, 1)


@pytest.fixture
def directory(tmp_path):
    return Directory(tmp_path / "c")


@pytest.fixture
def first(directory):
    with found(directory, None, {}, 1, SETTINGS) as founding:
        complete(founding)
    module.Store(founding.epoch.store("n0")).close()
    return founding.epoch


def complete(founding):
    founding.inherit({"n0": "host"})
    founding.complete(MEMBERS)


def epochs(directory):
    return sorted(os.listdir(directory.path / "epochs"))


def test_failed_starts_do_not_pile_up_and_spare_the_table(directory, first):
    (directory.path / "epochs" / "draft-left").mkdir()
    for _ in range(3):
        with found(directory, directory.newest(), {}, 1, SETTINGS):
            pass
    assert epochs(directory) == ["1", "4"]
    assert directory.founded() == first
    with found(directory, directory.newest(), {}, 1, SETTINGS) as founding:
        complete(founding)
    assert epochs(directory) == ["5"]


@pytest.mark.parametrize("beat", [Beat.of_this_process(), replace(FAR, count=1)])
def test_an_epoch_that_shows_life_after_it_was_judged_dead_is_not_replaced(directory, first, beat):
    first.save_beat("n0", beat)
    with pytest.raises(Contended), found(directory, first, {"n0": FAR}, 1, SETTINGS):
        pass
    assert epochs(directory) == ["1"]


def test_a_starter_that_was_taken_for_dead_deletes_nothing(directory, first):
    with pytest.raises(Contended), found(directory, first, {}, 1, SETTINGS) as founding:
        directory.claim(founding.epoch)
        complete(founding)
    assert directory.founded() == first


def test_a_daemon_that_wakes_during_the_claim_is_given_a_whole_lease(directory, first, monkeypatch):
    first.save_beat("n0", FAR)
    waits = []

    def wake(seconds):
        waits.append(seconds)
        first.save_beat("n0", replace(FAR, count=1))

    monkeypatch.setattr(module.time, "sleep", wake)
    with found(directory, first, {"n0": FAR}, 1, SETTINGS):
        assert sum(waits) > Timing(SETTINGS.lease_s).silence_s


def test_another_host_is_dead_only_when_its_beat_stands_still(first):
    first.save_beat("n0", FAR)
    seen = living(first)
    assert seen == {"n0": FAR}
    assert stays_silent(first, seen)
    first.save_beat("n0", replace(FAR, count=1))
    assert not stays_silent(first, seen)


def test_a_vigil_drops_only_the_distant_and_silent(monkeypatch):
    clock = iter([0, 9, 11])
    vigil = Vigil(10)
    beats = {"near": Beat.of_this_process(), "silent": FAR}
    with monkeypatch.context() as patch:
        patch.setattr("matrix.cluster.liveness.time.monotonic", lambda: next(clock))
        looks = [vigil.not_silent(beats | {"busy": replace(FAR, count=n)}) for n in (1, 2, 3)]
    assert [sorted(look) for look in looks[1:]] == [["busy", "near", "silent"], ["busy", "near"]]
