"""The number of clusters: the cut whose clusters last longest, and that the other members find too."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.members import Member
from bigfkc.notes import Choice, Notes
from bigfkc.values import Array


def supports(members: tuple[Member, ...], weights: Array) -> list[Array]:
    """For each member's groups, the mean Jaccard index with the best match in the two members beside it."""
    if len(members) == 1:
        return [np.ones_like(members[0].inside)]
    found = [np.zeros(member.inside.size) for member in members]
    for number, member in enumerate(members):
        jaccard = _jaccard(member, members[number - 1], weights)
        for own, table in ((found[number], jaccard), (found[number - 1], jaccard.T)):
            own[len(own) - len(table) :] += table.max(axis=1, initial=0) / 2
    return [own.reshape(-1, 2) for own in found]


def mean_curve(curves: list[Array]) -> Array:
    """As far as most of the members have micro-clusters enough to score."""
    length = sorted(map(len, curves))[len(curves) // 2]
    return np.nanmean([np.r_[curve, np.full(length, np.nan)][:length] for curve in curves], axis=0)


def _jaccard(one: Member, other: Member, weights: Array) -> Array:
    """Between the groups that the last merges of two members join. Each group is a run of micro-clusters."""
    runs: list[tuple[Any, ...]] = []
    for member in (one, other):
        place, starts, stops = member.merges.spans
        last = slice(len(starts) + 1 - member.most_clusters, None)
        edges = np.unique(np.r_[0, starts[last].ravel(), len(place)])
        piece = np.searchsorted(edges, place, side="right")[member.parts.of_points]
        runs.append(
            (piece, len(edges), *(np.searchsorted(edges, at[last].ravel()) for at in (starts, stops)))
        )
    (rows, n_rows, top, bottom), (columns, n_columns, left, right) = runs
    sums = np.bincount(rows * n_columns + columns, weights, n_rows * n_columns).reshape(n_rows, n_columns)
    sums = sums.cumsum(axis=0).cumsum(axis=1)
    strips = (sums[bottom] - sums[top]).astype(np.float32)
    both = strips[:, right] - strips[:, left]
    either = strips[:, -1:] + (sums[-1, right] - sums[-1, left]).astype(np.float32) - both
    return np.clip(both / np.maximum(either, 1e-30), 0, 1)


@dataclass(frozen=True, eq=False)
class Count:
    k: int
    plausible: Array  # one number for each member, k first, spread as the doubt about k is
    notes: Notes

    @classmethod
    def given(cls, k: int, notes: Notes | None = None) -> Self:
        return cls(k, np.full(tuning.MEMBERS, k), notes or Notes())

    @classmethod
    def chosen(cls, scores: Array, fewest: int, most: int, structured: bool, apart: bool = False) -> Self:
        """The peak nearest to the middle of the likely numbers. A flat curve's top would jump about.

        Clusters that lie `apart` leave no doubt, and the top is taken.
        """
        counts = np.arange(max(fewest, 2), min(most, len(scores) - 1) + 1)
        if not structured or not scores[counts].any():
            reason = "no more fit" if structured else "it divides no better than data without clusters does"
            doubt = (
                f"The data shows no more than {fewest} cluster{'s' * (fewest > 1)}: {reason}. -k N forces N."
            )
            return cls.given(fewest, Notes((Choice("n_clusters", fewest, reason),), (doubt,)))
        own = scores[counts]
        likelihood = np.cumsum(
            (own / own.max()) ** (np.inf if apart else 1 / tuning.RIVALRY) / np.maximum(counts, 8)
        )
        shares = np.r_[0.5, np.arange(1, tuning.MEMBERS) / tuning.MEMBERS]
        plausible = counts[np.searchsorted(likelihood, shares * likelihood[-1])]
        near = np.abs(np.log(counts / plausible[0])) < 0.12
        plausible[0] = k = int(counts[near][own[near].argmax()])
        choice = Choice("n_clusters", k, f"the most lasting and repeatable from {counts[0]} to {counts[-1]}")
        doubts = _doubts(k, plausible, int(scores.argmax()), fewest, most)
        return cls(k, plausible, Notes((choice,), doubts, learned={"sweep": np.c_[counts, own]}))


def _doubts(k: int, plausible: Array, best: int, fewest: int, most: int) -> tuple[str, ...]:
    if best > 1.1 * most >= tuning.MOST_TRACED:
        return (f"The data may hold {best:,} clusters or more, which is too many to count. Try a larger -k.",)
    if k == most or k == fewest > 2 or best > most:
        return (f"The best number of clusters, {k}, is at the end of the range. Widen -k to look beyond.",)
    if plausible.max() >= 1.5 * plausible.min():
        return (
            f"The number of clusters is unsure: from {plausible.min()} to {plausible.max()} suit the data "
            f"nearly as well as {k}. Compare the report's levels, or set -k.",
        )
    return ()
