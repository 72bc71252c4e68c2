"""`--where` and `--within`."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_array_equal

import bigfkc
from bigfkc import InputError
from bigfkc.engine.inputs import open_input
from bigfkc.jobs.narrowing import narrow_source
from bigfkc.options import Options
from bigfkc.storage.blocks import Box
from tests.support import blobs

pytestmark = pytest.mark.usefixtures("small_blocks")

QUICK = {"kernel": "linear", "m": 2, "params": {"starts": 1}}
X, Y = blobs(900, 4, 4)
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(site=np.where(np.arange(900) % 3, "north", "south"))
SMALL = pd.DataFrame(
    {
        "x": np.float32([0.1, 0.2, np.nan, 4]),
        "id": 2**60 + np.arange(4),
        "lang": ["de", " fr", None, "a,b"],
        "pay": [">50K", "<=50K", ">50K", "?"],
        "ok": [True, False, True, False],
        "at": pd.to_datetime(["2030-01-01 10:00", "2030-02-01 00:00", None, "2031-01-01 00:00"]),
    }
)


def inside(data, where, **options):
    options = Options.parse({"where": where, **options})
    source = narrow_source(data, open_input(data, options), options)
    return np.flatnonzero(source.read_mask(Box((0,) * len(source.layout.grid), source.layout.grid))).tolist()


@pytest.fixture(params=["frame", "parquet", "csv"])
def small(request, tmp_path):
    if request.param == "frame":
        return SMALL
    getattr(SMALL, f"to_{request.param}")(file := tmp_path / f"x.{request.param}", index=False)
    return file


def test_conditions_mean_the_same_in_every_table(small):
    cases = {
        "x=0.1,4": [0, 3],
        "X >= 0.2": [1, 3],
        "x!=4": [0, 1],
        "x=": [2],
        "lang=de,fr": [0, 1],
        "lang!=de": [1, 3],
        'lang="a,b"': [3],
        "lang!=": [0, 1, 3],
        "lang<e": [0, 3],
        "pay=>50K": [0, 2],
        "ok=true": [0, 2],
        "at<2030-02-01": [0],
        "at>=2030-01-01 12:00": [1, 3],
    }
    assert {where: inside(small, where) for where in cases} == cases
    assert inside(small, ["x<1", "ok==False"]) == [1]


def test_a_large_integer_is_compared_exactly():
    assert inside(SMALL, f"id={2**60 + 1}") == [1]


@pytest.mark.parametrize(
    ("where", "naming"),
    [
        ("lang", "no condition"),
        ("long=de", "Did you mean 'lang'"),
        ("x<1,2", "one value"),
        ("x<1 or __import__('os')", "is not one"),
        ("at>soon", "holds times"),
        ("lang>3", "holds 'de'"),
        ("lang=DE", "No row"),
    ],
)
def test_bad_conditions_are_refused(where, naming):
    with pytest.raises(InputError, match=naming):
        inside(SMALL, where)


def test_cells_and_pixels_are_chosen_by_their_annotations_or_their_features():
    obs = pd.DataFrame({"donor": pd.Categorical(list("aabb"))}, index=list("wxyz"))
    cells = anndata.AnnData(
        scipy.sparse.csr_matrix(np.eye(4, dtype="f")), obs, pd.DataFrame(index=list("ghij"))
    )
    assert inside(cells, ["donor=b", "i<1"]) == [3]
    cube = xr.Dataset({"red": (("y", "x"), np.arange(6.0).reshape(2, 3))}, {"y": [10, 20], "x": [1, 2, 3]})
    assert inside(cube.assign(blue=-cube.red), ["y>10", "red<5"]) == [3, 4]
    assert inside(np.arange(12.0).reshape(2, 3, 2), "1>6") == [3, 4, 5]


def test_the_chosen_rows_are_clustered_as_if_they_were_all(tmp_path):
    south, options = (FRAME.site == "south").to_numpy(), {"sample_size": 400, **QUICK}
    some = bigfkc.cluster(FRAME, tmp_path / "some", 4, where="site=south", **options)
    alone = bigfkc.cluster(FRAME[south], tmp_path / "alone", 4, **options)
    assert_array_equal(some.memberships[:][south], alone.memberships[:])
    assert (some.labels[:][~south] == -1).all() and not some.report["warnings"]
    with pytest.raises(InputError, match="another --where"):
        bigfkc.cluster(FRAME, tmp_path / "some", 4, where="site=north", **options)
    for command in (bigfkc.predict, bigfkc.update):
        later = command(some, FRAME, tmp_path / command.__name__, where="site!=south")
        assert_array_equal(later.labels[:] < 0, south)


def test_sparse_rows_are_narrowed_where_whole_blocks_are_left_out(tmp_path):
    rows = scipy.sparse.csr_array(np.c_[np.arange(900) >= 500, X])
    result = bigfkc.cluster(rows, tmp_path / "out", 4, where="0=1", strategy="sp", scale="standard", **QUICK)
    assert_array_equal(result.labels[:] >= 0, np.arange(900) >= 500)


def test_within_takes_clusters_of_the_same_rows_and_refuses_others(tmp_path):
    FRAME.to_parquet(file := tmp_path / "x.parquet")
    whole = bigfkc.cluster(file, tmp_path / "whole", 4, **QUICK)
    chosen = np.isin(whole.labels[:], [1, 3]) & (FRAME.site == "north")
    for name, data, within in (("file", file, f"{whole.path}:3,1"), ("copy", FRAME, (whole, [1, 3]))):
        inner = bigfkc.cluster(data, tmp_path / name, 2, within=within, where="site=north", **QUICK)
        assert_array_equal(inner.labels[:] >= 0, chosen)
        assert not inner.report["warnings"]
    refused = {"shape": (FRAME[:50], 0), "other rows": (FRAME[::-1], 0), "cluster 4": (file, 4)}
    for naming, (data, cluster) in refused.items():
        with pytest.raises(InputError, match=naming):
            bigfkc.cluster(data, tmp_path / "out", 2, within=(whole, cluster), **QUICK)
    with pytest.raises(InputError, match="overlaps"):
        bigfkc.cluster(file, whole.path, 2, within=(whole, 0), overwrite=True, **QUICK)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_within_refuses_an_input_of_which_only_a_few_late_rows_have_moved(tmp_path, has_checksums):
    FRAME.to_parquet(file := tmp_path / "x.parquet")
    whole = bigfkc.cluster(file if has_checksums else FRAME, tmp_path / "whole", 4, **QUICK)
    FRAME.iloc[np.r_[:880, 899:879:-1]].to_parquet(file, index=False)
    with pytest.raises(InputError, match="another order"):
        bigfkc.cluster(file, tmp_path / "out", 2, within=(whole, 0), **QUICK)


def test_a_key_in_a_text_file_or_a_partition_matches_only_itself(tmp_path):
    frame = pd.DataFrame(
        {"x": [3.5, 1, 2, 4], "store": ["007", "7", "7.0", "07"], "id": 2**60 + np.arange(4)}
    )
    frame.to_csv(file := tmp_path / "rows.csv", index=False)
    assert inside(file, "store=007", columns="x") == [0]
    assert inside(file, "store=7", columns="x") == [1, 2]
    assert inside(file, f"id={2**60 + 1}", columns="x") == [1]
    assert inside(file, "x=3.50", columns="x") == [0]
    frame[:2].to_parquet(tmp_path / "parts", partition_cols=["store"])
    assert inside(tmp_path / "parts", "store=7", columns="x") == [1]


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y"])
def test_written_dates_are_compared_as_dates(tmp_path, form):
    days = pd.to_datetime(["2030-01-31", "2030-03-01", "2029-12-15"]).strftime(form)
    pd.DataFrame({"x": [0.5, 1, 2], "day": days}).to_csv(file := tmp_path / "rows.csv", index=False)
    assert inside(file, "day>=2030-02") == [1]
    assert inside(file, "day<2030-01-31") == [2]
    with pytest.raises(InputError, match="holds times"):
        inside(file, "day>=1 Mar 2030")


def test_two_conditions_in_one_are_refused():
    with pytest.raises(InputError, match="two conditions"):
        inside(SMALL, "lang!=de and x<3", columns="x")
