"""Which points the members see. Copies and threads vanish in a thinner sample, and clusters do not."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.dimension import dimensions, sorted_distances
from bigfkc.algorithms.graph.ensemble import Ensemble
from bigfkc.algorithms.graph.neighbour_graph import NeighbourGraph
from bigfkc.algorithms.graph.points import Points
from bigfkc.algorithms.graph.request import Request
from bigfkc.neighbours.condensing import cells_of
from bigfkc.neighbours.inverted_file import InvertedFile
from bigfkc.numerics.components import components
from bigfkc.numerics.coreset import Coreset
from bigfkc.stages import Stages
from bigfkc.values import Array

_LARGEST_CLUMP = 0.02  # of the points; a larger tight group is a cluster
_FEWEST_THINNED, _POINTS_PER_CLUSTER = 150, 25


@dataclass(frozen=True, eq=False)
class Sample:
    points: Points
    ensemble: Ensemble
    reason: str
    structured: bool  # False if it shows no clusters
    apart: bool = False  # whether next to no edge joins the best-scoring clusters


def fitted_on_a_sample(points: Points, request: Request, rng: np.random.Generator) -> Sample:
    """The first of these that shows clusters: the points without their near copies, few enough points that
    clumps and threads are gone, enough points for easy data, and all of them."""
    n, size = len(points), tuning.MEMBERS if request.thorough else 1
    ensemble = partial(_ensemble, request=request, rng=rng)
    depth = int(_LARGEST_CLUMP * n)
    distances = sorted_distances(points.spread, 4 * depth) if depth >= 2 else np.ones((0, 8))

    if (radius := _radius_of_copies(distances[:, :depth])) is not None:
        merged = _without_copies(points, radius, rng, request.stages)
        if len(merged) > 2 * request.fewest:
            found = ensemble(merged, size, "merged ")
            if found.structured or (request.told and len(merged) > 8 * request.fewest):
                return Sample(merged, found, "near copies count as one", found.structured)
    else:
        clump = _clump_size(distances)
        count = max(2 * n // clump, _FEWEST_THINNED)
        if _POINTS_PER_CLUSTER * request.fewest <= count < n / 2:
            few = _first_of_each(points, cells_of(points.seen, count, rng)[1])
            if _settles(found := ensemble(few, size, "thinned "), tuning.APART_THINNED):
                return Sample(few, found, f"rows lie in clumps or threads of about {clump}", True, True)

    if n > 2 * tuning.FIRST_POINTS >= 8 * _POINTS_PER_CLUSTER * request.fewest:
        few = points[: tuning.FIRST_POINTS]
        if _settles(found := ensemble(few, 1, "first "), tuning.APART):
            return Sample(few, found.grown(min(size, 3)), "no edge of note joins the clusters", True, True)
    found = ensemble(points, size, "")
    return Sample(points, found, "all the distinct points", found.structured)


def _ensemble(points: Points, size: int, name: str, request: Request, rng: np.random.Generator) -> Ensemble:
    name = request.name + name
    graph = NeighbourGraph.of(points.seen, name, rng, request.stages)
    return Ensemble.of(graph, size, request, name, int(rng.integers(2**62)))


def _settles(ensemble: Ensemble, crossing: float) -> bool:
    """Whether the clusters lie apart, and have enough points to show that they have no parts."""
    request = ensemble.request
    k = request.fewest if request.told else int(ensemble.generous_scores.argmax())
    return (
        max(request.fewest, 2) <= k <= len(ensemble.graph.data) / _POINTS_PER_CLUSTER
        and ensemble.crossing(k) <= crossing
    )


def _radius_of_copies(distances: Array) -> float | None:
    """Within a jump in the sorted distances from a few points to the others, if there is one."""
    ratios = distances[:, 2:] / distances[:, 1:-1]  # on a line, one neighbour is often very near by chance
    copied = np.flatnonzero(ratios.max(axis=1, initial=0) > tuning.COPY_GAP)
    if len(copied) < 3:
        return None
    ranks = 1 + ratios[copied].argmax(axis=1)
    return float(np.sqrt(np.median(distances[copied, ranks]) * np.median(distances[copied, ranks + 1])))


def _without_copies(points: Points, radius: float, rng: np.random.Generator, stages: Stages) -> Points:
    nearest, d2 = InvertedFile.of(points.spread, 2, rng, stages).among(points.spread, 8, stages)
    close = d2 <= radius**2
    return _first_of_each(points, components(np.c_[np.nonzero(close)[0], nearest[close]], len(points)))


def _first_of_each(points: Points, group_of: Array) -> Points:
    first = np.sort(np.unique(group_of, return_index=True)[1])
    data, weights = points.data[first], np.bincount(group_of, points.data.weights)[group_of[first]]
    return Points(Coreset(data.points, weights, data.scatter), points.spread[first], points.origin[first])


def _clump_size(distances: Array) -> int:
    """Twice the last rank at which the data fills few dimensions, and half of what it does farther out."""
    if not len(distances):
        return 1
    ranks = np.unique(np.geomspace(2, distances.shape[1] // 2, 16).astype(int))
    filled = dimensions(distances, ranks)
    farther = np.maximum.accumulate(filled[::-1])[::-1]
    clumped = ranks[(filled < farther / 2) & (ranks <= distances.shape[1] // 4)]
    return int(2 * clumped[-1]) if len(clumped) and filled.min() < 3 else 1
