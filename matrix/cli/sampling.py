"""`quote --sample`: runs some of a job's tasks, wherever `run` would run them."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from matrix.cli import own_job
from matrix.cli.options.job_spec import JobOptions
from matrix.cli.render.follow import JobMonitor
from matrix.cli.render.terminal import say
from matrix.client import access
from matrix.client.query.reader import JobReader
from matrix.client.submit.description import EarlierWork, JobDescription, submit_described
from matrix.client.submit.estimates import SAMPLED_TASKS
from matrix.cluster.batch.detect import allocation_name
from matrix.cluster.directory import Directory
from matrix.daemon.machine import survey
from matrix.formats.wording import plural
from matrix.model.resources import Demand
from matrix.model.states import StateCode
from matrix.quote.tasks import ListedTasks

_IF_SOME_FAILED = (
    "the quote takes every task to succeed, and to be like those of the sample that did."
)


def run_sample(
    directory: Directory,
    options: JobOptions,
    description: JobDescription,
    tasks: ListedTasks,
    places: Sequence[int],
) -> tuple[set[int], int]:
    """Returns the places of the tasks that succeeded, and the exit status. `places` ascend."""
    sample = tasks.only(places)
    description = _describe(description, sample)
    # Ancestors that have succeeded are inherited, so that their children's runs name them.
    earlier = EarlierWork(resume=options.resume and any(sample.parents))
    submit = partial(
        submit_described, description=description, earlier=earlier, say=_say, owns=True
    )
    if access.goes_to_queue(directory):
        running = own_job.in_queue(directory, submit, _announce)
    else:
        nodes, cores = _shape_for(directory, description)
        running = own_job.in_cluster(directory, submit, _announce, nodes, cores, no_pin=False)
    with running as job:
        # Standard output is the quote's, so no task's is printed.
        summary = JobMonitor(job.source, reader := job.reader, quiet=False).watch("nothing")
        if (status := job.conclude(summary, quiet=False)) and summary.succeeded:
            say(_IF_SOME_FAILED)
        codes = (code for chunk in reader.chunks() for code in reader.state(chunk).codes)
        ended = zip(places, codes, strict=False)
        return {place for place, code in ended if code == StateCode.SUCCEEDED}, status


def _describe(whole: JobDescription, sample: ListedTasks) -> JobDescription:
    """What only other tasks ask for must not keep the sample off this cluster."""
    used = {one for chunk in sample.chunks for one in chunk.spec_ids or [chunk.spec_id]}
    specs = [
        spec if spec_id in used else replace(spec, demand=Demand(), timeout_s=None)
        for spec_id, spec in enumerate(whole.ordering.specs)
    ]
    # Under `longest` every task is measured, and history reads them all.
    order = "longest" if len(sample) > SAMPLED_TASKS else whole.ordering.order
    return whole._replace(
        spec=specs[0],
        chunks=iter(sample.chunks),
        ordering=whole.ordering._replace(specs=specs, order=order),
        specs=[named._replace(spec=spec) for named, spec in zip(whole.specs, specs, strict=False)],
    )


def _announce(reader: JobReader, _: object) -> None:
    say(f"the sample is job {reader.id}; `matrix logs {reader.id}` prints its output")


def _say(message: str) -> None:
    """The order of a sample is no concern of the user's, who may not have chosen it."""
    if not message.startswith("--order"):
        say(message)


def _shape_for(directory: Directory, description: JobDescription) -> tuple[int | None, int | None]:
    """The nodes and cores to start here, if one node of this machine's cores would not do."""
    demands = [spec.demand for spec in description.ordering.specs]
    with access.open_session(directory) as session:
        if session is not None or allocation_name():
            return None, None
    spans = [
        one.whole_nodes or -(-(one.ranks or 1) // (one.ranks_per_node or one.ranks or 1))
        for one in demands
    ]
    ranks = (
        one.ranks_per_node or -(-(one.ranks or 1) // n)
        for one, n in zip(demands, spans, strict=True)
    )
    nodes, cores = max(spans), max(one.cpus * n for one, n in zip(demands, ranks, strict=True))
    if nodes * cores <= (real := survey().cores):
        return (nodes if nodes > 1 else None), None
    say(
        f"a task needs {plural(nodes * cores, 'core')}, and this machine has {real}, so the sample "
        "may be slower here than on the nodes. For a better quote, take it in an allocation."
    )
    return nodes, cores
