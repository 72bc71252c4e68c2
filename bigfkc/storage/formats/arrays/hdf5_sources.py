"""The files that hold an HDF5 dataset's values. Where one is lost, HDF5 reads fill and says nothing."""

import errno
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bigfkc.errors import InputError, optional

REMEDY = "Put it back where it was."
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)  # the last is the kernel's own ENOTSUPP


def open_file(file: Any) -> Any:
    """With HDF5's lock, which shows that a writer is at work, unless the file system has none."""
    h5py = optional("h5py", "hdf5")
    try:
        return h5py.File(file, "r")
    except OSError as fault:
        if fault.errno not in _NO_LOCKS:
            raise
    return h5py.File(file, "r", locking=False)


def source_files(dataset: Any, name: str, depth: int = 0) -> Iterator[Path]:
    """Those of a virtual dataset, and of external storage. Raises InputError for one that is lost."""
    home, needed = Path(dataset.file.filename), dataset.nbytes
    for file, offset, size in dataset.external or ():
        held = min(size, needed)
        if not Path(file).is_file() or Path(file).stat().st_size < offset + held:
            raise InputError(
                f"{name} is stored in {Path(file).absolute()}, which is lost or cut short. {REMEDY}"
            )
        needed -= held
        yield Path(file)
    sources = dataset.virtual_sources() if dataset.is_virtual and depth < 8 else ()
    for file, path in dict.fromkeys((source.file_name, source.dset_name) for source in sources):
        if "%b" in file + path:  # a numbered series, which ends with the last member that is there
            continue
        places = [home] if file == "." else [home.parent / file, home.parent / Path(file).name, Path(file)]
        if (found := next((place for place in places if place.is_file()), None)) is None:
            raise InputError(f"{name} is a virtual dataset, and its source {file} is lost. {REMEDY}")
        with open_file(found) as opened:
            if path not in opened:
                raise InputError(
                    f"{name} is a virtual dataset, and its source {found} lacks {path}. {REMEDY}"
                )
            yield from source_files(opened[path], name, depth + 1)
        yield found
