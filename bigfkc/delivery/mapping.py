"""The map: the place in the plane of a result's sampled rows, for a page or a plot, or of every row.

The input's own UMAP is the map if it has one. Otherwise the rows are placed in the model's plane.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from bigfkc.delivery.plane import Plane, find_fences, fit_plane, lay_out_points
from bigfkc.descriptions.describe import describe_clusters
from bigfkc.descriptions.levels import Levels, choose_coarse_level
from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.picking import get_listed_memberships
from bigfkc.descriptions.subjects import find_array
from bigfkc.descriptions.survey import UMAP_ARRAY, Survey, align_with_model, run_survey, scan_source
from bigfkc.descriptions.wording import shorten
from bigfkc.engine.drift.reference import make_tile_slices
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.memory import estimate_labelling_memory
from bigfkc.engine.reading import UsableRows
from bigfkc.engine.scan import Scan
from bigfkc.errors import InputError, import_optional, translate_os_errors
from bigfkc.jobs.growth import reopen_input
from bigfkc.jobs.origin import open_stored_vectors
from bigfkc.jobs.result import Result, load_model_if_available
from bigfkc.numerics.seeding import crisp
from bigfkc.options import ResourceOptions
from bigfkc.runtime.executor import Progress
from bigfkc.runtime.local import Threads, one_blas_thread
from bigfkc.runtime.memory import MIB, MemoryEstimate
from bigfkc.storage.blocks import Box
from bigfkc.storage.export.files import make_palette
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import Source
from bigfkc.values import Array, stored_bytes

_MAX_STANDARDISED_FEATURES = 512
_PLACED_AT_ONCE = 2048
_PLACING_BYTES = 64 * MIB
_MAX_PLOTTED_NAMES = 25

# A slice of some rows, their memberships, and the clusters of those if only some are listed.
_MembershipTile = tuple[slice, Array, Array | None]


@dataclass(frozen=True, eq=False)
class PlacedSample:
    kind: str  # of the plane, or "own" for the input's UMAP
    rows: Array
    clusters: Array  # in the finest partition
    places: Array
    memberships: Iterator[_MembershipTile]


def place_sample(survey: Survey, fitted: Fitted | None) -> PlacedSample | None:
    """Place the rows that a survey has drawn for the map, or return None if there are none to place."""
    sample = survey.evidence.sample
    rows, clusters = sample.rows[survey.mapped], sample.clusters[survey.mapped]
    if not len(rows) or survey.features is None:
        return None
    if fitted is not None:
        points = (
            fitted.preparation(survey.features.take_rows(rows)) if survey.points is None else survey.points
        )
        memberships = _compute_memberships(fitted, points)
    else:
        measures = survey.features.drop_categories()
        if not measures.names or "memberships" not in survey.reader.arrays:
            return None
        points = _standardise(measures, rows)
        memberships = iter([(slice(None), *_read_memberships(survey.reader, rows))])

    if survey.umap is not None:
        places = survey.umap.take_rows(rows)[:, :2]
        if places.shape[1] == 2 and np.isfinite(places).all():
            return PlacedSample("own", rows, clusters, places, memberships)
    if fitted is not None:
        plane = fit_plane(fitted)
    else:  # A prediction without its fit gets a plane of its own rows.
        levels = survey.evidence.levels
        labels = levels.find_parents(min(levels.tables))[clusters]
        plane = lay_out_points(points, crisp(labels, labels.max() + 1))
    return PlacedSample(plane.kind, rows, clusters, plane.place(points), memberships)


def _compute_memberships(fitted: Fitted, points: Array) -> Iterator[_MembershipTile]:
    for tile in make_tile_slices(points, fitted.n_clusters):
        answer = fitted.model.briefly(points[tile])
        yield tile, get_listed_memberships(answer), answer.listed


def _read_memberships(reader: ResultReader, rows: Array) -> tuple[Array, Array | None]:
    """Read these rows' stored memberships, and their clusters if only some are listed."""
    tables = {
        name: np.zeros((len(rows), reader.arrays[name].shape[-1]), reader.arrays[name].dtype)
        for name in ("memberships", "membership_clusters")
        if name in reader.arrays
    }
    for box in reader.blocks:
        block_rows = box.row_numbers(reader.blocks.grid)
        _, in_rows, in_block = np.intersect1d(rows, block_rows, assume_unique=True, return_indices=True)
        if len(in_rows):
            for name, table in tables.items():
                table[in_rows] = reader.read_array(name, box)[in_block]
    return tables["memberships"], tables.get("membership_clusters")


def _standardise(measures: Measures, rows: Array) -> Array:
    """Scale the features of a prediction whose fit, and so whose scaling, is not available."""
    n_features = len(measures.names)
    values = measures.take_dense(rows, range(0, n_features, 1 + n_features // _MAX_STANDARDISED_FEATURES))
    values = np.ma.masked_invalid(values.astype(np.float64))
    return np.ma.filled((values - values.mean(axis=0)) / values.std(axis=0), 0)


@dataclass(frozen=True, eq=False)
class RowMap:
    """The places of all of a result's rows, which are worked out from its input a box at a time."""

    result: Result
    reader: ResultReader
    data: Any
    source: Source  # of the clustered features, or of the input's UMAP
    fitted: Fitted | None  # None for a UMAP

    @classmethod
    def open(cls, result: Result, given_input: Any) -> Self:
        reader = ResultReader.open(result.store.location, needed=())
        if result.report["embedding"] and not result.options.get("batch"):
            return cls(result, reader, None, open_stored_vectors(result), result.model)
        data, source = reopen_input(result, given_input, "the map")
        umap = find_array(data, UMAP_ARRAY, source.layout.grid)
        if umap and umap.source.layout.n_features >= 2:
            return cls(result, reader, data, umap.source, None)
        return cls(
            result,
            reader,
            data,
            open_stored_vectors(result) if result.report["embedding"] else source,
            result.model,
        )

    @property
    def memory(self) -> MemoryEstimate:
        held = (
            _PLACING_BYTES + 3 * stored_bytes(self.fitted) + self.fitted.model.table_bytes
            if self.fitted
            else 0
        )
        return estimate_labelling_memory(
            self.source, self.reader.blocks, self.result.report["n_clusters"], 0, held
        )

    @contextmanager
    def start(self, n_threads: int) -> Iterator[Callable[[Box], Array]]:
        """Yield a reader of a box's places, shape (n_rows, 2), with NaN for a row in no cluster."""
        with one_blas_thread(), closing(Threads(n_threads)) as executor:
            scan = Scan(self.reader, self.reader.blocks, executor)
            fitted, source = self.fitted, self.source
            if fitted:
                fitted, source = align_with_model(self.result, fitted, self.data, source, scan)
            place = partial(_place_rows, fitted, fit_plane(fitted)) if fitted else None
            with scan_source(source, scan.blocks, scan) as staged:
                yield partial(self._read_places, staged.source, scan, place)

    def _read_places(
        self, source: Source, scan: Scan, place: Callable[[UsableRows], Array] | None, box: Box
    ) -> Array:
        places = np.full((box.size, 2), np.nan, np.float32)
        labelled = np.flatnonzero(self.reader.read_array("labels", box) >= 0)
        if not len(labelled):
            return places
        block = with_retries(source.read)(box)
        if place is None:
            places[labelled] = block.values[labelled, :2]
            return places
        rows = UsableRows.from_rows(block, source.layout, np.ones(box.size), np.arange(box.size))
        tiles = np.split(labelled, range(_PLACED_AT_ONCE, len(labelled), _PLACED_AT_ONCE))
        places[labelled] = np.concatenate(scan.map(lambda _, tile: place(rows[tile]), None, tiles))
        return places


def _place_rows(fitted: Fitted, plane: Plane, rows: UsableRows) -> Array:
    return plane.place(fitted.preparation.transform_rows(rows))


def plot_map(result: Result, axes: Any, given_input: Any) -> Any:
    """Draw the sampled rows of the page's map, with the names of the largest clusters."""
    pyplot = import_optional("matplotlib.pyplot", "plot")
    coarse_level = choose_coarse_level(result)
    levels = Levels.from_result(result, [coarse_level] if coarse_level else [])
    (level,) = levels.tables
    options = ResourceOptions.parse({"scheduler": "threads"})
    with translate_os_errors():
        survey = run_survey(result, [], levels, given_input, options, Progress(), page_level=level)
        placed = place_sample(survey, load_model_if_available(result))
    if placed is None:
        raise InputError(f"{result.path} has no rows to draw without its input. Give that with input=.")

    axes = axes or pyplot.subplots()[1]
    labels = levels.find_parents(level)[placed.clusters]
    colours = np.array(make_palette(level))
    axes.scatter(*placed.places.T, s=4, c=colours[labels], linewidths=0)
    clusters = sorted(describe_clusters(result, survey, level), key=lambda entry: -entry["size"])
    for entry in clusters[:_MAX_PLOTTED_NAMES]:
        own = placed.places[labels == entry["cluster"]]
        if len(own):  # The name stands at a point, since the middle of a ring would be empty.
            central = own[np.abs(own - np.median(own, axis=0)).sum(axis=1).argmin()]
            frame = {"boxstyle": "round", "facecolor": "#ffffffdd", "edgecolor": colours[entry["cluster"]]}
            text = f"{entry['cluster']}  {shorten(entry['name'], 24)}"
            axes.annotate(text, central, ha="center", fontsize=7, bbox=frame, parse_math=False)
    lows, highs = find_fences(placed.places)
    margins = 0.04 * np.where(highs > lows, highs - lows, 1)
    x_limits, y_limits = np.c_[lows - margins, highs + margins]
    axes.set(xlim=x_limits, ylim=y_limits, xlabel="map_x", ylabel="map_y")
    return axes
