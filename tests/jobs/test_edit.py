"""Merging, splitting, dropping and naming, and all that comes after."""

import datetime

import anndata
import numpy as np
import pandas as pd
import pytest
import rasterio.shutil
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import bigfkc
from bigfkc import InputError
from bigfkc.cli.job_file import JobFile
from bigfkc.cli.main import commands
from tests.engine.models import LeafyCore, groups_of_pairs
from tests.support import blobs, snapshot, stored

pytestmark = pytest.mark.usefixtures("small_blocks")

QUICK = {"kernel": "linear", "m": 2, "params": {"starts": 1}}
X, Y = groups_of_pairs(600)
NAME = '=1+1 <b>, "sir"'


def assert_same_arrays(a, b):
    assert a.arrays == b.arrays
    for name in a.arrays:
        assert_allclose(a.array(name)[:], b.array(name)[:], atol=1e-6, err_msg=name)


@pytest.fixture
def first(tmp_path):
    """Four clusters, two of them of two leaves each."""
    x = np.where(np.arange(600)[:, None] == 7, np.nan, X)
    return bigfkc.cluster(x, tmp_path / "first", 4, algorithm=LeafyCore()), x


def roles(result):
    """Two clusters of one leaf, and two of two."""
    return np.argsort(np.bincount(result.model.model.tree.labels), kind="stable").tolist()


@pytest.mark.usefixtures("all_rows_are_new")
def test_edits_follow_the_old_labels_and_hold_in_predict_and_update(tmp_path, first):
    (result, x), before = first, snapshot(first[0].path)
    (a, b, split, dropped), old, u = roles(result), result.labels[:], result.memberships[:]
    edits = {"merge": [a, b], "split": split, "drop": dropped, "name": {b: NAME}}
    edited = bigfkc.edit(result, tmp_path / "edited", **edits)
    new, v, report = edited.labels[:], edited.memberships[:], edited.report
    assert snapshot(result.path) == before
    assert set(new[np.isin(old, [a, b])]) == {a} and set(new[np.isin(old, [dropped, -1])]) == {-1}
    assert sorted(len(set(Y[new == part])) for part in (4, 5)) == [1, 1]
    kept = new >= 0
    assert_allclose(v[kept, a], ((u[:, a] + u[:, b]) / (1 - u[:, dropped]))[kept], atol=1e-5)
    assert_allclose(v[kept].sum(axis=1), 1, atol=1e-5)
    assert np.isnan(v[~kept]).all() and np.array_equal(v[kept].argmax(axis=1), new[kept])
    assert (report["rows_skipped"], report["rows_dropped"]) == (1, (old == dropped).sum())
    assert report["cluster_sizes"] == np.bincount(new[kept], minlength=6).tolist()
    assert (report["freed"], report["names"][a]) == (sorted([b, split, dropped]), NAME)
    assert_allclose(report["feature_means"][a], x[new == a].mean(axis=0), rtol=1e-6)
    assert len(set(zip(edited.cut(3)[:], new, strict=True))) == 4  # the clusters are still a cut
    assert bigfkc.edit(result, tmp_path / "edited", **edits).report["blocks_labelled"] == 0
    with pytest.raises(InputError, match="another --drop"):
        bigfkc.edit(result, tmp_path / "edited", **edits | {"drop": None})

    predicted = bigfkc.predict(edited, x, tmp_path / "predicted")
    assert_same_arrays(predicted, edited)
    updated = bigfkc.update(edited, x, tmp_path / "updated", algorithm=LeafyCore())
    assert_array_equal(updated.labels[:], new)
    for later in (predicted.report, updated.report):
        assert (later["names"], later["rows_dropped"]) == (report["names"], report["rows_dropped"])
        assert not later["drift"]["drifted"] and later["rows_skipped"] == 1
    junk = bigfkc.predict(edited, x[old == dropped], tmp_path / "junk")
    assert not junk.report["drift"]["drifted"] and np.isnan(edited.model.memberships(x[old == dropped])).all()


@pytest.mark.usefixtures("all_rows_are_new")
def test_an_edited_result_is_edited_again_and_a_split_undoes_a_merge(tmp_path, first):
    result, x = first
    a, _, b, dropped = roles(result)
    merged = bigfkc.edit(result, tmp_path / "merged", merge=f"{a},{b}", drop=dropped, name=[f"{a}=x"])
    again = bigfkc.edit(merged, tmp_path / "again", split=min(a, b))
    old, new = result.labels[:], again.labels[:]
    assert sorted(tuple(set(new[old == cluster])) for cluster in (a, b)) == [(4,), (5,)]
    assert again.report["names"] == [None] * 4 + ["x (1)", "x (2)"]
    assert again.report["rows_dropped"] == merged.report["rows_dropped"] > 0
    assert_same_arrays(bigfkc.predict(again, x, tmp_path / "predicted"), again)
    assert_array_equal(bigfkc.update(again, x, tmp_path / "updated", algorithm=LeafyCore()).labels[:], new)
    with pytest.raises(InputError, match="an earlier edit"):
        bigfkc.edit(again, tmp_path / "out", drop=dropped)


@pytest.mark.parametrize("top", [None, 2, 0])
def test_a_merge_takes_no_row_from_another_cluster(tmp_path, rng, top):
    result = bigfkc.cluster(rng.random((400, 2)), tmp_path / "first", 5, top=top, **QUICK)
    edited = bigfkc.edit(result, tmp_path / "edited", merge=[[1, 2], [2, 3]])
    assert_array_equal(edited.labels[:], np.array([0, 1, 1, 1, 4])[result.labels[:]])
    if top is None:
        assert_array_equal(edited.memberships[:].argmax(axis=1), edited.labels[:])
        assert_allclose(edited.memberships[:].sum(axis=1), 1, atol=1e-5)


def test_a_new_group_gets_a_number_that_no_edit_has_used(tmp_path):
    x, y = blobs(900, 4, 4)
    result = bigfkc.cluster(x[y < 3], tmp_path / "first", 3, **QUICK)
    edited = bigfkc.edit(result, tmp_path / "edited", merge=[1, 2], name={0: "first"})
    grown = bigfkc.update(edited, x, tmp_path / "grown", grow=True)
    assert (grown.report["new_clusters"], grown.report["names"]) == ([3], ["first", None, None, None])
    assert_array_equal(grown.labels[:][y < 3], edited.labels[:])
    assert "0 (first) went" in bigfkc.predict(edited, x[y == 0], tmp_path / "one").report["warnings"][0]


def test_bad_edits_are_refused_before_anything_is_written(tmp_path, first):
    leaf, *_ = roles(first[0])
    refused = {
        "nothing to edit": {},
        "cluster 99": {"merge": "0,99"},
        "two clusters or more": {"merge": "1,1"},
        "--merge and --drop": {"merge": "0,1", "drop": 1},
        "--split and --name": {"split": 1, "name": "1=a"},
        "both 'a' and 'b'": {"merge": "0,1", "name": {0: "a", 1: "b"}},
        "would be named": {"name": {0: "a", 1: "a"}},
        "3=water": {"name": "water"},
        "every cluster": {"drop": "0,1,2,3"},
        "has only 1": {"split": f"{leaf}:2"},
        "--split cannot be": {"split": "0:1"},
    }
    for naming, edits in refused.items():
        with pytest.raises(InputError, match=naming):
            bigfkc.edit(first[0], tmp_path / "out", **edits)
    assert not (tmp_path / "out").exists()


def test_an_edit_never_replaces_its_result_or_that_ones_input(tmp_path):
    result = bigfkc.cluster(source := stored(tmp_path / "x.zarr", X), tmp_path / "first", 3, **QUICK)
    for output in (result.path, source / "edited"):
        with pytest.raises(InputError, match="overlaps"):
            bigfkc.edit(result, output, drop=0, overwrite=True)
    with pytest.raises(InputError, match="needs a cluster tree"):
        bigfkc.edit(result, tmp_path / "out", split=0)


def test_names_stay_text_in_a_table_a_legend_and_the_terminal(tmp_path):
    bands = {name: (("y", "x"), plane) for name, plane in zip("ab", X.T.reshape(2, 20, 30), strict=True)}
    grid = xr.Dataset(bands, {"y": np.arange(20.0), "x": np.arange(30.0)})
    result, out = bigfkc.cluster(grid, tmp_path / "first", 3, **QUICK), str(tmp_path / "edited")
    done = CliRunner().invoke(
        commands, ["edit", result.path, out, "--name", f"1={NAME}\x1b[2J", "--drop", "2"]
    )
    assert done.exit_code == 0 and NAME in done.output and "\x1b" not in done.output
    edited, labels = bigfkc.open_result(out), result.labels[:].ravel()
    xr.testing.assert_equal(edited.to_xarray().coords.to_dataset(), result.to_xarray().coords.to_dataset())
    bigfkc.export(edited, tmp_path / "rows.csv", layers="name")
    written = pd.read_csv(tmp_path / "rows.csv", dtype=str).fillna("").name
    assert_array_equal(written, np.array(["0", f"'{NAME}\x1b[2J", ""])[labels])
    bigfkc.export(edited, tmp_path / "map.tif", layers="label")
    rasterio.shutil.copy(tmp_path / "map.tif", tmp_path / "as-gdal-reads-it.vrt", driver="VRT")
    assert "<Category>=1+1 &lt;b&gt;" in (tmp_path / "as-gdal-reads-it.vrt").read_text()
    bigfkc.export(result, tmp_path / "map.tif", layers="label")
    assert not (tmp_path / "map.tif.aux.xml").exists()


def test_a_job_file_edits_and_annotate_uses_the_names(tmp_path):
    cells = anndata.AnnData(X)
    labels = bigfkc.cluster(cells, tmp_path / "first", 3, **QUICK).labels[:]
    keys = 'command = "edit"\nresult = "first"\noutput = "edited"\nmerge = [[1, 2]]\n[name]\n2 = "T cells"'
    (tmp_path / "job.toml").write_text(keys)
    job = JobFile.read(tmp_path / "job.toml", datetime.date(2030, 1, 31))
    bigfkc.edit(**job.steps[0].arguments).annotate(cells)
    assert list(cells.obs.bigfkc.cat.categories) == ["0", "T cells"]
    assert_array_equal(cells.obs.bigfkc == "T cells", labels > 0)


def test_any_number_of_edits_can_follow_one_another(tmp_path, rng):
    x = rng.normal(size=(300, 2))
    result = bigfkc.cluster(x, tmp_path / "0", 40, kernel="linear", params={"starts": 1})
    first = result.labels[:]
    for turn in range(1, 39):
        result = bigfkc.edit(result, tmp_path / str(turn), merge=[0, turn])
    assert np.array_equal(result.labels[:], np.where(first < 39, 0, 39))
    assert np.array_equal(bigfkc.predict(result, x, tmp_path / "again").labels[:], result.labels[:])
