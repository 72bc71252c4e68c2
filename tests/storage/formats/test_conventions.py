"""Arrays as other programs write them: each gives the clean numbers, or a refusal that names the cause."""

import json
import os
import subprocess

import anndata
import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from bigfkc.errors import InputError
from bigfkc.storage.formats.cf_conventions import Packing
from tests.storage.formats.reading import opened, read_all, values_of
from tests.support import BIGFKC

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

X = np.random.default_rng(0).integers(1, 100, (30, 4))
LOWEST = np.finfo("float32").min


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("scale", [None, 0.5])
def test_netcdfs_default_fill_is_missing(dtype, scale, tmp_path):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w") as file:
        file.createDimension("i", 30)
        variable = file.createVariable("a", dtype, ("i",))
        variable.setncatts({"scale_factor": scale} if scale else {})
        variable[:25] = X[:25, 0]
    with xr.open_dataset(path) as dataset:
        for data in (path, dataset):
            assert_array_equal(values_of(data)[:, 0], np.r_[X[:25, 0], [np.nan] * 5])
    assert opened(path).fingerprint()["dtype"] == np.dtype("f8" if scale else dtype).name


@pytest.mark.parametrize(
    ("stored", "attrs", "expected"),
    [
        (np.float32([1, LOWEST]), {"nodata": -3.40282e38}, [1, np.nan]),
        (np.float32([1, LOWEST]), {"nodata": -3.4e38}, [1, np.nan]),
        (np.float32([1, LOWEST]), {"nodata": -1.79769e308}, [1, np.nan]),
        (np.float64([1e25, 1e20]), {"missing_value": np.float32(1e20)}, [1e25, np.nan]),
        (np.float64([-999.8, np.float32(-999.9)]), {"missing_value": -999.9}, [-999.8, np.nan]),
        (np.int32([1, -(2**31)]), {"nodata": -2.14748e9}, [1, np.nan]),
        (np.int8([-2, -1]), {"_Unsigned": "true", "missing_value": np.uint8(255)}, [254, np.nan]),
        (np.int16([-2, -1]), {"_Unsigned": "true", "_FillValue": -1}, [65534, np.nan]),
        (np.uint8([254, 255]), {"_Unsigned": "false", "_FillValue": 255}, [-2, np.nan]),
        (np.int8([-9, -2]), {"_Unsigned": "true", "valid_range": np.int8([0, -6])}, [247, np.nan]),
        (np.int16([4, 101]), {"valid_max": 100, "scale_factor": 0.5}, [2, np.nan]),
        (np.int16([4, 101]), {"valid_range": [0.0, 60.0], "scale_factor": 0.5}, [2, 50.5]),
    ],
)
def test_missing_cells_are_known_however_their_mark_is_written(stored, attrs, expected):
    assert_allclose(Packing.from_attrs(attrs, stored.dtype, "x").unpack(stored), expected)


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize(
    "packing", [{}, {"scale_factor": np.float32(-0.1), "add_offset": np.float32(273.15)}]
)
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_a_valid_range_holds_in_xarray_until_the_values_are_computed(tmp_path, dtype, packing, decode):
    attrs = {"valid_range": np.array([10, 90], dtype)} | packing
    xr.Dataset({"a": ("i", np.array([9, 11, 50, 89, 91], dtype), attrs)}).to_netcdf(path := tmp_path / "x.nc")
    assert_array_equal(np.isnan(values_of(path)[:, 0]), [True, False, False, False, True])
    with xr.open_dataset(path, mask_and_scale=decode) as dataset, xr.set_options(keep_attrs=True):
        assert_allclose(values_of(dataset), values_of(path), rtol=1e-6)
        assert not np.isnan(values_of(dataset * 100)).any()


@pytest.mark.parametrize("codec", [hdf5plugin.Zstd(), hdf5plugin.Blosc(), hdf5plugin.Bitshuffle()])
def test_hdf5_filters_are_read(codec, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=np.tile(X, (20, 1)), **codec)
    assert_array_equal(values_of(tmp_path / "x.h5")[:30], X)


def test_an_unknown_hdf5_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        array = file.create_dataset("x", X.shape, chunks=X.shape, compression=399, allow_unknown_filter=True)
        array.id.write_direct_chunk((0, 0), b"opaque")
    with pytest.raises(InputError, match="needs the HDF5 filter 399"):
        values_of(tmp_path / "x.h5")


@pytest.mark.parametrize("kind", ["virtual", "link", "storage"])
def test_values_in_another_file_are_read_and_their_change_and_loss_are_noticed(kind, tmp_path):
    path, other = tmp_path / "x.h5", tmp_path / "other.h5"
    with h5py.File(other, "w") as file:
        file["x"] = X
    with h5py.File(path, "w") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout(X.shape, X.dtype)
            layout[:] = h5py.VirtualSource(other.name, "x", X.shape)
            file.create_virtual_dataset("x", layout)
        elif kind == "link":
            file["x"] = h5py.ExternalLink(other.name, "x")
        else:
            file.create_dataset("x", data=X, external=str(other))
    assert_array_equal(values_of(path), X)
    before = opened(path).fingerprint()
    os.utime(other, (0, path.stat().st_mtime + 5))
    assert opened(path).fingerprint() != before
    other.unlink()
    with pytest.raises(InputError, match=other.name):
        opened(path)
    if kind == "virtual":  # HDF5 must not crash the process on its way out
        assert (
            subprocess.run([*BIGFKC, "cluster", path, tmp_path / "out"], capture_output=True).returncode == 2
        )


def test_an_hdf5_array_answers_to_each_of_its_names(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["a/x"] = X
        file["hard"], file["soft"], file["a/up"] = file["a/x"], h5py.SoftLink("/a"), file["/"]
    for name in (None, "hard", "soft/x", "a/up/soft/x"):
        assert_array_equal(values_of(tmp_path / "x.h5", array=name), X)


def test_an_unreadable_member_matters_only_if_it_is_wanted(tmp_path):
    xr.Dataset({name: ("i", X[:, i]) for i, name in enumerate("abc")}).to_zarr(tmp_path, zarr_format=2)
    metadata = tmp_path / "c/.zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"compressor": {"id": "rare"}}))
    assert not opened(tmp_path, columns=("a", "b")).layout.warnings
    assert_array_equal(read_all(source := opened(tmp_path)), X[:, :2])
    assert "c in" in source.layout.warnings[0]
    for selection in ({"array": "c"}, {"columns": ("a", "c")}, {"weights": "c"}):
        with pytest.raises(InputError, match=r"cannot be read .*rare"):
            opened(tmp_path, **selection)


@pytest.mark.parametrize("axes", ["cyx", "yxc", "tczyx", "yx"])
@pytest.mark.parametrize("inside", ["", "0"])
def test_an_ome_images_channels_are_its_features(axes, inside, tmp_path):
    rows = X if "c" in axes else X[:, :1]
    named = [{"name": name.upper(), "type": "channel" if name == "c" else "space"} for name in axes]
    pyramid = {"multiscales": [{"axes": named, "datasets": [{"path": "0"}, {"path": "1"}]}]}
    channels = {"omero": {"channels": [{"label": name} for name in "abcd"]}}
    image = xr.DataArray(rows.reshape(1, 1, 5, 6, -1), dims=list("tzyxc"))
    image = image.isel(dict.fromkeys(set("tzc") - set(axes), 0)).transpose(*axes).values
    root = zarr.create_group(tmp_path, zarr_format=2, attributes=pyramid | channels)
    for group in (root, root.create_group("labels/cells", attributes=pyramid)):
        group["0"], group["1"] = image, image[..., ::2]
    assert_array_equal(values_of(tmp_path / inside), rows)
    if "c" in axes:
        assert_array_equal(values_of(tmp_path / inside, columns=("d", "a")), X[:, [3, 0]])


@pytest.mark.parametrize("matrix", [X * 1.0, sp.csr_matrix(X * 1.0)])
def test_a_backed_anndata_is_read_as_it_is_now(matrix, tmp_path):
    anndata.AnnData(matrix, obsm={"X_pca": X[::-1, :2]}).write_h5ad(tmp_path / "x.h5ad")
    cells = anndata.read_h5ad(tmp_path / "x.h5ad", backed="r")
    cells.obsm["X_pca"], cells.obs["size"], cells.var_names = X[:, :2], np.arange(30), list("abcd")
    assert_array_equal(values_of(cells, array="obsm/X_pca"), X[:, :2])
    source = opened(cells, columns=("c", "a"), weights="size")
    assert_array_equal(read_all(source), X[:, [2, 0]])
    assert_array_equal(read_all(source, weights=True), np.arange(30))
    assert_array_equal(values_of(cells[5:9]), X[5:9])


def test_an_h5ad_of_records_is_read(tmp_path):
    matrix = sp.csr_matrix(X)
    with h5py.File(path := tmp_path / "x.h5ad", "w") as file:
        for name in ("X", "raw.X"):
            for part in ("data", "indices", "indptr"):
                file[f"{name}/{part}"] = getattr(matrix, part)
            file[name].attrs.update({"h5sparse_format": "csr", "h5sparse_shape": X.shape})
        file["obs"] = np.rec.fromarrays([np.arange(30).astype("S2"), X[:, 0]], names="index,size")
        file["var"] = file["raw.var"] = np.rec.fromarrays([np.array(list("abcd"), "S1")], names="index")
        file["obsm"] = np.array([(row,) for row in X[:, :2]], [("X_pca", "f4", 2)])
    assert_array_equal(values_of(path, columns=("b",)), X[:, [1]])
    assert_array_equal(values_of(path, array="raw/X", columns=("d",)), X[:, [3]])
    assert_array_equal(values_of(path, array="obsm/X_pca"), X[:, :2])
    assert_array_equal(read_all(opened(path, weights="size"), weights=True), X[:, 0])
