"""The step that projects very wide rows on their principal axes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bigfkc.engine.preparation.scale import Scale
from bigfkc.engine.preparation.step import Step, spans
from bigfkc.numerics.principal_axes import principal_axes
from bigfkc.values import Array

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
