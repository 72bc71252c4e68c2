"""Known labels from columns and polygons, through a whole run."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
import rasterio
from numpy.testing import assert_array_equal

import bigfkc
from bigfkc.engine import hints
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
