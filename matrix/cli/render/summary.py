"""The summary that is printed when a job ends: its counts, and the causes of its failures."""

import signal
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from matrix.cli.render.caveats import mention_caveats
from matrix.cli.render.failure_lines import file_of, telling_lines
from matrix.cli.render.pending_reasons import PendingReasons, label
from matrix.cli.render.terminal import say
from matrix.client.query.output import unwritten_output
from matrix.client.query.reader import STATES, JobReader, TaskRecord
from matrix.client.query.rows import command_of
from matrix.client.query.walltime import script_of
from matrix.formats.invisible import hint_for
from matrix.formats.places import Place, by_number, places_of, spelled
from matrix.formats.wording import duration, plural, printable
from matrix.model.outcome import Reason
from matrix.model.records import Job, Summary
from matrix.model.states import StateCode

FAILURES_SHOWN = 10
HOSTS_SHOWN = 5
LINES_SHOWN = 3
_LIMITS = {"memory": "--mem", "timeout": "--timeout"}
_BROKEN_PIPE = 128 + signal.SIGPIPE


def can_resume() -> bool:
    """Whether this command's jobs can be resumed. `bench` and `replay` have no --resume."""
    return click.get_current_context().find_root().invoked_subcommand not in ("bench", "replay")


def cause(task: TaskRecord) -> str:
    code = (task.result.outcome.exit_code if task.result else None) or 0
    match task.reason:
        case "signal" if code - 128 in list(signal.Signals):
            return f"killed by {signal.Signals(code - 128).name}"
        case "timeout" if task.spec.timeout_s is None:
            return "outlasted a whole allocation: it needs a longer --time, or --restartable"
        case "timeout":
            return f"timed out after {duration(task.spec.timeout_s or 0)}"
        case "memory" if task.spec.demand.is_memory_auto:
            return "needs more memory than a whole node had for it"
        case "memory":
            return "used more memory than its --mem"
        case "launch":
            return "could not be started"
        case "node-lost" if task.values is None:
            return "lost with every copy of its record"
        case "node-lost":
            return "its node or launcher died under it, repeatedly"
        case "exit" if task.spec.python and task.result and task.result.outcome.value is not None:
            return "raised an exception"
        case "output" if task.result and unwritten_output(task.result.outcome):
            return "exited with 0, but did not write an output"
        case "output":
            return "ran to its end, but its output could not be kept"
        case "unplaceable":
            return "no longer fits the cluster, nor any policy's allocations"
    return f"exit status {code}"


def ran_on(task: TaskRecord) -> list[Place]:
    return places_of(task.result.nodes, task.result.hosts) if task.result else []


def print_summary(
    reader: JobReader, summary: Summary, output_dir: Path, seconds: float | None, *, quiet: bool
) -> int:
    """Prints the summary of a finished job, and returns the command's exit status."""
    took = "" if seconds is None else f" in {duration(seconds)}"
    if summary.has_succeeded:
        if not quiet:
            say(f"job {reader.id}: {plural(summary.total, 'task')} succeeded{took}")
        mention_caveats(reader)
        _mention_excluded(reader)
        return 0
    counts = {
        "succeeded": summary.succeeded,
        "failed": summary.failed,
        "cancelled": summary.cancelled,
        "skipped": summary.skipped,
    }
    by_state = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    failures, reasons = _failures(reader, output_dir)
    lines = [f"job {reader.id}: {by_state}{took}", *failures]
    spec = reader.job.spec
    if spec.max_fails and summary.cancelled and summary.failed >= spec.max_fails:
        lines.append(f"The rest were cancelled by --max-fails {spec.max_fails}.")
    if summary.cancelled and (latest := reader.related(reader.id)) and latest.job.superseded:
        lines.append("A later job has taken its tasks over, with --resume.")
    if summary.skipped and (reason := PendingReasons(reader).of_every_task(StateCode.SKIPPED)):
        lines.append(f"It was skipped because {reason}.")
    elif summary.skipped:
        lines.append(f"`matrix explain {reader.id}` says what tasks were skipped for.")
    if summary.failed and reader.job.run is not None:
        lines.append(f"`matrix explain {reader.id} INDEX` has a function's traceback.")
    if summary.failed and spec.stderr == "keep":
        lines.append(f"`matrix logs {reader.id} INDEX --stderr` has the rest.")
    if summary.failed and can_resume():
        lines += _how_to_repeat(reader.job, reasons)
    say("\n".join(lines))
    mention_caveats(reader)
    _mention_excluded(reader, " Run those tasks again.")
    return 1


def _how_to_repeat(job: Job, reasons: set[Reason | None]) -> Iterator[str]:
    retry = f"`matrix retry {job.id}` on a running cluster"
    if job.eligibility.is_queued:
        retry = f"`matrix retry --queue {job.id}`"
    limits = " and ".join(option for reason, option in _LIMITS.items() if reason in reasons)
    if job.run is not None:
        yield f"To repeat them, run {printable(script_of(job.run))} again, or use {retry}."
        if limits:
            yield f"`matrix retry` takes a larger {limits}."
    elif job.open_in_epoch is None:
        yield f"To run them again, use --resume, or {retry}."
        if limits:
            yield f"Both take a larger {limits}."


def _mention_excluded(reader: JobReader, advice: str = "") -> None:
    """Reads the job's record again, because nodes are excluded while the job runs."""
    if (latest := reader.related(reader.id)) and (nodes := latest.job.excluded_nodes):
        where = printable(spelled(places_of(nodes, latest.job.excluded_hosts)))
        say(
            f"{plural(len(nodes), 'node')} set aside for job {reader.id}: {where}. Its "
            f"tasks failed there at once, and succeeded elsewhere.{advice}"
        )


def _failures(reader: JobReader, output_dir: Path) -> tuple[list[str], set[Reason | None]]:
    """Lines that describe them, and the reasons among them."""
    has_broken_pipe = False
    reasons: set[Reason | None] = set()
    lines: list[str] = []
    causes: Counter[str] = Counter()
    hosts: Counter[str] = Counter()
    places: set[Place] = set()
    for task in reader.tasks(reader.failed_chunks()):
        if STATES[task.code] != "failed":
            continue
        why, shell = cause(task), task.spec.command
        if why == f"exit status {_BROKEN_PIPE}" and shell.script and shell.pipefail:
            has_broken_pipe = True
        # The first failure of each cause is shown too, however many others came before it.
        if causes.total() < FAILURES_SHOWN or (why not in causes and len(causes) < FAILURES_SHOWN):
            tries = f" ({task.attempts} attempts)" if task.attempts > 1 else ""
            command = printable(command_of(task) or b"?", 160)
            lines.append(f"  {label(task)}: {why}{tries}: {command}")
            lines += (f"    | {line}" for line in telling_lines(output_dir, task, LINES_SHOWN))
            if task.result and task.reason != "launch" and (file := file_of(task, "stderr")):
                lines.append(f"    The rest is in {printable(file)}.")
            if task.values and (hint := hint_for(shell, task.values, task.spec.cwd)):
                lines.append(f"    {hint}")
        causes[why] += 1
        if not (task.reason == "memory" and task.spec.demand.is_memory_auto):
            reasons.add(task.reason)  # No larger --mem would help that one.
        places.update(its_places := ran_on(task))
        hosts.update(dict.fromkeys((host for _, host in its_places if host), 1))
    if causes.total() > FAILURES_SHOWN:
        grouped = "; ".join(f"{count:,} {why}" for why, count in causes.most_common(FAILURES_SHOWN))
        lines.append(f"In all: {grouped}. `matrix tasks {reader.id} --state failed` lists them.")
    if hosts:
        lines.append(f"Failures by host: {_by_host(hosts, places)}.")
    if has_broken_pipe:
        lines.append(
            "Status 141 is a broken pipe, as `| head` causes. If that is meant, add --no-pipefail."
        )
    return lines, reasons


def _by_host(failures: Counter[str], places: set[Place]) -> str:
    """Lists the hosts with the most failures, each with its nodes on which a task failed."""
    ordered = sorted(places, key=lambda place: by_number(place.node))
    counts = [
        f"{count:,} on {spelled(place for place in ordered if place.host == host)}"
        for host, count in failures.most_common(HOSTS_SHOWN)
    ]
    if rest := len(failures) - len(counts):
        counts.append(f"others on {plural(rest, 'more host')}")
    return printable("; ".join(counts))


def mention_held(job: Job) -> None:
    if job.overrides.is_held:
        say(f"job {job.id} is held: no task starts before `matrix release {job.id}`")
