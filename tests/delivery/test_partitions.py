"""Writing the data back, in a folder for each cluster."""

import numpy as np
import pandas as pd
import polars
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import bigfkc
from bigfkc import InputError
from bigfkc.storage import shuffle
from bigfkc.storage.export import partitions
from tests.support import blobs, snapshot, stored


@pytest.fixture
def frame():
    x = blobs(2000, clusters=7)[0]
    x[::40] = np.nan
    frame = pd.DataFrame({"v": list(x), "label": [f"l{i}" for i in range(2000)]})
    return frame.assign(kind=pd.Categorical(np.resize(list("abc"), 2000)), tags=[["a", "b"]] * 2000)


@pytest.fixture
def result(frame, tmp_path, small_blocks):
    frame.to_parquet(tmp_path / "in.parquet")
    return bigfkc.cluster(tmp_path / "in.parquet", tmp_path / "out", 7)


def read_back(folder):
    return pq.read_table(folder).to_pandas().sort_values("row")


@pytest.mark.parametrize("piece_bytes", [2**12, 2**26])
def test_each_cluster_gets_one_file_with_every_column(frame, result, tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(shuffle, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(shuffle, "_RUN_BYTES", piece_bytes)
    monkeypatch.setattr(partitions, "_MAX_BUCKETS", 2)
    assert bigfkc.export(result, tmp_path / "back", partition_by="label", keep="*")["rows"] == 2000
    assert sorted(file.parent.name for file in tmp_path.glob("back/*/*")) == [
        f"label={j}" for j in range(-1, 7)
    ]
    back = read_back(tmp_path / "back")
    assert_array_equal(back.label.astype(int), result.labels[:])
    assert_array_equal(back.input_label, frame.label)
    assert_array_equal(np.stack(back.v), np.stack(frame.v))
    assert back.kind.tolist() == frame.kind.tolist() and back.kind.dtype == "category"
    assert polars.read_parquet(tmp_path / "back").height == 2000


def test_an_earlier_export_is_replaced_only_by_a_whole_one(result, tmp_path, monkeypatch):
    (folder := tmp_path / "back").mkdir()
    bigfkc.export(result, folder, partition_by="label")
    before = snapshot(folder)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(partitions, "write_parquet", lambda *_: 1 / 0)
        bigfkc.export(result, folder, partition_by="label_2")
    assert snapshot(folder) == before and not list(tmp_path.glob(".*"))
    bigfkc.export(result, folder, partition_by="label_2", without="skipped")
    assert sorted(path.name for path in folder.glob("*=*")) == ["label_2=0", "label_2=1"]
    cut = result.cut(2)[:]
    assert_array_equal(read_back(folder).label_2.astype(int), cut[cut >= 0])


@pytest.mark.parametrize("theirs", ["notes.txt", "label=0/notes.txt", None])
def test_any_other_folder_is_left_alone(result, tmp_path, theirs):
    bigfkc.export(result, folder := tmp_path / "back", partition_by="label")
    if theirs:
        (folder / theirs).write_text("mine")
    else:  # Another program's table has the same layout.
        (folder / "_BIGFKC").unlink()
    before = snapshot(folder)
    with pytest.raises(InputError, match="left alone"):
        bigfkc.export(result, folder, partition_by="label")
    assert snapshot(folder) == before


@pytest.mark.parametrize("shape", [(900, 4), (30, 30, 4)])
def test_an_arrays_features_are_its_columns(shape, tmp_path, small_blocks):
    x = blobs(900)[0]
    result = bigfkc.cluster(stored(tmp_path / "x", x.reshape(shape), 7), None, 4)
    bigfkc.export(result, tmp_path / "back", partition_by="label", keep="*")
    assert_array_equal(read_back(tmp_path / "back").filter(like="feature_"), x)
