"""`bigfkc sample`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import bigfkc
from bigfkc import InputError
from tests.engine.models import LeafyCore, groups_of_pairs
from tests.support import blobs

pytestmark = pytest.mark.usefixtures("small_blocks")


def drawn(result, n, folder, **options):
    written = bigfkc.sample(result, folder / "sample.parquet", n, **options)
    frame = pd.read_parquet(written["file"])
    assert len(frame) == written["rows"] and frame.row.is_unique
    return frame


def test_a_sample_is_balanced_and_begins_with_a_central_row_of_each_leaf(tmp_path):
    x, y = groups_of_pairs(1500)
    rare = (y < 4) | (np.arange(1500) < 30)
    x, y = x[rare], y[rare]
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "text": [f"row {row}" for row in range(len(x))]})
    frame.to_parquet(tmp_path / "x.parquet")
    result = bigfkc.cluster(tmp_path / "x.parquet", tmp_path / "out", 3, algorithm=LeafyCore(), scale="none")
    few = drawn(result, 6, tmp_path, keep="text")
    assert sorted(y[few.row]) == list(range(6)) and few.text.tolist() == frame.text[few.row].tolist()
    assert (result.outlier_scores[:][few.row[y[few.row] < 4]] < 0.15).all()
    many, n_rare = drawn(result, 100 + (y >= 4).sum(), tmp_path), (y >= 4).sum()
    assert np.bincount(y[many.row] // 2).tolist() == [50, 50, n_rare]
    assert_array_equal(many.label, result.labels[:][many.row])
    assert many.equals(drawn(result, len(many), tmp_path))
    assert not many.equals(drawn(result, len(many), tmp_path, seed=1))
    assert drawn(result, 12, tmp_path, level=6).label_6.value_counts().tolist() == [2] * 6


def test_a_sample_has_only_rows_that_are_in_a_cluster(tmp_path, rng):
    x = rng.random((10, 30, 2))
    x[3] = np.nan
    result = bigfkc.cluster(x, tmp_path / "out", 3, kernel="linear", top=0)
    assert sorted(drawn(result, 1000, tmp_path).row) == [*range(90), *range(120, 300)]
    for naming, (file, n) in {"-n": ("x.csv", None), "is a table": ("x.tif", 5)}.items():
        with pytest.raises(InputError, match=naming):
            bigfkc.sample(result, tmp_path / file, n)


def test_copies_of_a_row_are_drawn_only_when_a_cluster_has_no_others(tmp_path):
    origin = np.repeat(np.arange(400), np.where(np.arange(400) % 20, 1, 100))
    result = bigfkc.cluster(blobs(400)[0][origin], None, 4)
    assert [len(set(origin[rows])) for rows in result.report["typical_rows"]] == [5] * 4
    for n, n_distinct in ((200, 200), (1000, 400)):
        assert bigfkc.sample(result, tmp_path / "rows.csv", n)["rows"] == n
        assert len(set(origin[pd.read_csv(tmp_path / "rows.csv").row])) >= 0.98 * n_distinct
