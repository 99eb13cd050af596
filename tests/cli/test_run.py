"""`matrix run` and `submit`, and the options of a job."""

import json
import os
import resource
import time

import pytest

from tests.cli.support import HELD, counts, release, started, words

AWKWARD = [
    b"two  spaces",
    b"it's",
    b'"quoted"',
    b"new\nline",
    b"$(touch pwned)",
    b"`touch pwned`",
    b"-rf",
    b"caf\xe9",
    b"*",
    b"{}",
    b"back\\slash",
]


@pytest.mark.slow
def test_a_task_sees_the_submitters_directory_and_environment_and_its_own_place(here):
    script = "echo $PWD $MINE $MATRIX_TASK $MATRIX_ATTEMPT $MATRIX_CPUS $OMP_NUM_THREADS"
    script += " $MATRIX_DIR $MATRIX_JOB $MATRIX_NODE; cat"
    environment = {**here.env, "MINE": "x"}
    environment.pop("OMP_NUM_THREADS", None)
    said = here("run", "-c", 2, "--array", 7, script, env=environment, input="not for tasks")
    [job], [task] = here.json("status", "last"), here.json("tasks", "last")
    expected = [here.cwd, "x", 7, 1, 2, 2, here.dir, job["job"], *task["nodes"]]
    assert said.stdout.split() == list(map(str, expected))


def test_cwd_env_and_output_files_take_placeholders(here):
    for name in "ab":
        (here.cwd / name).mkdir()
    files = ("--stdout", "out/{}.txt", "--stderr", "none")
    script = 'echo {#} "$V" "${PWD##*/}"; echo noise >&2'
    said = here("run", "--quiet", "--cwd", "{}", "--env", "V=<{}>", *files, script, ":::", *"ab")
    assert (said.stdout, said.stderr) == ("", "")
    assert (here.cwd / "out/b.txt").read_text() == "2 <b> b\n"
    assert "went to files" in here("logs", "last").stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ("cat", "--", ":::", *AWKWARD),
        ("""cat -- {} && test -e './{}' -a -e "./{}" """, ":::", *AWKWARD),
        ("-0", "--each", "-", "cat", "--"),
        ("--files", ".", "cat"),
    ],
    ids=["words", "script", "each", "files"],
)
def test_awkward_file_names_reach_the_task_unchanged(here, arguments):
    for name in AWKWARD:
        (here.cwd / os.fsdecode(name)).write_bytes(name.hex().encode() + b"\n")
    said = here("run", *arguments, input=b"\0".join(AWKWARD), text=False)
    assert sorted(map(bytes.fromhex, said.stdout.decode().split())) == sorted(AWKWARD)
    assert not (here.cwd / "pwned").exists()


def test_a_task_list_saved_on_windows_runs_like_a_clean_one(here):
    (here.cwd / "list").write_bytes(b"\xef\xbb\xbfecho a\r\n\r\n# note\r\necho {} b\r\n")
    assert here("run", "-k", "--file", "list", text=False).stdout == b"a\n{} b\n"


def test_a_script_longer_than_the_kernels_argument_limit_runs(here):
    (here.cwd / "list").write_text(f"echo {'x' * 300_000} | wc -c\n")
    assert here("run", "--file", "list").stdout == "300001\n"


def test_a_huge_environment_reaches_the_task(here):
    huge = {f"HUGE{n}": "x" * 100_000 for n in range(10)}
    said = here("run", "echo ${#HUGE0} ${#HUGE9}", env=here.env | huge)
    assert said.stdout == "100000 100000\n"


def test_a_broken_pipeline_fails_with_advice_unless_pipefail_is_off(here):
    assert "add --no-pipefail" in here("run", "yes | head -1", status=1).stderr
    assert here("run", "--no-pipefail", "yes | head -1").stdout == "y\n"


def test_an_allowed_empty_source_succeeds(here):
    assert "0 tasks succeeded" in here("run", "--allow-empty", "echo", ":::").stderr


def test_retries_are_extra_attempts(here):
    script = "echo $MATRIX_ATTEMPT; test $MATRIX_ATTEMPT -ge {}"
    tasks = here.json("run", "-k", "--retries", 2, script, ":::", 1, 3, 4, status=1)
    got = [(task["state"], task["attempts"]) for task in tasks]
    assert got == [("succeeded", 1), ("succeeded", 3), ("failed", 3)]
    assert here("logs", "last").stdout == "1\n3\n3\n"


def test_a_task_that_outlasts_its_timeout_and_grace_is_killed(here):
    script = "trap '' TERM; sleep 600"
    said = here("run", "--timeout", "200ms", "--grace", "100ms", script, status=1)
    assert "timed out after 0.2s" in said.stderr
    assert here.json("tasks", "last")[0]["reason"] == "timeout"


def test_max_fails_cancels_the_rest_and_json_still_lists_every_task(here):
    arguments = ("--max-fails", 2, "-j", 1, "--array", "1-2000", "sleep 0.05; false")
    tasks = here.json("run", *arguments, status=1)
    assert sorted(task["index"] for task in tasks) == list(range(1, 2001))
    states = [task["state"] for task in tasks]
    assert states.count("failed") >= 2
    assert set(states) == {"failed", "cancelled"}


@pytest.mark.parametrize("limit", [("-j", 4, "--array", "1-24"), ("--array", "1-24%4")])
def test_a_limit_on_running_tasks_is_reached_but_never_passed(here, limit):
    script = f"echo +1 >> trace; {HELD}; sleep 0.05; echo -1 >> trace"
    run = here.start("run", *limit, script)
    here.until(lambda: started(here) >= 4)
    assert here.until(lambda: (now := counts(here)).get("running", 0) >= 4 and now) == {
        "running": 4,
        "ready": 20,
    }
    release(here)
    assert run.wait() == 0
    steps = list(map(int, words(here.cwd / "trace")))
    assert len(steps) == 48
    assert max(sum(steps[:end]) for end in range(48)) == 4


@pytest.mark.slow
def test_higher_priority_runs_first(matrix):
    matrix("up", "--cores", 1)
    matrix("submit", HELD)
    matrix.until(lambda: started(matrix))
    for priority in (-1, 5, 0):
        matrix("submit", "--priority", priority, "--array", "1-3", f"echo {priority} >> order")
    matrix.until(lambda: "waiting on" in matrix("explain", "last").stdout)
    release(matrix)
    matrix("wait", 2)
    assert words(matrix.cwd / "order") == ["5"] * 3 + ["0"] * 3 + ["-1"] * 3


@pytest.mark.slow
def test_more_slots_than_descriptors_blames_no_task(matrix):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))

    said = matrix("run", "--cores", 400, "--array", "1-400", "sleep 1; echo {}", preexec_fn=limit)
    assert sorted(map(int, said.stdout.split())) == list(range(1, 401))
    assert {task["attempts"] for task in matrix.json("tasks", "last")} == {1}


def test_json_has_the_documented_fields(here):
    began = time.time()
    [job] = here.json("submit", "--name", "fields", "exit {}", ":::", 0, 3)
    assert (job["name"], job["total"]) == ("fields", 2)
    [finished] = here.json("wait", "fields", status=1)
    zero = dict.fromkeys(["waiting", "ready", "running", "cancelled", "skipped"], 0)
    assert finished == {**job, **zero, "succeeded": 1, "failed": 1}
    assert here.json("status", job["job"]) == [finished]
    [task] = here.json("tasks", "fields", "--state", "failed")
    known = {"index": 2, "name": None, "command": "exit 3", "input": ["3"], "state": "failed"}
    known |= {"exit_code": 3, "reason": "exit", "attempts": 1, "cpus": 1}
    assert task.items() >= known.items()
    assert began <= task["started"] <= task["ended"] <= time.time()
    assert "max_rss_bytes" in task
    nodes = here.json("nodes")
    assert task["nodes"][0] in {node["name"] for node in nodes}
    assert [(node["state"], node["cores"]) for node in nodes] == [("up", 2)] * 4
    assert all(os.path.isdir(node["state_dir"]) and node["host"] for node in nodes)


def test_bench_reports_its_figures(here):
    figures = json.loads(here("bench", "sleep", "--json", "--tasks", 16, "--seconds", 0.05).stdout)
    assert figures["tasks"] == 16
    assert figures["tasks_per_second"] == pytest.approx(16 / figures["seconds"])
    assert figures["efficiency"] == pytest.approx(16 * 0.05 / 8 / figures["seconds"])


def test_a_shape_is_said_to_be_ignored_when_a_cluster_is_up(here):
    said = here("run", "--local-nodes", 2, "--cores", 1, "true").stderr
    assert "--local-nodes and --cores are ignored: a cluster is already up, with 4 nodes" in said


def test_a_plain_run_loads_nothing_that_only_options_need(here):
    said = here("run", "true", env=here.env | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "matrix.cli.options.job_spec" in loaded
    assert loaded.isdisjoint({"sqlite3", "csv", "tomllib", "matrix.report", "matrix.futures"})
