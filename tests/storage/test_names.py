"""A file name is any bytes, and old archives are full of Latin-1."""

import os
import shutil
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import rasterio

import bigfkc
from tests.support import blobs, command, stored

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode names")
LATIN, X = os.fsdecode(b"caf\xe9"), blobs(120)[0]
TABLE = pd.DataFrame(X, columns=list("abcd"))


def hdf5(path):
    with h5py.File(path, "w") as file:
        file["x"] = X


def geotiff(path):
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 5e6)}
    with rasterio.open(path, "w", count=4, height=10, width=12, dtype="float32", **place) as raster:
        raster.write(X.T.reshape(4, 10, 12))


def partitioned(path):
    (path / LATIN).mkdir(parents=True)
    (path / f"{LATIN}/{LATIN}.parquet").write_bytes(TABLE.to_parquet())


WRITERS = {
    "zarr": lambda path: stored(path, X),
    "npy": lambda path: np.save(path, X),
    "h5": hdf5,
    "tif": geotiff,
    "csv": lambda path: TABLE.to_csv(path, index=False),
    "parquet": TABLE.to_parquet,
    "parts": partitioned,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_names_that_are_not_utf8_are_read_and_written(tmp_path, suffix):
    WRITERS[suffix](tmp_path / f"plain.{suffix}")
    plain = bigfkc.cluster(tmp_path / f"plain.{suffix}", tmp_path / "plain", 4, kernel="linear")
    (folder := tmp_path / LATIN).mkdir()
    source = shutil.move(tmp_path / f"plain.{suffix}", folder / f"{LATIN}.{suffix}")
    result = bigfkc.cluster(source, folder / LATIN, 4, kernel="linear")
    assert np.array_equal(result.labels[:], plain.labels[:])
    assert bigfkc.cluster(source, folder / LATIN, 4, kernel="linear").report["blocks_labelled"] == 0
    kind, keep = (
        ("tif", ()) if suffix == "tif" else ("parquet", ("a",) * (suffix in ("csv", "parquet", "parts")))
    )
    for name in (f"{LATIN}-out.{kind}", f"{LATIN}-out.csv"):
        bigfkc.export(result, folder / name, keep=keep)
        assert (folder / name).stat().st_size > 120


def test_such_a_name_is_shown_on_a_strict_terminal_and_in_a_report(tmp_path):
    source, out = stored(tmp_path / f"{LATIN}.zarr", X), tmp_path / LATIN
    strict = {"env": os.environ | {"PYTHONIOENCODING": "utf-8:strict"}, "errors": "strict"}
    line = ["cluster", source, out, "-k", 4, "--kernel", "linear", "--metrics-file", f"{out}.prom"]
    done = command(*line, **strict)
    assert (done.returncode, "caf" in done.stdout) == (0, True), done.stderr
    bigfkc.write_report(out, f"{out}.html")
    assert "caf" in (tmp_path / f"{LATIN}.html").read_text()
