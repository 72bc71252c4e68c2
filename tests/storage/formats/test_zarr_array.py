import numpy as np
import pytest
import zarr
from numcodecs import GZip, Zstd
from numpy.testing import assert_array_equal
from zarr.storage import MemoryStore, ZipStore

import bigfkc
from bigfkc.errors import InputError
from tests.storage.formats.reading import opened, read_all, values_of

X = np.random.default_rng(0).random((200, 4)) + 1
LAYOUTS = {
    "c/1/0": {"chunks": (50, 4)},
    "c/1/0 ": {"chunks": (10, 4), "shards": (50, 4)},
    "1.0": {"chunks": (50, 4), "zarr_format": 2, "compressors": GZip()},
}


@pytest.mark.parametrize("n_rows", [49, 51])
def test_a_chunk_that_decodes_to_another_size_is_damaged(n_rows, tmp_path):
    zarr.create_array(tmp_path, data=X, chunks=(50, 4))
    (tmp_path / "c/1/0").write_bytes(Zstd().encode(X[:n_rows]))
    with pytest.raises(InputError, match=r"Chunk c/1/0 of .* is damaged"):
        values_of(tmp_path)


@pytest.mark.parametrize("key", LAYOUTS)
@pytest.mark.parametrize("content", [b"", b"not a chunk"])
def test_a_damaged_chunk_is_named(key, content, tmp_path):
    zarr.create_array(tmp_path, data=X, **LAYOUTS[key])
    (tmp_path / key.strip()).write_bytes(content)
    with pytest.raises(InputError, match=f"Chunk {key.strip()} of .* is damaged"):
        values_of(tmp_path)


@pytest.mark.parametrize("key", LAYOUTS)
def test_absent_chunks_are_counted(key, tmp_path):
    zarr.create_array(tmp_path, data=X, **LAYOUTS[key])
    assert not opened(tmp_path).layout.warnings
    (tmp_path / key.strip()).unlink()
    counts = "5 of 20" if "shards" in LAYOUTS[key] else "1 of 4"
    assert opened(tmp_path).layout.warnings[0].startswith(f"{counts} chunks")


@pytest.mark.parametrize("store", ["folder", "memory", "zip"])
@pytest.mark.parametrize("index_location", [None, "start", "end"])
def test_chunks_that_were_never_written_are_missing_rows_in_any_store(tmp_path, store, index_location):
    stores = {
        "folder": tmp_path / "x",
        "memory": MemoryStore(),
        "zip": ZipStore(tmp_path / "x.zip", mode="w"),
    }
    shards = index_location and {"shape": (50, 4), "index_location": index_location}
    array = zarr.create_array(stores[store], shape=X.shape, dtype=X.dtype, chunks=(10, 4), shards=shards)
    array[:70] = X[:70]
    array[150:] = X[150:]
    result = bigfkc.cluster(
        stores[store] if store == "folder" else array, tmp_path / "out", 2, kernel="linear"
    )
    assert_array_equal(np.flatnonzero(result.labels[:] < 0), np.arange(70, 150))


def test_broken_metadata_is_refused(tmp_path):
    (tmp_path / "zarr.json").write_text("{")
    with pytest.raises(InputError, match="metadata"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("stored", "read"), [("uint16", "uint16"), ("bool", "uint8"), ("float16", "float32")]
)
def test_values_keep_their_type_where_they_can(stored, read, tmp_path):
    zarr.create_array(tmp_path, data=X.astype(stored))
    assert opened(tmp_path).layout.dtype == read
    assert_array_equal(values_of(tmp_path), X.astype(stored))


def test_a_rewritten_array_is_opened_afresh(tmp_path):
    for rows in (X, X[:30, :2]):
        zarr.create_array(tmp_path, data=rows, overwrite=True)
        assert_array_equal(values_of(tmp_path), rows)


def test_a_column_can_hold_the_weights(tmp_path):
    zarr.create_array(tmp_path, data=X)
    source = opened(tmp_path, weights="1")
    assert_array_equal(read_all(source), X[:, [0, 2, 3]])
    assert_array_equal(read_all(source, weights=True), X[:, 1])
