"""Faults of the machine, which are no bugs, as errors with a remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from bigfkc.errors import InputError, TemporaryError, without_secrets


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
