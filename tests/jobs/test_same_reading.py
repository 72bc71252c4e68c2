"""A value means the same in every file, and to every command that reads it."""

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import bigfkc
from bigfkc.storage.source import Conventions
from tests.storage.formats.reading import opened, values_of

A = np.random.default_rng(0).normal(size=60)
QUICK = {"kernel": "linear", "workers": 1}


@pytest.mark.parametrize(
    "levels", [np.arange(60) % 15, (np.arange(60) % 15).astype(str)], ids=["codes", "digits"]
)
def test_a_declared_category_of_numbers_stays_a_category(tmp_path, levels):
    frame = pd.DataFrame({"a": A, "c": pd.Categorical(levels)})
    frame.to_parquet(tmp_path / "t.parquet")
    cells = anndata.AnnData(A[:, None], obs=frame.rename(index=str))
    for data, where in [(frame, {}), (tmp_path / "t.parquet", {}), (cells, {"array": "obs"})]:
        for how in ({"columns": ("a", "c")}, {"all_columns": True}):
            assert opened(data, **where, **how).layout.kinds == ("number", "category")


def test_bins_are_levels():
    assert len(np.unique(values_of(pd.DataFrame({"bin": pd.cut(A, 3)}), all_columns=True))) == 3


def test_a_code_that_a_null_made_a_float_keeps_its_level(tmp_path):
    whole, holed = pd.DataFrame({"c": [7, 12345678901, 1]}), pd.DataFrame({"c": [7, 12345678901, None]})
    holed.to_csv(tmp_path / "t.csv")
    codes = [values_of(data, columns=("c:category",))[:2] for data in (whole, holed, tmp_path / "t.csv")]
    assert_array_equal(codes[1:], [codes[0]] * 2)
    for_old_models = values_of(
        tmp_path / "t.csv", columns=("c:category",), conventions=Conventions(literal=True)
    )
    assert for_old_models[0] != codes[0][0]


@pytest.fixture
def two_days(tmp_path):
    """By itself, the second file could hold 5 or 5,012, on 2 April or on 4 February."""
    first, second = tmp_path / "first.csv", tmp_path / "second.csv"
    first.write_text("amount;day;n\n" + "310,50;13/03/2030;1\n5.012,25;14/03/2030;9\n" * 10)
    second.write_text("amount;day;n\n" + "5.012;02/04/2030;9\n310;01/04/2030;1\n" * 4)
    return first, second


def test_predict_reads_a_csv_as_the_fit_did(two_days, tmp_path):
    fitted = bigfkc.cluster(two_days[0], tmp_path / "fit", 2, columns="amount,day", **QUICK)
    new = bigfkc.predict(fitted, two_days[1], tmp_path / "new")
    means = np.mean([new.report["feature_means"][label] for label in new.labels[:]], axis=0)
    assert means == pytest.approx([(5012 + 310) / 2, pd.Timestamp("2030-04-01 12:00").timestamp()])


def test_columns_that_are_no_features_are_read_as_the_fit_found_them(two_days, tmp_path):
    fitted = bigfkc.cluster(two_days[0], tmp_path / "fit", 2, columns="n", **QUICK)
    for name, condition in {"large": "amount>1000", "late": "Day>2030-04-01"}.items():
        narrowed = bigfkc.predict(fitted, two_days[1], tmp_path / name, where=condition)
        assert_array_equal(narrowed.labels[:] >= 0, [True, False] * 4)
    new = bigfkc.predict(fitted, two_days[1], tmp_path / "new")
    (trait,) = bigfkc.describe(new, using="amount")["clusters"][new.labels[0]]["traits"]
    assert trait["quartiles"] == [5012] * 3


@pytest.mark.filterwarnings("ignore:The sample is mostly duplicates")
def test_an_estimator_reads_a_csv_as_its_fit_did(two_days):
    fit = bigfkc.FuzzyKernelClustering(2, columns="amount,day", **QUICK).fit(two_days[0])
    assert np.asarray(fit.predict(two_days[1])).shape == (8,)
    fit = bigfkc.FuzzyKernelClustering(2, columns="amount", **QUICK).fit(two_days[0])
    assert_array_equal(np.asarray(fit.predict(two_days[1]))[:2], np.asarray(fit.labels_)[1::-1])


def test_a_partitions_code_keeps_its_zeros_as_a_batch_and_in_a_description(tmp_path):
    for store, shift in {"007": 0, "042": 9}.items():
        (part := tmp_path / "table" / f"store={store}").mkdir(parents=True)
        pd.DataFrame({"a": A + shift}).to_parquet(part / "0.parquet")
    batched = bigfkc.cluster(tmp_path / "table", tmp_path / "batched", 2, batch="store", **QUICK)
    assert list(batched.report["batch_shares"]) == ["007", "042"]
    fitted = bigfkc.cluster(tmp_path / "table", tmp_path / "fit", 2, columns="store:category", **QUICK)
    assert {own["traits"][0]["value"] for own in bigfkc.describe(fitted)["clusters"]} == {"007", "042"}
