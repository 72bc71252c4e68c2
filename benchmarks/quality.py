"""Quality, steadiness and time of the defaults beside other clusterers, told the number of clusters and not.

It draws docs/images/shapes.png, and with `--data DIR` rewrites the tables of docs/quality.md.
DIR holds NAME.npz for each of SETS, and suite/*.npz. Each file has the rows in `X` and the reference labels
in `y`, where -1 marks a row that is clustered but not scored.
"""

import argparse
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import genieclust
import joblib
import numba
import numpy as np
import skfuzzy
from sklearn import datasets
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

import bigfkc
from benchmarks.common import DOCS, class_f1, nmi, publish, table
from benchmarks.graph_peers import (
    evoc_labels,
    hdbscan_labels,
    leiden_labels,
    reduced,
    umap_layout,
    without_noise,
)
from bigfkc.values import Array

SETS = (
    *("pendigits", "usps", "letters", "mnist", "banking77", "clinc150", "worm_neuron", "flow"),
    *("indian_pines", "agnews", "isolet", "orl", "coil20", "segment", "dna", "shuttle", "texture"),
    *("tweets", "snips", "bbc_news", "biomedical", "hipc_tcells", "cytof_pbmc", "pbmc4k", "jasper_ridge"),
    *("forest_species", "cifar10_dinov2", "eurosat_dinov2", "office10_googlenet", "leaves100", "ecg5000"),
    *("faces_ucr", "gas_drift", "watch_exercises", "dry_beans", "kddcup99"),
)
FITS = 3  # each lacks another tenth of the rows, and has its own seed
MOST_ROWS = 70_000  # of a set, since UMAP takes minutes for more
UNEVEN = 10  # the size of the largest class, over that of the smallest


def ours(x: Array, k: int | None, seed: int = 0) -> Array:
    return bigfkc.FuzzyKernelClustering(n_clusters=k or "auto", random_state=seed, workers=1).fit_predict(x)


def k_means(x: Array, k: int, seed: int = 0) -> Array:
    return KMeans(k, n_init=3, random_state=seed).fit_predict(x)


def fuzzy_c_means(x: Array, k: int) -> Array:
    # At the usual m = 2 it collapses on most of the real sets, which would make too easy a rival.
    return skfuzzy.cmeans(x.T, k, m=1.1, error=1e-3 * len(x) ** 0.5, maxiter=100, seed=0)[1].argmax(axis=0)


def spectral(x: Array, k: int) -> Array:
    return SpectralClustering(k, affinity="nearest_neighbors", random_state=0).fit_predict(x)


def genie(x: Array, k: int) -> Array:
    return genieclust.Genie(n_clusters=k).fit_predict(reduced(x))


SUITE_METHODS = {
    "bigfkc": ours,
    "k-means": k_means,
    "scikit-fuzzy": fuzzy_c_means,
    "spectral": spectral,
    "Genie": genie,
}


@dataclass(frozen=True)
class Trial:
    score: float
    seconds: float = 0.0
    counts: str = ""  # of the clusters


Row = dict[str, Trial]
Fit = tuple[Array, float]  # labels and seconds


def timed(step: Callable[[], Array]) -> tuple[Array, float]:
    began = time.process_time()
    return step(), time.process_time() - began


def loaded(file: Path) -> tuple[Array, Array, int]:
    with np.load(file) as data:
        x, y = data["X"].reshape(data["y"].size, -1), data["y"].ravel()
    if len(x) > MOST_ROWS:
        rows = np.sort(np.random.default_rng(0).choice(len(x), MOST_ROWS, replace=False))
        x, y = x[rows], y[rows]
    return x.astype(np.promote_types(x.dtype, np.float32)), y, len(np.unique(y[y >= 0]))


def peers_fits(x: Array, k: int, seed: int) -> tuple[dict[str, Fit], dict[str, Fit]]:
    """Those that are not told k, and those that are. Both of UMAP's are charged for its one layout."""
    compile_peers()
    layout, laying_out = timed(lambda: umap_layout(x))

    def fit(cluster: Callable[[], Array], before: float = 0.0) -> Fit:
        labels, seconds = timed(cluster)
        return without_noise(reduced(x), labels) if labels.min() < 0 else labels, before + seconds

    untold = {
        "EVoC": fit(lambda: evoc_labels(x)),
        "UMAP + HDBSCAN": fit(lambda: hdbscan_labels(layout), laying_out),
        "Leiden": fit(lambda: leiden_labels(x)),
    }
    told = {
        "k-means": fit(lambda: k_means(x, k, seed)),
        "UMAP + k-means": fit(lambda: k_means(layout, k, seed), laying_out),
        "EVoC": fit(lambda: evoc_labels(x, k)),
    }
    return untold, told


@cache
def compile_peers() -> None:
    """UMAP's search only starts at 4,096 rows."""
    x = datasets.make_blobs(4200, 120, random_state=0)[0]
    umap_layout(x), evoc_labels(x)


def samples_of(n_rows: int) -> list[Array]:
    tenth = np.random.default_rng(1).integers(10, size=n_rows)
    return [tenth != seed for seed in range(FITS)]


class Scores(NamedTuple):
    """Of every method on one set."""

    nmi: Row
    f1: Row
    agreement: Row  # between the fits
    told: Row  # the NMI of the methods that are told k


def on_real_data(x: Array, y: Array, k: int, peers: Callable) -> Scores:
    samples, untold, told = samples_of(len(x)), [], []
    for seed, rows in enumerate(samples):
        for fits, theirs, given in zip((untold, told), peers(x[rows], k, seed), (None, k), strict=True):
            fits.append({"bigfkc": timed(partial(ours, x[rows], given, seed)), **theirs})

    def scored(fits: list[dict[str, Fit]], name: str, score: Callable = nmi) -> Trial:
        labels, seconds = zip(*(fit[name] for fit in fits), strict=True)
        classes = [y[rows] for rows in samples]
        scores = [np.mean(score(c[c >= 0], own[c >= 0])) for c, own in zip(classes, labels, strict=True)]
        counts = sorted({len(np.unique(own)) for own in labels})
        return Trial(np.mean(scores), np.mean(seconds), "–".join(map(str, sorted({counts[0], counts[-1]}))))

    def agreement(name: str) -> Trial:
        pairs = itertools.combinations(zip(samples, (fit[name][0] for fit in untold), strict=True), 2)
        return Trial(np.mean([adjusted_rand_score(a[s[r]], b[r[s]]) for (r, a), (s, b) in pairs]))

    return Scores(
        {name: scored(untold, name) for name in untold[0]},
        {name: scored(untold, name, class_f1) for name in untold[0]},
        {name: agreement(name) for name in untold[0]},
        {name: scored(told, name) for name in told[0]},
    )


def on_the_suite(x: Array, y: Array, k: int) -> Row:
    found = {name: method(x, k) for name, method in SUITE_METHODS.items()}
    return {name: Trial(adjusted_rand_score(y[y >= 0], labels[y >= 0])) for name, labels in found.items()}


def mean_of(rows: Iterable[Row]) -> Row:
    rows = list(rows)
    return {name: Trial(np.mean([row[name].score for row in rows])) for name in rows[0]}


def ranked(heading: str, rows: dict[str, Row]) -> str:
    """A table with the best of each row in bold."""

    def cells(row: Row) -> Iterator[str]:
        best = max(round(trial.score, 3) for trial in row.values())
        for trial in row.values():
            bold = "**" if round(trial.score, 3) == best else ""
            yield f"{bold}{trial.score:z.3f}{bold}" + f" ({trial.counts})" * bool(trial.counts)

    return table([heading, *next(iter(rows.values()))], [[name, *cells(row)] for name, row in rows.items()])


def publish_tables(data: Path, cache_folder: Path | None) -> None:
    peers = joblib.Memory(cache_folder, verbose=0).cache(peers_fits)
    ours(datasets.make_blobs(4200, 120, random_state=0)[0], None)  # compilation is not timed
    scores, uneven = {}, {}
    for name in SETS:
        x, y, k = loaded(data / f"{name}.npz")
        scores[f"{name}, {k}"] = own = on_real_data(x, y, k, peers)
        print(name, own, file=sys.stderr)
        sizes = np.unique(y[y >= 0], return_counts=True)[1]
        if sizes.max() >= UNEVEN * sizes.min():
            uneven[f"{name}, {sizes.min():,} to {sizes.max():,}"] = own.f1

    means = Scores(*map(mean_of, zip(*scores.values(), strict=True)))
    summary = {
        "NMI": means.nmi,
        "F1 over classes": means.f1,
        f"F1 over classes, on the {len(uneven)} uneven sets": mean_of(uneven.values()),
        "Agreement between samples": means.agreement,
    }
    seconds = [sum(own.nmi[name].seconds for own in scores.values()) for name in means.nmi]
    timing = f"| Seconds in all | {' | '.join(f'{each:.0f}' for each in seconds)} |\n"
    publish("summary", ranked(f"Mean of {len(SETS)} sets", summary) + timing, "quality.md")
    publish("untold", ranked("Data", {name: own.nmi for name, own in scores.items()}), "quality.md")
    publish("uneven", ranked("Data", uneven), "quality.md")
    publish("told", ranked(f"Mean of {len(SETS)} sets", {"NMI": means.told}), "quality.md")
    suite = {file.stem: on_the_suite(*loaded(file)) for file in sorted(data.glob("suite/*.npz"))}
    publish("suite", ranked(f"Mean of {len(suite)} sets", {"ARI": mean_of(suite.values())}), "quality.md")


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
        bottom.scatter(*x.T, s=3, linewidths=0, c=colours[k_means(x, k)])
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
    parser.add_argument(
        "--cache", type=Path, metavar="DIR", help="keep the peers' fits here for the next run"
    )
    options = parser.parse_args()
    draw(DOCS / "images/shapes.png")
    if options.data is None:
        print("Only the picture was drawn: the tables need --data.")
    else:
        with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
            numba.set_num_threads(1)
            publish_tables(options.data, options.cache)


if __name__ == "__main__":
    main()
