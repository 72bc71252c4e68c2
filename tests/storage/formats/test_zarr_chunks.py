import numcodecs
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec

from bigfkc.errors import InputError
from bigfkc.storage.formats.zarr_arrays import PlainChunks
from tests.storage.formats.reading import values_of

X = np.random.default_rng(0).integers(1, 30_000, (23, 7, 5))
PLAIN = [
    {},
    {"compressors": None, "dtype": "uint8"},
    {"compressors": BloscCodec(), "chunk_key_encoding": {"name": "v2"}},
    {"compressors": GzipCodec(), "serializer": BytesCodec(endian="big")},
    {"zarr_format": 2, "dtype": ">i2"},
    {"zarr_format": 2, "compressors": numcodecs.Blosc(), "dtype": "bool"},
    {"zarr_format": 2, "compressors": None, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
]
UNUSUAL = [
    {"shards": (10, 6, 4)},
    {"filters": TransposeCodec(order=(2, 1, 0))},
    {"compressors": Crc32cCodec()},
    {"zarr_format": 2, "order": "F"},
    {"zarr_format": 2, "filters": numcodecs.Delta("<f4")},
    {"zarr_format": 2, "compressors": numcodecs.LZMA()},
]


def stored(folder, dtype="float32", **how):
    array = zarr.create_array(folder, shape=X.shape, chunks=(5, 3, 4), dtype=dtype, **how)
    array[:] = X.astype(dtype)
    return zarr.open_array(folder)


@pytest.mark.parametrize("how", PLAIN)
def test_any_box_reads_as_zarr_reads_it(how, tmp_path):
    array, rng = stored(tmp_path, **how), np.random.default_rng(0)
    chunks = PlainChunks.from_array(array, tmp_path)
    for _ in range(20):
        slices = tuple(slice(*np.sort(rng.integers(n + 1, size=2)).tolist()) for n in X.shape)
        assert_array_equal(chunks.read(slices), array[slices])


@pytest.mark.parametrize("how", UNUSUAL)
def test_other_encodings_are_left_to_zarr(how, tmp_path):
    assert PlainChunks.from_array(stored(tmp_path, **how), tmp_path) is None
    assert_array_equal(values_of(tmp_path), X.reshape(-1, 5))


def test_a_valid_stream_of_the_wrong_length_is_damage(tmp_path):
    stored(tmp_path)
    (tmp_path / "c/1/0/0").write_bytes(numcodecs.Zstd().encode(bytes(16)))
    with pytest.raises(InputError, match="Chunk c/1/0/0"):
        values_of(tmp_path)
