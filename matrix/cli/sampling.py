"""`quote --sample`: runs some of a job's tasks, wherever `run` would run them."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from matrix.cli.options.job_spec import JobOptions
from matrix.cli.render.follow import JobMonitor, cancel_on_interrupt
from matrix.cli.render.summary import print_summary
from matrix.cli.render.terminal import say
from matrix.cli.temporary import connect_or_start, mention_paused
from matrix.client import access
from matrix.client.query.reader import JobReader
from matrix.client.session import Session
from matrix.client.submit.description import EarlierWork, JobDescription, submit_described
from matrix.client.submit.estimates import SAMPLED_TASKS
from matrix.client.tables import reopening_reader
from matrix.cluster.batch.detect import allocation_name
from matrix.cluster.directory import Directory
from matrix.daemon.machine import survey
from matrix.formats.wording import plural
from matrix.model.resources import Demand
from matrix.model.states import StateCode
from matrix.quote.tasks import ListedTasks

if TYPE_CHECKING:
    from matrix.client.queue.watch import QueueWatch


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
    with ExitStack() as opened, ExitStack() as while_running:
        source: Session | QueueWatch
        if access.goes_to_queue(directory):
            from matrix.client.queue import agent, watch

            with agent.writing(directory, queues=True) as session:
                submitted, _ = submit(session)
                connect = partial(agent.writing, directory)
                while_running.enter_context(cancel_on_interrupt(connect, submitted))
            source = opened.enter_context(watch.QueueWatch(directory, owns=submitted.id))
            reader = JobReader(source, submitted.job)
        else:
            nodes, cores = _shape_for(directory, description)
            source, paused = opened.enter_context(connect_or_start(directory, nodes, cores, False))
            submitted, _ = submit(source)
            source.only_watch()
            reader = opened.enter_context(reopening_reader(source, submitted))
            while_running.enter_context(cancel_on_interrupt(source, reader))
            mention_paused(paused)
        status = _follow(source, reader, while_running)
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


def _say(message: str) -> None:
    """The order of a sample is no concern of the user's, who may not have chosen it."""
    if not message.startswith("--order"):
        say(message)


def _follow(source: "Session | QueueWatch", reader: JobReader, while_running: ExitStack) -> int:
    """Standard output is the quote's, so no task's is printed."""
    began = time.monotonic()
    say(f"the sample is job {reader.id}; `matrix logs {reader.id}` prints its output")
    summary = JobMonitor(source, reader, quiet=False).watch("nothing")
    while_running.close()
    output_dir, seconds = source.directory.output(reader.id), time.monotonic() - began
    status = print_summary(reader, summary, output_dir, seconds, quiet=False)
    if status and summary.succeeded:
        say("the quote takes every task to succeed, and to be like those of the sample that did.")
    return status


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
