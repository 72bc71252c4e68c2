"""The page, as a real browser shows it."""

import anndata
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import bigfkc
from bigfkc.delivery.plane import lay_out_points
from bigfkc.report.points import _scale_to_frame
from tests.descriptions.results import with_report
from tests.report.pages import HOSTILE, data_of, place_of_row
from tests.support import blobs


def test_cards_come_first_and_the_datas_text_stays_text(opened, tmp_path):
    x, y = blobs(400, 3, 3)
    table = pd.DataFrame(x, columns=[HOSTILE, "b", "c"]).assign(kind=np.array([HOSTILE, "p", "q"])[y])
    table.loc[:4, "b"], table.loc[4, "c"] = np.nan, np.nan
    result = bigfkc.cluster(table, tmp_path / "<b>out", "3:4", algorithm="rfcmk")
    page = opened(result, using=["kind", HOSTILE], input=table)
    assert page.locator("h2").all_inner_texts() == [
        "What was found",
        "Map",
        "Skipped rows",
        "How the fit went",
    ]
    assert page.locator(".cards .card h3", has_text=HOSTILE).count() >= 1
    assert page.locator("#skipped + section tr").all_inner_texts() == ["b\t5 rows\t", "c\t1 row\t"]
    page.click("header a")
    expect(page.locator("#skipped")).to_be_in_viewport()
    reasons = [choice["reason"] for choice in result.report["choices"]]
    for expected in ["<b>out", "kernel weights", *reasons, *result.report["warnings"]]:
        assert expected in page.text_content("main")

    page.mouse.move(*place_of_row(page, row := next(r for r in range(5, 400) if y[r] == 0)))
    expect(page.locator("#tip")).to_contain_text(f"kind:\u00a0{HOSTILE}")
    page.mouse.click(*place_of_row(page, row))
    expect(page.locator("#chosen .dot")).to_have_text(str(result.labels[row]))


def test_drift_and_new_clusters_come_before_the_cards(opened, tmp_path):
    result = bigfkc.cluster(blobs(90, 2, 2)[0], tmp_path / "out", 2, kernel="linear")
    shares = {"shares_before": [1.0], "shares_now": [0.6, 0.4], "reasons": ["a share has moved"]}
    drift = {"drifted": True, "outlier_share": 0.25, "features": [HOSTILE], **shares}
    page = opened(with_report(result, drift=drift, new_clusters=[1], names=[None, HOSTILE], indices={}))
    changes = page.inner_text("#changes")
    for said in ["has drifted", "A share has moved.", "25%", f"New clusters: 1 {HOSTILE}", "0%\t40%"]:
        assert said in changes
    assert page.locator("#changes ~ .cards .card:has(mark) .dot").all_inner_texts() == ["1"]
    assert "Validity" not in page.inner_text("main")


def test_the_map_is_the_users_own_if_there_is_one(opened, tmp_path, rng):
    cells = anndata.AnnData(blobs(100)[0], obsm={"X_umap": (umap := rng.random((100, 2)))})
    page = opened(bigfkc.cluster(cells, tmp_path / "out", 4, kernel="linear"), input=cells)
    points = data_of(page)["points"]
    assert np.corrcoef(points["x"], umap[points["rows"], 0])[0, 1] > 0.9999


@pytest.mark.parametrize(("k", "kind"), [(2, "plane"), (3, "components"), (16, "layout"), (16, "embedding")])
def test_the_map_parts_the_clusters_and_an_outlier_does_not_squeeze_them(k, kind):
    x, y = blobs(200, k, k)
    x[0] = 1e9

    def lay_out_as_model(points):
        return np.c_[y % 4, y // 4] if kind == "layout" else None

    plane = lay_out_points(x, np.eye(k)[y], model_layout=lay_out_as_model)
    xy = np.transpose([_scale_to_frame(axis) for axis in plane.place(x).T])
    assert plane.kind == kind
    nearest = np.linalg.norm(xy[1:, None] - xy[1:], axis=-1).argsort()[:, 1]
    assert np.mean(y[1:][nearest] == y[1:]) > 0.98
    assert np.ptp(xy[1:], axis=0).min() > 0.6 and xy.min() >= 0 and xy.max() <= 1


@pytest.mark.parametrize(("shape", "k", "top"), [((60,), 1, None), ((60, 2), 25, 0), ((2, 5, 6, 3), 3, 1)])
@pytest.mark.usefixtures("all_rows_are_new")
def test_odd_results_get_a_page_too(opened, tmp_path, rng, shape, k, top):
    x = rng.random(shape)
    first = bigfkc.cluster(x, tmp_path / "first", k, top=top, kernel="linear")
    page = opened(bigfkc.update(first, x, tmp_path / "second"))
    assert "Moved" in page.text_content("#changes")
    assert page.locator("#labels").count() == (len(shape) > 2)
    assert page.locator(".cards .card:visible").count() == min(k, 12)
    if k > 12:
        page.click("#more")
        assert page.locator(".cards .card:visible").count() == k


def test_only_an_html_file_is_overwritten(tmp_path):
    result = bigfkc.cluster(blobs(50)[0], tmp_path / "out", 2, kernel="linear")
    with pytest.raises(bigfkc.InputError, match=r"\.html"):
        bigfkc.write_report(result, tmp_path / "data.csv")
