import csv
import json

import anndata
import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import bigfkc
from bigfkc.cli.main import commands
from bigfkc.engine import plan
from bigfkc.errors import InputError
from tests.support import blobs, stored

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X = np.random.default_rng(0).normal(size=(120, 2)) + 9 * (np.arange(120) % 3)[:, None]
NAMES = ["=SUM(A1)", "-3.5", "@x", "007", *map("n{}".format, range(116))]
FRAME = pd.DataFrame({"id": np.arange(120) * 7, "label": NAMES, "a": X[:, 0], "b": X[:, 1]})
FRAME.loc[5, "a"] = np.nan


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(plan, "_BLOCK_ROWS", 50)


def clustered(data, folder, **options):
    return bigfkc.cluster(data, folder / "out.zarr", n_clusters=3, kernel="rbf", m=2, **options)


@pytest.fixture
def result(tmp_path):
    FRAME.to_csv(tmp_path / "in.csv", index=False)
    return clustered(tmp_path / "in.csv", tmp_path, columns=["a", "b"])


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_kept_columns_join_the_export_back_to_the_input(kind, tmp_path):
    getattr(FRAME, f"to_{kind}")(tmp_path / f"in.{kind}", index=False)
    result = clustered(tmp_path / f"in.{kind}", tmp_path, columns=["a", "b"])
    done = CliRunner().invoke(commands, ["export", result.path, str(tmp_path / "x.pq"), "--keep", "id,label"])
    assert done.exit_code == 0, done.output
    table = pd.read_parquet(tmp_path / "x.pq")
    assert (table.id.tolist(), table.input_label.tolist()) == (FRAME.id.tolist(), NAMES)
    assert_array_equal(table.label, result.labels[:])
    assert_array_equal(table.filter(like="membership"), result.memberships[:])


def test_text_in_csv_cannot_run_as_a_formula(result, tmp_path):
    bigfkc.export(result, tmp_path / "x.csv", keep="label")
    with (tmp_path / "x.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["input_label"] for row in rows[:4]] == ["'=SUM(A1)", "-3.5", "'@x", "007"]
    assert (len(rows), rows[5]["label"], rows[5]["membership_0"]) == (120, "-1", "")


@pytest.mark.parametrize(("top", "columns"), [(0, []), (1, ["top1_membership", "top1_cluster"])])
def test_a_result_with_only_its_top_memberships(top, columns, tmp_path):
    result = clustered(X, tmp_path, top=top)
    bigfkc.export(result, tmp_path / "x.csv.gz")
    table = pd.read_csv(tmp_path / "x.csv.gz")
    assert list(table) == ["row", "label", *columns]
    assert_array_equal(table.iloc[:, -1], result.labels[:])


@pytest.mark.parametrize(
    ("file", "keep", "cause"),
    [
        ("in.csv", (), "the input"),
        ("out.zarr/x.csv", (), "the result"),
        ("x.xlsx", (), r"\.parquet"),
        ("x.tif", (), "2-D"),
        ("absent/x.csv", ["idd"], "Did you mean"),
        ("x.csv", ["idd"], "Did you mean 'id'"),
    ],
)
def test_a_refusal_changes_nothing(result, tmp_path, file, keep, cause):
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with pytest.raises(InputError, match=cause):
        bigfkc.export(result, tmp_path / file, keep=keep)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("content", [b"torn", None])
def test_a_damaged_result_leaves_an_earlier_export_alone(result, tmp_path, content):
    (tmp_path / "x.csv").write_text("earlier")
    chunk = tmp_path / "out.zarr/labels/c/2"
    chunk.write_bytes(content) if content else chunk.unlink()
    with pytest.raises(InputError, match=r"damaged|lost chunks"):
        bigfkc.export(result, tmp_path / "x.csv")
    assert (tmp_path / "x.csv").read_text() == "earlier"
    assert not list(tmp_path.glob(".*"))


def test_keys_are_not_taken_from_an_input_that_has_changed(result, tmp_path):
    FRAME[::-1].to_csv(tmp_path / "in.csv", index=False)
    with pytest.raises(InputError, match="has changed"):
        bigfkc.export(result, tmp_path / "x.csv", keep="id")
    FRAME.to_csv(tmp_path / "moved.csv", index=False)
    bigfkc.export(result, tmp_path / "x.csv", keep="id", input=tmp_path / "moved.csv")
    assert_array_equal(pd.read_csv(tmp_path / "x.csv").id, FRAME.id)


def test_cells_keep_their_names_and_annotations(tmp_path):
    obs = pd.DataFrame({"kind": pd.Categorical(["t", "b", None] * 40), "n": pd.array([1, None] * 60)}, NAMES)
    anndata.AnnData(X, obs).write_h5ad(tmp_path / "cells.h5ad")
    bigfkc.export(
        clustered(tmp_path / "cells.h5ad", tmp_path), tmp_path / "x.parquet", keep="obs_names,kind,n"
    )
    table = pd.read_parquet(tmp_path / "x.parquet")
    assert table.obs_names.tolist() == NAMES
    assert table.kind[:2].tolist() == ["t", "b"]
    assert (table.kind.isna().sum(), table.n.isna().sum()) == (40, 60)


def test_a_cube_is_exported_with_its_coordinates(tmp_path):
    dims, time = ("time", "lon", "lat"), pd.date_range("2024-01-01", periods=1)
    cube = xr.Dataset(
        {"a": (dims, X[:, 0].reshape(1, 12, 10)), "b": (dims, X[:, 1].reshape(1, 12, 10))},
        {"time": time, "lon": np.arange(12) + 0.5, "lat": 49.5 - np.arange(10)},
    )
    cube.to_zarr(tmp_path / "cube.zarr")
    result = clustered(tmp_path / "cube.zarr", tmp_path)
    bigfkc.export(result, tmp_path / "x.parquet", keep="a")
    table = pd.read_parquet(tmp_path / "x.parquet").set_index(list(dims)).to_xarray()
    assert_array_equal(table.a.sel(time=time, lat=cube.lat), cube.a)
    bigfkc.export(result, tmp_path / "x.tif")
    with rasterio.open(tmp_path / "x.tif") as raster:
        assert_array_equal(raster.read(1), result.labels[0].T)
        assert_array_equal(raster.read(3), result.memberships[0, :, :, 1].T)
        assert (tuple(raster.bounds), raster.crs.to_epsg()) == ((0, 40, 12, 50), 4326)


def test_a_rotated_geotiff_comes_back_in_the_same_place(tmp_path):
    place = {"crs": rasterio.CRS.from_epsg(32633), "transform": rasterio.Affine(10, 1, 5e5, 2, -10, 6e6)}
    with rasterio.open(
        tmp_path / "in.tif", "w", width=12, height=10, count=2, dtype="float64", **place
    ) as raster:
        raster.write(X.T.reshape(2, 10, 12))
    bigfkc.export(clustered(tmp_path / "in.tif", tmp_path, top=0), tmp_path / "x.tif")
    with rasterio.open(tmp_path / "x.tif") as raster:
        assert {"crs": raster.crs, "transform": raster.transform} == place
        assert raster.dtypes == ("int32",)


def test_a_table_of_the_same_rows_serves_to_describe_and_export_an_array(tmp_path):
    x, classes = blobs(400)
    result = bigfkc.cluster(stored(tmp_path / "x", x), tmp_path / "out", 4)
    table = pd.DataFrame({"kind": np.array(["ash", "elm", "fir", "oak"])[classes]})
    described = json.dumps(bigfkc.describe(result, using="kind", input=table))
    assert all(kind in described for kind in table.kind.unique())
    bigfkc.export(result, tmp_path / "out.csv", keep="kind", input=table)
    assert list(pd.read_csv(tmp_path / "out.csv").kind) == list(table.kind)
    with pytest.raises(bigfkc.InputError):
        bigfkc.export(result, tmp_path / "short.csv", keep="kind", input=table[:300])
