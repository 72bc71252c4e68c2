"""The structure of data in many dimensions: neighbours, their layout, its cells, and the cells' merges."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.kernels.graph.bottlenecks import at_bottlenecks
from bigfkc.kernels.graph.calibration import fuzzifier_for_votes
from bigfkc.kernels.graph.hierarchy import Hierarchy
from bigfkc.kernels.graph.layout import laid_out
from bigfkc.kernels.graph.neighbour_graph import N_NEIGHBOURS, between_groups, neighbour_graph, votes
from bigfkc.kernels.graph.projection import Projection
from bigfkc.kernels.graph.structure import MOST_TRACED, Search, Structure, chosen_count
from bigfkc.kernels.graph.valleys import has_valley
from bigfkc.kernels.graph.voters import Voters
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.k_means import k_means, nearest_of
from bigfkc.neighbours.lists import Lists
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances, sq_norms
from bigfkc.numerics.groups import group_means
from bigfkc.stages import Stages
from bigfkc.values import Array

N_CELLS, CELLS_PER_CLUSTER = 1200, 3
_PROBES, _SEEDING_ROUNDS = 10, 3
_EPOCHS, _QUICK_EPOCHS = 100, 40
_TRIAL_POINTS = 10_000
_TRIAL_PER_CLUSTER = 100  # points; fewer cannot show that a cluster has no parts
_LAYOUT_LINKS = 0.4  # beside the graph's own
_LAYOUT_SCALE = 2.0  # a squared distance in the layout, within which cells are linked whatever the graph says
_LAYOUT_SHARE = 0.05  # of the kernel
_BLOB_PERSISTENCE = 1.55
_WELL_BEYOND = 1.1  # times the most clusters that the cells can count
# Shares of a mean cluster's weight, below which a group joins a neighbour when k is given. The second holds
# where the data has more clusters than were asked for, so that the few go to the large ones.
_SPECK, _MINOR = 0.02, 0.2


def by_neighbours(
    projection: Projection, data: Coreset, search: Search, rng: np.random.Generator
) -> Structure:
    trial_rng, full_rng, rng = rng.spawn(3)
    if len(data) > 2 * _TRIAL_POINTS >= 2 * _TRIAL_PER_CLUSTER * search.fewest:
        trial = _Graph.of(data[:_TRIAL_POINTS], search, _QUICK_EPOCHS, "first ", trial_rng)
        k, notes = trial.count(search)
        counted = search.fewest == search.most or not trial.is_crowded(k)
        if counted and 1 < k <= min(trial.hierarchy.n_apart, _TRIAL_POINTS // _TRIAL_PER_CLUSTER):
            reason = f"no edge of note joins the clusters in a graph of {_TRIAL_POINTS:,} points"
            return trial.structure(projection, search, k, _noted(notes, _TRIAL_POINTS, reason), rng)
    graph = _Graph.of(data, search, _EPOCHS if search.thorough else _QUICK_EPOCHS, "", full_rng)
    k, notes = graph.count(search)
    if search.fewest < search.most and graph.is_crowded(k) and graph.can_be_finer(search):
        graph = graph.with_cells(CELLS_PER_CLUSTER * min(search.most, MOST_TRACED), search)
        k, notes = graph.count(search)
    return graph.structure(projection, search, k, _noted(notes, len(data), "all the distinct points"), rng)


def _noted(notes: Notes, n_points: int, reason: str) -> Notes:
    view = Choice(
        "graph", "neighbours", "there are too many dimensions, or clusters, for diffusion on landmarks"
    )
    return Notes((view, Choice("graph points", n_points, reason))) + notes


def _seeds(positions: Array, count: int, stages: Stages) -> Array:
    """Leading points, which are a uniform sample. At three to a cluster that would leave one cluster in
    twenty without a seed, so seeds beyond the usual number are drawn by their distance from the others."""
    seeds = positions[: min(count, N_CELLS)]
    for wanted in np.diff(np.linspace(len(seeds), count, _SEEDING_ROUNDS + 1).astype(int)):
        if wanted:
            d2 = sq_norms(positions - seeds[nearest_of(Lists(seeds), positions, stages)])
            drawn = np.argsort(-d2 / np.arange(1, len(d2) + 1), kind="stable")[:wanted]
            seeds = np.r_[seeds, positions[drawn]]
    return seeds


@dataclass(frozen=True, eq=False)
class _Graph:
    data: Coreset
    lists: InvertedFile
    edges: sparse.csr_array
    spacing: Array  # (n_points, 2): the mean squared distance to the neighbours, and the neighbours' own
    positions: Array  # of the points in the layout
    cell_of: Array = None  # type: ignore[assignment]
    layout: Array = None  # type: ignore[assignment]
    hierarchy: Hierarchy = None  # type: ignore[assignment]

    @classmethod
    def of(cls, data: Coreset, search: Search, epochs: int, prefix: str, rng: np.random.Generator) -> Self:
        stages, (search_rng, layout_rng) = search.stages, rng.spawn(2)

        def neighbours() -> tuple[InvertedFile, Array, Array]:
            lists = InvertedFile.of(data.points, _PROBES, search_rng, stages)
            return lists, *lists.among(data.points, N_NEIGHBOURS, stages)

        lists, nearest, d2 = stages.once(f"{prefix}neighbours", neighbours)
        edges, own = neighbour_graph(nearest, d2), d2.mean(axis=1) + data.scatter.astype(np.float32)
        spacing = np.c_[own, own[nearest[:, -5:]].min(axis=1)]
        del nearest, d2
        positions = stages.once(
            f"{prefix}layout", lambda: laid_out(edges, data.points, epochs, layout_rng, stages)
        )
        n_cells = max(N_CELLS // (1 + 2 * bool(prefix)), CELLS_PER_CLUSTER * search.fewest)
        return cls(data, lists, edges, spacing, positions).with_cells(n_cells, search)

    def is_crowded(self, k: int) -> bool:
        """Whether there may be more clusters than these cells can show. Then no small k need stand out."""
        return max(k, int(self.hierarchy.scores.argmax()), self.hierarchy.n_apart) > len(self.layout) / 5

    def can_be_finer(self, search: Search) -> bool:
        return min(len(self.data) // 3, CELLS_PER_CLUSTER * min(search.most, MOST_TRACED)) > 1.5 * len(
            self.layout
        )

    def with_cells(self, count: int, search: Search) -> Self:
        data, seeds = self.data, _seeds(self.positions, min(count, len(self.data) // 3), search.stages)
        layout, cell_of = k_means(self.positions, np.ones(len(data)), seeds, 2, search.stages)
        # Levelled, since a pile of equal rows says no more about a border than a few rows do.
        say = np.clip(data.weights / np.median(data.weights), 0.05, 4).astype(np.float32)
        edges, volume = between_groups(self.edges, cell_of, np.sqrt(say)), np.bincount(cell_of, say)
        # The graph knows the borders. The layout's long reach keeps specks from outlasting real clusters.
        links = (_LAYOUT_SCALE + sq_distances(layout, layout)) ** -2
        links *= np.outer(volume, volume).astype(np.float32)
        links *= _LAYOUT_LINKS / links.sum()
        links += edges / edges.sum()
        mass = np.bincount(cell_of, data.weights)
        cells = Coreset(
            group_means(data.points, data.weights, cell_of), mass / mass.sum(), np.zeros(len(mass))
        )
        return replace(self, cell_of=cell_of, layout=layout, hierarchy=Hierarchy.of(cells, edges, links))

    def count(self, search: Search) -> tuple[int, Notes]:
        if search.fewest == search.most:
            return search.fewest, Notes()
        hierarchy, scores = self.hierarchy, self._scores(search)
        best = int(hierarchy.scores.argmax())
        lasting = (
            hierarchy.persistence[[best, int(hierarchy.scores[: len(scores)].argmax())]].max()
            > _BLOB_PERSISTENCE
        )
        one_blob = not (lasting or has_valley(self.data, self.cell_of, hierarchy.merges))
        k, notes = chosen_count(scores, search, one_blob, "persistence")
        if lasting and best > _WELL_BEYOND * max(len(scores), k) and not search.least_share:
            doubt = (
                f"The data may hold {best:,} clusters or more, which is too many to count. Try a larger -k."
            )
            notes += Notes(warnings=(doubt,))
        return k, notes

    def _scores(self, search: Search) -> Array:
        """By the number of clusters that are heavy enough to count."""
        top = len(self.layout) // CELLS_PER_CLUSTER + 1
        counts, scores = self.hierarchy.counts(search.least_share)[:top], np.zeros(top)
        np.maximum.at(scores, counts, self.hierarchy.scores[:top])
        return scores

    def structure(
        self, projection: Projection, search: Search, k: int, notes: Notes, rng: np.random.Generator
    ) -> Structure:
        cells, scores, least = self.hierarchy.cells, self._scores(search), search.least_share
        told = search.fewest == search.most
        if told and not least:
            least = (_MINOR if scores.argmax() > 1.2 * k else _SPECK) / k
        labels = self.hierarchy.straightened(self.hierarchy.partition(k, least), least)
        labels = at_bottlenecks(self.hierarchy, labels, least, self.data.points, told)
        layout = self.layout - np.average(self.layout, axis=0, weights=cells.weights)
        layout *= np.sqrt(_LAYOUT_SHARE / (cells.weights @ sq_norms(layout)))
        features = np.zeros((len(cells), k + layout.shape[1]), np.float32)
        features[np.arange(len(cells)), labels], features[:, k:] = np.sqrt(1 - _LAYOUT_SHARE), layout

        from_centre = sq_norms(layout - group_means(layout, cells.weights, labels)[labels])
        order = np.lexsort((from_centre, labels))
        central = order[np.searchsorted(labels[order], np.arange(k))]
        shares = votes(self.edges, labels[self.cell_of], k)
        voters = Voters(self.data, self.lists, self.spacing, shares, self.cell_of, labels, central)
        landmarks, choice = voters.landmarks(projection, search, rng)
        m = fuzzifier_for_votes(landmarks, self.data[:2000], features, labels, cells.weights)
        links, notes = self.hierarchy.links, notes + Notes((choice,))
        return Structure(
            k,
            landmarks,
            features,
            m,
            cells,
            links,
            labels,
            scores,
            notes,
            labels[self.cell_of],
            layout,
        )
