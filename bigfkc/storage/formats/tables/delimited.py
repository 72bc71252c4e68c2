"""CSV and TSV files. Cells are read as text and parsed here, so that a stray word can be named."""

import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.columns import Column, choose_columns, positions
from bigfkc.storage.formats.tables.dialect import Dialect, sniff, text_stream
from bigfkc.storage.formats.tables.numerals import (
    COMMA,
    POINT,
    Numerals,
    as_text,
    is_present,
    pa,
    pc,
    stray_word,
    tidied,
)
from bigfkc.storage.formats.tables.table import TableSource
from bigfkc.storage.places.fingerprint import objects_digest
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import MIB, Layout, Selection, Source
from bigfkc.storage.weighted import with_weights
from bigfkc.values import Array

LIBRARY_BYTES = 150 * MIB  # Arrow, and what its allocator keeps after parsing
BLOCKS_HELD = 64  # Arrow reads 32 blocks of text ahead, and a parsed block is many times its text
TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True)
class TextTable:
    location: Location
    dialect: Dialect

    def batches(self, names: Sequence[str]) -> Generator[Any, None, None]:
        """Arrow batches of these columns' bytes, with null for an empty cell."""
        dialect, above, ragged = self.dialect, self.dialect.header_rows, []

        def on_ragged(row: Any) -> str:
            if not row.text.strip(f"{dialect.delimiter} \t\x1a") or row.text.startswith("# "):
                return "skip"
            ragged.append(row)
            return "error"

        with text_stream(self.location) as stream:
            try:
                for batch in dialect.reader(stream, names, on_ragged):
                    if batch.num_rows > above:
                        yield batch.slice(above)
                    above = max(0, above - batch.num_rows)
            except pa.ArrowInvalid as fault:
                if ragged:
                    raise InputError(
                        f"Row {ragged[0].number - dialect.title_lines - dialect.header_rows:,} of "
                        f"{self.location} has {ragged[0].actual_columns} cells instead of "
                        f"{len(dialect.names)}: {ragged[0].text[:80]!r}. Correct or remove it."
                    ) from None
                if "straddl" in str(fault):
                    raise InputError(
                        f"{self.location} has a quote that is not closed, or a row of over "
                        f"{dialect.block_bytes:,} bytes. Close the quote, or use Parquet for long texts."
                    ) from None
                raise

    def numbers(self, batch: Any, names: Sequence[str], numerals: Numerals, first_row: int) -> Array:
        """(rows, names). All cells are parsed in one call, which is what keeps a wide table quick."""
        cells = pa.concat_arrays([batch.column(name) for name in names])
        values, stray = numerals.parse(cells)
        if stray is not None:
            column, row = divmod(stray, batch.num_rows)
            word = cells[stray].as_py().decode(errors="replace")
            raise stray_word(self.location, names[column], first_row + row, word)
        return values.reshape(len(names), -1).T


@dataclass(frozen=True, eq=False)
class DelimitedSource(TableSource):
    layout: Layout
    table: TextTable
    names: tuple[str, ...]
    numerals: Numerals

    def strips(self) -> list[slice]:
        return [slice(0, len(self.names))]

    def scan(self, strip: slice, box: Box) -> Generator[tuple[int, Array], None, None]:
        start = 0
        for batch in self.table.batches(self.names):
            if start + batch.num_rows > box.start[0]:
                yield start, self.table.numbers(batch, self.names, self.numerals, start)
            start += batch.num_rows

    def scan_bytes(self) -> int:
        return BLOCKS_HELD * self.table.dialect.block_bytes

    def staging_reason(self, blocks: Blocks) -> str | None:
        return f"{self.layout.name} is text, which can be read only from its start"


def delimited_source(location: Location, selection: Selection) -> Source:
    table = TextTable(location, sniff(location))
    known = table.dialect.names
    with closing(table.batches(known)) as batches:
        first = next(batches, None)
    if first is None:
        raise _no_rows(location)
    cells = {name: tidied(first.column(name)) for name in known}
    choice = choose_columns([_column(name, cells[name]) for name in known], selection, str(location))
    weights = [] if selection.weights is None else positions([selection.weights], known, "weights column")
    used = list(dict.fromkeys([*choice.names, *(known[position] for position in weights)]))
    numerals = _numerals({name: cells[name] for name in used}, table)
    n_rows, notes = _count_rows(table, used, numerals)
    digest = objects_digest(location.entries())

    def source(names: tuple[str, ...], **described: Any) -> Source:
        layout = Layout(
            name=str(location),
            grid=(n_rows,),
            n_features=len(names),
            dtype=np.dtype(np.float64),
            chunks=(1,),
            fingerprint={"shape": [n_rows, len(names)], "dtype": "float64", "objects": [digest]},
            library_bytes=LIBRARY_BYTES,
            locations=(location,),
            **described,
        )
        return DelimitedSource(layout, table, names, numerals)

    notes = (*table.dialect.notes, *notes, *choice.notes)
    notes += ("Numbers are read with a decimal comma.",) if numerals == COMMA else ()
    rows = source(choice.names, **choice.described | {"notes": notes})
    return with_weights(rows, source((known[weights[0]],)) if weights else None)


def _column(name: str, cells: Any) -> Column:
    present = is_present(cells)
    if not present.any():
        unnamed = re.fullmatch(r"column\d+", name)
        return Column(
            name, "other", doubt=None if unnamed else f"its first {len(cells):,} rows hold no value"
        )
    numeric = POINT.readable(cells) | COMMA.readable(cells)
    if 2 * numeric.sum() >= present.sum():
        values, stray = POINT.parse(cells)
        return Column(name, "number", values if stray is None else None)
    # 12%, $3.50 and 4 kg are measures that the user will expect to count.
    with_unit = pc.match_substring_regex(cells, r"^-?[$€£¥]? ?-?\d[\d,]*(\.\d+)? ?[%€a-z°]{0,3}$")
    if not numeric.any() and 2 * pc.sum(with_unit).as_py() < present.sum():
        return Column(name, "other")
    row = int(np.flatnonzero(present & ~numeric)[0])
    return Column(
        name, "other", doubt=f"most of it is not numbers, such as {cells[row].as_py()!r} in row {row + 1:,}"
    )


def _numerals(columns: dict[str, Any], table: TextTable) -> Numerals:
    """Whether a comma is the decimal mark, going by the cells that can be read in only one way."""
    cells = pa.concat_arrays(list(columns.values()))
    point, comma = POINT.readable(cells), COMMA.readable(cells)
    only_point, only_comma = (point & ~comma).sum(), (comma & ~point).sum()
    if only_point or only_comma:
        return COMMA if only_comma > only_point else POINT
    doubtful = np.flatnonzero(point & pc.match_substring(cells, ",").fill_null(False).to_numpy(False))
    if doubtful.size:
        column, row = divmod(int(doubtful[0]), len(cells) // len(columns))
        raise InputError(
            f"Row {row + 1:,} of the column {list(columns)[column]!r} in {table.location} holds "
            f"{cells[int(doubtful[0])].as_py()!r}, whose comma may mark decimals or thousands. "
            "Save the file with a decimal point and no thousands separators."
        )
    return POINT


def _count_rows(table: TextTable, used: list[str], numerals: Numerals) -> tuple[int, tuple[str, ...]]:
    """Parse the whole file, so that a bad cell shows before any work. Empty rows at its end do not count."""
    seen, n_rows, sums, last = 0, 0, np.zeros(len(used)), None
    for batch in table.batches(table.dialect.names):
        values = table.numbers(batch, used, numerals, seen)
        sums += np.where(np.isfinite(values), values, 0).sum(axis=0)
        filled = np.flatnonzero(
            is_present(pa.concat_arrays(batch.columns)).reshape(-1, len(values)).any(axis=0)
        )
        if filled.size:
            n_rows, last = seen + int(filled[-1]) + 1, (batch.slice(filled[-1], 1), values[filled[-1]])
        seen += len(values)
    if last is None:
        raise _no_rows(table.location)
    if _says_total(last[0].columns) and np.isclose(2 * last[1], sums, rtol=1e-3)[sums != 0].any():
        raise InputError(
            f"Row {n_rows:,} of {table.location} holds the totals of the rows above it. Remove it."
        )
    return n_rows, (f"Ignored {seen - n_rows:,} empty row(s) at the end.",) if seen > n_rows else ()


def _says_total(cells: Iterable[Any]) -> bool:
    words: Iterator[str] = (as_text(cell)[0].as_py() or "" for cell in cells)
    return any(TOTAL.fullmatch(word.strip()) for word in words)


def _no_rows(location: Location) -> InputError:
    return InputError(f"{location} is empty: it has no rows below its header. Give it rows of numbers.")
