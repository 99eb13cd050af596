"""Adds, changes and lists the policies of a directory."""

import time
from typing import Literal

from matrix.client.query.allocations import read_policies, recorded_policies
from matrix.client.query.reader import Table
from matrix.client.queue.agent import Agent
from matrix.client.session import Session
from matrix.cluster.directory import Directory
from matrix.home.allocations import batch_jobs
from matrix.model.policies import BatchCall, Failed, Listed, ListJobs, Policy, PolicyState
from matrix.model.requests import CATALOGUE, AddPolicy, SetPolicy


def add(session: Session, policy: Policy) -> PolicyState:
    """Returns its state once it has asked for what the queued work needs."""
    mark = session.directory.policy_mark(policy.name)
    mark.parent.mkdir(exist_ok=True)
    mark.touch()
    session.call(CATALOGUE, AddPolicy(policy))
    return _settled(session, policy.name)


def change(session: Session, name: str, how: Literal["pause", "resume"]) -> PolicyState:
    session.call(CATALOGUE, SetPolicy(name, how))
    return _settled(session, name)


def remove(session: Session, name: str) -> None:
    """The policy must be paused, with no pending job."""
    session.call(CATALOGUE, SetPolicy(name, "remove"))
    session.directory.policy_mark(name).unlink(missing_ok=True)


def _settled(session: Session, name: str) -> PolicyState:
    Agent(session).settle()
    found = (state for policy, state in read_policies(session) if policy.name == name)
    return next(found, PolicyState())


def current(table: Table, directory: Directory) -> list[tuple[Policy, PolicyState]]:
    """With the cluster down, it asks the batch system, and concludes what the home would."""
    found = recorded_policies(table)
    if isinstance(table, Session):
        return found
    return [(policy, _listed(directory, policy, state)) for policy, state in found]


def _listed(directory: Directory, policy: Policy, state: PolicyState) -> PolicyState:
    from matrix.cluster.batch.submit.calls import perform

    if not state.jobs:
        return state
    asked, asked_at = ListJobs({job.name: job.id for job in state.jobs}), time.time()
    match perform(BatchCall(0, policy, asked), directory):
        case Listed() as listed:
            return batch_jobs.after_listing(policy, state, asked, listed, asked_at, time.time())
        case Failed(message):
            return batch_jobs.troubled(state, message)
    raise AssertionError("a listing has no other answer")
