"""The report's pictures, as data URLs. Text from the user's data is never drawn: it stays in the HTML."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bigfkc.values import Array

INK, ACCENT, FAINT = "#3d4654", "#2f6fb3", "#d9dee5"
_MOST_NUMBERED = 40


def palette(n_clusters: int) -> Array:
    """(n_clusters, 3). Grey is left out, since it stands for uncertainty."""
    paired = colormaps["tab20"](np.arange(20))[:, :3]
    distinct = np.delete(np.r_[paired[::2], 0.7 * paired[1::2]], [7, 17], axis=0)
    if n_clusters <= len(distinct):
        return distinct[:n_clusters]
    return colormaps["turbo"](0.05 + 0.9 * (np.arange(n_clusters) * 0.618034 % 1))[:, :3]


def scatter(xy: Array, u: Array, colours: Array, *, to_scale: bool) -> str:
    """Colour for the cluster, fading to grey as the top membership falls to 1 / n_clusters."""
    k, labels = u.shape[1], u.argmax(axis=1)
    certainty = ((k * u.max(axis=1) - 1) / (k - 1) if k > 1 else np.ones(len(u))).clip(0, 1)[:, None]
    figure, axes = _canvas(7.6, 5.6)
    shades = (certainty * colours[labels] + (1 - certainty) * 0.86).clip(0, 1)
    axes.scatter(*xy.T, c=shades, s=float(np.clip(30_000 / len(xy), 7, 50)), linewidths=0)
    for cluster in np.unique(labels) if k <= _MOST_NUMBERED else ():
        members = xy[labels == cluster]
        x, y = members[np.abs(members - np.median(members, axis=0)).sum(axis=1).argmin()]
        badge = {"boxstyle": "circle,pad=0.25", "fc": "white", "ec": colours[cluster], "lw": 1.5}
        axes.text(x, y, str(cluster), ha="center", va="center", fontsize=9, color=INK, bbox=badge)
    if not to_scale:
        axes.set(xticks=[], yticks=[], frame_on=False)
    return _url(figure)


def raster(labels: Array, colours: Array) -> str:
    figure, axes = _canvas(7.6, float(np.clip(7.6 * labels.shape[0] / labels.shape[1], 2, 7.6)))
    squarish = 1 / 4 < labels.shape[0] / labels.shape[1] < 4
    image = np.r_[colours, [[0.96, 0.96, 0.97]]][labels]
    axes.imshow(image, interpolation="nearest", aspect="equal" if squarish else "auto")
    axes.set(xticks=[], yticks=[], frame_on=False)
    return _url(figure)


def histogram(counts: Sequence[int]) -> str:
    figure, axes = _canvas()
    width = 1 / len(counts)
    shares = np.divide(counts, max(1, sum(counts)))
    axes.bar(width * (np.arange(len(counts)) + 0.5), shares, 0.9 * width, color=ACCENT)
    axes.set(xlim=(0, 1), xlabel="largest membership", ylabel="rows")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _url(figure)


def overlap(shared: Array) -> str:
    figure, axes = _canvas()
    apart = np.where(np.eye(len(shared), dtype=bool), np.nan, shared)
    image = axes.imshow(apart, cmap="Blues", vmin=0, vmax=max(0.1, np.nanmax(apart)), interpolation="nearest")
    figure.colorbar(image, ax=axes).outline.set_visible(False)  # type: ignore[operator]
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(12, integer=True))
    axes.set(xlabel="cluster", ylabel="cluster")
    return _url(figure)


def curve(x: Sequence[float], y: Sequence[float], names: tuple[str, str], chosen: int | None = None) -> str:
    figure, axes = _canvas()
    axes.plot(x, y, color=ACCENT, marker="o" if len(x) <= 40 else None, markersize=4)
    if chosen is not None:
        axes.axvline(chosen, color="#c8553d", linestyle="--", linewidth=1)
    axes.set(xlabel=names[0], ylabel=names[1])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _url(figure)


def _canvas(width: float = 4.8, height: float = 3.2) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(FAINT)
    axes.tick_params(colors=INK, labelsize=9, length=0)
    return figure, axes


def _url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
