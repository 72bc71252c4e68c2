"""Connected components of a graph given by its edges."""

import numpy as np

from bigfkc.values import Array


def components(edges: Array, n_nodes: int) -> Array:
    """The number of each node's component, counting from 0. `edges` has shape (n_edges, 2)."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(n_nodes, n_nodes))
    return connected_components(graph, directed=False)[1]
