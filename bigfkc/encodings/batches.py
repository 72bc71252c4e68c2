"""Estimate how each batch differs from the others, cluster by cluster.

Each batch is first shifted as a whole onto those before it. The rest follows Harmony (Korsunsky et al.,
2019): soft k-means that favours clusters of mixed batches, in turn with a shrunken offset for each batch in
each cluster. Distances are Euclidean, where Harmony's are cosines, so that it also suits a few columns.
Unlike in Harmony, a batch's rows move only towards rows that have them as their own nearest match, and a kind
that the other batches lack only moves along with the rest of its batch (`own_kinds`).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from bigfkc.encodings.own_kinds import Agreement, Gaps, find_groups
from bigfkc.neighbours.k_means import build_coreset
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_distances, sq_norms
from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array, Value

_MAX_CLUSTERS = 64
_ROWS_PER_CLUSTER = 50
_HARMONY_ROUNDS = 20
_SOFTNESS = 0.1  # This is Harmony's σ, as a share of the variance.
_DIVERSITY = 1.0  # This is Harmony's θ. Its default of 2 can join two kinds that no batch has both of.
_RIDGE_ROWS = 2.0
_REFERENCE_WEIGHT = 100  # A fitted row outweighs a new one by this factor, so that only the new ones move.
_MIN_ANCHOR_ROWS = 0.1  # A batch keeps its offset in a cluster only if it has this many rows there.
_RIVAL_RATIO = 1.5  # A better match counts only if its squared distance is this many times shorter.
_NEGLIGIBLE_LOG_RATIO = 37.0  # A weight that is so much smaller than the largest has no effect in float64.

# A whole batch's shift is found from its sketch, which is a few k-means centres.
_SKETCH_CENTRES = 24
_ROWS_PER_CENTRE = 10
_TRIED_CENTRES = 8
_SHIFT_ROUNDS = 10
_GUIDING_BATCHES = 16  # The first so many batches add their groups to those that later ones are matched with.


@dataclass(frozen=True, eq=False)
class Offsets(Value, name="batch-offset-table"):
    """The offsets of several batches. A row's offset is a blend of those of its batch's anchors near it."""

    n_anchors: Array  # (n_batches,): the next three arrays hold each batch's anchors in turn
    anchors: Array  # (n_anchors, width): a batch's uncorrected mean in a cluster
    offsets: Array  # (n_anchors, width)
    log_rows: Array  # (n_anchors,): the logarithm of the batch's number of rows in that cluster
    softness: Array  # (n_batches,): the squared distance over which the offsets blend
    apart: Array  # (n_batches,): whether the batch matched no other

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        columns = ([getattr(table, field.name) for table in tables] for field in fields(cls))
        return cls(*map(np.concatenate, columns))

    def take(self, is_kept: Array) -> Self:
        """Return the offsets of the flagged batches."""
        is_own = np.repeat(is_kept, self.n_anchors)
        by_anchor = self.anchors[is_own], self.offsets[is_own], self.log_rows[is_own]
        return type(self)(self.n_anchors[is_kept], *by_anchor, self.softness[is_kept], self.apart[is_kept])

    def recall_rows(self, batch: int, n_rows: int) -> Array:
        """Return so many uncorrected points that stand for the rows that a batch's offsets came from."""
        span = slice(*self._starts[batch : batch + 2])
        totals = np.cumsum(np.exp(self.log_rows[span]))
        return self.anchors[span][np.searchsorted(totals, (np.arange(n_rows) + 0.5) / n_rows * totals[-1])]

    def subtract_from(self, points: Array, batches: Array) -> None:
        """Correct float64 points in place. A point of the batch -1 stays as it is."""
        order = np.argsort(batches, kind="stable")  # This keeps a batch's anchors in the cache.
        tables = self._starts, self._anchor_columns, self.offsets, self.log_rows, self.softness
        _subtract_offsets(points, batches, order, *tables, np.empty(self.n_anchors.max()))

    @cached_property
    def _starts(self) -> Array:
        return np.r_[0, np.cumsum(self.n_anchors)]

    @cached_property
    def _anchor_columns(self) -> Array:
        return np.ascontiguousarray(self.anchors.T)


def estimate_batch_offsets(
    batches: Sequence[Coreset], reference: Coreset | None, rng: np.random.Generator
) -> Offsets:
    """Estimate the offsets of batches, given some rows of each.

    If there is a `reference`, it stays where it is, and the batches move to it.
    """
    origin = (reference or batches[0]).points.mean(axis=0, dtype=np.float64)
    n_batches = len(batches)
    groups = [*batches, reference]
    # From here on a weight counts rows, which is the unit of the ridge.
    parts = [Coreset.from_rows(g.points - origin, g.weights / g.weights.mean()) for g in groups if g]
    shifts, is_unmatched = _shift_batches(parts, rng, last_is_fixed=reference is not None)
    parts = [replace(part, points=part.points - shift) for part, shift in zip(parts, shifts, strict=True)]
    mass, means, offsets, softness = _run_harmony(parts, shifts, rng, last_is_fixed=reference is not None)

    mass, shifts = mass[:n_batches], shifts[:n_batches, None]
    kept = mass >= np.minimum(_MIN_ANCHOR_ROWS, mass.max(axis=1, keepdims=True))
    return Offsets(
        n_anchors=kept.sum(axis=1),
        anchors=(means[:n_batches] + shifts + origin)[kept],
        offsets=(offsets[:n_batches] + shifts)[kept],
        log_rows=np.log(mass[kept]),
        softness=np.full(n_batches, softness),
        apart=np.array(is_unmatched[:n_batches]),
    )


def _shift_batches(
    parts: list[Coreset], rng: np.random.Generator, *, last_is_fixed: bool
) -> tuple[Array, list[bool]]:
    """Return what to subtract from each whole batch, and whether it matched nothing.

    The most varied batch stays where it is, unless the last is fixed, and the others are laid on it in turn.
    """
    sketches = [_sketch_batch(part, _SKETCH_CENTRES, rng) for part in parts]
    variety = np.array([_sum_variances(sketch) * np.sqrt(sketch.weights.sum()) for sketch in sketches])
    if last_is_fixed:
        variety[-1] += np.inf
    first, *others = np.argsort(-variety, kind="stable")
    known = _sketch_batch(parts[first], _MAX_CLUSTERS, rng)
    shifts = np.zeros((len(parts), known.points.shape[1]))
    is_unmatched = [False] * len(parts)
    for rank, batch in enumerate(others):
        shifts[batch], is_unmatched[batch] = _find_shift(sketches[batch], known)
        if rank < _GUIDING_BATCHES:
            moved = replace(sketches[batch], points=sketches[batch].points - shifts[batch])
            known = build_coreset(Coreset.concatenate([known, moved]), 2 * _MAX_CLUSTERS, rng, rounds=3)
    return shifts, is_unmatched


def _sketch_batch(part: Coreset, max_centres: int, rng: np.random.Generator) -> Coreset:
    n_centres = int(np.clip(len(part) // _ROWS_PER_CENTRE, _TRIED_CENTRES, max_centres))
    return build_coreset(part, n_centres, rng, rounds=3)


def _find_shift(sketch: Coreset, known: Coreset) -> tuple[Array, bool]:
    """Return the shortest shift that lays most of a batch's groups on known ones, and whether none does.

    The difference of the means would do only if every batch held the same kinds in the same shares.
    """
    centres = sketch.points
    shares = sketch.weights / sketch.weights.sum()
    spread = _sum_variances(known)
    noise = max(float(np.average(side.scatter, weights=side.weights)) for side in (sketch, known))
    reach = max(noise, 1e-3 * spread, 1e-30)  # the squared distance within which two centres match
    unshifted_d2 = sq_distances(centres, known.points)
    # The centres of one group share one vote, however many rows it has. A few stray rows get less.
    crowding = np.exp(-sq_distances(centres, centres) / max(4 * reach, spread / 4)).sum(axis=1)
    votes = np.minimum(1, sketch.weights / min(_ROWS_PER_CENTRE / 2, np.median(sketch.weights))) / crowding

    def measure_d2(shifts: Array) -> Array:
        """Return the squared distances after each shift, of the shape (n_shifts, n_centres, n_known)."""
        d2 = unshifted_d2 + 2 * (shifts @ known.points.T)[:, None]
        d2 += (sq_norms(shifts)[:, None] - 2 * shifts @ centres.T)[:, :, None]
        return d2

    def match_centres(d2: Array) -> Array:
        return np.exp(-((d2.min(axis=2) / (3 * reach)) ** 2))

    def score_shifts(shifts: Array) -> Array:
        length_penalty = 0.9 * sq_norms(shifts) / (sq_norms(shifts) + spread + reach)
        return match_centres(measure_d2(shifts)) @ votes - length_penalty

    # Start from no shift, from that between the means, and from the best that put a centre on a known one.
    tried = np.union1d(*(np.argsort(-key, kind="stable")[: _TRIED_CENTRES // 2] for key in (shares, votes)))
    pair_shifts = (centres[tried, None] - known.points).reshape(-1, centres.shape[1])
    pair_shifts = pair_shifts[np.argsort(-score_shifts(pair_shifts), kind="stable")[:_TRIED_CENTRES]]
    mean_shift = shares @ centres - np.average(known.points, axis=0, weights=known.weights)
    shifts = np.vstack([0 * mean_shift, mean_shift, pair_shifts])
    for _ in range(_SHIFT_ROUNDS):
        d2 = measure_d2(shifts)
        weights = shares * match_centres(d2) + 1e-300
        residuals = centres - _softmax(np.log(known.weights) - d2 / reach) @ known.points
        shifts = np.einsum("sj,sjd->sd", weights / weights.sum(axis=1, keepdims=True), residuals)

    best = shifts[score_shifts(shifts).argmax()]
    n_matched_groups = (match_centres(measure_d2(best[None])) @ votes)[0]
    # One group fits any known group, so a long shift that matches no more than one would only be a guess.
    if n_matched_groups < 1.4 and best @ best > spread > 2 * reach:
        return 0 * best, True
    chance_d2 = noise / sketch.weights.sum()  # The mean of a few rows strays so far without any batch effect.
    return best * max(0.0, 1 - chance_d2 / max(best @ best, 1e-300)), False


def _run_harmony(
    parts: list[Coreset], shifts: Array, rng: np.random.Generator, *, last_is_fixed: bool
) -> tuple[Array, Array, Array, float]:
    """Return each batch's number of rows, mean and offset in each cluster, and the clusters' softness.

    The `shifts` have already been subtracted from the `parts`.
    """
    joined = Coreset.concatenate(parts)
    sizes = np.array([len(part) for part in parts])
    n_clusters = int(np.clip(len(joined) // _ROWS_PER_CLUSTER, 2, _MAX_CLUSTERS))
    clusters = build_coreset(joined, n_clusters, rng, rounds=5)
    # In a few dimensions a tenth of the variance may span several groups, so the clusters' size caps it.
    variance = _sum_variances(joined)
    within_variance = float(np.average(clusters.scatter, weights=clusters.weights))
    softness = max(min(_SOFTNESS * variance, 4 * within_variance), 1e-6 * variance, 1e-30)

    centres = clusters.points
    corrected = [part.points for part in parts]
    log_priors = np.zeros((len(parts), len(centres)))  # They carry the penalty on clusters of one batch.
    batch_weights = np.ones((len(parts), 1))
    batch_weights[-1] = _REFERENCE_WEIGHT if last_is_fixed else 1
    for _ in range(_HARMONY_ROUNDS):
        memberships = [
            _softmax(log_prior - sq_distances(points, centres) / softness)
            for log_prior, points in zip(log_priors, corrected, strict=True)
        ]
        mass = np.array([part.weights @ u for part, u in zip(parts, memberships, strict=True)]) + 1e-12
        means = np.array([(u.T * p.weights) @ p.points for p, u in zip(parts, memberships, strict=True)])
        means /= mass[..., None]
        matched_mass = _score_mutual_matches(means, mass, softness) * mass
        centres = _average_batches(means, batch_weights * mass)
        shrinkage = matched_mass / (mass + _RIDGE_ROWS)
        offsets = shrinkage[..., None] * (means - centres)
        if last_is_fixed:
            offsets[-1] = 0
        corrected = [p.points - u @ offset for p, u, offset in zip(parts, memberships, offsets, strict=True)]
        expected_mass = np.outer(sizes / sizes.sum(), matched_mass.sum(axis=0))
        penalty = _DIVERSITY * np.log((expected_mass + 1) / (matched_mass + 1))
        # All rows are assigned at once, so a full step towards the penalty would overshoot.
        log_priors += (penalty - log_priors) / (1 + _DIVERSITY)

    all_gaps = _measure_gaps(means, mass, matched_mass, shifts)
    is_own, agreements = _find_own_kinds(parts, memberships, all_gaps)
    if last_is_fixed:
        is_own[-1] = False
    centres = _average_batches(means, batch_weights * np.where(is_own, 1e-12, mass))
    offsets = shrinkage[..., None] * (means - centres)
    for batch, agreement in agreements.items():
        offsets[batch, is_own[batch]] = agreement.weights @ offsets[batch]
    return mass, means, offsets, softness


def _measure_gaps(means: Array, mass: Array, matched_mass: Array, shifts: Array) -> Iterator[Gaps]:
    """Yield the gaps between each batch and all the others."""
    sizes = mass.sum(axis=1)
    other_shifts = (sizes @ shifts - sizes[:, None] * shifts) / np.maximum(sizes.sum() - sizes, 1)[:, None]
    for batch, (other_mass, other_means) in enumerate(_pool_other_batches(means, mass)):
        yield Gaps(
            means=means[batch],
            gaps=means[batch] - other_means,
            shift=shifts[batch] - other_shifts[batch],
            matched_rows=np.minimum(matched_mass[batch], other_mass),
        )


def _find_own_kinds(
    parts: list[Coreset], memberships: list[Array], all_gaps: Iterator[Gaps]
) -> tuple[Array, dict[int, Agreement]]:
    """Return flags (n_batches, n_clusters) of own kinds, and the agreement of each batch that has one."""
    groups = find_groups(memberships)
    is_own = np.zeros((len(parts), len(groups)), bool)
    agreements = {}
    for batch, gaps in enumerate(all_gaps):
        if agreement := gaps.find_agreement(groups):
            is_own[batch] = gaps.flag_own_kinds(agreement, parts[batch], memberships[batch])
            agreements[batch] = agreement
    return is_own, agreements


def _average_batches(means: Array, weights: Array) -> Array:
    return np.einsum("bk,bkd->kd", weights, means) / weights.sum(axis=0)[:, None]


def _pool_other_batches(means: Array, mass: Array) -> Iterator[tuple[Array, Array]]:
    """Yield, for each batch, the number of rows and the mean that all the others have in each cluster."""
    total_mass = mass.sum(axis=0)
    sums = np.einsum("bk,bkd->kd", mass, means)
    for batch_means, batch_mass in zip(means, mass, strict=True):
        other_mass = np.maximum(total_mass - batch_mass, 1e-12)
        yield other_mass, (sums - batch_mass[:, None] * batch_means) / other_mass[:, None]


def _score_mutual_matches(means: Array, mass: Array, softness: float) -> Array:
    """Score each batch in each cluster: 1, unless the other batches' rows there match it better elsewhere.

    A kind that only one batch has would otherwise be laid on its neighbour, which that batch also holds.
    """
    excess = np.empty(mass.shape)
    for batch, (_, other_means) in enumerate(_pool_other_batches(means, mass)):
        d2 = sq_distances(other_means, means[batch])
        # A rival must also fit its own cluster, unlike the near edge of a group that is shifted as a whole.
        rival_d2 = np.maximum(d2, d2.diagonal()).min(axis=1, where=mass[batch] >= 1, initial=np.inf)
        excess[batch] = d2.diagonal() - _RIVAL_RATIO * rival_d2
    return np.exp(-np.maximum(excess, 0) / softness)


def _sum_variances(data: Coreset) -> float:
    """Return the variance summed over the coordinates, without the scatter inside the points."""
    centred = data.points - np.average(data.points, axis=0, weights=data.weights)
    return float(np.average(sq_norms(centred), weights=data.weights))


def _softmax(scores: Array) -> Array:
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)


@in_place
def _subtract_offsets(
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
    """Subtract from each point its batch's offsets, blended by a softmax over the anchors."""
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

        precision = 1 / softness[batches[i]]
        best = -np.inf
        for anchor in range(count):
            scores[anchor] = log_rows[first + anchor] - precision * scores[anchor]
            best = max(best, scores[anchor])
        total = 0.0
        for anchor in range(count):
            matters = scores[anchor] > best - _NEGLIGIBLE_LOG_RATIO
            scores[anchor] = np.exp(scores[anchor] - best) if matters else 0
            total += scores[anchor]
        for anchor in range(count):
            if scores[anchor] > 0:
                share = scores[anchor] / total
                for j in range(points.shape[1]):
                    points[i, j] -= share * offsets[first + anchor, j]
