"""Names for a finished run's summary, from its stored means and its model, with no pass over the input."""

from collections.abc import Iterator

import numpy as np

from bigfkc.descriptions.naming import names_of
from bigfkc.descriptions.wording import Trait, as_cell, direction_of, feature_labels, features_name, numbered
from bigfkc.engine.edited import likeliest_in
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.preparation.normalise import Normalise
from bigfkc.jobs.result import Result, model_at_hand
from bigfkc.metrics.indices import thinned
from bigfkc.storage.source import PERIODS
from bigfkc.values import Array

_SPREAD_ROWS, _SPREAD_VALUES = 1000, 2**19
_TRAITS = 10


def largest_names(result: Result, count: int = 5) -> dict[int, str]:
    """The names of the largest clusters by their numbers, largest first.

    They come from means, so they may differ from those of `describe`. A cluster is left out if it has no
    given name and the result has too many features to keep their means.
    """
    report, statistics = result.report, result.statistics
    largest = [
        c for c in np.argsort(-statistics.sizes, kind="stable")[:count].tolist() if statistics.sizes[c]
    ]
    given = dict(enumerate(report.get("names") or ()))
    unnamed = [cluster for cluster in largest if given.get(cluster) is None]
    has_means = statistics.feature_sums.size and not report.get("embedding")  # whose dimensions say nothing
    made = names_of(dict(_traits(result, unnamed))) if unnamed and has_means and model_at_hand(result) else {}
    return {cluster: name for cluster in largest if (name := made.get(cluster, given.get(cluster)))}


def _traits(result: Result, clusters: list[int]) -> Iterator[tuple[int, list[Trait]]]:
    fitted, statistics = result.model, result.statistics
    means, spread = fitted.feature_means(statistics.feature_means), _spread_within(fitted)
    if counts := fitted.preparation.step(Normalise):  # as if every cluster had the same depth
        means = means * counts.usual_sum / np.maximum(means.sum(axis=1, keepdims=True), 1e-30)
    names = fitted.feature_names or numbered(features_name(result.options), fitted.n_features)
    labels = feature_labels(names, on_grid=result.labels.ndim > 1)
    for cluster in clusters:
        others = statistics.weights * (np.arange(len(means)) != cluster)
        if not others.any():
            yield cluster, []
            continue
        others /= others.sum()
        gaps = np.nan_to_num((means[cluster] - means) / spread, posinf=0, neginf=0)
        # Kuiper's statistic between two normal distributions, which `describe` would measure, is near this.
        apart = np.tanh(0.43 * gaps)
        above, under = others @ apart.clip(0), others @ (-apart).clip(0)
        widest = np.abs(others @ gaps)
        traits: list[Trait] = []
        for i in np.lexsort((-widest, -(above + under).round(2)))[:_TRAITS].tolist():
            kind = fitted.kinds.get(names[i], "number")
            trait = {"column": names[i], "label": labels[i], "value": None, "score": above[i] + under[i]}
            trait["kind"] = "time" if kind == "time" else "number"
            trait["direction"] = "middling" if kind in PERIODS else direction_of(above[i], under[i])
            trait["quartiles"] = [as_cell(means[cluster, i] + z * spread[i], kind) for z in (-0.67, 0, 0.67)]
            traits += [trait | {"quartiles_elsewhere": []}] * bool(trait["score"])
        for column, levels in result.report.get("level_shares", {}).items():
            for level, shares in levels.items():
                score = (shares[cluster] or 0) - others @ np.nan_to_num(np.array(shares, float))
                traits.append({"column": column, "value": level, "kind": "category", "score": score})
        yield cluster, sorted(traits, key=lambda trait: -round(trait["score"], 2))[:_TRAITS]


def _spread_within(fitted: Fitted) -> Array:
    """Each feature's deviation inside a cluster, on a few of the model's points. NaN if it never varies."""
    points = thinned(
        fitted.raw_rows, int(np.clip(_SPREAD_VALUES // fitted.n_features, 16, _SPREAD_ROWS))
    ).points
    labels = np.unique(likeliest_in(fitted.model.briefly(points)), return_inverse=True)[1]
    rows = np.array(fitted.preparation.undone(points), np.float64)
    rows -= rows[0]
    scale = np.abs(rows).max(axis=0)
    rows /= np.where(scale > 0, scale, np.nan)  # so that no square overflows
    sums = np.zeros((labels.max() + 1, rows.shape[1]))
    np.add.at(sums, labels, rows)
    within = (rows - (sums / np.bincount(labels)[:, None])[labels]).std(axis=0)
    return scale * np.maximum(within, 0.05 * rows.std(axis=0))
