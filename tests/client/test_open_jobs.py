"""What the commands make of a job to which a client appends chunks."""

import os
import time

import pytest

from matrix.client import access
from matrix.client.query.follow import follow
from matrix.client.query.reader import JobReader
from matrix.cluster.directory import Directory
from matrix.cluster.recovery.carryover import Carryover
from matrix.cluster.recovery.snapshot import MissingPartition, Snapshot
from matrix.home import keys
from matrix.model import requests as r
from matrix.model.command import Command
from matrix.model.errors import ClusterError
from matrix.model.job import Chunk, JobSpec, Parent, Python
from matrix.model.pattern import Pattern, Placeholder
from matrix.model.records import ChunkState, Job, Layout, Summary
from matrix.model.states import StateCode

ECHO = Command((b"/bin/echo", Pattern((Placeholder(1),))))


def open_job(session, spec):
    job = Job(
        id=session.call(r.CATALOGUE, r.NewJob(None)),
        spec=spec,
        chunks=0,
        submitted=time.time(),
        has_parents=True,
        open_in_epoch=session.epoch.number,
    )
    session.call(session.home_of(job.id), r.Commit(job, Layout([], [])))
    return JobReader(session, job)


def append(session, reader, number, *values, **fields):
    chunk = Chunk([(number + 1, number + 2, 1)], [list(values)], **fields)
    session.call(session.home_of(reader.id, number), r.Append(reader.id, number, chunk))


@pytest.mark.slow
def test_its_output_keeps_its_order_across_gaps_and_resume_ignores_it(cluster):
    with access.require(Directory(cluster.dir)) as session:
        reader = open_job(session, JobSpec(command=ECHO, directory=os.fsencode(cluster.cwd)))
        append(session, reader, 3, b"late")
        progress = follow(session, reader, "in-order")
        for summary, tasks in progress:
            assert list(tasks) == []
            if summary.succeeded:
                break
        append(session, reader, 0, b"early")
        session.call(session.home_of(reader.id), r.Close(reader.id, 2))
        assert [task.index for _, tasks in progress for task in tasks] == [1, 4]
    assert cluster("logs", reader.id, 4).stdout == "late\n"
    assert cluster("run", "--resume", "/bin/echo", ":::", "late").stdout == "late\n"
    cluster("forget", reader.id)
    cluster("status", reader.id, status=2)


@pytest.mark.slow
def test_a_call_shows_its_functions_name_and_never_its_payload(cluster):
    spec = JobSpec(
        command=Command((Pattern((Placeholder(1),)),)),
        directory=b"/",
        python=Python(b"/bin/false", b""),
    )
    with access.require(Directory(cluster.dir)) as session:
        reader = open_job(session, spec)
        append(session, reader, 0, b"simulate", b"PAYLOAD", parents={0: [Parent(1, 0)]})
        [row] = cluster.until(lambda: cluster.json("tasks", reader.id))
        assert (row["name"], row["command"], row["state"]) == ("simulate", "simulate", "waiting")
        assert "PAYLOAD" not in str(row)
        assert "1 task cancelled" in cluster("cancel", reader.id).stderr


class Without:
    """A snapshot that lacks some partitions."""

    def __init__(self, snapshot, missing):
        self.partitions, self.problems, self.get = snapshot.partitions, {}, snapshot.get
        self._snapshot, self._missing = snapshot, missing

    def scan(self, partition, prefix):
        if partition in self._missing:
            raise MissingPartition
        return self._snapshot.scan(partition, prefix)


@pytest.mark.slow
def test_a_restart_drops_its_blobs_and_counts_its_lost_chunks_as_failed(matrix):
    matrix("up")
    directory = Directory(matrix.dir)
    with access.require(directory) as session:
        reader = open_job(session, JobSpec(command=ECHO, directory=b"/"))
        job, home, lost = reader.id, session.home_of(reader.id), session.home_of(reader.id, 1)
        session.call(home, r.PutBlob(job, b"segment", b"data"))
        append(session, reader, 0, b"kept")
        append(session, reader, 1, b"lost")
        session.call(home, r.Close(job, 3))  # The third never gets to send its counts.
        matrix.until(lambda: reader.summary().succeeded == 2)
    matrix("down")
    with Snapshot(directory.bootstrapped()) as snapshot:
        assert snapshot.get(home, keys.blob(job, b"segment")) == b"data"
        carryover = Carryover(Without(snapshot, {lost}))
        with pytest.raises(ClusterError, match=f"lost some of their tasks: {job}"):
            carryover.refuse_loss()
        kept = carryover.items(home)
        assert keys.blob(job, b"segment") not in kept
        assert keys.load(kept, keys.summary(job), Summary).total == 2
        state = keys.load(carryover.items(lost), keys.state(job, 1), ChunkState)
        assert (list(state.codes), state.first) == ([StateCode.NODE_LOST], 2)
