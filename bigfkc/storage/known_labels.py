"""The classes that the user knows for some rows: from a file, a column, polygons, or objects in memory.

MERGED storage.hint_files: Files of hints: two values a line. They need no CSV library, and so not the `tables` extra.
"""

import codecs
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.options import MOST_DENSE_CLUSTERS
from bigfkc.storage.blocks import Box
from bigfkc.storage.dataset import extend_source
from bigfkc.storage.formats.recognise import GEOJSON_SUFFIXES
from bigfkc.storage.places.location import locate
from bigfkc.storage.row_codes import RowCodes, slabs, tiling_of
from bigfkc.storage.source import Layout, Selection, Source
from bigfkc.values import Array

_OPTION = "--known-labels"
_WHOLE = re.compile(r"[-+]?(0|[1-9]\d*)(\.0*)?|[-+]?\d\.\d+e[-+]\d\d")  # 007 is a name, and 7.0 is 7


@dataclass(frozen=True, eq=False)
class KnownLabels:
    """Whole numbers keep their values as clusters, and names are numbered in sorted order."""

    source: Source
    codes: RowCodes
    label_of: Array  # each code; -1 for an unknown row
    counts: Array  # of each label's rows
    names: tuple[str, ...] | None
    library_bytes: int

    def rows(self) -> Iterator[tuple[Array, Array]]:
        """The numbers of the known rows, in order, and their labels. Rows outside a mask are left out."""
        return ((numbers, self.label_of[codes]) for numbers, codes in _coded_rows(self.codes, self.source))

    def beside(self, rows: Source) -> Source:
        return extend_source(rows, rows.layout, known=self.codes, label_of_code=self.label_of)


class _Classes:
    """Gives each class a code, from 1, as it is first met."""

    def __init__(self, origin: str) -> None:
        self.origin, self.code_of = origin, dict[int | str, int]()

    def codes(self, labels: Iterable[Any]) -> Array:
        return np.fromiter(map(self._code, labels), np.uint16)

    def _code(self, label: Any) -> int:
        if (known := self._class(label)) in (None, "", -1):
            return 0
        if len(self.code_of) == MOST_DENSE_CLUSTERS and known not in self.code_of:
            raise InputError(
                f"{self.origin} holds over {MOST_DENSE_CLUSTERS:,} classes, which is the limit. "
                "Give classes, and not ids or free text."
            )
        return self.code_of.setdefault(known, len(self.code_of) + 1)

    def _class(self, label: Any) -> Any:
        if isinstance(label, bytes):
            label = label.decode(errors="replace")
        if isinstance(label, str):
            text = label.strip().encode(errors="replace").decode()
            return int(float(text)) if _WHOLE.fullmatch(text) and float(text).is_integer() else text
        if label is None or str(label) in ("nan", "<NA>", "NaT"):
            return None
        if isinstance(label, Real | np.bool_) and math.isfinite(label) and label == int(float(label)):
            return int(float(label))
        raise InputError(f"{self.origin} holds {label}, which is neither a name nor a whole number.")


def known_labels_of(
    given: Any, column: str | None, data: Any, selection: Selection, source: Source
) -> KnownLabels:
    """`given` and `column` are the two options, of which at least one is set. `data` is the input."""
    classes, library_bytes = _Classes(_OPTION if given is not None else f"The column {column!r}"), 0
    is_file = isinstance(given, str | os.PathLike)
    if is_file and os.fspath(given).lower().endswith(GEOJSON_SUFFIXES):
        from bigfkc.storage.formats.masks import LIBRARY_BYTES, polygon_codes

        codes, library_bytes = polygon_codes(source, locate(given), column, classes.codes), LIBRARY_BYTES
    elif given is None:
        from bigfkc.storage.columns import open_column

        cells = open_column(data, selection, source.layout, str(column), "--label-column")
        codes = RowCodes.of(tiling_of(source.layout), lambda box: _of_cells(cells, box, classes), np.uint16)
        library_bytes = cells.library_bytes
    elif column is not None:
        raise InputError(
            "--label-column names a column of the input, or a property of the GeoJSON polygons in "
            f"{_OPTION}. Leave out one of the two."
        )
    else:
        codes_in = _of_object(read_labels(given, _OPTION) if is_file else given, source.layout, classes)
        codes = RowCodes.of(tiling_of(source.layout), codes_in, np.uint16)
    return _numbered(source, codes, classes, max(source.layout.library_bytes, library_bytes) + codes.nbytes)


def _numbered(source: Source, codes: RowCodes, classes: _Classes, library_bytes: int) -> KnownLabels:
    tally = np.zeros(len(classes.code_of) + 1, np.int64)
    for _, found in _coded_rows(codes, source):
        tally += np.bincount(found, minlength=len(tally))
    present = {known: code for known, code in classes.code_of.items() if tally[code]}
    if not present:
        raise InputError(
            f"{classes.origin} gives no hints: none of the rows to be clustered has a label there. "
            "Label some, or leave the option out."
        )
    names = tuple(sorted(map(str, present))) if any(isinstance(known, str) for known in present) else None
    label_of, counts = np.full(len(tally), -1, np.int32), np.zeros(MOST_DENSE_CLUSTERS, np.int64)
    for known, code in present.items():
        if not 0 <= (label := names.index(str(known)) if names else int(known)) < MOST_DENSE_CLUSTERS:
            raise InputError(
                f"{classes.origin} holds the label {label}, which is out of range. A number is kept as its "
                f"cluster's, so use 0 to {MOST_DENSE_CLUSTERS - 1:,} with -1 for unknown, or use names."
            )
        label_of[code], counts[label] = label, tally[code]
    return KnownLabels(source, codes, label_of, np.trim_zeros(counts, "b"), names, library_bytes)


def _coded_rows(codes: RowCodes, source: Source) -> Iterator[tuple[Array, Array]]:
    for first, box in slabs(source.layout.grid):
        if codes.part(box).tiles:
            found = codes.read(box)
            known = np.flatnonzero(found * source.inside(box))
            yield first + known, found[known]


def _of_cells(column: Any, box: Box, classes: _Classes) -> Array:
    from bigfkc.storage.formats.decoding import is_text, pa, pc, tidied

    if pa.types.is_nested((cells := column.cells(box)).type):
        raise InputError(f"{classes.origin} holds {cells.type}. Give it names or whole numbers.")
    if cells.null_count == len(cells):
        return np.zeros(len(cells), np.uint16)
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    labels = encoded.dictionary
    if column.untyped and is_text(labels.type):  # in a text file, NA and its like mean missing
        labels = pc.if_else(tidied(labels).is_valid(), labels, "")
    return classes.codes(labels.to_pylist())[encoded.indices.to_numpy()]


def _of_object(given: Any, layout: Layout, classes: _Classes) -> Callable[[Box], Array]:
    """A mapping or pairs of a row and its label, or one label for each row."""
    if isinstance(given, Mapping | set | frozenset):
        given = list(given.items() if isinstance(given, Mapping) else given)
    labels = np.asarray(given, None if hasattr(given, "dtype") else object)
    are_pairs = not labels.size or labels.shape[1:] == (2,)
    if not are_pairs and labels.shape in (layout.grid, (layout.n_rows,)):
        return lambda box: _of_array(labels.reshape(layout.grid)[box.slices].ravel(), classes)
    if not are_pairs:
        raise InputError(
            f"{_OPTION} has shape {labels.shape}. Give pairs, shape (n, 2), or one label for each of the "
            f"{layout.n_rows:,} rows with -1 or None for unknown."
        )
    rows, labels = labels.reshape(-1, 2).T
    rows, codes = checked_rows(rows, layout.n_rows, _OPTION), _of_array(labels, classes)
    rows, codes = np.unique(np.c_[rows, codes][codes > 0], axis=0).T
    for row in rows[1:][rows[1:] == rows[:-1]][:1]:
        raise InputError(
            f"The hints contradict each other: they give row {row} two labels. Correct {_OPTION}."
        )

    def codes_in(box: Box) -> Array:
        ends = np.ravel_multi_index(np.c_[box.start, np.subtract(box.stop, 1)], layout.grid)
        near = slice(*np.searchsorted(rows, ends + np.array([0, 1])))
        at = np.transpose(np.unravel_index(rows[near], layout.grid))
        within, found = ((at >= box.start) & (at < box.stop)).all(axis=1), np.zeros(box.size, np.uint16)
        found[box.positions(rows[near][within], layout.grid)] = codes[near][within]
        return found

    return codes_in


def _of_array(labels: Array, classes: _Classes) -> Array:
    if labels.dtype == object:
        return classes.codes(labels.tolist())
    distinct, places = np.unique(labels, return_inverse=True)
    return classes.codes(distinct.tolist())[places]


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
