"""The landmarks' features for a number of clusters. Their inner products are the graph kernel."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.kernels.graph.landmark_graph import LandmarkGraph, Nearest
from bigfkc.kernels.graph.landmarks import Landmarks
from bigfkc.kernels.graph.projection import Projection
from bigfkc.kernels.graph.spectrum import EXTRA_MODES, Spectrum
from bigfkc.kernels.graph.views import BROAD, MIDDLE, NARROW, graph_of
from bigfkc.numerics.centring import as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.values import Array

MOST_CLUSTERS = 300  # the modes cost n_landmarks * n_clusters², too much beyond this
LEAST_PER_CLUSTER = 6  # landmarks; fewer cannot trace a shape
_MODES_STEP = 20  # nearby numbers of clusters then share their spectra
_NO_EVIDENCE = 1e-3
_FINE_VIEWS = (NARROW, MIDDLE, BROAD)
_COARSE_VIEWS = (NARROW, NARROW)  # each on a draw of its own
_SHARES = np.array([4] * len(_FINE_VIEWS) + [3] * len(_COARSE_VIEWS)) / 18  # of the kernel; they sum to 1


@dataclass(frozen=True, eq=False)
class Embedding:
    """Serves every number of clusters from one survey, and gives the same answers in any order of asking."""

    data: Coreset  # distinct and projected, with weights that sum to 1
    graph: LandmarkGraph
    landmarks: Landmarks
    seed: int
    _spectra: dict[int, list[Spectrum]] = field(default_factory=dict)

    @classmethod
    def of(cls, data: Coreset, n_landmarks: int, rng: np.random.Generator) -> Self:
        data = _without_repeats(data)
        weights = data.weights / data.weights.sum()
        projection = Projection.of(data.points, weights, rng)
        placed, left_out = projection(data.points)
        unit = projection.frame.unit
        data = Coreset(placed, weights, left_out + data.scatter / unit / unit)
        graph = LandmarkGraph.of(data, n_landmarks, rng)
        landmarks = Landmarks(projection, graph.points, graph.reach, graph.isolation)
        return cls(data, graph, landmarks, int(rng.integers(2**63)))

    def resolves(self, n_clusters: int) -> bool:
        """Whether the graph is fine enough to say anything about the shapes of this many clusters."""
        return n_clusters <= min(len(self.landmarks) / LEAST_PER_CLUSTER, MOST_CLUSTERS)

    def features(self, n_clusters: int) -> Array:
        """Shape (n_landmarks, n_dimensions), with distinct clusters at a squared distance of about 2."""
        if not self.resolves(n_clusters):
            return self.landmarks.points / np.sqrt(np.median(self.landmarks.reach))
        spectra = zip(self.spectra(n_clusters), _SHARES, strict=True)
        views = [np.sqrt(share) * view.features(n_clusters, self.graph.mass) for view, share in spectra]
        return np.hstack(views, dtype=np.float32)

    def separation(self, n_clusters: int) -> float:
        """How clearly the graphs fall into just this many parts. Always positive."""
        if not self.resolves(n_clusters):
            return _NO_EVIDENCE
        return _NO_EVIDENCE + float(
            _SHARES @ [view.separation(n_clusters) for view in self.spectra(n_clusters)]
        )

    def spectra(self, n_clusters: int) -> list[Spectrum]:
        """One for each view, with the modes given at the landmarks."""
        n_modes = -(-(n_clusters + EXTRA_MODES) // _MODES_STEP) * _MODES_STEP
        if n_modes not in self._spectra:
            self._spectra.clear()
            rng = np.random.default_rng(self.seed)
            spectra = [Spectrum.of(*graph_of(self.graph, view), n_modes, rng) for view in _FINE_VIEWS]
            for graph, view in zip(self._coarse_surveys, _COARSE_VIEWS, strict=True):
                coarse = Spectrum.of(*graph_of(graph, view), n_modes, rng)
                blending = Nearest.of(self.graph.points, graph.points, 3).blending(len(graph.points))
                spectra.append(Spectrum(coarse.rates, blending @ coarse.modes))
            self._spectra[n_modes] = spectra
        return self._spectra[n_modes]

    @cached_property
    def _coarse_surveys(self) -> list[LandmarkGraph]:
        """Further draws of half as many landmarks, which average out the luck of the first at little cost."""
        rng = np.random.default_rng([self.seed, 1])
        return [LandmarkGraph.of(self.data, len(self.landmarks) // 2, rng) for _ in _COARSE_VIEWS]


def _without_repeats(data: Coreset) -> Coreset:
    """Merge equal points, in order of first appearance, so that a weight acts exactly as repeats."""
    words = as_float(data.points).view(np.uint32)
    factors = np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype=np.uint64) * 2 + 1
    # Sorting one hash a point needs no copy of the points.
    hashes = np.einsum("ij,j->i", words, factors, dtype=np.uint64, casting="safe")
    _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
    if len(first) == len(data):
        return data
    weights = np.bincount(group, data.weights)
    scatter = np.bincount(group, data.weights * data.scatter) / weights
    order = np.argsort(first)
    return Coreset(data.points[first[order]], weights[order], scatter[order])
