"""What `matrix plan --job` plans: a job's unfinished tasks as history sees them, and its nodes."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from matrix.client.history.features import KindNamer, features_of
from matrix.client.history.lookup import MeasuredTask, predictor_of
from matrix.client.history.samples import History
from matrix.client.query.allocations import read_policies
from matrix.client.query.reader import JobReader, Table, current_offsets
from matrix.client.session import Session
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.directory import Directory
from matrix.formats.plans import MAX_TASKS
from matrix.model.errors import InputError
from matrix.model.policies import Prospect
from matrix.model.resources import CORES, Demand
from matrix.model.states import UNFINISHED, StateCode
from matrix.peers import settings_of
from matrix.planning.cluster_plan import PlanNode, PredictedTask

HAS_PARENTS = "other tasks of the job must end first"
NO_HISTORY = "no task of the same kind has succeeded yet"


class UnfinishedTasks(NamedTuple):
    predicted: list[PredictedTask]
    left_out: dict[str, str]
    """By name, with the reason."""
    runs: int
    """How many the predictions rest on."""
    jobs: list[int]
    """Those of the runs."""


class JobNodes(NamedTuple):
    nodes: list[PlanNode]
    source: str


class _Unfinished(NamedTuple):
    name: str
    demand: Demand
    has_parents: bool
    kind: bytes | None
    """None if its values were lost."""
    features: dict[str, float]
    likeness: int


def read_unfinished(table: Table, reader: JobReader) -> UnfinishedTasks:
    """The first MAX_TASKS, by history as it is now. That has the job's own successes too."""
    tasks = list(islice(_unfinished(reader), MAX_TASKS))
    history = History(table, may_write=False)
    pasts = {kind: history.recall(kind) for kind in {task.kind for task in tasks} if kind}
    names = sorted({name for task in tasks for name in task.features})
    predictors = {kind: predictor_of(past, names) for kind, past in pasts.items() if past.samples}
    if tasks and not predictors:
        raise InputError(
            f"job {reader.id} has no history to plan from: no task of its kind has succeeded in "
            "this directory.\nLet some of them finish, or run a sample: `matrix quote --sample 10 "
            "--cores C`, with the job's options and command."
        )
    predicted, left_out = [], {}
    for name, demand, has_parents, kind, features, likeness in tasks:
        if has_parents or kind not in predictors:
            left_out[name] = HAS_PARENTS if has_parents else NO_HISTORY
        else:
            measured = MeasuredTask(predictors[kind], features, likeness)
            estimate = measured.estimate(demand.cpus, demand.ranks or 1)
            predicted.append(PredictedTask(name, demand, estimate))
    runs = sum(len(past.samples) for past in pasts.values())
    jobs = sorted({job for past in pasts.values() for job in past.jobs})
    return UnfinishedTasks(predicted, left_out, runs, jobs)


def _unfinished(reader: JobReader) -> Iterator[_Unfinished]:
    ended = {
        counts.chunk
        for counts in reader.changed_counts()
        if counts.generation == reader.job.generation and counts.done == counts.size
    }
    for number in (one for one in reader.chunks() if one not in ended):
        state, chunk = reader.state(number), reader.inputs(number).chunk
        by_offset = features_of(reader.spec, chunk)
        parents = reader.parents(number) if StateCode.WAITING in state.codes else {}
        for offset in (at for at in current_offsets(state) if state.codes[at] in UNFINISHED):
            task = reader.task(number, offset, state, None)
            namer, features = KindNamer(task.spec), by_offset.get(offset, {})
            values = None if task.values is None else chunk.values(offset, task.index)
            is_waiting = task.code == StateCode.WAITING
            yield _Unfinished(
                # Calls of one function have the same name.
                (None if task.spec.python else task.name) or str(task.index),
                task.spec.demand,
                is_waiting and any(one.job is None for one in parents.get(offset, ())),
                None if values is None else namer.of(task.index, values),
                features,
                0 if values is None else namer.likeness(task.index, values, features),
            )


def nodes_for(table: Table, directory: Directory, reader: JobReader) -> JobNodes:
    """As at submission: the present nodes, or all that policies may ask for if they are more."""
    present = _members(table, directory, reader)
    promised = _promised(table, reader) if reader.job.eligibility.is_queued else []
    if len(promised) > len(present) or (promised and not isinstance(table, Session)):
        return JobNodes(promised, "that the policies may ask for")
    if present:
        which = "running" if isinstance(table, Session) else "last"
        return JobNodes(present, f"of the {which} cluster")
    [node] = Shape().divide()
    return JobNodes([PlanNode("n0", node.capacity, node.cpu_model)], "like this machine")


def _members(table: Table, directory: Directory, reader: JobReader) -> list[PlanNode]:
    """A cluster that is up counts with the nodes that may run the job."""
    if isinstance(table, Session):
        pilots, job = table.pilots, reader.job
        able = (one for one in pilots.values() if job.eligibility.admits(one.pilot, job.id, pilots))
        names = {name for one in able for name in one.capacities}
        members = [one for one in table.view.members if one.name in names]
    else:
        epoch = directory.bootstrapped()
        members = list(view.members) if epoch and (view := epoch.view()) else []
    found = ((one.name, settings_of(one)) for one in members)
    return [PlanNode(name, s.capacity, s.cpu_model) for name, s in found if s.capacity[CORES]]


def _promised(table: Table, reader: JobReader) -> list[PlanNode]:
    """Of the policies whose nodes are known, and are meant for such tasks if any are."""
    found = [(policy, Prospect.of(policy, state)) for policy, state in read_policies(table)]
    known = [(policy, one) for policy, one in found if one.sorts[-1][CORES]]
    demands = [spec.demand for spec in reader.specs()]
    meant = [(policy, one) for policy, one in known if any(map(one.is_meant_for, demands))]
    return [
        PlanNode(f"{policy.name}-{number}", prospect.at_best()[-1][0])
        for policy, prospect in meant or known
        for number in range(policy.chains * policy.nodes_each)
    ]
