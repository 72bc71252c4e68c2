"""`predict` and `update` judge new rows against the fitted ones."""

import itertools
import json
from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import bigfkc
from bigfkc.storage.results.row_arrays import RowArrays
from tests.support import blobs, command, same_result, stored

QUICK = {"kernel": "linear", "m": 1.5}


def table(rows, seed):
    x, y = blobs(rows, seed=seed)
    return pd.DataFrame(x, columns=list("abcd")), y


def customers(rows, seed):
    rng, (frame, y) = np.random.default_rng(seed + 100), table(rows, seed)
    return frame.assign(
        plan=np.where(rng.random(rows) < 0.3, "paid", "free"), c=frame.c.mask(y + frame.a < -2)
    )


@pytest.fixture(scope="module", params=[{}, QUICK], ids=["graph", "linear"])
def fitted(request, tmp_path_factory):
    return bigfkc.cluster(table(4000, 0)[0], tmp_path_factory.mktemp("fitted"), 4, **request.param)


@pytest.mark.parametrize("rows", [1, 7, 40, 300, 30_000])
def test_more_of_the_same_is_no_drift(fitted, tmp_path, rows):
    report = bigfkc.predict(fitted, table(rows, rows)[0], tmp_path).report
    assert (report["drift"]["drifted"], report["drift"]["features"], report["warnings"]) == (False, [], [])
    assert_allclose(report["drift"]["shares_now"], np.array(report["cluster_sizes"]) / rows)
    assert_allclose(report["drift"]["shares_before"], np.array(fitted.report["cluster_sizes"]) / 4000)


def readings(seed):
    """Three states of a machine in turn, under noise that wanders slowly."""
    noise = lfilter([0.3], [1, -0.95], np.random.default_rng(seed).normal(size=(3200, 6)), axis=0)[200:]
    return 12 * np.eye(3, 6)[np.arange(3000) // 250 % 3] + noise


def test_rows_that_follow_one_another_drift_only_when_they_change(tmp_path):
    fitted, shifted, stranger = bigfkc.cluster(readings(0), tmp_path / "fit", 3), readings(2), readings(3)
    shifted[:, 4] += 2
    stranger[1000:1060, 5] += 12
    same, shifted, stranger = (
        bigfkc.predict(fitted, rows, tmp_path / str(i)).report["drift"]
        for i, rows in enumerate([readings(1), shifted, stranger])
    )
    assert same["reasons"] == []
    assert shifted["features"] == ["feature 4"]
    assert stranger["novel_share"] == pytest.approx(0.02, abs=0.005)


def test_wide_rows_are_outliers_only_if_they_lie_farther_out(tmp_path, rng):
    old, same, noisy = rng.random((3, 500, 128))
    noisy[:40] += rng.normal(0, 0.4, (40, 128))
    fitted = bigfkc.cluster(old, tmp_path / "fit")
    assert bigfkc.predict(fitted, same, tmp_path / "same").report["drift"]["reasons"] == []
    assert "outliers" in bigfkc.predict(fitted, noisy, tmp_path / "noisy").report["drift"]["reasons"][0]


def test_a_trifle_in_a_huge_batch_is_no_drift(fitted, tmp_path):
    frame, y = table(200_000, 1)
    frame = frame.assign(a=frame.a + 0.05)[(y > 0) | (frame.index % 20 > 0)]
    result = bigfkc.predict(fitted, frame, tmp_path)
    assert not result.report["drift"]["drifted"]
    assert result.report["drift"]["outlier_share"] == pytest.approx((result.outlier_scores[:] > 0.99).mean())


@pytest.mark.parametrize("job", [bigfkc.predict, bigfkc.update])
def test_other_units_are_put_down_to_their_column(fitted, tmp_path, job, caplog):
    frame = table(500, 1)[0]
    drift = job(fitted, frame.assign(c=60 * frame.c), tmp_path).report["drift"]
    assert (drift["drifted"], drift["features"]) == (True, ["c"])
    assert drift["outlier_share"] > 0.5
    assert "The data has drifted" in caplog.text


def test_a_lost_cluster_is_drift(fitted, tmp_path):
    frame, y = table(500, 1)
    drift = bigfkc.predict(fitted, frame[y != 2], tmp_path).report["drift"]
    assert drift["drifted"]
    assert drift["fading"] == [fitted.model.memberships(frame[y == 2]).mean(axis=0).argmax()]


def test_the_silhouette_is_that_of_the_new_rows(fitted, tmp_path):
    frame = table(500, 1)[0] + 4 * np.random.default_rng(0).standard_normal((500, 4))
    blurred = bigfkc.predict(fitted, frame, tmp_path).report["indices"]
    assert blurred["fuzzy_silhouette"] < fitted.report["indices"]["fuzzy_silhouette"] - 0.3
    before = fitted.report["indices"]["xie_beni"]
    assert blurred["xie_beni"] is None if fitted.report["levels"] else blurred["xie_beni"] > 2 * before


def test_a_mixed_table_drifts_in_its_own_names(tmp_path):
    first = bigfkc.cluster(customers(3000, 0), tmp_path / "0", 4, all_columns=True, missing="impute", **QUICK)
    day = customers(1000, 1)
    days = {
        "same": (day, []),
        "shares": (day.assign(plan="paid"), ["plan"]),
        "level": (day.assign(plan=day.plan.mask(day.index % 3 == 0, "trial")), ["plan"]),
        "blanks": (day.assign(b=day.b.mask(day.index % 3 == 0)), ["b"]),
    }
    for name, (frame, features) in days.items():
        drift = bigfkc.predict(first, frame, tmp_path / name).report["drift"]
        assert (drift["drifted"], drift["features"][:1]) == (bool(features), features), name


def test_rows_that_go_missing_are_drift(fitted, tmp_path):
    frame = table(1000, 1)[0]
    drift = bigfkc.predict(fitted, frame.assign(a=frame.a.mask(frame.index % 4 == 0)), tmp_path).report[
        "drift"
    ]
    assert drift["reasons"] == ["25.0% of the rows were skipped, against 0.0% before"]


def test_pixels_outside_a_mask_are_not_judged(tmp_path):
    rasterio = pytest.importorskip("rasterio")

    def written(name, bands):
        place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 0, 0, -10, 600)}
        shape = {"count": len(bands), "height": 60, "width": 60, "dtype": bands.dtype}
        with rasterio.open(tmp_path / name, "w", **shape, **place) as file:
            file.write(bands)
        return tmp_path / name

    before, cloudy = (blobs(3600, seed=seed)[0].T.reshape(4, 60, 60) for seed in (0, 1))
    cloudy[:, :40] += 50
    first = bigfkc.cluster(written("before.tif", before), tmp_path / "0", 4, **QUICK)
    scene, clear = written("cloudy.tif", cloudy), written("clear.tif", (cloudy[:1] < 30).astype("uint8"))
    assert bigfkc.predict(first, scene, tmp_path / "all").report["drift"]["outlier_share"] > 0.6
    assert bigfkc.predict(first, scene, tmp_path / "masked", mask=clear).report["drift"]["reasons"] == []


def test_fail_on_drift_writes_the_result_and_its_metrics_and_exits_3(fitted, tmp_path):
    frame = table(500, 1)[0]
    frame.assign(c=60 * frame.c).to_csv(tmp_path / "day.csv", index=False)
    arguments = ["predict", fitted.path, tmp_path / "day.csv", tmp_path / "out", "--fail-on-drift", "--json"]
    for labelled in (1, 0):  # a rerun finds the result whole, and fails alike
        done = command(*arguments, "--metrics-file", tmp_path / "m.prom")
        assert (done.returncode, json.loads(done.stdout)["blocks_labelled"]) == (3, labelled)
    series = (tmp_path / "m.prom").read_text().splitlines()
    values = {line.split("{")[0]: line.split()[-1] for line in series}
    assert (values["bigfkc_exit_status"], values["bigfkc_drifted"]) == ("3.0", "1.0")
    assert any(line.startswith('bigfkc_changed_feature_rank{feature="c"') for line in series)
    assert bigfkc.predict(fitted, frame, tmp_path / "calm", fail_on_drift=True).report["warnings"] == []


@pytest.mark.parametrize(
    "job", [bigfkc.predict, partial(bigfkc.update, grow=True)], ids=["predict", "update"]
)
def test_drift_is_the_same_on_dask_and_after_a_resume(fitted, tmp_path, small_blocks, dask_client, job):
    x = blobs(1000, clusters=5, seed=1)[0]
    source = stored(tmp_path / "x", x)
    alone = job(fitted, source, tmp_path / "alone", workers=1)
    with (
        mock.patch.object(RowArrays, "write", autospec=True, side_effect=dying_after(2, RowArrays.write)),
        pytest.raises(KeyboardInterrupt),
    ):
        job(fitted, source, tmp_path / "resumed", workers=1)
    resumed = job(fitted, source, tmp_path / "resumed")
    assert alone.report["drift"]["drifted"] and resumed.report["blocks_reused"] == 2
    for other in (resumed, job(fitted, source, tmp_path / "dask", scheduler=dask_client)):
        assert same_result(alone, other) and other.report["drift"] == alone.report["drift"]


def dying_after(count, function):
    calls = itertools.count()

    def call(*arguments):
        if next(calls) >= count:
            raise KeyboardInterrupt
        return function(*arguments)

    return call
