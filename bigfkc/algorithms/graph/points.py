"""The points that a graph is built on: distinct, projected, and in an order that is their own."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.algorithms.graph.projection import Projection
from bigfkc.algorithms.graph.steps import related_features, spread_over_steps
from bigfkc.neighbours.k_means import in_parts
from bigfkc.numerics.centring import as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.stages import Stages
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Points:
    """Sorted by a hash of their values, so that neither the rows' order nor their repeats leave a trace.

    Any leading part is then a uniform sample.
    """

    data: Coreset  # the weights sum to 1, and the scatter includes what the projection leaves out
    spread: Array  # where the graph sees them: each value is spread over its step
    origin: Array  # the number of each among the given points

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Array | slice) -> Self:
        part = self.data[index]
        return type(self)(part.reweighted(1 / part.weights.sum()), self.spread[index], self.origin[index])

    @property
    def seen(self) -> Coreset:
        return replace(self.data, points=self.spread)


def projected(
    data: Coreset, known: Array, steps_are_gaps: bool, rng: np.random.Generator, stages: Stages
) -> tuple[Projection, Points, Array]:
    """The projection, the points, and the place among them of each point of `data`."""
    first, place_of = _distinct(data.points)
    columns = None if steps_are_gaps else related_features(data.points, first, known)
    if columns is not None:
        first, place_of = _distinct(data.points[:, columns])
    totals = np.bincount(place_of, data.weights)
    scatter, weights = np.bincount(place_of, data.weights * data.scatter) / totals, totals / totals.sum()

    projection = Projection.of(data.points, first, weights, columns, rng)
    parts = stages.map(lambda part: projection(data.points[part]), in_parts(first))
    placed, left_out = zip(*parts, strict=True)
    unit = projection.frame.unit
    distinct = Coreset(np.concatenate(placed), weights, np.concatenate(left_out) + scatter / unit / unit)
    spread = distinct.points if steps_are_gaps else spread_over_steps(distinct, rng)
    return projection, Points(distinct, spread, first), place_of


def _distinct(points: Array) -> tuple[Array, Array]:
    words = as_float(points).view(np.uint32)
    factors = np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype=np.uint64) * 2 + 1
    hashes = np.einsum("ij,j->i", words, factors, dtype=np.uint64, casting="safe")
    hashes = (hashes ^ (hashes >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return np.unique(hashes, return_index=True, return_inverse=True)[1:]
