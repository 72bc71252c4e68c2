"""numba's cache of compiled code, which loads without waking the compiler."""

from typing import Any

from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


class CodeCache(FunctionCache):
    """numba first imports all that it can compile, and SciPy with it: a fifth of a short run's time.

    Machine code needs only the runtime, and after a miss the compiler does those imports itself.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)
