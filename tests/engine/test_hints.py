import numpy as np
import pytest

from bigfkc import InputError
from bigfkc.algorithms.catalogue import CORES
from bigfkc.engine.hints import TAKERS, hints_for
from bigfkc.options import Options


def hints(core=None, n_clusters=3, **given):
    core = core or ("ss-kfcm" if "known_labels" in given else "ss-lsl")
    return hints_for(Options.parse({"n_clusters": n_clusters, **given}), CORES[core](), 10)


@pytest.mark.parametrize(
    "content",
    [
        b"1,2\n3,4",
        b"\xef\xbb\xbffirst row;second row\r\n1;2\r\n\r\n3;4\r\n;\r\n",
        b"# pairs\n1.0e+00 2.0e+00\n 3   4\n",
        b'"a","b"\n"1", "2"\n4,3\n3,4,\n',
        b",a,b\n0,1,2\n1,3,4\n",
        b"\ta\tb\n0\t1\t2\n1\t3\t4\n",
        "a\tb\n1\t2\n3\t4\n".encode("utf-16"),
    ],
)
def test_files_are_read_as_people_save_them(content, tmp_path):
    (path := tmp_path / "pairs.csv").write_bytes(content)
    assert hints(should_link=path).should_link.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("content", "naming"),
    [
        ("1,2\n3,x\n", "line 2"),
        ("1,2,3\n", "line 1"),
        ("7\n", "line 1"),
        ("a,b\n", "no hints"),
        (None, "read"),
    ],
)
def test_bad_files_are_refused(content, naming, tmp_path):
    if content:
        (tmp_path / "pairs.csv").write_text(content)
    with pytest.raises(InputError, match=naming):
        hints(should_link=str(tmp_path / "pairs.csv"))


@pytest.mark.parametrize("known", [{1: 2, 4: 0}, [(4, 0), (1, 2)], [-1, 2, -1, np.nan, 0, *[-1] * 5]])
def test_known_labels_take_three_forms(known):
    assert hints(known_labels=known).known_labels.tolist() == [[1, 2], [4, 0]]


@pytest.mark.parametrize(
    ("given", "naming"),
    [
        ({"should_link": [[1, 10]]}, "row 10, which is out of range"),
        ({"should_not_link": [[-1, 2]]}, "row -1"),
        ({"should_link": [[1, 2.5]]}, "whole number"),
        ({"should_link": [1, 2, 3]}, "shape"),
        ({"known_labels": {1: 3}}, "label 3"),
        ({"known_labels": [[1, 0], [1, 2]]}, "contradict.*row 1"),
        ({"should_link": [[1, 2], [2, 3]], "should_not_link": [[3, 1]]}, "contradict.*rows 1 and 3"),
        ({"should_not_link": [[4, 4]]}, "one row"),
        ({"should_not_link": [[1, 2], [2, 3], [1, 3]], "n_clusters": 2}, "too few clusters"),
        ({"should_not_link": [[1, 2]], "n_clusters": 1}, "too few clusters"),
        ({"should_link": [[1, 2]], "core": "kfcm"}, "kfcm algorithm ignores --should-link.*ss-lsl"),
        ({"known_labels": {1: 0}, "core": "ss-lsl"}, "ss-kfcm"),
    ],
)
def test_impossible_hints_are_refused(given, naming):
    with pytest.raises(InputError, match=naming):
        hints(**given)


def test_an_even_cycle_fits_two_clusters():
    assert len(hints(n_clusters=2, should_not_link=[[1, 2], [2, 3], [3, 4], [4, 1]]).rows) == 4


def test_errors_name_the_cores_that_take_each_hint():
    for kind, names in TAKERS.items():
        assert set(names) == {name for name, core in CORES.items() if kind in core().accepted_hints}
