"""Lloyd's k-means on any index of the centres, and its use to condense weighted points into a coreset."""

from collections.abc import Callable

import numpy as np

from bigfkc.neighbours import Search
from bigfkc.neighbours.exact import Neighbours, farthest_first
from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.centring import Centring, as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import draw_distinct, find_distinct_rows, sq_norms
from bigfkc.numerics.groups import group_means, renumber_groups
from bigfkc.numerics.lanes import in_place
from bigfkc.stages import Stages
from bigfkc.values import Array

_ROWS_PER_PART = 8192  # A thread takes this many rows at a time.
_VALUES_PER_SEARCH = 2**19  # This many values are framed at a time, which keeps them in cache.
_MIN_ROWS_PER_SEARCH = 4096
_MAX_BRUTE_FORCE_SEEDS = 256  # Up to this many, a pruned search would not repay its compiling.


def k_means(
    points: Array,
    weights: Array,
    centres: Array,
    rounds: int,
    stages: Stages,
    index: Callable[[Array], Search] = Lists,
) -> tuple[Array, Array]:
    """Return the centres after some rounds, less any that lost all their points, and the points' labels."""
    for _ in range(rounds):
        labels = renumber_groups(assign_nearest(index(centres), points, stages))
        centres = group_means(points, weights, labels)
    return centres, labels


def assign_nearest(search: Search, points: Array, stages: Stages) -> Array:
    """Return the number of each point's nearest neighbour in the index, searching in parallel."""
    return np.concatenate(stages.map(lambda part: search(part, 1)[0][:, 0], split_rows(points)))


def split_rows(rows: Array) -> list[Array]:
    return np.split(rows, range(_ROWS_PER_PART, len(rows), _ROWS_PER_PART))


def build_coreset(data: Coreset, size: int, rng: np.random.Generator, rounds: int = 1) -> Coreset:
    """Condense the data to at most `size` points, by k-means whose seeds also cover small, distant groups.

    The total weight, the mean and the variance stay the same, to the precision of the points' dtype.
    """
    return build_coreset_with_cells(data, size, rng, rounds)[0]


def build_coreset_with_cells(
    data: Coreset, size: int, rng: np.random.Generator, rounds: int = 1
) -> tuple[Coreset, Array]:
    """Return the coreset, and each point's cell: the index of the coreset point that stands for it."""
    if len(data) <= size:
        return data, np.arange(len(data))
    points = as_float(data.points)
    frame = Centring.fit(data.points)
    drawn = draw_distinct(data.weights, 2 * size, rng)
    n_by_distance = max(1, size // 8)
    n_by_weight = max(1, size - n_by_distance)
    seeds = drawn[find_distinct_rows(points[drawn])[:n_by_weight]]
    cell_of, d2 = _assign_to_seeds(points, points[seeds], frame)

    # Seeds drawn by weight miss a small group however far away it is; seeds taken by distance find it first.
    n_far = min(len(points), max(len(points) // 16, size // 2, 1))
    far = np.sort(np.argpartition(d2, -n_far)[-n_far:])
    far_cells = cell_of[far]
    added = farthest_first(frame(points[far]), d2[far], far_cells, len(seeds), size - len(seeds))
    cell_of[far] = far_cells
    condensed = _summarise_cells(data, points, cell_of, points[np.r_[seeds, far[added]]])
    if rounds == 1:
        return condensed, renumber_groups(cell_of)
    cell_of = k_means(
        frame(points), data.weights, frame(condensed.points), rounds - 1, Stages(), _build_index
    )[1]
    first_points = np.unique(cell_of, return_index=True)[1]
    return _summarise_cells(data, points, cell_of, points[first_points]), cell_of


def _build_index(seeds: Array) -> Search:
    return Lists(seeds) if len(seeds) <= _MAX_BRUTE_FORCE_SEEDS else Neighbours(seeds)


def _assign_to_seeds(points: Array, seeds: Array, frame: Centring) -> tuple[Array, Array]:
    """Return each point's nearest seed, and their squared distance in the frame."""
    search = _build_index(frame(seeds))
    step = max(_MIN_ROWS_PER_SEARCH, _VALUES_PER_SEARCH // points.shape[1])
    parts = [search(frame(points[first : first + step]), 1) for first in range(0, len(points), step)]
    cell_of, d2 = zip(*parts, strict=True)
    return np.concatenate(cell_of).ravel(), np.concatenate(d2).ravel()


def _summarise_cells(data: Coreset, points: Array, cell_of: Array, seeds: Array) -> Coreset:
    """Return the mean, weight and scatter of each cell that is not empty.

    Sums are taken about the seeds, so duplicates keep their exact value and nothing cancels.
    """
    shift, squares = np.zeros(seeds.shape), np.zeros(seeds.shape)
    _add_offsets(points, data.weights, cell_of, seeds, shift, squares)
    weights = np.bincount(cell_of, data.weights, len(seeds))
    inner_scatter = np.bincount(cell_of, data.weights * data.scatter, len(seeds))
    divisors = np.where(weights > 0, weights, 1)
    shift /= divisors[:, None]
    scatter = np.maximum(squares.sum(axis=1) / divisors - sq_norms(shift), 0) + inner_scatter / divisors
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
