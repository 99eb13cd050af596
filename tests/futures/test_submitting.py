"""Futures as dependencies, and commands among them."""

import operator
import os
import subprocess
from concurrent import futures as cf

import psutil
import pytest

import matrix
from matrix.cluster.directory import Directory
from matrix.model.requests import home_of
from matrix.peers import settings_of
from tests.futures.gates import occupied


@pytest.mark.parametrize("is_known", [False, True])
def test_futures_among_arguments_become_their_results(pool, is_known):
    small, long = pool.submit(abs, -1), pool.submit(operator.mul, "x", 2000)
    if is_known:
        cf.wait([small, long])
    future = pool.submit(lambda *args, key: (args, key), small, [long, (small,)], key={"a": long})
    assert future.result() == ((1, ["x" * 2000, (1,)]), {"a": "x" * 2000})


def test_a_wide_fan_in(pool):
    parts = [pool.submit(abs, number) for number in range(3000)]
    assert pool.submit(sum, parts).result() == sum(range(3000))


@pytest.mark.slow
def test_a_failure_skips_its_descendants_only_however_deep(pool, tmp_path):
    with occupied(pool, tmp_path, 1) as (gate,):
        last = root = pool.submit(operator.truediv, 1, gate)
        for _ in range(400):
            last = pool.submit(abs, last)
        sibling = pool.submit(operator.add, gate, 7)
    for future in (last, pool.submit(abs, last), pool.options(after=[last]).shell("true")):
        with pytest.raises(matrix.DependencyError, match="ZeroDivisionError") as caught:
            future.result()
        assert caught.value.__cause__ is root.exception()
    assert sibling.result() == 7


def test_a_future_of_another_executor_is_awaited(pool):
    good, bad, never = cf.Future(), cf.Future(), cf.Future()
    numbers = [1]
    child = pool.submit(operator.add, good, numbers)
    grandchild, orphan = pool.submit(len, child), pool.submit(max, bad, never)
    numbers.append(2)
    good.set_result([0])
    bad.set_exception(OSError("no disk"))
    assert (child.result(), grandchild.result()) == ([0, 1], 2)
    assert isinstance(orphan.exception().__cause__, OSError)
    assert pool.submit(abs, never).cancel()


def test_shell_behaves_as_subprocess_does(pool, tmp_path):
    done = pool.options(cwd=tmp_path, env={"WHO": "a {} b"}).shell('echo "$WHO"; pwd >&2').result()
    assert (done.stdout, done.stderr) == (b"a {} b\n", b"%s\n" % bytes(tmp_path.resolve()))
    assert pool.shell(["echo", "$HOME", "|"], text=True).result().stdout == "$HOME |\n"
    assert len(pool.shell("head -c 100000 /dev/zero").result().stdout) == 100_000
    with pytest.raises(subprocess.CalledProcessError) as caught:
        pool.shell("echo why >&2; exit 3").result()
    assert (caught.value.returncode, caught.value.stderr) == (3, b"why\n")
    assert pool.options(timeout=0.1).shell("sleep 100").exception().reason == "timeout"
    pool.options(stdout=tmp_path / "out").shell("echo kept").result()
    assert (tmp_path / "out").read_text() == "kept\n"


def test_functions_get_their_own_directory_and_variables(pool, tmp_path):
    there = pool.options(cwd=tmp_path, env={"WHO": "me"})
    seen = there.submit(lambda: (os.getcwd(), os.environ["WHO"])).result()
    assert seen == (str(tmp_path.resolve()), "me")


def test_functions_commands_and_ranks_make_one_graph(pool, tmp_path):
    written = pool.submit((tmp_path / "in").write_text, "data")
    ranks = pool.options(ranks=2, after=[written]).shell(f"cat {tmp_path}/in; echo $MATRIX_RANK")
    tolerated = pool.shell("exit 4", check=False)
    both = pool.submit(lambda a, b: (sorted(a.stdout.split()), b.returncode), ranks, tolerated)
    assert both.result() == ([b"data0", b"data1"], 4)


def test_a_lone_result_runs_ahead_of_its_record_and_its_dependants_do_not(local, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    view = Directory(local.dir).bootstrapped().view()
    with matrix.Executor(local.dir) as pool:

        def step(before=None):
            return len(before) if before else (os.environ["MATRIX_NODE"], gate.read_text())

        [backup] = view.copies[home_of(pool.job, 0, view.partitions)][1:]
        daemon = psutil.Process(settings_of(view.by_name[backup]).pid)
        first = pool.submit(step)
        with gate.open("w") as opened:  # This returns once the task runs.
            daemon.suspend()
            opened.write("x" * 1000)
        try:
            assert first.result(timeout=60)[0] != backup
            second = pool.submit(step, first)
            assert first.is_unrecorded and not second.done()
        finally:
            daemon.resume()
        assert second.result() == 2
