"""What holds for every format."""

import gzip
import json
import subprocess
import sys

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Box
from bigfkc.storage.inputs import open_source
from bigfkc.storage.places.location import locate
from tests.storage.formats.reading import blocks_of, opened, read_all, values_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X = np.random.default_rng(0).integers(0, 6, (400, 11)).astype("float32") / 4
NAMES = [f"f{i}" for i in range(11)]
FRAME = pd.DataFrame(X, columns=NAMES)


def hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("deep/x", data=X, chunks=(50, 4), compression="gzip")


def parquet_parts(path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for part, start in enumerate(range(0, 400, 33)):
        FRAME[start : start + 33].to_parquet(path / f"part-{part}.parquet")


def cells(matrix):
    return anndata.AnnData(matrix, var=pd.DataFrame(index=NAMES))


WRITERS = {
    "v2-columns.zarr": lambda p: zarr.create_array(p, data=X, chunks=(400, 1), zarr_format=2),
    "shards.zarr": lambda p: zarr.create_array(p, data=X, chunks=(20, 11), shards=(100, 11)),
    "variables.zarr": lambda p: xr.Dataset({n: ("i", FRAME[n]) for n in NAMES}).to_dataarray().to_zarr(p),
    "c.npy": lambda p: np.save(p, X),
    "fortran-big-endian.npy": lambda p: np.save(p, np.asfortranarray(X.astype(">f8"))),
    "x.h5": hdf5,
    "dense.h5ad": lambda p: cells(X).write_h5ad(p),
    "csr.h5ad": lambda p: cells(sp.csr_matrix(X)).write_h5ad(p),
    "csc.h5ad": lambda p: cells(sp.csc_matrix(X)).write_h5ad(p),
    "csr.zarr": lambda p: cells(sp.csr_matrix(X)).write_zarr(p),
    "one-group.parquet": FRAME.to_parquet,
    "groups.parquet": lambda p: FRAME.to_parquet(p, row_group_size=30),
    "lists.parquet": lambda p: pq.write_table(pa.table({"id": range(400), "v": list(X)}), p),
    "parts": parquet_parts,
    "x.csv": lambda p: FRAME.to_csv(p, index=False),
    "x.tsv.gz": lambda p: p.write_bytes(gzip.compress(FRAME.to_csv(index=False, sep="\t").encode())),
}
OBJECTS = {
    "numpy": lambda: X,
    "lists": X.tolist,
    "zarr": lambda: zarr.array(X, chunks=(50, 11)),
    "dask": lambda: da.from_array(X, chunks=(90, 4)),
    "persisted": lambda: (da.from_array(X, chunks=90) + 0).persist(scheduler="synchronous"),
    "pandas": lambda: FRAME.assign(name="a"),
    "nullable": lambda: FRAME.astype("Float64"),
    "polars": lambda: pl.from_pandas(FRAME),
    "polars-lists": lambda: pl.DataFrame({"v": X}),
    "xarray": lambda: xr.DataArray(X.T, dims=("band", "pixel")),
    "csr": lambda: sp.csr_array(X),
    "coo": lambda: sp.coo_matrix(X),
    "anndata": lambda: cells(sp.csc_matrix(X)),
}


@pytest.fixture(params=WRITERS)
def stored(request, tmp_path):
    WRITERS[request.param](tmp_path / request.param)
    return tmp_path / request.param


def test_every_file_gives_the_same_numbers_in_place_and_staged(stored, tmp_path):
    source = open_source(stored)
    assert_array_equal(read_all(source), X)
    piece = source.read(Box((137,), (139,))).values
    assert_array_equal(piece.toarray() if sp.issparse(piece) else piece, X[137:139])
    assert source.read_bytes(blocks_of(source)) > 0
    assert any(locate(stored).overlaps(place) for place in source.layout.locations)
    assert json.loads(json.dumps(source.fingerprint())) == open_source(stored).fingerprint()
    if source.staging_reason(blocks_of(source)):
        assert source.staging_bytes(blocks_of(source)) > 0
        staged = source.stage(locate(tmp_path / "staged"), blocks_of(source))
        assert staged.layout is source.layout
        assert_array_equal(read_all(staged), X)


def test_columns_come_in_the_order_asked(stored):
    names = open_source(stored).layout.feature_names
    if stored.name != "lists.parquet":
        wanted = tuple((names or range(11))[i] for i in (7, 0, 3))
        assert_array_equal(values_of(stored, columns=tuple(map(str, wanted))), X[:, [7, 0, 3]])


def test_a_mistyped_column_gets_the_list_of_what_is_there(stored):
    with pytest.raises(InputError, match=r"'nope'.*Choose from: "):
        opened(stored, columns=("nope",))


@pytest.mark.parametrize("name", OBJECTS)
def test_every_object_gives_the_same_numbers(name):
    source = open_source(OBJECTS[name](), weights=np.arange(400))
    assert_array_equal(read_all(source), X)
    assert_array_equal(read_all(source, weights=True), np.arange(400))
    assert source.fingerprint() == open_source(OBJECTS[name](), weights=np.arange(400)).fingerprint()


def test_the_fingerprint_follows_the_data(tmp_path):
    changed = X.copy()
    changed[200, 5] += 1
    assert open_source(X).fingerprint() != open_source(changed).fingerprint()
    array = zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(50, 11))
    before = open_source(array).fingerprint()
    array[200, 5] = 9
    assert open_source(array).fingerprint() != before


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith(("zarr", "parts", "csv"))])
def test_a_truncated_file_is_refused(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="damaged"):
        values_of(path)


@pytest.mark.parametrize("suffix", [".npy", ".h5", ".parquet", ".tif", ".csv", ".bin"])
@pytest.mark.parametrize("content", [b"", np.random.default_rng(0).bytes(3000)], ids=["empty", "noise"])
def test_a_file_that_is_not_what_its_name_says_is_refused(suffix, content, tmp_path):
    (path := tmp_path / f"x{suffix}").write_bytes(content)
    with pytest.raises(InputError, match=path.name):
        values_of(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("no-such-file.zarr", "does not exist"),
        (np.array([["a", "b"]]), "not numeric"),
        (np.ones((3, 2), complex), "not numeric"),
        (np.array([[1, "b"]], object), "numeric"),
        (np.empty((0, 3)), "empty"),
        ([[1, 2], [3]], "equal length"),
        (pd.DataFrame({"a": [1, 2, "x", 4]}), r"Row 3 of the column 'a' holds 'x'"),
    ],
)
def test_unusable_input_is_refused_with_the_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        open_source(data)


def test_weights_must_match_the_rows():
    with pytest.raises(InputError, match="one weight for each row"):
        open_source(X, weights=np.ones(7))


def test_masked_values_are_missing():
    masked = np.ma.masked_equal([[1, 2], [3, 9]], 9)
    assert_array_equal(values_of(masked), [[1, 2], [3, np.nan]])


def test_a_plain_zarr_array_imports_nothing_heavy(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=X)
    script = (
        "import sys; from bigfkc.storage.inputs import open_source; open_source(sys.argv[1]);"
        "print(*{'scipy', 'pandas', 'pyarrow', 'xarray', 'dask.array', 'h5py'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", script, tmp_path / "x.zarr"]).strip()
