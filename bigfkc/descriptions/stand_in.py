"""The rows that a model keeps, standing in for an input that cannot be read again."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bigfkc.descriptions.evidence import Sample
from bigfkc.descriptions.levels import Levels
from bigfkc.descriptions.measures import Measures
from bigfkc.engine.edited import labels_in
from bigfkc.engine.fitted import Fitted
from bigfkc.metrics.indices import thinned
from bigfkc.values import Array

if TYPE_CHECKING:
    from bigfkc.descriptions.columns import Column

_TILE_ROWS = 1024


def stored_sample(fitted: Fitted, levels: Levels, most: int) -> tuple[Sample, Array]:
    """Some of the model's prepared points, numbered from 0."""
    few = thinned(fitted.raw_rows, most)
    answers = (fitted.model.briefly(few.points[i : i + _TILE_ROWS]) for i in range(0, len(few), _TILE_ROWS))
    units = [a.outputs["leaves"] if levels.array == "leaves" else labels_in(a) for a in answers]
    clusters = levels.clusters(np.concatenate(units))
    few, clusters = few[clusters >= 0], clusters[clusters >= 0]
    return Sample(np.arange(len(few)), clusters, few.weights / few.weights.min()), few.points


def decoded(
    fitted: Fitted, names: Sequence[str], sample: Sample, points: Array, n_clusters: int
) -> tuple[Measures, list["Column"]]:
    """The points in the input's units, and the counts of any categories among them."""
    preparation, encoding = fitted.preparation, fitted.preparation.encoding
    kinds = encoding.kinds if encoding else None
    measures = Measures(names, sample.rows, preparation.undone(points), kinds=kinds)
    if not encoding or not encoding.categories or preparation.components is not None:
        return measures, []
    from bigfkc.descriptions.columns import Column
    from bigfkc.descriptions.terms import TextCounts
    from bigfkc.descriptions.words import pa

    columns = []
    for name, axes in encoding.level_shares(points).items():
        cells = pa.array(list(axes)).take(np.argmax(list(axes.values()), axis=0))
        counts = TextCounts.of(cells, sample.clusters, n_clusters, categorical=True)
        columns.append(Column(name, categorical=True, untyped=False, kind="text", counts=counts))
    return measures, columns
