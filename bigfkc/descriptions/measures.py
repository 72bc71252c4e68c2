"""Numbers at the picked rows, and the pass that reads them from a source."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bigfkc.descriptions.passes import Passes
from bigfkc.descriptions.wording import as_cell
from bigfkc.runtime.executor import check_stopped
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.retry import retried
from bigfkc.storage.source import Source
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Measures:
    names: Sequence[str]
    rows: Array  # ascending
    values: Any  # (len(rows), len(names)), dense or CSR
    abundances: bool = False  # as of genes, where what a cluster has says more than what it lacks
    kinds: Sequence[str] | None = None  # as a Layout has them; None if all are plain numbers

    def kind(self, column: int) -> str:
        return self.kinds[column] if self.kinds else "number"

    @cached_property
    def places(self) -> dict[str, int]:
        """Categories are left out: here they are only codes, and they are described from their own cells."""
        return {name: place for place, name in enumerate(self.names) if self.kind(place) != "category"}

    def at(self, rows: Array) -> Any:
        return self.values[np.searchsorted(self.rows, rows)]

    def cells(self, rows: Array, name: str) -> list[Any]:
        """One column's values as JSON."""
        values = self.dense(rows, [place := self.places[name]])[:, 0].tolist()
        return [as_cell(value, self.kind(place)) for value in values]

    def dense(self, rows: Array, columns: Any) -> Array:
        at = np.searchsorted(self.rows, rows)
        if isinstance(self.values, np.ndarray):
            return self.values[np.ix_(at, columns)]
        return self.values[at][:, list(columns)].toarray()


def read_rows_of(
    source: Source, blocks: Blocks, rows: Array, passes: Passes, *, count_missing: bool
) -> tuple[Any, Array]:
    """The values of these ascending rows and, if asked, how many of all the rows lack each feature."""
    holders = blocks.holding(rows)
    order = np.argsort(holders, kind="stable")
    edges = np.searchsorted(holders[order], np.arange(len(blocks) + 1))
    needed = range(len(blocks)) if count_missing else np.unique(holders).tolist()
    items = ((source.part(blocks[i]), blocks[i], rows[order[edges[i] : edges[i + 1]]]) for i in needed)
    parts, missing = [], np.zeros(source.layout.n_features, np.int64)
    passes.progress.begin("reading numbers", len(needed))
    for wave in passes.waves(_read, lambda: count_missing, items):
        parts += [values for values, _ in wave]
        missing += sum(counts for _, counts in wave)
        passes.progress.advance(len(wave))
    if not parts:
        return np.empty((0, source.layout.n_features)), missing
    if isinstance(parts[0], np.ndarray):
        values = np.concatenate(parts)
    else:
        from scipy.sparse import vstack

        values = vstack(parts, format="csr")
    parts.clear()
    return values if (np.diff(order) > 0).all() else values[np.argsort(order)], missing


def _read(count_missing: bool, item: tuple[Source, Box, Array]) -> tuple[Any, Array | int]:
    check_stopped()
    source, box, rows = item
    values = retried(source.read)(box).values
    picked = values[box.positions(rows, source.layout.grid)]
    if not count_missing:
        return picked, 0
    if isinstance(values, np.ndarray):
        return picked, len(values) - np.isfinite(values).sum(axis=0)
    return picked, np.bincount(values.indices[~np.isfinite(values.data)], minlength=values.shape[1])
