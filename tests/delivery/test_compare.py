"""`compare`, against pandas and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

import bigfkc
from bigfkc import InputError
from bigfkc.cli.main import commands
from bigfkc.delivery import compare
from tests.support import blobs

X, KIND = blobs(900)
X[::30] = np.nan
SEEN = pd.Series(pd.date_range("2029-12-01 23:30", periods=900, freq="5h", tz="Asia/Tokyo"))
FRAME = (
    pd.DataFrame(X).add_prefix("x").assign(kind=np.array(["a", "b", "b", None])[KIND], seen=SEEN, code=KIND)
)


@pytest.fixture(params=["parquet", "csv"])
def result(request, tmp_path, small_blocks):
    getattr(FRAME, f"to_{request.param}")(source := tmp_path / f"in.{request.param}", index=False)
    return bigfkc.cluster(source, tmp_path / "out", 4, columns="x0,x1,x2,x3")


def assert_agrees(comparison, labels, values):
    values = pd.Series(values, dtype=object)
    expected = pd.crosstab(
        labels[labels >= 0], values[labels >= 0].fillna("(missing)").astype(str).to_numpy()
    )
    assert len(comparison["values"]) == expected.shape[1]
    assert comparison["counts"] == expected[list(map(str, comparison["values"]))].to_numpy().tolist()
    pair = labels[known := (labels >= 0) & values.notna()], values[known].astype(str)
    assert comparison["ari"] == pytest.approx(adjusted_rand_score(*pair))
    assert comparison["nmi"] == pytest.approx(normalized_mutual_info_score(*pair, average_method="max"))


def test_columns_and_periods_are_crossed(result):
    for name, values in {
        "KIND": FRAME.kind,
        "code": KIND,
        "seen:day": SEEN.dt.strftime("%Y-%m-%d"),
        "seen:week": SEEN.dt.strftime("%G-W%V"),
        "seen:Month": SEEN.dt.strftime("%Y-%m"),
        "seen:year": SEEN.dt.strftime("%Y"),
    }.items():
        assert_agrees(bigfkc.compare(result, name), result.labels[:], values)
    assert_agrees(bigfkc.compare(result, "code", level=2), result.cut(2)[:], KIND)


def test_files_and_results_are_crossed_in_a_job(result, tmp_path):
    np.save(tmp_path / "classes.npy", KIND - 1)
    assert_agrees(
        bigfkc.compare(result, tmp_path / "classes.npy"),
        result.labels[:],
        [None if k == 0 else k - 1 for k in KIND],
    )
    other = bigfkc.edit(result, tmp_path / "other", merge=[0, 1])
    assert_agrees(bigfkc.compare(result, other), result.labels[:], other.labels[:])
    (tmp_path / "job.toml").write_text('command = "compare"\nresult = "out"\nwith = "other"')
    assert (
        f"0: {result.report['cluster_sizes'][1]} (100%)"
        in CliRunner().invoke(commands, ["run", str(tmp_path / "job.toml")]).stdout
    )


def test_a_refusal_names_its_cause(result, monkeypatch):
    monkeypatch.setattr(compare, "_MAX_VALUES", 100)
    for other, cause in [
        ("knid", "Did you mean"),
        ("x0", "over 100 values"),
        ("kind:day", "timestamp"),
        (KIND[1:], "shape"),
    ]:
        with pytest.raises(InputError, match=cause):
            bigfkc.compare(result, other)
