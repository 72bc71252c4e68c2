"""CSV and TSV files. Arrow splits the cells, which are then parsed here so that an error can name a bad one.

The dialect is detected here too, since no library's sniffer does the job. DuckDB's skips rows of unequal
length as if they were a title, takes a spreadsheet's padded title for the header, and adds 57 MiB to each
process.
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

from bigfkc.errors import InputError, import_optional
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.column_roles import Column, Feature, choose_features
from bigfkc.storage.formats.decoding import (
    DECIMAL_COMMA,
    DECIMAL_POINT,
    NumberFormat,
    cast_to_text,
    decode_cells,
    infer_column,
    is_present,
    pa,
    pc,
    tidy_cells,
)
from bigfkc.storage.formats.table import Table, make_table_source
from bigfkc.storage.places.base import digest_objects
from bigfkc.storage.places.location import (
    Folder,
    Location,
    is_operational_error,
    make_damaged_error,
    open_binary,
)
from bigfkc.storage.source import MIB, Layout, Selection, Source, make_unique_names
from bigfkc.values import Array

csv = import_optional("pyarrow.csv", "tables")

LIBRARY_BYTES = 150 * MIB  # Arrow, and what its allocator keeps after parsing
_BUFFERS_PER_SCAN = 64  # Arrow reads 32 buffers of text ahead, and a parsed one is many times its text.
_HEAD_BYTES = MIB  # The dialect is detected from the head of the file.
_HEAD_LINES = 200
_MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class Dialect:
    """Where the table begins in a text file, and how its cells are separated."""

    names: tuple[str, ...]
    delimiter: str
    escape: str | bool = False
    title_lines: int = 0  # first lines that have another number of cells than the table
    header_rows: int = 0  # rows below those: the header, and any titles that are padded with delimiters
    buffer_bytes: int = 4 * _HEAD_BYTES  # how much text is parsed at once; it must hold a row
    notes: tuple[str, ...] = ()

    def open_reader(self, stream: Any, names: Any, on_ragged_row: Any) -> Any:
        """Return Arrow's reader of these columns as bytes, with null for an empty cell."""
        reading = csv.ReadOptions(use_threads=False, block_size=self.buffer_bytes, column_names=self.names)
        reading.skip_rows = self.title_lines
        parsing = csv.ParseOptions(delimiter=self.delimiter, escape_char=self.escape, newlines_in_values=True)
        parsing.invalid_row_handler = on_ragged_row
        converting = csv.ConvertOptions(include_columns=names, null_values=[""], strings_can_be_null=True)
        converting.column_types = dict.fromkeys(names, pa.binary())
        return csv.open_csv(stream, reading, parsing, converting)


@dataclass(frozen=True)
class TextTable(Table):
    location: Location
    dialect: Dialect
    number_format: NumberFormat = DECIMAL_POINT

    def __post_init__(self) -> None:
        # Every scan splits whole lines, so all the columns are read in one strip.
        scan_bytes = _BUFFERS_PER_SCAN * self.dialect.buffer_bytes
        vars(self).update(locations=(self.location,), strip_columns=2**31, scan_bytes=scan_bytes)

    def batches(self, names: Sequence[str]) -> Generator[Any, None, None]:
        """Yield Arrow batches of these columns as bytes, with null for an empty cell."""
        dialect = self.dialect
        rows_to_skip = dialect.header_rows
        ragged = []

        def on_ragged_row(row: Any) -> str:
            if not row.text.strip(f"{dialect.delimiter} \t\x1a") or row.text.startswith("# "):
                return "skip"
            ragged.append(row)
            return "error"

        with _open_text(self.location) as stream:
            try:
                for batch in dialect.open_reader(stream, names, on_ragged_row):
                    if batch.num_rows > rows_to_skip:
                        yield batch.slice(rows_to_skip)
                    rows_to_skip = max(0, rows_to_skip - batch.num_rows)
            except pa.ArrowInvalid as error:
                if ragged:
                    raise InputError(
                        f"Row {ragged[0].number - dialect.title_lines - dialect.header_rows:,} of "
                        f"{self.location} has {ragged[0].actual_columns} cells instead of "
                        f"{len(dialect.names)}: {ragged[0].text[:80]!r}. Correct or remove it."
                    ) from None
                if "straddl" in str(error):  # Arrow says that a row straddles its buffers.
                    raise InputError(
                        f"{self.location} has a quote that is not closed, or a row of over "
                        f"{dialect.buffer_bytes:,} bytes. Close the quote, or use Parquet for long texts."
                    ) from None
                raise

    def scan(self, names: Sequence[str], batch_rows: int, box: Box) -> Generator[tuple[int, Any], None, None]:
        start = 0
        for batch in self.batches(names):
            if start + len(batch) > box.start[0]:
                yield start, batch
            start += len(batch)

    def locate_row(self, row: int) -> tuple[object, int]:
        return self.location, row

    def find_staging_reason(self, blocks: Blocks) -> str | None:
        return f"{self.location} is text, which can be read only from its start"

    def _decode_columns(self, batch: Any, features: Sequence[Feature]) -> Array:
        columns = [batch.column(feature.column.name) for feature in features]
        if all(feature.kind == "number" for feature in features):  # A single call keeps a wide table fast.
            values, invalid_cell = self.number_format.parse(pa.concat_arrays(columns))
            if invalid_cell is None:
                return values.reshape(len(features), -1).T
        pairs = zip(columns, features, strict=True)
        return np.hstack([decode_cells(cells, feature, self.number_format) for cells, feature in pairs])


def open_delimited(location: Location, selection: Selection) -> Source:
    """Return the rows of a CSV or TSV file, after checking all of it."""
    table = TextTable(location, sniff_dialect(location))
    with closing(table.batches(table.dialect.names)) as batches:
        first = next(batches, None)
    if first is None:
        raise InputError(f"{location} is empty: it has no rows below its header. Give it rows of numbers.")
    columns = [infer_column(name, first[name], untyped=True) for name in table.dialect.names]
    choice = choose_features(columns, selection, str(location))
    used = [*choice.features, choice.weights] if choice.weights else list(choice.features)

    decimal = selection.conventions.decimal
    if not (decimal or selection.conventions.literal):
        decimal = _detect_table_decimal(first, columns, table.dialect)
    if numeric := [feature.column.name for feature in used if feature.kind == "number"]:
        table = replace(table, number_format=infer_number_format(first.select(numeric), location, decimal))
        if any(
            pc.any(pc.match_substring_regex(cast_to_text(first[name]), "[.,]")).as_py() for name in numeric
        ):
            decimal = table.number_format.decimal
    n_rows, notes = _count_rows(table, used)
    if table.number_format == DECIMAL_COMMA:
        notes.append("Numbers are read with a decimal comma.")
    digest = digest_objects(location.entries())

    def make_layout(features: Sequence[Feature]) -> Layout:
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
    return make_table_source(table, choice, make_layout)


def _count_rows(table: TextTable, features: list[Feature]) -> tuple[int, list[str]]:
    """Return the number of rows, without any empty ones at the end, and notes for the log.

    This parses the whole file, so that a bad cell shows before any work is done.
    """
    n_seen = n_rows = 0
    sums = np.zeros(len(features))
    for batch in table.batches(table.dialect.names):
        values = table.decode_batch(batch, features, n_seen)
        sums += np.where(np.isfinite(values), values, 0).sum(axis=0)
        has_value = is_present(pa.concat_arrays(batch.columns)).reshape(-1, len(values)).any(axis=0)
        if has_value.any():
            last = int(np.flatnonzero(has_value)[-1])
            n_rows = n_seen + last + 1
            last_cells = pa.concat_arrays(batch.slice(last, 1).columns)
            last_values = values[last]
        n_seen += len(values)
    if not n_rows:
        raise InputError(f"{table.location} is empty: its rows hold no value. Give it rows of numbers.")
    says_total = pc.any(
        pc.match_substring_regex(tidy_cells(last_cells), "^((grand )?totals?|sum):?$")
    ).as_py()
    # The sums include the last row, so they are twice a row of totals.
    if says_total and np.isclose(2 * last_values, sums, rtol=1e-3)[sums != 0].any():
        raise InputError(f"Row {n_rows:,} of {table.location} holds the totals of those above it. Remove it.")
    return n_rows, [f"Ignored {n_seen - n_rows:,} empty row(s) at the end."] if n_seen > n_rows else []


def infer_number_format(first: Any, location: object, default_decimal: str | None = None) -> NumberFormat:
    """Infer how the numbers in a first batch are written, or follow `default_decimal` if they do not show."""
    cells = tidy_cells(pa.concat_arrays(first.columns))
    if decimal := _detect_decimal(cells) or default_decimal:
        return DECIMAL_COMMA if decimal == DECIMAL_COMMA.decimal else DECIMAL_POINT
    has_comma = pc.match_substring(cells, ",").fill_null(False).to_numpy(False)
    ambiguous = np.flatnonzero(DECIMAL_POINT.match(cells) & has_comma)
    if ambiguous.size:
        column, row = divmod(int(ambiguous[0]), len(first))
        raise InputError(
            f"Row {row + 1:,} of the column {first.schema.names[column]!r} in {location} holds "
            f"{cells[int(ambiguous[0])].as_py()!r}, whose comma may mark decimals or thousands. "
            "Save the file with a decimal point and no thousands separators."
        )
    return DECIMAL_POINT


def _detect_table_decimal(first: Any, columns: list[Column], dialect: Dialect) -> str | None:
    """Return the decimal mark that any column of numbers shows, whether or not it is a feature."""
    numbers = [first[column.name] for column in columns if column.kind == "number"]
    decimal = _detect_decimal(tidy_cells(pa.concat_arrays(numbers))) if numbers else None
    # Between commas, a quoted "1,2" is more likely to be a list.
    return None if decimal == dialect.delimiter else decimal


def _detect_decimal(cells: Any) -> str | None:
    """Return the commoner decimal mark among the tidied cells that read in only one way, if any does."""
    with_point, with_comma = DECIMAL_POINT.match(cells), DECIMAL_COMMA.match(cells)
    n_only_point = (with_point & ~with_comma).sum()
    n_only_comma = (with_comma & ~with_point).sum()
    if not (n_only_point or n_only_comma):
        return None
    return DECIMAL_COMMA.decimal if n_only_comma > n_only_point else DECIMAL_POINT.decimal


def sniff_dialect(location: Location) -> Dialect:
    """Detect a file's delimiter, titles and header from its first lines."""
    text = _read_head(location)
    escape = "\\" if re.search(r'\\"[^,;|"\s]', text) else False
    delimiter, width = _detect_delimiter(text, escape, location)
    rows, ragged = _split_rows(text, Dialect(tuple(map(str, range(width))), delimiter, escape))
    titles = [row.text for number, row in enumerate(ragged, 1) if row.number == number]  # before any full row
    header = _find_header(rows)
    for title in titles:
        cells = title.split(delimiter)
        is_short_header = header is None and len(cells) == width - 1 and (width > 2 or delimiter == ",")
        is_short_row = len(cells) > 1 and 2 * sum(_match_numbers(cells)) >= len(cells)
        if (is_short_header or is_short_row) and not title.startswith("#"):
            raise InputError(
                f"The row {title[:80]!r} of {location} has {len(cells)} cells, but others have {width}. "
                "Give every row the same number of cells."
            )
    names = [""] * width if header is None else [name.strip() for name in rows[header]]
    names[0] = names[0].removeprefix("# ")  # This is how numpy.savetxt writes a header.

    lines = text.split("\n")
    notes = []
    if header is None:
        notes.append("The first row is read as data, not as a header; the columns are named by position.")
    elif any(_match_numbers(names)):
        notes.append(f"The first row, {delimiter.join(names)[:60]!r}, is read as the columns' names.")
    if n_skipped := len(titles) + (header or 0):
        notes.append(f"Skipped {n_skipped} line(s) above the table, beginning {lines[0][:60]!r}.")
    titles_with_blank_lines = re.match("".join(rf"\n*{re.escape(title)}\n" for title in titles), text)
    row_length = max(max(map(len, lines)), len(text) // (len(rows) + len(ragged)))
    return Dialect(
        names=tuple(make_unique_names(names)),
        delimiter=delimiter,
        escape=escape,
        title_lines=titles_with_blank_lines[0].count("\n"),  # type: ignore[index]
        header_rows=0 if header is None else header + 1,
        buffer_bytes=max(MIB // 2, 8 * row_length),
        notes=tuple(notes),
    )


def _read_head(location: Location) -> str:
    """Return the file's first whole lines."""
    with _open_text(location) as stream:
        head = stream.read(_HEAD_BYTES)
        has_more = bool(stream.read(1))
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        raise InputError(f"{location} is encoded as UTF-16 or UTF-32. Save it as UTF-8.")
    lines = head.splitlines()[:-1] if has_more else head.splitlines()
    text = b"\n".join(lines[:_HEAD_LINES]).decode("utf-8-sig", "replace")
    if not text.strip():
        cause = f"has a line of over {_HEAD_BYTES // MIB} MiB" if has_more else "is empty"
        raise InputError(f"{location} {cause}. Give it rows of numbers, or use Parquet or NPY for wide rows.")
    return text + "\n"


def _split_rows(text: str, dialect: Dialect) -> tuple[list[list[str]], list[Any]]:
    """Return the rows that have the dialect's number of cells, and Arrow's records of the others."""
    ragged = []

    def on_ragged_row(row: Any) -> str:
        ragged.append(row)
        return "skip"

    reader = dialect.open_reader(pa.py_buffer(text.encode()), dialect.names, on_ragged_row)
    columns = (column.to_pylist() for column in reader.read_all().columns)
    return [[(cell or b"").decode() for cell in row] for row in zip(*columns, strict=True)], ragged


def _detect_delimiter(text: str, escape: str | bool, location: Location) -> tuple[str, int]:
    """Return the delimiter that gives the most rows of equal width, and that width. Commas lose a tie."""
    scores: dict[tuple[str, int], int] = {}
    for delimiter in "\t;|, ":
        unsplit, split = _split_rows(text, Dialect(("cell",), delimiter, escape))
        widths = [1 for (cell,) in unsplit if cell.strip() and not cell.startswith("#")]
        widths += [row.actual_columns for row in split if row.text.strip() and not row.text.startswith("# ")]
        n_rows, width = max((n_rows, width) for width, n_rows in Counter(widths or [1]).items())
        # A space is the last resort, and only if single spaces split every row alike.
        is_allowed = delimiter != " " or (not scores and n_rows == len(widths) and "  " not in text)
        if width > 1 and is_allowed:
            scores[delimiter, width] = n_rows
    if not scores and re.search(r"(?m)^ *([-+.\de]+ +){2}|\d  +[-\d]|\.\d+ +[-\d]", text):
        raise InputError(f"{location} is laid out with uneven spaces. Separate its cells by commas or tabs.")
    return max(scores, key=scores.__getitem__, default=("\t", 1))


def _find_header(rows: list[list[str]]) -> int | None:
    """Return which row names the columns, or None. A spreadsheet pads its titles, which makes them rows."""
    rows = rows[:_MAX_TITLE_ROWS]
    if not rows:
        return None
    if _has_numeric_header(rows):
        return 0
    is_number = [_match_numbers(row) for row in rows]
    first_data_row = next((i for i, flags in enumerate(is_number) if any(flags)), len(rows))
    if first_data_row == 0:  # It is a header after all if it has a word above a column of numbers.
        is_word = is_present(tidy_cells(pa.array(rows[0]))) & ~is_number[0]
        is_number_column = 2 * sum(is_number) >= len(rows) - 1
        return 0 if (is_word & is_number_column).any() else None
    for i, row in enumerate(rows[:first_data_row]):
        # A row that is at most half filled is a title, or names groups of columns.
        n_names = len(set(filter(str.strip, row)))
        if 2 * n_names > len(row) and not row[0].startswith("# "):
            return i
    return first_data_row - 1 if first_data_row < len(rows) else 0


def _has_numeric_header(rows: list[list[str]]) -> bool:
    """Return whether the first row is pandas's 0, 1, 2, or years or wavelengths above fractions."""
    names = rows[0] if rows[0][0].isdecimal() else rows[0][1:]
    if len(names) < 2 or not all(name.isdecimal() and len(name) < 10 for name in names):
        return False
    if len(names) > 2 and names == [str(position) for position in range(len(names))]:
        return True
    cells_below = [cell for row in rows[1:4] for cell in row[-len(names) :]]
    has_fractions = bool(cells_below) and all("." in cell or "," in cell for cell in cells_below)
    return has_fractions and all(int(a) < int(b) for a, b in itertools.pairwise(names))


def _match_numbers(row: list[str]) -> Any:
    """Return which cells are numbers, with either decimal mark."""
    cells = tidy_cells(pa.array(row, pa.string()))
    return DECIMAL_POINT.match(cells) | DECIMAL_COMMA.match(cells)


@contextmanager
def open_for_arrow(location: Location, kind: str) -> Iterator[Any]:
    """Open a file, and report it as damaged if reading it fails, also in the caller's parsing."""
    try:
        with open_binary(location) as file:
            yield pa.OSFile(os.fsencode(location.url)) if isinstance(location, Folder) else file
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        if is_operational_error(error):
            raise
        raise make_damaged_error(location, kind, error) from None


@contextmanager
def _open_text(location: Location) -> Iterator[Any]:
    with open_for_arrow(location, "a text table") as file:
        compression = "gzip" if file.read(2) == b"\x1f\x8b" else None
        file.seek(0)
        with pa.input_stream(file, compression) as stream:
            yield stream
