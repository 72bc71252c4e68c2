"""The survey: the passes that gather all that a description or a page needs.

If the input cannot be read again, the points that the model keeps stand in for it.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.descriptions.evidence import Evidence, Sample
from bigfkc.descriptions.levels import Levels
from bigfkc.descriptions.measures import Measures, MissingValuesPass, read_values
from bigfkc.descriptions.picking import Picker, Picks
from bigfkc.descriptions.subjects import (
    MAX_MAP_POINTS,
    NamedArray,
    Subjects,
    estimate_survey_memory,
    find_array,
    find_text_column,
    plan_reading_blocks,
    resolve_subjects,
    wrap_clustered_array,
)
from bigfkc.descriptions.wording import choose_feature_prefix, make_feature_names
from bigfkc.engine.edited import extract_labels
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.preparation import Normalise
from bigfkc.engine.reading import UsableRows
from bigfkc.engine.run import correct_new_batches
from bigfkc.engine.scan import Scan
from bigfkc.errors import InputError
from bigfkc.jobs.growth import reopen_input
from bigfkc.jobs.origin import open_stored_vectors, stored_selection
from bigfkc.jobs.result import Result, load_model_if_available
from bigfkc.metrics.statistics import thin_sample
from bigfkc.model import Answer
from bigfkc.numerics.bottom_k import BottomK
from bigfkc.options import ResourceOptions
from bigfkc.runtime.executor import Progress, log
from bigfkc.runtime.local import Threads
from bigfkc.runtime.memory import MemoryEstimate
from bigfkc.runtime.schedulers import Resources
from bigfkc.storage.batches import with_batches
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.dataset import with_genes_of_model
from bigfkc.storage.places.location import locate
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import Source
from bigfkc.values import Array

if TYPE_CHECKING:
    from bigfkc.descriptions.columns import Column

MAX_SAMPLE_ROWS = 100_000
_MAX_SAMPLE_VALUES = 2**22
_MIN_SAMPLE_PER_CLUSTER = 30
_TILE_ROWS = 1024
UMAP_ARRAY = "obsm/X_umap"


@dataclass(frozen=True, eq=False)
class Survey:
    """The evidence for a description, and the further things that a page shows."""

    evidence: Evidence
    reader: ResultReader
    features: Measures | None = None  # the clustered features at the sample's rows, if they were needed
    umap: Measures | None = None  # the input's UMAP coordinates, if it has any
    mapped: Array = field(default_factory=lambda: np.arange(0))  # positions in the sample, for the page's map
    points: Array | None = None  # the mapped rows as points, if `features` cannot simply be prepared
    missing: dict[str, int] = field(default_factory=dict)  # how many rows lack each clustered feature
    warnings: tuple[str, ...] = ()


def run_survey(
    result: Result,
    using: list[str],
    levels: Levels,
    given_input: Any,
    options: ResourceOptions,
    progress: Progress,
    *,
    page_level: int | None = None,
) -> Survey:
    """Pick rows from the result, and then read the input's arrays and columns at those rows.

    With the level at which a page opens, also gather what only a page shows.
    """
    for_page = page_level is not None
    reader = ResultReader.open(result.store.location)
    scan_result = partial(_scan_result, result, reader, options, progress)
    try:
        data, source = reopen_input(result, given_input, "--using" if using else "a description")
    except InputError as error:
        if using or given_input is not None:
            raise
        picker = Picker(reader, levels, sample_per_cluster=1)
        with scan_result(estimate_survey_memory(result, picker, None, [], Subjects(), for_page=True)) as scan:
            return _survey_without_input(result, reader, levels, scan.run(picker), error)
    if embedding := result.report.get("embedding"):
        source = open_stored_vectors(result)
        using = using or [embedding["column"]]
    elif not using and source.layout.is_list_column:
        using = find_text_column(data, source.layout)

    clustered = wrap_clustered_array(result, data, source)
    subjects = resolve_subjects(result, data, clustered, using)
    umap = find_array(data, UMAP_ARRAY, source.layout.grid) if for_page else None
    arrays = list(subjects.arrays)
    if for_page and clustered not in arrays:
        arrays.append(clustered)
    if umap:
        arrays.append(umap)

    picker = Picker(reader, levels, _choose_quota(arrays, subjects, levels.n_finest))
    if page_level is not None:
        own_quota = _choose_quota(subjects.arrays, subjects, levels.count_clusters(page_level))
        if levels.n_finest != page_level or own_quota != picker.sample_per_cluster:
            picker = replace(picker, own_quotas={page_level: own_quota})
    lacks_outputs = not {"memberships", "outlier_scores"} <= set(reader.arrays)
    fitted = load_model_if_available(result) if lacks_outputs or for_page else None
    if fitted and lacks_outputs:
        picker = replace(picker, evaluate=partial(_evaluate_rows, fitted))
    memory = estimate_survey_memory(result, picker, source, arrays, subjects, for_page=for_page)

    with scan_result(memory) as scan:
        model_source = source
        if fitted:
            fitted, model_source = align_with_model(result, fitted, data, source, scan)
            if lacks_outputs:  # The model may have gained the offsets of new batches.
                picker = replace(picker, evaluate=partial(_evaluate_rows, fitted))
        picking_source = model_source if picker.evaluate else scan.source
        with scan_source(picking_source, scan.blocks, scan) as picking_scan:
            picks = picking_scan.run(picker)
        sample = _weigh_sample(picks.sample, picks.sizes)
        own_samples = {level: _weigh_own_sample(picks, levels, level) for level in picker.own_quotas}
        mapped = _choose_map_points(picks) if for_page else np.arange(0)
        measured_rows = np.unique(
            np.concatenate([picks.example_rows, *(each.rows for each in (sample, *own_samples.values()))])
        )

        measures: dict[NamedArray | None, Measures] = {}
        missing: dict[str, int] = {}
        for array in arrays:
            with scan_source(array.source, plan_reading_blocks(array.source), scan) as array_scan:
                rows = measured_rows if array in subjects.arrays else np.sort(sample.rows)
                measures[array] = array.make_measures(rows, read_values(array_scan, rows))
                if for_page and array is clustered and result.report["rows_skipped"]:
                    counts = array_scan.run(MissingValuesPass()).tolist()
                    missing = {name: count for name, count in zip(array.names, counts, strict=True) if count}
        columns = []
        if subjects.columns and subjects.table is not None:
            from bigfkc.descriptions.columns import read_columns

            shown_rows = np.union1d(picks.example_rows, sample.rows[mapped])
            columns = read_columns(subjects, scan, levels, measured_rows, shown_rows)
        points = None
        if for_page and fitted and model_source is not source and len(mapped):
            points = _read_points(fitted, model_source, sample.rows[mapped], scan)

    described = [array.prepare_for_traits(measures[array]) for array in subjects.arrays]
    evidence = Evidence(levels, picks, sample, described, columns, own_samples=own_samples)
    return Survey(evidence, reader, measures.get(clustered), measures.get(umap), mapped, points, missing)


@contextmanager
def _scan_result(
    result: Result, reader: ResultReader, options: ResourceOptions, progress: Progress, memory: MemoryEstimate
) -> Iterator[Scan]:
    """Yield a scan of the result's arrays, on as many workers as the budget admits."""
    with Resources.from_options(options, memory).start_executor() as executor:
        executor.require_visible(result.path, reader.check_visible)
        yield Scan(reader, reader.blocks, executor, progress=progress)


@contextmanager
def scan_source(source: Source, blocks: Blocks, scan: Scan) -> Iterator[Scan]:
    """Yield a scan like `scan`, but of this source.

    A source that cannot be read in blocks is staged in a copy, which only the driver can see.
    """
    if reason := source.staging_reason(blocks):
        log.info(f"Copying the numbers to a temporary folder: {reason}")
        with TemporaryDirectory(prefix="bigfkc-") as folder, closing(Threads(1)) as executor:
            copy = source.stage(locate(folder) / "input", blocks)
            yield replace(scan, source=copy, blocks=blocks, executor=executor)
    else:
        scan.executor.require_visible(source.layout.name, source.part(blocks[0]).check_visible)
        yield replace(scan, source=source, blocks=blocks)


def align_with_model(
    result: Result, fitted: Fitted, data: Any, source: Source, scan: Scan
) -> tuple[Fitted, Source]:
    """Give the source the model's genes and its batches, and give the model those batches' offsets."""
    normalise = fitted.preparation.find_step(Normalise)
    names = fitted.feature_names
    has_other_genes = source.layout.feature_names not in (None, names)
    if normalise and names and has_other_genes and not result.options["columns"]:
        source = with_genes_of_model(source, names, normalise.genes)
    if batch := result.options.get("batch"):
        source = source.with_layout(keeps_missing=fitted.imputes, as_counts=bool(normalise))
        source = with_batches(data, source, stored_selection(result), batch)
        # Rows that were predicted or appended may be of batches that are new to the model.
        if "fit" in result.header or result.header.get("appends"):
            with scan_source(source, plan_reading_blocks(source), scan) as batch_scan:
                fitted = correct_new_batches(fitted, batch_scan)
    return fitted, source


def _evaluate_rows(fitted: Fitted, rows: UsableRows) -> Answer:
    return fitted.model.briefly(fitted.preparation.transform_rows(rows))


def _read_points(fitted: Fitted, source: Source, rows: Array, scan: Scan) -> Array:
    """Read these rows and prepare them for the model, in the order given."""
    with scan_source(source, plan_reading_blocks(source), scan) as source_scan:
        gathered = source_scan.gather("reading the map's rows", np.sort(rows))
    return fitted.preparation.transform_rows(gathered)[np.searchsorted(gathered.numbers, rows)]


def _choose_quota(arrays: list[NamedArray], subjects: Subjects, n_clusters: int) -> int:
    """Return the rows to sample from each cluster, if these arrays and the subjects' columns are read."""
    values_per_row = sum(array.values_per_row for array in arrays) + len(subjects.columns)
    sample_size = min(MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // max(1, values_per_row))
    return max(_MIN_SAMPLE_PER_CLUSTER, sample_size // n_clusters)


def _weigh_sample(drawn: BottomK, sizes: Array) -> Sample:
    """Weigh each sampled row by the number of its cluster's rows that it stands for."""
    clusters = drawn.groups
    return Sample(drawn.rows, clusters, sizes[clusters] / np.bincount(clusters)[clusters])


def _weigh_own_sample(picks: Picks, levels: Levels, level: int) -> Sample:
    return _weigh_sample(picks.kept[level, "sample"], np.bincount(levels.find_parents(level), picks.sizes))


def _choose_map_points(picks: Picks) -> Array:
    """Return positions in the sample, best first. Clusters share them by √size, so that small ones show."""
    sample = picks.sample
    return np.argsort(sample.ranks / np.sqrt(picks.sizes[sample.groups]), kind="stable")[:MAX_MAP_POINTS]


def _survey_without_input(
    result: Result, reader: ResultReader, levels: Levels, picks: Picks, cause: InputError
) -> Survey:
    """Take the traits from the model's points. The sizes and the examples are still the result's."""
    if "fit" in result.header:  # A prediction must show nothing of the fitted rows.
        warning = f"{cause} Without it a prediction has no traits, and examples are row numbers."
        log.warning(warning)
        evidence = Evidence(levels, picks, _weigh_sample(picks.sample, picks.sizes), [], has_input=False)
        return Survey(evidence, reader, warnings=(warning,))
    warning = f"{cause} For now the traits are those of the model's own sample, and examples are row numbers."
    log.warning(warning)
    fitted = result.model
    sample, points = _sample_model_points(fitted, levels)
    prefix = choose_feature_prefix(result.options)
    names = fitted.feature_names or make_feature_names(prefix, fitted.n_features)
    features, columns = _decode_points(fitted, names, sample, points, levels.n_finest)
    evidence = Evidence(levels, picks, sample, [features.drop_categories()], columns, has_input=False)
    mapped = np.random.default_rng(0).permutation(sample.rows)[:MAX_MAP_POINTS]
    return Survey(evidence, reader, features, mapped=mapped, points=points[mapped], warnings=(warning,))


def _sample_model_points(fitted: Fitted, levels: Levels) -> tuple[Sample, Array]:
    """Return a sample of the model's points, with rows numbered from 0, and the points themselves."""
    coreset = thin_sample(fitted.raw_rows, min(MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // fitted.n_features))
    stored_values = []
    for start in range(0, len(coreset), _TILE_ROWS):
        answer = fitted.model.briefly(coreset.points[start : start + _TILE_ROWS])
        stored_values.append(
            answer.outputs["leaves"] if levels.array_name == "leaves" else extract_labels(answer)
        )
    clusters = levels.find_finest(np.concatenate(stored_values))
    is_labelled = clusters >= 0
    coreset = coreset[is_labelled]
    weights = coreset.weights / coreset.weights.min()
    return Sample(np.arange(len(coreset)), clusters[is_labelled], weights), coreset.points


def _decode_points(
    fitted: Fitted, names: Sequence[str], sample: Sample, points: Array, n_clusters: int
) -> tuple[Measures, list["Column"]]:
    """Return the points in the input's units, and the counts of any categories among them."""
    preparation = fitted.preparation
    encoding = preparation.encoding
    kinds = encoding.kinds if encoding else None
    measures = Measures(names, sample.rows, preparation.inverse_transform(points), kinds=kinds)
    if not encoding or not encoding.categories or preparation.components is not None:
        return measures, []
    from bigfkc.descriptions.columns import Column
    from bigfkc.descriptions.terms import TextCounts, pa

    columns = []
    for name, shares in encoding.decode_level_shares(points).items():
        likeliest = np.argmax(list(shares.values()), axis=0)
        cells = pa.array(list(shares)).take(likeliest)
        counts = TextCounts.from_cells(cells, sample.clusters, n_clusters, categorical=True)
        columns.append(Column(name, categorical=True, untyped=False, kind="text", counts=counts))
    return measures, columns
