"""The graph kernel as cores see it.

Row x is a blend of landmarks, with shares z_l(x), and landmark l has features F_l. For a centre c,

    d²(x, c) = Σ_l z_l |F_l - c|² + remoteness(x)

which is |φ(x) - c|², φ(x) = Σ_l z_l F_l, plus a residual that is the same for every c. So one table of the
landmarks' distances to the centres serves every row, whatever the number of features.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from bigfkc.kernels.base import Centres, Kernel, KernelSettings, Space
from bigfkc.kernels.graph.landmarks import Landmarks, Placement
from bigfkc.kernels.graph.projection import N_AXES, WIDEST
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.lanes import compiled
from bigfkc.values import Array

if TYPE_CHECKING:
    from bigfkc.kernels.graph.embedding import Embedding

_MEMO_KEY = "graph"
_N_LANDMARKS = 2000
_LANDMARKS_PER_CLUSTER = 4


@dataclass(frozen=True, eq=False)
class Graph(Kernel, name="graph"):
    """A sum of diffusion kernels on graphs of landmarks, which follows clusters of any shape."""

    landmarks: Landmarks
    features: Array  # (n_landmarks, n_dimensions) float32
    m: float  # the fuzzifier that the features are calibrated for
    separation: float  # how clearly the graphs fall into the number of clusters asked for

    sample_size = 40_000

    @classmethod
    def fit(cls, data: Coreset, request: KernelSettings, rng: np.random.Generator) -> tuple[Self, Notes]:
        # SciPy is slow to import, and labelling does not need it.
        from bigfkc.kernels.graph.calibration import fuzzifier
        from bigfkc.kernels.graph.embedding import Embedding

        if _MEMO_KEY not in request.memo:
            request.memo[_MEMO_KEY] = Embedding.of(data, _n_landmarks(request), rng)
        embedding = request.memo[_MEMO_KEY]
        features = embedding.features(request.n_clusters)
        m = fuzzifier(embedding.graph, features, request.n_clusters, rng)
        return cls(embedding.landmarks, features, m, embedding.separation(request.n_clusters)), _notes(
            embedding, request
        )

    @classmethod
    def memory(cls, n_points: int, n_features: int, request: KernelSettings) -> int:
        # With many features the graphs are all but dense. More landmarks than usual means no graphs at all.
        graphs = 28 * min(n_points, _n_landmarks(request), _N_LANDMARKS) ** 2
        ties = n_points * (400 + 8 * min(n_features, WIDEST))
        copies = 4 * n_points * n_features  # without repeats, or for the principal axes
        return graphs + ties + copies + 2**23

    def space(self, data: Coreset, request: KernelSettings, rng: np.random.Generator) -> Space:
        return GraphSpace(self, self.landmarks.locate(data.points))

    def calibrated_m(self) -> tuple[float, str]:
        return self.m, "as fuzzy as leaves the median row sure of its cluster, as a posterior would be"


@dataclass(frozen=True, eq=False)
class GraphSpace(Space):
    kernel: Graph
    placement: Placement

    portable_centres = True

    def centres(self, mass: Array) -> Array:
        features = self.kernel.features
        return _gathered(self.placement.nearest, self.placement.shares, mass, len(features)).T @ features

    def sq_distances(self, centres: Array) -> Array:
        return self.placement.sq_distances(self._table(centres))

    def to_points(self, indices: Array) -> Array:
        return self.placement.blend(self._table(self.placement[indices].blend(self.kernel.features)))

    def subset(self, indices: Array) -> Space:
        return replace(self, placement=self.placement[indices])

    def extended(self, centres: Array) -> Centres:
        return GraphCentres(self.kernel, np.ascontiguousarray(centres, np.float32))

    def _table(self, centres: Array) -> Array:
        # Distances from norms would carry enough rounding noise to keep crisp clusters from converging.
        return sq_differences(self.kernel.features, np.ascontiguousarray(centres))


@dataclass(frozen=True, eq=False)
class GraphCentres(Centres, name="graph-centres"):
    kernel: Graph
    positions: Array  # (n_clusters, n_dimensions) float32

    @property
    def n_clusters(self) -> int:
        return len(self.positions)

    @cached_property
    def _table(self) -> Array:
        return sq_differences(self.kernel.features, self.positions)

    def sq_distances(self, rows: Array) -> Array:
        return self.kernel.landmarks.locate(rows).sq_distances(self._table)

    def features(self, rows: Array) -> Array:
        return self.kernel.landmarks.locate(rows).blend(self.kernel.features)

    def moved_to(self, means: Array) -> Centres:
        return replace(self, positions=np.ascontiguousarray(means, np.float32))


def _n_landmarks(request: KernelSettings) -> int:
    most_clusters = request.memo.get("most_clusters", request.n_clusters)
    wanted = max(_N_LANDMARKS, _LANDMARKS_PER_CLUSTER * most_clusters)
    return min(wanted, request.landmarks or wanted)


def _notes(embedding: "Embedding", request: KernelSettings) -> Notes:
    count = len(embedding.landmarks)
    if count == len(embedding.data):
        reason = "every distinct point"
    elif _n_landmarks(request) == request.landmarks:
        reason = "the cap set by --landmarks"
    else:
        reason = "enough to trace the clusters' shapes, and few enough to label quickly"
    choices = [Choice("landmarks", count, reason)]
    if embedding.landmarks.projection.axes is not None:
        choices.append(Choice("principal axes", N_AXES, f"the rows have over {WIDEST} features"))
    if not embedding.resolves(request.n_clusters):
        reason = f"{count:,} landmarks cannot trace the shapes of {request.n_clusters:,} clusters"
        choices.append(Choice("graph features", "coordinates", reason))
    return Notes(tuple(choices))


@compiled
def _gathered(nearest: Array, shares: Array, mass: Array, n_landmarks: int) -> Array:
    """Zᵀ mass: what the points hand to each landmark."""
    totals = np.zeros((n_landmarks, mass.shape[1]), np.float32)
    for i in range(len(nearest)):
        for rank in range(nearest.shape[1]):
            landmark, share = np.uintp(nearest[i, rank]), shares[i, rank]
            for j in range(mass.shape[1]):
                totals[landmark, j] += share * mass[i, j]
    return totals
