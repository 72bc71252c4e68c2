"""Rasters and cubes: named dimensions, packed values and coordinates."""

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from bigfkc.errors import InputError
from bigfkc.storage.formats import gridded
from tests.storage.formats.reading import opened, read_all, values_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CUBE = np.random.default_rng(0).integers(0, 500, (3, 9, 14)) / 100
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 2.0, "_FillValue": -999}


@pytest.fixture
def dataset():
    red = CUBE.copy()
    red[1, 2, 3] = np.nan
    coords = {"time": pd.date_range("2024-01-01", periods=3), "y": np.arange(9.0), "x": np.arange(14) * 2}
    coords |= {"crs": ((), 0, {"crs_wkt": "WKT"}), "lat": (("y", "x"), CUBE[0])}
    variables = {
        "red": (("time", "y", "x"), red, {"grid_mapping": "crs"}),
        "nir": (("x", "time", "y"), np.moveaxis(red, 2, 0) + 1),
    }
    return xr.Dataset(variables, coords)


@pytest.fixture(params=["zarr2", "zarr3", "netcdf", "object", "lazy", "dask"])
def cube(request, dataset, tmp_path):
    encoding = {"red": dict(PACKED), "nir": {"_FillValue": -9999.0}}
    if request.param == "object":
        return dataset
    if request.param == "netcdf":
        dataset.to_netcdf(tmp_path / "x.nc", engine="h5netcdf", encoding=encoding)
        return tmp_path / "x.nc"
    dataset.to_zarr(
        path := tmp_path / "x.zarr", zarr_format=2 if request.param == "zarr2" else 3, encoding=encoding
    )
    if request.param.startswith("zarr"):
        return path
    return xr.open_zarr(path, chunks=None if request.param == "lazy" else {})


def test_variables_are_decoded_and_aligned(cube, dataset):
    red = dataset.red.values.ravel()
    source = opened(cube, columns=("red", "nir"))
    assert (source.layout.dims, source.layout.default_scale) == (("time", "y", "x"), "standard")
    assert_allclose(read_all(source), np.c_[red, red + 1], atol=1e-12)
    assert set(opened(cube).layout.feature_names) == {"red", "nir"}


def test_coordinates_and_crs_reach_the_result(cube, dataset, tmp_path):
    source, group = opened(cube, columns=("red",)), zarr.create_group(tmp_path / "out")
    attributes = source.describe_grid(group)
    group.create_array("labels", data=CUBE, dimension_names=source.layout.dims, attributes=attributes)
    labels = xr.open_zarr(tmp_path / "out", consolidated=False).labels
    for name in ("time", "y", "x", "lat"):
        assert_array_equal(labels[name], dataset[name])
    assert labels[labels.grid_mapping].crs_wkt == "WKT"


def test_a_dimension_of_several_variables_can_be_features_and_its_names_find_them_again(cube, dataset):
    source = opened(cube, feature_dim="time", columns=("red", "nir"))
    red = dataset.red.values.reshape(3, -1).T
    assert_allclose(read_all(source), np.c_[red, red + 1], atol=1e-12)
    some = tuple(source.layout.feature_names[i] for i in (2, 4, 0))
    assert_array_equal(values_of(cube, feature_dim="time", columns=some), read_all(source)[:, [2, 4, 0]])


def test_weights_are_repeated_along_the_dimensions_that_they_lack(cube):
    source = opened(cube, columns=("red",), weights="y")
    assert_array_equal(read_all(source, weights=True), np.indices(CUBE.shape)[1].ravel())


def test_a_band_dimension_is_found_and_picked_by_label(tmp_path):
    bands = xr.DataArray(CUBE, {"band": ["r", "g", "b"]}, ("band", "y", "x"), name="image")
    bands.to_zarr(tmp_path / "x.zarr")
    assert_array_equal(values_of(tmp_path / "x.zarr", columns=("b", "r")), CUBE.reshape(3, -1).T[:, [2, 0]])
    with pytest.raises(InputError, match="Did you mean 'band'"):
        opened(tmp_path / "x.zarr", feature_dim="bnad")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", range(3))
def test_any_axis_can_hold_the_features(axis, order, tmp_path, monkeypatch):
    monkeypatch.setattr(gridded, "PIECE_BYTES", 200)
    np.save(tmp_path / "x.npy", CUBE.copy(order))
    expected = np.moveaxis(CUBE, axis, -1).reshape(-1, CUBE.shape[axis])
    assert_array_equal(read_all(opened(tmp_path / "x.npy", feature_dim=str(axis)), 5), expected)
    assert_array_equal(
        values_of(tmp_path / "x.npy", feature_dim=str(axis), columns=("2", "0")), expected[:, [2, 0]]
    )


def test_several_candidates_are_listed(tmp_path):
    group = zarr.create_group(tmp_path)
    group["a"], group["deep/b"], group["w"] = CUBE[0], CUBE[1], CUBE[0, :, 0]
    with pytest.raises(InputError, match=r"several arrays: .*a \(9 x 14\).*deep/b.*--array"):
        opened(tmp_path)
    with pytest.raises(InputError, match="Did you mean 'deep/b'"):
        opened(tmp_path, array="deep/c")
    assert_array_equal(read_all(opened(tmp_path, array="deep/b", weights="w"), weights=True), CUBE[0, :, 0])


@pytest.mark.parametrize("hole", ["nodata", "mask"])
def test_a_geotiff_is_unpacked_band_by_band(hole, tmp_path):
    stored = (CUBE * 100 + 1).astype("uint16")
    stored[:, 4, 4] = 0
    profile = {
        "width": 14,
        "height": 9,
        "count": 3,
        "dtype": "uint16",
        "nodata": 0 if hole == "nodata" else None,
    }
    with rasterio.open(tmp_path / "x.tif", "w", **profile) as raster:
        raster.write(stored)
        raster.scales, raster.offsets = (1, 2, 3), (0, 0, 5)
        if hole == "mask":
            raster.write_mask(stored[0] > 0)
    expected = np.where(stored > 0, stored, np.nan).reshape(3, -1).T * [1, 2, 3] + [0, 0, 5]
    assert_array_equal(values_of(tmp_path / "x.tif"), expected)
    assert_array_equal(values_of(tmp_path / "x.tif", columns=("3", "2")), expected[:, [2, 1]])
