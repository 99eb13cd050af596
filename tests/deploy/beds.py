"""A real Slurm, and real sshds, in namespaces that reach nothing else and die with their test."""

import os
import shlex
import shutil
import stat
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest

from matrix.daemon.machine import survey
from tests.conftest import PATIENCE_S, until
from tests.faults.support import is_dead, python_under, skip_unless_allowed

SBIN = f"{os.environ['PATH']}:/usr/sbin"
_UNSHARE = ("unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child")

SLURM_CONF = """
ClusterName=bed
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=300
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
ReturnToService=2
KillOnBadExit=1
MailProg=/bin/true
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
TmpFS={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/%n.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/%n.log
GresTypes=gpu
NodeName=a NodeHostname=localhost Port=7001 CPUs={cpus[0]} RealMemory=2000 {gres[0]}
NodeName=b NodeHostname=localhost Port=7002 CPUs={cpus[1]} RealMemory=2000 {gres[1]}
NodeName=c NodeHostname=localhost Port=7003 CPUs={cpus[2]} RealMemory=2000 {gres[2]}
PartitionName=all Nodes=a,b,c Default=YES State=UP
"""

SSHD_CONFIG = """
HostKey {root}/host_key
AuthorizedKeysFile {root}/user_key.pub
PidFile none
StrictModes no
PasswordAuthentication no
"""

SSH_CONFIG = """
Host host?
    IdentityFile {root}/user_key
    UserKnownHostsFile {root}/known_hosts
    StrictHostKeyChecking accept-new
    LogLevel ERROR
"""


def require(*programs):
    if os.geteuid():
        pytest.skip("a test bed needs root")
    for program in (*programs, "ip", "nsenter"):
        if not shutil.which(program, path=SBIN):
            pytest.skip(f"{program} is not installed")
    skip_unless_allowed(*_UNSHARE, "true")


def require_two_cores():
    if survey().cores < 2:
        pytest.skip("it needs two cores")


def write_program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o700)


def install_matrix(matrix):
    """Scripts find the command, and whatever else is put beside it, on their PATH."""
    write_program(matrix.cwd / "bin/matrix", f'exec {shlex.quote(sys.executable)} -m matrix "$@"')
    matrix.env["PATH"] = f"{matrix.cwd / 'bin'}:{SBIN}"


def keep_to_loopback(matrix):
    """For nodes outside a Box, which would otherwise listen on this machine's own address."""
    (matrix.cwd / "site").mkdir()
    (matrix.cwd / "site/sitecustomize.py").write_text(
        "import psutil\n"
        "found = psutil.net_if_addrs()\n"
        "psutil.net_if_addrs = lambda: {'lo': found['lo']}\n"
    )
    paths = [str(matrix.cwd / "site"), matrix.env.get("PYTHONPATH")]
    matrix.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


class Box:
    """A host with its own network, name, mounts and processes."""

    def __init__(self, matrix, name):
        self.name = name
        self._env = matrix.env
        self._unshare = subprocess.Popen(
            [*_UNSHARE, "bash", "-c", "echo; read"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._unshare.stdout.readline()
        [self._init] = psutil.Process(self._unshare.pid).children()
        self.pid = self._init.pid
        self._enter = ["nsenter", f"-t{self.pid}", "-n", "-u", "-m", "-p", "env", "-C", matrix.cwd]
        self.options = python_under(matrix.cwd / f"on-{name}", *self._enter)
        self.run(f"hostname {name}; ip link set lo up")

    def run(self, script):
        words = [*self._enter, "bash", "-ec", script]
        return subprocess.check_output(words, env=self._env, text=True, timeout=PATIENCE_S).strip()

    def processes(self, word="", other_than=None):
        """What was left to run in it, by a word of its command line, but for one program."""
        found = []
        for process in self._init.children(recursive=True):
            with suppress(psutil.Error):
                is_meant = word in " ".join(process.cmdline()) and process.name() != other_than
                if is_meant and not is_dead(process):
                    found.append(process)
        return found

    def close(self):
        self._unshare.communicate()


class Slurm(Box):
    """Nodes a, b and c. Their GPUs are device files that behave as /dev/null."""

    def __init__(self, matrix, root, cpus=(2, 1, 1), gpus=(0, 0, 0)):
        super().__init__(matrix, "localhost")
        self._cwd = matrix.cwd
        for gpu in range(max(gpus)):
            os.mknod(root / f"gpu{gpu}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        files = (
            f"NodeName={node} Name=gpu File={root}/gpu[0-{count - 1}]\n"
            for node, count in zip("abc", gpus, strict=True)
            if count
        )
        (root / "gres.conf").write_text("".join(files))
        gres = [f"Gres=gpu:{count}" * bool(count) for count in gpus]
        (root / "slurm.conf").write_text(SLURM_CONF.format(root=root, cpus=cpus, gres=gres))
        matrix.env["SLURM_CONF"] = str(root / "slurm.conf")

    def start(self):
        # With no address but 127.0.0.1, no name resolves. Open MPI wants more than loopback.
        self.run(
            "exec &> /dev/null; ip link add eth0 up type bridge; "
            "ip address add 192.0.2.1/24 dev eth0; slurmctld; "
            "for node in a b c; do slurmd -N $node; done"
        )
        until(lambda: self.run("sinfo -h -t idle -o %D") == "3", "Slurm's nodes")

    def submit(self, script, *options):
        write_program(self._cwd / "job", script)
        return self.run(shlex.join(["sbatch", "--parsable", *options, "job"]))

    def output(self, script, *options):
        """Of a job that must succeed."""
        status, said = self.finish(self.submit(script, *options))
        assert status == 0, said
        return said

    def finish(self, job):
        """Its exit status and its output."""
        until(lambda: not self.run(f"squeue -h -j {job}"), f"the end of Slurm job {job}")
        status = self.run(f"scontrol show job {job}").partition(" ExitCode=")[2].partition(":")[0]
        return int(status), (self._cwd / f"slurm-{job}.out").read_text()


class Hosts:
    """host1 to host3, each with an sshd, and `head`, from which they are used.

    Each has two addresses before the one that works: the same on all, and one on a dead end.
    """

    def __init__(self, matrix, root, stack):
        self._matrix = matrix
        self.head, *self.hosts = boxes = [
            stack.enter_context(closing(Box(matrix, name)))
            for name in ("head", "host1", "host2", "host3")
        ]
        (root / "sshd_config").write_text(SSHD_CONFIG.format(root=root))
        names = "".join(f"Host host{n}\n    HostName 192.0.2.1{n}\n" for n in (1, 2, 3))
        (root / "ssh_config").write_text(names + SSH_CONFIG.format(root=root))
        ssh = shutil.which("ssh")
        script = f'echo "$*" >> {root}/ssh.log; exec {ssh} -F {root}/ssh_config "$@"'
        write_program(matrix.cwd / "bin/ssh", script)
        self.ssh_log = root / "ssh.log"
        self.head.run(
            f"for key in host user; do ssh-keygen -q -t ed25519 -N '' -f {root}/${{key}}_key; done;"
            "ip link add eth0 up type bridge; ip address add 192.0.2.1/24 dev eth0"
        )
        (root / "hosts").write_text("127.0.0.1 localhost " + " ".join(b.name for b in boxes) + "\n")
        for box in boxes:
            box.run(f"mount --bind {root}/hosts /etc/hosts")
        for number, host in enumerate(self.hosts, 1):
            host.run(
                "ip link add docker0 up type bridge; ip address add 203.0.113.1/24 dev docker0;"
                f"ip link add ib0 up type bridge; ip address add 198.51.100.{number}/32 dev ib0"
            )
            pair = f"port{number} netns {self.head.pid} type veth peer name eth0 netns {host.pid}"
            subprocess.run(["ip", "link", "add", *pair.split()], env=matrix.env, check=True)
            self.head.run(f"ip link set port{number} up master eth0")
            host.run(
                f"ip link set eth0 up; ip address add 192.0.2.1{number}/24 dev eth0;"
                "mount -t tmpfs none /run; mkdir /run/sshd;"
                f"$(command -v sshd) -f {root}/sshd_config -E {root}/sshd.log"
            )

    def make_private(self, hosts=None):
        """Each host, or each of these, gets a cluster directory of its own."""
        self._matrix.dir.mkdir(mode=0o700)
        for host in hosts or self.hosts:
            host.run("mount -t tmpfs -o mode=700 none .matrix")

    def __call__(self, *arguments, **options):
        return self._matrix(*arguments, **options, **self.head.options)

    def json(self, *arguments, **options):
        return self._matrix.json(*arguments, **options, **self.head.options)

    def left_running(self):
        boxes = (self.head, *self.hosts)
        return [one for box in boxes for one in box.processes(other_than="sshd")]
