"""The files of nodes that have gone for good are deleted within their epoch."""

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from matrix.daemon.departed import DepartedSweeper
from matrix.daemon.epoch import Epoch
from matrix.daemon.heartbeat import Heartbeat
from matrix.model.resources import Amount
from matrix.model.settings import ClusterSettings, NodeSettings, Pilot, Walltime
from zht.view import Departure, Member, View

ALIVE = Heartbeat.of_this_process()
KILLED = replace(ALIVE, born=0)
ELSEWHERE = replace(ALIVE, machine="another")
STOPS_AT = 100


def member(name):
    pilot = Pilot(name=name, walltime=Walltime(STOPS_AT, STOPS_AT))
    return Member(
        name, 1, "", "host", msgpack.encode(NodeSettings(capacity=Amount({}), pilot=pilot))
    )


@pytest.fixture
def is_swept(tmp_path):
    """Whether node n1, with this heartbeat, loses its files in sweeps at these times."""

    def sweep(heartbeat, *times, members=("n0",), copy="n0"):
        epoch, lost = Epoch(tmp_path), (Departure(member("n1"), lost=True),)
        epoch.publish(View(1, tuple(map(member, members)), ((copy,),), ((),), 2, lost))
        epoch.store("n1").mkdir()
        (epoch.store("n1") / "records").touch()
        epoch.log("n1").touch()
        epoch.save_heartbeat("n1", heartbeat)
        sweeper = DepartedSweeper(epoch, ClusterSettings())
        for time in times:
            sweeper.sweep(time)
        assert epoch.log("n1").exists()
        assert epoch.store("n1").exists() == (epoch.heartbeat("n1") is not None)
        return not epoch.store("n1").exists()

    return sweep


@pytest.mark.parametrize("heartbeat", [KILLED, replace(ELSEWHERE, has_stopped=True)])
def test_a_dead_node_loses_its_store_and_heartbeat(is_swept, heartbeat):
    assert is_swept(heartbeat, 1, 2)


def test_the_first_sweep_to_find_it_dead_leaves_them(is_swept):
    assert not is_swept(KILLED, 1)


@pytest.mark.parametrize("heartbeat", [ALIVE, ELSEWHERE])
def test_an_evicted_node_that_may_join_again_keeps_them(is_swept, heartbeat):
    assert not is_swept(heartbeat, 1, 2)


def test_one_on_another_host_is_dead_once_its_allocation_has_ended(is_swept):
    assert is_swept(ELSEWHERE, STOPS_AT + 1, STOPS_AT + 2)


@pytest.mark.parametrize("view", [{"copy": "n1"}, {"members": ("n0", "n1")}])
def test_a_store_that_the_view_names_stays(is_swept, view):
    assert not is_swept(KILLED, STOPS_AT + 1, STOPS_AT + 2, **view)
