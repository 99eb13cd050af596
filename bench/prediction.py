"""`python -m bench.prediction FILE...`: each task of a WfFormat file, from those before it.

With several files, each is also left out in turn, and scored with the tuning that suits the rest.
The plain choice beside it gets the fading that suits all the files best.
"""

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from statistics import fmean, median

from matrix.formats.wfformat import RecordedTask, read_wfformat
from matrix.model.errors import InputError
from matrix.planning.prediction import Predictor
from matrix.planning.regression import Linear, Proportion
from matrix.planning.sample import SIZE, Sample
from matrix.planning.series import RECENT, Tuning

FADINGS = (0.8, 0.95, 1)
TUNINGS = [
    Tuning(*one) for one in product(FADINGS, (4, 16, math.inf), (False, True), (False, True))
]

Workflow = Sequence[RecordedTask]
Method = Callable[[Sequence[Sample]], Iterator[float]]
"""Predicts the time of each run of a kind but the first, from the runs before it."""


def kinds_of(tasks: Workflow) -> list[list[Sample]]:
    kinds: dict[str, list[Sample]] = {}
    for task in tasks:
        features = {SIZE: float(task.input_bytes)}
        sample = Sample(task.seconds, features, None, task.cores, memory_bytes=task.memory_bytes)
        kinds.setdefault(task.kind, []).append(sample)
    return list(kinds.values())


def with_history(runs: Sequence[Sample], tuning: Tuning) -> Iterator[tuple[Predictor, Sample]]:
    predictor = Predictor(runs[:1], [SIZE], tuning=tuning)
    for run in runs[1:]:
        yield predictor, run
        predictor.add(run)


def by_matrix(tuning: Tuning, runs: Sequence[Sample]) -> Iterator[float]:
    for predictor, run in with_history(runs, tuning):
        yield predictor.seconds(run.features, cpus=run.cpus).value


def by_mean(runs: Sequence[Sample]) -> Iterator[float]:
    total_s = 0.0
    for count, run in enumerate(runs[:-1], 1):
        yield (total_s := total_s + run.seconds) / count


def by_plain_choice(fading: float, runs: Sequence[Sample]) -> Iterator[float]:
    """Whichever has had the least error: median, recent median, proportion or linear fit."""
    fits, errors = (Proportion(SIZE), Linear([SIZE])), [0.0] * 4
    times: list[float] = []
    for run in runs:
        if times:
            guesses = [median(times), median(times[-RECENT:]), *(f.at(run.features) for f in fits)]
            known = {at: guess for at, guess in enumerate(guesses) if guess is not None}
            yield known[min(known, key=errors.__getitem__)]
            misses = (abs(known.get(at, known[0]) - run.seconds) for at in range(len(errors)))
            errors = [fading * error + miss for error, miss in zip(errors, misses, strict=True)]
        times.append(run.seconds)
        for fit in fits:
            fit.add(run.features, run.seconds)


def error_ratio(tasks: Workflow, method: Method) -> float | None:
    """The first task of a kind has no past, so neither the method nor the mean is charged."""

    def error_s(one: Method) -> float:
        pairs = (pair for runs in kinds_of(tasks) for pair in zip(one(runs), runs[1:], strict=True))
        return sum(abs(guess - run.seconds) for guess, run in pairs)

    return error_s(method) / baseline_s if (baseline_s := error_s(by_mean)) else None


def score(tasks: Workflow) -> dict[str, float | None]:
    """The predictor as it is shipped."""
    in_time, in_memory = [], []
    for runs in kinds_of(tasks):
        for predictor, run in with_history(runs, Tuning()):
            in_time.append(run.seconds <= predictor.seconds(run.features, cpus=run.cpus).upper)
            memory = predictor.memory(run.features, cpus=run.cpus)
            if run.memory_bytes is not None and memory:
                in_memory.append(run.memory_bytes <= memory.upper)
    return {
        "predicted": len(in_time),
        "error_ratio": _rounded(error_ratio(tasks, partial(by_matrix, Tuning()))),
        "within_time_bound": round(fmean(in_time), 3) if in_time else None,
        "within_memory_bound": round(fmean(in_memory), 3) if in_memory else None,
    }


def left_out(ratios: Sequence[Sequence[float | None]]) -> list[float | None]:
    """Each workflow's ratio under the candidate that is best on the others.

    `ratios` is by candidate, and then by workflow.
    """
    return [
        min(ratios, key=lambda row: _total([*row[:at], *row[at + 1 :]]))[at]
        for at in range(len(ratios[0]))
    ]


def rows(paths: Sequence[str]) -> Iterator[dict[str, object]]:
    workflows = [read_wfformat(path) for path in paths]
    scores = [score(tasks) for tasks in workflows]
    ours = [[error_ratio(w, partial(by_matrix, one)) for w in workflows] for one in TUNINGS]
    plain = [[error_ratio(w, partial(by_plain_choice, one)) for w in workflows] for one in FADINGS]
    crossed = {"left_out_error_ratio": left_out(ours), "plain_error_ratio": min(plain, key=_total)}
    for at, path in enumerate(paths):
        more = {name: _rounded(some[at]) for name, some in crossed.items() if len(paths) > 1}
        yield {"file": path, **scores[at], **more}
    if len(paths) > 1:
        columns = {"error_ratio": [one["error_ratio"] for one in scores], **crossed}
        means = {name: _mean(some) for name, some in columns.items()}
        best = min(TUNINGS, key=lambda one: _total(ours[TUNINGS.index(one)]))
        print(f"means: {json.dumps(means)}\nbest on all files: {best}", file=sys.stderr)


def _total(ratios: Sequence[float | None]) -> float:
    return sum(filter(None, ratios))


def _mean(ratios: Sequence[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return round(fmean(known), 4) if known else None


def _rounded(ratio: float | None) -> float | None:
    return ratio and round(ratio, 4)


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    try:
        for row in rows(sys.argv[1:]):
            print(json.dumps(row), flush=True)
    except InputError as error:
        sys.exit(str(error))
