"""A page that draws a planned schedule."""

from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import islice
from operator import attrgetter

from matrix.formats.wording import measured, plural
from matrix.planning.cluster_plan import ClusterPlan
from matrix.planning.moldable.schedule import PlacedTask, Schedule
from matrix.report.charts import Band, Box, timeline
from matrix.report.page import Markup, figures, page, section, table


def plan_page(plan: ClusterPlan, title: str, subtitle: str) -> Markup:
    used = {node: one for node, one in plan.schedules.items() if one.placements}
    drawn = used or dict(islice(plan.schedules.items(), 1))
    window_s = next(iter(drawn.values())).problem.window_s
    bands, all_boxes, top = [], list[Box](), 0
    for node, schedule in drawn.items():
        cores = schedule.problem.cores
        bands.append(Band(node if len(plan.schedules) > 1 else plural(cores, "core"), cores))
        all_boxes += boxes(schedule, top, plan.cores_of)
        top += cores
    parts = [
        figures(
            ("Placed", f"{plan.placed:,} of {plan.tasks:,}"),
            ("Idle", f"{plan.idle:.2%}"),
            ("Loss", f"{plan.loss:.2%}"),
            ("Window", measured(window_s)),
        ),
        section(
            "Schedule",
            timeline(bands, all_boxes, window_s),
            note="A task is as tall as its cores, and in pieces where they are not adjacent. "
            "Point at one for its details.",
        ),
    ]
    if rows := [
        (task.name, measured(task.serial_s), f"{task.widths[0]:,}", f"{task.widths[-1]:,}")
        for task in plan.unplaced()
    ]:
        headings = ("Task", "Time on one core", "Fewest cores", "Most cores")
        parts.append(section("Not placed", table(headings, rows)))
    if plan.left_out:
        parts.append(section("Cannot be placed", table(("Task", "Why"), plan.left_out.items())))
    return page(title, *parts, subtitle=subtitle)


def boxes(
    schedule: Schedule, top: int = 0, cores_of: Callable[[PlacedTask], int] = attrgetter("cores")
) -> Iterator[Box]:
    """`top` is the row of the node's first core."""
    free = [range(top, top + schedule.problem.cores)]
    running: list[tuple[float, int, list[range]]] = []
    for number, placement in enumerate(schedule.placements):
        while running and running[0][0] <= placement.start_s:
            free += heappop(running)[2]
        free = _joined(free)
        spans = _take(free, cores := cores_of(placement))
        heappush(running, (placement.end_s, number, spans))
        for span in spans:
            label = placement.request.task.name if span is spans[0] else ""
            yield Box(
                span.start,
                placement.start_s,
                placement.end_s,
                len(span),
                label,
                _hint(placement, cores),
                number,
            )


def _joined(gaps: Sequence[range]) -> list[range]:
    joined: list[range] = []
    for gap in sorted(filter(None, gaps), key=lambda gap: gap.start):
        is_adjacent = joined and joined[-1].stop == gap.start
        joined.append(range(joined.pop().start, gap.stop) if is_adjacent else gap)
    return joined


def _take(free: list[range], cores: int) -> list[range]:
    """Takes cores from the smallest gap that has enough, or else from the largest gaps first."""
    spans = []
    free.sort(key=len)
    while cores:
        gap = free.pop(next((n for n, gap in enumerate(free) if len(gap) >= cores), -1))
        spans.append(gap[:cores])
        free.insert(0, gap[cores:])
        cores -= len(spans[-1])
    return spans


def _hint(placement: PlacedTask, cores: int) -> str:
    times = f"{measured(placement.start_s)} to {measured(placement.end_s)}"
    return f"{placement.request.task.name}: {times} on {plural(cores, 'core')}"
