"""The page, as a real browser shows it."""

import os
import shutil
from dataclasses import replace

import anndata
import numpy as np
import pandas as pd
import pytest
import rasterio
from playwright.sync_api import expect, sync_playwright

import bigfkc
from bigfkc.report import plane
from tests.descriptions.results import paired
from tests.support import blobs

HOSTILE = '</script><img src=x onerror="alert(1)">{{ 1 }}'
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := os.environ.get("BIGFKC_CHROMIUM") or shutil.which("chromium")):
        (pytest.fail if os.environ.get("BIGFKC_REQUIRE_BROWSER") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*OFFLINE, "--disable-gpu"])


@pytest.fixture
def opened(browser, tmp_path):
    """Writes a result's page and opens it. Any error, dialog or request fails the test."""
    page, faults = browser.new_page(viewport={"width": 1200, "height": 900}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: None if r.url.startswith(("data:", page_url)) else faults.append(r.url))
    page_url = (tmp_path / "report.html").as_uri()

    def open_page(result, **options):
        bigfkc.write_report(result, tmp_path / "report.html", **options)
        page.goto(page_url)
        return page

    yield open_page
    page.close()
    assert not faults


def data_of(page):
    return page.evaluate("JSON.parse(document.getElementById('data').textContent)")


def point_at(page, viewer, across, down):
    canvas = page.locator(f"#{viewer} canvas")
    canvas.evaluate("canvas => canvas.scrollIntoView({block: 'center'})")
    box = canvas.bounding_box()
    page.mouse.move(*(place := (box["x"] + across * box["width"], box["y"] + down * box["height"])))
    return place


def test_cards_come_first_and_the_map_answers_the_mouse(opened, tmp_path):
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
    reasons = [choice["reason"] for choice in result.report["choices"]]
    for expected in ["<b>out", "kernel weights", *reasons, *result.report["warnings"]]:
        assert expected in page.text_content("main")

    points = data_of(page)["points"]
    i = next(i for i, row in enumerate(points["rows"]) if y[row] == 0)
    place = point_at(page, "points", points["x"][i] / plane.SIDE, 1 - points["y"][i] / plane.SIDE)
    expect(page.locator("#tip")).to_contain_text(f"kind:\u00a0{HOSTILE}")
    picture = page.evaluate(snap := "document.querySelector('#points canvas').toDataURL()")
    page.mouse.wheel(0, -100)
    page.wait_for_function(
        "before => document.querySelector('#points canvas').toDataURL() != before", arg=picture
    )
    page.click("#points [data-zoom='0']")
    assert page.evaluate(snap) == picture
    page.mouse.click(*place)
    expect(page.locator("#chosen .dot")).to_have_text(str(result.labels[points["rows"][i]]))


def test_a_scene_has_a_legend_areas_spectra_and_a_certainty_map(opened, tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr("bigfkc.report.scene._PIXELS", 15)
    bands = blobs(1600, 3, 2, ordered=True)[0].T.reshape(3, 40, 40)
    bands[:, :10, :10] = np.nan
    grid = {"width": 40, "height": 40, "crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0)}
    with rasterio.open(tmp_path / "s.tif", "w", count=3, dtype="float32", **grid) as tif:
        tif.write(bands)
    page = opened(result := bigfkc.cluster(tmp_path / "s.tif", tmp_path / "out", 2, kernel="linear"))
    assert page.locator(".legend td:nth-child(2)").all_inner_texts() == ["8 ha", "7 ha"]
    assert page.locator("svg polygon").count() == page.locator("svg polyline").count() == 2
    page.wait_for_function("() => document.querySelector('#certainty canvas').style.aspectRatio")
    for viewer, down in (("labels", 0.3), ("certainty", 0.9)):
        point_at(page, viewer, 0.5, down)
        assert page.text_content("#tip").startswith(f"{result.labels[int(40 * down), 20]}: ")
    point_at(page, "labels", 0.15, 0.1)
    expect(page.locator("#tip")).to_be_hidden()
    page.click(".legend tr")
    assert page.locator("svg g.faded").count() == 1


def test_the_switch_and_the_tree_set_the_level_of_the_whole_page(opened, tmp_path):
    page = opened(paired(tmp_path)[1], using="shop", level=2)
    assert page.locator(".cards .card:visible").count() == 2
    page.click("nav [data-switch='3']")
    assert page.locator(".cards .card:visible").count() == 3
    leaf, pair = (page.locator(f".tree [data-in='{level}']", has_text="shop4") for level in (6, 3))
    inner, outer = leaf.bounding_box(), pair.bounding_box()
    assert outer["y"] <= inner["y"] < inner["y"] + inner["height"] <= outer["y"] + outer["height"]
    leaf.click()
    assert page.locator(".cards .card:visible").count() == 6
    assert page.inner_text("#chosen h3 span") == "shop = shop4"


def test_drift_and_new_clusters_come_before_the_cards(opened, tmp_path):
    result = bigfkc.cluster(blobs(90, 2, 2)[0], tmp_path / "out", 2, kernel="linear")
    shares = {"shares_before": [1.0], "shares_now": [0.6, 0.4]}
    drift = {"drifted": True, "outlier_share": 0.25, "features": [HOSTILE], **shares}
    report = result.header["report"] | {"drift": drift, "new_clusters": [1]}
    page = opened(replace(result, header=result.header | {"report": report}))
    text = page.inner_text("main")
    assert max(map(text.index, ["has drifted", "25%", HOSTILE, "0%\t40%"])) < text.index("What was found")
    assert page.locator(".cards .card:has(mark) .dot").all_inner_texts() == ["1"]


def test_the_map_is_the_users_own_if_there_is_one(opened, tmp_path, rng):
    cells = anndata.AnnData(blobs(100)[0], obsm={"X_umap": (umap := rng.random((100, 2)))})
    page = opened(bigfkc.cluster(cells, tmp_path / "out", 4, kernel="linear"), input=cells)
    points = data_of(page)["points"]
    assert np.corrcoef(points["x"], umap[points["rows"], 0])[0, 1] > 0.9999


@pytest.mark.parametrize(("k", "kind"), [(2, "plane"), (3, "components"), (16, "layout"), (16, "embedding")])
def test_the_map_parts_the_clusters_and_an_outlier_does_not_squeeze_them(k, kind):
    x, y = blobs(200, k, k)
    x[0] = 1e9
    places, chosen = plane._plane(
        x, np.eye(k)[y], y, lambda _: np.c_[y % 4, y // 4] if kind == "layout" else None
    )
    xy = np.transpose([plane._framed(axis) for axis in places.T])
    assert chosen == kind
    nearest = np.linalg.norm(xy[1:, None] - xy[1:], axis=-1).argsort()[:, 1]
    assert np.mean(y[1:][nearest] == y[1:]) > 0.98
    assert np.ptp(xy[1:], axis=0).min() > 0.6 and xy.min() >= 0 and xy.max() <= 1


@pytest.mark.parametrize(("shape", "k", "top"), [((60,), 1, None), ((60, 2), 25, 0), ((2, 5, 6, 3), 3, 1)])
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
        page.fill("#search", "no such word")
        assert page.locator(".cards .card:visible").count() == 0


def test_only_an_html_file_is_overwritten(tmp_path):
    result = bigfkc.cluster(blobs(50)[0], tmp_path / "out", 2, kernel="linear")
    with pytest.raises(bigfkc.InputError, match=r"\.html"):
        bigfkc.write_report(result, tmp_path / "data.csv")
