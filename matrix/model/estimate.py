"""What history says of one task, in a form from which a node can work out any width's figures."""

import zlib

from msgspec import Struct
from msgspec.structs import replace

from matrix.model.resources import Positive

UNMEASURED_BYTES = 16 << 20
"""A launcher records no peak up to about this, as it cannot tell it from its own memory."""


def amdahl(serial: float, cpus: float) -> float:
    """The run time on `cpus` cores, as a fraction of the time on one."""
    return serial + (1 - serial) / cpus


def worst_time(least_serial: float, most_serial: float, seen_cpus: float, cpus: int) -> float:
    """The longest run time on `cpus` cores, as a multiple of the time on `seen_cpus`."""
    serial = min(1, most_serial) if cpus > seen_cpus else max(0, least_serial)
    return amdahl(serial, cpus) / amdahl(serial, seen_cpus)


def model_key(cpu_model: str) -> int:
    """Stands for the name, which would be most of an estimate's bytes."""
    return zlib.crc32(cpu_model.encode())


class Estimate(Struct, frozen=True, array_like=True, gc=False):
    """It steers the schedule, and never ends an attempt."""

    cpus: Positive
    """The cores planned for each of its ranks. Only a moldable task's differ from its demand."""
    seconds: float | None = None
    """The predicted run time on that many cores: as likely too long as too short."""
    upper_s: float | None = None
    upper_bytes: int | None = None
    """An upper bound on the task's peak memory on that many cores, for each rank."""
    serial: float = 0.1
    """The share of its work that gains nothing from more cores, by Amdahl's law."""
    is_measured: bool = False
    """Runs at several widths have shown `serial`. Until then bounds assume no speedup."""
    core_bytes: int = 0
    """What each further core adds to `upper_bytes`."""
    narrowest: int = 1
    """The fewest cores on which its memory was measured. Fewer than that may save none."""
    seen_cpus: float | None = None
    """The width at which its time is best known, if that is not `cpus`."""
    serial_error: float = 0
    """How far a measured `serial` may be out."""
    mean_factor: float = 1
    """What turns `seconds` into a mean, so that it can be summed over tasks."""
    by_model: "dict[int, Estimate] | None" = None
    """The times by `model_key`, if history knows several CPU models."""
    is_growth_feared: bool = False
    """No runs have shown `core_bytes`. A width is then chosen as if memory did not grow."""

    @property
    def mean_s(self) -> float | None:
        return self.seconds and self.seconds * self.mean_factor

    def planned_bytes(self, cpus: int) -> int:
        """The memory by which a width is chosen, or 0 if there is no bound."""
        return self.on(self.narrowest if self.is_growth_feared else cpus).upper_bytes or 0

    def on(self, cpus: int, cpu_model: str = "") -> "Estimate":
        """The estimate for so many cores of this model. Call it only on one that was stored.

        A model that history does not know has the typical time, and the slowest model's bound.
        """
        if cpus == self.cpus and not self.by_model:
            return self
        models = self.by_model or {}
        known = models.get(model_key(cpu_model)) if cpu_model else None
        timed, bounding = (known, [known]) if known else (self, [*models.values()] or [self])
        factor = amdahl(timed.serial, cpus) / amdahl(timed.serial, self.cpus)
        more_cores = max(cpus, self.narrowest) - max(self.cpus, self.narrowest)
        return replace(
            self,
            cpus=cpus,
            seconds=timed.seconds and timed.seconds * factor,
            upper_s=self.upper_s and max(one._upper_s_on(cpus) for one in bounding),
            upper_bytes=self.upper_bytes and self.upper_bytes + more_cores * self.core_bytes,
            serial=timed.serial,
            is_measured=timed.is_measured,
            seen_cpus=timed.seen_cpus or self.cpus,
            serial_error=timed.serial_error,
            by_model=None,
        )

    def _upper_s_on(self, cpus: int) -> float:
        error, seen = self.serial_error if self.is_measured else 1, self.seen_cpus or self.cpus
        curve = self.serial - error, self.serial + error, seen
        return (self.upper_s or 0) * worst_time(*curve, cpus) / worst_time(*curve, self.cpus)
