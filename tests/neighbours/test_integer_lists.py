"""The search in 16-bit integers, against exact distances."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from bigfkc.neighbours.integer_lists import Grid, IntegerLists
from bigfkc.neighbours.lists import NOT_FOUND


@pytest.mark.parametrize(("n_points", "width"), [(4, 1), (37, 5), (300, 32), (1001, 100)])
def test_the_nearest_points_are_those_of_an_exact_search(rng, n_points, width):
    points, rows = (rng.uniform(-3, 3, (n, width)).astype(np.float32) for n in (n_points, 77))
    nearest, d2 = IntegerLists(points, Grid(np.r_[points, rows]))(rows, 4)
    exact = cdist(rows, points, "sqeuclidean")
    assert_allclose(d2, np.sort(exact)[:, :4], rtol=3e-3, atol=1e-3)
    assert_allclose(d2, np.take_along_axis(exact, nearest, 1), rtol=3e-3, atol=1e-3)


def test_a_row_meets_only_the_lists_that_it_probes(rng):
    points, rows = (rng.normal(size=(n, 6)).astype(np.float32) for n in (200, 90))
    list_of, grid = np.r_[4, 4, rng.integers(3, size=198)], Grid(points)
    probes = np.c_[rng.integers(2, size=90), rng.choice([-1, 2, 3], 90)].astype(np.int32)
    probes[0] = 4, -1
    _, d2 = IntegerLists(points, grid, list_of, 5).search(rows, grid.round(rows), probes)
    is_probed = (list_of == probes[:, :, None]).any(axis=1)
    expected = np.sort(np.where(is_probed, cdist(rows, points, "sqeuclidean"), NOT_FOUND))[:, :4]
    assert_allclose(d2, expected, rtol=3e-3, atol=1e-3)


@pytest.mark.parametrize("distance", [1.99, 2.5, 1e12])
def test_rows_in_the_far_corners_overflow_nothing(distance):
    points = np.array([[-1] * 64, [1] * 64, [0] * 64, [0.5] * 64], np.float32)
    rows = np.float32(distance) * points[:2]
    nearest, d2 = IntegerLists(points, Grid(points))(rows, 4)
    assert nearest[:, 0].tolist() == [0, 1]
    assert_allclose(d2, np.sort(cdist(rows, points, "sqeuclidean")), rtol=3e-3)


def test_a_rows_answer_does_not_depend_on_its_neighbours(rng):
    points, rows = (rng.normal(size=(n, 20)).astype(np.float32) for n in (150, 100))
    rows[::7] *= 50
    search = IntegerLists(points, Grid(points))
    alone = [search(row[None], 4) for row in rows]
    for together, parts in zip(search(rows, 4), zip(*alone, strict=True), strict=True):
        assert_array_equal(together, np.concatenate(parts))


def test_a_processor_without_vector_extensions_gives_the_same_bits(tmp_path):
    script = """
import numpy as np
from bigfkc.neighbours.integer_lists import Grid, IntegerLists
points = np.random.default_rng(0).normal(size=(99, 20)).astype("float32")
print(*(part.tolist() for part in IntegerLists(points[:50], Grid(points))(points, 4)))
"""
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    own, portable = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | more)
        for more in ({}, generic)
    )
    assert own == portable
