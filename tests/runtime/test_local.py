"""What a run learns of its machine, and what it leaves of the caller's process."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import bigfkc
from bigfkc.runtime import memory
from bigfkc.runtime.local import one_blas_thread
from tests.support import blobs


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_calls_that_overlap_keep_one_blas_thread_until_the_last_ends():
    with one_blas_thread():
        pass  # loads every BLAS
    with ThreadPoolExecutor(1) as once:
        original = once.submit(threadpool_limits, 2, "blas").result()
    entered, leave = threading.Event(), threading.Event()

    def first():
        with one_blas_thread():
            entered.set()
            leave.wait(30)

    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(first)
        entered.wait(30)
        with one_blas_thread():
            leave.set()
            earlier.result()
            during = blas_threads()
        after = blas_threads()
        with original:
            assert (during, after) == ({1}, {2})


def test_a_run_needs_neither_proc_nor_sys(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROC", tmp_path / "absent")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path / "absent")
    report = bigfkc.cluster(blobs(300)[0], tmp_path / "out", 4, kernel="linear").report
    assert 50 * memory.MIB < report["peak_memory_bytes"] < memory.default_budget()


@pytest.mark.parametrize(
    "files",
    [
        {"a/memory.max": "8000", "a/b/memory.high": "4000", "a/cpu.max": "50000 100000"},
        {
            "a/memory.max": "4000",
            "a/b/memory.max": "max",
            "a/cpu.max": "50000 100000",
            "cpu.max": "max 100000",
        },
        {
            "memory/a/b/memory.limit_in_bytes": "4000",
            **{"cpu/a/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_quota_us": "-1"},
            **{f"cpu/{group}cpu.cfs_period_us": "100000" for group in ("", "a/")},
        },
    ],
    ids=["memory.high", "v2", "v1"],
)
def test_the_tightest_control_group_sets_the_defaults(tmp_path, monkeypatch, files):
    for name, text in {**files, "cgroup": "0::/a/b"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + os.linesep)
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert (memory.default_budget(), memory.usable_cores()) == (3000, 1)


def test_dask_without_proc_is_refused_with_the_cause(tmp_path, monkeypatch):
    def imported(name, *arguments, real=__import__, **how):
        if name == "bigfkc.runtime.cluster":
            raise psutil.NoSuchProcess(os.getpid())
        return real(name, *arguments, **how)

    monkeypatch.setattr("builtins.__import__", imported)
    with pytest.raises(bigfkc.InputError, match="/proc"):
        bigfkc.cluster(blobs(300)[0], tmp_path / "out", 4, scheduler=tmp_path / "scheduler.json")
