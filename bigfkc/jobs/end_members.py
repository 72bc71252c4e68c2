"""The pure rows that a mixture model finds, in the input's units."""

from dataclasses import replace

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.preparation.unit_length import UnitLength
from bigfkc.metrics.statistics import Statistics
from bigfkc.numerics.distances import unit_rows
from bigfkc.values import Array

END_MEMBERS = "end_members"  # among what a core has learned: (n_clusters, n_coordinates), as prepared points


def end_members(fitted: Fitted, statistics: Statistics) -> tuple[Array | None, tuple[str, ...]]:
    """One for each cluster, NaN where an edit has changed it, and a note on their lengths."""
    if (points := fitted.notes.learned.get(END_MEMBERS)) is None:
        return None, ()
    points, preparation = fitted.by_cluster(points), fitted.preparation
    if not preparation.step(UnitLength):
        return preparation.undone(points), ()
    points = unit_rows(points)
    if not statistics.feature_sums.size:
        return preparation.undone(points), ("The end members are directions, and have unit length.",)
    scaling = replace(preparation, steps=tuple(s for s in preparation.steps if not isinstance(s, UnitLength)))
    lengths = np.linalg.norm(scaling(fitted.feature_means(statistics.feature_means)).astype(float), axis=1)
    note = "The end members are directions, and each is given the length of its cluster's mean row."
    return preparation.undone(points * lengths[:, None]), (note,)
