"""A model whose clusters the user has merged, split or dropped.

Edits are applied to the answers of the original model, which stays as it is. Its cluster tree is regrouped,
so that the edited clusters are still one of the tree's cuts. A fit also uses an edit, to give its clusters
the numbers of known classes that have gaps between them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bigfkc.model import LEAVES, Answer, ClusterTree, Model, Output, Trust
from bigfkc.numerics.groups import label_components
from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array, Value

_JUST_UNDER_ONE = np.float32(1 - 1e-6)


@dataclass(frozen=True, eq=False, kw_only=True)
class _EditedAnswer(Answer):
    labels: Array  # -1 for a dropped row, whose memberships are those of the clusters that are left


@dataclass(frozen=True, eq=False)
class Edit(Value, name="edit"):
    """One round of merges, splits and drops. It needs only a row's earlier answer, which a result has stored.

    A row's cluster follows from its earlier cluster or leaf, so an edit moves no row that it does not name.
    """

    size: int  # the number of clusters afterwards; a freed number stays as an empty cluster
    targets: Array  # the new number of each earlier cluster, or of its first part; -1 if it is dropped
    leaf_clusters: Array | None  # the earlier cluster of each leaf; None if the model has no tree
    leaf_targets: Array | None  # the new cluster of each leaf

    @cached_property
    def changes(self) -> dict[int, Array]:
        """The new numbers of each earlier cluster that does not keep its own. A dropped cluster has none."""
        parts = {j: [target] if target >= 0 else [] for j, target in enumerate(self.targets.tolist())}
        if self.leaf_clusters is not None and self.leaf_targets is not None:
            pairs = np.unique(np.c_[self.leaf_clusters, self.leaf_targets], axis=0)
            is_further_part = pairs[:, 1] != self.targets[pairs[:, 0]]
            for j, part in pairs[is_further_part].tolist():
                parts[j].append(part)
        return {j: np.array(numbers, np.int64) for j, numbers in parts.items() if numbers != [j]}

    @cached_property
    def in_use(self) -> Array:
        """A flag for each number that is a cluster, and has not been freed."""
        return self.renumber_columns(np.ones((1, len(self.targets))), np.maximum, 0)[0] > 0

    @property
    def only_renumbers(self) -> bool:
        """Whether every cluster stays whole and alone."""
        has_split_or_drop = any(len(parts) != 1 for parts in self.changes.values())
        return not has_split_or_drop and len(np.unique(self.targets)) == len(self.targets)

    @cached_property
    def _moves(self) -> tuple[Array, Array]:
        """`changes` as two parallel arrays, of earlier and new numbers. A dropped cluster goes to -1."""
        pairs = [(j, part) for j, parts in self.changes.items() for part in parts.tolist() or [-1]]
        sources, targets = np.array(pairs, np.intp).reshape(-1, 2).T
        return sources.copy(), targets.copy()

    def apply(self, answer: Answer, before: Array, declared: tuple[Output, ...]) -> _EditedAnswer:
        """Edit an answer whose rows had the labels `before`. Any leaves must lie in their rows' clusters."""
        outputs = dict(answer.outputs)
        labels = np.append(self.targets, -1)[before]  # A label of -1 picks the appended -1.
        if self.leaf_targets is not None and LEAVES.name in outputs:
            labels = np.append(self.leaf_targets, -1)[outputs[LEAVES.name]]
            new_leaves = np.cumsum(self.leaf_targets >= 0) - 1
            outputs[LEAVES.name] = np.where(labels < 0, -1, new_leaves[outputs[LEAVES.name]])
        for name in outputs.keys() & {output.name for output in declared if output.per_cluster}:
            outputs[name] = self.renumber_columns(outputs[name], np.maximum, 0)
        if answer.listed is None:
            listed = None
            d2 = self.edit_sq_distances(answer.sq_distances)
            u = self._edit_memberships(answer.memberships, before, labels)
        else:
            d2 = answer.sq_distances
            listed, u = self._edit_shortlists(answer.listed, answer.memberships[:, :-1], before, labels)
        return _EditedAnswer(d2, u, outputs, answer.distance_from_data, listed, labels=labels)

    def renumber_figures(self, figures: Array) -> Array:
        """Renumber a figure, or a row of them, for each earlier cluster. A changed cluster gets NaN."""
        is_unmerged = np.bincount(self.targets + 1)[self.targets + 1] == 1
        whole = [j for j in np.flatnonzero(is_unmerged).tolist() if len(self.changes.get(j, [j])) == 1]
        renumbered = np.full((self.size, *figures.shape[1:]), np.nan)
        renumbered[self.targets[whole]] = figures[whole]
        return renumbered

    def renumber_columns(self, table: Array, join: np.ufunc, empty: float) -> Array:
        """Renumber a table's columns. Those of merged clusters are joined, and parts get a copy."""
        out = np.full((len(table), self.size), empty, table.dtype)
        out[:, : table.shape[1]] = table
        out[:, list(self.changes)] = empty
        for j, parts in self.changes.items():
            out[:, parts] = join(out[:, parts], table[:, j, None])
        return out

    def edit_sq_distances(self, d2: Array) -> Array:
        """Make each cluster as near as the nearest that it holds, and a freed one as far as the farthest."""
        nearest = np.empty((len(d2), self.size), d2.dtype)
        _move_sq_distances(np.ascontiguousarray(d2), *self._moves, nearest)
        return nearest

    def _edit_memberships(self, u: Array, before: Array, labels: Array) -> Array:
        """Return the memberships of rows whose labels change from `before` to `labels`.

        Those of merged clusters add up. That of a split cluster goes wholly to the row's own part, or else
        equally to all the parts. That of a dropped cluster is shared out, as is whatever a merged cluster
        would have beyond the row's own cluster.
        """
        moved = np.empty((len(u), self.size), np.float32)
        lost = np.empty(len(u), np.float32)
        sources, targets = self._moves
        fractions = (1 / np.bincount(sources)[sources]).astype(np.float32)
        before, labels = before.astype(np.intp), labels.astype(np.intp)
        _move_memberships(
            np.ascontiguousarray(u, np.float32), sources, targets, fractions, before, labels, moved, lost
        )
        return _renormalise(moved, labels, lost, self.in_use)

    def _edit_shortlists(self, listed: Array, u: Array, before: Array, labels: Array) -> tuple[Array, Array]:
        """Edit a sparse model's lists of clusters and their memberships, both (n_rows, n_places).

        A place that is left over keeps its freed number, with a membership of 0. For rows outside a split
        cluster, its membership goes to its first part.
        """
        n_places = listed.shape[1]
        new = np.where(listed == before[:, None], labels[:, None], self.targets[listed])
        is_same = (new[:, :, None] == new[:, None]) & (new >= 0)[:, None]
        # Of the places that now name one cluster, the one that already named it holds it, or else the first.
        preference = 1 + (new == listed)
        is_holder = (is_same * preference[:, None]).argmax(axis=2) == np.arange(n_places)
        is_holder &= new >= 0
        moved = np.pad((is_same * u[:, None]).sum(axis=2) * is_holder, ((0, 0), (0, 1)))
        label_places = np.where(labels < 0, -1, (is_holder & (new == labels[:, None])).argmax(axis=1))
        lost = (u * (new < 0)).sum(axis=1)
        moved = _renormalise(moved, label_places, lost, np.arange(n_places + 1) < n_places)
        return np.where(is_holder, new, listed).astype(np.int32), moved


@dataclass(frozen=True, eq=False)
class Edited(Model, name="edited-model"):
    """A model, and the edits that are applied to its answers in turn."""

    inner: Model  # never an edited one
    edits: tuple[Edit, ...]

    @classmethod
    def from_edit(cls, model: Model, size: int, targets: Array, leaf_targets: Array | None) -> "Edited":
        """Return the model, which may be edited already, with one more edit."""
        edit = Edit(size, targets, model.tree.labels if model.tree else None, leaf_targets)
        if isinstance(model, Edited):
            return replace(model, edits=(*model.edits, edit))
        return cls(model, (edit,), m=model.m, notes=model.notes)

    @property
    def n_clusters(self) -> int:
        return self.edits[-1].size

    @property
    def outputs(self) -> tuple[Output, ...]:
        return self.inner.outputs

    @property
    def is_sparse(self) -> bool:
        return self.inner.is_sparse

    @property
    def table_bytes(self) -> int:
        return self.inner.table_bytes

    @property
    def centre_points(self) -> Array | None:
        centres = self.inner.centre_points
        return None if centres is None else self.renumber_figures(centres)

    @cached_property
    def tree(self) -> ClusterTree | None:
        tree = self.inner.tree
        for edit in self.edits:
            if tree is None or edit.leaf_targets is None:
                return None
            tree = _regroup_tree(tree, edit.leaf_targets)
        return tree

    @property
    def trust(self) -> Trust | None:
        trust = self.inner.trust
        return trust and replace(trust, stability=self.renumber_figures(trust.stability))

    def sq_distances(self, rows: Array) -> Array:
        d2 = self.inner.sq_distances(rows)
        for edit in self.edits:
            d2 = edit.edit_sq_distances(d2)
        return d2

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        answer = self.answer(rows)
        return answer.sq_distances, answer.memberships

    def answer(self, rows: Array) -> Answer:
        return self._apply_edits(self.inner.answer(rows))

    def shortlisted(self, rows: Array, count: int) -> Answer:
        if not self.is_sparse:
            return self.answer(rows)
        return self._apply_edits(self.inner.shortlisted(rows, count))

    def layout(self, rows: Array) -> Array | None:
        return self.inner.layout(rows)

    def renumber_figures(self, figures: Array) -> Array:
        """Renumber figures of the inner clusters, with NaN where an edit has changed a cluster."""
        for edit in self.edits:
            figures = edit.renumber_figures(figures)
        return figures

    def _apply_edits(self, answer: Answer) -> Answer:
        labels = extract_labels(answer)
        tree = self.inner.tree
        if tree and LEAVES.name in answer.outputs:
            leaves = extract_leaves(answer, labels, tree)
            answer = replace(answer, outputs=answer.outputs | {LEAVES.name: leaves})
        for edit in self.edits:
            answer = edit.apply(answer, labels, self.outputs)
            labels = answer.labels
        return answer


def extract_labels(answer: Answer) -> Array:
    """Return each row's label, which is -1 for a row of a dropped cluster."""
    return answer.labels if isinstance(answer, _EditedAnswer) else find_likeliest_clusters(answer)


def find_likeliest_clusters(answer: Answer) -> Array:
    """Return each row's cluster of largest membership."""
    columns = answer.memberships.astype(np.float32, copy=False).argmax(axis=1)
    return columns if answer.listed is None else answer.listed[np.arange(len(columns)), columns]


def find_dropped_rows(answer: Answer) -> Array | None:
    """Return a mask of the rows that are in a dropped cluster, or None if there are none."""
    if isinstance(answer, _EditedAnswer) and answer.labels.min(initial=0) < 0:
        return answer.labels < 0
    return None


def extract_leaves(answer: Answer, labels: Array, tree: ClusterTree) -> Array:
    """Return each row's leaf, which lies in its cluster, or -1 for a dropped row."""
    leaves = answer.outputs[LEAVES.name]
    return leaves if isinstance(answer, _EditedAnswer) else tree.within(leaves, labels)


def split_cluster(tree: ClusterTree, cluster: int, n_parts: int) -> Array:
    """Undo the cluster's last merges, and return the part that each of its leaves is then in."""
    in_cluster = tree.labels == cluster
    pairs = np.array(list(_find_merges(tree, in_cluster)), np.int64).reshape(-1, 2)
    groups = label_components(pairs[: len(pairs) - (n_parts - 1)], tree.n_leaves)
    return np.unique(groups[in_cluster], return_inverse=True)[1]


def _regroup_tree(tree: ClusterTree, labels: Array) -> ClusterTree:
    """Return the tree of the leaves whose label is not -1, with each cluster whole before any two merge.

    Otherwise the merges keep their order, so splitting a merged cluster gives back what was merged.
    """
    from scipy.cluster.hierarchy import DisjointSet

    kept = labels >= 0
    pairs = list(_find_merges(tree, kept))
    # A chain through each cluster's leaves joins any that the tree's own merges leave apart.
    by_label = np.argsort(labels, kind="stable")[(~kept).sum() :]
    chain = zip(by_label[:-1].tolist(), by_label[1:].tolist(), strict=True)
    within = [(a, b) for a, b in (*pairs, *chain) if labels[a] == labels[b]]
    groups = DisjointSet(range(tree.n_leaves))
    merges = np.array([pair for pair in (*within, *pairs) if groups.merge(*pair)], np.int64).reshape(-1, 2)
    levels = tuple(level for level in tree.levels if level <= kept.sum())
    new_leaves = np.cumsum(kept) - 1
    return ClusterTree(new_leaves[merges], labels[kept], levels)


def _find_merges(tree: ClusterTree, chosen: Array) -> Iterator[tuple[int, int]]:
    """Yield the merges that join chosen leaves, in order, each as one such leaf from either side."""
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(range(tree.n_leaves))
    leaf_by_node = list(range(tree.n_leaves))
    chosen_by_root = {leaf: leaf for leaf in np.flatnonzero(chosen).tolist()}
    for nodes in tree.merges.tolist():
        a, b = (groups[leaf_by_node[node]] for node in nodes)
        leaves = [chosen_by_root.pop(root) for root in (a, b) if root in chosen_by_root]
        groups.merge(a, b)
        leaf_by_node.append(a)
        if leaves:
            chosen_by_root[groups[a]] = leaves[0]
        if len(leaves) == 2:
            yield leaves[0], leaves[1]


def _renormalise(u: Array, labels: Array, lost: Array, in_use: Array) -> Array:
    """Cap the memberships below that of each row's label, and scale them up for that and what is `lost`.

    `labels` holds the column of each row's cluster, or -1 for a dropped row.
    """
    u = np.ascontiguousarray(u, np.float32)
    _cap_and_rescale(u, labels.astype(np.intp), lost.astype(np.float32), in_use)
    return u


@in_place
def _cap_and_rescale(u: Array, labels: Array, lost: Array, in_use: Array) -> None:
    for i in range(len(u)):
        total = np.float32(0)
        if labels[i] < 0:
            for j in range(u.shape[1]):
                u[i, j] += np.float32(1e-30) * in_use[j]  # A row with nothing left gets equal memberships.
                total += u[i, j]
        else:
            top = u[i, labels[i]]
            excess = np.float32(0)
            u[i, labels[i]] = 0
            for j in range(u.shape[1]):
                capped = min(u[i, j], _JUST_UNDER_ONE * top)
                excess += u[i, j] - capped
                u[i, j] = capped
            u[i, labels[i]] = top
            total = max(np.float32(1) - lost[i] - excess, np.float32(1e-30))
        for j in range(u.shape[1]):
            u[i, j] = min(u[i, j] / total, np.float32(1))


@in_place
def _move_sq_distances(d2: Array, sources: Array, targets: Array, nearest: Array) -> None:
    for i in range(len(d2)):
        farthest = d2[i, 0]
        for j in range(d2.shape[1]):
            farthest = max(farthest, d2[i, j])
            nearest[i, j] = d2[i, j]
        for j in range(d2.shape[1], nearest.shape[1]):
            nearest[i, j] = farthest
        for source in sources:
            nearest[i, source] = farthest
        for move in range(len(sources)):
            if targets[move] >= 0:
                nearest[i, targets[move]] = min(nearest[i, targets[move]], d2[i, sources[move]])


@in_place
def _move_memberships(
    u: Array,
    sources: Array,
    targets: Array,
    fractions: Array,
    before: Array,
    labels: Array,
    moved: Array,
    lost: Array,
) -> None:
    for i in range(len(u)):
        lost[i] = 0
        for j in range(moved.shape[1]):
            moved[i, j] = u[i, j] if j < u.shape[1] else 0
        for source in sources:
            moved[i, source] = 0
        for move in range(len(sources)):
            source, target = sources[move], targets[move]
            if target < 0:
                lost[i] += u[i, source]
            else:
                fraction = np.float32(target == labels[i]) if source == before[i] else fractions[move]
                moved[i, target] += fraction * u[i, source]
