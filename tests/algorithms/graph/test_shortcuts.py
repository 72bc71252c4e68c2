"""A model for many rows searches in integers, and answers sure rows from one landmark."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bigfkc.algorithms.graph.core import GraphFCM
from bigfkc.protocol import Problem


@cache
def model_and_new_rows(k, spread=1.0):
    rng = np.random.default_rng(0)
    y = rng.integers(k, size=12_000)
    widths = np.where(y == 0, spread, 1)[:, None]
    x = (1.3 * rng.normal(size=(k, 20))[y] + widths * rng.normal(size=(len(y), 20))).astype(np.float32)
    problem = Problem(points=x[:8000], weights=np.ones(8000), n_clusters=k, n_rows=10**7)
    return GraphFCM().fit(problem, start=None, rng=rng), np.r_[x[8000:], 30 * x[:20]]


@pytest.mark.parametrize("m", [2.0, 1.4])
@pytest.mark.parametrize("k", [5, 50])
def test_the_shortcuts_change_next_to_nothing(k, m):
    model, rows = model_and_new_rows(k)
    model = replace(model, m=m)
    assert model.landmarks.grid
    quick, full = (
        model.answer(rows),
        replace(model, landmarks=replace(model.landmarks, is_quick=False)).answer(rows),
    )
    assert np.mean(quick.memberships.argmax(axis=1) == full.memberships.argmax(axis=1)) > 0.99
    assert np.mean(quick.outputs["leaves"] == full.outputs["leaves"]) > 0.98
    assert np.abs(quick.memberships - full.memberships).max(axis=1).mean() < 0.03
    assert_allclose(quick.memberships.sum(axis=1), 1, atol=1e-5)
    assert np.median(np.abs(quick.distance_from_data / full.distance_from_data - 1)) < 0.005


def test_a_shortlist_holds_the_same_memberships():
    model, rows = model_and_new_rows(50)
    listed = model.shortlisted(rows, 3)
    assert listed.listed is not None
    assert_array_equal(listed.all_memberships(50), model.answer(rows).memberships)


def test_a_rows_answer_does_not_depend_on_its_neighbours():
    model, rows = model_and_new_rows(5)
    rows = rows[-300:]
    assert_array_equal(model.memberships(rows), np.concatenate([model.memberships(r[None]) for r in rows]))


def test_a_cluster_finer_than_the_integers_is_searched_in_floats():
    assert model_and_new_rows(5, 1e-4)[0].landmarks.grid is None
