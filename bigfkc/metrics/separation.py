"""Whether two sets of rows are one cloud or two, judged along the line between their medians."""

import numpy as np

from bigfkc.values import Array

_FEWEST = 5  # rows, to have a place and a spread
_SPREADS = 1.5  # between the medians of clouds that mostly overlap
_VALLEY = 0.5  # of the lower peak's density


def overlap(one: Array, other: Array) -> bool:
    if min(len(one), len(other)) < _FEWEST:
        return False
    quartiles = np.array([np.quantile(side, [0.25, 0.5, 0.75]) for side in _along(one, other)])
    spread = (quartiles[:, 2] - quartiles[:, 0]).mean() / 1.35  # a Gaussian's standard deviation
    return bool(abs(quartiles[0, 1] - quartiles[1, 1]) <= _SPREADS * spread)


def has_valley(one: Array, other: Array) -> bool:
    """Whether the rows thin out between the two. They do if either side is all but empty."""
    if min(len(one), len(other)) < _FEWEST:
        return True
    sides = _along(one, other)
    places = np.linspace(np.median(sides[0]), np.median(sides[1]), 13)
    values, reach = np.sort(np.concatenate(sides)), abs(places[-1] - places[0]) / 8
    counts = values.searchsorted(places + reach, "right") - values.searchsorted(places - reach)
    return bool(counts[1:-1].min() < _VALLEY * min(counts[0], counts[-1]))


def _along(one: Array, other: Array) -> tuple[Array, Array]:
    line = np.median(one, axis=0).astype(np.float64) - np.median(other, axis=0)
    return one @ line, other @ line
