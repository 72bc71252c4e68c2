"""HDF5 files, including NetCDF-4 and .h5ad."""

import errno
import posixpath
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.errors import InputError, import_optional
from bigfkc.storage.formats.arrays import ChunkListing, Slices, StoredArray, Tree, get_netcdf_fill
from bigfkc.storage.places.base import digest_objects
from bigfkc.storage.places.location import (
    Folder,
    Location,
    is_operational_error,
    locate,
    make_damaged_error,
    open_binary,
)
from bigfkc.storage.source import MIB
from bigfkc.values import Array

_INTERNAL_ATTRS = ("CLASS", "NAME", "REFERENCE_LIST", "DIMENSION_LIST", "DIMENSION_LABELS", "_Netcdf4", "_nc")
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_DECODING_ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError)  # h5py raises any of these.
_NO_LOCK_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)  # 524 is the kernel's own ENOTSUPP.
_MAX_EXTERNAL_LINKS = 4  # Links from file to file can form a circle.
_MAX_VIRTUAL_DEPTH = 8
_CHUNK_CACHE_BYTES = 8 * MIB
_REMEDY = "Put it back where it was."


@dataclass(frozen=True, eq=False, kw_only=True)
class _Hdf5Array(StoredArray):
    location: Location
    path: str  # of the dataset in the file
    library_bytes: int = 40 * MIB

    def read(self, slices: Slices) -> Array:
        spans = ", ".join(f"{span.start}:{span.stop}" for span in slices)
        with _open_location(self.location, f"A chunk in [{spans}] of {self.name}") as file:
            try:
                return np.asarray(file[self.path][slices])
            except OSError:
                self._require_filters(file[self.path])
                raise

    def scratch_bytes(self, wanted: int, decoded: int, chunk: int) -> int:
        return 3 * chunk + _CHUNK_CACHE_BYTES  # The buffer for decompression grows by doubling.

    def list_chunks(self) -> ChunkListing:
        with _open_location(self.location, self.name) as file:
            # This frame must hold no reference to the dataset. See `_open_location`.
            return self._list_dataset_chunks(file[self.path])

    def _list_dataset_chunks(self, dataset: Any) -> ChunkListing:
        if dataset.is_virtual or dataset.external:
            return ChunkListing(self._compute_digest(dataset), self._warn_of_unmapped_cells(dataset))
        chunks = dataset.chunks or tuple(max(1, length) for length in self.shape)
        absent = np.zeros([-(-n // step) for n, step in zip(self.shape, chunks, strict=True)], bool)

        def mark_present(chunk: Any) -> None:
            absent[tuple(np.floor_divide(chunk.chunk_offset, chunks))] = False

        if not dataset.chunks:
            absent[...] = not dataset.id.get_storage_size()
        elif dataset.id.get_num_chunks() < absent.size:
            absent[...] = True
            dataset.id.chunk_iter(mark_present)
        digest = self._compute_digest(dataset)
        return ChunkListing.from_flags(digest, self.name, dataset.fillvalue, absent, chunks)

    def _compute_digest(self, dataset: Any) -> str:
        entries = list(self.location.entries())
        if dataset.is_virtual or dataset.external:
            if not isinstance(self.location, Folder):
                raise InputError(f"The values of {self.name} lie in other files. Copy them all to a folder.")
            # Stored fingerprints leave out the sources that were written before the file that joins them.
            joined_at = self.location.path.stat().st_mtime_ns
            for file in _find_source_files(dataset, self.name):
                if file.stat().st_mtime_ns > joined_at:
                    entries += locate(file).entries()
        return digest_objects(entries)

    def _warn_of_unmapped_cells(self, dataset: Any) -> tuple[str, ...]:
        """Return a warning if a virtual dataset has cells that none of its sources covers."""
        n_mapped = dataset.size
        if dataset.is_virtual:
            with suppress(*_DECODING_ERRORS):  # An unlimited selection has no count.
                n_mapped = sum(source.vspace.get_select_npoints() for source in dataset.virtual_sources())
        if 0 <= n_mapped < dataset.size:
            absent = f"{dataset.size - n_mapped:,} of {dataset.size:,} cells"
            return (f"{absent} of {self.name} are absent and read as {dataset.fillvalue}.",)
        return ()

    def _require_filters(self, dataset: Any) -> None:
        settings = dataset.id.get_create_plist()
        for number, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
            if not import_optional("h5py", "hdf5").h5z.filter_avail(number):
                raise InputError(
                    f"{self.name} needs the HDF5 filter {number} {name.decode(errors='replace')}".strip()
                    + ". Install hdf5plugin, or name the folder of the filter's plugin in HDF5_PLUGIN_PATH."
                )


def open_hdf5(location: Location) -> Tree:
    """Return a file's groups and datasets as a tree, following its links."""
    h5py = import_optional("h5py", "hdf5")
    tree = Tree(str(location), {}, {}, location)
    first_paths: dict[Any, str] = {}  # by object id, since one object may have several paths

    # `home` is the file that holds the node, and `n_links` counts the external links that led there.
    def add_node(path: str, node: Any, home: Location, n_links: int) -> None:
        first_path = first_paths.setdefault(node.id, path)
        if first_path != path:
            tree.aliases[path] = first_path
        elif isinstance(node, h5py.Dataset) and _BARE_DIMENSION not in str(node.attrs.get("NAME")):
            tree.arrays[path] = _wrap_dataset(node, f"{path} in {location}", home)
        elif isinstance(node, h5py.Group):
            tree.groups[path] = _read_attributes(node)
            for name in sorted(node, key=str):
                follow_link(posixpath.join(path, str(name)), node, name, home, n_links)

    def follow_link(path: str, group: Any, name: str, home: Location, n_links: int) -> None:
        link = None
        try:
            link = group.get(name, getlink=True)
            if isinstance(link, h5py.HardLink):
                add_node(path, group[name], home, n_links)
            elif isinstance(link, h5py.SoftLink):
                tree.aliases[path] = posixpath.join(posixpath.dirname(path), link.path).strip("/")
            elif isinstance(link, h5py.ExternalLink) and n_links < _MAX_EXTERNAL_LINKS:
                if not isinstance(home, Folder):
                    raise ValueError("links are followed only in a folder")
                add_node(path, group[name], locate(group[name].file.filename), n_links + 1)
        except _DECODING_ERRORS as error:
            if isinstance(link, h5py.ExternalLink):
                tree.unreadable[path] = f"it links to {link.path} in {link.filename}: {error}"
            elif is_operational_error(error):
                raise
            else:
                tree.unreadable[path] = str(error)

    with _open_location(location, str(location)) as file:
        try:
            add_node("", file, location, 0)
        finally:
            first_paths.clear()
    return tree


def _wrap_dataset(dataset: Any, name: str, location: Location) -> _Hdf5Array:
    shape = dataset.shape or ()
    attrs = _read_attributes(dataset)
    dims = _read_dims(dataset) if shape else None
    netcdf_fill = get_netcdf_fill(dataset.dtype)
    is_netcdf = "_NCProperties" in dataset.file.attrs or (dims and dataset.fillvalue == netcdf_fill)
    return _Hdf5Array(
        name=name,
        shape=shape,
        dtype=dataset.dtype,
        chunks=dataset.chunks or (1,) * len(shape),
        dims=dims,
        attrs=attrs,
        default_fill=netcdf_fill if is_netcdf and "_FillValue" not in attrs else None,
        location=location,
        path=dataset.name,
    )


def _read_dims(dataset: Any) -> tuple[str, ...] | None:
    """Return the names of the axes, or None unless each has a different one."""
    if dataset.is_scale and dataset.ndim == 1:
        return (posixpath.basename(dataset.name),)
    names = tuple(posixpath.basename(axis[0].name) if len(axis) else axis.label for axis in dataset.dims)
    return names if all(names) and len(set(names)) == len(names) else None


def _read_attributes(node: Any) -> dict[str, Any]:
    attrs = {}
    for key in node.attrs:
        with suppress(OSError, TypeError):  # Decoding needs no attribute of a type that NumPy lacks.
            if not key.startswith(_INTERNAL_ATTRS):
                value = node.attrs[key]
                if isinstance(value, np.ndarray | np.generic) and value.size == 1:
                    value = value.item()
                attrs[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return attrs


@contextmanager
def _open_location(location: Location, subject: str) -> Iterator[Any]:
    """Open a file for one read only, since its owner could not rewrite a file that stayed open.

    `subject` is what the error calls damaged if h5py fails.
    """
    with suppress(ImportError):  # Most files need none of its filters, and `read` names one that is missing.
        import hdf5plugin  # noqa: F401
    try:
        with ExitStack() as stack:
            is_local = isinstance(location, Folder)
            file = location.url if is_local else stack.enter_context(open_binary(location))
            yield stack.enter_context(_open_file(file))
    except _DECODING_ERRORS as error:
        # HDF5 crashes at exit if a virtual dataset is still referred to, as it would be by these frames.
        for raised in filter(None, (error, error.__context__)):
            traceback.clear_frames(raised.__traceback__)
        if is_operational_error(error):
            raise
        raise make_damaged_error(subject, "HDF5 that h5py can decode", error) from None


def _open_file(file: Any) -> Any:
    """Open a file with HDF5's lock, which reveals an active writer, unless the file system has no locks."""
    h5py = import_optional("h5py", "hdf5")
    try:
        return h5py.File(file, "r")
    except OSError as error:
        if error.errno not in _NO_LOCK_ERRNOS:
            raise
    return h5py.File(file, "r", locking=False)


def _find_source_files(dataset: Any, name: str, depth: int = 0) -> Iterator[Path]:
    """Yield the files that hold the values of a virtual or an externally stored dataset.

    Raise InputError for one that is lost, because HDF5 would silently read fill values in its place.
    """
    home = Path(dataset.file.filename)
    remaining_bytes = dataset.nbytes
    for file, offset, size in dataset.external or ():
        bytes_in_file = min(size, remaining_bytes)
        if not Path(file).is_file() or Path(file).stat().st_size < offset + bytes_in_file:
            raise InputError(
                f"{name} is stored in {Path(file).absolute()}, which is lost or cut short. {_REMEDY}"
            )
        remaining_bytes -= bytes_in_file
        yield Path(file)
    sources = dataset.virtual_sources() if dataset.is_virtual and depth < _MAX_VIRTUAL_DEPTH else ()
    for file, path in dict.fromkeys((source.file_name, source.dset_name) for source in sources):
        if "%b" in file + path:  # A numbered series just ends with the last member that exists.
            continue
        places = [home] if file == "." else [home.parent / file, home.parent / Path(file).name, Path(file)]
        source_path = next((place for place in places if place.is_file()), None)
        if source_path is None:
            raise InputError(f"{name} is a virtual dataset, and its source {file} is lost. {_REMEDY}")
        with _open_file(source_path) as source_file:
            if path not in source_file:
                raise InputError(
                    f"{name} is a virtual dataset, and its source {source_path} lacks {path}. {_REMEDY}"
                )
            yield from _find_source_files(source_file[path], name, depth + 1)
        yield source_path
