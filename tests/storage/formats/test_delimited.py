import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bigfkc.errors import InputError
from tests.storage.formats.reading import opened, read_all, values_of

PLAIN = "name,mass,depth\nZoë,1200.5,3\nAnn,-2.25,4100\nBo,7.5,5\n"
VALUES = [[1200.5, 3], [-2.25, 4100], [7.5, 5]]
SPELLINGS = {
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "mixed line ends": PLAIN.replace("\n", "\r", 1).replace("3\n", "3\r\n"),
    "title": "Field notes\n\n" + PLAIN,
    "padded title": "Field notes,,\n,,\n" + PLAIN,
    "separator line": "sep=;\n" + PLAIN.replace(",", ";"),
    "decimal comma": PLAIN.replace(",", ";").replace(".", ",").replace("4100", "4.100"),
    "thousands": PLAIN.replace("1200.5", '"1,200.5"').replace("4100", '"4,100"'),
    "spaces": PLAIN.replace(",", " , "),
    "blank and empty rows": PLAIN.replace("Ann", "\n   \nAnn") + ",,\n,,\n",
    "trailing separator": PLAIN.replace("\n", ",\n"),
    "line break in a cell": PLAIN.replace("Ann", '"Ann,\n""Lee"""'),
    "comments": "# made by a probe\n# on a Monday\n" + PLAIN,
    "single spaces": PLAIN.replace(",", " "),
    "a comment with as many commas": "# Monday, 9 am, dry\n" + PLAIN,
    "escaped quotes": PLAIN.replace("Ann", r'"A \"big\", Ann"'),
    "apostrophes": PLAIN.replace("Ann", "'t Hart").replace("Bo", "Jones'"),
}


@pytest.fixture
def text(tmp_path):
    def write(content, encoding="utf-8"):
        (path := tmp_path / "it's [a] table*.csv").write_bytes(content.encode(encoding))
        return path

    return write


@pytest.mark.parametrize("name", SPELLINGS)
def test_ordinary_spellings_give_the_same_table(text, name):
    source = opened(text(SPELLINGS[name]))
    assert source.layout.feature_names == ("mass", "depth")
    assert_array_equal(read_all(source), VALUES)


def test_text_in_a_windows_code_page_does_not_disturb_the_numbers(text):
    assert_array_equal(values_of(text("Zoë's notes\n" + PLAIN, "cp1252")), VALUES)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1.5,2\n3,4\n", [[1.5, 2], [3, 4]]),
        ("\ufeff1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("NA,2\n3,4\n", [[np.nan, 2], [3, 4]]),
        ("a,1,2\nb,3,4\n", [[1, 2], [3, 4]]),
        ("0,1\n1.5,2.5\n3.5,4.5\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("0,1,2\n1.5,2,3\n", [[1.5, 2, 3]]),
        ("# a,b\n1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("site,2020,2021\na,1.5,2.5\nb,3.5,4.5\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("a\n1\n2\n", [[1], [2]]),
        ("a,a\n1,2\n", [[1, 2]]),
        ("130 170 220\n220 130 170\n", [[130, 170, 220], [220, 130, 170]]),
        ("mass\n1 300\n22\n", [[1300], [22]]),
    ],
)
def test_a_header_is_told_from_data(text, content, expected):
    assert_array_equal(values_of(text(content)), expected)


def test_each_spelling_of_missing_is_missing(text):
    marks = ["", "NA", "n/a", "NaN", "Null", " na "]
    values = values_of(text("a,b\n" + "".join(f"{mark},1\n" for mark in marks) + "2,3\n"))
    assert_array_equal(values[:, 0], [np.nan] * 6 + [2])


@pytest.mark.parametrize("row", [1, 150_000])
def test_a_stray_word_is_named_with_its_row(text, row):
    lines = ["1.5,2.5\n"] * 150_000
    lines[row - 1] = "1.5,lost\n"
    with pytest.raises(InputError, match=f"Row {row:,} of the column 'b' .* holds 'lost'"):
        opened(text("a,b\n" + "".join(lines)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,b\n", "no rows"),
        ("a,b\nx,y\n", "no numeric column"),
        ("a;b\n1,234;2\n5,678;3\n", "decimals or thousands"),
        (PLAIN + "Total,1205.75,4108\n", "totals"),
        ("a,b\n" + "1,2\n" * 3000 + "3\n", "Row 3,001 .* has 1 cells"),
        ("130 170 220\n 20 130 170\n", "spaces"),
        ("mass\n1,5\n2,25\n", "cells"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "cells"),
        ("a,b\n1,2\n3,4\n5,6,7\n8,9,1\n2,3,4\n", "cells"),
    ],
    ids=lambda value: value[:20],
)
def test_a_doubtful_file_is_refused_with_the_cause(text, content, cause):
    with pytest.raises(InputError, match=cause):
        opened(text(content))


def test_a_row_id_and_a_column_of_prices_are_left_out_by_name(text):
    layout = opened(text("id,price,a\n1,$3.50,7\n2,$4,2\n3,$5,7\n")).layout
    assert layout.feature_names == ("a",)
    assert "id (a row id)" in layout.notes[0]
    assert "'price' is left out" in layout.warnings[0]
