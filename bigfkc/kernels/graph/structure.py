"""What is asked of the graph kernel, and what either way of learning it finds."""

from dataclasses import dataclass, field

import numpy as np

from bigfkc.kernels.graph.landmarks import Landmarks
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.stages import Stages
from bigfkc.values import Array, Value

MOST_TRACED = 1000  # clusters
_RIVAL_RATIO, _RIVAL_SCORE = 1.5, 0.95


@dataclass(frozen=True, eq=False)
class Search:
    fewest: int
    most: int
    least_share: float = 0.0  # of the weight, in any cluster
    n_rows: int = 0  # that the points stand for, and that the model will label
    landmarks: int | None = None  # a cap
    thorough: bool = True
    stages: Stages = field(default_factory=Stages)


@dataclass(frozen=True, eq=False)
class Structure(Value, name="graph-structure"):
    """Rows are blends of landmarks, landmarks are blends of cells, and the cells are the tree's leaves."""

    n_clusters: int
    landmarks: Landmarks
    features: Array  # (n_cells, n_dimensions) float32
    m: float
    cells: Coreset  # in the landmarks' coordinates
    links: Array | None  # (n_cells, n_cells) float32
    labels: Array | None  # (n_cells,): where the iteration starts; None leaves that to the core
    scores: Array  # of each number of clusters, from 0
    notes: Notes
    point_labels: Array | None = None  # the same for the leading points, those that were in the graph
    layout: Array | None = None  # (n_cells, n_dimensions) float32


def chosen_count(scores: Array, search: Search, one_blob: bool, criterion: str) -> tuple[int, Notes]:
    """The best number of clusters in the range, with the reason and any doubt."""
    fewest, most = search.fewest, min(search.most, len(scores) - 1)
    if search.fewest == search.most:
        return fewest, Notes()
    if one_blob or most < max(fewest, 2) or not scores[max(fewest, 2) : most + 1].any():
        reason = "no valley of density and no lasting split divides the data" if one_blob else "no more fit"
        doubt = f"The data shows no more than {fewest} cluster{'s' * (fewest > 1)}: {reason}. -k N forces N."
        return fewest, Notes((Choice("n_clusters", fewest, reason),), (doubt,))
    counts = np.arange(max(fewest, 2), most + 1)
    k, doubts = int(counts[scores[counts].argmax()]), []
    rivals = counts[np.maximum(counts / k, k / counts) >= _RIVAL_RATIO]
    if k == search.most or (k == fewest > 2) or (k == fewest == 2 and scores[2:].argmax() > 0):
        doubts.append(
            f"The best number of clusters, {k}, is at the end of the range. Widen -k to look beyond."
        )
    elif len(rivals) and scores[rival := rivals[scores[rivals].argmax()]] >= _RIVAL_SCORE * scores[k]:
        doubts.append(
            f"The number of clusters is unsure: {rival} suits the data nearly as well as {k}. "
            "Compare the report's levels, or set -k."
        )
    choice = Choice("n_clusters", k, f"the best {criterion} from {counts[0]} to {most}")
    return k, Notes((choice,), tuple(doubts), learned={"sweep": np.c_[counts, scores[counts]]})
