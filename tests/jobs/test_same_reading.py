"""A value means the same in every file, and to every command that reads it."""

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import bigfkc
from bigfkc.storage.conventions import Conventions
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


def test_predict_reads_a_csv_as_the_fit_did(tmp_path):
    first, second = tmp_path / "first.csv", tmp_path / "second.csv"
    first.write_text("amount;day\n" + "310,50;13/03/2030\n5.012,25;14/03/2030\n" * 10)
    second.write_text("amount;day\n" + "5.012;02/04/2030\n" * 4)
    fitted = bigfkc.cluster(first, tmp_path / "fit", 2, all_columns=True, **QUICK)
    new = bigfkc.predict(fitted, second, tmp_path / "new")
    means = new.report["feature_means"][new.labels[0]]
    assert means == pytest.approx([5012, pd.Timestamp("2030-04-02").timestamp()])
    assert bigfkc.describe(new)["clusters"][new.labels[0]]["size"] == 4
