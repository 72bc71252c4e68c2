"""CSV and TSV files. Cells are read as text and parsed here, so that a stray word can be named.

MERGED storage.formats.tables.dialect: Where the table begins in a CSV or TSV file, and how its cells are separated. Arrow does all the parsing.

No library's sniffer does this job: DuckDB's skips rows of unequal length as if they were a title, and takes
a spreadsheet's padded title for the header. It also costs each process 57 MiB.
"""

import codecs
import itertools
import os
import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.column_roles import Column, Feature, choose
from bigfkc.storage.formats.decoding import (
    COMMA,
    POINT,
    Numerals,
    as_text,
    column_of,
    decoded,
    is_present,
    pa,
    pc,
    tidied,
)
from bigfkc.storage.formats.table import Table, table_source
from bigfkc.storage.places.base import objects_digest
from bigfkc.storage.places.location import Folder, Location, damaged, is_passing, open_binary
from bigfkc.storage.source import MIB, Layout, Selection, Source, distinct
from bigfkc.values import Array

csv = optional("pyarrow.csv", "tables")

HEAD_BYTES, HEAD_LINES, MOST_TITLE_ROWS = MIB, 200, 20


@dataclass(frozen=True)
class Dialect:
    names: tuple[str, ...]
    delimiter: str
    escape: str | bool = False
    title_lines: int = 0  # that have another number of cells than the table
    header_rows: int = 0  # below those: the header, and any titles that were padded with separators
    block_bytes: int = 4 * HEAD_BYTES  # parsed at once; at least a row
    notes: tuple[str, ...] = ()

    def reader(self, stream: Any, names: Any, on_ragged: Any) -> Any:
        """Batches of these columns' bytes, with null for an empty cell."""
        reading = csv.ReadOptions(use_threads=False, block_size=self.block_bytes, column_names=self.names)
        parsing = csv.ParseOptions(delimiter=self.delimiter, escape_char=self.escape, newlines_in_values=True)
        converting = csv.ConvertOptions(include_columns=names, null_values=[""], strings_can_be_null=True)
        reading.skip_rows, parsing.invalid_row_handler = self.title_lines, on_ragged
        converting.column_types = dict.fromkeys(names, pa.binary())
        return csv.open_csv(stream, reading, parsing, converting)


@contextmanager
def arrow_file(location: Location, kind: str) -> Iterator[Any]:
    """The file, for Arrow. A fault in its bytes, also one in the caller's parsing, is named."""
    try:
        with open_binary(location) as file:
            yield pa.OSFile(os.fsencode(location.url)) if isinstance(location, Folder) else file
    except (OSError, pa.ArrowException, UnicodeDecodeError) as fault:
        if is_passing(fault):
            raise
        raise damaged(location, kind, fault) from None


@contextmanager
def text_stream(location: Location) -> Iterator[Any]:
    with arrow_file(location, "a text table") as file:
        compression = "gzip" if file.read(2) == b"\x1f\x8b" else None
        file.seek(0)
        with pa.input_stream(file, compression) as stream:
            yield stream


def sniff(location: Location) -> Dialect:
    text = _head(location)
    escape = "\\" if re.search(r'\\"[^,;|"\s]', text) else False
    delimiter, width = _separator(text, escape, location)
    rows, ragged = _parsed(text, Dialect(tuple(map(str, range(width))), delimiter, escape))
    titles = [row.text for number, row in enumerate(ragged, 1) if row.number == number]
    title_lines = re.match("".join(rf"\n*{re.escape(line)}\n" for line in titles), text)[0].count("\n")  # type: ignore[index]
    header = _header(rows)
    for line in (line for line in titles if not line.startswith("#")):
        cells = line.split(delimiter)
        lost_header = header is None and len(cells) == width - 1 and (width > 2 or delimiter == ",")
        if lost_header or (len(cells) > 1 and 2 * sum(_numbers(cells)) >= len(cells)):
            raise InputError(
                f"The row {line[:80]!r} of {location} has {len(cells)} cells, but others have {width}. "
                "Give every row the same number of cells."
            )
    names, notes = [""] * width if header is None else [name.strip() for name in rows[header]], []
    names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
    if header is None:
        notes.append("The first row is read as data, not as a header; the columns are named by position.")
    elif any(_numbers(names)):
        notes.append(f"The first row, {delimiter.join(names)[:60]!r}, is read as the columns' names.")
    if above := len(titles) + (header or 0):
        notes.append(f"Skipped {above} line(s) above the table, beginning {text.split(chr(10))[0][:60]!r}.")
    longest = max(max(map(len, text.split("\n"))), len(text) // (len(rows) + len(ragged)))
    layout = title_lines, 0 if header is None else header + 1, max(MIB // 2, 8 * longest)
    return Dialect(tuple(distinct(names)), delimiter, escape, *layout, tuple(notes))


def _head(location: Location) -> str:
    with text_stream(location) as stream:
        head, cut = stream.read(HEAD_BYTES), bool(stream.read(1))
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        raise InputError(f"{location} is encoded as UTF-16 or UTF-32. Save it as UTF-8.")
    text = b"\n".join(head.splitlines()[: -1 if cut else None][:HEAD_LINES]).decode("utf-8-sig", "replace")
    if not text.strip():
        cause = f"has a line of over {HEAD_BYTES // MIB} MiB" if cut else "is empty"
        raise InputError(f"{location} {cause}. Give it rows of numbers, or use Parquet or NPY for wide rows.")
    return text + "\n"


def _parsed(text: str, dialect: Dialect) -> tuple[list[list[str]], list[Any]]:
    """The rows that have the dialect's number of cells, and Arrow's account of the others."""
    ragged: list[Any] = []
    reader = dialect.reader(pa.py_buffer(text.encode()), dialect.names, lambda r: ragged.append(r) or "skip")  # type: ignore[func-returns-value]
    columns = (column.to_pylist() for column in reader.read_all().columns)
    return [[(cell or b"").decode() for cell in row] for row in zip(*columns, strict=True)], ragged


def _separator(text: str, escape: str | bool, location: Location) -> tuple[str, int]:
    """The one that splits most rows into equal numbers of cells, and that number. Commas lose a tie."""
    found: dict[tuple[str, int], int] = {}
    for delimiter in "\t;|, ":
        whole, split = _parsed(text, Dialect(("cell",), delimiter, escape))
        widths = [1 for (cell,) in whole if cell.strip() and not cell.startswith("#")]
        widths += [row.actual_columns for row in split if row.text.strip() and not row.text.startswith("# ")]
        width, count = max(Counter(widths or [1]).items(), key=lambda pair: pair[::-1])
        if width > 1 and (delimiter != " " or (not found and count == len(widths) and "  " not in text)):
            found[delimiter, width] = count
    if not found and re.search(r"(?m)^ *([-+.\de]+ +){2}|\d  +[-\d]|\.\d+ +[-\d]", text):
        raise InputError(f"{location} is laid out with uneven spaces. Separate its cells by commas or tabs.")
    return max(found, key=found.__getitem__, default=("\t", 1))


def _header(rows: list[list[str]]) -> int | None:
    """Which row names the columns. A spreadsheet pads a title with separators, which makes it a row too."""
    rows = rows[:MOST_TITLE_ROWS]
    if not rows or _numbers_name_columns(rows):
        return 0 if rows else None
    numbers = [_numbers(row) for row in rows]
    first = next((i for i, found in enumerate(numbers) if any(found)), len(rows))
    if first == 0:  # a header, if it has a word above a column of numbers
        words = is_present(tidied(pa.array(rows[0]))) & ~numbers[0]
        return 0 if (words & (2 * sum(numbers) >= len(rows) - 1)).any() else None
    # A row that is at most half filled is a title, or names groups of columns.
    full = (i for i in range(first) if 2 * len(set(filter(str.strip, rows[i]))) > len(rows[i]))
    return next((i for i in full if not rows[i][0].startswith("# ")), first - 1 if first < len(rows) else 0)


def _numbers_name_columns(rows: list[list[str]]) -> bool:
    """Whether the first row is the 0, 1, 2 that pandas writes, or years or wavelengths above fractions."""
    first = rows[0][0 if rows[0][0].isdecimal() else 1 :]
    if len(first) < 2 or not all(cell.isdecimal() and len(cell) < 10 for cell in first):
        return False
    if len(first) > 2 and first == [str(position) for position in range(len(first))]:
        return True
    below = [row[-len(first) :] for row in rows[1:]]
    fractions = bool(below) and all("." in cell or "," in cell for row in below[:3] for cell in row)
    return fractions and all(int(a) < int(b) for a, b in itertools.pairwise(first))


def _numbers(row: list[str]) -> Any:
    cells = tidied(pa.array(row, pa.string()))
    return POINT.readable(cells) | COMMA.readable(cells)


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
