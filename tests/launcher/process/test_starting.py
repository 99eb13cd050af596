import os
import shutil
import signal

import pytest

from matrix.model.resources import Demand
from tests.launcher.harness import ENVIRONMENT, needing_a_fork, pattern, variables


def install(path, text, mode=0o755):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text)
    path.chmod(mode)


def on_path(*directories):
    return {b"PATH": b":".join([*map(os.fsencode, directories), ENVIRONMENT[b"PATH"]])}


def test_outcomes_read_as_a_shell_reports_them(daemon):
    outcomes = [daemon.run(script) for script in ("true", "exit 3", "kill -USR1 $$")]
    assert [(outcome.reason, outcome.exit_code) for outcome in outcomes] == [
        (None, 0),
        ("exit", 3),
        ("signal", 128 + signal.SIGUSR1),
    ]
    assert all(outcome.started <= outcome.ended for outcome in outcomes)


def test_a_task_leads_its_own_session_with_no_signal_ignored_or_blocked(start_daemon):
    daemon = start_daemon(prelude="trap '' HUP INT TERM CHLD")
    lines = daemon.run("cat", "/proc/self/status").stdout.decode().splitlines()
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    assert status["NSsid"][0] == status["Pid"][0]
    assert int(status["SigIgn"][0], 16) == int(status["SigBlk"][0], 16) == 0


def test_inherited_descriptors_stay_open_and_do_not_reach_tasks(start_daemon, tmp_path):
    with open(tmp_path / "lock", "w") as lock:
        daemon = start_daemon(pass_fds=[lock.fileno()])
    daemon.start("sleep", "300")
    outcome = daemon.run("ls /proc/$$/fd; readlink /proc/$$/fd/0; true")
    assert outcome.stdout.split() == [b"0", b"1", b"2", b"/dev/null"]
    assert lock.name in [file.path for file in daemon.launcher.open_files()]


def test_a_task_runs_in_its_directory_with_pwd_to_match(daemon):
    (daemon.work / "a").mkdir()
    script = ("sh", "-c", "pwd -P; tr '\\0' '\\n' </proc/$$/environ | grep ^PWD=")
    for cwd, expected in [(None, ""), ("./{}/", "/a"), ("{}/..", "")]:
        outcome = daemon.run(*script, value="a", cwd=cwd and pattern(cwd))
        place = f"{daemon.work}{expected}"
        assert outcome.stdout.decode().split() == [place, f"PWD={place}"]


def test_pwd_keeps_the_submitters_symbolic_link_if_that_leads_to_the_directory(daemon):
    (daemon.work / "a").mkdir()
    (link := daemon.work.with_name("link")).symlink_to(daemon.work)

    def seen(pwd, **options):
        environment = ENVIRONMENT | {b"PWD": bytes(pwd), b"OLDPWD": b"/usr"}
        found = variables(daemon.run("env", "-0", environment=environment, **options))
        return found[b"PWD"], found[b"OLDPWD"]

    assert seen(link) == (bytes(link), b"/usr")
    assert seen(link, cwd=pattern("a")) == (bytes(link / "a"), bytes(link))
    assert seen(link, cwd=pattern("/"))[0] == b"/"
    assert seen(link / "a")[0] == seen(link / "absent")[0] == bytes(daemon.work)


def test_the_environment_is_the_submitters_except_for_what_describes_the_node(start_daemon):
    daemon = start_daemon(prelude="export TMPDIR=/node SLURM_JOB_ID=2 LOCAL=1; unset PBS_JOBID")
    submitted = {b"ODD": b"\xff", b"TMPDIR": b"/login", b"PBS_JOBID": b"1", b"MATRIX_JOB": b"9"}
    seen = variables(
        daemon.run(
            "env",
            "-0",
            value="x",
            environment=ENVIRONMENT | submitted | {b"CUDA_VISIBLE_DEVICES": b"login"},
            env={b"INPUT": pattern("in-{}")},
            demand=Demand(cpus=3),
        )
    )
    expected = {
        b"ODD": b"\xff",
        b"INPUT": b"in-x",
        b"TMPDIR": b"/node",
        b"SLURM_JOB_ID": b"2",
        b"PBS_JOBID": None,
        b"LOCAL": None,
        b"CUDA_VISIBLE_DEVICES": os.environb.get(b"CUDA_VISIBLE_DEVICES"),
        b"MATRIX_DIR": bytes(daemon.cluster_dir),
        b"MATRIX_JOB": b"1",
        b"MATRIX_TASK": b"1",
        b"MATRIX_ATTEMPT": b"1",
        b"MATRIX_NODE": b"n1",
        b"MATRIX_CPUS": b"3",
        b"OMP_NUM_THREADS": b"3",
    }
    assert {name: seen.get(name) for name in expected} == expected


def test_a_nested_job_inherits_the_users_thread_count_but_not_ours(daemon):
    def nested_threads(**outer):
        inherited = variables(daemon.run("env", "-0", demand=Demand(cpus=2), **outer))
        return variables(daemon.run("env", "-0", demand=Demand(cpus=5), environment=inherited))[
            b"OMP_NUM_THREADS"
        ]

    assert nested_threads() == b"5"
    assert nested_threads(environment=ENVIRONMENT | {b"OMP_NUM_THREADS": b"2"}) == b"2"
    assert nested_threads(env={b"OMP_NUM_THREADS": pattern("2")}) == b"2"


def test_a_program_is_found_again_on_the_tasks_path_after_it_moved(daemon):
    first, second = daemon.work / "first", daemon.work / "second"
    install(first / "tool", b"#!/bin/sh\necho $0")
    install(daemon.work / "decoy" / "tool", b"", mode=0o644)
    job = daemon.define("tool", "x", environment=on_path(daemon.work / "decoy", first, second))
    assert daemon.end(*daemon.feed(job)).outcome.stdout == b"%s/tool\n" % bytes(first)
    first.rename(second)
    assert daemon.end(*daemon.feed(job)).outcome.stdout == b"%s/tool\n" % bytes(second)


def test_a_relative_path_entry_is_searched_in_each_tasks_directory(daemon):
    (daemon.work / "a").mkdir()
    install(daemon.work / "b" / "echo", b"#!/bin/sh\necho local")
    job = daemon.define("echo", "system", cwd=pattern("{}"), environment=on_path("."))
    outputs = [daemon.end(attempt).outcome.stdout for attempt in daemon.feed(job, ["a", "b"])]
    assert outputs == [b"system\n", b"local\n"]


@pytest.mark.parametrize(
    "words", [["./plain", "{}"], ["./plain", "x"], ["./plain {}"], ["./plain x"], ["plain", "x"]]
)
def test_a_script_without_an_interpreter_line_runs_under_bash(daemon, words):
    script = b'a=("$@"); echo "${0##*/} ${a[0]} ${BASH_VERSION:+bash}"; false | true'
    install(daemon.work / "plain", script)
    outcome = daemon.run(*words, value="x", environment=on_path(daemon.work))
    assert (outcome.stdout, outcome.reason) == (b"plain x bash\n", None)


def test_a_plain_command_line_skips_bash(daemon):
    (daemon.work / "bin").mkdir()
    (daemon.work / "bin" / "basename").symlink_to(shutil.which("basename"))
    only = {b"PATH": bytes(daemon.work / "bin")}
    assert daemon.run("basename a/b", environment=only).stdout == b"b\n"


def test_a_plain_command_line_goes_to_bash_when_bash_may_know_better(daemon):
    (daemon.work / "rc").write_text("basename() { echo from rc; }")
    install(daemon.work / "plain", b"echo ${BASH_VERSION:+bash}")
    function = ENVIRONMENT | {b"BASH_FUNC_basename%%": b"() { echo exported; }"}
    startup = ENVIRONMENT | {b"BASH_ENV": bytes(daemon.work / "rc")}
    assert daemon.run("basename a/b", environment=function).stdout == b"exported\n"
    assert daemon.run("basename a/b", environment=startup).stdout == b"from rc\n"
    assert daemon.run("./plain").stdout == b"bash\n"
    assert daemon.run("no-such-program a").exit_code == 127


def test_a_script_longer_than_one_argument_runs_with_its_options(daemon):
    outcome = daemon.run(f"x={'a' * 3_000_000}; echo ${{#x}}; false | true")
    assert (outcome.stdout, outcome.reason, outcome.exit_code) == (b"3000000\n", "exit", 1)


@pytest.mark.parametrize(
    ("words", "options", "code", "message"),
    [
        (["no-such-program", "x"], {}, 127, "'no-such-program': command not found"),
        (["./absent", "x"], {}, 127, "'./absent': No such file"),
        (["./data", "x"], {}, 126, "'./data': Permission denied"),
        (["./windows", "x"], {}, 127, "interpreter is missing"),
        (["./foreign", "x"], {}, 126, "Exec format error"),
        (["echo", "a" * 3_000_000], {}, 126, "too long"),
        (["echo", "x"], {"env": {b"X": pattern("{}")}, "value": "a\0"}, 126, "null"),
        (["echo", "x"], {"cwd": pattern("absent")}, 127, "cannot enter the directory"),
        (["echo", "x"], {"stdout": pattern("data/out")}, 126, "data/out': Not a directory"),
        (["echo", "x"], {"stdout": pattern("fifo")}, 126, "cannot write to"),
    ],
)
def test_what_cannot_start_fails_with_one_clear_line(daemon, words, options, code, message):
    install(daemon.work / "data", b"", mode=0o644)
    install(daemon.work / "windows", b"#!/bin/sh\r\n")
    install(daemon.work / "foreign", b"\x01\x00\x02\x00")
    os.mkfifo(daemon.work / "fifo")
    for process in (None, needing_a_fork()):
        outcome = daemon.run(*words, process=process, **options)
        assert (outcome.reason, outcome.exit_code) == ("launch", code)
        [line] = outcome.stderr.decode().splitlines()
        assert line.startswith("matrix: ") and message in line
    daemon.until(lambda: daemon.freed)


def test_no_descriptor_outlives_its_attempt(daemon):
    daemon.run("true")
    before = daemon.launcher.num_fds()
    daemon.run("head -c 100000 /dev/zero")
    daemon.run(f": {'a' * 3_000_000}", stdout=pattern("out"))
    daemon.run("no-such-program", "x", stderr=pattern("err"))
    daemon.run("true", stdout=pattern("err/out"))
    daemon.run("/bin/true", "x", process=needing_a_fork())
    daemon.run("./absent", "x", process=needing_a_fork())
    assert daemon.launcher.num_fds() == before


@pytest.mark.parametrize(("exported", "threads"), [(b"64", b"2"), (b"3", b"3")])
def test_the_thread_count_that_pbs_exports_is_not_the_users(start_daemon, exported, threads):
    daemon = start_daemon(prelude="export PBS_JOBID=1.server")
    pbs = {b"PBS_JOBID": b"1.server", b"NCPUS": b"64", b"OMP_NUM_THREADS": exported}
    seen = variables(daemon.run("env", "-0", demand=Demand(cpus=2), environment=ENVIRONMENT | pbs))
    assert (seen[b"OMP_NUM_THREADS"], seen[b"NCPUS"]) == (threads, b"2")
