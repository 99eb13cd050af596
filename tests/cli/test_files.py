"""Inputs and outputs as a task runs, `foreach`, resources for each row, and their mistakes."""

import pytest

import matrix as package
from tests.cli.campaigns import RESUME, resume, save, take_ran, write
from tests.cli.support import HELD, counts, release, started, words

EACH = {"name": "a-{s}", "foreach": "s.csv"}


@pytest.mark.slow
def test_a_cell_is_data_in_every_key(here):
    odd = "$(touch x) [1]*"
    write(
        here,
        **{"s.csv": f"Sample ID;n\r\n{odd};2\r\n\r\nplain;1\r\n", f"{odd}.in": "", "plain.in": ""},
    )
    first = {"name": "a-{#}", "foreach": "s.csv", "cpus": "{n}", "env": {"S": "{sample_id}"}}
    first |= {"command": 'echo "$S" $MATRIX_CPUS {name} > {sample_id}.out'}
    first |= {"inputs": "{sample_id}.in", "outputs": "{sample_id}.out"}
    second = {
        "name": "b-{#}",
        "foreach": "s.csv",
        "after": "a-{#}",
        "command": "cat {sample_id}.out",
    }
    save(here, first, second, {"name": "{plain}", "after": "b-*", "command": "echo {n}"})
    assert here("run", "-k", *RESUME).stdout == f"{odd} 2 a-1\nplain 1 a-2\n{{n}}\n"
    assert not (here.cwd / "x").exists()
    assert here("logs", "last", "b-*").stdout == here("logs", "last", "3-4").stdout != ""
    assert here("explain", "last", "a-?").stdout.count("succeeded") == 2


@pytest.mark.parametrize(
    ("tasks", "said"),
    [
        ([EACH | {"command": "echo {t}"}], "task 'a-{s}': {t} names no column"),
        ([EACH | {"name": "a-{k}"}], "1 (s.csv, line 2) and 2 (s.csv, line 4) are both 'a-1'"),
        ([EACH | {"outputs": "./{k}"}], "(s.csv, line 4): it and task 'a-x' (s.csv, line 2) would"),
        ([EACH | {"mem": "{mem}"}], "'a-y' (s.csv, line 4): mem: 'lots' is not a size"),
        ([EACH | {"name": "a"}], 'needs a placeholder, as in "a-{s}"'),
        ([EACH, {"name": "b", "after": "c-*"}], "after 'c-*', and that matches no other task"),
        ([EACH | {"command": "echo $(({s}))"}], "(s.csv, line 2): it has the value 'x'"),
        ([EACH | {"foreach": "t.csv"}], "t.csv"),
        ([{"name": "a-{1}", "foreach": "bare.csv"}], "taken as the header, but 'x.fq' looks like"),
        (
            [EACH | {"inputs": "{s}.fq"}],
            "(s.csv, line 4): its input 'y.fq' is missing, and no task",
        ),
        ([EACH | {"cpus": "{n}"}], "'a-y' (s.csv, line 4): no node can run this task"),
        (
            [{"name": "a", "inputs": "*.txt"}, {"name": "b", "outputs": "b.txt", "after": "a"}],
            "A task also comes after those that make its inputs.",
        ),
    ],
)
@pytest.mark.slow
def test_a_mistake_in_a_workflow_is_refused_with_its_row(here, tasks, said):
    write(
        here,
        **{"s.csv": "s,k,mem,n\nx,1,1G,1\n\ny,1,lots,99\n", "x.fq": "", "bare.csv": "x.fq\ny.fq\n"},
    )
    save(here, *tasks)
    assert said in here("run", *RESUME, status=2).stderr
    assert not take_ran(here)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--mem", "{mem}"), "task 2 (s.csv, line 3): mem: 'lots' is not a size"),
        (("--outputs", "{k}"), "task 1 (s.csv, line 2) and task 2 (s.csv, line 3) would both"),
        (("--inputs", "{s}*.fq"), "task 1 (s.csv, line 2): its input 'x*.fq' matches nothing"),
        (("--dry-run", "--inputs", "{s}"), "its input 'y' is missing"),
        (("--redo", "1"), "--redo goes with --resume"),
    ],
)
def test_a_mistake_on_the_command_line_is_refused_with_its_row(here, options, said):
    write(here, **{"s.csv": "s,k,mem\nx,1,1G\ny,1,lots\n"})
    assert said in here("run", "--csv", "s.csv", *options, "echo {s} >> ran", status=2).stderr
    assert not take_ran(here)


@pytest.mark.slow
def test_a_missing_input_supersedes_nothing(here):
    write(here, a="")
    run = ("submit", "--resume", "--inputs", "{}", HELD, ":::", "a")
    here(*run)
    here.until(lambda: started(here))
    here(*run, "b", status=2)
    release(here)
    here("wait", "last")


@pytest.mark.slow
def test_a_task_fails_without_its_output_or_input_unless_that_shows_late(here):
    save(
        here,
        {"name": "lazy", "outputs": "never"},
        {"name": "after-lazy", "inputs": "never"},
        {"name": "vague"},
        {"name": "after-vague", "after": "vague", "inputs": "unknown"},
        {"name": "remote", "outputs": "late", "command": "touch asked"},
        {"name": "after-remote", "inputs": "late"},
    )
    run = here.start("run", *RESUME)
    here.until((here.cwd / "asked").exists)
    write(here, late="")
    said = run.communicate()[1]
    assert "its output 'never' is missing" in said
    assert "its input 'unknown' is missing" in said
    ends = [row["reason"] or row["state"] for row in here.json("tasks", "last")]
    assert ends == ["output", "skipped", "succeeded", "launch", "succeeded", "succeeded"]


@pytest.mark.slow
def test_any_rank_of_a_multi_node_task_may_write_its_output(here):
    save(
        here,
        {"name": "a", "ranks": 5, "outputs": "x", "command": "[ $MATRIX_RANK != 4 ] || date > x"},
    )
    assert (resume(here), resume(here)) == (["a"] * 5, [])


@pytest.mark.slow
def test_each_row_has_its_own_limits_however_many_differ(here):
    rows = [f"true,{100 + n}M,{1000 + n}s" for n in range(40)]
    hog = "python3 -c 'import time; x = bytearray(530 << 20); time.sleep(60)'"
    rows += [f"{hog},513M,1h", "true,575M,1h", "sleep 60,100M,1.01s", "true,100M,1.12s"]
    write(here, **{"s.csv": "command,mem,time\n" + "\n".join(rows)})
    options = ("--csv", "s.csv", "--mem", "{mem}", "--timeout", "{time}")
    said = here("run", *options, "bash", "-c", "{command}", status=1).stderr
    assert "over its limit of 513.0 MiB" in said
    assert "timed out after 1.0s" in said
    assert counts(here) == {"succeeded": 42, "failed": 2}


def test_rows_choose_their_cores_and_ranks(here):
    write(here, **{"s.csv": "n,r\n1,1\n2,1\n1,3\n"})
    here("run", "--csv", "s.csv", "--cpus", "{n}", "--ranks", "{r}", "true")
    assert [row["cpus"] for row in here.json("tasks", "last")] == [1, 2, 3]


@pytest.mark.slow
def test_cancel_takes_names_and_ranges(here):
    save(here, *({"name": name, "command": HELD} for name in ("a-1", "a-2", "b", "c", "d")))
    here("submit", *RESUME)
    assert "2 tasks cancelled" in here("cancel", "last", "a-*").stderr
    here("cancel", "last", "4-9")
    release(here)
    here("wait", "last", status=1)
    assert [row["name"] for row in here.json("tasks", "last", "--state", "succeeded")] == ["b"]


@pytest.mark.slow
def test_commands_with_options_of_their_own_share_a_few_specs(here):
    (here.cwd / "sub").mkdir()
    with package.Executor(here.dir) as pool:
        futures = [
            pool.options(
                env={"N": str(n)}, mem=(100 + n) << 20, cwd=here.cwd / "sub", stdout=f"{n}.log"
            ).shell("echo $N; echo $N > $N.out", outputs=f"{n}.out")
            for n in range(60)
        ]
        assert not any(future.result().returncode for future in futures)
        assert len(pool._job.specs._ids) < 40
    assert words(here.cwd / "sub/59.log") == words(here.cwd / "sub/59.out") == ["59"]
    assert here.json("tasks", pool.job)[0]["input"] == ["echo $N; echo $N > $N.out"]


@pytest.mark.slow
def test_shell_fails_without_an_input_or_an_output(here):
    with package.Executor(here.dir) as pool:
        lazy = pool.shell("true", outputs=[here.cwd / "[x]"])
        blind = pool.options(cwd=here.cwd).shell("true", inputs="*.in")
        with pytest.raises(ValueError, match="options for shell"):
            pool.options(inputs="x").submit(abs, 1)
    assert (lazy.exception().reason, blind.exception().reason) == ("output", "launch")
    assert "/[x]' is missing" in str(lazy.exception())
