import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import bigfkc
from bigfkc import OKFCM, FuzzyKernelClustering, RseKFCM, RseRFCMK, SpKFCM, SpRFCMK
from bigfkc.estimators import EXPECTED_FAILED_CHECKS
from bigfkc.options import Options
from tests.support import blobs, stored


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [FuzzyKernelClustering, RseKFCM, RseRFCMK, SpKFCM, SpRFCMK, OKFCM])
def test_scikit_learns_checks_pass(kind):
    outcomes = check_estimator(kind(), expected_failed_checks=EXPECTED_FAILED_CHECKS)
    assert {o["check_name"] for o in outcomes if o["status"] == "xfail"} <= set(EXPECTED_FAILED_CHECKS)


def test_the_defaults_and_the_answers_are_the_command_lines(tmp_path):
    params = FuzzyKernelClustering().get_params()
    for name in params.keys() - {"n_clusters", "random_state", "params"}:
        assert params[name] == Options.model_fields[name].default
    x = blobs(500)[0]
    x[3] = np.nan
    estimator, result = FuzzyKernelClustering(4).fit(x), bigfkc.cluster(x, tmp_path / "out", 4)
    assert_array_equal(estimator.labels_, result.labels[:])
    assert_array_equal(estimator.predict_proba(x), result.memberships[:])
    assert_allclose(-estimator.score(x), result.statistics.objective)


def test_the_linear_kernel_gives_euclidean_distances_to_the_centres():
    x = blobs(500)[0] * 1000
    estimator = FuzzyKernelClustering(4, kernel="linear").fit(x)
    expected = np.linalg.norm(x[:, None] - estimator.cluster_centers_, axis=2)
    assert_allclose(estimator.transform(x), expected, rtol=1e-3)
    assert_allclose(
        estimator.score(x), -(estimator.predict_proba(x) ** estimator.model_.m * expected**2).sum(), rtol=1e-3
    )


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("kind", ["zarr", "columns", "dask", "cluster"])
def test_chunked_input_gives_lazy_answers(tmp_path, request, kind):
    x = blobs(1100)[0]
    chunks = (1100, 1) if kind == "columns" else (100, 4)
    data = (
        da.from_array(x, chunks)
        if kind == "dask"
        else zarr.open_array(stored(tmp_path / "x", x, chunks=chunks))
    )
    scheduler = request.getfixturevalue("dask_client") if kind == "cluster" else None
    eager = RseKFCM(4, sample_size=200).fit(x)
    lazy = clone(RseKFCM(4, sample_size=200, scheduler=scheduler)).fit(data)
    for got, expected in [(lazy.labels_, eager.labels_), (lazy.transform(data), eager.transform(x))]:
        assert isinstance(got, da.Array)
        assert_array_equal(got.compute(scheduler=scheduler), expected)
    assert_array_equal(lazy.predict(x), eager.labels_)


@pytest.mark.parametrize("kind", [SpKFCM, SpRFCMK, OKFCM])
def test_partial_fit_learns_from_batches_sorted_by_class(kind):
    x, y = blobs(1200, ordered=True)
    estimator = kind(4, sample_size=200)
    for batch in np.split(x, 6):
        estimator = pickle.loads(pickle.dumps(estimator.partial_fit(batch)))
    assert adjusted_rand_score(y, estimator.predict(x)) > 0.99
    assert_allclose(estimator.model_.summary.weights.sum(), 1200)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, scipy.sparse.coo_matrix])
def test_frames_and_sparse_matrices_give_the_arrays_labels(container):
    x = blobs(300)[0]
    assert_array_equal(
        FuzzyKernelClustering(4).fit_predict(container(x)), FuzzyKernelClustering(4).fit_predict(x)
    )


def test_it_can_be_tuned_in_a_pipeline():
    x, y = blobs(300)
    pipeline = make_pipeline(StandardScaler(), RseKFCM()).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"rsekfcm__n_clusters": [2, 4, 7]}, scoring="adjusted_rand_score", cv=2)
    assert search.fit(pd.DataFrame(x, columns=list("abcd")), y).best_params_ == {"rsekfcm__n_clusters": 4}
