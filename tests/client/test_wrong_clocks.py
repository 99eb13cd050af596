"""What a client makes of its own wrong clock, and of results that the first release mistimed."""

import json
import time

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from matrix.cli.commands.report import report_command
from matrix.cli.commands.story import story_command
from matrix.cli.commands.tasks import tasks_command
from matrix.client import access
from matrix.client.control import cancel
from matrix.client.history import samples
from matrix.client.history.samples import History
from matrix.client.query.follow import await_end
from matrix.client.query.reader import JobReader
from matrix.client.query.time_left import TimeLeft
from matrix.client.submit.submission import submit
from matrix.cluster.directory import Directory
from matrix.formats.chunking import chunk_indexes
from matrix.model.command import Command
from matrix.model.estimate import Estimate
from matrix.model.job import Chunk, JobSpec
from matrix.model.node_requests import GetStatus
from matrix.model.requests import CATALOGUE, PutHistory
from matrix.planning.prediction import Sample
from tests.conftest import until

HOUR = 3600
# Three tasks of 10 s, one after another. The clock is set back an hour in the second.
TIMES = [(1, 11), (11, 21 - HOUR), (21 - HOUR, 31 - HOUR)]


@pytest.fixture
def session(cluster):
    with access.require(Directory(cluster.dir)) as session:
        yield session


def test_the_time_left_does_not_depend_on_the_clients_clock(session, monkeypatch):
    spec = JobSpec(command=Command((b"sleep", b"600")), directory=b"/")
    reader = submit(session, spec, [Chunk([(1, 2, 1)], estimates=[Estimate(1, 9000)])])
    try:
        until(lambda: any(one.running for one in session.ask_nodes(GetStatus()).values()))
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9 + 2 * HOUR)
        assert TimeLeft(session, reader).left_s(1) == pytest.approx(9000, rel=0.02)
    finally:
        cancel(session, reader)


@pytest.fixture
def mistimed(session, monkeypatch):
    """A finished job whose results are read with `TIMES`."""
    spec = JobSpec(command=Command((b"true",)), directory=b"/")
    await_end(session, reader := submit(session, spec, chunk_indexes([range(3)])))
    batches = JobReader.batches

    def mistime(result):
        started, ended = (reader.job.submitted + each for each in TIMES[result.offset])
        return replace(result, outcome=replace(result.outcome, started=started, ended=ended))

    monkeypatch.setattr(
        JobReader, "batches", lambda *read: [list(map(mistime, one)) for one in batches(*read)]
    )
    return reader


@pytest.fixture
def shown(cluster, mistimed, capfd):
    def run(command, *arguments):
        words = ["--dir", str(cluster.dir), "--json", str(mistimed.id), *arguments]
        command.main(words, standalone_mode=False)
        return [json.loads(line) for line in capfd.readouterr().out.splitlines()]

    return run


def test_a_task_that_ended_before_it_started_took_an_unknown_time(shown):
    assert [task["seconds"] for task in shown(tasks_command)] == [10, None, 10]
    assert shown(story_command, "1")[-1]["event"] == "attempt 1 succeeded after an unknown time"
    assert shown(story_command, "2")[0]["event"].endswith("submitted")


def test_a_report_closes_the_gap_that_the_clock_made_and_says_so(shown):
    [report] = shown(report_command)
    assert (report["seconds"], report["task_seconds"]["minimum"]) == (20, 10)
    assert "leave out 1 task during which a clock was set back" in report["notes"][0]
    assert "is a guess" in report["notes"][1]


def test_history_neither_takes_nor_recalls_such_a_task(session, mistimed):
    [taken] = History(session, may_write=False).sample_job(mistimed).values()
    assert [sample.seconds for sample in taken] == [10, 10]
    stored = msgpack.encode([Sample(0.0, {}), Sample(10.0, {})])
    session.call(CATALOGUE, PutHistory(samples._hash(b"kind") + bytes(4), stored))
    assert [sample.seconds for sample in History(session).recall(b"kind").samples] == [10]
