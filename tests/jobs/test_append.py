"""A result follows its input as that grows."""

import shutil
import time

import deltalake
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import bigfkc
from bigfkc import DriftError, InputError, TemporaryError
from bigfkc.jobs import inventory
from bigfkc.storage.places.folder import Folder
from bigfkc.storage.results.store import INVENTORY
from tests.support import BIGFKC, blobs, command, report_of, running, snapshot, stored

FEATURES = ["x0", "x1", "x2", "x3"]


def grow(path, x):
    zarr.open_array(path, mode="r+").append(x)


def day_frame(day, rows=300, clusters=4):
    x, y = blobs(rows, clusters=clusters, seed=day)
    keys = [f"{day}-{row}" for row in range(rows)]
    return pd.DataFrame(x, columns=FEATURES).assign(key=keys, kind=[f"kind {kind}" for kind in y])


def write_day(folder, day, frame=None):
    (folder / f"day={day:02}").mkdir(parents=True, exist_ok=True)
    (day_frame(day) if frame is None else frame).to_parquet(folder / f"day={day:02}" / "part.parquet")


def assert_same_arrays(result, expected):
    for name in expected.arrays:
        np.testing.assert_array_equal(result.array(name)[...], expected.array(name)[...], name)


def forget_inventory(result):
    """Leave the result as an earlier release wrote it."""
    (result.store.location / f"progress/{INVENTORY}").remove()


@pytest.fixture
def without_cheap_checksums(monkeypatch):
    monkeypatch.setattr(inventory, "_MAX_CHEAP_BYTES", 0)


@pytest.mark.parametrize("options", [{}, {"top": 2}, {"top": 0}, {"algorithm": "kpcm"}, {"balanced": True}])
def test_appends_equal_one_prediction_of_all_the_rows(tmp_path, small_blocks, options):
    x = blobs(1500)[0]
    x[::97] = np.nan
    source = stored(tmp_path / "x", x[:530])
    result = bigfkc.cluster(source, tmp_path / "out", 4, **options)
    for first, stop in [(530, 531), (531, 600), (600, 1500)]:
        grow(source, x[first:stop])
        report = bigfkc.append(result).report
        assert (report["rows"], report["rows_added"]) == (stop, stop - first)
    result, expected = bigfkc.open_result(result), bigfkc.predict(result, source)
    assert_same_arrays(result, expected)
    for key in ("cluster_sizes", "rows_skipped", "typical_rows", "membership_histogram"):
        assert report[key] == expected.report[key]
    np.testing.assert_allclose(report["feature_means"], expected.report["feature_means"])

    before = snapshot(result.path)
    assert bigfkc.append(result, fail_on_drift=True).report["rows_added"] == 0
    assert snapshot(result.path) == before
    with pytest.raises(InputError, match="appended to since"):
        bigfkc.cluster(source, result.path, 4, **options)


def test_a_small_result_gets_larger_blocks_as_it_grows(tmp_path):
    x = blobs(50_000)[0]
    result = bigfkc.append(bigfkc.cluster(x[:300], tmp_path / "out", 4), input=x)
    assert result.labels.chunks == (50_000,)
    assert_same_arrays(result, bigfkc.predict(result, x))


def test_a_cube_gains_dates_with_their_coordinates(tmp_path):
    values = blobs(5 * 12 * 10)[0].reshape(5, 12, 10, 4)
    coordinates = {"time": pd.date_range("2030-01-01", periods=5), "y": np.arange(12.0), "x": np.arange(10.0)}
    cube = xr.Dataset({"bands": (("time", "y", "x", "band"), values)}, coordinates)
    cube.isel(time=slice(3)).to_zarr(
        tmp_path / "cube", consolidated=False, encoding={"bands": {"chunks": (1, 6, 10, 4)}}
    )
    result = bigfkc.cluster(tmp_path / "cube", tmp_path / "out", 4)
    cube.isel(time=slice(3, 5)).to_zarr(tmp_path / "cube", append_dim="time", consolidated=False)
    result = bigfkc.append(result)
    assert_same_arrays(result, bigfkc.predict(result, tmp_path / "cube"))
    assert (result.to_xarray().time == cube.time).all()


@pytest.mark.parametrize("suffix", ["npy", "csv", "parquet"])
@pytest.mark.parametrize("has_inventory", [True, False])
def test_a_single_file_may_be_saved_again_with_more_rows(tmp_path, suffix, has_inventory):
    frame, file = day_frame(0, 900)[FEATURES], tmp_path / f"rows.{suffix}"

    def save(rows):
        np.save(file, rows) if suffix == "npy" else getattr(rows, f"to_{suffix}")(file, index=False)

    save(frame[:600])
    result = bigfkc.cluster(file, tmp_path / "out", 4)
    if not has_inventory:
        forget_inventory(result)
    save(frame[::-1])
    with pytest.raises(InputError, match="changed"):
        bigfkc.append(result)
    save(frame)
    assert_same_arrays(bigfkc.append(result), bigfkc.predict(result, file))


@pytest.mark.parametrize("has_inventory", [True, False])
def test_a_late_partition_comes_last_in_every_command(tmp_path, has_inventory):
    folder = tmp_path / "events"
    for day in (2, 4):
        write_day(folder, day)
    result = bigfkc.cluster(folder, tmp_path / "out", 4, columns=FEATURES)
    if not has_inventory:
        forget_inventory(result)
    for day in (1, 3, 5):
        write_day(folder, day)
    write_day(folder, 6, day_frame(6)[:0])

    def exported(result, **options):
        bigfkc.export(result, tmp_path / "new" / "folder" / "labels.parquet", keep="key,kind,day", **options)
        return pd.read_parquet(tmp_path / "new" / "folder" / "labels.parquet")

    assert list(exported(result).day.unique()) == ["02", "04"]
    assert sum(cluster["size"] for cluster in bigfkc.describe(result, using="kind")["clusters"]) == 600
    result = bigfkc.append(result)
    moved = shutil.copytree(folder, tmp_path / "moved")
    for table in (exported(result), exported(result, input=moved)):
        assert list(table.day.unique()) == ["02", "04", "01", "03", "05"]
        assert table.groupby("kind").label.nunique().max() == 1
    refined = exported(bigfkc.cluster(folder, None, 2, columns=FEATURES, within=(result, 0)))
    assert refined[refined.label >= 0].kind.nunique() == 1

    write_day(moved, 7)
    assert bigfkc.append(result, input=moved).report["rows_added"] == 300
    shutil.rmtree(folder)
    assert bigfkc.append(result).report["input"] == str(moved)


def test_a_delta_table_gains_files(tmp_path):
    deltalake.write_deltalake(tmp_path / "lake", day_frame(0))
    result = bigfkc.cluster(tmp_path / "lake", tmp_path / "out", 4)
    for day in (1, 2):
        deltalake.write_deltalake(tmp_path / "lake", day_frame(day), mode="append")
        assert bigfkc.append(result).report["rows_added"] == 300
    bigfkc.export(result, tmp_path / "labels.csv", keep="kind")
    assert pd.read_csv(tmp_path / "labels.csv").groupby("kind").label.nunique().max() == 1
    deltalake.DeltaTable(tmp_path / "lake").delete("key = '1-5'")
    with pytest.raises(InputError, match="changed"):
        bigfkc.append(result)


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("change", ["touched", "value", "shorter", "gone"])
def test_a_changed_file_is_named_and_the_result_is_untouched(tmp_path, request, change, checksums):
    if not checksums:
        request.getfixturevalue("without_cheap_checksums")
    folder = tmp_path / "events"
    for day in (1, 2, 3):
        write_day(folder, day)
    result = bigfkc.cluster(folder, tmp_path / "out", 4, columns=FEATURES)
    before, frame = snapshot(result.path), day_frame(2)
    if change == "value":
        frame.loc[250, "x1"] += 30
    write_day(folder, 2, frame[1:] if change == "shorter" else frame)
    write_day(folder, 4)
    if change == "gone":
        shutil.rmtree(folder / "day=02")
    if change == "touched":
        assert bigfkc.append(result).report["rows_added"] == 300
        return
    with pytest.raises(InputError, match=r"changed.* day=02/part.parquet\."):
        bigfkc.append(result)
    assert snapshot(result.path) == before


def test_rows_that_cannot_be_verified_need_the_users_word(tmp_path, without_cheap_checksums):
    folder = tmp_path / "events"
    write_day(folder, 1)
    result = bigfkc.cluster(folder, tmp_path / "out", 4, columns=FEATURES)
    write_day(folder, 2)
    bigfkc.append(result, learn=True)
    write_day(folder, 1)
    with pytest.raises(InputError, match="--input"):
        bigfkc.append(result)
    assert bigfkc.append(result, input=folder).report["rows_added"] == 0
    assert bigfkc.append(result).report["rows_added"] == 0


def test_conditions_weights_batches_edits_and_names_are_kept(tmp_path):
    folder = tmp_path / "events"

    def write(day, lang=("de", "fr")):
        frame = day_frame(day, 600).assign(w=2.0, lang=np.resize(lang, 600))
        write_day(folder, day, frame.assign(x0=frame.x0 + day / 2))

    write(1), write(2)
    options = {"columns": FEATURES, "where": "lang=de", "weights": "w", "batch": "day"}
    fit = bigfkc.cluster(folder, tmp_path / "fit", 4, **options)
    result = bigfkc.edit(fit, tmp_path / "out", merge=[0, 1], drop=3, name={2: "oak"})
    write(3)
    assert not bigfkc.append(result).report["drift"]["drifted"]
    write(4, lang="fr")
    assert bigfkc.append(result, learn=True, fail_on_drift=True).report["rows_added"] == 600
    write(5)
    result = bigfkc.append(result, learn=True)

    report, labels = result.report, result.labels[:]
    assert (report["names"][2], report["freed"], report["rows_masked"]) == ("oak", [1, 3], 1800)
    assert set(labels) == {-1, 0, 2} and (labels[1::2] == -1).all() and (labels[1800:2400] == -1).all()
    assert report["rows_dropped"] == np.sum(labels < 0) - 1800
    assert list(report["batch_shares"]) == ["01", "02", "03", "05"]
    np.testing.assert_allclose(result.statistics.weights, 2 * result.statistics.sizes)
    bigfkc.write_report(result, tmp_path / "page.html")


@pytest.mark.parametrize("top", [None, 2, 6])
def test_drift_is_of_the_new_rows_and_a_new_cluster_is_zero_in_the_old(tmp_path, small_blocks, top):
    x = blobs(3000)[0]
    x[7] = np.nan
    source = stored(tmp_path / "x", x)
    result = bigfkc.cluster(source, tmp_path / "out", 4, top=top)
    prediction = bigfkc.predict(result, source, tmp_path / "prediction")
    later, kinds = blobs(600, clusters=5, seed=1)
    grow(source, later)
    with pytest.raises(DriftError) as drifted:
        bigfkc.append(result, learn=True, grow=True, fail_on_drift=True)
    result = drifted.value.result
    assert result.report["drift"]["novel_share"] == pytest.approx(np.mean(kinds == 4), abs=0.03)
    assert result.report["new_clusters"] == [4] and (result.labels[3000:][kinds == 4] == 4).all()

    width = prediction.memberships.shape[1]
    np.testing.assert_array_equal(result.memberships[:3000, :width], prediction.memberships[:])
    assert result.memberships.shape[1] == min(top or 5, 5) and np.isnan(result.memberships[7]).all()
    assert not np.nansum(result.memberships[:3000, width:])
    assert (result.tree.labels[result.leaves[8:]] == result.labels[8:]).all()

    assert bigfkc.export(prediction.path, tmp_path / "old.csv")["rows"] == 3000
    with pytest.raises(InputError, match="has changed since"):
        bigfkc.append(prediction.path)


def test_what_cannot_be_done_is_refused(tmp_path):
    x = blobs(400)[0]
    source = stored(tmp_path / "x", x)
    fit = bigfkc.cluster(source, tmp_path / "fit", 4)
    refusals = {
        "--within": (bigfkc.cluster(source, None, 2, within=(fit, 0)), {}),
        "is a prediction": (bigfkc.predict(fit, source), {"learn": True}),
        "without --learn": (bigfkc.cluster(source, None, 4, balanced=True), {"learn": True}),
        "Add --learn": (fit, {"grow": True}),
        "input=": (bigfkc.cluster(x, None, 4), {}),
        "shape": (fit, {"input": x[:300]}),
    }
    for cause, (result, options) in refusals.items():
        with pytest.raises(InputError, match=cause):
            bigfkc.append(result, **options)
    with fit.store.location.locked(), pytest.raises(TemporaryError, match="in use"):
        bigfkc.append(fit)


@pytest.mark.parametrize("scheduler", ["processes", "dask"])
def test_any_scheduler_gives_the_same_bits(tmp_path, small_blocks, request, scheduler):
    source = stored(tmp_path / "x", blobs(700)[0])
    result = bigfkc.cluster(source, tmp_path / "out", 4)
    copy = shutil.copytree(result.path, tmp_path / "copy")
    grow(source, blobs(900, clusters=5, seed=1)[0])
    scheduler = request.getfixturevalue("dask_client") if scheduler == "dask" else scheduler
    options = {"learn": True, "grow": True}
    assert_same_arrays(bigfkc.append(result, scheduler=scheduler, **options), bigfkc.append(copy, **options))


class Killed(BaseException):
    pass


def test_a_stop_after_any_write_shows_the_old_result_or_the_new(tmp_path, small_blocks, monkeypatch):
    source = stored(tmp_path / "x", blobs(500)[0])
    old = bigfkc.cluster(source, tmp_path / "old", 4)
    grow(source, blobs(300, clusters=5, seed=1)[0])
    options = {"learn": True, "grow": True, "workers": 1}
    put, writes = Folder.put, []

    def put_until_killed(place, key, content, **how):
        if len(writes) >= limit:
            raise Killed
        writes.append(key)
        put(place, key, content, **how)

    limit = np.inf
    monkeypatch.setattr(Folder, "put", put_until_killed)
    new = bigfkc.append(shutil.copytree(old.path, tmp_path / "new"), **options)
    n_writes, seen = len(writes), set()
    for stop in {*range(0, n_writes, n_writes // 7), n_writes - 1}:
        path = shutil.copytree(old.path, tmp_path / f"stopped at {stop}")
        writes, limit = [], stop
        with pytest.raises(Killed):
            bigfkc.append(path, **options)
        limit = np.inf
        stopped = bigfkc.open_result(path)
        seen.add(stopped.report["rows"])
        expected = new if stopped.report["rows"] == 800 else old
        assert_same_arrays(stopped, expected)
        assert stopped.model.n_clusters == expected.model.n_clusters
        assert len(stopped.to_dataframe()) == stopped.report["rows"]
        finished = bigfkc.append(path, **options)
        assert_same_arrays(finished, new)
        assert finished.report["drift"] == new.report["drift"]
        assert not (path / "work").exists()
    assert seen == {500, 800}


def test_a_month_of_nights_with_kills_and_missed_nights(tmp_path):
    folder = tmp_path / "events"
    write_day(folder, 1)
    result = bigfkc.cluster(folder, tmp_path / "out", 4, columns=FEATURES)
    seconds = None
    for day in [*range(2, 12), *range(13, 31), 12]:
        write_day(folder, day)
        if day in (5, 6, 20):
            continue
        if day == 2:
            began = time.monotonic()
            assert "300 added, which makes 600" in command("append", result.path, "--learn").stdout
            seconds = time.monotonic() - began
        if day % 7 == 0:
            before = bigfkc.open_result(result.path).labels[:]
            with running(*BIGFKC, "append", result.path, "--learn"):
                time.sleep(seconds * (0.45 + day / 60))
            assert (bigfkc.open_result(result.path).labels[: len(before)] == before).all()
        bigfkc.append(result.path, learn=day % 7 == 0)
    report = report_of("append", result.path)
    assert (report["rows"], report["rows_added"]) == (9000, 0)
    bigfkc.export(result.path, tmp_path / "labels.parquet", keep="key,kind")
    table = pd.read_parquet(tmp_path / "labels.parquet")
    assert table.key.is_unique and table.key.iloc[-1] == "12-299"
    assert table.groupby("kind").label.nunique().max() == 1
    assert report["cluster_sizes"] == np.bincount(table.label).tolist()


def rows_behind(result):
    return round(result.model.summary.weights.sum())


@pytest.mark.parametrize("kind", ["array", "memory", "released"])
def test_update_learns_only_the_rows_that_are_new(tmp_path, kind):
    x = np.r_[blobs(4000)[0], blobs(200, clusters=5, seed=1)[0]]
    source = x[:4000] if kind == "memory" else stored(tmp_path / "x", x[:4000], 300)
    fit = bigfkc.cluster(source, None, 4)
    if kind == "released":
        forget_inventory(fit)
    same = bigfkc.update(fit, source, decay=0.5, fail_on_drift=True)
    assert rows_behind(same) == 4000 and (same.memberships[:] == fit.memberships[:]).all()
    if kind == "memory":
        source = x
    else:
        grow(source, x[4000:])
    updated = bigfkc.update(fit, source, grow=True)
    assert (updated.report["rows"], rows_behind(updated)) == (4200, pytest.approx(4200, abs=25))
    assert updated.report["drift"]["novel_share"] > 0.1
    assert rows_behind(bigfkc.update(bigfkc.predict(updated, source), source)) == rows_behind(updated)


def test_update_takes_replaced_rows_and_other_conditions_as_new(tmp_path):
    source = stored(tmp_path / "x", blobs(1000)[0])
    fit = bigfkc.cluster(source, None, 4)
    zarr.open_array(source, mode="r+")[:] = blobs(1000, seed=1)[0]
    assert rows_behind(bigfkc.update(fit, source)) == 2000

    folder = tmp_path / "events"
    for day in (1, 2, 3):
        write_day(folder, day)
    result = bigfkc.cluster(folder, None, 4, columns=FEATURES, where="day=01")
    result = bigfkc.update(result, folder, where="day=02")
    assert rows_behind(result) == 600
    shutil.rmtree(folder / "day=01")
    write_day(folder, 0)
    assert rows_behind(bigfkc.update(result, folder)) == 1200
