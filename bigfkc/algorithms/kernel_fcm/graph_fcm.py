"""The default: learn the graph kernel, run fuzzy c-means in its space, and nest the clusters in a tree."""

from dataclasses import replace

import numpy as np

from bigfkc.algorithms.kernel_fcm.graph_model import POINTS_PER_CLUSTER, GraphModel, iterated_points
from bigfkc.algorithms.kernel_fcm.means import KernelMeans
from bigfkc.algorithms.loop import Restarts, Step, iterate, solve
from bigfkc.kernels.graph.hierarchy import cluster_tree
from bigfkc.kernels.graph.kernel import Graph, GraphCentres, GraphSpace
from bigfkc.kernels.graph.learning import learned
from bigfkc.kernels.graph.structure import Search, Structure
from bigfkc.model import Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import priority_sample
from bigfkc.numerics.seeding import crisp
from bigfkc.protocol import Problem
from bigfkc.values import Array

_STARTED_ITERATIONS = 20


def fit_graph(
    problem: Problem, m: float | None, landmarks: int | None, restarts: Restarts, rng: np.random.Generator
) -> Model:
    fewest, most = problem.cluster_range or (problem.n_clusters, problem.n_clusters)
    least = (problem.min_cluster_size or 0) / problem.weights.sum()
    search = Search(fewest, most, least, problem.n_rows, landmarks, problem.final, problem.stages)
    found = learned(problem.data, search, rng)
    structure, k = found.structure, found.structure.n_clusters - found.n_remote
    kernel, notes = Graph(structure.landmarks, structure.features, structure.m), structure.notes
    if m is None:
        m, notes = kernel.m, notes + Notes((Choice("m", *kernel.calibrated_m()),))

    few = _iterated(found.bulk, structure, k, rng)
    placement = kernel.landmarks.place(few.points, few.scatter.astype(np.float32))[0]
    space = GraphSpace(kernel, kernel.landmarks.in_cells(placement))
    rule = KernelMeans(space, few.weights)
    if structure.labels is None:
        restarts = replace(
            restarts, starts=restarts.starts if fewest == most else int(np.clip(200 // k, 1, 6))
        )
        step = solve(rule, replace(problem, n_clusters=k), None, m, restarts, rng)[0]
    else:
        u = space.placement.blend(crisp(structure.labels, structure.n_clusters))[:, :k]
        step = iterate(rule, u, m, min(restarts.max_iterations, _STARTED_ITERATIONS), 10 * restarts.tolerance)
    if fewest < most:
        step = _without_light(rule, step, least, max(fewest - found.n_remote, 1))
    remote = structure.features[len(structure.features) - found.n_remote :]
    centres = GraphCentres(kernel, np.r_[step.prototypes, remote].astype(np.float32), truncated=True)
    if centres.n_clusters < structure.n_clusters:
        fewer = Choice("n_clusters", centres.n_clusters, "any more would fall below --min-cluster-size")
        notes = replace(notes, choices=tuple(fewer if c.name == fewer.name else c for c in notes.choices))
    labels = _cell_labels(centres.of_cells)
    tree = cluster_tree(structure.cells, structure.links, labels, structure.scores)
    return GraphModel(kernel, centres, tree, structure.layout, m=m, notes=notes + Notes(history=step.history))


def _iterated(bulk: Coreset, structure: Structure, k: int, rng: np.random.Generator) -> Coreset:
    """A weighted subset. Where the clusters are known already, the small ones get their share of it."""
    if structure.labels is None or structure.point_labels is None:
        indices, factors = priority_sample(bulk.weights, iterated_points(k), rng)
        return bulk[indices].reweighted(factors)
    bulk, labels = bulk[: len(structure.point_labels)], structure.point_labels
    mass, factors = np.bincount(labels, bulk.weights), np.zeros(len(labels))
    indices, drawn = priority_sample(bulk.weights / mass[labels], iterated_points(k) // 2, rng)
    factors[indices] = drawn
    # Among hundreds of clusters, chance leaves some with no point, and their centres would have no place.
    for cluster in np.flatnonzero(np.bincount(labels[indices], minlength=len(mass)) < POINTS_PER_CLUSTER):
        own = np.flatnonzero(labels == cluster)
        indices, drawn = priority_sample(bulk.weights[own], POINTS_PER_CLUSTER, rng)
        factors[own], factors[own[indices]] = 0, drawn
    return bulk[factors > 0].reweighted(factors[factors > 0])


def _without_light(rule: KernelMeans, step: Step[Array], least: float, fewest: int) -> Step[Array]:
    while step.u.shape[1] > fewest:
        mass = np.bincount(step.u.argmax(axis=1), rule.weights, step.u.shape[1]) / rule.weights.sum()
        if mass.min() >= least:
            break
        labels = np.delete(step.d2, mass.argmin(), axis=1).argmin(axis=1)
        step = iterate(rule, crisp(labels, len(mass) - 1), step.m, _STARTED_ITERATIONS, 1e-3)
    return step


def _cell_labels(d2: Array) -> Array:
    """Each cell's nearest centre, except that every centre gets a cell, or its rows would have no leaf."""
    labels = d2.argmin(axis=1)
    for empty in np.setdiff1d(np.arange(d2.shape[1]), labels):
        spare = np.bincount(labels, minlength=d2.shape[1])[labels] > 1
        labels[np.where(spare, d2[:, empty], np.inf).argmin()] = empty
    return labels
