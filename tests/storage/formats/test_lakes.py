import json
import os
import struct
from datetime import datetime

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Box
from bigfkc.storage.columns import open_named_columns
from bigfkc.storage.places.location import locate
from tests.storage.formats.reading import opened, values_of

A = np.arange(8) + 0.5
Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def kept(path, name, rows):
    return (
        open_named_columns(locate(path), (rows,), ())
        .open_reader([name])(Box((0,), (rows,)))[name]
        .to_pylist()
    )


def test_partition_values_are_columns_but_no_default_features(tmp_path):
    frame = pd.DataFrame({"a": A[:4], "month": [2, 2, 10, 10], "site": ["a b/c", "a b/c", "x", None]})
    frame.to_parquet(tmp_path / "t", partition_cols=["month", "site"])
    assert opened(tmp_path / "t").layout.feature_names == ("a",)
    assert opened(tmp_path / "t", all_columns=True).layout.kinds == ("number", "number", "category")
    assert_array_equal(values_of(tmp_path / "t", columns=("month",))[:, 0], frame.month)
    assert kept(tmp_path / "t", "site", 4) == ["a b/c", "a b/c", None, "x"]


def test_a_delta_table_is_its_current_rows(tmp_path):
    path = tmp_path / "a table"
    deltalake.write_deltalake(path, pa.table({"a": A, "p": ["x y"] * 4 + ["z/%"] * 4}), partition_by="p")
    deltalake.DeltaTable(path).delete("a < 2")
    assert_array_equal(values_of(path)[:, 0], A[2:])
    assert_array_equal(values_of(path / "*" / "*.parquet")[:, 0], A[2:])
    assert_array_equal(values_of(path / "p=x%20y")[:, 0], A[2:4])
    assert kept(path, "p", 6) == ["x y"] * 2 + ["z/%"] * 4
    later = pa.table({"a": [9.5], "b": [1.5], "p": ["zz"]})
    deltalake.write_deltalake(path, later, mode="append", schema_mode="merge")
    assert_array_equal(values_of(path)[-2:], [[7.5, np.nan], [9.5, 1.5]])


def deletion_vector(rows):
    """An inline Roaring bitmap, as the Delta protocol lays it out."""
    raw = struct.pack(f"<IQIIIHHI{len(rows)}H", 1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16, *rows)
    words = np.frombuffer(raw + bytes(-len(raw) % 4), ">u4").tolist()
    text = "".join(Z85[word // 85**power % 85] for word in words for power in range(4, -1, -1))
    return {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": len(raw), "cardinality": len(rows)}


def test_deletion_vectors_and_renamed_columns_are_obeyed(tmp_path):
    (log := tmp_path / "a table" / "_delta_log").mkdir(parents=True)
    pq.write_table(pa.table({"col-1": A}), file := log.parent / "part 0.parquet", row_group_size=3)
    mapping = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"}
    schema = {
        "type": "struct",
        "fields": [{"name": "a", "type": "double", "nullable": True, "metadata": mapping}],
    }
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], ("deletionVectors", "columnMapping"))
    table = {"id": "0", "format": {"provider": "parquet", "options": {}}, "partitionColumns": []}
    table |= {"schemaString": json.dumps(schema), "configuration": {"delta.columnMapping.mode": "name"}}
    add = {"path": "part%200.parquet", "size": file.stat().st_size, "partitionValues": {}, "dataChange": True}
    add |= {"modificationTime": 0, "stats": '{"numRecords": 8}'}
    fingerprints = []
    for deleted in ([0, 3, 4, 5], [1, 2, 3, 7]):
        actions = [
            {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
            {"metaData": table},
            {"add": add | {"deletionVector": deletion_vector(deleted)}},
        ]
        (log / f"{0:020}.json").write_text("\n".join(map(json.dumps, actions)))
        assert_array_equal(values_of(log.parent, columns=("a",))[:, 0], np.delete(A, deleted))
        fingerprints.append(opened(log.parent).fingerprint())
    assert fingerprints[0] != fingerprints[1]


@pytest.mark.parametrize(
    ("mark", "name"),
    [
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("_spark_metadata/0", "Spark"),
    ],
)
@pytest.mark.parametrize("named", ["", "data", "data/*/*/*/*.parquet"])
def test_other_table_formats_are_refused_by_name(tmp_path, mark, name, named):
    (tmp_path / "data/0101").mkdir(parents=True)
    pd.DataFrame({"a": A, "p": 1}).to_parquet(tmp_path / "data/0101/1100", partition_cols=["p"])
    (tmp_path / mark).parent.mkdir()
    (tmp_path / mark).write_text("{}")
    with pytest.raises(InputError, match=name):
        opened(tmp_path / named)


@pytest.mark.parametrize("name", ["a%20b", os.fsdecode(b"caf\xe9")], ids=["escape", "latin"])
def test_a_path_that_deltalake_would_mistake_is_refused(tmp_path, name):
    for folder in ("a b", "plain"):
        deltalake.write_deltalake(tmp_path / folder, pa.table({"a": A}))
    with pytest.raises(InputError, match="Rename the table's folder"):
        opened((tmp_path / "plain").rename(tmp_path / name))


@pytest.mark.parametrize("named", ["", "*/*.parquet"])
@pytest.mark.parametrize(
    "second", [deltalake.write_deltalake, lambda path, table: pq.write_to_dataset(table, path)]
)
def test_a_delta_table_beside_other_rows_is_refused(tmp_path, named, second):
    deltalake.write_deltalake(tmp_path / "2023", pa.table({"a": A}))
    second(tmp_path / "2024", pa.table({"a": A}))
    with pytest.raises(InputError, match=r"Delta table .*2023 beside"):
        opened(tmp_path / named)


def test_a_shallow_clone_is_read_from_its_source_and_by_field_ids(tmp_path):
    fields = [pa.field(n, pa.float64(), metadata={"PARQUET:field_id": str(i)}) for i, n in enumerate("ba", 1)]
    pq.write_table(pa.table([A, -A], schema=pa.schema(fields)), file := tmp_path / "source.parquet")
    mapped = [
        {"delta.columnMapping.id": i, "delta.columnMapping.physicalName": n} for i, n in enumerate("ab", 1)
    ]
    columns = [
        {"name": n, "type": "double", "nullable": True, "metadata": m}
        for n, m in zip("ab", mapped, strict=True)
    ]
    table = {"id": "0", "format": {"provider": "parquet", "options": {}}, "partitionColumns": []}
    table["schemaString"] = json.dumps({"type": "struct", "fields": columns})
    add = {"path": f"file:{file}", "size": file.stat().st_size, "partitionValues": {}, "dataChange": True}
    actions = [
        {"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}},
        {"metaData": table | {"configuration": {"delta.columnMapping.mode": "id"}}},
        {"add": add | {"modificationTime": 0}},
    ]
    (log := tmp_path / "clone" / "_delta_log").mkdir(parents=True)
    (log / f"{0:020}.json").write_text("\n".join(map(json.dumps, actions)))
    assert_array_equal(values_of(log.parent), np.c_[A, -A])


def test_parts_need_no_suffix_and_a_broken_one_is_named(tmp_path):
    for name, rows in [("000000_0", A[:3]), ("part-1.parquet", A[3:])]:
        pq.write_table(pa.table({"a": rows}), tmp_path / name)
    assert_array_equal(values_of(tmp_path / "*")[:, 0], A)
    (tmp_path / "README").write_text("About these rows")
    assert_array_equal(values_of(tmp_path)[:, 0], A)
    (tmp_path / "000001_0").write_text("1,2")
    with pytest.raises(InputError, match="000001_0 is damaged"):
        opened(tmp_path)


def test_sparks_timestamps_reach_the_year_9999(tmp_path):
    ends = [datetime(9999, 12, 31), datetime(1, 1, 2)]
    old_style = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"to": ends}), path := tmp_path / "t.parquet", **old_style)
    assert values_of(path, columns=("to",))[0, 0] == 253402214400
    assert kept(path, "to", 2) == ends


def test_a_partitions_level_is_its_text_whatever_its_neighbours(tmp_path):
    for store in ("007", "042", "A12", "__HIVE_DEFAULT_PARTITION__"):
        (tmp_path / f"store={store}").mkdir()
        pq.write_table(pa.table({"a": A[:1]}), tmp_path / f"store={store}" / "p.parquet")
    assert opened(tmp_path, all_columns=True).layout.kinds == ("number", "category")
    whole, alone = (
        values_of(path, columns=("store:category",)) for path in (tmp_path, tmp_path / "store=007")
    )
    assert alone[0, 0] == whole[0, 0] != whole[1, 0]
