"""`dedupe` beside faiss and SemHash, on the same vectors: `python -m benchmarks.duplicates ROWS FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import zarr

from benchmarks.common import BIGFKC, measured, publish, scratch, table
from benchmarks.realistic import in_their_shape, labelled

SIMILARITY = 0.95
# Each peer is given more effort until its recall is this near to ours.
RECALL_SLACK = 0.005
PEERS = {
    "faiss": ("faiss's inverted file, nprobe {}", (1, 2, 4, 8, 16)),
    "semhash": ("SemHash, with an expansion of {}", (32, 128)),
}


def plant_copies(path: Path, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Make a tenth of the rows near copies of others, and return the pairs.

    A copy differs as the rows of its class do from one another, so it crosses borders as often as it can.
    """
    array = zarr.open_array(path, mode="r+")
    x, rng = array[:], np.random.default_rng(0)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    originals, copies = rng.permutation(len(x))[: len(x) // 10 * 2].reshape(2, -1)
    by_class = np.argsort(classes, kind="stable")
    classmates = by_class[np.argsort(by_class)[originals] - 1]
    away = x[classmates] - (x[classmates] * x[originals]).sum(axis=1, keepdims=True) * x[originals]
    away /= np.linalg.norm(away, axis=1, keepdims=True)
    cosines = rng.uniform(SIMILARITY + 0.001, 1, (len(copies), 1))
    x[copies] = cosines * x[originals] + np.sqrt(1 - cosines**2) * away
    array[:] = x
    return originals, copies


def main(rows: int, folder: Path) -> None:
    with in_their_shape(*labelled(folder, "clinc150"), 1, rows) as data, scratch() as work:
        originals, copies = plant_copies(data.path, data.truth)
        found = []

        def record(name: str, run: object, is_duplicate: np.ndarray) -> float:
            recall = np.mean(is_duplicate[originals] | is_duplicate[copies])
            found.append([name, round(run.seconds, 1), round(run.peak_mib), f"{recall:.1%}"])
            print(found[-1], flush=True)
            return recall

        budget = ("--memory", "1GiB")
        clustering = measured(*BIGFKC, "cluster", data.path, work / "fit", "--top", 3, *budget)
        run = measured(*BIGFKC, "dedupe", work / "fit", work / "out", "--similarity", SIMILARITY, *budget)
        recall = record("`bigfkc dedupe`", run, zarr.open_array(work / "out/duplicate_of", mode="r")[:] >= 0)
        found.append(
            [
                "`bigfkc cluster`, which comes first",
                round(clustering.seconds, 1),
                round(clustering.peak_mib),
                "",
            ]
        )
        for name, (title, efforts) in PEERS.items():
            for effort in efforts:
                peer = (sys.executable, "-m", "benchmarks.duplicate_peers", name, effort, SIMILARITY)
                run = measured(*peer, data.path, work / "flags.npy")
                if record(title.format(effort), run, np.load(work / "flags.npy")) >= recall - RECALL_SLACK:
                    break
    publish("duplicates", table(["", "Seconds", "Peak MiB", "Recall"], found), "delivering.md")


if __name__ == "__main__":
    main(int(float(sys.argv[1])), Path(sys.argv[2]))
