import errno
import json
import os
import pickle

import h5py
import pytest

import bigfkc
from bigfkc.storage.places import folder
from bigfkc.storage.places.base import digest_objects, is_unchanged, join_digests
from bigfkc.storage.places.location import expand_pattern, locate
from tests.storage.formats.reading import values_of
from tests.support import blobs, stored


def place_with(root, *keys):
    for key in keys:
        locate(root).put(key, b"1")
    return locate(root)


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*.pq", ["a.pq"]),
        ("*/*.pq", ["_id=1/d.pq", "y/b.pq"]),
        ("**/*.pq", ["_id=1/d.pq", "a.pq", "y/b.pq", "y/z/c.pq"]),
        ("y/**", ["y/b.pq", "y/z/c.pq"]),
        ("_temporary/*/?.pq", ["_temporary/0/e.pq"]),
        ("_*.pq", ["_f.pq"]),
    ],
)
def test_a_pattern_stays_between_slashes_and_skips_what_is_hidden(tmp_path, pattern, found):
    hidden = ["_temporary/0/e.pq", "_f.pq", "y/._b.pq", "y/.staging/g.pq", "@eaDir/h.pq"]
    place_with(tmp_path, "a.pq", "y/b.pq", "y/z/c.pq", "_id=1/d.pq", *hidden)
    assert expand_pattern(locate(tmp_path / pattern)) == {locate(tmp_path / key) for key in found}


@pytest.mark.parametrize("keys", [[f"c/{n}/0" for n in range(40)], [f"{n}.0" for n in range(40)]])
def test_the_parts_of_a_listing_make_up_the_whole(tmp_path, monkeypatch, keys):
    monkeypatch.setattr(folder, "_MIN_FAN_OUT", 10)
    place = place_with(tmp_path, "zarr.json", *keys)
    (tmp_path / "dangling").symlink_to("absent")
    listings = pickle.loads(pickle.dumps(place.split_listing(4)))
    assert [len(list(listing())) < 20 for listing in listings] == [True] * 4
    assert sorted(entry.key for listing in listings for entry in listing()) == sorted(["zarr.json", *keys])
    assert join_digests(digest_objects(listing()) for listing in listings) == digest_objects(place.entries())


def test_browsing_changes_neither_an_input_nor_an_empty_output(tmp_path):
    source = stored(tmp_path / "x", blobs(300)[0])
    place_with(tmp_path / "out", ".DS_Store")
    bigfkc.cluster(source, tmp_path / "out", 4, kernel="linear")
    place_with(source, ".DS_Store", "c/._0", "c/1/Thumbs.db", "desktop.ini", ".ipynb_checkpoints/zarr.json")
    assert bigfkc.cluster(source, tmp_path / "out", 4, kernel="linear").report["blocks_labelled"] == 0


def test_a_fingerprint_that_counted_litter_still_matches(tmp_path):
    now = {"objects": [digest_objects(place_with(tmp_path, "0.0", ".DS_Store").entries())], "shape": (3, 2)}
    assert is_unchanged(json.loads(json.dumps(now)), now)
    assert is_unchanged({"objects": [now["objects"][0].with_litter], "shape": [3, 2]}, now)
    assert not is_unchanged({"objects": [digest_objects([])], "shape": [3, 2]}, now)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_a_warning(tmp_path, monkeypatch, code):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    warned = []
    monkeypatch.setattr("portalocker.portalocker.LOCKER", flock)
    monkeypatch.setattr("bigfkc.runtime.executor.log.warning", warned.append)
    assert bigfkc.cluster(blobs(300)[0], tmp_path / "out", 4, kernel="linear").report["status"] == "complete"
    assert ["has no locks" in line for line in warned] == [True]


def test_hdf5_is_read_on_a_file_system_without_locks(tmp_path, monkeypatch):
    x, real = blobs(300)[0], h5py.File.__init__
    with h5py.File(tmp_path / "part.h5", "w") as part, h5py.File(tmp_path / "whole.h5", "w") as whole:
        part["x"], layout = x, h5py.VirtualLayout(x.shape, x.dtype)
        layout[:] = h5py.VirtualSource(part["x"])
        whole.create_virtual_dataset("x", layout)

    def unlockable(file, name, *arguments, **how):
        if isinstance(name, str | os.PathLike) and how.get("locking") is not False:
            raise OSError(errno.ENOLCK, "unable to lock file")
        real(file, name, *arguments, **how)

    monkeypatch.setattr(h5py.File, "__init__", unlockable)
    assert (values_of(tmp_path / "whole.h5") == x).all()
