"""First centres, from a sample of distinct points."""

import math

import numpy as np

from bigfkc.algorithms.compact.ward import MOST_MERGED, cells_within, merges
from bigfkc.neighbours.balancing import NO_DISTANCE, Choices, rebalanced
from bigfkc.neighbours.codebook import Codebook
from bigfkc.neighbours.condensing import cells_of
from bigfkc.neighbours.k_means import in_parts, k_means, nearest_of
from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.bisection import equal_parts
from bigfkc.numerics.components import components
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.groups import group_means, without_gaps
from bigfkc.stages import Stages
from bigfkc.values import Array

_LEAVES = 4  # for each cluster, so that hardly a natural group goes without one
_DRAWN_IN = 0.45
_CELL_ROUNDS, _POINTS_PER_CELL = 4, 32
_MOVING_ROUNDS, _SETTLING_ROUNDS, ENOUGH_POINTS = 5, 8, 16
_MEDIAN_ROUNDS, _EVEN = 6, 0.05


def by_merging(sample: Coreset, k: int, rng: np.random.Generator, stages: Stages) -> Codebook:
    """In each of about √k cells, small groups merge by Ward's criterion, the cheapest in any cell first.

    So a cell gets centres by what they save, and no natural group gets two while another has none.
    """
    points, n_cells = sample.points, math.isqrt(k)
    few = points[rng.permutation(len(points))[: _POINTS_PER_CELL * n_cells]]
    coarse = k_means(few, np.ones(len(few)), few[:n_cells], _CELL_ROUNDS, stages)[0]
    share = min(1.0, _LEAVES * k / len(points))  # of a cell's points, that stay as leaves
    cells = cells_within(nearest_of(Lists(coarse), points, stages), points, int(MOST_MERGED / share), rng)

    def merged(job: tuple[Array, np.random.Generator]) -> tuple[Array, Array, Array]:
        stages.check()
        leaves, leaf_of = cells_of(sample[job[0]], math.ceil(share * len(job[0])), job[1])
        return leaf_of, *merges(leaves.points, leaves.weights)

    found = stages.map(merged, zip(cells, rng.spawn(len(cells)), strict=True))
    leaf_of, pairs, n_leaves = np.empty(len(points), np.int64), [], 0
    for own, (leaves, joined, _) in zip(cells, found, strict=True):
        leaf_of[own] = n_leaves + leaves
        pairs.append(n_leaves + joined)
        n_leaves += len(joined) + 1
    cheapest = np.argsort(np.concatenate([costs for _, _, costs in found]), kind="stable")[: n_leaves - k]
    labels = without_gaps(components(np.concatenate(pairs)[cheapest], n_leaves))[leaf_of]
    codebook = Codebook.of(group_means(points, sample.weights, labels), rng, stages)
    return _drawn_in(codebook, np.flatnonzero(np.bincount(labels) == 1), stages)


def _drawn_in(codebook: Codebook, lone: Array, stages: Stages) -> Codebook:
    """Among many features a single row lies farther from the other rows than any mean does, and wins none.

    So these centres go towards their nearest neighbours, but by less than half way.
    """
    centres, others = codebook.centres.copy(), codebook.beside(lone)
    for part in in_parts(np.arange(len(lone))):
        centres[lone[part]] += _DRAWN_IN * (codebook.centres[others[part]] - centres[lone[part]])
    return codebook.moved(centres, stages)


def by_halving(sample: Coreset, k: int, rng: np.random.Generator, stages: Stages) -> Codebook:
    """The medians of parts of equal weight, with offsets that keep the parts equal."""
    points, weights, labels = sample.points, sample.weights, np.empty(len(sample), np.int32)
    for number, own in enumerate(equal_parts(points, weights, np.arange(len(points)), k, rng)):
        labels[own] = number
    centres, choices = _medians(sample, labels)
    codebook, targets = Codebook.of(centres, rng, stages), np.full(k, weights.sum() / k)
    if len(points) < ENOUGH_POINTS * k:  # offsets would only follow the sample's noise
        return codebook
    for turn in range(-_MOVING_ROUNDS, _SETTLING_ROUNDS):
        found = Choices(
            *map(np.concatenate, zip(*stages.map(codebook.nearest, in_parts(points)), strict=True))
        )
        before = codebook.offsets
        codebook, choices = rebalanced(codebook, found, choices, weights, targets, max(turn, 0))
        if turn >= 0 and np.array_equal(before, codebook.offsets):
            break
        sizes = np.bincount(labels := choices.cheapest(codebook.offsets), weights, k)
        if turn < 0 and sizes.all() and np.abs(sizes - targets).sum() < _EVEN * sizes.sum():
            centres, choices = _medians(sample, labels)
            codebook = codebook.moved(centres, stages)
    return codebook


def _medians(sample: Coreset, labels: Array) -> tuple[Array, Choices]:
    """Each group's geometric median, by Weiszfeld's iteration, and its points' one choice of it.

    An equal part may have to span a gap or take in wild rows. Its mean would then lie where no row is.
    """
    d2, parts = np.ones(len(labels), np.float32), in_parts(np.arange(len(labels)))
    for _ in range(_MEDIAN_ROUNDS):
        centres = group_means(sample.points, sample.weights / np.sqrt(d2 + NO_DISTANCE), labels)
        d2 = np.concatenate([sq_norms(sample.points[part] - centres[labels[part]]) for part in parts])
    return centres, Choices(labels[:, None], d2[:, None])
