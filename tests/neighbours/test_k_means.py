import numpy as np
import pytest
from numpy.testing import assert_allclose

from bigfkc.neighbours.k_means import build_coreset
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import priority_sample


@pytest.mark.parametrize("size", [1, 2, 9, 300])
@pytest.mark.parametrize("rounds", [1, 3])
def test_weight_mean_and_variance_are_kept(rng, size, rounds):
    x, w = rng.standard_normal((2000, 3)) + 1e6, rng.uniform(0.1, 5, 2000)
    few = build_coreset(build_coreset(Coreset.from_rows(x, w), 600, rng), size, rng, rounds)
    mean = np.average(x, axis=0, weights=w)
    assert len(few) <= size
    assert_allclose(few.weights.sum(), w.sum())
    assert_allclose(np.average(few.points, axis=0, weights=few.weights), mean, rtol=1e-12)
    assert_allclose(
        few.weights @ (((few.points - mean) ** 2).sum(1) + few.scatter), w @ ((x - mean) ** 2).sum(1)
    )


def test_three_distant_rows_keep_a_point_of_their_own(rng):
    x = np.r_[rng.standard_normal((50_000, 4)), 40 + rng.standard_normal((3, 4))]
    few = build_coreset(Coreset.from_rows(x), 64, rng)
    assert few.weights[few.points[:, 0] > 30].sum() == 3


def test_duplicates_stay_exact(rng):
    values = rng.random((5, 3))
    few = build_coreset(Coreset.from_rows(np.tile(values, (999, 1))), 50, rng)
    assert sorted(few.points.tolist()) == sorted(values.tolist())


def test_priority_sampling_is_unbiased(rng):
    importance, values = rng.pareto(1, 200) + 0.3, rng.random(200)
    draws = [priority_sample(importance, 40, rng) for _ in range(3000)]
    assert_allclose(np.mean([values[kept] @ factors for kept, factors in draws]), values.sum(), rtol=0.02)
