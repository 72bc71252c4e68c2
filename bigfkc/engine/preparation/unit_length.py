"""The step that keeps only each row's direction."""

from dataclasses import dataclass
from typing import Any

from bigfkc.engine.preparation.step import Step, dense
from bigfkc.numerics.distances import unit_rows
from bigfkc.values import Array


@dataclass(frozen=True)
class UnitLength(Step, name="unit-length-step"):
    def __call__(self, rows: Any) -> Array:
        return unit_rows(dense(rows))

    def undone(self, points: Array) -> Array:
        """The lengths stay lost."""
        return points
