"""Validity indices that need the weighted sample as well as the statistics."""

import numpy as np

from bigfkc.metrics.statistics import Statistics
from bigfkc.model import Model
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import priority_sample, sq_distances
from bigfkc.numerics.memberships import masses
from bigfkc.values import Array

SILHOUETTE_POINTS = 2000


def validity_indices(model: Model, sample: Coreset, statistics: Statistics) -> dict[str, float | None]:
    """None stands for an index that these clusters leave undefined. `sample` holds the fitted points."""
    k, coefficient = model.n_clusters, statistics.partition_coefficient
    few = thinned(statistics.sample.rows if statistics.sample else sample, SILHOUETTE_POINTS)
    # Distances that were learned from the clusters themselves cannot judge them.
    circular = model.tree is not None
    gap = 0 if circular else centre_gaps(model, sample)[~np.eye(k, dtype=bool)].min(initial=np.inf)
    return {
        "objective": None if circular and not model.is_sparse else statistics.objective,
        "partition_coefficient": coefficient,
        "normalised_partition_coefficient": (k * coefficient - 1) / (k - 1) if k > 1 else None,
        "partition_entropy": statistics.partition_entropy,
        "xie_beni": float(statistics.objective / (statistics.weights.sum() * gap))
        if 0 < gap < np.inf
        else None,
        "fuzzy_silhouette": None
        if k > SILHOUETTE_POINTS // 2  # most of the points would be alone in their clusters
        else fuzzy_silhouette(few.points, few.weights, model.memberships(few.points)),
    }


def thinned(sample: Coreset, size: int) -> Coreset:
    indices, factors = priority_sample(sample.weights, size, np.random.default_rng(0))
    return sample[indices].reweighted(factors)


def centre_gaps(model: Model, sample: Coreset) -> Array:
    """Squared distances between the centres, from nothing but the model's distances to the sample.

    If centre i is the mean of the points under masses a_i, then Σ_h a_ih d²(h, j) - Σ_h a_ih d²(h, i) is its
    squared distance from centre j, in any inner-product space.
    """
    few = thinned(sample, max(SILHOUETTE_POINTS, 2**20 // max(model.n_clusters, sample.points.shape[1])))
    d2, u = model.evaluate(few.points)
    mean_d2 = masses(u.astype(np.float64), few.weights, model.m).T @ d2
    gaps = mean_d2 - np.diagonal(mean_d2)[:, None]
    return np.maximum((gaps + gaps.T) / 2, 0)


def fuzzy_silhouette(points: Array, weights: Array, u: Array) -> float | None:
    """The mean Euclidean silhouette, each point weighted by its first membership minus its second."""
    clusters, labels = np.unique(u.argmax(axis=1), return_inverse=True)
    if len(clusters) < 2:
        return None
    framed, everyone = Centring.of(points).precisely(points), np.arange(len(points))
    members = np.zeros((len(points), len(clusters)))
    members[everyone, labels] = weights
    tiles = np.array_split(framed, 1 + len(framed) // 256)
    totals = np.concatenate([np.sqrt(sq_distances(tile, framed)) @ members for tile in tiles])
    sizes = members.sum(axis=0)
    alone = np.bincount(labels)[labels] == 1
    within = totals[everyone, labels] / np.where(alone, 1, sizes[labels] - weights)
    totals[everyone, labels] = np.inf
    nearest = (totals / sizes).min(axis=1)
    silhouettes = np.where(alone, 0, (nearest - within) / np.maximum(np.maximum(nearest, within), 1e-300))
    two = np.partition(u, -2, axis=1)
    lead = weights * (two[:, -1] - two[:, -2])
    return float(lead @ silhouettes / lead.sum()) if lead.any() else None
