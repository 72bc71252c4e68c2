"""Each landmark's few nearest centres, so that a row's cost need not grow with the number of clusters."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from bigfkc.kernels.graph.landmarks import Placement
from bigfkc.numerics.lanes import compiled
from bigfkc.values import Array

_N_NEAR = 6
_TILE_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class NearCentres:
    """The other centres count as lying at their mean distance. Clusters are all but equidistant in the
    kernel's space, so little is lost."""

    WORTHWHILE: ClassVar[int] = 32  # clusters

    n_clusters: int
    clusters: Array  # (n_landmarks, _N_NEAR) int32
    gains: Array  # (n_landmarks, _N_NEAR) float32: by how much each is nearer than the others
    others: Array  # (n_landmarks,) float32

    @classmethod
    def of(cls, landmarks: Placement, of_cells: Array) -> Self:
        n, k = len(landmarks.nearest), of_cells.shape[1]
        clusters, near = np.empty((n, _N_NEAR), np.int32), np.empty((n, _N_NEAR), np.float32)
        totals = np.empty(n, np.float32)
        for first in range(0, n, step := max(1, _TILE_VALUES // k)):
            span, d2 = slice(first, first + step), landmarks[first : first + step].blend(of_cells)
            totals[span], rows = d2.sum(axis=1), np.arange(len(d2))
            for rank in range(_N_NEAR):
                clusters[span, rank] = nearest = d2.argmin(axis=1)
                near[span, rank], d2[rows, nearest] = d2[rows, nearest], np.inf
        others = np.maximum((totals - near.sum(axis=1)) / np.float32(k - _N_NEAR), near[:, -1])
        return cls(k, clusters, others[:, None] - near, others)

    def sparse(self, rows: Placement) -> tuple[Array, Array, Array]:
        """Each row's near clusters, padded with -1; its squared distances to them; and to any other."""
        shape = len(rows.nearest), rows.nearest.shape[1] * _N_NEAR
        clusters, d2, others = np.empty(shape, np.int32), np.empty(shape, np.float32), rows.remoteness.copy()
        place_of = np.full(self.n_clusters, -1, np.int32)
        _blend(
            rows.nearest, rows.shares, self.clusters, self.gains, self.others, place_of, clusters, d2, others
        )
        return clusters, d2, others

    def sq_distances(self, rows: Placement) -> Array:
        clusters, d2, others = self.sparse(rows)
        every = np.repeat(others[:, None], self.n_clusters + 1, axis=1)
        np.put_along_axis(every, clusters, d2, axis=1)
        return np.ascontiguousarray(every[:, :-1])


@compiled
def _blend(
    nearest: Array,
    shares: Array,
    near: Array,
    gains: Array,
    beyond: Array,
    place_of: Array,
    clusters: Array,
    d2: Array,
    others: Array,
) -> None:
    for i in range(len(nearest)):
        for rank in range(nearest.shape[1]):
            others[i] += shares[i, rank] * beyond[np.uintp(nearest[i, rank])]
        for place in range(clusters.shape[1]):
            clusters[i, place], d2[i, place] = -1, others[i]
        used = 0
        for rank in range(nearest.shape[1]):
            landmark = np.uintp(nearest[i, rank])
            for j in range(_N_NEAR):
                cluster = np.uintp(near[landmark, j])
                if place_of[cluster] < 0:
                    place_of[cluster], clusters[i, used] = used, cluster
                    used += 1
                at = np.uintp(place_of[cluster])
                d2[i, at] = max(d2[i, at] - shares[i, rank] * gains[landmark, j], np.float32(0))
        for place in range(used):
            place_of[np.uintp(clusters[i, place])] = -1
