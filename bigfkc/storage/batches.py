"""Reading the column of `--batch` once, on the driver, to give each row the code of its batch."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Box
from bigfkc.storage.dataset import extend_source
from bigfkc.storage.row_codes import RowCodes, choose_tiling
from bigfkc.storage.source import Batches, Selection, Source
from bigfkc.values import Array

_MAX_BATCHES = 4096
_MISSING_LEVEL = "(missing)"


def with_batches(data: Any, source: Source, selection: Selection, name: str) -> Source:
    """Add batches from the named column, numbered as they first appear. Empty cells form one batch."""
    from bigfkc.storage.columns import open_column
    from bigfkc.storage.formats.decoding import pc, to_level_names

    layout = source.layout
    try:
        column = open_column(data, selection, layout, name, "--batch", as_levels=True)
    except InputError as error:
        raise InputError(
            f"{error} Rows that are all of one batch still need a column with its name."
        ) from None
    code_by_level: dict[str, int] = {}

    def read_codes(box: Box) -> Array:
        cells = pc.dictionary_encode(column.cells(box), null_encoding="encode")
        levels = [text or _MISSING_LEVEL for text in to_level_names(cells.dictionary)]
        level_codes = [code_by_level.setdefault(level, len(code_by_level)) for level in levels]
        if len(code_by_level) > _MAX_BATCHES:
            raise InputError(
                f"The column {name!r} has more than {_MAX_BATCHES:,} values, too many for --batch. "
                "Use a coarser one, such as the date in place of the time."
            )
        return np.array(level_codes)[cells.indices.to_numpy()]

    codes = RowCodes.from_function(choose_tiling(layout), read_codes, np.uint16)
    digest = hashlib.sha256(repr((codes.digest(), list(code_by_level))).encode()).hexdigest()
    layout = replace(
        layout,
        batches=Batches(name, tuple(code_by_level), _count_rows(source, codes, len(code_by_level)), codes),
        fingerprint=layout.fingerprint | {"batches": digest},
        library_bytes=max(layout.library_bytes, column.library_bytes) + codes.nbytes,
    )
    return extend_source(source, layout, batches=codes)


def recount_batches(source: Source) -> Source:
    """Return a source whose mask has changed, with the sizes that its batches now have."""
    batches = source.layout.batches
    if batches is None:
        return source
    sizes = _count_rows(source, batches.codes, len(batches.levels))
    return source.with_layout(batches=replace(batches, sizes=sizes))


def _count_rows(source: Source, codes: RowCodes, n_batches: int) -> Array:
    """Count each batch's rows inside the mask."""
    sizes = np.zeros(n_batches, np.int64)
    for box in choose_tiling(source.layout):
        sizes += np.bincount(codes.read(box)[source.read_mask(box)], minlength=n_batches)
    return sizes
