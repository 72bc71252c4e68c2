"""Numbers at the picked rows, and the passes that read them from a source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bigfkc.descriptions.wording import as_cell
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.scan import Scan, Summing
from bigfkc.runtime.executor import check_stopped
from bigfkc.storage.places.base import retried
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

    @property
    def is_dense(self) -> bool:
        return isinstance(self.values, np.ndarray)

    @cached_property
    def places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def without_categories(self) -> "Measures":
        """Here they are only codes. They are described from their own cells."""
        if not self.kinds or "category" not in self.kinds:
            return self
        kept = [place for place, kind in enumerate(self.kinds) if kind != "category"]
        names, kinds = ([own[place] for place in kept] for own in (self.names, self.kinds))
        return replace(self, names=names, values=self.values[:, kept], kinds=kinds)

    def at(self, rows: Array) -> Any:
        return self.values[np.searchsorted(self.rows, rows)]

    def cells(self, rows: Array, names: Sequence[str]) -> dict[str, list[Any]]:
        """These columns' values as JSON."""
        places = [self.places[name] for name in names]
        columns = zip(names, places, self.dense(rows, places).T.tolist(), strict=True)
        return {name: [as_cell(x, self.kind(place)) for x in values] for name, place, values in columns}

    def dense(self, rows: Array, columns: Any) -> Array:
        values = self.at(rows)[:, list(columns)]
        return values if self.is_dense else values.toarray()


def values_at(scan: Scan, rows: Array) -> Any:
    """The source's values at these ascending rows, dense or CSR, with NaN for a missing one."""
    layout = scan.source.layout
    if not len(rows):
        return np.empty((0, layout.n_features))
    found = replace(scan, source=scan.source.described(keeps_missing=True)).gather("reading numbers", rows)
    if len(found) == len(rows):
        return found.values
    places = np.searchsorted(rows, found.numbers)
    if layout.sparse_density is not None:
        from bigfkc.descriptions.levels import indicator

        return (indicator(places, len(rows)) @ found.values).tocsr()
    values = np.full((len(rows), layout.n_features), np.nan, np.result_type(layout.dtype, np.float32))
    values[places] = found.values
    return values


class CountingMissing(Summing):
    """Count the rows that lack each feature."""

    phase = "counting missing values"
    resumable = False

    def map(self, block_range: BlockRange) -> Array:
        counts = np.zeros(block_range.sources[0].layout.n_features, np.int64)
        for index, source in zip(block_range.indices, block_range.sources, strict=True):
            check_stopped()
            values = retried(source.read)(block_range.blocks[index]).values
            if isinstance(values, np.ndarray):
                counts += len(values) - np.isfinite(values).sum(axis=0)
            else:
                counts += np.bincount(values.indices[~np.isfinite(values.data)], minlength=len(counts))
        return counts

    def part_bytes(self, scan: Scan) -> int:
        return 8 * scan.source.layout.n_features
