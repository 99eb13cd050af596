"""The screen of `matrix top`: one sample of a cluster, laid out for a terminal of any size."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from matrix.formats.places import Place, short_host
from matrix.formats.tables import aligned
from matrix.formats.wording import abridged, data_size

JOBS_SHOWN = FAILURES_SHOWN = 5
_BAR = 10
_GRID_GAP = 3
_LEAST_HOST = 12

NodeState = Literal["up", "draining", "no lease", "silent", "lost", "left"]
_ANSWERING = ("up", "draining", "no lease")


class NodeLoad(Struct, frozen=True):
    """A node that did not answer has None for its figures. Rates need two answers."""

    name: str
    state: NodeState
    cores: int
    busy_cores: int | None = None
    running: int | None = None
    waiting: int | None = None
    ready: int | None = None
    complete: int | None = None
    tasks_per_second: float | None = None
    steals_per_second: float | None = None
    stolen_per_second: float | None = None
    backoffs_per_second: float | None = None
    host: str = ""
    allocation: str | None = None
    moved_bytes: int | None = None
    """Since the node joined."""
    moved_bytes_per_second: float | None = None


class JobLoad(NamedTuple):
    job: int
    name: str
    done: int
    total: int
    running: int
    failed: int


class RecentFailure(NamedTuple):
    age: str
    job: int
    task: int
    node: str
    cause: str


class ClusterSample(NamedTuple):
    nodes: Sequence[NodeLoad]
    jobs: Sequence[JobLoad] = ()
    failures: Sequence[RecentFailure] = ()
    """Newest first."""
    allocations: Sequence[str] = ()
    """Lines of text."""


class ScreenLine(NamedTuple):
    text: str = ""
    is_heading: bool = False


def screen(sample: ClusterSample, width: int, height: int) -> list[ScreenLine]:
    """At most `height` lines, for the caller to cut at `width`. Nodes get the room first."""
    allocations = list(map(ScreenLine, sample.allocations))
    if not sample.nodes:
        return [ScreenLine("No cluster is up."), *allocations][:height]
    head = _totals(sample.nodes) + allocations[: height // 6]
    full, bare = (_node_grid(sample.nodes, width, has_hosts=has) for has in (True, False))
    table = _node_table(sample.nodes, width)
    for nodes, blanks in ((table, 1), (full, 1), (full, 0), (bare, 1)):
        for most in range(JOBS_SHOWN, 0, -1):
            jobs, failures = _jobs(sample.jobs[:most]), _failures(sample.failures[:most])
            parts = filter(None, (nodes, jobs, failures))
            lines = head + [line for part in parts for line in [ScreenLine()] * blanks + part]
            if len(lines) <= height:
                return lines
    troubled_first = sorted(sample.nodes, key=lambda node: node.state == "up")
    room = height - len(head) - len(jobs) - len(failures)
    nodes = _node_grid(troubled_first, width, max(1, room - 2), has_hosts=False)
    return [*head, *nodes, *jobs, *failures][:height]


def _totals(nodes: Sequence[NodeLoad]) -> list[ScreenLine]:
    def total(field: str) -> str:
        return _brief(sum(getattr(node, field) or 0 for node in nodes))

    states = [node.state for node in nodes]
    counts = ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states))[::-1])
    cores = sum(node.cores for node in nodes if node.state in _ANSWERING)
    moved = sum(node.moved_bytes or 0 for node in nodes)
    rate = sum(node.moved_bytes_per_second or 0 for node in nodes)
    return [
        ScreenLine(
            f"Nodes: {counts}   Cores: {sum(node.busy_cores or 0 for node in nodes)}/{cores} busy"
            f"   Tasks: {total('running')} running, {total('ready')} ready"
        ),
        ScreenLine(
            f"Per second: {total('tasks_per_second')} tasks ended, {total('stolen_per_second')} "
            f"stolen in {total('steals_per_second')} steals, "
            f"{total('backoffs_per_second')} backoffs"
        ),
        *[ScreenLine(f"Data moved: {data_size(rate)} per second, {data_size(moved)} in all")]
        * bool(moved),
    ]


def _node_table(nodes: Sequence[NodeLoad], width: int) -> list[ScreenLine]:
    """To make room for host names, it gives up the bars, and then the middle of those names."""
    hosts = [short_host(node.host) for node in nodes]
    lines = _node_lines(nodes, hosts, has_bars=True)
    if max(map(len, lines)) > width:
        lines = _node_lines(nodes, hosts, has_bars=False)
    if (excess := max(map(len, lines)) - width) > 0:
        letters = max(_LEAST_HOST, max(map(len, hosts)) - excess)
        lines = _node_lines(nodes, [abridged(host, letters) for host in hosts], has_bars=False)
    return _section(lines)


def _node_lines(nodes: Sequence[NodeLoad], hosts: Sequence[str], *, has_bars: bool) -> list[str]:
    headings = [
        "NODE",
        "HOST",
        "STATE",
        "CORES",
        "",
        "WAIT",
        "READY",
        "COMPLETE",
        "TASKS/S",
        "STEALS/S",
        "STOLEN/S",
    ]
    has_moved = any(node.moved_bytes for node in nodes)
    headings += ["MOVED/S"] * has_moved
    rows = [
        (
            node.name,
            host,
            node.state,
            _cores(node),
            _bar(node.busy_cores / node.cores)
            if has_bars and node.cores and node.busy_cores is not None
            else "",
            *map(_brief, (node.waiting, node.ready, node.complete, node.tasks_per_second)),
            *map(_brief, (node.steals_per_second, node.stolen_per_second)),
            *[_bytes(node.moved_bytes_per_second)] * has_moved,
        )
        for node, host in zip(nodes, hosts, strict=True)
    ]
    return aligned([headings, *rows], right=(3, *range(5, len(headings))), gap=1)


def _node_grid(
    nodes: Sequence[NodeLoad], width: int, most_rows: float = math.inf, *, has_hosts: bool
) -> list[ScreenLine]:
    """Several nodes to a line, each with its busy cores and its ready queue.

    Without a column of hosts, a last line names the hosts of the nodes in trouble.
    """
    rows = [
        (node.name, _cores(node), _brief(node.ready))
        if node.state == "up"
        else (node.name, node.state[:6].upper(), "")
        for node in nodes
    ]
    table: list[tuple[str, ...]] = [("NODE", "CORES", "READY"), *rows]
    if has_hosts:
        hosts = ["HOST", *(short_host(node.host) for node in nodes)]
        table = [(name, host, *rest) for (name, *rest), host in zip(table, hosts, strict=True)]
    heading, *cells = aligned(table, right=(2, 3) if has_hosts else (1, 2), gap=1)
    columns = max(1, (width + _GRID_GAP) // (len(heading) + _GRID_GAP))
    depth = int(min(math.ceil(len(cells) / columns), most_rows))
    shown = cells[: depth * columns]
    lines = [[heading] * math.ceil(len(shown) / depth), *(shown[n::depth] for n in range(depth))]
    texts = aligned(lines, gap=_GRID_GAP)
    notes = [f"and {len(cells) - len(shown):,} more"] * (len(shown) < len(cells))
    if not has_hosts:
        troubled = [node for node in nodes if node.state != "up"]
        troubled.sort(key=lambda node: node.state == "left")
        notes += (f"{Place(node.name, node.host).brief()} {node.state}" for node in troubled)
    return _section(texts + ["; ".join(notes)] * bool(notes))


def _jobs(jobs: Sequence[JobLoad]) -> list[ScreenLine]:
    rows = [
        (str(job), _bar(done / (total or 1)), f"{done:,}/{total:,}", f"{run:,}", f"{bad:,}", name)
        for job, name, done, total, run, bad in jobs
    ]
    headings = ("JOB", "", "DONE", "RUNNING", "FAILED", "NAME")
    return _section(aligned([headings, *rows], right=(2, 3, 4))) if rows else []


def _failures(failures: Sequence[RecentFailure]) -> list[ScreenLine]:
    rows = [tuple(map(str, failure)) for failure in failures]
    return _section(aligned([("FAILED", "JOB", "TASK", "NODE", "CAUSE"), *rows])) if rows else []


def _section(lines: Sequence[str]) -> list[ScreenLine]:
    return [ScreenLine(lines[0], is_heading=True), *map(ScreenLine, lines[1:])]


def _cores(node: NodeLoad) -> str:
    return f"{_brief(node.busy_cores)}/{node.cores}"


def _bar(share: float) -> str:
    return f"[{'#' * round(_BAR * share):.<{_BAR}}]"


def _bytes(value: float | None) -> str:
    return data_size(value) if value else _brief(value)


def _brief(value: float | None) -> str:
    """Formats a figure in five characters at most."""
    if value is None:
        return "-"
    if 0 < value < 9.95 and isinstance(value, float):
        return f"{value:.1f}"
    if value < 99_999.5:
        return f"{value:.0f}"
    return f"{value / 1e3:.0f}k" if value < 9_999_500 else f"{value / 1e6:.0f}M"
