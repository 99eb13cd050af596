"""The command line on durable jobs, which have withdrawn tasks and children."""

import shutil

import pytest

import matrix as package
from matrix.client.query import read_ahead
from matrix.client.query.jobs import find_job
from matrix.client.query.reader import JobReader
from matrix.client.query.selection import select_in, selected
from matrix.client.session import Session
from matrix.client.tables import open_table
from matrix.cluster.directory import Directory
from matrix.futures.durable.stored import RECORD_BYTES
from matrix.model.job import FIRST_CHILD_INDEX, IDENTITY_BYTES
from matrix.model.requests import home_of
from tests.conftest import PATIENCE_S, until
from tests.faults.support import epoch, kill_everything, lines, view

pytestmark = pytest.mark.slow

SWEEP = """
    import os, matrix

    def check(n):
        print("checked", n)
        if n == 1 and os.path.exists("broken"):
            raise ValueError("bad input")
        return n

    with matrix.Executor(name="sweep", resume=True) as pool:
        ends = [pool.submit(abs, pool.submit(check, n)) for n in range(3)]
        print([end.exception() is None for end in ends])
"""
NESTED = """
    import os, time, matrix

    def leaf(n):
        with open("ran", "a") as file:
            print(n, file=file)
        while os.path.exists("hold"):
            time.sleep(0.01)
        assert not (n == 2 and os.path.exists("broken"))
        return n

    def total(count):
        return sum(matrix.current_executor().submit(leaf, n).result() for n in range(count))

    with matrix.Executor(name="nested", resume=True) as pool:
        print(pool.submit(total, 20).result())
"""
CURRENT = [1, 2, 5, 6, 7, 8]


@pytest.fixture
def rerun(matrix, script):
    """Tasks 3 and 4 are withdrawn, 7 has failed in their place, and 8 is skipped."""
    (matrix.cwd / "broken").touch()
    script.write(SWEEP)
    assert [script.run().stdout.splitlines()[-1] for _ in range(2)] == ["[True, False, True]"] * 2


def indexes(matrix, command, *arguments):
    return [row["index"] for row in matrix.json(command, "sweep", *arguments)]


@pytest.mark.parametrize("is_up", [False, True])
def test_no_command_shows_a_withdrawn_task(matrix, rerun, is_up):
    if is_up:
        matrix("up", "--cores", 1)
    assert [len(matrix.json("results", "sweep", *some)) for some in ((), ["2-7"])] == [6, 4]
    for command in "tasks", "logs":
        assert indexes(matrix, command) == CURRENT
    for command in "explain", "logs":
        assert indexes(matrix, command, "2-7") == [2, 5, 6, 7]
    assert set(indexes(matrix, "story", "2-5")) == {2, 5}
    for command in "explain", "tail", "cancel":
        assert "has no task 3 any more" in matrix(command, "sweep", 3, status=2).stderr
    [row] = matrix.json("status")
    assert (row["total"], row["failed"], row["skipped"], row["command"]) == (6, 1, 1, "sweep.py")
    report = matrix("report", "sweep").stdout
    assert ("task 3" in report, "task 7" in report, "2 runs" in report) == (False, True, True)
    assert matrix.json("simulate", "--job", "sweep", "--cores", 2)[0]["tasks"] == 6

    said = matrix("wait", "sweep", status=1).stderr
    assert "| ValueError: bad input" in said
    assert "run sweep.py again" in said
    assert "--resume" not in said
    assert 'raise ValueError("bad input")' in matrix("explain", "sweep", 7).stdout


@pytest.mark.parametrize("chosen", [(), ("1-7", "--mem", "500M")])
def test_a_retry_runs_only_current_calls_and_the_script_finds_them(matrix, script, rerun, chosen):
    (matrix.cwd / "broken").unlink()
    matrix("up", "--cores", 1)
    matrix("hold", "sweep")
    said = matrix("retry", "sweep", *chosen).stderr
    assert ("1 task, and 1 skipped for them" if chosen else "retrying 2 tasks") in said
    assert "--resume" not in said
    matrix("update", "sweep", "-j", 1)
    logs = matrix.start("logs", "sweep", "--follow", "--json")
    matrix("release", "sweep")
    assert len(logs.communicate(timeout=PATIENCE_S)[0].splitlines()) == len(CURRENT)
    assert "6 tasks succeeded" in matrix("wait", "sweep").stderr
    assert matrix.json("tasks", "sweep")[4]["memory_limit_bytes"] == (500 << 20 if chosen else None)
    assert "found 6 of 6" in script.run().stderr


def test_a_command_line_job_of_the_same_name_leaves_it_alone(matrix, script, rerun):
    before = matrix.json("tasks", 1)
    for _ in range(2):
        matrix("run", "--name", "sweep", "--resume", "true")
    assert matrix.json("tasks", 1) == before
    assert "found 4 of 6" in script.run().stderr
    matrix("forget", 1)
    assert "found" not in script.run().stderr


def test_a_retry_of_a_failed_parent_repeats_only_the_child_that_failed(matrix, script):
    matrix("up", "--cores", 1)
    (matrix.cwd / "broken").touch()
    script.write(NESTED)
    script.run(status=1)
    matrix("wait", "nested", status=1)
    (matrix.cwd / "broken").unlink()
    matrix("retry", "nested", 1)
    assert "21 tasks succeeded" in matrix("wait", "nested").stderr
    assert lines(matrix.cwd / "ran") == list(map(str, [0, 1, 2, *range(2, 20)]))


@pytest.mark.parametrize("end", ["down", "kill"])
def test_a_task_that_waits_for_a_child_at_a_stop_runs_again(matrix, script, end):
    matrix("up", "--local-nodes", 2, "--cores", 1)
    (matrix.cwd / "hold").touch()
    script.write(NESTED)
    program = script.start()
    until(lambda: lines(matrix.cwd / "ran"))
    matrix("down") if end == "down" else kill_everything(matrix)
    assert "run this program again" in program.communicate(timeout=PATIENCE_S)[1]
    [row] = matrix.json("status", "--active")
    assert (row["ready"], row["failed"]) == (row["total"], 0)
    assert len(matrix.json("tasks", "nested")) == row["total"]
    assert "another run of sweep.py" in matrix("wait", "nested", status=3).stderr
    (matrix.cwd / "hold").unlink()
    matrix("up", "--cores", 1)
    assert "21 tasks succeeded" in matrix("wait", "nested").stderr


def test_small_chunks_are_read_together(matrix, script, monkeypatch):
    matrix("up", "--cores", 1)
    script.write(NESTED)
    script.run()
    matrix("wait", "nested")
    with open_table(Directory(matrix.dir)) as table:
        reader = find_job(table, "nested")
        one_by_one = list(JobReader(table, reader.job).tasks(iter(reader.chunks())))
        monkeypatch.setattr(read_ahead, "BATCH_TASKS", 7)
        assert all(reader.spec(task.spec_id) for task in one_by_one)  # Now they are cached.
        monkeypatch.delattr(Session, "get")
        assert list(reader.tasks()) == one_by_one
        children = select_in(reader, f"{FIRST_CHILD_INDEX}-{one_by_one[14].index}")
        assert list(selected(reader, children)) == one_by_one[1:15]


def test_a_rerun_makes_again_the_calls_that_were_lost_with_every_copy(matrix, script):
    assert IDENTITY_BYTES == RECORD_BYTES
    matrix("up", "--local-nodes", 4, "--cores", 1)
    script.write("""
        import matrix

        with matrix.Executor(name="sweep", resume=True) as pool:
            print(sum(pool.submit(abs, n).result() for n in range(20)))
    """)
    script.run()
    matrix("down")
    copies = [set(view(matrix).copies[home_of(1, n, view(matrix).partitions)]) for n in range(20)]
    doomed = next(one for one in reversed(copies) if one != copies[0])
    for name in doomed:
        shutil.rmtree(epoch(matrix).store(name))
    matrix("up", "--accept-loss")
    matrix("wait", "sweep", status=None)
    lost = copies.count(doomed)
    assert len(list(package.load("sweep", matrix.dir))) == 20 - lost
    again = script.run()
    assert again.stdout == "190\n"
    assert f"found {20 - lost} of 20" in again.stderr
    assert "job 1: 20 tasks succeeded" in matrix("wait", "sweep").stderr
