import os
import resource
import signal
import stat

import pytest
from msgspec.structs import replace

from matrix.launcher.process.inheritance import granted
from matrix.launcher.process.state import own_state
from matrix.model.launcher_messages import SLOTS_PER_LAUNCHER, Kill
from matrix.model.process import UNLIMITED, ProcessState
from tests.launcher.harness import eventually, needing_a_fork, pattern, submitter

MIB = 1 << 20
NO_FORK = "import os; del os.fork"
NO_UNSHARE = "from matrix.launcher.process import linux; linux._CLONE_FS = -1"
SHOW = "umask; ulimit -Sn; ulimit -Ss; ulimit -St; nice"
NODE = ProcessState(
    0o022,
    {"CPU": (UNLIMITED, UNLIMITED), "NOFILE": (1024, 4096), "STACK": (8 * MIB, 64 * MIB)},
    niceness=5,
    group=100,
    machine="gpu01",
)


def given(*, is_privileged=False, **changes):
    return granted(replace(NODE, **changes), NODE, lambda nice: is_privileged or nice > 5)


def test_on_the_submitters_machine_a_task_gets_every_limit_and_its_niceness():
    limits = {"CPU": (10, 20), "NOFILE": (4096, 4096), "STACK": (MIB, 2 * MIB)}
    state, unmet = given(limits=limits, niceness=19)
    assert (state.limits, state.niceness, unmet) == (limits, 19, ())


def test_a_login_nodes_rationing_does_not_reach_another_machine():
    limits = {"CPU": (1800, 1800), "NOFILE": (256, 256), "STACK": (32 * MIB, UNLIMITED)}
    state, unmet = given(limits=limits, niceness=10, group=7, machine="login1")
    assert state.limits == NODE.limits | {"NOFILE": (256, 4096), "STACK": (32 * MIB, 64 * MIB)}
    assert (state.niceness, unmet) == (5, ())


def test_what_the_node_cannot_give_is_named():
    limits = {"NOFILE": (1024, 9999), "STACK": (UNLIMITED, UNLIMITED), "UNHEARD_OF": (1, 1)}
    state, unmet = given(limits=limits, niceness=0, group=7)
    assert (state.limits, state.niceness) == (NODE.limits | {"STACK": (64 * MIB, 64 * MIB)}, 5)
    assert unmet == (
        "stack size (ulimit -s): 67,108,864 bytes, not unlimited",
        "niceness: 5, not 0",
        "group: 100, not 7",
    )
    assert given(niceness=0, is_privileged=True) == (replace(NODE, niceness=0), ())


@pytest.mark.parametrize("job", [{"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "a"}, {"PBS_JOBID": "7"}])
def test_the_nodes_of_a_batch_job_may_differ_in_what_their_memory_decides(monkeypatch, job):
    def on_node(size):
        sized = (resource.RLIMIT_NPROC, resource.RLIMIT_RSS, resource.RLIMIT_SIGPENDING)
        monkeypatch.setattr(resource, "getrlimit", lambda one: (size if one in sized else 9,) * 2)
        return own_state()

    for name, value in job.items():
        monkeypatch.setenv(name, value)
    for node in (on_node(1000), on_node(3000)):
        assert granted(on_node(2000), node, bool) == (node, ())


def test_the_usual_differences_cost_no_fork(start_daemon):
    daemon = start_daemon(prelude="umask 022", patch=NO_FORK)
    limits = {"NOFILE": 1024, "STACK": 4 * MIB}
    ignored = (signal.SIGHUP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
    process = submitter(limits, umask=0o077, ignored=ignored, blocked=(signal.SIGUSR1,))
    assert daemon.run(SHOW, process=process).stdout.split()[:3] == [b"0077", b"1024", b"4096"]
    masks = daemon.run("grep", "^Sig[BI]", "/proc/self/status", process=process).stdout.split()
    assert [int(mask, 16) for mask in masks[1::2]] == [1 << 9, 0x380001]
    # A spec of the first release has no state.
    assert daemon.run("umask").stdout == b"0022\n"


@pytest.mark.parametrize("patch", ["", NO_UNSHARE])
def test_jobs_that_start_at_once_each_get_their_own_state(start_daemon, patch):
    daemon = start_daemon(prelude="umask 002; ulimit -Sn 2000; ulimit -Ss 8192", patch=patch)
    own = daemon.run(SHOW).stdout.decode().split()
    nicer = min(os.nice(0) + 3, 19)
    states = [
        (None, own),
        (submitter({"NOFILE": 1000, "STACK": 4 * MIB}, umask=0o077), ["0077", "1000", "4096"]),
        (submitter({"NOFILE": 1500, "STACK": 8 * MIB}, umask=0o027), ["0027", "1500", "8192"]),
        (
            submitter({"NOFILE": (64, 64), "STACK": MIB, "CPU": 99}, umask=0, niceness=nicer),
            ["0000", "64", "1024", "99", str(nicer)],
        ),
    ]
    jobs = [(daemon.define(SHOW, process=state), shown) for state, shown in states]
    for _ in range(3):
        fed = [(daemon.feed(job, [""] * 4), shown) for job, shown in jobs]
        for attempts, shown in fed:
            for attempt in attempts:
                seen = daemon.end(attempt).outcome.stdout.decode().split()
                assert seen == shown + own[len(shown) :]


HIGH_PIPES = """
import fcntl, os
def pipe(real=os.pipe):
    reader, writer = real()
    return reader, fcntl.fcntl(writer, fcntl.F_DUPFD_CLOEXEC, 1500)
os.pipe = pipe
"""


def test_a_descriptor_beyond_the_tasks_limit_reaches_it(start_daemon):
    daemon = start_daemon(prelude="ulimit -Sn 2000", patch=HIGH_PIPES)
    assert daemon.run("ulimit -Sn", process=submitter({"NOFILE": 1024})).stdout == b"1024\n"


LEAKY_PIPES = """
import os
def pipe2(flags, real=os.pipe2):
    reader, writer = real(flags)
    os.dup(writer)
    return reader, writer
os.pipe2 = pipe2
"""


def test_a_forked_start_ends_though_a_stalled_child_has_a_copy_of_its_pipe(start_daemon):
    daemon = start_daemon(patch=LEAKY_PIPES)
    assert daemon.run("sleep", "300", timeout_s=0.01, process=needing_a_fork()).reason == "timeout"
    assert daemon.run("./missing", "x", process=needing_a_fork()).exit_code == 127


PAUSED = """
import os, time
from matrix.launcher.process import inheritance, linux
def pause():
    if not os.path.exists("{0}/paused"):
        open("{0}/paused", "w").close()
        while not os.path.exists("{0}/go"):
            time.sleep(0.005)
def posix_spawn(*arguments, real=linux.libc.posix_spawn):
    pause()
    return real(*arguments)
def impose(self, real=inheritance.TaskInheritance.impose):
    pause()
    real(self)
linux.libc.posix_spawn, inheritance.TaskInheritance.impose = posix_spawn, impose
"""


def test_a_limit_that_the_launcher_must_raise_during_a_start_does_not_reach_it(
    start_daemon, tmp_path
):
    daemon = start_daemon(prelude="ulimit -Sn 2000", patch=PAUSED.format(tmp_path))
    first = daemon.start("ulimit -Sn", process=submitter({"NOFILE": 600}))
    eventually((tmp_path / "paused").exists)
    assert daemon.launcher.rlimit(resource.RLIMIT_NOFILE)[0] == 600
    daemon.settle(daemon.feed(daemon.define("true"), [""] * (SLOTS_PER_LAUNCHER // 2)))
    assert daemon.launcher.rlimit(resource.RLIMIT_NOFILE)[0] == 2000
    (tmp_path / "go").touch()
    assert daemon.end(first).outcome.stdout == b"600\n"


def test_a_forked_child_that_is_withdrawn_never_runs_its_program(start_daemon, tmp_path):
    daemon = start_daemon(patch=PAUSED.format(tmp_path))
    attempt = daemon.start("touch", "ran", process=needing_a_fork())
    eventually((tmp_path / "paused").exists)
    daemon.send(Kill([attempt]))
    daemon.run("true")
    (tmp_path / "go").touch()
    daemon.settle([attempt])
    assert daemon.returned == [attempt] and not (daemon.work / "ran").exists()


@pytest.mark.parametrize(
    ("patch", "node", "umask", "modes"),
    [("", "077", 0o002, (0o775, 0o664)), (NO_UNSHARE, "022", 0o077, (0o700, 0o600))],
)
def test_the_files_of_streams_and_their_directories_obey_the_umask(
    start_daemon, patch, node, umask, modes
):
    daemon = start_daemon(prelude=f"umask {node}", patch=patch)
    daemon.run("true", stdout=pattern("a/b/out"), process=submitter(umask=umask))
    found = [stat.S_IMODE((daemon.work / path).stat().st_mode) for path in ("a", "a/b", "a/b/out")]
    assert found == [modes[0], *modes]
