"""Whether there is a valley of density across any of the first splits, however shallow.

The points in a cylinder through any log-concave blob have one mode along its axis, so a dip is evidence.
"""

from dataclasses import replace

import numpy as np

from bigfkc.algorithms.graph.members import Member
from bigfkc.algorithms.graph.steps import spread_over_steps
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_norms
from bigfkc.values import Array

_SPLITS, _MOST_POINTS = 6, 30_000
_SIGNIFICANT, _SHALLOWEST = 3.5, 0.15  # standard errors; a share of the lower peak


def has_valley(data: Coreset, member: Member) -> bool:
    data, part_of, merges = data[:_MOST_POINTS], member.parts.of_points[:_MOST_POINTS], member.merges
    data = replace(data, points=spread_over_steps(data, np.random.default_rng(0), always=True))
    for step in range(len(merges.pairs))[: -_SPLITS - 1 : -1]:
        group = merges.groups(step)[part_of]
        one, other = (group == name for name in merges.pairs[step])
        if one.any() and other.any():
            a, b = (
                np.average(data.points[side], axis=0, weights=data.weights[side]) for side in (one, other)
            )
            offsets = data.points - a
            along = offsets @ (b - a) / (np.linalg.norm(b - a) + 1e-300)
            across = sq_norms(offsets) - along**2
            inside = across <= np.quantile(across[one | other], 0.75) + 1e-9
            if _dips(along[inside], data.weights[inside], np.quantile(along[one | other], [0.005, 0.995])):
                return True
    return False


def _dips(values: Array, weights: Array, span: Array) -> bool:
    n_bins = int(np.clip(len(values) ** 0.4 / 1.2, 6, 24))
    effective = weights * (weights.sum() / (weights @ weights))  # as so many rows of weight 1
    counts = np.histogram(values, n_bins, tuple(span), weights=effective)[0]
    rim = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    return bool((rim - counts > np.maximum(_SIGNIFICANT * np.sqrt(rim + counts), _SHALLOWEST * rim)).any())
