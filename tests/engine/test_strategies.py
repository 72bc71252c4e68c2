import sys
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc.options import METHODS
from bigfkc.storage.formats.zarr_arrays import ZarrArray, iter_chunks
from tests.support import blobs, same_result, stored

pytestmark = pytest.mark.usefixtures("small_blocks")
cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as a core in a script or a notebook travels

WAYS = {
    "exact": {"strategy": "exact"},
    "rse": {"strategy": "rse"},
    "progressive": {"strategy": "rse", "sampling": "progressive"},
    "importance": {"strategy": "rse", "sampling": "importance"},
    "rare": {"strategy": "rse", "sampling": "rare"},
    "sp": {"strategy": "sp"},
    "online": {"strategy": "online"},
    "sp-medoids": {"strategy": "sp", "prototypes": "medoids"},
    "online-medoids": {"strategy": "online", "prototypes": "medoids"},
}
SIZES = {"sample_size": 300, "batch_size": 150}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@dataclass(frozen=True, eq=False)
class Means(bigfkc.Model, name="test-means"):
    means: np.ndarray
    most_points: int
    total_weight: float

    @property
    def n_clusters(self):
        return len(self.means)

    def sq_distances(self, rows):
        return ((rows[:, None] - self.means) ** 2).sum(axis=2)


class FarthestMeans(bigfkc.Core):
    def fit(self, problem, *, start, rng):
        x, w = problem.points.astype(float), problem.weights
        means = x[:1]
        while len(means) < problem.n_clusters:
            means = np.r_[means, x[[Means(means, 0, 0).sq_distances(x).min(1).argmax()]]]
        labels = Means(means, 0, 0).sq_distances(x).argmin(1)
        means = np.array([np.average(x, axis=0, weights=w * (labels == j)) for j in range(len(means))])
        return Means(means, max(len(x), start.most_points if start else 0), w.sum())


@each_way
def test_a_users_core_pairs_with_every_strategy_here_and_on_workers(tmp_path, dask_client, way):
    x, y = blobs(4000)
    source, options = stored(tmp_path / "x", x), {"algorithm": FarthestMeans(), **SIZES, **way}
    here = bigfkc.cluster(source, tmp_path / "here", 4, workers=1, **options)
    there = bigfkc.cluster(source, tmp_path / "there", 4, scheduler=dask_client, **options)
    assert adjusted_rand_score(y, here.labels[:]) > 0.99
    assert same_result(here, there)
    model = bigfkc.open_result(tmp_path / "there").model.model
    assert model.most_points <= (4000 if way["strategy"] == "exact" else 450)
    assert_allclose(model.total_weight, 4000, rtol=0.15 if "sampling" in way else 1e-6)


@each_way
@pytest.mark.parametrize("kernel", ["graph", "rbf"])
def test_every_strategy_finds_blobs_and_skips_holes(tmp_path, way, kernel):
    x, y = blobs(1500)
    x[200:400], x[::7, 1], x[5, 0] = np.nan, np.nan, np.inf
    usable = np.isfinite(x).all(axis=1)
    result = bigfkc.cluster(x, tmp_path / "out", 4, kernel=kernel, scale="standard", **SIZES, **way)
    labels, u = result.labels[:], result.memberships[:]
    assert_array_equal(labels >= 0, usable)
    assert np.isnan(u[~usable]).all()
    assert_allclose(u[usable].sum(1), 1, atol=1e-5)
    assert_array_equal(u[usable].argmax(1), labels[usable])
    assert adjusted_rand_score(y[usable], labels[usable]) > 0.98
    assert result.report["rows_skipped"] == (~usable).sum()
    assert result.report["cluster_sizes"] == np.bincount(labels[usable]).tolist()


@pytest.mark.parametrize("method", METHODS)
def test_every_method_copes_with_a_file_sorted_by_class(tmp_path, method):
    x, y = blobs(4000, clusters=12, ordered=True)
    result = bigfkc.cluster(x, tmp_path / "out", 12, method=method.upper(), **SIZES)
    assert adjusted_rand_score(y, result.labels[:]) > 0.98


@pytest.mark.parametrize("way", ["importance", "rare", "sp", "online"])
def test_a_tiny_distant_group_survives(tmp_path, way):
    x, _ = blobs(12_000, clusters=3)
    x[7000:7004] += 400
    labels = bigfkc.cluster(x, tmp_path / "out", 4, kernel="linear", **SIZES, **WAYS[way]).labels[:]
    assert np.flatnonzero(labels == labels[7000]).tolist() == [7000, 7001, 7002, 7003]


@pytest.mark.parametrize("way", ["exact", "rse", "importance", "rare"])
def test_chunking_and_dtype_change_nothing(tmp_path, rng, way):
    x = rng.integers(100, size=(1500, 3))
    inputs = [
        x.astype(np.uint8),
        stored(tmp_path / "v2", x.astype(np.float64), chunks=(1500, 1), zarr_format=2),
        stored(tmp_path / "shards", x.astype(np.float32), chunks=(13, 2), shards=(130, 4)),
        scipy.sparse.csr_array(x),
    ]
    options = {"kernel": "rbf", "scale": "standard", "sample_size": 300, **WAYS[way]}
    first, *others = (bigfkc.cluster(data, tmp_path / f"o{i}", 5, **options) for i, data in enumerate(inputs))
    for other in others:
        assert_array_equal(other.memberships[:], first.memberships[:])


@pytest.mark.parametrize("way", ["rse", "sp", "online"])
def test_every_scheduler_gives_the_same_result(tmp_path, rng, dask_client, way):
    source = stored(tmp_path / "x", rng.random((4000, 3)))  # no structure, so any drift shows
    hows = [
        {"workers": 1},
        {"workers": 3},
        {"scheduler": "processes"},
        {"scheduler": dask_client.scheduler.address},
    ]
    options = {**SIZES, **WAYS[way]}
    first, *others = (
        bigfkc.cluster(source, tmp_path / f"o{i}", 5, **options, **how) for i, how in enumerate(hows)
    )
    assert all(same_result(first, other) for other in others)


@pytest.mark.parametrize("way", ["exact", "rse", "sp"])
def test_a_weight_acts_as_repeats(tmp_path, rng, way):
    x, repeats = rng.random((100, 2)), rng.integers(4, size=100)
    options = {"kernel": "rbf", **WAYS[way]}
    weighted = bigfkc.cluster(x, tmp_path / "a", 3, weights=repeats, **options)
    repeated = bigfkc.cluster(x.repeat(repeats, axis=0), tmp_path / "b", 3, **options)
    assert_array_equal(weighted.memberships[:].repeat(repeats, axis=0), repeated.memberships[:])
    assert_allclose(
        weighted.report["indices"]["objective"], repeated.report["indices"]["objective"], rtol=1e-5
    )


@pytest.mark.parametrize(("way", "passes"), [("exact", 1), ("rse", 2), ("sp", 2), ("online", 2)])
@pytest.mark.parametrize("k", [4, "2:6"])
def test_the_data_is_read_no_more_often_than_planned(tmp_path, monkeypatch, way, passes, k):
    source, reads, read = stored(tmp_path / "x", blobs(1000)[0]), [], ZarrArray.read

    def counted(array, slices):
        reads.append(len(list(iter_chunks(slices, array.chunks))))
        return read(array, slices)

    monkeypatch.setattr(ZarrArray, "read", counted)
    monkeypatch.setattr("bigfkc.jobs.inventory._MAX_CHEAP_BYTES", 0)  # as if the input were large
    options = {"sampling": "uniform", **SIZES, **WAYS[way]}
    assert bigfkc.cluster(source, tmp_path / "out", k, **options).report["n_clusters"] == 4
    assert sum(reads) == 10 * passes


def test_progressive_sampling_stops_early_on_easy_data(tmp_path):
    result = bigfkc.cluster(blobs(6000)[0], tmp_path / "out", 4, sample_size=5000, **WAYS["progressive"])
    assert len(result.model.summary) == 1000


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_approx_reaches_the_solution_on_all_the_rows(tmp_path, kernel):
    x, options = (
        blobs(1800, features=2, clusters=3)[0] / [1, 3],
        {"kernel": kernel, "m": 2, "sample_size": 40},
    )
    options |= {"gamma": 0.01} if kernel == "rbf" else {}
    exact, sampled, refined = (
        np.sort(bigfkc.cluster(x, tmp_path / strategy, 3, strategy=strategy, **options).memberships[:])
        for strategy in ("exact", "rse", "approx")
    )
    assert np.abs(refined - exact).mean() < min(1e-3, np.abs(sampled - exact).mean() / 5)


@pytest.mark.parametrize("kernel", ["graph", "cosine"])
def test_wide_rows_give_the_same_clusters_dense_and_sparse(tmp_path, rng, kernel):
    y = rng.integers(3, size=400)
    x = (rng.random((400, 2100)) < np.where(np.arange(2100) // 100 == y[:, None], 0.4, 0.01)).astype(
        np.float32
    )
    dense = bigfkc.cluster(x, tmp_path / "a", 3, kernel=kernel)
    sparse = bigfkc.cluster(scipy.sparse.csr_array(x), tmp_path / "b", 3, kernel=kernel)
    assert adjusted_rand_score(y, sparse.labels[:]) == 1
    assert_array_equal(dense.labels[:], sparse.labels[:])
    assert_allclose(sparse.statistics.feature_means[0], x[sparse.labels[:] == 0].mean(0), atol=1e-6)


@pytest.mark.parametrize(("scale", "offset"), [(1e-25, 0), (1e25, 0), (10, 6e6)])
@pytest.mark.parametrize("way", ["rse", "sp"])
@pytest.mark.parametrize("kernel", ["graph", "rbf", "linear"])
def test_units_do_not_matter(tmp_path, scale, offset, way, kernel):
    x, y = blobs(1000)
    rows = (x * scale + offset).astype(np.float32)
    result = bigfkc.cluster(rows, tmp_path / "out", 4, kernel=kernel, **SIZES, **WAYS[way])
    assert adjusted_rand_score(y, result.labels[:]) > 0.99


def test_a_mostly_masked_input_still_gets_a_pilot(tmp_path):
    x, y = blobs(9000)
    usable = np.arange(9000) % 30 == 0
    x[~usable] = np.nan
    labels = bigfkc.cluster(x, tmp_path / "out", 4, strategy="sp", scale="standard").labels[:]
    assert adjusted_rand_score(y[usable], labels[usable]) == 1
