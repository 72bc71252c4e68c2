"""Staging an input, and embedding its texts: the driver reads them in order, and workers store vectors."""

import socket
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from bigfkc.encodings.text_model import TextModel
from bigfkc.engine.scan import Scan
from bigfkc.errors import BigfkcError, InputError
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.source import Texts
from bigfkc.storage.texts import PIECE_ROWS, open_pieces

_MAX_UNREAD_SHARE = 0.25  # of the texts of a new fit. Beyond it, the model does not suit them.


def stage_input(scan: Scan, where: Location) -> Scan:
    """Make a copy of the input that is quick to read, and return a scan of it. Finished parts are reused."""
    layout = scan.source.layout
    warnings = _judge_texts(layout.texts, _embed_texts(scan, open_pieces(where))) if layout.texts else []
    source = with_retries(scan.source.stage)(where, scan.blocks)
    if warnings:
        source = source.with_layout(warnings=(*layout.warnings, *warnings))
    return replace(scan, source=source)


def _judge_texts(texts: Texts, counts: Counter[str]) -> list[str]:
    """Return warnings of the texts that were truncated or not read, or refuse a model that reads too few."""
    model = texts.model
    warnings = []
    if counts["truncated"]:
        warnings.append(
            f"{counts['truncated']:,} of the texts reached the model's limit of {model.most_tokens:,} "
            "tokens. Only the start of such a text counts."
        )
    if counts["unread"]:
        problem = (
            f"{counts['unread']:,} of the {counts['present']:,} texts are in a script that {model.name} "
            "cannot read"
        )
        if texts.is_new_fit and counts["unread"] > _MAX_UNREAD_SHARE * counts["present"]:
            raise InputError(
                f"{problem}. Give --embed a model for their language, or leave them out with --where."
            )
        warnings.append(f"{problem}, and were skipped. To cluster them, fit with another --embed.")
    return warnings


def _embed_texts(scan: Scan, pieces: Checkpoints) -> Counter[str]:
    """Embed every piece that is not yet stored, and return the sums of all the pieces' counts."""
    source = scan.source
    texts = source.layout.texts
    assert texts is not None
    boxes = Blocks(source.layout.grid, (PIECE_ROWS,))
    read = texts.reader()
    counts: Counter[str] = Counter()
    scan.progress.begin("embedding", len(boxes))

    def read_missing_pieces() -> Iterator[tuple[int, list[str]]]:
        for index, box in enumerate(boxes):
            cells = read(box)  # Stored pieces are read too, because a column can only be read in order.
            if stored := pieces.load(str(index)):
                counts.update(stored[1])
                scan.progress.advance(1)
            else:
                rows = zip(cells, source.read_mask(box), strict=True)
                yield index, [cell if is_inside else "" for cell, is_inside in rows]

    missing = read_missing_pieces()
    n_tasks = scan.wave_tasks(PIECE_ROWS * texts.model.max_characters // 4)
    while wave := list(islice(missing, n_tasks)):
        for piece_counts in scan.map(_embed_piece, (texts.model, pieces), wave, lambda _: 1):
            counts.update(piece_counts)
    return counts


def _embed_piece(shared: tuple[TextModel, Checkpoints], piece: tuple[int, list[str]]) -> dict[str, int]:
    """Save a piece's vectors, with NaN for a text that is empty or unread, and return counts of its texts."""
    model, pieces = shared
    index, texts = piece
    _load_on_worker(model)
    present = [row for row, text in enumerate(texts) if text.strip()]
    read = [row for row in present if model.can_read(texts[row])]
    vectors = np.full((len(texts), model.width), np.nan, np.float32)
    n_truncated = 0
    if read:
        vectors[read], n_truncated = model([texts[row] for row in read])
    counts = {"present": len(present), "unread": len(present) - len(read), "truncated": n_truncated}
    pieces.save(str(index), (vectors, counts))
    return counts


def _load_on_worker(model: TextModel) -> None:
    """Load the model. The driver has found it, so an error must say on which machine it is lacking."""
    try:
        model.load()
    except BigfkcError as error:
        raise type(error)(
            f"A worker on {socket.gethostname()} cannot load the embedding model. Each worker needs the hub, "
            f"a cache that holds the model, or its folder at the same path. There: {error}"
        ) from None
