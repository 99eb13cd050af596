"""Scales with round ticks, and the frame that every chart is drawn in."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from matrix.report.page import Markup, tag

WIDE, NARROW = 1000, 488
"""The width of a chart that spans the page, and of each of two that stand side by side."""
MARGIN = 24

Tone = int | Literal["bad", "muted"]
"""Numbers go round a palette of eight, which leaves red to "bad"."""
Legend = Sequence[tuple[str, Tone]]

_TIME_UNITS = ((1, "s"), (60, "m"), (3600, "h"), (86400, "d"))


def colour(tone: Tone) -> str:
    return f"t{tone % 8}" if isinstance(tone, int) else tone


def width_of(text: str) -> float:
    """Estimates the text's width in a chart's font."""
    return sum(8.5 if letter.isupper() else 7.5 if letter.isdigit() else 6.6 for letter in text)


@dataclass(frozen=True, slots=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[tuple[float, str]] = ()

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def number_axis(high: float) -> Axis:
    """Returns an axis from zero, with ticks at whole numbers."""
    high = max(high, 1)
    return Axis(0, high, [(at, f"{at:,.0f}") for at in _ticks(0, high, max(1, _round(high / 5)))])


def time_axis(low: float, high: float, ticks: int = 10) -> Axis:
    high = max(high, low + 0.001)
    rough = (high - low) / ticks
    fitting = [unit for unit in _TIME_UNITS if unit[0] <= 2 * rough]
    size, unit = fitting[-1] if fitting else (0.001, "ms") if high < 1 else (1, "s")
    at = _ticks(low / size, high / size, _round(rough / size))
    return Axis(low, high, [(value * size, f"{value:g}{unit}") for value in at])


def _round(step: float) -> float:
    power = 10.0 ** math.floor(math.log10(step))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= step * 0.999)


def _ticks(low: float, high: float, step: float) -> list[float]:
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


class Frame:
    """Places values in a plot of `height`, with room for labels around it."""

    def __init__(self, x: Axis, y: Axis, width: int, height: float, legend: Legend = ()) -> None:
        self._x, self._y, self._width, self._legend = x, y, width, legend
        self.left = max(2 * MARGIN, 10 + max((width_of(label) for _, label in y.ticks), default=0))
        self.right = width - MARGIN
        self.top = 10 + MARGIN * bool(legend)
        self.bottom = self.top + height

    def x(self, value: float) -> float:
        return self.left + self._x.share(value) * (self.right - self.left)

    def y(self, value: float) -> float:
        return self.bottom - self._y.share(value) * (self.bottom - self.top)

    def grid(self) -> Iterator[Markup]:
        for at, _ in self._y.ticks:
            y = self.y(at)
            yield tag("line", x1=self.left, x2=self.right, y1=y, y2=y, class_="rule")

    def svg(self, description: str, *shapes: Markup) -> Markup:
        return tag(
            "svg",
            *shapes,
            *self._labels(),
            *self._key(),
            xmlns="http://www.w3.org/2000/svg",
            viewBox=f"0 0 {self._width} {self.bottom + MARGIN:.0f}",
            role="img",
            aria_label=description,
        )

    def _labels(self) -> Iterator[Markup]:
        for at, label in self._x.ticks:
            x = self.x(at)
            yield tag("line", x1=x, x2=x, y1=self.bottom, y2=self.bottom + 5, class_="rule")
            yield tag("text", label, x=x, y=self.bottom + 18, text_anchor="middle")
        for at, label in self._y.ticks:
            yield tag("text", label, x=self.left - 6, y=self.y(at) + 4, text_anchor="end")

    def _key(self) -> Iterator[Markup]:
        x = self.left
        for name, tone in self._legend:
            yield tag("rect", x=x, y=8, width=10, height=10, rx=2, class_=f"box {colour(tone)}")
            yield tag("text", name, x=x + 15, y=17)
            x += 32 + width_of(name)
