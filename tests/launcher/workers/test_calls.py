import pytest

from matrix.model.launcher_messages import Attempt, Feed, Slot
from matrix.model.outcome import INLINE_BYTES
from tests.launcher.workers.conftest import Calls


def test_a_call_gives_its_value_and_frees_its_slot_in_one_report(start_daemon):
    # Unless the timer finds the result before the worker has said that it is ready.
    patch = "from matrix.launcher.workers import functions; functions.REPORT_S = 600"
    daemon = start_daemon(patch=patch)
    calls = Calls(daemon)
    outcome = calls.call(calls.define("base = 40"), "result = base + 2")
    assert (outcome.reason, outcome.exit_code, outcome.value) == (None, 0, b"42")
    assert daemon.reports[-1].ended
    assert daemon.reports[-1].freed


def test_a_call_that_raises_fails_with_its_value(calls):
    outcome = calls.call(calls.define(), "raise KeyError(7)")
    assert (outcome.reason, outcome.exit_code, outcome.value) == ("exit", 1, b"KeyError(7)")


def test_many_calls_on_several_slots_each_run_once(calls):
    sources = [f"note('ran', {n}); result = {n}" for n in range(1500)]
    outcomes = calls.finish(calls.define(), sources, slots=2)
    assert [int(outcome.value) for outcome in outcomes] == list(range(1500))
    assert sorted(map(int, calls.notes("ran"))) == list(range(1500))


def test_quick_calls_travel_in_batches_unless_they_have_a_timeout(calls, daemon):
    for options, size in [({}, b"5"), ({"timeout_s": 600}, b"1")]:
        first, *_ = calls.batch(calls.define(**options), *["result = batch"] * 5)
        assert daemon.end(first).outcome.value == size


def test_slow_calls_travel_alone(calls, daemon):
    group = calls.define()
    calls.call(group, "time.sleep(0.02)")
    first, *_ = calls.feed(group, *["result = batch"] * 5)
    assert daemon.end(first).outcome.value == b"1"


@pytest.mark.parametrize(("lasts_s", "last_index"), [(0, 3), (1, 1)])
def test_fused_calls_end_with_their_attempt_if_they_are_quick(calls, daemon, lasts_s, last_index):
    group = calls.define("time.monotonic = lambda: 0.0")
    source = f"result = os.environ['MATRIX_TASK']; time.monotonic = lambda: {lasts_s}".encode()
    fused = tuple(Attempt(9, index, 1, [source]) for index in (2, 3))
    daemon.send(Feed(group, [Slot(9, 1)], [Attempt(9, 1, 1, [source], fused=fused)]))
    ended = daemon.end(9)
    values = [outcome.value for outcome in (ended.outcome, *ended.fused)]
    assert values == [*[None] * (last_index - 1), b"%d" % last_index]


def test_a_failure_ends_the_fused_calls(calls, daemon):
    group = calls.define("time.monotonic = lambda: 0.0")
    fused = Attempt(9, 2, 1, [b"raise KeyError(7)"]), Attempt(9, 3, 1, [b""])
    daemon.send(Feed(group, [Slot(9, 1)], [Attempt(9, 1, 1, [b""], fused=fused)]))
    ended = daemon.end(9)
    assert ended.outcome.reason is None
    assert [(one.reason, one.value) for one in ended.fused] == [("exit", b"KeyError(7)")]


def test_a_plain_result_has_only_the_fields_that_the_first_release_reads(calls):
    setup = """
from matrix.launcher.workers import worker_main
frame = worker_main.frame
worker_main.frame = lambda fields: note("lengths", len(fields)) or frame(fields)
"""
    calls.call(calls.define(setup), "result = 1")
    assert calls.notes("lengths") == ["4"]


HOLD_THE_GIL = "import ctypes; ctypes.PyDLL(None).system(b'until [ -e go ]; do sleep 0.01; done')"


def test_a_stuck_call_delays_neither_results_nor_the_calls_behind_it(calls, daemon):
    group = calls.define()
    quick, stuck, *rest = calls.stick(group, HOLD_THE_GIL, *["note('ran')"] * 3)
    daemon.settle([quick, *rest])
    assert daemon.ended[quick].outcome.reason is None
    assert set(rest) <= set(daemon.returned) - set(daemon.started)
    calls.touch("go")
    assert daemon.end(stuck).outcome.reason is None
    assert calls.call(group, "").reason is None
    assert not calls.notes("ran")


def test_a_slot_keeps_its_first_call_however_long_the_worker_prepares(calls, daemon):
    group = calls.define("def prepare():\n if batch > 1: wait_for('go')")
    first, *rest = calls.batch(group, "result = 1", "note('ran')", "note('ran')")
    daemon.settle(rest)
    assert sorted(daemon.returned) == rest
    assert first not in daemon.started
    calls.touch("go")
    assert daemon.end(first).outcome.value == b"1"
    assert not calls.notes("ran")


def test_values_and_results_larger_than_any_buffer_arrive_whole(calls):
    group = calls.define("#" + "s" * 2**20)
    sources = [f"result = '{n % 10}' * {INLINE_BYTES} #" + "v" * 20_000 for n in range(40)]
    calls.batch(group)
    values = [outcome.value for outcome in calls.finish(group, sources)]
    assert values == [b"%d" % (n % 10) * INLINE_BYTES for n in range(40)]


@pytest.mark.parametrize(
    "source",
    [
        "sys.stdout.write('out{0}'); sys.stderr.write('err{0}')",
        "os.write(1, b'out{0}'); os.write(2, b'err{0}')",
        "os.system('printf out{0} >/dev/stdout; printf err{0} >/dev/stderr')",
        "import ctypes; ctypes.CDLL(None).printf(b'out{0}'); os.write(2, b'err{0}')",
    ],
)
def test_output_belongs_to_the_call_that_wrote_it(calls, source):
    sources = ["" if n % 3 else source.format(n) for n in range(60)]
    for n, outcome in enumerate(calls.finish(calls.define(), sources)):
        expected = (b"", b"") if n % 3 else (b"out%d" % n, b"err%d" % n)
        assert (outcome.stdout, outcome.stderr) == expected


def test_much_output_goes_to_an_output_file_and_unwanted_output_nowhere(calls, daemon):
    group = calls.define(stderr="none")
    loud, after = calls.finish(group, ["print('x' * 300_000); os.write(2, b'y')", "print('z')"])
    assert daemon.read(group, loud.stdout) == b"x" * 300_000 + b"\n"
    assert (loud.stderr, after.stdout) == (b"", b"z\n")


def test_a_call_and_its_children_see_its_task_and_attempt_though_the_last_call_reset_them(
    calls, daemon
):
    group = calls.define()
    source = "result = os.environ['MATRIX_TASK']; os.system('echo $MATRIX_TASK $MATRIX_ATTEMPT')"
    source += "; saved = dict(os.environ); os.environ.clear(); os.environ.update(saved)"
    for index, number in [(123456, 10), (7, 2)]:
        daemon.work_off(
            Feed(group, [Slot(index, 1)], [Attempt(index, index, number, [source.encode()])])
        )
        outcome = daemon.ended[index].outcome
        assert (outcome.value, outcome.stdout) == (b"%d" % index, b"%d %d\n" % (index, number))


@pytest.mark.parametrize(
    "source",
    [
        "pid = os.fork(); pid and os.waitpid(pid, 0); result = 'parent' if pid else 'child'",
        "import multiprocessing as m\nwith m.Pool(2) as p: result = p.apply(str, ['parent'])",
        "os.system('cat'); result = sys.stdin.read() + 'parent'",
        "sys.stdout.close(); result = 'parent'",
    ],
)
def test_what_a_function_does_to_its_process_does_not_confuse_the_next_call(calls, source):
    group = calls.define()
    calls.batch(group)
    outcomes = calls.finish(group, [source, "note('ran'); result = 2", "result = 3"])
    assert [outcome.value for outcome in outcomes] == [b"parent", b"2", b"3"]
    assert len(calls.notes("ran")) == 1
