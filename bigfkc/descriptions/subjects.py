"""From the names in `--using` to the columns and the arrays of the input that they mean.

MERGED descriptions.needs: What describing adds to the engine's estimate of a pass's memory.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.picking import ENTRY_BYTES, EXAMPLES, KINDS, Picker
from bigfkc.descriptions.wording import features_name, numbered
from bigfkc.engine.memory import labelling_memory
from bigfkc.engine.plan import blocks_for
from bigfkc.engine.preparation import scaled_counts
from bigfkc.engine.scan import WAVE_BYTES
from bigfkc.errors import InputError, unknown_name
from bigfkc.jobs.origin import selection_of
from bigfkc.jobs.result import Result, model_at_hand
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate, total_bytes
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.inputs import open_source
from bigfkc.storage.source import Conventions, Selection, Source, positions
from bigfkc.values import Array, stored_bytes

if TYPE_CHECKING:
    from bigfkc.storage.columns import NamedColumns


@dataclass(frozen=True, eq=False)
class NamedArray:
    source: Source
    name: str = "feature"
    genes: bool = False
    counts: bool = False
    picks: list[int] | None = None  # of the genes, whose rows are still read whole for their sums

    @property
    def names(self) -> tuple[str, ...]:
        layout = self.source.layout
        return layout.feature_names or numbered(self.name, layout.n_features)

    @property
    def row_values(self) -> int:
        """The numbers that a row holds, less the zeros that a sparse one leaves out."""
        layout = self.source.layout
        return 1 + round(layout.n_features * (1 if layout.sparse_density is None else layout.sparse_density))

    def measures(self, rows: Array, values: Any) -> Measures:
        layout = self.source.layout
        return Measures(
            self.names, rows, values, self.genes or layout.sparse_density is not None, layout.kinds
        )

    def described(self, measures: Measures) -> Measures:
        """Counts are normalised, or a cluster of deeply sequenced cells would have every gene as a marker."""
        if not (self.counts or self.source.layout.holds_counts):
            return measures.without_categories()
        values, picks = scaled_counts(measures.values).log1p(), self.picks or slice(None)
        names = np.array(measures.names, object)[picks].tolist()
        return replace(measures, names=names, values=values[:, picks], abundances=True)


@dataclass(frozen=True, eq=False)
class Subjects:
    """What the clusters are described by."""

    arrays: list[NamedArray] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    offered: "NamedColumns | None" = None
    conventions: Conventions = field(default_factory=Conventions)  # under which the features were read


def clustered_array(result: Result, data: Any, source: Source) -> NamedArray:
    cells = hasattr(data, "obs_names") or source.layout.name.endswith(".h5ad")
    counts = any(
        (choice["name"], choice["value"]) == ("scale", "counts") for choice in result.report["choices"]
    )
    genes = _holds_genes(result.options["array"] or "X" * cells)
    return NamedArray(
        source, features_name(result.options), genes, counts or result.options.get("scale") == "counts"
    )


def named_array(data: Any, name: str, like: Source) -> NamedArray | None:
    """The array of this name, if the input has one with the rows of `like`."""
    with suppress(InputError):
        source = open_source(data, Selection(array=name))
        if source.layout.grid == like.layout.grid:
            return NamedArray(source, name, _holds_genes(name))
    return None


def subjects_of(result: Result, data: Any, clustered: NamedArray, using: list[str]) -> Subjects:
    """A name is looked for among the columns, then the arrays, then the clustered features and the genes."""
    like = clustered.source
    kinds = zip(clustered.names, like.layout.kinds or (), strict=False)
    categories = [name for name, kind in kinds if kind == "category"]
    if not using and not categories:
        return Subjects([clustered])
    from bigfkc.storage.columns import named_columns

    levels = [*categories, *filter(None, [result.options.get("batch")])]
    offered = named_columns(data, like.layout.grid, result.labels.metadata.dimension_names, levels)
    offered = replace(offered, categorical=offered.categorical | set(levels))
    if not using:
        numbers = [clustered] * (len(categories) < len(clustered.names))
        return Subjects(numbers, [name for name in categories if name in offered.names], offered)
    arrays, columns, features = [], [], []
    for name in using:
        column = _match(name, offered.names)
        if column in offered.vectors:
            arrays.append(NamedArray(open_source(data, Selection(columns=(column,))), column))
        elif column is not None:
            columns.append(column)
        elif array := named_array(data, name, like) or named_array(data, f"obsm/{name}", like):
            arrays.append(array)
        else:
            features.append(name)
    if features:
        arrays.append(_features(result, data, features, offered.names))
    return Subjects(arrays, list(dict.fromkeys(columns)), offered, like.layout.conventions)


def _features(result: Result, data: Any, names: list[str], columns: list[str]) -> NamedArray:
    """Some bands or genes, whether or not they were clustered."""
    known: list[str] = []
    own = replace(selection_of(result), columns=None, weights=None, all_columns=False, exclude=(), text=None)
    for selection in (own, Selection(array="X")):
        with suppress(InputError):
            if (whole := open_source(data, selection)).layout.holds_counts:
                return NamedArray(whole, picks=positions(names, whole.layout.feature_names or ()))
        with suppress(InputError):
            return NamedArray(open_source(data, replace(selection, columns=tuple(names))))
        with suppress(InputError):
            known += open_source(data, selection).layout.feature_names or ()
    absent = next((name for name in names if _match(name, known) is None), names[0])
    raise unknown_name("column or array", absent, [*columns, *known])


def _match(name: str, known: list[str]) -> str | None:
    with suppress(InputError):
        return known[positions([name], known)[0]]
    return None


def _holds_genes(array: str) -> bool:
    return array in ("X", "raw/X") or array.startswith("layers/")


MAP_POINTS = 6000
SHOWN_CHARACTERS = 2000  # of one cell
WAITING_BYTES, COUNTS_BYTES = 16 * MIB, 48 * MIB  # of all columns together: text yet to count; its counts
_TEXT_LIBRARY_BYTES = 100 * MIB  # Arrow, and scikit-learn for its stop words
_TEXT_TASK_BYTES = 96 * MIB  # one piece of text with its words and phrases
_MERGING_COUNTS_BYTES = 96 * MIB  # the sorted copies of two million counts that are being pruned
_LONG_COLUMNS = 2  # how many columns are taken to hold documents
_SCORING_BYTES, _PAGE_BYTES, _CARD_BYTES = 64 * MIB, 96 * MIB, MIB // 16


def reading_blocks(source: Source) -> Blocks:
    return blocks_for(source.layout, n_clusters=1, top=0)


def describing_memory(
    result: Result,
    picker: Picker,
    clustered: Source | None,
    arrays: list[NamedArray],
    subjects: Subjects,
    *,
    for_page: bool,
) -> MemoryEstimate:
    """The passes run one after another, so a task needs what the hungriest of them does."""
    levels, n_rows, n_columns = picker.levels, result.report["rows"], len(subjects.columns)
    blocks, n_picked = picker.result.blocks, min(n_rows, picker.most_rows)
    n_memberships = result.memberships.shape[-1] if "memberships" in result.arrays else 0
    passes = [labelling_memory(array.source, reading_blocks(array.source), 1, 0) for array in arrays]
    evaluating = None
    if picker.evaluate and clustered:
        evaluating = labelling_memory(clustered, blocks, levels.n_own, 0)
        passes.append(evaluating)
    picking = total_bytes(
        keys_and_row_numbers=120 * blocks.rows,
        memberships=14 * n_memberships * blocks.rows,
        certainties=4 * len(levels.tables) * blocks.rows,
        picks_being_merged=4 * ENTRY_BYTES * n_picked,
        evaluating=evaluating.task if evaluating else 0,
    )

    fitted = model_at_hand(result) if picker.evaluate or for_page else None
    n_shown = min(n_rows, picker.most_examples + (MAP_POINTS if for_page else 0))
    held = total_bytes(
        picks=64 * n_picked,
        # An array's picked rows are held as parts beside the whole, or as the whole beside its columns.
        picked_rows=2 * n_picked * sum(array.source.layout.row_bytes for array in arrays),
        model=2 * stored_bytes(fitted) + fitted.model.table_bytes if fitted else 0,
        shown_cells=n_shown * (SHOWN_CHARACTERS * min(n_columns, _LONG_COLUMNS) + 40 * n_columns),
        picked_cells=16 * n_picked * n_columns,
        text=WAITING_BYTES + COUNTS_BYTES + _MERGING_COUNTS_BYTES if n_columns else 0,
        wave_of_results=WAVE_BYTES,
    )

    n_clusters = sum(levels.tables)
    n_example_cells = len(KINDS) * EXAMPLES * n_clusters * (n_columns + 20 * len(subjects.arrays))
    writing = total_bytes(
        examples=60 * n_example_cells,
        page_or_scores=_PAGE_BYTES + _CARD_BYTES * n_clusters if for_page else _SCORING_BYTES,
    )
    text_library, text_task = (_TEXT_LIBRARY_BYTES, _TEXT_TASK_BYTES) if n_columns else (0, 0)
    return MemoryEstimate(
        libraries=max([LIBRARY_BYTES + text_library, *(own.libraries for own in passes)]),
        held=held,
        fit=max([writing, *(own.fit for own in passes)]),
        task=max([picking, text_task, *(own.task for own in passes)]),
        remedy="name fewer columns with --using, or fewer clusters with --level",
    )
