"""Against fake commands, which are all that is on the PATH, and against the stand-in for PBS."""

import os
import stat
from contextlib import closing

import psutil
import pytest

from matrix.cluster.batch.submit import calls, programs
from matrix.cluster.batch.submit.environment import for_batch_system
from matrix.cluster.directory import Directory
from matrix.launcher.slurm.variables import WRAPPERS
from matrix.model.policies import (
    BatchCall,
    CancelJobs,
    Done,
    Failed,
    Listed,
    ListedJob,
    ListJobs,
    Policy,
    SubmitJob,
    Submitted,
)
from matrix.model.resources import Amount
from tests.conftest import until
from tests.deploy.beds import write_program
from tests.deploy.pbs_server import PbsServer
from tests.faults.support import is_dead

A, B, C, D = (f"matrix-p-t-{number}" for number in range(4))


class Site:
    def __init__(self, root):
        self.root, self.system = root, "slurm"
        self.directory = Directory(root / "cluster")
        self.directory.create()
        (root / "work").mkdir()

    def fake(self, program, script):
        write_program(self.root / "bin" / program, script)

    def policy(self, **fields):
        fields = {"time_s": 60, "python": b"/bin/echo", **fields}
        fields |= {"directory": bytes(self.root / "work")}
        fields |= {"environment": {b"PATH": bytes(self.root / "bin"), b"MINE": b"mine"}}
        return Policy(name="p", token="t", system=self.system, max_nodes=4, **fields)

    def __call__(self, action, **fields):
        return calls.perform(BatchCall(1, self.policy(**fields), action), self.directory)

    def trial(self, **fields):
        return calls.trial(self.policy(**fields), self.directory)

    def log(self, name):
        log = self.directory.allocation_log(name)
        return log.read_text() if log.exists() else ""


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def pbs(site):
    site.system = "pbs"
    with closing(PbsServer(site.root / "bin")) as server:
        yield server


@pytest.mark.parametrize(
    ("sbatch", "answer"),
    [
        ("echo 12", Submitted("12")),
        ("echo 'You have 5 hours'; echo '12;bed'; echo warning >&2", Submitted("12")),
        ("echo ' error: no account ' >&2; exit 1", Failed("error: no account")),
        ("exit 3", Failed("sbatch exited with status 3.")),
        ("echo Socket timed out on send >&2; exit 1", Failed("Socket timed out on send", True)),
        ("kill -9 $$", Failed("sbatch died of signal 9.", True)),
        ("echo ok", Failed("sbatch succeeded, but printed 'ok' instead of a job id.", True)),
        ("printf '%5000s\\xff' . | /bin/tr ' ' . >&2; exit 1", Failed("." * 999 + "\ufffd")),
    ],
)
def test_a_submission_is_in_doubt_only_if_it_may_have_gone_through(site, sbatch, answer):
    site.fake("sbatch", sbatch)
    assert site(SubmitJob(A, ())) == answer


def test_a_missing_program_is_a_plain_failure(site):
    for action in (SubmitJob(A, ()), ListJobs({}), CancelJobs(("1",))):
        answer = site(action)
        assert answer.message.startswith("there is no s")
        assert not answer.is_in_doubt
    assert "there is no sbatch" in site.trial().message


def test_a_command_that_hangs_is_killed_with_its_children(site, monkeypatch):
    monkeypatch.setattr(programs, "CALL_S", 0.5)
    site.fake("sbatch", f"/bin/tail -f {site.root}/bin/sbatch & wait")
    assert site(SubmitJob(A, ())) == Failed("sbatch did not finish in 0.5s, and was killed.", True)
    path = f"{site.root}/bin/sbatch"
    until(
        lambda: all(path not in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    )


def test_a_command_gets_the_script_and_the_policys_surroundings(site, monkeypatch):
    monkeypatch.setenv("CALLERS", "callers")
    site.fake("sbatch", f'/bin/cat > {site.root}/got; echo "$(pwd -P) $MINE $CALLERS" >&2; exit 1')
    assert site(SubmitJob(A, ())).message == f"{site.root}/work mine"
    assert (site.root / "got").read_bytes() == calls.script(site.policy(), site.directory, A)
    logs = site.directory.allocation_log(A).parent
    assert (stat.S_IMODE(logs.stat().st_mode), os.listdir(logs)) == (0o700, [])
    (site.root / "work").rmdir()
    assert site(SubmitJob(A, ())).message == f"{site.directory.path} mine"


def test_nothing_is_submitted_without_a_place_for_its_log(site):
    site.fake("sbatch", "echo 1")
    site.directory.allocation_log(A).parent.touch()
    assert "cannot make" in site(SubmitJob(A, ())).message


def test_variables_of_another_job_or_task_are_left_out():
    kept = b"SLURM_CONF SLURM_CONF_SERVER SBATCH_ACCOUNT PBS_SERVER PBS_CONF_FILE BASH_FUNC_ml%%"
    stale = (
        b"SLURM_JOB_ID SLURMD_NODENAME SQUEUE_STATES SCANCEL_NAME SBATCH_WAIT PBS_O_WORKDIR RANK"
    )
    stale += b" MATRIX_NODE MATRIX_DEFAULT_THREADS OMP_NUM_THREADS TMPDIR CUDA_VISIBLE_DEVICES"
    wanted = dict.fromkeys(kept.split(), b"2")
    given = wanted | dict.fromkeys(stale.split(), b"2")
    given |= {b"MATRIX_TEAM_VARIABLES": b"RANK", b"PATH": WRAPPERS + b":/bin"}
    assert for_batch_system(given) == wanted | {b"PATH": b"/bin"}
    own = {b"TMPDIR": b"/scratch", b"OMP_NUM_THREADS": b"2", b"MATRIX_DIR": b"/d"}
    assert for_batch_system(own) == own


@pytest.mark.parametrize(
    ("codes", "state"),
    [
        ("PENDING REQUEUED REQUEUE_HOLD SPECIAL_EXIT", "pending"),
        ("RUNNING CONFIGURING SUSPENDED STOPPED MADE_UP", "running"),
        ("COMPLETING STAGE_OUT", "ending"),
        ("COMPLETED CANCELLED TIMEOUT NODE_FAIL OUT_OF_MEMORY", "ended"),
    ],
)
def test_slurms_states_are_mapped(site, codes, state):
    site.fake("squeue", f"printf '7 %s 1-00:01:05 {A} Nodes are down\\n' {codes}")
    job = ListedJob("7", A, state, 86465, "Nodes are down" * (state == "pending"))
    assert site(ListJobs({})).jobs == [job] * len(codes.split())


def test_a_listing_has_the_ends_of_the_logs_of_jobs_that_are_over(site):
    rows = f"1 RUNNING 0:01 {A} None\n2 FAILED INVALID {B} x\n3 RUNNING 0:01 not {C} None"
    site.fake("squeue", f"echo '{rows}'")
    site.directory.allocation_log(A).parent.mkdir()
    for name, text in {A: b"running", B: b"", C: b"x" * 9999 + b"\n1\n2\n3\n4\n\xff\n"}.items():
        site.directory.allocation_log(name).write_bytes(text)
    assert site(ListJobs({A: "1", B: "2", C: "3", D: None})) == Listed(
        [ListedJob("1", A, "running", 1), ListedJob("2", B, "ended")],
        {B: "", C: "1\n2\n3\n4\n\ufffd"},
    )


@pytest.mark.parametrize("squeue", ["exit 1", "echo 'squeue: error: Invalid user: 5' >&2"])
def test_a_failing_squeue_is_no_empty_queue(site, squeue):
    site.fake("squeue", squeue)
    assert isinstance(site(ListJobs({A: "1"})), Failed)


def test_scancel_fails_only_for_jobs_that_may_remain_and_never_runs_without_ids(site):
    gone = "echo 'scancel: error: Kill job error on job id 1: Invalid job id specified' >&2"
    site.fake("scancel", f"{gone}; exit 1")
    assert site(CancelJobs(("1",))) == Done()
    site.fake("scancel", f'{gone}; echo "denied: $*" >&2; exit 1')
    assert site(CancelJobs(("1", "2"))).message.endswith("denied: --state=PENDING 1 2")
    assert site(CancelJobs(())) == Done()


@pytest.mark.parametrize("keeps_history", [True, False])
def test_a_chain_of_pbs_jobs_is_submitted_listed_and_cancelled(site, pbs, keeps_history):
    pbs.keeps_history = keeps_history
    setup = b'echo $PWD $MINE $NCPUS $(< "$PBS_NODEFILE"); /bin/tail -f /dev/null'
    first = site(SubmitJob(A, ()), setup=setup, nodes_each=2, declared=Amount({"cores": 2})).id
    second = site(SubmitJob(B, (first,))).id
    third = site(SubmitJob(C, (second,))).id
    foreign = site(SubmitJob("other", ()), nodes_each=2).id
    assert until(lambda: site.log(A)) == f"{site.root}/work mine 2 a b\n"
    listed = site(ListJobs({A: first, B: None}))
    assert pbs.calls[-1] == ["qstat", "-f"]
    assert [(job.id, job.name, job.state, job.why_pending) for job in listed.jobs] == [
        (first, A, "running", ""),
        (second, B, "pending", "Dependency"),
        (third, C, "pending", "Dependency"),
    ]
    assert listed.jobs[0].used_s is not None

    assert site(CancelJobs((third, foreign, "99.gone", first))) == Done()
    until(lambda: pbs.jobs[second].state == "F")
    listed = site(ListJobs({A: first, B: second, C: third}))
    assert pbs.calls[-1] == ["qstat", "-f", first, second, third]
    assert (listed.jobs, listed.logs.keys()) == ([], {A, B})
    assert listed.logs[B].endswith(f"--batch-job {B}")
    assert site(CancelJobs((first,))) == Done()
    assert os.listdir(site.root / "work") == []


def test_a_pbs_job_ends_at_its_walltime(site, pbs):
    id = site(SubmitJob(A, ()), time_s=1, setup=b"/bin/tail -f /dev/null").id
    until(lambda: pbs.jobs[id].state == "F")
    assert pbs.jobs[id].signalled_at >= pbs.jobs[id].started_at + 1


def test_a_pbs_trial_runs_nothing_and_leaves_nothing(site, pbs):
    assert site.trial() is None
    assert [(job.state, job.started_at) for job in pbs.jobs.values()] == [("F", None)]
    assert site.trial(arguments=(b"-q", b"none")) == Failed("qsub: Unknown queue")
    site.fake("qdel", "echo no >&2; exit 1")
    message = site.trial().message
    [held] = pbs.in_state("H")
    assert f"`qdel {held.id}`" in message


def test_an_unreachable_pbs_server_is_no_empty_queue(site, pbs):
    pbs.is_reachable = False
    for action in (SubmitJob(A, ()), ListJobs({A: "1.s"}), CancelJobs(("1.s",))):
        answer = site(action)
        assert "cannot connect" in answer.message
        assert not answer.is_in_doubt


def test_the_stand_in_can_refuse_only_jobs_and_ends_what_they_leave(site):
    site.system = "pbs"
    with closing(PbsServer(site.root / "bin")) as pbs:
        pbs.refusal_in_jobs = "not from here"
        setup = b"/usr/bin/setsid /bin/tail -f /dev/null & echo $! $(PBS_JOBID= qsub 2>&1); wait"
        site(SubmitJob(A, ()), setup=setup)
        pid, said = until(lambda: site.log(A)).split(maxsplit=1)
        assert said == "qsub: not from here\n"
        left = psutil.Process(int(pid))
    assert is_dead(left)
