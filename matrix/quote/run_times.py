"""What history says of the tasks to be quoted, and run times that they might have."""

import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from random import Random
from statistics import fmean, median_low, pvariance
from typing import NamedTuple

from matrix.client.history.features import KindNamer
from matrix.client.history.lookup import HistoryLookup, MeasuredTask, predictor_of
from matrix.client.history.samples import History, KindHistory
from matrix.client.submit.estimates import SAMPLED_ENTRIES
from matrix.client.submit.start_order import OrderingOptions
from matrix.formats.wording import first_few, printable
from matrix.model.errors import InputError
from matrix.planning.prediction import Curve, Predictor, Sample
from matrix.quote.errors import DOUBT, ErrorDistribution, RunError, log_spread
from matrix.quote.tasks import ListedTasks

CHANGE, CHANGE_SIGMAS = 1.2, 3
"""An older job's runs are left out if they differ so much, and so surely, from the newest's."""
FEWEST_NEWER, FEWEST_OLDER = 3, 5
"""Fewer runs than these cannot show a change. Small jobs are compared together."""
GUESSED = 0.1
"""The share of a workflow's tasks that may have no history."""
TILT, TILT_PER_SPREAD = 0.2, 0.6
"""The standard deviation of the power by which the largest tasks outgrow their predictions.

It is less for a kind whose errors have little spread.
"""
SERIAL_DOUBT = 1.5
"""The standard deviation of the log odds of a serial share that has not been measured."""
_SERIAL = Curve().serial
_TINY_S = 1e-3
_ALIKE = (RunError(0.95, 1), RunError(1.0, 1), RunError(1.05, 1))
"""How a task is taken to differ from its own last run, until history has tasks that ran twice."""


class KnownTask(NamedTuple):
    kind: bytes
    measured: MeasuredTask


def look_up(
    ordering: OrderingOptions, tasks: ListedTasks, history: History | None
) -> list[KnownTask]:
    entries = math.inf if ordering.order in ("size", "longest") else SAMPLED_ENTRIES
    lookup = HistoryLookup(
        ordering.specs, ordering.features, history, is_thorough=True, entries=entries
    )
    measured = (one for chunk in tasks.chunks for one in lookup.measure(chunk, len(chunk)))
    return [KnownTask(*one) for one in zip(_kinds(ordering, tasks), measured, strict=True)]


def _kinds(ordering: OrderingOptions, tasks: ListedTasks) -> list[bytes]:
    namers = [KindNamer(spec) for spec in ordering.specs]
    return [
        namers[chunk.spec_id_at(at)].of(*task)
        for chunk in tasks.chunks
        for at, task in enumerate(chunk.tasks())
    ]


def refuse_small_sample(
    ordering: OrderingOptions, tasks: ListedTasks, sample: ListedTasks, history: History
) -> None:
    """Each kind that waits for no other task needs a run, in history or in the sample."""
    kinds, sampled = _kinds(ordering, tasks), set(_kinds(ordering, sample))
    first = dict.fromkeys(kind for at, kind in enumerate(kinds) if not tasks.parents[at])
    if missed := [one for one in first if one not in sampled and not history.recall(one).samples]:
        raise _no_run(missed, f"The sample has none either: try --sample {len(set(kinds))} or more")


def refuse_to_guess(known: Sequence[KnownTask], tasks: ListedTasks, *, has_sample: bool) -> None:
    """A workflow's last steps may be beyond any sample, so those may be guessed."""
    unknown = [place for place, task in enumerate(known) if task.measured.predictor is None]
    are_last = len(unknown) <= GUESSED * len(known) and all(tasks.parents[one] for one in unknown)
    if len(unknown) == len(known) or not (are_last or (has_sample and any(tasks.parents))):
        count = max(3, min(100, len(known) // 10), len({task.kind for task in known}))
        advice = f"Add --sample {min(len(known), count)} to run some first"
        kinds = [*dict.fromkeys(known[place].kind for place in unknown)]
        raise _no_run(kinds, "Try --resume with a larger --sample" if has_sample else advice)


def _no_run(kinds: Sequence[bytes], advice: str) -> InputError:
    names = first_few([f"`{printable(kind, 60)}`" for kind in kinds])
    alike = "Lines that run different programs are different kinds; --kind NAME makes them one. "
    return InputError(
        f"history has no run of {names}, and a quote does not guess.\n{advice}. "
        f"{alike * (len(kinds) > 1)}"
        "If such tasks have run under another command or --dir, give their --kind or --dir."
    )


class KindBasis(NamedTuple):
    """What a quote knows of one kind."""

    kind: bytes
    places: list[int]
    """Its tasks."""
    runs: list[Sample]
    """Empty if it has no history."""
    jobs: list[int]
    method: str
    """By which most of its tasks are predicted."""
    curve: Curve
    usual_cpus: int = 1
    """The cores that most of its runs had."""

    def time(self, cpus: int, serial: float) -> float:
        """As `Curve.time`. `serial` stands in for a share that runs have not shown."""
        if self.curve.is_measured:
            return self.curve.time(cpus)
        guess, usual = Curve(serial), self.usual_cpus
        return self.curve.time(usual) * guess.time(cpus) / guess.time(usual)


class Draw(NamedTuple):
    """One way that the job could turn out."""

    work: Sequence[float]
    """Each task's run time on one core."""
    serial: float
    """For kinds whose speedup has not been measured."""


class _ErrorGroup(NamedTuple):
    places: list[int]
    errors: ErrorDistribution


class RunTimes:
    """Some task must have a predictor."""

    def __init__(self, tasks: Sequence[KnownTask], history: History) -> None:
        self.tasks = tasks
        self.kinds: list[KindBasis] = []
        self._predicted = [0.0] * len(tasks)
        self._groups: list[_ErrorGroup] = []
        self._large: list[tuple[int, float]] = []
        """Places whose predictions are above most runs', with the doubt in the log of each."""
        by_kind: dict[bytes, list[int]] = {}
        for place, task in enumerate(tasks):
            by_kind.setdefault(task.kind, []).append(place)
        for kind, places in by_kind.items():
            if predictor := tasks[places[0]].measured.predictor:
                self._add(kind, places, predictor, history.recall(kind))
            else:
                self.kinds.append(KindBasis(kind, places, [], [], "", Curve()))
        self._guess([place for one in self.kinds if not one.runs for place in one.places])

    def draw(self, random: Random) -> Draw:
        work = array("d", self._predicted)
        for places, errors in self._groups:
            for place, error in zip(places, errors.draw(len(places), random), strict=True):
                work[place] *= error
        tilt = random.gauss(0, 1)
        for place, doubt in self._large:
            work[place] *= math.exp(tilt * doubt)
        odds = random.lognormvariate(math.log(_SERIAL / (1 - _SERIAL)), SERIAL_DOUBT)
        return Draw(work, odds / (1 + odds))

    def _add(self, kind: bytes, places: list[int], predictor: Predictor, past: KindHistory) -> None:
        current = _current(past, predictor)
        runs, jobs = current.samples, current.jobs
        if len(runs) < len(past.samples):
            names = {name for place in places for name in self.tasks[place].measured.features}
            predictor = predictor_of(current, [*names])
        have_run, methods = {run.task for run in runs} - {None}, Counter[str]()
        repeated: list[int] = []
        new: list[int] = []
        for place in places:
            task = self.tasks[place].measured
            found = predictor.seconds(task.features)
            own = (
                predictor.seconds(task.features, task.likeness)
                if task.likeness in have_run
                else found
            )
            (new if own.method == found.method else repeated).append(place)
            self._predicted[place] = max(own.value, _TINY_S)
            methods[own.method] += 1
        method, usual = methods.most_common(1)[0][0], median_low(run.cpus for run in runs)
        self.kinds.append(KindBasis(kind, places, runs, jobs, method, predictor.curve, usual))
        if repeated:
            errors = list(_repeat_errors(runs, predictor.curve)) or _ALIKE
            self._groups.append(_ErrorGroup(repeated, ErrorDistribution(errors, DOUBT / len(runs))))
        if new:
            # A run whose own task is in the job cannot also stand for the job's other tasks.
            own_runs = {self.tasks[place].measured.likeness for place in repeated}
            overlap = min(0.99, sum(run.weight for run in runs) / len(places))
            weights = (run.weight - overlap * (run.task in own_runs) for run in runs)
            errors = [_error(*one, predictor) for one in zip(runs, weights, strict=True)]
            self._groups.append(_ErrorGroup(new, ErrorDistribution(errors)))
            self._doubt_large(new, [predictor.seconds(run.features).value for run in runs], errors)

    def _doubt_large(self, places: list[int], seen: list[float], errors: list[RunError]) -> None:
        high_s = max(sorted(seen)[len(seen) * 3 // 4], _TINY_S)
        tilt = min(TILT, TILT_PER_SPREAD * log_spread(errors) + 1 / len(seen))
        times = ((place, self._predicted[place] / high_s) for place in places)
        self._large += ((place, tilt * math.log(one)) for place, one in times if one > 1)

    def _guess(self, places: list[int]) -> None:
        """Tasks with no history are taken to be like the runs of the other kinds."""
        if not places:
            return
        errors = [
            RunError(run.seconds / kind.curve.time(run.cpus), run.weight)
            for kind in self.kinds
            for run in kind.runs
        ]
        self._groups.append(_ErrorGroup(places, ErrorDistribution(errors, DOUBT)))
        for place in places:
            self._predicted[place] = 1.0


def _error(run: Sample, weight: float, predictor: Predictor) -> RunError:
    predicted = max(predictor.seconds(run.features, None, run.cpus).value, _TINY_S)
    return RunError(run.seconds / predicted, weight * predicted)


def _repeat_errors(runs: Sequence[Sample], curve: Curve) -> Iterator[RunError]:
    last: dict[int | None, float] = {}
    for run in runs:
        work = run.seconds / curve.time(run.cpus)
        if run.task is not None and run.task in last:
            yield RunError(work / last[run.task], last[run.task])
        last[run.task] = work


def _current(past: KindHistory, predictor: Predictor) -> KindHistory:
    """The runs since the program last changed its speed."""
    logs = [math.log(_error(run, 1, predictor).ratio) for run in past.samples]
    starts = list(accumulate(past.counts, initial=0))
    kept = len(past.counts)
    for job in reversed(range(kept)):
        older, newer = logs[starts[job] : starts[kept]], logs[starts[kept] :]
        if len(newer) >= FEWEST_NEWER:
            if len(older) < FEWEST_OLDER:
                continue
            if _differ(older, newer):
                samples = past.samples[starts[kept] :]
                return past._replace(
                    samples=samples, jobs=past.jobs[kept:], counts=past.counts[kept:]
                )
        kept = job
    return past


def _differ(older: Sequence[float], newer: Sequence[float]) -> bool:
    squares = sum(len(side) * pvariance(side) for side in (older, newer))
    freedom = len(older) + len(newer) - 2
    noise = math.sqrt(squares / freedom * (1 / len(older) + 1 / len(newer)))
    sigmas = CHANGE_SIGMAS * (1 + 6 / freedom)  # About Student's t: few runs show little noise.
    return abs(fmean(older) - fmean(newer)) > max(math.log(CHANGE), sigmas * noise)
