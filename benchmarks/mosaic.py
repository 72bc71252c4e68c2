"""A masked mosaic of 10,000 x 10,000 pixels under a 1 GiB budget, from its tiles to a smoothed map."""

import itertools
import sys
from pathlib import Path

import numpy as np
import rasterio
from sklearn.metrics import adjusted_rand_score

from benchmarks.common import BIGFKC, MIB, measured, scratch, table

CLASSES, BANDS, FIELD, TILES = 6, 6, 125, 4
SPECTRA = np.random.default_rng(0).uniform(500, 4000, (CLASSES, BANDS)).astype("float32")


def classes(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Square fields, and -1 under a cloud."""
    fields = np.random.default_rng(1).integers(CLASSES, size=(128, 128))
    found = fields[np.ix_(rows // FIELD % 128, columns // FIELD % 128)]
    return np.where(np.outer(np.sin(rows / 310), np.sin(columns / 270)) > 0.6, -1, found)


def write(path: Path, bands: np.ndarray, top: int, left: int) -> None:
    shape = dict(zip(["count", "height", "width"], bands.shape, strict=True))
    place = {
        "crs": "EPSG:32633",
        "transform": rasterio.Affine(10, 0, 4e5 + 10 * left, 0, -10, 5e6 - 10 * top),
    }
    layout = {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": "zstd", "zstd_level": 1}
    path.parent.mkdir(exist_ok=True)
    with rasterio.open(path, "w", "GTiff", dtype=bands.dtype, **shape, **place, **layout) as raster:
        raster.write(bands)


def write_scene(folder: Path, side: int) -> None:
    step, rng = side // TILES, np.random.default_rng(2)
    for top, left in itertools.product(range(0, side, step), repeat=2):
        truth = classes(np.arange(top, top + step), np.arange(left, left + step))
        means = (np.where(truth < 0, 9000, spectrum[truth]) for spectrum in SPECTRA.T)
        bands = [
            (mean + 250 * rng.standard_normal(truth.shape, "float32")).clip(1).astype("uint16")
            for mean in means
        ]
        write(folder / "tiles" / f"{top}_{left}.tif", np.stack(bands), top, left)
        write(folder / "clear" / f"{top}_{left}.tif", (truth >= 0).astype("uint8")[None], top, left)


def agreement(path: Path, side: int) -> str:
    """ARI on every 97th row of the map, on which exactly the clouds must be nodata."""
    rows = np.arange(0, side, 97)
    truth = classes(rows, np.arange(side))
    with rasterio.open(path) as raster:
        labels = np.concatenate([raster.read(1, window=((row, row + 1), (0, side))) for row in rows])
        if not np.array_equal(labels == raster.nodata, truth < 0):
            sys.exit(f"{path} is not masked where the clouds are.")
    return f"{adjusted_rand_score(truth[truth >= 0], labels[truth >= 0]):.4f}"


def main(side: int) -> None:
    budget, rows = ["--memory", "1GiB"], []
    with scratch() as folder:
        write_scene(folder, side)
        result, mask = folder / "out.zarr", ["--mask", folder / "clear/*.tif"]
        run = measured(
            *BIGFKC, "cluster", folder / "tiles/*.tif", result, "-k", CLASSES, *mask, *budget, "--json"
        )
        peak = max(run.peak_mib, run.report["peak_memory_bytes"] / MIB)
        rows.append([f"`cluster -k {CLASSES} --mask`", round(run.seconds, 1), round(peak), ""])
        for options in (["--layers", "label"], ["--layers", "label", "--smooth", "5"]):
            run = measured(*BIGFKC, "export", result, folder / "map.tif", *options, *budget)
            score = agreement(folder / "map.tif", side)
            rows.append([f"`export {' '.join(options)}`", round(run.seconds, 1), round(run.peak_mib), score])
    print(table([f"{side:,} × {side:,} pixels", "Seconds", "Peak MiB", "ARI"], rows))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
