"""Fuzzy spectral clustering: the clusters are the components of a learned similarity graph.

A row's memberships are those of its nearest points, averaged with the weights that the graph would give it.

MERGED algorithms.spectral.similarity_graph: The graph that fuzzy spectral clustering learns: sparse, with exactly as many components as clusters.

    min Σ_ij s_ij^m d²_ij + β |f_i - f_j|² s_ij,   Σ_j s_ij = 1 over i's nearest neighbours
    s_ij = (max(α_i - β |f_i - f_j|², 0) / (m d²_ij))^(1/(m-1)),   α_i such that the row sums to 1

F holds the lowest eigenvectors of the Laplacian of S. β doubles while there are too few components, and
halves while there are too many.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bigfkc.algorithms.base import BuiltIn, Count, NonNegative
from bigfkc.model import Model
from bigfkc.neighbours.exact import Neighbours
from bigfkc.neighbours.k_means import coreset_of
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import by_tiles, sq_distances, sq_norms
from bigfkc.numerics.groups import components, merged
from bigfkc.numerics.memberships import memberships
from bigfkc.numerics.seeding import crisp, nearest_seeds
from bigfkc.protocol import Problem
from bigfkc.values import Array

_M = 1.5
_OWN_SHARE = 0.6  # above 1/2, so that a point's label stays its component
_REACH = 9.0  # a row is remote beyond this multiple of the squared radius of a point's neighbourhood
_LEAST_TRUST = 1e-3


@dataclass(frozen=True, eq=False)
class NeighbourModel(Model, name="neighbour-model"):
    frame: Centring
    support: Array  # (n_support, n_features), framed
    shares: Array  # (n_support, n_clusters): the memberships there
    reach: Array  # (n_support,)
    neighbours: int

    @property
    def n_clusters(self) -> int:
        return self.shares.shape[1]

    def sq_distances(self, rows: Array) -> Array:
        return self.evaluate(rows)[0]

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        """The distances are those from a row's memberships to each cluster's corner of the simplex."""
        nearest, d2 = self._index(self.frame(rows), min(self.neighbours, len(self.support)))
        u = blend(memberships(d2, self.m), nearest, self.shares)
        # A graph has no notion of far away, so a remote row's memberships are drawn towards equal.
        trust = np.maximum(
            self.reach[nearest[:, :1]] / np.maximum(d2[:, :1], self.reach[nearest[:, :1]]), _LEAST_TRUST
        )
        u = trust * u + (1 - trust) / np.float32(self.n_clusters)
        return np.maximum(sq_norms(u)[:, None] - 2 * u + 1, 0), u

    @cached_property
    def _index(self) -> Neighbours:
        return Neighbours(self.support)


def blend(s: Array, nearest: Array, shares: Array) -> Array:
    total = np.zeros((len(s), shares.shape[1]), np.float32)
    for rank in range(s.shape[1]):
        total += s[:, rank, None] * shares[nearest[:, rank]]
    return total


@dataclass(frozen=True, kw_only=True)
class FSC(BuiltIn):
    algorithm = "fsc"
    kernels = ("graph",)

    neighbours: Count = 15
    smoothing: NonNegative = 2.0  # added to each d², as a multiple of the mean over the point's neighbours
    max_iterations: Count = 60

    @property
    def sample_size(self) -> int:
        return 4000

    def memory(self, n_points: int, n_features: int, n_clusters: int) -> int:
        # In many dimensions the Laplacian's factors fill in, to about a quarter of all the pairs.
        per_point = 32 * n_features + 64 * n_clusters + 160 * self.neighbours
        return 2**22 + n_points * per_point + 4 * n_points**2

    def fit(self, problem: Problem, *, start: Model | None, rng: np.random.Generator) -> Model:
        frame, k, m = Centring.of(problem.points), problem.n_clusters, self.m or _M
        points, index = np.unique(frame(problem.points), axis=0, return_inverse=True)
        weights = np.bincount(index.ravel(), problem.weights)
        count = min(self.neighbours, len(points) // k - 1)
        notes = Notes(
            (Choice("m", m, "the default of fsc, whose graph it makes sparse without breaking it up"),)
            * (self.m is None)
        )
        if count < 1:
            labels, reach = _joined(points, weights, np.arange(len(points)), k), np.ones(len(points))
            shares = crisp(labels, k)
        else:
            nearest, d2 = (a[:, 1:] for a in Neighbours(points)(points, count + 1))
            d2, reach = d2.astype(np.float64), _REACH * d2[:, -1]
            d2 += self.smoothing * d2.mean(axis=1, keepdims=True) + 1e-30
            labels, graph_notes = self._labels(points, weights, d2, nearest, k, m, rng)
            own, notes = crisp(labels, k), notes + graph_notes
            shares = _OWN_SHARE * own + (1 - _OWN_SHARE) * blend(memberships(d2, m), nearest, own)
        if start is not None and start.n_clusters == k:
            shares = shares[
                :, _matching(start.memberships(problem.points), shares[index.ravel()], problem.weights)
            ]
        reach = np.clip(reach, 1e-30, 1e30).astype(np.float32)
        model = NeighbourModel(
            frame, points, np.ascontiguousarray(shares), reach, max(count, 1), m=m, notes=notes
        )
        return self._capped(model, weights, rng)

    def _labels(
        self,
        points: Array,
        weights: Array,
        d2: Array,
        nearest: Array,
        k: int,
        m: float,
        rng: np.random.Generator,
    ) -> tuple[Array, Notes]:
        parts, f, beta, history = learned_parts(d2, nearest, weights, k, m, self.max_iterations, rng)
        found = parts.max() + 1
        notes = Notes(
            history=tuple(history), learned={"beta": np.array([beta]), "components": np.array([found])}
        )
        if found >= k:
            merging = Choice("components", k, f"the graph has {found}, so the nearest were merged")
            return _joined(points, weights, parts, k), notes + Notes((merging,) * int(found > k))
        warning = (
            f"The graph split into {found} components, not {k}, so its embedding was cut by distance. "
            "Raise --param max_iterations, or lower --param neighbours."
        )
        labels = nearest_seeds(lambda seeds: sq_distances(f, f[seeds]), weights, k, rng)
        return labels, notes + Notes(warnings=(warning,))

    def _capped(self, model: NeighbourModel, weights: Array, rng: np.random.Generator) -> NeighbourModel:
        if self.landmarks is None or self.landmarks >= len(model.support):
            return model
        cells = coreset_of(Coreset.of_rows(model.support, weights), self.landmarks, rng, rounds=3)
        support = cells.points.astype(np.float32)
        nearest = model._index(support, 1)[0][:, 0]
        reach = (model.reach[nearest] + _REACH * cells.scatter).astype(np.float32)
        fewer = replace(model, support=support, shares=model.shares[nearest], reach=reach)
        return fewer.noting(Notes((Choice("landmarks", len(support), "the cap"),)))


def _joined(points: Array, weights: Array, parts: Array, n_clusters: int) -> Array:
    """Labels that merge the parts across their narrowest gaps."""
    if parts.max() + 1 <= n_clusters:
        return parts
    ordered = points[np.argsort(parts, kind="stable")].astype(np.float64)
    starts = np.r_[0, np.cumsum(np.bincount(parts))[:-1]]
    to_parts = by_tiles(
        lambda tile: np.minimum.reduceat(sq_distances(tile, ordered), starts, axis=1), ordered, 64
    )
    return merged(np.minimum.reduceat(to_parts, starts), np.bincount(parts, weights), n_clusters)[parts]


def _matching(old: Array, new: Array, weights: Array) -> Array:
    """The order of the new clusters that keeps the old clusters' numbers."""
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment((old.T * weights) @ new, maximize=True)[1]


_BISECTIONS = 40
_SPARE_MODES, _INVERSE_ITERATIONS, _SHIFT = 8, 8, 1e-9


def similarities(d2: Array, penalty: Array, m: float) -> Array:
    """S, of the shape (n, n_neighbours) of its arguments. `penalty` is β |f_i - f_j|², and d2 is positive."""
    penalty = penalty - penalty.min(axis=1, keepdims=True)

    def at(alpha: Array) -> Array:
        return (np.maximum(alpha - penalty, 0) / (m * d2)) ** (1 / (m - 1))

    # At the upper end one similarity alone is 1, so no power can overflow.
    low, high = np.zeros((len(d2), 1)), (penalty + m * d2).min(axis=1, keepdims=True)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        over = at(middle).sum(axis=1, keepdims=True) >= 1
        low, high = np.where(over, low, middle), np.where(over, middle, high)
    s = at(high)
    return s / s.sum(axis=1, keepdims=True)


def parts_of(s: Array, nearest: Array) -> Array:
    rows, ranks = np.nonzero(s)
    return components(np.c_[rows, nearest[rows, ranks]], len(s))


def embedding(s: Array, nearest: Array, weights: Array, n_modes: int, rng: np.random.Generator) -> Array:
    """The lowest solutions of L f = λ diag(weights) f, where a point's edges count as often as it weighs."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    n, root = len(s), np.sqrt(weights)
    starts = np.arange(n + 1) * s.shape[1]
    edges: Any = sparse.csr_array(((s * weights[:, None]).ravel(), nearest.ravel(), starts), shape=(n, n))
    edges, scaling = (edges + edges.T) / 2, sparse.diags_array(1 / root)
    laplacian = scaling @ (sparse.diags_array(edges.sum(axis=1)) - edges) @ scaling
    shifted = (laplacian + sparse.diags_array(_SHIFT * (1 + laplacian.diagonal()))).tocsc()
    factor = splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    # Inverse iteration on a block, because Lanczos can miss copies of the repeated eigenvalue 0.
    basis = rng.standard_normal((n, min(n, n_modes + _SPARE_MODES)))
    for _ in range(_INVERSE_ITERATIONS):
        basis = np.linalg.qr(factor.solve(basis))[0]
    rotation = np.linalg.eigh(basis.T @ (laplacian @ basis))[1]
    return basis @ rotation[:, :n_modes] / root[:, None]


def learned_parts(
    d2: Array,
    nearest: Array,
    weights: Array,
    n_clusters: int,
    m: float,
    rounds: int,
    rng: np.random.Generator,
) -> tuple[Array, Array, float, list[float]]:
    """Each point's component, F, β, and the objective's history. The count of components may be off."""
    weights = weights / weights.mean()
    s = similarities(d2, np.zeros_like(d2), m)
    history: list[float] = []
    parts, f, beta = parts_of(s, nearest), np.zeros((len(s), 1)), 0.0
    if parts.max() + 1 >= n_clusters:
        return parts, f, beta, history
    beta, finest = float(np.average(d2.mean(axis=1), weights=weights)), None
    for _ in range(rounds):
        if parts.max() + 1 < n_clusters:
            f = embedding(s, nearest, weights, n_clusters, rng)
        apart = np.stack([sq_norms(f - f[column]) for column in nearest.T], axis=1)
        s = similarities(d2, beta * apart, m)
        history.append(float(np.average((s**m * d2 + beta * apart * s).sum(axis=1), weights=weights)))
        parts = parts_of(s, nearest)
        if parts.max() + 1 == n_clusters:
            return parts, f, beta, history
        if parts.max() + 1 > n_clusters:
            finest = parts if finest is None or parts.max() <= finest.max() else finest
            beta /= 2
        else:
            beta *= 2
    return parts if finest is None else finest, f, beta, history
