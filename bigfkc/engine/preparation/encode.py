"""The step that turns a table's categories, times, heavy tails and missing values into plain numbers."""

from dataclasses import dataclass
from typing import Any

from bigfkc.encodings.table import Encoding
from bigfkc.engine.preparation.step import Step, dense
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Encode(Step, name="encode-step"):
    encoding: Encoding

    def __call__(self, rows: Any) -> Array:
        return self.encoding(dense(rows))

    def undone(self, points: Array) -> Array:
        return self.encoding.decode(points)

    def width(self, n_features: int) -> int:
        return self.encoding.width
