"""Reading a result, and handing it to AnnData, pandas, xarray and notebooks."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from numbers import Integral
from typing import Any

import numpy as np

import bigfkc.algorithms.catalogue  # noqa: F401  (it registers the stored types of every core)
from bigfkc.engine.fitted import Fitted
from bigfkc.errors import InputError, import_optional, translate_os_errors, unknown_name
from bigfkc.jobs.findings import add_missing_keys
from bigfkc.jobs.origin import OUTLINE, FitReference, input_location, reopen_input
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import ClusterTree
from bigfkc.runtime.executor import log
from bigfkc.storage.blocks import Box
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.reader import ResultReader, make_display_names
from bigfkc.storage.results.row_arrays import list_row_arrays
from bigfkc.storage.results.store import ResultStore
from bigfkc.storage.source import ROW_NAMES
from bigfkc.values import Array

_REPAIR = "Run the command that made it again, which mends it."
_CLUSTERS_LISTED = 10
_BAR_STYLE = "height:.8em;background:#5b8fc7"
_LACKING = {
    "leaves": "cluster tree, which only the graph kernel's present models have. Fit again, with that kernel.",
    "outlier_scores": "outlier scores, since its model is from a version without them. Fit again.",
}


@dataclass(frozen=True, eq=False)
class Cut:
    """A level of the tree. Like a Zarr array, it reads the part that is indexed, and NumPy converts it."""

    leaves: Any
    leaf_labels: Array  # each leaf's label, and last a -1 for the leaf -1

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
        return self.leaf_labels[self.leaves[index]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A complete result, as `cluster` and `open_result` return it.

    The per-row members are Zarr arrays, so nothing is read until they are indexed. Their first axes are those
    of the input's rows: (n_rows,) for a table, and (height, width) for an image.

    Examples
    --------
    >>> import bigfkc
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(600, centers=3, cluster_std=0.3, random_state=0)
    >>> result = bigfkc.cluster(X, "clusters.zarr")
    >>> result.labels.shape, result.memberships[:5].shape
    ((600,), (5, 3))
    >>> len(set(result.cut(2)))
    2
    """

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
        stored = add_missing_keys(self.header["report"])
        return stored | {"output": self.path, "options": self.options} | self._this_run

    @property
    def options(self) -> dict[str, Any]:
        """The options that shaped it."""
        return self.header["options"]

    @property
    def arrays(self) -> list[str]:
        """The names of the per-row arrays, the model's own outputs among them."""
        return list_row_arrays(self.header)

    def array(self, name: str) -> Any:
        """Open a per-row array by name.

        Parameters
        ----------
        name : str
            One of `arrays`, such as kpcm's "typicalities".

        Returns
        -------
        zarr.Array
            With an entry for each row.

        Raises
        ------
        InputError
            If the result has no such array.
        """
        if name not in self.arrays:
            if name in _LACKING:
                raise InputError(f"{self.path} has no {_LACKING[name]}")
            raise unknown_name(f"array of {self.path}:", name, self.arrays)
        with translate_os_errors():
            array = self.store.open_array(name)
        if array is None:
            raise InputError(f"{self.path} has lost its {name}. {_REPAIR}")
        return array

    @cached_property
    def labels(self) -> Any:
        """Each row's cluster; -1 for a skipped or dropped row."""
        return self.array("labels")

    @cached_property
    def memberships(self) -> Any:
        """Each row's share in each cluster, or in its `top` clusters. None with `top=0`."""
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
        """Return the labels at another level of the cluster tree. Cuts nest.

        Parameters
        ----------
        k : int
            The number of clusters, up to the number of leaves.

        Returns
        -------
        array-like of shape (n_rows,)
            Like `labels`, it reads only what is indexed.

        Raises
        ------
        InputError
            If the result has no tree, or k is out of range.
        """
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
            return FitReference.from_header(self.store, self.header).load_model(self.path)
        return self._load("model")

    @cached_property
    def tree(self) -> ClusterTree | None:
        """The model's nested clusters, if it has any."""
        return self._load(OUTLINE)["tree"] if "fit" in self.header else self.model.model.tree

    @cached_property
    def statistics(self) -> Statistics:
        """The sums behind the report, such as `feature_means`."""
        return self._load("statistics")

    def annotate(self, data: Any, key: str = "bigfkc") -> None:
        """Write the labels, outlier scores and memberships into an AnnData, matching cells by `obs_names`.

        Parameters
        ----------
        data : anndata.AnnData
            The clustered cells, or some of them, in any order.
        key : str, default "bigfkc"
            They go to `obs[key]`, `obs[key + "_outlier_score"]` and `obsm[key + "_memberships"]`.

        Raises
        ------
        InputError
            If the cells cannot be matched with the result's rows.
        """
        _annotate(self, data, key)

    def to_dataframe(self) -> Any:
        """Read every per-row array into memory.

        Returns
        -------
        pandas.DataFrame
            With an export's columns, indexed by `row`.
        """
        return _to_dataframe(self)

    def to_xarray(self) -> Any:
        """Open the per-row arrays lazily in xarray.

        Returns
        -------
        xarray.Dataset
            With a grid's coordinates and CRS.
        """
        return _to_xarray(self)

    def _repr_html_(self) -> str:
        return _summary_html(self)

    def _load(self, name: str) -> Any:
        value = self.store.load(name)
        if value is None:
            raise InputError(f"The {name} group of {self.path} is damaged. {_REPAIR}")
        return value


def load_model_if_available(result: Result) -> Fitted | None:
    """Return the result's model, or None for a prediction whose fit cannot be opened."""
    try:
        return result.model
    except InputError:
        if "fit" not in result.header:
            raise
    return None


def require_cluster(result: Result, cluster: int, option: str) -> None:
    k = result.report["n_clusters"]
    if not 0 <= cluster < k:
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
    with translate_os_errors():
        header = store.read_header()
    if header is None:
        raise InputError(f"There is no bigfkc result at {store.location}. Check the path.")
    return store, header


def open_result(path: "str | os.PathLike[str] | Location | Result") -> Result:
    """Open a complete result.

    Parameters
    ----------
    path : str or path-like
        The result store: a path or a URL.

    Returns
    -------
    Result
        Its arrays are read when they are indexed.

    Raises
    ------
    InputError
        If there is no result, or it is unfinished.

    Examples
    --------
    >>> import bigfkc
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(600, centers=3, cluster_std=0.3, random_state=0)
    >>> result = bigfkc.cluster(X, "clusters.zarr")
    >>> bigfkc.open_result("clusters.zarr").report["n_clusters"]
    3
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


def _annotate(result: Result, data: Any, key: str) -> None:
    if not hasattr(data, "obs_names"):
        raise InputError(f"annotate writes into an AnnData, not a {type(data).__name__}. Use to_dataframe().")
    k = result.report["n_clusters"]
    rows = _match_cells(result, data)
    known = rows >= 0
    if not known.all():
        log.warning(
            f"{(~known).sum():,} of {len(rows):,} cells were not clustered, and are left without labels"
        )

    def read_for_cells(name: str, fill: float) -> Array:
        array = result.array(name)
        values = np.full((len(rows), *array.shape[1:]), fill, array.dtype)
        values[known] = array.oindex[rows[known]]
        return values

    obs = {key: _to_categorical(result, read_for_cells("labels", -1))}
    if "outlier_scores" in result.arrays:
        obs[f"{key}_outlier_score"] = read_for_cells("outlier_scores", np.nan)
    u = read_for_cells("memberships", np.nan) if "memberships" in result.arrays else None
    if u is not None and "membership_clusters" in result.arrays:
        from scipy.sparse import csr_matrix

        clusters = read_for_cells("membership_clusters", -1)
        cells, ranks = np.nonzero(clusters >= 0)
        u = csr_matrix((u[cells, ranks], (cells, clusters[cells, ranks])), shape=(len(rows), k))
    # What another result left under this key would pass for this one's.
    data.obs = data.obs.drop(columns=f"{key}_outlier_score", errors="ignore").assign(**obs)
    data.obsm.pop(f"{key}_memberships", None)
    if u is not None:
        data.obsm[f"{key}_memberships"] = u


def _to_categorical(result: Result, labels: Array) -> Any:
    """Return labels as a Categorical of the clusters' names, or numbers. Freed numbers are left out."""
    import pandas

    names = make_display_names(result.report)
    if len(set(names)) < len(names):  # a name that is another cluster's number
        names = [name if name == str(j) else f"{name} (cluster {j})" for j, name in enumerate(names)]
    return pandas.Categorical.from_codes(labels, names).remove_categories(
        [names[j] for j in result.report["freed"]]
    )


def _match_cells(result: Result, data: Any) -> Array:
    """Return each cell's row in the result, or -1."""
    import pandas

    names = _read_cell_names(result)
    if names is None:
        if not _is_clustered_object(result, data):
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
    rows = clustered.get_indexer(data.obs_names)
    if (rows < 0).all():
        raise InputError(
            f"None of these cells was clustered in {result.path}, whose first is {clustered[0]!r}. "
            "Give them the obs_names that they had, or label them with predict."
        )
    return rows


def _is_clustered_object(result: Result, data: Any) -> bool:
    """Tell whether the result was made from an object in memory with these very values."""
    if input_location(result) is not None or len(data) != result.report["rows"]:
        return False
    source = reopen_input(result, data, "annotate")[1]
    return source.fingerprint() == result.header["input"]["fingerprint"]


def _read_cell_names(result: Result) -> Array | None:
    """Return the result's own copy of the cells' names or, for an older result, those of its input."""
    stored = result.store.open_array(ROW_NAMES)
    if stored is not None:
        return stored[:].astype(object)
    if input_location(result) is None:
        return None
    from bigfkc.storage.columns import open_named_columns

    data, source = reopen_input(result, None, "annotate")
    grid = source.layout.grid
    columns = open_named_columns(data, grid, ())
    if ROW_NAMES not in columns.names:
        return None
    return columns.open_reader([ROW_NAMES])(Box((0,), grid))[ROW_NAMES].to_numpy(zero_copy_only=False)


def _to_dataframe(result: Result) -> Any:
    from bigfkc.storage.export.tables import iter_result_tables

    stored = ResultReader.open_layers(result.store.location)
    table = import_optional("pyarrow", "tables").concat_tables(iter_result_tables(stored, None))
    frame = table.to_pandas().set_index("row").sort_index()
    if any(result.report["names"]):
        frame.insert(
            frame.columns.get_loc("label") + 1, "name", _to_categorical(result, frame["label"].to_numpy())
        )
    names = result.store.open_array(ROW_NAMES)
    if names is not None:
        frame.insert(0, ROW_NAMES, names[:].astype(object))
    return frame


def _to_xarray(result: Result) -> Any:
    ResultReader.open(result.store.location)  # xarray would read a lost chunk as skipped rows
    store = result.store.location.zarr_store(read_only=True)
    return import_optional("xarray", "raster").open_zarr(store, decode_coords="all").drop_attrs(deep=False)


def _summary_html(result: Result) -> str:
    report = result.report
    sizes = np.array(report["cluster_sizes"])
    names = make_display_names(report)
    live = np.setdiff1d(np.arange(len(sizes)), report["freed"])
    largest = live[np.argsort(-sizes[live], kind="stable")[:_CLUSTERS_LISTED]]
    lines = [
        f"<tr><td>{escape(names[cluster])}</td><td>{sizes[cluster]:,}</td>"
        f"<td>{sizes[cluster] / (sizes.sum() or 1):.1%}</td>"
        f'<td><div style="{_BAR_STYLE};width:{120 * sizes[cluster] // (sizes.max() or 1)}px"></div></td></tr>'
        for cluster in largest
    ]
    notes = []
    if len(largest) < len(live):
        notes.append(f"The {len(largest)} largest are listed.")
    if report.get("levels"):
        notes.append(f"Levels: {', '.join(map(str, report['levels']))}.")
    notes += [f"Warning: {warning}" for warning in report["warnings"]]
    notes.append("bigfkc.describe(result) says what each cluster is.")
    clusters = "1 cluster" if len(live) == 1 else f"{len(live):,} clusters"
    return (
        f"<div><p><b>{clusters}</b> of {report['rows']:,} rows "
        f"({report['rows_skipped']:,} skipped), in <code>{escape(result.path)}</code></p>"
        f"<table><tr><th>cluster</th><th>rows</th><th>share</th><th></th></tr>{''.join(lines)}</table>"
        f"<p>{'<br>'.join(map(escape, notes))}</p></div>"
    )
