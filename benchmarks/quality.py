"""Quality and time of the defaults beside k-means, fuzzy c-means, spectral clustering and Genie.

It draws docs/images/shapes.png, and with `--data DIR` rewrites the tables of docs/quality.md.
DIR holds NAME.npz for each of SETS, and suite/*.npz. Each file has the rows in `X` and the reference labels
in `y`, where -1 marks a row that is clustered but not scored.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import genieclust
import numpy as np
import skfuzzy
from sklearn import datasets
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from threadpoolctl import threadpool_limits

import bigfkc
from benchmarks.common import DOCS, publish, table
from bigfkc.values import Array

SETS = ("pendigits", "usps", "letters", "mnist", "indian_pines")
nmi = partial(normalized_mutual_info_score, average_method="max")


def ours(x: Array, k: int, seed: int) -> Array:
    return bigfkc.FuzzyKernelClustering(n_clusters=k, random_state=seed, workers=1).fit_predict(x)


def k_means(x: Array, k: int, seed: int) -> Array:
    return KMeans(k, n_init=3, random_state=seed).fit_predict(x)


def fuzzy_c_means(x: Array, k: int, seed: int) -> Array:
    # At the usual m = 2 it collapses on most of the real sets, which would make too easy a rival.
    return skfuzzy.cmeans(x.T, k, m=1.1, error=1e-3 * len(x) ** 0.5, maxiter=100, seed=seed)[1].argmax(axis=0)


def spectral(x: Array, k: int, seed: int) -> Array:
    # The default solver factorises the Laplacian, which fills in on data of many features.
    solver = "lobpcg" if len(x) > 10_000 else "arpack"
    method = SpectralClustering(k, affinity="nearest_neighbors", eigen_solver=solver, random_state=seed)
    return method.fit_predict(x)


def genie(x: Array, k: int, seed: int) -> Array:
    return genieclust.Genie(n_clusters=k).fit_predict(x)


@dataclass(frozen=True)
class Method:
    name: str
    cluster: Callable[[Array, int, int], Array]
    seeds: int = 3
    quadratic: bool = False  # in the rows, once there are too many features for a search tree


METHODS = (
    Method("bigfkc", ours),
    Method("k-means", k_means),
    Method("scikit-fuzzy", fuzzy_c_means, seeds=1),
    Method("spectral", spectral, seeds=1, quadratic=True),
    Method("Genie", genie, seeds=1, quadratic=True),
)


@dataclass(frozen=True)
class Trial:
    score: float
    seconds: float


def trials(file: Path, metric: Callable[[Array, Array], float], most_rows: int) -> list[Trial | None]:
    """For each method, its mean score and CPU time; None if it is quadratic and the set is too large."""
    with np.load(file) as data:
        x, y = data["X"].reshape(data["y"].size, -1).astype(np.float64), data["y"].ravel()
    scored, results = y >= 0, []
    k = len(np.unique(y[scored]))
    for method in METHODS:
        if method.quadratic and len(x) > most_rows:
            results.append(None)
            continue
        began = time.process_time()
        found = [method.cluster(x, k, seed) for seed in range(method.seeds)]
        seconds = (time.process_time() - began) / method.seeds
        results.append(
            Trial(float(np.mean([metric(y[scored], labels[scored]) for labels in found])), seconds)
        )
        print(file.stem, method.name, results[-1], file=sys.stderr)
    return results


def ranked(rows: dict[str, list[Trial | None]], timed: bool) -> str:
    def cell(trial: Trial | None, best: float) -> str:
        if trial is None:
            return "not run"
        score = f"**{trial.score:.3f}**" if round(trial.score, 3) == best else f"{trial.score:.3f}"
        return f"{score} ({trial.seconds:.1f} s)" if timed else score

    lines = []
    for name, row in rows.items():
        best = max(round(trial.score, 3) for trial in row if trial)
        lines.append([name, *(cell(trial, best) for trial in row)])
    return table(["Data", *(method.name for method in METHODS)], lines)


def tables(data: Path, most_rows: int) -> dict[str, str]:
    for method in METHODS:  # imports and compilation are not timed
        method.cluster(datasets.make_blobs(300, 120, random_state=0)[0], 3, 0)
    real = {f"{name}, NMI": trials(data / f"{name}.npz", nmi, most_rows) for name in SETS}
    suite = {
        file.stem: trials(file, adjusted_rand_score, sys.maxsize) for file in sorted(data.glob("suite/*.npz"))
    }
    overall: list[Trial | None] = [
        Trial(float(np.mean([trial.score for trial in column])), sum(trial.seconds for trial in column))
        for column in zip(*suite.values(), strict=True)
    ]
    real[f"suite of {len(suite)}, mean ARI (total time)"] = overall
    return {"summary": ranked(real, timed=True), "suite": ranked(suite, timed=False)}


def shapes() -> dict[str, tuple[Array, int]]:
    rng, n = np.random.default_rng(0), 6000
    radius = np.sqrt(rng.uniform(0.04, 1, n)) * 8
    angle = radius + rng.integers(3, size=n) * 2 * np.pi / 3
    spirals = np.c_[radius * np.cos(angle), radius * np.sin(angle)] + rng.normal(0, 0.22, (n, 2))
    bars = rng.normal(0, [3.2, 0.55], (n, 2)) + np.outer(rng.integers(3, size=n), [0, 2.6])
    return {
        "rings": (datasets.make_circles(n, noise=0.08, factor=0.5, random_state=0)[0], 2),
        "moons": (datasets.make_moons(n, noise=0.13, random_state=0)[0], 2),
        "spirals": (spirals, 3),
        "overlapping bars": (bars @ [[0.87, 0.5], [-0.5, 0.87]], 3),
    }


def draw(path: Path) -> None:
    from matplotlib.colors import to_rgba_array
    from matplotlib.figure import Figure

    colours, grey = to_rgba_array(["#0072b2", "#e69f00", "#009e73"]), to_rgba_array("#d0d0d0")
    sets = shapes()
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    axes = figure.subplots(2, len(sets))
    for (top, bottom), (name, (x, k)) in zip(axes.T, sets.items(), strict=True):
        u = bigfkc.FuzzyKernelClustering(n_clusters=k, random_state=0).fit(x).predict_proba(x)
        certainty = np.clip((u.max(axis=1, keepdims=True) - 1 / k) / (1 - 1 / k), 0, 1)
        top.scatter(*x.T, s=3, linewidths=0, c=grey + certainty * (colours[u.argmax(axis=1)] - grey))
        bottom.scatter(*x.T, s=3, linewidths=0, c=colours[k_means(x, k, 0)])
        top.set_title(name)
    for panel in axes.flat:
        panel.set(xticks=[], yticks=[], frame_on=False)
        panel.set_aspect("equal", adjustable="datalim")
    axes[0, 0].set_ylabel("bigfkc (grey: unsure)", fontsize=13)
    axes[1, 0].set_ylabel("k-means", fontsize=13)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="run the benchmark on the sets in this folder"
    )
    parser.add_argument("--most-rows", type=int, default=25_000, help="for spectral clustering and Genie")
    options = parser.parse_args()
    draw(DOCS / "images/shapes.png")
    if options.data is None:
        print("Only the picture was drawn: the tables need --data.")
    else:
        with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
            results = tables(options.data, options.most_rows)
        for name, text in results.items():
            publish(name, text, "quality.md")


if __name__ == "__main__":
    main()
