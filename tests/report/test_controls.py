"""What the page does for a mouse, a finger and a keyboard."""

import re
import shlex

import numpy as np
import pytest
import rasterio
from click.testing import CliRunner
from playwright.sync_api import expect

import bigfkc
from bigfkc.cli.main import commands
from bigfkc.engine import plan
from bigfkc.report.points import SIDE
from tests.descriptions.results import PairsCore, paired, with_report
from tests.report.pages import HOSTILE, card, data_of, picture, place_of_row, place_on


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    """A page of three clusters of texts, which also has the levels 2 and 6."""
    folder = tmp_path_factory.mktemp("it's topics")
    result = with_report(paired(folder)[1], structure="weak", stability=[0.91, None, 0.42])
    bigfkc.write_report(result, folder / "page.html", using="text")
    return folder / "page.html"


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """Stripes of the first five leaves. The second lies between two clusters, and a corner is blank."""
    folder = tmp_path_factory.mktemp("scene")
    bands = np.random.default_rng(0).normal(size=(3, 40, 40)).astype("float32")
    bands[0] += np.repeat([0, 50, 100, 110, 300], 8)[:, None]
    bands[:, :5, :10] = np.nan
    grid = {"width": 40, "height": 40, "crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0)}
    with rasterio.open(folder / "s.tif", "w", count=3, dtype="float32", **grid) as tif:
        tif.write(bands)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_BLOCK_ROWS", 200)
        patch.setattr("bigfkc.report.scene._MAX_SIDE_PIXELS", 15)
        result = bigfkc.cluster(folder / "s.tif", folder / "out", 3, algorithm=PairsCore(), scale="none")
        bigfkc.write_report(result, folder / "page.html")
    return folder / "page.html"


def shown_clusters(page):
    return page.locator(".cards .card:visible .dot").all_inner_texts()


def test_the_verdict_opens_the_page_and_figures_follow_the_level(visit, topics):
    page = visit(topics)
    assert page.inner_text("h1 + p").startswith("1 of 3 clusters is firm, and holds 33% of the rows.")
    assert "stability 0.91" in card(page, 0).inner_text() and "stability" not in card(page, 1).inner_text()
    seen = {}
    for level in (3, 2, 6):
        page.click(f"nav [data-switch='{level}']")
        assert page.inner_text("h1") == f"{level} clusters in t.parquet"
        assert len(shown_clusters(page)) == level
        assert ("stability 0.42" in page.inner_text("main")) == (level < 6)
        page.mouse.move(*place_of_row(page, 1))  # it lies between the two clusters that level 2 joins
        memberships = re.findall(r"membership (\d+)%", page.inner_text("#tip"))
        seen[level] = (
            page.inner_text("#summary")[:5],
            memberships,
            page.locator("#histogram svg:visible").count(),
        )
    assert seen == {3: ("99.7%", ["51"], 1), 2: ("100% ", ["98"], 1), 6: ("This ", [], 0)}


def test_the_address_keeps_the_level_and_the_cluster(visit, topics):
    page = visit(topics, "#level=9&cluster=x")
    leaf, pair = (page.locator(f".tree [data-in='{n}'][data-cluster='{c}']") for n, c in ((6, 4), (3, 2)))
    inner, outer = leaf.bounding_box(), pair.bounding_box()
    assert outer["y"] <= inner["y"] < inner["y"] + inner["height"] <= outer["y"] + outer["height"]
    leaf.click()
    page.click("nav a[href='#fit']")
    assert page.url.endswith("#level=6&cluster=4")
    page.reload()
    assert (len(shown_clusters(page)), page.inner_text("#chosen .dot")) == (6, "4")


def test_search_matches_each_word_in_the_datas_own_text(visit, topics):
    page = visit(topics, "#level=6")
    for sought, clusters in {
        "card LOST": "0",
        "male": "4",
        "lost": "04",
        "用卡": "5",
        "typical": "",
        "(": "",
    }.items():
        page.fill("#search", sought)
        assert sorted(shown_clusters(page)) == list(clusters)
        assert page.inner_text("#matches").startswith(f"{len(clusters)} of 6" if clusters else "No cluster")
        assert set(page.locator(".cards .match").all_text_contents()) == set(
            sought.lower().split() if clusters else ()
        )


def test_the_map_lets_the_page_scroll_and_shows_what_is_asked_for(visit, topics):
    page = visit(topics)
    page.mouse.move(*place_on(page, "points", 0.04, 0.1))
    whole, scrolled = picture(page), page.evaluate("scrollY")
    page.mouse.wheel(0, -100)
    page.wait_for_function("before => scrollY < before", arg=scrolled)
    assert picture(page) == whole
    page.mouse.move(*place_on(page, "points", 0.04, 0.1))
    page.keyboard.down("Control")
    for _ in range(6):
        page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.wait_for_function("() => views[0].zoom > 4")
    card(page, 2).get_by_text("Show on the map").click()
    expect(page.locator("#points canvas")).to_be_in_viewport()
    green = """() => {
        const canvas = document.querySelector('#points canvas');
        const { data } = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
        return data.filter((red, i) => i % 4 == 0 && data[i + 1] > red + 80 && data[i + 3] > 200).length;
    }"""
    assert page.evaluate(green) > 1000


def test_a_name_on_the_map_opens_its_own_cluster(visit, topics):
    page = visit(topics, "#level=6")
    corner = place_on(page, "points", 0, 0)
    names = page.evaluate("""() => {
        const context = document.querySelector('#points canvas').getContext('2d'), drawn = [];
        context.fillText = (text, x, y) => drawn.push([text, x + context.measureText(text).width / 2, y]);
        show({});
        return drawn;
    }""")
    assert len(names) > 3
    for text, x, y in names:
        page.mouse.click(corner[0] + x, corner[1] + y)
        assert page.inner_text("#chosen .dot") == text.split()[0]
        page.keyboard.press("Escape")


def test_a_finger_taps_pinches_and_moves_the_map(visit, topics):
    page = visit(topics, phone=True)
    points = data_of(page)["points"]
    page.touchscreen.tap(*place_of_row(page, lowest := points["rows"][np.argmin(points["y"])]))
    assert f"row {lowest} " in page.locator("#tip:visible").inner_text()
    tip = page.locator("#tip").bounding_box()
    assert 0 <= tip["x"] <= 390 - tip["width"]
    session, (x, y) = page.context.new_cdp_session(page), place_on(page, "points", 0.5, 0.5)

    def swipe(*steps):
        for place, fingers in enumerate([*steps, []]):
            kind = "touchEnd" if not fingers else "touchMove" if place else "touchStart"
            points = [{"x": x + dx, "y": y + dy, "id": i} for i, (dx, dy) in enumerate(fingers)]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    scrolled = page.evaluate("scrollY")
    swipe(*([(0, -gap), (0, gap)] for gap in (30, 60, 90)))
    page.wait_for_function("() => Math.abs(views[0].zoom - 3) < 0.1")
    swipe(*([(0, down)] for down in (0, 40, 80)))
    page.wait_for_function("() => views[0].y < 0.45")
    assert page.evaluate("scrollY") == scrolled
    # On a busy machine the browser takes a tap so soon after a swipe for the end of its fling.
    page.locator("#points [data-zoom='0']").dispatch_event("click")
    page.wait_for_function("() => !document.querySelector('#points canvas.zoomed')")
    for _ in range(20):  # it also learns only some frames later that touches may scroll again
        swipe(*([(0, down)] for down in (0, 20, 40, 60, 80)))
        page.wait_for_timeout(200)
        if page.evaluate("scrollY") < scrolled:
            break
    assert page.evaluate("scrollY") < scrolled


def test_the_keyboard_works_the_legend_the_map_and_the_tree(visit, scene):
    page = visit(scene)

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.url.partition("#")[2]

    page.focus("#certainty [data-zoom='0']")
    assert press("Tab", "ArrowDown", "Enter") == "level=3&cluster=0"
    assert page.locator("svg:visible g.faded").count() == 2
    assert press("Tab", "n") == "level=3&cluster=2"
    pictures = {(press(key), picture(page)) for key in ("0", "+", "ArrowLeft")}
    assert len(pictures) == 3
    page.focus("#chosen [data-act='drop']")
    assert press("Tab", "ArrowRight", "ArrowDown", "Enter") == "level=3&cluster=0"
    expect(page.locator("#labels canvas")).to_be_focused()


def test_a_scene_has_areas_spectra_and_each_levels_certainty(visit, scene):
    page = visit(scene)
    assert page.locator(".legend:visible td:nth-child(2)").all_inner_texts() == ["6.4 ha", "5.9 ha", "3.2 ha"]
    assert page.locator("svg:visible polygon").count() == 3
    assert "band 1" in card(page, 2).locator("h3").inner_text()
    assert page.inner_text("#skipped + section tr") == "band 1, band 2, band 3\t50 rows\t"
    page.wait_for_function("() => document.querySelector('#certainty canvas').style.aspectRatio")
    said = {}
    for level in (3, 2, 6):
        page.click(f"nav [data-switch='{level}']")
        page.mouse.move(*place_on(page, "certainty", 0.5, 0.3))
        said[level] = list(map(int, re.findall(r"about (\d+)%", page.inner_text("#tip"))))
    assert said[3][0] < 70 and said[2][0] > 95 and not said[6]
    page.mouse.move(*place_on(page, "labels", 0.1, 0.05))
    expect(page.locator("#tip")).to_be_hidden()


def test_a_phone_has_no_small_print_and_nothing_too_wide(visit, scene):
    page = visit(scene, phone=True)
    heights = page.locator(".chart:visible span:visible").evaluate_all("all => all.map(a => a.offsetHeight)")
    assert min(heights) >= 12 and page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_cards_build_an_edit_command_in_which_a_name_stays_text(visit, topics):
    page, name = visit(topics), f"it's $(x) `y` \\ {HOSTILE}"
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    card(page, 2).get_by_text("Rename").click()
    page.keyboard.insert_text(name)
    card(page, 2).get_by_text("Merge").click()
    page.select_option("select", "0")
    card(page, 1).get_by_text("Drop").click()
    assert card(page, 0).locator(".pending").inner_text() == f"To be merged with 2 and named “{name}”."
    page.click("#copy")
    expect(page.locator("#copied")).to_have_text("Copied.")
    result = data_of(page)["result"]
    start = ["bigfkc", "edit", result, shlex.split(page.inner_text("#command"))[3]]
    copied = page.evaluate("navigator.clipboard.readText()")
    assert shlex.split(copied) == [*start, "--merge", "0,2", "--drop", "1", "--name", f"0={name}"]
    card(page, 2).get_by_role("button", name="Drop").click()
    assert pending_flags(page) == "--drop 1 --drop 2"
    page.click("#undo")
    expect(page.locator("#edits")).to_be_hidden()

    assert CliRunner().invoke(commands, shlex.split(copied)[1:]).exit_code == 0
    bigfkc.write_report(start[-1], edited := topics.with_name("edited.html"))
    page = visit(edited)
    assert page.inner_text("h1") == "1 cluster in t.parquet" and "100 are in clusters" in page.inner_text(
        "header"
    )
    assert page.locator(".cards .card:visible h3 .own").all_inner_texts() == [name]


def test_very_many_clusters_are_shown_at_coarser_levels(opened, tmp_path):
    x = np.random.default_rng(0).random((9000, 2))
    page = opened(bigfkc.cluster(x, tmp_path / "r", 4200, top=0), input=x)
    assert page.inner_text("h1").startswith("100 clusters")
    page.click("nav [data-switch='10']")
    assert page.inner_text("h1").startswith("10 clusters")
    assert not page.query_selector("[data-act=merge]")


def pending_flags(page):
    return " ".join(shlex.split(page.inner_text("#command"))[4:]) if page.is_visible("#edits") else ""


def merge(page, cluster, partner):
    card(page, cluster).get_by_role("button", name="Merge").click()
    page.select_option("select", str(partner))


def test_merges_add_up_and_outlast_a_drop_a_reload_and_going_back(visit, topics):
    page = visit(topics)
    merge(page, 0, 1)
    merge(page, 0, 2)
    card(page, 0).get_by_role("button", name="Drop").click()
    assert pending_flags(page) == "--merge 1,2 --drop 0"
    page.reload()
    page.goto(f"{topics.as_uri()}?elsewhere")
    page.go_back()
    card(page, 0).get_by_role("button", name="Keep").click()
    assert pending_flags(page) == "--merge 0,1,2"
    merge(page, 0, "none")
    assert pending_flags(page) == "--merge 1,2"


def test_escape_takes_an_edit_back(visit, topics):
    page = visit(topics)
    for name, key in (("kept", "Enter"), ("lost", "Escape")):
        card(page, 0).get_by_text("Rename").click()
        page.fill(".field", name)
        page.keyboard.press(key)
    merge(page, 0, 1)
    page.keyboard.press("Escape")
    assert pending_flags(page) == "--name 0=kept"


def test_each_copied_command_runs_and_leaves_the_earlier_output(visit, topics):
    page, outputs = visit(topics), set()
    for cluster in (0, 1):
        card(page, cluster).get_by_role("button", name="Drop").click()
        words = shlex.split(page.inner_text("#command"))
        assert [CliRunner().invoke(commands, words[1:]).exit_code for _ in range(2)] == [0, 0]
        outputs.add(words[3])
    assert sorted(bigfkc.open_result(output).report["freed"] for output in outputs) == [[0], [0, 1]]


def test_search_takes_plurals_alternatives_and_numbers(visit, topics):
    page = visit(topics, "#level=6")
    for sought, clusters in {
        "lost cards": "0",
        "rates": "23",
        "lost/stolen": "014",
        "cluster 5": "5",
        "/": "",
    }.items():
        page.fill("#search", sought)
        assert sorted(shown_clusters(page)) == list(clusters)
    page.fill("#search", "3")
    assert shown_clusters(page)[0] == "3"


def test_a_tapped_points_card_is_on_a_phones_screen(visit, topics):
    page = visit(topics, phone=True)
    page.locator("#points canvas").evaluate("canvas => canvas.scrollIntoView({block: 'end'})")
    page.evaluate("scrollBy(0, -130)")
    points, box = data_of(page)["points"], page.locator("#points canvas").bounding_box()
    page.touchscreen.tap(
        box["x"] + box["width"] * points["x"][0] / SIDE,
        box["y"] + box["height"] * (1 - points["y"][0] / SIDE),
    )
    expect(page.locator("#chosen.picked h3")).to_be_in_viewport(ratio=1)


def test_the_tab_key_in_the_top_bar_does_not_scroll(visit, topics):
    page = visit(topics)
    page.evaluate("scrollTo(0, 700), document.querySelector('nav a').focus({preventScroll: true})")
    for _ in range(4):
        page.keyboard.press("Tab")
    assert page.evaluate("[scrollY, Boolean(document.activeElement.closest('nav'))]") == [700, True]


def test_a_badges_number_stands_out_from_its_colour(visit, topics):
    def luminance(colour):
        parts = np.array(re.findall(r"\d+", colour)[:3], float) / 255
        return np.where(parts <= 0.04045, parts / 12.92, ((parts + 0.055) / 1.055) ** 2.4) @ [
            0.2126,
            0.7152,
            0.0722,
        ]

    script = (
        "dots => dots.map(dot => getComputedStyle(dot)).map(style => [style.color, style.backgroundColor])"
    )
    for pair in visit(topics).locator(".dot").evaluate_all(script):
        dark, light = sorted(map(luminance, pair))
        assert (light + 0.05) / (dark + 0.05) >= 4.5
