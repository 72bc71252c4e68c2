import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import pairwise_kernels

from bigfkc.kernels.base import KernelSettings
from bigfkc.kernels.classic import KERNELS
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.memberships import compute_masses, memberships
from tests.support import blobs

PARAMETERS = {
    "rbf": {"gamma": 0.01},
    "laplacian": {"gamma": 0.05},
    "polynomial": {"gamma": 0.01, "degree": 3, "coef0": 1},
    "linear": {},
    "cosine": {},
}


def naive_sq_distances(name, rows, points, mass):
    def k(a, b):
        return pairwise_kernels(a.astype(float), b.astype(float), name, **PARAMETERS[name])

    return (
        np.diag(k(rows, rows))[:, None]
        - 2 * k(rows, points) @ mass
        + np.diag(mass.T @ k(points, points) @ mass)
    )


def embedded(name, x, y, rng):
    data, request = Coreset.from_rows(x), KernelSettings(4, **PARAMETERS[name])
    space = KERNELS[name].fit(data, request, rng)[0].build_space(data, request, rng)
    return data, space, compute_masses(np.eye(4)[y], data.weights, 2)


@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.parametrize(("n", "error"), [(300, 1e-5), (2500, 2e-2)], ids=["exact", "nystrom"])
def test_distances_match_scikit_learns_kernels(rng, name, n, error):
    (x, y), new = blobs(n), blobs(50, seed=1)[0]
    _, space, mass = embedded(name, x, y, rng)
    centres = space.centres(mass)
    for got, rows in [
        (space.sq_distances(centres)[:50], x[:50]),
        (space.extend_centres(centres).sq_distances(new), new),
    ]:
        expected = naive_sq_distances(name, rows, x, mass)
        assert_allclose(got * space.sq_unit, expected, atol=error * expected.max())


def test_a_large_job_gets_fewer_landmarks_and_the_same_memberships(rng):
    data, space, mass = embedded("rbf", *blobs(1500), rng)
    exact, new = space.extend_centres(space.centres(mass)), blobs(2000, seed=1)[0]
    assert exact.reduce_landmarks(data, 2, None, 1500, rng)[0] is exact
    assert len(exact.reduce_landmarks(data, 2, 100, 1500, rng)[0].support) <= 100
    fewer = exact.reduce_landmarks(data, 2, None, 10**7, rng)[0]
    assert len(fewer.support) <= 128
    assert_allclose(
        memberships(fewer.sq_distances(new), 2), memberships(exact.sq_distances(new), 2), atol=0.02
    )


def test_duplicates_do_not_shrink_the_width(rng):
    x = np.r_[np.zeros((9000, 2)), np.full((1000, 2), 3.0)]
    assert_allclose(KERNELS["rbf"].fit(Coreset.from_rows(x), KernelSettings(2), rng)[0].gamma, 1 / 18)
