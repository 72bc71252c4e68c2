"""Each algorithm on data that it is made for, and all of them on the same data."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale

from benchmarks.common import DOCS, table
from bigfkc import Core, Hints, Model, Problem
from bigfkc.algorithms.catalogue import CORES
from bigfkc.algorithms.graph.core import GraphFCM
from bigfkc.algorithms.relational import RelationalRule
from bigfkc.values import Array

Data = tuple[Array, Array]
PLAIN = CORES["kfcm"](kernel="rbf")
BY_DEFAULT = CORES | {"kfcm": GraphFCM}
N_HINTS = 100
PALETTE = np.array(colormaps["tab10"].colors)


def blobs(sizes: list[int], centres: list[list[float]], deviations: list[float] | float = 1.0) -> Data:
    return datasets.make_blobs(sizes, centers=centres, cluster_std=deviations, random_state=0)


def examples() -> dict[str, Data]:
    rng = np.random.default_rng(0)
    x, y = blobs([200] * 3, [[0, 0], [7, 0], [3.5, 6]])
    corners, corner = blobs([150] * 4, [[0, 0], [0, 7], [14, 0], [14, 7]])
    bar = np.arange(600) % 3
    bars = rng.normal(size=(600, 2)) * np.array([[4, 0.4], [4, 0.4], [0.4, 3]])[bar]
    return {
        "rings": datasets.make_circles(600, noise=0.05, factor=0.45, random_state=0),
        "moons": datasets.make_moons(600, noise=0.07, random_state=0),
        "densities": blobs([300, 300], [[0, 0], [5, 0]], [0.4, 1.8]),
        "sizes": blobs([360, 40], [[0, 0], [7, 0]], [2, 0.3]),
        "bars": (bars + np.array([[0, -1.5], [0, 1.5], [13, 0]])[bar], bar),
        "noise": (np.c_[x, 6 * rng.normal(size=(600, 8))], y),
        "corners": (corners, corner % 2),
        "overlap": blobs([200] * 3, [[0, 0], [4.5, 0], [2.25, 4]]),
        "outliers": (np.r_[x, rng.uniform(-7, 14, (60, 2))], np.r_[y, np.full(60, -1)]),
    }


def fitted(core: Core, x: Array, y: Array) -> tuple[Model, Array, float]:
    """The model, the rows in the form that it takes, and its adjusted Rand index on the labelled ones."""
    rng, hints = np.random.default_rng(0), Hints()
    pairs = np.c_[rng.choice(len(y), N_HINTS, replace=False), rng.integers(len(y), size=N_HINTS)]
    if "known_labels" in core.accepted_hints:
        hints = Hints(known_labels=np.c_[pairs[:, 0], y[pairs[:, 0]]])
    elif core.accepted_hints:
        together = y[pairs[:, 0]] == y[pairs[:, 1]]
        hints = Hints(pairs[together], pairs[~together])
    rows = path_lengths(x) if core.takes_dissimilarities else x
    model = core.fit(Problem(rows, np.ones(len(x)), y.max() + 1, hints), start=None, rng=rng)
    return model, rows, adjusted_rand_score(y[y >= 0], model.memberships(rows).argmax(axis=1)[y >= 0])


def path_lengths(x: Array) -> Array:
    """Shortest paths whose steps cost their length cubed: a dissimilarity that is not Euclidean."""
    return shortest_path(cdist(x, x) ** 3)


def certainty(model: Model, rows: Array) -> Array:
    """What a panel's depth of colour shows."""
    if hasattr(model, "typicalities"):
        return model.typicalities(rows).max(axis=1)
    if hasattr(model, "inside"):
        return model.inside(rows).any(axis=1).astype(float)
    top, even = model.memberships(rows).max(axis=1), 1 / model.n_clusters
    return np.clip((top - even) / (1 - even), 0, 1)


def draw() -> None:
    panels = [
        ("kfcm", {}, "rings"),
        ("fsc", {}, "moons"),
        ("knerf", {"kernel": "precomputed"}, "moons"),
        ("lsl", {}, "densities"),
        ("fleck", {}, "densities"),
        ("wkfca", {}, "noise"),
        ("adaptive", {}, "bars"),
        ("mkfcm", {}, "outliers"),
        ("kpcm", {}, "outliers"),
        ("msv", {}, "outliers"),
        ("fcmk", {}, "overlap"),
        ("rfcmk", {}, "overlap"),
        ("it2-mkfcm", {}, "overlap"),
        ("additive", {}, "overlap"),
        ("kifcm", {"search": True}, "sizes"),
        ("ss-kfcm", {}, "moons"),
        ("ss-lsl", {}, "rings"),
        ("ss-fleck", {}, "sizes"),
        ("ss-fcmk", {}, "corners"),
        ("ss-rfcmk", {}, "moons"),
    ]
    data, figure = examples(), Figure((12.5, 10), layout="constrained")
    for axes, (name, settings, example) in zip(figure.subplots(4, 5).flat, panels, strict=True):
        x, y = data[example]
        model, rows, score = fitted(BY_DEFAULT[name](**settings), x, y)
        depth = 0.15 + 0.85 * certainty(model, rows)[:, None]
        colours = depth * PALETTE[model.memberships(rows).argmax(axis=1)] + (1 - depth) * 0.88
        axes.scatter(*x[:, :2].T, c=colours, s=7, linewidths=0)
        title = ", ".join([name, *(key if value is True else value for key, value in settings.items())])
        axes.set_title(title, fontweight="bold", fontsize=11)
        axes.set(
            xticks=[], yticks=[], xlabel=f"{example}: ARI {score:z.2f} (rbf {fitted(PLAIN, x, y)[2]:z.2f})"
        )
    figure.savefig(DOCS / "images/gallery.png", dpi=90)


def without_offsets(name: str) -> Core:
    return type("WithoutOffsets", (CORES[name],), {"rule_type": RelationalRule})()


def tabulate() -> None:
    made, (wine, cultivar) = examples(), datasets.load_wine(return_X_y=True)
    data = {name: made[name] for name in ("moons", "densities", "sizes", "bars", "noise")}
    digits = tuple(part[:600] for part in datasets.load_digits(return_X_y=True))
    data |= {"wine": (scale(wine), cultivar), "digits": digits}
    cores = {"`kfcm`, rbf": PLAIN} | {f"`{name}`": kind() for name, kind in BY_DEFAULT.items()}
    cores |= {f"`{name}`, search": CORES[name](search=True) for name in ("kifcm", "it2-mkfcm")}
    cores |= {f"`{name}`, no offsets": without_offsets(name) for name in ("lsl", "fleck")}
    cores["`lsl`, exponent=-0.5"] = CORES["lsl"](exponent=-0.5)
    rows = [[name, *(f"{fitted(core, *d)[2]:z.2f}" for d in data.values())] for name, core in cores.items()]
    print(table(["ARI", *data], rows))

    x, y = made["densities"]
    weights = fitted(CORES["rfcmk"](), x, y)[0].notes.learned["kernel_weights"]
    first, second = (", ".join(f"{weight:.2f}" for weight in row) for row in weights)
    print(f'On "densities", rfcmk gives the dense and the sparse cluster the weights ({first}), ({second}).')


if __name__ == "__main__":
    draw()
    tabulate()
