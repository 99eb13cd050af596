"""What a start loads and leaves behind. A stand-in for ssh runs its command on this machine."""

import io
import os
import resource
import subprocess

import pytest

from matrix.client import access
from matrix.client.startup import Startup
from matrix.cluster.bootstrap import start
from matrix.cluster.bootstrap.new_epoch import begin_epoch
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.directory import Directory
from matrix.cluster.liveness import living
from matrix.daemon import __main__ as daemon_main
from matrix.daemon import stores
from matrix.daemon.daemon import Daemon
from matrix.daemon.epoch import STARTER, Epoch
from matrix.daemon.handshake import Channel, ChannelClosed
from matrix.daemon.heartbeat import Heartbeat
from matrix.model.settings import ClusterSettings
from tests.conftest import until
from tests.deploy.beds import install_matrix, keep_to_loopback, write_program
from tests.faults.support import epoch
from tests.mpis import installed

# As on a real host, the command outlives the ssh, and a start-up file has had its say.
SSH = """printf 'Welcome\\n\\xff no newline'; env -i sh -c "${@: -1}" <&0 & wait"""
REMOTE = (
    "matrix.cluster.batch.allocation",
    "matrix.cluster.bootstrap.network",
    "matrix.cluster.bootstrap.remote",
    "matrix.cluster.recovery.ssh_fetch",
    "matrix.daemon.addresses",
    "matrix.daemon.part",
    "matrix.daemon.remote_commands",
    "matrix.daemon.store_fetch",
)


@pytest.fixture
def ssh(matrix):
    install_matrix(matrix)
    write_program(program := matrix.cwd / "bin/ssh", SSH)
    return program


@pytest.mark.slow
def test_a_local_run_loads_nothing_that_serves_other_hosts(matrix):
    said = matrix("run", "true", env=matrix.env | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    said += epoch(matrix).log("n0").read_text()
    loaded = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert {"matrix.cluster.bootstrap.start", "matrix.daemon.daemon"} <= loaded
    assert loaded.isdisjoint(REMOTE)


def test_a_chatty_login_and_an_odd_path_do_not_hinder_a_start(matrix, ssh):
    matrix.env["MATRIX_DIR"] = str(matrix.cwd / 'it\'s a "$dir" *')
    assert "up: 1 node" in matrix("up", "--hosts", "a", "--listen", "lo").stderr
    matrix("down")


def test_hosts_may_outnumber_the_usual_limit_of_open_files(matrix, ssh):
    def limit():
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))

    write_program(ssh, "echo Permission denied >&2")
    said = matrix("up", "--hosts", "a[1-40]", status=3, preexec_fn=limit).stderr
    assert "did not start:\nPermission denied" in said


def test_a_start_that_is_interrupted_stops_the_daemons_that_had_begun(matrix, ssh, monkeypatch):
    def send_view_and_interrupt(*arguments):
        send_view(*arguments)
        raise KeyboardInterrupt

    send_view = start.send_view
    monkeypatch.setattr(start, "send_view", send_view_and_interrupt)
    monkeypatch.setenv("PATH", matrix.env["PATH"])
    startup = Startup(Shape(hosts=["a"], listen="lo"), ClusterSettings(lease_s=1))
    with pytest.raises(KeyboardInterrupt), access.require(Directory(matrix.dir), startup):
        pass
    assert epoch(matrix).view()
    until(lambda: not living(epoch(matrix)), "the daemon to stop")


def test_a_daemon_does_not_wait_for_ever_for_a_starter_on_another_host(tmp_path, monkeypatch):
    (path := tmp_path / "epochs/1").mkdir(parents=True)
    Epoch(path).save_heartbeat(STARTER, Heartbeat("login", "another machine", 1, 1))
    is_there = daemon_main._watch_starter(Epoch(path), STARTER)
    assert is_there()
    monkeypatch.setattr(daemon_main, "STARTER_SILENCE_S", 0)
    assert not is_there()


def test_half_a_part_is_not_left_on_its_host(tmp_path):
    (tmp_path / "key").write_text("secret")
    sent = []
    Channel(bytes, sent.append).send_files(tmp_path, [tmp_path / "key"])
    channel = Channel(io.BytesIO(b"".join(sent[:-1])).readline, len)
    with pytest.raises(ChannelClosed):
        daemon_main._make_part(channel, Epoch(tmp_path / "epochs/1"), tmp_path / "there/part")
    assert not os.listdir(tmp_path / "there")


async def test_a_node_heartbeats_until_its_store_is_back(tmp_path, monkeypatch):
    def put_back_slowly(store):
        until(lambda: new_epoch.epoch.heartbeat("n0").count > 1, "heartbeats during the copy")
        put_back(store)

    put_back = stores.put_back
    monkeypatch.setattr(stores, "put_back", put_back_slowly)
    settings = ClusterSettings(lease_s=0.5, stores=str(tmp_path / "disk"))
    with begin_epoch(Directory(tmp_path / "c"), None, {}, 1, settings) as new_epoch:
        new_epoch.inherit({"n0": "host"})
        Daemon(new_epoch.epoch, "n0", Shape().divide()[0], owns_process=False).close()
    assert new_epoch.epoch.heartbeat("n0").has_stopped
    assert not os.listdir(tmp_path / "disk")


def test_a_c_library_that_is_too_old_is_named(matrix):
    # glibc before 2.26 refuses the flag for a new session.
    source = "int posix_spawnattr_setflags(void *a, short flags) { return flags & 0x80 ? 22 : 0; }"
    library = matrix.cwd / "old.so"
    gcc = [installed("gcc"), "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(gcc, input=source, text=True, check=True)
    said = matrix("run", "true", env=matrix.env | {"LD_PRELOAD": str(library)}, status=3).stderr
    assert "needs glibc 2.26 or later" in said


def test_a_job_of_one_node_needs_no_srun(matrix):
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a", "SLURM_JOB_CPUS_PER_NODE": "1"}
    keep_to_loopback(matrix)
    container = matrix.env | job | {"SLURMD_NODENAME": "a", "PATH": "/nonexistent"}
    assert matrix("run", "/bin/echo", "ran", env=container).stdout == "ran\n"
    assert [node["cores"] for node in matrix.json("nodes")] == [1]
