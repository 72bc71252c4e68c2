"""Choosing the number of clusters: a score for each fitted model, of which the largest wins."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bigfkc.kernels.graph.kernel import Graph
from bigfkc.model import KernelModel, Model
from bigfkc.notes import Choice, Notes
from bigfkc.protocol import Problem

CRITERION = "separation score"
_TILE_VALUES = 2**20
_MOST_TRIED = 20


def best_of_range(problem: Problem, fit: Callable[[Problem], Model]) -> Model:
    """Fit the first numbers of the problem's range, and keep the best."""
    assert problem.cluster_range is not None
    fewest, most = problem.cluster_range
    most = min(most, fewest + _MOST_TRIED)
    best, scores, memo = None, {}, {"most_clusters": most}
    for k in range(fewest, most + 1):
        model = fit(replace(problem, n_clusters=k, cluster_range=None, memo=memo))
        scores[k] = score(model, problem)
        if best is None or scores[k] > scores[best.n_clusters]:
            best = model
    assert best is not None
    choice = Choice("n_clusters", best.n_clusters, f"the best {CRITERION} from {fewest} to {most}")
    return best.noting(Notes((choice,), learned={"sweep": np.array(list(scores.items()), np.float64)}))


def score(model: Model, problem: Problem) -> float:
    """How well a model's number of clusters suits the problem's points, from 0 up.

    Any model has a silhouette. The graph kernel builds its features to show as many clusters as it is asked
    for, which flatters every k, so its silhouette is weighed by the gap in the graphs' spectra.
    """
    if isinstance(model, KernelModel) and isinstance(model.kernel, Graph):
        return _silhouette(model, problem) * model.kernel.separation
    return _silhouette(model, problem)


def _silhouette(model: Model, problem: Problem) -> float:
    """The mean of 1 - (distance to the nearest centre) / (distance to the next), in the model's own space.

    It is scaled by the share of clusters that hold a point, so an empty cluster is never free.
    """
    if model.n_clusters < 2:
        return 0.0
    total, used = 0.0, np.zeros(model.n_clusters, bool)
    step = max(1, _TILE_VALUES // max(model.n_clusters, problem.points.shape[1]))
    for first in range(0, len(problem.points), step):
        d2 = model.sq_distances(problem.points[first : first + step])
        used[d2.argmin(axis=1)] = True
        nearest, following = np.partition(d2, 1, axis=1)[:, :2].T
        ratio = np.divide(nearest, following, out=np.ones(len(d2)), where=following > nearest)
        total += problem.weights[first : first + step] @ (1 - np.sqrt(ratio))
    return float(total / problem.weights.sum() * used.mean())
