"""What the report says, gathered from a result for the template."""

import math
import os
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.jobs.faults import explained_faults
from bigfkc.jobs.result import Result, open_result
from bigfkc.metrics.indices import thinned
from bigfkc.numerics.centring import Centring
from bigfkc.storage.places.location import locate
from bigfkc.values import Array

_MAP_POINTS, _EMBEDDED_POINTS, _RASTER_PIXELS = 5000, 2000, 1000
_FLAT_ENOUGH = 0.8  # share of the variance in two principal components
_PROFILE_FEATURES, _LISTED_CLUSTERS, _LISTED_CELLS = 10, 200, 400
_INDICES = {
    "normalised_partition_coefficient": ("Partition coefficient, normalised", "1 is crisp; 0 has collapsed"),
    "partition_coefficient": ("Partition coefficient", "the mean of Σ u², from 1/k to 1"),
    "partition_entropy": ("Partition entropy", "0 is crisp; ln k has collapsed"),
    "xie_beni": ("Kernel Xie-Beni", "spread over the smallest gap between centres; lower is better"),
    "fuzzy_silhouette": ("Fuzzy silhouette", "-1 to 1; Euclidean, so it undervalues rings and bands"),
    "objective": ("Objective", "Σ w u^m d² over all rows"),
}


def write_report(result: str | os.PathLike[str] | Result, file: str | os.PathLike[str]) -> None:
    """Write one HTML page that needs no network and runs no script."""
    jinja2, _ = optional("jinja2", "report"), optional("matplotlib", "report")
    opened, target = open_result(result), Path(file).expanduser().absolute()
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"{target} is not the name of an HTML file. End it with .html.")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["number"] = _number
    template = environment.from_string(files(__package__).joinpath("page.html.jinja").read_text("utf-8"))
    with explained_faults():
        locate(target.parent).put(target.name, template.render(_contents(opened)).encode())


def _contents(result: Result) -> dict[str, Any]:
    from bigfkc.jobs.report import figures

    report, fitted = result.report, result.model
    k, sweep, history = fitted.n_clusters, report["sweep"], report["convergence"]
    colours, sample = figures.palette(k), thinned(fitted.summary, _MAP_POINTS)
    u = fitted.model.memberships(sample.points)
    xy, map_kind = _plane(sample.points, u)
    shared = (u.T * sample.weights) @ u
    shared /= np.maximum(np.sqrt(np.outer(np.diagonal(shared), np.diagonal(shared))), 1e-300)
    closest = np.unravel_index(np.triu(shared, 1).argmax(), shared.shape)
    labels, layer = _raster_layer(result)
    counts = report["membership_histogram"]
    return {
        "report": report,
        "name": report["input"].rstrip("/").rpartition("/")[2],
        "map": figures.scatter(
            xy, u[_shown(len(u), len(xy))], colours, to_scale=map_kind in ("plane", "line")
        ),
        "map_kind": map_kind,
        "map_points": len(xy),
        "raster": None if labels is None else figures.raster(labels, colours),
        "layer": layer,
        "histogram": figures.histogram(counts),
        "sure": sum(counts[len(counts) * 4 // 5 :]) / max(1, sum(counts)),
        "overlap": figures.overlap(shared) if k > 1 else None,
        "closest": (*map(int, closest), float(shared[closest])),
        "convergence": history
        and figures.curve(range(1, len(history) + 1), history, ("iteration", "objective")),
        "sweep": sweep
        and figures.curve(
            [s["n_clusters"] for s in sweep], [s["score"] for s in sweep], ("clusters", "score"), k
        ),
        "indices": [(*_INDICES[key], report["indices"][key]) for key in _INDICES if key in report["indices"]],
        "learned": {name: _cells(array) for name, array in report["learned"].items()},
        **_profiles(result, colours),
    }


def _shown(n_points: int, most: int) -> Array:
    return np.linspace(0, n_points - 1, min(most, n_points)).astype(int)


def _plane(points: Array, u: Array) -> tuple[Array, str]:
    if points.shape[1] <= 2:
        return (points, "plane") if points.shape[1] == 2 else (np.c_[points, u.max(axis=1)], "line")
    framed = Centring.of(points).precisely(points)
    framed -= framed.mean(axis=0)
    variances, axes = np.linalg.eigh(framed.T @ framed)
    components = framed @ axes[:, :-51:-1]
    if variances[-2:].sum() >= _FLAT_ENOUGH * variances.sum() or len(points) < 100:
        return components[:, :2], "components"
    from sklearn.manifold import TSNE

    few = components[_shown(len(points), _EMBEDDED_POINTS)]
    return TSNE(max_iter=500, random_state=0).fit_transform(few), "embedding"


def _raster_layer(result: Result) -> tuple[Array | None, str]:
    """The labels over the last two axes, thinned, at the fullest of a few positions on the other axes."""
    labels = result.labels
    if labels.ndim < 2:
        return None, ""
    dims, leading = labels.metadata.dimension_names, labels.shape[:-2]
    spans = tuple(slice(None, None, -(-length // _RASTER_PIXELS)) for length in labels.shape[-2:])
    positions = [tuple(map(int, np.unravel_index(i, leading))) for i in _shown(math.prod(leading), 5)]
    position, layer = max(((p, labels[p + spans]) for p in positions), key=lambda pair: (pair[1] >= 0).sum())
    down, across = dims[-2:]
    if down.lower() in ("x", "lon", "longitude"):
        layer, down, across = layer.T, across, down
    if (axis := result.store.array(down)) is not None and axis.dtype.kind in "fiu" and axis[0] < axis[-1]:
        layer = layer[::-1]  # north is up
    at = "".join(f", at {dim} index {index}" for dim, index in zip(dims, position, strict=False))
    return layer, f"{down} by {across}{at}"


def _profiles(result: Result, colours: Array) -> dict[str, Any]:
    """A row for each cluster, with its means on the features that tell the clusters apart most."""
    report, statistics, fitted = result.report, result.statistics, result.model
    means, sample = statistics.feature_means, thinned(fitted.summary, 500)
    columns, scores = np.arange(0), means
    if means.size and statistics.weights.any():
        rows = fitted.preparation.undone(sample.points.astype(np.float64))
        overall = statistics.feature_sums.sum(axis=0) / statistics.weights.sum()
        spread = np.sqrt(np.average((rows - overall) ** 2, axis=0, weights=sample.weights))
        scores = np.nan_to_num((means - overall) / np.where(spread > 0, spread, np.inf))
        columns = np.sort(np.argsort(-(statistics.weights @ scores**2), kind="stable")[:_PROFILE_FEATURES])
    listed = np.sort(np.argsort(-statistics.sizes, kind="stable")[:_LISTED_CLUSTERS])
    clusters = [
        {
            "number": cluster,
            "colour": "#" + bytes((255 * colours[cluster]).astype(np.uint8)).hex(),
            "size": int(statistics.sizes[cluster]),
            "share": statistics.sizes[cluster] / max(1, statistics.sizes.sum()),
            "bar": statistics.sizes[cluster] / max(1, statistics.sizes.max()),
            "fuzzy_size": statistics.fuzzy_sizes[cluster],
            "typical": report["typical_rows"][cluster],
            "cells": [(means[cluster, c], float(np.clip(scores[cluster, c] / 2, -1, 1))) for c in columns],
        }
        for cluster in listed.tolist()
    ]
    names = [fitted.feature_names[c] if fitted.feature_names else f"feature {c}" for c in columns]
    return {"clusters": clusters, "features": names}


def _cells(values: Any) -> dict[str, Any]:
    table = np.atleast_2d(np.array(values, float))
    table = table.reshape(len(table), -1)
    shown = table[: max(1, _LISTED_CELLS // min(table.shape[1], 20)), :20]
    return {"rows": shown.tolist(), "shape": np.shape(values), "cut": shown.size < table.size}


def _number(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e13 else f"{value:.3g}"
