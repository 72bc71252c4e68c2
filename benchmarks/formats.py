"""Peak memory of a whole run for each input format, at some rows and at ten times as many.

    python benchmarks/formats.py [--rows N] [CASE ...]

Data is written to a temporary folder by another process, one case at a time, and deleted.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil

FEATURES, CLUSTERS, STEP, WIDTH = 16, 5, 100_000, 1000
NAMES = [f"f{i}" for i in range(FEATURES)]
SPARSE_SHAPE, SPARSE_PER_ROW = (100_000, 30_000), 1500
MIB = 2**20
TIMEOUT_SECONDS = 600


def batches(rows: int) -> Iterator[tuple[slice, np.ndarray]]:
    rng = np.random.default_rng(0)
    centres = 4 * rng.standard_normal((CLUSTERS, FEATURES), dtype="float32")
    for start in range(0, rows, STEP):
        means = centres[rng.integers(CLUSTERS, size=min(STEP, rows - start))]
        yield slice(start, start + len(means)), means + rng.standard_normal(means.shape, dtype="float32")


def whole(rows: int) -> np.ndarray:
    return np.concatenate([values for _, values in batches(rows)])


def write_zarr(path: Path, rows: int) -> None:
    import zarr

    zarr.create_array(path, data=whole(rows), chunks=(65536, FEATURES))


def write_xarray(path: Path, rows: int) -> None:
    import xarray as xr

    planes = whole(rows).T.reshape(FEATURES, -1, WIDTH)
    cube = xr.Dataset({name: (("y", "x"), plane) for name, plane in zip(NAMES, planes, strict=True)})
    if path.suffix == ".nc":
        cube.to_netcdf(path, engine="h5netcdf", encoding={name: {"chunksizes": (250, 250)} for name in NAMES})
    else:
        cube.to_zarr(path, encoding={name: {"chunks": (250, 250)} for name in NAMES}, consolidated=False)


def write_hdf5(path: Path, rows: int) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=whole(rows), chunks=(16384, FEATURES), compression="lzf")


def write_geotiff(path: Path, rows: int) -> None:
    import rasterio

    shape = {"height": rows // WIDTH, "width": WIDTH, "count": FEATURES, "dtype": "float32"}
    with rasterio.open(path, "w", tiled=True, transform=rasterio.Affine.scale(10, -10), **shape) as raster:
        raster.write(whole(rows).T.reshape(FEATURES, -1, WIDTH))


def write_table(path: Path, rows: int) -> None:
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    values = whole(rows)
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(pa.table(list(values.T.round(2)), NAMES), path)
    elif "list" in path.name:
        pq.write_table(
            pa.table({"v": pa.FixedSizeListArray.from_arrays(values.ravel(), FEATURES)}), path, STEP
        )
    else:
        pq.write_table(pa.table(list(values.T.copy()), NAMES), path, rows if "one" in path.name else STEP)


def write_cells(path: Path, rows: int) -> None:
    import anndata
    import h5py
    import scipy.sparse as sp

    values = whole(rows)
    values[np.abs(values) < 3] = 0
    with h5py.File(path, "w") as file:
        anndata.io.write_elem(file, "X", (sp.csc_array if "csc" in path.name else sp.csr_array)(values))


def write_wide_cells(path: Path, rows: int) -> None:
    """Each cluster has genes of its own that it expresses more."""
    import anndata
    import scipy.sparse as sp

    rng, (rows, genes) = np.random.default_rng(0), SPARSE_SHAPE
    stride = genes // SPARSE_PER_ROW
    indices = rng.integers(stride, size=(rows, SPARSE_PER_ROW), dtype="int32")
    indices[:, :200] = rng.integers(CLUSTERS, size=(rows, 1))
    indices += np.arange(0, genes, stride, dtype="int32")
    data = 1 + rng.random(indices.size, dtype="float32")
    indptr = np.arange(0, indices.size + 1, SPARSE_PER_ROW, dtype="int32")
    anndata.AnnData(sp.csr_matrix((data, indices.ravel(), indptr), SPARSE_SHAPE)).write_h5ad(path)


def write_npy(path: Path, rows: int) -> None:
    np.save(path, whole(rows).copy("F" if "fortran" in path.name else "C"))


CASES: dict[str, Callable[[Path, int], None]] = {
    "array.zarr": write_zarr,
    "variables.zarr": write_xarray,
    "variables.nc": write_xarray,
    "c.npy": write_npy,
    "fortran.npy": write_npy,
    "array.h5": write_hdf5,
    "tiled.tif": write_geotiff,
    "columns.parquet": write_table,
    "one-group.parquet": write_table,
    "list.parquet": write_table,
    "table.csv": write_table,
    "csr.h5": write_cells,
    "csc.h5": write_cells,
    "wide.h5ad": write_wide_cells,
}


def peak_and_time(budget_mib: int, *arguments: object) -> tuple[float, float]:
    """Run the command, sampling its resident size. One that takes twice its budget is killed."""
    command = [sys.executable, "-m", "bigfkc", *map(str, arguments), "--quiet"]
    process, peak, began = psutil.Popen(command, stdout=subprocess.DEVNULL), 0.0, time.perf_counter()
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss / MIB)
        if peak > 2 * budget_mib or time.perf_counter() - began > TIMEOUT_SECONDS:
            process.kill()
        time.sleep(0.01)
    if process.returncode:
        sys.exit(f"{' '.join(command)} ended with {process.returncode} at {peak:.0f} MiB")
    return peak, time.perf_counter() - began


def measure(case: str, rows: int, budget_mib: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path, result = Path(folder, case), Path(folder, "result.zarr")
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:
            writer.submit(CASES[case], path, rows).result()
        method = ["-k", CLUSTERS, "--method", "rseKFCM", "--sample-size", 2000, "--workers", 1]
        peak, seconds = peak_and_time(
            budget_mib, "cluster", path, result, *method, "--memory", f"{budget_mib}MiB"
        )
        figures = f"{peak:.0f} MiB, {seconds:.0f} s"
        if case == "columns.parquet":
            exported, _ = peak_and_time(
                budget_mib, "export", result, Path(folder, "x.parquet"), "--keep", "f0"
            )
            figures += f"; export {exported:.0f} MiB"
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--rows", type=int, default=1_000_000, help=f"a multiple of {WIDTH}")
    arguments = parser.parse_args()
    print(f"| Input | {arguments.rows:,} rows | {10 * arguments.rows:,} rows |\n| --- | --- | --- |")
    for case in arguments.cases or CASES:
        if case == "wide.h5ad":
            print(f"\nCSR of the shape {SPARSE_SHAPE}, --memory 2GiB: {measure(case, 0, 2048)}", flush=True)
        else:
            figures = [measure(case, rows, 1024) for rows in (arguments.rows, 10 * arguments.rows)]
            print(f"| {case} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
