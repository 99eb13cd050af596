"""What makes a success stale under `--resume`, and what does not."""

import shutil

import pytest

from tests.cli.campaigns import RESUME, resume, save, take_ran, whys, write
from tests.cli.support import HELD, counts, release, started, words

COPY = ("--resume", "--inputs", "{}", "--outputs", "{}.out", "echo {} >> ran; cp {} {}.out", ":::")


@pytest.mark.slow
def test_a_changed_input_and_a_deleted_output_run_again_and_say_why(here):
    write(here, a="1", b="1", c="1")
    here("run", *COPY, "a", "b", "c")
    take_ran(here)
    write(here, a="2", c="1")
    (here.cwd / "b.out").unlink()
    expected = {1: "its input 'a' has changed", 2: "its output 'b.out' is missing"}
    assert whys(here, *COPY, "a", "b", "c") == expected
    here("run", *COPY, "a", "b", "c")
    assert take_ran(here) == ["a", "b"]


@pytest.mark.slow
@pytest.mark.parametrize("first", [{}, {"outputs": "x"}])
def test_a_command_that_is_edited_back_runs_with_its_descendants(here, first):
    for word in "ABA":
        make = {"name": "make", "command": f"echo {word} > x", **(first if word == "A" else {})}
        save(here, make, {"name": "use", "command": "cp x y", "after": "make"}, {"name": "free"})
        ran = resume(here)
    assert (ran, words(here.cwd / "y")) == (["make", "use"], ["A"])


@pytest.mark.slow
def test_another_workflow_with_the_same_names_is_no_edit(here):
    save(here, {"name": "prepare", "command": "echo A > x"})
    save(here, {"name": "prepare", "command": "echo B > y"}, file="other.toml")
    resume(here)
    here("run", "--workflow", "other.toml")
    assert not whys(here)


@pytest.mark.slow
def test_an_output_counts_as_edited_by_hand_unless_another_job_may_have_written_it(here):
    first = ("--resume", "--outputs", "x", "echo A > x")
    here("run", *first)
    write(here, x="edited")
    assert "1 already done" in here("run", *first).stderr
    [other] = here.json("submit", "--outputs", "x", "echo B > x")
    here("wait", other["job"])
    assert f"job {other['job']} has it as an output too" in whys(here, *first)[1]
    here("forget", other["job"])
    assert "is forgotten" in whys(here, *first)[1]


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [{"outputs": "x"}, {}])
def test_an_unfinished_older_version_is_superseded_or_named(here, outputs):
    save(here, {"name": "make", "command": f"{HELD}; echo old > x", **outputs})
    [old] = here.json("submit", *RESUME)
    save(here, {"name": "make", "command": "echo new > x", **outputs})
    said = here("run", *RESUME).stderr
    wanted = "supersedes unfinished jobs: {}" if outputs else "run `matrix cancel {}`"
    assert wanted.format(old["job"]) in said
    release(here)
    here("wait", old["job"], status=int(bool(outputs)))


@pytest.mark.slow
@pytest.mark.parametrize("output", ["d", "d/*"])
def test_an_output_may_gain_files_but_not_lose_its_own(here, output):
    run = ("--resume", "--outputs", output, "mkdir -p d; touch d/a d/b")
    here("run", *run)
    write(here, **{"d/index": ""})
    assert "1 already done" in here("run", *run).stderr
    (here.cwd / "d/index").unlink()
    assert not whys(here, *run)
    (here.cwd / "d/b").unlink()
    assert whys(here, *run) == {1: f"files are missing from its output {output!r}"}


@pytest.mark.slow
def test_a_task_runs_when_an_input_or_an_earlier_job_is_taken_away(here):
    write(here, a="", b="")
    for name in "ab":
        here("run", "--name", name, "echo", name)
    for option in ("--inputs", "--after"):
        here("run", option, "a", option, "b", "echo", option)
        assert not whys(here, "--resume", option, "b", option, "a", "echo", option)
        assert whys(here, "--resume", option, "a", "echo", option)


@pytest.mark.slow
def test_a_stream_that_is_read_is_an_output_and_no_row_gets_anothers_success(here):
    make = {"name": "make-{s}", "foreach": "s.csv", "stdout": "{s}.txt"}
    write(here, **{"s.csv": "s\na\nb\n"})
    text = '[[task]]\nname = "t-{s}"\nforeach = "s.csv"\ncommand = "date"\nstdout = "{s}.log"'
    write(here, **{"flow.toml": text})
    resume(here)
    write(here, **{"s.csv": "s\na\nz\n"})
    assert list(whys(here)) == ["t-z"]
    save(here, {"name": "use", "inputs": "*.txt"}, make)
    resume(here)
    (here.cwd / "a.txt").unlink()
    assert resume(here) == ["make-a", "use"]


@pytest.mark.slow
def test_a_rerun_that_is_cancelled_spoils_only_the_tasks_that_it_began(here):
    run = ("--stdout", "{}.log", "--array", "1-3", HELD)
    release(here)
    here("run", *run)
    (here.cwd / "go").unlink()
    here("submit", "-j", 1, *run)
    here.until(lambda: counts(here).get("running"))
    here("cancel", "last")
    assert list(whys(here, "--resume", *run)) == [1]


@pytest.mark.slow
def test_a_half_written_output_never_counts(here):
    command = "test -e out || { echo half > out; grep -q good in && cp in out; }"
    run = ("--resume", "--inputs", "in", "--outputs", "out", command)
    write(here, **{"in": "good"})
    here("run", *run)
    write(here, **{"in": "bad"})
    (here.cwd / "out").unlink()
    here("run", *run, status=1)
    write(here, **{"in": "good"})
    assert "is not as it left it, and it failed in job" in whys(here, *run)[1]
    assert "its output 'out' is from before it ran" in here("run", *run, status=1).stderr
    assert here.json("tasks", "last")[0]["reason"] == "output"


@pytest.mark.slow
def test_the_merge_runs_when_a_sample_leaves_and_is_told_of_what_that_left(here):
    call = {
        "name": "call-{s}",
        "foreach": "s.csv",
        "command": "touch {s}.vcf",
        "outputs": "{s}.vcf",
    }
    save(here, call, {"name": "merge", "inputs": "*.vcf"})
    write(here, **{"s.csv": "s\na\nb\n"})
    assert resume(here) == ["call-a", "call-b", "merge"]
    write(here, **{"s.csv": "s\na\n"})
    assert whys(here) == {"merge": "the tasks that it comes after have changed"}
    for _ in range(2):
        assert "has left the workflow once wrote: 'b.vcf'" in here("run", *RESUME).stderr
    assert take_ran(here) == ["merge"]
    (here.cwd / "b.vcf").unlink()
    assert "note" not in here("run", *RESUME).stderr
    assert take_ran(here) == ["merge"]


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--after", "--after-any"])
def test_a_job_runs_again_when_the_one_before_it_has_other_runs(here, option):
    for values, ran in (("ab", ["merge"]), ("ab", []), ("abc", ["merge"]), ("ac", ["merge"])):
        here("submit", "--resume", "--name", "parts", "echo", ":::", *values)
        here("run", "--resume", option, "parts", "echo merge >> ran")
        assert take_ran(here) == ran


@pytest.mark.slow
def test_after_each_runs_only_the_tasks_whose_own_parent_has_run(here):
    for redo, ran in (((), ["1", "2"]), (("--redo", 2), ["2"])):
        here("submit", "--resume", *redo, "--name", "parts", "--array", "1-2", "echo {}")
        here("run", "--resume", "--after-each", "parts", "--array", "1-2", "echo {} >> ran")
        assert take_ran(here) == ran


@pytest.mark.slow
def test_a_variable_that_the_command_names_counts_unless_each_allocation_has_its_own(here):
    command = "echo $T > x; echo $TMPDIR $SSH_CONNECTION >> ran"
    for number, (value, done) in enumerate(((300, 0), (400, 0), (400, 1), (300, 0))):
        env = here.env | {"T": str(value), "U": str(number), "SSH_CONNECTION": str(number)}
        assert f"{done} already done" in here("run", "--resume", command, env=env).stderr
        assert words(here.cwd / "x") == [str(value)]
    assert whys(here, "--resume", command)[1].endswith("ran it with another $T")


@pytest.mark.slow
def test_other_ranks_files_and_array_elements_get_a_note_and_resources_none(here):
    def said(*options, **variables):
        run = ("run", "--dry-run", "--resume", *options, "true")
        return here(*run, env=here.env | variables).stderr

    here("run", "true")
    quiet = "matrix: 1 already done, 0 to run\n"
    assert said("--cpus", 2, "--mem", "1G", "--timeout", "1h", "-j", 1) == quiet
    assert "ran without --ranks 2.\nTo run it again, add --redo 1." in said("--ranks", 2)
    assert "ran without --stdout log." in said("--stdout", "log")
    assert "the batch array's element 7" in said(SLURM_ARRAY_TASK_ID="7")


@pytest.mark.slow
def test_an_unused_column_and_a_move_of_the_project_rerun_nothing(matrix):
    run = (
        "--resume",
        "--csv",
        "s.csv",
        "--inputs",
        "{s}",
        "--outputs",
        "{s}.{rep}",
        "--mem",
        "{mem}",
    )
    run += ("--stdout", "{s}.{rep}", "cat", "{s}")
    old, new = matrix.cwd / "old", matrix.cwd / "new"
    write(matrix, **{"old/a": "1", "old/s.csv": "s,rep,mem\na,x,90M\na,y,90M\n"})
    matrix("run", *run, cwd=old)
    shutil.move(old, new)
    write(matrix, **{"new/s.csv": "notes,s,rep,mem\nnew,a,z,99M\nold,a,y,99M\nold,a,x,99M\n"})
    assert list(whys(matrix, *run, cwd=new)) == [1]
    assert "2 already done, 1 to run" in matrix("run", *run, cwd=new).stderr


@pytest.mark.slow
def test_redo_runs_tasks_and_descendants_and_is_not_forgotten_if_it_is_cut_short(here):
    tasks = [
        {"name": name, "command": f"touch {name}", "outputs": name} for name in ("a-1", "a-2", "b")
    ]
    save(here, *tasks, {"name": "c", "after": "a-1"})
    resume(here)
    assert resume(here, "--redo", "a-*") == ["a-1", "a-2", "c"]
    assert resume(here, "--redo", "2-3", "--redo", "c") == ["a-2", "b", "c"]
    assert "no such task" in here("run", "--redo", "z", *RESUME, status=2).stderr
    here("submit", "--array", "1-8", "--priority", 1, HELD)
    here.until(lambda: started(here) == 8)
    here("submit", "--redo", "b", *RESUME)
    here("cancel", "last")
    release(here)
    assert resume(here) == ["b"]


@pytest.mark.slow
def test_successes_from_before_files_were_declared_count_and_are_watched_from_then_on(here):
    tasks = [{"name": "a", "command": "cp in x"}, {"name": "b", "command": "cp x y", "after": "a"}]
    tasks.append({"name": "c", "command": "cat x y", "after": "b"})
    write(here, **{"in": "1"})
    save(here, *tasks)
    resume(here)
    files = (
        {"inputs": "in", "outputs": "x"},
        {"inputs": "x", "outputs": "y"},
        {"inputs": ["x", "y"]},
    )
    save(here, *map(dict.__or__, tasks, files))
    said = here("run", *RESUME).stderr
    assert "3 already done" in said
    assert "taken to be unchanged" in said
    write(here, **{"in": "2"})
    assert resume(here) == ["a", "b", "c"]


@pytest.mark.slow
def test_running_tasks_are_adopted_unless_their_input_has_changed(matrix):
    script = f"echo {{}} >> ran; cp {{}} {{}}.out; {HELD}; seq 9000"
    run = ("--resume", "--inputs", "{}", script, ":::")
    write(matrix, a="1", b="1", c="1", d="1")
    matrix("up", "--cores", 4)
    matrix("submit", *run, "a", "b", "c")
    matrix.until(lambda: counts(matrix) == {"running": 3} and started(matrix) == 3)
    write(matrix, b="2")
    resumed = matrix.start("run", *run, "a", "b", "d")
    matrix.until(lambda: len(words(matrix.cwd / "ran")) == 5 and counts(matrix) == {"running": 3})
    assert counts(matrix, 1) == {"running": 1, "cancelled": 2}
    release(matrix)
    printed, said = resumed.communicate()
    assert "1 running task adopted" in said
    assert (resumed.returncode, take_ran(matrix)) == (0, ["a", "b", "b", "c", "d"])
    assert words(matrix.cwd / "b.out") == ["2"]
    matrix("forget", 1)
    assert matrix("logs", 2).stdout == printed == "".join(f"{n}\n" for n in range(1, 9001)) * 3
    assert "3 already done" in matrix("run", *run, "a", "b", "d").stderr


@pytest.mark.slow
def test_an_adopted_task_is_adopted_again_and_dies_with_the_job_that_has_it(here):
    run = ("submit", "--resume", "--ranks", 3, f"echo $MATRIX_RANK >> ran; {HELD}")
    [first] = here.json(*run)
    here.until(lambda: counts(here) == {"running": 1} and len(words(here.cwd / "ran")) == 3)
    for _ in range(2):
        assert "1 running task adopted" in here(*run).stderr
    assert here("explain", "last", 1).stdout.startswith("task 1 running")
    here("cancel", "last")
    assert counts(here) == counts(here, first["job"]) == {"cancelled": 1}
    assert take_ran(here) == ["0", "1", "2"]


@pytest.mark.slow
def test_a_campaign_is_one_row_and_one_report(matrix):
    run = ("run", "--resume", "--cores", 2, "test -e {}", ":::", *"abc")
    for name in "abc":
        write(matrix, **{name: ""})
        matrix(*run, status=int(name != "c"))
    status = matrix("status")
    assert [line.split()[0] for line in status.stdout.splitlines()] == ["JOB", "3"]
    assert "carry them on with --resume: 1, 2" in status.stderr
    assert len(matrix.json("status")) == 3
    [report] = matrix.json("report", "last")
    assert sorted(task["index"] for task in report["slowest"]) == [1, 2, 3]
    assert report["seconds"] == pytest.approx(
        sum(one["seconds"] for one in report["slowest"]), abs=1e-4
    )
