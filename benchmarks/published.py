"""The five published methods on real sets, told k, with the Gaussian kernel and with the graph kernel."""

import sys
import warnings
from pathlib import Path

import numpy as np

import bigfkc
from benchmarks.common import nmi, publish, scratch, table
from benchmarks.quality import k_means, loaded

METHODS = ("rseKFCM", "rseRFCMK", "spKFCM", "spRFCMK", "oKFCM")
KERNELS = {"Gaussian kernel": "rbf", "`--kernel graph`": "graph"}
# RFCMK learns its own mix of Gaussian kernels, and takes no other.
TRIALS = [(m, kernel) for m in METHODS for kernel in KERNELS.values() if kernel == "rbf" or "KFCM" in m]
SETS = ("pendigits", "usps", "letters", "flow", "segment", "texture", "banking77", "dry_beans")
SEEDS = range(2)


def labels_by(method: str, kernel: str, x: np.ndarray, k: int, seed: int) -> np.ndarray:
    with scratch() as folder:
        return bigfkc.cluster(x, folder / "out", k, method=method, kernel=kernel, seed=seed, top=0).labels[:]


def main(data: Path) -> None:
    scores = {trial: [] for trial in TRIALS}
    of_k_means = []
    for name in SETS:
        x, y, k = loaded(data / f"{name}.npz")
        for seed in SEEDS:
            of_k_means.append(nmi(y[y >= 0], k_means(x, k, seed)[y >= 0]))
            for (method, kernel), own in scores.items():
                own.append(nmi(y[y >= 0], labels_by(method, kernel, x, k, seed)[y >= 0]))
        print(name, {key: round(own[-1], 2) for key, own in scores.items()}, file=sys.stderr)
    means = {trial: f"{np.mean(own):.3f}" for trial, own in scores.items()}
    rows = [[method, *(means.get((method, kernel), "") for kernel in KERNELS.values())] for method in METHODS]
    rows.append(["k-means, for comparison", f"{np.mean(of_k_means):.3f}", ""])
    publish("published", table(["`--method`", *KERNELS], rows), "quality.md")


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        main(Path(sys.argv[1]))
