"""Find dense groups of new rows in places where there are no fitted rows. It does not use a model's kernel.

If both come from one distribution, a new row's neighbours among all the rows are new or fitted at random.
So a row that meets many new rows before its second fitted one is a *seed*. Seeds that are each other's
neighbours make a group, which then gains the rows around it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.drift.held_out import Dependence, HeldOut
from bigfkc.engine.drift.reference import ScoredRows
from bigfkc.metrics.comparisons import has_valley, is_overlapping, is_significant
from bigfkc.neighbours.exact import Neighbours
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import find_distinct_rows, sq_norms
from bigfkc.numerics.groups import label_components
from bigfkc.values import Array

_MAX_AXES = 64
_N_LINKS = 10  # Each new row is linked to this many of the nearest new rows.
_N_FITTED_NEIGHBOURS = 5
_SEED_RUN_RANGE = (6, 32)  # A seed meets a run of so many new rows before its second fitted one.
_SEED_CHANCE = 2e-3  # The run is just long enough that chance alone gives it with this probability.
_MIN_SEEDS = 4
_MIN_GROUP_ROWS = 8
_MAX_GROWTH_ROUNDS = 8
_MERGING_LINK_SHARE = 0.1  # Two groups are one if this share of one's links lead to the other.
_CLOSED_LINK_SHARE = 0.002  # A group is closed if fewer of its links lead out of it.

_CENTRAL_SCORE = 0.25  # These three are outlier scores.
_UNCOVERED_SCORE = 0.95
_EXTREME_SCORE = 0.999

# A group's gap is its squared distance from the fitted rows, divided by theirs from each other.
_MIN_GAP = 1.15
_CLEAR_GAP = 4.0  # A closed group with a wider gap is no part of a cluster, whatever their shapes.
_REMOTE_GAP = 25.0

_COPY_SPACING = 1e-3  # Rows are copies if their squared spacing is below this share of that from fitted rows.
_MIN_DENSITY_RATIO = 5.0  # It bounds a group's share of the new rows over that of the fitted rows among them.
_MAX_LEFT_BEHIND = 0.05  # A cluster that moves as a whole leaves behind less than this share of the group.
_MAX_STEP = 0.5  # It moves by less than this share of the distance to the next cluster.
_MIN_LOSS = 0.3  # A cluster that moves in part loses at least this share of the rows that the move predicts.
_WANDERING_RUN = 2.0  # Rows can wander if more than this many consecutive ones count as one.


@dataclass(frozen=True, eq=False)
class Novelty:
    """The dense groups among the new rows. Each array has one entry for each new row."""

    group_ids: Array  # The groups are numbered from the heaviest. A row in none has -1.
    uncovered: Array  # Whether the row is far from the fitted rows, but not alone, as all in a group are.
    apart: Array  # Like `group_of`, but without the groups that are only a cluster that moved or spread.

    @classmethod
    def empty(cls, n_new: int) -> Self:
        return cls(np.full(n_new, -1), np.zeros(n_new, bool), np.full(n_new, -1))

    @property
    def n_groups(self) -> int:
        return int(self.group_ids.max(initial=-1)) + 1

    @classmethod
    def from_rows(cls, fitted: Coreset, labels: Array, new: ScoredRows) -> Self:
        """Find the groups among the new rows. `labels` are those of the fitted rows."""
        if len(new.rows) < _MIN_GROUP_ROWS or len(fitted) <= _N_FITTED_NEIGHBOURS:
            return cls.empty(len(new.rows))
        before, now = _project_together(fitted.points, new.rows.points)
        graph = _Neighbourhoods.from_points(before, now)
        group_ids = graph.find_groups()
        sizes = np.bincount(group_ids + 1)[1:]
        large = np.flatnonzero(sizes >= _MIN_GROUP_ROWS).tolist()
        novel = [j for j in large if graph.is_novel(group_ids == j, new.scores)]
        if novel:
            # Rows that follow one another wander off together by chance, and their excursions are dense too.
            dependence = Dependence.from_rows(fitted, labels, new)
            if dependence.medians[1] > _WANDERING_RUN:
                held_out = HeldOut.from_rows(fitted, labels, new, dependence)
                novel = [j for j in novel if held_out is None or held_out.is_remote(group_ids == j)]
        if novel:
            group_ids = _add_repeated_rows(np.where(np.isin(group_ids, novel), group_ids, -1), now, graph)
        novel.sort(key=lambda j: -new.measure_share(group_ids == j))
        is_grouped = np.isin(group_ids, novel)

        def is_apart(group: Array) -> bool:
            """Return False if the group is only its host, the cluster that labels it, moved or spread."""
            host = int(np.bincount(new.labels[group]).argmax())
            stayed = ~is_grouped & (new.labels == host)
            is_closed = graph.is_closed(group)
            is_clear = is_closed and graph.measure_gap(group) > _CLEAR_GAP
            if is_overlapping(now[group], before[labels == host]) and not is_clear:
                return False
            is_vacated = stayed.sum() < _MAX_LEFT_BEHIND * group.sum()
            if is_vacated and _is_short_move(before, labels, host, now[group]):
                return False
            # A cluster that moves loses the rows that the group holds, whereas a new one costs it none.
            # The other groups count among the rest, since every cluster may have moved at once.
            host_share = fitted.weights[labels == host].sum() / fitted.weights.sum()
            loss = host_share * new.measure_share(~group) - new.measure_share(stayed)
            loss_if_moved = (1 - host_share) * new.measure_share(group)
            noise = np.sqrt(host_share * (1 - host_share) * (1 / len(fitted) + 1 / new.effective_size))
            kept_its_rows = loss_if_moved > max(loss / _MIN_LOSS, 3 * noise)
            return is_closed or kept_its_rows or has_valley(now[group], now[stayed])

        apart = [j for j in novel if is_apart(group_ids == j)]
        uncovered = is_grouped | ((new.scores > _UNCOVERED_SCORE) & graph.has_company())
        return cls(_renumber_groups(group_ids, novel), uncovered, _renumber_groups(group_ids, apart))


@dataclass(frozen=True, eq=False)
class _Neighbourhoods:
    """Each new row's neighbours, nearest first. A `group` is a mask of the new rows."""

    n_fitted: int
    seed_run: int  # the number of new rows that a seed meets before its second fitted one
    new_neighbours: Array
    new_d2: Array
    fitted_neighbours: Array
    fitted_d2: Array
    fitted_spacing: Array  # (n_new,): the mean squared distance of its fitted neighbours from theirs
    new_near_fitted: Array  # (n_distinct_fitted, _N_FITTED_NEIGHBOURS): each fitted row's nearest new rows

    @classmethod
    def from_points(cls, fitted: Array, new: Array) -> Self:
        seed_run = _choose_seed_run(len(fitted), len(new))
        search_new = Neighbours(new)
        neighbours, d2 = search_new(new, min(max(seed_run, _N_LINKS) + 1, len(new)))
        # Copies would be each other's only neighbours, and make every gap seem wide.
        unique = fitted[find_distinct_rows(fitted)]
        if len(unique) <= _N_FITTED_NEIGHBOURS:
            unique = fitted
        search_fitted = Neighbours(unique)
        fitted_neighbours, fitted_d2 = search_fitted(new, _N_FITTED_NEIGHBOURS)
        spacing = search_fitted(unique, _N_FITTED_NEIGHBOURS + 1)[1][:, 1:].mean(axis=1)
        return cls(
            n_fitted=len(fitted),
            seed_run=seed_run,
            new_neighbours=neighbours[:, 1:],
            new_d2=d2[:, 1:],
            fitted_neighbours=fitted_neighbours,
            fitted_d2=fitted_d2,
            fitted_spacing=spacing[fitted_neighbours].mean(axis=1),
            new_near_fitted=search_new(unique, _N_FITTED_NEIGHBOURS)[0],
        )

    @property
    def links(self) -> Array:
        return self.new_neighbours[:, :_N_LINKS]

    def find_groups(self) -> Array:
        """Return the group of each new row, or -1."""
        is_seed = (self.new_d2[:, self.seed_run - 1] < self.fitted_d2[:, 1]) & (self.fitted_d2[:, 0] > 1e-12)
        group_ids = self._link_seeds(is_seed)
        group_ids = self._grow_groups(group_ids)
        return self._merge_groups(group_ids)

    def has_company(self) -> Array:
        """Return which new rows have several new rows close by, and closer than their second fitted one."""
        d2 = self.new_d2[:, _N_FITTED_NEIGHBOURS - 1]
        return (d2 < self.fitted_d2[:, 1]) & (d2 <= 4 * np.quantile(d2, 0.95))

    def measure_gap(self, group: Array) -> float:
        """Return the group's squared distance from the fitted rows, divided by theirs from each other."""
        d2 = self.fitted_d2[group].mean(axis=1)
        return float(np.median(d2 / (self.fitted_spacing[group].astype(np.float64) + 1e-30)))

    def is_closed(self, group: Array) -> bool:
        """Return whether the group has hardly any links to the other new rows."""
        return bool((~group[self.links[group]]).mean() < _CLOSED_LINK_SHARE)

    def is_novel(self, group: Array, scores: Array) -> bool:
        """Rule out a surge among the fitted rows, a chance gap in them, and copies of an ordinary row."""
        score = np.median(scores[group])
        gap = self.measure_gap(group)
        spacing = self.new_d2[group, _N_FITTED_NEIGHBOURS - 1]
        if np.median(spacing) < _COPY_SPACING * np.median(self.fitted_d2[group].mean(axis=1)):
            return bool(score > _EXTREME_SCORE and gap > _REMOTE_GAP)

        fitted_inside = np.unique(self.fitted_neighbours[group][self.fitted_d2[group] < spacing[:, None]])
        # In many dimensions a few fitted rows are near to everything, so each counts only in part.
        fitted_share = group[self.new_near_fitted[fitted_inside]].sum() / _N_FITTED_NEIGHBOURS / self.n_fitted
        if _MIN_DENSITY_RATIO * fitted_share > group.mean():
            return False
        if is_significant(fitted_share, self.n_fitted, group.mean(), len(group), len(group) / _N_LINKS):
            return bool(score > _CENTRAL_SCORE and gap > _MIN_GAP)
        return bool(score > _UNCOVERED_SCORE and gap > _REMOTE_GAP)

    def _link_seeds(self, is_seed: Array) -> Array:
        """Group the seeds by their mutual links. Other rows get -1."""
        n_new, n_links = self.links.shape
        if is_seed.sum() < _MIN_SEEDS:
            return np.full(n_new, -1)
        sources, targets = np.arange(n_new).repeat(n_links), self.links.ravel()
        is_mutual = self.new_d2[:, :_N_LINKS].ravel() <= 1.01 * self.new_d2[targets, n_links - 1]
        parts = label_components(
            np.c_[sources, targets][is_seed[sources] & is_seed[targets] & is_mutual], n_new
        )
        is_large = np.bincount(parts)[parts] >= _MIN_SEEDS
        return self._merge_groups(np.where(is_seed & is_large, parts, -1))

    def _merge_groups(self, group_ids: Array) -> Array:
        """Make a group that sends many of its links to another a part of that one."""
        is_grouped = group_ids >= 0
        if not is_grouped.any():
            return group_ids
        group_ids = np.unique(np.r_[-1, group_ids], return_inverse=True)[1][1:] - 1  # This closes any gaps.
        sizes = np.bincount(group_ids[is_grouped])
        n_groups = len(sizes)
        targets = group_ids[self.links[is_grouped]]
        sources = group_ids[is_grouped, None]
        pairs, counts = np.unique((sources * n_groups + targets)[targets >= 0], return_counts=True)
        strong = pairs[counts >= _MERGING_LINK_SHARE * targets.shape[1] * sizes[pairs // n_groups]]
        merged = label_components(np.c_[strong // n_groups, strong % n_groups], n_groups)
        return np.r_[merged, -1][group_ids]

    def _grow_groups(self, group_ids: Array) -> Array:
        """Let each row join a group that has two rows nearer to it than its second fitted one."""
        is_nearer = self.new_d2 < self.fitted_d2[:, 1:2]
        for _ in range(_MAX_GROWTH_ROUNDS):
            votes = np.where(is_nearer, group_ids[self.new_neighbours], -1)
            nearest_group, n_votes = _tally_nearest_group(votes)
            is_joining = (group_ids < 0) & (nearest_group >= 0) & (n_votes >= 2)
            if not is_joining.any():
                break
            group_ids = np.where(is_joining, nearest_group, group_ids)
        return group_ids


def _add_repeated_rows(group_ids: Array, points: Array, graph: _Neighbourhoods) -> Array:
    """Let a repeated row join a group that holds several of the distinct rows around it.

    Its copies are all the neighbours that it has, so no group has reached it. Yet in a table of flags or
    categories, such rows are the most typical of their group.
    """
    distinct, first, copy_of, counts = np.unique(
        points, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    repeated = np.flatnonzero((counts > 1) & (group_ids[first] < 0))
    if not len(repeated) or len(distinct) <= _N_LINKS:
        return group_ids
    neighbours, d2 = Neighbours(distinct)(distinct[repeated], _N_LINKS + 1)
    is_near = d2 <= graph.fitted_d2[first[repeated], 1:2]
    groups = group_ids[first]
    for _ in range(_MAX_GROWTH_ROUNDS):
        chosen, n_votes = _tally_nearest_group(np.where(is_near, groups[neighbours], -1))
        groups[repeated] = np.where(n_votes >= _MIN_SEEDS, chosen, groups[repeated])
    return np.where(group_ids < 0, groups[copy_of], group_ids)


def _tally_nearest_group(votes: Array) -> tuple[Array, Array]:
    """Return the first group in each row of votes, or -1 if there is none, and how many votes it has."""
    nearest_group = votes[np.arange(len(votes)), (votes >= 0).argmax(axis=1)]
    return nearest_group, (votes == nearest_group[:, None]).sum(axis=1)


def _choose_seed_run(n_fitted: int, n_new: int) -> int:
    """Return the shortest run of new rows, before a second fitted one, that is rare by chance."""
    shortest, longest = _SEED_RUN_RANGE
    lengths = np.arange(shortest, longest + 1)
    new_share = n_new / (n_new + n_fitted)
    is_rare = new_share**lengths * (1 + lengths * (1 - new_share)) <= _SEED_CHANCE
    length = int(lengths[is_rare.argmax()]) if is_rare.any() else longest
    return min(length, n_new - 1)


def _is_short_move(fitted: Array, labels: Array, host: int, group_points: Array) -> bool:
    """Return whether the group lies far nearer to its host cluster than any other cluster does."""
    clusters = np.unique(labels)
    if host not in clusters or len(clusters) == 1:
        return False
    centre = fitted[labels == host].mean(axis=0)
    other_centres = np.array([fitted[labels == other].mean(axis=0) for other in clusters[clusters != host]])
    move_d2 = ((group_points.mean(axis=0) - centre) ** 2).sum()
    return bool(move_d2 < _MAX_STEP**2 * sq_norms(other_centres - centre).min())


def _renumber_groups(group_ids: Array, kept: list[int]) -> Array:
    """Number the kept groups in the order given. All other rows get -1."""
    numbers = np.full(group_ids.max() + 2, -1)
    numbers[kept] = np.arange(len(kept))
    return numbers[group_ids]


def _project_together(fitted: Array, new: Array) -> tuple[Array, Array]:
    """Centre both sides. Wide rows are put on the principal axes of both together, which favours neither."""
    frame = Centring.fit(fitted)
    both = np.empty((len(fitted) + len(new), fitted.shape[1]), np.float32)
    both[: len(fitted)], both[len(fitted) :] = frame(fitted), frame(new)
    if both.shape[1] > _MAX_AXES:
        sample = both[:: 1 + len(both) // 4096]
        lengths = np.sqrt(sq_norms(sample) / (4 * np.median(sq_norms(sample)) + 1e-30))
        sample = sample / np.maximum(1, lengths)[:, None]  # Outliers are pulled in to twice the median norm.
        sample -= sample.mean(axis=0)
        sample /= np.abs(sample).max() or 1
        axes = np.random.default_rng(0).standard_normal((both.shape[1], _MAX_AXES), np.float32)
        for _ in range(3):
            axes = np.linalg.qr(sample.T @ (sample @ axes)).Q
        both = both @ axes
    return both[: len(fitted)], both[len(fitted) :]
