"""The passes behind a description, planned to fit the memory budget."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.descriptions.evidence import Evidence, Sample
from bigfkc.descriptions.levels import Levels
from bigfkc.descriptions.measures import Measures, read_rows_of
from bigfkc.descriptions.passes import WAVE_TASKS, Passes
from bigfkc.descriptions.picking import EXAMPLES, KINDS, Picker, Picks, read_rows
from bigfkc.descriptions.stand_in import decoded, stored_sample
from bigfkc.descriptions.subjects import (
    NamedArray,
    Subjects,
    clustered_array,
    named_array,
    subjects_of,
)
from bigfkc.descriptions.wording import features_name, numbered
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.memory import labelling_memory
from bigfkc.errors import InputError
from bigfkc.jobs.origin import clustered_input
from bigfkc.jobs.result import Result
from bigfkc.options import ResourceOptions
from bigfkc.runtime.local import Threads
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate
from bigfkc.runtime.progress import Progress, log
from bigfkc.runtime.schedulers import Resources
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.export.stored_result import ARRAY_OF, StoredResult
from bigfkc.storage.places.location import locate
from bigfkc.storage.source import Source
from bigfkc.values import Array, flatten

if TYPE_CHECKING:
    from bigfkc.descriptions.columns import Column

SAMPLE_ROWS, SAMPLE_VALUES, FEWEST_SAMPLED = 100_000, 2**22, 30  # the last is for each cluster
MAP_POINTS, OWN_MAP = 6000, "obsm/X_umap"
_BLOCK_BYTES, _BLOCK_ROWS = 16 * MIB, 2**19
# Arrow with scikit-learn's stop words; one piece of text with its tokens; one column's counts, twice over.
_TEXT_LIBRARY_BYTES, _TEXT_TASK_BYTES, _TEXT_COLUMN_BYTES = 100 * MIB, 64 * MIB, 8 * MIB
_SCORING_BYTES, _PAGE_BYTES, _CARD_BYTES = 64 * MIB, 96 * MIB, MIB // 9


@dataclass(frozen=True, eq=False)
class Survey:
    evidence: Evidence
    stored: StoredResult
    features: Measures | None = None  # the clustered ones at the sample's rows, where they were needed
    own_map: Measures | None = None
    mapped: Array = field(default_factory=lambda: np.arange(0))  # positions in the sample, for a page's map
    points: Array | None = None  # those rows as the model sees them, if they are the model's own
    missing: dict[str, int] = field(default_factory=dict)  # rows that lack each clustered feature
    warnings: tuple[str, ...] = ()


def levels_of(result: Result, wanted: list[int]) -> Levels:
    """These cuts of the tree, or if none is wanted, the result's own clusters."""
    if not wanted:
        return Levels.only(result.report["n_clusters"])
    if (tree := result.model.model.tree) is None:
        raise InputError(
            f"{result.path} has no cluster tree, so it has no levels. Leave --level out, or fit it again "
            "with this version of bigfkc and the graph kernel."
        )
    return Levels("leaves", {level: tree.cut(level) for level in sorted(wanted)}, tree.labels)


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
    layers = ["label", "memberships", *(own for own, array in ARRAY_OF.items() if array in result.arrays)]
    stored = StoredResult.at(result.store.location, layers)  # which refuses any that has lost chunks
    try:
        data, source = clustered_input(result, given, "--using" if using else "a description")
    except InputError as fault:
        if using or given is not None:
            raise
        return _without_input(result, stored, levels, options, progress, fault)
    clustered = clustered_array(result, data, source)
    subjects = subjects_of(result, data, clustered, using)
    own_map = named_array(data, OWN_MAP, source) if for_page else None
    arrays = list(dict.fromkeys([*subjects.arrays, *[clustered] * for_page, *filter(None, [own_map])]))
    width = sum(array.row_values for array in arrays) + len(subjects.columns)
    sampled = max(FEWEST_SAMPLED, min(SAMPLE_ROWS, SAMPLE_VALUES // width) // levels.finest)
    picker = Picker(stored.arrays, levels, sampled)
    if not {"memberships", "outlier_scores"} <= set(stored.arrays):
        picker = replace(picker, evaluate=partial(_evaluate, result.model))
    needs = _needs(result, picker, stored.blocks, source, arrays, len(subjects.columns), for_page)

    with Resources.of(options, needs).executor() as executor:
        passes = Passes(executor, progress)
        executor.require_visible(result.path, stored.labels.check_visible)
        with _readable(source if picker.evaluate else None, stored.blocks, passes) as (readable, over):
            picks = picker.picks(over, stored.blocks, readable)
        sample = _sample(picks)
        mapped = _mapped(picks) if for_page else np.arange(0)
        examples = np.concatenate([part.rows for part in picks.examples.values()])
        measures: dict[NamedArray | None, Measures] = {}
        missing: dict[str, int] = {}
        for array in arrays:
            counted = for_page and array is clustered and result.report["rows_skipped"] > 0
            measures[array], lacking = _measure(array, np.union1d(sample.rows, examples), passes, counted)
            missing |= {array.names[column]: int(lacking[column]) for column in np.flatnonzero(lacking)}
        shown = np.union1d(examples, sample.rows[mapped])
        columns = _columns(subjects, stored, levels, (np.sort(sample.rows), shown), passes)
    evidence = Evidence(levels, picks, sample, [measures[array] for array in subjects.arrays], columns)
    return Survey(evidence, stored, measures.get(clustered), measures.get(own_map), mapped, missing=missing)


def _without_input(
    result: Result,
    stored: StoredResult,
    levels: Levels,
    options: ResourceOptions,
    progress: Progress,
    cause: InputError,
) -> Survey:
    """Sizes and examples are still the result's, and the traits are those of the points in its model."""
    warning = f"{cause} For now the traits are those of the model's own sample, and examples are row numbers."
    log.warning(warning)
    fitted, picker = result.model, Picker(stored.arrays, levels, 1)
    needs = _needs(result, picker, stored.blocks, None, [], 0, for_page=True)
    with Resources.of(options, needs).executor() as executor:
        picks = picker.picks(Passes(executor, progress), stored.blocks, None)
    sample, points = stored_sample(fitted, levels, min(SAMPLE_ROWS, SAMPLE_VALUES // fitted.n_features))
    names = fitted.feature_names or numbered(features_name(result.options), fitted.n_features)
    features, columns = decoded(fitted, names, sample, points, levels.finest)
    evidence = Evidence(levels, picks, sample, [features], columns, of_input=False)
    mapped = np.random.default_rng(0).permutation(sample.rows)[:MAP_POINTS]
    return Survey(evidence, stored, features, mapped=mapped, points=points[mapped], warnings=(warning,))


def _evaluate(fitted: Fitted, rows: Any) -> tuple[Array, Array]:
    return fitted.model.evaluate(fitted.preparation(rows))


def _sample(picks: Picks) -> Sample:
    clusters = picks.sample.clusters
    return Sample(picks.sample.rows, clusters, picks.sizes[clusters] / np.bincount(clusters)[clusters])


def _mapped(picks: Picks) -> Array:
    """The best points for a map first. Clusters get them by the root of their size, so small ones show."""
    sample = picks.sample
    return np.argsort(sample.ranks / np.sqrt(picks.sizes[sample.clusters]), kind="stable")[:MAP_POINTS]


def _blocks(source: Source) -> Blocks:
    layout = source.layout
    return Blocks.following(layout.grid, layout.chunks, min(_BLOCK_ROWS, layout.rows_in(_BLOCK_BYTES)))


@contextmanager
def _readable(source: Source | None, blocks: Blocks, passes: Passes) -> Iterator[tuple[Any, Passes]]:
    """The source, or a temporary copy if it cannot be read in blocks, and the passes that can see it."""
    if source is None:
        yield None, passes
    elif reason := source.staging_reason(blocks):
        log.info(f"Copying the numbers to a temporary folder: {reason}")
        with TemporaryDirectory(prefix="bigfkc-") as folder, closing(Threads(1)) as here:
            yield source.staged(locate(folder) / "input", blocks), replace(passes, executor=here)
    else:
        passes.executor.require_visible(source.layout.name, source.part(blocks[0]).check_visible)
        yield source, passes


def _measure(array: NamedArray, rows: Array, passes: Passes, count_missing: bool) -> tuple[Measures, Array]:
    blocks = _blocks(array.source)
    with _readable(array.source, blocks, passes) as (source, over):
        values, missing = read_rows_of(source, blocks, rows, over, count_missing=count_missing)
    abundances = array.genes or not isinstance(values, np.ndarray)
    return Measures(array.names, rows, values, abundances, array.source.layout.kinds), missing


def _columns(
    subjects: Subjects, stored: StoredResult, levels: Levels, wanted: tuple[Array, Array], passes: Passes
) -> list["Column"]:
    if not subjects.columns or subjects.offered is None:
        return []
    from bigfkc.descriptions.columns import read_columns

    return read_columns(
        subjects.offered,
        subjects.columns,
        stored.blocks,
        lambda box: levels.clusters(read_rows(stored.arrays[levels.array], box)),
        levels.finest,
        wanted,
        passes,
    )


def _needs(
    result: Result,
    picker: Picker,
    blocks: Blocks,
    clustered: Source | None,
    arrays: list[NamedArray],
    n_columns: int,
    for_page: bool,
) -> MemoryEstimate:
    """The passes run one after another, so a task needs what the hungriest of them does."""
    k, n_rows = result.report["n_clusters"], result.report["rows"]
    examples = len(KINDS) * EXAMPLES * sum(picker.levels.tables)
    picked = min(n_rows, picker.sampled * picker.levels.finest + examples)
    kept = picker.arrays["memberships"].shape[-1] if "memberships" in picker.arrays else 0
    picking = blocks.rows * (100 + 14 * kept)
    tasks, libraries, staging = [picking, _TEXT_TASK_BYTES * bool(n_columns)], [0], [_SCORING_BYTES]
    held = 64 * picked + n_columns * (_TEXT_COLUMN_BYTES + 400 * examples)
    if picker.evaluate or for_page:
        held += 2 * sum(array.nbytes for array in flatten(result.model)[1].values())
    if picker.evaluate and clustered:
        labelling = labelling_memory(clustered, blocks, k, 0)
        tasks.append(picking + labelling.task)
        libraries.append(clustered.layout.library_bytes)
        staging.append(labelling.fit)
    for source in (array.source for array in arrays):
        own, layout = _blocks(source), source.layout
        staged = source.staging_reason(own) is not None
        tasks.append((source.staged_read_bytes(own) if staged else source.read_bytes(own)) + 9 * own.rows)
        libraries.append(layout.library_bytes)
        staging.append(source.staging_bytes(own) * staged)
        held += 2 * picked * layout.row_bytes  # the parts beside the whole, or the whole beside its columns
    return MemoryEstimate(
        libraries=LIBRARY_BYTES + max(*libraries, _TEXT_LIBRARY_BYTES * bool(n_columns)),
        held=held,
        fit=max(*staging, (_PAGE_BYTES + _CARD_BYTES * sum(picker.levels.tables)) * for_page),
        task=max(tasks) + WAVE_TASKS * 20 * min(picked, blocks.rows),
        remedy="name fewer columns with --using, or fewer clusters with --level",
    )
