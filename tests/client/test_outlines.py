"""Outlines spare clients the reading of jobs, and change no answer."""

import os
import random

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from matrix.client import access
from matrix.client.files import StampCollector
from matrix.client.query import jobs
from matrix.client.query.follow import await_end
from matrix.client.query.jobs import find_job, job_outlines
from matrix.client.query.reader import read_job
from matrix.client.resume import new_tasks as new_tasks_module
from matrix.client.resume.earlier import EarlierJobs
from matrix.client.resume.inherit import inherit
from matrix.client.resume.new_tasks import new_tasks
from matrix.client.resume.plan import ResumePlan
from matrix.client.submit import outline
from matrix.client.submit.after import dependants, later_jobs
from matrix.client.submit.submission import submit
from matrix.cluster.directory import Directory
from matrix.formats import chunking
from matrix.formats.chunking import chunk_rows
from matrix.home import keys
from matrix.model.command import Command
from matrix.model.errors import InputError
from matrix.model.job import Chunk, JobSpec
from matrix.model.pattern import Pattern, Placeholder
from matrix.model.records import Lineage
from tests.conftest import Matrix, until

VALUE = Pattern((Placeholder(1),))


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    matrix = Matrix(tmp_path_factory.mktemp("outlines"))
    matrix("up", "--cores", 2)
    with access.require(Directory(matrix.dir)) as session:
        yield session
    matrix.close()


@pytest.fixture(params=["marks", "templates"])
def sketch(request, monkeypatch):
    if request.param == "templates":
        monkeypatch.setattr(outline, "MARKED_TASKS", 0)


class Script:
    """Runs `test VALUE != bad`, in a directory of its own, so that no other test's jobs match."""

    def __init__(self, session, directory):
        self.session = session
        command = Command((b"test", VALUE, b"!=", b"bad"))
        self.spec = JobSpec(
            command=command, directory=bytes(directory), environment=os.environb.copy()
        )

    def run(self, *values, **changes):
        reader = submit(self.session, replace(self.spec, **changes), chunks(values))
        if await_end(self.session, reader).has_succeeded and self.session.has_our_format:
            until(lambda: job_outlines(self.session, reader.id - 1)[reader.id].is_settled)
        return reader.id

    def resume(self, *values, **changes):
        spec, results = replace(self.spec, **changes), []
        files = StampCollector(self.session.directory, self.session)
        with new_tasks([spec], Lineage()) as new:
            reader = submit(
                self.session,
                spec,
                new.register(chunks(values)),
                lambda upload: results.append(inherit(self.session, new, upload, files)),
            )
        await_end(self.session, reader)
        return results[0]

    def preview(self, table, *values, **changes):
        """The jobs that a resume would cancel, and the successes that it would inherit."""
        directory = self.session.directory
        with new_tasks([replace(self.spec, **changes)], Lineage()) as new:
            list(new.register(chunks(values)))
            earlier = EarlierJobs(table, new, may_write=False)
            cancelled = [
                one.id
                for one in earlier.unsettled(also=())
                if not (one.job.superseded or one.summary().has_succeeded)
            ]
            plan = ResumePlan(
                table, directory, new, earlier, StampCollector(directory, None), {}, {}
            )
            return cancelled, [run for _, run, _, _ in plan.successes()]


def chunks(values):
    return chunk_rows([value.encode()] for value in values)


@pytest.fixture
def script(session, tmp_path):
    return Script(session, tmp_path)


class Watched:
    """A table that notes which jobs' records are read, and may hide the outlines."""

    def __init__(self, table, *, has_outlines=True):
        self._table, self._has_outlines = table, has_outlines
        self.partitions = table.partitions
        self.jobs = set()

    def get(self, partition, key):
        if (job := keys.job_in(key)) and key == keys.record(job):
            self.jobs.add(job)
        return self._table.get(partition, key)

    def scan(self, partition, prefix, start=b""):
        is_hidden = prefix == keys.OUTLINES and not self._has_outlines
        return iter(()) if is_hidden else self._table.scan(partition, prefix, start)


def test_other_commands_are_not_read(script, sketch):
    first = script.run("a", "bad")
    for word in (b"1", b"2", b"3"):
        script.run("a", "bad", command=Command((b"test", VALUE, b"!=", word)))
    script.run("a", directory=b"/")
    cancelled, matches = script.preview(table := Watched(script.session), "a", "bad")
    assert (cancelled, [match.found_in for match in matches]) == ([first], [first])
    assert table.jobs == {first}


@pytest.mark.parametrize("extra", [(), ("new",)])
def test_of_many_runs_of_one_script_only_the_last_are_read(script, sketch, extra):
    runs = [script.run("a", "b") for _ in range(6)]
    _, matches = script.preview(table := Watched(script.session), "a", "b", *extra)
    assert [match.found_in for match in matches] == [runs[-1]] * 2
    assert table.jobs <= set(runs[-2:])


def test_nor_are_many_resumes_in_which_one_task_has_always_failed(script, sketch):
    assert [script.resume("a", "bad").tasks for _ in range(6)] == [0, 1, 1, 1, 1, 1]
    last = find_job(script.session, "last").id
    cancelled, matches = script.preview(table := Watched(script.session), "a", "bad")
    assert (cancelled, len(matches)) == ([last], 1)
    assert table.jobs <= {last, last - 1}


def test_a_job_with_the_same_digest_is_read_if_it_has_other_successes(script, sketch, tmp_path):
    exists = Command((b"test", b"-e", VALUE))
    (tmp_path / "a").touch()
    (tmp_path / "b").touch()
    script.run("a", "b", command=exists)
    (tmp_path / "b").unlink()
    for _ in range(3):
        script.run("a", "b", command=exists)
    assert len(script.preview(script.session, "a", "b", command=exists)[1]) == 2


def test_a_job_without_an_outline_is_read_and_then_has_one(script, monkeypatch):
    monkeypatch.setattr(script.session, "settings", replace(script.session.settings, format=1))
    old, other = script.run("a", "bad"), script.run("c")
    assert script.resume("c").tasks == 1
    assert not any(job_outlines(script.session, old - 1).values())
    monkeypatch.undo()

    assert script.resume("a").tasks == 1
    assert read_job(script.session, old).job.superseded
    script.preview(table := Watched(script.session), "d")
    assert not table.jobs & {old, other}


def test_a_chunk_that_was_lost_with_its_partition_is_left_out(script, monkeypatch):
    """`up --accept-loss` puts an array in its place, which has no second value."""
    monkeypatch.setattr(chunking, "CHUNK_TASKS", 1)
    spec = replace(script.spec, command=Command((b"true", Pattern((Placeholder(2),)))))
    reader = submit(script.session, spec, chunk_rows([[b"a", b"b"], [b"c", b"d"]]))
    await_end(script.session, reader)

    class Damaged(Watched):
        def get(self, partition, key):
            is_lost = key == keys.inputs(reader.id, 1)
            return msgpack.encode(Chunk([(2, 3, 1)])) if is_lost else super().get(partition, key)

    assert outline.outline_of(read_job(Damaged(script.session), reader.id)).tasks == 1


def test_a_settled_job_that_did_not_succeed_still_cannot_be_awaited(script):
    failed = script.run("bad")
    script.resume("bad")
    with pytest.raises(InputError, match=f"job {failed} has tasks in common"):
        script.resume("bad", after_any=(failed,))


@pytest.mark.parametrize("marks_in_memory", [0, 100])
@pytest.mark.slow
def test_outlines_change_no_answer(script, monkeypatch, marks_in_memory):
    monkeypatch.setattr(new_tasks_module, "MARKS_IN_MEMORY", marks_in_memory)
    monkeypatch.setattr(outline, "MARKED_TASKS", 2)
    draw = random.Random(marks_in_memory)
    word = Placeholder(1, quoting="word")
    # All but the last spell the same tasks, at least for some values.
    spellings = [
        {},
        {"command": Command(script=Pattern((b"test ", word, b" '!=' bad")))},
        {"command": Command((b"test", b"a", b"!=", b"bad"))},
        {"command": Command((b"test", b"bad", b"!=", VALUE))},
        {"directory": b"/", "cwd": Pattern((script.spec.directory,))},
        {"env": {b"V": VALUE}},
    ]
    inherited = 0
    for _ in range(12):
        values, changes = (
            draw.choices(["a", "b", "bad"], k=draw.randint(1, 4)),
            draw.choice(spellings),
        )
        expected = script.preview(Watched(script.session, has_outlines=False), *values, **changes)
        assert script.preview(script.session, *values, **changes) == expected
        inherited += len(expected[1])
        draw.choice((script.run, script.resume))(*values, **changes)
    assert inherited


@pytest.mark.parametrize(
    "command",
    [
        Command((b"a=b", b"two words", VALUE, b"x", VALUE, b"it's", b"z")),
        Command((VALUE, b"if")),
        Command((b"if", b"fixed")),
        Command(script=Pattern((b"a ", b"b", Placeholder(0), b"c", b" d"))),
        Command(script=Pattern((b"hidden", Placeholder(1))), shown=Pattern((b"x", Placeholder(1)))),
    ],
)
def test_every_line_begins_and_ends_as_its_template_says(command):
    template = outline.template_in_common([JobSpec(command=command, directory=b"/")])
    assert template.head or template.tail
    for value in (b"", b"plain", b"it's two"):
        line = command.line(7, [value])
        assert line.startswith(template.head)
        assert line.endswith(template.tail)


def test_only_the_jobs_that_come_after_a_job_are_read_to_find_them(script):
    first = script.run("a")
    second = script.run("a", after=(first,))
    script.run("a")
    third = script.run("a", after_any=(second,))
    table = Watched(script.session)
    assert [one.id for one in dependants(table, first)] == [second]
    assert [one.id for one in later_jobs(table, first)] == [second, third]
    assert table.jobs == {second, third}
    unoutlined = Watched(script.session, has_outlines=False)
    assert [one.id for one in later_jobs(unoutlined, first)] == [second, third]


def test_a_name_means_its_newest_job_however_old_that_is(script, monkeypatch):
    monkeypatch.setattr(jobs, "_RECENT_JOBS", 1)
    ids = [script.run("a", name=name) for name in ("old", "old", "x", "x", "x")]
    found = [find_job(script.session, typed).id for typed in ("old", "x", "last")]
    assert found == [ids[1], ids[4], ids[4]]
