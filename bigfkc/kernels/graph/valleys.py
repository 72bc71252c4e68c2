"""Whether points are more than one blob: is there a valley of density across any of the first splits?

The points in a cylinder of any log-concave blob have one mode along its axis, so a dip is evidence.
"""

import numpy as np

from bigfkc.kernels.graph.linkage import Merges
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_norms
from bigfkc.values import Array

_SPLITS, _MOST_POINTS = 12, 30_000
_SIGNIFICANT, _SHALLOWEST = 3.5, 0.15  # standard errors; a share of the lower peak


def has_valley(data: Coreset, cell_of: Array, merges: Merges) -> bool:
    data, cell_of = data[:_MOST_POINTS], cell_of[:_MOST_POINTS]
    for step in range(len(merges.pairs))[: -_SPLITS - 1 : -1]:
        group = merges.groups(step)[cell_of]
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
    # Bins are much wider than the values' own steps, or whole numbers would seem to have valleys.
    n_bins = int(min(np.clip(len(values) ** 0.4 / 1.2, 6, 24), len(np.unique(values.round(4))) / 3 + 1))
    effective = weights * (weights.sum() / (weights @ weights))  # as so many rows of weight 1
    counts = np.histogram(values, n_bins, tuple(span), weights=effective)[0]
    rim = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    return bool((rim - counts > np.maximum(_SIGNIFICANT * np.sqrt(rim + counts), _SHALLOWEST * rim)).any())
