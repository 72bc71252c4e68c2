import copy
import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bigfkc import FuzzyKernelClustering
from tests.support import blobs, stored


@pytest.mark.parametrize("kind", ["zarr", "dask", "csv"])
def test_a_fit_on_data_outside_memory_pickles_with_its_labels(tmp_path, kind):
    x = blobs(300)[0]
    np.savetxt(tmp_path / "x.csv", x, delimiter=",")
    inputs = {
        "zarr": stored(tmp_path / "x", x),
        "dask": da.from_array(x, 100).map_blocks(lambda block: block),
        "csv": tmp_path / "x.csv",
    }
    fit = FuzzyKernelClustering(4, kernel="linear").fit(inputs[kind])
    labels, content = np.asarray(fit.labels_), pickle.dumps(fit)
    assert_array_equal(copy.copy(fit).labels_, labels)
    del fit
    assert_array_equal(pickle.loads(content).labels_, labels)
    assert_array_equal(pickle.loads(content).predict(x), labels)


def test_masked_values_are_missing_whatever_lies_under_them():
    x = np.ma.masked_array(blobs(300)[0].astype(np.int16))
    x[::10, 2] = 9999
    x[::10, 2] = np.ma.masked
    fit = FuzzyKernelClustering(4, kernel="linear").fit(x)
    assert_array_equal(fit.labels_ == -1, x.mask.any(axis=1))
    assert fit.cluster_centers_.max() < 20
    assert np.isnan(fit.score_samples(x)[::10]).all()


def test_far_rows_have_the_lowest_scores():
    x = blobs(300)[0]
    fit = FuzzyKernelClustering(4, kernel="linear").fit(x)
    assert -1 <= fit.score_samples(x[:5] + 40).max() < fit.score_samples(x).min()
