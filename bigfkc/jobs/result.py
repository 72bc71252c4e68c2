"""Reading a result."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

import bigfkc.algorithms.catalogue
import bigfkc.engine.migrations  # noqa: F401
from bigfkc.cluster_tree import ClusterTree
from bigfkc.engine.fitted import Fitted
from bigfkc.errors import InputError, unknown_name
from bigfkc.jobs import conversions
from bigfkc.jobs.faults import explained_faults
from bigfkc.jobs.findings import with_todays_keys
from bigfkc.jobs.referred_fit import OUTLINE, ReferredFit
from bigfkc.metrics.statistics import Statistics
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.row_arrays import row_array_names
from bigfkc.storage.results.store import ResultStore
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
        conversions.annotate(self, data, key)

    def to_dataframe(self) -> Any:
        """Every per-row array, in memory, as a pandas frame with an export's columns, indexed by `row`."""
        return conversions.to_dataframe(self)

    def to_xarray(self) -> Any:
        """The per-row arrays as a lazy xarray Dataset, with a grid's coordinates and CRS."""
        return conversions.to_xarray(self)

    def _repr_html_(self) -> str:
        return conversions.summary_html(self)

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
