"""A model whose clusters the user has merged, split or dropped."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bigfkc.cluster_tree import ClusterTree
from bigfkc.engine.edited_tree import regrouped
from bigfkc.model import LEAVES, Answer, Model, Output, Trust
from bigfkc.values import Array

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
class Edited(Model, name="edited"):
    """One round of edits. It needs only the inner model's answer for a row, which a result has stored.

    A row's cluster follows from its earlier cluster or leaf, so an edit moves no row that it does not name.
    """

    inner: Model
    size: int  # of the numbering, in which a freed number stays as an empty cluster
    targets: Array  # the number of each inner cluster, or of its first part; -1 if it is dropped
    leaf_targets: Array | None  # of each leaf of the inner tree

    @property
    def n_clusters(self) -> int:
        return self.size

    @cached_property
    def changes(self) -> dict[int, Array]:
        """For each inner cluster that does not keep its number, those that it goes to; none if dropped."""
        parts = {j: [target] * (target >= 0) for j, target in enumerate(self.targets.tolist())}
        if self.leaf_targets is not None and (tree := self.inner.tree):
            pairs = np.unique(np.c_[tree.labels, self.leaf_targets], axis=0)
            for j, part in pairs[pairs[:, 1] != self.targets[pairs[:, 0]]].tolist():
                parts[j].append(part)
        return {j: np.array(own, np.int64) for j, own in parts.items() if own != [j]}

    @cached_property
    def live(self) -> Array:
        """Which numbers are clusters, and have not been freed."""
        return self.gathered(np.ones((1, len(self.targets))), np.maximum, 0)[0] > 0

    def sq_distances(self, rows: Array) -> Array:
        return self._sq_distances(self.inner.sq_distances(rows))

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        answer = self.answer(rows)
        return answer.sq_distances, answer.memberships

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

    def answer(self, rows: Array) -> Answer:
        return self._edited(self.inner.answer(rows))

    def shortlisted(self, rows: Array, count: int) -> Answer:
        return self._edited(self.inner.shortlisted(rows, count)) if self.is_sparse else self.answer(rows)

    def _edited(self, said: Answer) -> Answer:
        labels = labels_in(said)
        if (tree := self.inner.tree) and LEAVES.name in said.outputs:
            said = replace(said, outputs=said.outputs | {LEAVES.name: leaves_in(said, labels, tree)})
        return self.applied(said, labels)

    def applied(self, said: Answer, before: Array) -> Answer:
        """From the inner model's answer and its labels. Any leaves lie in their rows' clusters."""
        outputs, labels = dict(said.outputs), np.append(self.targets, -1)[before]
        if self.leaf_targets is not None and LEAVES.name in outputs:
            labels = np.append(self.leaf_targets, -1)[outputs[LEAVES.name]]
            renumbered = np.cumsum(self.leaf_targets >= 0) - 1
            outputs[LEAVES.name] = np.where(labels < 0, -1, renumbered[outputs[LEAVES.name]])
        for name in outputs.keys() & {output.name for output in self.outputs if output.per_cluster}:
            outputs[name] = self.gathered(outputs[name], np.maximum, 0)
        if said.listed is not None:
            listed, u = self._relisted(said.listed, said.memberships[:, :-1], before, labels)
            return _EditedAnswer(
                said.sq_distances, u, outputs, said.distance_from_data, listed, labels=labels
            )
        d2, u = self._sq_distances(said.sq_distances), self._memberships(said.memberships, before, labels)
        return _EditedAnswer(d2, u, outputs, said.distance_from_data, labels=labels)

    def layout(self, rows: Array) -> Array | None:
        return self.inner.layout(rows)

    @cached_property
    def tree(self) -> ClusterTree | None:
        tree = self.inner.tree
        return None if tree is None or self.leaf_targets is None else regrouped(tree, self.leaf_targets)

    @property
    def trust(self) -> Trust | None:
        trust = self.inner.trust
        return trust and replace(trust, stability=self.carried(trust.stability))

    def carried(self, figures: Array) -> Array:
        """A figure, or a row of them, for each inner cluster: NaN where an edit has changed the cluster."""
        alone = np.bincount(self.targets + 1)[self.targets + 1] == 1
        whole = [j for j in np.flatnonzero(alone).tolist() if len(self.changes.get(j, [j])) == 1]
        carried = np.full((self.size, *figures.shape[1:]), np.nan)
        carried[self.targets[whole]] = figures[whole]
        return carried

    def gathered(self, table: Array, join: np.ufunc, empty: Array | float) -> Array:
        """From a column for each inner cluster: those of merged clusters are joined, and parts get a copy."""
        out = self._unchanged(table, empty)
        for j, parts in self.changes.items():
            out[:, parts] = join(out[:, parts], table[:, j, None])
        return out

    def _unchanged(self, table: Array, empty: Array | float) -> Array:
        out = np.empty((len(table), self.size), table.dtype)
        out[:, : table.shape[1]], out[:, table.shape[1] :] = table, empty
        out[:, list(self.changes)] = empty
        return out

    def _sq_distances(self, d2: Array) -> Array:
        """To the nearest of what a cluster holds. A freed number is as far as the farthest."""
        return self.gathered(d2, np.minimum, d2.max(axis=1, keepdims=True))

    def _memberships(self, u: Array, before: Array, labels: Array) -> Array:
        """Merged ones add up. A split one goes wholly to a row's own part, or else equally to all the parts.

        A dropped one is shared out, as is whatever a merged cluster would have beyond a row's own.
        """
        u = u.astype(np.float32, copy=False)
        out, lost = self._unchanged(u, 0), np.zeros(len(u), np.float32)
        for j, parts in self.changes.items():
            if not len(parts):
                lost += u[:, j]
                continue
            own = before == j
            out[:, parts] += (np.where(own, 0, u[:, j]) / len(parts))[:, None]
            out[own, labels[own]] += u[own, j]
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


def _shared_out(u: Array, own: Array, lost: Array, live: Array) -> Array:
    """Without what is `lost`, or exceeds a row's `own` column. That is -1 for a dropped row."""
    at = np.arange(len(u)), own
    top = np.where(own < 0, np.float32(1), u[at])
    capped = np.minimum(u, _JUST_UNDER * top[:, None])
    capped[at] = u[at]
    capped /= np.maximum(1 - lost - (u - capped).sum(axis=1), 1e-30)[:, None]
    rest = u[own < 0] + np.float32(1e-30) * live
    capped[own < 0] = rest / rest.sum(axis=1, keepdims=True)
    return np.minimum(capped, 1, out=capped)
