"""What is read from a batch system's variables, files and answers."""

import os
import time

import pytest

from matrix.cluster.allocation import find_allocation
from matrix.cluster.machine import Grant
from matrix.model.errors import ClusterError, InputError
from tests.deploy.beds import write_program

QSTAT = """Job Id: 7.server
    resources_used.walltime = 00:00:04
    exec_host = b/0*2+a/0*4+b/1*2
    exec_vnode = (b:ncpus=2:mem=1048576kb:ngpus=1)+(a[0]:ncpus=2+a[1]:ncp
\tus=2)+(b:ncpus=2:mem=1gb)
    Resource_List.walltime = 100:00:00
"""


@pytest.fixture
def inside(monkeypatch, tmp_path):
    def enter(answer="", **variables):
        (tmp_path / "answer").write_text(answer)
        for program in ("squeue", "qstat"):
            write_program(tmp_path / "bin" / program, f"grep . {tmp_path}/answer")
        monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.defpath}")
        monkeypatch.delenv("NCPUS", raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return find_allocation()

    return enter


@pytest.fixture
def slurm(inside):
    job = {
        "SLURM_JOB_ID": 7,
        "SLURM_JOB_NODELIST": "z[8-9],a",
        "SLURM_JOB_CPUS_PER_NODE": "4(x2),2",
    }
    return lambda answer="", **more: inside(answer, **job | more)


@pytest.fixture
def pbs(inside, tmp_path):
    file = tmp_path / "nodes"
    file.write_text("b.example\nb.example\na.example\n")
    os.utime(file, (1000, 1000))
    return lambda answer="", **more: inside(answer, PBS_JOBID="7.server", PBS_NODEFILE=file, **more)


def test_a_login_to_a_jobs_node_is_not_inside_it(inside):
    assert inside(SLURM_JOB_ID=7) is None


def test_slurm_gives_each_node_its_cores_and_memory(slurm):
    found = {host.name: host.grant for host in slurm(SLURM_MEM_PER_CPU=100).hosts}
    assert found == {"z8": Grant(4, 400 << 20), "z9": Grant(4, 400 << 20), "a": Grant(2, 200 << 20)}
    assert slurm(SLURM_MEM_PER_NODE=7).hosts[2].grant == Grant(2, 7 << 20)


def test_slurm_is_asked_for_the_end_of_this_element_of_an_array(slurm):
    before = time.time()
    term = slurm("8 0:05 10:00\n7 1-00:01:00 2-00:00:00\n").term(None)
    assert before <= term.stops_at - 86400 <= time.time()
    assert term.usable_s == 2 * 86400 - 60


def test_the_end_is_unknown_unless_slurm_or_its_variables_tell(slurm):
    assert slurm("7 UNLIMITED UNLIMITED\n").term(None) is None
    assert slurm().term(None) is None
    found = slurm(SLURM_JOB_START_TIME=1000, SLURM_JOB_END_TIME=1100)
    assert (found.term(None).stops_at, found.term(10).stops_at) == (1075, 1090)
    with pytest.raises(InputError, match="leaves nothing"):
        found.term(100)


@pytest.mark.parametrize("counts", ["4", "", "4(x2),two"])
def test_variables_that_make_no_sense_are_named(slurm, counts):
    with pytest.raises(ClusterError, match="cannot read the nodes of Slurm job 7"):
        slurm(SLURM_JOB_CPUS_PER_NODE=counts)


def test_pbs_chunks_add_up_by_host(pbs):
    found = pbs(QSTAT)
    assert [(host.name, host.index, host.grant) for host in found.hosts] == [
        ("b.example", 0, Grant(4, 2 << 30, 1)),
        ("a.example", 2, Grant(4)),
    ]
    assert found.ends_at == 1000 + 100 * 3600


def test_without_qstat_a_host_has_its_ranks_or_ncpus(pbs):
    assert [host.grant.cores for host in pbs().hosts] == [2, 1]
    assert pbs().ends_at is None
    found = pbs(NCPUS=8, PBS_WALLTIME=60)
    assert ([host.grant.cores for host in found.hosts], found.ends_at) == ([8, 8], 1060)
