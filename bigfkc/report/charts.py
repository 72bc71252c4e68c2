"""The geometry of the page's charts. Their labels are HTML, so they keep their size on a narrow screen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from bigfkc.descriptions.wording import number, percent
from bigfkc.values import Array

_TICKS = 4  # gaps between them, roughly
_MOST_DOTS = 40


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    labels: dict[float, str]  # by value

    @classmethod
    def around(cls, values: Any, form: Callable[[float], str] | None = None, least_step: float = 0) -> Self:
        """From a round number below the values to one above them."""
        low, high = float(np.min(values)), float(np.max(values))
        rough = max((high - low) / _TICKS, least_step, 1e-9 * abs(high)) or 1
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        first = math.floor(low / step)
        ticks = [i * step for i in range(first, max(first + 1, math.ceil(high / step)) + 1)]
        digits = next((n for n in range(3, 12) if len({number(t, n) for t in ticks}) == len(ticks)), 12)
        return cls(ticks[0], ticks[-1], {t: form(t) if form else number(t, digits) for t in ticks})

    def __call__(self, values: Any) -> Array:
        """Places along it, in per cent."""
        return np.round(100 * (np.asarray(values, float) - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(float(self(value)), text) for value, text in self.labels.items()]


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    x_title: str = ""
    marks: dict[str, Any] = field(default_factory=dict)  # what the template draws inside the axes

    def points(self, x: Any, y: Any) -> str:
        """As an SVG polyline takes them, in a square of side 100."""
        return " ".join(f"{a:g},{100 - b:g}" for a, b in zip(self.x(x), self.y(y), strict=True))


def histogram(counts: Sequence[int]) -> Chart:
    shares = np.divide(counts, max(1, sum(counts)))
    y = Axis.around(np.r_[0, shares], lambda share: percent(share).replace(".0", ""), least_step=0.01)
    return Chart(Axis.around([0, 1], least_step=0.2), y, "membership", {"bars": y(shares).tolist()})


def curve(
    x: Sequence[float], y: Sequence[float | None], x_title: str, chosen: int | None = None
) -> Chart | None:
    """None if no value is known."""
    xs, ys = np.array(x, float), np.array(y, float)
    xs, ys = xs[np.isfinite(ys)], ys[np.isfinite(ys)]
    if not len(xs):
        return None
    chart = Chart(Axis.around(np.r_[xs, chosen or xs[0]], least_step=1), Axis.around(ys), x_title)
    line = chart.points(xs, ys)
    dots = line.split() if len(xs) <= _MOST_DOTS else []
    chart.marks.update(line=line, dots=dots, chosen=chosen and float(chart.x(chosen)))
    return chart
