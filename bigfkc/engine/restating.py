"""Finding clusters that only restate a column: a category, one-hot flags, or one in far larger units."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.drift.reference import predict_labels
from bigfkc.engine.preparation import Preparation
from bigfkc.errors import join_names
from bigfkc.metrics.statistics import thin_sample
from bigfkc.model import Model
from bigfkc.numerics.coreset import Coreset
from bigfkc.storage.source import Layout
from bigfkc.values import Array

_MAX_SAMPLE_VALUES = 2**20
_MAX_SAMPLE_ROWS = 8192
_MAX_COORDINATES = 512
_MAX_LEVELS = 64  # A column with more distinct values is binned.
_N_BINS = 32
_HEAP_SHARE = 0.2  # A value that this share of the rows have is a heap.

# Shares of the labels' entropy that a column explains.
_RESTATING_SHARE = 0.8
_AGREEING_SHARE = 0.4
_CONTRIBUTING_SHARE = 0.08
_MAX_INDEPENDENT_SHARE = 0.02  # of one column's entropy that an unrelated column explains


@dataclass(frozen=True, eq=False)
class _Column:
    """A feature, or a set of one-hot flags, reduced to a few codes."""

    names: tuple[str, ...]
    codes: Array  # a small number for each row
    is_discrete: bool  # whether the values come in steps or heaps

    @classmethod
    def from_coordinates(cls, name: str, coordinates: Array) -> Self:
        # A different factor for each coordinate tells a category's levels apart.
        values = coordinates @ np.sqrt(np.arange(1, coordinates.shape[1] + 1))
        levels, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(levels) > _MAX_LEVELS:  # Searching from both sides gives a heap a bin of its own.
            edges = np.unique(np.quantile(values, np.linspace(0, 1, _N_BINS + 1), method="lower"))
            codes = np.searchsorted(edges, values) + np.searchsorted(edges, values, side="right")
        return cls((name,), codes, len(levels) <= _MAX_LEVELS or counts.max() >= _HEAP_SHARE * len(values))


def find_restating_warnings(
    model: Model, rows: Coreset, preparation: Preparation, layout: Layout
) -> Iterator[str]:
    """Yield a warning if the clusters only restate the values of some columns."""
    encoding = preparation.encoding
    width = rows.points.shape[1]
    if preparation.components is not None or width != (encoding.width if encoding else layout.n_features):
        return  # The coordinates are no longer the input's columns.
    if model.n_clusters < 2 or layout.n_features < 2 or width > _MAX_COORDINATES:
        return
    rows = thin_sample(rows, min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // width))
    if len(rows) < max(200, 20 * model.n_clusters):
        return
    names = layout.feature_names or tuple(f"column {number}" for number in range(width))
    features = encoding.coordinate_features if encoding else np.arange(width)
    columns = [_Column.from_coordinates(names[f], rows.points[:, features == f]) for f in np.unique(features)]
    labels = predict_labels(model, rows.points)
    if restated := _find_restated_columns(_join_one_hot_flags(columns), labels, rows.weights):
        restated_names = join_names(name for column in restated for name in column.names)
        yield (
            f"The clusters only restate the values of {restated_names}, "
            "and no other column agrees. If that is not what you are after, use --exclude, or --scale."
        )


def _find_restated_columns(columns: list[_Column], labels: Array, weights: Array) -> list[_Column]:
    """Return the one column that nearly gives the labels, or unrelated discrete ones that do together."""
    shares = np.array([_compute_explained_share(labels, column.codes, weights) for column in columns])
    order = np.argsort(-shares, kind="stable")
    if shares[order[0]] >= _RESTATING_SHARE and shares[order[1:]].max(initial=0) < _AGREEING_SHARE:
        return [columns[order[0]]]

    contributing = [columns[i] for i in order if shares[i] >= _CONTRIBUTING_SHARE]
    total_share = shares[shares >= _CONTRIBUTING_SHARE].sum()
    if total_share < 1 - _AGREEING_SHARE or not all(column.is_discrete for column in contributing):
        return []
    pairs = ((a, b) for a in contributing for b in columns if b is not a)
    if any(_compute_explained_share(a.codes, b.codes, weights) > _MAX_INDEPENDENT_SHARE for a, b in pairs):
        return []
    return contributing


def _join_one_hot_flags(columns: list[_Column]) -> list[_Column]:
    """Join each run of flags that are never set together into one column."""
    joined: list[_Column] = []
    in_run = False
    for column in columns:
        if in_run and column.codes.max() <= 1 and not (column.codes * joined[-1].codes).any():
            last = joined.pop()
            codes = last.codes + column.codes * (last.codes.max() + 1)
            column = _Column(last.names + column.names, codes, is_discrete=True)
        else:
            in_run = column.codes.max() == 1
        joined.append(column)
    return joined


def _compute_explained_share(codes: Array, predictor: Array, weights: Array) -> float:
    """Return the mutual information, less what chance gives, as a share of the entropy of `codes`."""
    entropy = _compute_entropy(codes, weights)
    joint_entropy = _compute_entropy(predictor * (codes.max() + 1) + codes, weights)
    return (entropy + _compute_entropy(predictor, weights) - joint_entropy) / entropy if entropy > 0 else 0.0


def _compute_entropy(codes: Array, weights: Array) -> float:
    """Return the entropy, with Miller's correction for a small sample."""
    shares = np.bincount(codes, weights) / weights.sum()
    shares = shares[shares > 0]
    return float(-shares @ np.log(shares) + (len(shares) - 1) / (2 * len(codes)))
