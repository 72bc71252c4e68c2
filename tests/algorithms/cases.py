"""Fitting a core directly, and the textbook formulas that the cores are compared with."""

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from bigfkc.algorithms.kfcm import KFCM
from bigfkc.protocol import Problem

PLAIN = KFCM(kernel="rbf")


def fit(core, x, k, weights=None, start=None, **fields):
    problem = Problem(x, np.ones(len(x)) if weights is None else weights, k, **fields)
    return core.fit(problem, start=start, rng=np.random.default_rng(0))


def score(core, x, y, **fields):
    model = fit(core, x, y.max() + 1, **fields)
    return adjusted_rand_score(y, model.memberships(x).argmax(axis=1))


def groups(sizes, centres, deviations=1.0):
    return make_blobs(sizes, centers=centres, cluster_std=deviations, random_state=0)


def sq(a, b):
    return cdist(a, b, "sqeuclidean")


def naive_memberships(d2, m):
    return np.array([[1 / sum((a / b) ** (1 / (m - 1)) for b in row) for a in row] for row in d2])


def naive_masses(u, w, m):
    return w[:, None] * u**m / (w @ u**m)


def naive_kernel_d2(gram, a):
    return np.diag(gram)[:, None] - 2 * gram @ a + np.diag(a.T @ gram @ a)
