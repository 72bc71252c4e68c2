"""The one place where strategies call the core, and the `Stages` that give it threads and checkpoints."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bigfkc.engine.numbering import Numbering
from bigfkc.engine.scan import Scan, make_keyed_rng
from bigfkc.errors import TooFewRowsError
from bigfkc.model import Model
from bigfkc.notes import Notes
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import find_distinct_rows, priority_sample
from bigfkc.numerics.memberships import describe_collapse
from bigfkc.protocol import Core, Hints, Problem
from bigfkc.runtime.executor import check_stopped
from bigfkc.stages import R, S, Stages, T
from bigfkc.values import Array

MIN_POINTS_PER_CLUSTER = 10
_MAX_MEMBERSHIPS = 2**22  # points × clusters in a default sample, for a core that holds them all
_WORKING_CLUSTERS = 16
_MAX_EXPLORED_CLUSTERS = 1000
_INSPECTED_POINTS = 4096  # that are checked for collapse and duplicates
_MAX_RATING_LEVELS = 11
_MAX_MERGED_VALUES = 2**16  # Equal points are merged only in data this small.
_MDS_AXES = 32  # of the classical scaling that turns dissimilarities into coordinates
_MDS_ANCHORS = 500


@dataclass(frozen=True, eq=False)
class Learner:
    """A core, and the settings that all its fits share. It is small, because it is sent to the workers."""

    core: Core
    n_clusters: tuple[int, int]  # the fewest and the most
    seed: int
    n_rows: int  # that the model will label
    hints: Hints = field(default_factory=Hints)  # Their row numbers index `pinned`.
    pinned: Coreset | None = None  # the hinted rows, which come first in every problem
    min_cluster_size: float | None = None
    chooser: Core | None = None  # chooses k from a range, for a core that cannot
    has_categories: bool = False  # If so, rows are expected to repeat.
    numbering: Numbering = field(default_factory=Numbering)  # The other fields use the core's own numbers.

    @property
    def working_clusters(self) -> int:
        """The number of clusters in the interim fits, which only guide how points are condensed."""
        min_k, max_k = self.n_clusters
        return min(max_k, max(min_k, _WORKING_CLUSTERS))

    @property
    def condensing_learner(self) -> Self:
        """The learner for the interim fits by which points are condensed.

        Known classes may leave no room for `working_clusters` in a batch. A core that chooses k finds the
        borders without them.
        """
        if self.core.chooses_n_clusters and len(self.hints.known_labels):
            return replace(self, hints=Hints(), pinned=None)
        return self

    def with_hints(self, given: Hints, usable: Hints, pinned: Coreset) -> Self:
        """Return a learner of those `given` hints that are `usable`, and whose rows are `pinned`.

        A class without a usable row stays empty, or some other group would take its name.
        """
        classes = np.unique(given.known_labels[:, 1])
        lost_classes = np.setdiff1d(classes, usable.known_labels[:, 1])
        numbering = self.numbering.without(lost_classes)
        min_k, max_k = self.n_clusters
        if min_k == len(classes) < max_k:  # Only the classes set the lower end.
            min_k -= len(lost_classes)
        hints = numbering.renumber_hints(usable)
        return replace(self, n_clusters=(min_k, max_k), hints=hints, pinned=pinned, numbering=numbering)

    def fit_final(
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
        """Fit the model that will label the rows, and note any warnings. `name` names its checkpoints."""
        given = data
        if len(data) * data.points.shape[1] <= _MAX_MERGED_VALUES and not self.core.takes_dissimilarities:
            # On small data, a weight then equals repeated rows to the last digit.
            data = data.merge_duplicates()
        min_k, max_k = self._limit_cluster_range(self._prepend_pinned(data))
        notes = Notes()
        if min_k < max_k and self.chooser:
            min_k, notes = self.count_clusters(scan, data)
            max_k = min_k
            data = self._thin_to_affordable(data, min_k)
        problem = self._build_problem(
            self._prepend_pinned(data),
            min_k,
            cluster_range=(min_k, max_k) if min_k < max_k else None,
            min_cluster_size=self.min_cluster_size,
            representative=representative,
            loyalty=loyalty,
            initial=initial,
            stages=DriverStages(scan, name),
        )
        scan.progress.begin("fitting", 1)
        model = self.core.fit(problem, start=start, rng=make_keyed_rng(self.seed, "final"))
        scan.progress.advance(1)
        warnings = _find_fit_warnings(model, self._prepend_pinned(given), self.has_categories)
        return model.noting(notes + Notes(warnings=warnings))

    def fit_interim(
        self,
        data: Coreset,
        start: Model | None,
        *position: int,
        representative: bool = True,
        stages: Stages | None = None,
    ) -> Model | None:
        """Fit a quick interim model, or return None if there are too few points for one."""
        data = self._prepend_pinned(data)
        k = self.working_clusters
        if _count_distinct(data, k) < k:
            return None
        stages = stages or _WorkerStages()
        problem = self._build_problem(data, k, final=False, representative=representative, stages=stages)
        return self.core.fit(problem, start=start, rng=make_keyed_rng(self.seed, "step", *position))

    def explore(self, scan: Scan, data: Coreset) -> Model:
        """Fit whatever clusters these points show, without the hints. The core must be one that chooses k."""
        problem = self._build_problem(
            data,
            1,
            hints=Hints(),
            cluster_range=(1, _count_distinct(data, _MAX_EXPLORED_CLUSTERS)),
            min_cluster_size=self.min_cluster_size,
            stages=DriverStages(scan),
        )
        return self.core.fit(problem, start=None, rng=make_keyed_rng(self.seed, "explore"))

    def count_clusters(self, scan: Scan, data: Coreset) -> tuple[int, Notes]:
        """Return the number of clusters in these points, with the notes of the core that chose it."""

        def count() -> tuple[int, Notes]:
            points = self._prepend_pinned(data)
            if self.core.takes_dissimilarities:
                points = replace(points, points=_embed_dissimilarities(points.points))
            min_k, max_k = self._limit_cluster_range(points)
            if min_k == max_k:
                return min_k, Notes()
            problem = self._build_problem(
                points,
                min_k,
                hints=Hints() if self.chooser else self.hints,
                n_rows=0,
                cluster_range=(min_k, max_k),
                min_cluster_size=self.min_cluster_size,
                stages=DriverStages(scan, "count"),
            )
            model = (self.chooser or self.core).fit(
                problem, start=None, rng=make_keyed_rng(self.seed, "final")
            )
            notes = model.notes
            choices = tuple(c for c in notes.choices if c.name in ("n_clusters", "min_cluster_size"))
            sweep = {name: array for name, array in notes.learned.items() if name == "sweep"}
            return model.n_clusters, Notes(choices, notes.warnings, learned=sweep)

        scan.progress.begin("counting clusters", 1)
        return scan.once("number of clusters", count)

    def memory(self, n_points: int, n_features: int) -> int:
        """Return the peak bytes of the final fit, whatever number of clusters is chosen."""
        min_k = self.n_clusters[0]
        max_k = min(self.n_clusters[1], n_points)
        if min_k >= max_k or self.chooser is None:
            return self.core.memory(n_points, n_features, max_k)
        if self.core.takes_dissimilarities:
            anchor_products = 24 * _MDS_ANCHORS * n_points
            counting = self.chooser.memory(n_points, _MDS_AXES, max_k) + anchor_products
            return max(counting, self.core.memory(n_points, n_features, max_k))
        # The peak is at the largest k that can afford all the points, or at the largest k of all.
        unthinned_k = int(np.clip(_MAX_MEMBERSHIPS // n_points, min_k, max_k))
        fits = [
            self.core.memory(min(n_points, count_affordable_points(k)), n_features, k)
            for k in (unthinned_k, max_k)
        ]
        return max(*fits, self.chooser.memory(n_points, n_features, max_k))

    def task_memory(self, n_points: int, n_features: int) -> int:
        return max(core.task_memory(n_points, n_features) for core in (self.core, self.chooser) if core)

    def _limit_cluster_range(self, data: Coreset) -> tuple[int, int]:
        """Return the range of k, cut off at the number of distinct points."""
        min_k, max_k = self.n_clusters
        n_distinct = _count_distinct(data, max_k)
        if n_distinct < min_k:
            raise TooFewRowsError(
                f"Only {n_distinct} distinct usable rows were found, too few for {min_k} clusters. Lower -k; "
                "if the other values are rare, use --strategy sp, which sees every row."
            )
        return min_k, n_distinct

    def _thin_to_affordable(self, data: Coreset, k: int) -> Coreset:
        """Return a part of the sample if k is large, since the sample was sized before k was known."""
        size = count_affordable_points(k)
        if len(data) <= size or self.core.takes_dissimilarities:
            return data
        indices, factors = priority_sample(data.weights, size, make_keyed_rng(self.seed, "affordable"))
        return data[indices].scale_weights(factors)

    def _prepend_pinned(self, data: Coreset) -> Coreset:
        return data if self.pinned is None else Coreset.concatenate([self.pinned, data])

    def _build_problem(self, data: Coreset, n_clusters: int, **overrides: Any) -> Problem:
        scatter = data.scatter if data.scatter.any() else None
        fields = {"hints": self.hints, "n_rows": self.n_rows, "scatter": scatter, **overrides}
        return Problem(points=data.points, weights=data.weights, n_clusters=n_clusters, **fields)


class DriverStages(Stages):
    """The stages of a fit that runs between passes. They are shown and saved only if it has a `name`."""

    def __init__(self, scan: Scan, name: str | None = None) -> None:
        self._scan = scan
        self._name = name
        self.workers = scan.threads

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


class _WorkerStages(Stages):
    """The stages of a fit inside a task. It has one thread, because other workers use the other CPUs."""

    def check(self) -> None:
        check_stopped()


def count_affordable_points(n_clusters: int) -> int:
    """Return the size of the largest default sample for so many clusters."""
    return max(_MAX_MEMBERSHIPS // n_clusters, MIN_POINTS_PER_CLUSTER * n_clusters)


def _embed_dissimilarities(dissimilarities: Array) -> Array:
    """Return coordinates with about these distances, by classical scaling on some of the points."""
    anchors = np.arange(0, len(dissimilarities), 1 + len(dissimilarities) // _MDS_ANCHORS)
    d2 = (dissimilarities[:, anchors] / np.float64(dissimilarities.max() or 1)) ** 2
    d2 -= d2[anchors].mean(axis=0)
    products = -0.5 * (d2 - d2.mean(axis=1, keepdims=True))
    values, vectors = np.linalg.eigh(products[anchors])
    axes = np.flatnonzero(values > 1e-9 * values[-1])[-_MDS_AXES:]
    points = products @ (vectors[:, axes] / np.sqrt(values[axes])) if len(axes) else products[:, :1]
    return Centring.fit(points)(points)


def _count_distinct(data: Coreset, limit: int) -> int:
    """Return the number of distinct points, or `limit` if there are more."""
    if not len(data):
        return 0
    # The first few points nearly always settle it, which spares sorting them all.
    if len(find_distinct_rows(data.points[: 4 * limit])) >= limit:
        return limit
    return min(limit, len(find_distinct_rows(data.points)))


def _find_fit_warnings(model: Model, data: Coreset, has_categories: bool) -> tuple[str, ...]:
    sample = data[:: 1 + len(data) // max(_INSPECTED_POINTS, 4 * model.n_clusters)]
    warnings = []
    if symptom := describe_collapse(model.memberships(sample.points), sample.weights):
        warnings.append(
            f"The clusters have collapsed at m = {model.m:g}: {symptom}. Ask for fewer clusters, or, "
            "if you set --m, lower it."
        )
    # Rows of categories, flags or ratings are expected to repeat.
    if not has_categories and any(len(np.unique(column)) > _MAX_RATING_LEVELS for column in sample.points.T):
        n_distinct = len(find_distinct_rows(sample.points))
        if 2 * n_distinct < len(sample):
            warnings.append(
                f"The sample is mostly duplicates: {n_distinct:,} of {len(sample):,} inspected points are "
                "distinct. If one value means 'no data', mark it as missing."
            )
    return tuple(warnings)
