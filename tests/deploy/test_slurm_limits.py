"""What a batch script's limits become in its tasks, under the real Slurm."""

import pytest

pytestmark = pytest.mark.slow


def test_unequal_nodes_give_tasks_the_scripts_limits_with_no_caveat(slurm):
    script = "matrix up; ulimit -t 999; matrix run --nodes 3 'echo limit $(ulimit -t)'; matrix down"
    said = slurm.output(script, "-N3", "-n4")
    assert said.count("limit 999\n") == 3 and "did not get" not in said, said
