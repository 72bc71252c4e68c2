import json
import re
import shutil

import anndata
import numpy as np
import pandas as pd
import polars as pl
import pytest
import rasterio
import scipy.sparse as sp
from click.testing import CliRunner
from numpy.testing import assert_allclose

import bigfkc
from bigfkc import InputError
from bigfkc.cli.main import commands
from bigfkc.cli.summary import format_description
from bigfkc.descriptions import columns, survey
from tests.descriptions.results import paired, with_report
from tests.support import blobs, stored

TOPICS = ["refund", "Password", "délivery"]


def tickets(n=900):
    x, y = blobs(n, 3, 3)
    frame = pd.DataFrame(x.astype(float).round(3) * [1e-3, 1, 1e6], columns=list("abc"))
    return y, frame.assign(
        text=[f"Please help me with the {TOPICS[topic]}, case{i}" for i, topic in enumerate(y)],
        plan=np.where(y == 2, "gold", np.where(np.arange(n) % 2, "free", None)),
        spend=np.where(np.arange(n) % 50, 0.5 + 100.0 * (y == 1), np.nan),
        closed=(pd.Timestamp("2024-05-01 10:30") + pd.to_timedelta(y, "D")).where(y > 0),
        id=[f"t{i}" for i in range(n)],
    )


def fitted(data, folder, k=3, **options):
    return bigfkc.cluster(data, folder / "out", k, **{"kernel": "linear", "columns": "a,b,c", **options})


def by_class(result, y, **how):
    clusters, labels = bigfkc.describe(result, **how)["clusters"], result.labels[:].ravel()
    return [clusters[np.bincount(labels[(y == part) & (labels >= 0)]).argmax()] for part in np.unique(y)]


def first(clusters, key):
    return [cluster["traits"][0][key] for cluster in clusters]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder, (y, frame) = tmp_path_factory.mktemp("table"), tickets()
    frame.loc[7, "a"], frame.loc[11, "b"] = np.nan, -15
    frame.to_parquet(folder / "t.parquet", row_group_size=100)
    return y, frame, fitted(folder / "t.parquet", folder)


def test_clustered_numbers_come_with_their_quartiles_and_examples(table):
    y, frame, result = table
    clusters, labels, tops = by_class(result, y), result.labels[:], result.memberships[:].max(axis=1)
    assert first(clusters, "column") == list("abc")
    for cluster, name in zip(clusters, "abc", strict=True):
        own, trait = labels == cluster["cluster"], cluster["traits"][0]
        assert (cluster["size"], cluster["share"]) == (own.sum(), own.sum() / 899)
        for key, rows in (("quartiles", own), ("quartiles_elsewhere", ~own & (labels >= 0))):
            assert_allclose(
                trait[key], np.quantile(frame[name][rows], [0.25, 0.5, 0.75], method="inverted_cdf")
            )
        typical, borderline = ([e["row"] for e in cluster[kind]] for kind in ("typical", "borderline"))
        assert tops[typical].min() > tops[borderline].max()
        for example in cluster["typical"] + cluster["borderline"] + cluster["outlying"]:
            assert own[example["row"]]
            assert example == {"row": example["row"], **frame.loc[example["row"], list("abc")]}
    assert 11 in [cluster["outlying"][0]["row"] for cluster in clusters]


@pytest.mark.parametrize("form", ["parquet", "csv", "semicolons", "pandas", "polars"])
def test_other_columns_describe_the_clusters_in_every_form_of_table(table, tmp_path, form):
    y, frame, result = table
    frame.to_csv(tmp_path / "csv.csv", index=False)
    frame.to_csv(tmp_path / "semicolons.csv", index=False, sep=";", decimal=",")
    given = {"parquet": None, "pandas": frame, "polars": pl.from_pandas(frame)}.get(
        form, tmp_path / f"{form}.csv"
    )
    assert first(by_class(result, y, using="text", input=given), "value") == [t.lower() for t in TOPICS]
    clusters = by_class(result, y, using=["Plan", "spend", "id"], input=given)
    assert [cluster["name"] for cluster in clusters[1:]] == ["spend = 100.5", "plan = gold"]
    assert not [trait for cluster in clusters for trait in cluster["traits"] if trait["column"] == "id"]
    names = [cluster["name"] for cluster in by_class(result, y, using="closed", input=given)]
    assert names == ["closed = (missing)", "early closed", "late closed"]
    example = clusters[2]["typical"][0]
    assert example == {"row": example["row"], "plan": "gold", "spend": 0.5, "id": f"t{example['row']}"}


def test_any_scheduler_gives_the_same_answer(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr(columns, "PIECE_ROWS", 100)
    monkeypatch.setattr(survey, "MAX_SAMPLE_ROWS", 200)
    _, frame = tickets()
    frame.assign(v=list(frame[["a", "b"]].to_numpy())).to_parquet(tmp_path / "t.pq", row_group_size=100)
    result = fitted(tmp_path / "t.pq", tmp_path, top=0)
    one, *others = (
        bigfkc.describe(result, using="text,plan,spend,v", **how)
        for how in ({"workers": 1}, {"workers": 3}, {"workers": 1, "scheduler": "processes"})
    )
    assert others == [one, one]
    assert all(len(cluster["borderline"]) == 5 for cluster in one["clusters"])


def test_columns_share_one_allowance_for_their_counts(table, monkeypatch):
    y, _, result = table
    monkeypatch.setattr(columns, "WAITING_BYTES", 4000)
    monkeypatch.setattr(columns, "COUNTS_BYTES", 20_000)
    read, gathered = columns.read_columns, []
    monkeypatch.setattr(columns, "read_columns", lambda *given: gathered.extend(read(*given)) or gathered)
    traits = by_class(result, y, using="text,id,plan")[2]["traits"]
    assert sum(column.counts.nbytes for column in gathered) <= 20_000
    assert {trait["value"]: trait["share"] for trait in traits} == {"gold": 1, "délivery": 1}


def test_many_category_columns_need_little_more_memory_than_a_few(tmp_path, rng):
    frame = pd.DataFrame(rng.integers(2, size=(3000, 200))).add_prefix("c").astype("category")
    result = fitted(frame, tmp_path, 50, columns="c0,c1,c2,c3,c4,c5,c6")
    needs = []
    for using in (frame.columns[:2], frame.columns):
        with pytest.raises(InputError, match="Raise --memory") as refusal:
            bigfkc.describe(result, using=list(using), input=frame, memory="100MiB")
        needs.append(int(re.search(r"to (\d+)MiB", str(refusal.value))[1]))
    assert needs[1] < needs[0] + 64


def test_long_documents_are_read_and_shown_in_part(tmp_path):
    y, frame = tickets(60)
    frame["text"] += " and so on" * 2000 + np.array(TOPICS)[y] + "unread"
    frame.to_parquet(tmp_path / "t.parquet")
    clusters = by_class(fitted(tmp_path / "t.parquet", tmp_path), y, using="text")
    assert [[trait["value"] for trait in c["traits"]] for c in clusters] == [[t.lower()] for t in TOPICS]
    assert len(clusters[0]["typical"][0]["text"]) == 2001


@pytest.mark.parametrize("form", ["csr", "csc", "zarr", "memory"])
def test_sparse_genes_and_annotations_describe_an_embedding(tmp_path, rng, form):
    x, y = blobs(300, 3, 3)
    counts = rng.poisson(np.where(np.arange(3000) == 1000 * y[:, None], 6, 0.02)).astype("float32")
    matrix = sp.csc_matrix(counts) if form == "csc" else sp.csr_matrix(counts)
    obs = pd.DataFrame({"batch": pd.Categorical(y + 7)}, index=[f"c{i}" for i in range(300)])
    cells = anndata.AnnData(
        matrix, obs, pd.DataFrame(index=[f"g{i}" for i in range(3000)]), obsm={"X_pca": x}
    )
    data = {"memory": cells, "zarr": tmp_path / "c.zarr"}.get(form, tmp_path / "c.h5ad")
    if form != "memory":
        (cells.write_zarr if form == "zarr" else cells.write_h5ad)(data)
    result, given = fitted(data, tmp_path, columns=None, array="obsm/X_pca"), cells if data is cells else None
    clusters = by_class(result, y, using="X", input=given)
    assert first(clusters, "column") == ["g0", "g1000", "g2000"]
    assert_allclose(clusters[0]["traits"][0]["share_elsewhere"], np.mean(counts[y != 0, 0] > 0))
    example = clusters[1]["typical"][0]
    assert set(example) == {"row", *(trait["column"] for trait in clusters[1]["traits"])}
    own = counts[example["row"]]
    assert example["g1000"] == pytest.approx(np.log1p(1e4 * own[1000] / own.sum()))
    assert first(by_class(result, y, using="batch,obs_names", input=given), "value") == ["7", "8", "9"]
    assert first(by_class(result, y, using="g2000", input=given), "direction") == ["low", "low", "high"]


@pytest.mark.parametrize(("crs", "pixel"), [("EPSG:32633", 200), ("EPSG:2263", 18.5807), ("EPSG:4326", None)])
def test_a_scene_has_bands_and_areas(tmp_path, small_blocks, crs, pixel):
    x, y = blobs(1600, 3, 3)
    grid = {"width": 40, "height": 40, "crs": crs, "transform": rasterio.Affine(10, 0, 0, 0, -20, 0)}
    tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16}
    with rasterio.open(tmp_path / "s.tif", "w", count=3, dtype="float32", **grid, **tiles) as tif:
        tif.write(x.T.reshape(3, 40, 40))
        tif.descriptions = ["red", "green", "9"]
    result = fitted(tmp_path / "s.tif", tmp_path, columns="red,green")
    clusters = by_class(result, y, using="9")
    example = clusters[2]["typical"][0]
    assert (clusters[2]["name"], example["9"]) == ("high band 9", x[example["row"], 2])
    assert [c.get("area_m2") for c in clusters] == [
        pixel and pytest.approx(c["size"] * pixel, 1e-4) for c in clusters
    ]


@pytest.mark.parametrize(
    ("fate", "cause"), [("moved", "--input"), ("changed", "has changed"), ("memory", "memory")]
)
def test_without_its_input_a_result_is_described_from_its_model(tmp_path, fate, cause):
    (y, frame), path = tickets(300), tmp_path / "t.parquet"
    frame.to_parquet(path)
    result = fitted(frame if fate == "memory" else path, tmp_path)
    shutil.move(path, tmp_path / "moved.parquet")
    if fate == "changed":
        frame[::-1].to_parquet(path)
    clusters = by_class(result, y)
    assert first(clusters, "column") == list("abc")
    assert clusters[2]["traits"][0]["quartiles"][1] == pytest.approx(12e6, 0.05)
    assert [list(example) for example in clusters[0]["typical"]] == [["row"]] * 5
    assert cause in bigfkc.describe(result)["warnings"][0]
    with pytest.raises(InputError, match=cause):
        bigfkc.describe(result, using="plan")
    assert by_class(result, y, using="plan", input=tmp_path / "moved.parquet")[2]["name"] == "plan = gold"


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"using": "txet"}, "Did you mean 'text'"),
        ({"level": 2}, "fit it again"),
        ({"level": "two"}, "whole number"),
        ({"memory": "100MiB"}, "Raise --memory"),
        ({"input": tickets(50)[1]}, "shape"),
    ],
)
def test_a_refusal_names_its_cause(table, how, cause):
    with pytest.raises(InputError, match=cause):
        bigfkc.describe(table[2], **how)


def test_a_mixed_table_is_described_in_its_own_levels_and_units(tmp_path, rng):
    y = np.arange(600) % 2
    hours = pd.to_timedelta(24 * rng.integers(300, size=600) + rng.normal(12 * y), "h")
    frame = pd.DataFrame({"at": pd.Timestamp("2024-01-01") + hours, "plan": np.where(y, "gold", "free")})
    frame["spend"] = np.where(np.arange(600) % 9, rng.lognormal(4 + 6 * y), np.nan)
    frame.to_parquet(tmp_path / "t.parquet")
    options = {"columns": "plan,at:hour,spend,at", "scale": "auto", "missing": "impute"}
    result = fitted(tmp_path / "t.parquet", tmp_path, 2, **options)
    night, noon = by_class(result, y)
    row = noon["typical"][0]
    assert (row["plan"], row["at"]) == ("gold", frame["at"][row["row"]].round("s").isoformat())
    (tmp_path / "t.parquet").unlink()
    for clusters in ((night, noon), by_class(result, y)):
        first_half, second_half = ({trait["column"]: trait for trait in c["traits"]} for c in clusters)
        assert (first_half["plan"]["value"], second_half["plan"]["value"]) == ("free", "gold")
        assert_allclose(first_half["at:hour"]["quartiles"][::2], [23.33, 0.67], atol=0.3)
        assert second_half["spend"]["quartiles"][1] == pytest.approx(np.exp(10), rel=0.3)
        assert second_half["at"]["quartiles"][1].startswith("2024-0")
    bigfkc.write_report(result, tmp_path / "page.html")
    assert "plan = gold" in (tmp_path / "page.html").read_text("utf-8")


def test_any_level_of_the_tree_is_described(tmp_path):
    _, result = paired(tmp_path)
    for level in (1, 2, 3, 5, 6):
        clusters, labels = (
            bigfkc.describe(result, using="shop", level=level)["clusters"],
            result.cut(level)[:],
        )
        assert [cluster["size"] for cluster in clusters] == np.bincount(labels[1:]).tolist()
        for number, cluster in enumerate(clusters):
            assert {labels[e["row"]] for e in cluster["typical"] + cluster["borderline"]} == {number}
            shops = {f"shop{row % 6}" for row in np.flatnonzero(labels == number)} if level > 1 else set()
            assert {trait["value"] for trait in cluster["traits"]} == shops
            assert len({example["shop"] for example in cluster["typical"]}) >= min(len(shops), 2)
        assert clusters[labels[1]]["outlying"][0] == {"row": 1, "shop": "shop1"}
    with pytest.raises(InputError, match="6 leaves"):
        bigfkc.describe(result, level=7)
    (tmp_path / "t.parquet").unlink()
    medians = [c["traits"][0]["quartiles"][1] for c in bigfkc.describe(result, level=6)["clusters"]]
    assert_allclose(medians, [0, 10, 100, 110, 300, 310], atol=1)


@pytest.mark.parametrize("top", [None, 0])
def test_certainty_stability_and_given_names_belong_to_their_level(tmp_path, top):
    table, result = paired(tmp_path, top=top)
    result = with_report(result, structure="weak", stability=[0.9, None, 0.4], names=[None, "mine", None])
    u, leaves = result.model.memberships(table[list("abc")][1:]), result.leaves[1:]

    def said(level, *keys):
        return [
            [cluster[key] for cluster in bigfkc.describe(result, level=level)["clusters"]] for key in keys
        ]

    for level in (None, 3):
        certainties, stabilities, names = said(level, "certainty", "stability", "name")
        assert_allclose(certainties, [u[leaves // 2 == c, c].mean() for c in range(3)], atol=1e-4)
        assert (stabilities, names[1]) == ([0.9, None, 0.4], "mine")
    joined, stabilities, names = said(2, "certainty", "stability", "name")
    assert_allclose(joined, [u[leaves < 4, :2].sum(axis=1).mean(), certainties[2]], atol=1e-4)
    assert stabilities == [None, 0.4] and "mine" not in names
    assert said(4, "certainty") == [[*certainties[:2], None, None]]
    text = format_description(bigfkc.describe(result))
    assert text.startswith("1 of 3 clusters is firm") and "stability" in text and " 0.40 " in text


def test_an_edited_result_is_described_without_its_freed_numbers(tmp_path):
    result = bigfkc.edit(paired(tmp_path)[1], tmp_path / "edited", drop=0, split=1, name={2: "mine"})
    for _ in ("with its input", "without"):
        clusters = bigfkc.describe(result)["clusters"]
        assert [(c["cluster"], c["size"]) for c in clusters] == [(2, 100), (3, 50), (4, 50)]
        assert (clusters[0]["name"], clusters[1]["name"]) == ("mine", "low a")
        (tmp_path / "t.parquet").unlink(missing_ok=True)
    cut = bigfkc.describe(result, level=3)["clusters"]
    assert [(c["name"], c["certainty"]) for c in cut] == [(c["name"], c["certainty"]) for c in clusters]


def test_typical_rows_show_the_traits_and_are_no_copies(tmp_path, rng):
    """The rows nearest the centre of the first cluster are copies of one row that lacks its traits."""
    x, y = blobs(600, 3, 2, ordered=True)
    x[:60] = x[y == 0].mean(axis=0)
    rare = np.arange(600) < 60
    frame = pd.DataFrame(x, columns=list("abc")).assign(
        sex=np.where((y == 0) & ~rare, "Female", "Male"), smoker=(rng.random(600) < 0.1 + 0.8 * y) * 1
    )
    frame.to_parquet(tmp_path / "t.parquet")
    result = fitted(tmp_path / "t.parquet", tmp_path, 2)
    women, _ = by_class(result, y, using="sex,smoker")
    assert set(women["name"].split(", ")) == {"sex = Female", "smoker = 0"}
    assert {(row["sex"], row["smoker"]) for row in women["typical"]} == {("Female", 0)}
    flag = next(trait for trait in women["traits"] if trait["column"] == "smoker")
    assert_allclose([flag["share"], flag["share_elsewhere"]], 1 - frame.smoker.groupby(y).mean())
    assert len({row["c"] for row in by_class(result, y)[0]["typical"]}) == 5


def test_one_cluster_has_no_traits(tmp_path):
    result = fitted(stored(tmp_path / "x.zarr", blobs(40)[0]), tmp_path, 1, columns=None)
    (only,) = bigfkc.describe(result)["clusters"]
    assert (only["size"], only["traits"], len(only["typical"][0])) == (40, [], 5)


def test_the_command_prints_a_table_that_a_terminal_cannot_obey(table, tmp_path):
    _, frame, result = table
    frame.assign(text=frame.text + "\x1b[2J\n").to_parquet(tmp_path / "t.parquet")
    words = [
        "describe",
        result.path,
        "--using",
        "text",
        "--using",
        "a",
        "--input",
        str(tmp_path / "t.parquet"),
    ]
    text = CliRunner().invoke(commands, words, color=True).stdout
    assert "certainty" in text
    assert "password" in text and "high a: " in text and "\x1b" not in text
    found = json.loads(CliRunner().invoke(commands, [*words, "--json"]).stdout)
    assert found == bigfkc.describe(result, using="text,a", input=tmp_path / "t.parquet")
