"""The label pass and the condensing of a block, on one core and in memory, beside that core's sgemm peak."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

import bigfkc
from benchmarks.common import generated, ours, scored, table
from bigfkc.engine.label import Labeller
from bigfkc.engine.reading import UsableRows
from bigfkc.kernels.classic import Gaussian, GaussianSums
from bigfkc.kernels.pairwise import Expansion
from bigfkc.model import KernelModel
from bigfkc.neighbours.k_means import build_coreset
from bigfkc.numerics.centring import Centring
from bigfkc.numerics.coreset import Coreset

LANDMARKS, CLUSTERS, SIDE = 512, 10, 2048


def fastest(step: Callable[[], object], repeats: int = 7) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return min(times)


def sgemm_peak(threads: int) -> float:
    """Operations a second, with each thread on a product of its own."""
    a = np.ones((threads, 3, SIDE, SIDE), np.float32)
    with ThreadPoolExecutor(threads) as pool:
        return threads * 2 * SIDE**3 / fastest(lambda: list(pool.map(lambda m: np.matmul(*m), a)))


def row_of(features: int) -> list[object]:
    rng, n = np.random.default_rng(0), min(2**19, 2**22 // features)
    x = 4 * rng.standard_normal((CLUSTERS, features))[rng.integers(CLUSTERS, size=n)]
    x = (x + rng.standard_normal(x.shape)).astype(np.float32)
    block = UsableRows(x, np.ones(n), np.arange(n))
    graph, rbf = (
        Labeller.from_fitted(bigfkc.FuzzyKernelClustering(CLUSTERS, kernel=name).fit(x).model_, None)
        for name in ("graph", "rbf")
    )

    # A fitted model would shed most landmarks on such easy data, so this one is built with them all.
    kernel, masses = (
        Gaussian(Centring.fit(x), 1 / (32 * features)),
        rng.dirichlet(np.ones(LANDMARKS), CLUSTERS).T,
    )
    rbf = replace(
        rbf,
        model=KernelModel(kernel, Expansion.from_kernel(kernel, x[:LANDMARKS], masses, np.ones(CLUSTERS))),
    )
    framed = kernel.frame(x)
    sums = GaussianSums(framed[:LANDMARKS], np.array([kernel.framed_gamma]), masses[None])
    # In turns, because a shared machine's speed drifts.
    turns = [(fastest(lambda: rbf(block), 3), sgemm_peak(1)) for _ in range(4)]
    seconds, peak = min(seconds for seconds, _ in turns), max(peak for _, peak in turns)
    size = max(256, n // 256)  # as `sp` condenses a block
    return [
        features,
        f"{n / seconds / 1e6:.2f}",
        f"{n * 2 * LANDMARKS * (features + CLUSTERS) / seconds / peak:.0%}",
        f"{fastest(lambda: sums.sum_tiled(framed)) / fastest(lambda: sums.sum_fused(framed)):.1f}",
        f"{n / fastest(lambda: graph(block)) / 1e6:.2f}",
        f"{n / fastest(lambda: build_coreset(Coreset.from_rows(x), size, rng)) / 1e6:.2f}",
    ]


def main() -> None:
    with threadpool_limits(1):
        peak = sgemm_peak(1)
        scaling = sgemm_peak(2) / peak
        rows = [row_of(features) for features in (2, 8, 16, 32, 64, 784)]
    header = [
        "Features",
        "rbf, M rows/s",
        "of sgemm peak",
        "Fused ÷ NumPy tiles",
        "graph, M rows/s",
        "Condensing, M rows/s",
    ]
    print(f"The sgemm peak of one core is {peak / 1e9:.0f} GFLOP/s.\n\n" + table(header, rows))

    with generated("blobs", 40_000_000, 32, CLUSTERS) as data:
        one, two = (scored(data, *ours(data, "--workers", workers))[0].seconds for workers in (1, 2))
    print(
        f"With the defaults on 40M × 32, one worker takes {one:.1f} s and two take {two:.1f} s: "
        f"{one / two:.2f} times as fast. Plain sgemm on two threads scales by {scaling:.2f}.\n",
    )


if __name__ == "__main__":
    main()
