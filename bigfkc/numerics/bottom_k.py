"""Bottom-k sampling: keep the rows with the lowest keys in each group.

If the keys are uniform random draws, each group's rows are a uniform sample of it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bigfkc.values import Array

_MAX_SORTED_PER_QUOTA = 16  # With more rows than this for each one kept, filter them before sorting.


@dataclass(frozen=True, eq=False)
class BottomK:
    """A sample sorted by group, then key, then row. Samples merge in any order and any grouping."""

    quotas: Array  # (n_groups,): the most rows that each group keeps
    groups: Array = field(default_factory=lambda: np.empty(0, np.int32))
    keys: Array = field(default_factory=lambda: np.empty(0))
    rows: Array = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def from_rows(
        cls, quotas: Array, groups: Array, keys: Array, rows: Array, *, distinct: bool = False
    ) -> Self:
        """With `distinct`, only the first row of a group counts among those with one key."""
        if len(rows) > _MAX_SORTED_PER_QUOTA * max(quotas.sum(), 1):
            # A sample of any subset bounds the keys that can stay, so most rows need not be sorted.
            subset = cls.from_rows(quotas, groups[::8], keys[::8], rows[::8], distinct=distinct)
            may_stay = np.flatnonzero(keys <= subset.bounds[groups])
            groups, keys, rows = groups[may_stay], keys[may_stay], rows[may_stay]
        order = np.lexsort((rows, keys, groups))
        if distinct:
            order = order[(np.diff(groups[order], prepend=-1) != 0) | (np.diff(keys[order], prepend=0) != 0)]
        kept = order[rank_within_groups(groups[order]) < quotas[groups[order]]]
        return cls(quotas, groups[kept], keys[kept], rows[kept])

    @classmethod
    def from_blocks(
        cls, quotas: Array, blocks: Iterable[tuple[Array, Array, Array]], *, distinct: bool = False
    ) -> Self:
        """Sample from blocks of groups, keys and rows, in time that is linear in their total length."""
        sample = cls(quotas)
        bounds = sample.bounds
        pending: list[Self] = []
        n_pending = 0
        for groups, keys, rows in blocks:
            may_stay = keys <= bounds[groups]
            pending.append(cls(quotas, groups[may_stay], keys[may_stay], rows[may_stay]))
            n_pending += int(may_stay.sum())
            if n_pending > quotas.sum():
                sample = sample.merge(*pending, distinct=distinct)
                bounds = sample.bounds
                pending, n_pending = [], 0
        return sample.merge(*pending, distinct=distinct)

    def merge(self, *others: Self, distinct: bool = False) -> Self:
        columns = zip(*((part.groups, part.keys, part.rows) for part in (self, *others)), strict=True)
        return self.from_rows(self.quotas, *map(np.concatenate, columns), distinct=distinct)

    @property
    def ranks(self) -> Array:
        """Each entry's rank within its group, from 0."""
        return rank_within_groups(self.groups)

    @property
    def bounds(self) -> Array:
        """For each group, the key above which no row can enter any more."""
        bounds = np.where(self.quotas > 0, np.inf, -np.inf)
        is_last = self.ranks == self.quotas[self.groups] - 1
        bounds[self.groups[is_last]] = self.keys[is_last]
        return bounds

    def find_span(self, group: int) -> slice:
        return slice(*np.searchsorted(self.groups, [group, group + 1]))

    def get_rows(self, group: int) -> Array:
        return self.rows[self.find_span(group)]


def rank_within_groups(sorted_groups: Array) -> Array:
    """Return each entry's rank among the entries of its group."""
    return np.arange(len(sorted_groups)) - np.searchsorted(sorted_groups, sorted_groups)


def allocate_quotas(sizes: Array, total: int) -> Array:
    """Return quotas that sum to `total`, or to all the sizes, and are as nearly equal as the sizes allow."""
    quotas = np.zeros(len(sizes), np.int64)
    remaining = total
    # The smallest groups go first, so that any remainder goes to the largest.
    for n_served, group in enumerate(np.argsort(sizes, kind="stable")):
        quotas[group] = min(sizes[group], remaining // (len(sizes) - n_served))
        remaining -= quotas[group]
    return quotas
