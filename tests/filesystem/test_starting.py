"""Starting a cluster, and forgetting a job, where space or locks are lacking."""

import os
import threading
from contextlib import suppress

import pytest

from matrix.cluster import space
from matrix.cluster.bootstrap import daemons, process
from matrix.cluster.directory import Directory
from tests.engines import HAS_PLYVEL, without
from tests.faults.support import kill_everything
from tests.filesystem.bed import fill

MIB = 1 << 20
NOISY = ("run", "--quiet", "head", "-c", "{}", "/dev/urandom", ":::")
"""Output of up to 16 KiB goes into the table, and larger output into files."""

each_engine = pytest.mark.parametrize("engine", ["leveldb", "sqlite"][not HAS_PLYVEL :])


@pytest.fixture
def choose(engine, tmp_path_factory):
    def choose(matrix):
        if engine == "sqlite":
            matrix.env |= without("plyvel", tmp_path_factory.getbasetemp())
        return matrix

    return choose


def used(matrix):
    total = 0
    for path in set(matrix.dir.rglob("*")) - {matrix.dir / "reserve"}:
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def assert_explained(said, matrix, cause):
    assert cause in said
    assert str(matrix.dir) in said
    assert "matrix forget" in said


@pytest.mark.slow
@each_engine
@pytest.mark.parametrize("own_disks", [False, True])
def test_with_no_locks_a_cluster_starts_again_and_is_read_in_between(
    matrix, fs, choose, own_disks, tmp_path_factory
):
    choose(matrix)
    fs.refuse_locks()
    matrix.env["TMPDIR"] = str(fs.root)
    stores = ("--stores", tmp_path_factory.mktemp("disk")) if own_disks else ()
    matrix("up", "--local-nodes", 2, "--cores", 1, *stores)
    matrix("run", "echo", "first")
    matrix("down") if own_disks else kill_everything(matrix)
    assert matrix("logs", 1).stdout == "first\n"
    matrix("up", "--local-nodes", 2, "--cores", 1, *stores)
    matrix("down")
    matrix("run", "echo", "second")
    assert [job["succeeded"] for job in matrix.json("status")] == [1, 1]


@pytest.mark.slow
@each_engine
def test_a_start_on_a_full_disk_says_so_however_far_it_gets_and_loses_nothing(cramped, choose):
    choose(cramped)(*NOISY, *[15_000] * 10)
    filler = fill(cramped.cwd)
    for pages in (0, 1, 3, 8):
        os.truncate(fill(cramped.cwd), filler.stat().st_size - pages * 4096)
        said = cramped("up", "--local-nodes", 1 + pages % 3, status=3).stderr
        assert_explained(said, cramped, "No space left")
    assert cramped.json("status")[0]["succeeded"] == 10
    filler.unlink()
    cramped("run", "true")
    assert len(cramped("logs", 1, text=False).stdout) == 150_000


@pytest.mark.parametrize(
    "failure",
    ["os.system('cat /dev/zero > {}/filler 2>&-')", "os.write(2, b'No space left on device')"],
)
def test_a_daemon_with_no_room_for_its_store_is_explained_whether_or_not_it_can_say_so(
    cramped, failure
):
    """The daemon fails as it imports its event loop."""
    (cramped.cwd / "uvloop.py").write_text(f"import os\n{failure.format(cramped.cwd)}\nos._exit(1)")
    env = cramped.env | {"PYTHONPATH": str(cramped.cwd)}
    said = cramped("up", status=3, env=env)
    assert_explained(said.stderr, cramped, "No space left")


@pytest.mark.parametrize("is_new", [True, False])
def test_a_start_over_quota_says_so(matrix, fs, is_new):
    if not is_new:
        matrix("run", "true")
    with fs.over_quota():
        assert_explained(matrix("run", "true", status=3).stderr, matrix, "quota exceeded")


@pytest.mark.slow
@each_engine
@pytest.mark.parametrize("nodes", [1, 3])
def test_forget_frees_a_full_disk_while_the_cluster_is_down(cramped, choose, nodes):
    choose(cramped)("up", "--local-nodes", nodes, "--cores", 2)
    cramped(*NOISY, *[15_000] * (600 // nodes))
    cramped(*NOISY, 3 * MIB)
    cramped("run", "echo", "kept")
    cramped("down")
    fill(cramped.cwd)
    assert len(cramped.json("status")) == 3
    held = (cramped.dir / "reserve").stat().st_size
    cramped("forget", 9, status=2)
    assert (cramped.dir / "reserve").stat().st_size == held
    cramped("forget", 1)
    assert 3 * MIB < used(cramped) < 4 * MIB
    fill(cramped.cwd)
    cramped("forget", 2)
    assert used(cramped) < MIB
    assert cramped("logs", 3).stdout == "kept\n"
    cramped("run", "true")


@pytest.mark.slow
def test_an_unfinished_job_keeps_its_output_until_it_is_cancelled_on_the_full_disk(cramped):
    cramped("up", "--cores", 1)
    cramped("submit", "head -c 100000 /dev/zero; sleep {}", ":::", 0, 600)
    cramped.until(lambda: cramped.json("status")[0]["succeeded"])
    cramped("down")
    fill(cramped.cwd)
    assert "cancel it first" in cramped("forget", 1, status=2).stderr
    assert len(cramped("logs", 1, 1).stdout) == 100_000
    cramped("cancel", 1)
    cramped("forget", 1)


def test_forget_says_how_much_it_needs_if_the_reserve_is_gone(cramped):
    cramped("run", "true")
    (cramped.dir / "reserve").unlink()
    fill(cramped.cwd)
    assert f"needs up to 9 MiB in {cramped.dir}" in cramped("forget", 1, status=3).stderr
    assert len(cramped.json("status")) == 1


@pytest.mark.slow
@each_engine
def test_forget_frees_a_full_disk_on_which_the_cluster_has_paused(cramped, choose):
    choose(cramped)("up", "--local-nodes", 2, "--cores", 1)
    cramped(*NOISY, 10 * MIB, *[15_000] * 100)
    cramped("submit", "--array", "1-100", "until [ -e go ]; do sleep 0.1; done; seq 3000 | rev")
    fill(cramped.cwd)
    (cramped.cwd / "go").touch()
    waiting = cramped.start("wait", 2)
    assert any("No space left" in line for line in waiting.stderr)
    cramped("forget", 1)
    assert cramped.json("wait", 2)[0]["succeeded"] == 100
    assert not (cramped.dir / "output" / "1").exists()


def test_forget_leaves_alone_a_directory_that_is_no_clusters(matrix):
    (matrix.cwd / "reserve").write_text("mine")
    matrix("forget", "--dir", matrix.cwd, 1, status=3)
    assert (matrix.cwd / "reserve").read_text() == "mine"


def test_the_reserve_leaves_as_much_as_it_takes_and_grows_when_there_is_room(cramped):
    directory = Directory(cramped.dir)
    directory.create()
    epoch = directory.create_epoch(None)
    filler = fill(cramped.cwd)
    for free, reserved in [(0, 0), (4 * MIB, 2 * MIB), (30 * MIB, space.SPARE_BYTES)]:
        os.truncate(filler, filler.stat().st_size - free)
        space.keep_reserve(directory, epoch, ["n0"])
        assert directory.reserve.stat().st_blocks * 512 == reserved


def test_time_in_which_the_file_system_stalls_is_not_held_against_a_daemon(tmp_path, monkeypatch):
    stall_ends = threading.Event()

    def stalled_sync(path):
        assert not stall_ends.wait(0.3)
        stall_ends.set()

    monkeypatch.setattr(daemons, "_CHECK_S", 0.01)
    monkeypatch.setattr(process, "sync", lambda path: stall_ends.is_set() or stalled_sync(path))
    child = process.ChildProcess(["true"], tmp_path / "log", has_streams=True)
    one = daemons.StartingDaemon("n0", process.NodeHost("here", "local"), child, child.channel())
    with daemons.starting_daemons([one], 1) as starting:
        assert starting.ask(lambda _: stall_ends.wait(30), within_s=0.2) == {"n0": True}
    child.await_exit()
