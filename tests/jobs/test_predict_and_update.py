import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bigfkc
from bigfkc import InputError
from tests.support import blobs, snapshot


@pytest.mark.parametrize("options", [{}, {"method": "spRFCMK"}, {"kernel": "cosine", "scale": "standard"}])
def test_predict_repeats_a_run(tmp_path, options):
    x = blobs(600)[0]
    first = bigfkc.cluster(x, tmp_path / "first", 4, **options)
    again = bigfkc.predict(tmp_path / "first", x[100:], tmp_path / "again")
    assert_array_equal(again.memberships[:], first.memberships[100:])


def test_predict_matches_columns_by_name(tmp_path):
    table = pd.DataFrame(blobs(500)[0], columns=list("abcd"))
    table.to_csv(tmp_path / "old.csv", index=False)
    first = bigfkc.cluster(tmp_path / "old.csv", tmp_path / "first", 4)
    table.assign(extra=1.0)[["extra", *"dcba"]].to_parquet(tmp_path / "new.parquet")
    for name, data in {"shuffled": tmp_path / "new.parquet", "bare": table.to_numpy()}.items():
        assert_array_equal(bigfkc.predict(first, data, tmp_path / name).labels[:], first.labels[:])
    with pytest.raises(InputError, match="'d'"):
        bigfkc.predict(first, table.rename(columns={"d": "e"}), tmp_path / "renamed")
    with pytest.raises(InputError, match="fitted on 4 features"):
        bigfkc.predict(first, table.to_numpy()[:, :3], tmp_path / "narrow")
    with pytest.raises(InputError, match="overlaps"):
        bigfkc.predict(first, table, first.path, overwrite=True)


def test_a_day_of_nothing_but_missing_rows_is_all_skipped(tmp_path):
    first = bigfkc.cluster(blobs(300)[0], tmp_path / "first", 4)
    empty = bigfkc.predict(first, np.full((9, 4), np.nan), tmp_path / "empty")
    assert (empty.report["rows_skipped"], empty.labels[:].max()) == (9, -1)


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "oKFCM"}, {"method": "spKFCM", "prototypes": "medoids"}, {"algorithm": "rfcmk"}],
)
def test_updates_keep_the_numbers_and_a_bounded_summary(tmp_path, options):
    x, y = blobs(1000)
    result = bigfkc.cluster(x, tmp_path / "0", 4, sample_size=300, **options)
    number_of, before = result.labels[:][np.unique(y, return_index=True)[1]], snapshot(tmp_path / "0")
    for day in range(1, 4):
        x, y = blobs(1000, seed=day)
        result = bigfkc.update(result, x, tmp_path / str(day))
        assert (result.labels[:] == number_of[y]).mean() > 0.99
        assert len(result.model.summary) <= 300
        assert_allclose(result.model.summary.weights.sum(), 1000 * (day + 1))
    assert snapshot(tmp_path / "0") == before


@pytest.mark.parametrize(("decay", "expected"), [(0, 1.5), (0.9, 3 / 1.1)])
def test_update_reports_how_far_a_cluster_moved(tmp_path, decay, expected):
    x, y = blobs(2000)
    first = bigfkc.cluster(x, tmp_path / "first", 4, kernel="linear", m=1.2)
    x[y == 2, 0] -= 3
    second = bigfkc.update(first, x, tmp_path / "second", decay=decay)
    assert_array_equal(second.labels[:], first.labels[:])
    assert_allclose(
        second.report["movement"]["moved"], expected * np.eye(4)[first.labels[y.tolist().index(2)]], atol=0.1
    )
    assert bigfkc.update(first, x, tmp_path / "second", decay=decay).report["blocks_labelled"] == 0
