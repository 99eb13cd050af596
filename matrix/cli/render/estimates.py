"""A task's run time and memory as history predicts them, for `matrix explain`."""

import math
from typing import NamedTuple, TypedDict

from matrix.cli.render.terminal import Row
from matrix.client.history.features import KindNamer, features_of
from matrix.client.history.lookup import predictor_of
from matrix.client.history.samples import History
from matrix.client.query.reader import JobReader, Table, TaskRecord
from matrix.formats.wording import duration, listed, plural, printable, size
from matrix.model.estimate import Estimate
from matrix.model.states import StateCode
from matrix.planning.memory import Footprint
from matrix.planning.prediction import Curve
from matrix.planning.processors import Processor

_HOSTS_SHOWN = 3
_WIDTHS_SHOWN = (1, 2, 4, 8, 16)


class ModelRow(TypedDict):
    speed: float
    serial_share: float | None


class TaskEstimate(NamedTuple):
    task: int
    kind: str
    cpus: int
    seconds: float
    upper_seconds: float
    memory_bytes: int | None
    upper_memory_bytes: int | None
    method: str
    features: dict[str, float]
    runs: int
    jobs: list[int]
    serial_share: float | None
    node_speeds: dict[str, float]
    """By node name, whatever the host. They appear only in --json, and no prediction uses them."""
    host_speeds: dict[str, float]
    cpu_models: dict[str, ModelRow]
    core_memory_bytes: int | None
    footprint: Footprint | None
    submitted: Estimate | None
    """The estimate that was made at submission, which is the one that the scheduler uses."""

    def row(self) -> Row:
        fields = self._asdict()
        fields["submitted_upper_seconds"] = self.submitted and self.submitted.upper_s
        del fields["submitted"], fields["footprint"]
        return fields

    def lines(self) -> list[str]:
        time = f"{duration(self.seconds)} on {plural(self.cpus, 'core')}"
        jobs = f"job{'s' * (len(self.jobs) > 1)} {listed(self.jobs)}"
        lines = [
            f"estimate for task {self.task}: {time}, at most {duration(self.upper_seconds)}",
            f"  from {plural(self.runs, 'run')} of `{printable(self.kind, 60)}` in {jobs}",
            f"  by {self.method}",
        ]
        if self.features:
            numbers = (f"{name} {value:,.15g}" for name, value in self.features.items())
            lines.append(f"  with {', '.join(numbers)}")
        if self.memory_bytes and self.upper_memory_bytes:
            memory, upper = size(self.memory_bytes), size(self.upper_memory_bytes)
            lines.append(f"  memory: {memory}, at most {upper}")
        if (footprint := self.footprint) and footprint.is_measured:
            widths = [cpus for cpus in _WIDTHS_SHOWN if cpus >= footprint.narrowest]
            sizes = (f"{size(round(footprint.value(n)))} on {n}" for n in widths or [self.cpus])
            lines.append(f"  memory by width: {', '.join(sizes)} cores")
        if self.serial_share is not None:
            lines.append(f"  speedup: {_speedups(self.serial_share)}")
        for name, model in sorted(self.cpu_models.items(), key=lambda pair: pair[1]["speed"]):
            serial = model["serial_share"]
            speedup = "" if serial is None else f", speedup {_speedups(serial)}"
            lines.append(f"  on {printable(name)}: speed {model['speed']:.2f}{speedup}")
        if slowest := sorted(self.host_speeds.items(), key=lambda pair: pair[1])[:_HOSTS_SHOWN]:
            speeds = ", ".join(f"{printable(host)} {speed:.2f}" for host, speed in slowest)
            lines.append(f"  host speed, slowest first: {speeds}")
        if self.submitted and self.submitted.upper_s:
            upper = duration(self.submitted.upper_s)
            lines.append(f"  scheduled as taking at most {upper}, as estimated at submission")
        return lines


def _speedups(serial: float) -> str:
    speedups = (f"{1 / Curve(serial).time(cpus):.1f} on {cpus}" for cpus in _WIDTHS_SHOWN[1:])
    return f"{', '.join(speedups)} cores ({serial:.0%} is serial)"


def _model_row(processor: Processor) -> ModelRow:
    curve = processor.speedup.curve
    return {"speed": processor.speed, "serial_share": curve.serial if curve.is_measured else None}


def estimate_task(table: Table, reader: JobReader, task: TaskRecord) -> TaskEstimate | None:
    """Predicts from all of history as it is now, which may include the task's own job."""
    if task.values is None:
        return None
    chunk, namer = reader.inputs(task.chunk)[0], KindNamer(task.spec)
    values = chunk.values(task.offset, task.index)
    kind = namer.of(task.index, values)
    past = History(table, may_write=False).recall(kind)
    if not past.samples:
        return None
    features = features_of(reader.spec, chunk).get(task.offset, {})
    likeness, samples = namer.likeness(task.index, values, features), past.samples
    own = [at for at, sample in enumerate(samples) if sample.task == likeness]
    if task.code == StateCode.SUCCEEDED and own and len(samples) > 1:
        del samples[own[-1]]  # Otherwise the task would be predicted from its own run.
    predictor = predictor_of(past._replace(samples=samples), list(features))
    submitted, demand = chunk.estimate(task.offset), task.spec.demand
    cpus = (submitted.cpus if submitted else demand.cpus) * (demand.ranks or 1)
    if task.result and demand.max_cpus:
        cpus = task.result.cpus
    ranks = demand.ranks or 1
    time = predictor.seconds(features, likeness, cpus)
    memory = predictor.memory(features, likeness, cpus // ranks, ranks)
    footprint = predictor.footprint(features, likeness, ranks)
    return TaskEstimate(
        task.index,
        kind.partition(b"\0")[0].decode(errors="backslashreplace"),
        cpus,
        time.value,
        time.upper,
        math.ceil(memory.value) if memory else None,
        math.ceil(memory.upper) if memory else None,
        time.method,
        features,
        len(samples),
        past.jobs,
        predictor.curve.serial if predictor.curve.is_measured else None,
        predictor.processors.fit_speeds(samples, lambda sample: sample.node),
        predictor.speeds,
        {name: _model_row(one) for name, one in predictor.processors.models.items()},
        math.ceil(footprint.core_bytes) if footprint and footprint.is_measured else None,
        footprint,
        submitted,
    )
