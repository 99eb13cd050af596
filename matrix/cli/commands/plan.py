"""`matrix plan`: runs a search for a schedule until its time is up or Ctrl-C is pressed."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from typing import Literal

import click

from matrix.cli import INTERRUPTED
from matrix.cli.options.common import COUNT, check_writable, html_option, in_seconds
from matrix.cli.render.progress import StatusLine
from matrix.cli.render.terminal import line, say, show, standard_input
from matrix.formats.lines import TextFile
from matrix.formats.plans import read_problem
from matrix.formats.wording import duration, plural
from matrix.model.errors import InputError
from matrix.planning.moldable.schedule import Schedule
from matrix.planning.moldable.search import Search, anneal, climb, start

_POLL_S, _REDRAW_S = 0.02, 0.25

_Ending = Literal["finished", "interrupted", "out of time"]


@click.command("plan")
@click.argument("path", metavar="FILE", type=click.Path(allow_dash=True, readable=False))
@click.option(
    "--method",
    type=click.Choice(["start", "climb", "anneal", "exact"], case_sensitive=False),
    default="anneal",
    help="List scheduling, hill climbing, simulated annealing, or constraint programming.  "
    "[default: anneal]",
)
@click.option(
    "--seconds",
    type=in_seconds(),
    default="30",
    metavar="S",
    help="Stop searching after this long.  [default: 30]",
)
@click.option("--seed", type=COUNT, default=0, help="Of anneal and exact.  [default: 0]")
@click.option("--json", "as_json", is_flag=True, help="Print the schedule as one JSON object.")
@html_option("Also draw the schedule on a web page.")
@click.option("--dir", hidden=True, expose_value=False)  # Scripts may give it to every command.
def plan_command(
    path: str, method: str, seconds: float, seed: int, as_json: bool, html: Path | None
) -> int:
    """Fit moldable tasks into a window of time.

    Chooses each task's cores and start, so that the most work gets done. It needs no cluster and
    runs nothing. Ctrl-C gives the best schedule so far. FILE is JSON, or - for standard input:

    \b
      {"cores": 64, "memory_mb": 131072, "window_s": 86400, "tasks": [
        {"name": "a", "serial_s": 17927, "serial_fraction": 0.02, "max_cores": 16,
         "memory_mb": 2231, "memory_per_core_mb": 900}]}
    """
    file = TextFile(path, standard_input())
    first = start(read_problem(file))
    check_writable(html, Path(path))
    best = first
    ending: _Ending = "finished"
    if method != "start":
        search = {
            "climb": climb(first),
            "anneal": anneal(first, seed),
            "exact": _exact(first, seed),
        }
        best, ending = _run_search(search[method], first, method, seconds)
    outcome = "optimal" if best.is_optimal else f"{ending}, not proven optimal"
    try:
        if html is not None:
            from matrix.report.page import save
            from matrix.report.plans import plan_page

            save(html, plan_page(best, f"Plan for {Path(file.name).name}", f"{method}: {outcome}"))
    finally:
        _print(best, as_json=as_json)
        placed = f"{len(best.placements):,} of {plural(len(best.problem.tasks), 'task')}"
        say(f"{method} placed {placed}: {_measures(best)} ({outcome})")
    return INTERRUPTED if ending == "interrupted" else 0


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
    search: Search, first: Schedule, method: str, seconds: float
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
                    status.draw(f"{method}: {_measures(best)}, {left} left")
    finally:
        status.hide()
        signal.signal(signal.SIGINT, handler)
    return best, ending


def _measures(schedule: Schedule) -> str:
    return f"{schedule.idle:.2%} idle, {schedule.loss:.2%} loss"


def _print(schedule: Schedule, *, as_json: bool) -> None:
    placed = [
        {
            "name": placement.request.task.name,
            "cores": placement.cores,
            "start_s": placement.start_s,
        }
        for placement in schedule.placements
    ]
    if as_json:
        idle, loss = round(schedule.idle, 9), round(schedule.loss, 9)
        line(json.dumps({"placed": placed, "idle": idle, "loss": loss}))
        return
    columns = ("name", "cores", "start_s", "end_s")
    rows = [
        {**row, "end_s": placement.end_s}
        for row, placement in zip(placed, schedule.placements, strict=True)
    ]
    rows += [{**dict.fromkeys(columns), "name": left.task.name} for left in schedule.unplaced]
    show(rows, columns, as_json=False)
