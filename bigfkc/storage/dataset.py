"""A source of rows, together with what else is known of each row.

A format only has to read values. Weights, values that mean "missing", a model's order of genes, a mask,
batches and known labels are all added here, so they work alike for every format.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bigfkc.errors import InputError, join_names
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.cf_conventions import is_nodata
from bigfkc.storage.places.location import Location
from bigfkc.storage.row_codes import RowCodes, iter_slabs
from bigfkc.storage.source import BATCH, MIB, AbsentChunks, Layout, Rows, Source
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr

# Staged rows and weights go in a group. A plain folder would make Zarr warn whoever lists the result.
_EMPTY_GROUP = b'{"zarr_format": 3, "node_type": "group"}'


@dataclass(frozen=True, eq=False)
class _MissingValues:
    """The cells that are read as NaN."""

    marks: Array  # (n_features,): the value that means missing in each feature, or NaN
    absent: tuple[AbsentChunks, ...]  # a row is missing if it lies in an absent chunk of each of these

    def apply(self, values: Any, box: Box, dtype: np.dtype[Any]) -> Any:
        values = values.astype(dtype)  # This copies them, since they may be the caller's array.
        if isinstance(values, np.ndarray):
            cells, marks = values, self.marks
        else:
            cells, marks = values.data, self.marks[values.indices]
        for mark in np.unique(self.marks[~np.isnan(self.marks)]).tolist():
            cells[is_nodata(cells, mark) & (marks == mark)] = np.nan
        if self.absent:
            values[np.all([chunks.flag_rows(box) for chunks in self.absent], axis=0)] = np.nan
        return values

    def part(self, box: Box) -> Self:
        return replace(self, absent=tuple(chunks.part(box) for chunks in self.absent))


@dataclass(frozen=True, eq=False)
class _GeneOrder:
    """Where the input's genes go among a model's. A gene that the input lacks gets no entry."""

    input_columns: Array
    model_columns: Array

    def apply(self, values: Any, n_genes: int) -> Any:
        from scipy.sparse import csr_array

        shared = csr_array(values[:, self.input_columns]).sorted_indices()
        parts = shared.data, self.model_columns[shared.indices], shared.indptr
        return csr_array(parts, shape=(values.shape[0], n_genes))


@dataclass(frozen=True, eq=False)
class Dataset(Source):
    """A format's source, `rows`, with the optional parts that the `with_...` functions add to it."""

    layout: Layout
    rows: Source
    weights: Source | None = None
    missing: _MissingValues | None = None
    genes: _GeneOrder | None = None
    mask: RowCodes | None = None  # flags the rows that count
    batches: RowCodes | None = None
    known: RowCodes | None = None  # the code of each row's known class, or 0 if it has none
    label_by_code: Array | None = None

    def read(self, box: Box) -> Rows:
        inside = self.read_mask(box) if self.mask else None
        given = {BATCH: self.batches.read(box)} if self.batches else {}
        if self.known and self.label_by_code is not None:
            codes = self.known.read(box)
            if codes.any():
                given["labels"] = self.label_by_code[codes]
        if inside is not None and not inside.any():  # A box that is wholly masked need not be read.
            weights = np.zeros(box.size) if self.layout.weighted else None
            return Rows(self._make_zeros(box.size), weights, inside, given)

        rows = self.rows.read(box)
        values, weights = rows.values, rows.weights
        if self.missing:
            values = self.missing.apply(values, box, self.layout.dtype)
        if self.genes:
            values = self.genes.apply(values, self.layout.n_features)
        if self.weights:
            weights = self.weights.read(box).values[:, 0].astype(np.float64)
        if inside is None or inside.all():
            inside = rows.inside
        return Rows(values, weights, inside, rows.given | given)

    def read_mask(self, box: Box) -> Array:
        return self.mask.read(box) if self.mask else self.rows.read_mask(box)

    def as_stored(self) -> Source:
        return self.rows.as_stored()

    def unpack_value(self, stored: float) -> Array:
        return self.rows.unpack_value(stored)

    def fingerprint(self) -> dict[str, Any]:
        fingerprint = dict(self.rows.fingerprint())
        if self.weights:
            fingerprint["weights"] = self.weights.fingerprint()
        if self.mask:
            fingerprint["mask"] = self.layout.fingerprint["mask"]
        if self.batches:
            fingerprint["batches"] = self.layout.fingerprint["batches"]
        return fingerprint

    def part(self, box: Box) -> Self:
        names = ("rows", "weights", "missing", "mask", "batches", "known")
        parts = {name: getattr(self, name) for name in names}
        return replace(self, **{name: part.part(box) for name, part in parts.items() if part})

    def check_visible(self) -> None:
        for source in self._sources:
            source.check_visible()

    def describe_grid(self, result: "zarr.Group") -> dict[str, Any]:
        return self.rows.describe_grid(result)

    def staging_reason(self, blocks: Blocks) -> str | None:
        reasons = (source.staging_reason(blocks) for source in self._sources)
        return next(filter(None, reasons), None)

    def stage(self, where: Location, blocks: Blocks) -> Self:
        if self.weights is None:
            return replace(self, rows=self.rows.stage(where, blocks))

        def stage_if_slow(source: Source, name: str) -> Source:
            return source.stage(where / name, blocks) if source.staging_reason(blocks) else source

        where.put("zarr.json", _EMPTY_GROUP)
        rows = stage_if_slow(self.rows, "rows")
        weights = stage_if_slow(self.weights, "weights")
        return replace(self, rows=rows, weights=weights)

    def read_bytes(self, blocks: Blocks) -> int:
        return sum(source.read_bytes(blocks) for source in self._sources) + self._extra_read_bytes(blocks)

    def staging_bytes(self, blocks: Blocks) -> int:
        slow = [source for source in self._sources if source.staging_reason(blocks)]
        return max((source.staging_bytes(blocks) for source in slow), default=0)

    def staged_read_bytes(self, blocks: Blocks) -> int:
        reads = (
            source.staged_read_bytes(blocks) if source.staging_reason(blocks) else source.read_bytes(blocks)
            for source in self._sources
        )
        return sum(reads) + self._extra_read_bytes(blocks)

    @property
    def _sources(self) -> list[Source]:
        return [self.rows, self.weights] if self.weights else [self.rows]

    def _extra_read_bytes(self, blocks: Blocks) -> int:
        """Return the memory that `read` takes for one block, on top of what its sources take."""
        weights = 8 * blocks.rows if self.weights else 0
        copy_of_values = 2 * blocks.rows * self.layout.row_bytes
        decoded_codes = 3 * blocks.rows + 2 * MIB
        n_copies = sum(part is not None for part in (self.missing, self.genes))
        n_codes = sum(part is not None for part in (self.mask, self.batches, self.known))
        return weights + n_copies * copy_of_values + n_codes * decoded_codes

    def _make_zeros(self, n_rows: int) -> Any:
        shape = n_rows, self.layout.n_features
        if self.layout.sparse_density is None:
            return np.zeros(shape, self.layout.dtype)
        from scipy.sparse import csr_array

        return csr_array(shape, dtype=self.layout.dtype)


def extend_source(source: Source, layout: Layout, **parts: Any) -> Dataset:
    """Return the source as a dataset with these parts. They replace any parts of the same names."""
    if isinstance(source, Dataset):
        return replace(source, layout=layout, **parts)
    return Dataset(layout, source, **parts)


def with_weights(source: Source, weights: Source | None) -> Source:
    if weights is None:
        return source
    layout, weights_layout = source.layout, weights.layout
    if weights_layout.grid != layout.grid or weights_layout.n_features != 1:
        shape = weights_layout.grid
        if weights_layout.n_features != 1:
            shape = (*shape, weights_layout.n_features)
        raise InputError(
            f"The weights have the shape {shape}, but the rows of {layout.name} have the shape "
            f"{layout.grid}. Give one weight for each row."
        )
    layout = replace(
        layout,
        weighted=True,
        warnings=tuple(dict.fromkeys(layout.warnings + weights_layout.warnings)),
        fingerprint=layout.fingerprint | {"weights": weights_layout.fingerprint},
        library_bytes=max(layout.library_bytes, weights_layout.library_bytes),
        locations=tuple(dict.fromkeys(layout.locations + weights_layout.locations)),
    )
    return extend_source(source, layout, weights=weights)


def with_missing_values(source: Source, nodata: float | None, *, absent: bool) -> Source:
    """Read the value `nodata` as missing and, if `absent`, the rows that lie wholly in absent chunks."""
    layout = source.layout
    if nodata == 0 and layout.sparse_density is not None:
        raise InputError(f"{layout.name} is sparse, so nearly every row holds a 0. Leave --nodata out.")
    marks = np.full(layout.n_features, np.nan) if nodata is None else source.unpack_value(nodata)
    if layout.kinds:
        marks = np.where(np.equal(layout.kinds, "number"), marks, np.nan)
    absent_chunks = layout.absent if absent else ()
    if np.isnan(marks).all() and not absent_chunks:
        return source
    layout = replace(layout, dtype=np.promote_types(layout.dtype, np.float32))
    return extend_source(source, layout, missing=_MissingValues(marks, absent_chunks))


def with_mask(source: Source, inside: RowCodes, condition: str, library_bytes: int) -> Source:
    """Count only the rows that `inside` flags. `condition` tells the log what those rows have in common."""
    layout = source.layout
    n_inside = sum(np.count_nonzero(inside.read(box)) for _, box in iter_slabs(layout.grid))
    layout = replace(
        layout,
        rows_masked=layout.n_rows - int(n_inside),
        notes=(*layout.notes, f"{n_inside:,} of {layout.n_rows:,} rows {condition}; the others get -1."),
        fingerprint=layout.fingerprint | {"mask": inside.digest()},
        library_bytes=max(layout.library_bytes, library_bytes) + inside.nbytes,
    )
    return extend_source(source, layout, mask=inside)


def with_genes_of_model(source: Source, genes: Sequence[str], clustered: Array) -> Source:
    """Arrange the source's counts in the order of a model's `genes`. `clustered` indexes those it uses."""
    layout = source.layout
    column_by_key = {key: column for column, key in enumerate(_number_repeats(layout.feature_names or ()))}
    input_columns = np.array([column_by_key.get(key, -1) for key in _number_repeats(genes)])
    absent = np.flatnonzero(input_columns < 0)
    present = np.flatnonzero(input_columns >= 0).astype(np.int32)

    n_clustered_absent = int(np.isin(clustered, absent).sum())
    examples = join_names((genes[column] for column in absent.tolist()), 5)
    message = (
        f"{layout.name} lacks {len(absent):,} of the model's {len(genes):,} genes, and "
        f"{n_clustered_absent:,} of the {len(clustered):,} that are clustered ({examples})."
    )
    if 2 * len(absent) > len(genes) or 2 * n_clustered_absent > len(clustered):
        raise InputError(f"{message} Name its genes as the fitted ones were, or cluster it by itself.")
    warnings = (f"{message} Its rows are placed by the others.",) if len(absent) else ()
    layout = replace(
        layout,
        n_features=len(genes),
        feature_names=tuple(genes),
        kinds=None,
        sparse_density=(layout.sparse_density or 1) * layout.n_features / len(genes),
        lacking_genes=absent if len(absent) else None,
        warnings=layout.warnings + warnings,
    )
    return extend_source(source, layout, genes=_GeneOrder(input_columns[present], present))


def _number_repeats(names: Sequence[str]) -> list[tuple[str, int]]:
    """Pair each name with the number of times that it came before, so that repeated names match in order."""
    seen: Counter[str] = Counter()
    keys = []
    for name in names:
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys
