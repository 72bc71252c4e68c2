"""Drawing a set number of rows from each group, in one pass and in any order."""

import numpy as np

from bigfkc.values import Array


def equal_shares(sizes: Array, total: int) -> Array:
    """Whole numbers that sum to `total`, or to all the sizes, and are as nearly equal as the sizes allow."""
    shares, left = np.zeros(len(sizes), np.int64), total
    for place, group in enumerate(np.argsort(sizes, kind="stable")):  # so any remainder goes to the largest
        shares[group] = min(sizes[group], left // (len(sizes) - place))
        left -= shares[group]
    return shares


class Lowest:
    """Each group's rows of lowest key, up to the group's quota."""

    def __init__(self, quotas: Array) -> None:
        self._quotas, self._bars = quotas, np.where(quotas > 0, np.inf, -np.inf)
        self._held = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
        self._n_new = 0

    def add(self, numbers: Array, groups: Array, keys: Array) -> None:
        near = keys <= self._bars[groups]
        self._held.append((numbers[near], groups[near], keys[near]))
        self._n_new += int(near.sum())
        if self._n_new > self._quotas.sum():  # sorting no more often than this keeps the pass linear
            self.chosen()

    def chosen(self) -> tuple[Array, Array, Array]:
        """The rows' numbers, their groups, and their ranks in their groups, by group and then by key."""
        numbers, groups, keys = map(np.concatenate, zip(*self._held, strict=True))
        order = np.lexsort((numbers, keys, groups))
        ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        within = ranks < self._quotas[groups[order]]
        kept, ranks = order[within], ranks[within]
        last = kept[ranks == self._quotas[groups[kept]] - 1]
        self._bars[groups[last]] = keys[last]
        self._held, self._n_new = [(numbers[kept], groups[kept], keys[kept])], 0
        return numbers[kept], groups[kept], ranks
