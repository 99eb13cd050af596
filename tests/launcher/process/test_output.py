import os
import shutil
import sys
from pathlib import Path

import pytest

from matrix.model.launcher_messages import Kill, Lease, Undefine
from matrix.model.outcome import INLINE_BYTES
from tests.launcher.harness import eventually, pattern


def peak_memory_kb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0])


def test_small_output_travels_with_the_result_byte_for_byte(daemon):
    outcome = daemon.run(r"printf '\377\0a'; printf '\376' >&2")
    assert (outcome.stdout, outcome.stderr) == (b"\xff\0a", b"\xfe")


def test_output_moves_to_an_output_file_one_byte_past_the_limit(daemon):
    data = os.urandom(INLINE_BYTES + 1)
    (daemon.work / "data").write_bytes(data)
    job = daemon.define(f"head -c {INLINE_BYTES} data; cat data >&2")
    first, second = (daemon.end(*daemon.feed(job)).outcome for _ in range(2))
    assert first.stdout == data[:-1]
    assert first.stderr.size == len(data)
    assert daemon.read(job, first.stderr) == daemon.read(job, second.stderr) == data
    assert daemon.output_sizes() == [2 * len(data)]


def test_streams_of_any_size_are_contiguous_in_a_few_files(daemon):
    job = daemon.define("seq {} | tee /dev/stderr")
    counts = [5000, 400_000, 7000, 6000] * 2
    for _ in range(5):
        attempts = daemon.feed(job, list(map(str, counts)))
        for attempt, count in zip(attempts, counts, strict=True):
            outcome = daemon.end(attempt).outcome
            expected = b"".join(b"%d\n" % n for n in range(1, count + 1))
            assert daemon.read(job, outcome.stdout) == daemon.read(job, outcome.stderr) == expected
    # One for each long stream at a time, and one for the rest.
    assert len(daemon.output_sizes()) <= 5


def test_output_follows_a_moved_cluster_directory_and_brings_back_no_deleted_one(daemon, tmp_path):
    job = daemon.define("head -c 50000 /dev/zero")
    daemon.end(*daemon.feed(job))
    daemon.output_dir = daemon.cluster_dir.rename(tmp_path / "moved") / "output"
    assert daemon.end(*daemon.feed(job)).outcome.reason is None
    assert daemon.run("head -c 20000 /dev/zero").reason is None
    assert sorted(daemon.output_sizes()) == [20_000, 100_000]
    shutil.rmtree(tmp_path / "moved")
    assert daemon.end(*daemon.feed(job)).outcome.reason == "output"
    assert os.listdir(tmp_path) == ["work"]


def test_a_deleted_output_file_is_not_made_again_under_its_name(daemon):
    job = daemon.define("head -c 50000 /dev/zero")
    first = daemon.end(*daemon.feed(job)).outcome.stdout
    shutil.rmtree(daemon.output_dir)
    second = daemon.end(*daemon.feed(job)).outcome.stdout
    assert second.name != first.name
    assert daemon.read(job, second) == bytes(50_000)


def test_huge_output_is_kept_exactly_in_flat_memory(daemon):
    data = os.urandom(1_000_003)
    (daemon.work / "data").write_bytes(data)
    daemon.run("true")
    before_kb = peak_memory_kb(daemon.launcher)
    job = daemon.define("cat", *["data"] * 100)
    output = daemon.end(*daemon.feed(job)).outcome.stdout
    assert peak_memory_kb(daemon.launcher) - before_kb < 5000
    path = daemon.output_dir / str(job) / output.name
    assert output.size == path.stat().st_size == 100 * len(data)
    with path.open("rb") as file:
        assert all(file.read(len(data)) == data for _ in range(100))
    path.unlink()


def written_unread(daemon, setup, write):
    """The output of a task that writes and exits while the launcher is not looking."""
    wait = "open('pid', 'w').write(str(os.getpid()) + chr(10)); open('gate').read()"
    os.mkfifo(daemon.work / "gate")
    attempt = daemon.start(sys.executable, "-Sc", f"import fcntl, os; {setup}; {wait}; {write}")
    task = daemon.process("pid")
    daemon.launcher.suspend()
    (daemon.work / "gate").write_text("")
    eventually(lambda: task.status() == "zombie")
    daemon.launcher.resume()
    return daemon.end(attempt).outcome.stdout


def test_what_is_left_in_an_enlarged_pipe_is_kept(daemon):
    enlarge = "fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 1 << 20)"
    assert written_unread(daemon, enlarge, "os.write(1, bytes(1 << 20))").size == 1 << 20


def test_output_that_is_written_in_packets_is_kept_whole(daemon):
    like_dd = "fcntl.fcntl(1, fcntl.F_SETFL, os.O_DIRECT)"
    assert written_unread(daemon, like_dd, "[os.write(1, b'x') for _ in range(9)]") == b"x" * 9


@pytest.mark.parametrize("size", [500_000, 5_000_000])
def test_a_failed_write_fails_the_attempt_and_leaves_only_whole_stretches(start_daemon, size):
    daemon = start_daemon(prelude="ulimit -f 100")
    job = daemon.define("printf said >&2; head -c {} /dev/zero")
    kept, lost, after = (
        daemon.end(*daemon.feed(job, [str(n)])).outcome for n in (20_000, size, 30_000)
    )
    assert (kept.reason, lost.reason, after.reason) == (None, "output", None)
    assert (lost.exit_code, lost.stdout) == (0, b"")
    assert lost.stderr.decode().splitlines() == [
        "said",
        "matrix: some of this task's output is lost: "
        f"cannot write to '{daemon.output_dir}/{job}': File too large",
    ]
    assert sum(daemon.output_sizes()) == 50_000


def test_a_task_that_failed_and_lost_its_output_keeps_its_reason_and_its_last_words(daemon):
    daemon.output_dir.write_text("not a directory")
    outcome = daemon.run("seq 100000 >&2; exit 3")
    assert (outcome.reason, outcome.exit_code) == ("exit", 3)
    *_, last, ours = outcome.stderr.splitlines()
    assert last == b"100000" and ours.endswith(b"Not a directory")


def test_a_flood_starves_neither_other_tasks_nor_the_lease_and_its_file_is_removed(daemon):
    flood = daemon.start("head -c 2000000 /dev/zero; while :; do echo x; done")
    eventually(lambda: list(daemon.output_dir.glob("1/*")))
    assert daemon.run("echo", "served").stdout == b"served\n"
    daemon.send(Lease(0.0))
    assert daemon.end(flood).outcome.stdout == b""
    eventually(lambda: not list(daemon.output_dir.glob("1/*")))


def test_a_dropped_stretch_is_cut_off_and_its_place_is_not_used_again(daemon):
    job = daemon.define("head -c {} /dev/zero; [ {} = 20000 ] || sleep 300")
    first = daemon.end(*daemon.feed(job, ["20000"])).outcome.stdout
    [dropped] = daemon.feed(job, ["2000000"])
    eventually(lambda: daemon.output_sizes()[0] > 20_000)
    daemon.lease(0)
    assert daemon.end(dropped).outcome.stdout == b""
    eventually(lambda: daemon.output_sizes() == [20_000])
    daemon.lease(3600)
    assert daemon.end(*daemon.feed(job, ["20000"])).outcome.stdout.name != first.name


def test_a_killed_task_keeps_its_output(daemon):
    attempt = daemon.start("echo so far; echo $$ >pid; exec sleep 300")
    daemon.process("pid")
    daemon.send(Kill([attempt]))
    assert daemon.end(attempt).outcome.stdout == b"so far\n"


def test_output_can_go_to_a_file_per_task_or_nowhere(daemon):
    (daemon.work / "elsewhere").mkdir()
    options = {"stdout": pattern("logs/deep/{}.out"), "stderr": "none", "cwd": pattern("elsewhere")}
    daemon.run("echo an earlier attempt", value="a", **options)
    outcome = daemon.run("readlink /proc/self/fd/2", value="a", **options)
    assert (daemon.work / "logs/deep/a.out").read_bytes() == b"/dev/null\n"
    assert outcome.stdout == outcome.stderr == b""


def test_streams_that_name_one_file_share_it(daemon):
    daemon.run("echo 1; echo 2 >&2; echo 3", stdout=pattern("log"), stderr=pattern("./log"))
    assert (daemon.work / "log").read_bytes() == b"1\n2\n3\n"


def test_a_launch_failure_is_also_written_to_the_tasks_error_file(daemon):
    outcome = daemon.run("no-such-program", "x", stderr=pattern("err"))
    assert (daemon.work / "err").read_bytes() == outcome.stderr != b""


def test_short_tasks_that_follow_each_other_share_no_output_and_no_mode(daemon):
    script = (
        "grep flags /proc/self/fdinfo/1; head -c {} /dev/zero >&2; dd oflag=nonblock status=none"
    )
    sizes = [1, INLINE_BYTES + 1, 0, 5] * 5
    job = daemon.define(script)
    attempts = daemon.feed(job, list(map(str, sizes)), slots=1)
    daemon.settle(attempts)
    # On a busy machine, the backlog hands some back.
    for attempt, size in zip(attempts, sizes, strict=True):
        if ended := daemon.ended.get(attempt):
            stdout, stderr = ended.outcome.stdout, ended.outcome.stderr
            assert not int(stdout.split()[1], 8) & os.O_NONBLOCK
            assert daemon.read(job, stderr) == bytes(size)


def test_no_pipe_outlives_the_group_whose_tasks_passed_it_on(daemon):
    idle = daemon.define("no-such-program")
    daemon.settle(daemon.feed(idle))
    before = daemon.launcher.num_fds()
    job = daemon.define("/bin/true")
    for slots in (1, 3, 1):
        daemon.settle(daemon.feed(job, [""] * 5, slots))
    daemon.send(Undefine(job))
    daemon.settle(daemon.feed(idle))
    assert daemon.launcher.num_fds() == before
