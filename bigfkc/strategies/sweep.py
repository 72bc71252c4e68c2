"""Choosing the number of clusters."""

import numpy as np

from bigfkc.model import Model
from bigfkc.protocol import Problem

CRITERION = "silhouette in kernel space"


def score(model: Model, problem: Problem) -> float:
    """How well a model fits the problem's points. Scores for different k compare; the largest wins."""
    d2 = np.partition(model.sq_distances(problem.points), 1, axis=1)
    return float(np.average(1 - np.sqrt(d2[:, 0] / np.maximum(d2[:, 1], 1e-300)), weights=problem.weights))
