"""The classes that the user knows for some rows: from a file, a column, polygons, or objects in memory.

This module also reads files of hints, which hold two values a line. It does so without a CSV library, so that
they do not need the `tables` extra.
"""

import codecs
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.errors import InputError
from bigfkc.options import MAX_DENSE_CLUSTERS
from bigfkc.storage.blocks import Box
from bigfkc.storage.dataset import extend_source
from bigfkc.storage.formats.recognise import GEOJSON_SUFFIXES
from bigfkc.storage.places.location import locate
from bigfkc.storage.row_codes import RowCodes, choose_tiling, iter_slabs
from bigfkc.storage.source import Layout, Selection, Source
from bigfkc.values import Array

if TYPE_CHECKING:
    from bigfkc.storage.columns import SingleColumn

_OPTION = "--known-labels"
_WHOLE_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*)(\.0*)?|[-+]?\d\.\d+e[-+]\d\d")  # 007 is a name, and 7.0 is 7.

# What people and tools write for a row whose class is not known, in lower case and without `_FILLERS`.
_UNKNOWN_WORD = re.compile(
    r"\?|na|nan|none|null|missing|no(data|label)|notavailable"
    r"|(un|not)(known|labell?ed|assigned|annotated|classified|categori[sz]ed|defined|determined|identified"
    r"|specified)"
)
_FILLERS = re.compile(r"[\s_./#<>()\[\]]|-(?=\w)")  # as in N/A, <NA> and not-assigned

# The parts of a line in a file of hints.
_NUMBER = r'"?([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)"?'
_SEPARATOR = r"(?: *[,;|\t] *| +)"
_TEXT = r'(?:"((?:[^"]|"")*)"|([^,;|\t]*?))'  # Its two groups are the quoted text and the bare text.


@dataclass(frozen=True, eq=False)
class KnownLabels:
    """Each row's known cluster, if any. Whole numbers keep their values, and names are numbered in order."""

    source: Source
    codes: RowCodes  # the code of each row's class, or 0 if it is unknown
    label_by_code: Array  # -1 for the code 0
    counts: Array  # the number of rows with each label
    names: tuple[str, ...] | None  # sorted, or None if the classes are all numbers
    unknown_words: tuple[str, ...]  # the labels, such as "Unknown", that were read as no class
    library_bytes: int

    @property
    def classes(self) -> Array:
        """The labels that some row has, rising."""
        return np.flatnonzero(self.counts)

    def iter_rows(self) -> Iterator[tuple[Array, Array]]:
        """Yield the numbers of the known rows, in order, with their labels. Masked rows are left out."""
        for numbers, codes in _iter_known_rows(self.codes, self.source):
            yield numbers, self.label_by_code[codes]

    def attach_to(self, rows: Source, empty_clusters: list[int]) -> Source:
        """Return a source that gives these labels with its rows, except any whose cluster must stay empty."""
        label_by_code = np.where(np.isin(self.label_by_code, empty_clusters), -1, self.label_by_code)
        return extend_source(rows, rows.layout, known=self.codes, label_by_code=label_by_code)


class _ClassEncoder:
    """Gives each class a code, counting from 1, when it is first met. The code 0 means unknown."""

    def __init__(self, origin: str) -> None:
        self.origin = origin  # where the labels come from, for messages
        self.code_by_class: dict[int | str, int] = {}
        self.unknown_words: set[str] = set()

    def encode(self, labels: Iterable[Any]) -> Array:
        return np.fromiter(map(self._encode_label, labels), np.uint16)

    def encode_array(self, labels: Array) -> Array:
        if labels.dtype == object:
            return self.encode(labels.tolist())
        distinct, inverse = np.unique(labels, return_inverse=True)
        return self.encode(distinct.tolist())[inverse]

    def encode_column(self, column: "SingleColumn", box: Box) -> Array:
        from bigfkc.storage.formats.decoding import is_text, pa, pc, tidy_cells

        cells = column.cells(box)
        if pa.types.is_nested(cells.type):
            raise InputError(f"{self.origin} holds {cells.type}. Give it names or whole numbers.")
        if cells.null_count == len(cells):
            return np.zeros(len(cells), np.uint16)
        encoded = pc.dictionary_encode(cells, null_encoding="encode")
        labels = encoded.dictionary
        if column.untyped and is_text(labels.type):  # In a text file, NA and the like mean missing.
            labels = pc.if_else(tidy_cells(labels).is_valid(), labels, "")
        return self.encode(labels.to_pylist())[encoded.indices.to_numpy()]

    def _encode_label(self, label: Any) -> int:
        class_ = self._parse_label(label)
        if class_ in (None, "", -1):
            return 0
        if class_ in self.code_by_class:
            return self.code_by_class[class_]
        if isinstance(class_, str) and _UNKNOWN_WORD.fullmatch(_FILLERS.sub("", class_).casefold()):
            self.unknown_words.add(class_)
            return 0
        if len(self.code_by_class) == MAX_DENSE_CLUSTERS:
            raise InputError(
                f"{self.origin} holds over {MAX_DENSE_CLUSTERS:,} classes, which is the limit. "
                "Give classes, and not ids or free text."
            )
        self.code_by_class[class_] = len(self.code_by_class) + 1
        return self.code_by_class[class_]

    def _parse_label(self, label: Any) -> Any:
        """Return the label as a whole number or a name, or None if it is missing."""
        if isinstance(label, bytes):
            label = label.decode(errors="replace")
        if isinstance(label, str):
            text = label.strip().encode(errors="replace").decode()
            return int(float(text)) if _WHOLE_NUMBER.fullmatch(text) and float(text).is_integer() else text
        if label is None or str(label) in ("nan", "<NA>", "NaT"):
            return None
        if isinstance(label, Real | np.bool_) and math.isfinite(label) and label == int(float(label)):
            return int(float(label))
        raise InputError(f"{self.origin} holds {label}, which is neither a name nor a whole number.")


def load_known_labels(
    given: Any, column: str | None, data: Any, selection: Selection, source: Source
) -> KnownLabels:
    """Read the labels of `--known-labels` (`given`), `--label-column`, or both. `data` is the input."""
    encoder = _ClassEncoder(_OPTION if given is not None else f"The column {column!r}")
    is_file = isinstance(given, str | os.PathLike)
    if is_file and os.fspath(given).lower().endswith(GEOJSON_SUFFIXES):
        from bigfkc.storage.formats.masks import LIBRARY_BYTES, draw_class_codes

        codes = draw_class_codes(source, locate(given), column, encoder.encode)
        library_bytes = LIBRARY_BYTES
    elif given is None:
        from bigfkc.storage.columns import open_column

        cells = open_column(data, selection, source.layout, str(column), "--label-column")
        codes = RowCodes.from_function(
            choose_tiling(source.layout), partial(encoder.encode_column, cells), np.uint16
        )
        library_bytes = cells.library_bytes
    elif column is not None:
        raise InputError(
            "--label-column names a column of the input, or a property of the GeoJSON polygons in "
            f"{_OPTION}. Leave out one of the two."
        )
    else:
        read_codes = _make_code_reader(_read_label_file(given) if is_file else given, source.layout, encoder)
        codes = RowCodes.from_function(choose_tiling(source.layout), read_codes, np.uint16)
        library_bytes = 0
    library_bytes = max(source.layout.library_bytes, library_bytes) + codes.nbytes
    return _number_classes(source, codes, encoder, library_bytes)


def _number_classes(
    source: Source, codes: RowCodes, encoder: _ClassEncoder, library_bytes: int
) -> KnownLabels:
    """Give a cluster's number to each class that some row inside the mask has."""
    code_counts = np.zeros(len(encoder.code_by_class) + 1, np.int64)
    for _, row_codes in _iter_known_rows(codes, source):
        code_counts += np.bincount(row_codes, minlength=len(code_counts))
    present = {class_: code for class_, code in encoder.code_by_class.items() if code_counts[code]}
    if not present:
        raise InputError(
            f"{encoder.origin} gives no hints: none of the rows to be clustered has a label there. "
            "Label some, or leave the option out."
        )
    names = tuple(sorted(map(str, present))) if any(isinstance(class_, str) for class_ in present) else None
    label_by_code = np.full(len(code_counts), -1, np.int32)
    counts = np.zeros(MAX_DENSE_CLUSTERS, np.int64)
    for class_, code in present.items():
        label = names.index(str(class_)) if names else int(class_)
        if not 0 <= label < MAX_DENSE_CLUSTERS:
            raise InputError(
                f"{encoder.origin} holds the label {label}, which is out of range. A number is kept as its "
                f"cluster's, so use 0 to {MAX_DENSE_CLUSTERS - 1:,} with -1 for unknown, or use names."
            )
        label_by_code[code] = label
        counts[label] = code_counts[code]
    counts = np.trim_zeros(counts, "b")
    unknown_words = tuple(sorted(encoder.unknown_words))
    return KnownLabels(source, codes, label_by_code, counts, names, unknown_words, library_bytes)


def _iter_known_rows(codes: RowCodes, source: Source) -> Iterator[tuple[Array, Array]]:
    """Yield the numbers and the codes of the rows that have a class and lie inside the mask."""
    for first, box in iter_slabs(source.layout.grid):
        if codes.part(box).tiles:
            box_codes = codes.read(box)
            known = np.flatnonzero(box_codes * source.read_mask(box))
            yield first + known, box_codes[known]


def _make_code_reader(given: Any, layout: Layout, encoder: _ClassEncoder) -> Callable[[Box], Array]:
    """Return a reader of codes, from a mapping or pairs of a row and its label, or one label for each row."""
    if isinstance(given, Mapping | set | frozenset):
        given = list(given.items() if isinstance(given, Mapping) else given)
    labels = np.asarray(given, None if hasattr(given, "dtype") else object)
    if not labels.size or labels.shape[1:] == (2,):
        return _make_pair_reader(labels.reshape(-1, 2), layout, encoder)
    if labels.shape not in (layout.grid, (layout.n_rows,)):
        raise InputError(
            f"{_OPTION} has shape {labels.shape}. Give pairs, shape (n, 2), or one label for each of the "
            f"{layout.n_rows:,} rows with -1 or None for unknown."
        )
    return lambda box: encoder.encode_array(labels.reshape(layout.grid)[box.slices].ravel())


def _make_pair_reader(pairs: Array, layout: Layout, encoder: _ClassEncoder) -> Callable[[Box], Array]:
    rows = check_row_numbers(pairs[:, 0], layout.n_rows, _OPTION)
    codes = encoder.encode_array(pairs[:, 1])
    rows, codes = np.unique(np.c_[rows, codes][codes > 0], axis=0).T
    repeated = rows[1:][rows[1:] == rows[:-1]]
    if len(repeated):
        raise InputError(
            f"The hints contradict each other: they give row {repeated[0]} two labels. Correct {_OPTION}."
        )

    def read_codes(box: Box) -> Array:
        first_and_last = np.ravel_multi_index(np.c_[box.start, np.subtract(box.stop, 1)], layout.grid)
        between = slice(*np.searchsorted(rows, first_and_last + np.array([0, 1])))
        # On a grid of several axes, a row may lie between the box's first and last, and yet outside it.
        indices = np.transpose(np.unravel_index(rows[between], layout.grid))
        in_box = ((indices >= box.start) & (indices < box.stop)).all(axis=1)
        box_codes = np.zeros(box.size, np.uint16)
        box_codes[box.locate_rows(rows[between][in_box], layout.grid)] = codes[between][in_box]
        return box_codes

    return read_codes


def check_row_numbers(numbers: Any, n_rows: int, option: str) -> Array:
    """Return the numbers as integers, after checking that each is a row of the input."""
    try:
        rows = np.asarray(numbers, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{option} must be a CSV file, or pairs that name rows by whole numbers.") from None
    not_whole = rows[~np.isfinite(rows) | (rows != np.round(rows))]
    if len(not_whole):
        raise InputError(f"{option} holds {not_whole[0]}, which is not a whole number.")
    outside = rows[(rows < 0) | (rows >= n_rows)]
    if len(outside):
        raise InputError(
            f"{option} names row {outside[0]:.0f}, which is out of range: "
            f"the input's rows are numbered from 0 to {n_rows - 1}."
        )
    return rows.astype(np.int64)


def read_pairs(path: str | os.PathLike[str], option: str) -> Array:
    """Return the numbers in a file of hints, shape (n_lines, 2)."""
    pairs = _parse_lines(path, option, _NUMBER, "two whole numbers, as in 12,7")
    return np.array(list(pairs), np.float64).reshape(-1, 2)


def _read_label_file(path: str | os.PathLike[str]) -> list[tuple[float, str]]:
    """Return each line's row number, and its label as it is written."""
    lines = _parse_lines(path, _OPTION, _TEXT, 'a row\'s number and its label, as in 12,7 or 12,"oak, red"')
    return [(float(row), bare or (quoted or "").replace('""', '"')) for row, quoted, bare in lines]


def _parse_lines(
    path: str | os.PathLike[str], option: str, second: str, form: str
) -> Iterator[tuple[Any, ...]]:
    """Yield the groups of each line, which holds a number and then the pattern `second`. Skip any header.

    `form` describes a valid line, for the error message.
    """
    lines = _read_lines(path, option)
    if not lines:
        return
    first_line = lines[0][1]
    pattern = rf"{_NUMBER}{_SEPARATOR}{second}[\s,;|]*"
    # pandas and R write their own index first, under an empty name. If only one column follows it, the index
    # is the row number. Otherwise it is skipped.
    has_index = re.match(r'("")?[,;|\t]', first_line)
    if has_index and len(re.findall(r"[,;|\t]", first_line)) > 1:
        pattern = rf"[^,;|\t]*{_SEPARATOR}{pattern}"
    has_header = has_index or not re.search(rf"(^|[,;|\t] *){_NUMBER}({_SEPARATOR}|$)", first_line)
    pair = re.compile(pattern)
    for number, line in lines[1:] if has_header else lines:
        match = pair.fullmatch(line)
        if not match:
            raise InputError(
                f"{option}: line {number} of {path} reads {line[:60]!r}. Each line must hold {form}."
            )
        yield match.groups()


def _read_lines(path: str | os.PathLike[str], option: str) -> list[tuple[int, str]]:
    """Return the lines that are neither blank nor comments, each with its line number."""
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"{option}: cannot read {path}: {error.strerror}. Give a local CSV file.") from None
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    numbered = enumerate(content.decode(encoding, "replace").splitlines(), start=1)
    return [(number, line.strip(" ")) for number, line in numbered if not re.match(r" *#|[\s,;|]*$", line)]
