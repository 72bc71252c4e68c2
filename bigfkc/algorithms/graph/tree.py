"""The tree: micro-clusters merge along their links inside a cluster, and then clusters by their means."""

import numpy as np

from bigfkc.algorithms.graph import tuning
from bigfkc.algorithms.graph.linkage import by_links, by_ward
from bigfkc.algorithms.graph.micro_clusters import MicroClusters
from bigfkc.algorithms.graph.neighbour_graph import between_groups
from bigfkc.algorithms.graph.partition import Partition
from bigfkc.cluster_tree import ClusterTree
from bigfkc.numerics.distances import sq_differences
from bigfkc.numerics.groups import group_means
from bigfkc.values import Array

_LEVEL_RATIO, _MOST_LEVELS = 1.8, 6


def leaves_of(partition: Partition) -> MicroClusters:
    """The micro-clusters, cut along the clusters' borders. A sliver joins its cluster's nearest leaf."""
    data, labels, n_parts = partition.data, partition.labels, int(partition.part_of.max()) + 1
    pieces, piece_of, sizes = np.unique(
        labels.astype(np.int64) * n_parts + partition.part_of, return_inverse=True, return_counts=True
    )
    cluster, part = np.divmod(pieces, n_parts)
    kept, means = 2 * sizes > np.bincount(part, sizes)[part], group_means(data.points, data.weights, piece_of)
    joins = np.arange(len(pieces))
    for own in np.split(np.arange(len(pieces)), np.flatnonzero(np.diff(cluster)) + 1):
        kept[own[sizes[own].argmax()]] = True
        joins[own] = own[kept[own]][sq_differences(means[own], means[own[kept[own]]]).argmin(axis=1)]
    joins[kept] = np.flatnonzero(kept)
    leaf_of = (np.cumsum(kept) - 1)[joins][piece_of]
    return MicroClusters.of(
        leaf_of,
        group_means(data.points, data.weights, leaf_of),
        np.bincount(leaf_of, data.weights),
        between_groups(partition.edges, leaf_of),
        None,
        None if partition.layout is None else partition.layout[part[kept]],
    )


def tree_of(leaves: MicroClusters, point_labels: Array, scores: Array) -> ClusterTree:
    """`scores` rates the numbers of clusters, from 0, for the finer levels."""
    labels = np.zeros(len(leaves), np.int32)
    labels[leaves.of_points] = point_labels
    inner = np.empty((0, 2), np.int32)
    if len(leaves) > labels.max() + 1:
        links = leaves.links()
        links *= labels == labels[:, None]
        inner = by_links(links, leaves.volume, tuning.VOLUME_POWER).pairs
        del links
    outer = by_ward(group_means(leaves.means, leaves.mass, labels), np.bincount(labels, leaves.mass))
    merges = np.r_[inner, np.unique(labels, return_index=True)[1][outer.pairs]].astype(np.int32)
    return ClusterTree(merges, labels, _levels(outer.closeness, scores[: len(leaves) + 1]))


def _levels(closeness: Array, scores: Array) -> tuple[int, ...]:
    """Finer ones where the score peaks, and coarser ones before the widest jumps in Ward's criterion."""
    k = len(closeness) + 1
    levels = [k]

    def add(candidates: list[int], most: int) -> None:
        for level in candidates:
            apart = all(max(level / other, other / level) >= _LEVEL_RATIO for other in levels)
            if apart and len(levels) < most:
                levels.append(level)

    finer = [count for count in range(k + 1, len(scores) - 1) if scores[count] > scores.max() / 2]
    peaks = [
        count for count in finer if scores[count] >= scores[int(count / 1.3) : int(count * 1.3) + 2].max()
    ]
    add(sorted(peaks, key=lambda count: -scores[count]), 3)
    jumps = k - 1 - np.argsort(closeness[1:] / closeness[:-1], kind="stable")
    add(jumps.tolist(), min(len(levels) + 3, _MOST_LEVELS))
    return tuple(sorted(levels))
