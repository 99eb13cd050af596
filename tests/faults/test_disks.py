"""Zeroed blocks and full disks. Nothing that was acknowledged is lost in silence.

The stores have this Python's engine. CI runs these tests with plyvel and without.
"""

import shutil

import psutil
import pytest

from tests.conftest import PATIENCE_S, Matrix
from tests.engines import HAS_PLYVEL
from tests.faults.support import await_death, daemons, epoch, kill_everything, view

pytestmark = pytest.mark.slow

TASKS = 40
# Output that does not compress, so that it fills many blocks of a log and of a table.
NOISY = (
    "--quiet",
    "--array",
    f"1-{TASKS}",
    "head -c 6000 /dev/urandom | base64 | tee $MATRIX_JOB.{}",
)
BLOCK = 32 * 1024
LOG, TABLE = ("*.log", "*.ldb") if HAS_PLYVEL else ("*-wal", "*.sqlite")
TOO_LARGE = "File too large"


def zero(path, start, size):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))


def largest(store, pattern):
    path = max(store.glob(pattern), key=lambda path: path.stat().st_size)
    assert path.stat().st_size > 4 * BLOCK
    return path, path.stat().st_size


def zero_the_log(store):
    path, size = largest(store, LOG)
    zero(path, size // 2 // BLOCK * BLOCK, BLOCK)


def zero_the_tail(store):
    path, size = largest(store, LOG)
    zero(path, start := size // 2 // BLOCK * BLOCK, size - start)


def zero_a_table(store):
    path, size = largest(store, TABLE)
    zero(path, size // 3, BLOCK)


def printed(cwd, job):
    return "".join((cwd / f"{job}.{index}").read_text() for index in range(1, TASKS + 1))


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """Two stores that each have job 1 in a table and job 2 in the log."""
    matrix = Matrix(tmp_path_factory.mktemp("crashed"))
    try:
        matrix("run", *NOISY)
        matrix("up", "--local-nodes", 2, "--cores", 1)
        matrix("run", *NOISY)
        kill_everything(matrix)
    finally:
        matrix.close()
    return matrix


@pytest.mark.parametrize("damage", [zero_the_log, zero_the_tail, zero_a_table])
@pytest.mark.parametrize("node", ["n0", "n1"])
def test_the_other_copy_serves_after_blocks_are_zeroed(matrix, crashed, damage, node):
    shutil.copytree(crashed.dir, matrix.dir)
    damage(epoch(matrix).store(node))
    assert "continuing" not in matrix("up").stderr
    for job in (1, 2):
        assert matrix("logs", job).stdout == printed(crashed.cwd, job)


@pytest.mark.parametrize("damage", [zero_the_log, zero_the_tail, zero_a_table])
def test_up_refuses_when_blocks_of_both_copies_are_zeroed(matrix, crashed, damage):
    shutil.copytree(crashed.dir, matrix.dir)
    stores = [epoch(matrix).store(node) for node in ("n0", "n1")]
    for store in stores:
        damage(store)
    said = matrix("up", status=3).stderr
    assert all(str(store) in said for store in stores)


def test_a_node_that_reads_a_zeroed_block_stops_and_the_other_copy_serves(matrix, crashed):
    shutil.copytree(crashed.dir, matrix.dir)
    matrix("up", "--local-nodes", 3, "--cores", 1)
    primary = view(matrix).copies[1][0]
    daemon = daemons(matrix)[primary]
    for table in epoch(matrix).store(primary).glob(TABLE):
        zero(table, 0, table.stat().st_size * 9 // 10)
    assert matrix("logs", 1).stdout == printed(crashed.cwd, 1)
    await_death([daemon])
    assert f"node {primary} stopped" in epoch(matrix).log(primary).read_text()


def fill_the_disk_of(daemon):
    """Its store's log is larger than this already; its own messages still fit."""
    daemon.rlimit(psutil.RLIMIT_FSIZE, (2048, 2048))


def test_a_node_whose_disk_fills_stops_and_the_job_goes_on(matrix, drill):
    drill.begin(nodes=3)
    drill.note_recorded()
    node = view(matrix).copies[1][0]
    fill_the_disk_of(daemon := daemons(matrix)[node])
    drill.finish(reruns_from=[node])
    await_death([daemon])
    assert TOO_LARGE in epoch(matrix).log(node).read_text()


def test_when_every_disk_fills_the_client_says_so_and_up_continues(matrix, drill):
    drill.begin(nodes=3)
    drill.note_recorded()
    for daemon in daemons(matrix).values():
        fill_the_disk_of(daemon)
    drill.gate.open()
    _, said = drill.client.communicate(timeout=PATIENCE_S)
    assert drill.client.returncode == 3
    assert TOO_LARGE in said
    matrix("down")
    matrix("up", "--cores", 4)
    drill.finish(reruns_from=["n0", "n1", "n2"], has_client=False)
