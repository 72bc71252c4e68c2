"""What the page shows of a result on a grid: its pixels, and its clusters' spectra."""

import base64
import math
import zlib
from typing import Any

import numpy as np

from bigfkc.descriptions.levels import Levels
from bigfkc.descriptions.survey import Survey
from bigfkc.descriptions.traits import quartiles
from bigfkc.descriptions.wording import shortened
from bigfkc.report.charts import Axis, Chart
from bigfkc.storage.blocks import Box
from bigfkc.storage.formats.cf_conventions import map_axes
from bigfkc.storage.results.reader import ResultReader
from bigfkc.values import Array

_PIXELS, _LAYERS_TRIED = 720, 5  # along a side; of a cube
_CURVES, _CURVE_BANDS, _TICKS = 20, 160, 10


def pixels_of(found: Survey) -> dict[str, Any] | None:
    """The map's two axes, thinned, at the fullest of a few positions on the other axes."""
    stored, levels = found.stored, found.evidence.levels
    grid, dims = stored.labels.shape, stored.dims
    if len(grid) < 2:
        return None
    down, across = axes = map_axes(grid, dims, stored.arrays)
    others = [axis for axis in range(len(grid)) if axis not in axes]
    step, lengths = -(-max(grid[down], grid[across]) // _PIXELS), [grid[axis] for axis in others]
    tried = np.unique(np.linspace(0, math.prod(lengths) - 1, _LAYERS_TRIED).astype(int))
    positions = [dict(zip(others, map(int, np.unravel_index(i, lengths)), strict=True)) for i in tried]
    planes = ((position, _planes(stored, levels, position, step, [])) for position in positions)
    position = max(planes, key=lambda pair: (pair[1][0] >= 0).sum())[0]
    # A finer level's clusters either have the certainty of the result's own, or none.
    summed = [
        level for level in levels.tables if level <= levels.own_level and "memberships" in stored.arrays
    ]
    finest, *sums = _planes(stored, levels, position, step, summed)
    # In steps of 4%, which halves the page and which no eye can tell.
    layers = [(finest + 1).astype("<u2"), *((4 * np.rint(25 * own)).astype(np.uint8) for own in sums)]
    layers = [layer.T if down > across else layer for layer in layers]
    northing = stored.coordinate(dims[down])
    if northing is not None and northing.is_numeric and (ends := northing.whole())[0] < ends[-1]:
        layers = [layer[::-1] for layer in layers]  # north is up
    at = "".join(f", at {dims[axis]} index {index}" for axis, index in position.items())
    clusters, *certainties = (base64.b64encode(zlib.compress(layer.tobytes())).decode() for layer in layers)
    return {
        "caption": f"{grid[down]:,} by {grid[across]:,} pixels{at}"
        + f", one in {step} each way" * (step > 1),
        "height": layers[0].shape[0],
        "width": layers[0].shape[1],
        "clusters": clusters,
        "certainties": dict(zip(summed, certainties, strict=True)),
    }


def _planes(
    stored: ResultReader, levels: Levels, position: dict[int, int], step: int, summed: list[int]
) -> Array:
    """Every `step`-th pixel's finest cluster, then its certainty at each of these levels, a block at a time.

    `position` is on all axes but two.
    """
    grid = stored.labels.shape
    axes = [axis for axis in range(len(grid)) if axis not in position]
    planes = np.empty([1 + len(summed), *(-(-grid[axis] // step) for axis in axes)], np.float32)
    names = [levels.array, *(["memberships", "membership_clusters"] if summed else [])]
    for block in stored.blocks:
        if all(block.start[axis] <= index < block.stop[axis] for axis, index in position.items()):
            start = tuple(position.get(axis, first) for axis, first in enumerate(block.start))
            stop = tuple(position.get(axis, end - 1) + 1 for axis, end in enumerate(block.stop))
            box = Box(start, stop)
            kept = np.arange(box.size).reshape([box.shape[axis] for axis in axes])
            kept = kept[tuple(slice(-start[axis] % step, None, step) for axis in axes)]
            units, *u = (stored.read_array(n, box)[kept.ravel()] for n in names if n in stored.arrays)
            clusters = levels.clusters(units)
            values = [clusters, *(np.nan_to_num(levels.certainties(level, clusters, *u)) for level in summed)]
            top, left = (-(-start[axis] // step) for axis in axes)
            planes[:, top : top + kept.shape[0], left : left + kept.shape[1]] = np.reshape(
                values, (len(values), *kept.shape)
            )
    return planes


def spectra_of(found: Survey, level: int) -> Chart | None:
    """The largest clusters' medians across the bands, each inside its quartiles."""
    features, sample = found.features, found.evidence.sample
    if len(found.stored.dims) < 2 or features is None or len(features.names) < 2:
        return None
    bands = np.unique(np.linspace(0, len(features.names) - 1, _CURVE_BANDS).round().astype(int))
    labels = found.evidence.levels.parents(level)[sample.clusters]
    largest = [c for c in np.argsort(-found.evidence.sizes(level), kind="stable")[:_CURVES] if c in labels]
    if not largest:
        return None
    members = (
        (features.dense(sample.rows[labels == c], bands), sample.weights[labels == c]) for c in largest
    )
    curves = np.array([[quartiles(x, weights) for x in values.T] for values, weights in members], float)
    curves = np.nan_to_num(curves)  # (clusters, bands, 3)
    lows, highs = curves.min(axis=(0, 2)), curves.max(axis=(0, 2))
    # Variables in different units share no axis; the bands of a spectrum do, though a few may be dark.
    if rescaled := bool(np.median(highs - lows) < 0.1 * (highs.max() - lows.min()) and len(bands) < 10):
        curves = (curves - lows[:, None]) / np.where(highs > lows, highs - lows, 1)[:, None]
    named = bands[:: -(-len(bands) // _TICKS)].tolist()
    names = {band: shortened(features.names[band].removeprefix("feature"), 10) for band in named}
    chart = Chart(Axis(0, bands[-1], names), Axis.around(curves), "band")
    chart.marks["rescaled"] = rescaled
    chart.marks["curves"] = [
        {
            "cluster": int(cluster),
            "median": chart.points(bands, curve[:, 1]),
            "spread": chart.points(np.r_[bands, bands[::-1]], np.r_[curve[:, 0], curve[::-1, 2]]),
        }
        for cluster, curve in zip(largest, curves, strict=True)
    ]
    return chart
