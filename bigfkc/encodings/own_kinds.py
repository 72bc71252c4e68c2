"""Tell a batch's own kinds from the groups that it shares with other batches.

Two kinds that each lie in one batch may well be each other's best match, and Harmony then joins them. What
shows that their gap is no batch effect is that the shared groups agree on another gap.
"""

from dataclasses import dataclass

import numpy as np

from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances, sq_norms
from bigfkc.numerics.groups import label_components
from bigfkc.values import Array

_MIN_LINKING_OVERLAP = 0.1  # Two clusters are of one group if their memberships have this cosine.
_MIN_MATCHED_ROWS = 2.0  # A gap between fewer rows says nothing.
_AGREEING_SHARE = 0.45  # of the groups, and at least two, show how much a batch's gaps usually deviate
_MAX_GAIN = 0.25  # A larger one could explain any gap in a column where the shared groups are alike.

# A kind of its own deviates from the common gap by more than both of these.
_MIN_DEVIATION_RATIO = 4.0  # to the usual deviation
_MIN_SEPARATION = 3.0  # in standard deviations of its rows, in that direction


@dataclass(frozen=True, eq=False)
class Agreement:
    """The clusters in which one batch differs from the others in the same way."""

    weights: Array  # (n_clusters,): they sum to 1, and are 0 outside those clusters
    usual_d2: float  # the largest squared distance of their gaps from the central one


@dataclass(frozen=True, eq=False)
class Gaps:
    """How one batch differs from all the others, in each cluster."""

    means: Array  # (n_clusters, width): the batch's own
    gaps: Array  # (n_clusters, width): those means less the other batches'
    shift: Array  # (width,): what has already been taken out of the gaps, by shifting whole batches
    matched_rows: Array  # (n_clusters,): the number of rows on the smaller side of each gap

    def find_agreement(self, groups: Array) -> Agreement | None:
        """Return the closest agreement, or None if none could show a kind to be the batch's own."""
        is_matched = self.matched_rows >= _MIN_MATCHED_ROWS
        n_groups = len(np.unique(groups[is_matched]))
        if n_groups < 2:
            return None
        votes = _share_votes(groups, is_matched)
        d2 = sq_distances(self.gaps, self.gaps)
        order = np.argsort(d2, axis=1, kind="stable")
        is_enough = np.cumsum(votes[order], axis=1) >= _AGREEING_SHARE
        quantiles = np.take_along_axis(d2, order, axis=1).min(axis=1, where=is_enough, initial=np.inf)
        # A shift can lay one group on any other, so a gap is only believed if a second group has it too.
        support_d2 = d2.min(axis=1, where=is_matched & (groups != groups[:, None]), initial=np.inf)
        if n_groups == 2:  # If these two differ, believe one in which the batches were alike to begin with.
            support_d2 = np.minimum(support_d2, sq_norms(self.gaps + self.shift))
        usual_d2 = np.where(is_matched, np.maximum(quantiles, support_d2), np.inf)
        central = usual_d2.argmin()
        if n_groups > 2 and self._measure_gain_residual(votes) <= usual_d2[central]:
            return None
        weights = _share_votes(groups, is_matched & (d2[central] <= usual_d2[central]))
        return Agreement(weights, float(usual_d2[central]))

    def flag_own_kinds(self, agreement: Agreement, rows: Coreset, memberships: Array) -> Array:
        """Flag the clusters in which the batch's rows are of another kind than the other batches' are."""
        deviations = self.gaps - agreement.weights @ self.gaps
        d2 = sq_norms(deviations)
        is_unusual = d2 > _MIN_DEVIATION_RATIO**2 * agreement.usual_d2

        directions = deviations / np.sqrt(np.maximum(d2, 1e-300))[:, None]
        positions = rows.points @ directions.T - (self.means * directions).sum(axis=1)
        masses = memberships * rows.weights[:, None]
        variances = (masses * positions**2).sum(axis=0) / (masses.sum(axis=0) + 1e-12)
        return np.asarray(is_unusual & (d2 > _MIN_SEPARATION**2 * variances))

    def _measure_gain_residual(self, shares: Array) -> float:
        """Return the mean square of the gaps that is left, if each coordinate has an offset and a gain."""
        means = self.means - shares @ self.means
        gaps = self.gaps - shares @ self.gaps
        gains = shares @ (means * gaps) / np.maximum(shares @ means**2, 1e-300)
        return float(shares @ sq_norms(gaps - gains.clip(-_MAX_GAIN, _MAX_GAIN) * means))


def find_groups(memberships: list[Array]) -> Array:
    """Number the groups of clusters that share rows, given each batch's memberships."""
    products = np.zeros((memberships[0].shape[1],) * 2)
    for u in memberships:
        products += u.T @ u
    lengths = np.sqrt(products.diagonal()) + 1e-100
    is_linked = products >= _MIN_LINKING_OVERLAP * np.outer(lengths, lengths)
    return label_components(np.argwhere(is_linked), len(is_linked))


def _share_votes(groups: Array, is_voting: Array) -> Array:
    """Return the clusters' weights, which sum to 1. Each group gets the same, however many rows it has."""
    votes = is_voting / np.maximum(np.bincount(groups, is_voting), 1)[groups]
    return np.asarray(votes / votes.sum())
