"""The number of clusters: the cut whose clusters last longest, and that the other members find too."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.members import Member
from bigfkc.notes import Choice, Notes
from bigfkc.values import Array

_NEARLY = 0.95  # as good as the best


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
    notes: Notes = field(default_factory=Notes)
    rivals: tuple[int, ...] = ()  # for each member, a number that another sample might have led to


def chosen_count(
    scores: Array, gaps: Array, strength: float, fewest: int, most: int, *, sure: bool = False
) -> Count:
    """A sharp peak near the middle of the likely numbers, since a flat curve's top would jump about.

    `gaps` says how long each cut lasts as a whole. In structure of little `strength` they are noise, and
    the scores rule out less. Where the clusters are `sure`, the top is taken.
    """
    counts = np.arange(max(fewest, 2), min(most, len(scores) - 1) + 1)
    if not (own := scores[counts]).any():
        reason = "no more fit" if scores.any() else "it divides no better than data without clusters does"
        doubt = f"The data shows no more than {fewest} cluster{'s' * (fewest > 1)}: {reason}. -k N forces N."
        return Count(fewest, Notes((Choice("n_clusters", fewest, reason),), (doubt,)))
    likelihood = (own / own.max()) ** (1 / tuning.RIVALRY)
    prior = 1 / np.maximum(counts, 8)
    offsets = np.log(counts) - np.average(np.log(counts), weights=likelihood * prior)
    sharpness = (tuning.USUAL_GAP + counts * gaps[counts]) ** (tuning.GAP_POWER * strength**2)
    k = int(counts[(own if sure else own * sharpness * np.exp(-tuning.CENTRING * offsets**2)).argmax()])
    good, best, doubts = counts[own >= _NEARLY * own.max()], int(scores.argmax()), []
    low, high = min(k, good[0]), max(k, good[-1])
    if best > 1.1 * most >= tuning.MOST_TRACED:
        doubts.append(
            f"The data may hold {best:,} clusters or more, which is too many to count. Try a larger -k."
        )
    elif k == most or k == fewest > 2 or best > most:
        doubts.append(
            f"The best number of clusters, {k}, is at the end of the range. Widen -k to look beyond."
        )
    elif high > 2 * low and not sure:
        doubts.append(
            f"The number of clusters is unsure: from {low} to {high} suit the data nearly as well as {k}. "
            "Compare the report's levels, or set -k."
        )
    choice = Choice("n_clusters", k, f"the most lasting and repeatable from {counts[0]} to {counts[-1]}")
    below = np.cumsum(likelihood**strength * prior * sharpness**4)
    rivals = counts[np.searchsorted(below, below[-1] * (np.arange(tuning.MEMBERS) + 0.5) / tuning.MEMBERS)]
    notes = Notes((choice,), tuple(doubts), learned={"sweep": np.c_[counts, own]})
    return Count(k, notes, () if sure else tuple(rivals.tolist()))
