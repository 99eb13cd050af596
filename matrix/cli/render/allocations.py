"""Policies and allocations as the rows that tables and --json show."""

import time
from collections.abc import Iterable, Iterator, Sequence

from matrix.cli.render.terminal import Row, line, say, show
from matrix.client.query.allocations import recorded_policies
from matrix.client.query.reader import Table
from matrix.client.session import Session
from matrix.formats.wording import duration, first_few, printable
from matrix.model.policies import BatchJob, Policy, PolicyState
from matrix.model.resources import CORES
from matrix.peers import PilotNodes

Policies = Sequence[tuple[Policy, PolicyState]]

_POLICY_COLUMNS = ("name", "state", "pending", "running", "max_nodes", "node_hours", "budget")
_COLUMNS = ("allocation", "policy", "state", "nodes", "cores", "time_left", "note")
_SYSTEMS = {"slurm": "Slurm", "pbs": "PBS"}


class Allocations:
    """What `status`, `nodes` and `top` show. It never asks the batch system."""

    def __init__(self, found: Policies, present: Iterable[PilotNodes]) -> None:
        pilots = list(present)
        is_elastic = found or pilots[1:] or any(one.pilot.idle_s is not None for one in pilots)
        self.rows = list(allocation_rows(found, pilots, time.time())) if is_elastic else []
        self.troubles = _troubles(found)

    @classmethod
    def read(cls, table: Table) -> "Allocations":
        return cls(
            recorded_policies(table), table.pilots.values() if isinstance(table, Session) else ()
        )

    def show(self) -> None:
        show_allocations(self.rows)
        for trouble in self.troubles:
            say(trouble)

    def lines(self) -> list[str]:
        """A summary, for a screen."""
        by_state: dict[object, list[str]] = {}
        for row in self.rows:
            by_state.setdefault(row["state"], []).append(str(row["allocation"]).split()[-1])
        counts = [f"{len(ids)} {state} ({first_few(ids)})" for state, ids in by_state.items()]
        head = [f"Allocations: {', '.join(counts)}"] if counts else []
        return [printable(text) for text in (*head, *self.troubles)]


def _troubles(found: Policies) -> list[str]:
    return list(filter(None, (state.trouble(policy.name) for policy, state in found)))


def show_policies(found: Policies, *, as_json: bool) -> None:
    rows = [_policy_row(policy, state) for policy, state in found]
    if rows:
        show(rows, _POLICY_COLUMNS, as_json=as_json)
    if not as_json:
        show_allocations(list(allocation_rows(found, (), time.time())))
        for trouble in _troubles(found):
            line("\n" + "\n  ".join(map(printable, trouble.splitlines())))


def _policy_row(policy: Policy, state: PolicyState) -> Row:
    now = time.time()
    return {
        "name": policy.name,
        "state": "paused" if state.is_paused else "active",
        "reason": state.reason,
        "pending": sum(job.is_pending for job in state.jobs),
        "running": sum(job.is_running for job in state.jobs),
        "node_hours": state.used_s(policy, now) / 3600,
        "max_nodes": policy.max_nodes,
        "budget": None if policy.budget_s is None else policy.budget_s / 3600,
        "allocations": list(allocation_rows([(policy, state)], (), now)),
    }


def allocation_rows(found: Policies, pilots: Sequence[PilotNodes], now: float) -> Iterator[Row]:
    """Those that have nodes in the cluster, and then the policies' others."""
    for pilot, capacities in pilots:
        if pilot.allocation:
            owners = (policy.name for policy, _ in found if policy.owns(pilot.batch_job))
            yield {
                "allocation": pilot.allocation,
                "policy": next(owners, None),
                "state": "running",
                "nodes": len(capacities),
                "cores": sum(capacity[CORES] for capacity in capacities.values()),
                "seconds_left": max(0.0, pilot.stops_at - now) if pilot.walltime else None,
                "note": None,
            }
    shown = {one.pilot.batch_job for one in pilots}
    for policy, state in found:
        for job in state.jobs:
            if (job.is_pending or job.is_running) and job.name not in shown:
                yield _job_row(policy, state, job, now)


def _job_row(policy: Policy, state: PolicyState, job: BatchJob, now: float) -> Row:
    earlier = [str(one.id) for one in state.jobs if one.name in job.after and one.left_at is None]
    note = f"after {earlier[-1]}" + " and others" * (len(earlier) > 1) if earlier else None
    left_s = None if job.started_at is None else max(0.0, job.started_at + policy.time_s - now)
    return {
        "allocation": f"{_SYSTEMS[policy.system]} job {job.id or job.name}",
        "policy": policy.name,
        "state": "pending" if job.is_pending else "running" if job.has_joined else "starting",
        "nodes": policy.nodes_each,
        "cores": None,
        "seconds_left": left_s,
        "note": (note or job.why_pending or None) if job.is_pending else None,
    }


def show_allocations(rows: Sequence[Row]) -> None:
    """As a table below another."""
    if rows:
        line("")
        show(({**row, "time_left": _left(row)} for row in rows), _COLUMNS, as_json=False)


def _left(row: Row) -> str | None:
    seconds = row["seconds_left"]
    return duration(seconds) if isinstance(seconds, float) else None
