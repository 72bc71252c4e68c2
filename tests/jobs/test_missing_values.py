"""Absent chunks and --nodata."""

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

import bigfkc
from bigfkc.storage.source import Conventions
from tests.storage.formats.reading import values_of

ROWS = np.arange(1, 161).reshape(40, 4)
QUICK = {"kernel": "linear", "workers": 1}


@pytest.mark.parametrize("kind", ["v2", "v3", "shards", "hdf5"])
def test_only_rows_wholly_in_absent_chunks_are_missing(tmp_path, kind):
    path, like = tmp_path / "rows", {"shape": ROWS.shape, "dtype": "int16", "chunks": (10, 2)}
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        if kind == "hdf5":
            path, array = file.filename, file.create_dataset("x", **like)
        else:
            like |= {"chunks": (5, 2), "shards": (10, 2)} if kind == "shards" else {}
            array = zarr.create_array(path, zarr_format=2 if kind == "v2" else 3, **like)
        array[:20], array[30:, :2] = ROWS[:20], ROWS[30:, :2]
    expected = ROWS.astype(float)
    expected[20:30], expected[30:, 2:] = np.nan, 0
    assert_array_equal(values_of(path, conventions=Conventions()), expected)
    assert np.isnan(values_of(path, columns=("2", "3"), conventions=Conventions())[20:]).all()


def test_absent_chunks_of_a_cube_whose_variables_order_their_axes_differently(tmp_path):
    plane = np.ones((4, 6), "int16")
    plane[:2, 3:] = 0
    cube = xr.Dataset({"a": (("y", "x"), plane), "b": (("x", "y"), plane.T)})
    cube.to_zarr(tmp_path, consolidated=False, encoding={"a": {"chunks": (2, 3)}, "b": {"chunks": (3, 1)}})
    assert_array_equal(
        np.isnan(values_of(tmp_path, conventions=Conventions())).all(axis=1), plane.ravel() == 0
    )


@pytest.mark.parametrize("part", ["data", "indices"])
def test_sparse_rows_whose_entries_are_absent_are_missing(tmp_path, part):
    matrix, group = csr_array(ROWS), zarr.open_group(tmp_path).create_group("X")
    group.attrs.update({"encoding-type": "csr_matrix", "shape": ROWS.shape})
    for name in ("data", "indices", "indptr"):
        group.create_array(name, data=getattr(matrix, name), chunks=(30,))
    (tmp_path / "X" / part / "c/1").unlink()  # the rows 8 to 14, and half of the row 7
    for columns in (None, ("3",)):
        values = values_of(tmp_path, columns=columns, conventions=Conventions())
        assert np.flatnonzero(np.isnan(values).any(axis=1)).tolist() == list(range(8, 15))
    assert np.isfinite(values_of(tmp_path, conventions=Conventions(absent_chunks="fill"))).all()
    (tmp_path / "X/indptr/c/0").unlink()
    with pytest.raises(bigfkc.InputError, match="Finish the copy"):
        values_of(tmp_path, conventions=Conventions())


def test_a_csc_matrix_with_absent_entries_is_refused(tmp_path):
    matrix, group = csr_array(ROWS).tocsc(), zarr.open_group(tmp_path / "x").create_group("X")
    group.attrs.update({"encoding-type": "csc_matrix", "shape": ROWS.shape})
    for name in ("data", "indices", "indptr"):
        group.create_array(name, data=getattr(matrix, name), chunks=(40,))
    (tmp_path / "x/X/data/c/1").unlink()
    with pytest.raises(bigfkc.InputError, match="--absent-chunks fill"):
        bigfkc.cluster(tmp_path / "x", tmp_path / "out", 2, kernel="linear")
    filled = bigfkc.cluster(tmp_path / "x", tmp_path / "out", 2, kernel="linear", absent_chunks="fill")
    assert (filled.labels[:] >= 0).all()


def test_the_choice_for_absent_chunks_outlasts_the_command(tmp_path):
    zarr.create_array(source := tmp_path / "rows", shape=ROWS.shape, dtype="f4", chunks=(10, 4))[:30] = ROWS[
        :30
    ]
    assert bigfkc.cluster(source, tmp_path / "default", 2, **QUICK).report["rows_skipped"] == 10
    bigfkc.cluster(source, tmp_path / "filled", 2, absent_chunks="fill", **QUICK)
    again = bigfkc.cluster(source, tmp_path / "filled", 2, **QUICK)
    assert (again.report["rows_skipped"], again.report["blocks_labelled"]) == (0, 0)
    assert bigfkc.predict(again, source, tmp_path / "new").report["rows_skipped"] == 0


def test_nodata_is_the_stored_value_in_any_input(tmp_path):
    rows = np.where(ROWS == 6, -99, ROWS)
    (frame := pd.DataFrame(rows, columns=list("abcd")) + 0.0).to_csv(tmp_path / "t.csv", index=False)
    zarr.create_array(tmp_path / "packed", data=rows, attributes={"scale_factor": 0.1, "add_offset": 3})
    for data in (rows, csr_array(rows), frame, tmp_path / "t.csv", tmp_path / "packed"):
        named = {"columns": tuple("abcd")} if data is frame or str(data).endswith("csv") else {}
        assert_array_equal(np.isnan(values_of(data, nodata=-99.0, **named)), ROWS == 6)
    assert rows[1, 1] == -99
    fitted = bigfkc.cluster(rows, tmp_path / "fit", 2, nodata=-99, **QUICK)
    assert fitted.labels[1] == bigfkc.predict(fitted, rows, tmp_path / "new").labels[1] == -1
