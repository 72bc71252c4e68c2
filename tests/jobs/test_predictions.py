"""A prediction refers to its fit, and holds none of its rows."""

import shutil

import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_array_equal

import bigfkc
from bigfkc import InputError
from bigfkc.storage.results.checkpoints import unpack
from bigfkc.storage.results.row_arrays import MARKERS
from tests.support import blobs, stored


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return bigfkc.cluster(blobs(400)[0], tmp_path_factory.mktemp("fit") / "fit", 4).path


@pytest.fixture
def fit(tmp_path, first):
    return bigfkc.open_result(shutil.copytree(first, tmp_path / "fit"))


@pytest.mark.filterwarnings("ignore:Object at")
def test_neither_a_prediction_nor_its_edit_holds_a_fitted_row(tmp_path, fit):
    new = bigfkc.predict(fit, stored(tmp_path / "x", blobs(40, seed=1)[0]), tmp_path / "new")
    edited = bigfkc.edit(new, tmp_path / "edited", merge=[0, 1], name={2: "oak"})
    again = bigfkc.predict(edited, tmp_path / "x", tmp_path / "again")
    assert_array_equal(again.labels[:], edited.labels[:])
    assert bigfkc.predict(edited, tmp_path / "x", again.path).report["blocks_labelled"] == 0
    assert (again.model.freed, again.header["fit"]["path"]) == ([1], fit.path)
    assert 3 in again.report["levels"]
    for result in (new, edited, again):
        members = dict(zarr.open_group(result.path, mode="r").members(max_depth=None))
        floats = {
            name.split("/")[0] for name, a in members.items() if getattr(a, "dtype", None) in ("f4", "f8")
        }
        assert floats == {"memberships", "outlier_scores", "statistics"}


@pytest.mark.parametrize("top", [2, 0])
def test_a_prediction_is_read_without_its_fit(tmp_path, fit, top):
    named, x = bigfkc.edit(fit, tmp_path / "named", name={2: "oak"}), blobs(40, seed=1)[0]
    new = bigfkc.predict(named, stored(tmp_path / "x", x), tmp_path / "new", top=top)
    cut, names = new.cut(2)[:], [cluster["name"] for cluster in bigfkc.describe(new)["clusters"]]
    shutil.rmtree(named.path)
    alone = bigfkc.open_result(new.path)
    assert_array_equal(alone.cut(2)[:], cut)
    assert [cluster["name"] for cluster in bigfkc.describe(alone)["clusters"]] == names
    assert bigfkc.export(alone, tmp_path / "out.csv", level=2, layers="name")["rows"] == 40
    for _with_input in (True, False):
        bigfkc.write_report(alone, tmp_path / "page.html")
        assert "oak" in (tmp_path / "page.html").read_text()
        shutil.rmtree(tmp_path / "x", ignore_errors=True)
    with pytest.raises(InputError, match="named has gone"):
        bigfkc.update(alone, x, tmp_path / "next")


def test_a_prediction_keeps_no_row_of_its_own_input_and_is_still_reused(tmp_path, fit):
    source = stored(tmp_path / "x", blobs(400, seed=1)[0])
    new = bigfkc.predict(fit, source, tmp_path / "new")
    markers = [unpack(path.read_bytes()) for path in (tmp_path / "new" / MARKERS / "blocks").iterdir()]
    assert [record.sample for _, _, record in markers] == [None]
    again = bigfkc.predict(fit, source, new.path)
    assert (again.report["blocks_labelled"], again.report["drift"]) == (0, new.report["drift"])


def test_the_page_of_a_prediction_without_its_input_shows_no_category_of_the_fit(tmp_path):
    x, classes = blobs(400)
    fitted = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "ward": np.where(classes, "general", "isolation")})
    fit = bigfkc.cluster(fitted, tmp_path / "fit", 4, columns="a,b,ward:category")
    new = bigfkc.predict(fit, fitted[classes > 0], tmp_path / "new")
    for result, shows in ((fit, True), (new, False)):
        bigfkc.write_report(bigfkc.open_result(result.path), page := tmp_path / "page.html")
        assert ("isolation" in page.read_text()) is shows


def test_a_fit_that_was_replaced_is_not_used(tmp_path, fit):
    x = blobs(40, seed=1)[0]
    new = bigfkc.predict(fit, x, tmp_path / "new")
    with pytest.raises(InputError, match="overlaps"):
        bigfkc.predict(new, x, fit.path, overwrite=True)
    bigfkc.cluster(x, fit.path, 4, kernel="linear", overwrite=True)
    with pytest.raises(InputError, match="has changed"):
        bigfkc.predict(new.path, x, tmp_path / "next")


def test_a_file_that_is_replaced_keeps_its_permissions(tmp_path):
    result = bigfkc.cluster(np.arange(32.0).reshape(4, 4, 2), tmp_path / "out", 2, kernel="linear")
    for name, write in {
        "a.csv": bigfkc.export,
        "a.tif": bigfkc.export,
        "a.html": bigfkc.write_report,
    }.items():
        (tmp_path / name).touch(0o440)
        write(result, tmp_path / name)
        assert (tmp_path / name).stat().st_mode & 0o777 == 0o440
