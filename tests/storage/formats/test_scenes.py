"""Rasters as they are delivered: each gives the numbers of one plain file."""

import itertools
import os

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from numpy.testing import assert_array_equal
from rasterio.enums import ColorInterp

from bigfkc.errors import InputError
from bigfkc.storage.places.location import locate
from tests.storage.formats.reading import opened, read_all, values_of
from tests.storage.formats.scenes import SCENE, geotiff, rows_of
from tests.storage.test_bucket import prefix, server  # noqa: F401
from tests.storage.test_bucket import pytestmark as needs_s3

NAMES = ("B2", "B3", "B8A", "B11")
CORNERS = dict(zip("dcba", itertools.product((0, 12), (0, 20)), strict=True))


def tile(top, left):
    return SCENE[:, top : top + 12, left : left + 20]


def band_files(folder, bands=SCENE, scene="T33_20240101", **where):
    for name, band in zip(NAMES, bands, strict=True):
        geotiff(folder / f"{scene}_{name}.tif", band[None], **where)


def tiles(folder):
    for name, (top, left) in CORNERS.items():
        geotiff(folder / f"{name}.tif", tile(top, left), left, top)


def tiles_of_band_files(folder):
    for name, (top, left) in CORNERS.items():
        band_files(folder, tile(top, left), name, left=left, top=top)


@pytest.mark.parametrize("write", [band_files, tiles, tiles_of_band_files])
@pytest.mark.parametrize("pattern", ["*", ""])
def test_many_files_are_one_scene(write, pattern, tmp_path):
    write(tmp_path)
    (tmp_path / "a.tif.aux.xml").write_text("<PAMDataset/>")
    source = opened(tmp_path / pattern)
    assert source.layout.feature_names == (tuple("1234") if write is tiles else NAMES)
    assert_array_equal(read_all(source), rows_of(SCENE))
    for columns in (("4", "1"), source.layout.feature_names[::-3]):
        assert_array_equal(values_of(tmp_path / pattern, columns=columns), rows_of(SCENE[[3, 0]]))
    os.utime(max(tmp_path.glob("*.tif")), (0, 0))
    assert opened(tmp_path / pattern).fingerprint() != source.fingerprint()


def test_coarser_bands_are_repeated_even_if_cropped_a_pixel_wider(tmp_path):
    geotiff(tmp_path / "B1_20m.tif", SCENE[:1, :10, :18], pixel=20)
    geotiff(tmp_path / "B2_10m.tif", SCENE[1:2, :, 1:], left=1)
    expected = np.stack([np.kron(SCENE[0, :10, :18], np.ones((2, 2))), SCENE[1]])
    expected[1, :, 0] = np.nan
    assert_array_equal(values_of(tmp_path / "*.tif"), rows_of(expected))


def test_a_gap_is_missing_and_nodata_hides_no_other_tile(tmp_path):
    geotiff(tmp_path / "a.tif", SCENE[:, :, :20])
    geotiff(tmp_path / "b.tif", (SCENE * (np.arange(36) >= 18))[:, :15, 14:], left=14, nodata=0)
    expected = SCENE.astype(float)
    expected[:, 15:, 20:] = np.nan
    assert_array_equal(values_of(tmp_path / "*.tif"), rows_of(expected))


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"crs": "EPSG:32634"}, "has the CRS"),
        ({"bands": SCENE[:3]}, "has the bands"),
        ({"left": 10**6}, "so far"),
        ({"transform": rasterio.Affine(10, 1, 5e5, 1, -10, 5e6)}, "turned"),
    ],
)
def test_a_file_that_does_not_belong_is_named(odd, cause, tmp_path):
    tiles(tmp_path)
    geotiff(tmp_path / "odd.tif", **{"bands": SCENE, "left": 36} | odd)
    with pytest.raises(InputError, match=f"odd.tif.* {cause}"):
        opened(tmp_path / "*.tif")


def test_files_a_pixel_apart_are_neither_bands_nor_tiles(tmp_path):
    for left in (0, 1):
        geotiff(tmp_path / f"B{left}.tif", SCENE[:1], left)
    with pytest.raises(InputError, match="may be bands or tiles"):
        opened(tmp_path / "*.tif")


def test_tiles_with_other_band_files_are_refused(tmp_path):
    tiles_of_band_files(tmp_path)
    (tmp_path / "c_B3.tif").rename(tmp_path / "c_B4.tif")
    with pytest.raises(InputError, match="B2, B4, B8A"):
        opened(tmp_path / "*.tif")


def test_a_vrt_follows_its_source(tmp_path):
    rasterio.shutil.copy(
        source := geotiff(tmp_path / "x.tif", SCENE), vrt := tmp_path / "x.vrt", driver="VRT"
    )
    assert_array_equal(values_of(vrt), rows_of(SCENE))
    before = opened(vrt).fingerprint()
    os.utime(source, (0, 0))
    assert opened(vrt).fingerprint() != before
    source.unlink()
    with pytest.raises(InputError, match=r"x\.tif"):
        values_of(vrt)


def test_jpeg_2000_is_read(tmp_path):
    geotiff(tmp_path / "x.jp2", SCENE, driver="JP2OpenJPEG", reversible="YES", quality=100)
    assert_array_equal(values_of(tmp_path / "x.jp2"), rows_of(SCENE))


@needs_s3
def test_cloud_optimised_tiles_are_read_from_a_bucket(prefix, tmp_path):  # noqa: F811
    for name, (top, left) in CORNERS.items():
        path = geotiff(tmp_path / f"{name}.tif", tile(top, left), left, top, driver="COG")
        locate(prefix).put(f"a b%20/{name}.tif", path.read_bytes())
    assert_array_equal(read_all(opened(f"{prefix}/a b%20/*.tif"), 300), rows_of(SCENE))
    locate(prefix).put("a b%20/d.tif", geotiff(tmp_path / "d.tif", SCENE[::-1], driver="COG").read_bytes())
    assert_array_equal(read_all(opened(f"{prefix}/a b%20/d.tif"), 300), rows_of(SCENE[::-1]))


def test_near_infrared_that_is_tagged_as_alpha_is_a_feature(tmp_path):
    bands = SCENE.astype("uint8")
    bands[3, :15] = 0
    assert_array_equal(values_of(geotiff(tmp_path / "x.tif", bands)), rows_of(bands))


@pytest.mark.parametrize(("n", "dtype"), [(1, "uint8"), (3, "uint8"), (3, "float32"), (4, "uint16")])
def test_a_true_alpha_band_masks_unless_it_is_named(n, dtype, tmp_path):
    alpha = np.select([SCENE[:1] < 60, SCENE[:1] < 70], [0, SCENE[:1].astype(int)], 255)
    roles = [ColorInterp.gray, *[ColorInterp.undefined] * (n - 1), ColorInterp.alpha]
    bands = np.r_[SCENE[:n], alpha].astype(dtype)
    path = geotiff(tmp_path / "x.tif", bands, sets={"colorinterp": roles}, photometric="minisblack")
    assert_array_equal(values_of(path), rows_of(np.where(alpha, SCENE[:n], np.nan)))
    assert_array_equal(values_of(path, columns=("1", str(n + 1))), rows_of(bands[[0, n]]))


def test_a_palette_is_read_as_its_colours(tmp_path):
    colours = np.random.default_rng(0).integers(256, size=(256, 3))
    path = geotiff(tmp_path / "x.tif", SCENE[:1].astype("uint8"), photometric="palette", nodata=7)
    with rasterio.open(path, "r+") as raster:
        raster.write_colormap(1, dict(enumerate(map(tuple, colours.tolist()))))
    codes = SCENE[0].reshape(-1, 1)
    assert_array_equal(values_of(path), np.where(codes == 7, np.nan, colours[codes[:, 0]]))


def test_pages_are_bands_and_one_of_another_size_is_a_warning(tmp_path):
    path = tmp_path / "x.tif"
    for page in (*SCENE, SCENE[0, :5]):
        geotiff(path, page[None], append_subdataset=path.exists())
    assert_array_equal(read_all(source := opened(path)), rows_of(SCENE))
    assert "differ in size" in source.layout.warnings[0]
