"""Raw counts: which rows are too empty to cluster, and the step that takes the depth out of the others."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bigfkc.engine.preparation import (
    N_VARIABLE_GENES,
    Normalise,
    Preparation,
    scale_counts,
    split_into_tiles,
)
from bigfkc.engine.reading import sum_counts
from bigfkc.errors import InputError
from bigfkc.storage.source import Source
from bigfkc.values import Array

_MIN_ROWS_PER_GENE = 3
_THETA = 100  # A count of mean mu has the variance mu + mu² / theta (Lause, Berens and Kobak, 2021).
_MAX_RESIDUAL = 50
_N_DEPTH_GROUPS = 32
_MAX_EMPTY_DEPTH = 100
_MAX_EMPTY_DEPTH_IF_UNFILTERED = 500
_MIN_EMPTY_SHARE_IF_UNFILTERED = 0.1


@dataclass(frozen=True, eq=False)
class Proportions(Normalise, name="proportions-step"):
    """Turn raw counts into CSR rows of the chosen genes: min(total * counts / sum, ceilings).

    A proportion has the same expectation at any depth. Its logarithm does not, and a Pearson residual grows
    with the root of the depth, so either would split a type into its deep and its shallow cells.
    """

    min_depth: float = 0.0  # A row whose counts sum to less is skipped.

    @classmethod
    def fit(cls, rows: Any, shares: Array, min_depth: float = 0.0) -> Self:
        """Choose the genes whose Pearson residuals vary most. `shares` are row weights that sum to 1."""
        depths = sum_counts(rows)
        means = np.zeros(rows.shape[1])
        n_expressing = np.zeros(rows.shape[1], int)
        for span in split_into_tiles(rows):
            tile = scale_counts(rows[span])
            means += shares[span] @ tile
            n_expressing += np.bincount(tile.indices[tile.data > 0], minlength=len(means))
        genes = np.flatnonzero(n_expressing >= min(_MIN_ROWS_PER_GENE, max(n_expressing.max(), 1)))
        if not len(genes):
            raise InputError("Every count is zero, so there is nothing to cluster. Check --array.")
        gene_shares = means / means.sum()
        max_residual = min(np.sqrt(len(depths)), _MAX_RESIDUAL)
        variances = _compute_residual_variances(rows, shares, depths, gene_shares, max_residual)
        genes = np.sort(genes[np.argsort(-variances[genes], kind="stable")[:N_VARIABLE_GENES]])

        usual_depth = float(shares @ depths)
        usual_counts = usual_depth * gene_shares[genes]
        max_counts = usual_counts + max_residual * np.sqrt(_compute_variance(usual_counts))
        ceilings = max_counts * (cls.total / usual_depth)
        return cls(genes, ceilings, gene_shares, usual_depth, min_depth=min_depth)

    def __call__(self, rows: Any) -> Any:
        chosen = scale_counts(rows, self.total)[:, self.genes]
        chosen.data = np.minimum(chosen.data, self.ceilings[chosen.indices])
        return chosen

    def inverse_transform(self, points: Array) -> Array:
        """Return counts at the usual depth. A gene that was not chosen gets its mean."""
        rows = np.tile(self.shares * self.usual_sum, (len(points), 1))
        rows[:, self.genes] = points.clip(0, self.ceilings) * (self.usual_sum / self.total)
        return rows


def choose_min_depth(rows: Any) -> float:
    """Return the sum of counts below which a row is taken for an empty barcode."""
    depths = np.sort(sum_counts(rows))
    # Empty barcodes may be nearly all of the rows, but cells hold much of the counts.
    cell_depth = depths[np.searchsorted(np.cumsum(depths), 0.75 * depths.sum())]
    min_depth = min(cell_depth / 20, _MAX_EMPTY_DEPTH)
    if np.mean(depths < min_depth) >= _MIN_EMPTY_SHARE_IF_UNFILTERED:
        # The fullest of so many empty barcodes would rival the cells in number.
        min_depth = min(cell_depth / 10, _MAX_EMPTY_DEPTH_IF_UNFILTERED)
    return float(min_depth)


def skip_empty_rows(source: Source, preparation: Preparation) -> Source:
    """Return the source without the rows that are too empty for a fitted preparation."""
    step = preparation.find_step(Proportions)
    return source.with_layout(min_depth=step.min_depth) if step else source


def _compute_variance(expected: Array) -> Array:
    return expected + expected**2 / _THETA


def _compute_residual_variances(
    rows: Any, shares: Array, depths: Array, gene_shares: Array, max_residual: float
) -> Array:
    """Return each gene's mean squared Pearson residual, without making the rows dense."""
    from scipy.sparse import csr_array

    def square_residuals(counts: Array | float, expected: Array) -> Array:
        variance = np.maximum(_compute_variance(expected), 1e-30)
        return np.minimum((counts - expected) ** 2 / variance, max_residual**2)

    # Every count is first taken for a zero, at the mean depth of the rows that are about as deep.
    variances = np.zeros(len(gene_shares))
    group_depths = np.empty(len(depths))
    for group in np.array_split(np.argsort(depths, kind="stable"), min(_N_DEPTH_GROUPS, len(depths))):
        depth = depths[group].mean()
        group_depths[group] = depth
        variances += shares[group].sum() * square_residuals(0, depth * gene_shares)
    for first in range(0, len(depths), 256):
        tile = csr_array(rows[first : first + 256]).tocoo()
        row, gene = first + tile.row, tile.col
        actual = square_residuals(tile.data, depths[row] * gene_shares[gene])
        as_zero = square_residuals(0, group_depths[row] * gene_shares[gene])
        variances += np.bincount(gene, shares[row] * (actual - as_zero), len(variances))
    return variances
