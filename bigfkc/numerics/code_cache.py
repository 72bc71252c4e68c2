"""A disk cache of compiled code. An entry that is stale, damaged or for another machine counts as absent."""

import hashlib
import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import config
from numba.core.caching import FunctionCache
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

_COMPILER_SETTINGS = ("OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")


class CodeCache(FunctionCache):
    """Replaces numba's cache, which notices changes only to a function's file and trusts whatever it reads.

    Here each signature and machine has one file, with no index for two processes to disagree over. The file
    starts with a checksum of its contents together with everything that shaped the code.
    """

    def __init__(self, function: Callable[..., Any], width: int, intrinsics: bytes) -> None:
        """`intrinsics` is the source that defines the vector type, whose `width` follows the host."""
        super().__init__(function)
        self._width = width
        self._intrinsics = intrinsics

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # numba would first import all that it can compile, SciPy too, which takes a fifth of a short run.
        # Machine code needs only the runtime, and after a miss the compiler does those imports itself.
        rtsys.initialize(target_context)
        path = self._build_path(sig, target_context.codegen())
        try:
            checksum, _, contents = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != self._compute_checksum(path, contents):
            return None
        return self._impl.rebuild(target_context, pickle.loads(contents))

    def save_overload(self, sig: Any, data: Any) -> None:
        if not self._impl.check_cachable(data):
            return
        path = self._build_path(sig, data.codegen)
        contents = dumps(self._impl.reduce(data))
        temporary = path.with_suffix(f".{uuid.uuid4().hex[:16]}")
        with suppress(OSError):  # A full or read-only disk only means compiling again.
            try:
                self._impl.locator.ensure_cache_path()
                temporary.write_bytes(self._compute_checksum(path, contents) + b"\n" + contents)
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)

    def _build_path(self, sig: Any, codegen: Any) -> Path:
        """Return the entry's path. Hosts that share a folder have a file each, which an upgrade replaces."""
        variant = hashlib.sha256(repr((str(sig), codegen.magic_tuple(), self._width)).encode()).hexdigest()
        return Path(self.cache_path, f"{self._impl.filename_base}.{variant[:16]}.nbc")

    def _compute_checksum(self, path: Path, contents: bytes) -> bytes:
        return hashlib.sha256(self._source_digest + path.name.encode() + contents).hexdigest().encode()

    @cached_property
    def _source_digest(self) -> bytes:
        """A digest of all that shapes the code. It is taken at first use, once all helpers are defined."""
        versions = [library.__version__ for library in (numba, llvmlite, np)]
        settings = [getattr(config, name, None) for name in _COMPILER_SETTINGS]
        description = repr((versions, settings, list(_describe_function(self._py_func, set()))))
        return hashlib.sha256(description.encode() + self._intrinsics).digest()


def _describe_function(function: Any, seen: set[int]) -> Iterator[str]:
    """Yield strings that identify a function's code, and the helpers and constants compiled into it."""
    package = function.__module__.partition(".")[0]

    def describe(value: Any, names: tuple[str, ...]) -> Iterator[str]:
        """`names` are those that the code around `value` uses, as globals or as attributes."""
        match value:
            case CodeType():
                yield repr((value.co_code, value.co_names, value.co_varnames))
                used_globals = tuple(function.__globals__.get(name) for name in value.co_names)
                yield from describe((value.co_consts, used_globals), value.co_names)
            case tuple():
                yield f"{len(value)} values"
                for item in value:
                    yield from describe(item, names)
            case Dispatcher() if id(value) not in seen:
                seen.add(id(value))
                yield repr(sorted(value.targetoptions.items()))
                yield from _describe_function(value.py_func, seen)
            case ModuleType() if value.__name__.partition(".")[0] == package:
                attributes = (vars(value).get(name) for name in names)
                yield from describe(tuple(item for item in attributes if item is not value), names)
            case np.ndarray():
                yield repr((value.dtype, value.shape, value.tobytes()))
            case np.generic() | np.dtype() | int() | float() | complex() | str() | bytes() | None:
                yield repr(value)
            case _:
                yield getattr(value, "__name__", type(value).__name__)

    enclosed = tuple(cell.cell_contents for cell in function.__closure__ or ())
    return describe((function.__code__, function.__defaults__, enclosed), ())
