"""Staging an input, and embedding its texts: the driver reads them in order, and workers store vectors."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from bigfkc.encodings.text_model import TextModel
from bigfkc.engine.scan import Scan
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.texts import PIECE_ROWS, open_pieces


def stage_input(scan: Scan, where: Location) -> Scan:
    """Make a copy of the input that is quick to read, and return a scan of it. Finished parts are reused."""
    layout = scan.source.layout
    n_truncated = _embed_texts(scan, open_pieces(where)) if layout.texts else 0
    source = with_retries(scan.source.stage)(where, scan.blocks)
    if layout.texts and n_truncated:
        warning = (
            f"{n_truncated:,} of the texts reached the model's limit of {layout.texts.model.most_tokens:,} "
            "tokens. Only the start of such a text counts."
        )
        source = source.with_layout(warnings=(*layout.warnings, warning))
    return replace(scan, source=source)


def _embed_texts(scan: Scan, pieces: Checkpoints) -> int:
    """Embed every piece that is not yet stored, and return the number of texts that were truncated."""
    source = scan.source
    texts = source.layout.texts
    assert texts is not None
    boxes = Blocks(source.layout.grid, (PIECE_ROWS,))
    read = texts.reader()
    n_truncated = 0
    scan.progress.begin("embedding", len(boxes))

    def read_missing_pieces() -> Iterator[tuple[int, list[str]]]:
        nonlocal n_truncated
        for index, box in enumerate(boxes):
            cells = read(box)  # Stored pieces are read too, because a column can only be read in order.
            if stored := pieces.load(str(index)):
                n_truncated += stored[1]
                scan.progress.advance(1)
            else:
                rows = zip(cells, source.read_mask(box), strict=True)
                yield index, [cell if is_inside else "" for cell, is_inside in rows]

    missing = read_missing_pieces()
    n_tasks = scan.wave_tasks(PIECE_ROWS * texts.model.max_characters // 4)
    while wave := list(islice(missing, n_tasks)):
        counts = scan.map(_embed_piece, (texts.model, pieces), wave, lambda _: 1)
        n_truncated += sum(counts)
    return n_truncated


def _embed_piece(shared: tuple[TextModel, Checkpoints], piece: tuple[int, list[str]]) -> int:
    """Save a piece's vectors, with NaN for an empty text, and return the number of truncated texts."""
    model, pieces = shared
    index, texts = piece
    vectors = np.full((len(texts), model.width), np.nan, np.float32)
    n_truncated = 0
    if present := [row for row, text in enumerate(texts) if text.strip()]:
        vectors[present], n_truncated = model([texts[row] for row in present])
    pieces.save(str(index), (vectors, n_truncated))
    return n_truncated
