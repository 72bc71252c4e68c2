"""Reading a source as the engine does."""

import pickle

import numpy as np

from bigfkc.storage.blocks import Blocks
from bigfkc.storage.inputs import open_source
from bigfkc.storage.source import Selection


def opened(data, **selection):
    return open_source(data, Selection(**selection))


def blocks_of(source, rows=70):
    return Blocks.from_chunks(source.layout.grid, source.layout.chunks, rows)


def read_all(source, rows=70, weights=False):
    """Every row in C order, each block through the pickled part that a worker would be sent."""
    layout = source.layout
    found = np.full((layout.n_rows, 1 if weights else layout.n_features), -777.0)
    for box in blocks_of(source, rows):
        block = pickle.loads(pickle.dumps(source.part(box))).read(box)
        values = block.weights[:, None] if weights else block.values
        assert weights or values.dtype == layout.dtype
        found[box.row_numbers(layout.grid)] = values.toarray() if hasattr(values, "toarray") else values
    return found[:, 0] if weights else found


def values_of(data, **selection):
    return read_all(opened(data, **selection))
