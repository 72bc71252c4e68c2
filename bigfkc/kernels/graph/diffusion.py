"""Features from diffusion on graphs of landmarks, which follow thin shapes in few dimensions."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bigfkc.kernels.graph.landmark_graph import LandmarkGraph, Nearest
from bigfkc.kernels.graph.spectrum import EXTRA_VECTORS, Spectrum
from bigfkc.kernels.graph.views import BROAD, MIDDLE, NARROW, View, graph_of
from bigfkc.numerics.coreset import Coreset
from bigfkc.stages import Stages
from bigfkc.values import Array

MOST_CLUSTERS = 300  # the eigenvectors cost n_landmarks * n_clusters², too much beyond this
LEAST_PER_CLUSTER = 6  # landmarks; fewer cannot trace a shape
_COHESION_POWER = 0.15
_FINE_VIEWS = (NARROW, MIDDLE, BROAD)
_COARSE_VIEWS = (NARROW, NARROW)  # each on a draw of its own
_SHARES = np.array([4] * len(_FINE_VIEWS) + [3] * len(_COARSE_VIEWS)) / 18  # of the kernel; they sum to 1


@dataclass(frozen=True, eq=False)
class Diffusion:
    """The sum of five views' diffusion kernels, for any number of clusters."""

    data: Coreset  # distinct and projected, with weights that sum to 1
    graph: LandmarkGraph
    seed: int
    stages: Stages
    _spectra: list[Spectrum] = field(default_factory=list)

    @property
    def most_clusters(self) -> int:
        """The graph is too coarse to say anything about the shapes of more."""
        return min(len(self.graph.points) // LEAST_PER_CLUSTER, MOST_CLUSTERS)

    def features(self, n_clusters: int) -> Array:
        """Shape (n_landmarks, n_dimensions), with distinct clusters at a squared distance of about 2."""
        if n_clusters > self.most_clusters:
            return self.graph.points / np.sqrt(np.median(self.graph.reach))
        spectra = zip(self.spectra(n_clusters), _SHARES, strict=True)
        views = [np.sqrt(share) * view.features(n_clusters, self.graph.mass) for view, share in spectra]
        return np.hstack(views, dtype=np.float32)

    def separations(self, most: int) -> tuple[Array, float]:
        """How clearly the graphs fall into each number of parts from 0, and the widest eigenvalue ratio."""
        eigenvalues = np.array([view.eigenvalues[1 : most + 1] for view in self.spectra(most)])
        last, following = eigenvalues[:, :-1], eigenvalues[:, 1:]
        # The gap is as wide after groups of clusters as after the clusters. The next eigenvalue tells them
        # apart: it is high only once no cluster has a bottleneck left inside it.
        scores = _SHARES @ ((1 - last / following) * following**_COHESION_POWER)
        return np.r_[0, 0, scores], float(np.exp(_SHARES @ np.log(following / last)).max())

    def spectra(self, n_clusters: int) -> list[Spectrum]:
        """One for each view, with the eigenvectors given at the landmarks."""
        n_vectors = n_clusters + EXTRA_VECTORS
        if not self._spectra or len(self._spectra[0].eigenvalues) < min(n_vectors, len(self.graph.points)):
            views = enumerate(zip(self._graphs, _FINE_VIEWS + _COARSE_VIEWS, strict=True))

            def spectrum(item: tuple[int, tuple[LandmarkGraph, View]]) -> Spectrum:
                number, (graph, view) = item
                found = Spectrum.of(
                    *graph_of(graph, view), n_vectors, np.random.default_rng([self.seed, number])
                )
                if graph is self.graph:
                    return found
                blending = Nearest.of(self.graph.points, graph.points, 3).blending(len(graph.points))
                return Spectrum(found.eigenvalues, blending @ found.eigenvectors)

            self._spectra[:] = self.stages.map(spectrum, views)
        return self._spectra

    @cached_property
    def _graphs(self) -> list[LandmarkGraph]:
        """Further draws of half as many landmarks average out the chance of the first, at little cost."""
        rng, count = np.random.default_rng(self.seed), len(self.graph.points) // 2
        coarse = self.stages.map(
            lambda own: LandmarkGraph.of(self.data, count, own), rng.spawn(len(_COARSE_VIEWS))
        )
        return [self.graph] * len(_FINE_VIEWS) + coarse
