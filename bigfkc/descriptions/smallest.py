"""The rows with the smallest keys in each cluster. With uniform draws for keys, that is a bottom-k sample."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from bigfkc.values import Array

_SORTED_OUTRIGHT = 16  # times the entries that can stay


def uniform_draws(rows: Array) -> Array:
    """A number in [0, 1) that depends on the row's number alone: SplitMix64's output."""
    mixed = (rows.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return ((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@dataclass(frozen=True, eq=False)
class Smallest:
    """Entries are sorted by cluster, then key, then row. Merges in any grouping."""

    most: int  # for each cluster
    clusters: Array = field(default_factory=lambda: np.empty(0, np.int32))
    keys: Array = field(default_factory=lambda: np.empty(0))
    rows: Array = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of(cls, most: int, clusters: Array, keys: Array, rows: Array) -> Self:
        n_clusters = int(clusters.max(initial=0)) + 1
        if len(rows) > _SORTED_OUTRIGHT * max(most, 1) * n_clusters:
            # Any part of the rows bounds the keys that can stay, and that spares sorting most of them.
            part = cls.of(most, clusters[::8], keys[::8], rows[::8])
            may_stay = np.flatnonzero(keys <= part.bounds(n_clusters)[clusters])
            clusters, keys, rows = clusters[may_stay], keys[may_stay], rows[may_stay]
        order = np.lexsort((rows, keys, clusters))
        kept = order[_ranks(clusters[order]) < most]
        return cls(most, clusters[kept], keys[kept], rows[kept])

    def merge(self, *others: Self) -> Self:
        columns = zip(*((part.clusters, part.keys, part.rows) for part in (self, *others)), strict=True)
        return self.of(self.most, *map(np.concatenate, columns))

    @property
    def ranks(self) -> Array:
        """Each entry's place in its cluster."""
        return _ranks(self.clusters)

    def bounds(self, n_clusters: int) -> Array:
        """For each cluster, the key above which no row can enter any more."""
        bounds, last = np.full(n_clusters, np.inf), self.ranks == self.most - 1
        bounds[self.clusters[last]] = self.keys[last]
        return bounds

    def span(self, cluster: int) -> slice:
        return slice(*np.searchsorted(self.clusters, [cluster, cluster + 1]))

    def rows_of(self, cluster: int) -> Array:
        return self.rows[self.span(cluster)]


def _ranks(ascending: Array) -> Array:
    return np.arange(len(ascending)) - np.searchsorted(ascending, ascending)
