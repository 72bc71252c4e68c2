"""Reading the hints that the options name, and checking them against the input and each other."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bigfkc.engine.numbering import Numbering
from bigfkc.engine.plan import Plan
from bigfkc.engine.sampling import Draw, uniform_draws
from bigfkc.errors import InputError, join_names
from bigfkc.notes import Choice
from bigfkc.numerics.bottom_k import BottomK, allocate_quotas
from bigfkc.numerics.groups import label_components
from bigfkc.options import Options, flag
from bigfkc.protocol import Hints
from bigfkc.storage.known_labels import KnownLabels, check_row_numbers, load_known_labels, read_pairs
from bigfkc.storage.source import Selection, Source
from bigfkc.values import Array

# A core is shown as many known rows as its sample has, within these bounds, and some of every class.
_MIN_SHOWN_ROWS = 2000
_MAX_SHOWN_ROWS = 10_000
_MAX_SHOWN_VALUES = 2**24
_MIN_SHOWN_PER_CLASS = 10


@dataclass(frozen=True, eq=False)
class Guidance:
    """What the user knows of the rows beforehand."""

    hints: Hints = field(default_factory=Hints)  # what the core is shown
    known: KnownLabels | None = None  # all the known labels, which the label pass obeys

    def limit_clusters(self, min_clusters: int, max_clusters: int) -> tuple[int, int]:
        """Return the range of the clusters that hold rows, given that of `-k`.

        It must hold the known classes, and a pair that belongs apart. No gap between classes need be filled.
        """
        n_needed = 2 if len(self.hints.should_not_link) else 1
        if self.known:
            n_needed = max(n_needed, len(self.known.classes))
            min_clusters -= len(self._find_fillable_gaps(min_clusters))
        return max(min_clusters, min(n_needed, max_clusters)), max_clusters

    def make_numbering(self, min_clusters: int) -> Numbering:
        """Number the known classes as they are given, and the other clusters after them."""
        if not self.known:
            return Numbering()
        following = range(len(self.known.counts), min_clusters)
        numbers = (*self.known.classes.tolist(), *following, *self._find_fillable_gaps(min_clusters))
        return Numbering(numbers, max(numbers) + 1)

    def _find_fillable_gaps(self, min_clusters: int) -> list[int]:
        """Return the numbers that no class has, if `-k` asks for so many clusters that it counts them too."""
        assert self.known
        counts = self.known.counts
        return np.flatnonzero(counts == 0).tolist() if min_clusters >= len(counts) else []

    @property
    def choices(self) -> tuple[Choice, ...]:
        if not (self.known and self.known.unknown_words):
            return ()
        words = join_names(map(repr, self.known.unknown_words))
        return (Choice("unknown labels", words, "such a word names no class; rename it if it does"),)


def read_guidance(options: Options, plan: Plan, data: Any, selection: Selection, source: Source) -> Guidance:
    flags = find_hint_flags(options)
    if not flags:
        return Guidance()
    max_clusters = options.cluster_range[1]
    link_kinds = flags.keys() - {"known_labels"}
    arrays = {kind: _read_links(kind, getattr(options, kind), source.layout.n_rows) for kind in link_kinds}
    known = None
    if "known_labels" in flags:
        known = load_known_labels(options.known_labels, options.label_column, data, selection, source)
        _require_enough_clusters(known, max_clusters, flags["known_labels"])
        arrays["known_labels"] = _sample_known_labels(known, plan, source.layout.n_features)
    hints = Hints(**arrays)
    if not hints.kinds:
        names = " and ".join(flags.values())
        raise InputError(f"There are no hints in {names}. Give some, or use an algorithm that needs none.")
    _require_consistent_hints(hints, max_clusters)
    return Guidance(hints, known)


def find_hint_flags(options: Options) -> dict[str, str]:
    """Return the flag of each kind of hint that the options give."""
    flags = {} if options.label_column is None else {"known_labels": "--label-column"}
    return flags | {kind: flag(kind) for kind in vars(Hints()) if getattr(options, kind) is not None}


def _sample_known_labels(known: KnownLabels, plan: Plan, n_features: int) -> Array:
    """Return (row, label) pairs, equally many of each class. A row's draw depends on its number alone."""
    size = min(
        int(np.clip(plan.sample_size, _MIN_SHOWN_ROWS, _MAX_SHOWN_ROWS)), _MAX_SHOWN_VALUES // n_features
    )
    size = max(size, _MIN_SHOWN_PER_CLASS * len(known.classes))
    key = Draw.make_key(plan.seed, "known labels")
    blocks = ((labels, uniform_draws(rows, key), rows) for rows, labels in known.iter_rows())
    drawn = BottomK.from_blocks(allocate_quotas(known.counts, size), blocks)
    return np.c_[drawn.rows, drawn.groups][np.argsort(drawn.rows)]


def _require_enough_clusters(known: KnownLabels, n_clusters: int, option: str) -> None:
    n_classes = len(known.classes)
    if n_classes > n_clusters:
        raise InputError(f"{option} names {n_classes:,} classes. Raise --clusters to {n_classes} or more.")


def _read_links(kind: str, given: Any, n_rows: int) -> Array:
    """Return distinct, sorted pairs of rows, from a file or from a collection in memory."""
    if isinstance(given, str | os.PathLike):
        given = read_pairs(given, flag(kind))
    elif isinstance(given, Mapping | set | frozenset):
        given = list(given.items() if isinstance(given, Mapping) else given)
    pairs = check_row_numbers(given, n_rows, flag(kind))
    if pairs.size and pairs.shape[1:] != (2,):
        raise InputError(f"{flag(kind)} has shape {pairs.shape}. Give pairs, shape (n, 2).")
    return np.unique(np.sort(pairs.reshape(-1, 2), axis=1), axis=0)


def _require_consistent_hints(hints: Hints, n_clusters: int) -> None:
    """Refuse hints that no labels can satisfy. Above two clusters, should-not-links are checked singly."""
    rows = hints.rows
    local = hints.compacted()
    known_rows, known_labels = local.known_labels.T
    # Each label is one more node, linked to the rows that bear it.
    links = np.r_[local.should_link, local.known_labels + np.array([0, len(rows)])]
    groups = label_components(links, len(rows) + known_labels.max(initial=0) + 1)

    group_labels = np.full(len(groups), -1)
    group_labels[groups[known_rows]] = known_labels
    conflicts = local.known_labels[group_labels[groups[known_rows]] != known_labels]
    if len(conflicts):
        row, label = conflicts[0]
        raise InputError(
            f"The hints contradict each other: they put row {rows[row]} in cluster {label} and in cluster "
            f"{group_labels[groups[row]]}. Correct --known-labels."
        )

    apart = groups[local.should_not_link]
    clashes = apart[:, 0] == apart[:, 1]
    cause = "other hints join them, directly or through other rows"
    if n_clusters <= 2 and not clashes.any():
        # Two clusters will do unless a chain of should-not-links leads from a group to its own opposite.
        opposite = np.array([0, len(groups) * (n_clusters - 1)])
        sides = label_components(np.r_[apart + opposite, apart + opposite[::-1]], 2 * len(groups))
        clashes = sides[apart[:, 0]] == sides[apart[:, 1]]
        cause = f"with --clusters {n_clusters} there are too few clusters to keep every such pair apart"
    if clashes.any():
        a, b = hints.should_not_link[clashes][0]
        raise InputError(
            f"The hints contradict each other: --should-not-link parts rows {a} and {b}, but "
            f"{'they are one row' if a == b else cause}. Remove or correct one of those hints."
        )
