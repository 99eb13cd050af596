"""Which calls a chunk names as pipelined and as dropped, and when it is sent."""

import weakref
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from matrix.futures.future import TaskFuture
from matrix.futures.results.callback_thread import CallbackThread
from matrix.futures.submit import outbox, tasks
from matrix.futures.submit.numbering import Numbering
from matrix.futures.submit.serialize import Packer
from matrix.futures.wire import ShellCall
from matrix.model.job import CHUNK_TASKS, Parent


class Job:
    """An executor's submitting half, whose connection and clock move only when a test says so."""

    def __init__(self, may_mix=True):
        self.now, self.job, self.chunks, self.futures = 0.0, 1, [], []
        self.posted, self.timers, self.answers = [], [], []
        self.post = self.posted.append
        self.specs = SimpleNamespace(streamed=())
        self.callbacks = CallbackThread(lambda: None)
        self.packer = Packer(SimpleNamespace(to_value=lambda *_, **__: b"value"))
        self.packer.value = lambda *_: b"value"
        self.outbox = outbox.Outbox(
            self,
            self,
            self.callbacks.unfinished.__contains__,
            self,
            Numbering(),
            None,
            may_mix=may_mix,
        )

    def of(self, spec_id, row):
        return None

    def ask(self, number, append, then):
        self.chunks.append(append.chunk)
        self.answers.append(then)

    def expect(self, number, futures):
        self.futures.append(futures)

    def timer(self, action):
        return SimpleNamespace(set=lambda seconds: self.timers.append(action))

    def call(self, *args, spec=0, after=(), function=abs):
        self.callbacks.admit(future := TaskFuture(self, b"abs"))
        tasks.submit_call(self, future, spec, self.packer.function(function), args, {}, after)
        return future

    def shell(self, *after):
        self.callbacks.admit(future := TaskFuture(self, b"true", ShellCall("true", True, False)))
        tasks.submit(self, tasks.NewTask(future, 9, [b"true"], (), after))
        return future

    def turn(self, seconds=0.0):
        """After this long, the cluster answers, and the connection's thread runs."""
        self.now += seconds
        answers, timers, self.answers, self.timers = self.answers, self.timers, [], []
        for action in timers:
            action()
        for then in answers:
            then(None)
        while self.posted:
            self.posted.pop(0)()

    def sent(self):
        self.turn(1)
        self.turn(1)
        return self.chunks[0]


@pytest.fixture
def job(monkeypatch):
    job = Job()
    monkeypatch.setattr(outbox, "time", SimpleNamespace(monotonic=lambda: job.now))
    return job


def test_a_chain_is_pipelined_and_all_but_its_end_dropped(job):
    last = job.call()
    for _ in range(3):
        last = job.call(last)
    chunk = job.sent()
    assert (chunk.pipelined, chunk.dropped) == ({1: [0], 2: [1], 3: [2]}, {0, 1, 2})
    assert [future.is_intermediate for future in job.futures[0]] == [True, True, True, False]


def test_a_dropped_call_is_fused_to_its_sole_dependant_if_that_has_only_pipelined_parents(job):
    fork = job.call(job.call(job.call()))
    join = job.call(job.call(fork), job.call(fork), function=max)
    job.call(job.call(job.call(join), after=[job.shell()]))
    del fork, join
    assert job.sent().fused == {0: 1, 1: 2, 3: 5, 4: 5, 5: 6}


def test_a_parent_is_named_once_however_often_it_is_mentioned(job):
    parent = job.call()
    job.call(parent, [parent], after=[parent, parent])
    job.call(after=[parent])
    del parent
    chunk = job.sent()
    assert chunk.parents == {1: [Parent(0, 0)], 2: [Parent(0, 0)]}
    assert (chunk.pipelined, chunk.dropped) == ({1: [0], 2: [0]}, {0})


def fill_the_chunk_and_depend(job, parent):
    for _ in range(CHUNK_TASKS):
        job.call()
    job.call(parent)


WAYS_TO_KEEP = {
    "a reference": lambda job, parent: parent,
    "a weak reference": lambda job, parent: weakref.ref(parent),
    "a proxy": lambda job, parent: weakref.proxy(parent),
    "a bound method": lambda job, parent: parent.result,
    "a callback": lambda job, parent: parent.add_done_callback(print),
    "a dependant with another spec": lambda job, parent: job.call(parent, spec=1) and None,
    "a command": lambda job, parent: job.shell(parent) and None,
    "a dependant in the next chunk": fill_the_chunk_and_depend,
    "a dependant that waits here": lambda job, parent: job.call(parent, Future()) and None,
    "another executor's dependant": lambda job, parent: Job().call(parent) and None,
    "a reference to a settled one": lambda job, parent: job.callbacks.take(parent) and parent,
}


@pytest.mark.parametrize("way", WAYS_TO_KEEP)
def test_a_call_is_not_dropped_while_anything_else_may_want_it(job, way):
    parent = job.call()
    job.call(parent, job.call())
    kept = WAYS_TO_KEEP[way](job, parent)
    del parent
    chunk = job.sent()
    assert (chunk.pipelined, chunk.dropped) == ({2: [0, 1]}, {1}), kept
    assert not job.futures[0][0].is_intermediate


def test_commands_and_other_specs_are_not_pipelined(job):
    job.call(job.call(job.shell(job.shell())), spec=1)
    chunk = job.sent()
    assert (len(chunk.parents), chunk.pipelined, chunk.dropped) == (3, {}, set())


def test_daemons_of_format_1_hear_of_neither():
    job = Job(may_mix=False)
    job.call(job.call())
    job.turn()
    [chunk] = job.chunks
    assert (len(chunk.parents), chunk.pipelined, chunk.dropped) == (1, {}, set())


@pytest.mark.parametrize("has_file", [False, True])
def test_a_finished_parent_keeps_its_edge_if_it_has_a_file(job, has_file):
    parent = job.call()
    job.sent()
    parent.has_file = has_file
    job.callbacks.succeed(parent, None)
    job.call(parent)
    job.turn()
    assert job.chunks[1].parents == ({0: [Parent(0, 0)]} if has_file else {})


def test_a_lone_call_goes_at_once_and_the_rest_of_its_loop_together(job):
    level = [job.call()]
    job.turn()
    for _ in range(5):
        level += job.call(), job.call(), job.call()
        job.turn(0.0001)
        assert list(map(len, job.chunks)) == [1]
    while len(level) > 1:
        level = [job.call(*level[at : at + 2]) for at in range(0, len(level), 2)]
        job.turn(0.001)
    job.turn(0.002)
    assert list(map(len, job.chunks)) == [1, 30]
    assert job.chunks[1].dropped == set(range(29))


def test_a_call_does_not_wait_for_the_commit_of_a_lone_one_that_has_its_result(job):
    def send_without_answers():
        job.answers.clear()
        job.turn(1)
        return list(map(len, job.chunks))

    first = job.call()
    assert send_without_answers() == [1]
    job.callbacks.succeed(first, None)
    job.call()
    assert send_without_answers() == [1, 1]
    job.call()
    assert send_without_answers() == [1, 1]


def test_independent_calls_do_not_linger_once_their_loop_has_ended(job):
    job.call()
    job.turn()
    job.call(), job.call()
    job.turn(0.0003)
    assert list(map(len, job.chunks)) == [1, 2]


def test_an_endless_loop_does_not_keep_its_tasks_from_starting(job):
    last = job.call()
    for _ in range(350):
        last = job.call(last)
        job.turn(0.001)
    assert len(job.chunks) == 3
    assert all(100 <= len(chunk) <= 103 for chunk in job.chunks)
