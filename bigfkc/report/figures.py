"""The report's plots of the fit as data URLs. Users' text is never drawn."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bigfkc.values import Array

INK, ACCENT, FAINT = "#3d4654", "#2f6fb3", "#d9dee5"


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
