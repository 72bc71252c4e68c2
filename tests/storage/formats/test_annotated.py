import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from anndata import AnnData
from anndata.io import write_elem
from numpy.testing import assert_array_equal

from bigfkc.errors import InputError
from bigfkc.storage.blocks import Box
from bigfkc.storage.columns import open_named_columns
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


@pytest.fixture
def counted(rng):
    x = sp.csr_matrix(rng.poisson(2, (40, 120)), dtype="f4")
    obs = pd.DataFrame({"donor": pd.Categorical(["a", "b"] * 20)}, [f"c{i}" for i in range(40)])
    return AnnData(x, obs, pd.DataFrame(index=[f"g{i}" for i in range(120)]), layers={"counts": x})


def assert_named(path, array):
    layout = opened(path, array=array).layout
    assert layout.holds_counts
    assert layout.feature_names[:2] == ("g0", "g1")
    cells = open_named_columns(path, (40,), ()).open_reader(["donor", "obs_names"])(Box((0,), (2,)))
    assert cells["donor"].to_pylist() == ["a", "b"]
    assert cells["obs_names"].to_pylist() == ["c0", "c1"]


def test_counts_may_hold_some_fractions_but_normalised_values_are_not_counts(counted):
    counted.X.data[::10] += 0.5
    assert opened(counted).layout.holds_counts
    counted.X = counted.X.multiply(1e4 / counted.X.sum(axis=1)).tocsr()
    assert not opened(counted).layout.holds_counts


@pytest.mark.parametrize("array", ["mod/rna", "mod/rna/X", "mod/rna/layers/counts"])
def test_a_modality_of_mudata_is_read_as_anndata(counted, tmp_path, array):
    with h5py.File(tmp_path / "x.h5mu", "w") as file:
        write_elem(file.create_group("mod"), "rna", counted)
        write_elem(file["mod"], "protein", counted[:10, :5].copy())
    assert_named(tmp_path / "x.h5mu", array)


def test_numbered_columns_and_layers_get_their_names(counted, tmp_path):
    counted.write_h5ad(tmp_path / "x.h5ad")
    with h5py.File(tmp_path / "x.h5ad", "r+") as file:
        for frame, names in ((file["obs"], ["donor"]), (file["var"], [])):
            for position, name in enumerate(["_index", *names]):
                frame.move(name, f"column_{position}")
            write_elem(frame, "columns", np.array(["", *names], object))
            del frame.attrs["_index"], frame.attrs["column-order"]
            frame.attrs.update({"encoding-version": "0.3.0", "df:index": 0})
        file.move("layers/counts", "layers/item_0")
        write_elem(file["layers"], "keys", np.array(["counts"], object))
        file["layers"].attrs["encoding-version"] = "0.2.0"
    assert_named(tmp_path / "x.h5ad", "layers/counts")


@pytest.mark.parametrize("group", ["matrix", "GRCh38"])
def test_a_cell_ranger_matrix_is_refused_with_a_way_to_convert_it(tmp_path, group):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for part in ("barcodes", "data", "indices", "indptr"):
            file[f"{group}/{part}"] = np.arange(3)
    with pytest.raises(InputError, match="read_10x_h5"):
        opened(tmp_path / "x.h5")
