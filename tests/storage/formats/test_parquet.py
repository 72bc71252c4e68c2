import os
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from bigfkc.errors import InputError
from bigfkc.storage.formats.parquet_file import ParquetFile
from tests.storage.formats.reading import opened, read_all, values_of


@pytest.fixture
def table(tmp_path):
    def write(name="t.parquet", **columns):
        pq.write_table(pa.table(columns), tmp_path / name)
        return tmp_path / name

    return write


def test_nulls_of_every_numeric_type_are_missing(table):
    path = table(i=[1, None], d=[Decimal("1.5"), None], b=[None, True], s=["a", "b"])
    assert_array_equal(values_of(path), [[1, 1.5, np.nan], [np.nan, np.nan, 1]])
    assert "Left out: s" in opened(path).layout.notes[0]


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float32()), pa.large_list(pa.int8()), pa.list_(pa.float16(), 2)]
)
def test_a_null_list_is_a_missing_row(table, kind):
    if pa.types.is_fixed_size_list(kind) and int(pa.__version__.partition(".")[0]) < 26:
        pytest.skip("This pyarrow cannot read back a null in a fixed-size list")
    source = opened(table(v=pa.array([None, [1, None], [3, 4]], pa.list_(pa.float32())).cast(kind)))
    assert_array_equal(read_all(source), [[np.nan, np.nan], [1, np.nan], [3, 4]])
    assert source.layout.default_scale == "none"


def test_a_list_of_another_length_is_named_with_its_row(table):
    with pytest.raises(InputError, match=r"Row 3 of the column 'v' .* has 1 values"):
        values_of(table(v=[[1, 2], [3, 4], [5]]))


def test_numbers_stored_as_text_are_never_dropped_silently(table):
    path = table(a=[1.0, 2.0, 3.0], b=["1", "2", "x"])
    assert "'b' is left out" in opened(path).layout.warnings[0]
    with pytest.raises(InputError, match=r"Row 3 of the column 'b' .* 'x'"):
        values_of(path, columns=("a", "b"))


def test_a_pattern_joins_files_whose_columns_differ_in_order_and_type(table, tmp_path):
    table("p10.parquet", b=[0.1], a=[5])
    table("p2.parquet", a=[1.5], b=pa.array([2], pa.int8()))
    assert_array_equal(values_of(tmp_path / "p*.parquet"), [[1.5, 2], [5, 0.1]])
    table("p3.parquet", a=[1.0])
    with pytest.raises(InputError, match=r"p3\.parquet"):
        opened(tmp_path / "p*.parquet")


def test_weights_and_a_pandas_index_are_not_features(tmp_path):
    pd.DataFrame({"a": [1.0, 2, 3], "w": [4.0, 6, 5]}, index=[7, 3, 5]).to_parquet(tmp_path / "t.parquet")
    source = opened(tmp_path / "t.parquet", weights="w")
    assert source.layout.feature_names == ("a",)
    assert_array_equal(read_all(source, weights=True), [4, 6, 5])


def test_a_name_used_twice_and_a_file_name_that_is_not_utf8(tmp_path):
    columns = [[{"x": 7, "y": 8}], [1.5], [2.5], [3.5]]
    pq.write_table(pa.table(columns, names=["s", "a", "s.x", "a"]), tmp_path / "t")
    source = opened((tmp_path / "t").rename(tmp_path / os.fsdecode(b"caf\xe9.parquet")))
    assert source.layout.feature_names == ("a", "s.x", "a_1")
    assert_array_equal(read_all(source), [[1.5, 2.5, 3.5]])


def test_documents_are_not_read_and_short_columns_are_read_together(table, monkeypatch):
    numbers = {f"f{i}": [0.5, i] for i in range(400)}
    path, asked, batches = table(doc=["a" * 9999, "b" * 9999], **numbers), [], ParquetFile.batches
    monkeypatch.setattr(
        ParquetFile, "batches", lambda f, names, *a: asked.append(names) or batches(f, names, *a)
    )
    assert values_of(path, all_columns=True).shape == (2, 400)
    assert len(asked) == 2
    assert "doc" not in asked[0] + asked[1]


def test_a_tensor_column_can_stand_beside_a_category(table):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(2))
    path = table(v=tensors, kind=["a", "b"], tags=[{"x": 1}, None], none=[None, None])
    layout = opened(path, columns=("v", "kind")).layout
    assert layout.feature_names == ("v[0]", "v[1]", "kind")
    again = values_of(path, columns=layout.feature_names, kinds={"kind": "category"})
    assert_array_equal(again[:, :2], np.eye(2))
