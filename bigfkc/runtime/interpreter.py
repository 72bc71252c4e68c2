"""A guard against a deadlock in Python 3.11.0 to 3.11.8, which would freeze a Dask worker for good.

Dask's profiler calls `sys._current_frames` a hundred times a second. If that starts a garbage collection
which frees a `threading.local`, the interpreter waits for a lock that it holds (python/cpython#106883).
"""

import gc
import sys
from types import FrameType

_current_frames = sys._current_frames


def _frames_without_collecting() -> dict[int, FrameType]:
    if not gc.isenabled():
        return _current_frames()
    gc.disable()
    try:
        return _current_frames()
    finally:
        gc.enable()


def guard_against_profiler_deadlock() -> None:
    """Pause the collector during that call, as later versions do themselves."""
    if sys.version_info[:3] < (3, 11, 9):
        sys._current_frames = _frames_without_collecting
