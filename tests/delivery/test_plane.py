import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.manifold import trustworthiness

from bigfkc.delivery.tsne import embed_in_plane


@pytest.mark.parametrize("n_points", [60, 1700])
def test_the_plane_keeps_neighbours_better_than_principal_components_do(n_points):
    points = PCA(30, random_state=0).fit_transform(load_digits().data[:n_points])
    assert trustworthiness(points, embed_in_plane(points)) > 0.96 > trustworthiness(points, points[:, :2])


def test_equal_points_get_finite_places(rng):
    assert np.isfinite(embed_in_plane(rng.normal(size=(3, 5)).repeat(50, axis=0))).all()
