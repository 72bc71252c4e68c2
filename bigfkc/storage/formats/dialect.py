"""Where the table begins in a CSV or TSV file, and how its cells are separated."""

import codecs
import csv
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.formats.binary import damaged, is_passing, open_binary
from bigfkc.storage.formats.columns import distinct
from bigfkc.storage.formats.numerals import COMMA, POINT, is_present, pa, tidied
from bigfkc.storage.location import Folder, Location
from bigfkc.storage.source import MIB

HEAD_BYTES = MIB
HEAD_LINES = 2000
MOST_PREAMBLE_ROWS = 20


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str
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
    with text_stream(location) as stream:
        head, cut = stream.read(HEAD_BYTES), bool(stream.read(1))
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        raise InputError(f"{location} is encoded as UTF-16 or UTF-32. Save it as UTF-8.")
    raw_lines = head.splitlines(keepends=True)
    raw_lines = raw_lines[: min(HEAD_LINES, len(raw_lines) - cut)]
    ends = np.cumsum([len(line) for line in raw_lines])
    decoded = (
        (line.decode("utf-8-sig", "replace").rstrip("\r\n"), int(end))
        for line, end in zip(raw_lines, ends, strict=True)
    )
    kept = [(f"{line}\n", end) for line, end in decoded if line.strip(" ")]
    if not kept:
        cause = f"has a line of over {HEAD_BYTES // MIB} MiB" if cut else "is empty"
        raise InputError(f"{location} {cause}. Give it rows of numbers, or use Parquet or NPY for wide rows.")
    lines = [line for line, _ in kept]
    delimiter, quote, escape, skip, has_header = _duckdb_sniff(lines, location)
    reader = csv.reader(
        lines[skip:], delimiter=delimiter, quotechar=quote, escapechar=escape, skipinitialspace=True
    )
    try:
        rows = [
            (row, skip + reader.line_num) for _, row in zip(range(MOST_PREAMBLE_ROWS), reader, strict=False)
        ]
    except csv.Error as fault:
        raise damaged(location, "a text table", fault) from None
    for number, line in enumerate(lines[:skip]):
        cells = line.split(delimiter)
        if len(cells) > 1 and _kinds(cells)[0] > len(cells) / 2:  # not a title: the sniffer would drop data
            raise InputError(
                f"Line {number + 1} of {location} has {len(cells)} cells, but later lines have "
                f"{len(rows[0][0])}. Give every row the same number of cells."
            )
    header = _header([row for row, _ in rows], has_header)
    notes = []
    if header is None:
        names, start = [""] * len(rows[0][0]), skip
        notes.append("The first row is read as data, not as a header; the columns are named by position.")
    else:
        names, start = [name.strip() for name in rows[header][0]], rows[header][1]
        names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
    if above := skip + (header or 0):
        notes.append(f"Skipped {above} line(s) above the table, beginning {lines[0].strip()[:60]!r}.")
    offset = kept[start - 1][1] if start else len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    block_bytes = max(MIB // 2, 8 * max(map(len, lines)))
    return Dialect(delimiter, quote, escape, tuple(distinct(names)), offset, block_bytes, tuple(notes))


def _duckdb_sniff(lines: list[str], location: Location) -> tuple[str, str, str | None, int, bool]:
    """DuckDB is shown the text, not the path, in which it would expand wildcards."""
    duckdb = optional("duckdb", "tables")
    from fsspec.implementations.memory import MemoryFileSystem

    class Sample(MemoryFileSystem):
        store: dict[str, io.BytesIO] = {}  # noqa: RUF012  # the base class shares one across the process
        cachable = False

    files = Sample()
    files.pipe("/sample.csv", "".join(lines).encode())
    query = """SELECT Delimiter, Quote, Escape, SkipRows, HasHeader FROM sniff_csv('memory:///sample.csv',
        comment = '', buffer_size = 4194304, max_line_size = 2097152,
        nullstr = ['', 'NA', 'N/A', 'n/a', 'null', 'NULL'])"""
    with duckdb.connect(config={"threads": 1, "temp_directory": ""}) as connection:
        connection.register_filesystem(files)
        try:
            delimiter, quote, escape, skip, has_header = connection.execute(query).fetchone()
        except duckdb.Error:
            raise InputError(
                f"No separator splits the first rows of {location} into equal numbers of cells. "
                "Look for a row with too many or too few, or for a quote that is not closed."
            ) from None
    return delimiter[0], "'" if quote == "'" else '"', "\\" if escape == "\\" else None, skip, has_header


def _header(rows: list[list[str]], sniffed: bool) -> int | None:
    """Which row names the columns. A spreadsheet pads a title with separators, which makes it a row too."""
    if rows[0] in ([str(i) for i in range(len(rows[0]))], ["", *map(str, range(len(rows[0]) - 1))]):
        return 0 if len(rows[0]) > 2 or sniffed else None  # pandas numbers the columns that have no names
    kinds = [_kinds(row) for row in rows]
    first_numbers = next((i for i, (numbers, _) in enumerate(kinds) if numbers), len(rows))
    if first_numbers == 0:
        return 0 if sniffed and kinds[0][1] else None
    # A row that is at most half filled is a title, or names groups of columns.
    full = (i for i in range(first_numbers) if 2 * len(set(filter(str.strip, rows[i]))) > len(rows[i]))
    return next(full, first_numbers - 1 if first_numbers < len(rows) else 0)


def _kinds(row: list[str]) -> tuple[int, int]:
    """How many cells are numbers, and how many are words."""
    cells = tidied(pa.array(row, pa.string()))
    numbers = int((POINT.readable(cells) | COMMA.readable(cells)).sum())
    return numbers, int(is_present(cells).sum()) - numbers
