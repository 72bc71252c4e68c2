"""One run at a time in a local folder. The system releases the lock when its process dies."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import portalocker

from bigfkc.errors import TemporaryError
from bigfkc.storage.places.base import Lock


@contextmanager
def file_lock(folder: Path) -> Iterator[Lock]:
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / Lock.NAME
    in_use = TemporaryError(f"{folder} is in use by another run. Wait for it to end, then run again.")
    with path.open("a") as file:
        try:
            portalocker.lock(file, portalocker.LockFlags.EXCLUSIVE | portalocker.LockFlags.NON_BLOCKING)
            # A run that was ending may have unlinked the file between our opening and our locking it.
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                raise in_use
        except (portalocker.AlreadyLocked, FileNotFoundError):
            raise in_use from None
        except portalocker.LockException as fault:  # as on Lustre without `flock`, or NFS without its daemon
            logging.getLogger("bigfkc").warning(
                f"The file system of {folder} has no locks ({fault.__cause__}), so nothing keeps a second "
                "run out. Start only one at a time."
            )
        try:
            yield Lock()
        finally:
            with suppress(OSError):
                path.unlink()
                for made in created:
                    made.rmdir()  # fails, as it should, unless the run has left nothing
