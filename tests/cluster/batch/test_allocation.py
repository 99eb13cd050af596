"""What is read from a batch system's variables, files and answers."""

import os
from types import SimpleNamespace

import pytest

from matrix.cluster.batch.allocation import find_allocation
from matrix.cluster.batch.slurm import has_gpus
from matrix.cluster.bootstrap.shape import Allotment
from matrix.model.errors import ClusterError, InputError
from matrix.model.settings import Walltime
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
        write_program(tmp_path / "bin/scontrol", f"cat {tmp_path}/$3")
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
    found = {host.name: host.allotment for host in slurm(SLURM_MEM_PER_CPU=100).hosts}
    assert found == {
        "z8": Allotment(4, 400 << 20),
        "z9": Allotment(4, 400 << 20),
        "a": Allotment(2, 200 << 20),
    }
    assert slurm(SLURM_MEM_PER_NODE=7).hosts[2].allotment == Allotment(2, 7 << 20)


def walltime(allocation, margin_s=None, say=pytest.fail):
    """On a cluster's clock that shows 1000."""
    return allocation.walltime(margin_s, SimpleNamespace(now=1000), say)


@pytest.fixture
def wall_clock(monkeypatch):
    def show(unix_time):
        for module in ("slurm", "pbs"):
            shown = SimpleNamespace(time=lambda: unix_time)
            monkeypatch.setattr(f"matrix.cluster.batch.{module}.time", shown)

    return show


def test_slurm_is_asked_for_the_end_of_this_element_of_an_array(slurm):
    found = walltime(slurm("8 0:05 10:00\n7 1-00:01:00 2-00:00:00\n"))
    assert found == Walltime(1000 + 86400, 2 * 86400 - 60)


def test_the_end_is_unknown_unless_slurm_or_its_variables_tell(slurm, wall_clock):
    assert walltime(slurm("7 UNLIMITED UNLIMITED\n")) is None
    assert walltime(slurm()) is None
    wall_clock(5020)
    found = slurm(SLURM_JOB_START_TIME=5000, SLURM_JOB_END_TIME=5100)
    assert (walltime(found).stops_at, walltime(found, 10).stops_at) == (1055, 1070)
    with pytest.raises(InputError, match="leaves nothing"):
        walltime(found, 100)


@pytest.mark.parametrize(("answer", "hours"), [("7 3:10:00 10:00", -3), ("", -3), ("", 3)])
def test_a_clock_that_is_hours_from_slurms_leaves_the_limit_and_says_so(
    slurm, wall_clock, answer, hours
):
    wall_clock(50_000 + hours * 3600)
    found, said = slurm(answer, SLURM_JOB_START_TIME=50_000, SLURM_JOB_END_TIME=50_600), []
    assert walltime(found, 60, said.append) == Walltime(1540, 540)
    assert "all its 10m00s are taken to remain" in said[0]


@pytest.mark.parametrize(("file_age_s", "used_s"), [(90, 90), (1, 4), (-10_800, 4), (10_800, 4)])
def test_pbs_is_believed_over_the_node_files_age_if_the_clock_has_stepped(
    pbs, wall_clock, file_age_s, used_s
):
    wall_clock(1000 + file_age_s)
    assert pbs(QSTAT).limit == (used_s, 100 * 3600)


@pytest.mark.parametrize("counts", ["4", "", "4(x2),two"])
def test_variables_that_make_no_sense_are_named(slurm, counts):
    with pytest.raises(ClusterError, match="cannot read the nodes of Slurm job 7"):
        slurm(SLURM_JOB_CPUS_PER_NODE=counts)


def test_pbs_chunks_add_up_by_host(pbs):
    found = pbs(QSTAT)
    assert [(host.name, host.index, host.allotment) for host in found.hosts] == [
        ("b.example", 0, Allotment(4, 2 << 30, 1)),
        ("a.example", 2, Allotment(4)),
    ]


def test_without_qstat_a_host_has_its_ranks_or_ncpus(pbs, wall_clock):
    wall_clock(1010)
    assert [host.allotment.cores for host in pbs().hosts] == [2, 1]
    assert pbs().limit is None
    found = pbs(NCPUS=8, PBS_WALLTIME=60)
    assert ([host.allotment.cores for host in found.hosts], found.limit) == ([8, 8], (10, 60))


JOB = """JobId=8 ArrayJobId=7 ArrayTaskId=1
     Nodes=z8 CPU_IDs=0-63 Mem=1 GRES=gpu:8(IDX:0-7)
JobId=7 ArrayJobId=7 ArrayTaskId=2
     Nodes=z[8-9] CPU_IDs=0-1,8-9 Mem=100 GRES=gpu:a100:2(IDX:1,3),gpu:v100:1(IDX:4),gpumem:9(CNT:9)
     Nodes=a CPU_IDs=0-1 Mem=0 GRES=
"""
NODE = "NodeName={} Arch=x86_64 CPUAlloc=2 CPUEfctv={} CPUTot=99 Gres={} Port=1\n"


def test_slurm_is_asked_what_the_job_has_on_each_node(slurm, tmp_path):
    (tmp_path / "job").write_text(JOB)
    found = {host.name: host.allotment for host in slurm(SLURM_MEM_PER_NODE=2000).hosts}
    with_gpus = Allotment(4, 100 << 20, 3, ("1", "3", "4"), has_all_gpus=False)
    assert found == {"z8": with_gpus, "z9": with_gpus, "a": Allotment(2, has_all_gpus=False)}


@pytest.mark.parametrize(
    ("cpus", "gres", "has_all"), [(2, "(null)", True), (4, "(null)", False), (2, "gpu:4", False)]
)
def test_gpus_are_the_jobs_if_it_has_their_whole_node_and_slurm_does_not_hand_them_out(
    slurm, tmp_path, cpus, gres, has_all
):
    (tmp_path / "job").write_text(JOB)
    (tmp_path / "node").write_text(NODE.format("a", cpus, gres))
    assert slurm().hosts[2].allotment.has_all_gpus == has_all


def test_without_scontrol_a_stale_variable_does_not_add_memory_or_hide_gpus(slurm):
    host = slurm(SLURM_MEM_PER_CPU=100, SLURM_MEM_PER_NODE=2000).hosts[0]
    assert (host.allotment.memory_bytes, has_gpus(host)) == (400 << 20, False)
    assert has_gpus(slurm(SLURM_GPUS_ON_NODE=2).hosts[0])


def test_torque_lists_each_hosts_gpus_in_a_file(pbs, tmp_path):
    file = tmp_path / "gpus"
    assert [host.allotment.gpus for host in pbs(PBS_GPUFILE=file).hosts] == [None, None]
    file.write_text("b.example-gpu3\nb.example-gpu1\n")
    allotments = [host.allotment for host in pbs(PBS_GPUFILE=file).hosts]
    assert allotments == [Allotment(2, None, 2, ("3", "1")), Allotment(1, None, 0)]


def test_an_exclusive_pbs_job_has_its_hosts_gpus(pbs):
    assert pbs("Resource_List.place = scatter:excl").hosts[0].allotment.has_all_gpus


def test_without_srun_one_node_starts_in_place_and_more_are_refused(slurm, monkeypatch, tmp_path):
    three = slurm(SLURMD_NODENAME="a")
    one = slurm(SLURM_JOB_NODELIST="a", SLURM_JOB_CPUS_PER_NODE=2)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert [(host.start_method, host.allotment) for host in one.usable_hosts()] == [
        ("local", Allotment(2))
    ]
    with pytest.raises(ClusterError, match=r"(?s)3 nodes, and there is no srun.*--local-nodes 1"):
        three.usable_hosts()
