"""`matrix bench`: measures a cluster with real processes."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import click

from matrix.cli.interrupt import cancel_on_interrupt
from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.options.shape import (
    ranks_options,
    shape_options,
)
from matrix.cli.render.follow import JobMonitor
from matrix.cli.render.summary import print_summary
from matrix.cli.render.terminal import line, show
from matrix.cli.temporary import connect_or_start, mention_paused
from matrix.client.session import Session
from matrix.client.submit.submission import submit
from matrix.cluster.directory import Directory
from matrix.formats.chunking import chunk_indexes
from matrix.formats.graphs import MAX_GRAPH_TASKS, GraphTask, chunk_graph
from matrix.formats.tables import aligned
from matrix.model.command import Command
from matrix.model.errors import InputError
from matrix.model.job import MAX_TASKS, Chunk, JobSpec
from matrix.model.node_requests import Counters, GetStatus
from matrix.model.resources import CORES, Demand, Launch
from matrix.peers import settings_of


@click.group("bench")
def bench_command() -> None:
    """Measure the cluster's throughput, efficiency and balance."""


def _options(most_tasks: int) -> o.Decorator:
    return o.options(
        click.option(
            "--tasks", type=v.whole(1, most_tasks), default=1000, show_default=True, metavar="N"
        ),
        click.option(
            "--seconds", type=v.in_seconds(1e6), default="0", show_default=True, metavar="S"
        ),
        ranks_options(v.POSITIVE),
        shape_options,
        o.common,
    )


@bench_command.command("sleep")
@_options(MAX_TASKS)
def sleep_command(tasks: int, **given: Any) -> int:
    """Run N `sleep S` processes. All are handed to one node, so stealing does the balancing.

    Time runs from the submission until every result is recorded. Efficiency is the core-seconds
    slept over the core-seconds that the cluster had.
    """
    return _measure(chunk_indexes([range(1, tasks + 1)]), tasks, **given)


@bench_command.command("fan-in")
@_options(MAX_GRAPH_TASKS)
def fan_in_command(tasks: int, **given: Any) -> int:
    """Run N `sleep S` processes; the last waits for the rest."""
    return _measure(_graph([*[()] * (tasks - 1), range(tasks - 1)]), tasks, **given)


@bench_command.command("fan-out")
@_options(MAX_GRAPH_TASKS)
def fan_out_command(tasks: int, **given: Any) -> int:
    """Run N `sleep S` processes, which all wait for the first."""
    return _measure(_graph([(), *[(0,)] * (tasks - 1)]), tasks, **given)


@bench_command.command("pipeline")
@_options(MAX_GRAPH_TASKS)
def pipeline_command(tasks: int, **given: Any) -> int:
    """Run N `sleep S` processes, each after the one before."""
    return _measure(_graph([(), *((place,) for place in range(tasks - 1))]), tasks, **given)


def _graph(parents: Iterable[Sequence[int]]) -> Iterable[Chunk]:
    return chunk_graph([GraphTask(each, []) for each in parents])


def _measure(
    chunks: Iterable[Chunk],
    tasks: int,
    *,
    directory: Directory,
    as_json: bool,
    seconds: float,
    ranks: int | None,
    launch: Launch | None,
    local_nodes: int | None,
    cores: int | None,
    no_pin: bool,
) -> int:
    if launch and not ranks:
        raise InputError("--launch needs --ranks.")
    with connect_or_start(directory, local_nodes, cores, no_pin) as (session, paused):
        mention_paused(paused)
        nodes = {
            m.name: settings_of(m).capacity[CORES] for m in session.view.members if not m.draining
        }
        spec = JobSpec(
            command=Command((b"sleep", b"%r" % seconds)),
            directory=b"/",
            environment=dict(os.environb),
            name="bench",
            demand=Demand(ranks=ranks, launch=launch or "rank"),
            entry=next(iter(nodes)),
        )
        before = _counters(session)
        began = time.perf_counter()
        reader = submit(session, spec, chunks)
        with cancel_on_interrupt(session, reader):
            summary = JobMonitor(session, reader, quiet=as_json).watch("nothing")
        elapsed_s = time.perf_counter() - began
        after = _counters(session)
        if summary.succeeded < tasks:
            return print_summary(
                reader, summary, directory.output(reader.id), elapsed_s, quiet=False
            )
        ran = Counter(node for task in reader.tasks() if task.result for node in task.result.nodes)
    per_core = [ran[name] / count for name, count in nodes.items()]
    figures = {
        "tasks": tasks,
        "seconds": elapsed_s,
        "tasks_per_second": tasks / elapsed_s,
        "efficiency": tasks * (ranks or 1) * seconds / (sum(nodes.values()) * elapsed_s),
        "balance": min(per_core) / max(per_core),
        "steals": after.steals - before.steals,
        "backoffs": after.backoffs - before.backoffs,
        "messages_per_task": (after.messages - before.messages) / tasks,
    }
    if as_json:
        show([{"job": reader.id, **figures}], (), as_json=True)
    else:
        rows = [(name.replace("_", " "), f"{round(value, 3):,}") for name, value in figures.items()]
        line("\n".join(aligned(rows, gap=1)))
    return 0


def _counters(session: Session) -> Counters:
    each = [status.counters for status in session.ask_nodes(GetStatus()).values()]
    return Counters(*(sum(getattr(c, field) for c in each) for field in Counters.__struct_fields__))
