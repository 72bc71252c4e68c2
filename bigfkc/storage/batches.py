"""Which batch each row belongs to, worked out once on the driver."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Box
from bigfkc.storage.dataset import extend_source
from bigfkc.storage.row_codes import RowCodes, tiling_of
from bigfkc.storage.source import Batches, Selection, Source
from bigfkc.values import Array

MOST_BATCHES, NO_BATCH = 4096, "(missing)"


def with_batches(data: Any, source: Source, selection: Selection, name: str) -> Source:
    """Batches are numbered as they first appear. Rows with an empty value form one."""
    from bigfkc.storage.columns import open_column
    from bigfkc.storage.formats.decoding import level_texts, pc

    layout = source.layout
    try:
        column = open_column(data, selection, layout, name, "--batch", as_levels=True)
    except InputError as fault:
        raise InputError(
            f"{fault} Rows that are all of one batch still need a column with its name."
        ) from None
    numbers: dict[str, int] = {}
    sizes = np.zeros(MOST_BATCHES, np.int64)

    def codes_in(box: Box) -> Array:
        cells = pc.dictionary_encode(column.cells(box), null_encoding="encode")
        own = [numbers.setdefault(text or NO_BATCH, len(numbers)) for text in level_texts(cells.dictionary)]
        if len(numbers) > MOST_BATCHES:
            raise InputError(
                f"The column {name!r} has more than {MOST_BATCHES:,} values, too many for --batch. "
                "Use a coarser one, such as the date in place of the time."
            )
        codes = np.array(own)[cells.indices.to_numpy()]
        sizes[:] += np.bincount(codes, minlength=MOST_BATCHES)
        return codes

    codes = RowCodes.of(tiling_of(layout), codes_in, np.uint16)
    digest = hashlib.sha256(repr((codes.digest(), list(numbers))).encode()).hexdigest()
    described = replace(
        layout,
        batches=Batches(name, tuple(numbers), sizes[: len(numbers)], codes),
        fingerprint=layout.fingerprint | {"batches": digest},
        library_bytes=max(layout.library_bytes, column.library_bytes) + codes.nbytes,
    )
    return extend_source(source, described, batches=codes)
