"""The label pass: a model applied to every row, block by block."""

from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.plan import tile_rows
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import BlockRange, Usable
from bigfkc.engine.scan import Scan
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import Model
from bigfkc.numerics.largest import largest
from bigfkc.storage.results.row_arrays import FILL_VALUES, RowArrays, trailing_shapes
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Labeller:
    """The part of a fitted model that the workers need."""

    preparation: Preparation
    model: Model
    n_features: int
    tile_rows: int
    top: int | None

    @classmethod
    def of(cls, fitted: Fitted, top: int | None) -> Self:
        rows = tile_rows(fitted.summary.points.shape[1], fitted.n_clusters)
        return cls(fitted.preparation, fitted.model, fitted.n_features, rows, top)

    def __call__(self, rows: Usable) -> tuple[dict[str, Array], Statistics]:
        """The block's part of each of the result's arrays, skipped rows included, and its statistics."""
        k = self.model.n_clusters
        shapes, n_rows = trailing_shapes(k, self.top), len(rows if rows.mask is None else rows.mask)
        out = {name: np.empty((len(rows), *shape), FILL_VALUES[name].dtype) for name, shape in shapes.items()}
        statistics = Statistics.empty(k, self.n_features, skipped=n_rows - len(rows))
        for span, tile in rows.tiles(self.tile_rows):
            d2, u = self.model.evaluate(self.preparation(tile.values))
            out["labels"][span] = statistics.add(tile.values, tile.numbers, tile.weights, d2, u, self.model.m)
            if self.top is None:
                out["memberships"][span] = u
            elif self.top:
                kept = largest(np.ascontiguousarray(u, np.float32), min(self.top, k))
                out["memberships"][span], out["membership_clusters"][span] = kept
        return {name: spread(array, rows.mask, FILL_VALUES[name]) for name, array in out.items()}, statistics


def spread(values: Array, mask: Array | None, fill: object) -> Array:
    """Per-row values of the usable rows, with `fill` in the places of the others."""
    if mask is None:
        return values
    full = np.full((len(mask), *values.shape[1:]), fill, values.dtype)
    full[mask] = values
    return full


@dataclass(frozen=True)
class Labelled:
    statistics: Statistics
    labelled: int = 0  # blocks
    reused: int = 0

    def merge(self, other: "Labelled") -> "Labelled":
        return Labelled(
            self.statistics.merge(other.statistics),
            self.labelled + other.labelled,
            self.reused + other.reused,
        )


def label_into(scan: Scan, labeller: Labeller, arrays: RowArrays) -> Labelled:
    """Write every block that is not already there and whole."""
    empty = Labelled(Statistics.empty(labeller.model.n_clusters, labeller.n_features))
    context = labeller, arrays
    return scan.fold(
        "labelling",
        empty,
        work=_label,
        shared=lambda _: context,
        absorb=lambda total, parts: reduce(Labelled.merge, parts, total),
        width=4
        * scan.wave_tasks(4 * (empty.statistics.feature_sums.nbytes + empty.statistics.typical_keys.nbytes)),
        resumable=False,  # each block's marker is its checkpoint
    )


def _label(context: tuple[Labeller, RowArrays], block_range: BlockRange) -> Labelled:
    labeller, arrays = context

    def block(index: int) -> Labelled:
        if statistics := arrays.verified(index):
            return Labelled(statistics, reused=1)
        values, statistics = labeller(block_range.read(index))
        arrays.write(index, values, statistics)
        return Labelled(statistics, labelled=1)

    return reduce(Labelled.merge, map(block, block_range.indices))


def all_intact(scan: Scan, arrays: RowArrays) -> bool:
    """Whether every block matches its marker. Nothing is written, and the input is not read."""
    return scan.fold(
        "verifying",
        True,
        work=_intact,
        shared=lambda _: arrays,
        absorb=lambda whole, parts: whole and all(parts),
        width=scan.wave_tasks(1),
        resumable=False,
    )


def _intact(arrays: RowArrays, block_range: BlockRange) -> bool:
    return all(arrays.verified(index) for index in block_range.indices)
