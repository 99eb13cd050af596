"""What a simulation found, and ElastiSim's CSV files of it."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from matrix.model.errors import InputError

_FORMULA_STARTS = tuple("=+-@\t\r")


class JobOutcome(NamedTuple):
    type: str
    submitted: float
    started: float
    ended: float
    is_killed: bool


class AllocationChange(NamedTuple):
    """A job starts, changes size or ends."""

    time: float
    job: int
    taken: Sequence[int]
    released: Sequence[int]


class SimulationResults(NamedTuple):
    nodes: list[str]
    outcomes: list[JobOutcome]
    """By job."""
    changes: list[AllocationChange]
    """In the order in which they happened."""

    @property
    def end(self) -> float:
        return self.changes[-1].time if self.changes else 0.0

    def busy_nodes(self) -> Iterator[tuple[float, int]]:
        """Yield the time of each change, and how many nodes have a job from then on."""
        jobs, busy = [0] * len(self.nodes), 0
        for change in self.changes:
            for node in change.taken:
                busy += not jobs[node]
                jobs[node] += 1
            for node in change.released:
                jobs[node] -= 1
                busy -= not jobs[node]
            yield change.time, busy


def write_csv_files(results: SimulationResults, directory: Path) -> list[Path]:
    tables = {
        directory / "job_statistics.csv": _job_rows(results),
        directory / "node_utilization.csv": _node_rows(results),
    }
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path, rows in tables.items():
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)
    except OSError as error:
        raise InputError(f"cannot write {error.filename or directory}: {error.strerror}.") from None
    return list(tables)


def _job_rows(results: SimulationResults) -> Iterator[Sequence[object]]:
    yield (
        *("ID", "Type", "Submit Time", "Start Time", "End Time"),
        *("Wait Time", "Makespan", "Turnaround Time", "Status"),
    )
    for id, (type, submitted, started, ended, is_killed) in enumerate(results.outcomes):
        times = submitted, started, ended, started - submitted, ended - started, ended - submitted
        yield id, type, *(f"{time:g}" for time in times), "killed" if is_killed else "completed"


def _node_rows(results: SimulationResults) -> Iterator[Sequence[object]]:
    yield "Time", "Node", "State", "Running jobs", "Expected jobs"
    # A spreadsheet would evaluate such a name.
    names = ["'" * name.startswith(_FORMULA_STARTS) + name for name in results.nodes]
    yield from ((0, name, "free", "none", "none") for name in names)
    running: list[list[str]] = [[] for _ in names]
    for change in results.changes:
        time, job = f"{change.time:g}", str(change.job)
        for node in change.taken:
            running[node].append(job)
        for node in change.released:
            running[node].remove(job)
        for node in (*change.taken, *change.released):
            jobs = ";".join(running[node])
            yield time, names[node], "allocated" if jobs else "free", jobs or "none", "none"
