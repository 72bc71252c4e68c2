"""A preparation is the stored chain of steps that turns rows into points.

A chain has only the steps that its plan needs, in the order that they have here: embed texts, normalise
counts or encode a table, scale or project, correct for batches, and give unit length.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, compress
from typing import Any, Self, TypeVar

import numpy as np

from bigfkc.encodings.batches import Offsets
from bigfkc.encodings.columns import is_rounding_noise
from bigfkc.encodings.table import Encoding
from bigfkc.encodings.text_model import TextModel
from bigfkc.engine.reading import UsableRows
from bigfkc.errors import InputError, join_names
from bigfkc.notes import Choice
from bigfkc.numerics.centring import as_float
from bigfkc.numerics.distances import normalise_rows
from bigfkc.numerics.products import principal_axes
from bigfkc.storage.source import BATCH, Batches
from bigfkc.values import Array, Value

MAX_PLAIN_FEATURES = 2048  # Wider rows are projected, whether they are dense or sparse.
N_COMPONENTS = 128
_MIN_COMPONENTS = 10
_TILE_VALUES = 2**20
_SPARSE_TILE_ROWS = 4096
_MAX_COORDINATE = 1e30  # so that it is a finite float32

N_VARIABLE_GENES = 2000
N_COUNT_COMPONENTS = 50
_TARGET_SUM = 10_000  # of a row's counts

_StepT = TypeVar("_StepT", bound="Step")


class Step(Value, ABC):
    """A frozen dataclass, complete once fitted. A row's outcome does not depend on the other rows."""

    @abstractmethod
    def __call__(self, rows: Any) -> Any:
        """Turn a tile of dense or CSR rows into a new array. It is dense unless a projection follows."""

    @abstractmethod
    def inverse_transform(self, points: Array) -> Array:
        """Return the rows that these points stand for, as nearly as the step can be inverted."""

    def width(self, n_features: int) -> int:
        """Return the number of columns that the step makes of so many features."""
        return n_features


@dataclass(frozen=True, eq=False)
class Preparation(Value, name="preparation-chain"):
    steps: tuple[Step, ...] = ()

    def transform_rows(self, rows: UsableRows) -> Array:
        """Return the points of a source's rows, allowing for their batches and any genes that they lack."""
        chain = self if rows.lacking is None else self._adapt_to_absent(rows.lacking)
        return chain(rows.values, rows.given.get(BATCH), rows.levels)

    def __call__(self, rows: Any, batches: Array | None = None, levels: tuple[str, ...] = ()) -> Array:
        """Return float32 points, made a tile at a time. Without any step, rows keep their own precision."""
        if not self.steps:
            return as_float(to_dense(rows))
        widths = list(accumulate(self.steps, lambda width, step: step.width(width), initial=rows.shape[1]))
        points = np.empty((rows.shape[0], widths[-1]), np.float32)
        for span in split_into_tiles(rows, width=max(widths)):
            tile = rows[span]
            for step in self.steps:
                if batches is not None and isinstance(step, Correct):
                    tile = step.subtract_offsets(tile, batches[span], levels)
                else:
                    tile = step(tile)
            points[span] = np.clip(tile, -_MAX_COORDINATE, _MAX_COORDINATE, out=tile)
        return points

    def inverse_transform(self, points: Array) -> Array:
        """Return the rows, in the input's units, that these points stand for."""
        for step in reversed(self.steps):
            points = step.inverse_transform(points)
        return points

    def summands(self, rows: Any) -> Any:
        """Return what is summed over each cluster, to give its means in the input's units."""
        return self.encoding.compute_summands(to_dense(rows)) if self.encoding else rows

    def with_step(self, step: Step) -> "Preparation":
        return Preparation((*self.steps, step))

    def find_step(self, kind: type[_StepT]) -> _StepT | None:
        """Return the first step of this type, or None."""
        return next((step for step in self.steps if isinstance(step, kind)), None)

    @property
    def encoding(self) -> Encoding | None:
        encode = self.find_step(Encode)
        return encode.encoding if encode else None

    @property
    def components(self) -> Array | None:
        """The axes of the projection, if there is one. Each coordinate then mixes the rows' features."""
        project = self.find_step(Project)
        return project.components if project else None

    @property
    def choices(self) -> tuple[Choice, ...]:
        normalise = self.find_step(Normalise)
        if normalise and self.components is not None:
            n_genes = len(normalise.genes)
            reason = f"the principal components of {n_genes:,} variable genes that stand above noise"
            return (Choice("components", self.components.shape[1], reason),)
        return self.encoding.choices if self.encoding else ()

    @property
    def origins(self) -> Array | None:
        """The input's feature behind each coordinate before any projection, or None if they are the same."""
        if normalise := self.find_step(Normalise):
            return normalise.genes
        return self.encoding.coordinate_features if self.encoding else None

    def _adapt_to_absent(self, absent_genes: Array) -> "Preparation":
        normalise, project, *others = self.steps
        assert isinstance(normalise, Normalise) and isinstance(project, Project)
        project = project.adapt_to_absent(np.isin(normalise.genes, absent_genes))
        return Preparation((normalise.adapt_to_absent(absent_genes), project, *others))


@dataclass(frozen=True, eq=False)
class Embed(Step, name="embed-step"):
    """Record how texts become vectors. That is too slow to repeat, so `engine.embedding` does it once."""

    column: str
    model: TextModel

    def __call__(self, rows: Any) -> Array:
        return np.array(to_dense(rows))

    def inverse_transform(self, points: Array) -> Array:
        return points


@dataclass(frozen=True, eq=False)
class Normalise(Step, name="normalise-step"):
    """Turn raw counts into CSR rows of the chosen genes: min(log(1 + total * counts / sum), ceilings).

    Only stored models have this very step. New ones get its subclass, `counts.Proportions`.
    """

    genes: Array  # the most variable ones, ascending
    ceilings: Array  # of each chosen gene, so that a few rows cannot take a component for themselves
    shares: Array  # of every gene in a row's sum, on average
    usual_sum: float  # the mean of the rows' sums
    total: float = _TARGET_SUM

    def adapt_to_absent(self, absent_genes: Array) -> Self:
        """Return the step for rows without these genes, whose sums fall short by those genes' share."""
        return replace(self, total=self.total * (1 - self.shares[absent_genes].sum()))

    def __call__(self, rows: Any) -> Any:
        chosen = scale_counts(rows, self.total)[:, self.genes]
        chosen.data = np.minimum(np.log1p(chosen.data), self.ceilings[chosen.indices])
        return chosen

    def inverse_transform(self, points: Array) -> Array:
        """Return counts at the usual depth. A gene that was not chosen gets its mean."""
        rows = np.tile(self.shares * self.usual_sum, (len(points), 1))
        rows[:, self.genes] = np.expm1(points.clip(0, self.ceilings)) * (self.usual_sum / _TARGET_SUM)
        return rows

    def width(self, n_features: int) -> int:
        return len(self.genes)


@dataclass(frozen=True, eq=False)
class Encode(Step, name="encode-step"):
    """Turn a table's categories, times, heavy tails and missing values into plain numbers."""

    encoding: Encoding

    def __call__(self, rows: Any) -> Array:
        return self.encoding(to_dense(rows))

    def inverse_transform(self, points: Array) -> Array:
        return self.encoding.decode(points)

    def width(self, n_features: int) -> int:
        return self.encoding.width


@dataclass(frozen=True, eq=False)
class Scale(Step, name="scale-step"):
    """Shift and stretch each column: points = (rows - offset) * factor."""

    offset: Array
    factor: Array

    @classmethod
    def fit_standard(cls, rows: Any, shares: Array) -> Self:
        """Scale to a mean of 0 and a standard deviation of 1. `shares` are row weights that sum to 1."""
        mean = _compute_mean(rows, shares)
        tiles = split_into_tiles(rows, made_dense=True)
        deviation = np.sqrt(sum(shares[span] @ (to_dense(rows[span]) - mean) ** 2 for span in tiles))
        # A column that only varies by rounding must not be scaled up.
        is_nearly_constant = (deviation > 0) & (deviation < 1e-5 * np.maximum(np.abs(mean), 0.1))
        for column in np.flatnonzero(is_nearly_constant):
            if is_rounding_noise(to_dense(rows[:, [column]]).astype(np.float64)):
                deviation[column] = max(1, abs(mean[column]))
        return cls(mean, 1 / np.where(deviation > 0, deviation, 1))

    @classmethod
    def fit_centring(cls, rows: Any, shares: Array) -> Self:
        return cls(_compute_mean(rows, shares), np.ones(rows.shape[1]))

    @classmethod
    def make_identity(cls, n_features: int) -> Self:
        return cls(np.zeros(n_features), np.ones(n_features))

    def __call__(self, rows: Any) -> Array:
        return (to_dense(rows) - self.offset) * self.factor

    def inverse_transform(self, points: Array) -> Array:
        return points / self.factor + self.offset


@dataclass(frozen=True, eq=False)
class Project(Step, name="project-step"):
    """Project wide rows on their principal axes: points = scale(rows) @ components."""

    scale: Scale  # It is a part of this step, so that sparse rows stay sparse.
    components: Array  # (n_features, n_components), float32

    @classmethod
    def fit(cls, rows: Any, shares: Array, scale: Scale, max_components: int = N_COMPONENTS) -> Self:
        offset, factor = scale.offset, scale.factor[:, None]

        def multiply_by_covariance(basis: Array) -> Array:
            scaled = basis * factor
            shift = offset @ scaled
            product = np.zeros_like(basis)
            totals = np.zeros(basis.shape[1])
            for span in split_into_tiles(rows):
                tile = rows[span].astype(np.float64)
                scores = (tile @ scaled - shift) * shares[span, None]
                product += tile.T @ scores
                totals += scores.sum(axis=0)
            product -= np.outer(offset, totals)
            return product * factor

        n_axes = min(N_COMPONENTS, rows.shape[0])
        axes = principal_axes(multiply_by_covariance, rows.shape[1], n_axes, np.random.default_rng(0))
        return cls(scale, np.ascontiguousarray(axes[:, :max_components], np.float32))

    def drop_noise_components(self, rows: Any, shares: Array) -> Self:
        """Drop the last components, if independent features of variance 1 would give as strong ones.

        That limit is Marchenko and Pastur's. Such components only blur the rows' neighbourhoods.
        """
        variances = sum(shares[span] @ self(rows[span]) ** 2 for span in split_into_tiles(rows))
        limit = (1 + np.sqrt(rows.shape[1] * (shares @ shares))) ** 2
        count = max(_MIN_COMPONENTS, int(np.sum(variances > limit)))
        return replace(self, components=np.ascontiguousarray(self.components[:, :count]))

    def adapt_to_absent(self, is_absent: Array) -> Self:
        """Return the step for rows without these features. It gives the point that best explains the rest."""
        present = np.where(is_absent[:, None], 0, self.components).astype(np.float64)
        scales, axes = np.linalg.eigh(present.T @ present)
        # Without the floor, a component that lies mostly in the absent features would amplify its noise.
        return replace(self, components=present @ (axes / np.maximum(scales, 0.25)) @ axes.T)

    def __call__(self, rows: Any) -> Array:
        matrix, shift = self._matrix_and_shift
        return (rows - self.scale.offset) @ matrix if isinstance(rows, np.ndarray) else rows @ matrix - shift

    def inverse_transform(self, points: Array) -> Array:
        return self.scale.inverse_transform(points @ self.components.T)

    def width(self, n_features: int) -> int:
        return self.components.shape[1]

    @cached_property
    def _matrix_and_shift(self) -> tuple[Array, Array]:
        matrix = self.components * self.scale.factor[:, None]
        return matrix, self.scale.offset @ matrix


@dataclass(frozen=True, eq=False)
class Correct(Step, name="correct-step"):
    """Remove the differences between batches."""

    column: str
    levels: tuple[str, ...] = ()  # the batches that have offsets
    offsets: Offsets | None = None
    # The number of rows behind each batch's offsets, if they are so few that more rows should revise them.
    provisional: dict[str, int] = field(default_factory=dict)

    def flag_batches_to_estimate(
        self, levels: tuple[str, ...], sizes: Array, *, are_unseen: bool = False
    ) -> Array:
        """Flag the batches that have no offsets, and the provisional ones that bring further rows.

        Unless the rows `are_unseen`, they may be the very ones that the offsets came from.
        """
        is_settled = np.isin(levels, self.levels) & ~np.isin(levels, list(self.provisional))
        n_known = np.array([0 if are_unseen else self.provisional.get(level, 0) for level in levels])
        return np.asarray(~is_settled & (sizes > n_known))

    def recall_rows(self, level: str) -> Array:
        """Return uncorrected points that stand for the earlier rows of a provisional batch."""
        assert self.offsets is not None
        return self.offsets.recall_rows(self._level_positions[level], self.provisional[level])

    def with_batches_of(self, other: Self) -> Self:
        """Add the other step's batches, which replace any of the same names."""
        if not (self.offsets and other.offsets):
            return other if other.offsets else self
        is_kept = ~np.isin(self.levels, other.levels)
        provisional = {level: n for level, n in self.provisional.items() if level not in other.levels}
        return replace(
            self,
            levels=(*compress(self.levels, is_kept), *other.levels),
            offsets=Offsets.concatenate([self.offsets.take(is_kept), other.offsets]),
            provisional=provisional | other.provisional,
        )

    def list_warnings(self, batches: Batches) -> list[str]:
        """Return a warning if any of these batches has rows, and could not be matched with the others."""
        present = set(compress(batches.levels, batches.sizes))
        unmatched = compress(self.levels, self.offsets.apart) if self.offsets else ()
        names = [level for level in unmatched if level in present]
        warning = (
            f"The rows with {self.column} = {join_names(names, 10)} resemble no other batch's, and were left "
            "apart. They may be a kind of their own, or the whole batch may be shifted."
        )
        return [warning] if names else []

    def __call__(self, rows: Any) -> Array:
        raise InputError(
            f"The model corrects each row for its {self.column!r}, which bare rows do not have. "
            "Label them with bigfkc.predict."
        )

    def subtract_offsets(self, rows: Any, batches: Array, levels: tuple[str, ...]) -> Array:
        """Correct rows whose `batches` index `levels`. A batch that had no usable row stays as it is."""
        points = np.array(to_dense(rows), np.float64, order="C")
        if self.offsets:
            positions = np.array([self._level_positions.get(level, -1) for level in levels])
            self.offsets.subtract_from(points, positions[batches])
        return points

    def inverse_transform(self, points: Array) -> Array:
        """Return the rows as they would be in the batch that the others were matched with."""
        return points

    @cached_property
    def _level_positions(self) -> dict[str, int]:
        return {level: position for position, level in enumerate(self.levels)}


@dataclass(frozen=True)
class UnitLength(Step, name="unit-length-step"):
    """Keep only each row's direction. Its length cannot be recovered."""

    def __call__(self, rows: Any) -> Array:
        return normalise_rows(to_dense(rows))

    def inverse_transform(self, points: Array) -> Array:
        return points


def split_into_tiles(rows: Any, *, made_dense: bool = False, width: int = 0) -> list[slice]:
    """Return the slices of tiles of bounded size. Wide sparse rows count as sparse, unless `made_dense`."""
    stays_sparse = not (made_dense or isinstance(rows, np.ndarray)) and rows.shape[1] > MAX_PLAIN_FEATURES
    step = _SPARSE_TILE_ROWS if stays_sparse else max(1, _TILE_VALUES // max(width, rows.shape[1]))
    return [slice(first, first + step) for first in range(0, rows.shape[0], step)]


def to_dense(rows: Any) -> Array:
    return rows if isinstance(rows, np.ndarray) else rows.toarray()


def scale_counts(rows: Any, total: float = _TARGET_SUM) -> Any:
    """Return dense or CSR counts as new CSR rows of float64 that each sum to `total`, or are all zero."""
    from scipy.sparse import csr_array

    counts = csr_array(rows)
    smallest = counts.data.min(initial=0)
    if smallest < 0:
        raise InputError(
            f"The rows are taken as counts, but one holds {smallest:g}. Give raw counts, which --array may "
            "find in a layer, or cluster these values with another --scale."
        )
    counts = csr_array((counts.data.astype(np.float64), counts.indices, counts.indptr), shape=counts.shape)
    sums = counts.sum(axis=1)
    counts.data *= np.repeat(total / np.where(sums > 0, sums, 1), np.diff(counts.indptr))
    return counts


def _compute_mean(rows: Any, shares: Array) -> Array:
    """Return the mean, summed about the first row so that a constant column has a deviation of exactly 0."""
    first = to_dense(rows[:1])[0].astype(np.float64)
    return first + sum(
        shares[span] @ (to_dense(rows[span]) - first) for span in split_into_tiles(rows, made_dense=True)
    )
