"""The columns and arrays of the input that clusters are described by, and the memory that this needs."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.picking import EXAMPLE_KINDS, N_EXAMPLES, PICK_BYTES, Picker
from bigfkc.descriptions.wording import choose_feature_prefix, make_feature_names
from bigfkc.engine.memory import estimate_labelling_memory
from bigfkc.engine.plan import choose_blocks
from bigfkc.engine.preparation import scale_counts
from bigfkc.engine.scan import WAVE_BYTES
from bigfkc.errors import InputError, unknown_name
from bigfkc.jobs.origin import stored_selection
from bigfkc.jobs.result import Result, load_model_if_available
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate, total_bytes
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.inputs import open_source
from bigfkc.storage.source import Conventions, Layout, Selection, Source, find_positions
from bigfkc.values import Array, stored_bytes

if TYPE_CHECKING:
    from bigfkc.storage.columns import NamedColumns

MAX_MAP_POINTS = 6000
MAX_SHOWN_CHARACTERS = 2000  # of one cell
MAX_SHOWN_FEATURES = 20  # Of a wider array, an example shows only the columns of its cluster's traits.
WAITING_BYTES = 16 * MIB  # the text that waits to be counted, in all columns together
COUNTS_BYTES = 48 * MIB  # the counts of terms, in all columns together
_INSPECTED_ROWS = 1000
_TEXT_LIBRARY_BYTES = 100 * MIB  # Arrow, and scikit-learn for its stop words
_TEXT_TASK_BYTES = 96 * MIB  # one piece of text with its words and phrases
_MERGING_COUNTS_BYTES = 96 * MIB  # the sorted copies of two million counts that are being pruned
_DOCUMENT_COLUMNS = 2  # how many columns are assumed to hold long documents
_SCORING_BYTES = 64 * MIB
_PAGE_BYTES = 96 * MIB
_CARD_BYTES = MIB // 16


@dataclass(frozen=True, eq=False)
class NamedArray:
    """A numeric array of the input, which has a row for each row of the result."""

    source: Source
    prefix: str = "feature"  # for the names of features that have none
    holds_genes: bool = False
    scaled_as_counts: bool = False
    # The positions of the genes to describe. Rows are still read whole, because normalising needs their sums.
    selected_genes: list[int] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        layout = self.source.layout
        return layout.feature_names or make_feature_names(self.prefix, layout.n_features)

    @property
    def values_per_row(self) -> int:
        """The numbers that a row holds, less the zeros that a sparse row leaves out."""
        layout = self.source.layout
        density = 1 if layout.sparse_density is None else layout.sparse_density
        return 1 + round(layout.n_features * density)

    def make_measures(self, rows: Array, values: Any) -> Measures:
        layout = self.source.layout
        is_abundance = self.holds_genes or layout.sparse_density is not None
        return Measures(self.names, rows, values, is_abundance, layout.kinds)

    def prepare_for_traits(self, measures: Measures) -> Measures:
        """Return the values that traits are computed from.

        Counts are normalised, or a cluster of deeply sequenced cells would have every gene as a marker.
        """
        if not (self.scaled_as_counts or self.source.layout.holds_counts):
            return measures.drop_categories()
        values = scale_counts(measures.values).log1p()
        genes = self.selected_genes or slice(None)
        names = np.array(measures.names, object)[genes].tolist()
        return replace(measures, names=names, values=values[:, genes], is_abundance=True)


@dataclass(frozen=True, eq=False)
class Subjects:
    """The arrays and the columns that the clusters are described by."""

    arrays: list[NamedArray] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    table: "NamedColumns | None" = None  # all of the input's columns
    conventions: Conventions = field(default_factory=Conventions)  # under which the features were read


def resolve_subjects(result: Result, data: Any, clustered: NamedArray, using: list[str]) -> Subjects:
    """Look for each name among the columns, then the arrays, and then the clustered features and genes."""
    layout = clustered.source.layout
    kinds = zip(clustered.names, layout.kinds or (), strict=False)
    categories = [name for name, kind in kinds if kind == "category"]
    if not using and not categories:
        return Subjects([clustered])
    from bigfkc.storage.columns import open_named_columns

    batch = result.options.get("batch")
    categorical = [*categories, batch] if batch else categories
    table = open_named_columns(
        data, layout.grid, result.labels.metadata.dimension_names, categorical, result.options["array"]
    )
    table = replace(table, categorical=table.categorical | set(categorical))
    if not using:
        numeric = [clustered] if len(categories) < len(clustered.names) else []
        return Subjects(numeric, [name for name in categories if name in table.names], table)

    arrays, columns, features = [], [], []
    for name in using:
        column = _match_name(name, table.names)
        if column in table.vectors:
            arrays.append(NamedArray(open_source(data, Selection(columns=(column,))), column))
        elif column is not None:
            columns.append(column)
        elif array := find_array(data, name, layout.grid) or find_array(data, f"obsm/{name}", layout.grid):
            arrays.append(array)
        else:
            features.append(name)
    if features:
        arrays.append(_open_features(result, data, features, table.names))
    return Subjects(arrays, list(dict.fromkeys(columns)), table, layout.conventions)


def find_text_column(data: Any, layout: Layout) -> list[str]:
    """Return the name of the column whose texts are the longest, or nothing if no column holds texts."""
    from bigfkc.descriptions.terms import TextCounts
    from bigfkc.storage.columns import open_named_columns
    from bigfkc.storage.formats.decoding import cast_to_text, pc, unwrap_cells

    table = open_named_columns(data, layout.grid, ())
    if not table.texts:
        return []
    first_rows = Box((0,), (min(layout.n_rows, _INSPECTED_ROWS),))
    lengths = {}
    for name, cells in table.open_reader(table.texts, MAX_SHOWN_CHARACTERS)(first_rows).items():
        texts = cast_to_text(unwrap_cells(cells))
        counts = TextCounts.from_cells(texts, np.zeros(len(texts), np.int32), 1, categorical=False)
        if texts.null_count < len(texts) and counts.choose_counts()[0] == "word":
            lengths[name] = pc.sum(pc.utf8_length(texts)).as_py()
    return [max(lengths, key=lengths.__getitem__)] if lengths else []


def wrap_clustered_array(result: Result, data: Any, source: Source) -> NamedArray:
    """Wrap the source that was clustered, with what the result says of its values."""
    options = result.options
    is_anndata = hasattr(data, "obs_names") or source.layout.name.endswith(".h5ad")
    holds_genes = _is_gene_array(options["array"]) if options["array"] else is_anndata
    scaled_as_counts = options.get("scale") == "counts" or any(
        choice["name"] == "scale" and choice["value"] == "counts" for choice in result.report["choices"]
    )
    return NamedArray(source, choose_feature_prefix(options), holds_genes, scaled_as_counts)


def find_array(data: Any, name: str, grid: tuple[int, ...]) -> NamedArray | None:
    """Return the input's array of this name, or None if it has none on this grid of rows."""
    with suppress(InputError):
        source = open_source(data, Selection(array=name))
        if source.layout.grid == grid:
            return NamedArray(source, name, _is_gene_array(name))
    return None


def _open_features(result: Result, data: Any, names: list[str], columns: list[str]) -> NamedArray:
    """Open some bands or genes, whether or not they were clustered."""
    known: list[str] = []
    widened = replace(
        stored_selection(result), columns=None, weights=None, all_columns=False, exclude=(), text=None
    )
    for selection in (widened, Selection(array="X")):
        with suppress(InputError):
            whole = open_source(data, selection)
            if whole.layout.holds_counts:
                return NamedArray(
                    whole, selected_genes=find_positions(names, whole.layout.feature_names or ())
                )
        with suppress(InputError):
            return NamedArray(open_source(data, replace(selection, columns=tuple(names))))
        with suppress(InputError):
            known += open_source(data, selection).layout.feature_names or ()
    absent = next((name for name in names if _match_name(name, known) is None), names[0])
    raise unknown_name("column or array", absent, [*columns, *known])


def _match_name(name: str, known: list[str]) -> str | None:
    with suppress(InputError):
        return known[find_positions([name], known)[0]]
    return None


def _is_gene_array(name: str) -> bool:
    return name in ("X", "raw/X") or name.startswith("layers/")


def plan_reading_blocks(source: Source) -> Blocks:
    """Choose the blocks for a pass that only reads."""
    return choose_blocks(source.layout, n_clusters=1, top=0)


def estimate_survey_memory(
    result: Result,
    picker: Picker,
    clustered: Source | None,
    arrays: list[NamedArray],
    subjects: Subjects,
    *,
    for_page: bool,
) -> MemoryEstimate:
    """Bound a survey's memory. Its passes run in turn, so a task needs as much as the largest one does."""
    levels = picker.levels
    blocks = picker.reader.blocks
    n_rows = result.report["rows"]
    n_columns = len(subjects.columns)
    n_picked = min(n_rows, picker.max_rows)
    n_memberships = result.memberships.shape[-1] if "memberships" in result.arrays else 0
    passes = [
        estimate_labelling_memory(array.source, plan_reading_blocks(array.source), 1, 0) for array in arrays
    ]
    evaluating = None
    if picker.evaluate and clustered:
        evaluating = estimate_labelling_memory(clustered, blocks, levels.n_fitted, 0)
        passes.append(evaluating)
    picking = total_bytes(
        keys_and_row_numbers=120 * blocks.rows,
        memberships=14 * n_memberships * blocks.rows,
        certainties=4 * len(levels.tables) * blocks.rows,
        picks_being_merged=4 * PICK_BYTES * n_picked,
        evaluating=evaluating.task if evaluating else 0,
    )

    def count_read_rows(array: NamedArray) -> int:
        return (
            n_picked if array in subjects.arrays else min(n_rows, picker.sample_per_cluster * levels.n_finest)
        )

    fitted = load_model_if_available(result) if picker.evaluate or for_page else None
    n_shown = min(n_rows, picker.max_examples + (MAX_MAP_POINTS if for_page else 0))
    held = total_bytes(
        picks=64 * n_picked,
        # An array's picked rows are held as parts beside the whole, or as the whole beside its columns.
        picked_rows=2 * sum(count_read_rows(array) * array.source.layout.row_bytes for array in arrays),
        model=2 * stored_bytes(fitted) + fitted.model.table_bytes if fitted else 0,
        shown_documents=n_shown * MAX_SHOWN_CHARACTERS * min(n_columns, _DOCUMENT_COLUMNS),
        shown_cells=40 * n_shown * n_columns,
        picked_cells=16 * n_picked * n_columns,
        text=WAITING_BYTES + COUNTS_BYTES + _MERGING_COUNTS_BYTES if n_columns else 0,
        wave_of_results=WAVE_BYTES,
    )

    n_clusters = sum(levels.tables)
    n_examples = len(EXAMPLE_KINDS) * N_EXAMPLES * n_clusters
    writing = total_bytes(
        example_cells=60 * n_examples * (n_columns + MAX_SHOWN_FEATURES * len(subjects.arrays)),
        page_or_scores=_PAGE_BYTES + _CARD_BYTES * n_clusters if for_page else _SCORING_BYTES,
    )
    text_libraries = _TEXT_LIBRARY_BYTES if n_columns else 0
    text_task = _TEXT_TASK_BYTES if n_columns else 0
    return MemoryEstimate(
        libraries=max([LIBRARY_BYTES + text_libraries, *(estimate.libraries for estimate in passes)]),
        held=held,
        fit=max([writing, *(estimate.fit for estimate in passes)]),
        task=max([picking, text_task, *(estimate.task for estimate in passes)]),
        remedy="name fewer columns with --using, or fewer clusters with --level",
    )
