"""Raw counts: the recipe, samples that lack genes, and markers."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc.engine.counts import Proportions

KIND = np.arange(450) % 3


@pytest.fixture(scope="module")
def cells():
    """Each kind has 20 genes of its own. The first is sequenced deepest, and depths vary within each."""
    rng = np.random.default_rng(0)
    rates = np.where(np.arange(200) // 20 == KIND[:, None], 12.0, 3.0)
    depths = rng.choice([1, 3], (450, 1)) * np.where(KIND == 0, 4, 1)[:, None]
    x = scipy.sparse.csr_matrix(rng.poisson(rates * depths).astype(np.float32))
    return anndata.AnnData(x, var=pd.DataFrame(index=[f"g{i}" for i in range(200)]))


@pytest.fixture(scope="module")
def fitted(cells, tmp_path_factory):
    return bigfkc.cluster(cells, tmp_path_factory.mktemp("counts") / "fit", 3, kernel="linear")


def test_normalising_follows_the_formula_and_stays_sparse(cells):
    x = cells.X.toarray().astype(float)
    step = Proportions.fit(scipy.sparse.csr_array(x), np.full(450, 1 / 450))
    assert_allclose(step(x).toarray(), np.minimum(1e4 * x / x.sum(axis=1, keepdims=True), step.ceilings))


def simulate(rng, depths, n_cells):
    """Return counts of four types at these depths, and the types. Rows after `n_cells` are ambient."""
    rates = rng.lognormal(0, 1.3, 600) * np.where(rng.random((4, 600)) < 0.08, 4, 1)
    rates /= rates.sum(axis=1, keepdims=True)
    types = rng.integers(4, size=n_cells)
    rates = np.r_[rates[types], np.tile(rates.mean(axis=0), (len(depths) - n_cells, 1))]
    return anndata.AnnData(scipy.sparse.csr_matrix(rng.poisson(rates * depths[:, None]), dtype="f4")), types


def test_types_do_not_split_by_depth(rng):
    cells, types = simulate(rng, rng.choice([500, 5000], 600), 600)
    assert adjusted_rand_score(types, bigfkc.cluster(cells).labels[:]) > 0.95


def test_nearly_empty_barcodes_are_skipped_in_a_fit_and_by_its_model(rng, tmp_path):
    cells, types = simulate(rng, np.r_[np.full(400, 2000), rng.lognormal(2.5, 0.7, 3000)], 400)
    result = bigfkc.cluster(cells, tmp_path / "fit")
    labels = result.labels[:]
    assert adjusted_rand_score(types, labels[:400]) > 0.95
    assert np.mean(labels[400:] == -1) > 0.99
    assert any("nearly empty" in warning for warning in result.report["warnings"])
    assert_array_equal(bigfkc.predict(result, cells, tmp_path / "new").labels[:], labels)
    bigfkc.write_report(result, tmp_path / "page.html", input=cells)


def test_counts_cluster_by_kind_and_means_keep_their_units(cells, fitted, tmp_path):
    labels = fitted.labels[:]
    assert adjusted_rand_score(KIND, labels) == 1
    assert_allclose(fitted.report["feature_means"][0], cells.X.toarray()[labels == 0].mean(axis=0), rtol=1e-5)
    dense = bigfkc.cluster(cells.X.toarray(), tmp_path / "dense", 3, kernel="linear", scale="counts")
    assert_array_equal(dense.labels[:], labels)


def test_a_sample_may_lack_some_genes_but_not_most(cells, fitted, tmp_path, rng):
    fewer = cells[:, rng.permutation(200)[:140]].copy()
    found = bigfkc.predict(fitted, fewer, tmp_path / "fewer")
    assert_array_equal(found.labels[:], fitted.labels[:])
    assert any("lacks 60 of the model's 200 genes" in warning for warning in found.report["warnings"])
    assert found.report["feature_means"][0].count(None) == 60
    bigfkc.write_report(found, tmp_path / "page.html", input=fewer)
    updated = bigfkc.update(fitted, fewer, tmp_path / "updated")
    assert_array_equal(bigfkc.predict(updated, cells, tmp_path / "again").labels[:], fitted.labels[:])
    with pytest.raises(bigfkc.InputError, match="lacks 120 of"):
        bigfkc.predict(fitted, cells[:, :80].copy(), tmp_path / "most")


def test_normalised_cells_are_not_quietly_taken_for_counts(cells, fitted, tmp_path):
    logged = anndata.AnnData(cells.X.log1p(), var=cells.var)
    with pytest.raises(bigfkc.InputError, match="does not hold integers"):
        bigfkc.predict(fitted, logged, tmp_path / "out")


def test_the_genes_and_components_are_chosen_afresh_within_a_cluster(cells, fitted, tmp_path):
    inside = bigfkc.cluster(cells, tmp_path / "out", 2, within=f"{fitted.path}:0", kernel="linear")
    counts = cells.X[fitted.labels[:] == 0].toarray()
    shares = (counts / counts.sum(axis=1, keepdims=True)).mean(axis=0)
    assert_allclose(inside.model.preparation.find_step(Proportions).shares, shares, atol=1e-6)


def test_an_estimator_takes_cells_in_memory_and_matches_their_genes(cells):
    fit = bigfkc.FuzzyKernelClustering(3, kernel="linear").fit(cells)
    assert adjusted_rand_score(KIND, fit.labels_) == 1
    assert_array_equal(fit.predict(cells[:, ::-1].copy()), fit.labels_)


def test_depth_makes_no_gene_a_marker(cells, fitted):
    deep = fitted.labels[0]
    (trait,) = bigfkc.describe(fitted, using="g30", input=cells)["clusters"][deep]["traits"]
    assert trait["direction"] != "high"
    traits = bigfkc.describe(fitted, input=cells)["clusters"][deep]["traits"]
    assert all(int(trait["column"][1:]) < 20 for trait in traits)


def test_negative_values_are_refused_as_counts(tmp_path, rng):
    with pytest.raises(bigfkc.InputError, match="taken as counts"):
        bigfkc.cluster(rng.normal(size=(50, 5)), tmp_path / "out", 2, scale="counts")
