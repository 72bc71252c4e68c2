"""Numeric values at the picked rows, and the passes that read them from a source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bigfkc.descriptions.wording import to_json_number
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.scan import Scan, SummingPass
from bigfkc.runtime.executor import check_stopped
from bigfkc.storage.places.base import with_retries
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Measures:
    """The values of some named numeric columns at some of the input's rows."""

    names: Sequence[str]
    rows: Array  # ascending row numbers
    values: Any  # (len(rows), len(names)), dense or CSR
    # For abundances, such as those of genes, what a cluster has says more than what it lacks.
    is_abundance: bool = False
    kinds: Sequence[str] | None = None  # as in `Layout.kinds`; None if all are plain numbers

    @property
    def is_dense(self) -> bool:
        return isinstance(self.values, np.ndarray)

    @cached_property
    def column_index(self) -> dict[str, int]:
        return {name: column for column, name in enumerate(self.names)}

    def get_kind(self, column: int) -> str:
        return self.kinds[column] if self.kinds else "number"

    def drop_categories(self) -> "Measures":
        """Drop the categorical columns, which are only codes here and are described from their text."""
        if not self.kinds or "category" not in self.kinds:
            return self
        kept = [column for column, kind in enumerate(self.kinds) if kind != "category"]
        names = [self.names[column] for column in kept]
        kinds = [self.kinds[column] for column in kept]
        return replace(self, names=names, values=self.values[:, kept], kinds=kinds)

    def take_rows(self, rows: Array) -> Any:
        return self.values[np.searchsorted(self.rows, rows)]

    def take_dense(self, rows: Array, columns: Any) -> Array:
        values = self.take_rows(rows)[:, list(columns)]
        return values if self.is_dense else values.toarray()

    def take_cells(self, rows: Array, names: Sequence[str]) -> dict[str, list[Any]]:
        """Return these columns' values at these rows, ready for JSON."""
        columns = [self.column_index[name] for name in names]
        table = self.take_dense(rows, columns).T.tolist()
        return {
            name: [to_json_number(value, self.get_kind(column)) for value in values]
            for name, column, values in zip(names, columns, table, strict=True)
        }


def read_values(scan: Scan, rows: Array) -> Any:
    """Read the source's values at these ascending rows, dense or CSR. A missing value is NaN."""
    layout = scan.source.layout
    if not len(rows):
        return np.empty((0, layout.n_features))
    scan = replace(scan, source=scan.source.with_layout(keeps_missing=True))
    gathered = scan.gather("reading numbers", rows)
    if len(gathered) == len(rows):
        return gathered.values
    positions = np.searchsorted(rows, gathered.numbers)
    if layout.sparse_density is not None:
        from bigfkc.descriptions.levels import make_indicator

        return (make_indicator(positions, len(rows)) @ gathered.values).tocsr()
    values = np.full((len(rows), layout.n_features), np.nan, np.result_type(layout.dtype, np.float32))
    values[positions] = gathered.values
    return values


class MissingValuesPass(SummingPass):
    """The pass that counts the rows that lack each feature."""

    phase = "counting missing values"
    resumable = False

    def map(self, block_range: BlockRange) -> Array:
        counts = np.zeros(block_range.sources[0].layout.n_features, np.int64)
        for index, source in zip(block_range.indices, block_range.sources, strict=True):
            check_stopped()
            values = with_retries(source.read)(block_range.blocks[index]).values
            if isinstance(values, np.ndarray):
                counts += len(values) - np.isfinite(values).sum(axis=0)
            else:
                counts += np.bincount(values.indices[~np.isfinite(values.data)], minlength=len(counts))
        return counts

    def part_bytes(self, scan: Scan) -> int:
        return 8 * scan.source.layout.n_features
