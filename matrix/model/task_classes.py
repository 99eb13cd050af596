"""A summary of many tasks, which counts those of about the same size and length together."""

from collections.abc import Iterable
from typing import NamedTuple


class TaskClass(NamedTuple):
    """Tasks of one width, whose memory and run times are within a factor of two."""

    tasks: float
    """It is a fraction where a sample stands for more."""
    cpus: int
    """Per rank, as is the memory."""
    memory_bytes: int
    """What one reserves, on average."""
    seconds: float | None
    """How long one is expected to go on, on average. None if history does not say."""
    longest_s: float = 0.0
    place: float = 0.0
    """The part of their queue that starts before the last of them."""

    def times(self, factor: float) -> "TaskClass":
        return self._replace(tasks=self.tasks * factor)


def merged(classes: Iterable[TaskClass]) -> list[TaskClass]:
    alike: dict[tuple[int, int, int], list[TaskClass]] = {}
    for one in classes:
        length = -1 if one.seconds is None else int(one.seconds).bit_length()
        alike.setdefault((one.cpus, one.memory_bytes.bit_length(), length), []).append(one)
    return list(map(_joined, alike.values()))


def _joined(some: list[TaskClass]) -> TaskClass:
    first, tasks = some[0], sum(one.tasks for one in some)
    memory_bytes = round(sum(one.tasks * one.memory_bytes for one in some) / tasks)
    seconds = sum(one.tasks * (one.seconds or 0) for one in some) / tasks
    return TaskClass(
        tasks,
        first.cpus,
        memory_bytes,
        None if first.seconds is None else seconds,
        max(one.longest_s for one in some),
        max(one.place for one in some),
    )
