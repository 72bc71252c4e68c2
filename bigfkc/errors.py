"""Errors that are not bugs. Each message names the cause and the remedy; the class sets the exit status."""

import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import Any

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BAD_PATH = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


class BigfkcError(Exception):
    """The base of every error that bigfkc raises on purpose.

    Parameters
    ----------
    message : str
        The cause and the remedy. URLs in it lose their passwords and tokens.

    Attributes
    ----------
    exit_status : int
        The status with which a command ends on this error.
    """

    exit_status = 1

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


class InputError(BigfkcError, ValueError):
    """The input or an option is bad, so running again will not help.

    Parameters
    ----------
    message : str
        The cause and the remedy. URLs in it lose their passwords and tokens.

    Examples
    --------
    >>> import bigfkc
    >>> try:
    ...     bigfkc.open_result("nowhere.zarr")
    ... except bigfkc.InputError as error:
    ...     print(error.exit_status)
    2
    """

    exit_status = 2


class TooFewRowsError(InputError):
    """There are fewer distinct points than clusters."""


class DriftError(BigfkcError):
    """The new rows have drifted, and `fail_on_drift` was set.

    Parameters
    ----------
    message : str
        What has drifted.
    result : Result, optional
        The result, which is complete. It is kept as the attribute `result`.
    """

    exit_status = 3

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class TemporaryError(BigfkcError):
    """The run was stopped or lost a resource, and running again resumes it.

    Parameters
    ----------
    message : str
        The cause and the remedy. URLs in it lose their passwords and tokens.
    """

    exit_status = 75


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a mistyped name, which suggests the nearest match and lists the choices."""
    by_folded = {option.casefold(): option for option in known}
    close = get_close_matches(name.casefold(), by_folded, n=1)
    guess = f" Did you mean {by_folded[close[0]]!r}?" if close else ""
    choices = f"Choose from: {join_names(by_folded.values())}." if by_folded else "There are none."
    return InputError(f"Unknown {kind} {name!r}.{guess} {choices}")


def join_names(names: Iterable[str], most: int = 40) -> str:
    """Join the first few names with commas, and count the rest."""
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def import_optional(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras provides."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f'This needs {module}, which is not installed. Run `pip install ".[{extra}]"` in the bigfkc '
            f"source folder, or `pip install {module.partition('.')[0]}`."
        ) from error


def without_secrets(text: str) -> str:
    """Drop the user information and the query, where tokens live, from every URL in the text."""
    text = re.sub(r"(\w+:/+)[^\s/@]*:[^\s@]*@", r"\1", text)
    return re.sub(r"(\w+://[^\s?]*)\?[^\s'\")]*", r"\1", text)


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Turn a full disk, a bad path or text, a failing read and a lack of memory into errors with a remedy."""
    try:
        yield
    except OSError as error:
        cause = without_secrets(str(error))
        if error.errno in _DISK_FULL:
            raise TemporaryError(
                f"The disk is full ({cause}). Free some space and run the same command, which resumes; "
                "--top makes a result smaller."
            ) from error
        if error.errno in _BAD_PATH:
            raise InputError(f"A path cannot be used ({cause}). Check it and its permissions.") from error
        raise TemporaryError(
            f"Reading or writing keeps failing ({cause}). The same command resumes."
        ) from error
    except UnicodeError:
        raise InputError(
            "A name or a text holds bytes that are not UTF-8. Write or save it as UTF-8."
        ) from None
    except MemoryError as error:
        raise InputError(
            "Memory ran out. Set --memory to what is really free, so that the run is planned for it."
        ) from error
