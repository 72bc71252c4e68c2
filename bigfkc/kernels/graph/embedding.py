"""The landmarks' features for a number of clusters. Their inner products are the graph kernel."""

from dataclasses import dataclass, field

import numpy as np

from bigfkc.kernels.graph.spectrum import Spectrum
from bigfkc.kernels.graph.survey import Survey
from bigfkc.kernels.graph.views import VIEWS, graph_of
from bigfkc.values import Array

_LEAST_PER_CLUSTER = 6  # landmarks; fewer cannot trace a shape
_MOST_CLUSTERS = 300  # the modes cost n_landmarks * n_clusters² beyond this
_MODES_STEP = 20  # nearby numbers of clusters then share their spectra


@dataclass(frozen=True, eq=False)
class Embedding:
    """Serves every number of clusters from one survey, and gives the same answers in any order of asking."""

    survey: Survey
    seed: int
    _spectra: dict[int, list[Spectrum]] = field(default_factory=dict)

    def resolves(self, n_clusters: int) -> bool:
        """Whether the graph is fine enough to say anything about the shapes of this many clusters."""
        return n_clusters <= min(len(self.survey.landmarks) / _LEAST_PER_CLUSTER, _MOST_CLUSTERS)

    def spectra(self, n_clusters: int) -> list[Spectrum]:
        wanted = n_clusters + min(max(n_clusters, 10), 50)
        n_modes = -(-wanted // _MODES_STEP) * _MODES_STEP
        if n_modes not in self._spectra:
            self._spectra.clear()
            rng = np.random.default_rng(self.seed)
            self._spectra[n_modes] = [Spectrum.of(*graph_of(self.survey, v), n_modes, rng) for v in VIEWS]
        return self._spectra[n_modes]

    def features(self, n_clusters: int) -> Array:
        """Shape (n_landmarks, n_dimensions), with distinct clusters at a squared distance of about 2."""
        if not self.resolves(n_clusters):
            landmarks = self.survey.landmarks
            return landmarks.points / np.sqrt(np.median(landmarks.reach.astype(np.float64)))
        views = [spectrum.features(n_clusters, self.survey.mass) for spectrum in self.spectra(n_clusters)]
        return np.hstack(views) / np.sqrt(len(views))
