"""Where the table begins in a CSV or TSV file, and how its cells are separated."""

import codecs
import csv
import io
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from bigfkc.errors import InputError, optional
from bigfkc.storage.formats.columns import distinct
from bigfkc.storage.formats.tables.numerals import COMMA, POINT, is_present, pa, tidied
from bigfkc.storage.places.binary import damaged, is_passing, open_binary
from bigfkc.storage.places.location import Folder, Location
from bigfkc.storage.source import MIB

HEAD_BYTES = MIB
HEAD_LINES = 2000
MOST_PREAMBLE_ROWS = 20


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    escape: str | None
    names: tuple[str, ...]
    offset: int  # of the first row of data, in bytes
    block_bytes: int  # parsed at once; at least a row
    notes: tuple[str, ...] = ()


@contextmanager
def text_stream(location: Location) -> Iterator[Any]:
    """The file's bytes, inflated if need be. A fault in them, also one in the caller's parsing, is named."""
    try:
        with ExitStack() as stack:
            file = stack.enter_context(open_binary(location))
            compression = "gzip" if file.read(2) == b"\x1f\x8b" else None
            file.seek(0)
            raw = pa.OSFile(location.url) if isinstance(location, Folder) else file
            yield stack.enter_context(pa.input_stream(raw, compression))
    except (OSError, pa.ArrowInvalid) as fault:
        if is_passing(fault):
            raise
        raise damaged(location, "a text table", fault) from None


def sniff(location: Location) -> Dialect:
    lines, offsets = _first_lines(location)
    delimiter, escape, skip, has_header = _duckdb_sniff(lines, location)
    reader = csv.reader(lines[skip:], delimiter=delimiter, escapechar=escape, skipinitialspace=True)
    rows, ends = [], []
    try:
        for row in itertools.islice(reader, MOST_PREAMBLE_ROWS):
            rows.append(row)
            ends.append(skip + reader.line_num)
    except csv.Error as fault:
        raise damaged(location, "a text table", fault) from None
    _refuse_ragged(lines, skip, delimiter, len(rows[0]), location)
    header, notes = _header(rows, has_header), []
    if header is None:
        names, start = [""] * len(rows[0]), skip
        notes.append("The first row is read as data, not as a header; the columns are named by position.")
    else:
        names, start = [name.strip() for name in rows[header]], ends[header]
        names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
        if _kinds(names)[0]:
            notes.append(f"The first row, {lines[start - 1].strip()[:60]!r}, is read as the columns' names.")
    if above := skip + (header or 0):
        notes.append(f"Skipped {above} line(s) above the table, beginning {lines[0].strip()[:60]!r}.")
    block_bytes = max(MIB // 2, 8 * max(map(len, lines)))
    return Dialect(delimiter, escape, tuple(distinct(names)), offsets[start], block_bytes, tuple(notes))


def _first_lines(location: Location) -> tuple[list[str], list[int]]:
    """Lines that are not blank, with the offset of the first and of the end of each."""
    with text_stream(location) as stream:
        head, cut = stream.read(HEAD_BYTES), bool(stream.read(1))
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        raise InputError(f"{location} is encoded as UTF-16 or UTF-32. Save it as UTF-8.")
    body = head.removeprefix(codecs.BOM_UTF8)
    whole = body.splitlines(keepends=True)[: -1 if cut else None]
    position = len(head) - len(body)
    lines, offsets = [], [position]
    for line in whole[:HEAD_LINES]:
        position += len(line)
        if line.strip(b" \r\n"):
            lines.append(line.rstrip(b"\r\n").decode(errors="replace") + "\n")
            offsets.append(position)
    if not lines:
        cause = f"has a line of over {HEAD_BYTES // MIB} MiB" if cut else "is empty"
        raise InputError(f"{location} {cause}. Give it rows of numbers, or use Parquet or NPY for wide rows.")
    return lines, offsets


def _refuse_ragged(lines: list[str], skip: int, delimiter: str, width: int, location: Location) -> None:
    """The sniffer meets rows of unequal length by skipping them, or by seeing one column. Neither will do."""
    suspects = lines[:skip]
    if width == 1:
        delimiter = max(",;\t", key=lines[skip].count)
        suspects, width = lines[skip:], lines[skip].count(delimiter) + 1
    for line in suspects if width > 1 else ():
        cells = line.split(delimiter)
        if len(cells) != width and (len(cells) > 1 or not skip) and 2 * _kinds(cells)[0] >= len(cells):
            raise InputError(
                f"The row {line.strip()[:80]!r} of {location} has {len(cells)} cells, but others have "
                f"{width}. Give every row the same number of cells."
            )


def _duckdb_sniff(lines: list[str], location: Location) -> tuple[str, str | None, int, bool]:
    """DuckDB is shown the text, not the path, in which it would expand wildcards."""
    duckdb = optional("duckdb", "tables")
    from fsspec.implementations.memory import MemoryFileSystem

    class Sample(MemoryFileSystem):
        store: dict[str, io.BytesIO] = {}  # noqa: RUF012  # the base class shares one across the process
        cachable = False

    files = Sample()
    files.pipe("/sample.csv", "".join(lines).encode())
    query = """SELECT Delimiter, Escape, SkipRows, HasHeader FROM sniff_csv('memory:///sample.csv',
        quote = '"', comment = '', buffer_size = 4194304, max_line_size = 2097152,
        nullstr = ['', 'NA', 'N/A', 'n/a', 'null', 'NULL'])"""
    with duckdb.connect(config={"threads": 1, "temp_directory": ""}) as connection:
        connection.register_filesystem(files)
        try:
            delimiter, escape, skip, has_header = connection.execute(query).fetchone()
        except duckdb.Error:
            raise InputError(
                f"No separator splits the first rows of {location} into equal numbers of cells. "
                "Look for a row with too many or too few, or for a quote that is not closed."
            ) from None
    return delimiter[0], "\\" if escape == "\\" else None, skip, has_header


def _header(rows: list[list[str]], sniffed: bool) -> int | None:
    """Which row names the columns. A spreadsheet pads a title with separators, which makes it a row too."""
    if _numbers_name_columns(rows):
        return 0
    kinds = [_kinds(row) for row in rows]
    first_numbers = next((i for i, (numbers, _) in enumerate(kinds) if numbers), len(rows))
    if first_numbers == 0:
        return 0 if sniffed and kinds[0][1] else None
    # A row that is at most half filled is a title, or names groups of columns.
    full = (i for i in range(first_numbers) if 2 * len(set(filter(str.strip, rows[i]))) > len(rows[i]))
    return next(full, first_numbers - 1 if first_numbers < len(rows) else 0)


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


def _kinds(row: list[str]) -> tuple[int, int]:
    """How many cells are numbers, and how many are words."""
    cells = tidied(pa.array(row, pa.string()))
    numbers = int((POINT.readable(cells) | COMMA.readable(cells)).sum())
    return numbers, int(is_present(cells).sum()) - numbers
