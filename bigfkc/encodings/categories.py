"""Categories: each level is a point, about equally far from every other."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.values import Array, Value

MOST_WIDTH, ALL_WIDTHS = 32, 1024  # of one category; of all together, unless they are very many
RARE_SHARE = 1 / 1024
MISSING, MISSING_NAME, OTHER_NAME = -1.0, "(missing)", "(other)"


def most_width(n_categories: int) -> int:
    return max(4, min(MOST_WIDTH, ALL_WIDTHS // max(1, n_categories)))


@dataclass(frozen=True, eq=False)
class Category(Value, name="encoded-category"):
    """The commonest levels have an axis each, and rare and unseen ones share the last.

    Levels between the two, for which there is no axis left, have random directions.
    """

    feature: int
    codes: Array  # of the levels that are not rare, the commonest first
    vectors: Array  # (len(codes) + 1, width); the last is for all others
    names: tuple[str, ...] = ()  # of the levels that have an axis

    @classmethod
    def fitted(cls, feature: int, rows: Array, weights: Array, most_width: int) -> Self:
        codes, levels, counts = np.unique(_codes(rows[:, feature]), return_inverse=True, return_counts=True)
        shares = np.bincount(levels, weights) / weights.sum()
        order = np.argsort(-shares, kind="stable")
        order = order[(shares[order] >= RARE_SHARE) & ((counts[order] > 1) | (shares[order] >= 0.01))]
        axes = np.eye(min(len(order) + 1, most_width))
        more = np.random.default_rng(feature).standard_normal((len(order) + 1 - len(axes), len(axes)))
        vectors = np.r_[axes[:-1], more / np.linalg.norm(more, axis=1, keepdims=True), axes[-1:]]
        # One factor gives the whole a number's variance. One for each level would let the rarest rule.
        variance = 1 - shares[order] @ shares[order] - (1 - shares[order].sum()) ** 2
        return cls(feature, codes[order], (vectors / np.sqrt(max(variance, 0.5))).astype(np.float32))

    @property
    def width(self) -> int:
        return self.vectors.shape[1]

    def levels(self, rows: Array) -> Array:
        """Each row's place in `vectors`."""
        ascending, places = self._lookup
        at = np.searchsorted(ascending, codes := _codes(rows[:, self.feature]))
        return np.where(ascending[at] == codes, places[at], len(self.codes))

    def encode(self, rows: Array) -> Array:
        return self.vectors.take(self.levels(rows), axis=0)

    @cached_property
    def _lookup(self) -> tuple[Array, Array]:
        codes = np.r_[self.codes, np.inf]
        return np.sort(codes), np.argsort(codes)


def _codes(cells: Array) -> Array:
    return np.where(np.isfinite(cells), cells, MISSING)
