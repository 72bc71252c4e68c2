"""The points that a graph is built on: projected, with copies merged, in an order that is their own."""

import numpy as np

from bigfkc.kernels.graph.projection import Projection
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.numerics.centring import as_float
from bigfkc.numerics.components import components
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances
from bigfkc.stages import Stages
from bigfkc.values import Array

_TILE_ROWS = 8192
_PROBES, _PROBED_POINTS = 64, 30_000
_JUMP = 40.0  # copies lie at least this many times nearer to each other than to any other point
SURE_JUMP = 1000.0  # short of this, they may also be a tight cluster
_MOST_COPIES = 0.02  # of the points; a larger group is a tight cluster


def graph_points(
    data: Coreset, fewest: int, rng: np.random.Generator, stages: Stages, jump: float = _JUMP
) -> tuple[Projection, Coreset]:
    """Sorted by a hash of their values, so that neither the rows' order nor their repeats leave a trace.

    Any leading part is then a uniform sample. The weights sum to 1, and the scatter includes what the
    projection leaves out.
    """
    words = as_float(data.points).view(np.uint32)
    factors = np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype=np.uint64) * 2 + 1
    hashes = np.einsum("ij,j->i", words, factors, dtype=np.uint64, casting="safe")
    hashes = (hashes ^ (hashes >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
    totals = np.bincount(group, data.weights)
    scatter, weights = np.bincount(group, data.weights * data.scatter) / totals, totals / totals.sum()

    projection = Projection.of(data.points, first, weights, rng)
    tiles = np.split(first, range(_TILE_ROWS, len(first), _TILE_ROWS))
    placed, left_out = zip(*stages.map(lambda tile: projection(data.points[tile]), tiles), strict=True)
    unit = projection.frame.unit
    points = Coreset(np.concatenate(placed), weights, np.concatenate(left_out) + scatter / unit / unit)
    merged = _without_near_copies(points, jump, rng, stages)
    return projection, merged if len(merged) >= fewest else points


def _without_near_copies(data: Coreset, jump: float, rng: np.random.Generator, stages: Stages) -> Coreset:
    """Copies would be each other's only neighbours, and break the graph into crumbs."""
    if (radius2 := _sq_radius_of_copies(data.points[:_PROBED_POINTS], jump)) is None:
        return data
    nearest, d2 = InvertedFile.of(data.points, 2, rng, stages).among(data.points, 8, stages)
    close = d2 <= radius2
    group = components(np.c_[np.nonzero(close)[0], nearest[close]], len(data))
    _, first, group = np.unique(group, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return Coreset(
        data.points[first[order]], np.bincount(group, data.weights)[order], data.scatter[first[order]]
    )


def _sq_radius_of_copies(points: Array, jump: float) -> float | None:
    """Within a jump in the sorted distances from a few points to the others, if there is one."""
    depth = int(_MOST_COPIES * len(points)) + 1
    if depth < 2:
        return None
    exact = points.astype(np.float64)
    d2 = np.sort(np.partition(sq_distances(exact[:_PROBES], exact), depth)[:, : depth + 1])[:, 1:] + 1e-14
    ratios = d2[:, 1:] / d2[:, :-1]
    ranks = ratios.argmax(axis=1)
    # On a line, one neighbour is often far nearer than the next by chance.
    copied = np.flatnonzero((ratios.max(axis=1) > jump**2) & (ranks > 0))
    if len(copied) < 3:
        return None
    inside, outside = d2[copied, ranks[copied]], d2[copied, ranks[copied] + 1]
    return float(np.sqrt(np.median(inside) * np.median(outside)))
