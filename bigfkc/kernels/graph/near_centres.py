"""Each landmark's few nearest centres, so that a row's cost need not grow with the number of clusters."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from bigfkc.kernels.graph.landmarks import N_BLENDED, Placement
from bigfkc.numerics.lanes import compiled
from bigfkc.values import Array

_N_NEAR = 6
N_LISTED = N_BLENDED * _N_NEAR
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

    def shortlists(self, rows: Placement) -> tuple[Array, Array]:
        """Each row's N_LISTED nearest clusters; its squared distances to them and, last, to any other."""
        n, place_of = len(rows.nearest), np.full(self.n_clusters, -1, np.int32)
        listed, d2 = np.empty((n, N_LISTED), np.int32), np.empty((n, N_LISTED + 1), np.float32)
        tables = self.clusters, self.gains, self.others
        _blend(rows.nearest, rows.shares, rows.remoteness, *tables, place_of, listed, d2)
        return listed, d2

    def sq_distances(self, rows: Placement) -> Array:
        listed, d2 = self.shortlists(rows)
        every = np.repeat(d2[:, -1:], self.n_clusters, axis=1)
        np.put_along_axis(every, listed, d2[:, :-1], axis=1)
        return every


@compiled
def _blend(
    nearest: Array,
    shares: Array,
    remoteness: Array,
    near: Array,
    gains: Array,
    beyond: Array,
    place_of: Array,
    listed: Array,
    d2: Array,
) -> None:
    for i in range(len(nearest)):
        others, used = remoteness[i], 0
        for rank in range(nearest.shape[1]):
            others += shares[i, rank] * beyond[np.uintp(nearest[i, rank])]
        for place in range(N_LISTED + 1):
            d2[i, place] = others
        for rank in range(nearest.shape[1]):
            landmark = np.uintp(nearest[i, rank])
            for j in range(_N_NEAR):
                cluster = np.uintp(near[landmark, j])
                new = place_of[cluster] < 0  # too unpredictable to branch on
                at = np.uintp(used if new else place_of[cluster])
                place_of[cluster], listed[i, at] = at, cluster
                used += new
                d2[i, at] = max(d2[i, at] - shares[i, rank] * gains[landmark, j], np.float32(0))
        filled, spare = used, 0
        while filled < N_LISTED:  # with the first of the others
            listed[i, np.uintp(filled)] = spare
            filled += place_of[np.uintp(spare)] < 0
            spare += 1
        for place in range(used):
            place_of[np.uintp(listed[i, place])] = -1
