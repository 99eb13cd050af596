"""Several allocations of a real Slurm on one directory."""

import pytest

from tests.conftest import PATIENCE_S, until
from tests.deploy.campaign import Campaign
from tests.faults.support import lines

pytestmark = pytest.mark.slow

GATED = "echo {} $SLURM_JOB_ID >> starts; flock -s gate true; echo {}"
CAMPAIGN_S = 400


def starts(matrix):
    return [tuple(line.split()) for line in lines(matrix.cwd / "starts")]


@pytest.mark.timeout(3 * CAMPAIGN_S)
def test_a_policy_finishes_the_queue_through_a_cancel_and_a_kill_of_all(matrix, slurm):
    campaign = Campaign(matrix, slurm)
    campaign.queue(100, "--time", "1m", "--max-nodes", 2, "--idle", "3s")
    both = campaign.until(lambda: (jobs := campaign.working())[1:] and jobs, CAMPAIGN_S)
    campaign.until(lambda: len(campaign.starts()) > 15, CAMPAIGN_S)
    slurm.run(f"scancel {both[0]}")
    campaign.until(lambda: len(campaign.starts()) > 40 and campaign.jobs("PENDING"), CAMPAIGN_S)
    campaign.kill_running()
    campaign.until(lambda: not campaign.jobs(), CAMPAIGN_S)

    tasks, printed = campaign.results()
    assert [task["state"] for task in tasks] == ["succeeded"] * 100, campaign.logs()
    assert printed == [str(index) for index in range(1, 101)]
    assert (campaign.outsiders, campaign.most_nodes) == (set(), 2)
    assert [policy["state"] for policy in campaign.policies()] == ["active"]


def test_cancelling_every_job_by_hand_ends_the_chain(matrix, slurm, gate):
    campaign = Campaign(matrix, slurm)
    campaign("alloc", "add", "slurm", "--time", "10m", "--max-nodes", 2, "--cores", 1)
    campaign("submit", GATED, ":::", *"abcdef")
    until(lambda: len({job for _, job in starts(matrix)}) == 2)
    # With these, the policy has nothing more to submit.
    until(lambda: len(campaign.jobs("PENDING")) == 3, "the successors")
    # The pending ones first, or one could start as its predecessor goes.
    slurm.run("scancel --user root --state PENDING; scancel --user root")
    until(lambda: not campaign.jobs(), "an empty queue")
    requests = campaign.calls("sbatch")
    assert "cancelled" in campaign("wait", 1, status=3).stderr
    assert campaign.calls("sbatch") == requests

    gate.open()
    campaign("alloc", "resume", "slurm")
    campaign("wait", 1)


def test_slurms_refusal_is_shown_and_each_policy_asks_only_for_its_own_tasks(matrix, start_slurm):
    slurm = start_slurm(gpus=(0, 0, 2))
    campaign = Campaign(matrix, slurm)
    add = ("alloc", "add", "slurm", "--time", "10m", "--max-nodes", 1, "--idle", "2s")
    assert "invalid partition" in campaign(*add, "--", "-p", "nowhere", status=2).stderr.lower()
    campaign(*add, "--name", "cpu", "--", "--exclude", "c")
    campaign(*add, "--name", "gpu", "--", "--gres", "gpu:2")

    assert campaign("run", "--gpus", 1, "printenv", "SLURMD_NODENAME").stdout == "c\n"
    until(lambda: not campaign.jobs(), "an empty queue")
    assert campaign.calls("sbatch", "matrix-cpu-") == campaign.calls("sbatch", "matrix-cpu-trial")
    of_gpu = campaign.calls("sbatch", "matrix-gpu-")
    assert campaign("run", "printenv", "SLURMD_NODENAME").stdout in ("a\n", "b\n")
    assert campaign.calls("sbatch", "matrix-gpu-") == of_gpu


def test_an_array_of_workers_shares_the_queue_and_keeps_a_multi_node_task_in_one(
    matrix, slurm, gate
):
    matrix("submit", "--queue", GATED, ":::", *"abcd")
    matrix("submit", "--queue", "--nodes", 2, "echo $SLURM_JOB_ID $SLURMD_NODENAME", ":::", 1, 2, 3)
    small = slurm.submit("exec matrix work --idle 5s", "--nodelist=a", "--exclusive", "-t10")
    large = slurm.submit("exec matrix work --idle 5s", "--nodelist=b,c", "-N2", "-t20")
    until(lambda: len(starts(matrix)) >= 2 and small in dict(map(reversed, starts(matrix))))
    until(lambda: len(matrix.json("nodes", **slurm.options)) == 3, "both allocations")
    nodes = matrix.json("nodes", **slurm.options)
    ends = {node["allocation"]: node["stops_at"] for node in nodes}
    assert 500 < ends[f"Slurm job {large}"] - ends[f"Slurm job {small}"] < 700
    gate.open()
    assert [slurm.finish(job)[0] for job in (small, large)] == [0, 0]
    seen = [line.split()[:2] for line in matrix("logs", 2).stdout.splitlines()]
    assert sorted(seen) == [[large, "b"]] * 3 + [[large, "c"]] * 3
    assert sorted(task for task, _ in starts(matrix)) == list("abcd")


def test_each_element_of_an_array_runs_its_own_job_on_its_own_nodes(matrix, slurm, gate):
    run = f"matrix run -k '{GATED}' ::: $SLURM_JOB_ID-1 $SLURM_JOB_ID-2"
    jobs = [slurm.submit(run, f"--nodelist={node}") for node in "abc"]
    until(lambda: len(starts(matrix)) == 3, "a task in each allocation")
    gate.open()
    for job in jobs:
        status, said = slurm.finish(job)
        assert (status, f"{job}-1\n{job}-2\n" in said) == (0, True), said
    assert sorted(starts(matrix)) == [(f"{job}-{n}", job) for job in jobs for n in (1, 2)]
    assert "lost" not in {node["state"] for node in matrix.json("nodes")}


def test_allocations_that_resume_the_same_work_share_it_and_survive_each_other(matrix, slurm, gate):
    run = f"exec matrix run --resume --array 1-9 '{GATED}'"
    jobs = [slurm.submit(run, f"--nodelist={node}") for node in "abc"]
    until(lambda: len(starts(matrix)) == 3, "a task in each allocation")
    [cut_off] = [task for task, job in starts(matrix) if job == jobs[0]]
    slurm.run(f"scancel {jobs[0]}")
    assert "tasks remain" in slurm.finish(jobs[0])[1]
    gate.open()
    ends = [slurm.finish(job) for job in jobs[1:]]
    assert [status for status, _ in ends] == [0, 0], ends
    printed = [line for _, said in ends for line in said.splitlines() if line.isdecimal()]
    assert sorted(printed) == list("123456789")
    assert sorted(task for task, _ in starts(matrix)) == sorted([*"123456789", cut_off])
    assert len(matrix.json("status")) == 1


def test_up_joins_from_a_second_allocation_and_down_takes_only_its_nodes(matrix, slurm, gate):
    script = f"set -e; matrix up; matrix run '{GATED}' ::: a; matrix down"
    first = slurm.submit(script, "--nodelist=a")
    until(lambda: starts(matrix))
    said = slurm.output(
        "set -e; matrix up; matrix run printenv SLURMD_NODENAME; matrix down", "-wb"
    )
    assert {"b", "matrix: down: the nodes of"} <= {line[:26] for line in said.splitlines()}
    gate.open()
    assert slurm.finish(first)[0] == 0
    assert starts(matrix) == [("a", first)]


def test_both_sides_are_told_of_a_job_that_a_batch_run_leaves_unfinished(matrix, slurm, gate):
    job = slurm.submit("matrix run 'touch began; until [ -e end ]; do sleep 0.1; done'", "-wb")
    until((matrix.cwd / "began").exists)
    submitted = matrix("submit", GATED, ":::", "a", **slurm.options)
    assert f"`matrix run` in Slurm job {job}, which may end first" in submitted.stderr
    (matrix.cwd / "end").touch()
    status, said = slurm.finish(job)
    assert (status, "are unfinished: 2" in said) == (0, True), said
    gate.open()
    slurm.output("matrix work --idle 1s")
    matrix("wait", 2)


def test_a_login_nodes_run_is_told_when_only_other_runs_nodes_are_left(matrix, slurm, gate):
    first = slurm.submit("matrix run 'touch began; until [ -e end ]; do sleep 0.1; done'", "-wb")
    until((matrix.cwd / "began").exists)
    second = slurm.submit(f"matrix run '{GATED}' ::: a", "-wc")
    until(lambda: starts(matrix))
    run = matrix.start("run", GATED, ":::", "b", **slurm.options)
    assert "may end first" in run.stderr.readline()
    (matrix.cwd / "end").touch()
    assert "are unfinished: 3" in slurm.finish(first)[1]
    assert "have left" in run.communicate(timeout=PATIENCE_S)[1]
    assert run.returncode == 4
    assert "--queue" in matrix("run", "true", status=3, **slurm.options).stderr
    gate.open()
    assert slurm.finish(second)[0] == 0


def test_a_script_learns_of_its_own_end_while_other_allocations_go_on(matrix, slurm, gate):
    other = slurm.submit(f"matrix run '{GATED}' ::: a", "-wb")
    until(lambda: starts(matrix))
    script = f"""matrix up --margin 45s; id=$(matrix submit '{GATED}' ::: b)
        matrix wait $id; echo waited $?; matrix down"""
    assert "waited 4" in slurm.output(script, "-wc", "-t1")
    gate.open()
    assert slurm.finish(other)[0] == 0
    assert starts(matrix).count(("a", other)) == 1
