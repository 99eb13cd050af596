"""`python -m bench.prediction FILE...`: each task of a WfFormat file, from those before it."""

import json
import sys
from statistics import fmean

from matrix.formats.wfformat import RecordedTask, read_wfformat
from matrix.model.errors import InputError
from matrix.planning.prediction import SIZE, Predictor, Sample


def score(tasks: list[RecordedTask]) -> dict[str, float | None]:
    """The first task of a kind has no past, so neither the predictor nor the mean is charged."""
    predictors: dict[str, Predictor] = {}
    totals: dict[str, tuple[float, int]] = {}
    error_s = baseline_s = 0.0
    in_time, in_memory = [], []
    for task in tasks:
        features = {SIZE: float(task.input_bytes)}
        sample = Sample(task.seconds, features, None, task.cores, memory_bytes=task.memory_bytes)
        total_s, count = totals.get(task.kind, (0.0, 0))
        totals[task.kind] = total_s + task.seconds, count + 1
        if not count:
            predictors[task.kind] = Predictor([sample], [SIZE])
            continue
        predictor = predictors[task.kind]
        guess = predictor.seconds(features, cpus=task.cores)
        error_s += abs(guess.value - task.seconds)
        baseline_s += abs(total_s / count - task.seconds)
        in_time.append(task.seconds <= guess.upper)
        if task.memory_bytes is not None and (memory := predictor.memory(features)):
            in_memory.append(task.memory_bytes <= memory.upper)
        predictor.add(sample)
    return {
        "predicted": len(in_time),
        "error_ratio": round(error_s / baseline_s, 4) if baseline_s else None,
        "within_time_bound": round(fmean(in_time), 3) if in_time else None,
        "within_memory_bound": round(fmean(in_memory), 3) if in_memory else None,
    }


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    try:
        for path in sys.argv[1:]:
            print(json.dumps({"file": path, **score(read_wfformat(path))}), flush=True)
    except InputError as error:
        sys.exit(str(error))
