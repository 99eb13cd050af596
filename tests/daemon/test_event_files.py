import logging

import pytest

from matrix.daemon import event_files
from matrix.daemon.event_files import EventWriter, read_logs
from matrix.model.events import EventsDropped, Killed, Started, Stopping


def write(directory, *batches):
    writer = EventWriter(directory, 1, "n0", "c07")
    for events in batches:
        writer.add(events)
        writer._write()
    writer.close()


def test_a_node_keeps_two_segments_and_a_reader_knows_that_the_rest_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "SEGMENT_BYTES", 1)
    events = [Started(float(n), 1, n, 1, ("n0",)) for n in range(5)]
    write(tmp_path, *([event] for event in events))
    [log] = read_logs(tmp_path, since=0)
    assert (log.host, log.events, log.is_whole) == ("c07", events[-2:], False)


def test_events_that_pile_up_are_dropped_and_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "MAX_SIZE", 2)
    events = [Started(float(n), 1, n, 1, ("n0",)) for n in range(6)]
    write(tmp_path, events[:5], events[5:])
    [log] = read_logs(tmp_path, since=0)
    assert log.events == [EventsDropped(3, count=3), *events[3:]]


def test_kills_are_logged_together_by_job_and_reason_at_the_time_of_the_first(tmp_path, caplog):
    caplog.set_level(logging.INFO, "matrix")
    kills = [Killed(20.0 + n, 7, n, 1, "stop") for n in range(12)]
    write(tmp_path, [Killed(5.0, 7, 99, 1, "memory"), Stopping(10.0, "signal"), *kills])
    assert [(record.created, record.getMessage()) for record in caplog.records] == [
        (5, "n0 killed 1 task of job 7 (99): more memory used than asked for"),
        (10, "n0 is stopping, because it got a signal"),
        (
            20,
            "n0 killed 12 tasks of job 7 (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ...): the node is stopping",
        ),
    ]


@pytest.mark.parametrize("obstacle", ["a deleted directory", "a full disk"])
def test_events_that_cannot_be_written_are_mentioned_once(tmp_path, caplog, obstacle):
    directory = tmp_path / "cluster"
    if obstacle == "a full disk":
        (directory / "events/1").mkdir(parents=True)
        (directory / "events/1/n0.0").symlink_to("/dev/full")
    write(directory, *[[Started(1.0, 1, 1, 1, ("n0",))]] * 3)
    assert ["cannot write events" in message for message in caplog.messages] == [True]
    assert directory.exists() == (obstacle == "a full disk")
