import numpy as np
import pytest
from sklearn.datasets import make_blobs, make_circles

from bigfkc.algorithms.kernel_fcm import sweep
from bigfkc.algorithms.kernel_fcm.kfcm import KFCM
from bigfkc.kernels.graph.embedding import Embedding
from bigfkc.protocol import Problem

FIVE = 8 * np.eye(5)
THREE_PAIRS = [[x + step, 0] for x in (0, 40, 80) for step in (0, 5)]


def chosen(points, kernel):
    memo, scores = {"most_clusters": 9}, {}
    for k in range(2, 10):
        problem = Problem(points=points, weights=np.ones(len(points)), n_clusters=k, memo=memo)
        model = KFCM(kernel=kernel, starts=2).fit(problem, start=None, rng=np.random.default_rng(0))
        scores[k] = sweep.score(model, problem)
    return max(scores, key=scores.get)


@pytest.mark.parametrize("kernel", ["graph", "rbf", "linear"])
def test_plain_blobs_are_counted(kernel):
    assert chosen(make_blobs(400, centers=FIVE, random_state=0)[0], kernel) == 5


def test_rings_are_not_cut_into_arcs():
    assert chosen(make_circles(600, noise=0.05, factor=0.4, random_state=0)[0], "graph") == 2


def test_clusters_beat_groups_of_clusters():
    assert chosen(make_blobs(600, centers=THREE_PAIRS, random_state=0)[0], "graph") == 6


def test_a_sweep_builds_one_graph(monkeypatch):
    calls, build = [], Embedding.of
    monkeypatch.setattr(Embedding, "of", lambda *arguments: calls.append(1) or build(*arguments))
    chosen(make_blobs(200, centers=FIVE, random_state=0)[0], "graph")
    assert len(calls) == 1


def test_a_black_box_scores_its_weighted_silhouette_less_its_empty_clusters():
    class Distances:
        n_clusters = 3

        def sq_distances(self, rows):
            return rows

    d2 = np.array([[1.0, 4, 9], [16, 1, 25], [0, 0, 1]])
    problem = Problem(points=d2, weights=np.array([1.0, 2, 1]), n_clusters=3)
    assert sweep.score(Distances(), problem) == pytest.approx((1 / 2 + 2 * 3 / 4 + 0) / 4 * 2 / 3)
