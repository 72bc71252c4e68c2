"""Files in a bucket, against the S3 server of the bucket tests."""

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import bigfkc
from bigfkc.storage.places.location import locate
from tests.storage.formats.reading import values_of
from tests.storage.test_bucket import prefix, pytestmark, server  # noqa: F401
from tests.storage.test_inputs import FRAME, WRITERS, X


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name", ["c.npy", "csr.h5ad", "variables.zarr", "groups.parquet", "parts", "x.tsv.gz"]
)
def test_a_file_in_a_bucket_gives_the_same_numbers(name, prefix, tmp_path):  # noqa: F811
    WRITERS[name](tmp_path / name)
    for entry in locate(tmp_path).entries():
        locate(prefix).put(entry.key, (tmp_path / entry.key).read_bytes())
    assert_array_equal(values_of(f"{prefix}/{name}"), X)
    if name == "parts":
        assert_array_equal(values_of(f"{prefix}/parts/part-*.parquet"), X)


def test_text_is_staged_and_exported_in_a_bucket(prefix, tmp_path):  # noqa: F811
    locate(prefix).put("x.csv", FRAME.to_csv(index=False).encode())
    result = bigfkc.cluster(f"{prefix}/x.csv", f"{prefix}/out.zarr", n_clusters=2, kernel="rbf")
    bigfkc.export(result, f"{prefix}/out.parquet", keep="f0")
    (tmp_path / "out.parquet").write_bytes(locate(prefix).get("out.parquet"))
    assert_array_equal(pd.read_parquet(tmp_path / "out.parquet").label, result.labels[:])
