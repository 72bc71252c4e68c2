"""Dense groups of new rows, in places where the fitted rows are not. It needs nothing of a model's kernel.

If both come from one distribution, a new row's neighbours among all the rows are new or fitted at random.
So a row that meets many new rows before its second fitted one is a seed. Seeds that are each other's
neighbours make a group, which then gains the rows around it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.drift.held_out import Dependence, HeldOut
from bigfkc.engine.drift.reference import Seen
from bigfkc.metrics.comparisons import beyond_chance, has_valley, overlap
from bigfkc.neighbours.exact import Neighbours
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import distinct, sq_norms
from bigfkc.numerics.groups import components
from bigfkc.values import Array

_AXES = 64
_LINKS, _FITTED_LINKS = 10, 5  # neighbours among the new rows, and among the fitted ones
_FEWEST_MET, _MOST_MET, _CHANCE = 6, 32, 2e-3  # a seed meets so many new rows that this is the chance of it
_FEWEST_SEEDS, _FEWEST_ROWS = 4, 8
_JOINED = 0.1  # of a group's links that lead to another, if the two are one
_CENTRAL, _UNCOVERED, _FAR_OUT = 0.25, 0.95, 0.999  # outlier scores
_APART, _REMOTE = 1.15, 25.0  # a group's squared distance from fitted rows, over theirs from each other
_COPIES = 1e-3  # a group's squared spacing, over its squared distance from fitted rows
_CLEAR = 4.0  # the same ratio, for a group that is no part of a cluster whatever their shapes
_CLOSED = 0.002  # of a group's links
_LEFT_BEHIND = 0.05  # of a group's rows: no more stay in a cluster that has moved as a whole
_STEP = 0.5  # of the distance to the next cluster
_LOST = 0.3  # of what a move would cost
_DENSER = 5.0  # a group's share of the new rows, over that of the fitted rows among them
_WANDERING = 2.0  # consecutive rows that count as one
_ROUNDS = 8


@dataclass(frozen=True, eq=False)
class Novelty:
    group_of: Array  # (n_new,): -1 outside the groups, which are numbered from the heaviest
    uncovered: Array  # (n_new,): far from the fitted rows, but not alone. The groups' rows are among them
    apart: Array  # as `group_of`, for those groups alone that are not a cluster which has moved or spread

    @classmethod
    def none(cls, n_new: int) -> Self:
        return cls(np.full(n_new, -1), np.zeros(n_new, bool), np.full(n_new, -1))

    @property
    def n_groups(self) -> int:
        return int(self.group_of.max(initial=-1)) + 1

    @classmethod
    def of(cls, fitted: Coreset, labels: Array, new: Seen) -> Self:
        """`labels` are those of the fitted rows."""
        if len(new.rows) < _FEWEST_ROWS or len(fitted) <= _FITTED_LINKS:
            return cls.none(len(new.rows))
        before, now = _coordinates(fitted.points, new.rows.points)
        around = _Around.of(before, now)
        group_of = around.merged(around.spread(around.joined(around.seeds())))
        sizes = np.bincount(group_of + 1)[1:]
        large = np.flatnonzero(sizes >= _FEWEST_ROWS).tolist()
        found = [j for j in large if around.is_new(group_of == j, new.scores)]
        # Rows that follow one another wander off together by chance, and their excursions are dense too.
        if found and (dependence := Dependence.of(fitted, labels, new)).usual[1] > _WANDERING:
            held_out = HeldOut.of(fitted, labels, new, dependence)
            found = [j for j in found if not held_out or held_out.is_remote(group_of == j)]
        found.sort(key=lambda j: -new.share(group_of == j))
        outside = ~np.isin(group_of, found)

        def stands_apart(group: Array) -> bool:
            host = int(np.bincount(new.labels[group]).argmax())
            stayed = outside & (new.labels == host)
            closed, was = around.is_closed(group), fitted.weights[labels == host].sum() / fitted.weights.sum()
            if overlap(now[group], before[labels == host]) and not (closed and around.gap(group) > _CLEAR):
                return False
            if stayed.sum() < _LEFT_BEHIND * group.sum() and _is_a_step(before, labels, host, now[group]):
                return False
            # A cluster that moves loses the rows that the group holds. A newcomer costs it none.
            # The other groups count among the rest, since every cluster may have moved at once.
            lost, cost = was * new.share(~group) - new.share(stayed), (1 - was) * new.share(group)
            noise = np.sqrt(was * (1 - was) * (1 / len(fitted) + 1 / new.count))
            return closed or cost > max(lost / _LOST, 3 * noise) or has_valley(now[group], now[stayed])

        apart = [j for j in found if stands_apart(group_of == j)]
        uncovered = ~outside | ((new.scores > _UNCOVERED) & around.in_company())
        return cls(_numbered(group_of, found), uncovered, _numbered(group_of, apart))


def _is_a_step(fitted: Array, labels: Array, host: int, group: Array) -> bool:
    """Whether the group lies far nearer to this cluster than any other cluster does."""
    clusters = np.unique(labels)
    if host not in clusters or len(clusters) == 1:
        return False
    place = fitted[labels == host].mean(axis=0)
    others = np.array([fitted[labels == other].mean(axis=0) for other in clusters[clusters != host]])
    return bool(((group.mean(axis=0) - place) ** 2).sum() < _STEP**2 * sq_norms(others - place).min())


def _numbered(group_of: Array, kept: list[int]) -> Array:
    numbers = np.full(group_of.max() + 2, -1)
    numbers[kept] = np.arange(len(kept))
    return numbers[group_of]


@dataclass(frozen=True, eq=False)
class _Around:
    """Each new row's neighbours, nearest first, with their squared distances."""

    n_fitted: int
    n_met: int
    new: Array
    to_new: Array
    fitted: Array
    to_fitted: Array
    spacing: Array  # (n_new,): of its fitted neighbours, from theirs
    beside_fitted: Array  # (n_distinct_fitted, _FITTED_LINKS): the new rows nearest to each fitted one

    @classmethod
    def of(cls, fitted: Array, new: Array) -> Self:
        p, counts = len(new) / (len(new) + len(fitted)), np.arange(_FEWEST_MET, _MOST_MET + 1)
        rare = p**counts * (1 + counts * (1 - p)) <= _CHANCE
        n_met = min(int(counts[rare.argmax()]) if rare.any() else _MOST_MET, len(new) - 1)
        among_new = Neighbours(new)
        near, to_new = among_new(new, min(max(n_met, _LINKS) + 1, len(new)))
        # Copies would be each other's only neighbours, and make every gap seem wide.
        single = fitted[distinct(fitted)]
        single = single if len(single) > _FITTED_LINKS else fitted
        search = Neighbours(single)
        nearest, to_fitted = search(new, _FITTED_LINKS)
        own = search(single, _FITTED_LINKS + 1)[1][:, 1:].mean(axis=1)
        spacing, beside = own[nearest].mean(axis=1), among_new(single, _FITTED_LINKS)[0]
        return cls(len(fitted), n_met, near[:, 1:], to_new[:, 1:], nearest, to_fitted, spacing, beside)

    @property
    def links(self) -> Array:
        return self.new[:, :_LINKS]

    def seeds(self) -> Array:
        return (self.to_new[:, self.n_met - 1] < self.to_fitted[:, 1]) & (self.to_fitted[:, 0] > 1e-12)

    def in_company(self) -> Array:
        near = self.to_new[:, _FITTED_LINKS - 1]
        return (near < self.to_fitted[:, 1]) & (near <= 4 * np.quantile(near, 0.95))

    def joined(self, seeds: Array) -> Array:
        """Groups of seeds, by their mutual links. Other rows get -1."""
        n, links = len(seeds), self.links
        if seeds.sum() < _FEWEST_SEEDS:
            return np.full(n, -1)
        source, target = np.arange(n).repeat(links.shape[1]), links.ravel()
        mutual = self.to_new[:, :_LINKS].ravel() <= 1.01 * self.to_new[target, links.shape[1] - 1]
        part = components(np.c_[source, target][seeds[source] & seeds[target] & mutual], n)
        return self.merged(np.where(seeds & (np.bincount(part)[part] >= _FEWEST_SEEDS), part, -1))

    def merged(self, group_of: Array) -> Array:
        """A group that sends many of its links to another is a part of that one."""
        if not (inside := group_of >= 0).any():
            return group_of
        group_of = np.unique(np.r_[-1, group_of], return_inverse=True)[1][1:] - 1
        sizes, targets = np.bincount(group_of[inside]), group_of[self.links[inside]]
        n, sources = len(sizes), np.broadcast_to(group_of[inside, None], targets.shape)
        pairs, counts = np.unique((sources * n + targets)[targets >= 0], return_counts=True)
        strong = pairs[counts >= _JOINED * targets.shape[1] * sizes[pairs // n]]
        return np.r_[components(np.c_[strong // n, strong % n], n), -1][group_of]

    def spread(self, group_of: Array) -> Array:
        """A row joins a group that has two rows nearer to it than its second fitted one."""
        nearer = self.to_new < self.to_fitted[:, 1:2]
        for _ in range(_ROUNDS):
            votes = np.where(nearer, group_of[self.new], -1)
            first = votes[np.arange(len(votes)), (votes >= 0).argmax(axis=1)]
            joining = (group_of < 0) & (first >= 0) & ((votes == first[:, None]).sum(axis=1) >= 2)
            if not joining.any():
                break
            group_of = np.where(joining, first, group_of)
        return group_of

    def gap(self, group: Array) -> float:
        """Its squared distance from the fitted rows, over theirs from each other."""
        gaps = self.to_fitted[group].mean(axis=1)
        return float(np.median(gaps / (self.spacing[group].astype(np.float64) + 1e-30)))

    def is_closed(self, group: Array) -> bool:
        """Whether it has hardly a link to the other new rows."""
        return bool((~group[self.links[group]]).mean() < _CLOSED)

    def is_new(self, group: Array, scores: Array) -> bool:
        """Not a surge among the fitted rows, a gap that chance left in them, or copies of an ordinary row."""
        gaps, score = self.to_fitted[group].mean(axis=1), np.median(scores[group])
        apart = self.gap(group)
        if np.median(self.to_new[group, _FITTED_LINKS - 1]) < _COPIES * np.median(gaps):
            return bool(score > _FAR_OUT and apart > _REMOTE)
        within = self.to_fitted[group] < self.to_new[group, _FITTED_LINKS - 1, None]
        # In many dimensions a few fitted rows are near to everything, so each counts only in part.
        among = group[self.beside_fitted[np.unique(self.fitted[group][within])]].sum() / _FITTED_LINKS
        among /= self.n_fitted
        if _DENSER * among > group.mean():
            return False
        sure = beyond_chance(among, self.n_fitted, group.mean(), len(group), len(group) / _LINKS)
        return bool(score > _CENTRAL and apart > _APART if sure else score > _UNCOVERED and apart > _REMOTE)


def _coordinates(fitted: Array, new: Array) -> tuple[Array, Array]:
    """Wide rows go on the principal axes of both sides together, which favours neither."""
    frame = Centring.of(fitted)
    both = np.empty((len(fitted) + len(new), fitted.shape[1]), np.float32)
    both[: len(fitted)], both[len(fitted) :] = frame(fitted), frame(new)
    if both.shape[1] > _AXES:
        few = both[:: 1 + len(both) // 4096]
        few = few / np.maximum(1, np.sqrt(sq_norms(few) / (4 * np.median(sq_norms(few)) + 1e-30)))[:, None]
        few -= few.mean(axis=0)
        few /= np.abs(few).max() or 1
        axes = np.random.default_rng(0).standard_normal((both.shape[1], _AXES), np.float32)
        for _ in range(3):
            axes = np.linalg.qr(few.T @ (few @ axes)).Q
        both = both @ axes
    return both[: len(fitted)], both[len(fitted) :]
