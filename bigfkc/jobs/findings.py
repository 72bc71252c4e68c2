"""The report of a finished run: what was found, what was chosen and why, and what to doubt."""

import math
import re
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from bigfkc.engine.batches import BatchStatistics
from bigfkc.engine.drift.reference import predict_labels
from bigfkc.engine.fitted import Fitted, UpdateRecord
from bigfkc.engine.preparation import Correct, Embed, UnitLength
from bigfkc.engine.strategies.catalogue import get_strategy
from bigfkc.errors import join_names
from bigfkc.metrics.statistics import Statistics, compute_validity_indices
from bigfkc.numerics.distances import normalise_rows
from bigfkc.storage.source import Layout
from bigfkc.values import Array

_MAX_LISTED = 20_000  # values of one array in the JSON; larger ones stay in the store's arrays
_MAX_END_MEMBER_VALUES = 2**18  # more, because no array of the store holds them in the input's units
# The pure rows of a mixture model, among what its core has learned: prepared points, one for each cluster.
_END_MEMBERS = "end_members"
# Whoever edits the clusters has settled their number. A stored model holds its warnings only as text.
_ABOUT_CHOICE_OF_K = re.compile(r"The (best )?number of clusters|The data (shows no more than|may hold)")


def add_missing_keys(report: dict[str, Any]) -> dict[str, Any]:
    """Return a stored report with the keys that its release did not have."""
    defaults: dict[str, Any] = {
        "structure": None,
        "stability": None,
        "names": [None] * report["n_clusters"],
        "passes": None,
        "rows_dropped": 0,
        "freed": [],
        "end_members": None,
        "batch_shares": {},
        "embedding": None,
    }
    return report | {key: value for key, value in defaults.items() if key not in report}


def build_report(
    command: str, layout: Layout, fitted: Fitted, statistics: Statistics, more_warnings: tuple[str, ...]
) -> dict[str, Any]:
    plan, notes, k = fitted.plan, fitted.notes, fitted.n_clusters
    tree, trust = fitted.model.tree, fitted.model.trust
    strategy = get_strategy(plan)
    learned = dict(notes.learned)
    sweep = [{"n_clusters": int(n), "score": score} for n, score in learned.pop("sweep", ())]
    learned.pop(_END_MEMBERS, None)
    end_members, end_member_notes = _restore_end_members(fitted, statistics)
    updated = fitted.updated if command == "update" else None
    is_edited = command == "edit" or fitted.is_regrouped
    has_sums = statistics.weights.any() and np.isfinite(statistics.sums).any()  # an edit of --top has none
    judged = (
        fitted if fitted.is_regrouped else fitted.unedited
    )  # Gaps in the numbers must not count as clusters.
    indices = compute_validity_indices(judged.model, fitted.summary, statistics) if has_sums else {}
    has_means = statistics.feature_sums.size > 0
    lists_means = has_means and k * layout.n_features <= _MAX_LISTED
    encoding = fitted.preparation.encoding
    level_shares = encoding.decode_level_shares(statistics.feature_means) if encoding and has_means else {}
    embed = fitted.preparation.find_step(Embed)
    embedding = embed and {
        "column": embed.column,
        "model": embed.model.name,
        "revision": embed.model.revision,
        "digest": embed.model.digest or None,
    }
    correct = fitted.preparation.find_step(Correct)
    report = {
        "status": "complete",
        "command": command,
        "input": layout.name,
        "rows": layout.n_rows,
        "rows_skipped": statistics.skipped,
        "rows_masked": layout.rows_masked,
        "rows_dropped": layout.n_rows - statistics.skipped - statistics.sizes.sum(),
        "n_features": layout.n_features,
        "feature_names": fitted.feature_names if layout.n_features <= _MAX_LISTED else None,
        "n_clusters": k,
        "names": fitted.names,
        "freed": fitted.freed,
        "levels": tree and sorted({*tree.levels, k - len(fitted.freed)}),
        "structure": trust and trust.structure,
        "stability": trust and trust.stability,
        "strategy": plan.strategy,
        "prototypes": plan.prototypes if "prototypes" in strategy.options else None,
        "sampling": plan.sampling if "sampling" in strategy.options else None,
        "passes": _count_passes(command, fitted),
        "m": fitted.m,
        "cluster_sizes": statistics.sizes,
        "fuzzy_sizes": statistics.fuzzy_sizes,
        "feature_kinds": fitted.kinds,
        "feature_means": _restore_means(fitted, statistics, layout) if lists_means else None,
        "level_shares": level_shares,
        "batch_shares": statistics.shares if isinstance(statistics, BatchStatistics) else {},
        "embedding": embedding,
        "end_members": end_members if k * layout.n_features <= _MAX_END_MEMBER_VALUES else None,
        "typical_rows": [rows[rows >= 0] for rows in statistics.typical_rows],
        "membership_histogram": statistics.histogram,
        "indices": indices,
        "choices": [asdict(choice) for choice in notes.choices],
        "notes": (*layout.notes, *end_member_notes),
        "warnings": [
            *layout.warnings,
            *(text for text in notes.warnings if not (is_edited and _ABOUT_CHOICE_OF_K.match(text))),
            *(correct.list_warnings(layout.batches) if correct and layout.batches else ()),
            *_warn_of_rows(command, layout, statistics, fitted.freed),
            *(_warn_of_update(updated) if updated else ()),
            *more_warnings,
        ],
        "convergence": notes.history,
        "sweep": sweep or None,
        "learned": {name: array for name, array in learned.items() if array.size <= _MAX_LISTED},
        "movement": updated and asdict(updated.movement),
        "new_clusters": updated and updated.new_clusters,
        "drift": None,
        "hints_satisfied": None,
    }
    if fitted.pinned is not None:
        labels = predict_labels(fitted.unedited.model, fitted.pinned.points)
        report["hints_satisfied"] = fitted.hints.satisfied(labels)
    return as_json(report)


def remove_fitted_values(report: dict[str, Any]) -> dict[str, Any]:
    """Keep the fit's data out of a prediction's report: end members, and levels that no new row has."""
    level_shares = {
        column: {level: shares for level, shares in levels.items() if any(shares)}
        for column, levels in report["level_shares"].items()
    }
    return report | {"end_members": None, "level_shares": level_shares}


def _count_passes(command: str, fitted: Fitted) -> int | None:
    """Return how often a fit read the whole input."""
    if command != "cluster":
        return None
    iterations = sum(int(choice.value) for choice in fitted.notes.choices if choice.name == "passes")
    return get_strategy(fitted.plan).count_passes(fitted.plan) + fitted.added_passes + iterations


def _restore_means(fitted: Fitted, statistics: Statistics, layout: Layout) -> Array:
    means = fitted.feature_means(statistics.feature_means)
    if layout.lacking_genes is not None:
        means[:, layout.lacking_genes] = np.nan
    return means


def _warn_of_rows(command: str, layout: Layout, statistics: Statistics, freed: list[int]) -> list[str]:
    warnings = []
    missing = statistics.skipped - layout.rows_masked
    if missing > 0:
        cause = (
            "an empty or unread text" if layout.texts else "a missing value (NaN, infinite, null or nodata)"
        )
        if layout.as_counts:
            cause = f"being nearly empty of counts, or for {cause}"
        warnings.append(f"{missing:,} of {layout.n_rows:,} rows were skipped, and labelled -1, for {cause}.")
    empty = np.setdiff1d(np.flatnonzero(statistics.sizes == 0), freed)
    if command == "cluster" and len(empty):
        warnings.append(f"No row is labelled with cluster {join_names(map(str, empty))}. Try fewer clusters.")
    return warnings


def _warn_of_update(updated: UpdateRecord) -> list[str]:
    warnings = []
    left_out = updated.left_out
    if len(left_out):
        groups = "1 new group" if len(left_out) == 1 else f"{len(left_out)} new groups"
        warnings.append(
            f"{groups}, with {sum(left_out):.1%} of the rows, got no cluster. Those rows "
            "carry the nearest cluster's label, and were not folded into the model. Add --grow, or if that "
            "was given, cluster the data again."
        )
    if updated.held_back:
        warnings.append(
            "The clusters were left as they were, because following the new rows would have passed their "
            "numbers to other rows. Cluster the data again if they no longer fit."
        )
    return warnings


def as_json(value: Any) -> Any:
    """Convert a value to plain lists and numbers, with null for NaN and infinity."""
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


def _restore_end_members(fitted: Fitted, statistics: Statistics) -> tuple[Array | None, tuple[str, ...]]:
    """Return each cluster's end member in the input's units, or NaN after an edit, and a note on lengths."""
    points = fitted.notes.learned.get(_END_MEMBERS)
    if points is None:
        return None, ()
    points = fitted.renumber_core_figures(points)
    preparation = fitted.preparation
    if not preparation.find_step(UnitLength):
        return preparation.inverse_transform(points), ()
    points = normalise_rows(points)
    if not statistics.feature_sums.size:
        return preparation.inverse_transform(points), (
            "The end members are directions, and have unit length.",
        )
    scaling = replace(preparation, steps=tuple(s for s in preparation.steps if not isinstance(s, UnitLength)))
    lengths = np.linalg.norm(scaling(fitted.feature_means(statistics.feature_means)).astype(float), axis=1)
    note = "The end members are directions, and each is given the length of its cluster's mean row."
    return preparation.inverse_transform(points * lengths[:, None]), (note,)
