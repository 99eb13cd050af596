"""Whole programs that are killed and run again, on clusters that are stopped and started."""

import os
import shutil
import signal
import sys
import textwrap
from collections import Counter

import pytest

import matrix as package
from matrix.client.query.jobs import find_job
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from matrix.model.states import StateCode
from tests.conftest import PATIENCE_S, until
from tests.faults.support import kill_nodes, lines

pytestmark = pytest.mark.slow

LEAVES, GROUP = 4000, 4
CALLS = 10_000
GRAPH = f"""
    import os, time, matrix

    SCALE = 3
    WORDS = {{"alpha", "beta", "gamma"}}

    def note(call, number):
        with open("ran", "a") as file:
            print(call, number, file=file)
        while os.path.exists("hold") and os.path.getsize("ran") > os.path.getsize("hold"):
            time.sleep(0.01)

    def mix(x):
        return x * 7 % 1009

    def leaf(number, tags):
        note("leaf", number)
        return number + len(tags) + len(WORDS)

    def left(number, x):
        note("left", number)
        return mix(x)

    def right(number, parts):
        note("right", number)
        return SCALE * sum(parts)

    def join(number, a, b):
        note("join", number)
        return sum(a) - b

    def graph(submit):
        leaves = [submit(leaf, n, frozenset("xyz")) for n in range({LEAVES})]
        lefts = [submit(left, n, one) for n, one in enumerate(leaves)]
        groups = [slice(n, n + {GROUP}) for n in range(0, {LEAVES}, {GROUP})]
        rights = [submit(right, n, leaves[group]) for n, group in enumerate(groups)]
        return [submit(join, n, lefts[group], rights[n]) for n, group in enumerate(groups)]

    pool = matrix.Executor(name="graph", resume=True)
    ends = graph(pool.submit)
"""
FINISH = """
    values = [end.result() for end in ends]
    pool.shutdown()
    keep, note = note, lambda call, number: None
    print(values == graph(lambda function, *args: function(*args)))
    note = keep
"""
BYTES_PER_CALL = 10


class Progress:
    def __init__(self, matrix):
        self._matrix, self._ran, self._hold = matrix, matrix.cwd / "ran", matrix.cwd / "hold"

    def allow(self, share):
        """Calls block once about this share of them have started."""
        self._hold.with_name("next").write_bytes(bytes(int(share * CALLS * BYTES_PER_CALL)))
        self._hold.with_name("next").rename(self._hold)

    def recorded(self):
        """The calls that have succeeded, as they note themselves."""
        with open_table(Directory(self._matrix.dir)) as table:
            tasks = list(find_job(table, "graph").tasks())
        firsts = {"leaf": 1, "left": LEAVES + 1, "right": 2 * LEAVES + 1, "join": 9001}
        succeeded = (task for task in tasks if task.code == StateCode.SUCCEEDED)
        return {f"{task.name} {task.index - firsts[task.name]}" for task in succeeded}

    def reach(self, share):
        self.allow(share)
        until(lambda: [job["total"] for job in self._matrix.json("status")] == [CALLS])
        until(lambda: len(self.recorded()) >= (share - 0.05) * CALLS)

    def release(self):
        self._hold.unlink()

    def take_runs(self):
        runs = lines(self._ran)
        self._ran.unlink(missing_ok=True)
        return runs


def by_function(runs):
    return dict(Counter(run.split()[0] for run in runs))


def interrupt_twice(matrix, progress, kill_client):
    """Returns the calls that had run when the cluster stopped, and those that were recorded."""
    progress.reach(0.3)
    kill_client()
    at_the_kill = progress.recorded()
    progress.reach(0.6)
    matrix("down")
    recorded = progress.recorded()
    assert len(at_the_kill) < 0.35 * CALLS < len(recorded) < 0.65 * CALLS
    progress.release()
    before = progress.take_runs()
    matrix("up", "--local-nodes", 1, "--cores", 2)
    return before, recorded


def check_runs(before, recorded, after):
    assert recorded.isdisjoint(after)
    assert len({*before, *after}) == CALLS
    assert len(after) == len(set(after)) == CALLS - len(recorded)


def test_a_graph_outlives_its_script_and_its_cluster_and_reruns_only_what_changed(matrix, script):
    progress = Progress(matrix)
    progress.allow(0)
    matrix("up", "--local-nodes", 3, "--cores", 1)
    script.write(GRAPH + FINISH)
    first = script.start(PYTHONHASHSEED="1")
    before, recorded = interrupt_twice(matrix, progress, first.kill)
    done = script.run(PYTHONHASHSEED="2")
    assert done.stdout == "True\n"
    assert "of 10,000 calls done" in done.stderr
    check_runs(before, recorded, progress.take_runs())

    def edit(old, new):
        script.edit(old, new)
        assert script.run().stdout == "True\n"
        return by_function(progress.take_runs())

    assert edit("SCALE = 3", "# A comment.\n\nSCALE = 3") == {}
    assert edit("sum(a) - b", "sum(a) + b") == {"join": 1000}
    assert edit("x * 7", "x * 8") == {"left": 4000, "join": 1000}
    assert edit("SCALE = 3", "SCALE = 4") == {"right": 1000, "join": 1000}
    matrix("down")
    assert sum(1 for _ in package.load("graph", matrix.dir)) == CALLS


class Notebook:
    def __init__(self, matrix):
        manager = pytest.importorskip("jupyter_client.manager")
        pytest.importorskip("ipykernel")
        self._manager = manager.KernelManager(transport="ipc", ip=str(matrix.cwd / "k"))
        self._manager.kernel_spec.argv[0] = sys.executable
        self._manager.start_kernel(cwd=matrix.cwd, env=matrix.env)
        self._connect()

    def _connect(self):
        self._client = self._manager.blocking_client()
        self._client.start_channels()
        self._client.wait_for_ready(PATIENCE_S)

    def run(self, *cells):
        printed = []

        def on_output(message):
            if message["content"].get("name") == "stdout":
                printed.append(message["content"]["text"])

        for cell in map(textwrap.dedent, cells):
            reply = self._client.execute_interactive(
                cell, timeout=PATIENCE_S, output_hook=on_output
            )
            assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(printed)

    def restart(self):
        self._client.stop_channels()
        self._manager.restart_kernel()
        self._connect()

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)


def test_a_graph_outlives_a_notebooks_kernel(matrix):
    progress = Progress(matrix)
    progress.allow(0)
    matrix("up", "--local-nodes", 3, "--cores", 1)
    notebook = Notebook(matrix)
    try:
        notebook.run(GRAPH)
        before, recorded = interrupt_twice(matrix, progress, notebook.restart)
        assert notebook.run("1 + 1", *textwrap.dedent(GRAPH).split("\n\n"), FINISH) == "True\n"
        check_runs(before, recorded, progress.take_runs())
        again = 'pool = matrix.Executor(name="graph", resume=True); ends = graph(pool.submit)'
        assert notebook.run("def mix(x): return x", again, FINISH) == "True\n"
        assert by_function(progress.take_runs()) == {"left": 4000, "join": 1000}
    finally:
        notebook.close()


def await_stop(matrix):
    epoch = Directory(matrix.dir).newest()
    until(lambda: all(beat.has_stopped for beat in epoch.heartbeats().values()), "the stop")


GATED = """
    import os, sys, time, matrix

    def gated(word):
        with open("ran", "a") as file:
            print(word, file=file)
        while not os.path.exists("open"):
            time.sleep(0.01)
        return word * 300_000

    with matrix.Executor(name="gated", resume=True) as pool:
        print(sum(map(len, pool.map(gated, "abc"))))
"""


def test_a_second_script_is_refused_and_ctrl_c_leaves_the_job_running(matrix, script):
    script.write(GATED)
    first = script.start()
    until(lambda: lines(matrix.cwd / "ran"))
    refusal = f"'gated' is job 1, which sweep.py (process {first.pid} on {os.uname().nodename})"
    assert refusal in script.run(status=1).stderr
    first.send_signal(signal.SIGINT)
    assert "job 1 goes on without this program" in first.communicate(timeout=PATIENCE_S)[1]
    (matrix.cwd / "open").touch()
    await_stop(matrix)
    assert [len(result) for _, _, result in package.load("gated", matrix.dir)] == [300_000] * 3
    assert script.run().stdout == "900000\n"
    assert sorted(lines(matrix.cwd / "ran")) == list("abc")


FIBONACCI = """
    import matrix

    def fib(n):
        with open("ran", "a") as file:
            print(n, file=file)
        if n < 2:
            return n
        pool = matrix.current_executor()
        return sum(one.result() for one in [pool.submit(fib, n - 1), pool.submit(fib, n - 2)])

    with matrix.Executor() as pool:
        print(pool.submit(fib, 15).result())
"""
FIBONACCI_CALLS = 1973


@pytest.mark.timeout(400)
def test_fibonacci_finishes_on_two_cores_with_a_node_killed_midway(matrix, script):
    matrix("up", "--local-nodes", 2, "--cores", 1)
    script.write(FIBONACCI)
    running = script.start()
    until(lambda: len(lines(matrix.cwd / "ran")) > FIBONACCI_CALLS // 4)
    until(lambda: len(lines(matrix.cwd / "ran")) > FIBONACCI_CALLS // 2)
    kill_nodes(matrix, ["n1"])
    assert running.communicate(timeout=3 * PATIENCE_S)[0] == "610\n"
    [job] = matrix.json("status", 1)
    # A call that runs again adopts its children, so no task is submitted twice.
    assert (job["total"], job["succeeded"]) == (FIBONACCI_CALLS, FIBONACCI_CALLS)


def test_nothing_stays_of_tasks_own_executors_when_the_program_is_killed(matrix, script):
    script.write("""
        import time, matrix

        def nap():
            open("napping", "w").close()
            time.sleep(1000)

        def outer():
            with matrix.Executor() as pool:
                pool.submit(nap).result()

        with matrix.Executor() as pool:
            for future in [pool.submit(outer), pool.submit(outer)]:
                future.result()
    """)
    running = script.start()
    until((matrix.cwd / "napping").exists)
    running.kill()
    await_stop(matrix)


NESTED = """
    import sys, matrix

    def child(n):
        with open("ran", "a") as file:
            print(n, file=file)
        return 1 / n

    def parent(first):
        return sum(matrix.current_executor().map(child, range(first, 3))) + 0

    with matrix.Executor(name="nested", resume=True) as pool:
        future = pool.submit(parent, int(sys.argv[1]))
        print(future.exception() or future.result())
"""


def test_an_edited_parent_finds_its_children_and_a_withdrawn_one_takes_its_failures(matrix, script):
    matrix("up", "--cores", 1)
    script.write(NESTED)
    assert script.run(0).stdout == "division by zero\n"
    (matrix.cwd / "ran").unlink()
    assert script.run(1).stdout == "1.5\n"
    script.edit("+ 0", "+ 100")
    assert script.run(1).stdout == "101.5\n"
    assert sorted(lines(matrix.cwd / "ran")) == ["1", "2"]
    until(lambda: all(job["succeeded"] == job["total"] for job in matrix.json("status")))


def test_a_script_takes_over_the_local_cluster_of_its_killed_run(matrix, script):
    script.write(
        GATED.replace(
            "with matrix.Executor(",
            'cluster = matrix.LocalCluster(dir=".matrix")\n    with matrix.Executor(',
        )
    )
    first = script.start()
    until(lambda: lines(matrix.cwd / "ran"))
    until(lambda: [job["total"] for job in matrix.json("status")] == [3])
    first.kill()
    second = script.start()
    assert "took over the cluster" in second.stderr.readline()
    (matrix.cwd / "open").touch()
    assert second.communicate(timeout=PATIENCE_S)[0] == "900000\n"
    assert sorted(lines(matrix.cwd / "ran")) == list("abc")
    await_stop(matrix)


def test_a_run_in_a_copied_project_adopts_no_call_of_the_original(matrix, script):
    script.write(GATED.replace("with matrix.Ex", "os.chdir(sys.argv[1])\n    with matrix.Ex"))
    (old := matrix.cwd / "old").mkdir()
    first = script.start("old")
    until(lambda: lines(old / "ran"))
    first.kill()
    matrix("down", "--dir", old / ".matrix")
    shutil.copytree(old, matrix.cwd / "new")
    (matrix.cwd / "new/open").touch()
    assert script.run("new").stdout == "900000\n"


def test_a_script_on_another_host_is_refused_until_it_falls_silent_and_is_then_fenced(
    matrix, script
):
    matrix("up", "--cores", 1)
    script.write("""
        import os, sys, time, matrix, matrix.futures.durable.job as durable

        here = durable.ScriptRun
        durable.ScriptRun = lambda number, program, _, *rest: here(number, program, "login2", *rest)
        with matrix.Executor(name="far", resume=True) as pool:
            print(pool.submit(abs, -1).result(), flush=True)
            if sys.argv[1:]:
                while not os.path.exists("go"):
                    time.sleep(0.01)
                print(pool.submit(abs, -2).exception())
    """)
    first = script.start("waits")
    assert first.stdout.readline() == "1\n"
    assert f"sweep.py (process {first.pid} on login2) has open" in script.run(status=1).stderr
    first.send_signal(signal.SIGSTOP)
    assert script.run().stdout == "1\n"
    first.send_signal(signal.SIGCONT)
    (matrix.cwd / "go").touch()
    assert "a later run of the script has taken over job 1" in first.communicate()[0]
