"""Small groups far from the rest of the data. A graph would join them to it, so they are set aside first."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.request import Request
from bigfkc.neighbours.condensing import cells_of
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances
from bigfkc.values import Array

_CENTRES, _PEERS = 256, 4


@dataclass(frozen=True, eq=False)
class RemoteGroups:
    group_of: Array  # (n_points,): -1 in the bulk; groups are numbered from the heaviest
    weights: Array  # (n_groups,); 0 for a stray point or two, which are outliers whatever they weigh

    @classmethod
    def none(cls, n_points: int) -> Self:
        return cls(np.full(n_points, -1), np.zeros(0))

    @classmethod
    def of(cls, data: Coreset, fewest: int, rng: np.random.Generator) -> Self:
        """None are set aside if that would leave little of a bulk, or fewer than `fewest` points."""
        centres, centre_of = cells_of(data, _CENTRES, rng)
        group_of = _light_and_apart(centres)[centre_of]
        remote = group_of >= 0
        if data.weights[remote].sum() > 0.25 or np.sum(~remote) < max(fewest, len(data) // 4):
            return cls.none(len(data))
        groups = np.unique(group_of[remote], return_inverse=True)[1]
        weights = np.bincount(groups, data.weights[remote])
        real = (np.bincount(groups) >= 3) | (weights > 4 * np.median(data.weights))
        order = np.argsort(-weights * real, kind="stable")
        group_of[remote] = np.argsort(order)[groups]
        return cls(group_of, (weights * real)[order])

    def notes(self, request: Request, counting: Notes, k: int, n_kept: int, n_real: int) -> Notes:
        """With those of `counting` the rest. It has k clusters, and the first `n_kept` groups one each."""
        rows, choices, doubts = self.weights * request.n_rows, [], list(counting.warnings)
        if not request.told:
            reason = next((choice.reason for choice in counting.choices), "the end of the range")
            both = f"{n_kept} remote, and {k} in the rest ({reason})"
            choices.append(Choice("n_clusters", k + n_kept, both if n_kept else reason))
            if not request.least_share:
                reason = "fewer remote rows are outliers"
                choices.append(Choice("min_cluster_size", tuning.REMOTE_ROWS, reason))
        if n_kept:
            reason = f"about {rows[:n_kept].sum():,.0f} rows lie far from the rest"
            choices.append(Choice("remote groups", n_kept, reason))
            doubts *= k > 1
        if n_left := n_real - n_kept:
            left = rows[n_kept:n_real].sum()
            doubts.append(
                f"{n_left} small, distant group{'s' * (n_left > 1)} of about {left:,.0f} "
                "rows in all got no cluster, and will score as outliers. Raise -k, or leave it out."
            )
        sweep = {name: scores + np.array([n_kept, 0]) for name, scores in counting.learned.items()}
        return Notes(tuple(choices), tuple(doubts), learned=sweep)


def _light_and_apart(centres: Coreset) -> Array:
    """Each centre's group, or -1: the light groups of single linkage that are compact beside their gap."""
    n, gap2, exact = len(centres), tuning.REMOTE_GAP**2, centres.points.astype(np.float64)
    group_of, root, mass = np.full(n, -1), np.arange(n), centres.weights.copy()
    if n <= 2 * _PEERS:
        return group_of
    d2 = sq_distances(exact, exact)
    np.fill_diagonal(d2, np.inf)
    spacing2 = np.partition(d2, _PEERS - 1)[:, _PEERS - 1] + centres.scatter
    for a, b in _spanning_tree(d2):
        for own, other in ((a, b), (b, a)):
            light = mass[root[own]] < min(tuning.REMOTE_SHARE, mass[root[other]])
            if light and d2[a, b] > gap2 * min(spacing2[other], gap2 * spacing2.min()):
                group = root == root[own]
                beyond = min(spacing2[other], gap2 * np.median(spacing2[root == root[other]]))
                if d2[a, b] > gap2 * beyond and d2[a, b] > gap2 * _sq_radius(centres[group]):
                    group_of[group & (group_of < 0)] = own
        mass[root[a]] += mass[root[b]]
        root[root == root[b]] = root[a]
    return group_of


def _sq_radius(centres: Coreset) -> float:
    offsets = centres.points - np.average(centres.points, axis=0, weights=centres.weights)
    return float(np.average((offsets**2).sum(axis=1) + centres.scatter, weights=centres.weights))


def _spanning_tree(d2: Array) -> list[tuple[int, int]]:
    """Prim's method; the edges come shortest first."""
    gaps, parents, outside, edges = d2[0].copy(), np.zeros(len(d2), int), np.arange(len(d2)) > 0, []
    for _ in range(len(d2) - 1):
        node = int(gaps.argmin())
        edges.append((gaps[node], int(parents[node]), node))
        outside[node], gaps[node] = False, np.inf
        closer = outside & (d2[node] < gaps)
        gaps[closer], parents[closer] = d2[node, closer], node
    return [(a, b) for _, a, b in sorted(edges)]
