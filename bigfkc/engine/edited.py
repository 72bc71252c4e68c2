"""A model whose clusters the user has merged, split or dropped.

MERGED engine.edited_tree: A cluster tree under edits, which keep the clusters one of its cuts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bigfkc.model import LEAVES, Answer, ClusterTree, Model, Output, Trust
from bigfkc.numerics.groups import components
from bigfkc.numerics.lanes import in_place
from bigfkc.values import Array, Value

_JUST_UNDER = np.float32(1 - 1e-6)


@dataclass(frozen=True, eq=False, kw_only=True)
class _EditedAnswer(Answer):
    labels: Array  # -1 for a dropped row, whose memberships are those of the clusters that are left


def labels_in(answer: Answer) -> Array:
    """-1 for a row of a dropped cluster."""
    if isinstance(answer, _EditedAnswer):
        return answer.labels
    return likeliest_in(answer)


def likeliest_in(answer: Answer) -> Array:
    """Each row's cluster of largest membership."""
    columns = answer.memberships.astype(np.float32, copy=False).argmax(axis=1)
    return columns if answer.listed is None else answer.listed[np.arange(len(columns)), columns]


def dropped_in(answer: Answer) -> Array | None:
    """Which rows are in a dropped cluster, unless none is."""
    return (
        answer.labels < 0 if isinstance(answer, _EditedAnswer) and answer.labels.min(initial=0) < 0 else None
    )


def leaves_in(answer: Answer, labels: Array, tree: ClusterTree) -> Array:
    """Each row's leaf, which lies in its cluster; -1 for a dropped row."""
    leaves = answer.outputs[LEAVES.name]
    return leaves if isinstance(answer, _EditedAnswer) else tree.within(leaves, labels)


@dataclass(frozen=True, eq=False)
class Edit(Value, name="edit"):
    """One round of merges, splits and drops. It needs only a row's earlier answer, which a result has stored.

    A row's cluster follows from its earlier cluster or leaf, so an edit moves no row that it does not name.
    """

    size: int  # of the numbering, in which a freed number stays as an empty cluster
    targets: Array  # the new number of each earlier cluster, or of its first part; -1 if it is dropped
    leaf_clusters: Array | None  # the earlier cluster of each leaf; None if the model has no tree
    leaf_targets: Array | None  # the new number of each leaf

    @cached_property
    def changes(self) -> dict[int, Array]:
        """For each earlier cluster that does not keep its number, those that it goes to; none if dropped."""
        parts = {j: [target] if target >= 0 else [] for j, target in enumerate(self.targets.tolist())}
        if self.leaf_clusters is not None and self.leaf_targets is not None:
            pairs = np.unique(np.c_[self.leaf_clusters, self.leaf_targets], axis=0)
            for j, part in pairs[pairs[:, 1] != self.targets[pairs[:, 0]]].tolist():
                parts[j].append(part)
        return {j: np.array(own, np.int64) for j, own in parts.items() if own != [j]}

    @cached_property
    def live(self) -> Array:
        """Which numbers are clusters, and have not been freed."""
        return self.gathered(np.ones((1, len(self.targets))), np.maximum, 0)[0] > 0

    def apply(self, answer: Answer, before: Array, declared: tuple[Output, ...]) -> "_EditedAnswer":
        """Edit an answer whose rows had the labels `before`. Any leaves must lie in their rows' clusters."""
        outputs, labels = dict(answer.outputs), np.append(self.targets, -1)[before]
        if self.leaf_targets is not None and LEAVES.name in outputs:
            labels = np.append(self.leaf_targets, -1)[outputs[LEAVES.name]]
            renumbered = np.cumsum(self.leaf_targets >= 0) - 1
            outputs[LEAVES.name] = np.where(labels < 0, -1, renumbered[outputs[LEAVES.name]])
        for name in outputs.keys() & {output.name for output in declared if output.per_cluster}:
            outputs[name] = self.gathered(outputs[name], np.maximum, 0)
        if answer.listed is None:
            d2, listed = self.sq_distances(answer.sq_distances), None
            u = self._memberships(answer.memberships, before, labels)
        else:
            d2 = answer.sq_distances
            listed, u = self._relisted(answer.listed, answer.memberships[:, :-1], before, labels)
        return _EditedAnswer(d2, u, outputs, answer.distance_from_data, listed, labels=labels)

    def carried(self, figures: Array) -> Array:
        """Renumber a figure, or a row of them, for each earlier cluster. A changed cluster gets NaN."""
        alone = np.bincount(self.targets + 1)[self.targets + 1] == 1
        whole = [j for j in np.flatnonzero(alone).tolist() if len(self.changes.get(j, [j])) == 1]
        carried = np.full((self.size, *figures.shape[1:]), np.nan)
        carried[self.targets[whole]] = figures[whole]
        return carried

    def gathered(self, table: Array, join: np.ufunc, empty: float) -> Array:
        """Renumber a table's columns. Those of merged clusters are joined, and parts get a copy."""
        out = np.full((len(table), self.size), empty, table.dtype)
        out[:, : table.shape[1]] = table
        out[:, list(self.changes)] = empty
        for j, parts in self.changes.items():
            out[:, parts] = join(out[:, parts], table[:, j, None])
        return out

    def sq_distances(self, d2: Array) -> Array:
        """To the nearest of what a cluster holds. A freed number is as far as the farthest."""
        nearest = np.empty((len(d2), self.size), d2.dtype)
        _nearest_parts(np.ascontiguousarray(d2), *self._moves, nearest)
        return nearest

    @cached_property
    def _moves(self) -> tuple[Array, Array]:
        """The earlier clusters that change and the numbers that they go to, in pairs. -1 stands for none."""
        pairs = [(j, part) for j, parts in self.changes.items() for part in parts.tolist() or [-1]]
        sources, targets = np.array(pairs, np.intp).reshape(-1, 2).T
        return sources.copy(), targets.copy()

    def _memberships(self, u: Array, before: Array, labels: Array) -> Array:
        """Merged ones add up. A split one goes wholly to a row's own part, or else equally to all the parts.

        A dropped one is shared out, as is whatever a merged cluster would have beyond a row's own.
        """
        out, lost = np.empty((len(u), self.size), np.float32), np.empty(len(u), np.float32)
        sources, targets = self._moves
        fractions = (1 / np.bincount(sources)[sources]).astype(np.float32)
        labelled = before.astype(np.intp), labels.astype(np.intp)
        _move_memberships(
            np.ascontiguousarray(u, np.float32), sources, targets, fractions, *labelled, out, lost
        )
        return _shared_out(out, labels, lost, self.live)

    def _relisted(self, listed: Array, u: Array, before: Array, labels: Array) -> tuple[Array, Array]:
        """The same for a sparse model's lists. A place that is left over keeps its freed number, and has 0.

        For other rows than its own, a split cluster's membership goes to its first part.
        """
        new = np.where(listed == before[:, None], labels[:, None], self.targets[listed])
        places = listed.shape[1]
        same = (new[:, :, None] == new[:, None]) & (new >= 0)[:, None]
        holds = (same * (1 + (new == listed))[:, None]).argmax(axis=2) == np.arange(places)
        holds &= new >= 0
        out = np.pad((same * u[:, None]).sum(axis=2) * holds, ((0, 0), (0, 1)))
        own = np.where(labels < 0, -1, (holds & (new == labels[:, None])).argmax(axis=1))
        shared = _shared_out(out, own, (u * (new < 0)).sum(axis=1), np.arange(places + 1) < places)
        return np.where(holds, new, listed).astype(np.int32), shared


@dataclass(frozen=True, eq=False)
class Edited(Model, name="edited-model"):
    """A model, and the edits that are applied to its answers in turn."""

    inner: Model  # never an edited one
    edits: tuple[Edit, ...]

    @classmethod
    def after(cls, model: Model, size: int, targets: Array, leaf_targets: Array | None) -> "Edited":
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
        return None if (own := self.inner.centre_points) is None else self.carried(own)

    @cached_property
    def tree(self) -> ClusterTree | None:
        tree = self.inner.tree
        for edit in self.edits:
            tree = None if tree is None or edit.leaf_targets is None else regrouped(tree, edit.leaf_targets)
        return tree

    @property
    def trust(self) -> Trust | None:
        trust = self.inner.trust
        return trust and replace(trust, stability=self.carried(trust.stability))

    def sq_distances(self, rows: Array) -> Array:
        d2 = self.inner.sq_distances(rows)
        for edit in self.edits:
            d2 = edit.sq_distances(d2)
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

    def carried(self, figures: Array) -> Array:
        """Renumber figures of the inner clusters, with NaN where an edit has changed a cluster."""
        for edit in self.edits:
            figures = edit.carried(figures)
        return figures

    def _apply_edits(self, answer: Answer) -> Answer:
        labels, tree = labels_in(answer), self.inner.tree
        if tree and LEAVES.name in answer.outputs:
            answer = replace(answer, outputs=answer.outputs | {LEAVES.name: leaves_in(answer, labels, tree)})
        for edit in self.edits:
            answer = edit.apply(answer, labels, self.outputs)
            labels = answer.labels
        return answer


def _shared_out(u: Array, own: Array, lost: Array, live: Array) -> Array:
    """Without what is `lost`, or exceeds a row's `own` column. That is -1 for a dropped row."""
    u = np.ascontiguousarray(u, np.float32)
    _rescale(u, own.astype(np.intp), lost.astype(np.float32), live)
    return u


@in_place
def _nearest_parts(d2: Array, sources: Array, targets: Array, nearest: Array) -> None:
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


@in_place
def _rescale(u: Array, own: Array, lost: Array, live: Array) -> None:
    for i in range(len(u)):
        left = np.float32(0)
        if own[i] < 0:
            for j in range(u.shape[1]):
                u[i, j] += np.float32(1e-30) * live[j]
                left += u[i, j]
        else:
            top, excess = u[i, own[i]], np.float32(0)
            u[i, own[i]] = 0
            for j in range(u.shape[1]):
                capped = min(u[i, j], _JUST_UNDER * top)
                excess += u[i, j] - capped
                u[i, j] = capped
            u[i, own[i]] = top
            left = max(np.float32(1) - lost[i] - excess, np.float32(1e-30))
        for j in range(u.shape[1]):
            u[i, j] = min(u[i, j] / left, np.float32(1))


def parts_of(tree: ClusterTree, cluster: int, n_parts: int) -> Array:
    """The part of each of the cluster's leaves, once its last merges are undone."""
    own = tree.labels == cluster
    pairs = np.array(list(_merges_among(tree, own)), np.int64).reshape(-1, 2)
    groups = components(pairs[: len(pairs) - (n_parts - 1)], tree.n_leaves)
    return np.unique(groups[own], return_inverse=True)[1]


def regrouped(tree: ClusterTree, labels: Array) -> ClusterTree:
    """The tree of the leaves whose label is not -1, in which each cluster is whole before any two merge.

    Otherwise the merges keep their order, so splitting a merged cluster gives back what was merged.
    """
    from scipy.cluster.hierarchy import DisjointSet

    kept = labels >= 0
    pairs, by_label = list(_merges_among(tree, kept)), np.argsort(labels, kind="stable")[(~kept).sum() :]
    neighbours = zip(by_label[:-1].tolist(), by_label[1:].tolist(), strict=True)
    within = [(a, b) for a, b in (*pairs, *neighbours) if labels[a] == labels[b]]
    groups = DisjointSet(range(tree.n_leaves))
    merges = np.array([pair for pair in (*within, *pairs) if groups.merge(*pair)], np.int64).reshape(-1, 2)
    levels = tuple(level for level in tree.levels if level <= kept.sum())
    return ClusterTree((np.cumsum(kept) - 1)[merges], labels[kept], levels)


def _merges_among(tree: ClusterTree, chosen: Array) -> Iterator[tuple[int, int]]:
    """The merges that join chosen leaves, in order, each as one such leaf from either side."""
    from scipy.cluster.hierarchy import DisjointSet

    groups, leaf_of_node = DisjointSet(range(tree.n_leaves)), list(range(tree.n_leaves))
    chosen_in = {leaf: leaf for leaf in np.flatnonzero(chosen).tolist()}  # by each group's root
    for nodes in tree.merges.tolist():
        a, b = (groups[leaf_of_node[node]] for node in nodes)
        found = [chosen_in.pop(root) for root in (a, b) if root in chosen_in]
        groups.merge(a, b)
        leaf_of_node.append(a)
        if found:
            chosen_in[groups[a]] = found[0]
        if len(found) == 2:
            yield found[0], found[1]
