import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from anndata import AnnData
from numpy.testing import assert_array_equal

from bigfkc.storage.formats import gridded, sparse
from bigfkc.storage.inputs import open_source
from bigfkc.storage.places.location import locate
from tests.storage.formats.reading import blocks_of, opened, read_all

X = np.random.default_rng(0).random((23, 31, 5))


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(gridded, "TILE_BYTES", 1)
    return open_source(zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(17, 31, 2)))


def test_a_finished_copy_is_reused(source, tmp_path):
    where = locate(tmp_path / "staged")
    assert "decoded 9 times" in source.staging_reason(blocks_of(source))
    source.stage(where, blocks_of(source))
    before = set(where.entries())
    assert_array_equal(read_all(source.stage(where, blocks_of(source))), X.reshape(-1, 5))
    assert set(where.entries()) == before


@pytest.mark.parametrize("lost", ["zarr.json", "values/c/1/0/1"])
def test_an_unfinished_or_damaged_copy_is_redone(source, tmp_path, lost):
    where = locate(tmp_path / "staged")
    source.stage(where, blocks_of(source))
    (where.path / lost).unlink()
    assert_array_equal(read_all(source.stage(where, blocks_of(source))), X.reshape(-1, 5))


def test_csc_is_turned_in_runs_with_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(sparse, "RUN_ENTRIES", 100)
    x = sp.random(300, 40, 0.05, "csc", rng=0)
    AnnData(x, obs={"w": np.arange(300.0)}).write_h5ad(tmp_path / "x.h5ad")
    source = opened(tmp_path / "x.h5ad", weights="w", columns=("30", "2"))
    staged = source.stage(locate(tmp_path / "staged"), blocks_of(source))
    assert_array_equal(read_all(staged), x.toarray()[:, [30, 2]])
    assert_array_equal(read_all(staged, weights=True), np.arange(300))
