"""From a source's rows to the points that a core sees: scaling, and for very wide data a projection."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bigfkc.encodings.numbers import is_rounding
from bigfkc.encodings.table import Encoding
from bigfkc.numerics.centring import as_float
from bigfkc.numerics.distances import unit_rows
from bigfkc.storage.source import Layout
from bigfkc.values import Array, Value

MOST_PLAIN_FEATURES = 2048  # wider rows are projected, whether they are dense or sparse
COMPONENTS = 128
_TILE_VALUES = 2**20
_LARGEST = 1e30


@dataclass(frozen=True, eq=False)
class Preparation(Value, name="preparation"):
    """points = ((encoding(rows) - offset) * factor) @ components, of length 1 if `unit`. All are optional."""

    offset: Array | None = None
    factor: Array | None = None
    components: Array | None = None  # (n_features, n_components), float32
    unit: bool = False
    encoding: Encoding | None = None

    def __call__(self, rows: Any) -> Array:
        if self.offset is None and self.encoding is None and not self.unit:
            return as_float(_dense(rows))
        encoded = self.encoding.width if self.encoding else rows.shape[1]
        width = encoded if self.components is None else self.components.shape[1]
        points = np.empty((rows.shape[0], width), np.float32)
        for span in _spans(rows, width=encoded):
            tile = self._linear(self.encoding(_dense(rows[span])) if self.encoding else rows[span])
            points[span] = unit_rows(tile) if self.unit else np.clip(tile, -_LARGEST, _LARGEST, out=tile)
        return points

    def undone(self, points: Array) -> Array:
        """The rows, in the input's units, that these points stand for. Lengths lost to `unit` stay lost."""
        if self.offset is not None:
            points = points if self.components is None else points @ self.components.T
            points = points / self.factor + self.offset
        return self.encoding.decode(points) if self.encoding else points

    def summands(self, rows: Any) -> Any:
        """What is summed over each cluster, for its means in the input's units."""
        return self.encoding.summands(_dense(rows)) if self.encoding else rows

    def _linear(self, rows: Any) -> Array:
        if self.components is not None:
            matrix, shift = self._projection
            if isinstance(rows, np.ndarray):
                return (rows - self.offset) @ matrix
            return rows @ matrix - shift
        if self.offset is None:
            return _dense(rows)
        return (_dense(rows) - self.offset) * self.factor

    @cached_property
    def _projection(self) -> tuple[Array, Array]:
        assert self.components is not None and self.factor is not None
        matrix = self.components * self.factor[:, None]
        return matrix, self.offset @ matrix


def encoded_for(
    layout: Layout, rows: Any, weights: Array, numbers: Array, scale: str, *, unit: bool, project: bool
) -> Preparation:
    """A preparation for rows that need more than a shift and a factor. `numbers` are their row numbers."""
    encoding = Encoding.fitted(layout, _dense(rows), weights, numbers, scale)
    points = Preparation(encoding=encoding)(rows) if project else None
    return replace(
        prepared_for(points, weights, standard=False, unit=unit, project=project), encoding=encoding
    )


def prepared_for(rows: Any, weights: Array, *, standard: bool, unit: bool, project: bool) -> Preparation:
    """Fit a preparation to weighted rows that stand for the data."""
    if not standard and not project:
        return Preparation(unit=unit)
    shares = weights / weights.sum()
    mean, deviation = _moments(rows, shares)
    if standard:
        for column in np.flatnonzero((deviation > 0) & (deviation < 1e-5 * np.maximum(np.abs(mean), 0.1))):
            if is_rounding(_dense(rows[:, [column]]).astype(np.float64)):
                deviation[column] = max(1, abs(mean[column]))
        plain = Preparation(mean, 1 / np.where(deviation > 0, deviation, 1), unit=unit)
    else:  # a direction is measured from the origin, so centring would change it
        plain = Preparation(mean * (not unit), np.ones_like(mean), unit=unit)
    return replace(plain, components=_components(rows, shares, plain)) if project else plain


def _moments(rows: Any, shares: Array) -> tuple[Array, Array]:
    """Sums are taken about the first row, so a constant column has a deviation of exactly zero."""
    first = _dense(rows[:1])[0].astype(np.float64)
    tiles = _spans(rows, dense=True)
    mean = first + sum(shares[span] @ (_dense(rows[span]) - first) for span in tiles)
    return mean, np.sqrt(sum(shares[span] @ (_dense(rows[span]) - mean) ** 2 for span in tiles))


def _components(rows: Any, shares: Array, plain: Preparation) -> Array:
    """The leading principal axes, by subspace iteration. Sparse rows stay sparse."""
    assert plain.offset is not None and plain.factor is not None
    offset, factor = plain.offset, plain.factor[:, None]

    def covariance_times(basis: Array) -> Array:
        scaled, product = basis * factor, np.zeros_like(basis)
        shift, totals = offset @ scaled, np.zeros(basis.shape[1])
        for span in _spans(rows):
            tile = rows[span].astype(np.float64)
            scores = (tile @ scaled - shift) * shares[span, None]
            product += tile.T @ scores
            totals += scores.sum(axis=0)
        product -= np.outer(offset, totals)
        return product * factor

    count = min(COMPONENTS, rows.shape[0])
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], count))
    for _ in range(4):
        basis = np.linalg.qr(covariance_times(basis)).Q
    return (basis @ np.linalg.eigh(basis.T @ covariance_times(basis)).eigenvectors[:, ::-1]).astype(
        np.float32
    )


def _spans(rows: Any, *, dense: bool = False, width: int = 0) -> list[slice]:
    """Tiles of bounded size. Wide sparse rows are not made dense, unless `dense` says they will be."""
    stays_sparse = not (dense or isinstance(rows, np.ndarray)) and rows.shape[1] > MOST_PLAIN_FEATURES
    step = 4096 if stays_sparse else max(1, _TILE_VALUES // max(width, rows.shape[1]))
    return [slice(first, first + step) for first in range(0, rows.shape[0], step)]


def _dense(rows: Any) -> Array:
    return rows if isinstance(rows, np.ndarray) else rows.toarray()
