"""The step that removes the differences between batches."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bigfkc.encodings.batches import Offsets, batch_offsets
from bigfkc.engine.preparation.step import Step, dense
from bigfkc.errors import InputError, listing
from bigfkc.numerics.coreset import Coreset
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Correct(Step, name="correct-step"):
    column: str
    levels: tuple[str, ...] = ()  # the batches that have offsets
    offsets: tuple[Offsets, ...] = ()

    def including(
        self, levels: tuple[str, ...], rows: Coreset, batches: Array, reference: Coreset | None, seed: int
    ) -> Self:
        """With offsets for the batches of these rows, which index `levels`. `reference` is corrected rows."""
        present, batches = np.unique(batches, return_inverse=True)
        found = batch_offsets(rows, batches, reference, np.random.default_rng(seed))
        named = tuple(levels[batch] for batch in present)
        return replace(self, levels=self.levels + named, offsets=self.offsets + tuple(found))

    def doubts(self, levels: tuple[str, ...]) -> list[str]:
        """Of those among these batches that could not be matched with the others."""
        asked = set(levels)
        apart = [
            name for name, own in zip(self.levels, self.offsets, strict=True) if own.apart and name in asked
        ]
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
        points, offsets = dense(rows).astype(np.float64), dict(zip(self.levels, self.offsets, strict=True))
        for batch in np.unique(batches):
            if own := offsets.get(levels[batch]):
                points[batches == batch] -= own(points[batches == batch])
        return points

    def undone(self, points: Array) -> Array:
        """As the batch that the others were matched with would have them."""
        return points
