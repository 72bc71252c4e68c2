"""The other files that hold an HDF5 dataset's values. Where one is lost, HDF5 reads fill and says nothing."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bigfkc.errors import InputError

REMEDY = "Put it back where it was."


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
        with type(dataset.file)(found, "r") as opened:
            if path not in opened:
                raise InputError(
                    f"{name} is a virtual dataset, and its source {found} lacks {path}. {REMEDY}"
                )
            yield from source_files(opened[path], name, depth + 1)
        yield found
