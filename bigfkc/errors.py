"""Faults that are not bugs. Each message names the cause and the remedy; the class sets the exit status.

MERGED jobs.faults: Faults of the machine, which are no bugs, as errors with a remedy.
"""

import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import Any


class BigfkcError(Exception):
    exit_status = 1


class InputError(BigfkcError, ValueError):
    """Bad input or options: running again will not help."""

    exit_status = 2


class TooFewRowsError(InputError):
    """There are fewer distinct points than clusters."""


class DriftError(BigfkcError):
    """The new rows have drifted, and `fail_on_drift` was set. The result is complete: see `result`."""

    exit_status = 3

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class TemporaryError(BigfkcError):
    """The run was stopped or lost a resource: running again resumes it."""

    exit_status = 75


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a mistyped name, with the nearest match and what is there."""
    by_folded = {option.casefold(): option for option in known}
    close = get_close_matches(name.casefold(), by_folded, n=1)
    guess = f" Did you mean {by_folded[close[0]]!r}?" if close else ""
    choices = f"Choose from: {listing(by_folded.values())}." if by_folded else "There are none."
    return InputError(f"Unknown {kind} {name!r}.{guess} {choices}")


def listing(names: Iterable[str], most: int = 40) -> str:
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras provides."""
    try:
        return import_module(module)
    except ImportError as fault:
        raise InputError(
            f'This needs {module}, which is not installed. Run `pip install ".[{extra}]"` in the bigfkc '
            f"source folder, or `pip install {module.partition('.')[0]}`."
        ) from fault


def without_secrets(text: str) -> str:
    """Drop the user information and the query, where tokens live, from every URL in the text."""
    text = re.sub(r"(\w+://)[^\s/@]*:[^\s@]*@", r"\1", text)
    return re.sub(r"(\w+://[^\s?]*)\?[^\s'\")]*", r"\1", text)


@contextmanager
def explained_faults() -> Iterator[None]:
    try:
        yield
    except OSError as fault:
        cause = without_secrets(str(fault))
        if fault.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise TemporaryError(
                f"The disk is full ({cause}). Free some space and run the same command, which resumes; "
                "--top makes a result smaller."
            ) from fault
        if fault.errno in (
            errno.EACCES,
            errno.EPERM,
            errno.EROFS,
            errno.ENOTDIR,
            errno.EEXIST,
            errno.ENAMETOOLONG,
        ):
            raise InputError(f"A path cannot be used ({cause}). Check it and its permissions.") from fault
        raise TemporaryError(
            f"Reading or writing keeps failing ({cause}). The same command resumes."
        ) from fault
    except MemoryError as fault:
        raise InputError(
            "Memory ran out. Set --memory to what is really free, so that the run is planned for it."
        ) from fault
