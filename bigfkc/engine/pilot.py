"""A few rows from all over the file, read before the first pass to settle what it depends on."""

from dataclasses import replace

import numpy as np

from bigfkc.engine.plan import pilot_rows
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.reading import Usable
from bigfkc.engine.sampling import Draw, draw_candidates
from bigfkc.engine.scan import Scan, keyed_rng
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.groups import group_means, without_gaps
from bigfkc.storage.row_codes import slabs
from bigfkc.storage.source import Source
from bigfkc.values import Array

RUN_ROWS = 64  # consecutive; each run costs at most a chunk or two of reading
_ROWS_PER_FIRST_RUN, _FEWEST_FIRST_RUNS, _MOST_FIRST_RUNS = 1_000_000, 16, 256
_UNLIKE = 2.5  # the variance between runs, over what chance gives


def read_pilot(scan: Scan, seed: int) -> Usable:
    size = pilot_rows(scan.source.layout)
    numbers = _runs(scan.source, size // RUN_ROWS, RUN_ROWS, keyed_rng(seed, "pilot"))
    pilot = scan.gather("pilot", numbers).weighty()
    if len(pilot) < len(numbers) // 8 or not len(pilot):  # most rows have a missing value
        phase = "searching for usable rows"
        found = draw_candidates(scan, Draw(size, Draw.key_for(seed, phase), None), phase)
        rows = scan.gather("pilot", np.sort(found.numbers))
        return replace(rows, weights=np.ones(len(rows)))  # the draw has applied the weights
    return pilot


def read_first_runs(
    scan: Scan, size: int, preparation: Preparation, seed: int
) -> tuple[Usable, Array] | None:
    """A sample that costs no pass, and the run that each of its rows is from. None if most are unusable."""
    n_rows = scan.source.layout.n_inside
    n_runs = int(np.clip(n_rows // _ROWS_PER_FIRST_RUN, _FEWEST_FIRST_RUNS, _MOST_FIRST_RUNS))
    numbers = _runs(scan.source, n_runs, size // n_runs, keyed_rng(seed, "first runs"))
    rows = scan.gather("sampling", numbers, preparation)
    if len(rows) <= len(numbers) // 2:
        return None
    run_of = np.searchsorted(numbers, rows.numbers) // (size // n_runs)
    return replace(rows, weights=np.full(len(rows), n_rows / len(numbers))), run_of


def are_alike(points: Array, run_of: Array) -> bool:
    """Whether the runs' means differ no more than they would in a shuffled file."""
    run_of, points = without_gaps(run_of), Centring.of(points)(points)
    sizes, means = np.bincount(run_of), group_means(points, np.ones(len(points)), run_of)
    between = sizes @ (means - np.average(means, axis=0, weights=sizes)) ** 2 / max(len(sizes) - 1, 1)
    return bool(np.mean(between / (points.var(axis=0) + 1e-30)) < _UNLIKE)


def _runs(source: Source, n_runs: int, run_rows: int, rng: np.random.Generator) -> Array:
    """The numbers of so many runs of rows. The chunking has no effect on them."""
    n_rows = source.layout.n_inside
    numbers = np.arange(min(n_rows, n_runs * run_rows))
    if n_rows > len(numbers):
        edges = np.arange(n_runs + 1) * n_rows // n_runs
        starts = rng.integers(edges[:-1], edges[1:] - run_rows, endpoint=True)
        numbers = (starts[:, None] + np.arange(run_rows)).ravel()
    return _among_those_inside(source, numbers) if source.layout.rows_masked else numbers


def _among_those_inside(source: Source, places: Array) -> Array:
    """The numbers of the rows that come at these ascending places when those outside a mask are left out."""
    found, before = [], 0
    for first, box in slabs(source.layout.grid):
        inside = np.flatnonzero(source.inside(box))
        found.append(first + inside[places[(places >= before) & (places < before + len(inside))] - before])
        before += len(inside)
    return np.concatenate(found)
