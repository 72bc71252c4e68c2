"""What describing adds to the engine's estimate of a pass's memory."""

from bigfkc.descriptions.picking import ENTRY_BYTES, EXAMPLES, KINDS, Picker
from bigfkc.descriptions.subjects import NamedArray, Subjects
from bigfkc.engine.memory import labelling_memory
from bigfkc.engine.plan import blocks_for
from bigfkc.engine.scan import WAVE_BYTES
from bigfkc.jobs.result import Result, model_at_hand
from bigfkc.runtime.memory import LIBRARY_BYTES, MIB, MemoryEstimate, total_bytes
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.source import Source
from bigfkc.values import stored_bytes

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
