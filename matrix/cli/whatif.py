"""What `simulate` and `replay` do with a recorded workflow or a finished job."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click
from click.core import ParameterSource
from msgspec.structs import replace

from matrix.cli import options as o
from matrix.cli.progress import display
from matrix.cli.terminal import line, show
from matrix.cli.verdict import conclude
from matrix.cli.watching import Watcher, owning
from matrix.client.fit import refuse_misfit
from matrix.client.session import Session
from matrix.client.submission import Kind, Upload, capacities_of, submit
from matrix.client.tables import outliving
from matrix.formats.wording import measured, plural
from matrix.model.errors import InputError
from matrix.model.records import Summary
from matrix.model.resources import CORES, Amount
from matrix.planning.timed import TimedJob
from matrix.report.attempts import Attempt
from matrix.report.balance import Balance
from matrix.report.facts import Facts, Name
from matrix.report.job import Report
from matrix.report.page import save
from matrix.simulation.fabric.launcher import Process
from matrix.simulation.fabric.rehearsal import Rehearsal, lease_for


def _parse_scale(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?", text) or not 0 < float(text) <= 1e9:
        raise InputError(f"{text!r} is not a number above 0 and up to 1e9, such as 0.001 or 1e-6.")
    return float(text)


SCALE = o.Parsed("F", _parse_scale)
_WORKFLOW = re.compile(rb'"workflow"\s*:\s*\{')
_HEAD_BYTES = 1 << 20


def is_workflow(file: Path) -> bool:
    """WfFormat has this key near its start, and none of ElastiSim's files has it."""
    if not file.is_file():
        return False
    with suppress(OSError), file.open("rb") as opened:
        return _WORKFLOW.search(opened.read(_HEAD_BYTES).replace(b"\0", b"")) is not None
    return False


def refuse_options(what: str, *names: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in names and source is ParameterSource.COMMANDLINE:
            raise InputError(f"{option.opts[0]} does not apply to {what}.")


def simulate(
    job: TimedJob, title: str, nodes: int, cores: int, html: Path | None, *, as_json: bool
) -> None:
    capacity = Amount({CORES: cores})
    for spec in job.kinds:
        refuse_misfit(spec.demand, [capacity] * nodes)
    attempts: list[Attempt] = []

    def on_ended(process: Process, ended: float) -> None:
        team, need = process.attempt.team, process.spec.demand.need
        places = {piece.node: piece.ranks for piece in team.pieces} if team else {process.node: 1}
        widths = tuple(need(ranks, capacity)[CORES] for ranks in places.values())
        attempts.append(Attempt(process.attempt.index, (*places,), widths, process.started, ended))

    lease_s = lease_for(job.lower_bound_s(nodes * cores))
    run = Rehearsal(nodes, cores, lambda n: job.tasks[n - 1].seconds, on_ended, lease_s=lease_s)
    bar = display("simulating", 0, quiet=as_json)
    try:
        run.submit(job.kinds, job.chunks())
        makespan_s = run.finish(lambda: bar.update(Summary(run.total, succeeded=run.succeeded)))
    finally:
        bar.hide()
    _show(job, nodes * cores, makespan_s, {}, as_json=as_json)
    if html:
        counters = [host.node.peers.counters for host in run.fabric.up]
        facts = Facts(
            title=f"{title}, simulated on {plural(nodes, 'node')} of {plural(cores, 'core')}",
            name_of=lambda index: Name(index, job.tasks[index - 1].name),
            order=job.kinds[0].order,
            distribution=job.kinds[0].distribution,
            batch=job.kinds[0].batch,
            max_running=job.kinds[0].max_running,
            is_reorderable=not any(task.parents for task in job.tasks),
            steals=sum(each.steals for each in counters),
            backoffs=sum(each.backoffs for each in counters),
        )
        balance = Balance(attempts, dict.fromkeys(run.fabric.hosts, cores))
        save(html, Report(facts, balance).page())


def replay(job: TimedJob, session: Session, *, as_json: bool) -> int:
    """Returns the exit status."""
    began = 0.0

    def before_commit(upload: Upload) -> None:
        nonlocal began
        session.attend(upload.job)
        began = time.perf_counter()

    kinds = _kinds(job)
    submitted = submit(session, kinds[0].spec, job.chunks(), before_commit, kinds)
    cores = sum(capacity[CORES] for capacity in capacities_of(session))
    with outliving(session, submitted) as reader:
        with owning(session, reader):
            summary = Watcher(session, reader, quiet=as_json).watch("nothing")
        makespan_s = time.perf_counter() - began
        if summary.succeeded == summary.total:
            _show(job, cores, makespan_s, {"job": reader.id}, as_json=as_json)
        blobs = session.directory.output(reader.id)
        return conclude(reader, summary, blobs, makespan_s, quiet=as_json)


def _kinds(job: TimedJob) -> Sequence[Kind]:
    firsts = {task.kind: task.name for task in reversed(job.tasks)}
    return [
        Kind(replace(spec, name="replay", environment=dict(os.environb)), firsts[kind])
        for kind, spec in enumerate(job.kinds)
    ]


def _show(
    job: TimedJob, cores: int, makespan_s: float, more: dict[str, int], *, as_json: bool
) -> None:
    efficiency = job.work_s / cores / makespan_s
    if as_json:
        figures = {
            "tasks": len(job.tasks),
            "makespan_s": makespan_s,
            "efficiency": efficiency,
            "critical_path_s": job.critical_path_s,
            "work_per_core_s": job.work_s / cores,
        }
        show([more | figures], (), as_json=True)
        return
    line(f"tasks           {len(job.tasks):,}")
    line(f"makespan        {measured(makespan_s)}")
    line(f"efficiency      {efficiency:.1%} of {plural(cores, 'core')}")
    line(f"critical path   {measured(job.critical_path_s)}")
    line(f"work per core   {measured(job.work_s / cores)}")
