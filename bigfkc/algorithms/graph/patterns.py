"""Clustering a table of flags, categories or ratings, whose rows repeat a limited set of *patterns*.

Given enough rows, nearly every pattern occurs. The graph of the distinct points is then a full lattice, with
no gap anywhere, and the clusters show only in how often each pattern occurs. They are its *modes*: patterns
that are far commoner than those on every path to a still commoner one. Independent columns have one mode,
however skewed each is. A latent class model, started at the modes, shares the other patterns among them.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from bigfkc.algorithms.graph.landmarks import MAX_UNPROJECTED_FEATURES
from bigfkc.algorithms.graph.model import MAX_GRAPH_CLUSTERS
from bigfkc.algorithms.graph.neighbour_graph import find_distinct_points
from bigfkc.algorithms.graph.selection import Votes, keep_top_shares
from bigfkc.numerics.coreset import Coreset
from bigfkc.values import Array

# Which tables are read as patterns. In fewer features, or finer steps, the graph traces shapes better.
_MIN_FEATURES = 4
_MAX_LEVELS = 128  # of any feature
_MAX_COMMON_LEVELS = 11  # in at least half of the features, as on a scale from 0 to 10
_COMMON_SHARE = 0.8  # of the weight, in a feature's common levels; the others may be imputed values
_N_PROBED = 1024  # rows that are looked at first, which rules most data out cheaply
_MIN_REPEATED_SHARE = 0.25  # of the weight, in patterns that occur more than once
_COMPLETE_SHARE = 0.9  # with this share in them, more rows would show few new patterns

_N_SEARCHED = 3000  # the commonest patterns, among which the modes and the paths between them are sought
_MAX_STEP_COST = 2
_MIN_PROMINENCE = 2.0  # a mode is this many times commoner than its saddle
_MIN_Z_SCORE = 4.0  # and exceeds it by this many standard errors
_MIN_BELIEVED_ROWS = 1000  # this many rows of a table count as independent, however often they repeat

_N_ROUNDS = 12
_SMOOTHING = 0.01  # of a class's frequencies, which follows the whole table so that no value has a veto
_TILE_ROWS = 4096


@dataclass(frozen=True, eq=False)
class Patterns:
    """The distinct rows of a table, in the order of `find_distinct_points`, and how often each occurs."""

    levels: Array  # (n_patterns, n_features) int8: the rank of each value among those of its feature
    weights: Array  # (n_patterns,), summing to 1
    counts: Array  # (n_patterns,): the number of independent rows that each weight rests on
    is_flag: Array  # (n_features,)
    searched: Array  # the indices of the commonest patterns
    is_adjacent: Array  # (n_searched, n_searched)
    unsearched_weight: float  # the most that any other pattern weighs, so a path may lie that high
    is_complete: bool  # whether few patterns are still unseen, by Good and Turing's estimate

    @classmethod
    def from_rows(cls, rows: Coreset) -> Self | None:
        """Return the patterns, or None if the rows are too fine, repeat too seldom or lie apart."""
        if not _MIN_FEATURES <= rows.points.shape[1] <= MAX_UNPROJECTED_FEATURES:
            return None
        if _rank_values(rows.points[:_N_PROBED]) is None:
            return None
        first, pattern_of = find_distinct_points(rows.points)
        totals = np.bincount(pattern_of, rows.weights)
        weights = totals / totals.sum()
        counts = _count_independent_rows(rows.weights, pattern_of, totals)
        repeated_share = float(weights[counts >= 2].sum())
        if repeated_share < _MIN_REPEATED_SHARE:
            return None
        levels = _rank_values(rows.points[first])
        if levels is None:
            return None
        level_shares = [np.bincount(column, weights) for column in levels.T]
        if np.median([_count_common_levels(shares) for shares in level_shares]) > _MAX_COMMON_LEVELS:
            return None

        is_flag = np.array([_is_flag(shares) for shares in level_shares])
        searched = np.argsort(-weights, kind="stable")[:_N_SEARCHED]
        is_adjacent = _find_adjacent(levels[searched], is_flag)
        if np.average(is_adjacent.any(axis=1), weights=weights[searched]) < 0.5:
            return None
        # If even the rarest pattern has many rows, they may be copies of one.
        counts /= np.clip(counts.sum() / _MIN_BELIEVED_ROWS, 1, counts.min())
        unsearched_weight = np.delete(weights, searched).max(initial=(weights / counts).min())
        is_complete = repeated_share >= _COMPLETE_SHARE
        return cls(levels, weights, counts, is_flag, searched, is_adjacent, unsearched_weight, is_complete)

    def resample(self, rng: np.random.Generator) -> Self:
        """Return the searched patterns alone, with weights that another sample might have given them."""
        counts = self.counts[self.searched]
        weights = self.weights[self.searched] * rng.gamma(counts) / counts + 1e-30
        return replace(
            self,
            levels=self.levels[self.searched],
            weights=weights / weights.sum(),
            unsearched_weight=self.unsearched_weight / weights.sum(),
            counts=counts,
            searched=np.arange(len(counts)),
        )

    def cluster(self, max_clusters: int, min_share: float) -> tuple[Votes, int]:
        """Return the votes, largest cluster first, and the number of clusters that the patterns show."""
        modes = self._find_modes()[:MAX_GRAPH_CLUSTERS]
        votes = self._share_among(modes)
        mass = np.bincount(votes.labels, self.weights)
        heavy_modes = modes[mass >= min(min_share, mass.max())]
        if len(heavy_modes[:max_clusters]) < len(modes):
            votes = self._share_among(heavy_modes[:max_clusters])
        largest_first = np.argsort(-np.bincount(votes.labels, self.weights), kind="stable")
        return Votes(votes.shares[:, largest_first]), len(heavy_modes)

    def _find_modes(self) -> Array:
        """Return the modes, the most prominent first."""
        order = np.argsort(-self.weights[self.searched], kind="stable")
        patterns = self.searched[order]
        weights = self.weights[patterns]
        variances = weights**2 / self.counts[patterns]
        saddles = _find_saddles(self.is_adjacent[order][:, order])
        saddle_weights = np.where(saddles < 0, self.unsearched_weight, weights[saddles])
        excess = weights - saddle_weights
        is_mode = excess > _MIN_Z_SCORE * np.sqrt(variances + variances[saddles])
        is_mode &= weights > _MIN_PROMINENCE * saddle_weights
        is_mode[0] = True
        return patterns[is_mode][np.argsort(-excess[is_mode], kind="stable")]

    def _share_among(self, modes: Array) -> Votes:
        """Fit a class to each mode by expectation maximisation, and return each pattern's posterior.

        Within a class, the features are taken to be independent. A mode always stays in its own class.
        """
        owners = np.full(len(self.weights), -1)
        owners[modes] = np.arange(len(modes))
        tiles = [slice(first, first + _TILE_ROWS) for first in range(0, len(self.weights), _TILE_ROWS)]
        usual_frequencies = sum(self.weights[tile] @ self._encode_levels(tile) for tile in tiles)
        # At first, a class is half its mode and half the whole table.
        frequencies = (self._encode_levels(modes).toarray() + usual_frequencies) / 2
        priors = self.weights[modes]
        for _ in range(_N_ROUNDS):
            log_frequencies = np.log((1 - _SMOOTHING) * frequencies + _SMOOTHING * usual_frequencies + 1e-30)
            shares, sums = [], np.zeros_like(frequencies)
            for tile in tiles:
                encoded = self._encode_levels(tile)
                posterior = _compute_posterior(encoded @ log_frequencies.T + np.log(priors), owners[tile])
                sums += (encoded.T @ (posterior * self.weights[tile, None])).T
                shares.append(keep_top_shares(posterior))
            priors = sums.sum(axis=1) / self.levels.shape[1]
            frequencies = sums / priors[:, None]
        return Votes(sparse.vstack(shares, "csr"))

    def _encode_levels(self, patterns: slice | Array) -> sparse.csr_array:
        """Return a column for each level of each feature, which is 1 in the patterns that have it."""
        columns = self.levels[patterns] + self._first_columns[:-1]
        row_starts = np.arange(0, columns.size + 1, columns.shape[1])
        shape = len(columns), self._first_columns[-1]
        return sparse.csr_array((np.ones(columns.size), columns.ravel(), row_starts), shape)

    @cached_property
    def _first_columns(self) -> Array:
        return np.r_[0, np.cumsum(self.levels.max(axis=0).astype(int) + 1)]


def _compute_posterior(log_likelihoods: Array, owners: Array) -> Array:
    """Return the posterior of each class. A pattern whose entry in `owners` is not -1 prefers that class."""
    posterior = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    is_owned = owners >= 0
    posterior[is_owned, owners[is_owned]] = 1.01
    return posterior / posterior.sum(axis=1, keepdims=True)


def _rank_values(rows: Array) -> Array | None:
    """Return each value's rank among those of its feature, or None if a feature has too many values."""
    ranks = np.empty(rows.shape, np.int8)
    for feature, column in enumerate(rows.T):
        values, value_of = np.unique(column, return_inverse=True)
        if len(values) > _MAX_LEVELS:
            return None
        # An imputed mean of equal values may differ from them by rounding.
        is_step = np.diff(values) > 1e-5 * np.ptp(values)
        ranks[:, feature] = np.r_[0, np.cumsum(is_step)][value_of]
    return ranks


def _count_common_levels(level_shares: Array) -> int:
    commonest_first = np.sort(level_shares)[::-1]
    return int(np.searchsorted(np.cumsum(commonest_first), _COMMON_SHARE)) + 1


def _is_flag(level_shares: Array) -> bool:
    """Return whether the lowest and the highest level are the common ones. Imputed values lie between."""
    between = level_shares[1:-1]
    rarer_end = min(level_shares[0], level_shares[-1])
    return bool(between.sum() <= 1 - _COMMON_SHARE and (between < rarer_end).all())


def _count_independent_rows(weights: Array, pattern_of: Array, totals: Array) -> Array:
    """Return how many independent rows each pattern's total weight is worth."""
    are_merged = len(totals) == len(weights)
    if not (weights % 1).any() and (are_merged or weights.min() == 1):
        counts = totals  # The weights count rows.
    elif are_merged:
        counts = totals / np.median(totals)  # The weight of one row is unknown, so this errs towards fewer.
    else:
        shares = weights / totals[pattern_of]
        counts = 1 / np.bincount(pattern_of, shares**2)  # This is Kish's effective sample size.
    # A table that is given twice holds no more evidence than it did once.
    counts = np.clip(counts, 1, 2**53).round().astype(np.int64)
    return counts / np.gcd.reduce(counts)


def _find_adjacent(levels: Array, is_flag: Array) -> Array:
    """Mark the pairs of patterns that are one step apart.

    A step changes up to two flags, as another level of a category does, or one other feature by any amount,
    so that heaped values make no modes. Or it moves any of those features by one level, along a ridge.
    """
    n = len(levels)
    costs = np.zeros((n, n), np.uint8)
    is_along_ridge = np.ones((n, n), bool)
    for column, flag in zip(levels.T, is_flag, strict=True):
        differences = np.abs(column[:, None] - column)
        costs += (differences > 0) * np.uint8(1 if flag else _MAX_STEP_COST)
        is_along_ridge &= differences <= (0 if flag else 1)
    is_adjacent = (costs <= _MAX_STEP_COST) | is_along_ridge
    np.fill_diagonal(is_adjacent, False)
    return is_adjacent


def _find_saddles(is_adjacent: Array) -> Array:
    """Return each pattern's saddle: the rarest on its best path to a commoner one, or -1 if it has none.

    The patterns come commonest first. One that has a commoner neighbour is its own saddle.
    """
    n = len(is_adjacent)
    peak_of = np.arange(n)
    saddles = np.full(n, -1)
    for pattern in range(n):
        neighbours = np.flatnonzero(is_adjacent[pattern, :pattern])
        highest, *joined = np.unique(np.r_[peak_of[neighbours], pattern])
        saddles[joined] = pattern
        peak_of[np.isin(peak_of, joined)] = highest
    return saddles
