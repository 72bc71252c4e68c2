"""Hundreds of clusters: more than the first micro-clusters show, or than a sample reaches."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from bigfkc.algorithms.graph import method
from bigfkc.algorithms.graph.core import GraphFCM
from bigfkc.protocol import Problem


@pytest.fixture(autouse=True)
def few_members(monkeypatch):
    """With thousands of micro-clusters, each takes seconds."""
    monkeypatch.setattr(method, "N_MEMBERS", 4)


def clustered(n_clusters, width, spread, *, told=False, each=20):
    rng, truth = np.random.default_rng(0), np.arange(each * n_clusters) % n_clusters
    points = spread * rng.standard_normal((n_clusters, width))[truth]
    points += rng.standard_normal(points.shape)
    how = {"n_clusters": n_clusters} if told else {"n_clusters": 1, "cluster_range": (1, 1000)}
    model = GraphFCM().fit(Problem(points=points, weights=np.ones(len(truth)), **how), start=None, rng=rng)
    return model, adjusted_rand_score(truth, model.memberships(points).argmax(axis=1))


def test_every_centre_gets_a_place():
    model, score = clustered(400, 32, 4, told=True)
    assert score > 0.95
    assert not model.notes.warnings


@pytest.mark.parametrize(("n_clusters", "width", "spread"), [(900, 32, 4), (500, 3, 60), (130, 2, 500)])
def test_they_are_counted(n_clusters, width, spread):
    model, score = clustered(n_clusters, width, spread)
    assert model.n_clusters == pytest.approx(n_clusters, rel=0.1)
    assert score > 0.9


def test_the_quick_first_graph_does_not_settle_for_groups_of_them():
    assert clustered(600, 2, 800, each=40)[1] > 0.9


def test_too_many_to_count_are_not_called_one():
    model, _ = clustered(1500, 32, 4, each=12)
    assert model.n_clusters > 900
    assert any("too many to count" in warning for warning in model.notes.warnings)


def test_groups_so_tight_that_they_pass_for_copies_are_the_clusters_if_nothing_else_is():
    model, score = clustered(200, 2, 1e5)
    assert (model.n_clusters, score) == (pytest.approx(200, abs=10), pytest.approx(1, abs=0.05))
    assert clustered(200, 2, 1e5, told=True)[1] > 0.99


def test_more_than_can_be_traced_are_compact():
    model, score = clustered(1100, 8, 10, told=True, each=8)
    assert (model.n_clusters, model.trust) == (1100, None)
    assert score > 0.97
