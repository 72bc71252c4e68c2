"""The pass that embeds texts. The driver reads them in order, and the workers store their vectors."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from bigfkc.encodings.text_model import TextModel
from bigfkc.engine.scan import Scan
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.places.base import retried
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.texts import PIECE_ROWS, pieces_in


def staged(scan: Scan, where: Location) -> Scan:
    """A scan of a copy at `where` that is quick to read. Finished parts of one are kept."""
    source, layout = scan.source, scan.source.layout
    n_cut = _embed(scan, pieces_in(where)) if layout.texts else 0
    source = retried(source.staged)(where, scan.blocks)
    if layout.texts and n_cut:
        warning = (
            f"{n_cut:,} of the texts reached the model's limit of {layout.texts.model.most_tokens:,} tokens. "
            "Only the start of such a text counts."
        )
        source = source.described(warnings=(*layout.warnings, warning))
    return replace(scan, source=source)


def _embed(scan: Scan, pieces: Checkpoints) -> int:
    """Returns the number of texts that were cut."""
    source, texts = scan.source, scan.source.layout.texts
    assert texts is not None
    boxes, read, n_cut = Blocks(source.layout.grid, (PIECE_ROWS,)), texts.reader(), 0
    scan.progress.begin("embedding", len(boxes))

    def wanted() -> Iterator[tuple[int, list[str]]]:
        nonlocal n_cut
        for index, box in enumerate(boxes):
            cells = read(box)  # a column can only be read in order
            if stored := pieces.load(str(index)):
                n_cut += stored[1]
                scan.progress.advance(1)
            else:
                yield (
                    index,
                    [cell if inside else "" for cell, inside in zip(cells, source.inside(box), strict=True)],
                )

    waiting, width = wanted(), scan.wave_tasks(PIECE_ROWS * texts.model.most_characters // 4)
    while wave := list(islice(waiting, width)):
        counts = scan.map(_store, (texts.model, pieces), wave, lambda _: 1)
        n_cut += sum(counts)
    return n_cut


def _store(context: tuple[TextModel, Checkpoints], piece: tuple[int, list[str]]) -> int:
    """An empty text is a missing value."""
    (model, pieces), (index, texts) = context, piece
    vectors, n_cut = np.full((len(texts), model.width), np.nan, np.float32), 0
    if present := [row for row, text in enumerate(texts) if text.strip()]:
        vectors[present], n_cut = model([texts[row] for row in present])
    pieces.save(str(index), (vectors, n_cut))
    return n_cut
