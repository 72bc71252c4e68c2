import anndata
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bigfkc.errors import InputError
from tests.storage.formats.reading import opened, read_all, values_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RNG, N = np.random.default_rng(0), 200
FRAME = pd.DataFrame(
    {
        "number": RNG.permutation(N) + 1000,
        "key": [f"k{i}" for i in range(N)],
        "note": [f"this is one of {i % 12} longer sentences" for i in range(N)],
        "cents": RNG.integers(10**9, size=N),
        "paid": RNG.random(N) < 0.5,
        "plan": np.resize(np.array(["free", "gold", None, "Zoë"], object), N),
        "at": pd.Timestamp("2030-01-01 23:30") + pd.to_timedelta(RNG.integers(10**5, size=N), "min"),
    }
)
STORED = FRAME.drop(columns="at").assign(at=FRAME["at"].astype(str)).rename(index=str)
FORMS = {
    "parquet": lambda path: FRAME.to_parquet(path, row_group_size=64) or path,
    "csv": lambda path: FRAME.to_csv(path, index=False) or path,
    "h5ad": lambda path: anndata.AnnData(obs=STORED.copy()).write_h5ad(path) or path,
    "anndata": lambda _: anndata.AnnData(obs=FRAME.rename(index=str)),
    "categorical": lambda _: FRAME.astype({"plan": "category"}),
    "polars": lambda _: pl.from_pandas(FRAME),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_mixed_table_gives_the_same_rows(form, tmp_path):
    data, where = FORMS[form](tmp_path / f"t.{form}"), {"array": "obs"} if form in ("h5ad", "anndata") else {}
    assert opened(data, **where).layout.feature_names == ("cents", "paid")
    assert opened(data, exclude=("paid",), **where).layout.feature_names == ("cents",)
    source = opened(data, all_columns=True, **where)
    assert source.layout.kinds == ("number", "number", "category", "time")
    assert "number (a row id), key (nearly all distinct), note (free text)" in source.layout.notes[-1]
    assert_array_equal(read_all(source), values_of(FRAME, all_columns=True))
    assert source.layout.levels_at(np.array([1, 2, 131])) == {"plan": ["gold", None, "Zoë"]}
    at, found = FRAME["at"].dt, values_of(data, columns=("at:hour", "at:weekday", "at:season"), **where)
    hour = at.hour + at.minute / 60
    assert_allclose(found, np.c_[hour, at.weekday + hour / 24, at.dayofyear - 1 + hour / 24], atol=1e-9)


def test_each_level_has_a_code_of_its_own_and_a_missing_one_has_none():
    codes = values_of(FRAME, columns=("plan",))[:, 0]
    assert_array_equal(pd.factorize(codes)[0], pd.factorize(FRAME.plan)[0])


@pytest.mark.parametrize(
    ("written", "utc_hour"),
    [
        ("2030-01-31T14:30:00Z", 14.5),
        ("2030-01-31 14:30:00.0-02:30", 17),
        ("2030/1/31 2:30 PM", 14.5),
        ("31.01.2030 14:30", 14.5),
        ("31/01/2030 14:30", 14.5),
        ("1/31/2030 2:30:00 pm", 14.5),
    ],
)
def test_the_hour_is_that_of_the_local_clock_however_it_is_written(written, utc_hour, tmp_path):
    (path := tmp_path / "t.csv").write_text(f"at,b\n{written},1\nNA,2\n")
    instant = pd.Timestamp("2030-01-31").timestamp() + 3600 * utc_hour
    assert_array_equal(values_of(path, columns=("at:hour", "at")), [[14.5, instant], [np.nan, np.nan]])


def test_a_zoned_timestamp_keeps_its_local_hour():
    frame = pd.DataFrame({"at": [pd.Timestamp("2030-07-01 09:00", tz="Europe/Paris")]})
    assert values_of(frame, columns=("at:hour",)) == 9


@pytest.mark.parametrize(
    ("cells", "column", "cause"),
    [
        (["01/02/2030", "03/04/2030"], "a", "day can be told from its month"),
        (["2030-02-28", "2030-02-30"], "a", "Row 2 .* '2030-02-30'"),
        ([1.5, 2.5], "a:hour", "not a timestamp"),
        (FRAME.note, "a", "free text.*a:category"),
    ],
)
def test_a_doubtful_column_is_refused_with_the_cause(cells, column, cause):
    with pytest.raises(InputError, match=cause):
        values_of(pd.DataFrame({"a": cells}), columns=(column,))


def test_codes_written_as_numbers_can_be_a_category_and_stay_one_for_a_model(tmp_path):
    (path := tmp_path / "t.csv").write_text("zip,b\n10,1\n20,2\n")
    codes = values_of(pd.DataFrame({"zip": [10.0, 20.0]}), columns=("zip:category",))
    assert_array_equal(values_of(path, columns=("zip",), kinds={"zip": "category"}), codes)


def test_variables_can_be_excluded_too():
    assert_array_equal(values_of(np.arange(6).reshape(2, 3), exclude=("1",)), [[0, 2], [3, 5]])


@pytest.mark.parametrize(("genes", "shift", "counts"), [(100, 0, True), (100, 0.5, False), (99, 0, None)])
def test_integers_of_many_genes_are_counts_but_never_in_obsm(genes, shift, counts):
    x = RNG.poisson(3, (20, genes)) + shift
    cells = anndata.AnnData(x, obsm={"x": x})
    assert opened(cells).layout.holds_counts is counts
    assert opened(cells, array="obsm/x").layout.holds_counts is None


def test_levels_that_look_alike_are_joined_if_they_are_and_named_if_they_may_be(tmp_path):
    rows = ["café,3 Jan 2030", "cafe\u0301,4 May 2030", " café ,5 May 2030", "Café,6 May 2030"]
    (path := tmp_path / "t.csv").write_text("\n".join(["kind,day", *rows]), encoding="utf-8")
    source = opened(path, all_columns=True)
    assert pd.factorize(read_all(source)[:, 0])[0].tolist() == [0, 0, 0, 1]
    assert "name the month" in source.layout.warnings[0]
    assert "'café' and 'Café'" in source.layout.warnings[1]
