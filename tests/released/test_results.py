"""Results that release 0.1.0 wrote (see `make_results.py`) work as they did."""

import dataclasses
import json
import re
import shutil
import tarfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import zarr
from pydantic import Field

import bigfkc
from bigfkc import InputError, values
from bigfkc.jobs import recording
from bigfkc.options import Options
from bigfkc.storage.places.fingerprint import objects_digest
from bigfkc.storage.places.location import locate
from tests.support import snapshot

ARCHIVE = Path(__file__).with_name("aef7ff4.tar.xz")
with tarfile.open(ARCHIVE) as _archive:
    CASES = json.load(_archive.extractfile("cases.json"))
FINISHED = CASES["finished"]


def unpack(root):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root, filter="data")
    for header in root.glob("results/*/zarr.json"):
        header.write_text(header.read_text().replace("{root}", root.as_posix()))
    return root


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture(autouse=True)
def beside_the_inputs(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)


def stored(name, array):
    return zarr.open_array(f"results/{name}/{array}", mode="r")[:]


def rerun(name, case):
    return bigfkc.cluster(case["input"], f"results/{name}", **case["options"])


def assert_same_rows(result, name):
    assert np.array_equal(result.labels[:], stored(name, "labels"))
    np.testing.assert_allclose(result.memberships[:], stored(name, "memberships"), atol=1e-4)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_result_reruns_as_done_predicts_and_exports(name, tmp_path):
    before = snapshot(f"results/{name}")
    assert rerun(name, FINISHED[name]).report["blocks_labelled"] == 0
    assert snapshot(f"results/{name}") == before
    result = bigfkc.open_result(f"results/{name}")
    assert result.report["cluster_sizes"] == np.bincount(result.labels[:].ravel()).tolist()
    assert_same_rows(bigfkc.predict(result, FINISHED[name]["input"], tmp_path / "again"), name)
    bigfkc.export(result, tmp_path / "rows.csv")
    assert (tmp_path / "rows.csv").read_text() == Path(f"results/{name}.csv").read_text()


@pytest.mark.parametrize("name", [name for name in FINISHED if name != "precomputed"])
def test_an_update_keeps_the_clusters_numbers(name, tmp_path):
    updated = bigfkc.update(f"results/{name}", FINISHED[name]["input"], tmp_path / "next")
    assert np.mean(updated.labels[:] == stored(name, "labels")) > 0.9


@pytest.mark.parametrize("name", ["sweep", "sp-top", "precomputed", "geotiff", "it2-mkfcm", "updated"])
def test_a_report_is_written(name, tmp_path):
    result = bigfkc.open_result(f"results/{name}")
    bigfkc.write_report(result, tmp_path / "page.html")
    assert Path(result.report["input"]).name in (tmp_path / "page.html").read_text()


def test_a_prediction_and_an_update_rerun_as_done():
    predicted = bigfkc.predict("results/graph", "x.zarr", "results/predicted")
    updated = bigfkc.update("results/graph", "x.zarr", "results/updated", decay=0.5)
    assert predicted.report["blocks_labelled"] == updated.report["blocks_labelled"] == 0


@pytest.mark.parametrize("name", CASES["unfinished"])
def test_an_unfinished_result_resumes(name):
    with pytest.raises(InputError, match="unfinished"):
        bigfkc.open_result(f"results/{name}")
    resumed = rerun(name, CASES["unfinished"][name])
    assert_same_rows(resumed, f"{name}-whole")
    assert (resumed.report["blocks_reused"] > 0) == (name == "stopped-labelling")


def test_a_new_option_and_a_new_field_at_their_defaults_change_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(tmp_path))
    among = Options.among
    monkeypatch.setattr(Options, "among", lambda arguments: among(arguments | {"novelty": None}))
    monkeypatch.setitem(Options.model_fields, "novelty", Field(7))
    monkeypatch.setattr(Options, "__iter__", lambda self: iter([*vars(self).items(), ("novelty", 7)]))
    assert recording.recorded_options(Options.parse({}))["novelty"] == 7
    old = values.registered("kernel-model")
    monkeypatch.delitem(values._REGISTRY, "kernel-model")

    @dataclasses.dataclass(frozen=True, eq=False)
    class Grown(old, name="kernel-model"):
        novelty: int = dataclasses.field(default=7, kw_only=True)

    result = rerun("cosine", FINISHED["cosine"])
    assert (result.report["blocks_labelled"], result.model.model.novelty) == (0, 7)
    resumed = rerun("stopped-labelling", CASES["unfinished"]["stopped-labelling"])
    assert resumed.report["blocks_reused"] > 0
    assert_same_rows(resumed, "stopped-labelling-whole")


def test_litter_that_the_release_counted_is_no_change(tmp_path):
    source, out = (
        shutil.copytree("x.zarr", tmp_path / "x"),
        shutil.copytree("results/cosine", tmp_path / "out"),
    )
    (source / ".DS_Store").write_bytes(b"Bud1")
    before = bigfkc.open_result(out).header["input"]["fingerprint"]["objects"][0]
    counted = objects_digest(locate(source).entries()).with_litter
    assert counted != before
    (out / "zarr.json").write_text((out / "zarr.json").read_text().replace(before, counted))
    assert bigfkc.cluster(source, out, 3, kernel="cosine").report["blocks_labelled"] == 0


def test_the_archive_holds_every_type_that_the_release_stores():
    with tarfile.open(ARCHIVE) as archive:
        content = b"".join(archive.extractfile(member).read() for member in archive)
    held = {name.decode() for name in re.findall(rb'"type": "([\w-]+)"', content)}
    assert set(CASES["types"]) - held == {"remoteness"}  # which was only ever sent to workers


@pytest.mark.parametrize("name", sorted(set(CASES["types"]) - {"remoteness"}))
def test_a_stored_type_keeps_its_fields_and_gives_new_ones_defaults(name):
    fields = {field.name: field for field in dataclasses.fields(values.registered(name))}
    assert set(CASES["types"][name]) <= set(fields)
    for new in set(fields) - set(CASES["types"][name]):
        assert (fields[new].default, fields[new].default_factory) != (dataclasses.MISSING,) * 2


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
