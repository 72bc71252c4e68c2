"""Approximate nearest neighbours: the points are kept in lists, and a row searches the few nearest lists.

Which lists a row searches depends on that row alone.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.neighbours import Search
from bigfkc.neighbours.integer_lists import Grid, IntegerLists
from bigfkc.neighbours.k_means import assign_nearest, k_means, split_rows
from bigfkc.neighbours.lists import NOT_FOUND, Lists, index_few_points
from bigfkc.stages import Stages
from bigfkc.values import Array, Value

_MIN_MEAN_LIST_SIZE = 96
_MIN_MEAN_LIST_SIZE_QUICK = 24
_MIN_LIST_SIZE = 8  # A list with fewer points counts as nearly empty.
_SAMPLE_PER_LIST_AND_ROUND = 10  # This sets the number of points on which k-means finds the lists' centres.


@dataclass(frozen=True, eq=False)
class InvertedFile(Value, name="inverted-file"):
    """A division of points into lists, each with a centre. It does not hold the points themselves."""

    centres: Array  # (n_lists, n_coordinates) float32
    list_of: Array  # (n_points,) uint16: the list that each point is in
    n_probes: int  # the number of lists that a row searches
    # A list whose centre is this many times farther than the nearest, in squared distance, is not searched.
    farthest: float = np.inf

    @classmethod
    def fit(
        cls, points: Array, n_probes: int, rng: np.random.Generator, stages: Stages, *, quick: bool = False
    ) -> Self:
        """Find the lists by k-means. For a quick search they are shorter, and more rounds make them even."""
        n_points = len(points)
        if quick:
            wanted = 32 * round((n_points * n_probes) ** 0.5 / 25)
            n_lists = min(wanted, n_points // _MIN_MEAN_LIST_SIZE_QUICK)
            rounds = 8
        else:
            n_lists = min(n_points // _MIN_MEAN_LIST_SIZE, round(1.4 * n_points**0.5))
            rounds = 3
        n_lists = max(n_lists, 1)
        sample = points[rng.permutation(n_points)[: _SAMPLE_PER_LIST_AND_ROUND * rounds * n_lists]]
        centres = k_means(sample, np.ones(len(sample)), sample[:n_lists], rounds, stages)[0]
        used, list_of = np.unique(assign_nearest(Lists(centres), points, stages), return_inverse=True)
        return cls(centres[used], list_of.astype(np.uint16), min(n_probes, len(used)))

    def with_more_points(self, points: Array) -> Self:
        """Return a copy in which each of these further points has joined the nearest list."""
        nearest = Lists(self.centres)(points, 1)[0][:, 0]
        return replace(self, list_of=np.r_[self.list_of, nearest].astype(np.uint16))

    def select_points(self, kept: Array, points: Array) -> Self:
        """Return the lists of `points[kept]`, without nearly empty ones, which would waste a probe."""
        counts = np.bincount(self.list_of[kept], minlength=len(self.centres))
        centres = self.centres[counts >= min(_MIN_LIST_SIZE, counts.max())]
        nearest = Lists(centres)(points[kept], 1)[0][:, 0]
        return type(self)(centres, nearest.astype(np.uint16), min(self.n_probes, len(centres)), self.farthest)

    def build_search(self, points: Array, *, quick: bool = False) -> Search:
        """Index the points. A quick search halves the arithmetic, but equal points are not quite 0 apart."""
        centres = index_few_points(self.centres) if quick else Lists(self.centres)
        lists = Lists(points, self.list_of, self.centres, by_products=quick)

        def search(rows: Array, k: int) -> tuple[Array, Array]:
            near_lists, d2 = centres(rows, self.n_probes)
            return lists(rows, k, self._choose_probes(near_lists, d2), d2)

        return search

    def build_integer_search(self, points: Array, grid: Grid) -> Search:
        """Index the points for the quickest search, which allows up to four neighbours and four probes."""
        centres = IntegerLists(self.centres, grid)
        lists = IntegerLists(points, grid, self.list_of, len(self.centres))

        def search(rows: Array, k: int) -> tuple[Array, Array]:
            on_grid = grid.round(rows)
            probes = self._choose_probes(*centres.search(rows, on_grid))
            nearest, d2 = lists.search(rows, on_grid, probes)
            return np.ascontiguousarray(nearest[:, :k]), np.ascontiguousarray(d2[:, :k])

        return search

    def find_knn(self, points: Array, k: int, stages: Stages) -> tuple[Array, Array]:
        """Return each point's k nearest others. If the lists hold too few, the last one is repeated."""
        search = self.build_search(points)
        order = np.argsort(self.list_of, kind="stable")
        nearest, d2 = np.empty((len(points), k), np.int32), np.empty((len(points), k), np.float32)

        def fill(part: Array) -> None:
            numbers, distances = search(points[part], k + 1)
            if (distances[:, -1] >= NOT_FOUND).any():
                n_found = (distances < NOT_FOUND).sum(axis=1, keepdims=True)
                ranks = np.minimum(np.arange(k + 1), n_found - 1)
                numbers = np.take_along_axis(numbers, ranks, 1)
                distances = np.take_along_axis(distances, ranks, 1)
            nearest[part], d2[part] = numbers[:, 1:], distances[:, 1:]

        stages.map(fill, split_rows(order))
        return nearest, d2

    def _choose_probes(self, near_lists: Array, d2: Array) -> Array:
        """Return the lists that each row searches, with -1 in place of those that lie too far."""
        limits = self._farthest_by_list.take(near_lists[:, 0]) * (d2[:, 0] + np.float32(1e-30))
        probes = np.empty((len(d2), self.n_probes), np.int32)
        for rank in range(self.n_probes):
            # A negated True has every bit set, so the `|` gives -1 without a branch.
            probes[:, rank] = near_lists[:, rank] | -(d2[:, rank] > limits).view(np.int8)
        return probes

    @cached_property
    def _farthest_by_list(self) -> Array:
        """`farthest` for each nearest list. A short list has no limit, or a row would find too few points."""
        is_short = np.bincount(self.list_of, minlength=len(self.centres)) < _MIN_LIST_SIZE
        return np.where(is_short, np.inf, self.farthest).astype(np.float32)
