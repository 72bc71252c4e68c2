"""Lloyd's iteration, on any index of the centres."""

from collections.abc import Callable

import numpy as np

from bigfkc.neighbours import Search
from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.groups import group_means, without_gaps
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
