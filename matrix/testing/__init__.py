r"""A cluster of real daemons on the caller's event loop, for tests.

Example:
    async with Cluster.start(tmp_path / "cluster", nodes=3, cores=2) as cluster:
        job = await cluster.submit(["echo one", "echo two"])
        await cluster.crash("n1")
        assert [task.stdout for task in await cluster.results(job)] == [b"one\n", b"two\n"]
"""

from matrix.testing.cluster import Cluster
from matrix.testing.jobs import TaskResult

__all__ = ["Cluster", "TaskResult"]
