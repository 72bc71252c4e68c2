"""The clusterers that people use when they do not know k. Each needs all of its rows in memory."""

import numpy as np

WIDEST, N_COMPONENTS, N_NEIGHBOURS = 100, 48, 15


def reduced(x: np.ndarray) -> np.ndarray:
    """Wide rows on their principal components, as bigfkc takes them."""
    from sklearn.decomposition import PCA

    x = np.asarray(x, np.float32)
    return x if x.shape[1] <= WIDEST else PCA(N_COMPONENTS, random_state=0).fit_transform(x)


def without_noise(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A row that a peer calls noise takes the label of the nearest clustered row."""
    from sklearn.neighbors import KNeighborsClassifier

    noise, labels = labels < 0, labels.copy()
    if noise.any() and not noise.all():
        known = np.flatnonzero(~noise)[:: 1 + len(labels) // 100_000]
        labels[noise] = KNeighborsClassifier(1).fit(points[known], labels[known]).predict(points[noise])
    return labels


def evoc_labels(x: np.ndarray, k: int | None = None) -> np.ndarray:
    from evoc import EVoC

    return EVoC(approx_n_clusters=k).fit_predict(np.asarray(x, np.float32))


def umap_layout(x: np.ndarray) -> np.ndarray:
    from umap import UMAP

    return UMAP(n_components=5, min_dist=0).fit_transform(reduced(x))


def hdbscan_labels(layout: np.ndarray) -> np.ndarray:
    from hdbscan import HDBSCAN

    size = max(5, len(layout) // 500)
    return HDBSCAN(min_cluster_size=size, min_samples=min(size, 50)).fit_predict(layout)


def leiden_labels(x: np.ndarray) -> np.ndarray:
    import igraph
    from sklearn.neighbors import kneighbors_graph

    edges = np.c_[kneighbors_graph(reduced(x), N_NEIGHBOURS).nonzero()]
    return np.array(igraph.Graph(len(x), edges.tolist()).simplify().community_leiden("modularity").membership)
