"""Fuzzy spectral clustering: the clusters are the components of a learned similarity graph.

The graph S is sparse, and has exactly as many components as there are clusters:

    min Σ_ij s_ij^m d²_ij + β |f_i - f_j|² s_ij,   Σ_j s_ij = 1 over i's nearest neighbours
    s_ij = (max(α_i - β |f_i - f_j|², 0) / (m d²_ij))^(1/(m-1)),   α_i such that the row sums to 1

F holds the lowest eigenvectors of the Laplacian of S. β doubles while there are too few components, and
halves while there are too many.

A row's memberships are those of its nearest points, averaged with the weights that the graph would give it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bigfkc.algorithms.base import BuiltInCore, Count, NonNegative
from bigfkc.model import Model
from bigfkc.neighbours.exact import Neighbours
from bigfkc.neighbours.k_means import build_coreset
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import apply_by_tiles, sq_distances, sq_norms
from bigfkc.numerics.groups import label_components, merge_groups
from bigfkc.numerics.memberships import memberships
from bigfkc.numerics.seeding import crisp, nearest_seeds
from bigfkc.protocol import Problem
from bigfkc.values import Array

_DEFAULT_M = 1.5
_OWN_COMPONENT_SHARE = 0.6  # It is above 1/2, so that a point's label stays that of its component.
_REACH_FACTOR = 9.0  # A row is remote beyond this multiple of the squared radius of a point's neighbourhood.
_MIN_CONFIDENCE = 1e-3
_BISECTIONS = 40

# These set the inverse iteration that finds the eigenvectors.
_SPARE_EIGENVECTORS = 8
_INVERSE_ITERATIONS = 8
_DIAGONAL_SHIFT = 1e-9


@dataclass(frozen=True, eq=False)
class NeighbourModel(Model, name="neighbour-model"):
    """A model that gives a row the weighted mean of the memberships of its nearest support points."""

    frame: Centring
    support: Array  # (n_support, n_features), in the frame's coordinates
    shares: Array  # (n_support, n_clusters): the support points' memberships
    reach: Array  # (n_support,): the squared distance from each support point beyond which a row is remote
    neighbours: int

    @property
    def n_clusters(self) -> int:
        return self.shares.shape[1]

    def sq_distances(self, rows: Array) -> Array:
        return self.evaluate(rows)[0]

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        """Return distances and memberships. A distance runs from the memberships to a simplex corner."""
        nearest, d2 = self._index(self.frame(rows), min(self.neighbours, len(self.support)))
        u = _average_neighbours(memberships(d2, self.m), nearest, self.shares)
        # A graph has no notion of far away, so a remote row's memberships are drawn towards equal.
        reach = self.reach[nearest[:, :1]]
        confidence = np.maximum(reach / np.maximum(d2[:, :1], reach), _MIN_CONFIDENCE)
        u = confidence * u + (1 - confidence) / np.float32(self.n_clusters)
        return np.maximum(sq_norms(u)[:, None] - 2 * u + 1, 0), u

    @cached_property
    def _index(self) -> Neighbours:
        return Neighbours(self.support)


@dataclass(frozen=True, kw_only=True)
class FSC(BuiltInCore):
    algorithm = "fsc"
    kernels = ("graph",)

    neighbours: Count = 15
    smoothing: NonNegative = 2.0  # Each d² gains this multiple of the mean over the point's neighbours.
    max_iterations: Count = 60

    @property
    def sample_size(self) -> int:
        return 4000

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        point_copies = 32 * n_points * n_features
        eigenvectors = 64 * n_points * n_clusters
        edges = 160 * n_points * self.neighbours
        # In many dimensions the Laplacian's factors fill in, to about a quarter of all the pairs.
        laplacian_factors = 4 * n_points**2
        overhead = 2**22
        return point_copies + eigenvectors + edges + laplacian_factors + overhead

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        k = problem.n_clusters
        m = self.m or _DEFAULT_M
        notes = Notes()
        if self.m is None:
            reason = "the default of fsc, whose graph it makes sparse without breaking it up"
            notes = Notes((Choice("m", m, reason),))
        frame = Centring.fit(problem.points)
        points, inverse = np.unique(frame(problem.points), axis=0, return_inverse=True)
        weights = np.bincount(inverse.ravel(), problem.weights)
        n_neighbours = min(self.neighbours, len(points) // k - 1)
        if n_neighbours < 1:
            u = crisp(_merge_components(points, weights, np.arange(len(points)), k), k)
            reach = np.ones(len(points))
        else:
            nearest, d2, reach = self._find_neighbours(points, n_neighbours)
            labels, graph_notes = self._label_points(points, weights, d2, nearest, k, m, rng)
            notes += graph_notes
            one_hot = crisp(labels, k)
            neighbours_u = _average_neighbours(memberships(d2, m), nearest, one_hot)
            u = _OWN_COMPONENT_SHARE * one_hot + (1 - _OWN_COMPONENT_SHARE) * neighbours_u
        if start is not None and start.n_clusters == k:
            order = _match_clusters(start.memberships(problem.points), u[inverse.ravel()], problem.weights)
            u = u[:, order]
        reach = np.clip(reach, 1e-30, 1e30).astype(np.float32)
        model = NeighbourModel(
            frame, points, np.ascontiguousarray(u), reach, max(n_neighbours, 1), m=m, notes=notes
        )
        return self._cap_landmarks(model, weights, rng)

    def _find_neighbours(self, points: Array, n_neighbours: int) -> tuple[Array, Array, Array]:
        """Return each point's neighbours, its smoothed squared distances to them, and its reach."""
        nearest, d2 = Neighbours(points)(points, n_neighbours + 1)  # The first is the point itself.
        reach = _REACH_FACTOR * d2[:, -1]
        d2 = d2[:, 1:].astype(np.float64)
        d2 += self.smoothing * d2.mean(axis=1, keepdims=True) + 1e-30
        return nearest[:, 1:], d2, reach

    def _label_points(
        self,
        points: Array,
        weights: Array,
        d2: Array,
        nearest: Array,
        k: int,
        m: float,
        rng: np.random.Generator,
    ) -> tuple[Array, Notes]:
        """Learn the graph, and return k clusters even if it has another number of components."""
        labels, f, beta, history = _learn_graph(d2, nearest, weights, k, m, self.max_iterations, rng)
        n_components = labels.max() + 1
        learned = {"beta": np.array([beta]), "components": np.array([n_components])}
        notes = Notes(history=tuple(history), learned=learned)
        if n_components == k:
            return labels, notes
        if n_components > k:
            choice = Choice("components", k, f"the graph has {n_components}, so the nearest were merged")
            return _merge_components(points, weights, labels, k), notes + Notes((choice,))
        warning = (
            f"The graph split into {n_components} components, not {k}, so its embedding was cut by distance. "
            "Raise --param max_iterations, or lower --param neighbours."
        )
        labels = nearest_seeds(lambda seeds: sq_distances(f, f[seeds]), weights, k, rng)
        return labels, notes + Notes(warnings=(warning,))

    def _cap_landmarks(
        self, model: NeighbourModel, weights: Array, rng: np.random.Generator
    ) -> NeighbourModel:
        if self.landmarks is None or self.landmarks >= len(model.support):
            return model
        cells = build_coreset(Coreset.from_rows(model.support, weights), self.landmarks, rng, rounds=3)
        support = cells.points.astype(np.float32)
        nearest = model._index(support, 1)[0][:, 0]
        reach = (model.reach[nearest] + _REACH_FACTOR * cells.scatter).astype(np.float32)
        capped = replace(model, support=support, shares=model.shares[nearest], reach=reach)
        return capped.noting(Notes((Choice("landmarks", len(support), "the cap"),)))


def _learn_graph(
    d2: Array,
    nearest: Array,
    weights: Array,
    n_clusters: int,
    m: float,
    max_iterations: int,
    rng: np.random.Generator,
) -> tuple[Array, Array, float, list[float]]:
    """Return each point's component, F, β, and the objective's history.

    The number of components may differ from `n_clusters`. If any graph had too many, the nearest such count
    is returned.
    """
    weights = weights / weights.mean()
    s = solve_similarities(d2, np.zeros_like(d2), m)
    labels = _label_components(s, nearest)
    f = np.zeros((len(s), 1))
    history: list[float] = []
    if labels.max() + 1 >= n_clusters:
        return labels, f, 0.0, history
    beta = float(np.average(d2.mean(axis=1), weights=weights))
    oversplit = None
    for _ in range(max_iterations):
        if labels.max() + 1 < n_clusters:
            f = embed_graph(s, nearest, weights, n_clusters, rng)
        f_d2 = np.stack([sq_norms(f - f[column]) for column in nearest.T], axis=1)
        s = solve_similarities(d2, beta * f_d2, m)
        history.append(float(np.average((s**m * d2 + beta * f_d2 * s).sum(axis=1), weights=weights)))
        labels = _label_components(s, nearest)
        n_components = labels.max() + 1
        if n_components == n_clusters:
            return labels, f, beta, history
        if n_components > n_clusters:
            if oversplit is None or labels.max() <= oversplit.max():
                oversplit = labels
            beta /= 2
        else:
            beta *= 2
    return labels if oversplit is None else oversplit, f, beta, history


def solve_similarities(d2: Array, penalty: Array, m: float) -> Array:
    """Return S for positive `d2` and the `penalty` β |f_i - f_j|². All three are (n_points, n_neighbours)."""
    penalty = penalty - penalty.min(axis=1, keepdims=True)

    def evaluate_at(alpha: Array) -> Array:
        return (np.maximum(alpha - penalty, 0) / (m * d2)) ** (1 / (m - 1))

    # Each α is found by bisection. At the upper end one similarity alone is 1, so no power can overflow.
    low = np.zeros((len(d2), 1))
    high = (penalty + m * d2).min(axis=1, keepdims=True)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_too_high = evaluate_at(middle).sum(axis=1, keepdims=True) >= 1
        low = np.where(is_too_high, low, middle)
        high = np.where(is_too_high, middle, high)
    s = evaluate_at(high)
    return s / s.sum(axis=1, keepdims=True)


def embed_graph(s: Array, nearest: Array, weights: Array, n_vectors: int, rng: np.random.Generator) -> Array:
    """Return the lowest solutions of L f = λ diag(weights) f. A point's edges are scaled by its weight."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    n = len(s)
    sqrt_weights = np.sqrt(weights)
    indptr = np.arange(n + 1) * s.shape[1]
    edges: Any = sparse.csr_array(((s * weights[:, None]).ravel(), nearest.ravel(), indptr), shape=(n, n))
    edges = (edges + edges.T) / 2
    scaling = sparse.diags_array(1 / sqrt_weights)
    laplacian = scaling @ (sparse.diags_array(edges.sum(axis=1)) - edges) @ scaling
    shifted = (laplacian + sparse.diags_array(_DIAGONAL_SHIFT * (1 + laplacian.diagonal()))).tocsc()
    factor = splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    # Block inverse iteration is used because Lanczos can miss copies of the repeated eigenvalue 0.
    basis = rng.standard_normal((n, min(n, n_vectors + _SPARE_EIGENVECTORS)))
    for _ in range(_INVERSE_ITERATIONS):
        basis = np.linalg.qr(factor.solve(basis))[0]
    rotation = np.linalg.eigh(basis.T @ (laplacian @ basis))[1]
    return basis @ rotation[:, :n_vectors] / sqrt_weights[:, None]


def _label_components(s: Array, nearest: Array) -> Array:
    rows, ranks = np.nonzero(s)
    return label_components(np.c_[rows, nearest[rows, ranks]], len(s))


def _merge_components(points: Array, weights: Array, labels: Array, n_clusters: int) -> Array:
    """Return new labels, after merging components across their narrowest gaps until `n_clusters` are left."""
    if labels.max() + 1 <= n_clusters:
        return labels
    ordered = points[np.argsort(labels, kind="stable")].astype(np.float64)
    starts = np.r_[0, np.cumsum(np.bincount(labels))[:-1]]

    def sq_distances_to_components(tile: Array) -> Array:
        return np.minimum.reduceat(sq_distances(tile, ordered), starts, axis=1)

    sq_gaps = np.minimum.reduceat(apply_by_tiles(sq_distances_to_components, ordered, 64), starts)
    return merge_groups(sq_gaps, np.bincount(labels, weights), n_clusters)[labels]


def _average_neighbours(s: Array, nearest: Array, u: Array) -> Array:
    """Return each row's mean of its neighbours' memberships `u`, weighted by its similarities `s`."""
    total = np.zeros((len(s), u.shape[1]), np.float32)
    for rank in range(s.shape[1]):
        total += s[:, rank, None] * u[nearest[:, rank]]
    return total


def _match_clusters(old_u: Array, new_u: Array, weights: Array) -> Array:
    """Return the order of the new clusters that keeps the old clusters' numbers."""
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment((old_u.T * weights) @ new_u, maximize=True)[1]
