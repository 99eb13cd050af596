"""What history says of one task, in a form from which a node can work out any width's figures."""

from msgspec import Struct
from msgspec.structs import replace

from matrix.model.resources import Positive


class Estimate(Struct, frozen=True, array_like=True, gc=False):
    """It steers the schedule, and never ends an attempt."""

    cpus: Positive
    """The cores planned for the task. Only a moldable task's differ from its demand."""
    seconds: float | None = None
    """The predicted run time on that many cores."""
    upper_s: float | None = None
    upper_bytes: int | None = None
    """An upper bound on the task's peak memory, on that many cores."""
    serial: float = 0.1
    """The share of its work that gains nothing from more cores, by Amdahl's law."""
    is_measured: bool = False
    """Runs at several widths have shown `serial`. Until then bounds assume no speedup."""
    core_bytes: int = 0
    """What each further core adds to `upper_bytes`."""

    def serial_on(self, cpu_model: str) -> float:
        return self.serial

    def on(self, cpus: int, cpu_model: str = "") -> "Estimate":
        """The estimate for so many cores of this model. Call it only on one that was stored."""
        if cpus == self.cpus:
            return self
        serial = self.serial_on(cpu_model)
        factor = (serial + (1 - serial) / cpus) / (serial + (1 - serial) / self.cpus)
        worst = factor if self.is_measured else max(1, self.cpus / cpus)
        more_bytes = (cpus - self.cpus) * self.core_bytes
        return replace(
            self,
            cpus=cpus,
            seconds=self.seconds and self.seconds * factor,
            upper_s=self.upper_s and self.upper_s * worst,
            upper_bytes=self.upper_bytes and self.upper_bytes + more_bytes,
        )
