"""Counts of other genes than a model's, laid out as the model's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.errors import InputError, listing
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.overlaid import Wrapped
from bigfkc.storage.source import Rows, Source
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class AlignedSource(Wrapped):
    """Its rows are CSR, with no entry for a gene that the input lacks."""

    picks: Array  # of the input's genes, in the model's order
    places: Array  # of those among the model's

    def read(self, box: Box) -> Rows:
        from scipy.sparse import csr_array

        rows = self.rows.read(box)
        own = csr_array(rows.values[:, self.picks]).sorted_indices()
        parts = own.data, self.places[own.indices], own.indptr
        return replace(rows, values=csr_array(parts, shape=(box.size, self.layout.n_features)))

    def fingerprint(self) -> dict[str, Any]:
        return self.rows.fingerprint()

    def added_bytes(self, blocks: Blocks) -> int:
        return 2 * blocks.rows * self.layout.row_bytes


def aligned(source: Source, genes: Sequence[str], used: Array) -> Source:
    """`used` are the places of the genes that are clustered. A name that repeats is matched in order."""
    layout = source.layout
    position = {key: at for at, key in enumerate(_numbered(layout.feature_names or ()))}
    picks = np.array([position.get(key, -1) for key in _numbered(genes)])
    absent, places = np.flatnonzero(picks < 0), np.flatnonzero(picks >= 0).astype(np.int32)
    n_used = int(np.isin(used, absent).sum())
    lack = (
        f"{layout.name} lacks {len(absent):,} of the model's {len(genes):,} genes, and {n_used:,} of the "
        f"{len(used):,} that are clustered ({listing((genes[at] for at in absent.tolist()), 5)})."
    )
    if 2 * len(absent) > len(genes) or 2 * n_used > len(used):
        raise InputError(f"{lack} Name its genes as the fitted ones were, or cluster it by itself.")
    described = replace(
        layout,
        n_features=len(genes),
        feature_names=tuple(genes),
        kinds=None,
        sparse_density=(layout.sparse_density or 1) * layout.n_features / len(genes),
        lacking=absent if len(absent) else None,
        warnings=(*layout.warnings, *[f"{lack} Its rows are placed by the others."] * bool(len(absent))),
    )
    return AlignedSource(described, source, picks[places], places)


def _numbered(names: Sequence[str]) -> list[tuple[str, int]]:
    seen: Counter[str] = Counter()
    keys = []
    for name in names:
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys
