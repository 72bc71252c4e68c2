"""From weighted points to the graph kernel, its number of clusters, and where the iteration starts."""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.kernels.graph.by_diffusion import by_diffusion
from bigfkc.kernels.graph.by_neighbours import CELLS_PER_CLUSTER, by_neighbours
from bigfkc.kernels.graph.diffusion import MOST_CLUSTERS
from bigfkc.kernels.graph.dimension import (
    FEW_DIMENSIONS,
    FEW_FEATURES,
    FEW_POINTS,
    intrinsic_dimension,
    without_noise_floor,
)
from bigfkc.kernels.graph.points import SURE_JUMP, graph_points
from bigfkc.kernels.graph.projection import N_AXES, WIDEST, Projection
from bigfkc.kernels.graph.remote import RemoteGroups, with_groups
from bigfkc.kernels.graph.structure import MOST_TRACED, Search, Structure
from bigfkc.neighbours.condensing import cells_of
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.stages import Stages
from bigfkc.values import Array

_ROUGH_CELLS = 256
_LEAST_REMOTE_ROWS, _MANY_COPIES = 8, 8


@dataclass(frozen=True, eq=False)
class Learned:
    structure: Structure
    bulk: Coreset  # the points outside the remote groups: projected, and shuffled
    n_remote: int  # the last so many cells are remote groups, each of them a cluster


def learned(data: Coreset, search: Search, rng: np.random.Generator) -> Learned:
    projection, points = graph_points(data, search.fewest, rng, search.stages)
    if search.fewest == 1 < search.most and _could_be_clusters(len(points), len(data)):
        found = _from_points(projection, points, len(data), replace(search, stages=Stages()), rng)
        if found.structure.n_clusters > 1:
            return found
        # The groups themselves are then the only structure there is.
        projection, points = graph_points(data, search.fewest, rng, search.stages, SURE_JUMP)
    return _from_points(projection, points, len(data), search, rng)


def _from_points(
    projection: Projection, points: Coreset, n_given: int, search: Search, rng: np.random.Generator
) -> Learned:
    search = replace(search, most=min(search.most, len(points)), n_rows=max(search.n_rows, len(points)))
    remote = RemoteGroups.of(points, *cells_of(points, _ROUGH_CELLS, rng))
    bulk = points[remote.group_of < 0]
    if len(bulk) < max(search.fewest, len(points) // 4):
        bulk, remote = points, RemoteGroups.none(len(points))
    share = float(bulk.weights.sum())
    bulk = bulk.reweighted(1 / share)
    least = search.least_share or (_LEAST_REMOTE_ROWS - 0.5) / search.n_rows
    n_groups = int((remote.weights >= least * 0.999).sum())

    def of_bulk(name: str, fewest: int, most: int) -> Structure:
        own = rng.spawn(1)[0]
        within = replace(
            search, fewest=fewest, most=min(most, len(bulk)), least_share=search.least_share / share
        )
        return search.stages.once(name, lambda: _structure(projection, bulk, within, own))

    if not n_groups:
        structure, n_remote = of_bulk("clusters", search.fewest, search.most), 0
    else:
        # Remote groups get the clusters that the bulk has no use for.
        structure = of_bulk("counting the bulk", 1, max(search.most, 2))
        n_remote = int(np.clip(search.most - structure.n_clusters, 0, n_groups))
        k = int(np.clip(structure.n_clusters, search.fewest - n_remote, search.most - n_remote))
        notes = _counted(structure.notes, k, n_remote) if search.fewest < search.most else Notes()
        if k != structure.n_clusters:
            structure = of_bulk("clusters", k, k)
        views = tuple(choice for choice in structure.notes.choices if choice.name != "n_clusters")
        structure = replace(structure, notes=Notes(views) + notes)
        structure = with_groups(
            structure, [points[remote.group_of == j] for j in range(n_remote)], share, rng
        )
    rows = remote.weights * search.n_rows
    notes = _notes(projection, search, rows[:n_remote], rows[n_remote:n_groups])
    if structure.n_clusters == 1 < search.most and _could_be_clusters(len(points), n_given):
        notes += _copies_may_be_clusters(len(points))
    return Learned(replace(structure, notes=structure.notes + notes), bulk, n_remote)


def _structure(projection: Projection, data: Coreset, search: Search, rng: np.random.Generator) -> Structure:
    signal = without_noise_floor(data.points)
    dimension = intrinsic_dimension(signal)
    graph_fits = (
        len(data) >= max(FEW_POINTS, 3 * CELLS_PER_CLUSTER * search.fewest) and search.fewest <= MOST_TRACED
    )
    roomy = dimension > FEW_DIMENSIONS and signal.shape[1] > FEW_FEATURES
    if graph_fits and (roomy or search.fewest > MOST_CLUSTERS):
        return by_neighbours(projection, data, search, rng)
    found = by_diffusion(projection, data, dimension, search, rng)
    # Past diffusion's reach no eigengap marks the clusters, and the widest is an accident of their placing.
    # The sign is in how many counts its tree asked to have scored.
    crowded = len(found.scores) > 0.6 * MOST_CLUSTERS
    if graph_fits and crowded and search.fewest < search.most > MOST_CLUSTERS:
        return by_neighbours(projection, data, search, rng)
    return found


def _counted(bulk: Notes, k: int, n_remote: int) -> Notes:
    """The bulk's choice of k, with the remote groups added."""
    reason = next((choice.reason for choice in bulk.choices if choice.name == "n_clusters"), "the range")
    choice = Choice("n_clusters", k + n_remote, f"{n_remote} remote, and {k} in the rest ({reason})")
    shifted = {name: sweep + np.array([n_remote, 0]) for name, sweep in bulk.learned.items()}
    return Notes((choice,), bulk.warnings if k > 1 else (), learned=shifted)


def _could_be_clusters(n_groups_of_copies: int, n_points: int) -> bool:
    return n_groups_of_copies <= min(MOST_TRACED, n_points // _MANY_COPIES)


def _copies_may_be_clusters(n_groups: int) -> Notes:
    """Nothing in the data tells very tight clusters from rows that were recorded many times."""
    doubt = (
        f"The rows fall into {n_groups:,} very tight groups, each taken as copies of one row. "
        f"If those are the clusters, give -k {n_groups}."
    )
    return Notes(warnings=(doubt,))


def _notes(projection: Projection, search: Search, kept: Array, left: Array) -> Notes:
    choices, doubts = [], []
    if projection.axes is not None:
        choices.append(Choice("principal axes", N_AXES, f"the rows have over {WIDEST} features"))
    if not search.least_share and search.fewest < search.most:
        choices.append(Choice("min_cluster_size", _LEAST_REMOTE_ROWS, "fewer remote rows are outliers"))
    if len(kept):
        choices.append(
            Choice("remote groups", len(kept), f"about {kept.sum():,.0f} rows lie far from the rest")
        )
    if len(left):
        doubts.append(
            f"{len(left)} small, distant group{'s' * (len(left) > 1)} of about {left.sum():,.0f} rows in all "
            "got no cluster, and will score as outliers. Raise -k, or leave it out."
        )
    return Notes(tuple(choices), tuple(doubts))
