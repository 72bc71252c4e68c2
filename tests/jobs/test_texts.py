"""`--text`, with a tiny model of the tests' own."""

import shutil
import traceback
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc.encodings.text_model import TextModel
from bigfkc.engine import embedding
from tests.support import same_result
from tests.text_models import text_model

TOPICS, FILLERS = ["card", "refund", "password"], [f"w{i}" for i in range(30)]
TOPIC = np.arange(1200) % 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("texts"), np.random.default_rng(0)
    text_model(folder / "model", TOPICS + FILLERS)
    texts = [" ".join([TOPICS[topic]] * 3 + list(rng.choice(FILLERS, rng.integers(2, 4)))) for topic in TOPIC]
    texts[:3] = "", None, "password " * 5000
    pd.DataFrame({"body": texts, "half": np.arange(1200) // 600}).to_csv(folder / "texts.csv", index=False)
    return folder


def clustered(folder, output, **options):
    how = {"text": "body", "embed": folder / "model", "kernel": "linear"} | options
    return bigfkc.cluster(folder / "texts.csv", output, 3, **how)


@pytest.fixture(scope="module")
def fitted(folder):
    return clustered(folder, folder / "fit")


def test_texts_are_clustered_named_predicted_and_exported(folder, fitted, tmp_path):
    labels, warnings = fitted.labels[:], " ".join(fitted.report["warnings"])
    assert labels[:2].tolist() == [-1, -1] and adjusted_rand_score(TOPIC[2:], labels[2:]) == 1
    assert (
        "for an empty or unread text" in warnings
        and "1 of the texts reached the model's limit of 16" in warnings
    )
    assert "card" in bigfkc.describe(fitted)["clusters"][labels[3]]["name"]
    bigfkc.write_report(fitted, tmp_path / "page.html")
    new = pd.DataFrame({"note": ["refund w1", "card"]})
    assert_array_equal(bigfkc.predict(fitted, new, tmp_path / "new", text="note").labels[:], labels[[4, 3]])
    edited = bigfkc.edit(fitted, tmp_path / "edited", merge=[[0, 1]])
    bigfkc.export(edited, tmp_path / "out.parquet", layers="embedding", keep="body")
    table = pd.read_parquet(tmp_path / "out.parquet")[3:9]
    expected = TextModel.open(str(folder / "model"))(table.body.tolist())[0]
    assert_allclose(table.filter(like="embedding"), expected, atol=1e-6)


def test_a_stopped_run_embeds_only_what_is_left(folder, fitted, tmp_path, monkeypatch):
    store, done = embedding._embed_piece, []

    def stopping(context, piece):
        done.append(piece[0])
        if done == [0, 1, 2]:
            raise bigfkc.TemporaryError("stopped")
        return store(context, piece)

    monkeypatch.setattr(embedding, "_embed_piece", stopping)
    with pytest.raises(bigfkc.TemporaryError):
        clustered(folder, tmp_path / "out", workers=1)
    assert same_result(clustered(folder, tmp_path / "out", workers=1), fitted) and done == [0, 1, 2, 2]


def test_texts_go_with_conditions_batches_streams_and_estimators(folder, tmp_path):
    found = clustered(folder, tmp_path / "half", where="half=1", strategy="sp")
    assert (found.labels[:600] == -1).all() and adjusted_rand_score(TOPIC[600:], found.labels[600:]) == 1
    assert found.report["embedding"]["column"] == "body"
    frame = pd.read_csv(folder / "texts.csv")[3:]
    model = bigfkc.FuzzyKernelClustering(
        3, kernel="linear", text="body", embed=folder / "model", batch="half"
    ).fit(frame)
    assert adjusted_rand_score(TOPIC[3:], model.predict(frame)) == 1


def test_another_model_cannot_label_for_the_fitted_one(folder, fitted, tmp_path):
    text_model(tmp_path / "other", TOPICS + FILLERS, seed=1)
    with pytest.raises(bigfkc.InputError, match="differs from that"):
        bigfkc.predict(fitted, folder / "texts.csv", tmp_path / "out", embed=tmp_path / "other")


def test_a_model_that_cannot_be_had_says_why(folder, tmp_path, monkeypatch):
    with pytest.raises(bigfkc.InputError, match="is not there"):
        clustered(folder, tmp_path / "out", embed=tmp_path / "absent")
    with pytest.raises(bigfkc.InputError, match="ONNX export"):
        clustered(folder, tmp_path / "out", embed=tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(bigfkc.TemporaryError, match="cannot be reached"):
        clustered(folder, tmp_path / "out", embed=None)


def test_an_append_embeds_only_the_new_texts(folder, tmp_path, monkeypatch):
    texts = pd.read_csv(folder / "texts.csv")[3:]
    (table := tmp_path / "texts").mkdir()
    texts[:900].to_parquet(table / "b.parquet")
    result = bigfkc.cluster(table, tmp_path / "out", 3, text="body", embed=folder / "model")
    texts[900:].to_parquet(table / "a.parquet")
    embedded, embed = [], TextModel.__call__
    monkeypatch.setattr(
        TextModel, "__call__", lambda model, some: embedded.extend(some) or embed(model, some)
    )
    grown = bigfkc.append(result)
    assert len(texts) - 900 <= len(embedded) < 900
    assert adjusted_rand_score(TOPIC[3:], grown.labels[:]) == 1
    assert_array_equal(grown.array("embedding")[-5:], grown.predict(texts[-5:])["embedding"])


def test_texts_are_deduplicated_by_meaning_or_by_spelling(folder, fitted):
    texts = pd.read_csv(folder / "texts.csv").body
    exact = bigfkc.dedupe(fitted, similarity="exact").array("duplicate_of")[:] >= 0
    assert_array_equal(exact, texts.duplicated() & texts.notna())
    near = bigfkc.dedupe(fitted)
    assert near.options["similarity"] == 0.95 and near.report["rows_duplicate"] > exact.sum()


@pytest.mark.parametrize("command", ["update", "append", "append-nothing", "append-and-learn"])
def test_the_new_place_of_a_moved_model_is_passed_on(command, folder, tmp_path):
    texts = pd.read_csv(folder / "texts.csv")[3:200]
    (table := tmp_path / "texts").mkdir()
    texts[:100].to_parquet(table / "a.parquet")
    model = shutil.copytree(folder / "model", tmp_path / "model")
    result = bigfkc.cluster(table, tmp_path / "out", 3, text="body", embed=model, kernel="linear")
    expected = result.predict(texts)["embedding"]
    moved = model.rename(tmp_path / "moved")
    if command != "append-nothing":
        texts[100:].to_parquet(table / "b.parquet")
    if command == "update":
        result = bigfkc.update(result, table, tmp_path / "next", embed=moved)
    else:
        result = bigfkc.append(result, embed=moved, learn=command == "append-and-learn")
    texts.to_parquet(table / "c.parquet")
    assert bigfkc.append(result.path).report["embedding"]["model"] == str(moved)
    assert_array_equal(bigfkc.edit(result.path, merge=[[0, 1]]).predict(texts)["embedding"], expected)


def test_texts_in_a_script_that_the_model_cannot_read_are_skipped_or_refused(folder, fitted, tmp_path):
    texts = pd.read_csv(folder / "texts.csv")[3:103].reset_index()
    how = {"text": "body", "embed": folder / "model", "kernel": "linear"}
    texts.loc[:9, "body"] = "退款 银行卡"
    result = bigfkc.cluster(texts, None, 3, **how)
    assert_array_equal(result.labels[:] < 0, texts.index < 10)
    assert "10 of the 100 texts are in a script" in " ".join(result.report["warnings"])
    texts.loc[:59, "body"] = "возврат денег"
    assert_array_equal(fitted.predict(texts)["labels"] < 0, texts.index < 60)
    with pytest.raises(bigfkc.InputError, match=r"60 of the 100 texts .* Give --embed"):
        bigfkc.cluster(texts, tmp_path / "out", 3, **how)


@pytest.mark.parametrize("form", ["binary", "large_binary", "string", "bytes", "surrogates"])
def test_bytes_that_are_not_utf8_are_replaced(form, folder, tmp_path):
    cells = [
        b"card card caf\xe9",
        b"refund refund \xff " * 99,
        *(f"{word} w1".encode() for word in TOPICS * 9),
    ]
    if form == "bytes":
        data = pd.DataFrame({"body": cells})
    elif form == "surrogates":
        data = pd.DataFrame({"body": [cell.decode(errors="surrogateescape") for cell in cells]}, dtype=object)
    else:
        column = pa.array(cells).view(form) if form == "string" else pa.array(cells, form)
        pq.write_table(pa.table({"body": column}), data := tmp_path / "texts.parquet")
    result = bigfkc.cluster(data, tmp_path / "out", 3, text="body", embed=folder / "model", kernel="linear")
    assert_array_equal(result.labels[:2], result.labels[2:4])
    bigfkc.describe(result, input=data)


@pytest.mark.parametrize(
    "name",
    ["https://me:{}@host/model", "s3://bucket/model?key={}", "me:{}@host/model", "ftp://me:a/@{}@host"],
)
@pytest.mark.parametrize("kind", [str, Path])
def test_no_error_repeats_a_password_in_the_models_url(name, kind, folder, fitted, tmp_path):
    password = "hunter" + "2"
    url = kind(name.format(password))
    for call in (
        lambda: clustered(folder, tmp_path / "out", embed=url),
        lambda: bigfkc.predict(fitted, folder / "texts.csv", embed=url),
    ):
        with pytest.raises(bigfkc.InputError, match="not a URL") as refusal:
            call()
        assert password not in "".join(traceback.format_exception(refusal.value))
        assert refusal.value.__context__ is None
