"""Whole processes beside the peers on real rows, and on millions of rows drawn in their shape."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

from benchmarks.common import RealData, scored, scratch
from benchmarks.speed import EVOC, FAISS, UMAP, UNTOLD, command_of, compared

MOST_AXES = 64


def labelled(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(folder / f"{name}.npz") as file:
        x, y = file["X"], file["y"]
    return x[y >= 0], y[y >= 0]


@contextmanager
def as_they_are(x: np.ndarray, y: np.ndarray) -> Iterator[RealData]:
    with scratch() as folder:
        zarr.create_array(folder / "x.zarr", data=x, chunks=(4096, x.shape[1]))
        yield RealData(folder / "x.zarr", *x.shape, y.max() + 1, y)


@contextmanager
def in_their_shape(
    x: np.ndarray, y: np.ndarray, cells_per_class: int, rows: int, shares: np.ndarray | None = None
) -> Iterator[RealData]:
    """A mixture with one Gaussian for each k-means cell of each class, so that classes bend and touch.

    The classes are of equal size, unless they are given `shares`.
    """
    n_classes, gaussians = y.max() + 1, []
    for members in (x[y == label].astype(np.float32) for label in range(n_classes)):
        cell_of = KMeans(cells_per_class, n_init=1, random_state=0).fit_predict(members)
        for cell in (members[cell_of == number] for number in range(cells_per_class)):
            pca = PCA(min(MOST_AXES, *cell.shape), svd_solver="full").fit(cell)
            gaussians.append((pca.mean_, np.sqrt(pca.explained_variance_)[:, None] * pca.components_))
    chances = np.repeat(np.ones(n_classes) if shares is None else shares, cells_per_class)
    chosen = np.random.default_rng(0).choice(len(gaussians), rows, p=chances / chances.sum())
    step = 2**21 // x.shape[1]
    with scratch() as folder:
        shape = rows, x.shape[1]
        array = zarr.create_array(folder / "x.zarr", shape=shape, chunks=(step, shape[1]), dtype="float32")

        def write(first: int) -> None:
            rng, own = np.random.default_rng(first), chosen[first : first + step]
            values = np.empty((len(own), shape[1]), np.float32)
            for number, (mean, spread) in enumerate(gaussians):
                where = own == number
                values[where] = mean + rng.standard_normal((where.sum(), len(spread)), np.float32) @ spread
            array[first : first + step] = values

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(write, range(0, rows, step)))
        os.sync()  # or the disk's work would be charged to the first run
        yield RealData(folder / "x.zarr", *shape, n_classes, chosen // cells_per_class)


def compile_peers(x: np.ndarray, y: np.ndarray) -> None:
    """Fill their caches of compiled code, on enough rows that UMAP takes its path for large data."""
    with as_they_are(x[:10_000].astype(np.float32), y[:10_000]) as data:
        for peer in (EVOC, UMAP):
            scored(data, *command_of(peer, data))


def mnist(folder: Path) -> None:
    compile_peers(*(rows := labelled(folder, "mnist")))
    with as_they_are(*rows) as data:
        compared("real-mnist", data, [UNTOLD, EVOC, UMAP])


def digits(folder: Path, rows: int = 8_000_000, name: str = "real-digits") -> None:
    images, classes = labelled(folder, "mnist")
    components = PCA(32, random_state=0).fit_transform(images.astype(np.float32))
    with in_their_shape(components, classes, 30, rows) as data:
        compared(name, data, [UNTOLD, FAISS])


def embeddings(folder: Path) -> None:
    with in_their_shape(*labelled(folder, "clinc150"), 1, 2_000_000) as data:
        compared("real-embeddings", data, [UNTOLD, FAISS], "--top", 3)


if __name__ == "__main__":
    more_digits = partial(digits, rows=40_000_000, name="more-digits")
    benchmarks = {"mnist": mnist, "digits": digits, "more-digits": more_digits, "embeddings": embeddings}
    benchmarks[sys.argv[1]](Path(sys.argv[2]))
