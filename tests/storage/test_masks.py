"""A mask, however it is given, keeps the same rows."""

import json
import pickle

import numpy as np
import pytest
import rasterio
import xarray as xr
from numpy.testing import assert_array_equal
from rasterio import warp

from bigfkc.errors import InputError
from bigfkc.storage.formats import masks
from tests.storage.formats.reading import blocks_of, opened
from tests.storage.formats.scenes import CRS, SCENE, geotiff

INSIDE = np.zeros(SCENE.shape[1:], bool)
INSIDE[4:18, 6:30] = True
INSIDE[8:12, 10:14] = False


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(masks, "TILE", (8, 16))


def ring(top, bottom, left, right):
    corners = [(left, top), (left, bottom), (right, bottom), (right, top), (left, top)]
    return [(5e5 + 10 * x, 5e6 - 10 * y) for x, y in corners]


POLYGON = {"type": "Polygon", "coordinates": [ring(4, 18, 6, 30), ring(8, 12, 10, 14)]}


def geojson(folder, geometry, **more):
    features = [{"type": "Feature", "geometry": shape, "properties": {}} for shape in (None, geometry)]
    (folder / "mask.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": features} | more)
    )
    return folder / "mask.geojson"


def in_degrees(folder):
    fine = rasterio.Affine(1e-5, 0, 14.999, 0, -1e-5, 45.154)
    mask = np.zeros((1, 300, 700), "uint8")
    with rasterio.open(geotiff(folder / "plain.tif", INSIDE[None].astype("uint8"))) as plain:
        warp.reproject(rasterio.band(plain, 1), mask, dst_transform=fine, dst_crs="EPSG:4326")
    return geotiff(folder / "mask.tif", mask, transform=fine, crs="EPSG:4326")


MASKS = {
    "plain": lambda at: geotiff(at / "mask.tif", INSIDE[None].astype("uint8")),
    "nodata": lambda at: geotiff(at / "mask.tif", np.where(INSIDE, 3, 255).astype("uint8")[None], nodata=255),
    "NaN": lambda at: geotiff(at / "mask.tif", np.where(INSIDE, 0.5, np.nan)[None]),
    "coarse, cropped": lambda at: geotiff(
        at / "mask.tif", INSIDE[None, 4:18:2, 2::2].astype("uint8"), 2, 4, 20
    ),
    "raster in degrees": in_degrees,
    "polygon in degrees": lambda at: geojson(at, warp.transform_geom(CRS, "EPSG:4326", POLYGON)),
    "polygon with a CRS": lambda at: geojson(at, POLYGON, crs={"type": "name", "properties": {"name": CRS}}),
}


def inside_of(data, mask, **selection):
    source = opened(data, mask=str(mask), **selection)
    found = np.empty(source.layout.grid, bool)
    for box in blocks_of(source, 150):
        inside = pickle.loads(pickle.dumps(source.part(box))).read(box).inside
        found[box.slices] = True if inside is None else inside.reshape(box.shape)
    assert source.layout.rows_masked == (~found).sum()
    return found


@pytest.mark.parametrize("kind", MASKS)
def test_every_form_of_a_mask_keeps_the_same_pixels(kind, tmp_path):
    assert_array_equal(inside_of(geotiff(tmp_path / "x.tif", SCENE), MASKS[kind](tmp_path)), INSIDE)


def test_a_mask_is_repeated_along_time_and_follows_the_axes_of_a_cube(tmp_path):
    coords = {
        "x": 5e5 + 5 + 10 * np.arange(36),
        "y": 5e6 - 195 + 10 * np.arange(20),
        "crs": ((), 0, {"epsg_code": CRS}),
    }
    cube = xr.Dataset(dict.fromkeys("ab", (("x", "y", "time"), SCENE.T)), coords)
    for kind in ("plain", "polygon in degrees"):
        assert_array_equal(inside_of(cube, MASKS[kind](tmp_path)), np.stack([INSIDE[::-1]] * 4).T)


def test_longitudes_up_to_360_meet_a_polygon_in_the_west(tmp_path):
    lon, lat = np.arange(5, 360, 10), np.arange(85, -90, -10)
    cube = xr.Dataset(dict.fromkeys("ab", (("lat", "lon"), SCENE[0, :18])), {"lon": lon, "lat": lat})
    box = {"type": "Polygon", "coordinates": [[(-20, 0), (20, 0), (20, 30), (-20, 30), (-20, 0)]]}
    assert_array_equal(
        inside_of(cube, geojson(tmp_path, box)), np.outer((lat > 0) & (lat < 30), abs(lon - 180) > 160)
    )


def test_a_polygon_of_the_whole_world_holds_a_projected_scene(tmp_path):
    world = {
        "type": "Polygon",
        "coordinates": [[(-180, -90), (180, -90), (180, 90), (-180, 90), (-180, -90)]],
    }
    assert inside_of(geotiff(tmp_path / "x.tif", SCENE), geojson(tmp_path, world)).all()


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (lambda at: geotiff(at / "mask.tif", SCENE[:1], left=99), "No pixel"),
        (lambda at: geotiff(at / "mask.tif", SCENE), "has 4 bands"),
        (lambda at: geojson(at, POLYGON), "not longitude and latitude"),
        (lambda at: geojson(at, {"type": "Point", "coordinates": [15, 45]}), "no polygon"),
        (lambda at: at / "mask.shp", "ogr2ogr"),
        (lambda at: at / "mask.tif", "The mask .* does not exist"),
    ],
)
def test_a_mask_that_cannot_be_meant_is_refused(mask, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        opened(geotiff(tmp_path / "x.tif", SCENE), mask=str(mask(tmp_path)))
