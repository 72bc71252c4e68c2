"""Peak memory of a whole run for each input format, at some rows and at ten times as many."""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.common import BIGFKC, measured, scratch, table

SIZES = (1_000_000, 10_000_000)
FEATURES, CLUSTERS, STEP, WIDTH = 16, 5, 100_000, 1000
NAMES = [f"f{i}" for i in range(FEATURES)]
SPARSE_SHAPE, SPARSE_PER_ROW = (100_000, 30_000), 1500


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


Writer = Callable[[Path, int], None]
CASES: dict[str, tuple[str, Writer]] = {
    "Zarr array": ("array.zarr", write_zarr),
    "xarray Zarr, 16 variables": ("variables.zarr", write_xarray),
    "NetCDF-4, 16 variables": ("variables.nc", write_xarray),
    "NPY, C order": ("c.npy", write_npy),
    "NPY, Fortran order": ("fortran.npy", write_npy),
    "HDF5": ("array.h5", write_hdf5),
    "GeoTIFF, tiled": ("tiled.tif", write_geotiff),
    "Parquet, row groups of 100,000": ("columns.parquet", write_table),
    "Parquet, one row group": ("one-group.parquet", write_table),
    "Parquet, a list column": ("list.parquet", write_table),
    "CSV": ("table.csv", write_table),
    "CSR in HDF5": ("csr.h5", write_cells),
    "CSC in HDF5": ("csc.h5", write_cells),
}


def peaks(name: str, write: Writer, rows: int, budget_mib: int) -> list[int]:
    """Of clustering the file, and for a table also of exporting the result."""
    with scratch() as folder:
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:  # which gives its memory back
            writer.submit(write, folder / name, rows).result()
        options = ["-k", CLUSTERS, "--workers", 1, "--memory", f"{budget_mib}MiB"]
        commands = [["cluster", folder / name, folder / "out", *options]]
        if name == "columns.parquet":
            commands.append(["export", folder / "out", folder / "x.parquet", "--keep", "f0"])
        return [round(measured(*BIGFKC, *words, cap_mib=2 * budget_mib).peak_mib) for words in commands]


def main() -> None:
    rows = []
    for title, case in CASES.items():
        found = zip(*(peaks(*case, size, 1024) for size in SIZES), strict=True)
        rows += [
            [name, *pair] for name, pair in zip([title, "Its export with `--keep`"], found, strict=False)
        ]
    (wide,) = peaks("wide.h5ad", write_wide_cells, 0, 2048)
    print(table(["Input", *(f"{size:,} rows" for size in SIZES)], rows))
    print(
        f"A CSR `.h5ad` of {SPARSE_SHAPE[0]:,} cells by {SPARSE_SHAPE[1]:,} genes, with "
        f"{SPARSE_PER_ROW:,} entries a cell, peaks at {wide} MiB under `--memory 2GiB`."
    )


if __name__ == "__main__":
    main()
