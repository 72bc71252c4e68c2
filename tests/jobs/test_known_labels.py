"""Known labels from columns and shapes, through a whole run."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
import rasterio
from numpy.testing import assert_array_equal
from rasterio import warp

import bigfkc
from bigfkc.engine import hints
from bigfkc.storage.inputs import open_source
from bigfkc.storage.known_labels import load_known_labels
from bigfkc.storage.source import Selection
from tests.support import blobs

pytestmark = pytest.mark.usefixtures("small_blocks")

GUIDED = {"algorithm": "ss-kfcm", "kernel": "linear", "m": 2, "params": {"starts": 1}}
X, Y = blobs(600, 3, 3)
KINDS = np.array(["oak", "ash", "elm"], object)[Y]
FRAME = pd.DataFrame(X, columns=list("abc"))


def named(result):
    return np.array([*result.report["names"], None], object)[result.labels[:]]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_column_names_the_clusters_for_predict_and_update_too(tmp_path, suffix):
    frame = FRAME.assign(kind=np.where(np.arange(600) < 20, KINDS, None), a=FRAME.a.mask(FRAME.index == 3))
    getattr(frame, f"to_{suffix}")(file := tmp_path / f"x.{suffix}", index=False)
    options = {"label_column": "kind", "all_columns": True, **GUIDED}
    result = bigfkc.cluster(file, tmp_path / "out", 3, **options)
    assert (result.report["names"], result.report["feature_names"]) == (["ash", "elm", "oak"], list("abc"))
    assert_array_equal(named(result), np.where(FRAME.index == 3, None, KINDS))
    assert "1 of 20 known rows have a missing value" in result.report["warnings"][0]
    assert bigfkc.cluster(file, tmp_path / "out", 3, **options).report["blocks_labelled"] == 0
    for command in (bigfkc.predict, bigfkc.update):
        assert_array_equal(named(command(result, FRAME, tmp_path / command.__name__)), KINDS)


def test_an_obs_column_and_an_estimators_frame_hold_labels(tmp_path):
    few = pd.Categorical(np.where(np.arange(600) < 20, KINDS, None))
    cells = anndata.AnnData(X, pd.DataFrame({"kind": few}, index=map(str, range(600))))
    assert_array_equal(
        named(bigfkc.cluster(cells, tmp_path / "out", 3, label_column="kind", **GUIDED)), KINDS
    )
    frame = FRAME.assign(kind=np.where(np.arange(600) < 20, 2 - Y, np.nan))
    fitted = bigfkc.FuzzyKernelClustering(3, label_column="kind", **GUIDED).fit(frame)
    assert_array_equal(fitted.labels_, 2 - Y)
    assert_array_equal(fitted.predict(FRAME), 2 - Y)


@pytest.mark.parametrize(
    "options",
    [{}, {"sample_size": 100, "top": 1}, {"strategy": "sp", "sample_size": 60}],
)
@pytest.mark.parametrize("shown", [30, 600])
def test_every_row_may_be_known_and_keeps_its_class_against_the_model(tmp_path, monkeypatch, options, shown):
    monkeypatch.setattr(hints, "_MIN_SHOWN_ROWS", shown)
    monkeypatch.setattr(hints, "_MAX_SHOWN_ROWS", shown)
    known = np.where(np.arange(600) % 4, Y, (Y + 1) % 3)
    result = bigfkc.cluster(X, tmp_path / "out", 3, known_labels=known, **GUIDED, **options)
    assert_array_equal(result.labels[:], known)
    assert result.report["cluster_sizes"] == np.bincount(known).tolist()
    largest = result.membership_clusters[:, 0] if "top" in options else result.memberships[:].argmax(axis=1)
    assert_array_equal(largest, known)
    assert len(result.model.pinned) == shown
    assert any("of the hints" in warning for warning in result.report["warnings"])


def test_polygons_label_a_scene_and_a_pixel_of_two_classes_is_unknown(tmp_path, rng):
    cover = np.repeat(["water", "forest"], 10)
    bands = rng.normal(size=(2, 20, 20)) + 10 * np.eye(2).repeat(10, axis=1)[:, :, None]
    place = {"crs": "EPSG:4326", "transform": rasterio.Affine(1, 0, 0, 0, -1, 20)}
    with rasterio.open(
        tmp_path / "x.tif", "w", count=2, height=20, width=20, dtype="float32", **place
    ) as out:
        out.write(bands)

    def square(name, west, south):
        ring = [(west + a, south + b) for a, b in [(0, 0), (3, 0), (3, 3), (0, 3), (0, 0)]]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        return {"type": "Feature", "properties": {"id": 1, "cover": name}, "geometry": geometry}

    features = [square("water", 0, 15), square("forest", 0, 0), square(None, 9, 9)]
    features += [square("water", 9, 0), square("forest", 9, 0)]
    (file := tmp_path / "known.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": features})
    )
    options = {"known_labels": file, **GUIDED}
    result = bigfkc.cluster(tmp_path / "x.tif", tmp_path / "out", 2, label_column="cover", **options)
    assert (named(result) == cover[:, None]).all() and len(result.model.pinned) == 18
    with pytest.raises(bigfkc.InputError, match=r"--label-column.*id, cover"):
        bigfkc.cluster(tmp_path / "x.tif", tmp_path / "other", 2, **options)


CODES = np.array([10, 20, 21])[Y]  # The last group has no known row, and so follows the highest class.
FEW_CODES = np.where((np.arange(600) < 120) & (Y < 2), CODES, -1)
SMALL_BATCHES = {"sample_size": 150, "batch_size": 150}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_clusters": 3, "top": 1},
        {"n_clusters": 3, **GUIDED},
        {"strategy": "sp", **SMALL_BATCHES},
        {"strategy": "online", **SMALL_BATCHES},
        {"strategy": "sp", "prototypes": "medoids"},
    ],
)
def test_numbers_that_no_class_has_stay_empty(tmp_path, options):
    result = bigfkc.cluster(X, tmp_path / "out", known_labels=FEW_CODES, **options)
    assert_array_equal(result.labels[:], CODES)
    assert result.report["freed"] == [*range(10), *range(11, 20)]
    assert (result.report["warnings"], result.report["hints_satisfied"]) == ([], 1)


def test_empty_numbers_stay_so_in_what_follows_a_fit(tmp_path):
    known = FEW_CODES.copy()
    stray = np.argmax(CODES == 10)
    known[stray] = 20
    result = bigfkc.cluster(X, tmp_path / "out", known_labels=known)
    assert_array_equal(result.tree.labels[result.array("leaves")[:]], result.labels[:])
    assert result.labels[stray] == 20 and max(result.report["levels"]) < 10
    assert [entry["cluster"] for entry in bigfkc.describe(result)["clusters"]] == [10, 20, 21]
    for command in (bigfkc.predict, bigfkc.update):
        assert np.mean(command(result, X, tmp_path / command.__name__).labels[:] == CODES) > 0.99
    assert set(bigfkc.edit(result, tmp_path / "edited", merge=[10, 20]).labels[:]) == {10, 21}
    with pytest.raises(bigfkc.InputError, match="no known class has that number"):
        bigfkc.edit(result, tmp_path / "refused", drop=3)


@pytest.mark.parametrize(("codes", "n_known_groups", "k"), [([0, 2, 1], 2, 3), ([1, 2, 3], 3, 4)])
def test_a_gap_that_k_counts_is_filled_only_by_a_real_group(tmp_path, codes, n_known_groups, k):
    classes = np.array(codes)[Y]
    known = np.where((np.arange(600) < 120) & (n_known_groups > Y), classes, -1)
    result = bigfkc.cluster(X, tmp_path / "out", k, known_labels=known)
    assert_array_equal(result.labels[:], classes)
    assert result.report["n_clusters"] == k


def test_a_class_without_a_usable_row_lends_its_name_to_no_group(tmp_path):
    known = np.where((np.arange(600) < 60) & (KINDS != "elm"), KINDS, None)
    lost = np.argmax(KINDS == "oak")
    known[lost] = "elm"
    result = bigfkc.cluster(X, tmp_path / "out", known_labels=known, weights=1.0 * (np.arange(600) != lost))
    assert_array_equal(named(result), np.where(KINDS == "elm", None, KINDS))


def test_a_few_mislabelled_rows_do_not_name_a_group(tmp_path):
    known = np.where((np.arange(600) < 180) & (KINDS != "elm"), KINDS, None)
    known[np.flatnonzero(KINDS == "elm")[:2]] = "ash", "oak"
    result = bigfkc.cluster(X, tmp_path / "out", known_labels=known)
    assert np.mean(named(result) == np.where(KINDS == "elm", None, KINDS)) > 0.98


def draw_classes(tmp_path, shapes, crs="EPSG:32633"):
    """Return the pixels of each class, from (class, type, coordinates) in columns and rows of a scene."""
    affine = rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)
    profile = {"count": 1, "height": 20, "width": 20, "dtype": "float32"}
    with rasterio.open(tmp_path / "x.tif", "w", crs="EPSG:32633", transform=affine, **profile) as out:
        out.write(np.ones((1, 20, 20)))
    features = []
    for name, kind, pixels in shapes:
        geometry = {"type": kind, "coordinates": np.add(np.multiply(pixels, (10, -10)), (5e5, 5e6)).tolist()}
        geometry = warp.transform_geom("EPSG:32633", crs, geometry)
        features.append({"type": "Feature", "properties": {"cover": name}, "geometry": geometry})
    document = {"type": "FeatureCollection", "crs": {"properties": {"name": crs}}, "features": features}
    (file := tmp_path / "known.geojson").write_text(json.dumps(document))
    known = load_known_labels(file, None, None, Selection(), open_source(tmp_path / "x.tif"))
    rows, labels = next(known.iter_rows())
    return {
        name: {divmod(row, 20) for row in rows[labels == j].tolist()} for j, name in enumerate(known.names)
    }


def ring(left, top, side):
    return [[(left + a * side, top + b * side) for a, b in [(0, 0), (0, 1), (1, 1), (1, 0), (0, 0)]]]


@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:4326"])
def test_points_lines_and_small_or_enclosed_polygons_keep_their_classes(tmp_path, crs):
    shapes = [
        ("forest", "Polygon", ring(0, 0, 4)),
        ("pond", "Polygon", ring(1, 1, 1)),
        ("well", "Point", (3.5, 2.5)),
        ("tree", "MultiPoint", [(10.2, 5.9), (12.5, 5.5), (-3, 5)]),
        ("road", "LineString", [(16.2, 9.5), (30, 9.5)]),
        ("hut", "Polygon", ring(7.6, 15.6, 0.3)),
        ("abroad", "Polygon", ring(40, 40, 3)),
    ]
    assert draw_classes(tmp_path, shapes, crs) == {
        "forest": set(np.ndindex(4, 4)) - {(1, 1), (2, 3)},
        "pond": {(1, 1)},
        "well": {(2, 3)},
        "tree": {(5, 10), (5, 12)},
        "road": {(9, 16), (9, 17), (9, 18), (9, 19)},
        "hut": {(15, 7)},
    }


def test_classes_that_only_share_one_pixel_are_refused(tmp_path):
    shapes = [
        ("forest", "Polygon", ring(0, 0, 4)),
        ("hut", "Point", (9.2, 9.2)),
        ("well", "Point", (9.7, 9.7)),
    ]
    with pytest.raises(bigfkc.InputError, match=r"every pixel of hut.*well has another class"):
        draw_classes(tmp_path, shapes)
