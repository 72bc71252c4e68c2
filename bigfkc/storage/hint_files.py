"""Two-column CSV files of hints, as people save them."""

import codecs
import csv
import os
from pathlib import Path

import numpy as np

from bigfkc.errors import InputError
from bigfkc.values import Array

_SEPARATORS = ",;\t| "
_SNIFFED_LINES = 50


def read_pairs(path: str | os.PathLike[str], option: str) -> Array:
    """The numbers in the file, shape (n_lines, 2). A header, comments and blank lines are passed over."""
    numbered = enumerate(_text(Path(path).expanduser(), option).splitlines(), start=1)
    lines = {number: line.strip(" ") for number, line in numbered if line.strip(_SEPARATORS)}
    lines = {number: line for number, line in lines.items() if not line.startswith("#")}
    records = dict(zip(lines, _records(list(lines.values())), strict=True))
    header = next(iter(records.values()), [])
    if any(map(_is_number, header)) and header[0]:
        header = []
    # pandas and R write their own row index first, under an empty name.
    first_column = int(len(header) == 3 and not header[0])
    pairs = []
    for number, cells in list(records.items())[bool(header) :]:
        pair = cells[first_column:]
        if len(pair) < 2 or any(pair[2:]) or not all(map(_is_number, pair[:2])):
            raise InputError(
                f"{option}: line {number} of {path} reads {lines[number][:60]!r}. "
                "Each line must hold two whole numbers, as in 12,7."
            )
        pairs.append([float(cell) for cell in pair[:2]])
    return np.array(pairs, np.float64).reshape(-1, 2)


def _text(path: Path, option: str) -> str:
    try:
        content = path.read_bytes()
    except OSError as fault:
        raise InputError(f"{option}: cannot read {path}: {fault.strerror}. Give a local CSV file.") from None
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def _records(lines: list[str]) -> list[list[str]]:
    # The first line may be a header with spaces in its names, so it is left out where there are others.
    sample = "\n".join(lines[1:_SNIFFED_LINES] or lines)
    try:
        separator = csv.Sniffer().sniff(sample, _SEPARATORS).delimiter
    except csv.Error:
        separator = next((candidate for candidate in _SEPARATORS if candidate in sample), ",")
    # A reader for each line, so that a stray quote cannot swallow the lines after it.
    records = (next(csv.reader([line[:1000]], delimiter=separator, skipinitialspace=True)) for line in lines)
    return [[cell.strip() for cell in record] for record in records]


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
