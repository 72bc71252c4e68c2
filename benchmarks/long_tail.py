"""How many classes are found in millions of rows, when a few are giants and most are specks."""

import sys
from pathlib import Path

import numpy as np
import zarr
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from benchmarks.common import RealData, class_f1, measured, publish, scratch, table
from benchmarks.realistic import in_their_shape, labelled
from benchmarks.speed import FAISS, SAMPLED_EVOC, SAMPLED_LEIDEN, UNTOLD, command_of

ROWS, FEATURES, POWER = 4_000_000, 64, 1.8
FOUND = 0.7  # the F1 of a class that counts as found
RUNS = {
    "bigfkc": (UNTOLD, "--top", 1),
    "bigfkc `--strategy sp`": (UNTOLD, "--top", 1, "--strategy", "sp"),
    "bigfkc `--strategy online`": (UNTOLD, "--top", 1, "--strategy", "online"),
    "bigfkc `--sampling uniform`": (UNTOLD, "--top", 1, "--sampling", "uniform"),
    SAMPLED_EVOC: (SAMPLED_EVOC,),
    SAMPLED_LEIDEN: (SAMPLED_LEIDEN,),
    f"{FAISS}, told k": (FAISS,),
}


def row_of(data: RealData, who: str, *options: object) -> list[object]:
    with scratch() as folder:
        command = [folder / "out" if word == "OUT" else word for word in command_of(who, data, *options)]
        run = measured(*command)
        labels = zarr.open_array(folder / "out/labels", mode="r")[:]
    scores, passes = class_f1(data.truth, labels), run.report["passes"] if who == UNTOLD else ""
    found = np.sum(scores >= FOUND), len(np.unique(labels)), f"{scores.mean():.2f}"
    return [*found, passes, f"{run.seconds:.0f}", f"{run.peak_mib:,.0f}"]


def main(folder: Path) -> None:
    x, y = labelled(folder, "clinc150")
    x = PCA(FEATURES, random_state=0).fit_transform(normalize(x.astype(np.float32)))
    ranks = 1 + np.random.default_rng(7).permutation(y.max() + 1)
    with in_their_shape(x, y, 1, ROWS, ranks**-POWER) as data:
        row_of(data, UNTOLD)  # fills the cache of compiled code
        rows = [[name, *row_of(data, *how)] for name, how in RUNS.items()]
    header = ["", "Classes found", "Clusters", "F1 over classes", "Passes", "Seconds", "Peak MiB"]
    publish("long-tail", table(header, rows), "quality.md")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
