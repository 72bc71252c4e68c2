import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc.algorithms.catalogue import CORES
from tests.algorithms.cases import PLAIN, fit, groups, naive_masses, naive_memberships, score

X, Y = groups([30] * 3, [[0, 0], [8, 0], [0, 8]])
D = cdist(X, X)
KNERF = CORES["knerf"](kernel="precomputed")


@pytest.mark.parametrize("name", ["knerf", "lsl", "fleck", "rfcmk"])
def test_euclidean_distances_give_what_the_rows_give(name):
    of_rows, of_matrix = (CORES[name](kernel=kernel, m=1.5, gamma=0.02) for kernel in ("rbf", "precomputed"))
    new = X[:9] + 0.5
    u, v = fit(of_rows, X, 3).memberships(new), fit(of_matrix, D, 3).memberships(cdist(new, X))
    assert_allclose(np.sort(u), np.sort(v), atol=1e-3)


def test_the_spread_mends_dissimilarities_that_are_not_euclidean():
    matrix = D.copy()
    hub, own = np.argmax(Y == 0), Y == 0
    matrix[hub, own] = matrix[own, hub] = 0.01 * D[hub, own]  # near to all its cluster, which no point can be
    model = fit(CORES["knerf"](kernel="precomputed", m=1.5, gamma=0.02, tolerance=1e-6), matrix, 3)
    (spread,) = (choice.value for choice in model.notes.choices if choice.name == "beta-spread")
    u = model.memberships(matrix)
    a, gaps = naive_masses(u, np.ones(90), 1.5), 2 - 2 * np.exp(-0.02 * matrix**2) + 2 * spread * (matrix > 0)
    d2 = gaps @ a - np.diag(a.T @ gaps @ a) / 2
    assert spread > 0 and d2.min() > -1e-5
    assert_allclose(u, naive_memberships(np.maximum(d2, 1e-12), 1.5), atol=1e-3)


def test_knerf_takes_a_measure_that_no_kernel_on_rows_has(rng):
    y = np.arange(90) % 2
    angles = (350 + 100 * y + 15 * rng.normal(size=90)) % 360
    turns = np.abs(angles[:, None] - angles)
    assert score(KNERF, np.minimum(turns, 360 - turns), y) == 1
    assert score(PLAIN, angles[:, None], y) < 0.7


def test_landmarks_cap_the_columns():
    core = CORES["lsl"](kernel="precomputed", landmarks=30)
    assert len(fit(core, D, 3).centres.columns) == 30 and score(core, D, Y) > 0.95


@pytest.mark.parametrize(
    ("matrix", "naming"),
    [(D[:, :50], "square"), (D - 1, "negative"), (np.exp(-D), "similarities"), (np.triu(D), "symmetric")],
)
def test_other_matrices_are_refused(matrix, naming):
    with pytest.raises(bigfkc.InputError, match=naming):
        fit(KNERF, matrix, 3)


def test_hints_name_rows_of_the_matrix(tmp_path):
    x, corner = groups([30] * 4, [[0, 0], [0, 8], [12, 0], [12, 8]])
    y, pairs = corner % 2, np.arange(60, 120).reshape(-1, 2)
    together = y[pairs[:, 0]] == y[pairs[:, 1]]
    hints = {"should_link": pairs[together], "should_not_link": pairs[~together]}
    options = {"n_clusters": 2, "algorithm": "ss-rfcmk", "kernel": "precomputed", **hints}
    assert adjusted_rand_score(y, bigfkc.cluster(cdist(x, x), tmp_path / "out", **options).labels[:]) == 1
