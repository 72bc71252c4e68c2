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
    """A tree. Its nodes are the leaves, and then the group that each step makes, so the root comes last."""

    n_leaves: int
    pairs: Array  # (n_steps, 2): the group that is kept and the one that it takes in, each named by a leaf
    closeness: Array  # (n_steps,), falling

    @property
    def root(self) -> int:
        return 2 * self.n_leaves - 2

    def groups(self, steps: int) -> Array:
        """For each leaf, the leaf that names its group after these steps."""
        name = list(range(self.n_leaves))
        for kept, gone in self.pairs[:steps][::-1].tolist():
            name[gone] = name[kept]
        return np.array(name)

    @cached_property
    def children(self) -> Array:
        """Shape (n_steps, 2): the nodes that each step joins."""
        node_of, children = list(range(self.n_leaves)), []
        for node, (kept, gone) in enumerate(self.pairs.tolist(), self.n_leaves):
            children.append((node_of[kept], node_of[gone]))
            node_of[kept] = node
        return np.array(children, np.intp).reshape(-1, 2)

    @cached_property
    def parents(self) -> Array:
        """Each node's. The root is its own."""
        parents = np.arange(2 * self.n_leaves - 1)
        parents[self.children] = np.arange(self.n_leaves, len(parents))[:, None]
        return parents

    @cached_property
    def spans(self) -> Array:
        """Shape (2, n_nodes): where each node starts and stops, in an order that makes each node a run."""
        sizes = [1] * self.n_leaves
        for left, right in self.children.tolist():
            sizes.append(sizes[left] + sizes[right])
        starts = [0] * len(sizes)
        for node, (left, right) in reversed(list(enumerate(self.children.tolist(), self.n_leaves))):
            starts[left] = starts[node]
            starts[right] = starts[node] + sizes[left]
        return np.array([starts, np.add(starts, sizes)])

    @property
    def places(self) -> Array:
        """Each leaf's place in that order."""
        return self.spans[0, : self.n_leaves]

    def sums(self, values: Array) -> Array:
        """The leaves' values, summed over each node."""
        sums = values.tolist()
        for left, right in self.children.tolist():
            sums.append(sums[left] + sums[right])
        return np.array(sums)

    def at_common_ancestors(self, values: Array) -> Array:
        """For two places, the value of the first node that holds the leaves at both."""
        starts, stops = self.spans.tolist()
        table = np.diag(values[np.argsort(self.places)])
        for node, (left, right) in enumerate(self.children.tolist(), self.n_leaves):
            one, other = slice(starts[left], stops[left]), slice(starts[right], stops[right])
            table[one, other] = table[other, one] = values[node]
        return table

    def owners(self, nodes: Array) -> Array:
        """For each leaf, the position in `nodes` of the smallest that holds it, or -1. The last wins ties."""
        starts, stops = self.spans[:, nodes]
        owners = np.full(self.n_leaves, -1)
        for position in np.argsort(starts - stops, kind="stable").tolist():
            owners[starts[position] : stops[position]] = position
        return owners[self.places]


def by_links(links: Array, volume: Array, power: float) -> Merges:
    """First the pair with the most links for (volume × volume)^power. Unlinked groups stay apart.

    `links` is float32, and is overwritten.
    """
    volume = np.maximum(volume / volume.sum(), 1e-10).astype(np.float64)
    scale = (volume**-power).astype(np.float32)
    links *= scale
    links *= scale[:, None]
    return _merges(links, volume, power)


def by_average(closeness: Array, sizes: Array) -> Merges:
    """First the pair whose leaves are closest on average. It overwrites `closeness`, positive float32."""
    return _merges(closeness, sizes, 1.0)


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
