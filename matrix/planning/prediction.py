"""What earlier runs of a kind of task say about the next: its run time, memory and speedup."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache
from statistics import median
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from matrix.model.estimate import Estimate, model_key
from matrix.planning.memory import SMALL_BYTES, Footprint, MemoryModel
from matrix.planning.regression import Features
from matrix.planning.scaling import Curve, Observation, Speedup, fit_speedup
from matrix.planning.series import Prediction, Series
from matrix.planning.speeds import PlacedRun, fit_model_speeds, fit_speeds

__all__ = ["SIZE", "Curve", "Predictor", "Processor", "Sample"]

SIZE = "input size"
"""The feature that every task may have. No `--feature` can be called that."""
_TELLING_S = 1.0
"""A shorter run says less about the speedup, as more of it is the start of its processes."""


class Sample(Struct, frozen=True, array_like=True, gc=False):
    """A successful run. These are stored: add fields at the end, with a default."""

    seconds: float
    features: dict[str, float] = {}
    task: int | None = None
    """The same for runs of the same command on the same input."""
    cpus: int = 1
    """Of all its ranks together."""
    node: str = ""
    """A node's name means another machine in each epoch, so no prediction uses it."""
    memory_bytes: int | None = None
    """For each rank."""
    host: str | None = None
    """None if the task ran on several hosts, or its host was not recorded."""
    cpu_model: str = ""
    ranks: int | None = None
    """None if they were not recorded."""
    weight: float = 1
    """How many of its job's runs it stands for. Long runs are kept more often than others."""


class Processor(NamedTuple):
    """How a kind of task runs on one CPU model."""

    speedup: Speedup
    speed: float
    """On one core. The typical host's is 1."""
    slowest: float
    """The speed that bounds are for."""


class Predictor:
    def __init__(
        self,
        samples: Sequence[Sample],
        names: Sequence[str],
        hosts: Collection[str] = (),
        cpu_models: Mapping[str, str] = {},
    ) -> None:
        """`samples` has at least one run, oldest first.

        `names` are the features that tasks will come with. `hosts` are where the tasks will run, if
        that is known, and `cpu_models` has their models.
        """
        self._names, self._samples = names, list(samples)
        self._typical = Processor(self._fit_speedup(samples), 1, 1)
        self.curve = self._typical.speedup.curve
        self.models: dict[str, Processor] = {}
        """Each CPU model that has enough runs, if there are two such."""
        self._fit_models()
        self.speeds = self.fit_speeds(samples, lambda sample: sample.host)
        """The speed of each host that has enough runs. The typical host's is 1."""
        self._present = self._fit_slowest({host: cpu_models.get(host, "") for host in hosts})
        self._seconds = Series(names)
        for sample in samples:
            self._add_time(sample)
        self._memories: dict[int, tuple[MemoryModel, float] | None] = {}
        self._factors = cache(self._factors_on)

    def add(self, sample: Sample) -> None:
        """Learns from one more run, but keeps the curves and the speeds."""
        self._samples.append(sample)
        self._add_time(sample)
        for ranks, known in list(self._memories.items()):
            if known and sample.ranks in (None, ranks):
                known[0].add(_memory_of(sample, ranks))
            else:
                del self._memories[ranks]

    def seconds(
        self, features: Features, task: Hashable = None, cpus: int = 1, cpu_model: str | None = None
    ) -> Prediction:
        """The run time on so many cores, of all ranks together.

        With no model, the value is for the typical host, and the bound for the slowest that may run
        the task.
        """
        return self._seconds.predict(features, task).times(*self._factors(cpus, cpu_model))

    def memory(
        self, features: Features, task: Hashable = None, cpus: int = 1, ranks: int = 1
    ) -> Prediction | None:
        """The peak of each rank that has so many cores."""
        found = self.footprint(features, task, ranks)
        return found and found.base._replace(value=found.value(cpus), upper=found.upper(cpus))

    def footprint(self, features: Features, task: Hashable, ranks: int = 1) -> Footprint | None:
        """None if no run had its memory recorded."""
        if ranks not in self._memories:
            self._memories[ranks] = self._fit_memory(ranks)
        known = self._memories[ranks]
        return known and known[0].predict(features, task, known[1])

    def estimate(self, features: Features, task: Hashable, cpus: int, ranks: int = 1) -> Estimate:
        """All that a node needs to know of a task with `cpus` cores for each rank."""
        work = self._seconds.predict(features, task)
        timed = self._timed(work, cpus, ranks, None)
        models = ("", *self.models) if self.models else ()
        by_model = {model_key(one): self._timed(work, cpus, ranks, one) for one in models}
        memory = self.footprint(features, task, ranks)
        return replace(
            timed,
            upper_bytes=memory and memory.upper(cpus),
            core_bytes=memory.upper_core_bytes if memory else 0,
            narrowest=memory.narrowest if memory else 1,
            mean_factor=work.mean / work.value if work.value else 1,
            by_model=by_model or None,
        )

    def fit_speeds(
        self, samples: Sequence[Sample], where: Callable[[Sample], str | None]
    ) -> dict[str, float]:
        """Returns each host's or node's speed: its model's, times what sets it apart from that."""
        runs = [
            PlacedRun(self._work_s(one) * self._on(one).speed, one.features, one.task, where(one))
            for one in samples
        ]
        latest = {where(sample): self._on(sample).speed for sample in samples}
        return {one: speed * latest[one] for one, speed in fit_speeds(runs, self._names).items()}

    def _timed(self, work: Prediction, cpus: int, ranks: int, model: str | None) -> Estimate:
        processor = self.models.get(model or "", self._typical)
        share, worst = (
            self._factors(cpus * ranks, None)
            if model is None
            else _factors(processor, [processor], cpus * ranks)
        )
        curve, error, seen_cpus, _ = processor.speedup
        return Estimate(
            cpus,
            work.value * share,
            work.upper * worst,
            serial=curve.serial,
            is_measured=curve.is_measured,
            seen_cpus=seen_cpus if seen_cpus != cpus and ranks == 1 else None,
            serial_error=error if curve.is_measured else 0,
        )

    def _factors_on(self, cpus: int, model: str | None) -> tuple[float, float]:
        if model is None or not self.models:
            return _factors(self._typical, self._present, cpus)
        if known := self.models.get(model):
            return _factors(known, [known], cpus)
        return _factors(self._typical, [self._typical, *self.models.values()], cpus)

    def _on(self, sample: Sample) -> Processor:
        return self.models.get(sample.cpu_model, self._typical)

    def _work_s(self, sample: Sample) -> float:
        """Returns the time that the run would have taken on one core of its host."""
        return sample.seconds / self._on(sample).speedup.curve.time(sample.cpus)

    def _add_time(self, sample: Sample) -> None:
        speed = self.speeds.get(sample.host or "", self._on(sample).speed)
        self._seconds.add(sample.features, self._work_s(sample) * speed, sample.task, sample.weight)

    def _fit_speedup(self, samples: Sequence[Sample]) -> Speedup:
        runs = [
            Observation(
                one.seconds,
                one.cpus,
                one.features,
                one.task,
                one.cpu_model,
                min(1, one.seconds / _TELLING_S),
            )
            for one in samples
        ]
        return fit_speedup(runs, self._names)

    def _fit_models(self) -> None:
        """A model without a measured curve of its own takes the common one."""
        samples = self._samples
        if len(models := {sample.cpu_model for sample in samples} - {""}) < 2:
            return
        for model in models:
            own = self._fit_speedup([one for one in samples if one.cpu_model == model])
            is_better = own.curve.is_measured or not self.curve.is_measured
            self.models[model] = Processor(own if is_better else self._typical.speedup, 1, 1)
        runs = [
            PlacedRun(self._work_s(one), one.features, one.task, one.cpu_model or None)
            for one in samples
        ]
        speeds = fit_model_speeds(runs, self._names)
        hosts = {(one.host, one.cpu_model) for one in samples if one.cpu_model in speeds}
        typical = median([speeds[model] for _, model in hosts] or [1])
        self.models = {
            model: self.models[model]._replace(speed=speed / typical)
            for model, speed in speeds.items()
        }

    def _fit_slowest(self, present: Mapping[str, str]) -> list[Processor]:
        """Sets the speeds that bounds are for. Returns the processors that may run the tasks.

        A host that history does not know may be as slow as any of its model, and one of an unknown
        model as slow as any at all. `present` has each host's model.
        """
        seen = {(one.host, one.cpu_model) for one in self._samples if one.host in self.speeds}
        worst = min([1, *self.speeds.values(), *(one.speed for one in self.models.values())])
        for model, processor in self.models.items():
            known = [self.speeds[host] for host, its in seen if host and its == model]
            unknown = min([processor.speed, *known])
            here = [self.speeds.get(host, unknown) for host, its in present.items() if its == model]
            slowest = min(processor.speed, *here or [unknown])
            self.models[model] = processor._replace(slowest=slowest)
        self._typical = self._typical._replace(slowest=worst)
        others = [host for host, model in present.items() if model not in self.models]
        if not present or any(host not in self.speeds for host in others):
            return [self._typical, *self.models.values()]
        slowest = min([1, *(self.speeds[host] for host in others)])
        return [
            *(self.models[model] for model in self.models.keys() & present.values()),
            *([self._typical._replace(slowest=slowest)] if others else []),
        ]

    def _fit_memory(self, ranks: int) -> tuple[MemoryModel, float] | None:
        """The model for tasks with so many ranks, and a factor for its predictions.

        More ranks than were seen may each need as much. Fewer may have to hold all that those did.
        """
        counts = {one.ranks or ranks for one in self._samples if one.memory_bytes is not None}
        if not counts:
            return None
        nearest = max((count for count in counts if count <= ranks), default=min(counts))
        runs = [_memory_of(one, ranks) for one in self._samples if (one.ranks or ranks) == nearest]
        return MemoryModel(runs, self._names), max(1, nearest / ranks)


def _factors(timed: Processor, bounding: Sequence[Processor], cpus: int) -> tuple[float, float]:
    """What turns the time on one typical core into the time on `cpus`, and into its bound."""
    worst = max(one.speedup.worst(cpus) / one.slowest for one in bounding)
    return timed.speedup.curve.time(cpus) / timed.speed, worst


def _memory_of(sample: Sample, ranks: int) -> Observation:
    cpus = max(1, sample.cpus // (sample.ranks or ranks))
    return Observation(sample.memory_bytes or SMALL_BYTES, cpus, sample.features, sample.task)
