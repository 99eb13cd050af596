"""Graphs with large values. Each checks its result, and is the same for every executor."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import dask
import numpy as np

ARRAY_BYTES = 25_000_000
STEPS, LEAVES = 20, 32
SIDE, BLOCKS = 6000, 6
"""Of the dask.array, which is square."""
FRAME_BYTES, PARTITIONS, KEYS = 200_000_000, 16, 10_000
TINY_TASKS, LINKS = 10_000, 300

Submit = Callable[..., Any]
"""An executor's `submit`, or `lazily`."""


class Work(NamedTuple):
    build: Callable[..., Any]
    """Given a `Submit`, or nothing if it makes a collection of Dask's."""
    is_right: Callable[[Any], bool]


def lazily(function: Callable[..., object], *args: object) -> Any:
    return dask.delayed(function)(*args)


def filled(items: int, value: float) -> np.ndarray:
    return np.full(items, float(value))


def step(array: np.ndarray) -> np.ndarray:
    return array + 1


def total(array: np.ndarray) -> float:
    return float(array.sum())


def chain(scale: int = 1) -> Work:
    items = scale * ARRAY_BYTES // 8

    def build(submit: Submit = lazily) -> Any:
        last = submit(filled, items, 0)
        for _ in range(STEPS):
            last = submit(step, last)
        return submit(total, last)

    return Work(build, lambda result: result == items * STEPS)


def tree(scale: int = 1) -> Work:
    items = scale * ARRAY_BYTES // 8

    def build(submit: Submit = lazily) -> Any:
        level = [submit(filled, items, number) for number in range(LEAVES)]
        while len(level) > 1:
            level = [submit(operator.add, *level[at : at + 2]) for at in range(0, len(level), 2)]
        return submit(total, level.pop())

    return Work(build, lambda result: result == items * sum(range(LEAVES)))


def expression(scale: int = 1) -> Work:
    import dask.array

    block = round(SIDE * scale**0.5 / BLOCKS)

    def build() -> Any:
        x = dask.array.random.default_rng(1).random((BLOCKS * block,) * 2, chunks=block)
        return (x + x.T - x.mean(axis=0)).std()

    expected = build().compute(scheduler="threads")
    return Work(build, lambda result: abs(result / expected - 1) < 1e-9)


def partition(number: int, rows: int) -> Any:
    import pandas

    rng = np.random.default_rng(number)
    serial = np.arange(number * rows, (number + 1) * rows)
    columns = {"key": rng.integers(KEYS, size=rows), "serial": serial}
    return pandas.DataFrame(columns | {"x": rng.random(rows), "y": rng.random(rows)})


def census(frame: Any) -> Any:
    import pandas

    counts = {"rows": len(frame), "serials": frame.serial.sum(), "keys": frame.key.nunique()}
    return pandas.DataFrame([counts])


def shuffle(scale: int = 1) -> Work:
    """Right if every row is there once, and no key is in two partitions."""
    import dask.dataframe

    each = scale * FRAME_BYTES // PARTITIONS // 32
    rows, meta = each * PARTITIONS, partition(0, 0)

    def build(method: str | None = None) -> Any:
        frame = dask.dataframe.from_map(partition, range(PARTITIONS), args=[each], meta=meta)
        shuffled = frame.shuffle("key", shuffle_method=method)
        return shuffled.map_partitions(census, meta=census(meta))

    return Work(build, lambda found: list(found.sum()) == [rows, rows * (rows - 1) // 2, KEYS])


def increment(number: int) -> int:
    return number + 1


def links() -> Work:
    def build(submit: Submit = lazily) -> Any:
        last = 0
        for _ in range(LINKS):
            last = submit(increment, last)
        return last

    return Work(build, lambda result: result == LINKS)


def tiny() -> Work:
    """The tasks are summed by the hundred."""

    def build() -> Any:
        numbers = [lazily(increment, number) for number in range(TINY_TASKS)]
        return lazily(
            sum, [lazily(sum, numbers[at : at + 100]) for at in range(0, TINY_TASKS, 100)]
        )

    return Work(build, lambda result: result == sum(range(TINY_TASKS + 1)))
