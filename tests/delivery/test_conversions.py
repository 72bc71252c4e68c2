import shutil

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import bigfkc
from bigfkc import InputError
from tests.support import blobs


def cells_of(n=120):
    x = blobs(n, 3, 3)[0]
    x[5] = np.nan
    return anndata.AnnData(x, pd.DataFrame(index=[f"cell{i}" for i in range(n)]))


@pytest.mark.parametrize(("where", "top"), [("memory", None), ("file", 2), ("file, no copy", 0)])
def test_cells_are_annotated_by_name(tmp_path, rng, where, top):
    cells, file = cells_of(), tmp_path / "cells.h5ad"
    cells.write_h5ad(file)
    result = bigfkc.cluster(
        cells if where == "memory" else file, tmp_path / "out", 3, kernel="linear", top=top
    )
    shutil.rmtree(tmp_path / "out" / "obs_names") if where == "file, no copy" else file.unlink()
    rows = np.r_[5, rng.permutation(np.arange(6, 120))[:50]]
    some = anndata.concat([cells[rows], anndata.AnnData(np.ones((1, 3)), pd.DataFrame(index=["stranger"]))])
    some.obsm["fuzzy_memberships"] = np.zeros((52, 9))
    result.annotate(some, key="fuzzy")
    assert_array_equal(some.obs["fuzzy"].cat.codes, [*result.labels[:][rows], -1])
    assert_array_equal(some.obs["fuzzy_outlier_score"], [*result.outlier_scores[:][rows], np.nan])
    u = some.obsm.get("fuzzy_memberships")
    if top == 0:
        assert u is None
    else:
        u = u.toarray() if top else u
        assert_array_equal(u[1:-1].argmax(axis=1), result.labels[:][rows[1:]])
        assert_array_equal(u[1:-1].max(axis=1), result.memberships[:][rows[1:]].max(axis=1))
    some.write_h5ad(tmp_path / "annotated.h5ad")


def test_cells_that_cannot_be_matched_are_refused(tmp_path):
    cells = cells_of()
    result = bigfkc.cluster(cells, tmp_path / "out", 3, kernel="linear")
    assert_array_equal(result.to_dataframe()["obs_names"], cells.obs_names)
    with pytest.raises(InputError, match="None of these cells"):
        result.annotate(anndata.AnnData(cells.X))
    shutil.rmtree(tmp_path / "out" / "obs_names")
    with pytest.raises(InputError, match="not the very rows"):
        result.annotate(cells[::-1].copy())
    result.annotate(cells)
    assert_array_equal(cells.obs["bigfkc"].cat.codes, result.labels[:])


def test_a_grid_comes_back_as_a_frame_and_as_a_dataset(tmp_path, small_blocks):
    coordinates = {"y": 10.0 * np.arange(20), "x": np.arange(30)}
    scene = xr.DataArray(blobs(600)[0].reshape(20, 30, 4), coordinates, ("y", "x", "band"), "scene")
    scene.chunk(x=10).to_zarr(tmp_path / "scene.zarr", consolidated=False)
    result = bigfkc.cluster(tmp_path / "scene.zarr", tmp_path / "<b>out", 4, kernel="linear")
    frame, dataset = result.to_dataframe(), result.to_xarray()
    assert_array_equal(frame.index, np.arange(600))
    assert_array_equal(frame.filter(like="membership"), result.memberships[:].reshape(600, 4))
    assert_array_equal(frame.set_index(["y", "x"])["label"].unstack(), result.labels[:])
    assert_array_equal(dataset.labels.sel(y=30.0), result.labels[3])
    assert_array_equal(dataset.outlier_scores.values.ravel(), frame["outlier_score"])
    html = result._repr_html_()
    assert "&lt;b&gt;out" in html and all(
        f"<td>{size}</td>" in html for size in result.report["cluster_sizes"]
    )
