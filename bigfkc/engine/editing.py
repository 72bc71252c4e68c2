"""From the edits that a user asks for to an edited model, and from that to the next after an update.

MERGED engine.relabel: The label pass of an edit, which reads a result's own arrays in place of the input.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bigfkc.engine.batches import BatchStatistics
from bigfkc.engine.drift.reference import labels_of, tiles_of
from bigfkc.engine.edited import Edit, Edited, labels_in, leaves_in, parts_of
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.label import (
    LABELS,
    MEMBERSHIP_CLUSTERS,
    MEMBERSHIPS,
    OUTLIER_SCORES,
    Labeller,
    with_shapes,
)
from bigfkc.engine.plan import tile_rows
from bigfkc.engine.preparation import Preparation
from bigfkc.engine.reading import Usable
from bigfkc.errors import InputError
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import Answer, Model, Output
from bigfkc.numerics.groups import components
from bigfkc.numerics.seeding import crisp
from bigfkc.options import MOST_CLUSTERS, EditOptions
from bigfkc.values import Array


def edited(old: Fitted, edits: EditOptions) -> Fitted:
    """Every number in `edits` is one of the old model's clusters. Names alone leave the model as it is."""
    k, tree = old.n_clusters, old.model.tree
    links = np.array([(group[0], j) for group in edits.merge for j in group], np.int64).reshape(-1, 2)
    groups = components(links, k)
    targets = np.unique(groups, return_index=True)[1][groups].astype(np.int32)  # each group's lowest
    _require_consistent(edits, targets)
    names = _merged_names(old.names, targets, edits)
    targets[[*edits.drop, *old.freed]] = -1
    if (targets < 0).all():
        raise InputError("--drop names every cluster. Keep at least one.")
    leaf_targets = tree and targets[tree.labels]
    for cluster, n_parts in edits.split:
        assert tree is not None and isinstance(leaf_targets, np.ndarray)
        if (n_leaves := int((tree.labels == cluster).sum())) < n_parts:
            raise InputError(
                f"--split cannot make {n_parts} parts of cluster {cluster}, for which the tree has only "
                f"{n_leaves}. Ask for fewer, or cluster its rows with --within RESULT:{cluster}."
            )
        targets[cluster] = len(names)
        leaf_targets[tree.labels == cluster] = len(names) + parts_of(tree, cluster, n_parts)
        names += [names[cluster] and f"{names[cluster]} ({part + 1})" for part in range(n_parts)]
    if len(names) > MOST_CLUSTERS:
        raise InputError(f"--split would need {len(names):,} numbers, and the limit is {MOST_CLUSTERS:,}.")
    names = [name if j >= k or targets[j] == j else None for j, name in enumerate(names)]
    for name, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            raise InputError(f"{count} clusters would be named {name!r}. Merge them, or name them apart.")
    model = old.model
    if edits.merge or edits.split or edits.drop:
        model = Edited.after(model, len(names), targets, leaf_targets)  # type: ignore[arg-type]
    return replace(old, model=model, given_names=tuple(names))


def _require_consistent(edits: EditOptions, targets: Array) -> None:
    merged = dict.fromkeys(j for group in edits.merge for j in group)
    split, named = ([cluster for cluster, _ in pairs] for pairs in (edits.split, edits.name))
    asked = {"--merge": list(merged), "--split": split, "--drop": list(edits.drop)}
    for cluster in dict.fromkeys([*split, *edits.drop]):
        options = [
            option
            for option, clusters in (asked | {"--name": named}).items()
            for j in clusters
            if j == cluster
        ]
        if len(options) > 1:
            raise InputError(
                f"The edits contradict each other: {' and '.join(options[:2])} both name cluster {cluster}. "
                "Leave one out, or make it a second edit, of this one's result."
            )
    name_of: dict[int, str] = {}
    for cluster, name in edits.name:
        if (other := name_of.setdefault(targets[cluster], name)) != name:
            raise InputError(
                f"The edits contradict each other: --name calls cluster {targets[cluster]} both {other!r} "
                f"and {name!r}. Give it one name."
            )


def _merged_names(before: list[str | None], targets: Array, edits: EditOptions) -> list[str | None]:
    """A merged cluster has the names of all that it holds, unless it is given one."""
    names: list[str | None] = [None] * len(before)
    for target, name in zip(targets, before, strict=True):
        names[target] = " + ".join(filter(None, [names[target], name])) or None
    for cluster, text in edits.name:
        names[targets[cluster]] = text or None
    return names


def with_edits_of(old: Model, unedited: Model, points: Array) -> Model:
    """`unedited` has replaced the model beneath the old edits. Any clusters that it adds get new numbers.

    Its leaves may be new, so each leaf of a split cluster joins the part that most of its `points` were in.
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
    targets, tree = np.r_[edit.targets, edit.size + added], model.tree
    leaf_targets = None if tree is None else targets[tree.labels]
    splits = {cluster: parts for cluster, parts in edit.changes.items() if len(parts) > 1}
    if splits and tree and leaf_targets is not None and edit.leaf_targets is not None:
        answers = (model.answer(points[span]) for span in tiles_of(points, model.n_clusters))
        leaves = np.concatenate([leaves_in(answer, labels_in(answer), tree) for answer in answers])
        # A leaf's own earlier part is worth half a vote, which settles one that holds no point.
        earlier, before = np.arange(min(tree.n_leaves, len(edit.leaf_targets))), labels_of(old, points)
        for cluster, parts in splits.items():
            votes = np.array(
                [
                    np.bincount(leaves[(before == part) & (leaves >= 0)], minlength=tree.n_leaves)
                    for part in parts
                ],
                float,
            )
            votes[:, earlier] += 0.5 * (edit.leaf_targets[earlier] == parts[:, None])
            leaf_targets[tree.labels == cluster] = parts[votes.argmax(axis=0)[tree.labels == cluster]]
    return Edited.after(model, edit.size + len(added), targets, leaf_targets)


@dataclass(frozen=True, eq=False, kw_only=True)
class Relabeller(Labeller):
    before: Statistics  # of the result that is being edited
    edit: Edit | None  # the one that is being made; None if clusters are only renamed

    @classmethod
    def after(
        cls, fitted: Fitted, top: int | None, outputs: tuple[Output, ...], old: Fitted, before: Statistics
    ) -> Self:
        columns = (top + 1) ** 2 if top is not None and fitted.model.is_sparse else fitted.n_clusters
        shaped, rows = with_shapes(outputs, fitted.n_clusters, top), tile_rows(1, 2 * columns)
        only_renames = fitted.n_clusters == old.n_clusters and fitted.freed == old.freed
        edit = fitted.model.edits[-1] if isinstance(fitted.model, Edited) and not only_renames else None
        return cls(Preparation(), fitted.model, None, 0, rows, top, shaped, before=before, edit=edit)

    def completed(self, statistics: Statistics) -> Statistics:
        """What only the input could tell is carried over where it can be, and is otherwise unknown."""
        before, edit = self.before, self.edit
        if edit is None:
            return before
        if isinstance(before, BatchStatistics):
            rows = _carried(edit, before.batch_rows)
            statistics = BatchStatistics(**vars(statistics), batch_rows=rows, levels=before.levels)
        unknown = np.array([self.top is not None, self.top is not None, True])
        return replace(
            statistics,
            skipped=before.skipped,
            sums=np.where(unknown, np.nan, statistics.sums),
            feature_sums=_carried(edit, before.feature_sums),
            histogram=before.histogram if self.top == 0 else statistics.histogram,
        )

    def _answer(self, tile: Usable, wanted: set[str]) -> Answer:
        stored = dict(tile.given)
        labels, ranks = stored.pop(LABELS.name), stored.pop(MEMBERSHIP_CLUSTERS.name, None)
        k, listed = len(self.before.sizes), None
        if self.model.is_sparse and self.top is not None:
            listed = labels[:, None] if ranks is None else ranks
            kept = stored.get(MEMBERSHIPS.name, np.ones(listed.shape, np.float32))
            stored[MEMBERSHIPS.name], k = np.pad(kept, ((0, 0), (0, 1))), listed.shape[1] + 1
        elif ranks is not None:
            ranked = stored.keys() & {output.name for output in self.outputs if output.per_cluster}
            stored |= {name: _in_every_column(stored[name], ranks, k) for name in ranked}
        u = stored.pop(MEMBERSHIPS.name) if MEMBERSHIPS.name in stored else crisp(labels, k)
        # Distances are not stored. They only rank rows of equal membership, as outlier scores can too.
        d2 = np.repeat(stored.get(OUTLIER_SCORES.name, np.zeros(len(u), np.float32))[:, None], k, axis=1)
        said = Answer(d2, u, stored, listed=listed)
        return self.edit.apply(said, labels, self.model.outputs) if self.edit else said


def _carried(edit: Edit, sums: Array) -> Array:
    """From a row of sums for each cluster. Those of a split cluster's parts are unknown."""
    sums = np.ascontiguousarray(edit.gathered(sums.T, np.add, 0).T)
    for parts in edit.changes.values():
        if len(parts) > 1:
            sums[parts] = np.nan
    return sums


def _in_every_column(kept: Array, clusters: Array, n_clusters: int) -> Array:
    """What `--top` left out counts as 0."""
    table = np.zeros((len(kept), n_clusters), kept.dtype)
    np.put_along_axis(table, clusters, kept, axis=1)
    return table
