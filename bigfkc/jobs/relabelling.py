"""Telling whether rows are those that a result holds, by labelling them again with its model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bigfkc.engine.answers import start_labelling
from bigfkc.engine.inputs import narrow_rows
from bigfkc.engine.label import LABELS, MEMBERSHIPS, OUTLIER_SCORES, Labeller
from bigfkc.engine.plan import choose_blocks
from bigfkc.engine.reading import BlockRange
from bigfkc.engine.scan import SummingPass
from bigfkc.jobs.origin import open_as_fitted, recall_reading_options
from bigfkc.jobs.result import Result
from bigfkc.options import LabelOptions
from bigfkc.storage.parts import InputPart
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import Conventions
from bigfkc.values import Array

# Another processor, or another release, rounds otherwise. That may move a score, and turn a close decision.
_SCORE_TOLERANCE = 0.01
_MIN_SURE_MEMBERSHIP = 0.55


def count_mismatches(
    result: Result, part: InputPart, bounds: Array, resources: dict[str, Any], *, labels_only: bool = False
) -> Array:
    """Count the rows between each two bounds of the part whose answers differ from those in the result."""
    fitted = result.model
    options = LabelOptions.parse(recall_reading_options(result) | resources | {"top": 1})
    source, options = open_as_fitted(part, options, result, Conventions.from_header(result.header))
    source = narrow_rows(part, source, options)
    if source.staging_reason(choose_blocks(source.layout, 1, 0)):  # Only this process would see the copy.
        options = options.model_copy(update={"scheduler": "threads"})

    scores = (OUTLIER_SCORES,) if OUTLIER_SCORES.name in result.arrays and not labels_only else ()
    labeller = Labeller.from_fitted(fitted, 1, (LABELS, MEMBERSHIPS, *scores))
    has_other_gaps = result.options.get("within") or isinstance(result.options["weights"], dict)
    with start_labelling(source, options, fitted, labeller) as ready:
        comparing = _MismatchPass(
            ready.labeller,
            ResultReader.open(result.store.location, needed=()),
            part.start,
            bounds,
            compares_gaps=not (has_other_gaps or fitted.freed or labels_only),
            compares_labels=not (fitted.hints.kinds and scores),
        )
        return ready.scan.run(comparing)


@dataclass(frozen=True, eq=False)
class _MismatchPass(SummingPass):
    phase = "verifying"
    resumable = False

    labeller: Labeller
    stored: ResultReader
    offset: int  # of the rows in the result, along the first axis
    bounds: Array
    compares_gaps: bool  # whether the same rows must be left without a label
    compares_labels: bool  # False if known labels may have overruled the model

    def map(self, block_range: BlockRange) -> Array:
        grid = block_range.blocks.grid
        counts = np.zeros(len(self.bounds) - 1, np.int64)
        for index, rows in block_range:
            box = block_range.blocks[index]
            answers, _ = self.labeller(rows)
            labels = answers[LABELS.name]
            stored_labels = self.stored.read_array(LABELS.name, box.shift(self.offset))
            differs = np.zeros(box.size, bool)
            if self.compares_gaps:
                differs |= (labels < 0) != (stored_labels < 0)
            if self.compares_labels:
                is_sure = answers[MEMBERSHIPS.name][:, 0] > _MIN_SURE_MEMBERSHIP
                differs |= is_sure & (stored_labels >= 0) & (labels != stored_labels)
            if OUTLIER_SCORES.name in answers:
                stored_scores = self.stored.read_array(OUTLIER_SCORES.name, box.shift(self.offset))
                differs |= np.abs(answers[OUTLIER_SCORES.name] - stored_scores) > _SCORE_TOLERANCE
            steps = np.unravel_index(box.row_numbers(grid)[differs], grid)[0]
            np.add.at(counts, np.searchsorted(self.bounds, steps, side="right") - 1, 1)
        return counts
