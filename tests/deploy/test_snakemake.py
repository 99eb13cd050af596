"""`snakemake --executor matrix` on a login node, under a policy of the real Slurm."""

from importlib.util import find_spec

import pytest

from tests.deploy.campaign import Campaign
from tests.deploy.snakefile import Workflow

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("snakemake"), reason="Snakemake is not installed"),
]

MAX_NODES = 2
WORKFLOW_S = 1500


@pytest.mark.timeout(2 * WORKFLOW_S)
@pytest.mark.parametrize(("jobs", "nodes_each"), [(200, 1), (10, 2)])
def test_a_workflow_takes_max_nodes_of_slurm_and_one_more_job_for_a_killed_node(
    matrix, slurm, jobs, nodes_each
):
    campaign, workflow = Campaign(matrix, slurm), Workflow(matrix, slurm, jobs)
    policy = ("--time", "1h", "--max-nodes", MAX_NODES, "--nodes-each", nodes_each, "--idle", "20s")
    campaign("alloc", "add", "slurm", *policy)
    workflow.start("--executor", "matrix")

    def until(condition):
        def is_met():
            campaign.jobs()  # It counts the nodes that are held.
            return workflow.process.poll() is not None or condition()

        campaign.until(is_met, WORKFLOW_S)

    allocations = MAX_NODES // nodes_each
    until(lambda: len(workflow.starts()) >= jobs // 3)
    assert 1 <= len(workflow.submitted()) <= allocations, workflow.said()
    until(workflow.kill_node)
    assert workflow.process.poll() is None, "it ended before a node could be killed"
    until(lambda: False)

    assert workflow.process.returncode == 0, workflow.said()
    assert workflow.is_complete()
    assert [task["state"] for task in campaign.json("tasks", 1)] == ["succeeded"] * jobs
    campaign.until(lambda: not campaign.jobs(), WORKFLOW_S)
    assert set(workflow.starts()) <= set(workflow.ran()) <= set(workflow.submitted())
    assert campaign.most_nodes <= MAX_NODES
    assert len(workflow.submitted()) <= allocations + 1, campaign.logs()
