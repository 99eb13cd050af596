"""A job's report, as lines of text, as a JSON object and as a page."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from matrix.formats.places import first_of, places_of
from matrix.formats.tables import aligned
from matrix.formats.wording import data_size, measured, plural, shortened, size
from matrix.report import charts, page
from matrix.report.advice import advise
from matrix.report.axes import Axis
from matrix.report.balance import COLUMNS, Balance, Spread
from matrix.report.facts import Facts
from matrix.report.memory import Range, TaskFigures
from matrix.report.page import Markup

CAUSES_SHOWN, KINDS_SHOWN = 10, 30
_HINT_LETTERS, _COMMAND_LETTERS = 100, 500


class _Listing(NamedTuple):
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    """On a page, the last column is the user's own text, and is set as code."""


class JobReport:
    def __init__(self, facts: Facts, balance: Balance) -> None:
        self._facts = facts
        self._balance = balance
        self._advice = advise(facts, balance)
        self._slowest = [(facts.name_of(one.task), one) for one in balance.attempts.slowest]

    def json(self) -> dict[str, object]:
        facts, balance, hours = self._facts, self._balance, self._facts.core_hours
        return {
            "order": facts.order,
            "distribution": facts.distribution,
            "batch": facts.batch,
            "seconds": balance.seconds if balance.task_time else None,
            "utilisation": balance.utilisation,
            "nodes": balance.nodes,
            "hosts": balance.hosts or None,
            "cores": balance.cores,
            "workers": len(balance.lanes),
            "worker_seconds": balance.lane_time and balance.lane_time._asdict(),
            "task_seconds": balance.task_time and balance.task_time._asdict(),
            "steals": facts.steals,
            "backoffs": facts.backoffs,
            "moved_bytes": facts.moved_bytes,
            "slowest": [
                {
                    "index": index,
                    "command": command,
                    "seconds": one.seconds,
                    "nodes": one.nodes,
                    "hosts": one.hosts or None,
                }
                for (index, command), one in self._slowest
            ],
            "failures": [
                {"cause": cause, "tasks": tasks, "index": example.number, "stderr": stderr}
                for cause, tasks, example, stderr, _ in facts.failures
            ],
            "advice": self._advice,
            "notes": facts.notes,
            "allocations": hours and hours.allocations,
            "core_hours_held": hours and hours.held,
            "core_hours_used": hours and hours.used,
            "max_rss_bytes": _in_bytes(facts.memory.used),
            "memory_limit_bytes": _in_bytes(facts.memory.asked),
            "kinds": [one._asdict() for one in facts.kinds],
        }

    def lines(self) -> Iterator[str]:
        """Yields the report as text. The user's text is unescaped, so the caller must escape it."""
        yield self._facts.title
        yield self._subtitle()
        if self._balance.task_time:
            yield ""
            yield from aligned(self._figures())
        for headings, rows in (
            self._times(),
            self._kinds(),
            self._memory(),
            self._slowest_tasks(),
            self._failures(),
        ):
            if rows:
                yield ""
                yield from aligned([tuple(map(str.upper, headings)), *rows])
        if remarks := [*self._facts.notes, *self._advice]:
            yield ""
            yield from remarks

    def page(self) -> Markup:
        balance = self._balance
        parts = [page.callouts([*self._advice, *self._facts.notes])]
        if balance.task_time and balance.lane_time:
            lanes = [lane.seconds for lane in balance.lanes]
            parts = [
                page.figures(*self._figures()),
                *parts,
                self._timeline(),
                page.section("Utilisation", self._utilisation()),
                page.beside(
                    page.section(
                        "Tasks by time",
                        charts.histogram(balance.attempts.seconds, "tasks"),
                        note=_spelled(balance.task_time),
                    ),
                    page.section(
                        "Workers by time",
                        charts.histogram(lanes, "workers"),
                        note=_spelled(balance.lane_time),
                    ),
                ),
            ]
        tables = {
            "Failures": self._failures(),
            "Kinds": self._kinds(),
            "Slowest tasks": self._slowest_tasks(),
            "Memory": self._memory(),
        }
        for heading, (headings, rows) in tables.items():
            if cells := [(*row[:-1], page.code(row[-1])) for row in rows]:
                parts.append(page.section(heading, page.table(headings, cells)))
        return page.page(self._facts.title, *parts, subtitle=self._subtitle())

    def _subtitle(self) -> str:
        facts = self._facts
        states = ", ".join(f"{count:,} {state}" for state, count in facts.states.items() if count)
        batch = f", batch {facts.batch}" * (facts.distribution == "self")
        how = f"order {facts.order}, distribution {facts.distribution}{batch}"
        return f"{states or plural(len(self._balance.attempts.seconds), 'task')}; {how}"

    def _figures(self) -> list[tuple[str, str]]:
        facts, balance = self._facts, self._balance
        each = balance.attempts.lane_cores
        lanes = f"{len(balance.lanes):,}" + f" of {each} cores" * (each > 1)
        hosts = len(balance.hosts) if len(balance.hosts) > 1 else None
        counts = {"Hosts": hosts, "Steals": facts.steals, "Backoffs": facts.backoffs}
        return [
            ("Job time", measured(balance.seconds)),
            ("Utilisation", f"{balance.utilisation or 0:.1%}"),
            ("Workers", f"{lanes} on {plural(balance.nodes, 'node')}"),
            *self._core_hours(),
            *((label, f"{count:,}") for label, count in counts.items() if count is not None),
            *[("Data moved", data_size(facts.moved_bytes))] * bool(facts.moved_bytes),
        ]

    def _core_hours(self) -> Iterator[tuple[str, str]]:
        if hours := self._facts.core_hours:
            held, used = (f"{n:,.0f}" if n >= 100 else f"{n:.3g}" for n in (hours.held, hours.used))
            yield "Core-hours held", f"{held} by {plural(hours.allocations, 'allocation')}"
            yield "Core-hours used", f"{used} ({hours.used / hours.held:.0%})"

    def _times(self) -> _Listing:
        spreads = {"Worker": self._balance.lane_time, "Task": self._balance.task_time}
        rows = [(label, *map(measured, one)) for label, one in spreads.items() if one]
        return _Listing(("Time of a", *Spread._fields), rows)

    def _kinds(self) -> _Listing:
        kinds = self._facts.kinds
        core_s = sum(one.core_seconds for one in kinds) or 1
        rows: list[tuple[str, ...]] = [
            (
                f"{one.tasks:,}",
                f"{one.failed:,}",
                *map(measured, (one.median_seconds, one.maximum_seconds)),
                f"{one.core_seconds / core_s:.0%}",
                size(one.max_rss_bytes) if one.max_rss_bytes else "-",
                one.kind or "(none)",
            )
            for one in kinds[:KINDS_SHOWN]
        ]
        if rest := kinds[KINDS_SHOWN:]:
            tasks = sum(one.tasks for one in rest)
            rows.append((f"{tasks:,}", *[""] * 5, plural(len(rest), "other kind")))
        headings = "Tasks", "Failed", "Median", "Maximum", "Core time", "Memory", "Kind"
        return _Listing(headings, rows)

    def _memory(self) -> _Listing:
        memory, rows = self._facts.memory, list[tuple[str, ...]]()
        for label, series, spell in (
            ("Used", memory.used, size),
            ("Asked", memory.asked, size),
            ("Used of asked", memory.shares, "{:.0%}".format),
        ):
            if found := series.range():
                largest = f"task {self._facts.name_of(series.largest).number}"
                rows.append((label, *map(spell, found), largest * (found.minimum < found.maximum)))
        return _Listing(("Memory", *map(str.title, Range._fields), "Largest"), rows)

    def _slowest_tasks(self) -> _Listing:
        rows: list[tuple[str, ...]] = [
            (
                f"task {index}",
                measured(one.seconds),
                f"+{measured(one.started - self._balance.attempts.began)}",
                first_of(places_of(one.nodes, one.hosts)),
                shortened(command, _COMMAND_LETTERS),
            )
            for (index, command), one in self._slowest
        ]
        return _Listing(("Slowest", "Time", "Started", "Nodes", "Command"), rows)

    def _failures(self) -> _Listing:
        failures = self._facts.failures
        rows: list[tuple[str, ...]] = [
            (f"{tasks:,}", cause, first_of(places), f"task {example.number}", stderr)
            for cause, tasks, example, stderr, places in failures[:CAUSES_SHOWN]
        ]
        if rest := failures[CAUSES_SHOWN:]:
            tasks = sum(failure.tasks for failure in rest)
            rows.append((f"{tasks:,}", plural(len(rest), "other cause"), "", "", ""))
        return _Listing(("Failed", "Cause", "Nodes", "First", "Its last words"), rows)

    def _timeline(self) -> Markup:
        balance = self._balance
        each = "core" if balance.attempts.lane_cores == 1 else "worker"
        bands = [charts.Band(place.brief(), rows) for place, rows in balance.bands.items()]
        if balance.entries:
            chart = charts.timeline(bands, self._boxes(), balance.seconds)
            note = f"A row for each {each}, and a box for each task. The slowest are orange."
        else:
            chart = charts.shades(bands, balance.busy, balance.failed, balance.seconds)
            note = f"Rows are {each}s; the fuller the colour, the busier."
        return page.section(
            "Timeline", chart, note=note + " Failures are red." * bool(balance.failed)
        )

    def _boxes(self) -> Iterator[charts.Box]:
        slowest = {
            one.task for _, one in self._slowest[: 1 + len(self._balance.attempts.seconds) // 20]
        }
        for task, taken, start, end, has_failed, place in sorted(self._balance.entries):
            index, command = self._facts.name_of(task)
            hint = f"task {index}, {measured(end - start)} on {place}\n"
            hint += shortened(command, _HINT_LETTERS)
            for _, run in itertools.groupby(enumerate(taken), lambda pair: pair[1] - pair[0]):
                rows = [row for _, row in run]
                box = (rows[0], start, end, len(rows), str(index), hint)
                yield charts.Box(*box, tone="bad" if has_failed else int(task in slowest))

    def _utilisation(self) -> Markup:
        balance = self._balance
        points = [
            (balance.seconds * column / COLUMNS, min(1, cores / balance.cores))
            for column, cores in enumerate(balance.cores_in_use())
        ]
        shares = Axis(0, 1, [(share, f"{share:.0%}") for share in (0, 0.5, 1)])
        return charts.steps("Utilisation", points, balance.seconds, shares)


def _in_bytes(series: TaskFigures) -> dict[str, int] | None:
    found = series.range()
    return found and {name: round(value) for name, value in found._asdict().items()}


def _spelled(times: Spread) -> str:
    return "{} to {}; mean {}, median {}, span {}".format(
        *map(measured, (times.minimum, times.maximum, times.mean, times.median, times.span))
    )
