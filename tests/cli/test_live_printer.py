"""What `tail` and `--line-buffer` read of a job, against a table and nodes that are scripted."""

from types import SimpleNamespace

from matrix.cli.render.live_output import LivePrinter
from matrix.cli.render.task_output import OutputPrinter
from matrix.client.query.reader import TaskRecord
from matrix.model.command import Command
from matrix.model.job import Chunk, JobSpec
from matrix.model.live_output import Excerpt, OutputQuery
from matrix.model.outcome import Outcome
from matrix.model.records import Result
from matrix.model.states import StateCode

SESSION = SimpleNamespace(view=SimpleNamespace(by_name={"n0": None}))
SPEC = JobSpec(command=Command(), directory=b"/", environment={})


class Reader:
    """Has a chunk for each task, as an executor's job may. `records` are its successive answers."""

    job = SimpleNamespace(open_in_epoch=1)

    def __init__(self, *records):
        self.records, self.chunks_read = list(records), set()

    def chunks(self):
        return range(100_000)

    def first_index(self, chunk):
        self.chunks_read.add(chunk)
        return chunk + 1

    def appended_indexes(self, chunk):
        return Chunk([(self.first_index(chunk), chunk + 2, 1)])

    def state(self, chunk):
        return None

    def task(self, chunk, offset, state, last):
        return TaskRecord(chunk, offset, chunk + 1, [], StateCode.PROCESSING, 0, last, SPEC, None)

    def attempts(self, chunk):
        return self.records.pop(0)


def printed(reader, directory, index, *answers):
    """Each answer is an attempt's number, and what it has printed."""
    excerpts = (Excerpt(n, 1, index, n, 0, 1, 0, data, len(data), 1.0) for n, data in answers)
    watch = SimpleNamespace(
        session=SESSION, query=OutputQuery({}, (1,)), read=lambda *_: [("n0", next(excerpts))]
    )
    lines = []
    with OutputPrinter(directory) as printer:
        live = LivePrinter(
            reader, watch, printer, lambda task, _, __, data: lines.append((task.index, data))
        )
        for _ in answers:
            live.poll(SESSION, ["n0"], 0)
    return lines


def test_a_running_task_is_found_without_reading_every_chunk(tmp_path):
    reader = Reader()
    assert printed(reader, tmp_path, 77_777, (1, b"hello\n")) == [(77_777, b"hello\n")]
    assert len(reader.chunks_read) < 20


def test_an_attempt_is_printed_to_its_end_even_if_the_next_starts_before_its_record(tmp_path):
    outcome = Outcome("exit", 1, 0.0, 2.0, stdout=b"try 1\nwhy\n")
    failed = Result(0, 0, StateCode.FAILED, 1, ("n0",), 1, outcome)
    lines = printed(Reader({}, {0: [failed]}), tmp_path, 1, (1, b"try 1\n"), (2, b"try 2\n"))
    assert [data for _, data in lines] == [b"try 1\n", b"why\n", b"try 2\n"]
