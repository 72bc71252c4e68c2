"""A later version's options, defaults and fields leave a stored result valid."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import bigfkc
from bigfkc import InputError, values
from bigfkc.engine.plan import Plan
from tests.support import blobs, snapshot

QUICK = {"kernel": "linear", "m": 2}


def edit_header(result, change):
    path = result.store.location.path / "zarr.json"
    root = json.loads(path.read_text())
    change(root["attributes"]["bigfkc"])
    path.write_text(json.dumps(root))


def test_a_new_option_a_new_default_and_a_new_field_change_nothing(tmp_path, monkeypatch):
    x, out = blobs(200)[0], tmp_path / "out"

    def as_an_earlier_version(header):
        del header["options"]["min_cluster_size"]
        header["options"]["prototypes"] = "a default since changed"

    edit_header(bigfkc.cluster(x, out, 4, **QUICK), as_an_earlier_version)
    before = snapshot(out)
    monkeypatch.delitem(values._REGISTRY, "plan")
    monkeypatch.delitem(values._MIGRATIONS, "plan")

    @dataclass(frozen=True)
    class Later(Plan, name="plan"):
        added: int = 0

    assert bigfkc.cluster(x, out, 4, **QUICK).report["blocks_labelled"] == 0
    with pytest.raises(InputError, match="another --min-cluster-size"):
        bigfkc.cluster(x, out, 4, min_cluster_size=5, **QUICK)
    assert snapshot(out) == before


def test_a_rerun_keeps_the_columns_that_an_earlier_version_chose(tmp_path):
    file, out = tmp_path / "x.parquet", tmp_path / "out"
    pd.DataFrame(blobs(200)[0], columns=list("abcd")).to_parquet(file)
    first = bigfkc.cluster(file, out, 3, columns="a,b,c", **QUICK)
    labels = first.labels[:]
    edit_header(first, lambda header: header["options"].update(columns=None))
    (out / "labels/c/0").unlink()
    mended = bigfkc.cluster(file, out, 3, **QUICK)
    assert mended.report["feature_names"] == list("abc") and np.array_equal(mended.labels[:], labels)
    assert bigfkc.cluster(file, out, 3, overwrite=True, **QUICK).report["n_features"] == 4
