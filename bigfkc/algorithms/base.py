"""What the built-in cores share: their settings, their kernel, and the steps from a problem to a model."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Generic, Self

import numpy as np
from pydantic import Field

from bigfkc.algorithms.loop import LoopSettings, P, Step, UpdateRule, iterate, solve
from bigfkc.errors import InputError, join_names
from bigfkc.kernels.base import Centres, Kernel, KernelSettings
from bigfkc.kernels.classic import KERNELS
from bigfkc.kernels.precomputed import Precomputed
from bigfkc.model import KernelModel, Model
from bigfkc.notes import Notes
from bigfkc.protocol import Core, Problem

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
AboveOne = Annotated[float, Field(gt=1, le=10)]
Share = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class BuiltInCore(Core):
    """A core in the catalogue. The fields after `landmarks` are set with `--param`."""

    algorithm: ClassVar[str]  # its name on the command line
    kernels: ClassVar[tuple[str, ...]] = ("rbf",)  # the kernels that it can use, the default first

    kernel: str | None = None
    m: float | None = None
    gamma: float | None = None
    landmarks: int | None = None

    def __post_init__(self) -> None:
        if self.kernel_name not in self.kernels:
            raise InputError(
                f"The {self.algorithm} algorithm cannot use the {self.kernel} kernel. "
                f"Set --kernel to one of: {join_names(self.kernels)}."
            )

    @property
    def name(self) -> str:
        return self.algorithm

    @property
    def kernel_name(self) -> str:
        return self.kernel or self.kernels[0]

    @property
    def kernel_type(self) -> type[Kernel]:
        return Precomputed if self.takes_dissimilarities else KERNELS[self.kernel_name]

    @property
    def wants_unit_rows(self) -> bool:
        return self.kernel_name == "cosine"

    @property
    def takes_dissimilarities(self) -> bool:
        return self.kernel_name == "precomputed"


@dataclass(frozen=True, eq=False)
class Solution(Generic[P]):
    """The outcome of the shared loop, from which a model is built."""

    kernel: Kernel
    rule: Any
    step: Step[P]
    notes: Notes

    def continue_with(self, rule: UpdateRule[P], max_iterations: int, tolerance: float) -> Self:
        """Iterate another rule from these memberships. The history is then that of the new objective."""
        step = iterate(rule, self.step.u, self.step.m, max_iterations, tolerance)
        return replace(self, rule=rule, step=step, notes=replace(self.notes, history=step.history))


@dataclass(frozen=True, kw_only=True)
class KernelCore(BuiltInCore, Generic[P]):
    """A core that runs an UpdateRule in the shared loop."""

    starts: Count | None = None
    max_iterations: Count = 200
    tolerance: NonNegative = 1e-4
    degree: Count = 3  # Only the polynomial kernel uses `degree` and `coef0`.
    coef0: NonNegative = 1.0

    @abstractmethod
    def build_rule(self, kernel: Any, problem: Problem, rng: np.random.Generator) -> UpdateRule[P]:
        """Return the update equations on this problem."""

    @abstractmethod
    def build_centres(self, rule: Any, step: Step[P]) -> tuple[Centres, Notes]:
        """Return the centres that new rows are compared with, and notes of whatever else was learned."""

    def build_model(self, solution: Solution[P], centres: Centres) -> KernelModel:
        """Return the model. Override this if the memberships of new rows are not those of fuzzy c-means."""
        return KernelModel(solution.kernel, centres, m=solution.step.m)

    @property
    def sample_size(self) -> int:
        return self.kernel_type.sample_size

    def kernel_settings(self, n_clusters: int) -> KernelSettings:
        return KernelSettings(n_clusters, self.gamma, self.landmarks, self.degree, self.coef0)

    def loop_settings(self, n_clusters: int) -> LoopSettings:
        n_starts = self.starts or int(np.clip(200 // n_clusters, 1, 6))
        return LoopSettings(n_starts, self.max_iterations, self.tolerance)

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        kernel = self.kernel_type.memory(n_points, n_features, self.kernel_settings(n_clusters))
        distances_and_memberships = 32 * n_points * (n_clusters + 2)
        return kernel + distances_and_memberships

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        return self.finish_fit(self.find_solution(problem, start, rng), problem, rng)

    def find_solution(self, problem: Problem, start: Model | None, rng: np.random.Generator) -> Solution[P]:
        """Fit the kernel, and run the shared loop."""
        kernel, m, kernel_notes = self.fit_kernel(problem, start, rng)
        rule = self.build_rule(kernel, problem, rng)
        step, loop_notes = solve(rule, problem, start, m, self.loop_settings(problem.n_clusters), rng)
        return Solution(kernel, rule, step, kernel_notes + loop_notes)

    def fit_kernel(
        self, problem: Problem, start: Model | None, rng: np.random.Generator
    ) -> tuple[Kernel, float | None, Notes]:
        """Return the kernel, m (None if the loop is to choose it) and notes.

        Points that are only a part of the data inherit the kernel and m from `start`.
        """
        if not problem.representative and isinstance(start, KernelModel):
            inherited = tuple(choice for choice in start.notes.choices if choice.name != "landmarks")
            return start.kernel, start.m, Notes(inherited)
        kernel, notes = self.kernel_type.fit(problem.data, self.kernel_settings(problem.n_clusters), rng)
        return kernel, self.m, notes

    def finish_fit(self, solution: Solution[P], problem: Problem, rng: np.random.Generator) -> KernelModel:
        """Turn a solution into a model. A final model keeps only the landmarks that labelling needs."""
        step = solution.step
        centres, learned = self.build_centres(solution.rule, step)
        notes = solution.notes + learned
        if problem.final:
            centres, landmark_notes = centres.reduce_landmarks(
                problem.data, step.m, self.landmarks, problem.n_rows, rng
            )
            notes += landmark_notes
        return self.build_model(solution, centres).noting(notes)
