import numpy as np
import pandas as pd
import pytest

from bigfkc import InputError
from bigfkc.algorithms.catalogue import CORES
from bigfkc.engine.run import Run
from bigfkc.options import Options
from bigfkc.storage.inputs import open_source
from tests.support import stored


def guidance(core=None, n_clusters=3, data=None, **given):
    core = CORES[core or ("ss-kfcm" if given.keys() & {"known_labels", "label_column"} else "ss-lsl")]()
    data, options = (
        np.zeros((10, 2)) if data is None else data,
        Options.parse({"n_clusters": n_clusters, **given}),
    )
    return Run.plan_clustering(data, open_source(data), options, core).guidance


def hints(**given):
    return guidance(**given).hints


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
        ({"known_labels": {1: 10, 2: 20, 3: 30, 4: 40}}, "4 classes"),
        ({"known_labels": {1: "Unknown"}}, "no hints"),
        ({"known_labels": dict(enumerate("abcd"))}, "4 classes"),
        ({"known_labels": {1: 0.5}}, "neither a name nor a whole number"),
        ({"known_labels": {1: -2}}, "label -2"),
        ({"known_labels": {1: 0}, "label_column": "kind"}, "one of the two"),
        ({"label_column": "kind"}, "Unknown --label-column column 'kind'"),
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


@pytest.mark.parametrize(
    "known",
    [
        {1: "oak", 4: " ash, red"},
        [None, "oak", "", np.nan, "ash, red", *[None] * 5],
        pd.Series([None, "oak", None, None, "ash, red", *[None] * 5], dtype="category"),
        pd.Series([None, "oak", None, None, "ash, red", *[None] * 5], dtype="string"),
        b'row,name\n1,oak\n4,"ash, red"\n5,\n',
        b',kind\n1,oak\n4,"ash, red"\n',
    ],
)
def test_names_are_numbered_in_sorted_order(known, tmp_path):
    if isinstance(known, bytes):
        (tmp_path / "known.csv").write_bytes(known)
    found = guidance(known_labels=tmp_path / "known.csv" if isinstance(known, bytes) else known)
    assert (found.known.names, found.hints.known_labels.tolist()) == (("ash, red", "oak"), [[1, 1], [4, 0]])


@pytest.mark.parametrize(
    "word", ["Unknown", "UNLABELLED", "unlabeled", "not_assigned", "na", "N/A", "<NA>", "?"]
)
def test_a_word_for_unknown_is_no_class(word):
    found = guidance(known_labels=["2", word, "0", *[word] * 7])
    assert (found.known.names, found.hints.known_labels.tolist()) == (None, [[0, 2], [2, 0]])
    assert found.choices[0].value == repr(word)


def test_names_that_only_resemble_such_words_are_classes():
    names = ("+", "-", "Na+", "Na-", "unknown virus")
    assert guidance(known_labels=dict(enumerate(names)), n_clusters=5).known.names == names


def test_whole_numbers_in_a_text_file_keep_their_values(tmp_path):
    (path := tmp_path / "x.csv").write_text("a,kind\n0.5,2.0\n1.5,NA\n2.5,\n3.5,0.0\n")
    found = guidance(data=path, label_column="Kind")
    assert (found.known.names, found.hints.known_labels.tolist()) == (None, [[0, 2], [3, 0]])


def test_a_core_is_shown_a_balanced_few_of_many_known_rows_whatever_the_chunks(tmp_path):
    y = np.repeat([0, 1, 2], [30_000, 20_000, 30]).astype("int8")
    x, options = np.zeros((len(y), 1), "float32"), {"known_labels": y, "sample_size": 100}
    shown = [hints(data=stored(tmp_path / str(n), x, n), **options).known_labels for n in (7000, 50_030)]
    assert np.array_equal(*shown) and np.array_equal(y[shown[0][:, 0]], shown[0][:, 1])
    assert np.bincount(shown[0][:, 1]).tolist() == [985, 985, 30]
    assert not np.array_equal(shown[0], hints(data=x, seed=1, **options).known_labels)
