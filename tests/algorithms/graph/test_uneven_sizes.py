"""Plain mixtures, from equal sizes to one giant among specks."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.metrics import adjusted_rand_score

from bigfkc.algorithms.graph.core import GraphFCM
from tests.algorithms.cases import fit


def mixture(sizes, width, distance, seed):
    """Round groups of unlike spread, whose nearest two centres lie this far apart."""
    rng = np.random.default_rng(seed)
    y = np.repeat(np.arange(len(sizes)), sizes)
    centres = rng.standard_normal((len(sizes), width))
    centres *= distance / pdist(centres).min()
    return centres[y] + rng.standard_normal((len(y), width)) * rng.uniform(0.7, 1, (len(sizes), 1))[y], y


def labels_of(x, k=None):
    model = fit(GraphFCM(), x, k or 1, cluster_range=None if k else (1, 1000))
    return model.memberships(x).argmax(axis=1)


@pytest.mark.parametrize("power", [0, 1, 2, 3])
@pytest.mark.parametrize(("width", "k"), [(2, 5), (3, 14), (9, 3), (30, 8), (150, 20)])
def test_every_group_is_found_and_no_more(width, k, power):
    shares = np.arange(1.0, k + 1) ** -power
    sizes = np.maximum(6000 * shares / shares.sum(), 30).astype(int)
    x, y = mixture(sizes, width, 12 + width**0.5, seed=100 * width + power)
    labels = labels_of(x)
    assert labels.max() + 1 == k
    assert adjusted_rand_score(y, labels) == 1


@pytest.mark.parametrize("sizes", [(2800, 400, 400, 400), (3600, 400), (3900, 100)])
@pytest.mark.parametrize("width", [4, 16])
def test_a_giant_stays_whole_beside_near_neighbours(sizes, width):
    x, y = mixture(sizes, width, 8, seed=width)
    assert adjusted_rand_score(y, labels_of(x)) > 0.97


@pytest.mark.parametrize("width", [2, 20])
def test_a_given_k_goes_to_real_groups_before_a_giant_is_cut(width):
    x, y = mixture((5000, 300, 60, 30, 30), width, 15, seed=1)
    assert adjusted_rand_score(y, labels_of(x, 5)) == 1
    labels = labels_of(x, 7)
    assert labels.max() + 1 == 7
    assert all(len(np.unique(y[labels == cluster])) == 1 for cluster in range(7))
