"""The steps of a preparation, applied in turn."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from bigfkc.encodings.table import Encoding
from bigfkc.engine.preparation.correct import Correct
from bigfkc.engine.preparation.encode import Encode
from bigfkc.engine.preparation.normalise import Normalise
from bigfkc.engine.preparation.project import Project
from bigfkc.engine.preparation.step import Step, dense, spans
from bigfkc.engine.reading import Usable
from bigfkc.notes import Choice
from bigfkc.numerics.centring import as_float
from bigfkc.storage.source import BATCH
from bigfkc.values import Array, Value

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
