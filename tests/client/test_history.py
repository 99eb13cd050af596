"""History's bounds, and what a submission makes of it."""

import math
import random
from types import SimpleNamespace

import pytest
from msgspec import msgpack

from matrix.client import access
from matrix.client.control import cancel
from matrix.client.history import samples
from matrix.client.history.samples import History, KindHistory
from matrix.client.query.follow import await_end
from matrix.client.query.reader import ChunkInputs
from matrix.client.query.time_left import TimeLeft
from matrix.client.submit.estimates import ESTIMATED_TASKS, SAMPLED_TASKS
from matrix.client.submit.start_order import OrderingOptions, StartOrderPlanner
from matrix.client.submit.submission import submit
from matrix.cluster.directory import Directory
from matrix.daemon import topology
from matrix.formats.chunking import chunk_indexes, chunk_rows
from matrix.formats.graphs import GraphTask, chunk_graph
from matrix.home import keys
from matrix.model.command import Command, Pattern
from matrix.model.errors import InputError
from matrix.model.estimate import Estimate
from matrix.model.job import MAX_ORDERED_TASKS, Chunk, JobSpec
from matrix.model.pattern import Placeholder
from matrix.model.requests import CATALOGUE
from matrix.model.resources import CORES, MEMORY, Amount, Demand
from matrix.planning.prediction import Curve, Sample

VALUE = Pattern((Placeholder(1),))


class FakeHistory:
    """A history in which each kind has taken so many seconds for each unit of its feature."""

    def __init__(self, **rates):
        self.rates = rates

    def recall(self, kind):
        rate = self.rates.get(kind.split()[0].decode())
        return KindHistory([Sample(rate * x, {"x": x}) for x in range(1, 9) if rate], [1])


def arrange(chunks, history, order=None, features=None, **fields):
    spec = JobSpec(**{"command": Command((b"p", VALUE)), "directory": b"/none", **fields})
    planner = StartOrderPlanner(
        OrderingOptions([spec], order, features or {}), history, [Amount({CORES: 8})], print
    )
    return planner, planner.arrange(chunks)


def test_a_moldable_job_with_history_starts_its_longest_first_and_wide():
    rows = chunk_rows([[b"1"]] * 40 + [[b"20"]])
    planner, [chunk] = arrange(
        rows, FakeHistory(p=1), None, {"x": VALUE}, demand=Demand(max_cpus=8)
    )
    assert planner.order == "longest"
    assert chunk.start_orders == [*range(2, 42), 1]
    assert [one.cpus for one in chunk.estimates] == [1] * 40 + [3]
    assert chunk.estimates[-1].seconds == pytest.approx(8)


def test_a_moldable_task_is_as_narrow_as_its_memory_for_each_core_allows():
    runs = [
        Sample(9 * Curve().time(cpus), {"x": x}, None, cpus, "", x * 1000 + 400 * cpus)
        for x in range(1, 9)
        for cpus in (1, 2, 4)
    ]
    history = SimpleNamespace(recall=lambda kind: KindHistory(runs * 3, [1]))
    spec = JobSpec(command=Command((b"p", VALUE)), directory=b"/none", demand=Demand(max_cpus=8))
    options, node = OrderingOptions([spec], None, {"x": VALUE}), Amount({CORES: 8, MEMORY: 16_000})
    rows = chunk_rows([[b"1"], [b"4"], [b"8"]] * 100)
    [chunk] = StartOrderPlanner(options, history, [node], print).arrange(rows)
    assert [one.cpus for one in chunk.estimates[:3]] == [1, 3, 6]


SIZED = {"--fill": {"fill_until": math.inf}, "--mem auto": {"demand": Demand(is_memory_auto=True)}}


@pytest.mark.parametrize("option", SIZED)
def test_quick_tasks_have_estimates_of_their_own_if_an_option_needs_them(option, capsys):
    rows = chunk_rows([[b"1"], [b"5"]])
    planner, [chunk] = arrange(rows, FakeHistory(p=0.01), None, {"x": VALUE}, **SIZED[option])
    assert [one.seconds for one in chunk.estimates] == pytest.approx([0.01, 0.05])
    assert planner.order == ("longest" if option == "--fill" else "given")
    assert not capsys.readouterr().out


@pytest.mark.parametrize("option", SIZED)
def test_an_option_says_once_that_it_has_no_history(option, capsys):
    _, chunks = arrange(chunk_indexes([range(3000)]), FakeHistory(), **SIZED[option])
    assert len(list(chunks)) == 3
    [said] = capsys.readouterr().out.splitlines()
    assert said.startswith(f"{option}: these tasks have no history yet")
    tasks = chunk_graph([GraphTask([], [b"new"]), GraphTask([], [b"known"])])
    list(arrange(tasks, FakeHistory(known=1), command=Command(script=VALUE), **SIZED[option])[1])
    assert capsys.readouterr().out.startswith(f"{option}: some of these tasks have no history")


def test_a_jobs_sample_keeps_its_rare_widths_and_stands_for_all_its_runs():
    runs = [Sample(1 + at % 100) for at in range(5000)] + [Sample(0.5, cpus=4)] * 3
    kept = samples._thinned(runs, random.Random(1))
    assert len(kept) == samples.SAMPLES_PER_JOB
    assert sum(one.cpus == 4 for one in kept) == 3
    assert sum(one.weight for one in kept) == pytest.approx(len(runs))


def test_a_workflow_goes_by_the_longest_predicted_path():
    tasks = [GraphTask([], [b"middle"]), GraphTask([], [b"quick"]), GraphTask([1], [b"slow"])]
    history = FakeHistory(quick=1, middle=5, slow=9)
    _, [chunk] = arrange(chunk_graph(tasks), history, "longest", command=Command(script=VALUE))
    assert chunk.start_orders == [3, 1, 2]


def test_quick_tasks_stream_through_with_only_a_sample_measured(tmp_path):
    (file := tmp_path / "f").write_text("12345")
    rows = iter([[bytes(file)]] * 5000)
    _, chunks = arrange(chunk_rows(rows), FakeHistory(p=0.01))
    first = next(chunks)
    assert next(rows, None)
    assert len(msgpack.decode(first.features)) == SAMPLED_TASKS
    assert first.estimates is None
    assert all(chunk == Chunk(chunk.indexes, chunk.rows) for chunk in chunks)


def test_the_later_tasks_of_a_long_array_share_an_estimate():
    _, chunks = arrange(chunk_indexes([range(ESTIMATED_TASKS + 2048)]), FakeHistory(p=1))
    *_, own, shared, _ = chunks
    assert (len(own.estimates), len(shared.estimates)) == (1024, 1)
    assert shared.estimates[0].upper_s > 8


def test_too_many_tasks_for_an_order_are_refused():
    with pytest.raises(InputError, match="at most 1,000,000"):
        arrange(chunk_indexes([range(MAX_ORDERED_TASKS + 1)]), None, "random")


@pytest.fixture
def session(cluster):
    with access.require(Directory(cluster.dir)) as session:
        yield session


def stored(session):
    return len(list(session.scan(CATALOGUE, keys.HISTORY)))


def test_history_keeps_a_kinds_newest_jobs_and_a_buckets_newest_kinds(session, monkeypatch):
    monkeypatch.setattr(samples, "JOBS_PER_KIND", 2)
    monkeypatch.setattr(samples, "_hash", lambda kind: b"\0" + kind)
    spec = JobSpec(command=Command((b"true",)), directory=b"/")
    jobs = []
    for _ in range(4):
        reader, history = submit(session, spec, chunk_rows([[]])), History(session)
        await_end(session, reader)
        history.add_job([b"true"], reader.id)
        assert history.recall(b"true").jobs[-1] == reader.id
        history.flush()
        jobs.append(reader.id)
    assert History(session).recall(b"true").jobs == jobs[-2:]
    assert stored(session) == 2

    for job in range(100, 120):
        history = History(session)
        history.add_job([b"never run", b"%d" % job], job)
        history.flush()
    assert stored(session) == samples.UNSAMPLED_PER_KIND + samples.KINDS_PER_BUCKET - 1


def test_runs_are_remembered_with_their_cpu_model_and_ranks(session):
    spec = JobSpec(command=Command((b"sleep", VALUE)), directory=b"/")
    reader = submit(session, spec, chunk_rows([[b"0"], [b"0.1"]]))
    await_end(session, reader)
    [runs] = History(session, may_write=False).sample_job(reader).values()
    assert [(run.cpu_model, run.ranks) for run in runs] == [(topology.cpu_model(), 1)] * 2


@pytest.mark.parametrize(("is_memory_auto", "read"), [(False, 1), (True, 2)])
def test_more_results_are_read_if_an_option_needs_them(session, monkeypatch, is_memory_auto, read):
    monkeypatch.setattr(samples, "TASKS_READ", 1)
    demand = Demand(is_memory_auto=is_memory_auto)
    spec = JobSpec(command=Command((b"true",)), directory=b"/", demand=demand)
    reader = submit(session, spec, [Chunk([(1, 2, 1)]), Chunk([(2, 3, 1)])])
    await_end(session, reader)
    assert len(History(session, may_write=False).sample_job(reader)[b"true"]) == read


def test_the_time_left_follows_the_estimates_of_what_is_unfinished(session):
    spec = JobSpec(command=Command((b"sleep", b"600")), directory=b"/", max_running=2)
    estimates = [Estimate(1, seconds) for seconds in (1000, 2000, 9000)]
    reader = submit(
        session, spec, [Chunk([(1, 4, 1)], start_orders=[2, 3, 1], estimates=estimates)]
    )
    try:
        assert TimeLeft(session, reader).left_s(3) == pytest.approx(9000, rel=0.02)
    finally:
        cancel(session, reader)


@pytest.mark.parametrize(("measured", "last"), [(0, 99), (100, 99), (1, 0)])
def test_results_come_from_all_over_a_job_unless_only_its_start_was_measured(measured, last):
    def inputs(number):
        features = msgpack.encode({}) if number < measured else None
        return ChunkInputs(Chunk([(number, number + 1, 1)], features=features), [number])

    spec = JobSpec(command=Command((b"true",)), directory=b"/")
    results = [SimpleNamespace(offset=at) for at in range(1024)]
    reader = SimpleNamespace(
        id=1,
        job=SimpleNamespace(spec=spec, chunks=100, open_in_epoch=None),
        spec=lambda _: spec,
        summary=lambda: SimpleNamespace(is_finished=True),
        state=lambda _: SimpleNamespace(is_lost=False),
        batches=lambda _: [results],
        inputs=inputs,
    )
    read = [one.indexes[0] for one, some in samples._results(reader) for _ in some]
    assert (len(read), max(read)) == (samples.TASKS_READ, last)
    assert len(set(read)) <= samples.CHUNKS_SPREAD
    assert sum(read) / len(read) == pytest.approx(last / 2, rel=0.1)
