"""`dedupe`, against a naive search."""

import signal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import bigfkc
from bigfkc import InputError, TemporaryError
from bigfkc.engine.duplicates import matchers, search
from bigfkc.neighbours import radius
from bigfkc.storage import shuffle
from tests.support import BIGFKC, blobs, report_of, running, same_result, stored, wait_for

QUICK = {"n_clusters": 2, "kernel": "linear"}


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def with_copies(rows=3000, width=24, noise=0.04, seed=0):
    rng = np.random.default_rng(seed)
    x = unit(rng.normal(size=(rows, width)))[rng.integers(rows, size=rows)]
    return ((x + rng.normal(0, noise, x.shape)) * rng.uniform(0.5, 5, (rows, 1))).astype(np.float32)


def naive(x, similarity):
    is_similar, found = unit(x.astype(float)) @ unit(x.astype(float)).T >= similarity, np.full(len(x), -1)
    for row in range(len(x)):
        found[row] = next(iter(np.flatnonzero(is_similar[row, :row] & (found[:row] < 0))), -1)
    return found


def deduplicated(x, similarity=None, **options):
    result = bigfkc.dedupe(bigfkc.cluster(x, **QUICK | options), similarity=similarity, input=x)
    found = result.array("duplicate_of")[...]
    assert result.report["rows_duplicate"] == (found >= 0).sum()
    assert (found.ravel()[found[found >= 0]] == -1).all()
    return found


@pytest.fixture
def tiny_memory(monkeypatch):
    """Make a few thousand rows take every path that billions do."""
    for module, name, value in [
        (shuffle, "PIECE_BYTES", 2**15),
        (shuffle, "_RUN_BYTES", 2**14),
        (matchers, "MAX_CARRIED_BYTES", 2**14),
        (matchers, "_BUCKET_BYTES", 2**19),
        (matchers, "_N_SUBDIVISIONS", 6),
        (matchers, "_HASHES_PER_BUCKET", 1500),
        (radius, "_MAX_UNDIVIDED_ROWS", 200),
        (radius, "_MAX_TRIAL_REFERENCES", 50),
        (search, "_WINDOW_ROWS", 700),
    ]:
        monkeypatch.setattr(module, name, value)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("width", [3, 23, 70])
def test_one_cell_gives_the_naive_answer(form, width):
    x = with_copies(1500, width, 0.2 / width**0.5)
    x[np.abs(x) < 0.05 * np.abs(x).max(axis=1, keepdims=True)] = 0
    assert_array_equal(deduplicated(form(x), 0.95), naive(x, 0.95))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_cells_on_disk_and_in_memory_miss_little_and_mark_nothing_wrongly(form, tiny_memory, small_blocks):
    x = with_copies(noise=0.02)
    found, expected = deduplicated(form(x), 0.97), naive(x, 0.97)
    assert (unit(x[found >= 0]) * unit(x[found[found >= 0]])).sum(axis=1).min() > 0.97 - 1e-6
    assert (found >= 0).sum() >= 0.98 * (expected >= 0).sum() > 500


@pytest.mark.parametrize(("similarity", "noise"), [("exact", 0), (1, 0), (0.95, 0.02)])
def test_a_row_with_very_many_copies_is_kept_once(similarity, noise, tiny_memory, small_blocks, rng):
    x = rng.normal(size=(20_000, 24)).astype(np.float32)
    is_copy = rng.random(len(x)) < 0.95
    x[is_copy] = unit(x[:1]) + rng.normal(0, noise, (is_copy.sum(), 24))
    is_copy[0] = noise > 0 or similarity == 1 or is_copy[0]
    found = deduplicated(x, similarity)
    assert (found[is_copy] < 0).sum() == 1 and (found[~is_copy] < 0).all()


def test_equal_rows_of_a_table_are_the_default(tiny_memory, small_blocks, rng):
    frame = pd.DataFrame(
        {"a": rng.integers(9, size=4000) + 0.5, "b": rng.choice([0.0, -0.0, 1 + 1e-12, 1], 4000)}
    )
    frame["kind"] = rng.choice([f"kind {j}" for j in range(50)], 4000)
    frame.loc[::50, "a"] = np.nan
    found = deduplicated(frame, all_columns=True)
    assert_array_equal(found >= 0, frame.duplicated() & frame.a.notna())
    assert_array_equal(frame.iloc[found[found >= 0]], frame[found >= 0])
    with pytest.raises(InputError, match="no cosine"):
        deduplicated(frame, 0.9, all_columns=True)


def test_embeddings_and_directions_default_to_near_copies():
    x = with_copies(600)
    assert_array_equal(deduplicated(pd.DataFrame({"v": list(x)})), naive(x, 0.95))
    assert_array_equal(deduplicated(x, metric="cosine"), naive(x, 0.95))
    assert (deduplicated(x) < 0).all()


def test_rows_without_a_direction_are_kept():
    x = np.r_[np.zeros((5, 4)), np.ones((3, 4)), blobs(50)[0]]
    assert deduplicated(x, 0.9999)[:8].tolist() == [-1] * 6 + [5, 5]


def test_pixels_name_one_another_by_row_number(tmp_path, small_blocks, rng):
    x = rng.integers(1, 6, size=(30, 50, 3))
    result = bigfkc.cluster(stored(tmp_path / "x", x, chunks=(8, 8, 3)), **QUICK)
    found, rows = bigfkc.dedupe(result).array("duplicate_of")[...].ravel(), x.reshape(-1, 3)
    assert (found < 0).sum() == len(np.unique(rows, axis=0))
    assert_array_equal(rows[found[found >= 0]], rows[found >= 0])


def test_the_new_result_is_edited_exported_and_sampled_but_not_appended_to(tmp_path):
    x = blobs(300)[0].repeat(2, axis=0)
    fit = bigfkc.cluster(stored(tmp_path / "x", x), tmp_path / "fit", 4)
    with pytest.raises(InputError, match="bigfkc dedupe"):
        bigfkc.export(fit, tmp_path / "rows.csv", without="duplicates")
    result = bigfkc.dedupe(fit, tmp_path / "out")
    assert same_result(result, fit)
    assert bigfkc.dedupe(fit, tmp_path / "out").report["blocks_labelled"] == 0
    edited = bigfkc.edit(result, merge=[0, 1])
    assert edited.report["rows_duplicate"] == 300
    assert (
        bigfkc.export(edited, tmp_path / "rows.csv", without="duplicates", layers="duplicate_of")["rows"]
        == 300
    )
    assert pd.read_csv(tmp_path / "rows.csv").row.tolist() == list(range(0, 600, 2))
    assert bigfkc.sample(result, tmp_path / "rows.csv", 500)["rows"] == 300
    with pytest.raises(InputError, match="dedupe"):
        bigfkc.append(result)


def test_a_torn_shuffle_is_made_again(tmp_path, small_blocks):
    class Tearing(bigfkc.Progress):
        def begin(self, phase, total, done=0):
            if phase == "comparing":
                run = next(tmp_path.glob("out/work/*/duplicates/rows/*"))
                run.write_bytes(bytes(run.stat().st_size))

    x = with_copies(600)
    fit = bigfkc.cluster(stored(tmp_path / "x", x), **QUICK)
    with pytest.raises(TemporaryError, match="damaged"):
        bigfkc.dedupe(fit, tmp_path / "out", similarity=0.95, progress=Tearing())
    assert_array_equal(
        bigfkc.dedupe(fit, tmp_path / "out", similarity=0.95).array("duplicate_of"), naive(x, 0.95)
    )


def test_the_bits_depend_on_neither_the_workers_nor_a_kill(tmp_path, dask_client):
    fit = bigfkc.cluster(stored(tmp_path / "x", with_copies(150_000), 10_000), tmp_path / "fit", **QUICK)
    on_dask = bigfkc.dedupe(fit, tmp_path / "dask", similarity=0.95, scheduler=dask_client)
    line = ["dedupe", fit.path, tmp_path / "killed", "--similarity", 0.95, "--workers", 1]
    with running(*BIGFKC, *line) as process:
        wait_for(lambda: list(tmp_path.glob("killed/work/*/duplicates/pairs/*")))
        process.send_signal(signal.SIGKILL)
    assert report_of(*line)["rows_duplicate"] == on_dask.report["rows_duplicate"] > 30_000
    assert_array_equal(
        bigfkc.open_result(tmp_path / "killed").array("duplicate_of"), on_dask.array("duplicate_of")
    )
    assert not (tmp_path / "killed/work").exists()
