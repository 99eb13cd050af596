"""Many small jobs, as tools submit them that know nothing of arrays."""

import time

import matrix
from bench.harness import RUNS, report, up

JOBS = 1000


def client() -> None:
    """1,000 one-task jobs by `Client`, which run meanwhile, beside `matrix submit` for each."""
    for nodes in 1, 2:
        submits, statuses, commands = zip(*(_run(nodes) for _ in range(RUNS)), strict=True)
        report(f"{nodes} x {2 // nodes} cores, seconds to submit all", submits)
        report("  seconds for the status of all", statuses)
        ratios = [each * JOBS / ours for each, ours in zip(commands, submits, strict=True)]
        report("  times the rate of `matrix submit`", ratios, 0)


def _run(nodes: int) -> tuple[float, float, float]:
    with up(nodes, 2 // nodes) as cluster:
        command_s = sum(cluster.seconds("submit", "/bin/true") for _ in range(10)) / 10
        began = time.perf_counter()
        with matrix.Client(cluster.cwd / ".matrix") as submitter:
            ids = [submitter.submit(f"/bin/true {number}").id for number in range(JOBS)]
        submitted = time.perf_counter()
        with matrix.Client(cluster.cwd / ".matrix") as reader:
            found = reader.jobs(ids)
            status_s = time.perf_counter() - submitted
            assert [one.job for one in found] == ids
            assert all(reader.job(one.job).wait().succeeded for one in found)
        return submitted - began, status_s, command_s
