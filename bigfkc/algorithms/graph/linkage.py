"""Merging groups two at a time: along a graph's links, or by Ward's criterion."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array, Value

_WARD = 0.0  # in place of a power


@dataclass(frozen=True, eq=False)
class Merges(Value, name="graph-merges"):
    n_leaves: int
    pairs: Array  # (n_steps, 2): the group that is kept and the one that it takes in, each named by a leaf
    closeness: Array  # (n_steps,), falling

    def groups(self, steps: int) -> Array:
        """For each leaf, the leaf that names its group after these steps."""
        name = list(range(self.n_leaves))
        for kept, gone in self.pairs[:steps][::-1].tolist():
            name[gone] = name[kept]
        return np.array(name)

    def cut(self, k: int) -> Array:
        return np.unique(self.groups(self.n_leaves - k), return_inverse=True)[1]

    def sums(self, values: Array) -> Array:
        """Shape (n_steps, 2): the leaves' values, summed over each group that a step joins."""
        place, starts, stops = self.spans
        running = np.r_[0, np.cumsum(values[np.argsort(place)], dtype=np.float64)]
        return running[stops] - running[starts]

    @cached_property
    def spans(self) -> tuple[Array, Array, Array]:
        """An order of the leaves in which every group is a run: each leaf's place, and the runs' ends."""
        totals, place, joined = [1] * self.n_leaves, [0] * self.n_leaves, []
        for kept, gone in self.pairs.tolist():
            joined.append((totals[kept], totals[gone]))
            totals[kept] += totals[gone]
        sizes = np.array(joined, int).reshape(-1, 2)
        for (kept, gone), size in zip(self.pairs[::-1].tolist(), sizes[::-1, 0].tolist(), strict=True):
            place[gone] = place[kept] + size
        starts = np.array(place)[self.pairs]
        return np.array(place), starts, starts + sizes


def by_links(links: Array, volume: Array, power: float) -> Merges:
    """First the pair with the most links for (volume × volume)^power. Unlinked groups stay apart.

    `links` is float32, and is overwritten.
    """
    volume = np.maximum(volume / volume.sum(), 1e-10).astype(np.float64)
    scale = (volume**-power).astype(np.float32)
    links *= scale
    links *= scale[:, None]
    return _merges(links, volume, power)


def by_ward(means: Array, mass: Array) -> Merges:
    """First the pair whose union adds least to the sum of squares."""
    mass = np.maximum(mass / mass.sum(), 1e-10)
    closeness = sq_differences(means.astype(np.float32), means.astype(np.float32))
    closeness /= max(closeness.max(), 1e-30)
    for row, own in zip(closeness, mass, strict=True):
        row[:] = (1 / own + 1 / mass) / np.maximum(row, 1e-20)
    return _merges(closeness, mass, _WARD)


def _merges(closeness: Array, size: Array, power: float) -> Merges:
    n, closeness = len(size), np.ascontiguousarray(closeness, np.float32)
    pairs, heights = np.empty((n - 1, 2), np.int32), np.empty(n - 1)
    np.fill_diagonal(closeness, 0)
    best, closest = closeness.max(axis=1), closeness.argmax(axis=1)
    steps = _agglomerate(closeness, size.astype(np.float64), power, best, closest, pairs, heights)
    return Merges(n, pairs[:steps], np.minimum.accumulate(heights[:steps]))


@in_place
def _agglomerate(
    closeness: Array, size: Array, power: float, best: Array, closest: Array, pairs: Array, heights: Array
) -> int:
    """Each group remembers its closest. A union is never closer than both parts, so few must look again."""
    n = len(size)
    for step in range(n - 1):
        a = 0
        for i in range(n):
            a = i if best[i] > best[a] else a
        if best[a] <= 0:
            return step
        b, both = closest[a], size[a] + size[closest[a]]
        pairs[step, 0], pairs[step, 1], heights[step] = a, b, best[a]
        of_a, of_b, best[b] = (size[a] / both) ** power, (size[b] / both) ** power, 0
        for j in range(n):
            joined = 0.0
            if j != a and j != b and size[j] > 0:
                if power == _WARD:  # the update of Lance and Williams
                    costs = (size[a] + size[j]) / closeness[a, j] + (size[b] + size[j]) / closeness[b, j]
                    joined = (both + size[j]) / (costs - size[j] / heights[step])
                else:
                    joined = of_a * closeness[a, j] + of_b * closeness[b, j]
                closeness[j, a], closeness[j, b] = joined, 0
            closeness[a, j] = joined
        size[a], size[b] = both, 0
        for i in range(n):
            if size[i] > 0 and (closest[i] == a or closest[i] == b):
                most, at = np.float32(0), i
                for j in range(n):
                    if closeness[i, j] > most:
                        most, at = closeness[i, j], j
                best[i], closest[i] = most, at
    return n - 1
