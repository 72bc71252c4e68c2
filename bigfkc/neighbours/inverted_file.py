"""Approximate nearest neighbours: the points are kept in lists, and a row searches the few nearest lists.

Which lists a row searches depends on that row alone.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.neighbours import Search
from bigfkc.neighbours.integer_lists import Grid, IntegerLists
from bigfkc.neighbours.k_means import in_parts, k_means, nearest_of
from bigfkc.neighbours.lists import NOT_FOUND, Lists, among_few
from bigfkc.stages import Stages
from bigfkc.values import Array, Value

_LEAST_PER_LIST, _FEWEST_KEPT = 96, 8


@dataclass(frozen=True, eq=False)
class InvertedFile(Value, name="inverted-file"):
    """How some points, which it does not hold, are divided into lists."""

    centres: Array  # (n_lists, n_coordinates) float32
    list_of: Array  # (n_points,) uint16
    n_probes: int  # the lists that a row searches
    # A list whose centre is this many times farther than the nearest, in squared distance, is not searched.
    farthest: float = np.inf

    @classmethod
    def of(
        cls, points: Array, n_probes: int, rng: np.random.Generator, stages: Stages, *, quick: bool = False
    ) -> Self:
        """For a quick search the lists are shorter, and more time goes into making them even."""
        if quick:
            n_lists, rounds = min(32 * round((len(points) * n_probes) ** 0.5 / 25), len(points) // 24), 8
        else:
            n_lists, rounds = min(len(points) // _LEAST_PER_LIST, round(1.4 * len(points) ** 0.5)), 3
        few = points[rng.permutation(len(points))[: (10 * rounds) * max(n_lists, 1)]]
        centres = k_means(few, np.ones(len(few)), few[: max(n_lists, 1)], rounds, stages)[0]
        used, list_of = np.unique(nearest_of(Lists(centres), points, stages), return_inverse=True)
        return cls(centres[used], list_of.astype(np.uint16), min(n_probes, len(used)))

    def with_more(self, points: Array) -> Self:
        """Each further point joins the nearest list."""
        nearest = Lists(self.centres)(points, 1)[0][:, 0]
        return replace(self, list_of=np.r_[self.list_of, nearest].astype(np.uint16))

    def only(self, kept: Array, points: Array) -> Self:
        """For the points that the mask keeps. A list that is left all but empty would waste a probe."""
        counts = np.bincount(self.list_of[kept], minlength=len(self.centres))
        centres = self.centres[counts >= min(_FEWEST_KEPT, counts.max())]
        nearest = Lists(centres)(points[kept], 1)[0][:, 0]
        return type(self)(centres, nearest.astype(np.uint16), min(self.n_probes, len(centres)), self.farthest)

    def over(self, points: Array, *, quick: bool = False) -> Search:
        """A quick search does half the arithmetic, but a row equal to a point is not quite at zero."""
        centres = among_few(self.centres) if quick else Lists(self.centres)
        lists = Lists(points, self.list_of, self.centres, by_products=quick)

        def search(rows: Array, k: int) -> tuple[Array, Array]:
            near_lists, d2 = centres(rows, self.n_probes)
            return lists(rows, k, self._probes(near_lists, d2), d2)

        return search

    def over_integers(self, points: Array, grid: Grid) -> Search:
        """The quickest search, for up to four neighbours and four probes."""
        centres = IntegerLists(self.centres, grid)
        lists = IntegerLists(points, grid, self.list_of, len(self.centres))

        def search(rows: Array, k: int) -> tuple[Array, Array]:
            on_grid = grid.round(rows)
            nearest, d2 = lists.search(rows, on_grid, self._probes(*centres.search(rows, on_grid)))
            return np.ascontiguousarray(nearest[:, :k]), np.ascontiguousarray(d2[:, :k])

        return search

    def _probes(self, near_lists: Array, d2: Array) -> Array:
        """The lists that each row searches, with -1 in place of those that lie too far."""
        limits = self._farthest_by_list.take(near_lists[:, 0]) * (d2[:, 0] + np.float32(1e-30))
        probes = np.empty((len(d2), self.n_probes), np.int32)
        for rank in range(self.n_probes):
            probes[:, rank] = near_lists[:, rank] | -(d2[:, rank] > limits).view(np.int8)
        return probes

    @cached_property
    def _farthest_by_list(self) -> Array:
        """A row whose nearest list is short must search on, or it would find too few points."""
        is_short = np.bincount(self.list_of, minlength=len(self.centres)) < _FEWEST_KEPT
        return np.where(is_short, np.inf, self.farthest).astype(np.float32)

    def among(self, points: Array, k: int, stages: Stages) -> tuple[Array, Array]:
        """Each point's k nearest others. Where the lists hold too few, the last one found is repeated."""
        search, order = self.over(points), np.argsort(self.list_of, kind="stable")
        nearest, d2 = np.empty((len(points), k), np.int32), np.empty((len(points), k), np.float32)

        def fill(part: Array) -> None:
            found, distances = search(points[part], k + 1)
            if (distances[:, -1] >= NOT_FOUND).any():
                ranks = np.minimum(np.arange(k + 1), (distances < NOT_FOUND).sum(axis=1, keepdims=True) - 1)
                found, distances = (np.take_along_axis(a, ranks, 1) for a in (found, distances))
            nearest[part], d2[part] = found[:, 1:], distances[:, 1:]

        stages.map(fill, in_parts(order))
        return nearest, d2
