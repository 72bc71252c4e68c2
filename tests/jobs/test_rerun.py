"""A later version's options, defaults and fields leave a stored result valid."""

import json
from dataclasses import dataclass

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
