"""The search for duplicates, in three steps that each hold little in memory.

1. A pass shuffles the rows into the matcher's buckets.
2. Workers find the pairs in each bucket, and shuffle those by the position of their later rows.
3. The driver goes through the rows in order. A row is a duplicate if it is paired with a row that was kept.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bigfkc.engine.duplicates.matchers import (
    MAX_CARRIED_BYTES,
    MAX_SAMPLE_BYTES,
    ROUTED_BYTES,
    EqualRows,
    Matcher,
    SimilarRows,
    plan_buckets,
    to_unit_vectors,
)
from bigfkc.engine.label import DUPLICATE_OF, EMBEDDING, LABELS
from bigfkc.engine.reading import BlockRange, stack_rows
from bigfkc.engine.scan import Pass, Scan, make_keyed_rng
from bigfkc.errors import TemporaryError
from bigfkc.neighbours.radius import MAX_COPIES, MAX_PAIRS
from bigfkc.numerics.lanes import in_place
from bigfkc.runtime.executor import check_stopped
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate, total_bytes
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.decoding import pa
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.shuffle import MAX_PIECE_BYTES, WRITING_BYTES, DamagedRunError, Routed, Shuffle
from bigfkc.storage.source import Layout, Rows, Source
from bigfkc.values import Array

_ARROW_BYTES = 80 * MIB
_WINDOW_ROWS = 2**17  # The driver settles about this many rows at a time.
_MIN_SAMPLED_BLOCKS, _MAX_SAMPLED_BLOCKS = 8, 256
_BLOCKS_PER_SAMPLED_BLOCK = 16
_SQ_RADIUS_SLACK = 1e-12  # Parallel rows differ by about this much once they are rounded to float32.
_N_SIGNS = 32


def find_duplicates(scan: Scan, result: ResultReader, similarity: float | None, where: Location) -> Source:
    """Search the scan's source for equal rows, or with a `similarity` for near ones, and work in `where`.

    Return the result as a source whose rows also come with their `duplicate_of`.
    """
    scan = replace(scan, checkpoints=Checkpoints(where / "checkpoints"))
    found = Checkpoints(where / "found")
    try:
        matcher = scan.once("matcher", partial(_fit_matcher, scan, result, similarity))
        rows = Shuffle(where / "rows", matcher.n_buckets)
        rows = rows.with_runs(scan.run(_RoutingPass(result, matcher, rows)))
        pairs = _find_pairs(scan, matcher, rows, where / "pairs")
        _settle_rows(scan, pairs, found)
    except DamagedRunError:
        where.remove()
        raise
    return _WithDuplicates(result.layout, result, found)


def estimate_search_memory(source: Source, blocks: Blocks) -> MemoryEstimate:
    layout = source.layout
    is_staged = source.staging_reason(blocks) is not None
    all_rows = MAX_COPIES * layout.n_rows * (layout.row_bytes + 512)
    pair_bytes = 16 * MAX_PAIRS
    routing = total_bytes(
        reading=source.staged_read_bytes(blocks) if is_staged else source.read_bytes(blocks),
        labelled_rows=blocks.rows * (layout.row_bytes + 64),
        routing=min(all_rows, 4 * ROUTED_BYTES + WRITING_BYTES),
    )
    matching = min(all_rows, 2 * (MAX_PIECE_BYTES + MAX_CARRIED_BYTES) + WRITING_BYTES)
    axes = 2000 * layout.n_features
    window_rows = min(layout.n_rows, _count_window_blocks(blocks) * blocks.rows)
    on_driver = max(
        min(all_rows, 3 * MAX_SAMPLE_BYTES) + axes,
        4 * window_rows * pair_bytes,
        source.staging_bytes(blocks) if is_staged else 0,
    )
    return MemoryEstimate(
        libraries=LIBRARY_BYTES + max(layout.library_bytes, _ARROW_BYTES),
        held=len(blocks) * blocks.rows // 8,
        fit=on_driver,
        task=max(routing, matching) + axes,
        remedy="search fewer rows at a time",
    )


def _fit_matcher(scan: Scan, result: ResultReader, similarity: float | None) -> Matcher:
    layout = scan.source.layout
    if similarity is None:
        return EqualRows(layout.n_rows)
    n_buckets, n_sampled = plan_buckets(layout, layout.n_rows)
    n_blocks = len(scan.blocks)
    n_read = int(np.clip(n_blocks // _BLOCKS_PER_SAMPLED_BLOCK, _MIN_SAMPLED_BLOCKS, _MAX_SAMPLED_BLOCKS))
    spread = np.unique(np.linspace(0, n_blocks - 1, n_read).astype(int))
    # If those blocks hold no usable row, as in a mostly masked scene, all the blocks are read.
    for indices in (spread, np.arange(n_blocks)):
        scan.progress.begin("sampling", len(indices))
        ranges = [scan.block_range(index) for index in indices.tolist()]
        parts = scan.map(_draw_vectors, (result, math.ceil(n_sampled / len(ranges))), ranges, lambda _: 1)
        sample = stack_rows(parts)
        if sample.shape[0]:
            break
    else:  # No row has a direction, so any matcher finds nothing.
        sample = np.eye(1, layout.n_features, dtype=np.float32)
    radius = math.sqrt(2 * (1 - similarity) + _SQ_RADIUS_SLACK)
    return SimilarRows.fit(sample, radius, n_buckets)


def _draw_vectors(shared: tuple[ResultReader, int], block_range: BlockRange) -> Any:
    result, count = shared
    (index,) = block_range.indices
    vectors, _ = to_unit_vectors(_read_labelled_rows(result, block_range, index)[1])
    drawn = make_keyed_rng(0, "duplicates", index).permutation(vectors.shape[0])[:count]
    return vectors[drawn]


def _read_labelled_rows(result: ResultReader, block_range: BlockRange, index: int) -> tuple[Array, Any]:
    """Return the positions and the values of a block's rows that are in a cluster."""
    check_stopped()
    blocks = block_range.blocks
    box = blocks[index]
    source = block_range.sources[index - block_range.indices.start]
    values = with_retries(source.read)(box).values
    if source.layout.has_categories and EMBEDDING.name in result.row_arrays:
        # A text is read as a code of 48 bits, which among millions is too short to tell it from every other.
        values = np.c_[values, np.sign(result.read_array(EMBEDDING.name, box)[:, :_N_SIGNS])]
    positions = _to_positions(box.row_numbers(blocks.grid), blocks)
    is_labelled = result.read_array(LABELS.name, box) >= 0
    return (positions, values) if is_labelled.all() else (positions[is_labelled], values[is_labelled])


@dataclass(frozen=True, eq=False)
class _RoutingPass(Pass[list[str], list[str]]):
    """Its state is the names of the runs that have been written."""

    phase = "shuffling"

    result: ResultReader
    matcher: Matcher
    shuffle: Shuffle

    def start(self) -> list[str]:
        return []

    def map(self, block_range: BlockRange) -> list[str]:
        return self.shuffle.write(str(block_range.indices.start), self._route_blocks(block_range))

    def combine(self, state: list[str], parts: list[list[str]]) -> list[str]:
        return [*state, *(name for part in parts for name in part)]

    def _route_blocks(self, block_range: BlockRange) -> Iterator[Routed]:
        step = block_range.sources[0].layout.count_rows_in(ROUTED_BYTES)
        for index in block_range.indices:
            positions, values = _read_labelled_rows(self.result, block_range, index)
            for first in range(0, len(positions), step):
                yield self.matcher.route(positions[first : first + step], values[first : first + step])


@dataclass(frozen=True, eq=False)
class _Matching:
    """What a worker needs to find the pairs in a bucket."""

    matcher: Matcher
    rows: Shuffle
    pairs: Shuffle
    window_rows: int  # the positions that share a bucket of pairs
    checkpoints: Checkpoints


def _find_pairs(scan: Scan, matcher: Matcher, rows: Shuffle, where: Location) -> Shuffle:
    window_blocks = _count_window_blocks(scan.blocks)
    pairs = Shuffle(where, math.ceil(len(scan.blocks) / window_blocks))
    matching = _Matching(matcher, rows, pairs, window_blocks * scan.blocks.rows, scan.checkpoints)
    scan.progress.begin("comparing", rows.n_buckets)
    runs = scan.map(_match_bucket, matching, list(range(rows.n_buckets)), lambda _: 1)
    return pairs.with_runs(name for names in runs for name in names)


def _match_bucket(matching: _Matching, bucket: int) -> list[str]:
    """Store the bucket's pairs, unless an earlier attempt has. Return the names of their runs."""
    name = f"bucket {bucket}"
    if (runs := matching.checkpoints.load(name)) is not None:
        return runs

    def route(pairs: Array) -> Routed:
        later, earlier = np.ascontiguousarray(pairs.T)
        return Routed.once_each(pa.table({"later": later, "earlier": earlier}), later // matching.window_rows)

    found = matching.matcher.match(matching.rows.read(bucket), matching.rows.location / "divided")
    step = ROUTED_BYTES // 64
    parts = (pairs[first : first + step] for pairs in found for first in range(0, len(pairs), step))
    runs = matching.pairs.write(str(bucket), map(route, parts))
    matching.checkpoints.save(name, runs)
    return runs


def _settle_rows(scan: Scan, pairs: Shuffle, found: Checkpoints) -> None:
    """Decide which rows are kept, and store for each block its duplicates and the rows that they repeat."""
    blocks = scan.blocks
    window_blocks = _count_window_blocks(blocks)
    is_duplicate = np.zeros(len(blocks) * blocks.rows // 8 + 1, np.uint8)  # a bit for each position
    scan.progress.begin("choosing rows", pairs.n_buckets)
    for window in range(pairs.n_buckets):
        indices = range(len(blocks))[window * window_blocks :][:window_blocks]
        first = indices.start * blocks.rows
        repeated = np.full((len(indices), blocks.rows), -1, np.int64)
        if pieces := list(pairs.read(window)):
            later, earlier = (column.to_numpy() for column in pa.concat_tables(pieces).columns)
            order = np.argsort(later)
            _keep_first_rows(later[order], earlier[order], first, is_duplicate, repeated.reshape(-1))
        scan.lock.check()
        for index, positions in zip(indices, repeated, strict=True):
            places = np.flatnonzero(positions >= 0)
            duplicates = _to_row_numbers(index * blocks.rows + places, blocks)
            found.save(str(index), (duplicates, _to_row_numbers(positions[places], blocks)))
        scan.progress.advance(1)


@in_place
def _keep_first_rows(later: Array, earlier: Array, first: int, is_duplicate: Array, repeated: Array) -> None:
    """Give each row the earliest kept row that it is paired with. The pairs are sorted by `later`."""
    for i in range(len(later)):
        row, other = later[i], earlier[i]
        is_kept = not is_duplicate[other // 8] >> (other % 8) & 1
        if is_kept and not 0 <= repeated[row - first] < other:
            repeated[row - first] = other
            is_duplicate[row // 8] |= 1 << (row % 8)


def _count_window_blocks(blocks: Blocks) -> int:
    return max(1, _WINDOW_ROWS // blocks.rows)


def _to_positions(numbers: Array, blocks: Blocks) -> Array:
    if len(blocks.grid) == 1:
        return numbers
    outer, inner = np.divmod(np.transpose(np.unravel_index(numbers, blocks.grid)), blocks.shape)
    return np.asarray(np.ravel_multi_index((*outer.T, *inner.T), blocks.counts + blocks.shape))


def _to_row_numbers(positions: Array, blocks: Blocks) -> Array:
    outer, inner = np.split(np.array(np.unravel_index(positions, blocks.counts + blocks.shape)), 2)
    return np.asarray(np.ravel_multi_index(tuple((outer.T * blocks.shape + inner.T).T), blocks.grid))


@dataclass(frozen=True, eq=False)
class _WithDuplicates(Source):
    """A result's rows, with what a search has found."""

    layout: Layout
    result: ResultReader
    found: Checkpoints

    def read(self, box: Box) -> Rows:
        blocks = self.result.blocks
        numbers = box.row_numbers(blocks.grid)
        duplicate_of = np.full(box.size, -1, np.int64)
        for index in np.unique(blocks.find_blocks(numbers)):
            found = self.found.load(str(index))
            if found is None:  # Every attempt stores these anew.
                raise TemporaryError(f"A temporary file in {self.found.location} was lost. Run again.")
            duplicates, repeated = found
            in_box = np.isin(duplicates, numbers)
            duplicate_of[box.locate_rows(duplicates[in_box], blocks.grid)] = repeated[in_box]
        rows = self.result.read(box)
        return replace(rows, given=rows.given | {DUPLICATE_OF.name: duplicate_of})
