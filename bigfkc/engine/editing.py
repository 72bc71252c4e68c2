"""Making edits: building the edited model, repeating its edits after an update, and relabelling a result."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.engine.batches import BatchStatistics
from bigfkc.engine.drift.reference import make_tile_slices, predict_labels
from bigfkc.engine.edited import Edit, Edited, extract_labels, extract_leaves, split_cluster
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.label import (
    LABELS,
    MEMBERSHIP_CLUSTERS,
    MEMBERSHIPS,
    OUTLIER_SCORES,
    Labeller,
    fill_in_shapes,
)
from bigfkc.engine.plan import tile_rows
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import UsableRows
from bigfkc.errors import InputError
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import Answer, Model, Output
from bigfkc.numerics.groups import label_components
from bigfkc.numerics.seeding import crisp
from bigfkc.options import MAX_CLUSTERS, EditOptions
from bigfkc.values import Array


def build_edited_fit(old: Fitted, edits: EditOptions) -> Fitted:
    """Apply edits, in which every number is one of the old clusters. Names alone leave the model as it is."""
    k = old.n_clusters
    links = np.array([(group[0], j) for group in edits.merge for j in group], np.int64).reshape(-1, 2)
    groups = label_components(links, k)
    targets = np.unique(groups, return_index=True)[1][groups].astype(np.int32)  # each group's lowest number
    _require_consistent_edits(edits, targets)
    names = _merge_names(old.names, targets, edits)
    targets[[*edits.drop, *old.freed]] = -1
    if (targets < 0).all():
        raise InputError("--drop names every cluster. Keep at least one.")

    tree = old.model.tree
    leaf_targets = None if tree is None else targets[tree.labels]
    for cluster, n_parts in edits.split:
        assert tree is not None and leaf_targets is not None
        in_cluster = tree.labels == cluster
        n_leaves = int(in_cluster.sum())
        if n_leaves < n_parts:
            raise InputError(
                f"--split cannot make {n_parts} parts of cluster {cluster}, for which the tree has only "
                f"{n_leaves}. Ask for fewer, or cluster its rows with --within RESULT:{cluster}."
            )
        targets[cluster] = len(names)  # The parts get the next unused numbers.
        leaf_targets[in_cluster] = len(names) + split_cluster(tree, cluster, n_parts)
        names += [names[cluster] and f"{names[cluster]} ({part + 1})" for part in range(n_parts)]
    if len(names) > MAX_CLUSTERS:
        raise InputError(f"--split would need {len(names):,} numbers, and the limit is {MAX_CLUSTERS:,}.")

    names = [name if j >= k or targets[j] == j else None for j, name in enumerate(names)]
    for name, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            raise InputError(f"{count} clusters would be named {name!r}. Merge them, or name them apart.")
    model = old.model
    if edits.merge or edits.split or edits.drop:
        model = Edited.from_edit(model, len(names), targets, leaf_targets)
    return replace(old, model=model, given_names=tuple(names))


def _require_consistent_edits(edits: EditOptions, targets: Array) -> None:
    mentions = {
        "--merge": list({j for group in edits.merge for j in group}),
        "--split": [cluster for cluster, _ in edits.split],
        "--drop": list(edits.drop),
        "--name": [cluster for cluster, _ in edits.name],
    }
    for cluster in mentions["--split"] + mentions["--drop"]:
        flags = [flag for flag, clusters in mentions.items() for j in clusters if j == cluster]
        if len(flags) > 1:
            raise InputError(
                f"The edits contradict each other: {' and '.join(flags[:2])} both name cluster {cluster}. "
                "Leave one out, or make it a second edit, of this one's result."
            )
    names: dict[int, str] = {}
    for cluster, name in edits.name:
        first_name = names.setdefault(targets[cluster], name)
        if first_name != name:
            raise InputError(
                f"The edits contradict each other: --name calls cluster {targets[cluster]} both "
                f"{first_name!r} and {name!r}. Give it one name."
            )


def _merge_names(before: list[str | None], targets: Array, edits: EditOptions) -> list[str | None]:
    """Return the clusters' names. A merged cluster joins those of its members, unless it is given one."""
    names: list[str | None] = [None] * len(before)
    for target, name in zip(targets, before, strict=True):
        names[target] = " + ".join(filter(None, [names[target], name])) or None
    for cluster, text in edits.name:
        names[targets[cluster]] = text or None
    return names


def repeat_edits(old: Model, unedited: Model, points: Array) -> Model:
    """Apply the edits of `old` to `unedited`, which replaces the model beneath them.

    Any clusters that it adds get new numbers. Its leaves may be new, so each leaf of a split cluster joins
    the part that most of its `points` were in.
    """
    if not isinstance(old, Edited):
        return unedited
    model = unedited
    for count, edit in enumerate(old.edits, 1):
        model = _repeat_edit(edit, replace(old, edits=old.edits[:count]), model, points)
    return model


def _repeat_edit(edit: Edit, old: Model, model: Model, points: Array) -> Model:
    """Apply to `model` the edit that was the last one of `old`."""
    added = np.arange(model.n_clusters - len(edit.targets), dtype=np.int32)
    targets = np.r_[edit.targets, edit.size + added]
    tree = model.tree
    leaf_targets = None if tree is None else targets[tree.labels]
    splits = {cluster: parts for cluster, parts in edit.changes.items() if len(parts) > 1}
    if splits and tree and leaf_targets is not None and edit.leaf_targets is not None:
        answers = (model.answer(points[span]) for span in make_tile_slices(points, model.n_clusters))
        leaves = np.concatenate([extract_leaves(answer, extract_labels(answer), tree) for answer in answers])
        old_labels = predict_labels(old, points)
        old_leaves = np.arange(min(tree.n_leaves, len(edit.leaf_targets)))
        for cluster, parts in splits.items():
            voters = (leaves[(old_labels == part) & (leaves >= 0)] for part in parts)
            votes = np.array([np.bincount(voter, minlength=tree.n_leaves) for voter in voters], float)
            # A leaf's earlier part gets half a vote, which settles a leaf that holds no point.
            votes[:, old_leaves] += 0.5 * (edit.leaf_targets[old_leaves] == parts[:, None])
            in_cluster = tree.labels == cluster
            leaf_targets[in_cluster] = parts[votes.argmax(axis=0)[in_cluster]]
    return Edited.from_edit(model, edit.size + len(added), targets, leaf_targets)


@dataclass(frozen=True, eq=False, kw_only=True)
class Relabeller(Labeller):
    """The labeller of an edit, which reads a result's own arrays in place of the input."""

    before: Statistics  # of the result that is being edited
    edit: Edit | None  # the one that is being made; None if clusters are only renamed

    @classmethod
    def from_edit(
        cls, fitted: Fitted, top: int | None, outputs: tuple[Output, ...], old: Fitted, before: Statistics
    ) -> Self:
        n_columns = (top + 1) ** 2 if top is not None and fitted.model.is_sparse else fitted.n_clusters
        n_rows = tile_rows(1, 2 * n_columns)
        outputs = fill_in_shapes(outputs, fitted.n_clusters, top)
        only_renames = fitted.n_clusters == old.n_clusters and fitted.freed == old.freed
        edit = fitted.model.edits[-1] if isinstance(fitted.model, Edited) and not only_renames else None
        return cls(Preparation(), fitted.model, None, 0, n_rows, top, outputs, before=before, edit=edit)

    def complete_statistics(self, statistics: Statistics) -> Statistics:
        """Carry over the statistics that need the input, where that is possible. The others become NaN."""
        before = self.before
        if self.edit is None:
            return before
        if isinstance(before, BatchStatistics):
            batch_rows = _renumber_sums(self.edit, before.batch_rows)
            statistics = BatchStatistics(**vars(statistics), batch_rows=batch_rows, levels=before.levels)
        # The first two sums need every membership, and the third needs the distances.
        is_unknown = np.array([self.top is not None, self.top is not None, True])
        return replace(
            statistics,
            skipped=before.skipped,
            sums=np.where(is_unknown, np.nan, statistics.sums),
            feature_sums=_renumber_sums(self.edit, before.feature_sums),
            histogram=before.histogram if self.top == 0 else statistics.histogram,
        )

    def _compute_answer(self, tile: UsableRows, wanted: set[str]) -> Answer:
        """Rebuild the earlier answer from the stored arrays, and edit it."""
        stored = dict(tile.given)
        labels = stored.pop(LABELS.name)
        top_clusters = stored.pop(MEMBERSHIP_CLUSTERS.name, None)
        n_columns = len(self.before.sizes)
        listed = None
        if self.model.is_sparse and self.top is not None:
            listed = labels[:, None] if top_clusters is None else top_clusters
            top_memberships = stored.get(MEMBERSHIPS.name, np.ones(listed.shape, np.float32))
            stored[MEMBERSHIPS.name] = np.pad(top_memberships, ((0, 0), (0, 1)))
            n_columns = listed.shape[1] + 1
        elif top_clusters is not None:
            per_cluster = stored.keys() & {output.name for output in self.outputs if output.per_cluster}
            stored |= {name: _expand_columns(stored[name], top_clusters, n_columns) for name in per_cluster}
        u = stored.pop(MEMBERSHIPS.name) if MEMBERSHIPS.name in stored else crisp(labels, n_columns)
        # Distances are not stored. They only rank rows of equal membership, as outlier scores can too.
        scores = stored.get(OUTLIER_SCORES.name, np.zeros(len(u), np.float32))
        answer = Answer(np.repeat(scores[:, None], n_columns, axis=1), u, stored, listed=listed)
        return self.edit.apply(answer, labels, self.model.outputs) if self.edit else answer


def _renumber_sums(edit: Edit, sums: Array) -> Array:
    """Renumber a row of sums for each cluster. Those of a split cluster's parts are unknown, and get NaN."""
    sums = np.ascontiguousarray(edit.renumber_columns(sums.T, np.add, 0).T)
    for parts in edit.changes.values():
        if len(parts) > 1:
            sums[parts] = np.nan
    return sums


def _expand_columns(top_values: Array, top_clusters: Array, n_clusters: int) -> Array:
    """Return a table with a column for every cluster, and 0 for what `--top` left out."""
    table = np.zeros((len(top_values), n_clusters), top_values.dtype)
    np.put_along_axis(table, top_clusters, top_values, axis=1)
    return table
