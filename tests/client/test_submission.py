"""A job is in the table whole, or leaves no trace."""

import pytest

from matrix.client import access
from matrix.client.query.follow import await_end
from matrix.client.query.jobs import find_job, job_names
from matrix.client.session import PendingAnswer
from matrix.client.submit.submission import submit
from matrix.cluster.directory import Directory
from matrix.formats.chunking import chunk_indexes, chunk_rows
from matrix.home import keys
from matrix.model.command import Command
from matrix.model.errors import InputError
from matrix.model.job import JobSpec
from matrix.model.requests import CATALOGUE, Forget
from zht.messages import MAX_BODY_BYTES

TRUE = Command((b"true",))


@pytest.fixture
def session(cluster):
    with access.require(Directory(cluster.dir)) as session:
        yield session


def stored(session):
    partitions = range(session.partitions)
    prefixes = [*((partition, keys.JOBS) for partition in partitions), (CATALOGUE, keys.OUTLINES)]
    return job_names(session), [key for one in prefixes for key, _ in session.scan(*one)]


@pytest.mark.parametrize("too_large", ["environment", "task"])
@pytest.mark.slow
def test_a_request_that_is_too_large_leaves_no_trace(session, too_large):
    huge = b"x" * MAX_BODY_BYTES
    environment = {b"HUGE": huge} if too_large == "environment" else {}
    rows = [[b"small"]] * 3000 + [[huge]] * 2 * (too_large == "task")
    spec = JobSpec(command=TRUE, directory=b"/", environment=environment)
    before = stored(session)
    with pytest.raises(InputError, match=str(MAX_BODY_BYTES)):
        submit(session, spec, chunk_rows(rows))
    assert stored(session) == before


def test_a_job_whose_commit_is_interrupted_is_cancelled(session, monkeypatch):
    def interrupt(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    spec = JobSpec(command=Command((b"sleep", b"600")), directory=b"/")
    with pytest.raises(KeyboardInterrupt):
        submit(
            session,
            spec,
            chunk_indexes([range(1, 4)]),
            lambda _: monkeypatch.setattr(PendingAnswer, "result", interrupt),
        )
    assert await_end(session, find_job(session, "last")).cancelled == 3


@pytest.mark.slow
def test_an_interrupted_forget_is_finished_by_repeating_it(cluster, session):
    cluster("run", "true")
    before = stored(session)
    cluster("run", "--quiet", "seq", 50_000)
    job = find_job(session, "last").id
    session.call(session.home_of(job), Forget(job))
    assert f"job {job} is forgotten" in cluster("forget", "last").stderr
    assert stored(session) == before
    assert not session.directory.output(job).exists()


def test_a_submission_in_progress_cannot_be_forgotten(cluster, session):
    def try_to_forget(upload):
        assert "there is no job" in cluster("forget", upload.job, status=2).stderr

    spec = JobSpec(command=TRUE, directory=b"/")
    reader = submit(session, spec, chunk_indexes([range(1, 4)]), try_to_forget)
    assert await_end(session, reader).succeeded == 3
