"""What the page shows of a result on a grid: its pixels, and its clusters' spectra."""

import base64
import math
import zlib
from typing import Any

import numpy as np

from bigfkc.descriptions.levels import Levels
from bigfkc.descriptions.survey import Survey
from bigfkc.descriptions.traits import compute_quartiles
from bigfkc.descriptions.wording import shorten
from bigfkc.report.charts import Axis, Chart
from bigfkc.storage.blocks import Box
from bigfkc.storage.formats.cf_conventions import find_map_axes
from bigfkc.storage.results.reader import ResultReader
from bigfkc.values import Array

_MAX_SIDE_PIXELS = 720  # along a side of the picture
_MAX_SLICES_TRIED = 5  # of a cube
_MAX_SPECTRA = 20
_MAX_SPECTRUM_BANDS = 160
_MAX_BAND_TICKS = 10


def build_scene(survey: Survey) -> dict[str, Any] | None:
    """Return the page's data for a downsampled picture of the grid, or None if the rows are not on a grid."""
    reader, levels = survey.reader, survey.evidence.levels
    grid, dims = reader.labels.shape, reader.dims
    if len(grid) < 2:
        return None
    down, across = find_map_axes(grid, dims, reader.arrays)
    step = math.ceil(max(grid[down], grid[across]) / _MAX_SIDE_PIXELS)
    position = _choose_slice(reader, levels, (down, across), step)
    # A finer level needs no layer: its clusters have either the certainty of the fitted ones, or none.
    has_memberships = "memberships" in reader.arrays
    certainty_levels = [level for level in levels.tables if level <= levels.fitted_level and has_memberships]
    finest, *certainties = _read_layers(reader, levels, position, step, certainty_levels)

    layers = [(finest + 1).astype("<u2")]
    # Certainty is rounded to steps of 4%, which halves the page and makes no visible difference.
    layers += [(4 * np.rint(25 * certainty)).astype(np.uint8) for certainty in certainties]
    if down > across:
        layers = [layer.T for layer in layers]
    northing = reader.get_coordinate(dims[down])
    if northing is not None and northing.is_numeric:
        values = northing.read_whole()
        if values[0] < values[-1]:  # Put north at the top.
            layers = [layer[::-1] for layer in layers]
    packed = [base64.b64encode(zlib.compress(layer.tobytes())).decode() for layer in layers]

    caption = f"{grid[down]:,} by {grid[across]:,} pixels"
    caption += "".join(f", at {dims[axis]} index {index}" for axis, index in position.items())
    if step > 1:
        caption += f", one in {step} each way"
    return {
        "caption": caption,
        "height": layers[0].shape[0],
        "width": layers[0].shape[1],
        "clusters": packed[0],
        "certainties": dict(zip(certainty_levels, packed[1:], strict=True)),
    }


def _choose_slice(
    reader: ResultReader, levels: Levels, shown_axes: tuple[int, int], step: int
) -> dict[int, int]:
    """Return an index on each of the other axes: of a few slices, the one with the most labelled pixels."""
    grid = reader.labels.shape
    other_axes = [axis for axis in range(len(grid)) if axis not in shown_axes]
    lengths = [grid[axis] for axis in other_axes]
    tried = np.unique(np.linspace(0, math.prod(lengths) - 1, _MAX_SLICES_TRIED).astype(int))
    positions = [dict(zip(other_axes, map(int, np.unravel_index(i, lengths)), strict=True)) for i in tried]
    n_labelled = [(_read_layers(reader, levels, position, step, [])[0] >= 0).sum() for position in positions]
    return positions[np.argmax(n_labelled)]


def _read_layers(
    reader: ResultReader, levels: Levels, position: dict[int, int], step: int, certainty_levels: list[int]
) -> Array:
    """Read every `step`-th pixel of a slice, a block at a time. `position` fixes all axes but two.

    The first layer holds the pixels' finest clusters, and the others their certainty at each of these levels.
    """
    grid = reader.labels.shape
    axes = [axis for axis in range(len(grid)) if axis not in position]
    shape = [math.ceil(grid[axis] / step) for axis in axes]
    layers = np.empty([1 + len(certainty_levels), *shape], np.float32)
    names = ["memberships", "membership_clusters"] if certainty_levels else []
    for block in reader.blocks:
        if not all(block.start[axis] <= index < block.stop[axis] for axis, index in position.items()):
            continue
        start = tuple(position.get(axis, first) for axis, first in enumerate(block.start))
        stop = tuple(position.get(axis, end - 1) + 1 for axis, end in enumerate(block.stop))
        box = Box(start, stop)
        kept = np.arange(box.size).reshape([box.shape[axis] for axis in axes])
        kept = kept[tuple(slice(-start[axis] % step, None, step) for axis in axes)]
        finest = levels.find_finest(reader.read_array(levels.array_name, box)[kept.ravel()])
        memberships = [reader.read_array(name, box)[kept.ravel()] for name in names if name in reader.arrays]
        top, left = (math.ceil(start[axis] / step) for axis in axes)
        window = layers[:, top : top + kept.shape[0], left : left + kept.shape[1]]
        window[0] = finest.reshape(kept.shape)
        for layer, level in enumerate(certainty_levels, start=1):
            certainty = levels.compute_certainties(level, finest, *memberships)
            window[layer] = np.nan_to_num(certainty, neginf=0).reshape(kept.shape)
    return layers


def plot_spectra(survey: Survey, level: int) -> Chart | None:
    """Plot the largest clusters' medians across the bands, each between its quartiles."""
    features, evidence = survey.features, survey.evidence
    if len(survey.reader.dims) < 2 or features is None or len(features.names) < 2:
        return None
    bands = np.unique(np.linspace(0, len(features.names) - 1, _MAX_SPECTRUM_BANDS).round().astype(int))
    sample = evidence.sample
    labels = evidence.levels.find_parents(level)[sample.clusters]
    by_size = np.argsort(-evidence.count_rows(level), kind="stable")[:_MAX_SPECTRA]
    largest = [cluster for cluster in by_size if cluster in labels]
    if not largest:
        return None
    curves = np.empty((len(largest), len(bands), 3))
    for curve, cluster in zip(curves, largest, strict=True):
        values = features.take_dense(sample.rows[labels == cluster], bands)
        weights = sample.weights[labels == cluster]
        curve[:] = np.array([compute_quartiles(band, weights) for band in values.T], float)
    curves = np.nan_to_num(curves)

    # Variables in different units cannot share an axis. The bands of a spectrum can, even if a few are dark.
    lows, highs = curves.min(axis=(0, 2)), curves.max(axis=(0, 2))
    is_rescaled = bool(np.median(highs - lows) < 0.1 * (highs.max() - lows.min()) and len(bands) < 10)
    if is_rescaled:
        curves = (curves - lows[:, None]) / np.where(highs > lows, highs - lows, 1)[:, None]
    tick_bands = bands[:: math.ceil(len(bands) / _MAX_BAND_TICKS)].tolist()
    tick_labels = {band: shorten(features.names[band].removeprefix("feature"), 10) for band in tick_bands}
    chart = Chart(Axis(0, bands[-1], tick_labels), Axis.from_values(curves), "band")
    chart.marks["rescaled"] = is_rescaled
    chart.marks["curves"] = [
        {
            "cluster": int(cluster),
            "median": chart.format_points(bands, curve[:, 1]),
            "spread": chart.format_points(np.r_[bands, bands[::-1]], np.r_[curve[:, 0], curve[::-1, 2]]),
        }
        for cluster, curve in zip(largest, curves, strict=True)
    ]
    return chart
