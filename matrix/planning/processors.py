"""How a kind of task's run time depends on where it runs: its cores, CPU model and host."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from matrix.planning.sample import Sample
from matrix.planning.scaling import Observation, Speedup, fit_speedup
from matrix.planning.speeds import LocatedRun, fit_model_speeds, fit_speeds

_TELLING_S = 1.0
"""A shorter run says less about the speedup, as more of it is the start of its processes."""


class Processor(NamedTuple):
    """How a kind of task runs on one CPU model."""

    speedup: Speedup
    speed: float
    """On one core. The typical host's is 1."""
    slowest: float
    """The speed that bounds are for."""

    def time(self, cpus: int) -> float:
        """As a multiple of the time on one core of the typical host."""
        return self.speedup.curve.time(cpus) / self.speed

    def worst(self, cpus: int) -> float:
        return self.speedup.worst(cpus) / self.slowest


class Processors:
    def __init__(
        self, samples: Sequence[Sample], names: Sequence[str], present: Mapping[str, str]
    ) -> None:
        """`present` has the CPU model of each host that may run the tasks, if those are known."""
        self._names = names
        self.typical = Processor(self._fit_speedup(samples), 1, 1)
        self.models: dict[str, Processor] = {}
        """Each CPU model that has enough runs, if there are two such."""
        self._fit_models(samples)
        self.speeds = self.fit_speeds(samples, lambda sample: sample.host)
        """The speed of each host that has enough runs. The typical host's is 1."""
        self._set_slowest(samples, present)
        self._present = self._among(present)

    def of(self, cpu_model: str | None) -> Processor:
        return self.models.get(cpu_model or "", self.typical)

    def worst(self, cpus: int) -> float:
        """As `Processor.worst`, for the slowest of the hosts that may run the tasks."""
        return max(one.worst(cpus) for one in self._present)

    def work_s(self, sample: Sample) -> float:
        """Returns the time that the run would have taken on one core of the typical host."""
        processor = self.of(sample.cpu_model)
        speed = self.speeds.get(sample.host or "", processor.speed)
        return sample.seconds * speed / processor.speedup.curve.time(sample.cpus)

    def fit_speeds(
        self, samples: Sequence[Sample], where: Callable[[Sample], str | None]
    ) -> dict[str, float]:
        """Returns each host's or node's speed: its model's, times what sets it apart from that."""
        runs = [self._located(one, where(one)) for one in samples]
        latest = {where(one): self.of(one.cpu_model).speed for one in samples}
        return {one: speed * latest[one] for one, speed in fit_speeds(runs, self._names).items()}

    def _located(self, sample: Sample, ran_on: str | None) -> LocatedRun:
        work_s = sample.seconds / self.of(sample.cpu_model).time(sample.cpus)
        return LocatedRun(work_s, sample.features, sample.task, ran_on)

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

    def _fit_models(self, samples: Sequence[Sample]) -> None:
        """A model without a measured curve of its own takes the common one."""
        if len(models := {sample.cpu_model for sample in samples} - {""}) < 2:
            return
        common = self.typical.speedup
        for model in models:
            own = self._fit_speedup([one for one in samples if one.cpu_model == model])
            is_better = own.curve.is_measured or not common.curve.is_measured
            self.models[model] = Processor(own if is_better else common, 1, 1)
        runs = [self._located(one, one.cpu_model or None) for one in samples]
        speeds = fit_model_speeds(runs, self._names)
        hosts = {(one.host, one.cpu_model) for one in samples if one.cpu_model in speeds}
        typical = median([speeds[model] for _, model in hosts] or [1])
        self.models = {
            model: self.models[model]._replace(speed=speed / typical)
            for model, speed in speeds.items()
        }

    def _set_slowest(self, samples: Sequence[Sample], present: Mapping[str, str]) -> None:
        """A host with no speed may be as slow as any of its model, or with none, as any at all."""
        seen = {(one.host, one.cpu_model) for one in samples if one.host in self.speeds}
        for model, processor in self.models.items():
            known = [self.speeds[host] for host, its in seen if host and its == model]
            unknown = min([processor.speed, *known])
            here = [self.speeds.get(host, unknown) for host, its in present.items() if its == model]
            slowest = min(processor.speed, *here or [unknown])
            self.models[model] = processor._replace(slowest=slowest)
        worst = min([1, *self.speeds.values(), *(one.speed for one in self.models.values())])
        self.typical = self.typical._replace(slowest=worst)

    def _among(self, present: Mapping[str, str]) -> list[Processor]:
        others = [host for host, model in present.items() if model not in self.models]
        if not present or any(host not in self.speeds for host in others):
            return [self.typical, *self.models.values()]
        slowest = min([1, *(self.speeds[host] for host in others)])
        return [
            *(self.models[model] for model in self.models.keys() & present.values()),
            *([self.typical._replace(slowest=slowest)] if others else []),
        ]
