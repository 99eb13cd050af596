"""A simulated batch system's figures and page."""

import heapq
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from matrix.formats.elastisim.scenario import JobType
from matrix.formats.wording import measured
from matrix.report import charts, page
from matrix.report.axes import Tone, number_axis
from matrix.report.charts import Band, Box
from matrix.simulation.platform.results import SimulationResults

_MAX_BOXES = 5000
_SAMPLES, _BANDS = 900, 128
_LONGEST_WAITS = 10


class Figures(NamedTuple):
    completed: int
    killed: int
    makespan_s: float
    mean_wait_s: float
    longest_wait_s: float
    utilisation: float


def figures(results: SimulationResults) -> Figures:
    outcomes, busy = results.outcomes, itertools.pairwise(results.busy_nodes())
    node_s = sum(nodes * (end - start) for (start, nodes), (end, _) in busy)
    waits = [outcome.started - outcome.submitted for outcome in outcomes] or [0.0]
    killed = sum(outcome.is_killed for outcome in outcomes)
    utilisation = node_s / (len(results.nodes) * results.end or 1)
    mean_wait_s = statistics.fmean(waits)
    return Figures(
        len(outcomes) - killed, killed, results.end, mean_wait_s, max(waits), utilisation
    )


def headline(results: SimulationResults) -> list[tuple[str, str]]:
    found = figures(results)
    return [
        ("Jobs completed", f"{found.completed:,}"),
        ("Jobs killed", f"{found.killed:,}"),
        ("Last end", measured(found.makespan_s)),
        ("Mean wait", measured(found.mean_wait_s)),
        ("Longest wait", measured(found.longest_wait_s)),
        ("Nodes in use", f"{found.utilisation:.1%}"),
    ]


def simulation_page(results: SimulationResults, origin: str) -> page.Markup:
    outcomes, end, nodes = results.outcomes, results.end, len(results.nodes)
    waits = [outcome.started - outcome.submitted for outcome in outcomes]
    changes = sorted(c for one in outcomes for c in ((one.submitted, 1), (one.started, -1)))
    queued = zip((t for t, _ in changes), itertools.accumulate(n for _, n in changes), strict=True)
    busy = _sampled(results.busy_nodes(), end)
    run_times = [outcome.ended - outcome.started for outcome in outcomes]
    return page.page(
        "Simulation",
        page.figures(*headline(results)),
        _timeline(results),
        page.section("Nodes in use", charts.steps("Nodes in use", busy, end, number_axis(nodes))),
        page.section("Jobs waiting", charts.steps("Jobs", _sampled(queued, end), end, tone=1)),
        page.beside(
            page.section("Jobs by waiting time", charts.histogram(waits, "jobs")),
            page.section("Jobs by running time", charts.histogram(run_times, "jobs")),
        ),
        page.section("Longest waits", _longest(results, waits)),
        subtitle=f"{origin}. Nodes: {nodes:,}. Scheduling: first come, first served.",
    )


def _sampled(points: Iterable[tuple[float, int]], end: float) -> list[tuple[float, float]]:
    """The last point in each slice of the time."""
    slices = {int(_SAMPLES * time / (end or 1)): (time, value) for time, value in points}
    return list(slices.values())


def _timeline(results: SimulationResults) -> page.Markup:
    boxes = list(itertools.islice(_boxes(results), _MAX_BOXES + 1))
    if len(boxes) > _MAX_BOXES:
        return page.section("Nodes", _shades(results), note="Darker where more nodes have a job.")
    tones = {box.tone for box in boxes}
    legend: list[tuple[str, Tone]] = [(type, n) for n, type in enumerate(get_args(JobType))]
    legend = [entry for entry in (*legend, ("killed", "bad")) if entry[1] in tones]
    size = math.ceil(len(results.nodes) / _BANDS)
    chart = charts.timeline(_bands(results, size), boxes, results.end, legend=legend)
    return page.section("Nodes", chart, note="Each job on the nodes that it held, by its id.")


def _bands(results: SimulationResults, size: int) -> list[Band]:
    nodes = results.nodes
    return [Band(nodes[n], min(size, len(nodes) - n)) for n in range(0, len(nodes), size)]


def _boxes(results: SimulationResults) -> Iterator[Box]:
    """Yields a box for each run of adjacent nodes that a job took and released together."""
    since: dict[tuple[int, int], float] = {}
    for change in results.changes:
        since.update(((change.job, node), change.time) for node in change.taken)
        outcome = results.outcomes[change.job]
        tone: Tone = "bad" if outcome.is_killed else get_args(JobType).index(outcome.type)
        hint = f"job {change.job}, {outcome.type}: ran {measured(outcome.ended - outcome.started)}"
        nodes = sorted(change.released)
        keys = ((node - place, since.pop((change.job, node))) for place, node in enumerate(nodes))
        place = 0
        for (_, start), run in itertools.groupby(keys):
            rows = len(list(run))
            yield Box(nodes[place], start, change.time, rows, str(change.job), hint, tone)
            place += rows


def _shades(results: SimulationResults) -> page.Markup:
    size = math.ceil(len(results.nodes) / _BANDS)
    bands = _bands(results, size)
    busy = [0] * len(bands)
    rows: list[list[float]] = [[] for _ in bands]
    for change in results.changes:
        while len(rows[0]) + 0.5 < _SAMPLES * change.time / (results.end or 1):
            for row, count, band in zip(rows, busy, bands, strict=True):
                row.append(count / band.rows)
        for node in change.taken:
            busy[node // size] += 1
        for node in change.released:
            busy[node // size] -= 1
    one_row_each = [Band(band.name) for band in bands]
    return charts.shades(one_row_each, [row or [0.0] for row in rows], (), results.end)


def _longest(results: SimulationResults, waits: list[float]) -> page.Markup:
    rows = []
    for id in heapq.nlargest(_LONGEST_WAITS, range(len(waits)), key=waits.__getitem__):
        outcome = results.outcomes[id]
        times = outcome.submitted, waits[id], outcome.ended - outcome.started
        rows.append([str(id), outcome.type, *map(measured, times)])
    return page.table(("Job", "Type", "Submitted", "Waited", "Ran"), rows)
