"""Agglomerative clustering: groups merge in pairs, by their links, average closeness or Ward's criterion."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array, Value

_WARD = 0.0  # passed in place of a power, to select Ward's criterion


@dataclass(frozen=True, eq=False)
class Merges(Value, name="graph-merges"):
    """A tree. Its nodes are the leaves, and then the group that each step makes, so the root comes last.

    A leaf's *position* is its index in the order of a dendrogram, in which the leaves of a node are adjacent.
    """

    n_leaves: int
    pairs: Array  # (n_steps, 2): the group that is kept and the one that it absorbs, each named by a leaf
    closeness: Array  # (n_steps,), never rising

    @property
    def root(self) -> int:
        return 2 * self.n_leaves - 2

    @cached_property
    def children(self) -> Array:
        """The two nodes that each step joins, of shape (n_steps, 2)."""
        node_of = list(range(self.n_leaves))
        children = []
        for node, (kept, absorbed) in enumerate(self.pairs.tolist(), self.n_leaves):
            children.append((node_of[kept], node_of[absorbed]))
            node_of[kept] = node
        return np.array(children, np.intp).reshape(-1, 2)

    @cached_property
    def parents(self) -> Array:
        """Each node's parent. The root is its own parent."""
        parents = np.arange(2 * self.n_leaves - 1)
        parents[self.children] = np.arange(self.n_leaves, len(parents))[:, None]
        return parents

    @cached_property
    def spans(self) -> Array:
        """The positions at which each node's leaves start and stop, of shape (2, n_nodes)."""
        sizes = [1] * self.n_leaves
        for left, right in self.children.tolist():
            sizes.append(sizes[left] + sizes[right])
        starts = [0] * len(sizes)
        for node, (left, right) in reversed(list(enumerate(self.children.tolist(), self.n_leaves))):
            starts[left] = starts[node]
            starts[right] = starts[node] + sizes[left]
        return np.array([starts, np.add(starts, sizes)])

    @property
    def leaf_positions(self) -> Array:
        """Each leaf's position."""
        return self.spans[0, : self.n_leaves]

    def replay_merges(self, steps: int) -> Array:
        """Return, for each leaf, the leaf that names its group after this many steps."""
        group_of = list(range(self.n_leaves))
        for kept, absorbed in self.pairs[:steps][::-1].tolist():
            group_of[absorbed] = group_of[kept]
        return np.array(group_of)

    def sum_over_nodes(self, values: Array) -> Array:
        """Return the sum of the leaves' values in each node."""
        sums = values.tolist()
        for left, right in self.children.tolist():
            sums.append(sums[left] + sums[right])
        return np.array(sums)

    def tabulate_ancestors(self, values: Array) -> Array:
        """Return a table, indexed by two positions, of the value of those leaves' lowest common ancestor."""
        starts, stops = self.spans.tolist()
        table = np.diag(values[np.argsort(self.leaf_positions)])
        for node, (left, right) in enumerate(self.children.tolist(), self.n_leaves):
            in_left, in_right = slice(starts[left], stops[left]), slice(starts[right], stops[right])
            table[in_left, in_right] = table[in_right, in_left] = values[node]
        return table

    def label_leaves(self, nodes: Array) -> Array:
        """Give each leaf the index of the smallest of `nodes` that holds it, or -1. The last wins ties."""
        starts, stops = self.spans[:, nodes]
        labels = np.full(self.n_leaves, -1)
        for index in np.argsort(starts - stops, kind="stable").tolist():
            labels[starts[index] : stops[index]] = index
        return labels[self.leaf_positions]


def merge_by_links(links: Array, volume: Array, power: float) -> Merges:
    """Merge first the pair with the highest links / (volume × volume)^power. Unlinked groups stay apart.

    `links` is float32, and is overwritten.
    """
    volume = np.maximum(volume / volume.sum(), 1e-10).astype(np.float64)
    scale = (volume**-power).astype(np.float32)
    links *= scale
    links *= scale[:, None]
    return _build_tree(links, volume, power)


def merge_by_average(closeness: Array, sizes: Array) -> Merges:
    """Merge first the pair whose leaves are closest on average.

    `closeness` is positive and float32, and is overwritten.
    """
    return _build_tree(closeness, sizes, 1.0)


def merge_by_ward(means: Array, mass: Array) -> Merges:
    """Merge first the pair whose union adds least to the sum of squares."""
    mass = np.maximum(mass / mass.sum(), 1e-10)
    closeness = sq_differences(means.astype(np.float32), means.astype(np.float32))
    closeness /= max(closeness.max(), 1e-30)
    for row, row_mass in zip(closeness, mass, strict=True):
        row[:] = (1 / row_mass + 1 / mass) / np.maximum(row, 1e-20)
    return _build_tree(closeness, mass, _WARD)


def _build_tree(closeness: Array, sizes: Array, power: float) -> Merges:
    n = len(sizes)
    closeness = np.ascontiguousarray(closeness, np.float32)
    np.fill_diagonal(closeness, 0)
    best, partner = closeness.max(axis=1), closeness.argmax(axis=1)
    pairs, heights = np.empty((n - 1, 2), np.int32), np.empty(n - 1)
    n_steps = _agglomerate(closeness, sizes.astype(np.float64), power, best, partner, pairs, heights)
    return Merges(n, pairs[:n_steps], np.minimum.accumulate(heights[:n_steps]))


@in_place
def _agglomerate(
    closeness: Array, size: Array, power: float, best: Array, partner: Array, pairs: Array, heights: Array
) -> int:
    """Fill in `pairs` and `heights`, and return the number of merges.

    Each group remembers its closest `partner`, and their closeness in `best`. A union is never closer than
    both of its parts, so only the groups whose partner has just merged must search again.
    """
    n = len(size)
    for step in range(n - 1):
        a = 0
        for i in range(n):
            a = i if best[i] > best[a] else a
        if best[a] <= 0:
            return step
        b = partner[a]
        pairs[step, 0], pairs[step, 1] = a, b
        heights[step] = best[a]
        best[b] = 0

        union = size[a] + size[b]
        weight_a, weight_b = (size[a] / union) ** power, (size[b] / union) ** power
        for j in range(n):
            joined = 0.0
            if j != a and j != b and size[j] > 0:
                if power == _WARD:  # This is the update of Lance and Williams.
                    costs = (size[a] + size[j]) / closeness[a, j] + (size[b] + size[j]) / closeness[b, j]
                    joined = (union + size[j]) / (costs - size[j] / heights[step])
                else:
                    joined = weight_a * closeness[a, j] + weight_b * closeness[b, j]
                closeness[j, a], closeness[j, b] = joined, 0
            closeness[a, j] = joined
        size[a], size[b] = union, 0

        for i in range(n):
            if size[i] > 0 and (partner[i] == a or partner[i] == b):
                highest, closest = np.float32(0), i
                for j in range(n):
                    if closeness[i, j] > highest:
                        highest, closest = closeness[i, j], j
                best[i], partner[i] = highest, closest
    return n - 1
