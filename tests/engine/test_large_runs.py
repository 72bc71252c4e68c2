"""What changes in a run of very many blocks, tried on a small one with the thresholds lowered."""

import numpy as np
import pytest
import zarr
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc import InputError
from bigfkc.engine import scan
from bigfkc.engine.label import LABELS, are_blocks_intact
from bigfkc.runtime.executor import Executor
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.inputs import open_source
from bigfkc.storage.places import base
from bigfkc.storage.places.folder import Folder
from bigfkc.storage.places.location import locate
from bigfkc.storage.results.row_arrays import RowArrays
from tests.support import blobs, same_result, stored

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(scan, "_USUAL_TASKS", 4)
    monkeypatch.setattr(scan, "_USUAL_TASK_BLOCKS", 2)
    assert (scan.blocks_per_task(30), scan.tasks_per_group(30)) == (2, 3)


def test_the_number_of_tasks_levels_off():
    sizes = [1, 500, 10**4, 10**5, 10**6, 3 * 10**6]
    assert [-(-n // scan.blocks_per_task(n)) for n in sizes] == [1, 500, 257, 1563, 2995, 3000]


@pytest.mark.parametrize("strategy", ["rse", "sp", "approx"])
def test_merging_on_the_workers_gives_the_same_bits_on_any_number(
    tmp_path, dask_client, as_if_large, strategy
):
    x, y = blobs(6000)
    x[1200:2600] = np.nan  # a whole group finds nothing
    source, options = (
        stored(tmp_path / "x", x),
        {"strategy": strategy, "kernel": "linear", "sample_size": 200},
    )
    hows = [{"workers": 1}, {"workers": 5}, {"scheduler": dask_client}]
    first, *others = (
        bigfkc.cluster(source, tmp_path / f"{i}", 4, **options, **how) for i, how in enumerate(hows)
    )
    assert all(same_result(first, other) for other in others)
    assert adjusted_rand_score(y[2600:], first.labels[2600:]) > 0.99
    assert first.model.summary.weights.sum() == pytest.approx(4600, rel=0.02)
    assert (sum(first.report["cluster_sizes"]), first.report["rows_skipped"]) == (4600, 1400)


def test_tasks_of_several_blocks_cover_a_grid(tmp_path, as_if_large):
    x, y = blobs(6000)
    source = stored(tmp_path / "x", x.reshape(60, 100, 4), chunks=(10, 20, 4))
    result = bigfkc.cluster(source, tmp_path / "out", 4, kernel="linear", weights=np.ones((60, 100)))
    assert adjusted_rand_score(y, result.labels[:].ravel()) > 0.99


def test_the_workers_verify_and_list_the_stores(tmp_path, dask_client, as_if_large, monkeypatch):
    source, out = stored(tmp_path / "x", blobs(6000)[0]), tmp_path / "out"
    options = {"kernel": "linear", "sample_size": 200, "scheduler": dask_client}
    monkeypatch.setattr(
        RowArrays, "read_verified_record", lambda *_: pytest.fail("a block was verified on the driver")
    )
    bigfkc.cluster(source, out, 4, **options)
    assert bigfkc.cluster(source, out, 4, **options).report["blocks_reused"] == 30
    (out / "labels/c/7").rename(out / "labels/c/7.partial")
    assert bigfkc.cluster(source, out, 4, **options).report["blocks_labelled"] == 1
    assert not list(out.rglob("*.partial"))

    class Meddling(bigfkc.Progress):
        def advance(self, steps):
            (source / "c/41/0").touch()

    with pytest.raises(InputError, match="changed while"):
        bigfkc.cluster(source, tmp_path / "other", 4, progress=Meddling(), **options)


def test_the_driver_does_not_list_a_large_input(tmp_path, dask_client, as_if_large, monkeypatch):
    source, options = stored(tmp_path / "x", blobs(6000)[0]), {"kernel": "linear", "sample_size": 200}
    (source / "c/7/0").unlink()
    (source / ".DS_Store").write_text("litter")
    alone = bigfkc.cluster(source, tmp_path / "alone", 4, **options)
    monkeypatch.setattr(base, "_MIN_OBJECTS_FOR_LISTER", 60)
    assert bigfkc.cluster(source, tmp_path / "dry", 4, scheduler=tmp_path / "no.json", dry_run=True)["rows"]

    def entries(place, real=Folder.entries):
        assert place.path != source, "the input was listed on the driver"
        return real(place)

    monkeypatch.setattr(Folder, "entries", entries)
    rerun = bigfkc.cluster(source, tmp_path / "alone", 4, scheduler=dask_client, **options)
    assert rerun.report["blocks_reused"] == 30
    again = bigfkc.predict(alone, source, tmp_path / "again", scheduler=dask_client.scheduler.address)
    assert any("1 of 60 chunks" in warning for warning in again.report["warnings"])
    (source / "c/41/0").write_bytes(b"")
    with pytest.raises(InputError, match=r"c/41/0 .* is empty"):
        bigfkc.predict(alone, source, tmp_path / "damaged", scheduler=dask_client)


def test_a_resume_at_a_hundred_billion_rows_is_a_few_thousand_tasks(tmp_path, monkeypatch):
    class Counting(Executor):
        slots, tasks = 1000, ()

        def map(self, function, shared, items, finished=None):
            self.tasks += tuple(item.indices for item in items)
            return [0] * len(items)  # damaged blocks

    monkeypatch.setattr(
        RowArrays, "read_verified_record", lambda *_: pytest.fail("a block was verified on the driver")
    )
    zarr.create_array(tmp_path / "x", shape=(10**11, 32), chunks=(2**17, 32), dtype="float32")
    blocks, executor = Blocks((10**11,), (2**17,)), Counting()
    arrays = RowArrays(locate(tmp_path / "out"), blocks, (LABELS,), "")
    assert are_blocks_intact(scan.Scan(open_source(tmp_path / "x"), blocks, executor), arrays)
    assert len(executor.tasks) <= 3000
    assert [index for task in executor.tasks for index in task] == list(range(762_940))
