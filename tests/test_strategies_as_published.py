"""The strategies do what their names say, and with medoids what the papers say."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import bigfkc
from tests.support import blobs

pytestmark = pytest.mark.usefixtures("small_blocks")
GAMMA, M, K, BATCH = 0.01, 1.7, 3, 50


def kernel(a, b):
    return np.exp(-GAMMA * cdist(a, b, "sqeuclidean"))


def memberships(rows, x, a):
    """And the squared distances to the centres Σ_j a_ji φ(x_j)."""
    d2 = 1 - 2 * kernel(rows, x) @ a + np.diag(a.T @ kernel(x, x) @ a)
    u = np.maximum(d2, 1e-12) ** (-1 / (M - 1))
    return u / u.sum(axis=1, keepdims=True), d2


def wkfcm(x, w, u):
    """Weighted kernel FCM. Returns the centres' coefficients, their medoids and the medoids' weights."""
    for _ in range(100):
        a = w[:, None] * u**M / (w @ u**M)
        u, d2 = memberships(x, x, a)
    return a, x[d2.argmin(axis=0)], w @ u


def spkfcm(batches, seeds):
    medoids, weights = seeds[:0], np.empty(0)
    for batch in batches:
        x, w = np.r_[medoids, batch], np.r_[weights, np.ones(len(batch))]
        a, medoids, weights = wkfcm(x, w, memberships(x, medoids if len(medoids) else seeds, np.eye(K))[0])
    return x, w, a


def okfcm(batches, seeds):
    found = [wkfcm(x, np.ones(len(x)), memberships(x, seeds, np.eye(K))[0]) for x in batches]
    x, w = (np.concatenate([parts[i] for parts in found]) for i in (1, 2))
    return x, w, wkfcm(x, w, memberships(x, seeds, np.eye(K))[0])[0]


@pytest.mark.parametrize(("method", "naive"), [("spKFCM", spkfcm), ("oKFCM", okfcm)])
def test_medoids_match_a_transcription_of_the_papers(tmp_path, method, naive):
    rows, y = blobs(600, clusters=K)
    seeds = rows[np.unique(y, return_index=True)[1]]
    x, w, a = naive(np.split(rows, len(rows) // BATCH), seeds)
    options = {"prototypes": "medoids", "batch_size": BATCH, "gamma": GAMMA, "m": M}
    result = bigfkc.cluster(rows, tmp_path / "out", K, method=method, **options)
    last = result.model.summary  # the points of the last fit
    ours, theirs = np.lexsort(last.points.T), np.lexsort(x.T)
    assert_allclose(last.points[ours], x[theirs], atol=1e-6)
    assert_allclose(last.weights[ours], w[theirs], rtol=1e-3)
    numbers = result.model.memberships(seeds).argmax(axis=1)
    assert_allclose(result.memberships[:][:, numbers], memberships(rows, x, a)[0], atol=1e-3)


@dataclass(frozen=True, eq=False)
class Border(bigfkc.Model, name="test-border"):
    """It runs through uniform rows, so only the core's answer can tell a strategy where it is."""

    n_clusters = 2

    def sq_distances(self, rows):
        return 1.0 + np.c_[rows[:, 1] > 0.37, rows[:, 1] <= 0.37]


class Recorded(bigfkc.Core):
    def __init__(self):
        self.calls = []

    def fit(self, problem, *, start, rng):
        self.calls.append((problem, start, Border()))
        return self.calls[-1][2]


@pytest.fixture
def rows(rng):
    return np.c_[np.linspace(0, 1, 900), rng.random(900)]  # the first feature is the place in the file


def calls_of(strategy, rows, output):
    core = Recorded()
    bigfkc.cluster(
        rows, output, 2, algorithm=core, strategy=strategy, batch_size=300, sample_size=30, workers=1
    )
    return core.calls


def test_a_single_pass_carries_each_solution_on_to_the_next_batch(tmp_path, rows):
    calls = calls_of("sp", rows, tmp_path / "out")
    assert [round(problem.weights.sum()) for problem, _, _ in calls] == [300, 600, 900]
    assert [round(problem.points[:, 0].max(), 2) for problem, _, _ in calls] == [0.33, 0.67, 1]
    assert all(len(problem.points) <= 330 for problem, _, _ in calls)
    assert all(later[1] is earlier[2] for earlier, later in pairwise(calls))


def test_online_clusters_each_batch_alone_and_then_their_prototypes(tmp_path, rows):
    *alone, (merged, _, _) = calls_of("online", rows, tmp_path / "out")
    assert [start for _, start, _ in alone] == [None] * 3
    assert_allclose([problem.points for problem, _, _ in alone], np.split(rows, 3), atol=1e-6)
    assert len(merged.points) <= 30
    assert_allclose(merged.weights.sum(), 900)


@pytest.mark.parametrize("strategy", ["sp", "online"])
def test_no_carried_point_stands_for_rows_of_two_clusters(tmp_path, rows, strategy):
    """Condensing without the core would move weight across the border."""
    last = calls_of(strategy, rows, tmp_path / "out")[-1][0]
    above, wanted = last.points[:, 1] > 0.37, rows[rows[:, 1] > 0.37]
    assert len(last.points) < len(rows) / 2
    assert_allclose(last.weights[above].sum(), len(wanted))
    assert_allclose(last.weights[above] @ last.points[above], wanted.sum(axis=0), rtol=1e-5)
