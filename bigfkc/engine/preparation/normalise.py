"""The step that takes raw counts to the logged shares of their most variable genes."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.engine.preparation.step import Step, spans
from bigfkc.errors import InputError
from bigfkc.values import Array

TOTAL, VARIABLE_GENES, COUNT_COMPONENTS = 10_000, 2000, 50
_BINS, _FEWEST_ROWS, _MOST_DEVIATIONS = 20, 3, 10


@dataclass(frozen=True, eq=False)
class Normalise(Step, name="normalise-step"):
    """min(log(1 + total * counts / their sum), ceilings) of the chosen genes, as CSR rows."""

    genes: Array  # ascending
    ceilings: Array  # of each chosen gene, so that a few rows cannot take a component for themselves
    shares: Array  # of every gene in a row's sum, on average
    usual_sum: float
    total: float = TOTAL

    @classmethod
    def fitted(cls, rows: Any, shares: Array) -> Self:
        """The genes of highest dispersion among those of a like mean (Satija et al., 2015)."""
        moments, seen, sums = np.zeros((4, rows.shape[1])), np.zeros(rows.shape[1], int), []
        for span in spans(rows):
            tile = scaled_counts(rows[span])
            logged = tile.log1p()
            moments += [shares[span] @ part for part in (tile, tile * tile, logged, logged * logged)]
            seen += np.bincount(tile.indices[tile.data > 0], minlength=len(seen))
            sums.append(rows[span].sum(axis=1, dtype=np.float64))
        if not len(genes := np.flatnonzero(seen >= min(_FEWEST_ROWS, max(seen.max(), 1)))):
            raise InputError("Every count is zero, so there is nothing to cluster. Check --array.")
        mean, square = moments[:2, genes]
        genes = np.sort(
            genes[np.argsort(-_dispersions(mean, square - mean**2), kind="stable")[:VARIABLE_GENES]]
        )
        mean, square = moments[2:, genes]
        ceilings = mean + _MOST_DEVIATIONS * np.sqrt(np.maximum(square - mean**2, 0))
        return cls(genes, ceilings, moments[0] / moments[0].sum(), float(shares @ np.concatenate(sums)))

    def lacking(self, absent: Array) -> Self:
        """For rows without these genes, whose sums fall short by those genes' share."""
        return replace(self, total=self.total * (1 - self.shares[absent].sum()))

    def __call__(self, rows: Any) -> Any:
        chosen = scaled_counts(rows, self.total)[:, self.genes]
        chosen.data = np.minimum(np.log1p(chosen.data), self.ceilings[chosen.indices])
        return chosen

    def undone(self, points: Array) -> Array:
        """Counts at the usual depth. A gene that was not chosen gets its mean."""
        rows = np.tile(self.shares * self.usual_sum, (len(points), 1))
        rows[:, self.genes] = np.expm1(points.clip(0, self.ceilings)) * (self.usual_sum / TOTAL)
        return rows

    def width(self, n_features: int) -> int:
        return len(self.genes)


def scaled_counts(rows: Any, total: float = TOTAL) -> Any:
    """Dense or CSR counts as new CSR rows of float64 that each have this sum, unless they are all zero."""
    from scipy.sparse import csr_array

    counts = csr_array(rows)
    if (least := counts.data.min(initial=0)) < 0:
        raise InputError(
            f"The rows are taken as counts, but one holds {least:g}. Give raw counts, which --array may "
            "find in a layer, or cluster these values with another --scale."
        )
    counts = csr_array((counts.data.astype(np.float64), counts.indices, counts.indptr), shape=counts.shape)
    sums = counts.sum(axis=1)
    counts.data *= np.repeat(total / np.where(sums > 0, sums, 1), np.diff(counts.indptr))
    return counts


def _dispersions(mean: Array, variance: Array) -> Array:
    """The logarithm of variance over mean, standardised within bins of the mean."""
    dispersion, level = np.log(np.maximum(variance, 1e-12) / mean), np.log1p(mean)
    bins = np.digitize(level, np.linspace(level.min(), level.max(), _BINS + 1)[1:-1])
    sizes = np.bincount(bins)[bins]
    gaps = dispersion - np.bincount(bins, dispersion)[bins] / sizes
    spreads = np.sqrt(np.bincount(bins, gaps**2)[bins] / np.maximum(sizes - 1, 1))
    return np.divide(gaps, spreads, out=np.ones_like(gaps), where=spreads > 0)  # a gene alone in its bin
