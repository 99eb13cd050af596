"""What an executor has on disk."""


def files_of_calls(cluster, pool):
    """Not the sources of the test modules, which stay, and are large if many were collected."""
    kept = {handle.stored.name for handle in pool._job.script._handles}
    return sorted({path.name for path in cluster.dir.glob(f"values/{pool.job}/*")} - kept)
