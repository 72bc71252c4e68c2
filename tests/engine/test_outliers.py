import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import bigfkc
from bigfkc.engine.outliers import Cells
from bigfkc.numerics.coreset import Coreset
from tests.engine.models import LeafyCore, groups_of_pairs
from tests.support import blobs

QUICK = {"kernel": "linear", "m": 2, "params": {"starts": 1}}
WAYS = {
    "exact": {"strategy": "exact"},
    "sp": {"strategy": "sp", "sample_size": 100, "batch_size": 100},
    "online-medoids": {"strategy": "online", "prototypes": "medoids", "batch_size": 3000},
}


def assert_uniform(scores):
    assert 0.005 < np.mean(scores > 0.99) < 0.02
    assert_allclose(np.quantile(scores, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.04)


@pytest.mark.parametrize("features", [3, 100])
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_ordinary_new_rows_score_uniformly_and_far_ones_rank(tmp_path, way, features):
    x, new = (blobs(6000, features, 3, seed=seed, ordered=True)[0] for seed in range(2))
    new[:3] += [[20], [50], [1000]]
    new[3] = np.nan
    result = bigfkc.cluster(x, tmp_path / "a", 3, **QUICK, **way)
    scores = bigfkc.predict(result, new, tmp_path / "b").outlier_scores[:]
    assert 0.999 < scores[0] < scores[1] <= scores[2] <= 1 and np.isnan(scores[3])
    assert_uniform(scores[4:])


def test_a_models_own_distance_is_scored_as_the_share_of_rows_that_lie_closer(tmp_path, rng):
    x, weights = groups_of_pairs(2000)[0], rng.integers(1, 9, 2000)
    result = bigfkc.cluster(x, tmp_path / "out", 3, algorithm=LeafyCore(), weights=weights)
    own = result.model.sq_distances(x).min(axis=1)
    assert_allclose(result.outlier_scores[:], (own < own[:, None]) @ weights / weights.sum(), atol=0.005)


def test_scores_follow_an_update(tmp_path):
    x = blobs(5000, clusters=3)[0]
    first = bigfkc.cluster(x, tmp_path / "a", 3, **QUICK)
    moved = [blobs(5000, clusters=3, seed=seed)[0] + np.float32([0, 0, 0, 6]) for seed in (1, 2)]
    assert np.median(bigfkc.predict(first, moved[0], tmp_path / "b").outlier_scores[:]) > 0.99
    second = bigfkc.update(first, moved[0], tmp_path / "c")
    assert_uniform(bigfkc.predict(second, np.r_[x, moved[1]], tmp_path / "d").outlier_scores[:])


@pytest.mark.parametrize("precomputed", [False, True])
def test_stray_rows_do_not_vouch_for_themselves(tmp_path, rng, precomputed):
    x = blobs(400, clusters=2)[0]
    x[:6] += 9 * np.r_[np.eye(4), -np.eye(4)][2:]
    data, options = (
        (cdist(x, x), {"algorithm": "knerf", "kernel": "precomputed"}) if precomputed else (x, QUICK)
    )
    scores = bigfkc.cluster(data, tmp_path / "out", 2, **options).outlier_scores[:]
    assert set(np.argsort(scores)[-6:]) == set(range(6))


def test_equal_rows_all_score_zero(tmp_path):
    result = bigfkc.cluster(np.tile(np.eye(2), (100, 1)), tmp_path / "out", 2, **QUICK)
    assert_array_equal(result.outlier_scores[:], 0)
    assert bigfkc.predict(result, [[0.5, 0.5]], tmp_path / "new").outlier_scores[0] == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_distance_to_the_nearest_cell_is_the_naive_one(rng, dtype):
    x = (1000 + rng.standard_normal((333, 5))).astype(dtype)
    cells = Cells.fit(Coreset.from_rows(x), 7, rng)
    assert_allclose(cells(x), cdist(cells.frame(x), cells.centres, "sqeuclidean").min(1), rtol=1e-5)
    assert np.isfinite(cells(np.full((1, 5), np.finfo(dtype).max))).all()
