"""The update rule of kernel FCM: each centre is a weighted mean in the kernel's space."""

from dataclasses import dataclass, replace
from typing import Self

from bigfkc.algorithms.loop import UpdateRule
from bigfkc.kernels.base import Space
from bigfkc.numerics.memberships import masses
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class KernelMeans(UpdateRule[Array]):
    space: Space
    weights: Array

    def prototypes(self, u: Array, m: float, previous: Array | None) -> Array:
        return self.space.centres(masses(u, self.weights, m))

    def sq_distances(self, prototypes: Array) -> Array:
        return self.space.sq_distances(prototypes)

    def to_points(self, indices: Array) -> Array:
        return self.space.to_points(indices)

    def subset(self, indices: Array, weights: Array) -> Self | None:
        if not self.space.portable_centres:
            return None
        return replace(self, space=self.space.subset(indices), weights=weights)
