"""What the page shows of a result on a grid: its pixels, and its clusters' spectra."""

import base64
import math
import zlib
from typing import Any

import numpy as np

from bigfkc.descriptions.picking import read_rows
from bigfkc.descriptions.traits import quartiles
from bigfkc.jobs.describing.survey import Survey
from bigfkc.storage.blocks import Box
from bigfkc.storage.export.stored_result import StoredResult
from bigfkc.values import Array

CURVE_WIDTH, CURVE_HEIGHT = 1000, 300
_PIXELS, _LAYERS_TRIED = 720, 5  # along a side; of a cube
_CURVES, _CURVE_BANDS, _TICKS = 20, 160, 13


def pixels_of(found: Survey) -> dict[str, Any] | None:
    """The last two axes, thinned, at the fullest of a few positions on the other axes."""
    stored, levels = found.stored, found.evidence.levels
    grid, dims = stored.labels.shape, stored.dims
    if len(grid) < 2:
        return None
    step, layers = -(-max(grid[-2:]) // _PIXELS), math.prod(grid[:-2])
    tried = np.linspace(0, layers - 1, min(layers, _LAYERS_TRIED)).astype(int)
    positions = [tuple(map(int, np.unravel_index(layer, grid[:-2]))) for layer in tried]
    planes = ((position, _plane(stored, levels.array, position, step)) for position in positions)
    position, units = max(planes, key=lambda pair: (pair[1] >= 0).sum())
    layers_shown = [(levels.clusters(units.astype(int)) + 1).astype("<u2")]
    if "memberships" in stored.arrays:
        # In steps of 4%, which halves the page and which no eye can tell.
        tops = np.nan_to_num(_plane(stored, "memberships", position, step))
        layers_shown.append((4 * np.rint(25 * tops)).astype(np.uint8))
    down, across = dims[-2:]
    if down.lower() in ("x", "lon", "longitude"):
        layers_shown, down, across = [layer.T for layer in layers_shown], across, down
    axis = stored.coordinate(down)
    if axis is not None and axis.is_numeric and (ends := axis.whole())[0] < ends[-1]:
        layers_shown = [layer[::-1] for layer in layers_shown]  # north is up
    at = "".join(f", at {dim} index {index}" for dim, index in zip(dims, position, strict=False))
    clusters, *certainties = (base64.b64encode(zlib.compress(a.tobytes())).decode() for a in layers_shown)
    return {
        "caption": f"{down} by {across}{at}" + f", one pixel in {step} each way" * (step > 1),
        "height": layers_shown[0].shape[0],
        "width": layers_shown[0].shape[1],
        "clusters": clusters,
        "certainties": next(iter(certainties), None),
    }


def _plane(stored: StoredResult, name: str, position: tuple[int, ...], step: int) -> Array:
    """Every `step`-th pixel's largest value, read a block at a time."""
    plane = np.empty([-(-length // step) for length in stored.labels.shape[-2:]], np.float32)
    for block in stored.blocks:
        if all(a <= index < b for a, index, b in zip(block.start, position, block.stop, strict=False)):
            box = Box((*position, *block.start[-2:]), (*(i + 1 for i in position), *block.stop[-2:]))
            values = read_rows(stored.arrays[name], box).reshape(*box.shape[-2:], -1)
            kept = values[tuple(slice(-start % step, None, step) for start in box.start[-2:])].max(axis=-1)
            top, left = (-(-start // step) for start in box.start[-2:])
            plane[top : top + kept.shape[0], left : left + kept.shape[1]] = kept
    return plane


def spectra_of(found: Survey, level: int) -> dict[str, Any] | None:
    """The largest clusters' medians across the bands, each inside its quartiles, as SVG points."""
    from matplotlib.ticker import MaxNLocator

    features, sample = found.features, found.evidence.sample
    if found.stored.labels.shape[1:] == () or features is None or len(features.names) < 2:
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
    ticks = MaxNLocator(5).tick_values(curves.min(), curves.max())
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
