"""Reading a result.

MERGED jobs.conversions: A result in the user's own tools: AnnData, pandas, xarray and notebooks.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from numbers import Integral
from typing import Any

import numpy as np

import bigfkc.algorithms.catalogue  # noqa: F401
from bigfkc.engine.fitted import Fitted
from bigfkc.errors import InputError, explained_faults, optional, unknown_name
from bigfkc.jobs.findings import with_todays_keys
from bigfkc.jobs.origin import OUTLINE, Finished, ReferredFit, clustered_input, origin_of
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import ClusterTree
from bigfkc.runtime.executor import log
from bigfkc.storage.blocks import Box
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.reader import ResultReader, shown_names
from bigfkc.storage.results.row_arrays import row_array_names
from bigfkc.storage.results.store import ResultStore
from bigfkc.storage.source import ROW_NAMES
from bigfkc.values import Array

_REPAIR = "Run the command that made it again, which mends it."
_LACKING = {
    "leaves": "cluster tree, which only the graph kernel's present models have. Fit again, with that kernel.",
    "outlier_scores": "outlier scores, since its model is from a version without them. Fit again.",
}


@dataclass(frozen=True, eq=False)
class Cut:
    """A level of the tree. Like a Zarr array, it reads the part that is indexed, and NumPy converts it."""

    leaves: Any
    label_of: Array  # each leaf, and last the leaf -1

    dtype = np.dtype(np.int32)
    shape = property(lambda self: self.leaves.shape)
    chunks = property(lambda self: self.leaves.chunks)
    ndim = property(lambda self: self.leaves.ndim)
    size = property(lambda self: self.leaves.size)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        for first in range(0, len(self), self.chunks[0]):
            yield from self[first : first + self.chunks[0]]

    def __getitem__(self, index: Any) -> Any:
        return self.label_of[self.leaves[index]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A complete result. The per-row members are Zarr arrays, so nothing is read until they are indexed."""

    store: ResultStore
    header: dict[str, Any]
    _this_run: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return (
            f"<bigfkc result {self.path}: {self.report['rows']:,} rows, {self.report['n_clusters']} clusters>"
        )

    @property
    def path(self) -> str:
        """Where the result is stored."""
        return str(self.store.location)

    @property
    def report(self) -> dict[str, Any]:
        """What `--json` prints."""
        stored = with_todays_keys(self.header["report"])
        return stored | {"output": self.path, "options": self.options} | self._this_run

    @property
    def options(self) -> dict[str, Any]:
        """The options that shaped it."""
        return self.header["options"]

    @property
    def arrays(self) -> list[str]:
        """The names of the per-row arrays, the model's own outputs among them."""
        return row_array_names(self.header)

    def array(self, name: str) -> Any:
        """A per-row array by name, such as kpcm's "typicalities"."""
        if name not in self.arrays:
            if name in _LACKING:
                raise InputError(f"{self.path} has no {_LACKING[name]}")
            raise unknown_name(f"array of {self.path}:", name, self.arrays)
        with explained_faults():
            if (array := self.store.array(name)) is None:
                raise InputError(f"{self.path} has lost its {name}. {_REPAIR}")
        return array

    @cached_property
    def labels(self) -> Any:
        """Each row's cluster; -1 for a skipped or dropped row."""
        return self.array("labels")

    @cached_property
    def memberships(self) -> Any:
        """Each row's share in each cluster. None with `top=0`."""
        return self.array("memberships") if "memberships" in self.arrays else None

    @cached_property
    def membership_clusters(self) -> Any:
        """With `top`, the cluster that each kept membership belongs to; otherwise None."""
        return self.array("membership_clusters") if "membership_clusters" in self.arrays else None

    @cached_property
    def outlier_scores(self) -> Any:
        """The share of the fitted rows that lie closer to the data than each row; NaN for a skipped row."""
        return self.array("outlier_scores")

    @cached_property
    def leaves(self) -> Any:
        """Each row's leaf in the cluster tree; -1 for a skipped row."""
        return self.array("leaves")

    def cut(self, k: int) -> "Cut":
        """Labels for any k up to the number of leaves, read as `labels` is. Cuts nest."""
        leaves, tree = self.leaves, self.tree
        if tree is None:
            raise InputError(f"{self.path} has no {_LACKING['leaves']}")
        if not isinstance(k, Integral):
            raise InputError(f"A tree is cut at a whole number of clusters, not at {k!r}.")
        return Cut(leaves, np.r_[tree.cut(k), np.int32(-1)])

    @cached_property
    def model(self) -> Fitted:
        """The stored model, whose `memberships` and `sq_distances` take rows in the input's units.

        A prediction holds none, and opens that of its fit.
        """
        if "fit" in self.header:
            return ReferredFit.behind(self.store, self.header).model(self.path)
        return self._loaded("model")

    @cached_property
    def tree(self) -> ClusterTree | None:
        """The model's nested clusters, if it has any."""
        return self._loaded(OUTLINE)["tree"] if "fit" in self.header else self.model.model.tree

    @cached_property
    def statistics(self) -> Statistics:
        """The sums behind the report, such as `feature_means`."""
        return self._loaded("statistics")

    def annotate(self, data: Any, key: str = "bigfkc") -> None:
        """Write the labels, outlier scores and memberships into an AnnData, matching cells by `obs_names`.

        Parameters
        ----------
        data
            The clustered cells, or some of them, in any order.
        key
            They go to `obs[key]`, `obs[key + "_outlier_score"]` and `obsm[key + "_memberships"]`.
        """
        _annotate(self, data, key)

    def to_dataframe(self) -> Any:
        """Every per-row array, in memory, as a pandas frame with an export's columns, indexed by `row`."""
        return _to_dataframe(self)

    def to_xarray(self) -> Any:
        """The per-row arrays as a lazy xarray Dataset, with a grid's coordinates and CRS."""
        return _to_xarray(self)

    def _repr_html_(self) -> str:
        return _summary_html(self)

    def _loaded(self, name: str) -> Any:
        if (value := self.store.load(name)) is None:
            raise InputError(f"The {name} group of {self.path} is damaged. {_REPAIR}")
        return value


def model_at_hand(result: Result) -> Fitted | None:
    """None for a prediction whose fit cannot be opened."""
    try:
        return result.model
    except InputError:
        if "fit" not in result.header:
            raise
    return None


def require_cluster(result: Result, cluster: int, option: str) -> None:
    if not 0 <= cluster < (k := result.report["n_clusters"]):
        raise InputError(
            f"{option} names cluster {cluster}, but those of {result.path} run from 0 to {k - 1}. "
            "`bigfkc describe` lists them."
        )
    if cluster in result.report["freed"]:
        raise InputError(
            f"{option} names cluster {cluster}, which an earlier edit has merged, split or dropped. "
            f"`bigfkc describe {result.path}` lists those that are left."
        )


def read_header(path: "str | os.PathLike[str] | Location") -> tuple[ResultStore, dict[str, Any]]:
    store = ResultStore(locate(path))
    with explained_faults():
        if (header := store.header()) is None:
            raise InputError(f"There is no bigfkc result at {store.location}. Check the path.")
    return store, header


def open_result(path: "str | os.PathLike[str] | Location | Result") -> Result:
    """Open a complete result. An unfinished one is an InputError.

    Parameters
    ----------
    path
        The result store: a path or a URL.
    """
    if isinstance(path, Result):
        return path
    store, header = read_header(path)
    if header["status"] != "complete":
        raise InputError(
            f"{store.location} is unfinished: its run is still going, or was stopped. Run the same "
            f"`bigfkc {header['command']}` command again to finish it."
        )
    return Result(store, header)


_CLUSTERS_LISTED, _BAR = 10, "height:.8em;background:#5b8fc7"


def _annotate(result: Finished, data: Any, key: str) -> None:
    if not hasattr(data, "obs_names"):
        raise InputError(f"annotate writes into an AnnData, not a {type(data).__name__}. Use to_dataframe().")
    k = result.report["n_clusters"]
    rows = _rows_of_cells(result, data)
    known = rows >= 0
    if not known.all():
        log.warning(
            f"{(~known).sum():,} of {len(rows):,} cells were not clustered, and are left without labels"
        )

    def of_cells(name: str, fill: float) -> Array:
        array = result.array(name)
        values = np.full((len(rows), *array.shape[1:]), fill, array.dtype)
        values[known] = array.oindex[rows[known]]
        return values

    obs = {key: _categories(result, of_cells("labels", -1))}
    if "outlier_scores" in result.arrays:
        obs[f"{key}_outlier_score"] = of_cells("outlier_scores", np.nan)
    u = of_cells("memberships", np.nan) if "memberships" in result.arrays else None
    if u is not None and "membership_clusters" in result.arrays:
        from scipy.sparse import csr_matrix

        cells, ranks = np.nonzero((clusters := of_cells("membership_clusters", -1)) >= 0)
        u = csr_matrix((u[cells, ranks], (cells, clusters[cells, ranks])), shape=(len(rows), k))
    # What another result left under this key would pass for this one's.
    data.obs = data.obs.drop(columns=f"{key}_outlier_score", errors="ignore").assign(**obs)
    data.obsm.pop(f"{key}_memberships", None)
    if u is not None:
        data.obsm[f"{key}_memberships"] = u


def _categories(result: Finished, labels: Array) -> Any:
    """The clusters by their names, or by their numbers if they have none. Freed numbers are left out."""
    import pandas

    names = shown_names(result.report)
    if len(set(names)) < len(names):  # a name that is another cluster's number
        names = [name if name == str(j) else f"{name} (cluster {j})" for j, name in enumerate(names)]
    return pandas.Categorical.from_codes(labels, names).remove_categories(
        [names[j] for j in result.report["freed"]]
    )


def _rows_of_cells(result: Finished, data: Any) -> Array:
    """Each cell's row in the result, or -1."""
    import pandas

    if (names := _cell_names(result)) is None:
        same = origin_of(result) is None and len(data) == result.report["rows"]
        if (
            not same
            or clustered_input(result, data, "annotate")[1].fingerprint()
            != result.header["input"]["fingerprint"]
        ):
            raise InputError(
                f"{result.path} does not know its cells' names, and these are not the very rows that it "
                "clustered. Cluster the AnnData again, or join to_dataframe() by position."
            )
        return np.arange(len(data))
    clustered = pandas.Index(names, dtype=object)
    if clustered.equals(data.obs_names.astype(object)):
        return np.arange(len(data))
    if not clustered.is_unique:
        raise InputError(
            f"Several clustered cells are called {clustered[clustered.duplicated()][0]!r}. Annotate them "
            "in their original order, or call obs_names_make_unique() and cluster them again."
        )
    if ((rows := clustered.get_indexer(data.obs_names)) < 0).all():
        raise InputError(
            f"None of these cells was clustered in {result.path}, whose first is {clustered[0]!r}. "
            "Give them the obs_names that they had, or label them with predict."
        )
    return rows


def _cell_names(result: Finished) -> Array | None:
    """The result's own copy, or if it is from before there was one, those of its input."""
    if (stored := result.store.array(ROW_NAMES)) is not None:
        return stored[:].astype(object)
    if origin_of(result) is None:
        return None
    from bigfkc.storage.columns import named_columns

    data, source = clustered_input(result, None, "annotate")
    columns, grid = named_columns(data, source.layout.grid, ()), source.layout.grid
    if ROW_NAMES not in columns.names:
        return None
    return columns.reader([ROW_NAMES])(Box((0,), grid))[ROW_NAMES].to_numpy(zero_copy_only=False)


def _to_dataframe(result: Finished) -> Any:
    from bigfkc.storage.export.tables import result_tables

    stored = ResultReader.open_layers(result.store.location)
    table = optional("pyarrow", "tables").concat_tables(result_tables(stored, None))
    frame = table.to_pandas().set_index("row").sort_index()
    if any(result.report["names"]):
        frame.insert(
            frame.columns.get_loc("label") + 1, "name", _categories(result, frame["label"].to_numpy())
        )
    if (names := result.store.array(ROW_NAMES)) is not None:
        frame.insert(0, ROW_NAMES, names[:].astype(object))
    return frame


def _to_xarray(result: Finished) -> Any:
    ResultReader.open(result.store.location)  # xarray would read a lost chunk as skipped rows
    store = result.store.location.zarr_store(read_only=True)
    return optional("xarray", "raster").open_zarr(store, decode_coords="all").drop_attrs(deep=False)


def _summary_html(result: Finished) -> str:
    report, sizes = result.report, np.array(result.report["cluster_sizes"])
    live = np.setdiff1d(np.arange(len(sizes)), report["freed"])
    largest, names = live[np.argsort(-sizes[live], kind="stable")[:_CLUSTERS_LISTED]], shown_names(report)
    lines = [
        f"<tr><td>{escape(names[cluster])}</td><td>{sizes[cluster]:,}</td>"
        f"<td>{sizes[cluster] / (sizes.sum() or 1):.1%}"
        f'</td><td><div style="{_BAR};width:{120 * sizes[cluster] // (sizes.max() or 1)}px"></div></td></tr>'
        for cluster in largest
    ]
    notes = [
        *([f"The {len(largest)} largest are listed."] if len(largest) < len(live) else []),
        *([f"Levels: {', '.join(map(str, report['levels']))}."] if report.get("levels") else []),
        *(f"Warning: {warning}" for warning in report["warnings"]),
        "bigfkc.describe(result) says what each cluster is.",
    ]
    return (
        f"<div><p><b>{len(live):,} cluster{'s' * (len(live) != 1)}</b> of {report['rows']:,} rows "
        f"({report['rows_skipped']:,} skipped), in <code>{escape(result.path)}</code></p>"
        f"<table><tr><th>cluster</th><th>rows</th><th>share</th><th></th></tr>{''.join(lines)}</table>"
        f"<p>{'<br>'.join(map(escape, notes))}</p></div>"
    )
