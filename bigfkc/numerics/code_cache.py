"""Compiled code on disk. An entry that is stale, damaged or made for another machine counts as absent."""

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
    """numba's own cache notices changes to a function's file alone, and trusts whatever it reads.

    Here each signature and machine has one file, with no index for two processes to disagree over. The file
    starts with a seal: a digest of its contents together with everything that shaped the code.
    """

    def __init__(self, function: Callable[..., Any], width: int, intrinsics: bytes) -> None:
        """`intrinsics` is the source that defines the vector type, whose `width` follows the host."""
        super().__init__(function)
        self._width, self._intrinsics = width, intrinsics

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # numba would first import all that it can compile, and SciPy with it: a fifth of a short run's time.
        # Machine code needs only the runtime, and after a miss the compiler does those imports itself.
        rtsys.initialize(target_context)
        path = self._path(sig, target_context.codegen())
        try:
            seal, _, contents = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if seal != self._seal(path, contents):
            return None
        return self._impl.rebuild(target_context, pickle.loads(contents))

    def save_overload(self, sig: Any, data: Any) -> None:
        if not self._impl.check_cachable(data):
            return
        path, contents = self._path(sig, data.codegen), dumps(self._impl.reduce(data))
        aside = path.with_suffix(f".{uuid.uuid4().hex[:16]}")
        with suppress(OSError):  # a full or read-only disk only means compiling again
            try:
                self._impl.locator.ensure_cache_path()
                aside.write_bytes(self._seal(path, contents) + b"\n" + contents)
                aside.replace(path)
            finally:
                aside.unlink(missing_ok=True)

    def _path(self, sig: Any, codegen: Any) -> Path:
        """Hosts that share a folder keep a file each. An upgrade writes over them."""
        variant = hashlib.sha256(repr((str(sig), codegen.magic_tuple(), self._width)).encode()).hexdigest()
        return Path(self.cache_path, f"{self._impl.filename_base}.{variant[:16]}.nbc")

    def _seal(self, path: Path, contents: bytes) -> bytes:
        return hashlib.sha256(self._origin + path.name.encode() + contents).hexdigest().encode()

    @cached_property
    def _origin(self) -> bytes:
        """Taken at first use, when the function's helpers are all defined."""
        versions = [library.__version__ for library in (numba, llvmlite, np)]
        settings = [getattr(config, name, None) for name in _COMPILER_SETTINGS]
        described = repr((versions, settings, list(_definition(self._py_func, set()))))
        return hashlib.sha256(described.encode() + self._intrinsics).digest()


def _definition(function: Any, seen: set[int]) -> Iterator[str]:
    """A function's code, with the helpers and the constants that compiling it would freeze."""
    package = function.__module__.partition(".")[0]

    def parts(value: Any, names: tuple[str, ...]) -> Iterator[str]:
        """`names` are those that the code around `value` uses, as globals or as attributes."""
        match value:
            case CodeType():
                yield repr((value.co_code, value.co_names, value.co_varnames))
                used = tuple(function.__globals__.get(name) for name in value.co_names)
                yield from parts((value.co_consts, used), value.co_names)
            case tuple():
                yield f"{len(value)} values"
                for item in value:
                    yield from parts(item, names)
            case Dispatcher() if id(value) not in seen:
                seen.add(id(value))
                yield repr(sorted(value.targetoptions.items()))
                yield from _definition(value.py_func, seen)
            case ModuleType() if value.__name__.partition(".")[0] == package:
                attributes = (vars(value).get(name) for name in names)
                yield from parts(tuple(item for item in attributes if item is not value), names)
            case np.ndarray():
                yield repr((value.dtype, value.shape, value.tobytes()))
            case np.generic() | np.dtype() | int() | float() | complex() | str() | bytes() | None:
                yield repr(value)
            case _:
                yield getattr(value, "__name__", type(value).__name__)

    enclosed = tuple(cell.cell_contents for cell in function.__closure__ or ())
    return parts((function.__code__, function.__defaults__, enclosed), ())
