"""What a model declares reaches the store, the exports and the estimators."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.hierarchy import cut_tree, linkage
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc import InputError
from bigfkc.engine import plan
from bigfkc.engine.fitted import Renumbered
from tests.engine.models import Leafy, LeafyCore, groups_of_pairs
from tests.support import blobs, same_result


@pytest.fixture(scope="module")
def leafy(tmp_path_factory):
    x, y = groups_of_pairs()
    x[5] = np.nan
    return bigfkc.cluster(x, tmp_path_factory.mktemp("leafy") / "out", algorithm=LeafyCore()), x, y


@pytest.mark.parametrize(
    ("algorithm", "naive"),
    [
        ("kpcm", lambda model, x: {"typicalities": model.typicalities(x)}),
        ("kifcm", lambda model, x: {"hesitations": model.hesitations(x)}),
        (
            "it2-mkfcm",
            lambda model, x: dict(
                zip(["lower_memberships", "upper_memberships"], model.membership_bounds(x), strict=True)
            ),
        ),
    ],
)
def test_an_algorithms_own_outputs_are_shaped_as_memberships(tmp_path, algorithm, naive):
    x = blobs(150, clusters=3)[0]
    whole = bigfkc.cluster(x, tmp_path / "all", 3, algorithm=algorithm, m=2, params={"starts": 1})
    top = bigfkc.predict(whole, x, tmp_path / "top", top=2)
    for name, expected in naive(whole.model.model, x).items():
        assert_allclose(whole.array(name)[:], expected, atol=1e-6)
        assert_allclose(
            top.array(name)[:], np.take_along_axis(expected, top.membership_clusters[:], 1), atol=1e-6
        )
    assert bigfkc.predict(whole, x, tmp_path / "none", top=0).arrays == ["labels", "outlier_scores"]


def test_declared_outputs_keep_their_type_shape_and_fill(leafy):
    result, x, _ = leafy
    dataset = xr.open_zarr(result.path)
    assert (dataset.leaves.dtype, dataset.offsets.dtype) == (np.int32, np.float64)
    assert (dataset.gaps.dims, dataset.offsets.shape) == (("row", "cluster"), (900, 2))
    assert result.leaves[5] == -1 and np.isnan(result.array("offsets")[5]).all()
    estimator = bigfkc.FuzzyKernelClustering("auto", algorithm=LeafyCore()).fit(x)
    assert estimator.n_clusters_ == 3
    for name in result.arrays:
        assert_array_equal(estimator.predict_array(x, name), result.array(name)[:])


def test_an_output_cannot_take_a_name_of_the_stores(tmp_path, monkeypatch):
    monkeypatch.setattr(Leafy, "outputs", (bigfkc.Output("model"),))
    with pytest.raises(InputError, match="cannot be named 'model'"):
        bigfkc.cluster(groups_of_pairs()[0], tmp_path / "out", algorithm=LeafyCore())


def test_cuts_match_scipys_and_keep_the_models_numbers(rng):
    merges = linkage(rng.random((40, 2)))
    labels = rng.permutation(7)[cut_tree(merges, 7).ravel()]
    tree = bigfkc.ClusterTree(merges[:, :2].astype(int), labels)
    leaf_in = list(range(40))
    for first, _ in tree.merges:
        leaf_in.append(leaf_in[first])
    by_leaves = bigfkc.ClusterTree(np.array(leaf_in)[tree.merges], labels)
    for k in range(1, 41):
        assert adjusted_rand_score(tree.cut(k), cut_tree(merges, k).ravel()) == 1
        assert_array_equal(np.unique(tree.cut(k)), np.arange(k))
        assert_array_equal(by_leaves.cut(k), tree.cut(k))
    assert_array_equal(tree.cut(7), labels)


def test_a_result_is_cut_at_any_level_without_its_input(leafy):
    result, _, y = leafy
    result, usable = bigfkc.open_result(result.path), np.arange(900) != 5
    assert result.report["levels"] == [3, 6]
    assert_array_equal(result.cut(3), result.labels[:])
    assert adjusted_rand_score(y[usable], result.cut(6)[:][usable]) == 1
    assert (result.cut(1)[5], result.cut(1)[6], result.cut(1).shape) == (-1, 0, (900,))
    with pytest.raises(InputError, match="6 leaves"):
        result.cut(7)


@pytest.mark.usefixtures("all_rows_are_new")
def test_renumbering_moves_outputs_and_the_tree_along(leafy, tmp_path):
    result, x, _ = leafy
    model, order = result.model.model, np.array([1, 2, 0])
    moved = Renumbered(model, order)
    said = moved.answer(x[10:])
    assert_array_equal(said.outputs["gaps"], model.answer(x[10:]).outputs["gaps"][:, order])
    assert_array_equal(moved.tree.cut(3)[said.outputs["leaves"]], said.memberships.argmax(1))
    updated = bigfkc.update(result, x, tmp_path / "next", algorithm=LeafyCore())
    assert_array_equal(updated.cut(3), result.labels[:])


def test_a_row_whose_memberships_tie_stays_in_a_leaf_of_its_cluster():
    tree = bigfkc.ClusterTree(np.array([[0, 2], [0, 1]]), np.array([1, 0, 1]))
    assert tree.within(np.array([2, 2, 1]), np.array([1, 0, 1])).tolist() == [2, 1, 0]


def test_an_export_writes_the_layers_and_levels_that_are_asked_for(leafy, tmp_path):
    result, file = leafy[0], tmp_path / "rows.parquet"
    bigfkc.export(result, file)
    assert list(pd.read_parquet(file)) == ["row", "label", *(f"membership_{j}" for j in range(3))]
    bigfkc.export(result, file, layers="certainty,leaf,outlier_score,offsets", level=[6, 2])
    table = pd.read_parquet(file)
    expected = {
        "row": np.arange(900),
        "certainty": result.memberships[:].max(1),
        "leaf": result.leaves[:],
        "outlier_score": result.outlier_scores[:],
        **{f"offsets_{j}": result.array("offsets")[:, j] for j in range(2)},
        **{f"label_{k}": result.cut(k)[:] for k in (6, 2)},
    }
    pd.testing.assert_frame_equal(table, pd.DataFrame(expected))


def test_what_a_result_lacks_or_has_lost_is_refused_by_name(tmp_path):
    file = tmp_path / "rows.csv"
    result = bigfkc.cluster(blobs(200)[0], tmp_path / "out", 4, kernel="linear")
    for options, cause in [
        ({"level": 2}, "no cluster tree.*Fit again"),
        ({"layers": "lable"}, "Did you mean 'label'"),
        ({"memory": "50MiB"}, "Raise --memory"),
    ]:
        with pytest.raises(InputError, match=cause):
            bigfkc.export(result, file, **options)
    shutil.rmtree(tmp_path / "out/memberships")
    with pytest.raises(InputError, match="memberships"):
        bigfkc.export(result, file)
    bigfkc.export(result, file, layers="label")
    (tmp_path / "out/labels/zarr.json").write_text("{")
    with pytest.raises(InputError, match="lost its labels"):
        bigfkc.open_result(result.path).labels  # noqa: B018
    with pytest.raises(InputError, match="of its labels"):
        bigfkc.write_report(result.path, tmp_path / "page.html")


def test_an_export_clears_what_a_killed_one_left(leafy, tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr("pathlib.Path.replace", lambda *_: None)
        killed.setattr("pathlib.Path.unlink", lambda *_, **__: None)
        bigfkc.export(leafy[0], tmp_path / "a.csv")
        bigfkc.export(leafy[0], tmp_path / "b.csv")
    bigfkc.export(leafy[0], tmp_path / "a.csv")
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".csv", ".partial"]


def test_a_model_that_writes_more_than_planned_gets_smaller_blocks(leafy, tmp_path, monkeypatch):
    whole, x, _ = leafy
    monkeypatch.setattr(plan, "MIB", 0)
    result = bigfkc.cluster(x, tmp_path / "out", 3, algorithm=LeafyCore())
    assert (whole.report["blocks_labelled"], result.report["blocks_labelled"]) == (1, 3)
    assert_array_equal(result.array("gaps")[:], whole.array("gaps")[:])
    (tmp_path / "out/gaps/c/1/0").unlink()
    assert bigfkc.cluster(x, tmp_path / "out", 3, algorithm=LeafyCore()).report["blocks_labelled"] == 1


def test_a_killed_fit_resumes_after_its_last_stage(leafy, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    class Killing(bigfkc.Progress):
        def begin(self, phase, total, done=0):
            if phase == "merging":
                raise Killed

    whole, x, _ = leafy
    with pytest.raises(Killed):
        bigfkc.cluster(x, tmp_path / "out", algorithm=LeafyCore(), progress=Killing())
    monkeypatch.delattr(LeafyCore, "cells")
    assert same_result(bigfkc.cluster(x, tmp_path / "out", algorithm=LeafyCore(), workers=2), whole)
