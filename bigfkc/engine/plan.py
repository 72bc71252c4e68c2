"""The plan of a run, and the other sizes that shape a result. They follow from the options and the layout."""

from dataclasses import dataclass

import numpy as np

from bigfkc.encodings.table import bound_encoded_width
from bigfkc.engine.preparation import MAX_PLAIN_FEATURES, N_COMPONENTS, N_COUNT_COMPONENTS
from bigfkc.errors import InputError
from bigfkc.notes import Choice
from bigfkc.runtime.memory import MIB
from bigfkc.storage.blocks import Blocks, Shape
from bigfkc.storage.source import Layout
from bigfkc.values import Value

_MAX_FEATURES = 2**17
_PILOT_ROWS = 4096
_MAX_PILOT_BYTES = 96 * MIB
_BLOCK_ROWS = 2**19
_BLOCK_BYTES = 16 * MIB
_USUAL_OUTPUT_BYTES = 12  # of a row's label, leaf and outlier score
_POINT_OVERHEAD_BYTES = 48  # of a point's weight and the like


@dataclass(frozen=True)
class Plan(Value, name="plan"):
    """The choices that are made before any row is read. A resumed run and an update keep to them."""

    strategy: str
    block_shape: Shape
    sample_size: int  # of the sample, or of the coreset
    batch_size: int
    summary_size: int  # of the coreset that updates keep, however few rows the first fit had
    sampling: str
    prototypes: str
    standard: bool  # whether to scale the columns
    project: bool  # whether to project the rows on their principal axes
    seed: int
    choices: tuple[Choice, ...] = ()
    cosine: bool = False  # whether to give rows unit length, whatever the core
    min_cluster_size: int | None = None
    encoded_scale: str | None = None  # how the numbers are scaled, if the rows need an encoding
    counts: bool = False  # whether to normalise the rows as counts
    batches: bool = False  # whether to correct the rows for their batches
    kept_size: int = 0  # the rows that a label pass keeps to learn from; 0 if there is only one fit
    starts_from_runs: bool = False  # whether the first sample is a few runs of rows, which cost no pass

    @property
    def prepares_first(self) -> bool:
        """Whether a sample holds points, under a preparation that was fitted before it was drawn."""
        return self.project or self.batches


def choose_blocks(layout: Layout, n_clusters: int, top: int | None) -> Blocks:
    """Return blocks whose rows, and whose memberships, take about 16 MiB."""
    if layout.n_features > _MAX_FEATURES:
        raise InputError(
            f"{layout.name} has {layout.n_features:,} features, and the limit is {_MAX_FEATURES:,}. "
            "Choose some with --columns, or if rows and features are swapped, set --feature-dim."
        )
    row_bytes = max(layout.row_bytes, 4 * point_width(layout), _membership_bytes(n_clusters, top))
    return Blocks.from_chunks(layout.grid, layout.chunks, min(_BLOCK_ROWS, max(1, _BLOCK_BYTES // row_bytes)))


def pilot_rows(layout: Layout) -> int:
    """Return the number of rows in the pilot."""
    if not layout.as_counts:
        return _PILOT_ROWS
    # Counts get up to four times as many, since the genes that mark a rare type must show in them.
    return _PILOT_ROWS * int(np.clip(layout.count_rows_in(_MAX_PILOT_BYTES) // _PILOT_ROWS, 1, 4))


def batch_sample_rows(layout: Layout) -> int:
    """Return the number of rows that the batches' offsets are estimated from."""
    wanted = max(20_000, 50 * len(layout.batches.levels)) if layout.batches else 0
    affordable = max(4096, 2**22 // point_width(layout))
    return min(wanted, affordable, layout.n_rows)


def point_width(layout: Layout) -> int:
    """Return the most coordinates that a row can have once it is prepared."""
    if layout.as_counts:
        return min(layout.n_features, N_COUNT_COMPONENTS)
    return N_COMPONENTS if layout.n_features > MAX_PLAIN_FEATURES else bound_encoded_width(layout)


def point_bytes(layout: Layout) -> int:
    """Return the size of one point of a sample or a coreset."""
    if layout.is_mixed:  # The row is held both as a point and as it was read.
        row_as_read = 8 * min(layout.n_features, MAX_PLAIN_FEATURES)
        return 4 * point_width(layout) + row_as_read + _POINT_OVERHEAD_BYTES
    item_size = 4 if np.can_cast(layout.dtype, np.float32) else 8
    return point_width(layout) * item_size + _POINT_OVERHEAD_BYTES


def written_row_bytes(n_clusters: int, top: int | None) -> int:
    """Estimate the size of a row's outputs before the fit, when a model's own outputs are not known."""
    return _membership_bytes(n_clusters, top) + _USUAL_OUTPUT_BYTES


def written_block_bytes(blocks: Blocks, max_clusters: int, top: int | None) -> int:
    """Return what the plan allows for one block's outputs. A model that writes more gets smaller blocks."""
    usual = blocks.rows * written_row_bytes(max_clusters, top)
    return max(MIB, min(usual, _BLOCK_BYTES + blocks.rows * _USUAL_OUTPUT_BYTES))


def tile_rows(n_features: int, n_clusters: int) -> int:
    """Return the number of rows to label in one call, so that their points and memberships stay in cache."""
    return max(256, min(16384, 2**20 // max(n_features // 2, 4 * n_clusters)))


def calibration_rows(width: int) -> int:
    """Return the number of raw rows that outlier scores are calibrated on."""
    return int(np.clip(2**21 // width, 4096, 16384))


def _membership_bytes(n_clusters: int, top: int | None) -> int:
    return 4 * n_clusters if top is None else 8 * min(top, n_clusters)
