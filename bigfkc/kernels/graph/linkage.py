"""Merging groups two at a time: along a graph's links, or by Ward's criterion where there are none."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bigfkc.numerics.distances import sq_distances, sq_norms
from bigfkc.values import Array

# At 1 this is the linkage of Paris, which is blind to size and lets specks outlast real clusters.
_VOLUME_POWER = 1.2


@dataclass(frozen=True, eq=False)
class Merges:
    n_leaves: int
    pairs: Array  # (n_steps, 2): the group that is kept and the one that it takes in, each named by a leaf
    closeness: Array  # (n_steps,)

    def groups(self, steps: int) -> Array:
        """For each leaf, the leaf that names its group after these steps."""
        name = list(range(self.n_leaves))
        for kept, gone in self.pairs[:steps][::-1].tolist():
            name[gone] = name[kept]
        return np.array(name)

    def cut(self, k: int) -> Array:
        return np.unique(self.groups(self.n_leaves - k), return_inverse=True)[1]


def by_links(links: Array, volume: Array) -> Merges:
    """First the pair with the most links for the product of their volumes. Unlinked groups stay apart."""
    links, volume = links.astype(np.float32), volume.astype(np.float64)
    scale = (volume**-_VOLUME_POWER).astype(np.float32)

    def joined(kept: int, gone: int) -> Array:
        links[kept] += links[gone]
        links[:, kept] = links[kept]
        volume[kept] += volume[gone]
        scale[kept] = volume[kept] ** -_VOLUME_POWER
        return links[kept] * scale * scale[kept]

    return _agglomerated(links * scale * scale[:, None], joined)


def by_ward(means: Array, mass: Array, part: Array | None = None) -> Merges:
    """First the pair whose union adds least to the sum of squares. Groups of different parts stay apart."""
    means, mass = means.astype(np.float64), mass.copy()
    part = np.zeros(len(mass)) if part is None else part

    def joined(kept: int, gone: int) -> Array:
        mass[kept] += mass[gone]
        means[kept] += (means[gone] - means[kept]) * (mass[gone] / mass[kept])
        return (1 / mass + 1 / mass[kept]) / (sq_norms(means - means[kept]) + 1e-30) * (part == part[kept])

    closeness = 1 / (sq_distances(means, means) + 1e-30)
    closeness *= 1 / mass + 1 / mass[:, None]
    closeness *= part == part[:, None]
    return _agglomerated(closeness, joined)


def _agglomerated(closeness: Array, joined: Callable[[int, int], Array]) -> Merges:
    """Each group remembers its closest, and only looks again when that may have changed."""
    np.fill_diagonal(closeness, 0)
    closest, best, alive = closeness.argmax(axis=1), closeness.max(axis=1), np.ones(len(closeness), bool)
    pairs, heights = [], []
    while best[kept := int(best.argmax())] > 0:
        gone = int(closest[kept])
        pairs.append((kept, gone))
        heights.append(best[kept])
        alive[kept] = alive[gone] = False
        row = joined(kept, gone) * alive
        closeness[kept] = closeness[:, kept] = row
        alive[kept], best[gone] = True, 0
        stale = np.flatnonzero(alive & ((closest == kept) | (closest == gone) | (row > best)))
        rows = closeness[stale] * alive
        closest[stale], best[stale] = rows.argmax(axis=1), rows.max(axis=1)
    return Merges(len(closeness), np.array(pairs, np.int32).reshape(-1, 2), np.array(heights, np.float64))
