"""One column of an input, read by name on the driver, to choose some rows or to label them."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from bigfkc.errors import InputError, unknown_name
from bigfkc.storage.blocks import Box
from bigfkc.storage.conventions import Conventions
from bigfkc.storage.formats.columns import folded, positions
from bigfkc.storage.formats.tables.decoding import plain
from bigfkc.storage.formats.tables.delimited import LIBRARY_BYTES
from bigfkc.storage.formats.tables.numerals import pa
from bigfkc.storage.inputs import open_source
from bigfkc.storage.named_columns import named_columns
from bigfkc.storage.places.location import locate
from bigfkc.storage.retry import retried
from bigfkc.storage.source import Layout, Selection

_MOST_CHARACTERS = 1000  # of a cell, so that a column of documents fits in memory


@dataclass(frozen=True)
class SingleColumn:
    name: str
    cells: Callable[[Box], Any]  # as a plain Arrow array; boxes are asked for in order
    untyped: bool = False  # whether numbers come as the text that they were written in
    library_bytes: int = LIBRARY_BYTES
    conventions: Conventions = field(default_factory=Conventions)

    @classmethod
    def of(
        cls,
        data: Any,
        selection: Selection,
        layout: Layout,
        name: str,
        option: str,
        *,
        as_levels: bool = False,
    ) -> Self:
        """A table's or `obs` column, or a grid's variable or coordinate; failing those, a band or a gene."""
        data = locate(data) if isinstance(data, str | os.PathLike) else data
        columns = retried(named_columns)(data, layout.grid, layout.dims or (), [name] * as_levels)
        if folded(name) in map(folded, columns.names):
            name = columns.names[positions([name], columns.names)[0]]
            read = columns.reader([name], _MOST_CHARACTERS)
            return cls(
                name, lambda box: plain(read(box)[name]), columns.untyped, conventions=layout.conventions
            )
        try:
            feature = open_source(data, Selection(selection.array, (name,), selection.feature_dim))
        except InputError:
            feature = None
        if feature is None or (feature.layout.grid, feature.layout.n_features) != (layout.grid, 1):
            raise unknown_name(f"{option} column", name, [*columns.names, *(layout.feature_names or ())])

        def cells(box: Box) -> Any:
            values = retried(feature.read)(box).values
            return pa.array((values.toarray() if hasattr(values, "toarray") else values)[:, 0])

        return cls(name, cells)
