import anndata
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc.errors import InputError

RNG, N = np.random.default_rng(0), 900
Y = np.sort(RNG.integers(3, size=N))
FRAME = pd.DataFrame(
    {
        "id": np.arange(N),
        "spend": np.where(np.arange(N) % 9 == 0, np.nan, RNG.lognormal(np.array([0, 0, 8])[Y], 0.5)),
        "plan": np.array(["free", "gold", None], object)[Y],
        "at": pd.Timestamp("2030") + pd.to_timedelta(RNG.normal(8 * Y, 0.5), "h").round("s"),
    }
)
QUICK = {"kernel": "linear", "m": 2}
MIXED = {"columns": "spend,plan,at:hour", "scale": "auto", "missing": "impute", **QUICK}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    FRAME.to_parquet(file := tmp_path_factory.mktemp("mixed") / "t.parquet", row_group_size=200)
    return bigfkc.cluster(file, file.with_name("out.zarr"), 3, **MIXED)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "rse", "sample_size": 200, "sampling": "importance"},
        {"strategy": "sp", "sample_size": 100},
        {"strategy": "online", "prototypes": "medoids", "batch_size": 900},
        {"strategy": "approx", "sample_size": 200},
    ],
    ids=lambda options: options["strategy"],
)
def test_every_strategy_takes_a_mixed_table(options, tmp_path):
    found = bigfkc.cluster(FRAME, tmp_path / "out.zarr", 3, **MIXED, **options)
    assert adjusted_rand_score(Y, found.labels[:]) == 1


def test_the_report_speaks_in_the_inputs_names_and_units(result):
    report, groups = result.report, FRAME.groupby(labels := result.labels[:])
    assert report["feature_names"] == ["spend", "plan", "at:hour"]
    spend, plan, hour = zip(*report["feature_means"], strict=True)
    assert_allclose(spend, groups.spend.mean())
    assert plan == (None,) * 3
    assert hour[labels[-1]] == pytest.approx(16, abs=0.1)
    assert result.model.centres()[labels[-1], 0] == pytest.approx(np.exp(8), rel=0.1)
    shares = report["level_shares"]["plan"]
    assert {level: np.argmax(share) for level, share in shares.items()} == dict(
        zip(FRAME.plan.fillna("(missing)"), labels, strict=True)
    )


@pytest.mark.parametrize("command", [bigfkc.predict, bigfkc.update])
def test_new_rows_may_be_text_in_another_order_with_unseen_levels(command, result, tmp_path):
    later = FRAME.assign(plan=FRAME.plan.mask(FRAME.id % 100 == 1, "new")).iloc[:, ::-1]
    later.to_csv(tmp_path / "later.csv", index=False)
    assert_array_equal(
        command(result, tmp_path / "later.csv", tmp_path / "o.zarr").labels[:], result.labels[:]
    )


def test_a_model_takes_a_frame_by_name_and_no_bare_numbers(result, tmp_path):
    assert_allclose(result.model.memberships(FRAME.iloc[:, ::-1]), result.memberships[:], atol=1e-6)
    with pytest.raises(InputError, match="plan"):
        result.model.memberships(np.ones((5, 3)))
    with pytest.raises(InputError, match="plan"):
        bigfkc.predict(result, np.ones((5, 3)), tmp_path / "out.zarr")


@pytest.mark.parametrize("names", [["spend", "plan"], ["spend", "other"]])
def test_an_estimator_matches_files_and_frames_by_name(names, tmp_path):
    frame = FRAME.assign(other=RNG.normal(size=N), spend=RNG.normal(9 * Y))[names]
    frame.to_parquet(tmp_path / "t.parquet")
    (swapped := frame.iloc[:, ::-1]).to_parquet(tmp_path / "swapped.parquet")
    for fitted, later in [(frame, tmp_path / "swapped.parquet"), (tmp_path / "t.parquet", swapped)]:
        fit = bigfkc.FuzzyKernelClustering(3, all_columns=fitted is not frame, **QUICK).fit(fitted)
        assert fit.model_.feature_names == tuple(names)
        assert_array_equal(fit.predict(later), fit.labels_)
    with pytest.raises(InputError, match="spend"):
        fit.predict(frame.rename(columns={"spend": "cost"}))


def test_only_a_model_that_was_fitted_to_impute_can(tmp_path):
    plain = bigfkc.cluster(FRAME, tmp_path / "out.zarr", 2, all_columns=True, exclude="at", **QUICK)
    assert_array_equal(plain.labels[:] < 0, FRAME.isna().any(axis=1))
    with pytest.raises(InputError, match="without --missing impute"):
        bigfkc.predict(plain, FRAME, tmp_path / "new.zarr", missing="impute")


def test_dask_workers_give_the_same_bits(dask_client, small_blocks, tmp_path):
    FRAME.assign(part=Y.astype(str)).to_parquet(folder := tmp_path / "t", partition_cols=["part"])
    options = MIXED | {"columns": "spend,plan,at:hour,part:category", "strategy": "sp", "sample_size": 100}
    here = bigfkc.cluster(folder, tmp_path / "here.zarr", 3, **options)
    there = bigfkc.cluster(folder, tmp_path / "there.zarr", 3, scheduler=dask_client, **options)
    assert_array_equal(here.memberships[:], there.memberships[:])
    assert here.report["level_shares"] == there.report["level_shares"]


def test_descriptions_and_the_page_name_the_levels(result, tmp_path):
    traits = bigfkc.describe(result)["clusters"][result.labels[0]]["traits"]
    assert ("plan", "free") in [(trait["column"], trait["value"]) for trait in traits]
    bigfkc.write_report(result, tmp_path / "page.html")
    assert "gold" in (tmp_path / "page.html").read_text()


def test_text_that_is_stored_as_views_is_a_category_and_can_be_kept(tmp_path):
    plans = pa.array(FRAME.plan, pa.string()).cast(pa.string_view())
    pq.write_table(pa.table({"plan": plans, "x": RNG.normal(size=N) + 9 * Y}), tmp_path / "t.parquet")
    result = bigfkc.cluster(tmp_path / "t.parquet", tmp_path / "out", 2, all_columns=True, **QUICK)
    assert set(result.report["level_shares"]["plan"]) == {"free", "gold"}
    bigfkc.export(result, tmp_path / "kept.parquet", keep=["plan"])
    assert pq.read_table(tmp_path / "kept.parquet")["plan"].to_pylist() == plans.to_pylist()


@pytest.mark.parametrize("frame", ["polars", "codes"])
def test_an_estimator_goes_by_a_frames_declared_types(frame):
    x = RNG.normal(9 * Y)
    frames = {
        "polars": pl.DataFrame({"x": x, "plan": np.array(["a", "b", "c"])[Y]}),
        "codes": pd.DataFrame({"x": x, "plan": pd.Categorical(Y)}),
    }
    fit = bigfkc.FuzzyKernelClustering(3, **QUICK).fit(frames[frame])
    assert fit.model_.kinds == {"plan": "category"}
    assert adjusted_rand_score(Y, fit.predict(frames[frame][["plan", "x"]])) == 1


def test_a_model_of_obs_columns_labels_a_table(tmp_path):
    cells = anndata.AnnData(obs=FRAME[["spend", "plan"]].rename(index=str).astype({"plan": "category"}))
    fit = bigfkc.cluster(cells, tmp_path / "fit", 3, array="obs", **MIXED | {"columns": "spend,plan"})
    assert_array_equal(bigfkc.predict(fit, FRAME, tmp_path / "table").labels[:], fit.labels[:])


@pytest.mark.parametrize("seed", [0, 1])
def test_purely_categorical_rows_are_joined_by_likeness_and_without_complaint(seed, tmp_path):
    rng = np.random.default_rng(1)
    answers = np.where(rng.random((N, 6)) < 0.1, rng.integers(3, size=(N, 6)), Y[:, None])
    frame = pd.DataFrame(np.array(["yes", "no", "maybe"])[answers]).add_prefix("q")
    result = bigfkc.cluster(frame, tmp_path / "out", 3, all_columns=True, seed=seed)
    assert adjusted_rand_score(Y, result.labels[:]) > 0.97
    assert result.report["warnings"] == []


def survey(n_categories, seed=0):
    """Twelve questions that three kinds of people answer differently, the first so many with a letter."""
    rng = np.random.default_rng(seed)
    usual = (Y[:, None] + np.arange(12)) % 3
    letters = np.array(list("abcd"))[
        np.where(rng.random((N, 12)) < 0.85, usual, rng.integers(4, size=(N, 12)))
    ]
    numbers = rng.normal(3 * usual)
    return pd.DataFrame({f"q{j}": (letters if j < n_categories else numbers)[:, j] for j in range(12)})


@pytest.mark.parametrize("n_categories", [0, 6, 12])
@pytest.mark.parametrize("gaps", ["some skip half", "all skip a third"])
def test_people_are_not_clustered_by_the_questions_that_they_skipped(n_categories, gaps):
    person, question = np.ogrid[:N, :12]
    is_skipped = (
        (person % 5 < 2) & (question % 2 == 0) if gaps == "some skip half" else person % 3 == question // 4
    )
    result = bigfkc.cluster(survey(n_categories).mask(is_skipped), all_columns=True, missing="impute")
    assert adjusted_rand_score(Y, result.labels[:]) > 0.95


def test_an_empty_row_is_skipped_and_a_category_that_empties_is_drift():
    answers = survey(12)
    answers.loc[0] = None
    fit = bigfkc.cluster(answers, None, 3, all_columns=True, missing="impute", **QUICK)
    assert np.flatnonzero(fit.labels[:] < 0).tolist() == [0]
    later = survey(12, seed=1)
    later.loc[::5, "q7"] = None
    drift = bigfkc.predict(fit, later).report["drift"]
    assert drift["drifted"] and drift["features"][0] == "q7"
