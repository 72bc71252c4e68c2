"""What every input looks like to the engine, whatever its format.

An input is a `Source`: a `Layout` that describes it, and a `read` method that returns the `Rows` in a box.
A format opens one from the input and a `Selection`, which holds the user's options. To add a format, read
`Source` and `Layout` here, and then `inputs.py`, which chooses the reader.
"""

import copy
import hashlib
import math
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bigfkc.errors import InputError, unknown_name
from bigfkc.storage.blocks import Blocks, Box, Shape
from bigfkc.values import Array, Value

if TYPE_CHECKING:
    import zarr

    from bigfkc.storage.formats.arrays import StoredArray
    from bigfkc.storage.places.location import Location


MIB = 2**20
ROW_NAMES = "obs_names"  # the name of the rows' names, both in a result and among an input's columns
BATCH = "batch"  # the key of the rows' batch codes in `Rows.given`
PERIODS = {"hour": 24.0, "weekday": 7.0, "season": 365.25}  # the cyclic kinds of feature, and their periods
DEGREES = {"latitude": (-90, 90), "longitude": (-180, 360)}  # the geographic kinds, and their ranges


class Source(ABC):
    """An input whose rows are read a box at a time.

    A reader has to provide only `layout` and `read`. It must be small, since it is pickled and sent to the
    workers, and several threads may read it at once. It need not apply masks, `--nodata`, batches or
    weights, because `Dataset` adds those to any source.

    The other methods are optional. Override one where its default does not suit the format:

    - `read_bytes`, if decoding takes more memory than two copies of a chunk;
    - `part`, if the source holds its data in memory, or a long list of files;
    - `check_visible`, if the workers open files;
    - `unpack_value`, if the stored values are scaled or offset as they are read;
    - `describe_grid`, if the rows have coordinates;
    - `staging_reason` and `stage`, and perhaps `staging_bytes` and `staged_read_bytes`, if a box can be slow
      to read. The input is then staged, which means that it is copied once into Zarr. See `staging.py`.
    """

    layout: "Layout"

    @abstractmethod
    def read(self, box: Box) -> "Rows":
        """Return the box's rows, in C order.

        Raise InputError for damaged data, and OSError for a transient error, after which it is called again.
        """

    def read_bytes(self, blocks: Blocks) -> int:
        """Return the peak memory of reading one block."""
        layout = self.layout
        chunk_rows = max(blocks.rows, math.prod(map(min, layout.chunks, layout.grid)))
        encoded_and_decoded_rows = 2 * chunk_rows
        return (blocks.rows + encoded_and_decoded_rows) * layout.n_features * layout.dtype.itemsize

    def part(self, box: Box) -> "Source":
        """Return a source that can read at least this box. It is all that a worker is sent."""
        return self

    def check_visible(self) -> None:  # noqa: B027
        """Raise OSError or InputError if this process cannot reach the data. It runs on each worker."""

    def unpack_value(self, stored: float) -> Array:
        """Return what `read` gives for this stored value in each feature, shape (n_features,).

        `--nodata` is matched by it. Return NaN for a feature whose reader applies `--nodata` itself.
        """
        return np.full(self.layout.n_features, float(stored))

    def describe_grid(self, result: "zarr.Group") -> dict[str, Any]:
        """Write the grid's coordinates and CRS into the result, and return attributes for its row arrays."""
        return {}

    def staging_reason(self, blocks: Blocks) -> str | None:
        """Return why reading these blocks in place would be slow, or None if they need no staging."""
        return None

    def stage(self, where: "Location", blocks: Blocks) -> "Source":
        """Copy the rows once into Zarr at `where`, or reuse a finished copy, and return a source for it."""
        raise NotImplementedError

    def staging_bytes(self, blocks: Blocks) -> int:
        """Return the peak memory of `stage`."""
        return self.read_bytes(blocks)

    def staged_read_bytes(self, blocks: Blocks) -> int:
        """Return the `read_bytes` of the source that `stage` would return."""
        return 4 * blocks.rows * self.layout.row_bytes

    # A format does not need to override the remaining methods.

    def read_mask(self, box: Box) -> Array:
        """Flag the box's rows that no mask leaves out, without reading them."""
        return np.ones(box.size, bool)

    def as_stored(self) -> "Source":
        """Return the rows as the format gives them, before any mask, `--nodata` or embedding."""
        return self

    def fingerprint(self) -> dict[str, Any]:
        """Return JSON that changes whenever the data does. Data in memory is hashed, but no file is read."""
        layout = self.layout
        if layout.locations or "content" in layout.fingerprint:
            return layout.fingerprint
        digest = hashlib.sha256()
        for box in Blocks.from_chunks(layout.grid, layout.chunks, layout.count_rows_in(16 * MIB)):
            rows = self.read(box).values
            for part in [rows] if layout.sparse_density is None else [rows.indptr, rows.indices, rows.data]:
                digest.update(np.ascontiguousarray(part).data)
        return layout.fingerprint | {"content": digest.hexdigest()}

    def with_layout(self, **fields: Any) -> Self:
        """Return a source of the same rows, with these fields of the layout changed."""
        other = copy.copy(self)
        vars(other)["layout"] = replace(self.layout, **fields)
        return other


@dataclass(frozen=True)
class Conventions:
    """How an input was read where its content left that open. A result stores these for later readers."""

    decimal: str | None = None  # the decimal mark of a text table
    day_first: dict[str, bool] = field(default_factory=dict)  # whether each column's dates begin with the day
    absent_chunks: str = "missing"  # whether a chunk that is not stored is "missing", or holds the "fill"
    # Whether to read as earlier releases did, so that their models go on giving the same labels. A level is
    # then its exact text, a partition's level is its number, and a raster's sidecar files and Sentinel-2's
    # metadata are ignored.
    literal: bool = False
    # Whether Sentinel-2's bands are also recognised as GeoTIFFs and behind a VRT, and lose saturated pixels.
    any_sentinel2: bool = True

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> Self:
        """Return the conventions with which a result's input was read."""
        stored = header["input"].get("conventions", {"absent_chunks": "fill", "literal": True})
        return cls(**{"any_sentinel2": False} | stored)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What is known of an input before its rows are read.

    A reader must give the first five fields, and also `locations` and `fingerprint` if it reads files. The
    rest are optional. Those marked "driver only" are dropped when the layout is sent to a worker.
    """

    # Required.
    name: str  # for messages and the report, so it must never hold credentials
    grid: Shape  # the shape of the labels: (n_rows,) for a table, or (height, width) for an image
    n_features: int
    dtype: np.dtype[Any]  # of the values that `read` returns
    chunks: Shape  # the part of the grid that is decoded at once, or all ones if any range is cheap to read

    # Required of an input in files. With no locations, the data is taken to be in memory, and is hashed.
    locations: tuple["Location", ...] = ()  # the files or folders that the input occupies
    fingerprint: dict[str, Any] = field(default_factory=dict)  # JSON that changes whenever the files do

    # Optional: what the reader knows of the data.
    feature_names: tuple[str, ...] | None = None
    dims: tuple[str, ...] | None = None  # the names of the grid's axes
    row_names: "StoredArray | None" = field(default=None, compare=False)  # as of AnnData's cells; driver only
    sparse_density: float | None = None  # stored entries / cells; set it exactly when `read` returns CSR
    default_scale: str = "none"  # the default of --scale: "standard" if the features may have unlike units
    holds_counts: bool | None = None  # whether many genes' values look like raw counts; None for other data
    # For a table, the kind of each feature: "number", "category" (read as a hash of its level), "time" (read
    # as seconds since 1970), or a key of PERIODS or DEGREES.
    kinds: tuple[str, ...] | None = None
    # Required with categories. Given ascending row numbers, it returns each category's levels. Driver only.
    levels_at: Callable[[Array], dict[str, list[str | None]]] | None = field(default=None, compare=False)
    # One for each array that holds features, provided that every one of them lacks chunks. Driver only.
    absent: tuple["AbsentChunks", ...] = field(default=(), compare=False)
    segments: "Segments | None" = field(default=None, compare=False)  # if the input can grow; driver only
    conventions: Conventions = field(default_factory=Conventions)
    library_bytes: int = 0  # the resident memory that the format's library adds to a process
    notes: tuple[str, ...] = ()  # what was chosen on the user's behalf, for the log
    warnings: tuple[str, ...] = ()

    # Set later, by the functions of `dataset.py` or by the engine. A reader leaves these alone.
    weighted: bool = False  # whether `read` returns weights
    as_counts: bool = False  # whether the rows will be normalised as counts
    min_depth: float = 0.0  # A row whose counts sum to less is skipped.
    keeps_missing: bool = False  # whether a row with missing cells is usable, since they will be imputed
    has_missing_levels: bool = False  # whether a missing category is a value, as in earlier releases' models
    rows_masked: int = 0  # the number of rows that --mask, --where or --within leaves out
    lacking_genes: Array | None = field(
        default=None, compare=False
    )  # those of a model's genes that are not here
    batches: "Batches | None" = field(default=None, compare=False)
    texts: "Texts | None" = field(default=None, compare=False)  # the texts that the rows embed; driver only

    def __getstate__(self) -> dict[str, Any]:
        # The driver's fields may refer to a whole data frame.
        return vars(self) | {
            "levels_at": None,
            "row_names": None,
            "absent": (),
            "segments": None,
            "texts": None,
        }

    @property
    def is_mixed(self) -> bool:
        """Whether any feature is of another kind than a plain number."""
        return any(kind != "number" for kind in self.kinds or ())

    @property
    def is_list_column(self) -> bool:
        """Whether the features are the entries of a table's column of lists, such as embeddings."""
        return self.kinds is not None and self.feature_names is None

    @property
    def has_categories(self) -> bool:
        return "category" in (self.kinds or ())

    @property
    def n_rows(self) -> int:
        return math.prod(self.grid)

    @property
    def n_inside(self) -> int:
        """The number of rows that no mask leaves out."""
        return self.n_rows - self.rows_masked

    @property
    def row_bytes(self) -> int:
        """The mean size of a row as `read` returns it."""
        if self.sparse_density is None:
            return self.n_features * self.dtype.itemsize
        indptr_bytes = 8
        entry_bytes = self.dtype.itemsize + 4  # a value and its column index
        return indptr_bytes + math.ceil(self.sparse_density * self.n_features * entry_bytes)

    def count_rows_in(self, n_bytes: int) -> int:
        """Return how many rows fit in this many bytes, and at least 1."""
        return max(1, n_bytes // self.row_bytes)


@dataclass(frozen=True, eq=False)
class Segments(Value, name="segments"):
    """The stretches of the first axis that are stored apart: a table's files, or an array's chunks.

    A segment whose version is unchanged holds the same rows, whatever has been added to the input.
    """

    lengths: Array  # (n_segments,) int64
    versions: Array  # (n_segments,) int64: a digest of the sizes and times of its objects, or 0 if unknown
    files: tuple[str, ...] = ()  # the URL of each, if they are files

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def bounds(self) -> Array:
        """Where each segment begins, and the last ends."""
        return np.r_[0, np.cumsum(self.lengths)].astype(np.int64)

    def select(self, indices: Array) -> Self:
        files = tuple(self.files[index] for index in indices) if self.files else ()
        return type(self)(self.lengths[indices], self.versions[indices], files)

    def find_same_spans(self, other: Self) -> Array:
        """Return, for each segment, the index of the other's segment of the same rows, or -1."""
        bounds, others = self.bounds, other.bounds
        indices = np.searchsorted(others, bounds[:-1]).clip(max=len(other) - 1)
        is_same = (others[indices] == bounds[:-1]) & (others[indices + 1] == bounds[1:])
        return np.where(is_same, indices, -1)


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows of one box, as `Source.read` returns them. A format usually gives only `values`."""

    values: Any  # (n_rows, n_features): a NumPy array of real numbers or a SciPy CSR array; NaN where missing
    weights: Array | None = None  # (n_rows,)
    inside: Array | None = None  # (n_rows,) flags; a row that is not flagged is skipped, whatever it holds
    given: dict[str, Array] = field(default_factory=dict)  # per-row outputs that are already known, by name


@dataclass(frozen=True)
class Selection:
    """Which values of an input to cluster. All but `kinds` and `conventions` are options of the same name."""

    array: str | None = None
    columns: tuple[str, ...] | None = None
    feature_dim: str | None = None
    weights: str | None = None
    all_columns: bool = False
    exclude: tuple[str, ...] = ()
    kinds: dict[str, str] | None = None  # the kinds of a model's columns, by name; any other is a number
    mask: str | None = None
    label_column: str | None = None  # never a feature, if the input has such a column
    nodata: float | None = None
    conventions: Conventions = field(default_factory=lambda: Conventions(absent_chunks="fill"))
    batch: str | None = None  # never a feature
    text: str | None = None  # if given, the only feature

    def is_label_or_batch(self, name: str) -> bool:
        """Return whether this column holds the known labels or the batches, and so is not a feature."""
        return fold_name(name) in (fold_name(column) for column in (self.label_column, self.batch) if column)


@dataclass(frozen=True, eq=False)
class Batches:
    """The batches of `--batch`. A row's code is the index of its batch in `levels`."""

    column: str
    levels: tuple[str, ...]
    sizes: Array  # (n_batches,): the number of rows in each that lie inside the mask
    codes: Any  # `RowCodes` on the driver, and None on the workers

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"codes": None}

    def read_codes(self, numbers: Array, grid: Shape) -> Array:
        """Return the codes of the rows with these ascending numbers."""
        assert self.codes is not None
        tiles = Blocks(grid, self.codes.tile)
        tile_indices = tiles.find_blocks(numbers)
        codes = np.empty(len(numbers), int)
        for index in np.unique(tile_indices):
            box = tiles[index]
            in_tile = tile_indices == index
            codes[in_tile] = self.codes.read(box)[box.locate_rows(numbers[in_tile], grid)]
        return codes


@dataclass(frozen=True, eq=False)
class Texts:
    """The column of `--text`, and the model that embeds it."""

    column: str
    model: Any  # a `TextModel`
    reader: Callable[[], Callable[[Box], list[str]]]  # opens a reader, which must be given boxes in order
    is_new_fit: bool  # if so, the user can still choose another model


@dataclass(frozen=True, eq=False)
class AbsentChunks:
    """The chunks of the grid in which an array has none of its features stored."""

    flags: Array  # one for each chunk; an axis along which the array is repeated has the length 1
    shape: Shape  # of a chunk
    first: Shape  # the index of the chunk that the first flag stands for

    def flag_rows(self, box: Box) -> Array:
        """Flag the box's rows that lie in an absent chunk."""
        return self.flags[np.ix_(*self._find_flags(box))].ravel()

    def part(self, box: Box) -> Self:
        spans = [slice(int(indices[0]), int(indices[-1]) + 1) for indices in self._find_flags(box)]
        first = tuple(offset + span.start for offset, span in zip(self.first, spans, strict=True))
        return replace(self, flags=self.flags[tuple(spans)], first=first)

    def _find_flags(self, box: Box) -> list[Array]:
        """Return, for each axis, the index into `flags` of each of the box's positions."""
        axes = zip(box.start, box.stop, self.shape, self.first, self.flags.shape, strict=True)
        return [
            (np.arange(start, stop) // step - offset).clip(max=n_flags - 1)
            for start, stop, step, offset, n_flags in axes
        ]


def find_positions(wanted: Sequence[str], known: Sequence[str], kind: str = "column") -> list[int]:
    """Return the position in `known` of each column, variable or gene that the user named.

    Letter case and surrounding spaces count only where they tell two names apart.
    """
    if not wanted:
        raise InputError(f"No {kind} is named. Name at least one, or leave --columns out.")
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for position, name in enumerate(known):
        exact.setdefault(name, []).append(position)
        loose.setdefault(fold_name(name), []).append(position)
    if list(wanted) == list(known):
        return list(range(len(known)))  # Gene names may repeat, and `predict` asks for them all.
    chosen = []
    for name in map(str, wanted):
        matches = exact.get(name) or loose.get(fold_name(name))
        if not matches:
            raise unknown_name(kind, name, known)
        if len(matches) > 1:
            raise InputError(f"{len(matches)} {kind}s are called {name!r}. Give each a name of its own.")
        chosen.append(matches[0])
    if repeated := [known[position] for position, count in Counter(chosen).items() if count > 1]:
        raise InputError(f"The {kind} {repeated[0]!r} is named twice. Name it once.")
    return chosen


def fold_name(name: str) -> str:
    """Return the form in which names are compared: normalised, trimmed and without letter case."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def make_unique_names(names: Sequence[str]) -> list[str]:
    """Return unique names for a table's columns: `column3` for an unnamed third, `a_1` for a second `a`."""
    taken: dict[str, None] = {}
    for position, name in enumerate(names):
        unique = stem = name or f"column{position + 1}"
        repeat = 0
        while unique in taken:
            repeat += 1
            unique = f"{stem}_{repeat}"
        taken[unique] = None
    return list(taken)


def is_named_frame(data: Any) -> bool:
    """Return whether the data has named columns, unlike an array or a frame that was made from one."""
    return hasattr(data, "columns") and all(isinstance(name, str) for name in data.columns)


def has_non_numeric_columns(frame: Any) -> bool:
    """Return whether a pandas or polars frame has a column whose type says that it holds no numbers."""
    prefixes = ("categor", "enum", "str", "large_str", "dictionary", "date", "time", "duration")
    return any(str(dtype).lower().startswith(prefixes) for dtype in getattr(frame, "dtypes", ()))
