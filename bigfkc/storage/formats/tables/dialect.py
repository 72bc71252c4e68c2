"""Where the table begins in a CSV or TSV file, and how its cells are separated. Arrow does all the parsing.

No library's sniffer does this job: DuckDB's skips rows of unequal length as if they were a title, and takes
a spreadsheet's padded title for the header. It also costs each process 57 MiB.
"""

import codecs
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from bigfkc.errors import InputError, optional
from bigfkc.storage.formats.columns import distinct
from bigfkc.storage.formats.tables.numerals import COMMA, POINT, is_present, pa, tidied
from bigfkc.storage.places.binary import damaged, is_passing, open_binary
from bigfkc.storage.places.location import Folder, Location
from bigfkc.storage.source import MIB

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
