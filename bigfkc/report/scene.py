"""What the page shows of a result on a grid: its pixels, and its clusters' spectra."""

import base64
import math
import zlib
from typing import Any

import numpy as np

from bigfkc.descriptions.picking import read_rows
from bigfkc.descriptions.survey import Survey
from bigfkc.descriptions.traits import quartiles
from bigfkc.storage.blocks import Box
from bigfkc.storage.export.stored_result import StoredResult
from bigfkc.storage.formats.grids.axes import map_axes
from bigfkc.values import Array

CURVE_WIDTH, CURVE_HEIGHT = 1000, 300
_PIXELS, _LAYERS_TRIED = 720, 5  # along a side; of a cube
_CURVES, _CURVE_BANDS, _TICKS = 20, 160, 13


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
    planes = ((position, _plane(stored, levels.array, position, step)) for position in positions)
    position, units = max(planes, key=lambda pair: (pair[1] >= 0).sum())
    layers = [(levels.clusters(units.astype(int)) + 1).astype("<u2")]
    if "memberships" in stored.arrays:
        # In steps of 4%, which halves the page and which no eye can tell.
        tops = np.nan_to_num(_plane(stored, "memberships", position, step))
        layers.append((4 * np.rint(25 * tops)).astype(np.uint8))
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
        "certainties": next(iter(certainties), None),
    }


def _plane(stored: StoredResult, name: str, position: dict[int, int], step: int) -> Array:
    """Every `step`-th pixel's largest value, at this position on all axes but two, read a block at a time."""
    grid = stored.labels.shape
    axes = [axis for axis in range(len(grid)) if axis not in position]
    plane = np.empty([-(-grid[axis] // step) for axis in axes], np.float32)
    for block in stored.blocks:
        if all(block.start[axis] <= index < block.stop[axis] for axis, index in position.items()):
            start = tuple(position.get(axis, first) for axis, first in enumerate(block.start))
            stop = tuple(position.get(axis, end - 1) + 1 for axis, end in enumerate(block.stop))
            box = Box(start, stop)
            values = read_rows(stored.arrays[name], box).reshape(*(box.shape[axis] for axis in axes), -1)
            kept = values[tuple(slice(-start[axis] % step, None, step) for axis in axes)].max(axis=-1)
            top, left = (-(-start[axis] // step) for axis in axes)
            plane[top : top + kept.shape[0], left : left + kept.shape[1]] = kept
    return plane


def spectra_of(found: Survey, level: int) -> dict[str, Any] | None:
    """The largest clusters' medians across the bands, each inside its quartiles, as SVG points."""
    from matplotlib.ticker import MaxNLocator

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
    ticks = np.asarray(MaxNLocator(5, steps=[1, 2, 5]).tick_values(curves.min(), curves.max()))
    x = CURVE_WIDTH * bands / bands[-1]

    def height(values: Array) -> Array:
        return CURVE_HEIGHT * (ticks[-1] - values) / (ticks[-1] - ticks[0])

    def points(xs: Array, values: Array) -> str:
        return " ".join(f"{a:.0f},{b:.1f}" for a, b in zip(xs, height(values), strict=True))

    return {
        "rescaled": rescaled,
        "curves": [
            {
                "cluster": int(cluster),
                "median": points(x, curve[:, 1]),
                "spread": points(np.r_[x, x[::-1]], np.r_[curve[:, 0], curve[::-1, 2]]),
            }
            for cluster, curve in zip(largest, curves, strict=True)
        ],
        "bands": [(round(x[i]), features.names[bands[i]]) for i in range(0, len(x), -(-len(x) // _TICKS))],
        "ticks": list(zip(height(ticks).round(1).tolist(), ticks.tolist(), strict=True)),
    }
