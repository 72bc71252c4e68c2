"""Handing a result to AnnData, pandas, xarray and notebooks."""

from html import escape
from typing import Any

import numpy as np

from bigfkc.errors import InputError, import_optional, translate_os_errors
from bigfkc.jobs.growth import reopen_input
from bigfkc.jobs.origin import input_location
from bigfkc.jobs.result import Result
from bigfkc.runtime.executor import log
from bigfkc.runtime.memory import usable_cores
from bigfkc.storage.blocks import Box
from bigfkc.storage.formats.frames import unpack_index
from bigfkc.storage.results.reader import ResultReader, make_display_names
from bigfkc.storage.results.store import INDEX
from bigfkc.storage.source import ROW_NAMES
from bigfkc.values import Array

_CLUSTERS_LISTED = 10
_BAR_STYLE = "height:.8em;background:#5b8fc7"


def annotate(result: Result, data: Any, key: str) -> None:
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
    data.obsm.pop(f"{key}_map", None)
    try:
        data.obsm[f"{key}_map"] = _place_cells(result, data, rows)
    except InputError as error:
        log.info(f"The cells get no places in the map: {error}")


def _place_cells(result: Result, data: Any, rows: Array) -> Array:
    """Place the cells by the rows that were clustered, since `data` may have been normalised since."""
    from bigfkc.delivery.mapping import RowMap

    row_map = RowMap.open(result, data if _is_clustered_object(result, data) else None)
    places = np.full((len(rows), 2), np.nan, np.float32)
    with translate_os_errors(), row_map.start(usable_cores()) as read_places:
        for box in row_map.reader.blocks:
            in_box = (rows >= box.start[0]) & (rows < box.stop[0])
            if in_box.any():
                places[in_box] = read_places(box)[rows[in_box] - box.start[0]]
    return places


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


def to_dataframe(result: Result) -> Any:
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
    if index := result.store.read_attachment(INDEX):
        frame = frame.reset_index().set_axis(unpack_index(index))
    return frame


def to_xarray(result: Result) -> Any:
    ResultReader.open(result.store.location)  # xarray would read a lost chunk as skipped rows
    store = result.store.location.zarr_store(read_only=True)
    return import_optional("xarray", "raster").open_zarr(store, decode_coords="all").drop_attrs(deep=False)


def format_html(result: Result) -> str:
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
