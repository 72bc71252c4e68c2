"""Which points belong to no known class, in a tree that holds two groups as one cluster."""

import numpy as np
import pytest

from bigfkc.algorithms.graph.core import GraphFCM
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph
from bigfkc.algorithms.graph.unlabelled import find_unlabelled_points
from bigfkc.model import LEAVES
from bigfkc.numerics.coreset import Coreset
from bigfkc.stages import Stages
from tests.algorithms.cases import fit

IN_SECOND = np.arange(600) >= 300


@pytest.fixture(scope="module")
def find():
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(600, 6)) + 4 * IN_SECOND[:, None]).astype(np.float32)
    model = fit(GraphFCM(), points, 1)
    leaves = model.answer(points).outputs[LEAVES.name]
    graph = NeighbourGraph.from_points(Coreset.from_rows(points, np.ones(600)), "", rng, Stages())
    return lambda is_known: find_unlabelled_points(model.tree, leaves, graph, is_known, np.zeros(600, int))


def test_a_branch_with_only_a_stray_label_is_set_apart(find, rng):
    is_known = (rng.random(600) < 0.1) & ~IN_SECOND
    is_known[-1] = True
    assert np.mean(find(is_known) == IN_SECOND) > 0.99


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 1])
def test_labels_at_random_set_nothing_apart(find, rng, rate):
    assert not any(find((rng.random(600) < rate) | (np.arange(600) == 0)).any() for _ in range(20))
