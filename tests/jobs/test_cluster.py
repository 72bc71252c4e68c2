import json
import traceback

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import bigfkc
from bigfkc import InputError
from bigfkc.algorithms.kfcm import KFCM
from bigfkc.cli import summary
from bigfkc.engine.fitted import Renumbered
from bigfkc.model import KernelModel, Trust
from bigfkc.notes import Notes
from tests.support import blobs, same_result, snapshot, stored

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def source(tmp_path):
    return stored(tmp_path / "x.zarr", blobs(900)[0])


@pytest.mark.filterwarnings("error")
def test_the_result_opens_without_bigfkc(tmp_path, source):
    result = bigfkc.cluster(source, tmp_path / "out", 4)
    group, dataset = zarr.open_group(tmp_path / "out", mode="r"), xr.open_zarr(tmp_path / "out")
    assert (group.attrs["bigfkc"]["format"], group.attrs["bigfkc"]["status"]) == (1, "complete")
    assert (dataset.labels.dtype, dataset.memberships.dims) == (np.int32, ("row", "cluster"))
    assert_array_equal(dataset.labels, result.labels[:])
    assert not (tmp_path / "out/work").exists()
    x = zarr.open_array(source)[:]
    assert_array_equal(bigfkc.open_result(tmp_path / "out").model.memberships(x), group["memberships"][:])


@pytest.mark.parametrize("top", [0, 2, 9])
def test_top_keeps_the_largest_memberships(tmp_path, source, top):
    whole, cut = bigfkc.cluster(source, tmp_path / "a", 4), bigfkc.cluster(source, tmp_path / "b", 4, top=top)
    assert_array_equal(cut.labels[:], whole.labels[:])
    assert cut.report["indices"] == whole.report["indices"]
    if top:
        order = np.argsort(-whole.memberships[:], axis=1, kind="stable")[:, :top]
        assert_array_equal(cut.membership_clusters[:], order)
        assert_array_equal(cut.memberships[:], np.take_along_axis(whole.memberships[:], order, axis=1))
    else:
        assert cut.memberships is None


def test_a_raster_keeps_its_shape_and_its_rows_numbers(tmp_path):
    x = blobs(2 * 23 * 31)[0]
    flat = bigfkc.cluster(x, tmp_path / "a", 4, sample_size=300)
    cube = stored(tmp_path / "cube", x.reshape(2, 23, 31, 4), chunks=(1, 10, 10, 2))
    shaped = bigfkc.cluster(cube, tmp_path / "b", 4, sample_size=300)
    assert_array_equal(shaped.memberships[:], flat.memberships[:].reshape(2, 23, 31, 4))
    assert shaped.report["typical_rows"] == flat.report["typical_rows"]
    assert_allclose(shaped.report["feature_means"], flat.report["feature_means"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"m": 1}, "--m cannot be 1"),
        ({"m": float("nan")}, "--m"),
        ({"n_clusters": 0}, "from 1"),
        ({"n_clusters": "5:2"}, "rising range"),
        ({"n_clusters": 10**6}, "limit is 100,000"),
        ({"n_clusters": 901}, "only 900 rows"),
        ({"n_clusters": "some"}, "--clusters"),
        ({"strategy": "onlin"}, "Did you mean 'online'"),
        ({"memory": "20MiB"}, "Raise --memory"),
        ({"memory": "lots"}, "not a size"),
        ({"method": "spKFMC"}, "Did you mean 'spKFCM'"),
        ({"method": "oKFCM", "strategy": "rse"}, "Leave out one"),
        ({"sample_sise": 5}, "Did you mean 'sample_size'"),
        ({"sample_size": 2}, "less than the 4 clusters"),
        ({"algorithm": "rfcmk", "kernel": "linear"}, "cannot use the linear kernel"),
        ({"algorithm": "rfcmk", "strategy": "approx"}, "feature map"),
        ({"gamma": 2}, "has no gamma"),
        ({"params": {"strats": 2}}, "Did you mean 'starts'"),
        ({"params": {"starts": 0}}, "starts=0"),
        ({"scheduler": "thread"}, "Did you mean 'threads'"),
        ({"weights": -np.ones(900)}, "zero or positive"),
    ],
)
def test_bad_options_are_named_and_change_nothing(tmp_path, source, options, cause):
    with pytest.raises(InputError, match=cause):
        bigfkc.cluster(source, tmp_path / "new/out", **{"n_clusters": 4, **options})
    assert [path.name for path in tmp_path.iterdir()] == ["x.zarr"]


@pytest.mark.parametrize("strategy", ["exact", "rse", "sp", "online"])
@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (np.tile(np.eye(3), (300, 1)), {}, "Only 3 distinct"),
        (np.full((300, 2), np.nan), {}, "no usable rows"),
        (np.r_[np.eye(300), np.full((1, 300), np.inf)], {"missing": "error"}, "Row 300"),
    ],
)
def test_a_fault_found_while_working_harms_no_earlier_result(
    tmp_path, source, strategy, rows, options, cause
):
    bigfkc.cluster(source, tmp_path / "old", 4, kernel="linear")
    before = snapshot(tmp_path)
    for output in ("new", "old"):
        with pytest.raises(InputError, match=cause):
            bigfkc.cluster(
                rows, tmp_path / output, 5, strategy=strategy, sample_size=20, overwrite=True, **options
            )
    assert snapshot(tmp_path) == before
    assert not (tmp_path / "new").exists()


def test_other_peoples_files_are_left_alone(tmp_path, source):
    (tmp_path / "file").write_text("keep")
    zarr.create_group(tmp_path / "group")
    (tmp_path / "link").symlink_to(source)
    before = snapshot(tmp_path)
    for output in ("file", "file/below", "group", "x.zarr", "x.zarr/inside", "link", "."):
        with pytest.raises(InputError):
            bigfkc.cluster(source, tmp_path / output, 4, overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_finished_run_repeats_as_nothing_and_another_run_is_refused(tmp_path, source):
    out = tmp_path / "out"
    out.mkdir()
    bigfkc.cluster(source, out, 4, method="rseKFCM")
    before = snapshot(out)
    again = bigfkc.cluster(source, out, 4, strategy="rse", kernel="rbf", workers=1, memory="2GiB").report
    assert (again["blocks_labelled"], again["blocks_reused"]) == (0, 5)
    with pytest.raises(InputError, match=r"another --seed.*--overwrite"):
        bigfkc.cluster(source, out, 4, method="rseKFCM", seed=1)
    zarr.open_array(source, mode="r+")[0] = 1
    with pytest.raises(InputError, match="input has changed"):
        bigfkc.cluster(source, out, 4, method="rseKFCM")
    assert snapshot(out) == before
    replaced = bigfkc.cluster(source, out, 3, overwrite=True)
    assert same_result(replaced, bigfkc.cluster(source, tmp_path / "fresh", 3))


def test_an_input_that_changes_during_the_run_is_noticed(tmp_path, source):
    class Meddling(bigfkc.Progress):
        def begin(self, phase, total, done=0):
            if phase == "labelling":
                zarr.open_array(source, mode="r+")[0] = 1

    with pytest.raises(InputError, match="changed while"):
        bigfkc.cluster(source, tmp_path / "out", 4, progress=Meddling())


def test_doubts_are_reported(tmp_path, rng):
    def warnings(x, name, **options):
        return " ".join(bigfkc.cluster(x, tmp_path / name, 3, kernel="rbf", **options).report["warnings"])

    noise = rng.standard_normal((300, 100))
    assert "collapsed" in warnings(noise, "a", m=2)
    assert "collapsed" not in warnings(noise, "b")
    assert "duplicates" in warnings(np.r_[np.zeros((900, 4)), blobs(100)[0]], "c")


def test_a_result_of_a_later_format_asks_for_an_upgrade(tmp_path, source):
    bigfkc.cluster(source, tmp_path / "out", 4, kernel="linear")
    root = json.loads((tmp_path / "out/zarr.json").read_text())
    root["attributes"]["bigfkc"]["format"] = 2
    (tmp_path / "out/zarr.json").write_text(json.dumps(root))
    with pytest.raises(InputError, match="Upgrade"):
        bigfkc.open_result(tmp_path / "out")


@pytest.mark.parametrize("strategy", ["exact", "rse", "sp", "approx"])
def test_a_dry_run_plans_and_writes_nothing(tmp_path, source, strategy):
    options = {"kernel": "linear", "strategy": strategy, "sample_size": 300}
    plan = bigfkc.cluster(source, tmp_path / "out", 4, dry_run=True, **options)
    assert (plan["passes"], plan["output_bytes"]) == (1 + (strategy != "exact"), 900 * 24)
    assert plan["estimated_seconds"] > 0
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["narrow", "wide", "sparse"])
def test_a_dry_run_times_a_small_fit_however_large_the_real_one(tmp_path, monkeypatch, rng, kind):
    seen, fit = [], KFCM.fit

    def watched(core, problem, **more):
        seen.append((*problem.points.shape, problem.n_clusters))
        return fit(core, problem, **more)

    monkeypatch.setattr(KFCM, "fit", watched)
    x = rng.random((8000, 3)) if kind == "narrow" else (rng.random((400, 2100)) < 0.05).astype("float32")
    x = scipy.sparse.csr_array(x) if kind == "sparse" else x
    options = {"kernel": "linear", "m": 2, "params": {"starts": 1, "max_iterations": 3}}
    plan = bigfkc.cluster(x, tmp_path / "out", 150, dry_run=True, **options)
    assert seen[-1] == (200, 3 if kind == "narrow" else 128, 100)  # one block's rows
    assert plan["estimated_seconds"] > 0


def test_a_tight_budget_lowers_concurrency_and_nothing_else(tmp_path, source):
    options = {"kernel": "linear", "workers": 64}
    one = bigfkc.cluster(source, tmp_path / "a", 4, kernel="linear", workers=1)
    budget = one.report["projected_memory_bytes"]
    assert bigfkc.cluster(source, tmp_path / "b", 4, memory=budget, dry_run=True, **options)["workers"] == 1
    assert same_result(one, bigfkc.cluster(source, tmp_path / "b", 4, memory=budget, **options))


def test_a_models_trust_reaches_the_report_and_follows_a_renumbering(tmp_path, source, monkeypatch):
    assert bigfkc.cluster(source, tmp_path / "plain", 4, kernel="linear").report["stability"] is None
    monkeypatch.setattr(KernelModel, "trust", Trust(np.array([0.9, np.nan, 0.5, 1]), "weak"))
    result = bigfkc.cluster(source, tmp_path / "out", 4, kernel="linear")
    assert (result.report["stability"], result.report["structure"]) == ([0.9, None, 0.5, 1], "weak")
    assert "2 of 3 clusters again; least stable: 2 (0.50)" in summary.format_run(result.report)
    assert Renumbered(result.model.model, np.array([2, 0, 3, 1])).trust.stability[0] == 0.5


@pytest.mark.parametrize("options", [{"scale": "standard"}, {"metric": "cosine"}])
def test_end_members_are_reported_in_the_inputs_units(tmp_path, source, monkeypatch, options):
    fit = KFCM.fit

    def with_the_means_as_end_members(core, problem, **more):
        model = fit(core, problem, **more)
        labels = model.memberships(problem.points).argmax(axis=1)
        means = np.array([problem.points[labels == j].mean(axis=0) for j in range(model.n_clusters)])
        return model.noting(Notes(learned={"end_members": means}))

    monkeypatch.setattr(KFCM, "fit", with_the_means_as_end_members)
    monkeypatch.setattr("bigfkc.jobs.cluster.build_core", lambda options: KFCM(kernel="linear"))
    result = bigfkc.cluster(source, tmp_path / "out", 4, **options)
    np.testing.assert_allclose(result.report["end_members"], result.report["feature_means"], atol=0.05)
    assert "end_members" not in result.report["learned"]
    edited = bigfkc.edit(result, tmp_path / "edited", merge=[0, 1]).report["end_members"]
    assert edited == [[None] * 4] * 2 + result.report["end_members"][2:]


@pytest.mark.parametrize("option", ["known_labels", "weights", "mask"])
def test_an_error_does_not_repeat_a_password(tmp_path, option):
    url = f"unknown://user:hunter2@{tmp_path}/file.csv?token=hunter2"
    with pytest.raises(bigfkc.InputError) as caught:
        bigfkc.cluster(blobs(100)[0], tmp_path / "out", 2, **{option: url})
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_published_method_given_as_the_algorithm_points_to_its_option(tmp_path):
    with pytest.raises(bigfkc.InputError, match="--method rseKFCM"):
        bigfkc.cluster(blobs(100)[0], tmp_path / "out", 2, algorithm="rseKFCM")
