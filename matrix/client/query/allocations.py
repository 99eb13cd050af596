"""Reads the policies, and what allocations have held."""

import time

from msgspec import msgpack

from matrix.client.log import log
from matrix.client.query.reader import Table
from matrix.client.session import Session
from matrix.home import keys
from matrix.model.policies import BatchJob, Holding, Policy, PolicyState
from matrix.model.requests import CATALOGUE


def read_policies(table: Table) -> list[tuple[Policy, PolicyState]]:
    """By name."""
    policies = [msgpack.decode(one, type=Policy) for _, one in table.scan(CATALOGUE, keys.POLICIES)]
    states = dict(table.scan(CATALOGUE, keys.POLICY_STATES)) if policies else {}
    return [(one, _state(states.get(keys.policy_state(one.name)))) for one in policies]


def recorded_policies(table: Table) -> list[tuple[Policy, PolicyState]]:
    """As they were last recorded. With the cluster down, no allocation has nodes in it."""
    found = read_policies(table)
    if isinstance(table, Session) or not found:
        return found
    from matrix.home.allocations import batch_jobs

    nothing, now = batch_jobs.InCluster(), time.time()
    return [(one, batch_jobs.after_survey(one, state, nothing, now)) for one, state in found]


def read_holdings(table: Table) -> list[Holding]:
    return [msgpack.decode(one, type=Holding) for _, one in table.scan(CATALOGUE, keys.HOLDINGS)]


def _state(stored: bytes | None) -> PolicyState:
    return PolicyState() if stored is None else msgpack.decode(stored, type=PolicyState)


def coming_allocations(found: list[tuple[Policy, PolicyState]]) -> list[BatchJob]:
    return [job for _, state in found for job in state.jobs if job.is_pending or job.is_running]


def mention_waiting(jobs: list[BatchJob]) -> None:
    why = next((job.why_pending for job in jobs if job.why_pending and not job.after), None)
    reason = f" ({why})" if why else ""
    log.warning("matrix: waiting for an allocation: %d requested%s", len(jobs), reason)
