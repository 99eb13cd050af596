"""Gathers the facts of `matrix report` from a job's results."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import get_args

from matrix.cli.render.failure_lines import telling_lines
from matrix.cli.render.summary import cause, ran_on
from matrix.cli.render.terminal import Row
from matrix.client.query.campaign import Campaign
from matrix.client.query.reader import STATES, JobReader, TaskRecord, current_offsets
from matrix.client.query.rows import command_of
from matrix.client.query.walltime import script_of
from matrix.formats.places import Place
from matrix.formats.wording import duration, listed, plural
from matrix.model.job import CHUNK_TASKS, JobSpec
from matrix.model.policies import Holding
from matrix.model.records import ChunkState, Result
from matrix.model.states import State, StateCode
from matrix.report.attempts import TimedAttempt
from matrix.report.balance import Balance
from matrix.report.facts import CoreHours, Facts, FailureGroup, TaskName
from matrix.report.job import JobReport
from matrix.report.kinds import ByKind
from matrix.report.memory import MemoryUse


def job_report(
    reader: JobReader, output_dir: Path, status: Row, holdings: list[Holding]
) -> JobReport:
    """The first release timed tasks by wall clocks. If one was set back, it takes a second pass."""
    builder = _ReportBuilder(reader, output_dir)
    report = builder.report(status, holdings)
    if builder.set_back_s:
        return _ReportBuilder(reader, output_dir, builder.set_back_s).report(status, holdings)
    return report


class _ReportBuilder:
    """Builds a job's report in one pass over its results.

    A task is identified by its position, so inputs are read only for the tasks that are shown, for
    those whose memory is of interest, and for the names of functions.
    """

    def __init__(self, reader: JobReader, output_dir: Path, set_back_s: float = 0.0) -> None:
        self.set_back_s = set_back_s
        """The most by which an attempt ended before it started."""
        self._reader = reader
        self._output_dir = output_dir
        self._state = lru_cache(maxsize=1)(reader.state)
        self._steals = self._backoffs = self._inherited = self._repeated = 0
        self._untimed = self._moved = self._moved_bytes = 0
        self._campaign = Campaign(reader)
        self._core_s = 0.0
        self._memory = MemoryUse()
        self._by_kind = ByKind()
        self._stored_spec = cache(lambda one: reader.spec(reader.job.overrides.variant(one).base))
        self._causes: Counter[str] = Counter()
        self._examples: dict[str, TaskRecord] = {}
        self._places: defaultdict[str, Counter[Place]] = defaultdict(Counter)

    def report(self, status: Row, holdings: list[Holding]) -> JobReport:
        job, spec = self._reader.job, self._reader.job.spec
        balance = Balance(self._attempts(), *self._campaign.nodes())
        states = {state: n for state in get_args(State) if isinstance(n := status[state], int)}
        unfinished = states["waiting"] + states["ready"] + states["running"]
        notes = {
            f"{plural(unfinished, 'task')} that had not ended": unfinished,
            f"{plural(self._inherited, 'task')} done before --resume": self._inherited,
            plural(self._repeated, "earlier attempt"): self._repeated,
            f"{plural(self._untimed, 'task')} during which a clock was set back": self._untimed,
        }
        omitted = "; ".join(note for note, count in notes.items() if count)
        remarks = [f"The times leave out {omitted}."] if omitted else []
        if earlier := job.lineage.campaign:
            remarks.append(
                f"This covers the whole campaign: job {job.id}, and what it inherited from "
                f"{listed(earlier)}. The job time leaves out the "
                f"{duration(self._campaign.gaps_s)} between them."
            )
        if job.run and job.run.number > 1:
            remarks.append(
                f"This covers {job.run.number} runs of {script_of(job.run)}, and the job time "
                "includes the time between them."
            )
        if self._moved:
            remarks.append(
                f"The job time is a guess: {plural(self._moved, 'task')} seemed to precede the "
                f"job, and the report moved them {duration(self.set_back_s)} later."
            )
        is_stepwise = job.has_parents or job.generation or earlier or job.open_in_epoch is not None
        facts = Facts(
            title=f"Job {job.id}" + (f": {spec.name}" if spec.name else ""),
            name_of=self._name_of,
            states=states,
            order=spec.order,
            distribution=spec.distribution,
            batch=spec.batch,
            max_running=job.max_running,
            is_reorderable=not (is_stepwise or unfinished or states["cancelled"] or self._untimed),
            steals=self._steals,
            backoffs=self._backoffs,
            moved_bytes=self._moved_bytes,
            failures=[self._failure(why, count) for why, count in self._causes.most_common()],
            core_hours=self._core_hours(holdings, is_finished=not unfinished),
            memory=self._memory,
            kinds=self._by_kind.figures(),
            notes=remarks,
        )
        return JobReport(facts, balance)

    def _core_hours(self, holdings: list[Holding], *, is_finished: bool) -> CoreHours | None:
        ours = self._campaign.holdings(holdings, is_finished=is_finished)
        held_s = sum(one.cores * (one.ended - one.began) for one in ours)
        allocations = len({one.allocation for one in ours})
        return CoreHours(allocations, held_s / 3600, self._core_s / 3600) if held_s > 0 else None

    def _attempts(self) -> Iterator[TimedAttempt]:
        reader = self._reader
        for chunk, state, results in reader.read_chunks():
            covered = list(filter(self._campaign.covers, results))
            self._steals += sum(result.steals for result in covered)
            self._backoffs += sum(result.backoffs for result in covered)
            self._moved_bytes += sum(result.moved_bytes for result in covered)
            last = {result.offset: result for result in results}
            for offset in current_offsets(state):
                code, result = state.codes[offset], last.get(offset)
                if STATES[code] == "failed":
                    task = reader.task(chunk, offset, state, result)
                    self._causes[why := cause(task)] += 1
                    self._examples.setdefault(why, task)
                    self._places[why].update(ran_on(task))
                if result is None or result.code != code or not result.nodes:
                    continue
                if not self._campaign.covers(result):
                    self._inherited += 1
                    continue
                self._repeated += result.attempts - 1
                self._add_memory(chunk, result)
                if (times := self._times(result)) is None:
                    continue
                seconds, has_failed = times[1] - times[0], code == StateCode.FAILED
                self._core_s += result.cpus * seconds
                kind, rss = self._kind(chunk, offset, state), result.outcome.max_rss_bytes
                self._by_kind.add(kind, seconds, result.cpus, rss or 0, has_failed=has_failed)
                position, widths = chunk * CHUNK_TASKS + offset, result.widths or (result.cpus,)
                yield TimedAttempt(position, result.nodes, widths, *times, has_failed, result.hosts)

    def _kind(self, chunk: int, offset: int, state: ChunkState) -> str | None:
        """The given one, or else a function's name. Commands are not parsed for theirs."""
        spec: JobSpec = self._stored_spec(state.spec_id_at(offset))
        if spec.kind or not spec.python or state.is_lost:
            return spec.kind
        return os.fsdecode(self._reader.inputs(chunk).chunk.values(offset, 0)[0]) + "()"

    def _add_memory(self, chunk: int, result: Result) -> None:
        outcome = result.outcome
        if outcome.max_rss_bytes or self._reader.job.spec.demand.memory_bytes:
            demand = self._reader.task_of(chunk, result).spec.demand
            self._memory.add(
                chunk * CHUNK_TASKS + result.offset,
                outcome.max_rss_bytes,
                demand.memory_bytes,
                was_killed=outcome.reason == "memory",
                is_auto=demand.is_memory_auto,
            )

    def _times(self, result: Result) -> tuple[float, float] | None:
        outcome = result.outcome
        started, ended = outcome.started, outcome.ended
        if outcome.seconds is None:
            self._untimed += 1
            self.set_back_s = max(self.set_back_s, started - ended)
            return None
        if self.set_back_s and started < self._reader.job.submitted and not result.origin:
            self._moved += 1
            started, ended = started + self.set_back_s, ended + self.set_back_s
        return self._campaign.place(result, started, ended)

    def _name_of(self, position: int) -> TaskName:
        chunk, offset = divmod(position, CHUNK_TASKS)
        return _name(self._reader.task(chunk, offset, self._state(chunk), None))

    def _failure(self, why: str, count: int) -> FailureGroup:
        task = self._examples[why]
        said = "".join(telling_lines(self._output_dir, task, 1))
        places = [place for place, _ in self._places[why].most_common()]
        return FailureGroup(why, count, _name(task), said, places)


def _name(task: TaskRecord) -> TaskName:
    command = os.fsdecode(command_of(task) or b"?")
    is_named = task.name and task.name not in command
    return TaskName(task.index, f"{task.name}: {command}" if is_named else command)
