"""Settings for the whole process. All but `one_blas_thread` are only for processes of our own."""

import atexit
import ctypes
import gc
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
_blas_was_preset = _heap_is_shared = False


def tune_own_process() -> None:
    """Call it before NumPy is imported, and before any thread starts."""
    _preset_one_blas_thread()
    _share_one_heap()
    # Nearly all objects are the libraries' own and live to the end, so searching them is wasted time.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Blocks run in parallel, so BLAS must not; nor may its rounding depend on the number of cores."""
    if _blas_was_preset:
        yield
        return
    with _SHARED_LIMIT as libraries, libraries.limit(limits=1):  # MKL's limit is each thread's own
        yield


class _SharedLimit:
    """OpenBLAS's limit is the process's. Of calls that overlap, the first sets it and the last lifts it."""

    def __init__(self) -> None:
        self._counting, self._n_calls, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> Any:
        with self._counting:
            if not self._n_calls:
                import scipy.linalg  # noqa: F401  It has a BLAS of its own, and only loaded ones can be limited.
                from threadpoolctl import ThreadpoolController

                self._libraries = ThreadpoolController().select(user_api="blas")
                # threadpoolctl lets only the thread that set the limit lift it.
                keeper = self._undo.enter_context(ThreadPoolExecutor(1))
                limit = keeper.submit(self._libraries.limit, limits=1).result()
                self._undo.callback(keeper.submit, limit.restore_original_limits)
            self._n_calls += 1
            return self._libraries

    def __exit__(self, *fault: object) -> None:
        with self._counting:
            self._n_calls -= 1
            if not self._n_calls:
                self._undo.close()


_SHARED_LIMIT = _SharedLimit()


def _preset_one_blas_thread() -> None:
    """It spares `one_blas_thread` a slow import."""
    global _blas_was_preset
    if "numpy" not in sys.modules:
        for library in ("OPENBLAS", "MKL", "BLIS", "OMP"):
            os.environ[f"{library}_NUM_THREADS"] = "1"
        os.environ["VECLIB_MAXIMUM_THREADS"] = "1"
        _blas_was_preset = True


def trim_heap() -> None:
    """After a pass: what its blocks kept for each other would count against whatever comes next."""
    if _heap_is_shared and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _share_one_heap() -> None:
    """Let each block reuse the memory of the one before.

    By default glibc gives each of Zarr's many threads a heap that keeps its own freed chunks, and hands other
    large buffers back to the system, which must then clear them again.
    """
    global _heap_is_shared
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 24 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
        _heap_is_shared = True
