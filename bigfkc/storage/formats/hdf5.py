"""HDF5 files, which NetCDF-4 and .h5ad files are too.

MERGED storage.formats.arrays.hdf5_sources: The files that hold an HDF5 dataset's values. Where one is lost, HDF5 reads fill and says nothing.
"""

import errno
import posixpath
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError, optional
from bigfkc.storage.formats.arrays import ChunkListing, Slices, StoredArray, Tree, netcdf_fill
from bigfkc.storage.places.base import objects_digest
from bigfkc.storage.places.location import Folder, Location, damaged, is_passing, locate, open_binary
from bigfkc.storage.source import MIB
from bigfkc.values import Array

BOOKKEEPING = ("CLASS", "NAME", "REFERENCE_LIST", "DIMENSION_LIST", "DIMENSION_LABELS", "_Netcdf4", "_nc")
BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
FAULTS = (OSError, KeyError, RuntimeError, TypeError, ValueError)  # h5py's, for what it cannot decode
MOST_LINKS = 4  # from file to file; links can form a circle


@dataclass(frozen=True, eq=False, kw_only=True)
class Hdf5Array(StoredArray):
    location: Location
    path: str
    library_bytes: int = 40 * MIB

    def read(self, slices: Slices) -> Array:
        spans = ", ".join(f"{span.start}:{span.stop}" for span in slices)
        with _opened(self.location, f"A chunk in [{spans}] of {self.name}") as file:
            try:
                return np.asarray(file[self.path][slices])
            except OSError:
                self._require_filters(file[self.path])
                raise

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return 3 * chunk + 8 * MIB  # the inflating buffer grows by doubling; then there is the chunk cache

    def survey(self) -> ChunkListing:
        with _opened(self.location, self.name) as file:
            return self._listing(file[self.path])  # this frame must not refer to it; see `_opened`

    def _listing(self, dataset: Any) -> ChunkListing:
        if dataset.is_virtual or dataset.external:
            return ChunkListing(self._digest(dataset), tuple(self._unmapped(dataset)))
        chunks = dataset.chunks or tuple(max(1, length) for length in self.shape)
        absent = np.zeros([-(-n // step) for n, step in zip(self.shape, chunks, strict=True)], bool)

        def present(chunk: Any) -> None:
            absent[tuple(np.floor_divide(chunk.chunk_offset, chunks))] = False

        if not dataset.chunks:
            absent[...] = not dataset.id.get_storage_size()
        elif dataset.id.get_num_chunks() < absent.size:
            absent[...] = True
            dataset.id.chunk_iter(present)
        return ChunkListing.of(self._digest(dataset), self.name, dataset.fillvalue, absent, chunks)

    def _digest(self, dataset: Any) -> str:
        entries = list(self.location.entries())
        if dataset.is_virtual or dataset.external:
            if not isinstance(self.location, Folder):
                raise InputError(f"The values of {self.name} lie in other files. Copy them all to a folder.")
            # Stored fingerprints leave out the sources that were written before the file that joins them.
            joined = self.location.path.stat().st_mtime_ns
            later = (file for file in source_files(dataset, self.name) if file.stat().st_mtime_ns > joined)
            entries += [entry for file in later for entry in locate(file).entries()]
        return objects_digest(entries)

    def _unmapped(self, dataset: Any) -> Iterator[str]:
        present = dataset.size
        if dataset.is_virtual:
            with suppress(*FAULTS):  # an unlimited selection has no count
                present = sum(source.vspace.get_select_npoints() for source in dataset.virtual_sources())
        if 0 <= present < dataset.size:
            absent = f"{dataset.size - present:,} of {dataset.size:,} cells"
            yield f"{absent} of {self.name} are absent and read as {dataset.fillvalue}."

    def _require_filters(self, dataset: Any) -> None:
        settings = dataset.id.get_create_plist()
        for number, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
            if not optional("h5py", "hdf5").h5z.filter_avail(number):
                raise InputError(
                    f"{self.name} needs the HDF5 filter {number} {name.decode(errors='replace')}".strip()
                    + ". Install hdf5plugin, or name the folder of the filter's plugin in HDF5_PLUGIN_PATH."
                )


def hdf5_tree(location: Location) -> Tree:
    h5py, tree = optional("h5py", "hdf5"), Tree(str(location), {}, {}, location)

    def add(path: str, node: Any, home: Location, links: int) -> None:
        if (first := paths.setdefault(node.id, path)) != path:
            tree.aliases[path] = first
        elif isinstance(node, h5py.Dataset) and BARE_DIMENSION not in str(node.attrs.get("NAME")):
            tree.arrays[path] = _array(node, f"{path} in {location}", home)
        elif isinstance(node, h5py.Group):
            tree.groups[path] = _attributes(node)
            for name in sorted(node, key=str):
                follow(posixpath.join(path, str(name)), node, name, home, links)

    def follow(path: str, group: Any, name: str, home: Location, links: int) -> None:
        link = None
        try:
            link = group.get(name, getlink=True)
            if isinstance(link, h5py.HardLink):
                add(path, group[name], home, links)
            elif isinstance(link, h5py.SoftLink):
                tree.aliases[path] = posixpath.join(posixpath.dirname(path), link.path).strip("/")
            elif isinstance(link, h5py.ExternalLink) and links < MOST_LINKS:
                if not isinstance(home, Folder):
                    raise ValueError("links are followed only in a folder")
                add(path, group[name], locate(group[name].file.filename), links + 1)
        except FAULTS as fault:
            if isinstance(link, h5py.ExternalLink):
                tree.unreadable[path] = f"it links to {link.path} in {link.filename}: {fault}"
            elif is_passing(fault):
                raise
            else:
                tree.unreadable[path] = str(fault)

    paths: dict[Any, str] = {}  # the first name of each object, which may have several
    with _opened(location, str(location)) as file:
        try:
            add("", file, location, 0)
        finally:
            paths.clear()
    return tree


def _array(dataset: Any, name: str, location: Location) -> Hdf5Array:
    shape, attrs = dataset.shape or (), _attributes(dataset)
    dims = _dimensions(dataset) if shape else None
    is_netcdf = "_NCProperties" in dataset.file.attrs or (
        dims and dataset.fillvalue == netcdf_fill(dataset.dtype)
    )
    return Hdf5Array(
        name=name,
        shape=shape,
        dtype=dataset.dtype,
        chunks=dataset.chunks or (1,) * len(shape),
        dims=dims,
        attrs=attrs,
        default_fill=netcdf_fill(dataset.dtype) if is_netcdf and "_FillValue" not in attrs else None,
        location=location,
        path=dataset.name,
    )


@contextmanager
def _opened(location: Location, what: str) -> Iterator[Any]:
    """Open for one read only: a file that stayed open could not be rewritten by its owner."""
    with suppress(ImportError):  # most files need none of its filters, and `read` names one that is missing
        import hdf5plugin  # noqa: F401
    try:
        with ExitStack() as stack:
            local = isinstance(location, Folder)
            file = location.url if local else stack.enter_context(open_binary(location))
            yield stack.enter_context(open_file(file))
    except FAULTS as fault:
        # HDF5 crashes at exit if a virtual dataset is still referred to, as it would be by these frames.
        for raised in filter(None, (fault, fault.__context__)):
            traceback.clear_frames(raised.__traceback__)
        if is_passing(fault):
            raise
        raise damaged(what, "HDF5 that h5py can decode", fault) from None


def _dimensions(dataset: Any) -> tuple[str, ...] | None:
    if dataset.is_scale and dataset.ndim == 1:
        return (posixpath.basename(dataset.name),)
    names = tuple(posixpath.basename(axis[0].name) if len(axis) else axis.label for axis in dataset.dims)
    return names if all(names) and len(set(names)) == len(names) else None


def _attributes(node: Any) -> dict[str, Any]:
    found = {}
    for key in node.attrs:
        with suppress(OSError, TypeError):  # of a type that NumPy lacks, so none that decoding needs
            if not key.startswith(BOOKKEEPING):
                value = node.attrs[key]
                value = (
                    value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
                )
                found[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return found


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
