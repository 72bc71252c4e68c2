"""Finding the pairs of unit vectors that lie within a small radius of each other.

Rows are divided among k-means *cells*, and a row that lies near a border also joins the cells beyond it.
Cells are divided again until they are small. Within one, each row is compared with earlier rows.

Both steps work on *sketches*, which are the rows on a few principal axes. Two sketches are never farther
apart than their rows, so comparing them loses no pair. The pairs that pass are checked on the whole rows.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bigfkc.neighbours.k_means import k_means
from bigfkc.numerics.lanes import WIDTH, aligned_tile, any_below, fma, in_place, inlined, load, store
from bigfkc.numerics.products import principal_axes
from bigfkc.stages import Stages
from bigfkc.values import Array, Value

MAX_COPIES = 4  # the most cells of one division that a row joins
SAMPLE_PER_CELL = 24
_SKETCH_WIDTH = 48
_K_MEANS_ROUNDS = 4
_MARGIN_DEVIATIONS = 1.0  # of the part of a pair's difference that crosses a border
_N_BORDER_AXES = 8  # Borders mostly lie across the leading principal axes.
_MAX_UNDIVIDED_ROWS = 6000
_MAX_TRIAL_REFERENCES = 1024  # A larger cell is not divided either, if it turns out to need only so many.
_ROWS_PER_CELL = 1500
_MAX_CELLS = 64  # of one division in memory
_ROUTED_AT_ONCE = 2048

# A row that has no earlier leader within the radius is a *leader*, and any other follows one. Only leaders
# and their first followers are *references*, which later rows are compared with. So a million copies take
# linear time. Followers are among them because a leader may turn out to be a copy of a row in another cell.
_MAX_FOLLOWERS = 4
_MAX_PAIRS_OF_A_KIND = 4  # that a row forms with leaders, and with followers
MAX_PAIRS = 2 * _MAX_PAIRS_OF_A_KIND
_GROUPS_AT_ONCE = 4
_SKETCH_SLACK = 4e-6  # for the rounding of float32 dot products
_ABSENT = 1e30


@dataclass(frozen=True, eq=False)
class Sketcher(Value, name="sketcher"):
    """Makes sketches, and knows how near a border a row must be for a partner to lie beyond it."""

    radius: float
    axes: Array  # (n_features, n_axes) float32, orthonormal
    origin: Array  # (n_axes,): the mean row on those axes
    margin: float

    @classmethod
    def fit(cls, rows: Any, radius: float, rng: np.random.Generator) -> Self:
        """`rows` is a dense or CSR sample of unit vectors."""
        mean = np.asarray(rows.mean(axis=0), np.float64)

        def covariance_times(basis: Array) -> Array:
            return rows.T @ (rows @ basis.astype(np.float32)) / rows.shape[0] - np.outer(mean, mean @ basis)

        axes = principal_axes(covariance_times, rows.shape[1], _SKETCH_WIDTH, rng).astype(np.float32)
        variances = (rows @ axes[:, :_N_BORDER_AXES]).var(axis=0)
        share_across = variances.mean() / max(1 - mean @ mean, variances.sum(), 1e-30)
        # One of any two rows lies within half their distance of a border that parts them.
        margin = radius * min(0.5, _MARGIN_DEVIATIONS * float(np.sqrt(share_across)))
        return cls(radius, axes, (mean @ axes).astype(np.float32), margin)

    def __call__(self, rows: Any) -> Array:
        return rows @ self.axes - self.origin


@dataclass(frozen=True, eq=False)
class Cells(Value, name="radius-cells"):
    """A division of sketches by their nearest centres."""

    centres: Array  # (n_cells, n_axes) float32
    margin: float

    def __len__(self) -> int:
        return len(self.centres)

    def route(self, sketches: Array) -> tuple[Array, Array]:
        """Return ascending rows, each with a cell that it joins."""
        from scipy.spatial.distance import cdist

        gaps = cdist(self.centres, self.centres).astype(np.float32)
        half_sq_norms = 0.5 * (self.centres**2).sum(axis=1)
        cells = np.full((len(sketches), MAX_COPIES), -1, np.int32)
        distances = np.empty(MAX_COPIES, np.float32)
        for first in range(0, len(sketches), _ROUTED_AT_ONCE):
            tile = slice(first, first + _ROUTED_AT_ONCE)
            _choose_cells(
                half_sq_norms - sketches[tile] @ self.centres.T, gaps, self.margin, distances, cells[tile]
            )
        return np.nonzero(cells >= 0)[0], cells[cells >= 0]


@dataclass(frozen=True, eq=False)
class Matches:
    """What the comparison of some rows has found. Every number is a position among all the search's rows."""

    pairs: Array  # (n_pairs, 2): a row, and an earlier one within the radius
    references: Array  # ascending
    leaders: Array


class RadiusSearch:
    """A search among rows in memory, which are dense or CSR unit vectors in float32."""

    def __init__(self, rows: Any, sketcher: Sketcher, rng: np.random.Generator) -> None:
        self._sketcher = sketcher
        self._sketches = np.ascontiguousarray(sketcher(rows), np.float32)
        self._rng = rng
        if isinstance(rows, np.ndarray):
            self._rows = rows.view(), np.zeros(0, np.int64), np.zeros(0, np.int32)
        else:
            self._rows = rows.data[:, None], rows.indptr.astype(np.int64), rows.indices.astype(np.int32)
        self._rows[0].flags.writeable = False  # Some are already, and each kind would be compiled apart.

    def match(self, members: Array) -> Matches:
        """Find the pairs among these ascending rows. A pair may be listed more than once."""
        is_small = len(members) <= _MAX_UNDIVIDED_ROWS
        trial, n_compared = self._compare(members, len(members) if is_small else _MAX_TRIAL_REFERENCES)
        if n_compared == len(members):
            return trial
        remaining = np.r_[trial.references, members[n_compared:]]
        n_cells = int(np.clip(len(remaining) // _ROWS_PER_CELL, 4, _MAX_CELLS))
        drawn = self._rng.choice(remaining, min(len(remaining), SAMPLE_PER_CELL * n_cells), replace=False)
        # The trial's leaders make sure of some distinct rows, even if nearly all the others are copies.
        cells = self.fit_cells(np.union1d(drawn, trial.leaders[:n_cells]), n_cells)
        rows, cell_of = cells.route(self._sketches[remaining])

        parts = []
        ordered = remaining[rows[np.argsort(cell_of.astype(np.uint8), kind="stable")]]
        for inside in np.split(ordered, np.cumsum(np.bincount(cell_of))[:-1]):
            has_shrunk = len(inside) < 0.9 * len(remaining)
            parts.append(self.match(inside) if has_shrunk else self._compare(inside, len(inside))[0])
        return Matches(
            np.concatenate([trial.pairs, *(part.pairs for part in parts)]),
            self._unite([part.references for part in parts]),
            self._unite([part.leaders for part in parts]),
        )

    def fit_cells(self, sample: Array, n_cells: int) -> Cells:
        """Fit up to so many cells to the sample's leaders, so that a row's many copies count as one."""
        points = self._sketches[self._compare(sample, len(sample))[0].leaders]
        seeds = points[self._rng.permutation(len(points))[:n_cells]]
        centres, _ = k_means(points, np.ones(len(points)), seeds, _K_MEANS_ROUNDS, Stages())
        return Cells(centres.astype(np.float32), self._sketcher.margin)

    def _unite(self, parts: list[Array]) -> Array:
        is_member = np.zeros(len(self._sketches), bool)
        is_member[np.concatenate(parts)] = True
        return np.flatnonzero(is_member)

    def _compare(self, members: Array, max_references: int) -> tuple[Matches, int]:
        """Compare rows in turn until there are so many references. Also return how many rows that took."""
        n_groups = _GROUPS_AT_ONCE * (1 + max_references // (WIDTH * _GROUPS_AT_ONCE))
        table = aligned_tile(n_groups * self._sketches.shape[1])
        offsets = aligned_tile(n_groups)
        offsets[:] = _ABSENT
        references = np.empty(max_references, np.int64)
        n_followers = np.empty(max_references, np.int32)
        pairs = np.empty((MAX_PAIRS * len(members), 2), np.int64)
        sq_radius = self._sketcher.radius**2
        scratch = table, offsets, aligned_tile(_GROUPS_AT_ONCE)
        n_compared, n_references, n_pairs = _compare_in_turn(
            members, self._sketches, *self._rows, sq_radius, *scratch, references, n_followers, pairs
        )
        references = references[:n_references]
        leaders = references[n_followers[:n_references] >= 0]
        return Matches(pairs[:n_pairs].copy(), references, leaders), n_compared


@in_place
def _choose_cells(scores: Array, gaps: Array, margin: float, distances: Array, cells: Array) -> None:
    """Give each row its nearest cell, and then those whose borders are nearest, within the margin.

    A score is half a squared distance, less a constant of the row. `gaps` holds the centres' distances.
    """
    for i in range(len(scores)):
        home = 0
        best = scores[i, 0]
        for cell in range(scores.shape[1]):
            if scores[i, cell] < best:
                home, best = cell, scores[i, cell]
        cells[i, 0] = home
        for rank in range(1, MAX_COPIES):
            distances[rank] = margin
        for cell in range(scores.shape[1]):
            gap = gaps[np.uintp(home), cell]
            if scores[i, cell] - best >= distances[MAX_COPIES - 1] * gap:
                continue
            to_border = (scores[i, cell] - best) / gap
            rank = MAX_COPIES - 1
            while rank > 1 and to_border < distances[rank - 1]:
                distances[rank], cells[i, rank] = distances[rank - 1], cells[i, rank - 1]
                rank -= 1
            distances[rank], cells[i, rank] = to_border, cell


@inlined
def _is_within_dense(values: Array, first: int, second: int, sq_radius: float) -> bool:
    i, j = np.uintp(first), np.uintp(second)
    n_features = values.shape[1]
    a = b = c = d = 0.0
    for start in range(0, n_features - 3, 4):
        k = np.uintp(start)
        a += (values[i, k] - values[j, k]) ** 2
        b += (values[i, k + np.uintp(1)] - values[j, k + np.uintp(1)]) ** 2
        c += (values[i, k + np.uintp(2)] - values[j, k + np.uintp(2)]) ** 2
        d += (values[i, k + np.uintp(3)] - values[j, k + np.uintp(3)]) ** 2
        if start % 32 == 28 and a + b + c + d > sq_radius:
            return False
    for column in range(n_features - n_features % 4, n_features):
        a += (values[i, column] - values[j, column]) ** 2
    return a + b + c + d <= sq_radius


@inlined
def _is_within_sparse(
    values: Array, indptr: Array, indices: Array, first: int, second: int, sq_radius: float
) -> bool:
    i, j = indptr[first], indptr[second]
    i_stop, j_stop = indptr[first + 1], indptr[second + 1]
    total = 0.0
    while total <= sq_radius and (i < i_stop or j < j_stop):
        takes_i = j == j_stop or (i < i_stop and indices[i] <= indices[j])
        takes_j = i == i_stop or (j < j_stop and indices[j] <= indices[i])
        total += ((values[i, 0] if takes_i else 0.0) - (values[j, 0] if takes_j else 0.0)) ** 2
        i += takes_i
        j += takes_j
    return total <= sq_radius


@in_place
def _compare_in_turn(
    members: Array,
    sketches: Array,
    values: Array,
    indptr: Array,
    indices: Array,
    sq_radius: float,
    table: Array,
    offsets: Array,
    sums: Array,
    references: Array,
    n_followers: Array,
    pairs: Array,
) -> tuple[int, int, int]:
    """Fill `references` and `pairs`, and return the numbers of rows compared, of references and of pairs.

    `table` holds each reference's sketch times -2, in a lane, and `offsets` its squared norm. `n_followers`
    is -1 for a reference that is a follower itself. `indptr` is empty if the rows are dense.
    """
    n_axes = sketches.shape[1]
    n_references = n_pairs = 0
    for n_compared in range(len(members)):
        if n_references == len(references):
            return n_compared, n_references, n_pairs
        row = members[n_compared]
        at = np.uintp(row)
        sq_norm = np.float32(0)
        for axis in range(n_axes):
            sq_norm += sketches[at, axis] * sketches[at, axis]
        limit = np.float32(sq_radius + _SKETCH_SLACK - sq_norm)
        leader = -1
        with_leaders = with_followers = 0

        for group in range(0, (n_references + WIDTH - 1) // WIDTH, _GROUPS_AT_ONCE):
            a, b = load(offsets, group), load(offsets, group + 1)
            c, d = load(offsets, group + 2), load(offsets, group + 3)
            for axis in range(n_axes):
                x = sketches[at, axis]
                line = group * n_axes + _GROUPS_AT_ONCE * axis
                a, b = fma(load(table, line), x, a), fma(load(table, line + 1), x, b)
                c, d = fma(load(table, line + 2), x, c), fma(load(table, line + 3), x, d)
            if not (any_below(a, limit) or any_below(b, limit) or any_below(c, limit) or any_below(d, limit)):
                continue
            for step, lanes in enumerate((a, b, c, d)):
                store(sums, step, lanes)
            for place in range(_GROUPS_AT_ONCE * WIDTH):
                if sums[place // WIDTH, place % WIDTH] >= limit:
                    continue
                slot = group * WIDTH + place
                is_leader = n_followers[slot] >= 0
                if (with_leaders if is_leader else with_followers) == _MAX_PAIRS_OF_A_KIND:
                    continue
                if len(indptr):
                    is_within = _is_within_sparse(values, indptr, indices, row, references[slot], sq_radius)
                else:
                    is_within = _is_within_dense(values, row, references[slot], sq_radius)
                if is_within:
                    pairs[n_pairs, 0], pairs[n_pairs, 1] = row, references[slot]
                    n_pairs += 1
                    with_leaders += is_leader
                    with_followers += not is_leader
                    leader = slot if is_leader and leader < 0 else leader
            if with_leaders == _MAX_PAIRS_OF_A_KIND:
                break

        if leader >= 0:
            if n_followers[leader] == _MAX_FOLLOWERS:
                continue
            n_followers[leader] += 1
        group, lane = divmod(n_references, WIDTH)
        step = group % _GROUPS_AT_ONCE
        for axis in range(n_axes):
            table[(group - step) * n_axes + _GROUPS_AT_ONCE * axis + step, lane] = -2 * sketches[at, axis]
        offsets[group, lane] = sq_norm
        references[n_references] = row
        n_followers[n_references] = 0 if leader < 0 else -1
        n_references += 1
    return len(members), n_references, n_pairs
