"""How long a cluster takes to start."""

from bench.harness import RUNS, report, scratch


def ready() -> None:
    """matrix up --local-nodes 16, until every node has its lease."""
    seconds, cpu_seconds = [], []
    for _ in range(RUNS):
        with scratch() as cluster:
            seconds.append(cluster.seconds("up", "--local-nodes", 16))
            daemons = cluster.daemons()
            everyone = [each for daemon in daemons for each in (daemon, *daemon.children())]
            cpu_seconds.append(sum(sum(each.cpu_times()[:2]) for each in everyone))
    report("seconds", seconds)
    report("CPU seconds of the daemons and launchers", cpu_seconds)
