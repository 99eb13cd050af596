"""Slurm's array syntax: 1,3,5-99:2%4."""

import heapq
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

from msgspec import Struct

from matrix.formats.chunking import check_task_count
from matrix.model.errors import InputError

MAX_INDEX = 2**53 - 1
"""The largest integer that every reader of JSON keeps exact."""

_ITEM = re.compile(r"([0-9]{1,30})(?:-([0-9]{1,30})(?::([0-9]{1,30}))?)?")
_LIMIT = re.compile(r"0*[1-9][0-9]{0,8}")


class Array(Struct, frozen=True):
    spans: Iterator[range]
    """Ascending, with no index twice."""
    max_running: int | None


def parse_array(text: str) -> Array:
    items, percent, limit = text.strip().partition("%")
    if percent and not _LIMIT.fullmatch(limit):
        raise _malformed(text, "% must be followed by how many tasks may run at once, 1 or more")
    if items.startswith("[") and items.endswith("]"):
        items = items[1:-1]
    overlapping = list(_overlapping([_parse_item(item.strip(), text) for item in items.split(",")]))
    # Exact, unless ranges with different steps share indexes without one containing the other.
    check_task_count(sum(len(span) for parts in overlapping for span in parts))
    spans = (span for parts in overlapping for span in _union(parts))
    return Array(spans, int(limit) if percent else None)


def _parse_item(item: str, text: str) -> range:
    parsed = _ITEM.fullmatch(item)
    if parsed is None:
        raise _malformed(text, f"{item!r} is not N, FIRST-LAST or FIRST-LAST:STEP")
    first, last, step = int(parsed[1]), int(parsed[2] or parsed[1]), int(parsed[3] or 1)
    if last < first:
        raise _malformed(text, f"{item} runs backwards")
    if step == 0:
        raise _malformed(text, f"{item} has a step of 0")
    if max(last, step) > MAX_INDEX:
        raise _malformed(text, f"{item} goes past the largest index, {MAX_INDEX}")
    return range(first, last + 1, step)


def _overlapping(spans: list[range]) -> Iterator[list[range]]:
    """Cuts the spans wherever one starts or stops, and groups the parts between two cuts."""
    waiting = sorted(spans, key=lambda span: span.start, reverse=True)
    active: list[range] = []
    for low, high in pairwise(sorted({cut for span in spans for cut in (span.start, span.stop)})):
        active = [span for span in active if span.stop > low]
        while waiting and waiting[-1].start == low:
            active.append(waiting.pop())
        parts: list[range] = []
        for span in sorted(active, key=lambda span: span.step):
            part = range(low + (span.start - low) % span.step, high, span.step)
            if part and not any(_contains(finer, part) for finer in parts):
                parts.append(part)
        if parts:
            yield parts


def _contains(finer: range, part: range) -> bool:
    return part.start in finer and part.step % finer.step == 0


def _union(parts: list[range]) -> Iterable[range]:
    if len(parts) == 1:
        return parts
    return _runs(index for index, _ in groupby(heapq.merge(*parts)))


def _runs(indexes: Iterator[int]) -> Iterator[range]:
    """Packs ascending indexes into ranges of evenly spaced ones."""
    first = last = next(indexes)
    step = 1
    for index in indexes:
        if first == last:
            step = index - first
        elif index - last != step:
            yield range(first, last + 1, step)
            first = index
        last = index
    yield range(first, last + 1, step)


def _malformed(text: str, problem: str) -> InputError:
    return InputError(f"--array {text}: {problem}. An array looks like 1,3,5-99:2%4.")
