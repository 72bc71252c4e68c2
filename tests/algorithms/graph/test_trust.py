"""What must neither make clusters nor hide them, and what the result says of its own doubt."""

import numpy as np
import pandas as pd
import pytest
from numpy.random import default_rng
from scipy.signal import lfilter
from sklearn.datasets import make_blobs, make_moons
from sklearn.metrics import adjusted_rand_score

import bigfkc

N = 1500
Y = np.arange(N) % 3


def table(x):
    return pd.DataFrame(x).add_prefix("x")


def groups(rng, width=6):
    return 9 * np.eye(width)[Y] + rng.normal(size=(N, width))


def drifting(rng, n, width, memory):
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=(n + 500, width)), axis=0)[500:]


WITHOUT_CLUSTERS = {
    "a skewed array": lambda rng: rng.lognormal(size=(N, 6)),
    "a square": lambda rng: rng.random((N, 2)),
    "random answers": lambda rng: table(rng.integers(1, 6, (N, 4))),
    "a flag in noise": lambda rng: table(rng.normal(size=(N, 3))).assign(flag=rng.random(N) < 0.4),
    "wide noise": lambda rng: rng.normal(size=(200, 300)),
    "one drifting state": lambda rng: drifting(rng, 4000, 12, 0.95),
}
WITH_CLUSTERS = {
    "an unrelated flag": lambda rng: (table(groups(rng)).assign(flag=rng.random(N) < 0.5), Y),
    "an unrelated category": lambda rng: (table(groups(rng)).assign(kind=rng.choice(list("abcd"), N)), Y),
    "a count": lambda rng: (table(groups(rng, 3)[:, :2]).round({"x0": 0}), Y),
    "one wild value": lambda rng: (table(np.c_[np.r_[99999, rng.normal(10 * Y)[1:]], rng.normal(size=N)]), Y),
    "thirty rows": lambda rng: (
        3 * rng.normal(size=(5, 200))[np.arange(30) % 5] + rng.normal(size=(30, 200)),
        np.arange(30) % 5,
    ),
    "sparse bits": lambda rng: (
        1.0 * (rng.random((N, 300)) < 0.02 + 0.1 * (np.arange(300) % 3 == Y[:, None])),
        Y,
    ),
    "a dominant cluster": lambda rng: make_blobs(
        [2000, 150], centers=[[0] * 8, [8] + [0] * 7], random_state=0
    ),
    "drifting states": lambda rng: (
        12 * np.eye(12)[np.arange(4500) // 500 % 3] + drifting(rng, 4500, 12, 0.97),
        np.arange(4500) // 500 % 3,
    ),
    "noisy copies": lambda rng: (
        (moons := make_moons(300, noise=0.04, random_state=0))[0].repeat(20, axis=0)
        + rng.normal(0, 1e-3, (6000, 2)),
        moons[1].repeat(20),
    ),
}


@pytest.mark.parametrize("case", WITHOUT_CLUSTERS)
def test_data_without_clusters_is_one_and_says_so(case, tmp_path):
    report = bigfkc.cluster(WITHOUT_CLUSTERS[case](default_rng(0)), tmp_path / "out").report
    assert (report["n_clusters"], report["structure"]) == (1, "none")


@pytest.mark.parametrize("case", WITH_CLUSTERS)
def test_clusters_are_found_untold(case, tmp_path):
    rows, truth = WITH_CLUSTERS[case](default_rng(0))
    result = bigfkc.cluster(rows, tmp_path / "out", all_columns=isinstance(rows, pd.DataFrame))
    assert adjusted_rand_score(truth, result.labels[:]) > 0.9
    assert result.report["structure"] == "clear"


def test_a_cluster_that_was_forced_is_less_stable_than_a_real_one(tmp_path):
    rows, truth = make_blobs([1200, 400], centers=[[0] * 6, [12] + [0] * 5], random_state=0)
    result = bigfkc.cluster(rows, tmp_path / "out", 4)
    stability, real = np.array(result.report["stability"]), result.labels[:][truth == 1][0]
    assert stability[real] > 0.95 > 0.8 > np.delete(stability, real).mean()
    assert result.report["structure"] == "weak"


def test_an_unrelated_flag_gives_the_clusters_that_were_asked_for_if_nothing_else_does(tmp_path, rng):
    frame = table(rng.normal(size=(N, 2))).assign(member=rng.random(N) < 0.5)
    result = bigfkc.cluster(frame, tmp_path / "out", 2)
    assert adjusted_rand_score(frame.member, result.labels[:]) == 1
    assert any("only restate the values of member" in warning for warning in result.report["warnings"])


def test_one_hot_flags_that_the_clusters_restate_are_named(tmp_path, rng):
    soil = rng.integers(5, size=N)
    frame = table(rng.normal(0.3 * soil[:, None], size=(N, 2))).join(
        pd.get_dummies(soil, prefix="soil", dtype=int)
    )
    restated, sound = (
        bigfkc.cluster(rows, tmp_path / name, k, kernel="linear").report["warnings"]
        for rows, name, k in ((frame, "a", 5), (groups(rng), "b", 3))
    )
    assert any("soil_0, soil_1" in warning for warning in restated)
    assert not sound


def test_a_warning_says_when_rounding_leaves_fewer_clusters_than_were_asked_for(tmp_path):
    rows = default_rng(0).normal(size=(4, 2))
    result = bigfkc.cluster(np.r_[rows, rows + 1e-12], tmp_path / "result", 6)
    assert any("Only 4 of the 6 clusters" in warning for warning in result.report["warnings"])
