"""The structure of data in few dimensions, from diffusion on graphs of landmarks."""

import numpy as np

from bigfkc.kernels.graph.calibration import fuzzifier
from bigfkc.kernels.graph.diffusion import Diffusion
from bigfkc.kernels.graph.hierarchy import Hierarchy
from bigfkc.kernels.graph.landmark_graph import LandmarkGraph
from bigfkc.kernels.graph.landmarks import Landmarks
from bigfkc.kernels.graph.projection import Projection
from bigfkc.kernels.graph.structure import Search, Structure, chosen_count
from bigfkc.kernels.graph.valleys import has_valley
from bigfkc.kernels.graph.views import MIDDLE, graph_of
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset

N_LANDMARKS = 2000
_LANDMARKS_PER_CLUSTER = 4
_LEAST_WEIGHED = 40  # numbers of clusters whose eigengaps are looked at
_BLOB_GAP, _LINE_GAP = 2.8, 8.0  # the widest ratios of successive eigenvalues that one blob shows


def n_landmarks(n_clusters: int, cap: int | None) -> int:
    wanted = max(N_LANDMARKS, _LANDMARKS_PER_CLUSTER * n_clusters)
    return max(min(wanted, cap or wanted), n_clusters)


def by_diffusion(
    projection: Projection, data: Coreset, dimension: float, search: Search, rng: np.random.Generator
) -> Structure:
    graph = LandmarkGraph.of(data, n_landmarks(search.fewest, search.landmarks), rng)
    diffusion = Diffusion(data, graph, int(rng.integers(2**63)), search.stages)
    cells = Coreset(graph.points, graph.mass, np.zeros(len(graph.mass)))
    k, notes, links, scores = search.fewest, Notes(), None, np.zeros(0)
    if k <= diffusion.most_clusters:
        links = graph_of(graph, MIDDLE)[0].astype(np.float32).toarray()
    if k < search.most:
        one_blob = True
        if links is not None and diffusion.most_clusters > 1:
            # The eigenvectors are the cost, so a cheap tree says how many may be needed.
            hierarchy = Hierarchy.of(cells, links, links + 1e-12 * np.float32(links.max()))
            likely = max(2 * int(hierarchy.scores.argmax()), _LEAST_WEIGHED, 2 * k)
            scores, gap = diffusion.separations(min(likely, search.most, diffusion.most_clusters))
            scores *= np.arange(len(scores)) <= hierarchy.counts(search.least_share).max()
            one_blob = gap < max(_BLOB_GAP, _LINE_GAP ** (1 / max(dimension, 1))) and not has_valley(
                data, graph.nearest.index[:, 0], hierarchy.merges
            )
        k, notes = chosen_count(scores, search, one_blob, "eigengap")

    are_points = len(cells) == len(data)
    if are_points:
        reason = "every distinct point"
    elif len(cells) <= (search.landmarks or 0) < N_LANDMARKS:
        reason = "the cap set by --landmarks"
    else:
        reason = "enough to trace the clusters' shapes, and few enough to label quickly"
    if k > diffusion.most_clusters:
        view = Choice("graph", "none", f"{len(cells):,} landmarks cannot trace the shapes of {k:,} clusters")
    else:
        view = Choice("graph", "diffusion", f"there are few points, or few dimensions: about {dimension:.1f}")
    notes = Notes((view, Choice("landmarks", len(cells), reason))) + notes
    landmarks = Landmarks(projection, graph.points, graph.reach, graph.isolation, are_points=are_points)
    features = diffusion.features(k)
    return Structure(
        k, landmarks, features, fuzzifier(graph, features, k, rng), cells, links, None, scores, notes
    )
