"""Sentinel-2's metadata, sidecars, and masks around the globe."""

import json

import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
from numpy.testing import assert_array_equal
from rasterio import Affine

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Box
from bigfkc.storage.source import Conventions
from tests.storage.formats.reading import opened, values_of

UTM = ("EPSG:32633", Affine(30, 0, 5e5, 0, -30, 5e6))
ONES = np.ones((18, 36), "uint8")
GRIDS = {
    "from -180": ("EPSG:4326", Affine(10, 0, -180, 0, -10, 90)),
    "from 0": ("EPSG:4326", Affine(10, 0, 0, 0, -10, 90)),
    "zone 60": ("EPSG:32660", Affine(5e4, 0, 2e5, 0, -2e5, 2e6)),
    "disk": (
        "+proj=geos +h=35786023 +lon_0=-137 +sweep=x +ellps=GRS80",
        Affine(3e5, 0, -54e5, 0, -6e5, 54e5),
    ),
    "pole": ("EPSG:3413", Affine(4e5, 0, -7e6, 0, -8e5, 7e6)),
}


def raster(path, plane, crs, transform, driver="GTiff", **options):
    with rasterio.open(
        path, "w", driver, *plane.shape[::-1], 1, crs, transform, plane.dtype, **options
    ) as file:
        file.write(plane, 1)
    return path


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("mask", ["polygon.geojson", "raster.tif"])
def test_a_mask_across_the_180th_meridian_holds_the_centres_inside_it(tmp_path, grid, mask):
    crs, transform = GRIDS[grid]
    ring = [[170, -10], [230, -10], [230, 60], [170, 60], [170, -10]]
    (tmp_path / "polygon.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    raster(tmp_path / "raster.tif", ONES[:7, :6], "EPSG:4326", Affine(10, 0, 170, 0, -10, 60))
    down, across = np.indices(ONES.shape).reshape(2, -1) + 0.5
    x, y = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(*transform @ (across, down))
    expected = ((np.nan_to_num(x, posinf=0) - 170) % 360 < 60) & (y > -10) & (y < 60)
    source = opened(raster(tmp_path / "scene.tif", ONES, crs, transform), mask=str(tmp_path / mask))
    assert_array_equal(source.read_mask(Box((0, 0), ONES.shape)), expected)


def write_sentinel_2(folder, ending):
    """Write a product whose pixels repeat nodata, a value and saturation. Return its images and metadata."""
    (images := folder / "S2A.SAFE/GRANULE/L2A/IMG_DATA/R10m").mkdir(parents=True)
    tags = "".join(f'<BOA_ADD_OFFSET band_id="{i}">{-1000 - i}</BOA_ADD_OFFSET>' for i in range(13))
    (metadata := folder / "S2A.SAFE/MTD_MSIL2A.xml").write_text(f"<Product>{tags}</Product>")
    plane = np.tile(np.array([0, 1500, 65535], "uint16"), (32, 11))
    for band in ("B02", "B8A"):
        path = images / f"T33UUP_20240101T100319_{band}_10m.{ending}"
        if ending == "jp2":
            raster(path, plane, *UTM, "JP2OpenJPEG", QUALITY=100, REVERSIBLE="YES")
        else:
            raster(path, plane, *UTM)
    return images, metadata


@pytest.mark.parametrize("ending", ["jp2", "tif", "TIFF"])
def test_sentinel_2_has_special_values_and_its_products_offset(tmp_path, ending):
    images, metadata = write_sentinel_2(tmp_path, ending)
    assert_array_equal(values_of(images)[:3], [[np.nan, np.nan], [499, 492], [np.nan, np.nan]])
    assert_array_equal(values_of(images, conventions=Conventions(literal=True))[:2], [[0, 0], [1500, 1500]])
    before = opened(images).fingerprint()
    metadata.unlink()
    assert opened(images).fingerprint() != before
    assert "offset is not known" in opened(images).layout.warnings[0]


@pytest.mark.parametrize(("ending", "read"), [("jp2", [np.nan, 499, 64534]), ("tif", [0, 1500, 65535])])
def test_an_earlier_model_reads_sentinel_2_as_it_did(tmp_path, ending, read):
    images, _ = write_sentinel_2(tmp_path, ending)
    earlier = Conventions.from_header({"input": {"conventions": {"absent_chunks": "missing"}}})
    assert_array_equal(values_of(images, conventions=earlier)[:3, 0], read)


def test_a_vrt_of_sentinel_2_bands_gets_their_offset_unless_it_declares_its_own(tmp_path):
    images, _ = write_sentinel_2(tmp_path, "jp2")
    rasterio.shutil.copy(min(images.glob("*.jp2")), vrt := tmp_path / "scene.vrt", driver="VRT")
    assert_array_equal(values_of(vrt)[:3, 0], [np.nan, 499, np.nan])
    with rasterio.open(vrt, "r+") as file:
        file.offsets = [-1000]
    assert values_of(vrt)[1, 0] == 500


def test_a_sidecar_changes_the_input_if_it_changes_what_pixels_mean(tmp_path):
    scene = raster(tmp_path / "scene.tif", ONES.astype("f4"), *UTM)
    fingerprints = [opened(scene).fingerprint()]
    for said in ('<Metadata><MDI key="STATISTICS_MEAN">1</MDI></Metadata>', "<NoDataValue>0</NoDataValue>"):
        band = f'<PAMRasterBand band="1">{said}</PAMRasterBand>'
        (tmp_path / "scene.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
        fingerprints.append(opened(scene).fingerprint())
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_nodata_lets_an_earlier_tile_show_through(tmp_path):
    raster(tmp_path / "a.tif", ONES, *UTM)
    raster(tmp_path / "b.tif", 0 * ONES, UTM[0], UTM[1] @ Affine.translation(30, 0))
    assert_array_equal(values_of(tmp_path, nodata=0.0)[:66, 0], [1] * 36 + [np.nan] * 30)


def test_files_with_different_control_points_are_no_bands(tmp_path):
    for name, x in [("a", 10), ("b", 40)]:
        points = [
            rasterio.control.GroundControlPoint(r, c, x + c / 8, 50 - r / 8) for r in (0, 8) for c in (0, 8)
        ]
        raster(tmp_path / f"{name}.tif", ONES, "EPSG:4326", None, gcps=points)
    with pytest.raises(InputError, match="control points"):
        opened(tmp_path)
