"""A result in the user's own tools: AnnData, pandas, xarray and notebooks."""

from html import escape
from typing import Any

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.jobs.origin import Finished, clustered_input, origin_of
from bigfkc.runtime.progress import log
from bigfkc.storage.blocks import Box
from bigfkc.storage.results.reader import ResultReader, shown_names
from bigfkc.storage.source import ROW_NAMES
from bigfkc.values import Array

_CLUSTERS_LISTED, _BAR = 10, "height:.8em;background:#5b8fc7"


def annotate(result: Finished, data: Any, key: str) -> None:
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


def to_dataframe(result: Finished) -> Any:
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


def to_xarray(result: Finished) -> Any:
    ResultReader.open(result.store.location)  # xarray would read a lost chunk as skipped rows
    store = result.store.location.zarr_store(read_only=True)
    return optional("xarray", "raster").open_zarr(store, decode_coords="all").drop_attrs(deep=False)


def summary_html(result: Finished) -> str:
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
