import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from anndata import AnnData
from numpy.testing import assert_array_equal

from bigfkc.errors import InputError
from tests.storage.formats.reading import opened, read_all, values_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X = sp.random(90, 6, 0.3, "csr", rng=0).toarray()


@pytest.fixture(params=["h5ad", "zarr", "object"])
def cells(request, tmp_path):
    data = AnnData(X, obs={"size": np.arange(90.0)}, layers={"counts": sp.csr_matrix(2 * X)})
    data.obsm = {"X_pca": X[:, :2], "scores": pd.DataFrame({"b": X[:, 1], "a": X[:, 0]}, data.obs_names)}
    if request.param == "object":
        return data
    getattr(data, f"write_{request.param}")(path := tmp_path / f"cells.{request.param}")
    return path


def test_each_matrix_can_be_chosen(cells):
    for array, expected in {
        None: X,
        "layers/counts": 2 * X,
        "obsm/X_pca": X[:, :2],
        "obsm/scores": X[:, [1, 0]],
    }.items():
        source = opened(cells, array=array, weights="size")
        assert_array_equal(read_all(source), expected)
        assert_array_equal(read_all(source, weights=True), np.arange(90))
    assert opened(cells, array="layers/counts").layout.sparse_density == pytest.approx(0.3)


def test_a_mistyped_matrix_gets_the_list(cells):
    with pytest.raises(InputError, match=r"Did you mean 'obsm/X_pca'.*layers/counts"):
        opened(cells, array="X_pca")


def test_an_index_outside_the_matrix_is_damage(tmp_path):
    AnnData(sp.csr_matrix(X)).write_h5ad(tmp_path / "x.h5ad")
    with h5py.File(tmp_path / "x.h5ad", "r+") as file:
        file["X/indices"][3] = 99
    with pytest.raises(InputError, match="damaged"):
        values_of(tmp_path / "x.h5ad")


def test_repeated_entries_are_summed_without_changing_the_callers_matrix():
    matrix = sp.csr_array(([1.0, 2.0, 4.0], [1, 0, 1], [0, 3]), shape=(1, 2))
    assert_array_equal(values_of(matrix), [[2, 5]])
    assert matrix.data.tolist() == [1, 2, 4]
