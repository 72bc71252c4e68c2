"""What the label pass keeps of new rows, so that they can be compared with the fitted ones afterwards."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.plan import calibration_rows, point_bytes
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.reading import Usable
from bigfkc.engine.sampling import Draw
from bigfkc.engine.scan import Scan
from bigfkc.metrics.row_sample import RowSample, highest_left_out
from bigfkc.numerics.centring import as_float
from bigfkc.storage.source import Layout
from bigfkc.values import Array

OUTLYING = 0.99  # an outlier score
_MOST_VALUES = 2**23
_SLACK, _LEAST_QUOTA = 8, 32  # a block may hold far more than its share of the usable rows


def compared_rows(width: int) -> int:
    """How many rows of each side are compared."""
    return max(256, min(calibration_rows(width), _MOST_VALUES // width))


@dataclass(frozen=True, eq=False)
class Watch:
    """A block's part of the sample goes into its marker, so it is held near the block's share."""

    preparation: Preparation
    size: int
    key: int
    n_rows: int  # inside any mask

    @classmethod
    def of(cls, fitted: Fitted, layout: Layout) -> Self:
        size, key = compared_rows(fitted.summary.points.shape[1]), Draw.key_for(fitted.plan.seed, "new rows")
        return cls(fitted.preparation, size, key, max(layout.n_inside, 1))

    def part_bytes(self, scan: Scan) -> int:
        """Of what one task returns."""
        return min(self.size, scan.span * self._quota(scan.blocks.rows)) * point_bytes(scan.source.layout)

    def _quota(self, n_rows: int) -> int:
        return min(self.size, _LEAST_QUOTA + math.ceil(_SLACK * self.size * n_rows / self.n_rows))

    def __call__(self, rows: Usable, scores: Array | None) -> RowSample | None:
        if not (n_weighty := np.count_nonzero(weights := rows.weights)):
            return None
        quota = self._quota(len(rows if rows.mask is None else rows.mask))
        priorities = Draw(self.size, self.key, None).priorities(rows)
        # Twice the quota is expected above this, which spares ranking the whole block.
        floor = float(weights.sum()) / (2 * quota) if n_weighty > 8 * quota else 0.0
        if len(high := np.flatnonzero(priorities > floor)) <= quota:
            high = np.flatnonzero(priorities)
        threshold = highest_left_out(priorities[high], quota)
        chosen = high[priorities[high] > threshold]
        return RowSample(
            self.size,
            as_float(self.preparation.of(rows[chosen])),
            weights[chosen],
            priorities[chosen],
            threshold,
            int(n_weighty),
            float(weights @ weights),
            0.0 if scores is None else float(weights[scores > OUTLYING].sum()),
        )
