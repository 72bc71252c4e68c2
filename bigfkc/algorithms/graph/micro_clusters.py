"""Small groups of points, and the links along which they merge."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.numerics.distances import sq_differences
from bigfkc.values import Array, Value

_TILE = 256


@dataclass(frozen=True, eq=False)
class MicroClusters(Value, name="graph-micro-clusters"):
    of_points: Array  # (n_points,): each point's
    means: Array  # (n, n_coordinates) float32
    mass: Array  # (n,), summing to 1
    volume: Array  # (n,): the size by which links are judged, on the scale of the edges
    ends: Array  # (2, n_edges): the graph between them, in both directions and with loops
    strengths: Array  # (n_edges,), summing to 1
    layout: Array | None = None  # (n, n_dimensions) float32

    @classmethod
    def of(
        cls,
        of_points: Array,
        means: Array,
        mass: Array,
        edges: Any,
        volume: Array | None,
        layout: Array | None,
    ) -> "MicroClusters":
        """Without a volume, that of the edges is taken."""
        edges = edges.tocoo()
        ends, strengths = np.array(edges.coords, np.int16), edges.data / max(edges.data.sum(), 1e-30)
        if volume is None:
            volume = np.bincount(ends[0], strengths, len(means)) + 1e-3 / len(means)
        arrays = mass / mass.sum(), volume / volume.sum(), ends, strengths.astype(np.float32)
        return cls(of_points.astype(np.int16), means, *arrays, layout)

    def __len__(self) -> int:
        return len(self.means)

    def links(self) -> Array:
        """Dense: the edges, which know the borders, and fainter links to all that lie near.

        The faint links order the merges of parts that no edge joins, and keep specks from lasting.
        """
        links, volume = sq_differences(self.means, self.means), self.volume.astype(np.float32)
        tiles, rank = [slice(at, at + _TILE) for at in range(0, len(self), _TILE)], min(4, len(self) - 1)
        spacing = np.concatenate([np.partition(links[tile], rank)[:, rank] ** 0.5 for tile in tiles]) + 1e-15
        for tile in tiles:
            near = 1 / (1 + np.minimum(links[tile] / spacing / spacing[tile, None], 1e6))
            if self.layout is None:
                near *= near * near
            else:
                near /= (2 + sq_differences(self.layout[tile], self.layout)) ** 2
            links[tile] = near * volume * volume[tile, None]
        share = tuning.FAINT_LINKS if self.layout is None else tuning.LAYOUT_LINKS
        links *= np.float32(share / links.sum())
        links += np.float32(1e-35)
        links[tuple(self.ends)] += self.strengths
        return links
