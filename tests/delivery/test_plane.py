import json
import re

import anndata
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.manifold import trustworthiness
from sklearn.neighbors import KNeighborsClassifier

import bigfkc
from bigfkc.delivery.tsne import embed_in_plane
from tests.support import blobs, stored


@pytest.mark.parametrize("n_points", [60, 1700])
def test_the_plane_keeps_neighbours_better_than_principal_components_do(n_points):
    points = PCA(30, random_state=0).fit_transform(load_digits().data[:n_points])
    assert trustworthiness(points, embed_in_plane(points)) > 0.96 > trustworthiness(points, points[:, :2])


def test_equal_points_get_finite_places(rng):
    assert np.isfinite(embed_in_plane(rng.normal(size=(3, 5)).repeat(50, axis=0))).all()


def exported_places(result, file):
    bigfkc.export(result, file, layers="map")
    return pd.read_parquet(file)[["map_x", "map_y"]].to_numpy()


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    x = load_digits().data
    x[5, 0] = np.nan
    result = bigfkc.cluster(stored(folder / "x", x[:1200], 500), folder / "fit")
    return x, result, exported_places(result, folder / "places.parquet")


def test_new_rows_and_edits_keep_the_plane(digits, tmp_path, small_blocks):
    x, result, places = digits
    assert np.isnan(places).any(axis=1).nonzero()[0].tolist() == [5]
    predicted = bigfkc.predict(bigfkc.edit(result, merge=[0, 1]), stored(tmp_path / "x", x[::-1]))
    again = exported_places(predicted, tmp_path / "places.parquet")[::-1]
    assert_array_equal(again[:1200], places)
    classes = load_digits().target
    assert (
        KNeighborsClassifier().fit(again[6:1200], classes[6:1200]).score(again[1200:], classes[1200:]) > 0.88
    )
    assert len(np.unique(again, axis=0)) > 0.99 * len(x)


def test_the_page_and_the_plot_show_the_exported_places(digits, tmp_path):
    _, result, places = digits
    bigfkc.write_report(result, tmp_path / "page.html")
    points = json.loads(
        re.search('application/json">(.*?)</script>', (tmp_path / "page.html").read_text())[1]
    )["points"]
    for axis, name in enumerate("xy"):
        assert np.corrcoef(points[name], places[points["rows"], axis])[0, 1] > 0.9999
    drawn = result.plot(Figure().subplots()).collections[0].get_offsets()
    assert set(map(tuple, drawn)) == set(map(tuple, np.delete(places, 5, axis=0)))


def test_cells_get_their_places_or_their_own_umap(tmp_path, rng):
    cells = anndata.AnnData(blobs(300)[0])
    cells.write_h5ad(tmp_path / "cells.h5ad")
    result = bigfkc.cluster(tmp_path / "cells.h5ad", None, 4)
    result.annotate(some := cells[::-2].copy())
    assert_array_equal(some.obsm["bigfkc_map"], exported_places(result, tmp_path / "places.parquet")[::-2])
    (tmp_path / "cells.h5ad").unlink()
    result.annotate(some)
    assert "bigfkc_map" not in some.obsm

    cells.obsm["X_umap"] = rng.normal(size=(300, 2)).astype(np.float32)
    bigfkc.cluster(cells, None, 4).annotate(cells)
    assert_array_equal(cells.obsm["bigfkc_map"], cells.obsm["X_umap"])
