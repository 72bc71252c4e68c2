"""The passes behind a description.

MERGED descriptions.stand_in: The rows that a model keeps, standing in for an input that cannot be read again.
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
from bigfkc.descriptions.measures import CountingMissing, Measures, values_at
from bigfkc.descriptions.picking import Picker, Picks
from bigfkc.descriptions.subjects import (
    MAP_POINTS,
    NamedArray,
    Subjects,
    clustered_array,
    describing_memory,
    named_array,
    reading_blocks,
    subjects_of,
)
from bigfkc.descriptions.wording import features_name, numbered
from bigfkc.engine.edited import labels_in
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.label import EMBEDDING
from bigfkc.engine.preparation import Normalise
from bigfkc.engine.reading import Usable
from bigfkc.engine.run import knowing_batches
from bigfkc.engine.scan import Scan
from bigfkc.errors import InputError
from bigfkc.jobs.origin import clustered_input, selection_of
from bigfkc.jobs.result import Result, model_at_hand
from bigfkc.metrics.statistics import thinned
from bigfkc.model import Answer
from bigfkc.options import ResourceOptions
from bigfkc.runtime.executor import Progress, log
from bigfkc.runtime.local import Threads
from bigfkc.runtime.memory import MemoryEstimate
from bigfkc.runtime.schedulers import Resources
from bigfkc.storage.batches import with_batches
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.dataset import with_genes_of_model
from bigfkc.storage.inputs import open_source
from bigfkc.storage.places.location import locate
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import Selection, Source
from bigfkc.values import Array

if TYPE_CHECKING:
    from bigfkc.descriptions.columns import Column

SAMPLE_ROWS, SAMPLE_VALUES, FEWEST_SAMPLED = 100_000, 2**22, 30  # the last is for each cluster
OWN_MAP = "obsm/X_umap"


@dataclass(frozen=True, eq=False)
class Survey:
    evidence: Evidence
    stored: ResultReader
    features: Measures | None = None  # the clustered ones at the sample's rows, where they were needed
    own_map: Measures | None = None
    mapped: Array = field(default_factory=lambda: np.arange(0))  # positions in the sample, for a page's map
    points: Array | None = None  # those rows as the model sees them, if they are the model's own
    missing: dict[str, int] = field(default_factory=dict)  # rows that lack each clustered feature
    warnings: tuple[str, ...] = ()


def survey(
    result: Result,
    using: list[str],
    levels: Levels,
    given: Any,
    options: ResourceOptions,
    progress: Progress,
    *,
    for_page: bool = False,
) -> Survey:
    stored = ResultReader.open(result.store.location)
    scanning = partial(_scanning, result, stored, options, progress)
    try:
        data, source = clustered_input(result, given, "--using" if using else "a description")
    except InputError as fault:
        if using or given is not None:
            raise
        picker = Picker(stored, levels, 1)
        with scanning(describing_memory(result, picker, None, [], Subjects(), for_page=True)) as scan:
            return _without_input(result, stored, levels, scan.run(picker), fault)
    if embedding := result.report.get("embedding"):
        source = open_source(result.store.location, Selection(array=EMBEDDING.name))
        using = using or [embedding["column"]]
    clustered = clustered_array(result, data, source)
    subjects = subjects_of(result, data, clustered, using)
    own_map = named_array(data, OWN_MAP, source) if for_page else None
    arrays = list(dict.fromkeys([*subjects.arrays, *[clustered] * for_page, *filter(None, [own_map])]))
    width = sum(array.row_values for array in arrays) + len(subjects.columns)
    sampled = max(FEWEST_SAMPLED, min(SAMPLE_ROWS, SAMPLE_VALUES // width) // levels.finest)
    picker = Picker(stored, levels, sampled)
    evaluates = not {"memberships", "outlier_scores"} <= set(stored.arrays)
    if (fitted := model_at_hand(result) if evaluates or for_page else None) and evaluates:
        picker = replace(picker, evaluate=partial(_evaluate, fitted))

    with scanning(describing_memory(result, picker, source, arrays, subjects, for_page=for_page)) as scan:
        fitted, modelled = _as_modelled(result, fitted, data, source, scan) if fitted else (None, source)
        picker = replace(picker, evaluate=partial(_evaluate, fitted) if fitted and evaluates else None)
        with _scan_of(modelled if picker.evaluate else scan.source, scan.blocks, scan) as over:
            picks = over.run(picker)
        sample, mapped = _sample(picks), _mapped(picks) if for_page else np.arange(0)
        measured = np.union1d(sample.rows, picks.example_rows)
        measures: dict[NamedArray | None, Measures] = {}
        missing: dict[str, int] = {}
        for array in arrays:
            with _scan_of(array.source, reading_blocks(array.source), scan) as over:
                measures[array] = array.measures(measured, values_at(over, measured))
                if for_page and array is clustered and result.report["rows_skipped"]:
                    counts = zip(array.names, over.run(CountingMissing()).tolist(), strict=True)
                    missing = {name: count for name, count in counts if count}
        columns = _columns(
            subjects, scan, levels, measured, np.union1d(picks.example_rows, sample.rows[mapped])
        )
        points = None
        if for_page and fitted and modelled is not source and len(mapped):
            with _scan_of(modelled, reading_blocks(modelled), scan) as over:
                rows = over.gather("reading the map's rows", np.sort(sample.rows[mapped]))
            points = fitted.preparation.of(rows)[np.searchsorted(rows.numbers, sample.rows[mapped])]
    described = [array.described(measures[array]) for array in subjects.arrays]
    evidence = Evidence(levels, picks, sample, described, columns)
    return Survey(evidence, stored, measures.get(clustered), measures.get(own_map), mapped, points, missing)


def _as_modelled(
    result: Result, fitted: Fitted, data: Any, source: Source, scan: Scan
) -> tuple[Fitted, Source]:
    """The rows with the model's genes and their own batches, and the model with those batches' offsets."""
    counts, names = fitted.preparation.step(Normalise), fitted.feature_names
    if (
        counts
        and names
        and source.layout.feature_names not in (None, names)
        and not result.options["columns"]
    ):
        source = with_genes_of_model(source, names, counts.genes)
    if batch := result.options.get("batch"):
        source = source.described(keeps_missing=fitted.imputes, as_counts=bool(counts))
        source = with_batches(data, source, selection_of(result), batch)
        if "fit" in result.header:
            with _scan_of(source, reading_blocks(source), scan) as over:
                fitted = knowing_batches(fitted, over)
    return fitted, source


def _without_input(
    result: Result, stored: ResultReader, levels: Levels, picks: Picks, cause: InputError
) -> Survey:
    """Sizes and examples are still the result's, and the traits are those of the points in its model."""
    if (fitted := model_at_hand(result)) is None:
        log.warning(
            warning := f"{cause} Without that or the fit there are no traits, and examples are row numbers."
        )
        return Survey(
            Evidence(levels, picks, _sample(picks), [], of_input=False), stored, warnings=(warning,)
        )
    warning = f"{cause} For now the traits are those of the model's own sample, and examples are row numbers."
    log.warning(warning)
    sample, points = stored_sample(fitted, levels, min(SAMPLE_ROWS, SAMPLE_VALUES // fitted.n_features))
    names = fitted.feature_names or numbered(features_name(result.options), fitted.n_features)
    features, columns = decoded(fitted, names, sample, points, levels.finest)
    evidence = Evidence(levels, picks, sample, [features.without_categories()], columns, of_input=False)
    # The page of a prediction must not show the fitted rows.
    mapped = np.random.default_rng(0).permutation(sample.rows)[: 0 if "fit" in result.header else MAP_POINTS]
    return Survey(evidence, stored, features, mapped=mapped, points=points[mapped], warnings=(warning,))


@contextmanager
def _scanning(
    result: Result,
    stored: ResultReader,
    options: ResourceOptions,
    progress: Progress,
    needs: MemoryEstimate,
) -> Iterator[Scan]:
    """A scan of the result's own clusters, on as many workers as the budget admits."""
    with Resources.of(options, needs).executor() as executor:
        executor.require_visible(result.path, stored.check_visible)
        yield Scan(stored, stored.blocks, executor, progress=progress)


@contextmanager
def _scan_of(source: Source, blocks: Blocks, scan: Scan) -> Iterator[Scan]:
    """A like scan of this source or, if it cannot be read in blocks, of a copy that only the driver sees."""
    if reason := source.staging_reason(blocks):
        log.info(f"Copying the numbers to a temporary folder: {reason}")
        with TemporaryDirectory(prefix="bigfkc-") as folder, closing(Threads(1)) as here:
            copy = source.staged(locate(folder) / "input", blocks)
            yield replace(scan, source=copy, blocks=blocks, executor=here)
    else:
        scan.executor.require_visible(source.layout.name, source.part(blocks[0]).check_visible)
        yield replace(scan, source=source, blocks=blocks)


def _evaluate(fitted: Fitted, rows: Usable) -> Answer:
    return fitted.model.briefly(fitted.preparation.of(rows))


def _sample(picks: Picks) -> Sample:
    clusters = picks.sample.groups
    return Sample(picks.sample.rows, clusters, picks.sizes[clusters] / np.bincount(clusters)[clusters])


def _mapped(picks: Picks) -> Array:
    """The best points for a map first. Clusters get them by the root of their size, so small ones show."""
    sample = picks.sample
    return np.argsort(sample.ranks / np.sqrt(picks.sizes[sample.groups]), kind="stable")[:MAP_POINTS]


def _columns(subjects: Subjects, scan: Scan, levels: Levels, measured: Array, shown: Array) -> list["Column"]:
    if not subjects.columns or subjects.offered is None:
        return []
    from bigfkc.descriptions.columns import read_columns

    return read_columns(subjects, scan, levels, measured, shown)


_TILE_ROWS = 1024


def stored_sample(fitted: Fitted, levels: Levels, most: int) -> tuple[Sample, Array]:
    """Some of the model's prepared points, numbered from 0."""
    few = thinned(fitted.raw_rows, most)
    answers = (fitted.model.briefly(few.points[i : i + _TILE_ROWS]) for i in range(0, len(few), _TILE_ROWS))
    units = [a.outputs["leaves"] if levels.array == "leaves" else labels_in(a) for a in answers]
    clusters = levels.clusters(np.concatenate(units))
    few, clusters = few[clusters >= 0], clusters[clusters >= 0]
    return Sample(np.arange(len(few)), clusters, few.weights / few.weights.min()), few.points


def decoded(
    fitted: Fitted, names: Sequence[str], sample: Sample, points: Array, n_clusters: int
) -> tuple[Measures, list["Column"]]:
    """The points in the input's units, and the counts of any categories among them."""
    preparation, encoding = fitted.preparation, fitted.preparation.encoding
    kinds = encoding.kinds if encoding else None
    measures = Measures(names, sample.rows, preparation.undone(points), kinds=kinds)
    if not encoding or not encoding.categories or preparation.components is not None:
        return measures, []
    from bigfkc.descriptions.columns import Column
    from bigfkc.descriptions.terms import TextCounts, pa

    columns = []
    for name, axes in encoding.level_shares(points).items():
        cells = pa.array(list(axes)).take(np.argmax(list(axes.values()), axis=0))
        counts = TextCounts.of(cells, sample.clusters, n_clusters, categorical=True)
        columns.append(Column(name, categorical=True, untyped=False, kind="text", counts=counts))
    return measures, columns
