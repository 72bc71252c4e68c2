"""The points of the page's map, with their certainty at each level."""

from typing import Any

import numpy as np

from bigfkc.delivery.mapping import place_sample
from bigfkc.delivery.plane import find_fences
from bigfkc.descriptions.survey import Survey
from bigfkc.engine.fitted import Fitted
from bigfkc.values import Array

SIDE = 10_000  # of the square whose integer coordinates the points are rounded to


def build_points(survey: Survey, fitted: Fitted | None) -> dict[str, Any] | None:
    """Return the page's data for the points: coordinates, rows, finest clusters, and certainty by level."""
    placed = place_sample(survey, fitted)
    if placed is None:
        return None
    levels = survey.evidence.levels
    # With thousands of clusters all the memberships would not fit, so each tile is reduced at once.
    certainties = {level: np.empty(len(placed.rows)) for level in levels.tables}
    for tile, u, listed in placed.memberships:
        for level, certainty in certainties.items():
            certainty[tile] = levels.compute_certainties(level, placed.clusters[tile], u, listed)
    x, y = (
        np.rint(SIDE * _scale_to_frame(axis.astype(np.float64))).astype(int).tolist()
        for axis in placed.places.T
    )
    return {
        "kind": placed.kind,
        "x": x,
        "y": y,
        "rows": placed.rows.tolist() if survey.evidence.has_input else None,
        "clusters": placed.clusters.tolist(),
        "certainties": {
            level: np.rint(100 * values).astype(int).tolist() for level, values in certainties.items()
        },
    }


def _scale_to_frame(values: Array) -> Array:
    """Scale values to lie between 0 and 1, with outliers drawn in to the margin."""
    low, high = find_fences(values)
    if high == low:
        return np.full(len(values), 0.5)
    scaled = (values - low) / (high - low)
    inside = scaled.clip(0, 1)
    return 0.04 + 0.92 * inside + 0.03 * np.tanh((scaled - inside) / 0.1)
