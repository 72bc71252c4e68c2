"""The page's map: sampled rows laid out on a plane, so that their clusters can be told apart.

The last resort is t-SNE for a few thousand points, which is quick enough to run for every page. Its
attraction between neighbours is exact. Its repulsion comes from a different sample of the points in each
step, which stands for all of them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bigfkc.descriptions.levels import Levels
from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.picking import get_listed_memberships
from bigfkc.descriptions.survey import Survey
from bigfkc.engine.drift.reference import make_tile_slices
from bigfkc.engine.fitted import Fitted
from bigfkc.model import COARSE_LEVEL
from bigfkc.neighbours.lists import Lists
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.lanes import WIDTH, fma, in_place, load, pack_lanes, reduce_sum, splat
from bigfkc.numerics.products import principal_axes
from bigfkc.storage.results.reader import ResultReader
from bigfkc.values import Array

SIDE = 10_000  # of the square whose integer coordinates the points are rounded to
_MIN_PURITY = 0.92  # the share of neighbours in a point's cluster, at which clusters count as separated
_PURITY_QUERIES = 1000
_N_NEIGHBOURS = 10
_MAX_COMPONENTS = 50
_MAX_PCA_POINTS = 2000
_MAX_FEATURES = 512
_SKETCH_COLUMNS = 48
_JITTER = 0.025  # of a layout's spread

_TSNE_POINTS = 3000
_TSNE_POINTS_PER_CLUSTER = 5  # if that makes more
_TSNE_NEIGHBOURS = 40
_PERPLEXITY = 20
_N_STEPS = 350
_N_EXAGGERATED_STEPS = 120
_EXAGGERATION = 6.0
_REPELLING_POINTS = 1024  # a multiple of every WIDTH
_FAR_AWAY = 1e6


def build_map(survey: Survey, fitted: Fitted | None) -> dict[str, Any] | None:
    """Return the page's data for the points: coordinates, rows, finest clusters, and certainty by level."""
    sample, levels = survey.evidence.sample, survey.evidence.levels
    rows, finest = sample.rows[survey.mapped], sample.clusters[survey.mapped]
    if not len(rows) or survey.features is None:
        return None
    if fitted is not None:
        points = survey.points
        if points is None:
            points = fitted.preparation(survey.features.take_rows(rows))
        tiles = _compute_memberships(fitted, points)
    else:
        measures = survey.features.drop_categories()
        if not measures.names or "memberships" not in survey.reader.arrays:
            return None
        points = _standardise(measures, rows)
        tiles = iter([(slice(None), *_read_memberships(survey.reader, rows))])

    # The layout is chosen to separate the clusters of one level.
    layout_level = levels.fitted_level
    if layout_level not in levels.tables:
        layout_level = min(levels.tables, key=lambda level: abs(level - COARSE_LEVEL))
    # With thousands of clusters all the memberships would not fit, so each tile is reduced at once.
    certainties = {level: np.empty(len(rows)) for level in levels.tables}
    sketches = []
    for tile, u, listed in tiles:
        for level, certainty in certainties.items():
            certainty[tile] = levels.compute_certainties(level, finest[tile], u, listed)
        sketches.append(_project_randomly(np.sqrt(_expand_memberships(u, listed, levels, layout_level))))

    umap = None if survey.umap is None else survey.umap.take_rows(rows)[:, :2]
    if umap is not None and umap.shape[1] == 2 and np.isfinite(umap).all():
        xy, kind = umap, "own"
    else:
        lay_out = fitted.model.layout if fitted else lambda points: None
        labels = levels.find_parents(layout_level)[finest]
        xy, kind = _choose_layout(points, np.concatenate(sketches), labels, lay_out)
    x, y = (np.rint(SIDE * _scale_to_frame(axis.astype(np.float64))).astype(int).tolist() for axis in xy.T)
    drawn = slice(len(xy))
    return {
        "kind": kind,
        "x": x,
        "y": y,
        "rows": rows[drawn].tolist() if survey.evidence.has_input else None,
        "clusters": finest[drawn].tolist(),
        "certainties": {
            level: np.rint(100 * certainty[drawn]).astype(int).tolist()
            for level, certainty in certainties.items()
        },
    }


def _compute_memberships(fitted: Fitted, points: Array) -> Iterator[tuple[slice, Array, Array | None]]:
    """Yield tiles of the points' memberships, and their clusters if only some are listed."""
    for tile in make_tile_slices(points, fitted.n_clusters):
        answer = fitted.model.briefly(points[tile])
        yield tile, get_listed_memberships(answer), answer.listed


def _read_memberships(reader: ResultReader, rows: Array) -> tuple[Array, Array | None]:
    """Read these rows' stored memberships, and their clusters if only some are listed."""
    tables = {
        name: np.zeros((len(rows), reader.arrays[name].shape[-1]), reader.arrays[name].dtype)
        for name in ("memberships", "membership_clusters")
        if name in reader.arrays
    }
    for box in reader.blocks:
        block_rows = box.row_numbers(reader.blocks.grid)
        _, in_rows, in_block = np.intersect1d(rows, block_rows, assume_unique=True, return_indices=True)
        if len(in_rows):
            for name, table in tables.items():
                table[in_rows] = reader.read_array(name, box)[in_block]
    return tables["memberships"], tables.get("membership_clusters")


def _expand_memberships(u: Array, listed: Array | None, levels: Levels, level: int) -> Array:
    """Sum listed memberships into a column for each cluster of `level`, which is fitted or coarser."""
    if listed is None:
        return u
    containers = np.zeros(levels.n_fitted, np.intp)
    containers[levels.fitted_table] = levels.tables[level]
    table = np.zeros((len(u), levels.count_clusters(level)), np.float32)
    np.add.at(table, (np.arange(len(u))[:, None], containers[listed]), u)
    return table


def _standardise(measures: Measures, rows: Array) -> Array:
    """Scale the features of a prediction whose fit, and so whose scaling, is not available."""
    n_features = len(measures.names)
    values = measures.take_dense(rows, range(0, n_features, 1 + n_features // _MAX_FEATURES))
    values = np.ma.masked_invalid(values.astype(np.float64))
    return np.ma.filled((values - values.mean(axis=0)) / values.std(axis=0), 0)


def _choose_layout(
    points: Array, sketch: Array, labels: Array, lay_out: Callable[[Array], Array | None]
) -> tuple[Array, str]:
    """Return the simplest layout that separates the clusters, and its kind. It may omit the later points.

    `sketch` holds the square roots of the points' memberships, in few columns. `lay_out` is the model's.
    """
    if points.shape[1] == 1:
        return np.c_[points, np.random.default_rng(0).random(len(points))], "line"
    if points.shape[1] == 2:
        return points, "plane"
    components = _compute_components(points)
    if len(points) <= 5 * _N_NEIGHBOURS or _is_separated(components[:, :2], labels):
        return components[:, :2], "components"
    if (layout := lay_out(points)) is not None:
        # A model may put many rows on one spot, where they would hide each other and pass for neighbours.
        components = _compute_components(layout)
        components += np.random.default_rng(0).normal(0, _JITTER * components[:, 0].std(), components.shape)
        if _is_separated(components[:, :2], labels):
            return components[:, :2], "layout"
    embedded = slice(max(_TSNE_POINTS, _TSNE_POINTS_PER_CLUSTER * len(np.unique(labels))))
    purity, radius = _measure_neighbourhoods(components[embedded], labels[embedded])
    if purity < _MIN_PURITY:  # The clusters touch, so let their memberships draw them apart.
        components = np.c_[components[embedded], 0.7 * radius * sketch[embedded]]
    return embed_in_plane(components[embedded]), "embedding"


def _project_randomly(table: Array) -> Array:
    """Reduce a wide table to a few columns, with nearly the same distances between its rows."""
    if table.shape[1] <= _SKETCH_COLUMNS:
        return table
    directions = np.random.default_rng(0).standard_normal((table.shape[1], _SKETCH_COLUMNS), np.float32)
    return table @ directions / np.sqrt(_SKETCH_COLUMNS)


def _compute_components(points: Array) -> Array:
    """Return at least two leading principal components of the points, after clipping their outliers."""
    clipped = points.astype(np.float64)
    clipped = clipped.clip(*_find_fences(clipped))
    clipped -= clipped.mean(axis=0)
    clipped /= np.abs(clipped).max() or 1
    sample = clipped[:_MAX_PCA_POINTS]
    n_features = clipped.shape[1]
    n_axes = min(_MAX_COMPONENTS, n_features)
    rng = np.random.default_rng(0)
    axes = principal_axes(lambda basis: sample.T @ (sample @ basis), n_features, n_axes, rng)
    components = clipped @ axes
    return np.pad(components, ((0, 0), (0, max(0, 2 - components.shape[1]))))


def _is_separated(points: Array, labels: Array) -> bool:
    purity, _ = _measure_neighbourhoods(points, labels)
    return purity >= _MIN_PURITY


def _measure_neighbourhoods(points: Array, labels: Array) -> tuple[float, float]:
    """Return the share of the three nearest neighbours in a point's cluster, and a neighbourhood's radius."""
    from scipy.spatial import KDTree

    distances, nearest = KDTree(points).query(points[:_PURITY_QUERIES], _N_NEIGHBOURS + 1)
    purity = np.mean(labels[nearest[:, 1:4]] == labels[:_PURITY_QUERIES, None])
    return float(purity), float(np.median(distances[:, -1]))


def _find_fences(values: Array) -> tuple[Array, Array]:
    """Return the range of the values, without those that lie far beyond the bulk of them."""
    ordered = np.sort(values, axis=0)
    n_trimmed = min(max(2, len(values) // 100), (len(values) - 1) // 4)
    low, high = ordered[n_trimmed], ordered[-1 - n_trimmed]
    margin = np.where(high > low, 0.25 * (high - low), np.inf)
    return np.maximum(ordered[0], low - margin), np.minimum(ordered[-1], high + margin)


def _scale_to_frame(values: Array) -> Array:
    """Scale values to lie between 0 and 1, with outliers drawn in to the margin."""
    low, high = _find_fences(values)
    if high == low:
        return np.full(len(values), 0.5)
    scaled = (values - low) / (high - low)
    inside = scaled.clip(0, 1)
    return 0.04 + 0.92 * inside + 0.03 * np.tanh((scaled - inside) / 0.1)


def embed_in_plane(points: Array) -> Array:
    """Return two t-SNE coordinates for each point. The first two columns of `points` give the start."""
    n_points = len(points)
    rng = np.random.default_rng(0)
    neighbours, affinities = _compute_affinities(Centring.fit(points)(points))
    xy = 1e-2 * points[:, :2] / (points[:, 0].std() or 1) + rng.normal(0, 1e-4, (n_points, 2))
    xy = xy.astype(np.float32)
    velocity, gains = np.zeros_like(xy), np.ones_like(xy)
    attraction, repulsion = np.empty_like(xy), np.empty_like(xy)
    learning_rate = max(n_points / _EXAGGERATION, 50)

    for step in range(_N_STEPS):
        is_early = step < _N_EXAGGERATED_STEPS
        _attract(xy, neighbours, affinities, attraction)
        others = xy[rng.permutation(n_points)[:_REPELLING_POINTS]]
        padded = np.pad(others, ((0, -len(others) % WIDTH), (0, 0)), constant_values=_FAR_AWAY)
        kernel_sum = _repel(xy, pack_lanes(padded), repulsion) - len(others)  # No point repels itself.
        gradient = (_EXAGGERATION if is_early else 1) * attraction - repulsion / max(kernel_sum, 1e-6)

        gains = np.where(velocity * gradient < 0, gains + 0.2, np.maximum(0.8 * gains, 0.01))
        momentum = 0.5 if is_early else 0.8
        velocity = momentum * velocity - learning_rate * gains * gradient
        xy += velocity
    return xy


def _compute_affinities(points: Array) -> tuple[Array, Array]:
    """Return each point's nearest neighbours, and Gaussian weights on them with the wanted perplexity."""
    neighbours, d2 = Lists(points)(points, min(_TSNE_NEIGHBOURS + 1, len(points)))
    neighbours = np.ascontiguousarray(neighbours[:, 1:])
    d2 = d2[:, 1:].astype(np.float64)
    excess = d2 - d2[:, :1]
    excess /= np.median(excess, axis=1, keepdims=True) + 1e-30
    # Each point's precision is found by bisection.
    log_precision = np.zeros((len(points), 1))
    stride = 4.0
    for _ in range(10):
        weights = np.exp(-np.exp(log_precision) * excess) + 1e-30
        weights /= weights.sum(axis=1, keepdims=True)
        entropy = -(weights * np.log(weights)).sum(axis=1, keepdims=True)
        log_precision += np.where(entropy > np.log(_PERPLEXITY), stride, -stride)
        stride /= 2
    return neighbours, (weights / (2 * len(points))).astype(np.float32)


@in_place
def _attract(xy: Array, neighbours: Array, affinities: Array, forces: Array) -> None:
    """Fill `forces` with Σ p q (y - y') over the neighbours, with p the affinity and q the Cauchy kernel."""
    for i in range(len(xy)):
        forces[i, 0] = forces[i, 1] = 0
    for i in range(len(xy)):
        for rank in range(neighbours.shape[1]):
            j = np.uintp(neighbours[i, rank])
            dx, dy = xy[i, 0] - xy[j, 0], xy[i, 1] - xy[j, 1]
            pull = affinities[i, rank] / (np.float32(1) + dx * dx + dy * dy)
            forces[i, 0] += pull * dx
            forces[i, 1] += pull * dy
            forces[j, 0] -= pull * dx
            forces[j, 1] -= pull * dy


@in_place
def _repel(xy: Array, others: Array, forces: Array) -> float:
    """Fill `forces` with Σ q² (y - y') over the others, with q the Cauchy kernel. Return the sum of all q."""
    kernel_sum = 0.0
    for i in range(len(xy)):
        force_x = force_y = kernels = splat(0.0)
        for block in range(0, len(others), 2):
            dx, dy = xy[i, 0] - load(others, block), xy[i, 1] - load(others, block + 1)
            kernel = 1.0 / fma(dx, dx, fma(dy, dy, 1.0))
            force_x, force_y = fma(kernel * kernel, dx, force_x), fma(kernel * kernel, dy, force_y)
            kernels = kernels + kernel
        forces[i, 0], forces[i, 1] = reduce_sum(force_x), reduce_sum(force_y)
        kernel_sum += reduce_sum(kernels)
    return kernel_sum
