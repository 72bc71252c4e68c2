"""Estimating how each batch differs from the others, cluster by cluster.

Each batch is first shifted as a whole onto those before it. The rest follows Harmony (Korsunsky et al.,
2019): soft k-means that favours clusters of mixed batches, in turn with a shrunken offset for each batch in
each cluster. Distances are Euclidean, where Harmony's are cosines, so that it also suits a few columns.
Unlike in Harmony, a batch's rows move only towards rows that have them as their own nearest match.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.neighbours.k_means import coreset_of
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances, sq_norms
from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array, Value

_CLUSTERS, _CLUSTER_ROWS, _ROUNDS = 64, 50, 20
# Harmony's own θ of 2 can join two kinds that no batch has both of.
_SOFTNESS, _DIVERSITY = 0.1, 1.0  # Harmony's σ, as a share of the variance, and its θ
_RIDGE = 2.0  # in rows
_REFERENCE_WEIGHT = 100  # of a fitted row beside a new one, so that only the new ones move
_LEAST_ROWS = 0.1  # of a batch in a cluster, for that cluster's offset to be kept
_RIVAL = 1.5  # a better match counts only if its squared distance is this many times shorter
_OWN_CENTRES, _CENTRE_ROWS, _TRIED_CENTRES = 24, 10, 8  # of the sketch of one batch
_SHIFT_ROUNDS = 10
_NEGLIGIBLE = 18.0  # a log ratio of weights, beyond which float32 shows no effect
_GUIDING_BATCHES = 16  # the first so many add their own groups to what later ones are matched with


@dataclass(frozen=True, eq=False)
class Offsets(Value, name="batch-offset-table"):
    """The offsets of several batches. A row's offset is a blend of those of its batch's anchors near it."""

    n_anchors: Array  # (n_batches,): the next three arrays hold each batch's anchors in turn
    anchors: Array  # (n_anchors, width): a batch's own mean in a cluster, uncorrected
    offsets: Array  # (n_anchors, width)
    log_rows: Array  # (n_anchors,)
    softness: Array  # (n_batches,): a squared distance
    apart: Array  # (n_batches,): whether the batch matched no other

    @classmethod
    def joined(cls, tables: Sequence[Self]) -> Self:
        columns = ([getattr(table, field.name) for table in tables] for field in fields(cls))
        return cls(*map(np.concatenate, columns))

    def subtract_from(self, points: Array, batches: Array) -> None:
        """Correct float64 points in place. A point of the batch -1 stays as it is."""
        order = np.argsort(batches, kind="stable")  # so that a batch's anchors stay in the cache
        tables = self._starts, self._anchor_columns, self.offsets, self.log_rows, self.softness
        _subtract(points, batches, order, *tables, np.empty(self.n_anchors.max()))

    @cached_property
    def _starts(self) -> Array:
        return np.r_[0, np.cumsum(self.n_anchors)]

    @cached_property
    def _anchor_columns(self) -> Array:
        return np.ascontiguousarray(self.anchors.T)


@in_place
def _subtract(
    points: Array,
    batches: Array,
    order: Array,
    starts: Array,
    anchor_columns: Array,
    offsets: Array,
    log_rows: Array,
    softness: Array,
    scores: Array,
) -> None:
    for i in order:
        if batches[i] < 0:
            continue
        first, count = np.uintp(starts[batches[i]]), np.uintp(starts[batches[i] + 1] - starts[batches[i]])
        for anchor in range(count):
            scores[anchor] = 0
        for j in range(points.shape[1]):
            value = points[i, j]
            for anchor in range(count):
                scores[anchor] += (value - anchor_columns[j, first + anchor]) ** 2

        best, total, precision = -np.inf, 0.0, 1 / softness[batches[i]]
        for anchor in range(count):
            scores[anchor] = log_rows[first + anchor] - precision * scores[anchor]
            best = max(best, scores[anchor])
        for anchor in range(count):
            scores[anchor] = np.exp(scores[anchor] - best) if scores[anchor] > best - _NEGLIGIBLE else 0
            total += scores[anchor]
        for anchor in range(count):
            if scores[anchor] > 0:
                share = scores[anchor] / total
                for j in range(points.shape[1]):
                    points[i, j] -= share * offsets[first + anchor, j]


def batch_offsets(
    rows: Coreset, batches: Array, reference: Coreset | None, rng: np.random.Generator
) -> Offsets:
    """For batches numbered from 0 without gaps. A `reference` stays where it is, and they move to it."""
    origin, n_batches = (reference or rows).points.mean(axis=0, dtype=np.float64), int(batches.max()) + 1
    by_batch = np.split(np.argsort(batches, kind="stable"), np.cumsum(np.bincount(batches))[:-1])
    groups = [*(rows[own] for own in by_batch), reference]
    # A weight counts rows from here on, and the ridge is measured in them.
    parts = [Coreset.of_rows(g.points - origin, g.weights / g.weights.mean()) for g in groups if g]
    shifts, apart = _shifts(parts, rng, last_is_fixed=reference is not None)
    parts = [replace(part, points=part.points - shift) for part, shift in zip(parts, shifts, strict=True)]
    mass, means, offsets, softness = _harmonised(parts, rng, last_is_fixed=reference is not None)
    mass, shifts = mass[:n_batches], shifts[:n_batches, None]
    kept = mass >= np.minimum(_LEAST_ROWS, mass.max(axis=1, keepdims=True))
    return Offsets(
        n_anchors=kept.sum(axis=1),
        anchors=(means[:n_batches] + shifts + origin)[kept],
        offsets=(offsets[:n_batches] + shifts)[kept],
        log_rows=np.log(mass[kept]),
        softness=np.full(n_batches, softness),
        apart=np.array(apart[:n_batches]),
    )


def _harmonised(
    parts: list[Coreset], rng: np.random.Generator, *, last_is_fixed: bool
) -> tuple[Array, Array, Array, float]:
    """Each batch's rows, mean and offset in each cluster, and the softness of the clusters."""
    every, sizes = Coreset.joined(parts), np.array([len(part) for part in parts])
    clusters = coreset_of(every, int(np.clip(len(every) // _CLUSTER_ROWS, 2, _CLUSTERS)), rng, rounds=5)
    # In a few dimensions a tenth of the variance may span several groups, so the clusters' size caps it.
    within = float(np.average(clusters.scatter, weights=clusters.weights))
    softness = max(min(_SOFTNESS * _variance(every), 4 * within), 1e-6 * _variance(every), 1e-30)
    centres, corrected = clusters.points, [part.points for part in parts]
    favour, say = np.zeros((len(parts), len(centres))), np.ones((len(parts), 1))
    say[-1] = _REFERENCE_WEIGHT if last_is_fixed else 1
    for _ in range(_ROUNDS):
        shares = [
            _softmax(f - sq_distances(x, centres) / softness) for f, x in zip(favour, corrected, strict=True)
        ]
        mass = np.array([part.weights @ r for part, r in zip(parts, shares, strict=True)]) + 1e-12
        means = np.array([(r.T * part.weights) @ part.points for part, r in zip(parts, shares, strict=True)])
        means /= mass[..., None]
        mutual = _mutual(means, mass, softness)
        trust, matched = mutual * mass / (mass + _RIDGE), mutual * mass
        centres = np.einsum("bk,bkd->kd", say * mass, means) / (say * mass).sum(axis=0)[:, None]
        offsets = trust[..., None] * (means - centres)
        if last_is_fixed:
            offsets[-1] = 0
        corrected = [part.points - r @ own for part, r, own in zip(parts, shares, offsets, strict=True)]
        expected = np.outer(sizes / sizes.sum(), matched.sum(axis=0))
        # All rows are assigned at once, so a full step towards the penalty would overshoot.
        favour += (_DIVERSITY * np.log((expected + 1) / (matched + 1)) - favour) / (1 + _DIVERSITY)
    return mass, means, offsets, softness


def _mutual(means: Array, mass: Array, softness: float) -> Array:
    """For each batch and cluster, 1 unless the other batches' rows there match other rows of it better.

    A kind that only one batch has would otherwise be laid on its neighbour, which that batch also holds.
    """
    totals, sums = mass.sum(axis=0), np.einsum("bk,bkd->kd", mass, means)
    excess = np.empty(mass.shape)
    for batch, (own, rows) in enumerate(zip(means, mass, strict=True)):
        others = (sums - rows[:, None] * own) / np.maximum(totals - rows, 1e-12)[:, None]
        d2 = sq_distances(others, own)
        # A rival must also fit its own cluster, unlike the near edge of a group that is shifted as a whole.
        rivals = np.maximum(d2, d2.diagonal()).min(axis=1, where=rows >= 1, initial=np.inf)
        excess[batch] = d2.diagonal() - _RIVAL * rivals
    return np.exp(-np.maximum(excess, 0) / softness)


def _shifts(
    parts: list[Coreset], rng: np.random.Generator, *, last_is_fixed: bool
) -> tuple[Array, list[bool]]:
    """What to take from each whole batch, and whether it matched nothing. The most varied one leads."""
    sketches = [_sketch(part, _OWN_CENTRES, rng) for part in parts]
    ranks = np.array([_variance(sketch) * np.sqrt(sketch.weights.sum()) for sketch in sketches])
    ranks[-1] += np.inf if last_is_fixed else 0
    first, *others = np.argsort(-ranks, kind="stable")
    known = _sketch(parts[first], _CLUSTERS, rng)
    shifts, apart = np.zeros((len(parts), known.points.shape[1])), [False] * len(parts)
    for place, batch in enumerate(others):
        shifts[batch], apart[batch] = _shift(sketches[batch], known)
        if place < _GUIDING_BATCHES:
            moved = replace(sketches[batch], points=sketches[batch].points - shifts[batch])
            known = coreset_of(Coreset.joined([known, moved]), 2 * _CLUSTERS, rng, 3)
    return shifts, apart


def _sketch(part: Coreset, most: int, rng: np.random.Generator) -> Coreset:
    return coreset_of(part, int(np.clip(len(part) // _CENTRE_ROWS, _TRIED_CENTRES, most)), rng, 3)


def _shift(own: Coreset, known: Coreset) -> tuple[Array, bool]:
    """The shift that lays most of a batch's groups on known ones, and among equals the shortest.

    The difference of the means would do only if every batch held the same kinds in the same shares.
    """
    shares, spread = own.weights / own.weights.sum(), _variance(known)
    noise = max(float(np.average(side.scatter, weights=side.weights)) for side in (own, known))
    reach, between = max(noise, 1e-3 * spread, 1e-30), sq_distances(own.points, known.points)
    # The centres of one group share one vote, however many rows it has. A few stray rows get less.
    crowding = np.exp(-sq_distances(own.points, own.points) / max(4 * reach, spread / 4)).sum(axis=1)
    votes = np.minimum(1, own.weights / min(_CENTRE_ROWS / 2, np.median(own.weights))) / crowding

    def gaps(shifts: Array) -> Array:
        """Squared distances of the shape (shifts, own centres, known centres)."""
        d2 = between + 2 * (shifts @ known.points.T)[:, None]
        d2 += (sq_norms(shifts)[:, None] - 2 * shifts @ own.points.T)[:, :, None]
        return d2

    def matches(d2: Array) -> Array:
        return np.exp(-((d2.min(axis=2) / (3 * reach)) ** 2))

    def scores(shifts: Array) -> Array:
        return matches(gaps(shifts)) @ votes - 0.9 * sq_norms(shifts) / (sq_norms(shifts) + spread + reach)

    tried = np.union1d(*(np.argsort(-rank, kind="stable")[: _TRIED_CENTRES // 2] for rank in (shares, votes)))
    pairs = (own.points[tried, None] - known.points).reshape(-1, own.points.shape[1])
    means = shares @ own.points - np.average(known.points, axis=0, weights=known.weights)
    shifts = np.vstack([0 * means, means, pairs[np.argsort(-scores(pairs), kind="stable")[:_TRIED_CENTRES]]])
    for _ in range(_SHIFT_ROUNDS):
        weights = shares * matches(d2 := gaps(shifts)) + 1e-300
        misses = own.points - _softmax(np.log(known.weights) - d2 / reach) @ known.points
        shifts = np.einsum("sj,sjd->sd", weights / weights.sum(axis=1, keepdims=True), misses)
    best = shifts[scores(shifts).argmax()]
    # One group fits any known group, so a long shift that matches no more would only be a guess.
    if (matches(gaps(best[None])) @ votes)[0] < 1.4 and best @ best > spread > 2 * reach:
        return 0 * best, True
    # The mean of a few rows strays by this much without any batch effect.
    return best * max(0.0, 1 - noise / own.weights.sum() / max(best @ best, 1e-300)), False


def _variance(data: Coreset) -> float:
    """Summed over the coordinates, and without the scatter inside the points."""
    gaps = data.points - np.average(data.points, axis=0, weights=data.weights)
    return float(np.average(sq_norms(gaps), weights=data.weights))


def _softmax(scores: Array) -> Array:
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)
