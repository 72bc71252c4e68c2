"""One set of names, made of traits that tell something."""

import json
import re

import anndata
import numpy as np
import pandas as pd
from click.testing import CliRunner
from scipy import sparse

import bigfkc
from bigfkc.cli.main import commands
from bigfkc.descriptions import survey
from tests.descriptions.results import TEXTS, paired
from tests.support import blobs, stored


def names_of(result, **options):
    return [cluster["name"] for cluster in bigfkc.describe(result, **options)["clusters"]]


def test_a_run_an_export_and_a_page_give_the_names_that_describe_does(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "MAX_SAMPLE_ROWS", 150)  # Chance then decides among the lesser traits.
    x, y = blobs(2000, features=8)
    pd.DataFrame(x + 3 * np.eye(4)[y].repeat(2, axis=1)).add_prefix("x").to_parquet(
        source := tmp_path / "in.parquet"
    )
    printed = CliRunner().invoke(commands, ["cluster", str(source), str(out := tmp_path / "out")]).stdout
    assert re.findall(r"^cluster \d+ +[\d.]+% +(.+)$", printed, re.M) == names_of(out)
    bigfkc.write_report(out, tmp_path / "page.html")
    data = json.loads(re.search('application/json">(.*?)</script>', (tmp_path / "page.html").read_text())[1])
    assert data["levels"]["4"]["names"] == names_of(out) and len(data["levels"]) > 1

    edited = bigfkc.edit(out, name={1: "mine"})
    bigfkc.export(edited, tmp_path / "rows.csv", layers="label,name", using="x0,x1")
    exported = pd.read_csv(tmp_path / "rows.csv").groupby("label").name.first().tolist()
    assert exported == names_of(edited, using="x0,x1") and exported[1] == "mine"


def test_texts_beside_embeddings_give_the_names(tmp_path):
    x, y = blobs(400)
    texts = [f"{TEXTS[kind]} {row}" for row, kind in enumerate(y)]
    pd.DataFrame({"id": [f"t{row}" for row in range(400)], "v": list(x), "body": texts}).to_parquet(
        tmp_path / "in.parquet"
    )
    result = bigfkc.cluster(tmp_path / "in.parquet", None, 4)
    assert names_of(result) == names_of(result, using="body")


def test_a_specific_marker_leads_and_equal_shares_are_no_evidence(rng):
    kind = np.arange(600) % 2
    rates = np.ones((2, 60))
    rates[:, :2] = [[90, 1.6], [30, 0.001]]
    counts = sparse.csr_matrix(rng.poisson(rates[kind]).astype(np.float32))
    cells = anndata.AnnData(
        counts, var=pd.DataFrame(index=["everywhere", "marker", *map("g{}".format, range(58))])
    )
    traits = bigfkc.describe(bigfkc.cluster(cells, None, 2, known_labels=kind), input=cells)["clusters"][0][
        "traits"
    ]
    assert [trait["column"] for trait in traits[:2]] == ["marker", "everywhere"]
    assert "share" in traits[0] and "share" not in traits[1]


def test_a_name_joins_only_what_rows_have_together(tmp_path):
    x, y = blobs(800, clusters=2)
    half = np.where(y == 0, np.arange(800) % 2, -1)
    frame = pd.DataFrame(
        {
            "v": list(x),
            "plan": np.array(["gold", "free", "free"])[half],
            "zone": np.array(["west", "east", "west"])[half],
        }
    )
    frame["tier"] = np.array(["a", "b", "c"])[half]
    result = bigfkc.cluster(frame, None, 2, known_labels=y)
    assert names_of(result, using="plan,zone", input=frame)[0] in ("plan = gold", "zone = east")
    assert names_of(result, using="tier", input=frame)[0] in ("tier = a or b", "tier = b or a")


def test_a_given_name_stays_at_levels_that_keep_its_cluster(tmp_path):
    edited = bigfkc.edit(paired(tmp_path)[1], name={0: "joined", 2: "whole"})
    assert {"joined", "whole"} & set(names_of(edited, level=2)) == {"whole"}
    assert not {"joined", "whole"} & set(names_of(edited, level=6))


def test_an_edit_ends_the_doubt_about_the_number_of_clusters(tmp_path):
    result = bigfkc.cluster(stored(tmp_path / "x", blobs(900, clusters=6)[0]), None, "2:3")
    assert "number of clusters" in " ".join(result.report["warnings"])
    assert not bigfkc.edit(result, merge=[0, 1]).report["warnings"]
