"""`python -m matrix.simulation.fabric`: runs many seeds, or replays one."""

import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import click

from matrix.simulation.fabric import chaos
from matrix.simulation.fabric.allocations import campaign


def _try(run_seed: Callable[[int], None], seed: int) -> str | None:
    try:
        run_seed(seed)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"seed {seed}: {error!r:.300} ({os.path.basename(place.filename)}:{place.lineno})"
    return None


@click.command()
@click.option("--seeds", default=300, show_default=True, help="How many seeds to run.")
@click.option("--first", default=0, show_default=True, help="The seed to start from.")
@click.option("--replay", type=int, metavar="SEED", help="Run one seed, and print what happens.")
@click.option("--processes", default=len(os.sched_getaffinity(0)), help="How many run at once.")
@click.option("--allocations", is_flag=True, help="Run campaigns on a simulated batch system.")
def main(seeds: int, first: int, replay: int | None, processes: int, allocations: bool) -> None:
    """Run the production state machines through seeded faults, and check the promises."""
    run_seed = campaign.run_seed if allocations else chaos.run_seed
    if replay is not None:
        run_seed(replay, print)
        return
    failed = 0
    with ProcessPoolExecutor(processes) as pool:
        outcomes = pool.map(partial(_try, run_seed), range(first, first + seeds), chunksize=5)
        for failure in filter(None, outcomes):
            failed += 1
            print(failure, flush=True)
    print(f"seeds: {seeds - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
