"""The landmarks' features for a number of clusters. Their inner products are the graph kernel."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.kernels.graph.landmarks import Landmarks
from bigfkc.kernels.graph.projection import Projection
from bigfkc.kernels.graph.spectrum import Spectrum
from bigfkc.kernels.graph.survey import Nearest, Survey
from bigfkc.kernels.graph.views import VIEWS, graph_of
from bigfkc.numerics.condense import Summary
from bigfkc.numerics.frame import as_float
from bigfkc.values import Array

MOST_CLUSTERS = 300  # the modes cost n_landmarks * n_clusters², too much beyond this
LEAST_PER_CLUSTER = 6  # landmarks; fewer cannot trace a shape
_MODES_STEP = 20  # nearby numbers of clusters then share their spectra
_COARSE = (0, 1, 2)
_CW = 1.0


@dataclass(frozen=True, eq=False)
class Embedding:
    """Serves every number of clusters from one survey, and gives the same answers in any order of asking."""

    data: Summary  # distinct and projected, with weights that sum to 1
    survey: Survey
    landmarks: Landmarks
    seed: int
    _spectra: dict[int, list[Spectrum]] = field(default_factory=dict)

    @classmethod
    def of(cls, data: Summary, n_landmarks: int, rng: np.random.Generator) -> Self:
        data = _without_repeats(data)
        weights = data.weights / data.weights.sum()
        projection = Projection.of(data.points, weights, rng)
        placed, left_out = projection(data.points)
        unit = projection.frame.unit
        data = Summary(placed, weights, left_out + data.scatter / unit / unit)
        survey = Survey.of(data, n_landmarks, rng)
        landmarks = Landmarks(projection, survey.points, survey.reach, survey.isolation)
        return cls(data, survey, landmarks, int(rng.integers(2**63)))

    def resolves(self, n_clusters: int) -> bool:
        """Whether the graph is fine enough to say anything about the shapes of this many clusters."""
        return n_clusters <= min(len(self.landmarks) / LEAST_PER_CLUSTER, MOST_CLUSTERS)

    def features(self, n_clusters: int) -> Array:
        """Shape (n_landmarks, n_dimensions), with distinct clusters at a squared distance of about 2."""
        if not self.resolves(n_clusters):
            return self.landmarks.points / np.sqrt(np.median(self.landmarks.reach))
        views = [spectrum.features(n_clusters, self.survey.mass) for spectrum in self.spectra(n_clusters)]
        w = np.array([1.0] * 3 + [_CW] * (len(views) - 3))
        return np.hstack([v * a for v, a in zip(views, np.sqrt(w / w.sum()))], dtype=np.float32)

    def spectra(self, n_clusters: int) -> list[Spectrum]:
        wanted = n_clusters + min(max(n_clusters, 10), 50)
        n_modes = -(-wanted // _MODES_STEP) * _MODES_STEP
        if n_modes not in self._spectra:
            rng = np.random.default_rng(self.seed)
            spectra = [Spectrum.of(*graph_of(self.survey, view), n_modes, rng) for view in VIEWS]
            for survey, view in zip(self._coarse_surveys, _COARSE, strict=False):
                spectrum = Spectrum.of(*graph_of(survey, VIEWS[view]), n_modes, rng)
                carry = Nearest.of(self.survey.points, survey.points, 3).blending(len(survey.points))
                spectra.append(Spectrum(spectrum.rates, carry @ spectrum.modes))
            self._spectra.clear()
            self._spectra[n_modes] = spectra
        return self._spectra[n_modes]

    @cached_property
    def _coarse_surveys(self) -> list[Survey]:
        """Further draws of half as many landmarks, which average out the luck of the first at little cost."""
        rng = np.random.default_rng([self.seed, 1])
        return [Survey.of(self.data, len(self.landmarks) // 2, rng) for _ in _COARSE]


def _without_repeats(data: Summary) -> Summary:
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
    return Summary(data.points[first[order]], weights[order], scatter[order])
