"""The hints that the options name: read, and checked against the input, the core and each other."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.numerics.components import components
from bigfkc.options import Options, flag
from bigfkc.protocol import Core, Hints
from bigfkc.storage.hint_files import read_pairs
from bigfkc.values import Array

_PAIRWISE_CORES = ("ss-lsl", "ss-fleck", "ss-fcmk", "ss-rfcmk")
TAKERS = {"should_link": _PAIRWISE_CORES, "should_not_link": _PAIRWISE_CORES, "known_labels": ("ss-kfcm",)}


def hints_for(options: Options, core: Core, n_rows: int) -> Hints:
    given = {kind: getattr(options, kind) for kind in TAKERS if getattr(options, kind) is not None}
    if not given:
        return Hints()
    for kind in given:
        if kind not in core.accepted_hints:
            raise InputError(
                f"The {core.name} algorithm ignores {flag(kind)}. "
                f"Leave it out, or set --algorithm to one that takes it: {', '.join(TAKERS[kind])}."
            )
    most = options.cluster_range[1]
    hints = Hints(**{kind: _checked(kind, _read(kind, given[kind], n_rows), n_rows, most) for kind in given})
    if not hints.kinds:
        names = " and ".join(map(flag, given))
        raise InputError(f"There are no hints in {names}. Give some, or use an algorithm that needs none.")
    _require_consistent(hints, most)
    return hints


def fewest_clusters(hints: Hints) -> int:
    """That can hold the known labels, and a pair that belongs apart."""
    return max(int(hints.known_labels[:, 1].max(initial=0)) + 1, 2 if len(hints.should_not_link) else 1)


def _read(kind: str, source: Any, n_rows: int) -> Array:
    if isinstance(source, str | os.PathLike):
        return read_pairs(source, flag(kind))
    labelled = kind == "known_labels"
    if isinstance(source, Mapping | set | frozenset):
        source = list(source.items() if isinstance(source, Mapping) else source)
    try:
        values = np.asarray(source, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{flag(kind)} must be a CSV file or pairs of whole numbers.") from None
    if labelled and values.shape == (n_rows,):
        rows = np.flatnonzero((values != -1) & ~np.isnan(values))
        return np.c_[rows, values[rows]]
    if values.size and values.shape[1:] != (2,):
        vector = f", or one label for each of the {n_rows:,} rows with -1 for unknown" if labelled else ""
        raise InputError(f"{flag(kind)} has shape {values.shape}. Give pairs, shape (n, 2){vector}.")
    return values.reshape(-1, 2)


def _checked(kind: str, pairs: Array, n_rows: int, n_clusters: int) -> Array:
    """Distinct, sorted pairs of integers."""
    if len(broken := pairs[~np.isfinite(pairs) | (pairs != np.round(pairs))]):
        raise InputError(f"{flag(kind)} holds {broken[0]}, which is not a whole number.")
    rows = pairs[:, 0] if kind == "known_labels" else pairs
    if len(outside := rows[(rows < 0) | (rows >= n_rows)]):
        raise InputError(
            f"{flag(kind)} names row {outside[0]:.0f}, which is out of range: "
            f"the input's rows are numbered from 0 to {n_rows - 1}."
        )
    if kind != "known_labels":
        pairs = np.sort(pairs, axis=1)
    elif len(outside := pairs[(pairs[:, 1] < 0) | (pairs[:, 1] >= n_clusters)]):
        raise InputError(
            f"{flag(kind)} gives row {outside[0, 0]:.0f} the label {outside[0, 1]:.0f}, which is out of "
            f"range. Number the labels from 0 to {n_clusters - 1}, or raise --clusters."
        )
    return np.unique(pairs.astype(np.int64), axis=0)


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
