"""When a client takes its cluster for stuck, from heartbeats alone and in virtual time."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from matrix.cluster import diagnosis, liveness
from matrix.cluster.diagnosis import Diagnosis, SharedDiagnosis, Stopped
from matrix.daemon.epoch import Epoch
from matrix.daemon.heartbeat import Heartbeat
from matrix.model.errors import ClusterError
from matrix.model.settings import ClusterSettings
from tests.client.views import failed_over, view_of, without

PATIENCE_S = 30
THREE = view_of(3)
REMOTE = Heartbeat("far", "another machine", 1, 1)


class Bed:
    def __init__(self, path):
        path.mkdir(parents=True)
        self.epoch, self.now = Epoch(path), 0
        self.epoch.save_settings(ClusterSettings())
        self.diagnosis = SharedDiagnosis(self.epoch, PATIENCE_S)

    def wait(self, seconds, view, beating=(), *, is_silent=False):
        for _ in range(seconds):
            self.now += 1
            for name in beating:
                self.epoch.save_heartbeat(name, replace(REMOTE, host=name, count=self.now))
            self.diagnosis.check(view, is_silent=is_silent)


@pytest.fixture
def bed(tmp_path, monkeypatch):
    for module in (diagnosis, liveness):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    clock = SimpleNamespace(now=0)
    clock = Bed(tmp_path / "epochs" / "1")
    return clock


def test_without_a_shared_directory_the_loss_of_a_majority_is_final(bed):
    bed.diagnosis = Diagnosis(bed.epoch, PATIENCE_S)
    with pytest.raises(ClusterError, match=r"without n0,n1 \(h\) it has no majority of its 3"):
        bed.wait(8, THREE, ["n2"])


def test_survivors_get_their_time_again_for_each_step_but_no_more(bed):
    bed.wait(PATIENCE_S - 1, THREE, ["n2"])
    bed.wait(PATIENCE_S - 1, failover := failed_over(THREE, "n2"), ["n2"])
    bed.diagnosis.on_progress()
    bed.wait(PATIENCE_S - 1, failover, ["n2"])
    with pytest.raises(ClusterError, match=r"only copies .* has not recovered in 30"):
        bed.wait(2, failover, ["n2"])


def test_members_on_other_hosts_have_stopped_once_they_neither_beat_nor_answer(bed):
    bed.wait(1, THREE, THREE.by_name)
    bed.wait(PATIENCE_S - 1, THREE)
    bed.diagnosis.forget()
    with pytest.raises(Stopped, match=r"n0,n1,n2 \(h\) gave no sign of life"):
        bed.wait(PATIENCE_S - 1, THREE, is_silent=True)


def test_an_evicted_node_gets_time_to_fail_over_and_is_named_if_it_does_not(bed):
    view = without(THREE, "n2")
    bed.wait(1, view, THREE.by_name)
    bed.wait(PATIENCE_S, view, ["n2"], is_silent=True)
    with pytest.raises(ClusterError, match=r"no member is alive, and n2 \(h\) cannot") as raised:
        bed.wait(PATIENCE_S, view, ["n2"], is_silent=True)
    assert not isinstance(raised.value, Stopped)  # A reader would open the same cluster again.


def test_under_a_policy_nobody_is_told_to_start_nodes_on_the_login_node(bed, tmp_path):
    with pytest.raises(Stopped, match="`matrix up`"):
        bed.wait(1, THREE)
    (tmp_path / "policies").mkdir()
    (tmp_path / "policies" / "slurm").touch()
    with pytest.raises(Stopped, match="`matrix wait JOB` has the policy continue"):
        bed.wait(1, THREE)
