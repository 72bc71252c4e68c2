"""CSV and TSV files. Cells are read as text and parsed here, so that a stray word can be named."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.tables.choice import Column, Feature, choose
from bigfkc.storage.formats.tables.decoding import column_of, decoded
from bigfkc.storage.formats.tables.dialect import Dialect, sniff, text_stream
from bigfkc.storage.formats.tables.numerals import COMMA, POINT, Numerals, as_text, is_present, pa, pc, tidied
from bigfkc.storage.formats.tables.table import Table, table_source
from bigfkc.storage.places.fingerprint import objects_digest
from bigfkc.storage.places.location import Location
from bigfkc.storage.source import MIB, Layout, Selection, Source
from bigfkc.values import Array

LIBRARY_BYTES = 150 * MIB  # Arrow, and what its allocator keeps after parsing
BLOCKS_HELD = 64  # Arrow reads 32 blocks of text ahead, and a parsed block is many times its text


@dataclass(frozen=True)
class TextTable(Table):
    location: Location
    dialect: Dialect
    numerals: Numerals = POINT

    def __post_init__(self) -> None:
        scan_bytes = BLOCKS_HELD * self.dialect.block_bytes
        vars(self).update(locations=(self.location,), strip_columns=2**31, scan_bytes=scan_bytes)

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

    def scan(self, names: Sequence[str], rows: int, box: Box) -> Generator[tuple[int, Any], None, None]:
        start = 0
        for batch in self.batches(names):
            if start + len(batch) > box.start[0]:
                yield start, batch
            start += len(batch)

    def place(self, row: int) -> tuple[object, int]:
        return self.location, row

    def staging_reason(self, blocks: Blocks) -> str | None:
        return f"{self.location} is text, which can be read only from its start"

    def numbers(self, batch: Any, features: Sequence[Feature]) -> Array:
        columns = [batch.column(feature.column.name) for feature in features]
        if all(feature.kind == "number" for feature in features):  # one call keeps a wide table quick
            values, stray = self.numerals.parse(pa.concat_arrays(columns))
            if stray is None:
                return values.reshape(len(features), -1).T
        return np.hstack([decoded(c, f, self.numerals) for c, f in zip(columns, features, strict=True)])


def delimited_source(location: Location, selection: Selection) -> Source:
    table = TextTable(location, sniff(location))
    with closing(table.batches(table.dialect.names)) as batches:
        if (first := next(batches, None)) is None:
            raise InputError(
                f"{location} is empty: it has no rows below its header. Give it rows of numbers."
            )
    columns = [column_of(name, first[name], untyped=True) for name in table.dialect.names]
    choice = choose(columns, selection, str(location))
    used = [*choice.features, *filter(None, [choice.weights])]
    decimal = selection.conventions.decimal
    if not (decimal or selection.conventions.literal):
        decimal = _mark_of_table(first, columns, table.dialect)
    if numeric := [feature.column.name for feature in used if feature.kind == "number"]:
        table = replace(table, numerals=numerals_of(first.select(numeric), location, decimal))
        if any(pc.any(pc.match_substring_regex(as_text(first[name]), "[.,]")).as_py() for name in numeric):
            decimal = table.numerals.decimal
    n_rows, notes = _count_rows(table, used)
    notes += ["Numbers are read with a decimal comma."] * (table.numerals == COMMA)
    digest = objects_digest(location.entries())

    def layout(features: Sequence[Feature]) -> Layout:
        return Layout(
            name=str(location),
            grid=(n_rows,),
            n_features=len(features),
            dtype=np.dtype(np.float64),
            chunks=(1,),
            fingerprint={"shape": [n_rows, len(features)], "dtype": "float64", "objects": [digest]},
            library_bytes=LIBRARY_BYTES,
            locations=(location,),
        )

    choice = replace(
        choice,
        conventions=replace(choice.conventions, decimal=decimal),
        notes=(*table.dialect.notes, *notes, *choice.notes),
    )
    return table_source(table, choice, layout)


def numerals_of(first: Any, location: object, earlier: str | None = None) -> Numerals:
    """Whether a comma is the decimal mark, by the cells that read in only one way, or else as `earlier`."""
    cells = tidied(pa.concat_arrays(first.columns))
    if mark := _evident_mark(cells) or earlier:
        return COMMA if mark == COMMA.decimal else POINT
    has_comma = pc.match_substring(cells, ",").fill_null(False).to_numpy(False)
    doubtful = np.flatnonzero(POINT.readable(cells) & has_comma)
    if doubtful.size:
        column, row = divmod(int(doubtful[0]), len(first))
        raise InputError(
            f"Row {row + 1:,} of the column {first.schema.names[column]!r} in {location} holds "
            f"{cells[int(doubtful[0])].as_py()!r}, whose comma may mark decimals or thousands. "
            "Save the file with a decimal point and no thousands separators."
        )
    return POINT


def _mark_of_table(first: Any, columns: list[Column], dialect: Dialect) -> str | None:
    """What any column of numbers shows. Between commas, a quoted "1,2" is more likely a list."""
    numbers = [first[column.name] for column in columns if column.kind == "number"]
    mark = _evident_mark(tidied(pa.concat_arrays(numbers))) if numbers else None
    return None if mark == dialect.delimiter else mark


def _evident_mark(cells: Any) -> str | None:
    """The decimal mark of most of the tidied cells that read in only one way, if any does."""
    point, comma = POINT.readable(cells), COMMA.readable(cells)
    only_point, only_comma = (point & ~comma).sum(), (comma & ~point).sum()
    return (COMMA if only_comma > only_point else POINT).decimal if only_point or only_comma else None


def _count_rows(table: TextTable, used: list[Feature]) -> tuple[int, list[str]]:
    """Parse the whole file, so that a bad cell shows before any work. Empty rows at its end do not count."""
    seen, n_rows, sums, last = 0, 0, np.zeros(len(used)), None
    for batch in table.batches(table.dialect.names):
        values = table.values(batch, used, seen)
        sums += np.where(np.isfinite(values), values, 0).sum(axis=0)
        filled = is_present(pa.concat_arrays(batch.columns)).reshape(-1, len(values)).any(axis=0)
        for row in np.flatnonzero(filled)[-1:].tolist():
            n_rows, last = seen + row + 1, (pa.concat_arrays(batch.slice(row, 1).columns), values[row])
        seen += len(values)
    if last is None:
        raise InputError(f"{table.location} is empty: its rows hold no value. Give it rows of numbers.")
    says_total = pc.any(pc.match_substring_regex(tidied(last[0]), "^((grand )?totals?|sum):?$")).as_py()
    if says_total and np.isclose(2 * last[1], sums, rtol=1e-3)[sums != 0].any():
        raise InputError(f"Row {n_rows:,} of {table.location} holds the totals of those above it. Remove it.")
    return n_rows, [f"Ignored {seen - n_rows:,} empty row(s) at the end."] * (seen > n_rows)
