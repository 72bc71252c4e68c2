"""The step that removes the differences between batches."""

from dataclasses import dataclass, replace
from functools import cached_property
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
