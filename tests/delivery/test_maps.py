"""A masked mosaic through the whole product, and the maps that come of it."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from rasterio import warp
from scipy import ndimage
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc import InputError
from bigfkc.storage.export import raster as raster_export
from bigfkc.storage.export.files import make_palette
from tests.storage.formats.scenes import CRS, geotiff

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RNG = np.random.default_rng(0)
TRUTH = np.kron(RNG.integers(3, size=(3, 30)), np.ones((10, 10), int))
CLEAR = np.add.outer(np.arange(30), np.arange(300)) % 70 > 12
BANDS = np.where(CLEAR, RNG.normal(4 * np.moveaxis(np.eye(3)[TRUTH], -1, 0)), 50).astype("float32")
LINEAR = {"n_clusters": 3, "kernel": "linear"}


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scene")
    for left in (0, 150):
        geotiff(folder / f"tiles/{left}.tif", BANDS[:, :, left : left + 150], left)
    return folder / "tiles/*.tif", geotiff(folder / "clear.tif", CLEAR[None].astype("uint8"))


@pytest.fixture(scope="module")
def result(scene, tmp_path_factory):
    return bigfkc.cluster(scene[0], tmp_path_factory.mktemp("out") / "out", mask=scene[1], **LINEAR)


def assert_masked_and_right(result):
    labels = result.labels[:]
    assert_array_equal(labels >= 0, CLEAR)
    assert adjusted_rand_score(TRUTH[CLEAR], labels[CLEAR]) > 0.97
    assert result.report["rows_skipped"] == (~CLEAR).sum()
    assert not any("skipped" in warning for warning in result.report["warnings"])


@pytest.mark.parametrize("strategy", ["exact", "rse", "sp", "online", "approx"])
def test_every_strategy_leaves_out_what_is_masked(strategy, scene, tmp_path):
    options = {"strategy": strategy, "missing": "error", "mask": scene[1]}
    assert_masked_and_right(bigfkc.cluster(scene[0], tmp_path / "out", **LINEAR, **options))


@pytest.mark.parametrize("command", [bigfkc.predict, bigfkc.update])
@pytest.mark.usefixtures("all_rows_are_new")
def test_later_scenes_take_a_mask_of_their_own(command, result, scene, tmp_path):
    assert_masked_and_right(command(result, scene[0], tmp_path / "masked", mask=scene[1]))
    assert command(result, scene[0], tmp_path / "whole").report["rows_skipped"] == 0


def test_a_rerun_notices_a_mask_that_covers_other_pixels(scene, tmp_path):
    def run(inside):
        mask = geotiff(tmp_path / "mask.tif", inside[None].astype("uint8"))
        return bigfkc.cluster(scene[0], tmp_path / "out", mask=mask, **LINEAR)

    assert run(CLEAR).report["blocks_labelled"] > 0 == run(CLEAR).report["blocks_labelled"]
    with pytest.raises(InputError, match="--overwrite"):
        run(CLEAR & (TRUTH > 0))


def test_a_label_map_is_styled(result, tmp_path):
    bigfkc.export(result, tmp_path / "map.tif", layers="label")
    with rasterio.open(tmp_path / "map.tif") as raster:
        assert (raster.dtypes, raster.nodata, raster.crs, raster.overviews(1)) == (("uint8",), 255, CRS, [2])
        assert_array_equal(raster.read(1), np.where(CLEAR, result.labels[:], 255))
        assert [f"#{bytes(raster.colormap(1)[i][:3]).hex()}" for i in range(3)] == make_palette(3)
        assert set(np.unique(raster.read(1, out_shape=(15, 150)))) == {0, 1, 2, 255}


@pytest.mark.parametrize(("size", "top"), [(1, None), (4, None), (5, None), (5, 2)])
def test_smoothing_averages_the_usable_pixels_without_seams(size, top, result, scene, tmp_path, monkeypatch):
    monkeypatch.setattr(raster_export, "WINDOW_BYTES", 1)
    u = np.nan_to_num(result.memberships[:]).astype(float)
    if top:
        result = bigfkc.predict(result, scene[0], tmp_path / "top", mask=scene[1], top=top)
        u[u == u.min(axis=-1, keepdims=True)] = 0
    sums, counts = (
        ndimage.uniform_filter(x, (size, size, 1), mode="constant") for x in (u, 1.0 * CLEAR[..., None])
    )
    expected = sums[CLEAR] / counts[CLEAR]
    bigfkc.export(result, tmp_path / "map.tif", layers="label,certainty,memberships", smooth=size)
    with rasterio.open(tmp_path / "map.tif") as raster:
        bands = raster.read()
    assert (bands[:, ~CLEAR] == -1).all()
    assert_array_equal(bands[0, CLEAR], expected.argmax(axis=1))
    assert_allclose(bands[1, CLEAR], expected.max(axis=1), atol=1e-5)
    kept = -np.sort(-expected)[:, :top] if top else expected
    assert_allclose(bands[2:, CLEAR].T[:, : kept.shape[1]], kept, atol=1e-5)
    bigfkc.export(result, tmp_path / "map.parquet", layers="label", smooth=size)
    assert_array_equal(pd.read_parquet(tmp_path / "map.parquet").sort_values("row").label, bands[0].ravel())


UTM = {
    "grid_mapping_name": "transverse_mercator",
    "longitude_of_central_meridian": 15.0,
    "latitude_of_projection_origin": 0.0,
    "scale_factor_at_central_meridian": 0.9996,
    "false_northing": 0.0,
}


@pytest.mark.parametrize(
    ("link", "units", "mapping"),
    [
        ("utm", "m", UTM | {"false_easting": 5e5}),
        ("utm", "km", UTM | {"false_easting": 500.0}),
        ("wgs84: lat lon utm: x y", "m", {"crs_wkt": rasterio.CRS.from_string(CRS).to_wkt()}),
    ],
)
def test_a_cubes_map_lies_where_its_grid_mapping_says(link, units, mapping, tmp_path):
    axes = {"x": 6e5 + 30 * np.arange(20), "y": 5e6 - 30 * np.arange(30)}
    coords = {
        name: (name, at / (1000 if units == "km" else 1), {"units": units}) for name, at in axes.items()
    }
    mappings = {"utm": ((), b"", mapping), "wgs84": ((), 0, {"grid_mapping_name": "latitude_longitude"})}
    bands = {name: (("y", "x"), BANDS[i, :, :20], {"grid_mapping": link}) for i, name in enumerate("ab")}
    xr.Dataset(bands | mappings, coords).to_netcdf(tmp_path / "x.nc")
    bigfkc.export(bigfkc.cluster(tmp_path / "x.nc", tmp_path / "out", **LINEAR), tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as raster:
        corner = warp.transform(raster.crs, CRS, *zip(raster.xy(0, 0), strict=True))
    assert_allclose(np.ravel(corner), [6e5, 5e6], rtol=0, atol=0.1)


def test_a_smoothed_map_gives_its_own_areas_and_lists_no_freed_class(result, tmp_path):
    edited = bigfkc.edit(result, merge=[0, 1], name={2: "water"})
    classes = bigfkc.export(edited, tmp_path / "map.tif", layers="label", smooth=15)["classes"]
    with rasterio.open(tmp_path / "map.tif") as tif:
        areas = np.bincount(tif.read(1).ravel()) * abs(tif.transform.determinant)
    assert {entry["cluster"]: entry["area_m2"] for entry in classes} == {0: areas[0], 2: areas[2]}
    assert classes[0]["size"] != edited.report["cluster_sizes"][0]
    legend = ElementTree.parse(tmp_path / "map.tif.aux.xml").iter("Category")
    assert [category.text for category in legend] == ["0", None, "water"]


def test_the_overviews_of_an_earlier_map_go_with_it(result, tmp_path):
    (tmp_path / "map.tif.ovr").write_bytes(b"old")
    bigfkc.export(result, tmp_path / "map.tif")
    assert [path.name for path in tmp_path.iterdir()] == ["map.tif"]
