"""The pass over named columns. The driver reads them in order, and the workers count their text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.passes import Passes
from bigfkc.descriptions.terms import TextCounts, pa, pc
from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.tables.numerals import COMMA, POINT, is_present, tidied
from bigfkc.storage.named_columns import NamedColumns
from bigfkc.values import Array

READ_CHARACTERS, SHOWN_CHARACTERS = 10_000, 2_000  # of one cell
PIECE_BYTES, PIECE_ROWS = 2**22, 2**17  # of text in one task
_FIRST_STEP_ROWS = 256


@dataclass(eq=False)
class Column:
    """What the pass has gathered of one column."""

    name: str
    categorical: bool
    untyped: bool
    kind: str | None = None  # number, time or text; None while every cell has been empty
    counts: TextCounts | None = None
    shown: dict[int, Any] = field(default_factory=dict)  # by row
    _numerals: Any = None
    _sampled: list[tuple[Array, Array]] = field(default_factory=list)

    def typed(self, cells: Any) -> Any:
        """Numbers, timestamps, booleans or strings, whatever the input held them as."""
        types = pa.types
        if types.is_dictionary(cells.type):
            cells, self.categorical = cells.dictionary_decode(), True
        if self.kind is None and cells.null_count < len(cells):
            self.kind = self._kind_of(cells)
        if self._numerals:
            tidy = tidied(cells)
            cells = pa.array(self._numerals.parse(pc.if_else(self._numerals.readable(tidy), tidy, None))[0])
        if self.kind == "time" and types.is_string(cells.type):
            cells = _times(cells)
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
        self.shown |= zip(rows[shown].tolist(), map(_plain, cells.take(shown).to_pylist()), strict=True)
        if self.kind != "text":
            self._sampled.append((rows[sampled], _as_numbers(cells.take(sampled))))

    def measures(self) -> Measures:
        rows, values = map(np.concatenate, zip(*self._sampled, strict=True))
        order = np.argsort(rows)
        return Measures([self.name], rows[order], values[order, None], kinds=[self.kind or "number"])

    def _kind_of(self, cells: Any) -> str | None:
        types, kind = pa.types, cells.type
        if self.categorical:
            return "text"
        if types.is_timestamp(kind) or types.is_date(kind):
            return "time"
        if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
            return "number"
        if types.is_duration(kind) or types.is_time(kind):
            return "number"
        if not (self.untyped and types.is_string(kind)):
            return "text"
        tidy = tidied(cells)
        if not (present := is_present(tidy).sum()):
            return None
        if len(cells) - _times(cells).null_count >= 0.9 * present:
            return "time"
        numerals = max((POINT, COMMA), key=lambda numerals: numerals.readable(tidy).sum())
        is_code = pc.any(pc.match_substring_regex(tidy, r"^0\d+$")).as_py()
        if is_code or numerals.readable(tidy).sum() < 0.9 * present:
            return "text"
        self._numerals = numerals
        return "number"


def read_columns(
    offered: NamedColumns,
    names: list[str],
    blocks: Blocks,
    clusters_in: Callable[[Box], Array],
    n_clusters: int,
    wanted: tuple[Array, Array],
    passes: Passes,
) -> list[Column]:
    """`wanted` holds the ascending rows of the sample, and those whose cells will be shown."""
    columns = [Column(name, name in offered.categorical, offered.untyped) for name in names]

    def pieces() -> Iterator[tuple[int, Any, Array, bool]]:
        """Their sizes follow from the data alone, so the counts are pruned alike on any scheduler."""
        held: list[list[tuple[Any, Array]]] = [[] for _ in columns]

        def piece(place: int) -> tuple[int, Any, Array, bool]:
            (texts, clusters), held[place] = zip(*held[place], strict=True), []
            return place, pa.concat_arrays(texts), np.concatenate(clusters), columns[place].categorical

        for cells, rows, clusters in _steps(offered, names, blocks, clusters_in, passes):
            sampled, shown = (_positions(rows, some) for some in wanted)
            for place, column in enumerate(columns):
                typed = column.typed(cells[column.name])
                column.take(typed, rows, sampled, shown)
                if column.kind in ("text", None):
                    text = typed.cast(pa.string()) if column.kind else pa.nulls(len(typed), pa.string())
                    held[place].append((text.filter(clusters >= 0), clusters[clusters >= 0]))
                    n_bytes, n_rows = np.sum([(t.nbytes, len(t)) for t, _ in held[place]], axis=0)
                    if n_bytes >= PIECE_BYTES or n_rows >= PIECE_ROWS:
                        yield piece(place)
        yield from (piece(place) for place in range(len(columns)) if held[place])

    for wave in passes.waves(_count, lambda: n_clusters, pieces()):
        for place, counts in wave:
            columns[place].counts = (columns[place].counts or TextCounts.empty(n_clusters)).merge(counts)
    return columns


def _steps(
    offered: NamedColumns,
    names: list[str],
    blocks: Blocks,
    clusters_in: Callable[[Box], Array],
    passes: Passes,
) -> Iterator[tuple[dict[str, Any], Array, Array]]:
    """Cells, their row numbers and their clusters: a block of a grid, or as much of a table's as is light."""
    read, step = offered.reader(names, READ_CHARACTERS), _FIRST_STEP_ROWS
    passes.progress.begin("reading columns", len(blocks))
    for block in blocks:
        clusters, done = clusters_in(block), 0
        while done < block.size:
            start = block.start[0] + done
            box = block if len(block.shape) > 1 else Box((start,), (min(start + step, block.stop[0]),))
            cells = read(box)
            yield cells, box.row_numbers(blocks.grid), clusters[done : done + box.size]
            row_bytes = sum(column.nbytes for column in cells.values()) / box.size
            # At most 4,096 rows, so that a sudden run of long documents is still light.
            step, done = int(np.clip(PIECE_BYTES / (1 + row_bytes), 64, 4096)), done + box.size
        passes.progress.advance(1)


def _positions(rows: Array, wanted: Array) -> Array:
    near = wanted[slice(*np.searchsorted(wanted, [rows[0], rows[-1] + 1]))]
    places = np.searchsorted(rows, near)
    return places[rows[places] == near]


def _count(n_clusters: int, piece: tuple[int, Any, Array, bool]) -> tuple[int, TextCounts]:
    place, cells, clusters, categorical = piece
    return place, TextCounts.of(cells, clusters, n_clusters, categorical=categorical)


def _times(cells: Any) -> Any:
    """ISO 8601 dates and times as the clock showed them, and null for anything else."""
    start = pc.replace_substring(pc.utf8_slice_codeunits(cells, 0, 19), "T", " ")
    forms = ("%Y-%m-%d %H:%M:%S", "%Y-%m-%d %H:%M", "%Y-%m-%d")
    return pc.coalesce(*(pc.strptime(start, form, "s", error_is_null=True) for form in forms))


def _as_numbers(cells: Any) -> Array:
    """Times as seconds."""
    if cells.null_count == len(cells) or pa.types.is_string(cells.type):
        return np.full(len(cells), np.nan)
    if pa.types.is_time(cells.type):
        cells = cells.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
    if not pa.types.is_temporal(cells.type):
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    values = cells.to_numpy(zero_copy_only=False)
    return (values - np.zeros((), values.dtype)) / np.timedelta64(1, "s")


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
