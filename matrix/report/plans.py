"""A page that draws a planned schedule."""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

from matrix.formats.wording import measured, plural
from matrix.planning.moldable.schedule import PlacedTask, Schedule
from matrix.report.charts import Band, Box, timeline
from matrix.report.page import Markup, figures, page, section, table


def plan_page(schedule: Schedule, title: str, subtitle: str) -> Markup:
    problem = schedule.problem
    band = Band(plural(problem.cores, "core"), problem.cores)
    parts = [
        figures(
            ("Placed", f"{len(schedule.placements):,} of {len(problem.tasks):,}"),
            ("Idle", f"{schedule.idle:.2%}"),
            ("Loss", f"{schedule.loss:.2%}"),
            ("Window", measured(problem.window_s)),
        ),
        section(
            "Schedule",
            timeline([band], boxes(schedule), problem.window_s),
            note="A task is as tall as its cores, and in pieces where they are not adjacent. "
            "Point at one for its details.",
        ),
    ]
    if schedule.unplaced:
        rows = (
            (task.name, measured(task.serial_s), f"{task.widths[0]:,}", f"{task.widths[-1]:,}")
            for task, *_ in schedule.unplaced
        )
        headings = ("Task", "Time on one core", "Fewest cores", "Most cores")
        parts.append(section("Not placed", table(headings, rows)))
    return page(title, *parts, subtitle=subtitle)


def boxes(schedule: Schedule) -> Iterator[Box]:
    free = [range(schedule.problem.cores)]
    running: list[tuple[float, int, list[range]]] = []
    for number, placement in enumerate(schedule.placements):
        while running and running[0][0] <= placement.start_s:
            free += heappop(running)[2]
        free = _joined(free)
        spans = _take(free, placement.cores)
        heappush(running, (placement.end_s, number, spans))
        for span in spans:
            label = placement.request.task.name if span is spans[0] else ""
            yield Box(
                span.start,
                placement.start_s,
                placement.end_s,
                len(span),
                label,
                _hint(placement),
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


def _hint(placement: PlacedTask) -> str:
    times = f"{measured(placement.start_s)} to {measured(placement.end_s)}"
    return f"{placement.request.task.name}: {times} on {plural(placement.cores, 'core')}"
