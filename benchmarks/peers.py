"""Other libraries' ways to label a Zarr array, each as its own process.

    python -m benchmarks.peers NAME INPUT OUTPUT K

Each writes hard labels only, on two threads.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import zarr

from benchmarks import graph_peers

THREADS = 2
Predict = Callable[[np.ndarray], np.ndarray]


def sample(x: zarr.Array, size: int = 20_000) -> np.ndarray:
    return x.oindex[np.sort(np.random.default_rng(0).choice(x.shape[0], size, replace=False))]


def nystroem(x: zarr.Array, k: int) -> Predict:
    from sklearn.cluster import KMeans
    from sklearn.kernel_approximation import Nystroem

    rows = sample(x)
    features = Nystroem(gamma=0.5 / rows.var(axis=0).sum(), n_components=512, random_state=0).fit(rows)
    means = KMeans(k, n_init=3, random_state=0).fit(features.transform(rows))
    return lambda chunk: means.predict(features.transform(chunk))


def minibatch(x: zarr.Array, k: int) -> Predict:
    from sklearn.cluster import MiniBatchKMeans

    means = MiniBatchKMeans(k, random_state=0)
    for first in range(0, x.shape[0], x.chunks[0]):
        means.partial_fit(x[first : first + x.chunks[0]])
    return means.predict


def faiss_kmeans(x: zarr.Array, k: int) -> Predict:
    import faiss

    means = faiss.Kmeans(x.shape[1], k, nredo=3)
    means.train(sample(x))
    return lambda chunk: means.assign(chunk)[1]


def super_kmeans(x: zarr.Array, k: int) -> Predict:
    """For thousands of clusters. Rows search the centres through an inverted file."""
    import faiss
    from superkmeans import SuperKMeans

    rows = sample(x, min(x.shape[0], 25 * k))
    centres = SuperKMeans(k, x.shape[1], hierarchical=True).train(rows)
    index = faiss.index_factory(x.shape[1], f"IVF{int(k**0.5)},Flat")
    index.train(centres)
    index.add(centres)
    index.nprobe = 8
    return lambda chunk: index.search(chunk, 1)[1][:, 0]


def extended_from_sample(cluster: Callable[[np.ndarray], np.ndarray], x: zarr.Array, k: int) -> Predict:
    """Not told k. The sample is as large as bigfkc's, and a row takes the label of a near clustered one."""
    import faiss

    rows = sample(x, 100_000)
    labels = cluster(rows)
    rows, labels = rows[labels >= 0], labels[labels >= 0]
    index = faiss.index_factory(x.shape[1], "IVF512,Flat")
    index.train(rows)
    index.add(rows)
    index.nprobe = 4
    return lambda chunk: labels[index.search(chunk, 1)[1][:, 0]]


def dask_kmeans(x: zarr.Array, k: int) -> np.ndarray:
    import dask.array as da
    from dask_ml.cluster import KMeans

    return np.asarray(KMeans(k, random_state=0, max_iter=30).fit(da.from_zarr(x)).labels_)


def dask_spectral(x: zarr.Array, k: int) -> np.ndarray:
    import dask.array as da
    from dask_ml.cluster import SpectralClustering

    gamma = 0.5 / float(x[:20_000].var(axis=0).sum())
    how = {"persist_embedding": True, "random_state": 0, "kmeans_params": {"max_iter": 30}}
    return np.asarray(SpectralClustering(k, gamma=gamma, **how).fit(da.from_zarr(x)).labels_)


def scikit_fuzzy(x: zarr.Array, k: int) -> np.ndarray:
    from skfuzzy import cmeans

    return cmeans(x[:].T, k, m=1.5, error=0.005, maxiter=100, seed=0)[1].argmax(axis=0)


def evoc(x: zarr.Array, k: int) -> np.ndarray:
    return graph_peers.evoc_labels(x[:])


def umap_hdbscan(x: zarr.Array, k: int) -> np.ndarray:
    return graph_peers.hdbscan_labels(graph_peers.umap_layout(x[:]))


PEERS = {
    "scikit-learn Nystroem + KMeans": nystroem,
    "scikit-learn MiniBatchKMeans": minibatch,
    "faiss k-means on a sample": faiss_kmeans,
    "dask-ml KMeans": dask_kmeans,
    "dask-ml SpectralClustering": dask_spectral,
    "scikit-fuzzy": scikit_fuzzy,
    "EVoC, not told k": evoc,
    "UMAP + HDBSCAN, not told k": umap_hdbscan,
    "SuperKMeans on a sample": super_kmeans,
    "EVoC on a sample": partial(extended_from_sample, graph_peers.evoc_labels),
    "Leiden on a sample": partial(extended_from_sample, graph_peers.leiden_labels),
}


def main(name: str, source: str, output: str, k: str) -> None:
    from threadpoolctl import ThreadpoolController

    x = zarr.open_array(source, mode="r")
    found, step = PEERS[name](x, int(k)), x.chunks[0]
    labels = zarr.create_array(output, name="labels", shape=x.shape[:1], chunks=(step,), dtype="int32")
    pools = ThreadpoolController()

    def label(first: int) -> None:
        rows = slice(first, first + step)
        with pools.limit(limits=1, user_api="openmp"):
            labels[rows] = found(x[rows]) if callable(found) else found[rows]

    with pools.limit(limits=1, user_api="blas"), ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(label, range(0, x.shape[0], step)))


if __name__ == "__main__":
    main(*sys.argv[1:])
