"""What each core is for, on data where kernel FCM with one Gaussian kernel does worse."""

import numpy as np
import pytest
from sklearn.datasets import make_circles, make_moons
from sklearn.metrics import adjusted_rand_score

from bigfkc.algorithms.catalogue import CORES
from bigfkc.algorithms.graph.core import GraphFCM
from bigfkc.algorithms.kfcm import KFCM
from bigfkc.protocol import Hints
from tests.algorithms.cases import PLAIN, fit, groups, score, sq

PAIRWISE = ["ss-lsl", "ss-fleck", "ss-fcmk", "ss-rfcmk"]
RINGS = make_circles(300, noise=0.04, factor=0.4, random_state=0)
DENSE_BESIDE_SPARSE = groups([200, 200], [[0, 0], [5, 0]], [0.4, 1.6])


def hints_about(y, name, count):
    pairs = np.random.default_rng(0).choice(len(y), (count, 2), replace=False)
    if name == "ss-kfcm":
        return Hints(known_labels=np.c_[pairs[:, 0], y[pairs[:, 0]]])
    together = y[pairs[:, 0]] == y[pairs[:, 1]]
    return Hints(pairs[together], pairs[~together])


@pytest.mark.parametrize("core", [GraphFCM, CORES["fsc"]])
def test_graphs_follow_rings(core):
    assert score(core(), *RINGS) == 1
    assert score(PLAIN, *RINGS) < 0.3


def test_fsc_cuts_a_connected_graph_and_is_unsure_of_remote_rows():
    x, y = make_moons(400, noise=0.08, random_state=0)
    model = fit(CORES["fsc"](), x, 2)
    assert model.notes.learned["beta"] > 0 and score(CORES["fsc"](), x, y) > 0.97
    assert 0.5 < model.memberships(np.array([[50.0, 50.0]])).max() < 0.51


def test_fsc_merges_the_nearest_of_too_many_components():
    x, y = groups([40] * 4, [[0, 0], [15, 0], [0, 99], [15, 99]])
    assert score(CORES["fsc"](), x, y // 2) == 1


def test_mkfcm_centres_ignore_wild_rows():
    x, _ = groups([100, 100], [[0, 0], [8, 0]])
    x = np.r_[x, [[4, 1e4], [-1e3, 5e3]]]
    u = fit(PLAIN, x, 2).memberships(x) ** 2
    errors = [
        sq(centres, [[0, 0], [8, 0]]).min(axis=0).max() ** 0.5
        for centres in (
            fit(CORES["mkfcm"](), x, 2).notes.learned["centres"],
            u.T @ x / u.sum(axis=0)[:, None],
        )
    ]
    assert errors[0] < 0.3 and errors[1] > 3


@pytest.mark.parametrize(("name", "size"), [("lsl", "scales"), ("fleck", "scales"), ("msv", "radii")])
def test_learned_sizes_follow_density(name, size):
    model = fit(CORES[name](), DENSE_BESIDE_SPARSE[0], 2)
    dense, sparse = model.notes.learned[size][model.memberships(np.array([[0.0, 0], [5, 0]])).argmax(axis=1)]
    assert sparse > 1.5 * dense
    assert score(CORES[name](), *DENSE_BESIDE_SPARSE) > score(PLAIN, *DENSE_BESIDE_SPARSE) + 0.03


@pytest.mark.parametrize("name", ["fcmk", "rfcmk"])
def test_several_widths_forgive_a_poor_gamma(name):
    x, y = groups([60] * 4, 8 * np.eye(4))
    core = CORES[name](gamma=8.0, widths=7, spacing=6)
    assert score(core, x, y) == 1 and score(KFCM(kernel="rbf", gamma=8.0), x, y) < 0.5
    assert (fit(core, x, 4).notes.learned["kernel_weights"].argmax(axis=1) == 0).all()


def test_outliers_are_atypical_and_outside_every_sphere():
    x, _ = groups([100, 100], [[0, 0], [10, 0]])
    outliers = np.array([[-6.0, 0], [15, 4], [0, 7]])
    assert fit(PLAIN, x, 2).memberships(outliers).max(axis=1).min() > 0.5
    possibilistic, spheres = fit(CORES["kpcm"](), x, 2), fit(CORES["msv"](), x, 2)
    assert possibilistic.typicalities(outliers).max() < 0.15
    assert np.median(possibilistic.typicalities(x).max(axis=1)) > 0.7
    assert not spheres.inside(outliers).any() and 0.85 < spheres.inside(x).any(axis=1).mean() < 0.95


def test_kpcm_keeps_overlapping_centres_apart_and_says_so(rng):
    model = fit(CORES["kpcm"](), rng.normal(size=(200, 2)), 2)
    assert "ran together" in model.notes.warnings[0]
    assert np.ptp(model.notes.learned["centres"], axis=0).max() > 0.5


@pytest.mark.parametrize("name", ["wkfca", "adaptive"])
def test_noise_features_are_discounted(name, rng):
    x, y = groups([80] * 3, [[0, 0], [7, 0], [0, 7]])
    x = np.c_[x, 6 * rng.normal(size=(240, 6)), np.full(240, 0.1)]
    weights = fit(CORES[name](), x, 3).notes.learned["feature_weights"]
    assert weights[:, :2].min() > weights[:, 2:].max() and not weights[:, -1].any()
    assert score(CORES[name](), x, y) > 0.95 and score(PLAIN, x, y) < 0.2


def test_hesitation_and_intervals_single_out_the_border():
    x, _ = groups([100, 100], [[0, 0], [8, 0]])
    probes = np.array([[0.0, 0], [3, 0]])
    core, border = fit(CORES["kifcm"](), x, 2).hesitations(probes).max(axis=1)
    assert border > 3 * core
    lower, upper = fit(CORES["it2-mkfcm"](), x, 2).membership_bounds(probes)
    core, border = (upper - lower).max(axis=1)
    assert border > 3 * core


@pytest.mark.parametrize(
    ("name", "data", "gain"),
    [("kifcm", groups([270, 30], [[0, 0], [7, 0]], [2, 0.3]), 0.8), ("it2-mkfcm", DENSE_BESIDE_SPARSE, 0.03)],
)
def test_the_search_finds_better_parameters_and_hands_them_on(name, data, gain):
    (x, y), core = data, CORES[name](search=True)
    model = fit(core, x, 2)
    assert adjusted_rand_score(y, model.memberships(x).argmax(axis=1)) > score(PLAIN, x, y) + gain
    later = fit(core, x[::2], 2, start=model, representative=False)
    assert {choice.name for choice in model.notes.choices} >= {"gamma", "m", *core.genes}
    assert (later.m, later.kernel.gamma) == (model.m, model.kernel.gamma)


def test_additive_memberships_are_mixing_proportions(rng):
    proportions = np.r_[np.eye(3).repeat(100, axis=0), rng.dirichlet(np.ones(3), 30)]
    x = 10 * proportions + 0.1 * rng.normal(size=(330, 3))

    def error(core):
        u = fit(core, x, 3).memberships(x)
        return np.abs(u[:, u[:300:100].argmax(axis=1)] - proportions)[300:].mean()

    assert error(CORES["additive"](kernel="linear")) < 0.015
    assert error(CORES["additive"]()) < 0.6 * error(PLAIN)


@pytest.mark.parametrize("name", ["ss-kfcm", *PAIRWISE])
def test_hints_overrule_the_plainer_split_whatever_the_weights(name):
    x, corner = groups([60] * 4, [[0, 0], [0, 7], [20, 0], [20, 7]])
    hints, weights = hints_about(corner % 2, name, 30), np.full(240, 1e4)
    weights[hints.rows] = 1
    assert score(CORES[name](), x, corner % 2, weights=weights, hints=hints) > 0.95
    assert score(PLAIN, x, corner % 2) < 0.1


@pytest.mark.parametrize("name", ["ss-kfcm", "ss-rfcmk"])
def test_hints_narrow_the_kernel_to_follow_moons(name):
    x, y = make_moons(300, noise=0.06, random_state=0)
    assert score(CORES[name](), x, y, hints=hints_about(y, name, 100)) > 0.95


def test_known_labels_number_the_clusters_and_leave_the_rest_to_be_found():
    x, y = groups([40] * 4, 10 * np.eye(4))
    known = np.array([[np.argmax(y == 0), 3], [np.argmax(y == 1), 0]])
    labels = fit(CORES["ss-kfcm"](), x, 4, hints=Hints(known_labels=known)).memberships(x).argmax(axis=1)
    assert (labels[y == 0] == 3).all() and (labels[y == 1] == 0).all() and len(set(labels[y > 1])) == 2


def test_a_guided_core_without_hints_says_so():
    assert "No hints" in fit(CORES["ss-fcmk"](), RINGS[0], 2).notes.warnings[0]


def test_many_clusters_stop_once_the_objective_is_level():
    x = np.random.default_rng(0).uniform(size=(3000, 2))
    early, late = (fit(KFCM(kernel="linear", m=1.5, tolerance=t), x, 100).notes.history for t in (1e-2, 0))
    assert np.ptp(early[-3:]) < 1e-4 * early[-1] < np.ptp(early[-6:-3])
    assert early[-1] == pytest.approx(late[-1], rel=0.02)


def test_additive_unmixes_directions_linearly_and_gives_their_end_members(rng):
    x = np.r_[np.eye(3).repeat(50, axis=0), rng.dirichlet(np.ones(3), 10)] + 0.01 * rng.normal(size=(160, 3))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    model, linear = fit(CORES["additive"](), x, 3), fit(CORES["additive"](kernel="linear"), x, 3)
    assert np.allclose(model.memberships(x), linear.memberships(x), atol=1e-3)
    assert sq(model.notes.learned["end_members"], np.eye(3)).min(axis=0).max() < 0.05**2
