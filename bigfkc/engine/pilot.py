"""A few rows from all over the file, read before the first pass to settle what that pass depends on."""

from dataclasses import replace

import numpy as np

from bigfkc.engine.plan import pilot_rows
from bigfkc.engine.reading import Usable
from bigfkc.engine.sampling import Draw, draw_candidates
from bigfkc.engine.scan import Scan, keyed_rng
from bigfkc.storage.row_codes import slabs
from bigfkc.storage.source import Source
from bigfkc.values import Array

RUN_ROWS = 64  # consecutive; each run costs at most a chunk or two of reading


def read_pilot(scan: Scan, seed: int) -> Usable:
    """Which rows depends on their numbers alone, so the chunking makes no difference."""
    n_rows, size = scan.source.layout.n_inside, pilot_rows(scan.source.layout)
    numbers = np.arange(min(n_rows, size))
    if n_rows > size:
        edges = np.arange(size // RUN_ROWS + 1) * n_rows // (size // RUN_ROWS)
        starts = keyed_rng(seed, "pilot").integers(edges[:-1], edges[1:] - RUN_ROWS, endpoint=True)
        numbers = (starts[:, None] + np.arange(RUN_ROWS)).ravel()
    if scan.source.layout.rows_masked:
        numbers = _among_those_inside(scan.source, numbers)
    pilot = scan.gather("pilot", numbers).weighty()
    if len(pilot) < len(numbers) // 8 or not len(pilot):  # most rows have a missing value
        phase = "searching for usable rows"
        found = draw_candidates(scan, Draw(size, Draw.key_for(seed, phase), None), phase)[0]
        rows = scan.gather("pilot", np.sort(found.numbers))
        return replace(rows, weights=np.ones(len(rows)))  # the draw has applied the weights
    return pilot


def _among_those_inside(source: Source, places: Array) -> Array:
    """The numbers of the rows that come at these ascending places when those outside a mask are left out."""
    found, before = [], 0
    for first, box in slabs(source.layout.grid):
        inside = np.flatnonzero(source.inside(box))
        found.append(first + inside[places[(places >= before) & (places < before + len(inside))] - before])
        before += len(inside)
    return np.concatenate(found)
