from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.lists import NOT_FOUND, Lists
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.products import Products
from bigfkc.stages import Stages


def curved(n, width=12, seed=0):
    """Rows on a bent sheet of five dimensions, where a few lists hold most of a row's neighbours."""
    latent = np.random.default_rng(seed).standard_normal((n, 5))
    return np.sin(latent @ np.random.default_rng(0).normal(0, 0.4, (5, width))).astype(np.float32)


@pytest.mark.parametrize("by_products", [False, True])
@pytest.mark.parametrize(("n_points", "width", "k"), [(1, 1, 1), (5, 3, 4), (33, 7, 2), (700, 48, 2)])
def test_the_first_ranks_of_one_list_are_exact(n_points, width, k, by_products):
    points, rows = curved(n_points, width), curved(50, width, seed=1)
    nearest, d2 = Lists(points, by_products=by_products)(rows, k)
    exact = cdist(rows, points, "sqeuclidean")
    assert_allclose(d2, np.sort(exact)[:, :k], rtol=1e-3, atol=1e-5)
    assert_allclose(d2, np.take_along_axis(exact, nearest, 1), rtol=1e-3, atol=1e-5)


def test_ranks_that_cannot_be_filled_say_so():
    points = curved(3)
    nearest, d2 = Lists(points)(points, 5)
    assert_array_equal(nearest[:, 0], range(3))
    assert_array_equal(d2[:, [0, 3, 4]], [[0, NOT_FOUND, NOT_FOUND]] * 3)


def test_each_point_finds_nearly_all_of_its_neighbours():
    points = curved(5000)
    nearest = InvertedFile.fit(points, 10, np.random.default_rng(0), Stages()).find_knn(points, 15, Stages())[
        0
    ]
    exact = np.argsort(cdist(points[:300], points))[:, 1:16]
    assert (nearest[:300, :, None] == exact[:, None]).any(axis=2).mean() > 0.97


@pytest.mark.parametrize("quick", [False, True])
def test_a_row_does_not_depend_on_the_rows_beside_it(quick):
    points, rows = curved(3000), curved(5000, seed=1)
    search = InvertedFile.fit(points, 3, np.random.default_rng(0), Stages(), quick=quick).build_search(
        points, quick=quick
    )
    parts = zip(*(search(part, 4) for part in np.split(rows, [1, 8, 500])), strict=True)
    for whole, pieces in zip(search(rows, 4), parts, strict=True):
        assert_array_equal(whole, np.concatenate(pieces))


def test_a_quick_search_is_as_good_far_from_the_origin():
    points, rows = curved(3000), curved(300, seed=1) + np.float32(5000)
    points = np.r_[points, points + np.float32(5000)]
    lists = InvertedFile.fit(points, 3, np.random.default_rng(0), Stages(), quick=True)
    exact = cdist(rows, points).argmin(axis=1)
    assert np.mean(lists.build_search(points, quick=True)(rows, 4)[0][:, 0] == exact) > 0.85


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_products_are_those_of_numpy_for_any_number_of_rows(dtype):
    rng = np.random.default_rng(0)
    rows, vectors = rng.uniform(0, 200, (50, 131)).astype(dtype), rng.standard_normal((37, 131), np.float32)
    frame = Centring.fit(rows)
    products, lengths = Products(frame, vectors)(rows)
    assert_allclose(products, frame.transform_float64(rows) @ vectors.T, atol=1e-4)
    assert_allclose(lengths, (frame.transform_float64(rows) ** 2).sum(axis=1), rtol=1e-5)
    assert_array_equal(Products(frame, vectors)(rows[7:12])[0], products[7:12])


def test_stopping_early_seldom_changes_the_nearest_point_and_fills_every_rank():
    points, rows = curved(3000, 24), curved(2000, 24, seed=1)
    lists = InvertedFile.fit(points, 3, np.random.default_rng(0), Stages(), quick=True)
    (all_three, _), (few, d2) = (
        replace(lists, farthest=f).build_search(points)(rows, 4) for f in (np.inf, 1.4)
    )
    assert 0.8 < np.mean(few[:, 0] == all_three[:, 0]) < 1
    assert d2.max() < NOT_FOUND
