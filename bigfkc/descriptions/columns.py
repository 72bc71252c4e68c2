"""The pass over named columns. The driver reads them in order, and the workers count their text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from bigfkc.descriptions.levels import Levels
from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.subjects import COUNTS_BYTES, SHOWN_CHARACTERS, WAITING_BYTES, Subjects
from bigfkc.descriptions.terms import TextCounts, pa, pc
from bigfkc.engine.scan import Scan
from bigfkc.errors import InputError
from bigfkc.runtime.local import trim_heap
from bigfkc.storage.blocks import Box
from bigfkc.storage.columns import CellType, NamedColumns
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import Conventions
from bigfkc.values import Array

READ_CHARACTERS = 10_000  # of one cell
PIECE_BYTES, PIECE_ROWS = 2**22, 2**17  # of text in one task
_FIRST_STEP_ROWS = 256

Piece = tuple[int, Any, Array, bool]  # a column's place, some of its text, their clusters, and `categorical`


@dataclass(eq=False)
class Column:
    """What the pass has gathered of one column."""

    name: str
    categorical: bool
    untyped: bool
    conventions: Conventions = field(default_factory=Conventions)
    kind: str | None = None  # number, time or text; None while every cell has been empty
    counts: TextCounts | None = None
    shown_rows: Array = field(default_factory=lambda: np.arange(0))  # ascending
    _cell_type: CellType | None = None
    _sampled: list[tuple[Array, Array]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._shown = np.full(len(self.shown_rows), None)

    def cells(self, rows: Array) -> list[Any]:
        """Those of some of the shown rows, as JSON."""
        return self._shown[np.searchsorted(self.shown_rows, rows)].tolist()

    def typed(self, cells: Any) -> Any:
        """Numbers, timestamps, booleans or strings, whatever the input held them as."""
        types = pa.types
        if types.is_dictionary(cells.type):
            cells, self.categorical = cells.dictionary_decode(), True
        if self.kind is None and cells.null_count < len(cells):
            self.kind = self._infer_kind(cells)
        if self.kind in ("number", "time") and types.is_string(cells.type):
            cells = pa.array(self._numbers(cells), from_pandas=True)
            if self.kind == "time":
                cells = pc.floor(cells).cast(pa.int64()).cast(pa.timestamp("s"))
        if types.is_boolean(cells.type) or self.kind != "text":
            return cells
        try:
            if types.is_nested(cells.type):  # tags
                cells = pc.binary_join(cells.cast(pa.list_(pa.string())), " ")
            return cells.cast(pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise InputError(
                f"The column {self.name!r} holds {cells.type}, which cannot be described. "
                "Leave it out of --using."
            ) from None

    def take(self, cells: Any, rows: Array, sampled: Array, shown: Array) -> None:
        """Keep the cells at these positions."""
        distinct: dict[Any, Any] = {}  # so that a level is held once
        plain = [distinct.setdefault(cell, cell) for cell in map(_plain, cells.take(shown).to_pylist())]
        self._shown[np.searchsorted(self.shown_rows, rows[shown])] = plain
        if self.kind != "text":
            self._sampled.append((rows[sampled], self._numbers(cells.take(sampled))))

    def measures(self) -> Measures:
        rows, values = map(np.concatenate, zip(*self._sampled, strict=True))
        order = np.argsort(rows)
        return Measures([self.name], rows[order], values[order, None], kinds=[self.kind or "number"])

    def _infer_kind(self, cells: Any) -> str | None:
        types = pa.types
        if self.categorical or types.is_boolean(cells.type):
            return "text"
        self._cell_type = CellType.infer(self.name, cells, self.conventions, untyped=self.untyped)
        column = self._cell_type.column
        if column.left_out == "empty":
            return None
        if column.kind == "time":
            is_readable = not np.isnan(self._numbers(cells)).all()  # the order of day and month may be open
            return "number" if types.is_time(cells.type) else "time" if is_readable else "text"
        is_quantity = column.kind == "number" and column.left_out != "numbers as text"
        return "number" if is_quantity and not self._cell_type.has_codes else "text"

    def _numbers(self, cells: Any) -> Array:
        """Return float64 values, with times as seconds. A stray word counts as missing."""
        if self._cell_type is None or self._cell_type.column.left_out == "empty":
            return np.full(len(cells), np.nan)
        return self._cell_type.numbers(cells, lenient=True).astype(np.float64)


def read_columns(
    subjects: Subjects, scan: Scan, levels: Levels, measured: Array, shown: Array
) -> list[Column]:
    """`scan` is of the result. Numbers are kept at the `measured` rows, and cells at the `shown`."""
    offered, names = subjects.offered, subjects.columns
    assert offered is not None
    columns = [
        Column(name, name in offered.categorical, offered.untyped, subjects.conventions, shown_rows=shown)
        for name in names
    ]
    pieces = _pieces(columns, _steps(offered, names, scan, levels), measured, shown)
    totals: dict[int, TextCounts] = {}
    while wave := list(islice(pieces, scan.wave_tasks(4 * PIECE_BYTES))):
        for place, counts in scan.map(_count, levels.finest, wave):
            totals[place] = totals[place].merge(counts) if place in totals else counts
            while sum(own.nbytes for own in totals.values()) > COUNTS_BYTES:
                largest = max(totals, key=lambda other: totals[other].nbytes)
                totals[largest] = totals[largest].halved()
        pa.default_memory_pool().release_unused()
    trim_heap()
    for place, counts in totals.items():
        columns[place].counts = counts
    return columns


def _pieces(
    columns: list[Column], steps: Iterator[tuple[dict[str, Any], Array, Array]], measured: Array, shown: Array
) -> Iterator[Piece]:
    """Their sizes follow from the data alone, so the counts are pruned alike on any scheduler."""
    waiting: list[list[tuple[Any, Array]]] = [[] for _ in columns]
    n_bytes, n_rows = np.zeros((2, len(columns)), np.int64)

    def piece(place: int) -> Piece:
        (texts, clusters), waiting[place] = zip(*waiting[place], strict=True), []
        n_bytes[place] = n_rows[place] = 0
        return place, pa.concat_arrays(texts), np.concatenate(clusters), columns[place].categorical

    for cells, rows, clusters in steps:
        positions, labelled = (_positions(rows, measured), _positions(rows, shown)), clusters >= 0
        clusters, labelled = clusters[labelled], pa.array(labelled)
        for place, column in enumerate(columns):
            column.take(typed := column.typed(cells[column.name]), rows, *positions)
            if column.kind not in ("text", None):
                continue
            text = typed.cast(pa.string()) if column.kind else pa.nulls(len(typed), pa.string())
            waiting[place].append((text := text.filter(labelled), clusters))
            n_bytes[place] += _weight(text)
            n_rows[place] += len(text)
            if n_bytes[place] >= PIECE_BYTES or n_rows[place] >= PIECE_ROWS:
                yield piece(place)
            elif n_bytes.sum() > WAITING_BYTES:
                yield piece(int(n_bytes.argmax()))
    yield from (piece(place) for place in range(len(columns)) if waiting[place])


def _steps(
    offered: NamedColumns, names: list[str], scan: Scan, levels: Levels
) -> Iterator[tuple[dict[str, Any], Array, Array]]:
    """Cells, their row numbers and their clusters: a block of a grid, or as much of a table's as is light."""
    assert isinstance(scan.source, ResultReader)
    read, step = offered.reader(names, READ_CHARACTERS), _FIRST_STEP_ROWS
    scan.progress.begin("reading columns", len(scan.blocks))
    for block in scan.blocks:
        clusters, done = levels.clusters(scan.source.read_array(levels.array, block)), 0
        while done < block.size:
            start = block.start[0] + done
            box = block if len(block.shape) > 1 else Box((start,), (min(start + step, block.stop[0]),))
            cells = read(box)
            yield cells, box.row_numbers(scan.blocks.grid), clusters[done : done + box.size]
            row_bytes = sum(column.nbytes for column in cells.values()) / box.size
            # At most 4,096 rows, so that a sudden run of long documents is still light.
            step, done = int(np.clip(PIECE_BYTES / (1 + row_bytes), 64, 4096)), done + box.size
        scan.progress.advance(1)


def _weight(text: Any) -> int:
    """Its bytes, and more for those of wide characters, each of which may start phrases of its own."""
    n_bytes, n_characters = (
        pc.sum(length(text)).as_py() or 0 for length in (pc.binary_length, pc.utf8_length)
    )
    return 4 * len(text) + n_bytes + 4 * (n_bytes - n_characters)


def _positions(rows: Array, wanted: Array) -> Array:
    near = wanted[slice(*np.searchsorted(wanted, [rows[0], rows[-1] + 1]))]
    places = np.searchsorted(rows, near)
    return places[rows[places] == near]


def _count(n_clusters: int, piece: Piece) -> tuple[int, TextCounts]:
    place, cells, clusters, categorical = piece
    return place, TextCounts.of(cells, clusters, n_clusters, categorical=categorical)


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return value if len(value) <= SHOWN_CHARACTERS else value[:SHOWN_CHARACTERS] + "…"
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "total_seconds"):
        return value.total_seconds()
    if isinstance(value, int | None):
        return value
    return float(value) if np.isfinite(float(value)) else None
