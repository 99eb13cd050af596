"""Reads a finished job back as its graph and its run times."""

from msgspec.structs import replace

from matrix.client.query.reader import JobReader, TaskRecord, current_offsets
from matrix.formats.graphs import MAX_GRAPH_TASKS
from matrix.formats.wording import shortened
from matrix.model.errors import InputError
from matrix.model.job import JobSpec
from matrix.model.resources import Amount
from matrix.planning.timed import SLEEP, TimedJob, TimedTask

_COMMAND_LETTERS = 200


def as_timed_job(reader: JobReader) -> TimedJob:
    """Each task takes as long as its last attempt, on as many cores; no time if it never ran."""
    summary = reader.recount()
    if not summary.is_finished:
        raise InputError(f"job {reader.id} is not finished, so its run times are not known.")
    if not 0 < summary.total <= MAX_GRAPH_TASKS:
        raise InputError(f"only a job of 1 to {MAX_GRAPH_TASKS:,} tasks can be simulated.")
    chunks = reader.chunks()
    places = ((chunk, at) for chunk in chunks for at in current_offsets(reader.state(chunk)))
    numbers = {place: number for number, place in enumerate(places)}
    specs: list[JobSpec] = []
    spec_ids: dict[tuple[int, int], int] = {}  # The new ids, by the job's spec id and the cores.
    tasks = []
    for chunk in chunks:
        edges = reader.parents(chunk)
        start_orders = reader.start_orders(chunk)
        for task in reader.tasks([chunk]):
            demand = task.spec.demand
            cpus = task.last.cpus if demand.max_cpus and task.last else demand.cpus
            if (key := (task.spec_id, cpus)) not in spec_ids:
                spec_ids[key] = len(specs)
                specs.append(_as_sleep(task, reader.job.spec, cpus))
            outcome = task.last and task.last.outcome
            parents = ((p.chunk, p.offset) for p in edges.get(task.offset, ()) if not p.job)
            tasks.append(
                TimedTask(
                    task.index,
                    task.name or _command(task),
                    [numbers[parent] for parent in parents if parent in numbers],
                    (outcome and outcome.seconds) or 0.0,
                    spec_ids[key],
                    start_orders[task.offset] if start_orders else None,
                )
            )
    return TimedJob(specs, tasks)


def _command(task: TaskRecord) -> str:
    line = b"?" if task.values is None else task.spec.command.line(task.index, task.values)
    return shortened(line.decode(errors="backslashreplace"), _COMMAND_LETTERS)


def _as_sleep(task: TaskRecord, job: JobSpec, cpus: int) -> JobSpec:
    """A spec that sleeps on the task's cores, which are all that simulated nodes have."""
    return replace(
        SLEEP,
        demand=replace(
            task.spec.demand, cpus=cpus, max_cpus=None, memory_bytes=0, per_node=Amount()
        ),
        priority=task.spec.priority,
        max_running=task.spec.max_running,
        order=job.order,
        distribution=job.distribution,
        batch=job.batch,
    )
