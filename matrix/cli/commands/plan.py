"""`matrix plan`: runs a search for a schedule until its time is up or Ctrl-C is pressed."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Literal

import click

from matrix.cli import INTERRUPTED
from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.render.progress import StatusLine
from matrix.cli.render.terminal import Row, line, say, show, standard_input
from matrix.formats.lines import TextFile
from matrix.formats.plans import read_problem
from matrix.formats.wording import duration, plural
from matrix.model.errors import InputError
from matrix.planning.cluster_plan import ClusterPlan
from matrix.planning.moldable.schedule import Schedule, Search
from matrix.planning.moldable.search import anneal, climb, start

_POLL_S, _REDRAW_S = 0.02, 0.25

_Ending = Literal["finished", "interrupted", "out of time"]


@click.command("plan")
@click.argument(
    "path", metavar="[FILE]", required=False, type=click.Path(allow_dash=True, readable=False)
)
@click.option("--job", metavar="JOB", help="Plan this job's unfinished tasks, from history.")
@click.option("--window", type=v.POSITIVE_DURATION, metavar="T", help="The time that --job has.")
@click.option(
    "--cores",
    type=v.CORE_COUNT,
    metavar="C",
    help="Plan --job for one node of C cores.  [default: the job's nodes]",
)
@click.option(
    "--method",
    type=click.Choice(["start", "climb", "anneal", "exact"], case_sensitive=False),
    default="anneal",
    help="List scheduling, hill climbing, simulated annealing, or constraint programming.  "
    "[default: anneal]",
)
@click.option(
    "--seconds",
    type=v.in_seconds(),
    default="30",
    metavar="S",
    help="Stop searching after this long.  [default: 30]",
)
@click.option("--seed", type=v.COUNT, default=0, help="Of anneal and exact.  [default: 0]")
@click.option("--json", "as_json", is_flag=True, help="Print the schedule as one JSON object.")
@o.html_option("Also draw the schedule on a web page.")
@click.option(
    "--dir",
    "directory",
    metavar="DIR",
    help="The cluster directory of --job.  [default: $MATRIX_DIR, or ./.matrix]",
)
def plan_command(
    path: str | None,
    job: str | None,
    window: float | None,
    cores: int | None,
    method: str,
    seconds: float,
    seed: int,
    as_json: bool,
    html: Path | None,
    directory: str | None,
) -> int:
    """Fit moldable tasks into a window of time.

    Chooses each task's cores and start, so that the most work gets done. It needs no cluster and
    runs nothing. Ctrl-C gives the best schedule so far.

    The tasks are those of --job, or else of FILE, which is JSON, or - for standard input:

    \b
      {"cores": 64, "memory_mb": 131072, "window_s": 86400, "tasks": [
        {"name": "a", "serial_s": 17927, "serial_fraction": 0.02, "max_cores": 16,
         "memory_mb": 2231, "memory_per_core_mb": 900}]}
    """
    if path is not None:
        if (job, window, cores) != (None, None, None):
            raise InputError(
                "FILE has its own tasks, window and cores: give it or --job, not both."
            )
        file = TextFile(path, standard_input())
        plan, subject = ClusterPlan({"": start(read_problem(file))}), Path(file.name).name
        o.check_writable(html, Path(path))
    elif job is not None and window is not None:
        from matrix.cli.render.job_plan import plan_job

        o.check_writable(html)
        # Only now: scripts may give any --dir to every command.
        plan, number = plan_job(o.find_directory(directory), job, window, cores)
        subject = f"job {number}"
    else:
        raise InputError("give a FILE, or a job and its time, as in --job last --window 2h.")
    plan, ending = (
        (plan, "finished") if method == "start" else _improve(plan, method, seconds, seed)
    )
    outcome = "optimal" if plan.is_optimal else f"{ending}, not proven optimal"
    try:
        if html is not None:
            from matrix.report.page import save
            from matrix.report.plans import plan_page

            save(html, plan_page(plan, f"Plan for {subject}", f"{method}: {outcome}"))
    finally:
        _print(plan, as_json=as_json)
        if plan.tasks or job is None:
            placed = f"{plan.placed:,} of {plural(plan.tasks, 'task')}"
            say(f"{method} placed {placed}: {_measures(plan)} ({outcome})")
    return INTERRUPTED if ending == "interrupted" else 0


def _improve(
    plan: ClusterPlan, method: str, seconds: float, seed: int
) -> tuple[ClusterPlan, _Ending]:
    """Searches on one node after another, each for its part of the time that is left."""
    schedules, deadline = dict(plan.schedules), time.monotonic() + seconds
    is_alone = len(schedules) == 1
    nodes = [node for node, one in schedules.items() if is_alone or not one.is_optimal]
    ending: _Ending = "finished"
    for done, node in enumerate(nodes):
        first, part_s = schedules[node], (deadline - time.monotonic()) / (len(nodes) - done)
        if done and part_s <= 0:
            return replace(plan, schedules=schedules), "out of time"
        search = {
            "climb": climb(first),
            "anneal": anneal(first, seed),
            "exact": _exact(first, seed),
        }
        label = method if is_alone else f"{method}, node {done + 1} of {len(nodes)}"
        schedules[node], its_ending = _run_search(search[method], first, label, part_s)
        ending = ending if its_ending == "finished" else its_ending
        if ending == "interrupted":
            break
    return replace(plan, schedules=schedules), ending


def _exact(first: Schedule, seed: int) -> Search:
    """The solver blocks, so it runs in a thread while the main thread watches the clock."""
    try:
        from matrix.planning.moldable.exact import Solver, check_size
    except ModuleNotFoundError:
        raise InputError("--method exact needs OR-Tools: pip install 'matrix-hpc[plan]'") from None
    check_size(first.problem)
    solver = Solver((yield from climb(first)), seed)
    with ThreadPoolExecutor(1) as thread:
        solving = thread.submit(solver.solve)
        try:
            while wait([solving], _POLL_S).not_done:
                yield solver.best
        finally:
            while wait([solving], _POLL_S).not_done:
                solver.stop()
    solving.result()
    yield solver.best
    return solver.best


def _run_search(
    search: Search, first: Schedule, label: str, seconds: float
) -> tuple[Schedule, _Ending]:
    """Runs the search with a status line. Returns the best schedule, and why the search ended."""
    best = first
    ending: _Ending = "finished"
    interrupts: list[int] = []
    status = StatusLine()
    handler = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    began = drawn = time.monotonic()
    try:
        with closing(search):
            for best in search:
                now = time.monotonic()
                if interrupts or now - began >= seconds:
                    ending = "interrupted" if interrupts else "out of time"
                    break
                if now - drawn >= _REDRAW_S:
                    drawn = now
                    left = duration(began + seconds - now)
                    status.draw(f"{label}: {_measures(best)}, {left} left")
    finally:
        status.hide()
        signal.signal(signal.SIGINT, handler)
    return best, ending


def _measures(schedule: Schedule | ClusterPlan) -> str:
    return f"{schedule.idle:.2%} idle, {schedule.loss:.2%} loss"


def _print(plan: ClusterPlan, *, as_json: bool) -> None:
    fields = ("name", "cores", "start_s", *["node"] * (len(plan.schedules) > 1))
    rows: list[Row] = [
        {
            "name": placement.request.task.name,
            "cores": plan.cores_of(placement),
            "start_s": placement.start_s,
            "end_s": placement.end_s,
            "node": node,
        }
        for node, placement in plan.placements()
    ]
    if as_json:
        placed = [{field: row[field] for field in fields} for row in rows]
        idle, loss = round(plan.idle, 9), round(plan.loss, 9)
        line(json.dumps({"placed": placed, "idle": idle, "loss": loss}))
        return
    columns = (*fields[:3], "end_s", *fields[3:])
    unplaced = [*(task.name for task in plan.unplaced()), *plan.left_out]
    rows += [{**dict.fromkeys(columns), "name": name} for name in unplaced]
    show(rows, columns, as_json=False)
