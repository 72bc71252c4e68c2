"""The geometry of the page's charts. Their labels are HTML, so they keep their size on a narrow screen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from bigfkc.descriptions.wording import count_distinguishing_digits, format_number, format_percent
from bigfkc.values import Array

_TICK_INTERVALS = 4  # roughly
_MAX_DOTS = 40


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    labels: dict[float, str]  # by value

    @classmethod
    def from_values(
        cls, values: Any, format_tick: Callable[[float], str] | None = None, min_step: float = 0
    ) -> Self:
        """Make an axis from a round number below the values to one above them."""
        low, high = float(np.min(values)), float(np.max(values))
        rough_step = max((high - low) / _TICK_INTERVALS, min_step, 1e-9 * abs(high)) or 1
        unit = 10.0 ** math.floor(math.log10(rough_step))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough_step)
        first = math.floor(low / step)
        last = max(first + 1, math.ceil(high / step))
        ticks = [i * step for i in range(first, last + 1)]
        digits = count_distinguishing_digits(ticks)
        labels = {tick: format_tick(tick) if format_tick else format_number(tick, digits) for tick in ticks}
        return cls(ticks[0], ticks[-1], labels)

    def __call__(self, values: Any) -> Array:
        """Return the values' positions along the axis, in per cent."""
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

    def format_points(self, x: Any, y: Any) -> str:
        """Format points for an SVG polyline, in a square of side 100."""
        return " ".join(f"{a:g},{100 - b:g}" for a, b in zip(self.x(x), self.y(y), strict=True))


def plot_histogram(counts: Sequence[int]) -> Chart:
    """Plot the counts of memberships in equal bins from 0 to 1."""
    shares = np.divide(counts, max(1, sum(counts)))
    y = Axis.from_values(
        np.r_[0, shares], lambda share: format_percent(share).replace(".0", ""), min_step=0.01
    )
    return Chart(Axis.from_values([0, 1], min_step=0.2), y, "membership", {"bars": y(shares).tolist()})


def plot_curve(
    x: Sequence[float], y: Sequence[float | None], x_title: str, chosen: int | None = None
) -> Chart | None:
    """Plot a line, with a rule where x is `chosen`. Return None if no value of y is known."""
    xs, ys = np.array(x, float), np.array(y, float)
    is_known = np.isfinite(ys)
    xs, ys = xs[is_known], ys[is_known]
    if not len(xs):
        return None
    chart = Chart(Axis.from_values(np.r_[xs, chosen or xs[0]], min_step=1), Axis.from_values(ys), x_title)
    line = chart.format_points(xs, ys)
    dots = line.split() if len(xs) <= _MAX_DOTS else []
    chart.marks.update(line=line, dots=dots, chosen=chosen and float(chart.x(chosen)))
    return chart
