"""Lloyd's iteration, on any index of the centres.

MERGED neighbours.condensing: Many weighted points as few: k-means whose seeds also cover small, distant groups.
"""

from collections.abc import Callable

import numpy as np

from bigfkc.neighbours import Search
from bigfkc.neighbours.exact import Neighbours, farthest_first
from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.centring import Centring, as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import distinct, draw_distinct, sq_norms
from bigfkc.numerics.groups import group_means, without_gaps
from bigfkc.numerics.lanes import in_place
from bigfkc.stages import Stages
from bigfkc.values import Array

_PART = 8192  # rows for one thread at a time


def k_means(
    points: Array,
    weights: Array,
    centres: Array,
    rounds: int,
    stages: Stages,
    index: Callable[[Array], Search] = Lists,
) -> tuple[Array, Array]:
    """The centres after some rounds, less any that lost all their points, and the centre of each point."""
    for _ in range(rounds):
        group_of = without_gaps(nearest_of(index(centres), points, stages))
        centres = group_means(points, weights, group_of)
    return centres, group_of


def nearest_of(search: Search, points: Array, stages: Stages) -> Array:
    return np.concatenate(stages.map(lambda part: search(part, 1)[0][:, 0], in_parts(points)))


def in_parts(rows: Array) -> list[Array]:
    return np.split(rows, range(_PART, len(rows), _PART))


_SEARCH_VALUES = 2**19  # framed at a time, which keeps them in cache
_FEW_SEEDS = 256  # too few for a pruned search to repay its compiling


def coreset_of(data: Coreset, size: int, rng: np.random.Generator, rounds: int = 1) -> Coreset:
    """At most `size` points with the same total weight, mean and variance, to the points' own precision."""
    return cells_of(data, size, rng, rounds)[0]


def cells_of(data: Coreset, size: int, rng: np.random.Generator, rounds: int = 1) -> tuple[Coreset, Array]:
    """The coreset, and the place in it of each point."""
    if len(data) <= size:
        return data, np.arange(len(data))
    points, frame = as_float(data.points), Centring.of(data.points)
    drawn = draw_distinct(data.weights, 2 * size, rng)
    seeds = drawn[distinct(points[drawn])[: max(1, size - max(1, size // 8))]]
    cell_of, d2 = _assign(points, points[seeds], frame)

    # Seeds drawn by weight miss a small group however far away it is; seeds taken by distance find it first.
    n_far = min(len(points), max(len(points) // 16, size // 2, 1))
    far = np.sort(np.argpartition(d2, -n_far)[-n_far:])
    far_cells = cell_of[far]
    added = farthest_first(frame(points[far]), d2[far], far_cells, len(seeds), size - len(seeds))
    cell_of[far] = far_cells
    condensed = _means(data, points, cell_of, points[np.r_[seeds, far[added]]])
    if rounds == 1:
        return condensed, without_gaps(cell_of)
    cell_of = k_means(frame(points), data.weights, frame(condensed.points), rounds - 1, Stages(), _index)[1]
    return _means(data, points, cell_of, points[np.unique(cell_of, return_index=True)[1]]), cell_of


def _index(seeds: Array) -> Search:
    return Lists(seeds) if len(seeds) <= _FEW_SEEDS else Neighbours(seeds)


def _assign(points: Array, seeds: Array, frame: Centring) -> tuple[Array, Array]:
    search = _index(frame(seeds))
    step = max(4096, _SEARCH_VALUES // points.shape[1])
    found = [search(frame(points[first : first + step]), 1) for first in range(0, len(points), step)]
    cell_of, d2 = zip(*found, strict=True)
    return np.concatenate(cell_of).ravel(), np.concatenate(d2).ravel()


def _means(data: Coreset, points: Array, cell_of: Array, seeds: Array) -> Coreset:
    """Sums are taken about the seeds, so duplicates keep their exact value and nothing cancels."""
    shift, squares = np.zeros(seeds.shape), np.zeros(seeds.shape)
    _add_offsets(points, data.weights, cell_of, seeds, shift, squares)
    weights = np.bincount(cell_of, data.weights, len(seeds))
    inner = np.bincount(cell_of, data.weights * data.scatter, len(seeds))
    divisors = np.where(weights > 0, weights, 1)
    shift /= divisors[:, None]
    scatter = np.maximum(squares.sum(axis=1) / divisors - sq_norms(shift), 0) + inner / divisors
    shift += seeds
    return Coreset(shift.astype(points.dtype), weights, scatter)[weights > 0]


@in_place
def _add_offsets(
    points: Array, weights: Array, cell_of: Array, seeds: Array, sums: Array, squares: Array
) -> None:
    for i in range(len(points)):
        cell, weight = np.uintp(cell_of[i]), weights[i]
        for j in range(points.shape[1]):
            offset = np.float64(points[i, j]) - seeds[cell, j]
            sums[cell, j] += weight * offset
            squares[cell, j] += weight * offset * offset
