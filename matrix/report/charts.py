"""Charts over time, as inline SVG. Times are seconds from zero."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from matrix.formats.wording import abridged, measured
from matrix.report.axes import (
    NARROW,
    WIDE,
    Axis,
    Frame,
    Legend,
    Tone,
    colour,
    number_axis,
    time_axis,
    width_of,
)
from matrix.report.page import Markup, tag

_BINS = 30
_SHADES, _SHADED_ROWS = 8, 256
_PLOT_HEIGHT, _TEXT_HEIGHT = 130, 13
_NAME_LETTERS = 24


@dataclass(frozen=True, slots=True)
class Band:
    """A named band of a timeline's rows, such as a node and its cores."""

    name: str
    rows: int = 1


@dataclass(frozen=True, slots=True)
class Box:
    row: float
    """From 0 at the top, counted through all the bands."""
    start: float
    end: float
    rows: float = 1
    label: str = ""
    """Written in the box, if it fits."""
    hint: str = ""
    """Shown under the pointer."""
    tone: Tone = 0


def timeline(
    bands: Sequence[Band],
    boxes: Iterable[Box],
    end: float,
    *,
    marks: Sequence[tuple[float, str]] = (),
    legend: Legend = (),
) -> Markup:
    """`marks` are labelled moments. Each box costs 150 bytes or so: merge them past thousands."""
    frame, stripes = _banded(bands, end, legend)
    return frame.svg(
        "Timeline",
        *stripes,
        *(shape for box in boxes for shape in _box(frame, box)),
        *(shape for at, label in marks for shape in _mark(frame, at, label)),
    )


def shades(
    bands: Sequence[Band],
    busy: Sequence[Sequence[float]],
    failed: Iterable[tuple[int, int]],
    end: float,
) -> Markup:
    """A timeline of bounded size, from each row's busy share of equal slices of the time.

    An idle row may be empty. `failed` has the rows and slices to mark.
    """
    frame, stripes = _banded(bands, end, ())
    group = math.ceil(len(busy) / _SHADED_ROWS)
    strokes: list[list[str]] = [[] for _ in range(_SHADES + 1)]
    for y, first in enumerate(range(0, len(busy), group)):
        rows = busy[first : first + group]
        sums = map(sum, zip(*filter(None, rows), strict=True))
        levels = (max(total > 0, round(_SHADES * total / len(rows))) for total in sums)
        x = 0
        for level, run in itertools.groupby(levels):
            length = len(list(run))
            strokes[level].append(f"M{x} {y}.5h{length}")
            x += length
    marks = "".join(sorted({f"M{x} {row // group}.5h1" for row, x in failed}))
    across = (frame.right - frame.left) / max(map(len, busy))
    down = frame.y(group) - frame.top
    drawing = tag(
        "g",
        *(
            tag("path", d="".join(strokes[level]), opacity=level / _SHADES, class_="t0")
            for level in range(1, _SHADES + 1)
        ),
        tag("path", d=marks, class_="bad"),
        transform=f"translate({frame.left:.1f} {frame.top}) scale({across:.4f} {down:.4f})",
        stroke_width=max(0.875, 1 - 1 / down) if down > 4 else 1,
        class_="shades",
    )
    return frame.svg("Timeline", *stripes, drawing)


def _banded(bands: Sequence[Band], end: float, legend: Legend) -> tuple[Frame, list[Markup]]:
    rows = max(1, sum(band.rows for band in bands))
    height = min(rows * 22, max(360, min(rows * 2, 640)))
    firsts = [0, *itertools.accumulate(band.rows for band in bands)]
    names: list[tuple[float, str]] = []
    for first, band in zip(firsts, bands, strict=False):
        middle = first + band.rows / 2
        if not names or (middle - names[-1][0]) * height / rows >= _TEXT_HEIGHT:
            names.append((middle, abridged(band.name, _NAME_LETTERS)))
    frame = Frame(time_axis(0, end), Axis(rows, 0, names), WIDE, height, legend)
    x, width = frame.left, frame.right - frame.left
    return frame, [
        tag("rect", x=x, y=top, width=width, height=bottom - top, class_="band")
        for top, bottom in list(itertools.pairwise(map(frame.y, firsts)))[::2]
    ]


def _box(frame: Frame, box: Box) -> Iterator[Markup]:
    x, y = frame.x(box.start), frame.y(box.row)
    width, height = frame.x(box.end) - x, frame.y(box.row + box.rows) - y
    # Gaps tell neighbours apart.
    width, height = width - min(1, width / 8), height - min(1, height / 8)
    yield tag(
        "rect",
        *([tag("title", box.hint)] if box.hint else []),
        x=x,
        y=y,
        width=max(width, 0.5),
        height=height,
        class_=f"box {colour(box.tone)}",
    )
    if box.label and height >= _TEXT_HEIGHT - 2 and width >= width_of(box.label) + 5:
        yield tag("text", box.label, x=x + 4, y=y + height / 2 + 4, class_="label")


def _mark(frame: Frame, at: float, label: str) -> Iterator[Markup]:
    x = frame.x(at)
    yield tag("line", x1=x, x2=x, y1=frame.top, y2=frame.bottom, class_="mark")
    anchor = "end" if x > (frame.left + frame.right) / 2 else "start"
    yield tag("text", label, x=x, y=frame.top - 1, text_anchor=anchor)


def steps(
    name: str,
    points: Sequence[tuple[float, float]],
    end: float,
    y: Axis | None = None,
    tone: Tone = 0,
) -> Markup:
    """`points` are (time, value), in order of time. A value lasts until the next point."""
    y = y or number_axis(max((value for _, value in points), default=0))
    frame = Frame(time_axis(0, end), y, WIDE, _PLOT_HEIGHT)
    path = "".join(f"H{frame.x(at):.1f}V{frame.y(value):.1f}" for at, value in points)
    path = f"M{frame.left:.1f} {frame.bottom}{path}H{frame.right}"
    area = tag("path", d=f"{path}V{frame.bottom}", class_=f"area {colour(tone)}")
    return frame.svg(name, *frame.grid(), area, tag("path", d=path, class_=f"line {colour(tone)}"))


def histogram(durations: Sequence[float], noun: str) -> Markup:
    """`noun` is what is counted, in the plural."""
    x = time_axis(0, max(durations, default=0) * 1.001, NARROW // 80)
    size = x.high / _BINS
    counts = [0] * _BINS
    for duration in durations:
        counts[math.floor(duration / size)] += 1
    frame = Frame(x, number_axis(max(counts)), NARROW, _PLOT_HEIGHT)
    shapes = list(frame.grid())
    for n, count in enumerate(counts):
        if count:
            # One straggler among a million must still show.
            height = max(2, frame.bottom - frame.y(count))
            hint = tag("title", f"{measured(n * size)} to {measured((n + 1) * size)}: {count:,}")
            across = {"x": frame.x(n * size), "width": frame.x(size) - frame.left - 1}
            y = frame.bottom - height
            shapes.append(tag("rect", hint, y=y, height=height, class_="box t0", **across))
    return frame.svg(f"Number of {noun} by time", *shapes)
