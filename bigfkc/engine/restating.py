"""Clusters that only restate a column, such as a category, one-hot flags, or one in far larger units."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.drift.reference import labels_of
from bigfkc.engine.preparation import Preparation
from bigfkc.errors import listing
from bigfkc.metrics.statistics import thinned
from bigfkc.model import Model
from bigfkc.numerics.coreset import Coreset
from bigfkc.storage.source import Layout
from bigfkc.values import Array

_VALUES, _MOST_ROWS, _MOST_COORDINATES = 2**20, 8192, 512
_MOST_LEVELS, _BINS, _HEAP = 64, 32, 0.2
# Shares of the labels' entropy that a column gives.
_RESTATING, _AGREEING, _CONTRIBUTING = 0.8, 0.4, 0.08
_INDEPENDENT = 0.02  # the most of one column's entropy that another gives


@dataclass(frozen=True, eq=False)
class _Column:
    names: tuple[str, ...]
    codes: Array  # a small number for each row
    stepped: bool  # whether the values come in steps or heaps

    @classmethod
    def of(cls, name: str, coordinates: Array) -> Self:
        # A different factor for each coordinate tells a category's levels apart.
        values = coordinates @ np.sqrt(np.arange(1, coordinates.shape[1] + 1))
        levels, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(levels) > _MOST_LEVELS:  # a heap gets a bin of its own
            edges = np.unique(np.quantile(values, np.linspace(0, 1, _BINS + 1), method="lower"))
            codes = np.searchsorted(edges, values) + np.searchsorted(edges, values, side="right")
        return cls((name,), codes, len(levels) <= _MOST_LEVELS or counts.max() >= _HEAP * len(values))


def restating_doubts(model: Model, rows: Coreset, preparation: Preparation, layout: Layout) -> Iterator[str]:
    """A warning if one column all but gives the labels and no other agrees, or unrelated steps give them."""
    encoding, width = preparation.encoding, rows.points.shape[1]
    as_read = width == (encoding.width if encoding else layout.n_features) and preparation.components is None
    if model.n_clusters < 2 or not as_read or layout.n_features < 2 or width > _MOST_COORDINATES:
        return
    if len(rows := thinned(rows, min(_MOST_ROWS, _VALUES // width))) < max(200, 20 * model.n_clusters):
        return
    names = layout.feature_names or tuple(f"column {number}" for number in range(width))
    features = encoding.feature_of_coordinates if encoding else np.arange(width)
    columns = _with_one_hot_sets(
        [_Column.of(names[f], rows.points[:, features == f]) for f in np.unique(features)]
    )
    labels, weights = labels_of(model, rows.points), rows.weights
    given = np.array([_share_given(labels, column.codes, weights) for column in columns])
    order = np.argsort(-given, kind="stable")

    named = [columns[order[0]]]
    if given[order[0]] < _RESTATING or given[order[1:]].max(initial=0) >= _AGREEING:
        named = [columns[i] for i in order if given[i] >= _CONTRIBUTING]
        if given[given >= _CONTRIBUTING].sum() < 1 - _AGREEING or not all(column.stepped for column in named):
            return
        pairs = ((one, other) for one in named for other in columns if other is not one)
        if any(_share_given(one.codes, other.codes, weights) > _INDEPENDENT for one, other in pairs):
            return
    listed = listing(name for column in named for name in column.names)
    yield (
        f"The clusters only restate the values of {listed}, "
        "and no other column agrees. If that is not what you are after, use --exclude, or --scale."
    )


def _with_one_hot_sets(columns: list[_Column]) -> list[_Column]:
    """A run of flags that are never set together counts as one column."""
    joined, in_set = columns[:0], False
    for column in columns:
        if in_set and column.codes.max() <= 1 and not (column.codes * joined[-1].codes).any():
            last = joined.pop()
            column = _Column(
                last.names + column.names, last.codes + column.codes * (last.codes.max() + 1), True
            )
        else:
            in_set = column.codes.max() == 1
        joined.append(column)
    return joined


def _share_given(codes: Array, by: Array, weights: Array) -> float:
    """Mutual information, less what chance gives, over the entropy of `codes`."""
    own, other, both = (_entropy(each, weights) for each in (codes, by, by * (codes.max() + 1) + codes))
    return (own + other - both) / own if own > 0 else 0.0


def _entropy(codes: Array, weights: Array) -> float:
    """With Miller's correction for a small sample."""
    shares = np.bincount(codes, weights) / weights.sum()
    shares = shares[shares > 0]
    return float(-shares @ np.log(shares) + (len(shares) - 1) / (2 * len(codes)))
