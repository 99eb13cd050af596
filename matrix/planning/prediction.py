"""What earlier runs of a kind of task say about the next: its run time, memory and speedup."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cache, partial

from msgspec.structs import replace

from matrix.model.estimate import UNMEASURED_BYTES, Estimate, model_key
from matrix.planning.memory import Footprint, MemoryModel
from matrix.planning.processors import Processors
from matrix.planning.regression import Features
from matrix.planning.sample import SIZE, Sample
from matrix.planning.scaling import Curve, Observation
from matrix.planning.series import RECENT, TUNING, Prediction, Series, Tuning

__all__ = ["SIZE", "Curve", "Predictor", "Sample"]


class Predictor:
    def __init__(
        self,
        samples: Sequence[Sample],
        names: Sequence[str],
        hosts: Collection[str] = (),
        cpu_models: Mapping[str, str] = {},
        recent: int = RECENT,
        tuning: Tuning = TUNING,
    ) -> None:
        """`samples` has at least one run, oldest first.

        `names` are the features that tasks will come with. `hosts` are where the tasks will run, if
        that is known, and `cpu_models` has their models. The last `recent` samples stand for the
        program as it is now.
        """
        self._names, self._samples = names, list(samples)
        present = {host: cpu_models.get(host, "") for host in hosts}
        self.processors = Processors(samples, names, present)
        self.curve, self.speeds = self.processors.typical.speedup.curve, self.processors.speeds
        self._new_series = partial(Series, names, max(RECENT, recent), tuning)
        self._seconds = self._new_series()
        for sample in samples:
            self._add_time(sample)
        self._memories: dict[int, tuple[MemoryModel, float] | None] = {}
        self._worst = cache(self.processors.worst)

    def add(self, sample: Sample) -> None:
        """Learns from one more run, but keeps the curves and the speeds."""
        self._samples.append(sample)
        self._add_time(sample)
        for ranks, known in list(self._memories.items()):
            if known and sample.ranks in (None, ranks):
                known[0].add(_memory_of(sample, ranks))
            else:
                del self._memories[ranks]

    def seconds(self, features: Features, task: Hashable = None, cpus: int = 1) -> Prediction:
        """The run time on so many cores, of all ranks together.

        The value is for the typical host, and the bound for the slowest that may run the task.
        """
        time = self.processors.typical.time(cpus)
        return self._seconds.predict(features, task).times(time, self._worst(cpus))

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
        models = ("", *self.processors.models) if self.processors.models else ()
        by_model = {model_key(one): self._timed(work, cpus, ranks, one) for one in models}
        memory = self.footprint(features, task, ranks)
        return replace(
            timed,
            upper_bytes=memory and memory.upper(cpus),
            core_bytes=memory.upper_core_bytes if memory else 0,
            narrowest=memory.narrowest if memory else 1,
            mean_factor=work.mean / work.value if work.value else 1,
            by_model=by_model or None,
            is_growth_feared=bool(memory and not memory.is_measured),
        )

    def _timed(self, work: Prediction, cpus: int, ranks: int, model: str | None) -> Estimate:
        """The empty model is the typical one. With None, the bound is for those present."""
        processor, cores = self.processors.of(model), cpus * ranks
        worst = self._worst(cores) if model is None else processor.worst(cores)
        curve, error, seen_cpus, _ = processor.speedup
        return Estimate(
            cpus,
            work.value * processor.time(cores),
            work.upper * worst,
            serial=curve.serial,
            is_measured=curve.is_measured,
            seen_cpus=seen_cpus if seen_cpus != cpus and ranks == 1 else None,
            serial_error=error if curve.is_measured else 0,
        )

    def _add_time(self, sample: Sample) -> None:
        work_s = self.processors.work_s(sample)
        self._seconds.add(sample.features, work_s, sample.task, sample.weight)

    def _fit_memory(self, ranks: int) -> tuple[MemoryModel, float] | None:
        """The model for tasks with so many ranks, and a factor for its predictions.

        More ranks than were seen may each need as much. Fewer may have to hold all that those did.
        """
        counts = {one.ranks or ranks for one in self._samples if one.memory_bytes is not None}
        if not counts:
            return None
        nearest = max((count for count in counts if count <= ranks), default=min(counts))
        runs = [_memory_of(one, ranks) for one in self._samples if (one.ranks or ranks) == nearest]
        return MemoryModel(runs, self._names, self._new_series()), max(1, nearest / ranks)


def _memory_of(sample: Sample, ranks: int) -> Observation:
    cpus = max(1, sample.cpus // (sample.ranks or ranks))
    peak = sample.memory_bytes or UNMEASURED_BYTES
    return Observation(peak, cpus, sample.features, sample.task, weight=sample.weight)
