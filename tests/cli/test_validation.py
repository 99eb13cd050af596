"""Mistakes get one clear message and submit nothing; likely ones get a note."""

import shlex
import subprocess
import sys

import pytest

FILES = {
    "a.csv": b"id,n\nA,1\nB\n",
    "b.csv": b"A,7\nB,8\n",
    "names.csv": b"A,x\nB,y\n",
    "wide": "echo a\n".encode("utf-16-le"),
    "long": b"x" * 200_000,
}


@pytest.fixture
def files(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("no-such-program x ::: 1 2", "no-such-program: command not found"),
        ("./no-such-program ::: 1 2", "./no-such-program: no such file"),
        ("./a.csv x", "chmod +x ./a.csv"),
        ("'echo a; echo b' -j 4", "put options before it"),
        ("--array 5-1 true", "5-1 runs backwards"),
        ("--file missing", "cannot read missing"),
        ("--file a.csv --file b.csv", "--file is given twice"),
        ("--files a.csv b.csv cat", "Quote the pattern"),
        ("--file wide", "UTF-16"),
        ("--csv a.csv echo {id}", "a.csv, line 3"),
        ("--csv b.csv echo {1} {2}", "'7' looks like a task's value"),
        ("--each long echo x", "Linux allows 131,071"),
        ("--stdout {/}.out echo ::: a/x b/x", "tasks 1 and 2 would both write"),
        ("echo a '|' wc", "quote the whole command"),
        ("rm ::: a.csv --dry-run", "Options come before the command"),
        ("-n4 true", "--ranks"),
        ("-N 4 true", "--nodes"),
        ("-q true", "--quiet"),
        ("--halt now,fail=1 true", "--max-fails"),
        ("-j 0 true", "at least 1"),
        ("--timeout 5 true", "a number and a unit"),
        ("--name 12 true", "cannot name a job"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_refused_before_a_cluster_is_started(matrix, files, line, cause):
    said = matrix("run", *shlex.split(line), status=2)
    assert said.stderr.count("matrix:") == 1
    assert cause in said.stderr
    assert not matrix.dir.exists()


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("submit --local-nodes 2 true", "give it to `matrix up` first"),
        ("submit --line-buffer true", "`matrix tail JOB --follow`"),
        ("--json status", "options come after its name"),
        ("help", "`matrix --help` lists the commands"),
        ("logs", "an id, `last`, or a name"),
        ("bench sleep --seconds nan", "not a duration"),
        ("plan --dir anywhere missing.json", "cannot read missing.json"),
    ],
)
def test_wrong_usage_is_told_what_to_type(matrix, line, advice):
    assert advice in matrix(*line.split(), status=2).stderr


def test_up_says_which_options_a_running_cluster_ignores(here):
    assert "For --local-nodes and --lease, run `matrix down` first" in (
        here("up", "--local-nodes", 9, "--lease", "9s", "--json").stderr
    )


@pytest.mark.parametrize(
    ("line", "note", "commands"),
    [
        ("echo ::: a -j4", "-j4 is taken as a value", "echo a\necho -j4\n"),
        ("p --array 1-3", "--array goes to the program", "p --array 1-3\n"),
        ("p :: a b", "Values follow ::: and a space", "p :: a b\n"),
        ("--csv names.csv p {2}", "line 1 is taken as the header, not as a task: A, x", "p y\n"),
        ("--csv names.csv p", "every row runs the same command", "p\n"),
    ],
)
def test_a_likely_mistake_is_noted(matrix, files, line, note, commands):
    said = matrix("run", "--dry-run", *shlex.split(line))
    assert note in said.stderr
    assert said.stdout == commands


def test_a_header_that_is_named_and_a_programs_own_options_get_no_note(matrix, files):
    said = matrix("run", "--dry-run", "--csv", "b.csv", "--env", "V={a}", "p", "--quiet", "{2}")
    assert (said.stdout, said.stderr) == ("p --quiet 8\n", "")


def test_a_pipe_that_is_not_read_is_noted_but_neither_awaited_nor_eaten(here):
    loop = f"while read -r v; do {sys.executable} -m matrix run echo $v; done"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(["bash", "-c", loop], cwd=here.cwd, env=here.env, **pipes) as shell:
        shell.stdin.write(b"a\nb\n")
        shell.stdin.flush()
        assert [shell.stdout.readline() for _ in "ab"] == [b"a\n", b"b\n"]
        assert b"add --each -" in shell.communicate()[1]


@pytest.mark.slow
def test_a_job_that_is_refused_late_leaves_nothing(here):
    before = here.json("status")
    (here.cwd / "list").write_text("touch ran\n" * 20_000 + "#DISBATCH BARRIER\n")
    assert "line 20001" in here("run", "--file", "list", status=2).stderr
    assert "the largest has 2" in here("run", "--cpus", 3, "touch ran", status=2).stderr
    assert here.json("status") == before
    assert not (here.cwd / "ran").exists()


def test_a_deleted_working_directory_stops_only_what_needs_it(here):
    def start_in_a_deleted_directory(*arguments):
        script = f'mkdir gone && cd gone && rmdir ../gone && exec {sys.executable} -m matrix "$@"'
        command = ["bash", "-c", script, "-", *arguments]
        return subprocess.run(command, cwd=here.cwd, env=here.env, capture_output=True, text=True)

    run = start_in_a_deleted_directory("run", "true")
    assert run.returncode == 2
    assert "the working directory has been deleted" in run.stderr
    assert start_in_a_deleted_directory("nodes").returncode == 0


def test_bench_refuses_a_sleep_of_over_a_million_seconds(matrix):
    assert "at most 1,000,000" in matrix("bench", "sleep", "--seconds", "12d", status=2).stderr
