"""The sizes that shape a result, which follow from the options and the data's shape."""

from dataclasses import dataclass

import numpy as np

from bigfkc.encodings.table import most_encoded_width
from bigfkc.engine.preparation import COMPONENTS, COUNT_COMPONENTS, MOST_PLAIN_FEATURES
from bigfkc.errors import InputError
from bigfkc.notes import Choice
from bigfkc.runtime.memory import MIB
from bigfkc.storage.blocks import Blocks, Shape
from bigfkc.storage.source import Layout
from bigfkc.values import Value

MOST_FEATURES = 2**17
_PILOT_ROWS, _MOST_PILOT_BYTES = 4096, 96 * MIB
_BLOCK_ROWS, _BLOCK_BYTES = 2**19, 16 * MIB
_USUAL_OUTPUT_BYTES = 12  # of a row's label, leaf and outlier score


@dataclass(frozen=True)
class Plan(Value, name="plan"):
    strategy: str
    block_shape: Shape
    sample_size: int  # of the sample, or of the coreset
    batch_size: int
    summary_size: int  # of the coreset that updates keep, however few rows the first fit had
    sampling: str
    prototypes: str
    standard: bool  # whether to scale the columns
    project: bool
    seed: int
    choices: tuple[Choice, ...] = ()
    cosine: bool = False  # whether to give rows unit length, whatever the core
    min_cluster_size: int | None = None
    encoded_scale: str | None = None  # of the numbers, if the rows need an encoding
    counts: bool = False
    batches: bool = False
    kept_size: int = 0  # the rows that a label pass keeps to learn from; 0 if there is only one fit
    starts_from_runs: bool = False  # whether the first sample is a few runs of rows, which cost no pass

    @property
    def prepares_first(self) -> bool:
        """Whether a sample holds points, under a preparation that was fitted before it was drawn."""
        return self.project or self.batches


def blocks_for(layout: Layout, n_clusters: int, top: int | None) -> Blocks:
    """Blocks whose rows, and whose memberships, take about 16 MiB."""
    if layout.n_features > MOST_FEATURES:
        raise InputError(
            f"{layout.name} has {layout.n_features:,} features, and the limit is {MOST_FEATURES:,}. "
            "Choose some with --columns, or if rows and features are swapped, set --feature-dim."
        )
    row_bytes = max(layout.row_bytes, 4 * point_width(layout), _membership_bytes(n_clusters, top))
    return Blocks.following(layout.grid, layout.chunks, min(_BLOCK_ROWS, max(1, _BLOCK_BYTES // row_bytes)))


def pilot_rows(layout: Layout) -> int:
    """Counts get up to four times as many, since the genes that mark a rare type must show in them."""
    return _PILOT_ROWS * (
        int(np.clip(layout.rows_in(_MOST_PILOT_BYTES) // _PILOT_ROWS, 1, 4)) if layout.as_counts else 1
    )


def batch_sample_rows(layout: Layout) -> int:
    """How many rows the batches' offsets are estimated from."""
    wanted = max(20_000, 50 * len(layout.batches.levels)) if layout.batches else 0
    return min(wanted, max(4096, 2**22 // point_width(layout)), layout.n_rows)


def point_width(layout: Layout) -> int:
    if layout.as_counts:
        return min(layout.n_features, COUNT_COMPONENTS)
    return COMPONENTS if layout.n_features > MOST_PLAIN_FEATURES else most_encoded_width(layout)


def point_bytes(layout: Layout) -> int:
    """Of one point of a sample or a coreset, with its weight and the like."""
    if layout.is_mixed:  # a row as it was read, and as a point
        return 4 * point_width(layout) + 8 * min(layout.n_features, MOST_PLAIN_FEATURES) + 48
    return point_width(layout) * (4 if np.can_cast(layout.dtype, np.float32) else 8) + 48


def written_row_bytes(n_clusters: int, top: int | None) -> int:
    """Before the fit, when a model's own outputs are not known."""
    return _membership_bytes(n_clusters, top) + _USUAL_OUTPUT_BYTES


def written_block_bytes(blocks: Blocks, most_clusters: int, top: int | None) -> int:
    """What the plan allows for one block's outputs. A model that writes more gets smaller blocks."""
    usual = blocks.rows * written_row_bytes(most_clusters, top)
    return max(MIB, min(usual, _BLOCK_BYTES + blocks.rows * _USUAL_OUTPUT_BYTES))


def tile_rows(n_features: int, n_clusters: int) -> int:
    """Rows labelled in one call, so that their points and memberships stay in cache."""
    return max(256, min(16384, 2**20 // max(n_features // 2, 4 * n_clusters)))


def calibration_rows(width: int) -> int:
    """How many raw rows outlier scores are calibrated on."""
    return int(np.clip(2**21 // width, 4096, 16384))


def _membership_bytes(n_clusters: int, top: int | None) -> int:
    return 4 * n_clusters if top is None else 8 * min(top, n_clusters)
