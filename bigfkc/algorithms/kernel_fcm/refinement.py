"""One step of kernel FCM over rows that come in parts, for centres that are linear in a feature map."""

from dataclasses import replace

import numpy as np

from bigfkc.model import KernelModel, Model
from bigfkc.values import Array

_TILE_ROWS = 1024


def sums(model: Model, rows: Array, weights: Array) -> Array:
    """Per cluster: Σ w u^m φ(x), then Σ w u^m."""
    assert isinstance(model, KernelModel)
    mass = weights[:, None] * model.memberships(rows) ** model.m
    tiles = [slice(first, first + _TILE_ROWS) for first in range(0, len(rows), _TILE_ROWS)]
    moments = sum(mass[tile].T @ model.centres.features(rows[tile]) for tile in tiles)
    return np.c_[moments, mass.sum(axis=0)]


def refined(model: Model, sums: Array) -> Model:
    assert isinstance(model, KernelModel)
    means = sums[:, :-1] / np.maximum(sums[:, -1:], 1e-300)
    return replace(model, centres=model.centres.moved_to(means))
