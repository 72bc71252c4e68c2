"""Each core's converged solution must be a fixed point of a plain transcription of its equations."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize, minimize_scalar

from bigfkc.algorithms import spectral
from bigfkc.algorithms.catalogue import CORES
from bigfkc.algorithms.guidance import emphasise_hints
from bigfkc.algorithms.it2 import extreme_mean
from bigfkc.protocol import Hints, Problem
from tests.algorithms.cases import groups, naive_kernel_d2, naive_masses, naive_memberships, sq

X, Y = groups([20, 20, 20], [[0, 0], [6, 0], [0, 7]], [0.7, 1.0, 1.3])
W, R = 1.0 + np.arange(60) % 3, sq(X, X)
M, GAMMA = 1.6, 0.04
K = np.exp(-GAMMA * R)


def solved(name, hints=None, **settings):
    """The solution's last step, the model, and what it learned."""
    core = CORES[name](**{"kernel": "rbf", "m": M, "gamma": GAMMA, "tolerance": 1e-6, **settings})
    problem, rng = Problem(X, W, 3, hints or Hints()), np.random.default_rng(0)
    step = core.find_solution(problem, None, rng).step
    model = core.fit(problem, start=None, rng=np.random.default_rng(0))
    return step, model, model.notes.learned


def close(actual, expected, tolerance=3e-4):
    assert_allclose(actual, expected, atol=tolerance)


def means(pull):
    return pull.T @ X / pull.sum(axis=0)[:, None]


def test_kfcm():
    u = solved("kfcm")[1].memberships(X)
    close(u, naive_memberships(naive_kernel_d2(K, naive_masses(u, W, M)), M))


def test_knerf_equals_kfcm_on_rows():
    close(solved("knerf")[1].memberships(X), solved("kfcm")[1].memberships(X))


def test_mkfcm():
    _, model, learned = solved("mkfcm")
    u, k = model.memberships(X), np.exp(-GAMMA * sq(X, learned["centres"]))
    close(u, naive_memberships(1 - k, M))
    close(learned["centres"], means(W[:, None] * u**M * k))


def test_rfcmk():
    _, model, learned = solved("rfcmk")
    u = model.memberships(X)
    a, gaps = naive_masses(u, W, M), [2 - 2 * np.exp(-gamma * R) for gamma in learned["gammas"]]
    for i, weights in enumerate(learned["kernel_weights"]):
        inverse = np.array([1 / (a[:, i] @ gap @ a[:, i]) for gap in gaps])
        close(weights, inverse / inverse.sum())
        mixed = sum(w**2 * gap for w, gap in zip(weights, gaps, strict=True))
        close(model.sq_distances(X)[:, i], mixed @ a[:, i] - a[:, i] @ mixed @ a[:, i] / 2)
    close(u, naive_memberships(model.sq_distances(X), M))


def test_fcmk():
    _, model, learned = solved("fcmk")
    u, gammas, weights = model.memberships(X), learned["gammas"], learned["kernel_weights"]
    sigmas, k = (2 * gammas) ** -0.5, np.exp(-gammas * sq(X, learned["centres"])[..., None])
    mass = W[:, None] * u**M
    inverse = sigmas / np.einsum("ji,jig->ig", mass, 1 - k)
    close(weights, inverse / inverse.sum(axis=1, keepdims=True))
    close(u, naive_memberships((weights**2 * (1 - k) / sigmas).sum(axis=2), M))
    close(learned["centres"], means(mass * (weights**2 * k / sigmas**3).sum(axis=2)))


@pytest.mark.parametrize("name", ["lsl", "fleck"])
def test_local_scales(name):
    """Kernels are interpolated on a ladder of widths, so they match to a few percent."""
    _, model, learned = solved(name, m=1.1)
    u, sigmas = model.memberships(X), learned["scales"]
    a, outside, sizes = naive_masses(u, W, 1), naive_masses(1 - u + 1e-9, W, 1), W @ u

    def gaps(sigma):
        return 2 - 2 * np.exp(-R / sigma)

    def best_contrast(i):
        def loss(log_sigma):
            return (a[:, i] - outside[:, i]) @ gaps(np.exp(log_sigma)) @ a[:, i]

        return np.exp(minimize_scalar(loss, bounds=(0, 6), method="bounded").x)

    spreads = np.diag(a.T @ R @ a)
    by_spread = spreads / np.exp(np.average(np.log(spreads), weights=sizes)) / GAMMA
    assert_allclose(sigmas, by_spread if name == "lsl" else [best_contrast(i) for i in range(3)], rtol=0.05)
    common = gaps(np.exp(np.average(np.log(sigmas), weights=sizes)))
    for i, sigma in enumerate(sigmas):
        own = gaps(sigma)
        d2 = own @ a[:, i] - a[:, i] @ own @ a[:, i] + a[:, i] @ common @ a[:, i] / 2
        close(model.sq_distances(X)[:, i], np.maximum(d2, 0), 0.05)


def test_kpcm():
    _, model, learned = solved("kpcm")
    _, fuzzy, _ = solved("mkfcm")
    close(learned["eta"], 2 * (naive_masses(fuzzy.memberships(X), W, M) * fuzzy.sq_distances(X)).sum(axis=0))
    k = np.exp(-GAMMA * sq(X, learned["centres"]))
    t = 1 / (1 + ((2 - 2 * k) / learned["eta"]) ** (1 / (M - 1)))
    close(model.typicalities(X), t)
    close(model.memberships(X), t / t.sum(axis=1, keepdims=True))
    close(learned["centres"], means(W[:, None] * t**M * k))


@pytest.mark.parametrize("name", ["wkfca", "adaptive"])
def test_feature_weights(name):
    _, model, learned = solved(name, smoothing=0.1)
    u, centres = model.memberships(X), model.kernel.origin + model.centres.positions / GAMMA**0.5
    k, mass = np.exp(-GAMMA * (X[:, None] - centres) ** 2), W[:, None] * u**M
    dispersions = np.einsum("ji,jip->ip", mass, 2.1 - 2 * k)
    if name == "wkfca":
        weights = naive_memberships(dispersions, 2.5)
    else:
        weights = np.sqrt(dispersions.prod(axis=1, keepdims=True)) / dispersions
    close(learned["feature_weights"], weights)
    close(u, naive_memberships((weights ** (2.5 if name == "wkfca" else 1) * (2.1 - 2 * k)).sum(axis=2), M))
    close(centres, np.einsum("ji,jip,jp->ip", mass, k, X) / np.einsum("ji,jip->ip", mass, k))


def test_kifcm():
    model = solved("kifcm", alpha=0.6)[1]
    u = model.memberships(X).astype(float)
    hesitation = 1 - u - (1 - u**0.6) ** (1 / 0.6)
    close(model.hesitations(X), hesitation)
    close(u, naive_memberships(naive_kernel_d2(K, naive_masses(u + hesitation, W, M)), M))


def test_it2_mkfcm():
    _, model, learned = solved("it2-mkfcm", widths=1)
    k = np.exp(-GAMMA * sq(X, learned["centres"]))
    lower, upper = np.sort([naive_memberships(1 - k, m) for m in (1.4, 1.9)], axis=0)
    close(model.membership_bounds(X), (lower, upper))
    close(model.memberships(X), (lower + upper) / 2)
    for i, p in product(range(3), range(2)):
        switched = [
            np.average(X[:, p], weights=W * k[:, i] * np.where(X[:, p] < cut, below, above) ** M)
            for cut in X[:, p]
            for below, above in [(lower[:, i], upper[:, i]), (upper[:, i], lower[:, i])]
        ]
        close(learned["centres"][i, p], (min(switched) + max(switched)) / 2)


def test_type_reduction_finds_the_extreme_over_all_corners(rng):
    rows, (lower, upper) = rng.normal(size=(8, 2)).astype(np.float32), np.sort(rng.random((2, 8)), axis=0)
    corners = [np.average(rows, axis=0, weights=w) for w in product(*zip(lower, upper, strict=True))]
    close(extreme_mean(rows, upper, lower, rows[0]), np.min(corners, axis=0))


def on_simplex(loss, start, caps):
    sums_to_one = {"type": "eq", "fun": lambda v: v.sum() - 1}
    return minimize(loss, start, bounds=[(0, cap) for cap in caps], constraints=sums_to_one, tol=1e-12).x


def test_msv():
    step, model, learned = solved("msv", nu=0.3)
    labels, d2 = step.u.argmax(axis=1), model.centres.sq_distances(X)
    for i in range(3):
        gram, a = K[np.ix_(labels == i, labels == i)], W[labels == i] / W[labels == i].sum()
        beta = on_simplex(lambda b, gram=gram: b @ gram @ b, a, a / 0.3)
        close(d2[labels == i, i], naive_kernel_d2(gram, beta[:, None])[:, 0], 0.01)
        assert a @ ~model.inside(X)[labels == i, i] <= 0.3 + 2 * a.max()
    sq_radii = learned["radii"] ** 2
    close(model.memberships(X), naive_memberships(d2 / sq_radii + np.log(sq_radii / sq_radii.min()), M))


def test_additive():
    u = solved("additive")[1].memberships(X)
    a = naive_masses(u, W, M)
    for row in range(0, 60, 5):

        def residual(v, row=row):
            return naive_kernel_d2(K, (a @ v)[:, None])[row, 0]

        close(u[row], on_simplex(residual, np.full(3, 1 / 3), np.ones(3)), 1e-3)


def test_fsc_similarities_minimise_their_objective(rng):
    d2, penalty = rng.uniform(0.5, 2, (5, 6)), rng.uniform(0, 2, (5, 6))
    s = spectral.solve_similarities(d2, penalty, 1.5)
    assert (s == 0).any()
    for row in range(5):
        best = on_simplex(lambda v, i=row: np.abs(v) ** 1.5 @ d2[i] + v @ penalty[i], s[0], np.ones(6))
        close(s[row], best, 1e-3)


def test_fsc_embedding_spans_the_lowest_modes_of_the_weighted_laplacian(rng):
    nearest = np.argsort(R, axis=1)[:, 1:26]
    s, dense = naive_memberships(np.take_along_axis(R, nearest, 1), 2), np.zeros((60, 60))
    np.put_along_axis(dense, nearest, W[:, None] * s, 1)
    edges = (dense + dense.T) / 2
    laplacian = (np.diag(edges.sum(axis=1)) - edges) / np.sqrt(np.outer(W, W))
    expected = np.linalg.eigh(laplacian)[1][:, :3] / np.sqrt(W)[:, None]
    f = spectral.embed_graph(s, nearest, W, 3, rng)
    close(sq(f, f), sq(expected, expected))


def test_ss_kfcm():
    rows = np.arange(12)
    hints = Hints(known_labels=np.c_[rows, (Y[rows] + (rows == 0)) % 3])
    u = solved("ss-kfcm", hints, trust=0.5)[1].memberships(X)
    known = np.eye(3)[hints.known_labels[:, 1]]
    others = 1 / (1 + 0.5 * known.sum(axis=0))
    a = np.r_[(1 - others) * naive_masses(known, W[:12], M), others * naive_masses(u[12:], W[12:], M)]
    close(u, naive_memberships(naive_kernel_d2(K, a), M))


@pytest.mark.parametrize("name", ["ss-lsl", "ss-fleck", "ss-fcmk", "ss-rfcmk"])
def test_pairwise_guidance(name):
    link, apart = np.array([[0, 1], [2, 3], [3, 4]]), np.array([[5, 6], [7, 8], [0, 9]])
    hints = Hints(link, apart)
    step = solved(name, hints, strength=0.1)[0]
    cost = np.zeros((60, 3))
    for j, h in [*link, *link[:, ::-1]]:
        cost[j] += 1 - step.u[h]
    for j, h in [*apart, *apart[:, ::-1]]:
        cost[j] += step.u[h]
    gamma = 0.1 * np.ptp(step.d2[:10], axis=1).mean()
    penalised = step.d2 + gamma * (cost - cost.min(axis=1, keepdims=True))
    close(step.u, naive_memberships(penalised + 1e-20, M), 0.01)  # a few sweeps, not their limit


def test_hinted_rows_gain_weight_but_never_outweigh_a_cluster():
    weights = np.r_[np.ones(40), np.full(20, 1e6)]
    many, few = (Hints(np.arange(n).reshape(-1, 2)) for n in (40, 2))
    assert_allclose(emphasise_hints(Problem(X, weights, 3, many), 0.5).weights[:40].sum(), weights.sum() / 2)
    assert_allclose(emphasise_hints(Problem(X, weights, 3, few), 0.5).weights[0], weights.sum() * 0.05 / 3)
