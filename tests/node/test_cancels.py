"""What a node remembers of the tasks that were cancelled one by one."""

from matrix.model.job import CHUNK_TASKS
from matrix.model.requests import Cancel
from tests.node.conftest import Simulated


def test_a_node_forgets_the_cancels_of_a_chunk_that_has_ended():
    cluster = Simulated(1)
    job, client = cluster.submit(CHUNK_TASKS + 2, 1000), cluster.client
    for first, *more in range(CHUNK_TASKS), [CHUNK_TASKS]:
        cluster.world.run(5)
        cluster.do(client.ask(client.home_of(job), Cancel(job, first, more=more)))
    cluster.world.run(5)
    [queue] = cluster.fabric.up[0].node.queues.of_job(job)
    assert queue.cancels.tasks == {CHUNK_TASKS: 0}
