"""A queue that asks a real Slurm for its nodes. It needs root, and the test bed of tests/deploy."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.conftest import Matrix
from tests.deploy.beds import Slurm, install_matrix
from tests.deploy.campaign import Campaign

TASKS, IDLE_S, MAX_NODES = 600, 10, 3
_LIMIT_S = 900


def queue() -> None:
    """600 tasks of 1 s on allocations of a minute, with nothing up and nobody typing."""
    _run("no fault", lambda campaign, slurm: None)
    _run("one cancelled, one requeued, and then all killed", _harm)


def _harm(campaign: Campaign, slurm: Slurm) -> None:
    def await_two() -> list[str]:
        time.sleep(5)
        return campaign.until(lambda: (jobs := campaign.working())[1:] and jobs, _LIMIT_S)

    slurm.run(f"scancel {await_two()[0]}")
    slurm.run(f"scontrol requeue {await_two()[0]}")
    await_two()
    campaign.kill_running()


def _run(title: str, harm: Callable[[Campaign, Slurm], None]) -> None:
    with TemporaryDirectory() as cwd, TemporaryDirectory() as root:
        install_matrix(matrix := Matrix(Path(cwd)))
        with closing(matrix), closing(Slurm(matrix, Path(root))) as slurm:
            slurm.start()
            campaign, began = Campaign(matrix, slurm), time.time()
            campaign.queue(TASKS, "--time", "1m", "--max-nodes", MAX_NODES, "--idle", f"{IDLE_S}s")
            harm(campaign, slurm)
            campaign.until(lambda: not campaign.jobs(), _LIMIT_S)
            _report(title, campaign, began, time.time())


def _report(title: str, campaign: Campaign, began: float, emptied: float) -> None:
    listings, requests = len(campaign.calls("squeue", "--user")), campaign.calls("sbatch")
    tasks, printed = campaign.results()
    succeeded = [task for task in tasks if task["state"] == "succeeded"]
    ended = max(task["ended"] for task in succeeded)
    restarts, [report] = campaign.restarts(), campaign.json("report", 1)
    figures = {
        "tasks with one result": f"{len(succeeded)} of {TASKS}",
        "each output once": printed == [str(index) for index in range(1, TASKS + 1)],
        "seconds to the last result": f"{ended - began:.0f}",
        "allocations that ran tasks": len(campaign.spans()),
        "of those at once": campaign.most_at_once(),
        "most nodes held": f"{campaign.most_nodes} of --max-nodes {MAX_NODES}",
        "processes outside Slurm's jobs": len(campaign.outsiders),
        "Slurm's queue empty after": f"{emptied - ended:.1f} s, with --idle {IDLE_S}s",
        "tasks restarted": len(restarts),
        "of those, on an allocation that went on": sum(s > 3 for s in restarts.values()),
        "sbatch calls": len([one for one in requests if "--test-only" not in one]),
        "listings a minute": f"{60 * listings / (emptied - began):.1f}",
        "core-hours used of held": f"{report['core_hours_used'] / report['core_hours_held']:.0%}",
    }
    print(f"  {title}")
    for name, figure in figures.items():
        print(f"    {name}: {figure}", flush=True)
