"""Small groups far from the rest of the data. A graph would join them to it, so they are set aside first."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.kernels.graph.structure import Structure
from bigfkc.neighbours.condensing import coreset_of
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances, unit_rows
from bigfkc.values import Array

_MOST_SHARE = 0.03  # of the weight; a heavier group holds its own in the graph
_GAP = 2.5  # a remote group lies this many of its radii, and of the spacings where it is nearest, away
_PEERS = 4
_LANDMARKS = 16  # for each group
_LEAST_POINTS, _PILE = 3, 4.0


@dataclass(frozen=True, eq=False)
class RemoteGroups:
    group_of: Array  # (n_points,): -1 in the bulk; groups are numbered from the heaviest
    weights: Array  # (n_groups,); 0 for a stray point or two, which are outliers whatever they weigh

    @classmethod
    def none(cls, n_points: int) -> Self:
        return cls(np.full(n_points, -1), np.zeros(0))

    @classmethod
    def of(cls, data: Coreset, cells: Coreset, cell_of: Array) -> Self:
        """The light groups of single linkage on the cells that are compact beside the gap around them."""
        exact = cells.points.astype(np.float64)
        d2 = sq_distances(exact, exact)
        np.fill_diagonal(d2, np.inf)
        group_of_cell, n = np.full(len(cells), -1), len(cells)
        if n > 2 * _PEERS:
            spacing2 = np.partition(d2, _PEERS - 1)[:, _PEERS - 1] + cells.scatter
            members, mass = {cell: [cell] for cell in range(n)}, cells.weights.copy()
            root = np.arange(n)
            for a, b in _spanning_tree(d2):
                for own, other in ((a, b), (b, a)):
                    group = members[root[own]]
                    if mass[root[own]] < min(_MOST_SHARE, mass[root[other]]) and d2[a, b] > _GAP**2 * max(
                        min(spacing2[other], np.median(spacing2[members[root[other]]]) * _GAP**2),
                        _sq_radius(cells[np.array(group)]),
                    ):
                        inner = np.array(group)
                        group_of_cell[inner[group_of_cell[inner] < 0]] = own
                kept, gone = root[a], root[b]
                root[members[gone]] = kept
                members[kept] += members.pop(gone)
                mass[kept] += mass[gone]
        group_of = group_of_cell[cell_of]
        remote = group_of >= 0
        if data.weights[remote].sum() > 0.25:  # the data is made of small groups, so there is no bulk
            return cls.none(len(data))
        groups = np.unique(group_of[remote], return_inverse=True)[1]
        weights = np.bincount(groups, data.weights[remote])
        real = (np.bincount(groups) >= _LEAST_POINTS) | (weights > _PILE * np.median(data.weights))
        order = np.argsort(-weights * real, kind="stable")
        group_of[remote] = np.argsort(order)[groups]
        return cls(group_of, (weights * real)[order])


def with_groups(bulk: Structure, groups: list[Coreset], share: float, rng: np.random.Generator) -> Structure:
    """Each group becomes a cell, a cluster and a dimension. The bulk has `share` of the weight."""
    if not groups:
        return bulk
    (n_cells, width), n = bulk.features.shape, len(groups)
    features = np.pad(bulk.features, ((0, n), (0, n)))
    # Features that are plain coordinates may lie anywhere, so the group stands off from all of them.
    features[n_cells:, width:] = np.eye(n) * max(1.0, np.abs(bulk.features).max())
    parts = [coreset_of(group, _LANDMARKS, rng) for group in groups]
    cell_of = np.repeat(np.arange(n), list(map(len, parts)))
    # A pile of equal rows has no radius, so it borrows the bulk's finest.
    reach = np.maximum([_sq_radius(group) for group in groups], bulk.landmarks.reach.min())[cell_of]
    landmarks = bulk.landmarks.with_more(Coreset.joined(parts).points, reach, n_cells + cell_of)
    cells = Coreset.joined([bulk.cells.reweighted(share), *(coreset_of(group, 1, rng) for group in groups)])
    if bulk.layout is not None:
        aside = unit_rows(rng.standard_normal((n, bulk.layout.shape[1]))) * 2 * np.abs(bulk.layout).max()
    return replace(
        bulk,
        n_clusters=bulk.n_clusters + n,
        landmarks=landmarks,
        features=features,
        cells=cells,
        links=None if bulk.links is None else np.pad(bulk.links, (0, n)),
        labels=None if bulk.labels is None else np.r_[bulk.labels, bulk.n_clusters + np.arange(n)],
        layout=None if bulk.layout is None else np.r_[bulk.layout, aside].astype(np.float32),
        scores=np.r_[np.zeros(n), bulk.scores],
    )


def _sq_radius(cells: Coreset) -> float:
    offsets = cells.points - np.average(cells.points, axis=0, weights=cells.weights)
    return float(np.average((offsets**2).sum(axis=1) + cells.scatter, weights=cells.weights))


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
