"""A real launcher, and then whole clusters, on a file system that is slow, stalled or full."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from matrix.launcher.loop import clock
from matrix.model.launcher_messages import Kill, Piece, RankMap, Undefine
from matrix.model.resources import Demand
from tests.filesystem.bed import Calls, FileSystem, fill, small_disk
from tests.launcher.harness import ENVIRONMENT, Daemon, eventually, exists, pattern
from tests.launcher.workers.conftest import Calls as Functions

ONE_PIECE = RankMap([Piece("n1", "127.0.0.1", 2)], 0, 29517)
IMPATIENT = "from matrix.launcher.output import space; space.PATIENCE_S = 0.3"


@pytest.fixture
def bed(library, tmp_path, tmp_path_factory):
    return FileSystem(library, tmp_path, tmp_path_factory.mktemp("outside"))


@pytest.fixture
def start_daemon(bed, tmp_path):
    """Only the launcher suffers: its tasks are not given the bed's variables."""
    daemons = []

    def start(patch="", prelude=""):
        (bed.outside / "sitecustomize.py").write_text(patch)
        settings = bed.env | {"TMPDIR": tmp_path, "PYTHONPATH": f"{bed.outside}:$PYTHONPATH"}
        exports = " ".join(f"{name}={value}" for name, value in settings.items())
        daemons.append(Daemon(tmp_path, prelude=f"export {exports}\n{prelude}"))
        daemons[-1].until(lambda: daemons[-1].reports)
        return daemons[-1]

    yield start
    for daemon in daemons:
        assert daemon.close() == 0


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


def wait_reported(daemon):
    def ask():
        daemon.lease(3600)
        return daemon.receive()[-1].waiting

    eventually(ask)
    return daemon.reports[-1].waiting


def starter_of(daemon, kind):
    """A function that starts an attempt, which would leave the file `ran`."""
    script = daemon.work / "script"
    if kind == "function":
        calls = Functions(daemon)
        return lambda: calls.feed(calls.define("note('ran')"), "")[0]
    script.write_text("#!/bin/sh\n: >ran; exec sleep 300")
    script.chmod(0o755)
    if kind == "program":
        return lambda: daemon.start(str(script), "x")
    if kind == "path":
        environment = {b"PATH": bytes(daemon.work)}
        return lambda: daemon.start("script", "x", environment=environment)
    if kind == "file":
        return lambda: daemon.start(str(script), "x", stdout=pattern("out"))
    job = daemon.define(str(script), "x", demand=Demand(ranks=2, launch=kind))
    return lambda: daemon.slot(job, 2, rank_map=ONE_PIECE)


def test_the_loops_thread_calls_no_file_system_but_proc(start_daemon, bed, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    (srun := bed.outside / "srun").write_text("#!/bin/sh\ncat $SLURM_HOSTFILE")
    srun.chmod(0o755)
    daemon = start_daemon(prelude=f"export SLURM_JOB_ID=1 SLURMD_NODENAME=a PATH={srun.parent}")
    log = bed.outside / "trace"
    # Without -f, only the main thread. With -y, every descriptor shows its path.
    words = ["strace", "-y", "-s0", "-o", log, "-p", str(daemon.launcher.pid)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as strace:
        try:
            if "attached" not in (said := strace.stderr.readline()):
                pytest.skip(f"cannot trace here: {said}")
            files = {"stdout": pattern("a/out"), "stderr": pattern("a/err"), "cwd": pattern("..")}
            assert daemon.run("absent", "x", **files).reason == "launch"
            assert daemon.run(f"seq 500000; seq 9000 >&2 #{'a' * 200_000}").reason is None
            on_path = {b"PATH": b"%b:%b" % (bytes(srun.parent), ENVIRONMENT[b"PATH"])}
            assert daemon.run("srun -n1 true", environment=on_path).stdout == b"a\n"
            scripts = dict.fromkeys(["rank", "node"], "sleep 0.1")
            for launch, script in (scripts | {"once": "$MATRIX_REMOTE_SHELL 127.0.0.1 :"}).items():
                job = daemon.define(script, demand=Demand(ranks=2, launch=launch), **files)
                assert daemon.end(daemon.slot(job, 2, rank_map=ONE_PIECE)).outcome.reason is None
            calls = Functions(daemon)
            assert calls.call(calls.define(), "print('x' * 2_000_000)").reason is None
            daemon.send(*map(Undefine, range(1, 8)))
            assert daemon.close() == 0
        finally:
            strace.terminate()
    paths = re.findall(r'["<](/[^">]*)', log.read_text().replace("AT_FDCWD</>", ""))
    assert paths
    assert [path for path in paths if not path.startswith(("/proc/", "/memfd:"))] == []


@pytest.mark.parametrize("kind", ["program", "path", "file", "function", "rank", "node", "once"])
def test_a_stalled_start_holds_up_no_other_task_and_does_not_outlive_the_lease(daemon, bed, kind):
    start = starter_of(daemon, kind)
    outside = {"directory": bytes(bed.outside)}
    with bed.stalled():
        stalled = start()
        eventually(lambda: bed.waiting)
        assert daemon.run("echo", "served", **outside).stdout == b"served\n"
        assert daemon.run("sleep", "300", timeout_s=0.01, **outside).reason == "timeout"
        cancelled, evicted = daemon.feed(daemon.define("sleep", "300", **outside), "ab")
        daemon.until(lambda: {cancelled, evicted} <= set(daemon.started))
        daemon.send(Kill([cancelled]))
        assert daemon.end(cancelled).interrupted
        daemon.lease(0)
        assert daemon.end(evicted).interrupted
        daemon.lease(3600)
    daemon.until(lambda: len(daemon.freed) == 5)
    assert stalled in daemon.returned
    assert not (daemon.work / "ran").exists()
    assert not daemon.launcher.children()


@pytest.mark.parametrize("kind", ["program", "function", "rank"])
def test_a_kill_during_a_start_returns_the_attempt_unstarted(daemon, bed, kind):
    start = starter_of(daemon, kind)
    with bed.stalled(Calls.EXEC):
        attempt = start()
        eventually(lambda: bed.waiting)
        daemon.send(Kill([attempt]))
        daemon.run("true", "x", directory=bytes(bed.outside))
    daemon.until(lambda: len(daemon.freed) == 2)
    assert daemon.returned == [attempt]
    assert not (daemon.work / "ran").exists()


def test_a_child_that_the_kernel_holds_in_exec_blocks_nothing_and_dies_with_the_lease(daemon):
    program = shutil.copy(shutil.which("touch"), daemon.work)
    with open(program) as file:
        # Until this is closed, any other open of the file waits, and sends us a harmless signal.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError as error:
            pytest.skip(f"cannot take a lease on a file here: {error}")
        attempt = daemon.start(program, "ran")
        eventually(lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK)
        assert daemon.run("true").reason is None
        daemon.lease(0)
        assert daemon.end(attempt).interrupted
        assert not daemon.launcher.children()
    assert not (daemon.work / "ran").exists()


def test_an_open_that_returns_after_the_lease_spares_what_a_rerun_has_written(daemon, bed):
    with bed.stalled():
        attempt = daemon.start("true", stdout=pattern("out"))
        eventually(lambda: bed.waiting)
        daemon.lease(0)
        daemon.receive()
        (daemon.work / "out").write_text("the rerun's")
    daemon.settle([attempt])
    assert (daemon.work / "out").read_text() == "the rerun's"


@pytest.mark.slow
def test_a_launcher_with_stuck_threads_kills_its_tasks_and_exits_with_its_daemon(daemon, bed):
    daemon.start("echo $$ >pid; until [ -e go ]; do sleep 0.01; done; exec yes")
    task = daemon.process("pid")
    with bed.stalled():
        (daemon.work / "go").touch()
        daemon.start("touch ran", stdout=pattern("out"))
        eventually(lambda: bed.waiting == 2)
        assert daemon.close() == 0
    assert not exists(task)
    assert not (daemon.work / "ran").exists()


def test_starts_overlap_say_what_they_wait_for_and_the_wait_is_not_the_tasks(daemon, bed):
    job = daemon.define("echo {}", stdout=pattern("{}.out"), timeout_s=600)
    with bed.stalled(Calls.OPEN):
        attempts = daemon.feed(job, [str(n) for n in range(32)])
        timed = daemon.start("sleep", "300", stdout=pattern("timed.out"), timeout_s=0.5)
        eventually(lambda: bed.waiting == 33)
        wait = wait_reported(daemon)
        assert re.fullmatch(rf"open '{daemon.work}/\w+.out'", wait.what) and not wait.is_full
        assert not daemon.started and not daemon.ended
        resumed = daemon.boot_time + clock()
    for n, attempt in enumerate(attempts):
        assert daemon.end(attempt).outcome.started > resumed
        assert (daemon.work / f"{n}.out").read_text() == f"{n}\n"
    assert daemon.end(timed).outcome.ended >= resumed + 0.5
    assert daemon.reports[-1].waiting is None


def test_an_attempt_ends_once_its_files_are_closed_and_a_success_frees_its_slot_first(daemon, bed):
    with bed.stalled(Calls.DATA):
        closing = daemon.start("echo x", stdout=pattern("out"))
        writing = daemon.start("seq 9000")
        failed = daemon.start("false", stdout=pattern("other"))
        eventually(lambda: bed.waiting == 3)
        daemon.run("true")
        assert not {closing, writing, failed} & set(daemon.ended)
        # The node must hear of a failure before it can start another task in its place.
        assert sorted(daemon.freed) == [1, 2, 4]
    assert daemon.end(closing).outcome.reason is daemon.end(writing).outcome.reason is None


@pytest.mark.slow
@pytest.mark.parametrize("is_function", [False, True])
def test_a_flood_waits_for_a_stalled_write_and_loses_nothing(daemon, bed, is_function):
    calls, size = Functions(daemon), 20_000_000
    source = f"print(end='x' * {size}, flush=True); open('done', 'w')"
    job = calls.define() if is_function else daemon.define(sys.executable, "-Sc", "{}")
    with bed.stalled(Calls.DATA):
        [flood] = daemon.feed(job, [source])
        assert wait_reported(daemon).what == f"write to '{daemon.output_dir}/{job}'"
        assert daemon.run("echo", "served").stdout == b"served\n"
        assert not (daemon.work / "done").exists()
    assert daemon.read(job, daemon.end(flood).outcome.stdout) == b"x" * size


def feed_until_a_write_waits(daemon, job, source):
    """Give it an attempt whenever its slot is free, and return the attempts."""
    attempts = []

    def keep_feeding():
        if len(daemon.freed) == len(attempts):
            attempts.extend(daemon.feed(job, [source]))
        daemon.lease(3600)
        waiting = daemon.receive()[-1].waiting
        return waiting and waiting.seconds > 1.5

    eventually(keep_feeding)
    return attempts


@pytest.mark.slow
@pytest.mark.parametrize("is_function", [False, True])
def test_ended_attempts_cannot_pile_output_up_behind_a_stalled_write(daemon, bed, is_function):
    calls = Functions(daemon)
    job = calls.define() if is_function else daemon.define("head -c 900000 /dev/zero")
    with bed.stalled(Calls.DATA):
        attempts = feed_until_a_write_waits(daemon, job, "os.write(1, bytes(900_000))")
        assert len(attempts) <= 12
    for attempt in attempts:
        assert daemon.read(job, daemon.end(attempt).outcome.stdout) == bytes(900_000)


@pytest.mark.slow
def test_small_outputs_of_calls_cannot_pile_up_behind_a_stalled_write(start_daemon, bed):
    daemon = start_daemon("from matrix.launcher.output import writer; writer._JOB_BYTES = 100_000")
    job = Functions(daemon).define()
    # The launcher has emptied the pipe by the time that the call ends.
    source = "os.write(1, bytes(30_000)); time.sleep(0.02)"
    with bed.stalled(Calls.DATA):
        attempts = feed_until_a_write_waits(daemon, job, source)
        assert len(attempts) <= 5
    for attempt in attempts:
        assert daemon.read(job, daemon.end(attempt).outcome.stdout) == bytes(30_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options"),
    [("head -c 5000000 /dev/zero &", {}), ("head -c 5000000 /dev/zero", {"timeout_s": 1.5})],
    ids=["left behind", "timeout"],
)
def test_the_wait_for_a_stalled_write_counts_against_no_deadline(daemon, bed, script, options):
    job = daemon.define(script, **options)
    with bed.stalled(Calls.DATA):
        [attempt] = daemon.feed(job)
        eventually(lambda: wait_reported(daemon).seconds > 2)
    outcome = daemon.end(attempt).outcome
    assert (outcome.reason, outcome.stdout.size) == (None, 5_000_000)


@pytest.mark.slow
def test_a_full_quota_pauses_output_and_starts_until_there_is_space(daemon, bed):
    with bed.over_quota():
        job = daemon.define("head -c {} /dev/zero")
        short, long = daemon.feed(job, ["20000", "9000000"])
        redirected = daemon.start("echo kept", stdout=pattern("out"))
        assert wait_reported(daemon).is_full
        assert not daemon.ended
    assert daemon.read(job, daemon.end(short).outcome.stdout) == bytes(20_000)
    assert daemon.read(job, daemon.end(long).outcome.stdout) == bytes(9_000_000)
    assert daemon.end(redirected).outcome.reason is None
    assert (daemon.work / "out").read_text() == "kept\n"


def test_a_quota_that_stays_full_fails_commands_ranks_and_calls(start_daemon, bed):
    daemon = start_daemon(IMPATIENT)
    calls = Functions(daemon)
    ranks = daemon.define("seq 9000", demand=Demand(ranks=2))
    daemon.end(daemon.slot(ranks, 2, rank_map=ONE_PIECE))
    with bed.over_quota():
        outcomes = [
            daemon.run("seq 900000"),
            daemon.end(daemon.slot(ranks, 2, rank_map=ONE_PIECE)).outcome,
            calls.call(calls.define(), "print('x' * 20_000); result = 1"),
        ]
        unopened = daemon.run("true", stdout=pattern("out"))
    assert {(o.reason, o.stdout, o.value) for o in outcomes} == {("output", b"", None)}
    assert all(o.stderr.endswith(b"': Disk quota exceeded\n") for o in [*outcomes, unopened])
    assert unopened.reason == "launch"
    assert daemon.run("seq 9000").reason is None


@pytest.mark.slow
def test_a_kill_ends_the_wait_for_space_to_open_a_file(start_daemon, bed):
    daemon = start_daemon(IMPATIENT.replace("0.3", "3600"))
    with bed.over_quota():
        attempt = daemon.start("true", stdout=pattern("out"))
        wait_reported(daemon)
        daemon.send(Kill([attempt]))
        daemon.until(lambda: daemon.returned)


def test_output_leaves_the_last_space_to_the_stores(start_daemon, tmp_path):
    (tmp_path / "cluster").mkdir()
    with small_disk(tmp_path / "cluster", 16) as disk:
        daemon = start_daemon(IMPATIENT)
        assert daemon.run("head -c 13000000 /dev/zero").reason is None
        lost = daemon.run("head -c 2500000 /dev/zero")
        assert lost.reason == "output"
        assert b"No space left on device (the last 2 MiB are kept" in lost.stderr
        assert daemon.output_sizes() == [13_000_000]
        filler = fill(disk)
        assert daemon.run("seq 9000").reason == "output"
        filler.unlink()
        assert daemon.run("seq 9000").reason is None


REFUSING_CLOSE = """
import errno, os
def close(fd, close=os.close, refusals=[1] * {times}):
    is_refused = "{part}" in os.readlink(f"/proc/self/fd/{{fd}}") and refusals and refusals.pop()
    if is_refused:
        os.ftruncate(fd, 0)
    close(fd)
    if is_refused:
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
os.close = close
"""


def test_a_failed_close_of_a_tasks_file_fails_the_attempt(start_daemon):
    daemon = start_daemon(REFUSING_CLOSE.format(part="/work/out", times=1))
    outcome = daemon.run("echo x", stdout=pattern("out"))
    assert outcome.reason == "output"
    assert outcome.stderr.endswith(b"'%b/out': Disk quota exceeded\n" % bytes(daemon.work))


@pytest.mark.parametrize("size", [20_000, 3_000_000])
def test_output_that_is_refused_only_at_the_close_is_written_again(start_daemon, size):
    daemon = start_daemon(REFUSING_CLOSE.format(part="/output/1/", times=2))
    assert daemon.read(1, daemon.run(f"yes | head -c {size}; true").stdout) == b"y\n" * (size // 2)


@pytest.mark.parametrize("step_s", [-3600, 3600])
@pytest.mark.parametrize("kind", ["command", "function", "released function"])
def test_times_are_true_when_the_wall_clock_steps(daemon, bed, kind, step_s):
    calls = Functions(daemon)
    environment = ENVIRONMENT | {os.fsencode(k): os.fsencode(v) for k, v in bed.env.items()}
    # A worker of the first release reads the wall clock at the end of each call.
    setup = "time.clock_gettime = lambda _: time.time()" if "released" in kind else ""
    before = daemon.boot_time + clock()
    if kind == "command":
        attempt = daemon.start("until [ -e go ]; do sleep 0.01; done")
    else:
        [attempt] = calls.feed(calls.define(setup, environment=environment), "wait_for('go')")
    daemon.until(lambda: daemon.started)
    bed.step_clock(step_s)
    stepped = daemon.boot_time + clock()
    calls.touch("go")
    outcome, later = daemon.end(attempt).outcome, daemon.run("true")
    assert before <= daemon.started[attempt] <= stepped
    assert before <= outcome.started <= outcome.ended <= later.started <= daemon.boot_time + clock()
    assert daemon.started[attempt] < outcome.ended


@pytest.mark.parametrize("refusal", ["", "linux._CLONE_FS = -1"])
def test_each_task_gets_its_directory_from_an_old_c_library_too(start_daemon, refusal):
    patch = f"from matrix.launcher.process import linux, spawn\n{refusal}\n"
    patch += "spawn.HAS_CHDIR_ACTION = False"
    daemon, names = start_daemon(patch), [str(n) for n in range(32)]
    for name in names:
        (daemon.work / name).mkdir()
    *found, missing = daemon.feed(daemon.define("pwd", "-P", cwd=pattern("{}")), [*names, "absent"])
    seen = [daemon.end(attempt).outcome.stdout.decode() for attempt in found]
    assert seen == [f"{daemon.work / name}\n" for name in names]
    assert b"cannot enter the directory" in daemon.end(missing).outcome.stderr
    assert daemon.launcher.cwd() == "/"


LATE_PID = """
import os, time
from matrix.launcher.process.spawn import Start
def spawn(self, *arguments, spawn=Start.spawn):
    spawn(self, *arguments)
    while b"late" in arguments[1] and not os.path.exists("{gate}"):
        time.sleep(0.005)
Start.spawn = spawn
"""


def test_a_child_that_exits_before_its_pid_is_known_keeps_its_status_and_orphans(start_daemon, bed):
    daemon = start_daemon(LATE_PID.format(gate=bed.outside / "gate"))
    script = "setsid sh -c 'echo $$ >orphan; exec sleep 300' & echo $$ >leader; exit 3"
    attempt = daemon.start("sh", "-c", script, "late")
    orphan = daemon.process("orphan")
    eventually(lambda: daemon.launcher.children() == [orphan])
    assert daemon.run("true").reason is None
    assert exists(orphan)
    (bed.outside / "gate").touch()
    assert daemon.end(attempt).outcome.exit_code == 3
    assert not exists(orphan)


@pytest.mark.parametrize("is_evicted", [False, True])
def test_a_child_whose_pid_is_not_yet_known_is_stopped_all_the_same(start_daemon, bed, is_evicted):
    daemon = start_daemon(LATE_PID.format(gate=bed.outside / "gate"))
    attempt = daemon.start("sh", "-c", "echo $$ >pid; exec sleep 300", "late", grace_s=300)
    task = daemon.process("pid")
    if is_evicted:
        daemon.lease(0)
        eventually(lambda: not exists(task))
    else:
        daemon.send(Kill([attempt]))
        daemon.run("true")
    (bed.outside / "gate").touch()
    ended = daemon.end(attempt)
    assert ended.interrupted
    assert ended.outcome.exit_code == 128 + (signal.SIGKILL if is_evicted else signal.SIGTERM)


@pytest.mark.slow
def test_with_slow_opens_every_task_of_a_full_node_starts_once(matrix, fs):
    matrix("up", "--cores", 32)
    fs.delay(0.2)
    files = ("--stdout", "{}.out", "--stderr", "{}.err")
    matrix("run", "--array", "1-32", *files, f"echo {{}} >>{fs.outside}/starts; sleep 3")
    assert sorted(map(int, (fs.outside / "starts").read_text().split())) == list(range(1, 33))


@pytest.mark.slow
def test_many_large_outputs_share_a_few_files(matrix):
    matrix("up", "--local-nodes", 2, "--cores", 2)
    printed = matrix("run", "--keep-order", "--array", "1-300", "seq {} 5000").stdout
    assert printed == "".join(f"{n}\n" for first in range(1, 301) for n in range(first, 5001))
    assert len(list(matrix.dir.glob("output/*/*"))) <= 2


@pytest.mark.slow
def test_a_call_whose_output_is_lost_raises(matrix):
    matrix("up", "--cores", 1)
    shutil.rmtree(matrix.dir / "output", ignore_errors=True)
    (matrix.dir / "output").write_text("not a directory")
    program = "import matrix\nwith matrix.Executor() as e: e.submit(print, 'x' * 99999).result()"
    words = [sys.executable, "-c", program]
    done = subprocess.run(words, cwd=matrix.cwd, env=matrix.env, capture_output=True, text=True)
    assert "ran, but its output could not be kept" in done.stderr
    assert "Not a directory" in done.stderr
