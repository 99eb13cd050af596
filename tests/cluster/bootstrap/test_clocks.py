"""How a new epoch's time is chosen, and how each host is set to it. The boot clock is virtual."""

from types import SimpleNamespace

import pytest

from matrix.cluster.bootstrap.clocks import HostClock, boot_times, choose_clock
from matrix.daemon import clock as clock_module
from matrix.daemon.clock import ClusterClock
from matrix.daemon.epoch import STARTER, Epoch
from matrix.daemon.heartbeat import Heartbeat

HOUR = 3600
OUR_BOOT_TIME, ITS_BOOT_TIME = 1_000_000, 400_000


@pytest.fixture(autouse=True)
def here(monkeypatch):
    here = SimpleNamespace(up_s=500, time=lambda: OUR_BOOT_TIME + here.up_s)
    monkeypatch.setattr(clock_module, "now", lambda: here.up_s)
    monkeypatch.setattr(clock_module, "time", here)
    return here


def found_for(here, error_s, trips, lead_s=0):
    """The error of the boot time that a host gets, and what is said. `trips`: there and back."""
    trips, said = iter(trips), []

    def read():
        there_s, back_s = next(trips)
        here.up_s += there_s + back_s
        return here.time() - back_s - ITS_BOOT_TIME

    hosts = {"n0": HostClock("far", ITS_BOOT_TIME + error_s, read)}
    boot_time = boot_times(ClusterClock(OUR_BOOT_TIME + lead_s), hosts, said.append)["n0"]
    return boot_time - ITS_BOOT_TIME, said


@pytest.mark.parametrize("lead_s", [0, HOUR])
@pytest.mark.parametrize("trip", [(60, 0), (0, 60)])
def test_a_host_whose_clock_agrees_stays_exact_however_slow_its_answers(here, trip, lead_s):
    assert found_for(here, 0, [trip] * 5, lead_s) == (lead_s, [])


@pytest.mark.parametrize(("hours", "words"), [(3, "3h00m ahead"), (-3, "3h00m behind")])
def test_a_wrong_clock_is_corrected_to_within_the_quickest_trip(here, hours, words):
    trips = [(9, 9), (0.001, 5), (5, 0.001), (9, 9), (9, 9)]
    error_s, [said] = found_for(here, hours * HOUR, trips)
    assert abs(error_s) < 0.002
    assert f"far is {words}" in said


def test_a_small_error_is_corrected_in_silence(here):
    assert found_for(here, 2, [(0, 0)] * 5) == (0, [])


def test_a_host_that_cannot_be_read_keeps_its_clock_and_is_named():
    def read():
        raise TimeoutError

    said = []
    hosts = {"n0": HostClock("far", ITS_BOOT_TIME, read)}
    assert boot_times(ClusterClock(OUR_BOOT_TIME), hosts, said.append) == {"n0": ITS_BOOT_TIME}
    assert "cannot read the clock of far" in said[0]


@pytest.mark.parametrize(
    ("ahead_s", "has_stopped", "lead_s", "words"),
    [
        (-1, False, 0, None),
        (1, True, 1, None),
        (HOUR, True, HOUR, "go on from that"),
        (HOUR, False, HOUR + 5, "go on from that"),
        (1000 * HOUR, True, 0, "out of order"),
    ],
)
def test_an_epoch_does_not_begin_before_the_last_ended_unless_that_date_is_absurd(
    here, tmp_path, ahead_s, has_stopped, lead_s, words
):
    last, said = Epoch(tmp_path), []
    last.save_heartbeat(STARTER, Heartbeat("a", "a", 1, 1))
    ended = here.time() + ahead_s
    last.save_heartbeat("n0", Heartbeat("a", "a", 1, 1, has_stopped=has_stopped, time=ended))
    assert choose_clock(last, said.append).boot_time == OUR_BOOT_TIME + lead_s
    assert [words in one for one in said] == ([True] if words else [])
