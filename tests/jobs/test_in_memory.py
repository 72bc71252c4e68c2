"""Serving rows, and results and frames that never touch a disk."""

import gc
from concurrent.futures import ThreadPoolExecutor

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import bigfkc
from tests.support import blobs, same_result


def mixed_frame(rows, seed=0):
    x, y = blobs(rows, seed=seed)
    site = np.random.default_rng(seed).choice(["north", "south"], rows)
    return pd.DataFrame(x).add_prefix("x").assign(colour=np.array(list("rgby"))[y], site=site)


@pytest.mark.parametrize("options", [{}, {"top": 2}, {"all_columns": True}, {"batch": "site"}])
@pytest.mark.parametrize("n_rows", [1, 9000])
def test_predict_answers_what_a_prediction_stores(options, n_rows):
    result = bigfkc.edit(bigfkc.cluster(mixed_frame(800), None, 4, **options), name={1: "oak"}, drop=3)
    rows = mixed_frame(n_rows, seed=1).iloc[:, ::-1]
    rows.loc[rows.index[5:6], "x0"] = np.nan
    answers, stored = result.predict(rows), bigfkc.predict(result, rows)
    assert set(answers) == {*stored.arrays, "names"}
    for name in stored.arrays:
        np.testing.assert_allclose(answers[name], stored.array(name)[:], atol=1e-6)
    assert answers["names"].tolist() == ["oak" if label == 1 else None for label in answers["labels"]]


def test_predict_takes_lists_sparse_and_lazy_rows_and_many_threads():
    x = blobs(900)[0]
    result = bigfkc.cluster(x)
    labels = result.labels[:]
    assert (result.predict(x[:3].tolist())["labels"] == labels[:3]).all()
    assert (result.predict(csr_array(x))["labels"] == labels).all()
    lazy = result.predict(dask.array.from_array(x, chunks=(250, 4)))
    assert "names" not in lazy and (lazy["memberships"].compute() == result.memberships[:]).all()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda row: result.predict(row[None])["labels"][0], x[:200])) == list(
            labels[:200]
        )
    with pytest.raises(bigfkc.InputError, match="4 features"):
        result.predict(x[:, :3])


def test_a_result_without_an_output_writes_nothing_and_does_all_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = blobs(600)[0]
    result = bigfkc.cluster(x)
    prediction = bigfkc.predict(bigfkc.cluster(x), x)
    gc.collect()
    assert not list(tmp_path.iterdir())
    assert same_result(result, bigfkc.cluster(x, "stored.zarr"))
    assert prediction.model.n_clusters == 4 and result.to_xarray().labels.shape == (600,)
    assert len(bigfkc.describe(result, input=x)["clusters"]) == 4
    assert bigfkc.export(result, "labels.csv")["rows"] == 600


def test_a_dask_frame_is_clustered_like_the_same_pandas_frame(tmp_path):
    frame = mixed_frame(1200)
    parts = dask.dataframe.from_pandas(frame, npartitions=5)
    is_kept = (frame.index < 240) | (frame.index >= 480)  # One partition is left empty.
    options = {"all_columns": True, "where": "site=north"}
    lazy = parts.map_partitions(lambda part: part[is_kept[part.index]], meta=parts._meta)
    result = bigfkc.cluster(lazy, tmp_path / "out", **options)
    assert same_result(result, bigfkc.cluster(frame[is_kept], **options))
    assert bigfkc.cluster(lazy, tmp_path / "out", **options).report["blocks_labelled"] == 0
    bigfkc.export(result, tmp_path / "labels.csv", keep="colour", input=lazy)
    assert pd.read_csv(tmp_path / "labels.csv").colour.tolist() == frame.colour[is_kept].tolist()


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(np.arange(400)[::-1] * 3, name="id"),
        pd.Index(["a", "b"] * 200),
        pd.date_range("2030-01-01", periods=400, tz="Europe/Paris"),
        pd.MultiIndex.from_product([range(200), ["u", "v"]], names=["row", "side"]),
    ],
)
def test_a_frames_index_comes_back(tmp_path, index):
    frame = pd.DataFrame(blobs(400)[0], index).add_prefix("x")
    bigfkc.cluster(frame[:300].reset_index(drop=True).set_axis(np.arange(1, 301)), tmp_path / "out", 4)
    result = bigfkc.cluster(frame[:300], tmp_path / "out", 4)
    assert result.to_dataframe().index.equals(index[:300])
    result = bigfkc.append(result, input=frame)
    for each in (result, bigfkc.edit(result, drop=1), bigfkc.predict(result, frame)):
        table = bigfkc.open_result(each.path).to_dataframe()
        assert table.index.equals(index) and table.index.names == index.names
        assert table.label.tolist() == each.labels[:].tolist()
    assert bigfkc.cluster(frame.to_numpy(), None, 4).to_dataframe().index.equals(pd.RangeIndex(400))
