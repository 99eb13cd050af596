"""A second executor with the same name finds what the first one submitted."""

import functools
import operator
import threading
from concurrent.futures import BrokenExecutor, Future

import pytest

import matrix
from tests.conftest import until
from tests.futures.durable.calls import Fragile, draw, gated, needs, noted, upper
from tests.futures.gates import started

pytestmark = pytest.mark.slow


def graph(pool, log, first="a"):
    a, b = pool.submit(noted, log, first), pool.submit(noted, log, "b")
    c = pool.submit(noted, log, "c", a)
    d = pool.options(after=[c]).submit(noted, log, "d", b)
    return a, b, c, d


def test_finished_calls_return_at_once_and_a_changed_one_runs_with_its_descendants(sweep, caplog):
    with sweep() as pool:
        graph(pool, sweep.log)
    assert sweep.ran() == list("abcd")
    assert "found" not in caplog.text
    assert "nothing can be resumed on a LocalCluster that has no dir=" in caplog.text
    with sweep() as again:
        futures = graph(again, sweep.log)
        assert [one.result(timeout=0) for one in futures] == ["a", "b", "c(a)", "d(b)"]
    assert (sweep.ran(), again.job) == ([], pool.job)
    assert f"{sweep.name}: found 4 of 4 calls done." in caplog.text
    with sweep() as pool:
        assert graph(pool, sweep.log, "z")[2].result() == "c(z)"
    assert sweep.ran() == list("cdz")


def test_identical_calls_are_counted(sweep):
    with sweep() as pool:
        first = [pool.submit(draw).result() for _ in range(3)]
    with sweep() as pool:
        second = [pool.submit(draw).result() for _ in range(5)]
    assert (second[:3], len(set(second))) == (first, 5)


def test_a_map_finds_its_items_however_they_are_grouped_or_were_submitted(sweep):
    call = functools.partial(noted, sweep.log)
    with sweep() as pool:
        assert list(pool.map(call, "abcd", chunksize=3)) == list("abcd")
        pool.submit(call, "e")
    sweep.ran()
    with sweep() as pool:
        assert list(pool.map(call, "fedcb")) == list("fedcb")
    assert sweep.ran() == ["f"]


def test_joblib_finds_its_items_in_other_batches(sweep):
    joblib = pytest.importorskip("joblib")

    def run(words, **options):
        with sweep() as pool, joblib.parallel_config(backend=pool.joblib_backend()):
            calls = (joblib.delayed(noted)(sweep.log, word) for word in words)
            assert joblib.Parallel(**options)(calls) == words
        return sweep.ran()

    words = [str(number) for number in range(1000, 2500)]
    assert run(words[1:], batch_size=7) == words[1:]
    assert run(words, batch_size=1) == words[:1]


def test_the_options_that_change_a_result_count_and_the_others_do_not(sweep):
    def run(initargs=(1,), **options):
        with sweep(initializer=abs, initargs=initargs) as pool:
            pool.options(**options).submit(noted, sweep.log, "a")
        return bool(sweep.ran())

    assert run()
    assert not run(mem="200M", retries=1, timeout=50, priority=2)
    assert run(env={"MODE": "fast"})
    assert run(cwd=sweep.folder)
    assert run(initargs=(2,))


def test_a_failed_call_runs_again_and_no_longer_counts(sweep):
    path = sweep.folder / "input"

    def run():
        with sweep() as pool:
            return pool.submit(noted, sweep.log, "child", pool.submit(needs, sweep.log, path))

    assert isinstance(run().exception(), matrix.DependencyError)
    assert sweep.counts() == {"failed": 1, "skipped": 1}
    path.write_text("text")
    assert run().result() == "child(text)"
    assert sweep.counts() == {"succeeded": 2}


def test_retry_finishes_a_job_without_its_script(sweep):
    path = sweep.folder / "input"

    def submit(pool):
        with pool._job.outbox.held():  # In one chunk, so that the child is pipelined.
            return pool.submit(noted, sweep.log, "child", pool.submit(needs, sweep.log, path))

    with sweep() as pool:
        submit(pool).exception()
        assert "still has job" in sweep.matrix("retry", sweep.name, status=2).stderr
    path.write_text("text")
    sweep.matrix("retry", sweep.name)
    sweep.matrix("wait", sweep.name)
    with sweep() as pool:
        assert submit(pool).result(timeout=0) == "child(text)"


@pytest.mark.parametrize("size", [0, 100_000, 1_000_000])
def test_a_result_that_no_longer_unpickles_runs_again_with_its_descendants(sweep, size):
    def run(text):
        (marker := sweep.folder / "marker").write_text(text)
        with sweep() as pool:
            made = pool.submit(Fragile, sweep.log, marker, size)
            pool.submit(noted, sweep.log, "child", made=made).result()
            assert made.result().text == text
        return sweep.ran()

    assert [run("old"), run("old"), run("new")] == [["child", "fragile"], [], ["child", "fragile"]]


def test_an_argument_with_no_identity_runs_every_time_with_one_warning(sweep, caplog):
    for _ in range(2):
        caplog.clear()
        with sweep() as pool:
            for word in "ab":
                pool.submit(noted, sweep.log, word, token=object())
        [warning] = [line for line in caplog.messages if "every time" in line]
        assert "calls of noted" in warning
        assert "'token'" in warning
        assert sweep.ran() == ["a", "b"]


def test_another_executors_future_counts_by_its_result(sweep):
    def run(value):
        with sweep() as pool:
            future = pool.submit(noted, sweep.log, "a", foreign := Future())
            foreign.set_result(value)
        return future.result(), sweep.ran()

    assert [run(1), run(1), run(2)] == [("a(1)", ["a"]), ("a(1)", []), ("a(2)", ["a"])]


def test_callbacks_that_each_submit_the_next_call_do_not_fill_the_stack_on_a_rerun(sweep):
    for _ in range(2):
        with sweep() as pool:
            finished = threading.Event()

            def go_on(future, pool=pool, finished=finished):
                if future.result() == 600:
                    finished.set()
                else:
                    pool.submit(abs, future.result() + 1).add_done_callback(go_on)

            pool.submit(abs, 0).add_done_callback(go_on)
            until(finished.is_set)


def leave(sweep, submit):
    """A run that ends while two calls are running."""
    with pytest.raises(KeyboardInterrupt), sweep() as pool:
        futures = submit(pool)
        until(lambda: started(sweep.folder) == 2)
        raise KeyboardInterrupt
    assert all(isinstance(one.exception(), BrokenExecutor) for one in futures)


def test_unfinished_calls_go_on_and_are_adopted(sweep, caplog):
    def submit(pool):
        futures = [pool.submit(gated, sweep.log, word) for word in "abc"]
        return [*futures, pool.submit(noted, sweep.log, "d", *futures)]

    leave(sweep, submit)
    assert "goes on without this program" in caplog.text
    with sweep() as pool:
        last = pool.submit(noted, sweep.log, "e", submit(pool)[-1])
        (sweep.folder / "open").touch()
    assert (last.result(), sweep.ran()) == ("e(d(a,b,c))", list("abcde"))
    assert "found 0 of 5 calls done, and 4 under way." in caplog.text


def test_a_run_that_waits_cancels_the_queued_calls_that_it_has_not_made(sweep, caplog):
    leave(sweep, lambda pool: [pool.submit(gated, sweep.log, word) for word in "abcd"])
    running = sweep.ran()
    with sweep() as pool:
        pool.submit(gated, sweep.log, "e")
        until(lambda: "cancelled 2 unfinished calls of an earlier run" in caplog.text)
        for word in running:
            pool.submit(gated, sweep.log, word)
        (sweep.folder / "open").touch()
    assert (sweep.ran(), sweep.counts()) == (["e"], {"succeeded": 3})


def test_running_calls_that_a_whole_run_has_not_made_are_cancelled_at_its_end(sweep):
    with sweep() as pool:
        pool.submit(abs, 1)
    leave(sweep, lambda pool: [pool.submit(gated, sweep.log, word) for word in "ab"])
    with sweep():
        pass
    assert sweep.counts() == {"succeeded": 1, "running": 2}
    with sweep() as pool:
        pool.submit(abs, 1)
    assert sweep.counts() == {"succeeded": 1}


def test_a_cancelled_job_goes_on_when_its_script_runs_again(sweep):
    def submit(pool):
        return [pool.submit(gated, sweep.log, word) for word in "abc"]

    leave(sweep, submit)
    sweep.matrix("cancel", sweep.name)
    assert sweep.counts() == {"cancelled": 3}
    (sweep.folder / "open").touch()
    with sweep() as pool:
        assert [one.result() for one in submit(pool)] == list("abc")
    assert sweep.counts() == {"succeeded": 3}


def test_a_command_runs_again_if_its_line_variables_or_files_have_changed(sweep, monkeypatch):
    source, target = sweep.folder / "in", sweep.folder / "out"

    def run(verb="cat"):
        with sweep() as pool:
            line = f"echo ran >> log; {verb} in > out; echo $GREETING"
            here = pool.options(cwd=sweep.folder)
            done = here.shell(line, inputs="in", outputs="out", text=True)
            refused = here.shell("echo refused >> log; exit 3", check=False)
        assert refused.result().returncode == 3
        return done.result().stdout.strip(), sweep.ran()

    source.write_text("1")
    assert [run(), run()] == [("", ["ran", "refused"]), ("", [])]
    monkeypatch.setenv("GREETING", "hello")
    assert [run(), run()] == [("hello", ["ran"]), ("hello", [])]
    source.write_text("12")
    assert run()[1] == ["ran"]
    target.unlink()
    assert run()[1] == ["ran"]
    assert [run("rev")[1], target.read_text().strip()] == [["ran"], "21"]
    assert [run("cat")[1], target.read_text()] == [["ran"], "12"]


def test_a_name_is_refused_while_another_executor_has_it(sweep):
    first = sweep()
    future = first.submit(gated, sweep.log, "a")
    with pytest.raises(RuntimeError, match="another executor of this program has open"):
        sweep()
    first.shutdown(wait=False)
    with sweep() as second:
        adopted = second.submit(gated, sweep.log, "a")
        (sweep.folder / "open").touch()
    assert isinstance(future.exception(), BrokenExecutor)
    assert (adopted.result(), sweep.ran()) == ("a", ["a"])


@pytest.mark.parametrize("name", [None, "", "last", "12", "a\nb"])
def test_a_durable_job_needs_a_name_that_can_be_typed(local, name):
    with pytest.raises(ValueError, match="name"):
        matrix.Executor(local.dir, name=name, resume=True)


def test_load_yields_the_finished_calls_with_their_parents_results(sweep):
    large = bytes(range(256)) * 4000
    with sweep() as pool:
        parent = pool.submit(bytes, large)
        pool.submit(max, parent, key=abs)
        pool.submit(int, "fails")
        pool.shell("echo one; exit 3", check=False, text=True).result()
    *calls, (line, _, process) = matrix.load(sweep.name, sweep.dir)
    assert calls == [((large,), {}, large), ((large,), {"key": abs}, 255)]
    assert (line, process.returncode, process.stdout) == (("echo one; exit 3",), 3, "one\n")


def test_load_leaves_out_the_results_of_a_function_as_it_no_longer_is(sweep):
    def run(suffix):
        with sweep() as pool:
            pool.submit(len, pool.submit(lambda word: word + suffix, "a"))
        return [(*args, result) for args, _, result in matrix.load(pool.job, sweep.dir)]

    with sweep() as pool:
        pool.submit(upper, sweep.log, "other")
    other = sweep.log, "other", "OTHER"
    assert run("1") == [other, ("a", "a1"), ("a1", 2)]
    assert run("22") == [other, ("a", "a22"), ("a22", 3)]
    assert run("1") == [other, ("a", "a1"), ("a1", 2)]


def test_load_refuses_a_job_that_keeps_no_calls(local, pool):
    with pytest.raises(ValueError, match="resume=True"):
        matrix.load(pool.job, local.dir)
    with pytest.raises(ValueError, match="there is no job nothing"):
        matrix.load("nothing", local.dir)


def test_forget_deletes_the_results_and_frees_the_name(sweep):
    def run():
        with sweep() as pool:
            pool.submit(noted, sweep.log, "a", padding=bytes(1_000_000))
        return pool.job, sweep.ran()

    job, _ = run()
    assert list((sweep.dir / "values" / str(job)).iterdir())
    sweep.matrix("forget", sweep.name)
    assert not (sweep.dir / "values" / str(job)).exists()
    assert run() == (job + 1, ["a"])


def test_a_dask_graph_is_computed_and_not_kept(sweep):
    pytest.importorskip("dask")
    with sweep() as pool:
        assert pool.options(retries=1).get({"x": -1, "y": (abs, "x")}, "y") == 1
    assert list(matrix.load(sweep.name, sweep.dir)) == []


def test_what_takes_a_commands_result_runs_again_if_that_is_another(sweep):
    def run(**options):
        with sweep() as pool:
            test = pool.options(cwd=sweep.folder).shell("echo; test -e ok", check=False, **options)
            return pool.submit(operator.attrgetter("returncode", "stdout"), test).result()

    assert [run(), run(text=True)] == [(1, b"\n"), (1, "\n")]
    (sweep.folder / "ok").touch()
    sweep.matrix("retry", sweep.name)
    sweep.matrix("wait", sweep.name)
    assert run() == (0, b"\n")


def test_an_edited_commands_earlier_self_never_writes_its_output(sweep):
    def submit(pool, word):
        gates = [pool.submit(gated, sweep.log, name) for name in "ab"]
        here = pool.options(cwd=sweep.folder, after=gates)
        return [*gates, here.shell(f"echo {word} >> out", outputs="out")]

    leave(sweep, lambda pool: submit(pool, "old"))
    with sweep() as pool:
        submit(pool, "new")
        (sweep.folder / "open").touch()
    assert (sweep.folder / "out").read_text() == "new\n"


def test_a_new_lambda_is_no_edit_of_another_that_is_running(sweep, caplog):
    log = sweep.log

    def submit(pool, *, is_edited):
        pool.submit((lambda: 2) if is_edited else (lambda: 1))
        if is_edited:
            until(lambda: "found 0 of 1 call done" in caplog.text)
        return [pool.submit(lambda word: gated(log, word), word) for word in "ab"]

    leave(sweep, lambda pool: submit(pool, is_edited=False))
    with sweep() as pool:
        submit(pool, is_edited=True)
        (sweep.folder / "open").touch()
    assert sweep.ran() == ["a", "b"]


@pytest.mark.parametrize("where", ["durable.job.script_identities", "job.OpenJob.give_found"])
def test_ctrl_c_within_the_executor_leaves_the_job_to_the_next_run(sweep, monkeypatch, where):
    def interrupt(*_):
        raise KeyboardInterrupt

    def run():
        pool = sweep()
        try:
            return pool.submit(noted, sweep.log, "a").result()
        finally:
            pool.shutdown()

    run()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"matrix.futures.{where}", interrupt)
        run()
    sweep.matrix("wait", sweep.name)
    assert (run(), sweep.ran()) == ("a", ["a"])
