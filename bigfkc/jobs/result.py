"""Opening a result, and the `Result` that users hold.

Its methods import what they need when they are called, since those modules build on this one.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np

import bigfkc.algorithms.catalogue  # noqa: F401  (it registers the stored types of every core)
from bigfkc.engine.editing import build_edited_fit
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.inputs import move_text_model
from bigfkc.errors import InputError, translate_os_errors, unknown_name
from bigfkc.jobs.findings import add_missing_keys
from bigfkc.metrics.statistics import Statistics
from bigfkc.model import ClusterTree
from bigfkc.options import EditOptions
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.journal import open_store
from bigfkc.storage.results.row_arrays import list_row_arrays
from bigfkc.storage.results.store import ResultStore
from bigfkc.values import Array

OUTLINE = "outline"  # what a prediction stores in place of a model: the model's digest and its tree

_REPAIR = "Run the command that made it again, which mends it."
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
            fitted = FitReference.from_header(self.store, self.header).load_model(self.path)
        else:
            fitted = self._load("model")
        place = self.header.get("text_model")  # from an append that was told where it has moved
        return move_text_model(fitted, place) if place else fitted

    @cached_property
    def tree(self) -> ClusterTree | None:
        """The model's nested clusters, if it has any."""
        return self._load(OUTLINE)["tree"] if "fit" in self.header else self.model.model.tree

    @cached_property
    def statistics(self) -> Statistics:
        """The sums behind the report, such as `feature_means`."""
        return self._load("statistics")

    def predict(self, rows: Any) -> dict[str, Any]:
        """Label rows in memory with this result's model. Nothing is written.

        Parameters
        ----------
        rows : array-like of shape (n_rows, n_features) or frame
            Any rows that `bigfkc.predict` takes. Columns are matched by name.

        Returns
        -------
        dict of str to ndarray
            What a stored prediction would hold, such as "labels", "memberships" and "outlier_scores", and
            the "names" of the rows' clusters, with None for an unnamed one. A Dask array gives lazy Dask
            arrays, and no names.

        Raises
        ------
        InputError
            If the rows lack the model's features.

        Examples
        --------
        >>> import bigfkc
        >>> from sklearn.datasets import make_blobs
        >>> X, _ = make_blobs(600, centers=3, cluster_std=0.3, random_state=0)
        >>> result = bigfkc.cluster(X)
        >>> result.predict(X[:1])["memberships"].shape
        (1, 3)
        """
        return self._predictor.predict(rows)

    def annotate(self, data: Any, key: str = "bigfkc") -> None:
        """Write the labels, outlier scores and memberships into an AnnData, matching cells by `obs_names`.

        Parameters
        ----------
        data : anndata.AnnData
            The clustered cells, or some of them, in any order.
        key : str, default "bigfkc"
            They go to `obs[key]`, `obs[key + "_outlier_score"]` and `obsm[key + "_memberships"]`. Their
            places in the map go to `obsm[key + "_map"]`, unless the input has gone.

        Raises
        ------
        InputError
            If the cells cannot be matched with the result's rows.
        """
        from bigfkc.delivery.conversions import annotate

        annotate(self, data, key)

    def plot(self, ax: Any = None, *, input: Any = None) -> Any:
        """Draw the map of the web page, with the largest clusters' names. It needs the `plot` extra.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. The default is a new figure.
        input : path-like, array-like or frame, optional
            The rows that were clustered, if they have moved or were in memory. Without them, the model's own
            sample is drawn.

        Returns
        -------
        matplotlib.axes.Axes
            In the coordinates of an export's `map_x` and `map_y`.

        Raises
        ------
        InputError
            If this is a prediction whose input cannot be read again.
        """
        from bigfkc.delivery.mapping import plot_map

        return plot_map(self, ax, input)

    def to_dataframe(self) -> Any:
        """Read every per-row array into memory.

        Returns
        -------
        pandas.DataFrame
            With an export's columns. It has the index of the pandas frame that was clustered, and is
            otherwise indexed by `row`.
        """
        from bigfkc.delivery.conversions import to_dataframe

        return to_dataframe(self)

    def to_xarray(self) -> Any:
        """Open the per-row arrays lazily in xarray.

        Returns
        -------
        xarray.Dataset
            With a grid's coordinates and CRS.
        """
        from bigfkc.delivery.conversions import to_xarray

        return to_xarray(self)

    def _repr_html_(self) -> str:
        from bigfkc.delivery.conversions import format_html

        return format_html(self)

    @cached_property
    def _predictor(self) -> Any:
        from bigfkc.delivery.serving import Predictor

        return Predictor.from_result(self)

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


def open_fit(result: Result) -> Result:
    """Return the result whose rows the model has learned: a prediction's fit, or else the result itself."""
    return open_result(result.header["fit"]["path"]) if "fit" in result.header else result


def require_cluster(result: Result, cluster: int, option: str) -> None:
    k = result.report["n_clusters"]
    if not 0 <= cluster < k:
        raise InputError(
            f"{option} names cluster {cluster}, but those of {result.path} run from 0 to {k - 1}. "
            "`bigfkc describe` lists them."
        )
    if cluster in result.report["freed"]:
        raise InputError(
            f"{option} names cluster {cluster}, which is empty: an earlier edit has merged, split or dropped "
            f"it, or no known class has that number. `bigfkc describe {result.path}` lists the others."
        )


def read_header(path: "str | os.PathLike[str] | Location") -> tuple[ResultStore, dict[str, Any]]:
    with translate_os_errors():
        store, header = open_store(locate(path))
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
        with translate_os_errors():
            store, header = open_store(path.store.location)
        has_grown = header is not None and header.get("appends", 0) > path.header.get("appends", 0)
        return open_result(path.path) if has_grown else path
    store, header = read_header(path)
    if header["status"] != "complete":
        raise InputError(
            f"{store.location} is unfinished: its run is still going, or was stopped. Run the same "
            f"`bigfkc {header['command']}` command again to finish it."
        )
    return Result(store, header)


@dataclass(frozen=True)
class FitReference:
    """Where a prediction's model is. The prediction does not hold it, since a model holds fitted rows."""

    path: str
    digest: str
    edits: tuple[dict[str, Any], ...] = ()  # those made to the prediction, one `edit` command at a time

    @classmethod
    def from_header(cls, store: ResultStore, header: dict[str, Any]) -> Self:
        """Return the fit that this result refers to, or else the result itself."""
        return cls(**header["fit"]) if "fit" in header else cls(str(store.location), header["model"])

    def add_edits(self, edits: dict[str, Any]) -> Self:
        return replace(self, edits=(*self.edits, edits))

    def load_model(self, prediction: str) -> Fitted:
        """Load the fit's model, and apply the edits. `prediction` is the path that errors name."""
        subject = f"{prediction} is a prediction, and its fit {self.path}"
        with translate_os_errors():
            store, header = open_store(locate(self.path))
            if header is None:
                raise InputError(
                    f"{subject} has gone. Put it back, or if it has moved, start from the fit itself."
                )
            fitted = store.load("model") if header.get("model") == self.digest else None
        if fitted is None:
            raise InputError(f"{subject} has changed since, or is damaged. Restore it, or predict again.")
        for edits in self.edits:
            fitted = build_edited_fit(fitted, EditOptions.parse(edits))
        return fitted
