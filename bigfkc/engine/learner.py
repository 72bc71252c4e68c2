"""The one place where strategies call the core.

MERGED engine.stages: Progress, checkpoints, threads and stop checks, as a core sees them.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bigfkc.engine.scan import Scan, keyed_rng
from bigfkc.errors import TooFewRowsError
from bigfkc.model import Model
from bigfkc.notes import Notes
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import distinct, priority_sample
from bigfkc.numerics.memberships import collapse
from bigfkc.protocol import Core, Hints, Problem
from bigfkc.runtime.executor import check_stopped
from bigfkc.stages import R, S, Stages, T
from bigfkc.values import Array

MOST_MEMBERSHIPS = 2**22  # points × clusters in a default sample, for a core that holds them all
POINTS_PER_CLUSTER = 10
_WORKING_CLUSTERS, _MOST_EXPLORED = 16, 1000
_INSPECTED_POINTS = 4096
_MOST_MERGED_VALUES = 2**16
_EMBEDDED_AXES, _EMBEDDING_ANCHORS = 32, 500


@dataclass(frozen=True, eq=False)
class Learner:
    """Small, and sent to the workers."""

    core: Core
    n_clusters: tuple[int, int]  # the fewest and the most
    seed: int
    n_rows: int  # that the model will label
    hints: Hints = field(default_factory=Hints)  # they index `pinned`
    pinned: Coreset | None = None  # the hinted rows, which lead every problem
    min_cluster_size: float | None = None
    chooser: Core | None = None  # it counts the clusters in a range, for a core that cannot
    has_categories: bool = False  # so that rows are expected to repeat

    @property
    def working_clusters(self) -> int:
        """For the fits on the way, which only guide how points are condensed."""
        fewest, most = self.n_clusters
        return min(most, max(fewest, _WORKING_CLUSTERS))

    def up_to(self, most: int) -> "Learner":
        return replace(self, n_clusters=(self.n_clusters[0], most))

    def memory(self, n_points: int, n_features: int) -> int:
        """Peak bytes of the final fit, whatever number of clusters is chosen."""
        fewest, most = self.n_clusters[0], min(self.n_clusters[1], n_points)
        if fewest >= most or self.chooser is None:
            return self.core.memory(n_points, n_features, most)
        if self.core.takes_dissimilarities:
            counting = (
                self.chooser.memory(n_points, _EMBEDDED_AXES, most) + 24 * _EMBEDDING_ANCHORS * n_points
            )
            return max(counting, self.core.memory(n_points, n_features, most))
        # The worst is at the most clusters that all the points afford, or at the most of all.
        counts = int(np.clip(MOST_MEMBERSHIPS // n_points, fewest, most)), most
        fits = [self.core.memory(min(n_points, affordable_points(k)), n_features, k) for k in counts]
        return max(*fits, self.chooser.memory(n_points, n_features, most))

    def task_memory(self, n_points: int, n_features: int) -> int:
        return max(core.task_memory(n_points, n_features) for core in (self.core, self.chooser) if core)

    def step(
        self,
        data: Coreset,
        start: Model | None,
        *position: int,
        representative: bool = True,
        stages: Stages | None = None,
    ) -> Model | None:
        """A quick fit on the way; None if the points are too few for it."""
        data, k = self._with_pinned(data), self.working_clusters
        if _distinct_up_to(data, k) < k:
            return None
        problem = self._problem(
            data, k, final=False, representative=representative, stages=stages or InTask()
        )
        return self.core.fit(problem, start=start, rng=keyed_rng(self.seed, "step", *position))

    def final(
        self,
        scan: Scan,
        data: Coreset,
        start: Model | None = None,
        *,
        representative: bool = True,
        loyalty: float = 0.0,
        initial: Callable[[Array], Array] | None = None,
        name: str = "fit",
    ) -> Model:
        """The model that will label the rows, with its warnings. `name` is that of its checkpoints."""
        given, notes = data, Notes()
        if len(data) * data.points.shape[1] <= _MOST_MERGED_VALUES and not self.core.takes_dissimilarities:
            data = data.merged()  # so that on small data a weight equals repeats to the last digit
        fewest, most = self._range(self._with_pinned(data))
        if fewest < most and self.chooser:
            fewest, notes = self.counted(scan, data)
            most, data = fewest, self._affordable(data, fewest)
        problem = self._problem(
            self._with_pinned(data),
            fewest,
            cluster_range=(fewest, most) if fewest < most else None,
            min_cluster_size=self.min_cluster_size,
            representative=representative,
            loyalty=loyalty,
            initial=initial,
            stages=OnDriver(scan, name),
        )
        scan.progress.begin("fitting", 1)
        model = self.core.fit(problem, start=start, rng=keyed_rng(self.seed, "final"))
        scan.progress.advance(1)
        return model.noting(
            notes + Notes(warnings=_doubts(model, self._with_pinned(given), self.has_categories))
        )

    def explore(self, scan: Scan, data: Coreset) -> Model:
        """Whatever clusters these points show, without the hints. The core must be one that chooses."""
        problem = self._problem(
            data,
            1,
            hints=Hints(),
            cluster_range=(1, _distinct_up_to(data, _MOST_EXPLORED)),
            min_cluster_size=self.min_cluster_size,
            stages=OnDriver(scan),
        )
        return self.core.fit(problem, start=None, rng=keyed_rng(self.seed, "explore"))

    def counted(self, scan: Scan, data: Coreset) -> tuple[int, Notes]:
        """How many clusters these points hold, and what the core that chose has to say of it."""

        def count() -> tuple[int, Notes]:
            points = self._with_pinned(data)
            if self.core.takes_dissimilarities:
                points = replace(points, points=_embedded(points.points))
            fewest, most = self._range(points)
            if fewest == most:
                return fewest, Notes()
            problem = self._problem(
                points,
                fewest,
                hints=Hints(),
                n_rows=0,
                cluster_range=(fewest, most),
                min_cluster_size=self.min_cluster_size,
                stages=OnDriver(scan, "count"),
            )
            model = (self.chooser or self.core).fit(problem, start=None, rng=keyed_rng(self.seed, "final"))
            notes = model.notes
            choices = tuple(c for c in notes.choices if c.name in ("n_clusters", "min_cluster_size"))
            sweep = {name: notes.learned[name] for name in notes.learned.keys() & {"sweep"}}
            return model.n_clusters, Notes(choices, notes.warnings, learned=sweep)

        scan.progress.begin("counting clusters", 1)
        return scan.once("number of clusters", count)

    def _range(self, data: Coreset) -> tuple[int, int]:
        fewest, most = self.n_clusters
        if (found := _distinct_up_to(data, most)) < fewest:
            raise TooFewRowsError(
                f"Only {found} distinct usable rows were found, too few for {fewest} clusters. Lower -k; if "
                "the other values are rare, use --strategy sp, which sees every row."
            )
        return fewest, found

    def _affordable(self, data: Coreset, k: int) -> Coreset:
        """The sample was sized before k was known, so many clusters must make do with a part of it."""
        size = affordable_points(k)
        if len(data) <= size or self.core.takes_dissimilarities:
            return data
        indices, factors = priority_sample(data.weights, size, keyed_rng(self.seed, "affordable"))
        return data[indices].reweighted(factors)

    def _with_pinned(self, data: Coreset) -> Coreset:
        return data if self.pinned is None else Coreset.joined([self.pinned, data])

    def _problem(self, data: Coreset, n_clusters: int, **more: Any) -> Problem:
        scatter = data.scatter if data.scatter.any() else None
        fields = {"hints": self.hints, "n_rows": self.n_rows, "scatter": scatter, **more}
        return Problem(points=data.points, weights=data.weights, n_clusters=n_clusters, **fields)


def affordable_points(n_clusters: int) -> int:
    return max(MOST_MEMBERSHIPS // n_clusters, POINTS_PER_CLUSTER * n_clusters)


def _embedded(dissimilarities: Array) -> Array:
    """Coordinates with about these distances, by classical scaling on some of the points."""
    anchors = np.arange(0, len(dissimilarities), 1 + len(dissimilarities) // _EMBEDDING_ANCHORS)
    d2 = (dissimilarities[:, anchors] / np.float64(dissimilarities.max() or 1)) ** 2
    d2 -= d2[anchors].mean(axis=0)
    products = -0.5 * (d2 - d2.mean(axis=1, keepdims=True))
    values, vectors = np.linalg.eigh(products[anchors])
    kept = np.flatnonzero(values > 1e-9 * values[-1])[-_EMBEDDED_AXES:]
    points = products @ (vectors[:, kept] / np.sqrt(values[kept])) if len(kept) else products[:, :1]
    return Centring.of(points)(points)


def _distinct_up_to(data: Coreset, most: int) -> int:
    """The first few points nearly always settle it, which spares sorting them all."""
    if not len(data):
        return 0
    found = len(distinct(data.points[: 4 * most]))
    return min(most, found if found >= most else len(distinct(data.points)))


def _doubts(model: Model, data: Coreset, has_categories: bool) -> tuple[str, ...]:
    few, doubts = data[:: 1 + len(data) // max(_INSPECTED_POINTS, 4 * model.n_clusters)], []
    if fault := collapse(model.memberships(few.points), few.weights):
        doubts.append(
            f"The clusters have collapsed at m = {model.m:g}: {fault}. Ask for fewer clusters, or, "
            "if you set --m, lower it."
        )
    if not has_categories and 2 * (n_distinct := len(distinct(few.points))) < len(few):
        doubts.append(
            f"The sample is mostly duplicates: {n_distinct:,} of {len(few):,} inspected points are distinct. "
            "If one value means 'no data', mark it as missing."
        )
    return tuple(doubts)


class InTask(Stages):
    """On a worker, whose neighbours have the other cores."""

    def check(self) -> None:
        check_stopped()


class OnDriver(Stages):
    """For a fit that runs between passes. Only one with a `name` shows and saves its stages."""

    def __init__(self, scan: Scan, name: str | None = None) -> None:
        self._scan, self._name, self.workers = scan, name, scan.threads

    def once(self, name: str, compute: Callable[[], T]) -> T:
        if self._name is None:
            return compute()
        self._scan.progress.begin(name, 1)
        value = self._scan.once(f"{self._name} {name}", compute)
        self._scan.progress.advance(1)
        return value

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        if self.workers == 1:
            return super().map(function, items)
        self.check()
        with ThreadPoolExecutor(self.workers, "bigfkc-fit") as pool:
            return list(pool.map(function, items))

    def spread(self, function: Callable[[S, T], R], shared: S, items: Sequence[T]) -> list[R]:
        return self._scan.map(function, shared, items)

    def check(self) -> None:
        self._scan.lock.check()
