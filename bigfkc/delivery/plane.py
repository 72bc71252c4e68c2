"""The plane of a model: a place in two dimensions for any point, in which the clusters can be told apart.

It is the simplest layout of the model's own sample that separates the clusters. If that is not a projection,
the sample's points become *anchors*, and any other point is placed among the anchors that are nearest to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from bigfkc.delivery.tsne import embed_in_plane
from bigfkc.engine.drift.reference import make_tile_slices, select_reference_rows
from bigfkc.engine.fitted import Fitted
from bigfkc.model import COARSE_LEVEL, LEAVES, Model
from bigfkc.neighbours import Search
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.neighbours.lists import NOT_FOUND
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.distances import priority_sample
from bigfkc.numerics.hashing import hash_rows
from bigfkc.numerics.products import Products, principal_axes
from bigfkc.numerics.seeding import crisp
from bigfkc.runtime.local import one_blas_thread
from bigfkc.stages import Stages
from bigfkc.values import Array

_MIN_PURITY = 0.92  # the share of neighbours in a point's cluster, at which clusters count as separated
_PURITY_QUERIES = 1000
_N_NEIGHBOURS = 10
_MAX_COMPONENTS = 50
_MAX_PCA_POINTS = 2000
_SKETCH_COLUMNS = 48
_JITTER = 0.025  # of a layout's spread
_N_ANCHORS = 3000
_MAX_SEPARATED_CLUSTERS = 600  # Of more, each would have too few anchors, so a coarser level is separated.
_N_NEAR_ANCHORS = 12
_N_PROBES = 6


class Plane(ABC):
    kind: str  # the page has a sentence for each

    @abstractmethod
    def place(self, points: Array) -> Array:
        """Return two float32 coordinates for each prepared point, which depend on that point alone."""


def fit_plane(fitted: Fitted) -> Plane:
    """Return the model's plane. Edits do not change it."""
    model = fitted.unedited.model
    rng = np.random.default_rng(0)
    find_memberships = partial(_compute_memberships, model)
    with one_blas_thread():  # Sums over threads would round differently from run to run.
        rows, labels = select_reference_rows(fitted.unedited)
        # Clusters share the anchors by the square roots of their sizes, so that small ones have some.
        importance = rows.weights / np.sqrt(np.bincount(labels, rows.weights)[labels])
        points = rows.points[rng.permutation(priority_sample(importance, _N_ANCHORS, rng)[0])]
        return lay_out_points(points, find_memberships(points), find_memberships, model.layout)


def lay_out_points(
    points: Array,
    memberships: Array,
    find_memberships: Callable[[Array], Array] | None = None,
    model_layout: Callable[[Array], Array | None] = lambda points: None,
) -> Plane:
    """Return the simplest plane that separates the clusters of these points, which are in random order."""
    if points.shape[1] <= 2:
        return _OwnFeatures("line" if points.shape[1] == 1 else "plane")
    labels = memberships.argmax(axis=1)
    projection = _Components.fit(points)
    components = projection(points)
    if len(points) <= 5 * _N_NEIGHBOURS or _is_separated(components[:, :2], labels):
        return projection
    shown = components
    if (layout := model_layout(points)) is not None:
        # A model may put many rows on one spot, where they would hide each other and pass for neighbours.
        shown = _Components.fit(layout)(layout)
        shown += np.random.default_rng(0).normal(0, _JITTER * shown[:, 0].std(), shown.shape)
        if _is_separated(shown[:, :2], labels):
            return _Anchored("layout", projection, components, labels, shown[:, :2], find_memberships)
    purity, radius = _measure_neighbourhoods(shown, labels)
    if purity < _MIN_PURITY:  # The clusters touch, so let their memberships draw them apart.
        shown = np.c_[shown, 0.7 * radius * _project_randomly(np.sqrt(memberships))]
    return _Anchored("embedding", projection, components, labels, embed_in_plane(shown), find_memberships)


@dataclass(frozen=True)
class _OwnFeatures(Plane):
    kind: str

    def place(self, points: Array) -> Array:
        if self.kind == "line":  # The points are spread upwards at random, so that they can be seen.
            points = np.c_[points, hash_rows(points, seed=0) / 2.0**64]
        return points.astype(np.float32)


@dataclass(frozen=True, eq=False)
class _Components(Plane):
    """At least two leading principal components, which were fitted without the outliers."""

    kind = "components"

    products: Products

    @classmethod
    def fit(cls, points: Array) -> Self:
        clipped = points.astype(np.float64)
        clipped = clipped.clip(*find_fences(clipped))
        frame = Centring.fit(clipped)
        sample = frame.transform_float64(clipped[:_MAX_PCA_POINTS])
        sample -= sample.mean(axis=0)
        n_features = points.shape[1]
        n_axes = min(_MAX_COMPONENTS, n_features)
        rng = np.random.default_rng(0)
        axes = principal_axes(lambda basis: sample.T @ (sample @ basis), n_features, n_axes, rng)
        return cls(Products(frame, np.pad(axes, ((0, 0), (0, max(0, 2 - n_axes)))).T))

    def __call__(self, points: Array) -> Array:
        return self.products(points)[0]

    def place(self, points: Array) -> Array:
        return self(points)[:, :2]


@dataclass(frozen=True, eq=False)
class _Anchored(Plane):
    kind: str
    projection: _Components
    components: Array  # of the anchors, like the next two
    labels: Array
    places: Array
    find_memberships: Callable[[Array], Array] | None

    def place(self, points: Array) -> Array:
        nearest, d2 = self._search(self.projection(points), _N_NEAR_ANCHORS)
        weights = ((d2[:, :1] + 1e-12) / (d2 + 1e-12)) ** 3 * (d2 < NOT_FOUND)
        if self.find_memberships:
            is_of_own_cluster = self.labels[nearest] == self.find_memberships(points).argmax(axis=1)[:, None]
            weights *= np.where(is_of_own_cluster, 1, 1e-4)
        # An anchor in another part of the plane counts for little, or the point would fall into the gap.
        places = self.places[nearest]
        heaviest = places[np.arange(len(points)), weights.argmax(axis=1), None]
        weights /= 1 + (((places - heaviest) / self._reach) ** 2).sum(axis=2) ** 2
        weights += 1e-30
        return ((weights[:, :, None] * places).sum(axis=1) / weights.sum(axis=1)[:, None]).astype(np.float32)

    @cached_property
    def _search(self) -> Search:
        lists = InvertedFile.fit(self.components, _N_PROBES, np.random.default_rng(0), Stages())
        return lists.build_search(self.components)

    @cached_property
    def _reach(self) -> float:
        return 2 * _measure_neighbourhoods(self.places, self.labels)[1] + 1e-6


def _compute_memberships(model: Model, points: Array) -> Array:
    """Return the points' memberships of the clusters that the plane separates."""
    tiles = make_tile_slices(points, model.n_clusters)
    if model.n_clusters <= _MAX_SEPARATED_CLUSTERS or model.tree is None:
        return np.concatenate([model.memberships(points[tile]) for tile in tiles])
    n_coarse = min(COARSE_LEVEL, model.tree.n_leaves)
    leaves = np.concatenate([model.briefly(points[tile]).outputs[LEAVES.name] for tile in tiles])
    return crisp(model.tree.cut(n_coarse)[leaves], n_coarse)


def _project_randomly(table: Array) -> Array:
    """Reduce a wide table to a few columns, with nearly the same distances between its rows."""
    if table.shape[1] <= _SKETCH_COLUMNS:
        return table
    directions = np.random.default_rng(0).standard_normal((table.shape[1], _SKETCH_COLUMNS), np.float32)
    return table @ directions / np.sqrt(_SKETCH_COLUMNS)


def _is_separated(points: Array, labels: Array) -> bool:
    purity, _ = _measure_neighbourhoods(points, labels)
    return purity >= _MIN_PURITY


def _measure_neighbourhoods(points: Array, labels: Array) -> tuple[float, float]:
    """Return the share of the three nearest neighbours in a point's cluster, and a neighbourhood's radius."""
    from scipy.spatial import KDTree

    distances, nearest = KDTree(points).query(points[:_PURITY_QUERIES], _N_NEIGHBOURS + 1)
    purity = np.mean(labels[nearest[:, 1:4]] == labels[:_PURITY_QUERIES, None])
    return float(purity), float(np.median(distances[:, -1]))


def find_fences(values: Array) -> tuple[Array, Array]:
    """Return the range of the values, without those that lie far beyond the bulk of them."""
    ordered = np.sort(values, axis=0)
    n_trimmed = min(max(2, len(values) // 100), (len(values) - 1) // 4)
    low, high = ordered[n_trimmed], ordered[-1 - n_trimmed]
    margin = np.where(high > low, 0.25 * (high - low), np.inf)
    return np.maximum(ordered[0], low - margin), np.minimum(ordered[-1], high + margin)
