"""A policy's calls to a real Slurm. A script that records its arguments stands in for Python."""

import os
import shlex
import sys

import msgspec
import pytest

from matrix.cluster.directory import Directory
from matrix.model.policies import (
    BatchAnswer,
    BatchCall,
    CancelJobs,
    Done,
    Failed,
    Listed,
    ListJobs,
    Policy,
    SubmitJob,
)
from tests.conftest import until
from tests.deploy.beds import write_program

pytestmark = pytest.mark.slow

PROGRAM = """
import sys, msgspec, pathlib
from matrix.cluster.batch.submit import calls
from matrix.cluster.directory import Directory
from matrix.model.policies import BatchCall
call = msgspec.json.decode(pathlib.Path("call.json").read_bytes(), type=BatchCall)
directory = Directory(pathlib.Path(sys.argv[2]))
calls.check_arguments(call.policy)
is_trial = sys.argv[1] == "trial"
answer = calls.trial(call.policy, directory) if is_trial else calls.perform(call, directory)
print(msgspec.json.encode(answer).decode())
"""
NAME, SECOND, THIRD = (f"matrix-cpu-abc-{number}" for number in (1, 2, 3))


class Caller:
    def __init__(self, matrix, slurm):
        self._matrix, self._slurm = matrix, slurm
        self.directory = Directory(matrix.cwd / os.fsdecode(b'it\'s $a "%j"\n\\ \xff'))
        self.directory.create()
        self.workdir = matrix.cwd / "100%j sure"
        self.workdir.mkdir()
        write_program(matrix.cwd / "python", f'flock -s {matrix.cwd}/gate echo "$PWD $2 $3 $4 $9"')

    def __call__(self, action, *arguments, variables=(), how="perform", **fields):
        environment = self._matrix.env | dict(variables)
        policy = Policy(
            name="cpu",
            token="abc",
            system="slurm",
            time_s=120,
            max_nodes=3,
            python=bytes(self._matrix.cwd / "python"),
            directory=bytes(self.workdir),
            arguments=tuple(map(os.fsencode, arguments)),
            environment={os.fsencode(k): os.fsencode(v) for k, v in environment.items()},
            **fields,
        )
        call = msgspec.json.encode(BatchCall(1, policy, action))
        (self._matrix.cwd / "call.json").write_bytes(call)
        words = [sys.executable, "-c", PROGRAM, how, str(self.directory.path)]
        return msgspec.json.decode(self._slurm.run(shlex.join(words)), type=BatchAnswer | None)

    def trial(self, *arguments, **fields):
        return self(ListJobs({}), *arguments, how="trial", **fields)

    def wait_for(self, *states):
        def listing():
            listed = self(ListJobs(dict.fromkeys((NAME, SECOND, THIRD))))
            jobs = sorted(listed.jobs, key=lambda job: job.name)
            return tuple(job.state for job in jobs) == states and Listed(jobs, listed.logs)

        return until(listing, f"jobs that are {states}")


@pytest.fixture
def call(matrix, slurm):
    return Caller(matrix, slurm)


def test_a_chain_is_submitted_listed_and_cancelled(call, slurm, gate):
    foreign = slurm.submit("true", "--hold", "--job-name=matrix-cpu-other-1")
    first = call(SubmitJob(NAME, ()), nodes_each=2, budget_s=3600).id
    second = call(SubmitJob(SECOND, (first,))).id
    third = call(SubmitJob(THIRD, (first, second))).id
    listed = call.wait_for("running", "pending", "pending")
    assert [job.id for job in listed.jobs] == [first, second, third]
    assert [job.why_pending for job in listed.jobs] == ["", "Dependency", "Dependency"]
    assert listed.logs == {}
    shown = slurm.run(f"scontrol show job {first}").split()
    assert {"NumNodes=2", "TimeLimit=00:02:00", "Requeue=0", "OverSubscribe=NO"} <= set(shown)

    assert call(CancelJobs(())) == call(CancelJobs((first, third, "999"))) == Done()
    call.wait_for("running", "pending", "ended")
    gate.open()
    listed = call.wait_for("ended", "ended", "ended")
    assert listed.logs == dict.fromkeys(
        (NAME, SECOND), f"{call.workdir} -m matrix work --batch-job"
    )
    assert call(CancelJobs((first, third))) == Done()
    assert list(call.workdir.iterdir()) == []
    assert slurm.run(f"squeue -h -j {foreign} -o %T") == "PENDING"


def test_neither_variables_nor_directives_in_the_setup_change_the_request(call, slurm):
    variables = {"SBATCH_ARRAY_INX": "1-3", "SBATCH_WAIT": "1", "SBATCH_REQUEUE": "1"}
    variables |= {"SBATCH_ERROR": "err", "SLURM_JOB_ID": "77", "SLURM_MEM_PER_NODE": "5"}
    setup = b"#SBATCH --array=1-2\n#PBS -t 1-2\n#PBS -q none\necho ${SLURM_MEM_PER_NODE-no}; exit 7"
    id = call(SubmitJob(NAME, ()), "-c", "1", variables=variables, setup=setup, budget_s=600).id
    listed = call.wait_for("ended")
    assert listed.logs == {NAME: "no\nmatrix: --setup failed with status 7."}
    shown = slurm.run(f"scontrol show job {id}").split()
    assert {"ExitCode=7:0", "Requeue=0", "OverSubscribe=OK"} <= set(shown)
    assert list(call.workdir.iterdir()) == []
    hiding = {"SQUEUE_PARTITION": "none", "SQUEUE_NAMES": "none"}
    assert call(ListJobs({}), variables=hiding).jobs == listed.jobs


def test_a_trial_gives_slurms_refusal_and_submits_nothing(call, slurm):
    assert call.trial("-p", "all", "--mem", "100M") is None
    for refused in (call.trial("-p", "none"), call(SubmitJob(NAME, ()), "-p", "none")):
        assert "nvalid partition" in refused.message
        assert not refused.is_in_doubt
    assert isinstance(call.trial(nodes_each=4), Failed)
    assert isinstance(call.trial("--nodelist", "a,b"), Failed)
    assert isinstance(call(SubmitJob(NAME, ()), "--nodelist", "a,b"), Failed)
    assert "unrecognized option" in call.trial("--made-up", "job").message
    assert slurm.run("squeue -h -t all") == ""


def test_a_job_may_wait_for_one_that_slurm_has_forgotten(call):
    call(SubmitJob(NAME, ("999",)))
    assert NAME in call.wait_for("ended").logs


def test_a_controller_that_is_down_is_a_failure_and_not_an_empty_queue(call, slurm):
    for controller in slurm.processes("slurmctld"):
        controller.kill()
    until(lambda: not slurm.processes("slurmctld"))
    slurm.run("echo MessageTimeout=1 >> $SLURM_CONF")
    for action in (ListJobs({NAME: "1"}), SubmitJob(NAME, ()), CancelJobs(("1",))):
        answer = call(action)
        assert "Unable to contact slurm controller" in answer.message
        assert not answer.is_in_doubt


def test_a_submission_whose_answer_is_lost_is_in_doubt_and_found_by_its_name(call, slurm):
    slurm.run("echo MessageTimeout=2 >> $SLURM_CONF")
    controllers = slurm.processes("slurmctld")
    for controller in controllers:
        controller.suspend()
    answer = call(SubmitJob(NAME, ()))
    for controller in controllers:
        controller.resume()
    assert "Socket timed out" in answer.message
    assert answer.is_in_doubt
    assert NAME in call.wait_for("ended").logs
