"""Points with their clusters: all that a model is made from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.consensus import strongest
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph
from bigfkc.algorithms.graph.points import Points
from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import unit_rows
from bigfkc.numerics.groups import indicator, without_gaps
from bigfkc.values import Array

_NEAR = 5  # points; a group of fewer has no spacing of its own
_PILE = 4.0  # times the usual weight


@dataclass(frozen=True, eq=False)
class Partition:
    data: Coreset
    origin: Array  # (n_points,): the number of each among the given points
    edges: sparse.csr_array
    reach: Array  # (n_points,): the squared distance at which ordinary rows lie from the data near each
    piled: Array  # (n_points,): heavy and alone, so that its own rows are its only neighbours
    votes: sparse.csr_array  # (n_points, n_clusters); each row sums to 1
    part_of: Array  # (n_points,): a micro-cluster
    layout: Array | None  # of the micro-clusters

    @classmethod
    def of(
        cls,
        points: Points,
        graph: NeighbourGraph,
        votes: sparse.csr_array,
        part_of: Array,
        layout: Array | None,
    ) -> Self:
        data, reach = points.data, graph.usual_spacing()
        piled = (data.weights >= _PILE * np.median(data.weights)) & (graph.spacing > _PILE * reach)
        # Stray rows near one another would vouch for themselves, so only a marked contrast counts.
        usual = np.median(reach)
        reach = reach / np.clip(reach / usual, 1 / tuning.ALIKE_SPREAD, tuning.ALIKE_SPREAD)
        return cls(data, points.origin, graph.edges, reach, piled, votes, part_of, layout)

    @property
    def n_clusters(self) -> int:
        return self.votes.shape[1]

    @cached_property
    def labels(self) -> Array:
        votes = self.votes
        rows = np.repeat(np.arange(votes.shape[0]), np.diff(votes.indptr))
        top = votes.data == np.maximum.reduceat(votes.data, votes.indptr[:-1])[rows]
        return np.minimum.reduceat(np.where(top, votes.indices, self.n_clusters), votes.indptr[:-1])

    def smoothed(self, graph: NeighbourGraph) -> Self:
        """Each point takes on its neighbours' votes, unless its cluster would lose half of its points."""
        walked = replace(self, votes=graph.walked(self.votes, tuning.SMOOTHING_STEPS))
        stayed = np.bincount(self.labels, walked.labels == self.labels) > np.bincount(self.labels) / 2
        return self._where(stayed[self.labels], walked)

    def doubted_by(self, others: list[Array]) -> Self:
        """With part of each vote shared among the clusters that these other labels join. Labels stay."""
        own = indicator(self.labels, self.data.weights).T
        tables = [(own @ indicator(without_gaps(labels))).toarray() for labels in others]
        joins = [both / both.sum(axis=1)[:, None] @ (both / both.sum(axis=0)).T for both in tables]
        joining = np.mean(joins, axis=0)
        moves = strongest(tuning.MERGING_SAY * joining + (1 - tuning.MERGING_SAY) * np.eye(len(joining)))
        shared = replace(self, votes=self.votes @ moves)
        return self._where(shared.labels == self.labels, shared)

    def _where(self, points: Array, other: Self) -> Self:
        """With the other's votes at the points in this mask."""
        moves = sparse.diags_array(points.astype(np.float32))
        return other if points.all() else replace(self, votes=self.votes + moves @ (other.votes - self.votes))

    def with_groups(
        self, points: Points, groups: list[Array], share: float, rng: np.random.Generator
    ) -> Self:
        """Each group of `points` becomes a cluster, of one micro-cluster. The rest weigh `share`."""
        if not groups:
            return self
        more, sizes = points.data[np.concatenate(groups)], list(map(len, groups))
        group_of, layout = np.repeat(np.arange(len(groups)), sizes), self.layout
        if layout is not None:
            aside = unit_rows(rng.standard_normal((len(groups), layout.shape[1]))) * 2 * np.abs(layout).max()
            layout = np.r_[layout, aside].astype(np.float32)
        reach = np.maximum([_spacing(points.data[group]) for group in groups], np.median(self.reach))
        n_parts = self.part_of.max() + 1 if self.layout is None else len(self.layout)
        return type(self)(
            Coreset.joined([self.data.reweighted(share), more]),
            np.r_[self.origin, points.origin[np.concatenate(groups)]],
            sparse.block_diag([self.edges, sparse.csr_array((len(more),) * 2, dtype=np.float32)], "csr"),
            np.r_[self.reach, reach[group_of]].astype(np.float32),
            np.r_[self.piled, np.less(sizes, _NEAR)[group_of]],
            sparse.block_diag([self.votes, indicator(group_of)], "csr"),
            np.r_[self.part_of, n_parts + group_of],
            layout,
        )


def _spacing(group: Coreset) -> float:
    few = group[:1024]
    return float(np.mean(Lists(few.points)(few.points, min(len(few), 3 * _NEAR))[1][:, -1] + few.scatter))
