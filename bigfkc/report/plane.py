"""Laying sampled rows out on a plane, so that their clusters can be told apart.

MERGED report.embedding: t-SNE for a few thousand points, quick enough to draw for every page.

The attraction between neighbours is exact. In each step, the repulsion comes from a different part of the
points, which stands for all of them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bigfkc.descriptions.levels import Levels
from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.survey import Survey
from bigfkc.engine.drift.reference import tiles_of
from bigfkc.engine.fitted import Fitted
from bigfkc.model import COARSE_LEVEL
from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.lanes import WIDTH, fma, in_lanes, in_place, load, splat, total
from bigfkc.numerics.products import principal_axes
from bigfkc.values import Array

SIDE = 10_000  # of the square that the places are rounded into
_EMBEDDED_POINTS, _EMBEDDED_PER_CLUSTER = 3000, 5
_APART = 0.92  # the share of points' neighbours that must be of their own cluster
_NEIGHBOURS, _COMPONENTS, _AXES_POINTS = 10, 50, 2000
_MOST_FEATURES, _SKETCH_COLUMNS = 512, 48
_JITTER = 0.025  # of a layout's spread


def map_of(found: Survey, fitted: Fitted | None) -> dict[str, Any] | None:
    """The points' places, their rows, their clusters at the finest level, and their certainty by level."""
    sample, levels = found.evidence.sample, found.evidence.levels
    rows, clusters = sample.rows[found.mapped], sample.clusters[found.mapped]
    if not len(rows) or found.features is None:
        return None
    if fitted is not None:
        points = fitted.preparation(found.features.at(rows)) if found.points is None else found.points
        tiles = _memberships_by_model(fitted, points)
    elif (measures := found.features.without_categories()).names and "memberships" in found.stored.arrays:
        points, tiles = (
            _standardised(measures, rows),
            iter([(slice(None), *_stored_memberships(found, rows))]),
        )
    else:
        return None

    # With thousands of clusters all the memberships would not fit, so each tile is reduced at once.
    level = levels.own_level
    if level not in levels.tables:
        level = min(levels.tables, key=lambda other: abs(other - COARSE_LEVEL))
    certainties = {shown: np.empty(len(rows)) for shown in levels.tables}
    sketches = []
    for span, u, owners in tiles:
        for shown, certainty in certainties.items():
            certainty[span] = levels.certainties(shown, clusters[span], u, owners)
        sketches.append(_sketch(np.sqrt(_summed(u, owners, levels, level))))

    own = None if found.own_map is None else found.own_map.at(rows)[:, :2]
    if own is not None and own.shape[1] == 2 and np.isfinite(own).all():
        xy, kind = own, "own"
    else:
        layout_of = fitted.model.layout if fitted else lambda points: None
        xy, kind = _plane(points, np.concatenate(sketches), levels.parents(level)[clusters], layout_of)
    x, y = (np.rint(SIDE * _framed(axis.astype(np.float64))).astype(int).tolist() for axis in xy.T)
    drawn = slice(len(xy))
    return {
        "kind": kind,
        "x": x,
        "y": y,
        "rows": rows[drawn].tolist() if found.evidence.of_input else None,
        "clusters": clusters[drawn].tolist(),
        "certainties": {
            shown: np.rint(100 * certainty[drawn]).astype(int).tolist()
            for shown, certainty in certainties.items()
        },
    }


def _memberships_by_model(fitted: Fitted, points: Array) -> Iterator[tuple[slice, Array, Array | None]]:
    """Yield tiles of the points' memberships, and their clusters if only some are listed."""
    for span in tiles_of(points, fitted.n_clusters):
        answer = fitted.model.briefly(points[span])
        u = answer.memberships if answer.listed is None else answer.memberships[:, :-1]
        yield span, u, answer.listed


def _standardised(measures: Measures, rows: Array) -> Array:
    """For a prediction whose fit, and so whose scaling, is not at hand."""
    values = measures.dense(rows, range(0, len(measures.names), 1 + len(measures.names) // _MOST_FEATURES))
    values = np.ma.masked_invalid(values.astype(np.float64))
    return np.ma.filled((values - values.mean(axis=0)) / values.std(axis=0), 0)


def _stored_memberships(found: Survey, rows: Array) -> tuple[Array, Array | None]:
    """And their clusters, if only some were kept."""
    arrays, blocks = found.stored.arrays, found.stored.blocks
    names = [name for name in ("memberships", "membership_clusters") if name in arrays]
    u, *owners = tables = [
        np.zeros((len(rows), arrays[name].shape[-1]), arrays[name].dtype) for name in names
    ]
    for box in blocks:
        _, ours, theirs = np.intersect1d(rows, box.row_numbers(blocks.grid), True, return_indices=True)
        for name, table in zip(names, tables, strict=True) if len(ours) else ():
            table[ours] = found.stored.read_array(name, box)[theirs]
    return u, owners[0] if owners else None


def _summed(u: Array, owners: Array | None, levels: Levels, level: int) -> Array:
    """With a column for each cluster of a level that is the result's own, or coarser."""
    if owners is None:
        return u
    cluster_of, table = np.zeros(levels.n_own, np.intp), np.zeros((len(u), levels.width(level)), np.float32)
    cluster_of[levels.own] = levels.tables[level]
    np.add.at(table, (np.arange(len(u))[:, None], cluster_of[owners]), u)
    return table


def _plane(
    points: Array, sketch: Array, labels: Array, layout_of: Callable[[Array], Array | None]
) -> tuple[Array, str]:
    """The plainest picture that parts the clusters. It may be of the first points only.

    `sketch` holds the roots of the points' memberships, in few columns.
    """
    if points.shape[1] == 1:
        return np.c_[points, np.random.default_rng(0).random(len(points))], "line"
    if points.shape[1] == 2:
        return points, "plane"
    components = _components(points)
    if len(points) <= 5 * _NEIGHBOURS or _neighbourhoods(components[:, :2], labels)[0] >= _APART:
        return components[:, :2], "components"
    if (layout := layout_of(points)) is not None:
        # A model may put many rows on one spot, where they would hide each other and pass for neighbours.
        components = _components(layout)
        components += np.random.default_rng(0).normal(0, _JITTER * components[:, 0].std(), components.shape)
        if _neighbourhoods(components[:, :2], labels)[0] >= _APART:
            return components[:, :2], "layout"
    few = slice(max(_EMBEDDED_POINTS, _EMBEDDED_PER_CLUSTER * len(np.unique(labels))))
    agreement, reach = _neighbourhoods(components[few], labels[few])
    if agreement < _APART:  # the clusters touch, and their memberships draw them apart
        components = np.c_[components[few], 0.7 * reach * sketch[few]]
    return embed_in_plane(components[few]), "embedding"


def _sketch(table: Array) -> Array:
    """Rows with nearly the same distances, in few columns."""
    if table.shape[1] <= _SKETCH_COLUMNS:
        return table
    directions = np.random.default_rng(0).standard_normal((table.shape[1], _SKETCH_COLUMNS), np.float32)
    return table @ directions / np.sqrt(_SKETCH_COLUMNS)


def _components(points: Array) -> Array:
    """The leading principal components, two at least, of the points with their outliers drawn in."""
    tame = points.astype(np.float64)
    tame = tame.clip(*_fences(tame))
    tame -= tame.mean(axis=0)
    tame /= np.abs(tame).max() or 1
    few, count = tame[:_AXES_POINTS], min(_COMPONENTS, tame.shape[1])
    axes = principal_axes(lambda basis: few.T @ (few @ basis), tame.shape[1], count, np.random.default_rng(0))
    components = tame @ axes
    return np.pad(components, ((0, 0), (0, max(0, 2 - components.shape[1]))))


def _neighbourhoods(points: Array, labels: Array) -> tuple[float, float]:
    """The share of near neighbours that are of a point's own cluster, and how far off they usually lie."""
    from scipy.spatial import KDTree

    asked = slice(1000)
    distances, nearest = KDTree(points).query(points[asked], _NEIGHBOURS + 1)
    return float(np.mean(labels[nearest[:, 1:4]] == labels[asked, None])), float(np.median(distances[:, -1]))


def _fences(values: Array) -> tuple[Array, Array]:
    """The range of the values, less those that lie far beyond the bulk of them."""
    ordered, trimmed = np.sort(values, axis=0), min(max(2, len(values) // 100), (len(values) - 1) // 4)
    low, high = ordered[trimmed], ordered[-1 - trimmed]
    room = np.where(high > low, 0.25 * (high - low), np.inf)
    return np.maximum(ordered[0], low - room), np.minimum(ordered[-1], high + room)


def _framed(values: Array) -> Array:
    """From 0 to 1, with outliers drawn in to the margin."""
    low, high = _fences(values)
    if high == low:
        return np.full(len(values), 0.5)
    scaled = (values - low) / (high - low)
    inside = scaled.clip(0, 1)
    return 0.04 + 0.92 * inside + 0.03 * np.tanh((scaled - inside) / 0.1)


_PERPLEXITY, _TSNE_NEIGHBOURS = 20, 40
_STEPS, _EXAGGERATED_STEPS, _EXAGGERATION = 350, 120, 6.0
_REPELLING_POINTS = 1024  # a multiple of every WIDTH
_FAR_AWAY = 1e6


def embed_in_plane(points: Array) -> Array:
    """Return two coordinates for each point. The first two columns of `points` give the start."""
    n_points, rng = len(points), np.random.default_rng(0)
    neighbours, affinities = _affinities(Centring.of(points)(points))
    places = 1e-2 * points[:, :2] / (points[:, 0].std() or 1) + rng.normal(0, 1e-4, (n_points, 2))
    places = places.astype(np.float32)
    velocity, gains = np.zeros_like(places), np.ones_like(places)
    attraction, repulsion = np.empty_like(places), np.empty_like(places)
    rate = max(n_points / _EXAGGERATION, 50)

    for step in range(_STEPS):
        is_early = step < _EXAGGERATED_STEPS
        _attract(places, neighbours, affinities, attraction)
        others = places[rng.permutation(n_points)[:_REPELLING_POINTS]]
        padded = np.pad(others, ((0, -len(others) % WIDTH), (0, 0)), constant_values=_FAR_AWAY)
        repulsion_total = _repel(places, in_lanes(padded), repulsion) - len(others)  # no point repels itself
        gradient = (_EXAGGERATION if is_early else 1) * attraction - repulsion / max(repulsion_total, 1e-6)

        gains = np.where(velocity * gradient < 0, gains + 0.2, np.maximum(0.8 * gains, 0.01))
        velocity = (0.5 if is_early else 0.8) * velocity - rate * gains * gradient
        places += velocity
    return places


def _affinities(points: Array) -> tuple[Array, Array]:
    """Each point's nearest neighbours, and Gaussian weights on them that have the wanted perplexity."""
    neighbours, d2 = Lists(points)(points, min(_TSNE_NEIGHBOURS + 1, len(points)))
    neighbours, d2 = np.ascontiguousarray(neighbours[:, 1:]), d2[:, 1:].astype(np.float64)
    excess = d2 - d2[:, :1]
    excess /= np.median(excess, axis=1, keepdims=True) + 1e-30
    log_precision, stride = np.zeros((len(points), 1)), 4.0
    for _ in range(10):
        weights = np.exp(-np.exp(log_precision) * excess) + 1e-30
        weights /= weights.sum(axis=1, keepdims=True)
        entropy = -(weights * np.log(weights)).sum(axis=1, keepdims=True)
        log_precision += np.where(entropy > np.log(_PERPLEXITY), stride, -stride)
        stride /= 2
    return neighbours, (weights / (2 * len(points))).astype(np.float32)


@in_place
def _attract(places: Array, neighbours: Array, affinities: Array, forces: Array) -> None:
    for i in range(len(places)):
        forces[i, 0] = forces[i, 1] = 0
    for i in range(len(places)):
        for rank in range(neighbours.shape[1]):
            j = np.uintp(neighbours[i, rank])
            dx, dy = places[i, 0] - places[j, 0], places[i, 1] - places[j, 1]
            pull = affinities[i, rank] / (np.float32(1) + dx * dx + dy * dy)
            forces[i, 0] += pull * dx
            forces[i, 1] += pull * dy
            forces[j, 0] -= pull * dx
            forces[j, 1] -= pull * dy


@in_place
def _repel(places: Array, others: Array, forces: Array) -> float:
    """Fill in Σ q² (y - y') over the others, with q the Cauchy kernel, and return the sum of all the q."""
    kernel_sum = 0.0
    for i in range(len(places)):
        along_x = along_y = kernels = splat(0.0)
        for block in range(0, len(others), 2):
            dx, dy = places[i, 0] - load(others, block), places[i, 1] - load(others, block + 1)
            kernel = 1.0 / fma(dx, dx, fma(dy, dy, 1.0))
            along_x, along_y = fma(kernel * kernel, dx, along_x), fma(kernel * kernel, dy, along_y)
            kernels = kernels + kernel
        forces[i, 0], forces[i, 1] = total(along_x), total(along_y)
        kernel_sum += total(kernels)
    return kernel_sum
