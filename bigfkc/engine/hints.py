"""The hints that the options name: read, and checked against the input and each other."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bigfkc.engine.plan import Plan
from bigfkc.engine.sampling import Draw, uniform_draws
from bigfkc.errors import InputError
from bigfkc.numerics.bottom_k import BottomK, equal_shares
from bigfkc.numerics.groups import components
from bigfkc.options import Options, flag
from bigfkc.protocol import Hints
from bigfkc.storage.known_labels import KnownLabels, checked_rows, known_labels_of, read_pairs
from bigfkc.storage.source import Selection, Source
from bigfkc.values import Array

# How many known rows a core is shown: as many as its sample within these bounds, and some of every class.
_FEWEST_SHOWN, _MOST_SHOWN, _MOST_SHOWN_VALUES, _SHOWN_OF_A_CLASS = 2000, 10_000, 2**24, 10


@dataclass(frozen=True, eq=False)
class Guidance:
    hints: Hints = field(default_factory=Hints)  # that the core is shown
    known: KnownLabels | None = None  # all of them, which the label pass obeys

    @property
    def fewest_clusters(self) -> int:
        """That can hold the known labels, and a pair that belongs apart."""
        return max(len(self.known.counts) if self.known else 1, 2 if len(self.hints.should_not_link) else 1)


def hints_given(options: Options) -> dict[str, str]:
    """The flag that gives each kind of hint, of those that are given."""
    given = {kind: flag(kind) for kind in vars(Hints()) if getattr(options, kind) is not None}
    return ({} if options.label_column is None else {"known_labels": "--label-column"}) | given


def guidance_for(options: Options, plan: Plan, data: Any, selection: Selection, source: Source) -> Guidance:
    given = hints_given(options)
    if not given:
        return Guidance()
    layout, most, known = source.layout, options.cluster_range[1], None
    found = {
        kind: _pairs(kind, getattr(options, kind), layout.n_rows) for kind in given.keys() - {"known_labels"}
    }
    if "known_labels" in given:
        known = known_labels_of(options.known_labels, options.label_column, data, selection, source)
        _require_room(known, most, given["known_labels"])
        found["known_labels"] = _shown(known, plan, layout.n_features)
    if not (hints := Hints(**found)).kinds:
        names = " and ".join(given.values())
        raise InputError(f"There are no hints in {names}. Give some, or use an algorithm that needs none.")
    _require_consistent(hints, most)
    return Guidance(hints, known)


def _shown(known: KnownLabels, plan: Plan, n_features: int) -> Array:
    """Pairs of a row and its label, equally many of each class. A row's draw depends on its number alone."""
    room = min(int(np.clip(plan.sample_size, _FEWEST_SHOWN, _MOST_SHOWN)), _MOST_SHOWN_VALUES // n_features)
    room = max(room, _SHOWN_OF_A_CLASS * int(np.count_nonzero(known.counts)))
    key = Draw.key_for(plan.seed, "known labels")
    blocks = ((labels, uniform_draws(rows, key), rows) for rows, labels in known.rows())
    drawn = BottomK.from_blocks(equal_shares(known.counts, room), blocks)
    return np.c_[drawn.rows, drawn.groups][np.argsort(drawn.rows)]


def _require_room(known: KnownLabels, n_clusters: int, option: str) -> None:
    if (needed := len(known.counts)) <= n_clusters:
        return
    if known.names:
        raise InputError(f"{option} names {needed:,} classes. Raise --clusters to {needed} or more.")
    raise InputError(
        f"{option} gives the label {needed - 1}, which is out of range. Number the labels from 0 to "
        f"{n_clusters - 1}, or raise --clusters."
    )


def _pairs(kind: str, given: Any, n_rows: int) -> Array:
    """Distinct, sorted pairs of rows."""
    if isinstance(given, str | os.PathLike):
        given = read_pairs(given, flag(kind))
    elif isinstance(given, Mapping | set | frozenset):
        given = list(given.items() if isinstance(given, Mapping) else given)
    pairs = checked_rows(given, n_rows, flag(kind))
    if pairs.size and pairs.shape[1:] != (2,):
        raise InputError(f"{flag(kind)} has shape {pairs.shape}. Give pairs, shape (n, 2).")
    return np.unique(np.sort(pairs.reshape(-1, 2), axis=1), axis=0)


def _require_consistent(hints: Hints, n_clusters: int) -> None:
    """Refuse hints that no labels can keep. Above two clusters, a web of should-not-links is let through."""
    rows, local = hints.rows, hints.compacted()
    known = local.known_labels
    # Each label is one more node, linked to the rows that bear it.
    links = np.r_[local.should_link, known + np.array([0, len(rows)])]
    group = components(links, len(rows) + n_clusters)

    label_of_group = np.full(len(group), -1)
    label_of_group[group[known[:, 0]]] = known[:, 1]
    for row, label in known[label_of_group[group[known[:, 0]]] != known[:, 1]][:1]:
        raise InputError(
            f"The hints contradict each other: they put row {rows[row]} in cluster {label} and in cluster "
            f"{label_of_group[group[row]]}. Correct --known-labels."
        )

    apart = group[local.should_not_link]
    clashes, cause = apart[:, 0] == apart[:, 1], "other hints join them, directly or through other rows"
    if n_clusters <= 2 and not clashes.any():
        # Two clusters will do unless a chain of should-not-links leads from a group to its own opposite.
        opposite = np.array([0, len(group) * (n_clusters - 1)])
        side = components(np.r_[apart + opposite, apart + opposite[::-1]], 2 * len(group))
        clashes = side[apart[:, 0]] == side[apart[:, 1]]
        cause = f"with --clusters {n_clusters} there are too few clusters to keep every such pair apart"
    for a, b in hints.should_not_link[clashes][:1]:
        raise InputError(
            f"The hints contradict each other: --should-not-link parts rows {a} and {b}, but "
            f"{'they are one row' if a == b else cause}. Remove or correct one of those hints."
        )
