"""What every input looks like to the engine, whatever its format.

MERGED storage.conventions: How an input was read where its own content left that open. A result keeps this for whatever reads next.

MERGED storage.formats.columns: Finding the columns, variables or genes that the user named.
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
from bigfkc.values import Array

if TYPE_CHECKING:
    import zarr

    from bigfkc.storage.formats.arrays import StoredArray
    from bigfkc.storage.places.location import Location


@dataclass(frozen=True)
class Conventions:
    decimal: str | None = None  # the mark of a text table
    day_first: dict[str, bool] = field(default_factory=dict)  # by column
    absent_chunks: str = "missing"
    # The readers of earlier releases, whose models must go on labelling as they did: a level is its exact
    # text, a partition's is its number, and a raster's sidecars and Sentinel-2's metadata are not looked at.
    literal: bool = False

    @classmethod
    def of(cls, header: dict[str, Any]) -> Self:
        """Those of a result's own input."""
        return cls(**header["input"].get("conventions", {"absent_chunks": "fill", "literal": True}))


MIB = 2**20
ROW_NAMES = "obs_names"  # in a result, and among the named columns
PERIODS = {"hour": 24.0, "weekday": 7.0, "season": 365.25}  # of the kinds of feature that lie on a circle
DEGREES = {"latitude": (-90, 90), "longitude": (-180, 360)}  # the kinds that make a place, and their ranges
BATCH = "batch"  # among what is given with rows


@dataclass(frozen=True)
class Selection:
    """Which numbers of an input to cluster: the options of the same names."""

    array: str | None = None
    columns: tuple[str, ...] | None = None
    feature_dim: str | None = None
    weights: str | None = None
    all_columns: bool = False
    exclude: tuple[str, ...] = ()
    kinds: dict[str, str] | None = None  # by name, as a model reads them; it reads the others as numbers
    mask: str | None = None
    label_column: str | None = None  # no feature, if the input has such a column
    nodata: float | None = None
    conventions: Conventions = field(default_factory=lambda: Conventions(absent_chunks="fill"))
    batch: str | None = None  # no feature either
    text: str | None = None  # the only feature

    def sets_aside(self, name: str) -> bool:
        return folded(name) in (folded(column) for column in (self.label_column, self.batch) if column)


@dataclass(frozen=True, eq=False)
class Batches:
    column: str
    levels: tuple[str, ...]
    sizes: Array  # in rows
    codes: Any  # `RowCodes` on the driver, and None on the workers

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"codes": None}

    def at(self, numbers: Array, grid: Shape) -> Array:
        """The batches of these ascending rows."""
        assert self.codes is not None
        blocks, found = Blocks(grid, self.codes.tile), np.empty(len(numbers), int)
        holders = blocks.holding(numbers)
        for index in np.unique(holders):
            box, here = blocks[index], holders == index
            found[here] = self.codes.read(box)[box.positions(numbers[here], grid)]
        return found


@dataclass(frozen=True, eq=False)
class Texts:
    column: str
    model: Any  # the TextModel that embeds them
    reader: Callable[[], Callable[[Box], list[str]]]  # boxes are asked for in order


@dataclass(frozen=True, eq=False)
class Rows:
    values: Any  # (n, n_features): a NumPy array of real numbers or a SciPy CSR array; NaN where missing
    weights: Array | None = None  # (n,)
    inside: Array | None = None  # (n,); the other rows are skipped, whatever they hold
    given: dict[str, Array] = field(default_factory=dict)  # outputs that are known already, by their names


@dataclass(frozen=True, eq=False)
class AbsentChunks:
    """Where on the grid an array has none of its features stored."""

    flags: Array  # one for each chunk; an axis along which the array is repeated has the length 1
    shape: Shape  # of a chunk
    first: Shape  # the chunk of the first flag

    def hold(self, box: Box) -> Array:
        """Which of the box's rows."""
        return self.flags[np.ix_(*self._under(box))].ravel()

    def part(self, box: Box) -> Self:
        spans = [slice(int(along[0]), int(along[-1]) + 1) for along in self._under(box)]
        first = tuple(at + span.start for at, span in zip(self.first, spans, strict=True))
        return replace(self, flags=self.flags[tuple(spans)], first=first)

    def _under(self, box: Box) -> list[Array]:
        axes = zip(box.start, box.stop, self.shape, self.first, self.flags.shape, strict=True)
        return [(np.arange(a, b) // step - at).clip(max=n - 1) for a, b, step, at, n in axes]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What is known of an input before its rows are read."""

    name: str  # for messages and the report; never holds credentials
    grid: Shape  # the shape of the labels: (n_rows,) for a table
    n_features: int
    dtype: np.dtype[Any]  # of the values that `read` returns
    chunks: Shape  # the part of the grid that is decoded at once; ones if any range is cheap
    feature_names: tuple[str, ...] | None = None
    # Of a table's features: a number, a category (as a hash of its level), a time (in seconds since 1970), or
    # one of PERIODS or DEGREES. The driver alone can ask for each category's level in some ascending rows.
    kinds: tuple[str, ...] | None = None
    levels_at: Callable[[Array], dict[str, list[str | None]]] | None = field(default=None, compare=False)
    dims: tuple[str, ...] | None = None  # names of the grid's axes
    row_names: "StoredArray | None" = field(default=None, compare=False)  # of cells; on the driver alone
    default_scale: str = "none"
    holds_counts: bool = False  # whether it looks like the raw counts of many genes
    as_counts: bool = False  # whether the rows will be normalised as counts
    lacking: Array | None = field(default=None, compare=False)  # a model's genes that this input lacks
    batches: Batches | None = field(default=None, compare=False)
    texts: Texts | None = field(default=None, compare=False)  # that the rows embed; on the driver alone
    weighted: bool = False
    keeps_missing: bool = False  # whether a row with missing cells is usable, since they will be imputed
    rows_masked: int = 0  # that --mask, --where or --within leaves out
    notes: tuple[str, ...] = ()  # what was chosen on the user's behalf, for the log
    warnings: tuple[str, ...] = ()
    fingerprint: dict[str, Any] = field(default_factory=dict)  # JSON; see Source.fingerprint
    library_bytes: int = 0  # resident size that the format's library adds to a process
    locations: tuple["Location", ...] = ()  # what the input occupies; none for data in memory
    sparse_density: float | None = None  # stored entries / cells, if `read` returns CSR
    conventions: Conventions = field(default_factory=Conventions)
    # One for each array that holds features, if every one lacks chunks. On the driver alone.
    absent: tuple[AbsentChunks, ...] = field(default=(), compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "levels_at": None,
            "row_names": None,
            "absent": (),
            "texts": None,
        }  # they may hold a whole frame

    @property
    def is_mixed(self) -> bool:
        return any(kind != "number" for kind in self.kinds or ())

    @property
    def has_categories(self) -> bool:
        return "category" in (self.kinds or ())

    @property
    def n_rows(self) -> int:
        return math.prod(self.grid)

    @property
    def n_inside(self) -> int:
        """The rows that no mask leaves out."""
        return self.n_rows - self.rows_masked

    @property
    def row_bytes(self) -> int:
        """The mean size of a row as `read` returns it."""
        if self.sparse_density is None:
            return self.n_features * self.dtype.itemsize
        return 8 + math.ceil(self.sparse_density * self.n_features * (self.dtype.itemsize + 4))

    def rows_in(self, n_bytes: int) -> int:
        return max(1, n_bytes // self.row_bytes)


class Source(ABC):
    """Rows in boxes. A source is small, can be pickled, and is read by several threads at once."""

    layout: Layout

    @abstractmethod
    def read(self, box: Box) -> Rows:
        """The box's rows in C order. Raises InputError for damaged data and OSError for a passing fault."""

    def described(self, **fields: Any) -> Self:
        """The same rows, with these fields of the layout changed."""
        other = copy.copy(self)
        vars(other)["layout"] = replace(self.layout, **fields)
        return other

    def fingerprint(self) -> dict[str, Any]:
        """JSON that changes whenever the data does. Files are not read for it; data in memory is hashed."""
        layout = self.layout
        if layout.locations:
            return layout.fingerprint
        digest = hashlib.sha256()
        for box in Blocks.following(layout.grid, layout.chunks, layout.rows_in(16 * MIB)):
            rows = self.read(box).values
            for part in [rows] if layout.sparse_density is None else [rows.indptr, rows.indices, rows.data]:
                digest.update(np.ascontiguousarray(part).data)
        return layout.fingerprint | {"content": digest.hexdigest()}

    def read_bytes(self, blocks: Blocks) -> int:
        """Peak memory of reading one block: its rows, and the encoded and decoded chunks behind them."""
        layout = self.layout
        rows = max(blocks.rows, math.prod(map(min, layout.chunks, layout.grid)))
        return (blocks.rows + 2 * rows) * layout.n_features * layout.dtype.itemsize

    def unpacked(self, stored: float) -> Array:
        """What `read` gives for this stored value in each feature; NaN where its reader has seen to it."""
        return np.full(self.layout.n_features, float(stored))

    def inside(self, box: Box) -> Array:
        """Which of the box's rows no mask leaves out. The rows are not read for it."""
        return np.ones(box.size, bool)

    def part(self, box: Box) -> "Source":
        """A source that can read at least this box. Data held in memory sends a worker no more than that."""
        return self

    def check_visible(self) -> None:  # noqa: B027
        """Raise OSError or InputError if this process cannot reach the data. Runs on each worker."""

    def staging_reason(self, blocks: Blocks) -> str | None:
        """Why reading these blocks in place would be slow, if it would."""
        return None

    def staging_bytes(self, blocks: Blocks) -> int:
        """Peak memory of `staged`."""
        return self.read_bytes(blocks)

    def staged_read_bytes(self, blocks: Blocks) -> int:
        """`read_bytes` of the source that `staged` returns."""
        return 4 * blocks.rows * self.layout.row_bytes

    def staged(self, where: "Location", blocks: Blocks) -> "Source":
        """Copy the rows once into Zarr at `where`, or reuse a finished copy, and return a source for it."""
        raise NotImplementedError

    def describe_grid(self, result: "zarr.Group") -> dict[str, Any]:
        """Write the grid's coordinates and CRS into the result, and return attributes for its row arrays."""
        return {}


def positions(wanted: Sequence[str], known: Sequence[str], kind: str = "column") -> list[int]:
    """Where each name is. Letter case and surrounding spaces count only where they tell two names apart."""
    if not wanted:
        raise InputError(f"No {kind} is named. Name at least one, or leave --columns out.")
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for position, name in enumerate(known):
        exact.setdefault(name, []).append(position)
        loose.setdefault(folded(name), []).append(position)
    if list(wanted) == list(known):
        return list(range(len(known)))  # gene names repeat, and `predict` asks for them all
    found = []
    for name in map(str, wanted):
        matches = exact.get(name) or loose.get(folded(name))
        if not matches:
            raise unknown_name(kind, name, known)
        if len(matches) > 1:
            raise InputError(f"{len(matches)} {kind}s are called {name!r}. Give each a name of its own.")
        found.append(matches[0])
    if twice := [known[position] for position, count in Counter(found).items() if count > 1]:
        raise InputError(f"The {kind} {twice[0]!r} is named twice. Name it once.")
    return found


def distinct(names: Sequence[str]) -> list[str]:
    """Names for a table's columns: `column3` for a third that has none, `a_1` for a second `a`."""
    taken: dict[str, None] = {}
    for position, name in enumerate(names):
        unique = stem = name or f"column{position + 1}"
        repeat = 0
        while unique in taken:
            unique = f"{stem}_{(repeat := repeat + 1)}"
        taken[unique] = None
    return list(taken)


def is_named_frame(data: Any) -> bool:
    """Whether it has columns with names, unlike an array, or a frame that was made from one."""
    return hasattr(data, "columns") and all(isinstance(name, str) for name in data.columns)


def declares_other_kinds(frame: Any) -> bool:
    """Whether a pandas or polars frame has a column whose type says that it holds no numbers."""
    kinds = ("categor", "enum", "str", "large_str", "dictionary", "date", "time", "duration")
    return any(str(dtype).lower().startswith(kinds) for dtype in getattr(frame, "dtypes", ()))


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()
