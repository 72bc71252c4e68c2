"""Files of hints: two values a line. They need no CSV library, and so not the `tables` extra."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.values import Array

_NUMBER, _GAP = r'"?([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)"?', r"(?: *[,;|\t] *| +)"
_TEXT = r'(?:"((?:[^"]|"")*)"|([^,;|\t]*?))'


def read_pairs(path: str | os.PathLike[str], option: str) -> Array:
    """The numbers in the file, shape (n_lines, 2)."""
    pairs = _lines(path, option, _NUMBER, "two whole numbers, as in 12,7")
    return np.array(list(pairs), np.float64).reshape(-1, 2)


def read_labels(path: str | os.PathLike[str], option: str) -> list[tuple[float, str]]:
    """Each line's row, and its label as it is written."""
    lines = _lines(path, option, _TEXT, 'a row\'s number and its label, as in 12,7 or 12,"oak, red"')
    return [(float(row), bare or (quoted or "").replace('""', '"')) for row, quoted, bare in lines]


def checked_rows(numbers: Any, n_rows: int, option: str) -> Array:
    """As integers, each of which is a row of the input."""
    try:
        rows = np.asarray(numbers, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{option} must be a CSV file, or pairs that name rows by whole numbers.") from None
    if len(broken := rows[~np.isfinite(rows) | (rows != np.round(rows))]):
        raise InputError(f"{option} holds {broken[0]}, which is not a whole number.")
    if len(outside := rows[(rows < 0) | (rows >= n_rows)]):
        raise InputError(
            f"{option} names row {outside[0]:.0f}, which is out of range: "
            f"the input's rows are numbered from 0 to {n_rows - 1}."
        )
    return rows.astype(np.int64)


def _lines(path: str | os.PathLike[str], option: str, second: str, form: str) -> Iterator[tuple[Any, ...]]:
    """A number and then the pattern `second`. A header, comments and blank lines are passed over."""
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as fault:
        raise InputError(f"{option}: cannot read {path}: {fault.strerror}. Give a local CSV file.") from None
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    numbered = enumerate(content.decode("utf-16" if wide else "utf-8-sig", "replace").splitlines(), start=1)
    lines = [(number, line.strip(" ")) for number, line in numbered if not re.match(r" *#|[\s,;|]*$", line)]
    # pandas and R write their own row index first, under an empty name. With one more name, it is the row.
    unnamed = bool(lines and re.match(r'("")?[,;|\t]', lines[0][1]))
    indexed = unnamed and len(re.findall(r"[,;|\t]", lines[0][1])) > 1
    has_header = unnamed or bool(lines and not re.search(rf"(^|[,;|\t] *){_NUMBER}({_GAP}|$)", lines[0][1]))
    pair = re.compile(rf"[^,;|\t]*{_GAP}" * indexed + rf"{_NUMBER}{_GAP}{second}[\s,;|]*")
    for number, line in lines[has_header:]:
        if not (found := pair.fullmatch(line)):
            raise InputError(
                f"{option}: line {number} of {path} reads {line[:60]!r}. Each line must hold {form}."
            )
        yield found.groups()
