"""The report of a finished run: what was found, what was chosen and why, and what to doubt.

MERGED jobs.end_members: The pure rows that a mixture model finds, in the input's units.
"""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from bigfkc.engine.batches import BatchStatistics
from bigfkc.engine.drift.reference import labels_of
from bigfkc.engine.fitted import Fitted, Updated
from bigfkc.engine.preparation import Correct, Embed, UnitLength
from bigfkc.engine.strategies.catalogue import strategy_of
from bigfkc.errors import listing
from bigfkc.metrics.statistics import Statistics, validity_indices
from bigfkc.numerics.distances import unit_rows
from bigfkc.storage.source import Layout
from bigfkc.values import Array

_MOST_LISTED = 20_000  # values of one array in the JSON; larger ones stay in the store's arrays
_MOST_MEMBERS = 2**18  # values of the end members, which no array of the store holds in the input's units


def with_todays_keys(report: dict[str, Any]) -> dict[str, Any]:
    """A stored report, with the keys that its release did not have."""
    added: dict[str, Any] = {"structure": None, "stability": None, "names": [None] * report["n_clusters"]}
    added |= {
        "passes": None,
        "rows_dropped": 0,
        "freed": [],
        "end_members": None,
        "batch_shares": {},
        "embedding": None,
    }
    return report | {key: value for key, value in added.items() if key not in report}


def findings(
    command: str, layout: Layout, fitted: Fitted, statistics: Statistics, more_warnings: tuple[str, ...]
) -> dict[str, Any]:
    plan, notes, k = fitted.plan, fitted.notes, fitted.n_clusters
    strategy, tree = strategy_of(plan), fitted.model.tree
    learned = dict(notes.learned)
    sweep = [{"n_clusters": int(n), "score": score} for n, score in learned.pop("sweep", ())]
    learned.pop(END_MEMBERS, None)
    members, lengths = end_members(fitted, statistics)
    updated, trust = fitted.updated if command == "update" else None, fitted.model.trust
    known = statistics.weights.any() and np.isfinite(statistics.sums).any()  # none is, after an edit of --top
    indices = validity_indices(fitted.model, fitted.summary, statistics) if known else {}
    encoding = fitted.preparation.encoding
    embed, correct = fitted.preparation.step(Embed), fitted.preparation.step(Correct)
    listed = statistics.feature_sums.size and k * layout.n_features <= _MOST_LISTED
    report = {
        "status": "complete",
        "command": command,
        "input": layout.name,
        "rows": layout.n_rows,
        "rows_skipped": statistics.skipped,
        "rows_masked": layout.rows_masked,
        "rows_dropped": layout.n_rows - statistics.skipped - statistics.sizes.sum(),
        "n_features": layout.n_features,
        "feature_names": fitted.feature_names if layout.n_features <= _MOST_LISTED else None,
        "n_clusters": k,
        "names": fitted.names,
        "freed": fitted.freed,
        "levels": tree and sorted({*tree.levels, k - len(fitted.freed)}),
        "structure": trust and trust.structure,
        "stability": trust and trust.stability,
        "strategy": plan.strategy,
        "prototypes": plan.prototypes if "prototypes" in strategy.options else None,
        "sampling": plan.sampling if "sampling" in strategy.options else None,
        "passes": _passes(command, fitted),
        "m": fitted.m,
        "cluster_sizes": statistics.sizes,
        "fuzzy_sizes": statistics.fuzzy_sizes,
        "feature_kinds": fitted.kinds,
        "feature_means": _means(fitted, statistics, layout) if listed else None,
        "level_shares": encoding.level_shares(statistics.feature_means)
        if encoding and statistics.feature_sums.size
        else {},
        "batch_shares": statistics.shares if isinstance(statistics, BatchStatistics) else {},
        "embedding": embed
        and {"column": embed.column, "model": embed.model.name, "revision": embed.model.revision},
        "end_members": members if k * layout.n_features <= _MOST_MEMBERS else None,
        "typical_rows": [rows[rows >= 0] for rows in statistics.typical_rows],
        "membership_histogram": statistics.histogram,
        "indices": indices,
        "choices": [asdict(choice) for choice in notes.choices],
        "notes": (*layout.notes, *lengths),
        "warnings": [
            *layout.warnings,
            *notes.warnings,
            *(correct.doubts(layout.batches.levels) if correct and layout.batches else ()),
            *_doubts(command, layout, statistics),
            *(_not_learned(updated) if updated else ()),
            *more_warnings,
        ],
        "convergence": notes.history,
        "sweep": sweep or None,
        "learned": {name: array for name, array in learned.items() if array.size <= _MOST_LISTED},
        "movement": updated and asdict(updated.movement),
        "new_clusters": updated and updated.new_clusters,
        "drift": None,
        "hints_satisfied": None,
    }
    if fitted.pinned is not None:
        labels = labels_of(fitted.unedited.model, fitted.pinned.points)
        report["hints_satisfied"] = fitted.hints.satisfied(labels)
    return as_json(report)


def without_fitted_values(report: dict[str, Any]) -> dict[str, Any]:
    """For a prediction. An end member may be a fitted row, and a level that no new row has is the fit's."""
    shares = report["level_shares"].items()
    seen = {name: {level: own for level, own in levels.items() if any(own)} for name, levels in shares}
    return report | {"end_members": None, "level_shares": seen}


def _passes(command: str, fitted: Fitted) -> int | None:
    """How often a fit read the whole input."""
    if command != "cluster":
        return None
    iterations = sum(int(choice.value) for choice in fitted.notes.choices if choice.name == "passes")
    return strategy_of(fitted.plan).passes(fitted.plan) + fitted.added_passes + iterations


def _means(fitted: Fitted, statistics: Statistics, layout: Layout) -> Array:
    means = fitted.feature_means(statistics.feature_means)
    if layout.lacking is not None:
        means[:, layout.lacking] = np.nan
    return means


def _doubts(command: str, layout: Layout, statistics: Statistics) -> list[str]:
    doubts = []
    if (missing := statistics.skipped - layout.rows_masked) > 0:
        cause = "an empty text" if layout.texts else "a missing value (NaN, infinite, null or nodata)"
        doubts.append(f"{missing:,} of {layout.n_rows:,} rows were skipped, and labelled -1, for {cause}.")
    if command == "cluster" and len(empty := np.flatnonzero(statistics.sizes == 0)):
        doubts.append(f"No row is labelled with cluster {listing(map(str, empty))}. Try fewer clusters.")
    return doubts


def _not_learned(updated: Updated) -> list[str]:
    doubts, left_out = [], updated.left_out
    if n := len(left_out):
        doubts.append(
            f"{n} new group{'s' * (n > 1)}, with {sum(left_out):.1%} of the rows, got no cluster. Those rows "
            "carry the nearest cluster's label, and were not folded into the model. Add --grow, or if that "
            "was given, cluster the data again."
        )
    if updated.held_back:
        doubts.append(
            "The clusters were left as they were, because following the new rows would have passed their "
            "numbers to other rows. Cluster the data again if they no longer fit."
        )
    return doubts


def as_json(value: Any) -> Any:
    """Plain lists and numbers, with null for NaN and infinity."""
    match value:
        case np.ndarray() | np.generic():
            return as_json(value.tolist())
        case dict():
            return {str(key): as_json(item) for key, item in value.items()}
        case list() | tuple():
            return [as_json(item) for item in value]
        case float() if not math.isfinite(value):
            return None
    return value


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
