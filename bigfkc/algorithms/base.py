"""What the built-in cores share: their settings, their kernel, and the way from a problem to a model."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Generic, Self

import numpy as np
from pydantic import Field

from bigfkc.algorithms.loop import P, Restarts, Step, UpdateRule, iterate, solve
from bigfkc.errors import InputError, listing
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
class BuiltIn(Core):
    """A core of the catalogue. Fields after `landmarks` are set with `--param`."""

    algorithm: ClassVar[str]  # its name on the command line
    kernels: ClassVar[tuple[str, ...]] = ("rbf",)  # those it can use, the default first

    kernel: str | None = None
    m: float | None = None
    gamma: float | None = None
    landmarks: int | None = None

    def __post_init__(self) -> None:
        if self.kernel_name not in self.kernels:
            raise InputError(
                f"The {self.algorithm} algorithm cannot use the {self.kernel} kernel. "
                f"Set --kernel to one of: {listing(self.kernels)}."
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
    kernel: Kernel
    rule: Any
    step: Step[P]
    notes: Notes

    def continued(self, rule: UpdateRule[P], most: int, tolerance: float) -> Self:
        """Iterate other equations from these memberships. The history is then that of their objective."""
        step = iterate(rule, self.step.u, self.step.m, most, tolerance)
        return replace(self, rule=rule, step=step, notes=replace(self.notes, history=step.history))


@dataclass(frozen=True, kw_only=True)
class KernelCore(BuiltIn, Generic[P]):
    """A core that runs an UpdateRule in the shared loop."""

    starts: Count | None = None
    max_iterations: Count = 200
    tolerance: NonNegative = 1e-4
    degree: Count = 3  # of the polynomial kernel
    coef0: NonNegative = 1.0

    @abstractmethod
    def rule(self, kernel: Any, problem: Problem, rng: np.random.Generator) -> UpdateRule[P]:
        """The update equations on this problem."""

    @abstractmethod
    def centres(self, rule: Any, step: Step[P]) -> tuple[Centres, Notes]:
        """The solution's centres for new rows, and what else was learned."""

    def model(self, solution: Solution[P], centres: Centres) -> KernelModel:
        """Override it if new rows get other memberships than those of fuzzy c-means."""
        return KernelModel(solution.kernel, centres, m=solution.step.m)

    @property
    def sample_size(self) -> int:
        return self.kernel_type.sample_size

    def request(self, n_clusters: int) -> KernelSettings:
        return KernelSettings(n_clusters, self.gamma, self.landmarks, self.degree, self.coef0)

    def restarts(self, n_clusters: int) -> Restarts:
        starts = self.starts or int(np.clip(200 // n_clusters, 1, 6))
        return Restarts(starts, self.max_iterations, self.tolerance)

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        kernel = self.kernel_type.memory(n_points, n_features, self.request(n_clusters))
        return kernel + 8 * 4 * n_points * (n_clusters + 2)

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        return self.finished(self.solved(problem, start, rng), problem, rng)

    def solved(self, problem: Problem, start: Model | None, rng: np.random.Generator) -> Solution[P]:
        kernel, m, notes = self.settings(problem, start, rng)
        rule = self.rule(kernel, problem, rng)
        step, solving = solve(rule, problem, start, m, self.restarts(problem.n_clusters), rng)
        return Solution(kernel, rule, step, notes + solving)

    def finished(self, solution: Solution[P], problem: Problem, rng: np.random.Generator) -> KernelModel:
        step = solution.step
        centres, learned = self.centres(solution.rule, step)
        notes = solution.notes + learned
        if problem.final:
            centres, sizing = centres.for_labelling(problem.data, step.m, self.landmarks, problem.n_rows, rng)
            notes += sizing
        return self.model(solution, centres).noting(notes)

    def settings(
        self, problem: Problem, start: Model | None, rng: np.random.Generator
    ) -> tuple[Kernel, float | None, Notes]:
        """The kernel, and m unless the loop is to choose it."""
        if not problem.representative and isinstance(start, KernelModel):
            inherited = tuple(choice for choice in start.notes.choices if choice.name != "landmarks")
            return start.kernel, start.m, Notes(inherited)
        kernel, notes = self.kernel_type.fit(problem.data, self.request(problem.n_clusters), rng)
        return kernel, self.m, notes
