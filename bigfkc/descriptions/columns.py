"""The pass over named columns. The driver reads them in order, and the workers count their text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from bigfkc.descriptions.levels import Levels
from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.subjects import COUNTS_BYTES, MAX_SHOWN_CHARACTERS, WAITING_BYTES, Subjects
from bigfkc.descriptions.terms import TextCounts, pa, pc
from bigfkc.engine.scan import Scan
from bigfkc.errors import InputError
from bigfkc.runtime.local import trim_heap
from bigfkc.storage.blocks import Box
from bigfkc.storage.columns import CellType, NamedColumns
from bigfkc.storage.formats.decoding import cast_to_text
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import Conventions
from bigfkc.values import Array

# A piece is the text that one task counts. It is sent off when it reaches either size.
PIECE_ROWS, _PIECE_BYTES = 2**17, 2**22
_MAX_READ_CHARACTERS = 10_000  # of one cell
_FIRST_CHUNK_ROWS = 256
_MIN_CHUNK_ROWS = 64
_MAX_CHUNK_ROWS = 4096  # so that a sudden run of long documents still takes little memory

_Chunk = tuple[dict[str, Any], Array, Array]  # cells by column, their row numbers, and their finest clusters
_Piece = tuple[int, Any, Array, bool]  # a column's index, some of its text, their clusters, and `categorical`


@dataclass(eq=False)
class Column:
    """What the pass has gathered of one column."""

    name: str
    categorical: bool
    untyped: bool
    conventions: Conventions = field(default_factory=Conventions)
    kind: str | None = None  # "number", "time" or "text"; None while every cell has been empty
    counts: TextCounts | None = None
    shown_rows: Array = field(default_factory=lambda: np.arange(0))  # ascending
    _cell_type: CellType | None = None
    _measured: list[tuple[Array, Array]] = field(default_factory=list)  # row numbers and values, by chunk

    def __post_init__(self) -> None:
        self._shown_cells = np.full(len(self.shown_rows), None)

    def take_cells(self, rows: Array) -> list[Any]:
        """Return the cells at some of the shown rows, ready for JSON."""
        return self._shown_cells[np.searchsorted(self.shown_rows, rows)].tolist()

    def convert_cells(self, cells: Any) -> Any:
        """Convert cells to numbers, timestamps, booleans or strings. The first values set the `kind`."""
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
            self.categorical = True
        if self.kind is None and cells.null_count < len(cells):
            self.kind = self._infer_kind(cells)
        if self.kind in ("number", "time") and pa.types.is_string(cells.type):
            cells = pa.array(self._parse_numbers(cells), from_pandas=True)
            if self.kind == "time":
                cells = pc.floor(cells).cast(pa.int64()).cast(pa.timestamp("s"))
        if pa.types.is_boolean(cells.type) or self.kind != "text":
            return cells
        try:
            if pa.types.is_nested(cells.type):  # A list of tags becomes one text.
                cells = pc.binary_join(cells.cast(pa.list_(pa.string())), " ")
            return cast_to_text(cells)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise InputError(
                f"The column {self.name!r} holds {cells.type}, which cannot be described. "
                "Leave it out of --using."
            ) from None

    def keep_cells(self, cells: Any, rows: Array, measured: Array, shown: Array) -> None:
        """Keep a chunk's numbers at the `measured` positions, and its cells at the `shown` ones."""
        distinct: dict[Any, Any] = {}  # Equal cells share one object, so that a category is held once.
        kept = [distinct.setdefault(cell, cell) for cell in map(_to_json_cell, cells.take(shown).to_pylist())]
        self._shown_cells[np.searchsorted(self.shown_rows, rows[shown])] = kept
        if self.kind != "text":
            self._measured.append((rows[measured], self._parse_numbers(cells.take(measured))))

    def make_measures(self) -> Measures:
        rows, values = map(np.concatenate, zip(*self._measured, strict=True))
        order = np.argsort(rows)
        return Measures([self.name], rows[order], values[order, None], kinds=[self.kind or "number"])

    def _infer_kind(self, cells: Any) -> str | None:
        if self.categorical or pa.types.is_boolean(cells.type):
            return "text"
        self._cell_type = CellType.infer(self.name, cells, self.conventions, untyped=self.untyped)
        column = self._cell_type.column
        if column.left_out == "empty":
            return None
        if column.kind == "time":
            # Dates cannot be read if the order of day and month is ambiguous.
            is_readable = not np.isnan(self._parse_numbers(cells)).all()
            if pa.types.is_time(cells.type):  # a time of day
                return "number"
            return "time" if is_readable else "text"
        is_quantity = column.kind == "number" and column.left_out != "numbers as text"
        return "number" if is_quantity and not self._cell_type.has_codes else "text"

    def _parse_numbers(self, cells: Any) -> Array:
        """Return float64 values, with times as seconds. A stray word counts as missing."""
        if self._cell_type is None or self._cell_type.column.left_out == "empty":
            return np.full(len(cells), np.nan)
        return self._cell_type.to_numbers(cells, lenient=True).astype(np.float64)


def read_columns(
    subjects: Subjects, scan: Scan, levels: Levels, measured_rows: Array, shown_rows: Array
) -> list[Column]:
    """Count the columns' text in every row. Keep numbers at `measured_rows`, and cells at `shown_rows`.

    `scan` is a scan of the result, which gives the rows their clusters.
    """
    table = subjects.table
    assert table is not None
    columns = [
        Column(name, name in table.categorical, table.untyped, subjects.conventions, shown_rows=shown_rows)
        for name in subjects.columns
    ]
    chunks = _read_chunks(table, subjects.columns, scan, levels)
    pieces = _gather_pieces(columns, chunks, measured_rows, shown_rows)
    totals: dict[int, TextCounts] = {}
    while wave := list(islice(pieces, scan.wave_tasks(4 * _PIECE_BYTES))):
        for index, counts in scan.map(_count_piece, levels.n_finest, wave):
            totals[index] = totals[index].merge(counts) if index in totals else counts
            while sum(total.nbytes for total in totals.values()) > COUNTS_BYTES:
                largest = max(totals, key=lambda other: totals[other].nbytes)
                totals[largest] = totals[largest].prune_by_half()
        pa.default_memory_pool().release_unused()
    trim_heap()
    for index, counts in totals.items():
        columns[index].counts = counts
    return columns


def _read_chunks(table: NamedColumns, names: list[str], scan: Scan, levels: Levels) -> Iterator[_Chunk]:
    """Yield each block of a grid whole, or each block of a table in chunks of about a piece's bytes."""
    assert isinstance(scan.source, ResultReader)
    read = table.open_reader(names, _MAX_READ_CHARACTERS)
    chunk_rows = _FIRST_CHUNK_ROWS
    scan.progress.begin("reading columns", len(scan.blocks))
    for block in scan.blocks:
        clusters = levels.find_finest(scan.source.read_array(levels.array_name, block))
        n_read = 0
        while n_read < block.size:
            start = block.start[0] + n_read
            stop = min(start + chunk_rows, block.stop[0])
            box = block if len(block.shape) > 1 else Box((start,), (stop,))
            cells = read(box)
            yield cells, box.row_numbers(scan.blocks.grid), clusters[n_read : n_read + box.size]
            n_read += box.size
            row_bytes = sum(column.nbytes for column in cells.values()) / box.size
            chunk_rows = int(np.clip(_PIECE_BYTES / (1 + row_bytes), _MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS))
        scan.progress.advance(1)


def _gather_pieces(
    columns: list[Column], chunks: Iterator[_Chunk], measured_rows: Array, shown_rows: Array
) -> Iterator[_Piece]:
    """Let each column keep its cells from each chunk, and yield the labelled rows' text in pieces.

    The pieces' sizes depend only on the data, so the counts are pruned alike on any scheduler.
    """
    waiting: list[list[tuple[Any, Array]]] = [[] for _ in columns]
    n_bytes, n_rows = np.zeros((2, len(columns)), np.int64)

    def pop_piece(index: int) -> _Piece:
        texts, clusters = zip(*waiting[index], strict=True)
        waiting[index] = []
        n_bytes[index] = n_rows[index] = 0
        return index, pa.concat_arrays(texts), np.concatenate(clusters), columns[index].categorical

    for cells, rows, clusters in chunks:
        measured = _find_positions(rows, measured_rows)
        shown = _find_positions(rows, shown_rows)
        is_labelled = pa.array(clusters >= 0)
        clusters = clusters[clusters >= 0]
        for index, column in enumerate(columns):
            converted = column.convert_cells(cells[column.name])
            column.keep_cells(converted, rows, measured, shown)
            if column.kind not in ("text", None):
                continue
            text = converted.cast(pa.string()) if column.kind else pa.nulls(len(converted), pa.string())
            text = text.filter(is_labelled)
            waiting[index].append((text, clusters))
            n_bytes[index] += _weigh_text(text)
            n_rows[index] += len(text)
            if n_bytes[index] >= _PIECE_BYTES or n_rows[index] >= PIECE_ROWS:
                yield pop_piece(index)
            elif n_bytes.sum() > WAITING_BYTES:
                yield pop_piece(int(n_bytes.argmax()))
    yield from (pop_piece(index) for index in range(len(columns)) if waiting[index])


def _count_piece(n_clusters: int, piece: _Piece) -> tuple[int, TextCounts]:
    index, cells, clusters, categorical = piece
    return index, TextCounts.from_cells(cells, clusters, n_clusters, categorical=categorical)


def _weigh_text(text: Any) -> int:
    """Return the text's bytes, with extra for multibyte characters, since each of those may start phrases."""
    n_bytes = pc.sum(pc.binary_length(text)).as_py() or 0
    n_characters = pc.sum(pc.utf8_length(text)).as_py() or 0
    offset_bytes = 4 * len(text)
    return offset_bytes + n_bytes + 4 * (n_bytes - n_characters)


def _find_positions(rows: Array, wanted: Array) -> Array:
    """Return the positions in `rows` of those rows that are also in `wanted`. Both are ascending."""
    start, stop = np.searchsorted(wanted, [rows[0], rows[-1] + 1])
    in_range = wanted[start:stop]
    positions = np.searchsorted(rows, in_range)
    return positions[rows[positions] == in_range]


def _to_json_cell(value: Any) -> Any:
    if isinstance(value, str):
        return value if len(value) <= MAX_SHOWN_CHARACTERS else value[:MAX_SHOWN_CHARACTERS] + "…"
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "total_seconds"):
        return value.total_seconds()
    if isinstance(value, int | None):
        return value
    return float(value) if np.isfinite(float(value)) else None
