import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bigfkc
from tests.engine.models import LeafyCore
from tests.support import blobs, stored

QUICK = {"kernel": "linear", "m": 2, "params": {"starts": 1, "max_iterations": 2}}


def sample_of(data, out, **options):
    return bigfkc.cluster(
        data, out, 2, sampling="rare", sample_size=4000, top=0, **QUICK, **options
    ).model.summary


@pytest.mark.parametrize("first", [123_000, 7000])  # a run of the pilot lies within the first
def test_a_distant_group_is_sampled_whole_and_ordinary_rows_weigh_alike(tmp_path, first):
    x = blobs(200_000)[0]
    x[first : first + 100] -= 20
    sample = sample_of(x, tmp_path / "a")
    distant = sample.points.max(axis=1) < -3
    assert (len(sample), distant.sum()) == (4000, 100)
    assert_array_equal(sample.weights[distant], 1)
    assert np.mean(sample.weights[~distant] == np.median(sample.weights)) > 0.99
    assert_allclose(sample.weights.sum(), 200_000)
    other = sample_of(stored(tmp_path / "x", x.astype(float), 777), tmp_path / "b", workers=2)
    assert_array_equal(np.c_[other.points, other.weights], np.c_[sample.points, sample.weights])


def test_classes_that_the_pilot_misses_take_no_more_than_their_share(tmp_path, monkeypatch):
    monkeypatch.setattr("bigfkc.engine.pilot.RUN_ROWS", 1024)
    x, y = blobs(100_000, features=20, clusters=20, ordered=True)
    x[50_000:50_020] -= 30
    sample = sample_of(x, tmp_path / "out")
    distant = sample.points.max(axis=1) < -3
    assert distant.sum() == 20
    assert np.mean(sample.weights[~distant] == np.median(sample.weights)) > 0.99
    assert_allclose(
        np.bincount(sample.points[~distant].argmax(1), sample.weights[~distant]), np.bincount(y), rtol=0.25
    )


def test_weighted_sums_stay_unbiased_with_heavy_tails_and_weights(tmp_path, rng):
    x, weights = rng.lognormal(0, 1.5, (100_000, 2)), rng.uniform(0, 2, 100_000)
    sample = sample_of(x, tmp_path / "out", weights=weights)
    assert_allclose(sample.weights.sum(), weights.sum(), rtol=0.05)
    assert_allclose(np.average(sample.points, 0, sample.weights), np.average(x, 0, weights), rtol=0.08)


def test_it_is_the_default_only_for_a_core_that_chooses(tmp_path):
    x = blobs(1000, features=2)[0]
    ways = [{"algorithm": LeafyCore()}, {"algorithm": LeafyCore(), "sampling": "uniform"}, QUICK]
    results = [bigfkc.cluster(x, tmp_path / str(i), 2, sample_size=200, **way) for i, way in enumerate(ways)]
    assert [result.report["sampling"] for result in results] == ["rare", "uniform", "uniform"]
