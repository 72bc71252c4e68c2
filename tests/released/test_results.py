"""Results that the releases wrote (see `make_results.py`) work as they did."""

import dataclasses
import inspect
import json
import re
import shutil
import tarfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import zarr
from huggingface_hub import constants as hub
from pydantic import Field

import bigfkc
from bigfkc import InputError, values
from bigfkc.jobs import run
from bigfkc.options import Options
from bigfkc.storage.places.base import digest_objects
from bigfkc.storage.places.location import locate
from tests.support import snapshot

ARCHIVES = {path.name.partition(".")[0]: path for path in sorted(Path(__file__).parent.glob("*.tar.xz"))}


def cases_of(release):
    with tarfile.open(ARCHIVES[release]) as archive:
        return json.load(archive.extractfile("cases.json"))


CASES = {release: cases_of(release) for release in ARCHIVES}
# Types that were only sent to workers, or kept in checkpoints.
PASSING = {
    "assignment",
    "graph-member",
    "graph-merges",
    "graph-micro-clusters",
    "graph-structure",
    "kept",
    "kept-rows",
    "lloyd-start",
    "remoteness",
}


def each(kind, but=()):
    """A test for each case of each release."""
    pairs = [(release, name) for release in CASES for name in CASES[release].get(kind, ()) if name not in but]
    return pytest.mark.parametrize(("release", "name"), pairs)


every_release = pytest.mark.parametrize("release", ARCHIVES)


def unpack(release, root):
    with tarfile.open(ARCHIVES[release]) as archive:
        archive.extractall(root, filter="data")
    for header in root.glob("results/*/zarr.json"):
        header.write_text(header.read_text().replace("{root}", root.as_posix()))
    return root


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return {release: unpack(release, tmp_path_factory.mktemp(release)) for release in ARCHIVES}


@pytest.fixture
def finished(release, unpacked, monkeypatch):
    """The release's finished cases, with its inputs in the current folder and its text model in the cache."""
    monkeypatch.chdir(unpacked[release])
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(unpacked[release] / "hub"))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    return CASES[release]["finished"]


def stored(name, array):
    return zarr.open_array(f"results/{name}/{array}", mode="r")[:]


def rerun(name, case):
    """The first release did not record which options were defaults, so its sampling must be named."""
    header = json.loads(Path(f"results/{name}/zarr.json").read_text())["attributes"]["bigfkc"]
    sampling = {} if "defaults" in header else {"sampling": header["options"]["sampling"]}
    return bigfkc.cluster(case["input"], f"results/{name}", **sampling | case["options"])


def assert_same_rows(result, name):
    assert np.array_equal(result.labels[:], stored(name, "labels"))
    np.testing.assert_allclose(result.memberships[:], stored(name, "memberships"), atol=1e-4)


@each("finished")
def test_a_finished_result_reruns_as_done_predicts_and_exports(release, finished, name, tmp_path):
    before = snapshot(f"results/{name}")
    if (release, name) == ("aef7ff4", "sweep"):  # its table's `id` is no longer a feature by default
        with pytest.raises(InputError, match="--overwrite"):
            rerun(name, finished[name])
    else:
        assert rerun(name, finished[name]).report["blocks_labelled"] == 0
    assert snapshot(f"results/{name}") == before
    result = bigfkc.open_result(f"results/{name}")
    assert result.report["cluster_sizes"] == np.bincount(result.labels[:].ravel()).tolist()
    assert_same_rows(bigfkc.predict(result, finished[name]["input"], tmp_path / "again"), name)
    bigfkc.export(result, tmp_path / "rows.csv")
    assert (tmp_path / "rows.csv").read_text() == Path(f"results/{name}.csv").read_text()


@each("derived")
def test_a_derived_result_reruns_as_done_predicts_and_exports(release, finished, name, tmp_path):
    case, before = CASES[release]["derived"][name], snapshot(f"results/{name}")
    command, inputs = getattr(bigfkc, case["command"]), [case["input"]] if case["input"] else []
    result = command(f"results/{case['from']}", *inputs, f"results/{name}", **case["options"])
    assert result.report["blocks_labelled"] == 0
    assert snapshot(f"results/{name}") == before
    source = case["input"] or result.report["input"]  # an edit has the rows of the result that it edits
    assert_same_rows(bigfkc.predict(result, source, tmp_path / "again"), name)
    bigfkc.export(result, tmp_path / "rows.csv")
    assert (tmp_path / "rows.csv").read_text() == Path(f"results/{name}.csv").read_text()


@each("finished", but=["precomputed", "compact", "balanced"])  # those cannot be updated
@pytest.mark.usefixtures("all_rows_are_new")
def test_an_update_keeps_the_clusters_numbers(finished, name, tmp_path):
    updated = bigfkc.update(f"results/{name}", finished[name]["input"], tmp_path / "next")
    assert np.mean(updated.labels[:] == stored(name, "labels")) > 0.9


@every_release
@pytest.mark.parametrize("name", ["graph", "sp-top"])
def test_rows_are_appended(finished, name, tmp_path):
    result = shutil.copytree(f"results/{name}", tmp_path / "result")
    array = zarr.open_array(shutil.copytree(finished[name]["input"], tmp_path / "grown.zarr"), mode="r+")
    array.append(array[:50])
    grown = bigfkc.append(result, input=tmp_path / "grown.zarr")
    labels = stored(name, "labels")
    assert grown.labels[:].tolist() == [*labels, *labels[:50]]


@every_release
@pytest.mark.parametrize("name", ["sweep", "sp-top", "precomputed", "geotiff", "it2-mkfcm", "updated"])
def test_a_report_is_written(finished, name, tmp_path):
    result = bigfkc.open_result(f"results/{name}")
    bigfkc.write_report(result, tmp_path / "page.html")
    assert Path(result.report["input"]).name in (tmp_path / "page.html").read_text()


@every_release
def test_a_prediction_and_an_update_rerun_as_done(finished):
    predicted = bigfkc.predict("results/graph", "x.zarr", "results/predicted")
    updated = bigfkc.update("results/graph", "x.zarr", "results/updated", decay=0.5)
    assert predicted.report["blocks_labelled"] == updated.report["blocks_labelled"] == 0


@each("unfinished")
def test_an_unfinished_result_resumes(release, finished, name):
    with pytest.raises(InputError, match="unfinished"):
        bigfkc.open_result(f"results/{name}")
    resumed = rerun(name, CASES[release]["unfinished"][name])
    assert_same_rows(resumed, f"{name}-whole")
    assert (resumed.report["blocks_reused"] > 0) == (name == "stopped-labelling")


@every_release
def test_a_new_option_and_a_new_field_at_their_defaults_change_nothing(
    release, finished, tmp_path, monkeypatch
):
    monkeypatch.chdir(unpack(release, tmp_path))
    among = Options.pick_given
    monkeypatch.setattr(Options, "pick_given", lambda arguments: among(arguments | {"novelty": None}))
    monkeypatch.setitem(Options.model_fields, "novelty", Field(7))
    monkeypatch.setattr(Options, "__iter__", lambda self: iter([*vars(self).items(), ("novelty", 7)]))
    assert run.record_options(Options.parse({}))["novelty"] == 7
    old = values.registered("kernel-model")
    monkeypatch.delitem(values._REGISTRY, "kernel-model")

    @dataclasses.dataclass(frozen=True, eq=False)
    class Grown(old, name="kernel-model"):
        novelty: int = dataclasses.field(default=7, kw_only=True)

    result = rerun("cosine", finished["cosine"])
    assert (result.report["blocks_labelled"], result.model.model.novelty) == (0, 7)
    resumed = rerun("stopped-labelling", CASES[release]["unfinished"]["stopped-labelling"])
    assert resumed.report["blocks_reused"] > 0
    assert_same_rows(resumed, "stopped-labelling-whole")


@pytest.mark.parametrize("release", ["aef7ff4"])
def test_litter_that_the_release_counted_is_no_change(finished, tmp_path):
    source, out = (
        shutil.copytree("x.zarr", tmp_path / "x"),
        shutil.copytree("results/cosine", tmp_path / "out"),
    )
    (source / ".DS_Store").write_bytes(b"Bud1")
    before = bigfkc.open_result(out).header["input"]["fingerprint"]["objects"][0]
    counted = digest_objects(locate(source).entries()).with_litter
    assert counted != before
    (out / "zarr.json").write_text((out / "zarr.json").read_text().replace(before, counted))
    assert bigfkc.cluster(source, out, 3, kernel="cosine", sampling="uniform").report["blocks_labelled"] == 0


@every_release
def test_the_archive_holds_every_type_that_a_model_of_the_release_can_hold(release):
    with tarfile.open(ARCHIVES[release]) as archive:
        content = b"".join(archive.extractfile(member).read() for member in archive)
    held = {name.decode() for name in re.findall(rb'"type": "([\w-]+)"', content)}
    assert set(CASES[release]["types"]) - held <= PASSING


@each("types", but=PASSING)
def test_a_stored_type_is_still_built_from_its_stored_fields(release, name):
    build = values._MIGRATIONS.get(name) or values.registered(name)
    inspect.signature(build).bind(**dict.fromkeys(CASES[release]["types"][name]))


@pytest.mark.parametrize(
    "path",
    [
        "bigfkc.estimators.EXPECTED_FAILED_CHECKS",
        "bigfkc.numerics.seeding.crisp",
        "bigfkc.numerics.seeding.nearest_seeds",
        "bigfkc.testing.check_core",
        "bigfkc.values.Value",
        *(f"bigfkc.{name}" for name in ("cluster", "predict", "update", "export", "write_report")),
        *(f"bigfkc.{name}" for name in ("open_result", "Result", "Progress")),
        *(f"bigfkc.{name}" for name in ("Core", "Problem", "Hints", "Model")),
        *(f"bigfkc.{name}Error" for name in ("Bigfkc", "Input", "Temporary")),
        *(f"bigfkc.{name}" for name in ("FuzzyKernelClustering", "RseKFCM", "RseRFCMK")),
        *(f"bigfkc.{name}" for name in ("SpKFCM", "SpRFCMK", "OKFCM")),
    ],
)
def test_what_the_released_manual_imports_is_still_there(path):
    module, _, name = path.rpartition(".")
    assert hasattr(import_module(module), name)
