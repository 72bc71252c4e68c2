"""The steps of a preparation, applied in turn.

MERGED engine.preparation.step: What every step of a preparation is, and the tiles that steps work on.

MERGED engine.preparation.embed: The step that turns texts into vectors.

MERGED engine.preparation.normalise: The step that takes raw counts to the logged shares of their most variable genes.

MERGED engine.preparation.encode: The step that turns a table's categories, times, heavy tails and missing values into plain numbers.

MERGED engine.preparation.scale: The step that shifts and stretches each column.

MERGED engine.preparation.project: The step that projects very wide rows on their principal axes.

MERGED engine.preparation.correct: The step that removes the differences between batches.

MERGED engine.preparation.unit_length: The step that keeps only each row's direction.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self, TypeVar

import numpy as np

from bigfkc.encodings.batches import Offsets, batch_offsets
from bigfkc.encodings.columns import is_rounding
from bigfkc.encodings.table import Encoding
from bigfkc.encodings.text_model import TextModel
from bigfkc.engine.reading import Usable
from bigfkc.errors import InputError, listing
from bigfkc.notes import Choice
from bigfkc.numerics.centring import as_float
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import unit_rows
from bigfkc.numerics.products import principal_axes
from bigfkc.storage.source import BATCH
from bigfkc.values import Array, Value

MOST_PLAIN_FEATURES = 2048  # wider rows are projected, whether they are dense or sparse
_TILE_VALUES, _SPARSE_TILE_ROWS = 2**20, 4096


class Step(Value, ABC):
    """A frozen dataclass, complete once fitted. A row's outcome does not depend on the other rows."""

    @abstractmethod
    def __call__(self, rows: Any) -> Any:
        """A new array, from a tile of dense or CSR rows. It is dense, unless a projection follows."""

    @abstractmethod
    def undone(self, points: Array) -> Array:
        """The rows that these points stand for, as nearly as the step lets them be told."""

    def width(self, n_features: int) -> int:
        """Of its outcome, for rows of so many features."""
        return n_features


def spans(rows: Any, *, made_dense: bool = False, width: int = 0) -> list[slice]:
    """Tiles of bounded size. Wide sparse rows are not made dense, unless `made_dense` says they will be."""
    stays_sparse = not (made_dense or isinstance(rows, np.ndarray)) and rows.shape[1] > MOST_PLAIN_FEATURES
    step = _SPARSE_TILE_ROWS if stays_sparse else max(1, _TILE_VALUES // max(width, rows.shape[1]))
    return [slice(first, first + step) for first in range(0, rows.shape[0], step)]


def dense(rows: Any) -> Array:
    return rows if isinstance(rows, np.ndarray) else rows.toarray()


Kind = TypeVar("Kind", bound=Step)

_LARGEST = 1e30  # of a coordinate, which must be a finite float32


@dataclass(frozen=True, eq=False)
class Preparation(Value, name="preparation-chain"):
    steps: tuple[Step, ...] = ()

    def of(self, rows: Usable) -> Array:
        """The points of a source's rows, which know their batches and the genes that they lack."""
        chain = self if rows.lacking is None else self._lacking(rows.lacking)
        return chain(rows.values, rows.given.get(BATCH), rows.levels)

    def __call__(self, rows: Any, batches: Array | None = None, levels: tuple[str, ...] = ()) -> Array:
        """Float32 points, made a tile at a time. Without any step, rows keep their own precision."""
        if not self.steps:
            return as_float(dense(rows))
        widths = list(accumulate(self.steps, lambda width, step: step.width(width), initial=rows.shape[1]))
        points = np.empty((rows.shape[0], widths[-1]), np.float32)
        for span in spans(rows, width=max(widths)):
            tile = rows[span]
            for step in self.steps:
                if batches is not None and isinstance(step, Correct):
                    tile = step.within(tile, batches[span], levels)
                else:
                    tile = step(tile)
            points[span] = np.clip(tile, -_LARGEST, _LARGEST, out=tile)
        return points

    def undone(self, points: Array) -> Array:
        """The rows, in the input's units, that these points stand for."""
        for step in reversed(self.steps):
            points = step.undone(points)
        return points

    def then(self, step: Step) -> "Preparation":
        return Preparation((*self.steps, step))

    def step(self, kind: type[Kind]) -> Kind | None:
        return next((step for step in self.steps if isinstance(step, kind)), None)

    @property
    def encoding(self) -> Encoding | None:
        return step.encoding if (step := self.step(Encode)) else None

    @property
    def components(self) -> Array | None:
        """None unless the rows are projected, so that a coordinate mixes their features."""
        return step.components if (step := self.step(Project)) else None

    @property
    def choices(self) -> tuple[Choice, ...]:
        if (normalise := self.step(Normalise)) and self.components is not None:
            reason = (
                f"the principal components of {len(normalise.genes):,} variable genes that stand above noise"
            )
            return (Choice("components", self.components.shape[1], reason),)
        return self.encoding.choices if self.encoding else ()

    @property
    def origins(self) -> Array | None:
        """The input's feature behind each coordinate ahead of any projection. None if each is its own."""
        if normalise := self.step(Normalise):
            return normalise.genes
        return self.encoding.feature_of_coordinates if self.encoding else None

    def _lacking(self, absent: Array) -> "Preparation":
        normalise, project, *others = self.steps
        assert isinstance(normalise, Normalise) and isinstance(project, Project)
        return Preparation(
            (normalise.lacking(absent), project.lacking(np.isin(normalise.genes, absent)), *others)
        )

    def summands(self, rows: Any) -> Any:
        """What is summed over each cluster, for its means in the input's units."""
        return self.encoding.summands(dense(rows)) if self.encoding else rows


@dataclass(frozen=True, eq=False)
class Embed(Step, name="embed-step"):
    """It is too slow to repeat in every pass, so `engine.embedding` takes it once, ahead of the others."""

    column: str
    model: TextModel

    def __call__(self, rows: Any) -> Array:
        return np.array(dense(rows))

    def undone(self, points: Array) -> Array:
        return points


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


@dataclass(frozen=True, eq=False)
class Encode(Step, name="encode-step"):
    encoding: Encoding

    def __call__(self, rows: Any) -> Array:
        return self.encoding(dense(rows))

    def undone(self, points: Array) -> Array:
        return self.encoding.decode(points)

    def width(self, n_features: int) -> int:
        return self.encoding.width


@dataclass(frozen=True, eq=False)
class Scale(Step, name="scale-step"):
    """points = (rows - offset) * factor"""

    offset: Array
    factor: Array

    @classmethod
    def standard(cls, rows: Any, shares: Array) -> Self:
        """To a mean of 0 and a deviation of 1, under shares that sum to 1. Rounding is not scaled up."""
        mean = _mean(rows, shares)
        tiles = spans(rows, made_dense=True)
        deviation = np.sqrt(sum(shares[span] @ (dense(rows[span]) - mean) ** 2 for span in tiles))
        for column in np.flatnonzero((deviation > 0) & (deviation < 1e-5 * np.maximum(np.abs(mean), 0.1))):
            if is_rounding(dense(rows[:, [column]]).astype(np.float64)):
                deviation[column] = max(1, abs(mean[column]))
        return cls(mean, 1 / np.where(deviation > 0, deviation, 1))

    @classmethod
    def centring(cls, rows: Any, shares: Array) -> Self:
        return cls(_mean(rows, shares), np.ones(rows.shape[1]))

    @classmethod
    def unchanged(cls, n_features: int) -> Self:
        return cls(np.zeros(n_features), np.ones(n_features))

    def __call__(self, rows: Any) -> Array:
        return (dense(rows) - self.offset) * self.factor

    def undone(self, points: Array) -> Array:
        return points / self.factor + self.offset


def _mean(rows: Any, shares: Array) -> Array:
    """The sum is taken about the first row, so a constant column has a deviation of exactly zero."""
    first = dense(rows[:1])[0].astype(np.float64)
    return first + sum(shares[span] @ (dense(rows[span]) - first) for span in spans(rows, made_dense=True))


COMPONENTS, _FEWEST_COMPONENTS = 128, 10


@dataclass(frozen=True, eq=False)
class Project(Step, name="project-step"):
    """points = scale(rows) @ components. The scaling is part of it, so that sparse rows stay sparse."""

    scale: Scale
    components: Array  # (n_features, n_components), float32

    @classmethod
    def fitted(cls, rows: Any, shares: Array, scale: Scale, most: int = COMPONENTS) -> Self:
        offset, factor = scale.offset, scale.factor[:, None]

        def covariance_times(basis: Array) -> Array:
            scaled, product = basis * factor, np.zeros_like(basis)
            shift, totals = offset @ scaled, np.zeros(basis.shape[1])
            for span in spans(rows):
                tile = rows[span].astype(np.float64)
                scores = (tile @ scaled - shift) * shares[span, None]
                product += tile.T @ scores
                totals += scores.sum(axis=0)
            product -= np.outer(offset, totals)
            return product * factor

        count, rng = min(COMPONENTS, rows.shape[0]), np.random.default_rng(0)
        axes = principal_axes(covariance_times, rows.shape[1], count, rng)
        return cls(scale, np.ascontiguousarray(axes[:, :most], np.float32))

    def above_noise(self, rows: Any, shares: Array) -> Self:
        """Without the last components, if independent features of variance 1 would give as strong ones.

        That limit is Marchenko and Pastur's. Such components only blur the rows' neighbourhoods.
        """
        variances = sum(shares[span] @ self(rows[span]) ** 2 for span in spans(rows))
        limit = (1 + np.sqrt(rows.shape[1] * (shares @ shares))) ** 2
        count = max(_FEWEST_COMPONENTS, int(np.sum(variances > limit)))
        return replace(self, components=np.ascontiguousarray(self.components[:, :count]))

    def lacking(self, absent: Array) -> Self:
        """For rows without the features that this flags: the point that best explains the others."""
        known = np.where(absent[:, None], 0, self.components).astype(np.float64)
        # A component that lies mostly in the absent features would have its noise blown up.
        scales, axes = np.linalg.eigh(known.T @ known)
        return replace(self, components=known @ (axes / np.maximum(scales, 0.25)) @ axes.T)

    def __call__(self, rows: Any) -> Array:
        matrix, shift = self._folded
        return (rows - self.scale.offset) @ matrix if isinstance(rows, np.ndarray) else rows @ matrix - shift

    def undone(self, points: Array) -> Array:
        return self.scale.undone(points @ self.components.T)

    def width(self, n_features: int) -> int:
        return self.components.shape[1]

    @cached_property
    def _folded(self) -> tuple[Array, Array]:
        matrix = self.components * self.scale.factor[:, None]
        return matrix, self.scale.offset @ matrix


@dataclass(frozen=True, eq=False)
class Correct(Step, name="correct-step"):
    column: str
    levels: tuple[str, ...] = ()  # the batches that have offsets
    offsets: Offsets | None = None

    def including(
        self, levels: tuple[str, ...], rows: Coreset, batches: Array, reference: Coreset | None, seed: int
    ) -> Self:
        """With offsets for the batches of these rows, which index `levels`. `reference` is corrected rows."""
        present, batches = np.unique(batches, return_inverse=True)
        found = batch_offsets(rows, batches, reference, np.random.default_rng(seed))
        named = tuple(levels[batch] for batch in present)
        offsets = Offsets.joined([self.offsets, found]) if self.offsets else found
        return replace(self, levels=self.levels + named, offsets=offsets)

    def doubts(self, levels: tuple[str, ...]) -> list[str]:
        """Of those among these batches that could not be matched with the others."""
        unmatched = np.flatnonzero(self.offsets.apart) if self.offsets else ()
        apart = [self.levels[batch] for batch in unmatched if self.levels[batch] in levels]
        doubt = (
            f"The rows with {self.column} = {listing(apart, 10)} resemble no other batch's, and were left "
            "apart. They may be a kind of their own, or the whole batch may be shifted."
        )
        return [doubt] if apart else []

    def __call__(self, rows: Any) -> Array:
        raise InputError(
            f"The model corrects each row for its {self.column!r}, which bare rows do not have. "
            "Label them with bigfkc.predict."
        )

    def within(self, rows: Any, batches: Array, levels: tuple[str, ...]) -> Array:
        """`batches` index `levels`. A batch that had no usable row has no offsets, and stays as it is."""
        points = np.array(dense(rows), np.float64, order="C")
        if self.offsets:
            places = np.array([self._places.get(level, -1) for level in levels])
            self.offsets.subtract_from(points, places[batches])
        return points

    @cached_property
    def _places(self) -> dict[str, int]:
        return {level: place for place, level in enumerate(self.levels)}

    def undone(self, points: Array) -> Array:
        """As the batch that the others were matched with would have them."""
        return points


@dataclass(frozen=True)
class UnitLength(Step, name="unit-length-step"):
    def __call__(self, rows: Any) -> Array:
        return unit_rows(dense(rows))

    def undone(self, points: Array) -> Array:
        """The lengths stay lost."""
        return points
