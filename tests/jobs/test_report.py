from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import bigfkc
from tests.support import blobs

HOSTILE = '<script>alert("$x^$")</script>{{ 1 }}'


class Page(HTMLParser):
    def __init__(self, result, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        bigfkc.write_report(result, path)
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_whole_self_contained_and_escaped(tmp_path):
    table = pd.DataFrame(blobs(400)[0], columns=[HOSTILE, "b", "c", "d"])
    table.iloc[0, 1] = np.nan
    result = bigfkc.cluster(table, tmp_path / "<b>out", "3:5", algorithm="rfcmk")
    page = Page(result, tmp_path / "report.html")
    assert "script" not in page.tags
    assert len(page.links) == 5
    assert all(link.startswith("data:image/png") for link in page.links)
    reasons = [choice["reason"] for choice in result.report["choices"]]
    for expected in [HOSTILE, "<b>out", "kernel weights", *reasons, *result.report["warnings"]]:
        assert expected in page.text


@pytest.mark.parametrize(("shape", "k", "top"), [((60,), 1, None), ((60, 2), 25, 0), ((2, 5, 6, 3), 3, 1)])
def test_odd_results_get_a_page_too(tmp_path, rng, shape, k, top):
    x = rng.random(shape)
    first = bigfkc.cluster(x, tmp_path / "first", k, top=top, kernel="linear")
    page = Page(bigfkc.update(first, x, tmp_path / "second"), tmp_path / "report.html")
    assert "Moved" in page.text
    assert ("Labels on the grid" in page.text) == (len(shape) > 2)


def test_only_an_html_file_is_overwritten(tmp_path):
    result = bigfkc.cluster(blobs(50)[0], tmp_path / "out", 2, kernel="linear")
    with pytest.raises(bigfkc.InputError, match=r"\.html"):
        bigfkc.write_report(result, tmp_path / "data.csv")
