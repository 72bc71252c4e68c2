"""What describing adds to the engine's estimate of a pass's memory."""

from bigfkc.descriptions.picking import ENTRY_BYTES, EXAMPLES, KINDS, Picker
from bigfkc.descriptions.subjects import NamedArray, Subjects
from bigfkc.engine.memory import labelling_memory
from bigfkc.engine.plan import blocks_for
from bigfkc.engine.scan import WAVE_BYTES
from bigfkc.jobs.result import Result, model_at_hand
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.source import Source
from bigfkc.values import flatten

MAP_POINTS = 6000
SHOWN_CHARACTERS = 2000  # of one cell
WAITING_BYTES, COUNTS_BYTES = 16 * MIB, 48 * MIB  # of all columns together: text yet to count; its counts
_TEXT_LIBRARY_BYTES = 100 * MIB  # Arrow, and scikit-learn for its stop words
_TEXT_TASK_BYTES = 96 * MIB  # one piece of text with its words and phrases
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
    levels, labels, n_rows = picker.levels, picker.arrays["labels"], result.report["rows"]
    blocks, picked = Blocks(labels.shape, labels.chunks), min(n_rows, picker.most_rows)
    kept = picker.arrays["memberships"].shape[-1] if "memberships" in picker.arrays else 0
    picking = blocks.rows * (120 + 14 * kept + 4 * len(levels.tables)) + 4 * ENTRY_BYTES * picked
    passes = [labelling_memory(array.source, reading_blocks(array.source), 1, 0) for array in arrays]
    if picker.evaluate and clustered:
        passes.append(labelling_memory(clustered, blocks, levels.n_own, 0))
        picking += passes[-1].task
    # An array's picked rows are held as parts beside the whole, or as the whole beside its columns.
    held = picked * (64 + sum(2 * array.source.layout.row_bytes for array in arrays))
    if (picker.evaluate or for_page) and (fitted := model_at_hand(result)):
        held += 2 * sum(array.nbytes for array in flatten(fitted)[1].values()) + fitted.model.table_bytes
    n_columns, n_clusters = len(subjects.columns), sum(levels.tables)
    if n_columns:
        shown = min(n_rows, picker.most_examples + MAP_POINTS * for_page)
        held += shown * (SHOWN_CHARACTERS * min(n_columns, _LONG_COLUMNS) + 40 * n_columns)
        held += 16 * picked * n_columns + WAITING_BYTES + COUNTS_BYTES
    cells = len(KINDS) * EXAMPLES * n_clusters * (n_columns + 20 * len(subjects.arrays))
    writing = 60 * cells + ((_PAGE_BYTES + _CARD_BYTES * n_clusters) if for_page else _SCORING_BYTES)
    libraries = [LIBRARY_BYTES + _TEXT_LIBRARY_BYTES * bool(n_columns), *(own.libraries for own in passes)]
    return MemoryEstimate(
        libraries=max(libraries),
        held=held + WAVE_BYTES,
        fit=max([writing, *(own.fit for own in passes)]),
        task=max([picking, _TEXT_TASK_BYTES * bool(n_columns), *(own.task for own in passes)]),
        remedy="name fewer columns with --using, or fewer clusters with --level",
    )
