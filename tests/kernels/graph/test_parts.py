"""Each compiled or iterative part, against a plain reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs

from bigfkc.kernels.graph.landmark_graph import LandmarkGraph, Nearest
from bigfkc.kernels.graph.landmarks import N_BLENDED, Landmarks
from bigfkc.kernels.graph.points import graph_points
from bigfkc.kernels.graph.projection import N_AXES, Projection
from bigfkc.kernels.graph.spectrum import Spectrum
from bigfkc.kernels.graph.views import BROAD, MIDDLE, NARROW, graph_of
from bigfkc.numerics.coreset import Coreset
from bigfkc.stages import Stages


@pytest.fixture(scope="module")
def surveyed():
    rng, (points, _) = (
        np.random.default_rng(0),
        make_blobs(2000, 3, centers=6, cluster_std=0.5, random_state=0),
    )
    projection, data = graph_points(Coreset.of_rows(points), 1, rng, Stages())
    graph = LandmarkGraph.of(data, 250, rng)
    return graph, Landmarks(projection, graph.points, graph.reach, graph.isolation)


def test_projection_matches_the_matrix_product_and_keeps_the_principal_variance():
    rng = np.random.default_rng(0)
    points = 100 + rng.standard_normal((333, 130)) * 0.97 ** np.arange(130)
    projection = Projection.of(points, np.arange(333), np.ones(333), rng)
    placed, left_out = projection(points)
    centred = (points - points.mean(axis=0)) / projection.frame.unit
    assert_allclose(placed, centred @ projection.axes, atol=1e-4)
    assert_allclose(left_out, (centred**2).sum(axis=1) - (placed**2).sum(axis=1), atol=1e-4)
    assert_allclose((placed**2).sum(), (linalg.svdvals(centred)[:N_AXES] ** 2).sum(), rtol=1e-3)


@pytest.mark.parametrize("depth", [3, 20])  # the compiled search, and the one in NumPy
def test_nearest_landmarks_match_a_full_sort(depth):
    points, landmarks = np.split(np.random.default_rng(0).random((400, 4), np.float32), [300])
    every, nearest = cdist(points, landmarks, "sqeuclidean"), Nearest.of(points, landmarks, depth)
    assert_allclose(nearest.d2, np.sort(every)[:, :depth], rtol=1e-3)
    assert_allclose(nearest.d2, np.take_along_axis(every, nearest.index, 1), rtol=1e-3)


def test_placement_matches_the_plain_formula(surveyed):
    rng, landmarks = np.random.default_rng(0), surveyed[1]
    rows, _ = make_blobs(500, 3, centers=6, cluster_std=1.2, random_state=0)
    table = rng.random((len(landmarks), 5), np.float32)
    every = cdist(landmarks.projection(rows)[0], landmarks.points, "sqeuclidean")
    shares = np.where(every <= np.sort(every)[:, [N_BLENDED - 1]], 1 / every, 0)
    shares /= shares.sum(axis=1, keepdims=True)
    reaches = every.min(axis=1) / (shares @ landmarks.reach) + shares @ landmarks.isolation
    remoteness = np.minimum(np.maximum(reaches - 3, 0) ** 2 / 4, 200)
    assert 0.05 < np.mean(remoteness > 0) < 0.95
    expected = shares @ table + remoteness[:, None]
    assert_allclose(landmarks.locate(rows)[0].sq_distances(table), expected, rtol=2e-3)


@pytest.mark.parametrize("view", [NARROW, MIDDLE, BROAD])
def test_graphs_are_connected_and_their_spectra_match_a_dense_solver(surveyed, view):
    edges, volume = graph_of(surveyed[0], view)
    assert connected_components(edges)[0] == 1
    dense = edges.toarray()
    assert_allclose(dense, dense.T)
    expected = linalg.eigvalsh(np.diag(dense.sum(axis=1)) - dense, np.diag(volume))[:10]
    found = Spectrum.of(edges, volume, 20, np.random.default_rng(0)).eigenvalues[:10]
    assert_allclose(found, expected, rtol=0.02, atol=1e-11)
