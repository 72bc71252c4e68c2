"""The graph kernel as cores see it.

Row x is a blend of cells, with shares z_l(x), and cell l has features F_l. For a centre c,

    d²(x, c) = Σ_l z_l |F_l - c|² + remoteness(x)

which is |φ(x) - c|², φ(x) = Σ_l z_l F_l, plus a residual that is the same for every c. So one table of the
landmarks' distances to the centres serves every row, whatever the number of features.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.kernels.base import Centres, Kernel, KernelSettings, Space
from bigfkc.kernels.graph.landmarks import Landmarks, Placement
from bigfkc.kernels.graph.near_centres import NearCentres
from bigfkc.kernels.graph.projection import N_AXES, WIDEST
from bigfkc.kernels.graph.structure import MOST_TRACED, Search
from bigfkc.notes import Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_differences
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Graph(Kernel, name="graph"):
    """A kernel learned from a graph of the data, which follows clusters of any shape."""

    landmarks: Landmarks
    features: Array  # (n_cells, n_dimensions) float32
    m: float  # the fuzzifier that the features are calibrated for
    separation: float = 0.0  # unused, but stored by format 1

    sample_size = 100_000

    @classmethod
    def fit(cls, data: Coreset, request: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        # SciPy is slow to import, and labelling does not need it.
        from bigfkc.kernels.graph.learning import learned

        k = request.n_clusters
        found = learned(data, Search(k, k, landmarks=request.landmarks), rng).structure
        return cls(found.landmarks, found.features, found.m), found.notes

    @classmethod
    def memory(cls, n_points: int, n_features: int, request: KernelSettings) -> int:
        k, width = request.n_clusters, n_features if n_features <= WIDEST else N_AXES
        cells = min(n_points, max(2000, (3 if k <= MOST_TRACED else 4) * k))
        # Two of the five graphs of landmarks at once, all but dense; or the cells' links and their merges.
        graphs = 32 * min(cells, 3 * MOST_TRACED) ** 2
        tables = 16 * cells * min(k, n_points)
        return (
            graphs + tables + n_points * (700 + 16 * width) + min(16 * n_points * n_features, 2**26) + 2**23
        )

    def space(self, data: Coreset, request: KernelSettings, rng: np.random.Generator) -> Space:
        return GraphSpace(self, self.landmarks.in_cells(self.landmarks.locate(data.points)[0]))

    def calibrated_m(self) -> tuple[float, str]:
        return self.m, "what makes the memberships read most like posterior probabilities"


@dataclass(frozen=True, eq=False)
class GraphSpace(Space):
    kernel: Graph
    placement: Placement  # among the cells

    portable_centres = True

    @cached_property
    def _handed(self) -> Array:
        """Zᵀ: what each point hands to each cell."""
        from scipy import sparse

        nearest, shares = self.placement.nearest, self.placement.shares
        starts, shape = (
            np.arange(0, nearest.size + 1, nearest.shape[1]),
            (len(self.kernel.features), len(nearest)),
        )
        return sparse.csc_array((shares.ravel(), nearest.ravel(), starts), shape=shape)

    def centres(self, mass: Array) -> Array:
        return (self._handed @ mass.astype(np.float32, copy=False)).T @ self.kernel.features

    def sq_distances(self, centres: Array) -> Array:
        return self.placement.sq_distances(self._table(centres))

    def to_points(self, indices: Array) -> Array:
        return self.placement.blend(self._table(self.placement[indices].blend(self.kernel.features)))

    def subset(self, indices: Array) -> Space:
        return replace(self, placement=self.placement[indices])

    def extended(self, centres: Array) -> Centres:
        return GraphCentres(self.kernel, np.ascontiguousarray(centres, np.float32), truncated=True)

    def _table(self, centres: Array) -> Array:
        # Distances from norms would carry enough rounding noise to keep crisp clusters from converging.
        return sq_differences(self.kernel.features, np.ascontiguousarray(centres))


@dataclass(frozen=True, eq=False)
class GraphCentres(Centres, name="graph-centres"):
    kernel: Graph
    positions: Array  # (n_clusters, n_dimensions) float32
    truncated: bool = False  # whether, among many centres, a landmark tells only its nearest few apart

    @property
    def n_clusters(self) -> int:
        return len(self.positions)

    @cached_property
    def of_cells(self) -> Array:
        """The cells' squared distances to the centres."""
        return sq_differences(self.kernel.features, self.positions)

    @cached_property
    def of_landmarks(self) -> Array | NearCentres:
        landmarks = self.kernel.landmarks
        blends = landmarks.in_cells(landmarks.themselves())
        if self.truncated and self.n_clusters > NearCentres.WORTHWHILE:
            return NearCentres.of(blends, self.of_cells)
        return blends.blend(self.of_cells)

    def sq_distances(self, rows: Array) -> Array:
        return self.from_placement(self.kernel.landmarks.locate(rows)[0])

    def from_placement(self, placement: Placement) -> Array:
        table = self.of_landmarks
        return (
            table.sq_distances(placement) if isinstance(table, NearCentres) else placement.sq_distances(table)
        )

    def features(self, rows: Array) -> Array:
        landmarks = self.kernel.landmarks
        return landmarks.in_cells(landmarks.locate(rows)[0]).blend(self.kernel.features)

    def moved_to(self, means: Array) -> Centres:
        return replace(self, positions=np.ascontiguousarray(means, np.float32))
