"""The step that turns texts into vectors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bigfkc.encodings.text_model import TextModel
from bigfkc.engine.preparation.step import Step, dense
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Embed(Step, name="embed-step"):
    """It is too slow to repeat in every pass, so `engine.embedding` takes it once, ahead of the others."""

    column: str
    model: TextModel

    def __call__(self, rows: Any) -> Array:
        return np.array(dense(rows))

    def undone(self, points: Array) -> Array:
        return points
