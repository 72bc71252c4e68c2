"""A text model's settings, its identity, and how it is fetched."""

import hashlib
import logging
import os
import shutil
import threading
from dataclasses import replace
from http.server import ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub.constants
import huggingface_hub.file_download
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bigfkc import InputError, TemporaryError
from bigfkc.encodings import text_model as module
from bigfkc.encodings.text_model import TextModel
from bigfkc.runtime.executor import log
from tests.text_models import HubHandler, text_model

WORDS = [f"w{i}" for i in range(30)]
TEXTS = ["w1 w2", "w3 w4 w5 w6 w7 w8", "w9", "w1 w2"]
POOLING, ENCODER = "1_Pooling/config.json", "sentence_bert_config.json"
SENTENCES = "config_sentence_transformers.json"
PROMPT = {"prompts": {"topic": "w20 w21 ", "other": "w22 "}, "default_prompt_name": "topic"}
POOLS = {  # by today's name of each mode: the older flag, and what it does with one text's states
    "mean": ("mean_tokens", lambda s: s.mean(axis=0)),
    "cls": ("cls_token", lambda s: s[0]),
    "max": ("max_tokens", lambda s: s.max(axis=0)),
    "lasttoken": ("lasttoken", lambda s: s[-1]),
}


def assert_pooled(folder, vectors, pool):
    expected = np.array([pool(np.array([vectors[word] for word in text.split()])) for text in TEXTS])
    found, n_cut = TextModel.open(str(folder))(TEXTS)
    assert_allclose(found, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-6)
    return n_cut


def list_modules(*kinds):
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    return [{"type": f"sentence_transformers.models.{kind}", "path": paths.get(kind, kind)} for kind in kinds]


@pytest.mark.parametrize("mode", POOLS)
@pytest.mark.parametrize("is_flag", [True, False])
def test_the_models_own_pooling_and_limit_are_obeyed(mode, is_flag, tmp_path):
    flag, pool = POOLS[mode]
    files = {} if is_flag else {POOLING: {"pooling_mode": mode, "pooling_mode_max_tokens": True}}
    vectors = text_model(tmp_path, WORDS, pooling=flag, most_tokens=4, files=files)
    assert assert_pooled(tmp_path, vectors, lambda states: pool(states[:4])) == 1


@pytest.mark.parametrize("mode", POOLS)
@pytest.mark.parametrize("is_included", [True, False])
def test_a_prompt_is_pooled_only_if_the_model_says_so(mode, is_included, tmp_path):
    files = {POOLING: {"pooling_mode": mode, "include_prompt": is_included}, SENTENCES: PROMPT}
    vectors = text_model(tmp_path, WORDS, files=files)
    prompt = [vectors["w20"], vectors["w21"]] if is_included else []
    assert_pooled(tmp_path, vectors, lambda states: POOLS[mode][1](np.array([*prompt, *states])))


@pytest.mark.parametrize(
    ("files", "pool"),
    [
        ({POOLING: {"pooling_mode": ["max", "cls"]}}, lambda s: np.r_[s.max(axis=0), s[0]]),
        (
            {POOLING: {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}},
            lambda s: np.r_[s.max(axis=0), s.mean(axis=0)],
        ),
        ({SENTENCES: {"truncate_dim": 8}}, lambda s: s.mean(axis=0)[:8]),
        ({SENTENCES: {"truncate_dim": 99}}, lambda s: s.mean(axis=0)),
        (
            {POOLING: {}, "config.json": {"architectures": ["LlamaForCausalLM"], "hidden_size": 24}},
            lambda s: s[-1],
        ),
        (
            {
                "modules.json": list_modules("Transformer", "Pooling", "Normalize"),
                ENCODER: {
                    "transformer_task": "feature-extraction",
                    "modality_config": {
                        "text": {"method": "forward", "method_output_name": "last_hidden_state"}
                    },
                    "module_output_name": "token_embeddings",
                    "model_args": {"trust_remote_code": True},
                },
            },
            lambda s: s.mean(axis=0),
        ),
    ],
)
def test_other_settings_are_obeyed(files, pool, tmp_path):
    vectors = text_model(tmp_path, WORDS, files=files)
    assert_pooled(tmp_path, vectors, pool)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({POOLING: {"pooling_mode": "median"}}, "pooling_mode"),
        ({POOLING: {"pooling_mode_attention": True}}, "pooling_mode_attention"),
        ({POOLING: ["mean"]}, "not as sentence-transformers saves"),
        ({ENCODER: {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({ENCODER: {"processing_kwargs": {"text": {"add_special_tokens": False}}}}, "add_special_tokens"),
        ({ENCODER: {"modality_config": {"message": {"method": "forward"}}}}, "message"),
        ({SENTENCES: {"model_type": "SparseEncoder"}}, "model_type"),
        ({SENTENCES: {"default_prompt_name": "absent"}}, "not as sentence-transformers saves"),
        ({SENTENCES: {"truncate_dim": -1}}, "positive"),
        ({"tokenizer_config.json": {"truncation_side": "left"}}, "truncation_side"),
        ({"modules.json": list_modules("Transformer", "Pooling", "Dense", "Normalize")}, "lacks its Dense"),
        ({"modules.json": list_modules("Transformer", "Normalize", "Pooling")}, "lacks its Normalize"),
        ({"modules.json": [{"type": "custom.Transformer", "path": ""}]}, "custom.Transformer"),
        ({"modules.json": [{"type": "Pooling", "path": "../elsewhere"}]}, "outside its folder"),
        ({"modules.json": [{"type": "Pooling", "path": "absent"}]}, "lacks absent/config.json"),
        ({"config.json": {"architectures": ["BertForMaskedLM"], "hidden_size": 8}}, "not embeddings"),
        ({"config.json": {"architectures": ["BertForSequenceClassification"]}}, "not embeddings"),
    ],
)
def test_a_setting_that_is_not_obeyed_is_refused(files, cause, tmp_path):
    text_model(tmp_path, WORDS, files=files)
    with pytest.raises(InputError, match=cause):
        TextModel.open(str(tmp_path))


def test_logits_are_refused(tmp_path):
    text_model(tmp_path, WORDS, output="logits")
    with pytest.raises(InputError, match="not embeddings"):
        TextModel.open(str(tmp_path))


def test_a_script_is_unread_if_it_is_unknown_or_spelled_out(tmp_path):
    letters = [prefix + letter for letter in "картдень" for prefix in ("", "##")]
    text_model(tmp_path / "english", WORDS + letters)
    text_model(tmp_path / "russian", [*WORDS, *letters, "карта", "день"])
    english, russian = (TextModel.open(str(tmp_path / name)) for name in ("english", "russian"))
    texts = ["карта день", "银行卡", "café w1", "unknown words 银行", "😀"]
    assert [english.can_read(text) for text in texts] == [False, False, True, True, True]
    assert [russian.can_read(text) for text in texts] == [True, False, True, True, True]


@pytest.mark.parametrize("changed", ["weights.bin", POOLING, "tokenizer.json", "README.md", "notes.json"])
def test_a_model_is_known_by_the_files_that_it_uses(changed, tmp_path):
    text_model(tmp_path / "old", WORDS, weights="weights.bin")
    model = TextModel.open(str(tmp_path / "old"))
    with (shutil.copytree(tmp_path / "old", tmp_path / "new") / changed).open("a") as file:
        file.write(" ")
    if changed in ("README.md", "notes.json"):
        assert model.locate(str(tmp_path / "new")).digest == model.digest
    else:
        with pytest.raises(InputError, match="differs from that"):
            model.locate(str(tmp_path / "new"))


def test_a_stored_model_without_a_digest_embeds_as_it_did(tmp_path):
    files = {POOLING: {"pooling_mode": "cls"}, SENTENCES: {"truncate_dim": 8}}
    vectors = text_model(tmp_path, WORDS, output="logits", files=files)
    content = [path.read_bytes() for path in sorted(tmp_path.iterdir()) if path.is_file()]
    revision = hashlib.sha256(b"".join(hashlib.sha256(each).digest() for each in content)).hexdigest()[:40]
    model = TextModel(str(tmp_path), revision, (), 16, "", False, 0, 24).locate()
    mean = vectors["w1"] + vectors["w2"]
    assert_allclose(model(["w1 w2"])[0][0], mean / np.linalg.norm(mean), atol=1e-6)
    assert model.can_read("银行卡")


def test_telemetry_is_turned_off_before_onnxruntime_is_imported(monkeypatch):
    seen = []

    def import_stand_in(*_):
        seen.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
        return SimpleNamespace(disable_telemetry_events=lambda: None)

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(module, "import_optional", import_stand_in)
    module._import_runtime()
    assert seen == ["1"]


def forget_sessions():
    """Before 1.0, the hub's client looks whether it is offline only as it makes a session."""
    getattr(huggingface_hub.utils, "reset_sessions", lambda: None)()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A server of the model team/words, and an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.folder, server.commit, server.cut = tmp_path / "served", "a" * 40, None
    server.cache = tmp_path / "cache"
    text_model(server.folder, WORDS, weights="part[1].bin")
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(server.cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.file_download, name, value, raising=False)  # an old client's copy
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    forget_sessions()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    forget_sessions()


def test_a_hub_model_is_the_same_in_a_folder_and_in_a_later_commit(hub, capfd):
    model = TextModel.open("team/words")
    assert "%|" not in capfd.readouterr().err
    assert_array_equal(model.locate(str(hub.folder))(TEXTS)[0], model(TEXTS)[0])
    (hub.folder / "README.md").write_text("A new card.")
    hub.commit = "b" * 40
    shutil.rmtree(hub.cache)
    assert model.locate() == replace(model, revision=hub.commit) == TextModel.open("team/words")


def test_a_model_that_is_known_by_its_commit_is_found_in_a_copy_of_its_snapshot(hub, tmp_path):
    model = replace(TextModel.open("team/words"), digest="")
    assert (
        model.locate().digest == model.locate(str(shutil.copytree(hub.folder, tmp_path / hub.commit))).digest
    )
    with pytest.raises(InputError, match=f"a folder named {hub.commit}"):
        model.locate(str(hub.folder))


def test_a_download_that_breaks_off_can_be_repeated(hub, monkeypatch, caplog):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(log, "propagate", True)
    hub.cut = "part[1].bin"
    with pytest.raises(TemporaryError, match="broke off") as failure:
        TextModel.open("team/words")
    assert failure.value.__context__ is None
    assert {record.name for record in caplog.records if record.levelno >= logging.WARNING} <= {log.name}
    hub.cut = None
    assert TextModel.open("team/words").width == 24


@pytest.mark.parametrize("lost", ["model.onnx", "part[1].bin", "tokenizer.json"])
def test_half_a_model_is_a_temporary_fault_only_if_the_hub_has_the_rest(lost, hub, monkeypatch):
    model = TextModel.open("team/words")
    cached = hub.cache / "models--team--words"
    (cached / "snapshots" / hub.commit / lost).unlink()
    shutil.rmtree(cached / "trees", ignore_errors=True)  # as an older client leaves its cache
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        forget_sessions()
        for call in (model.locate, lambda: TextModel.open("team/words")):
            with pytest.raises(TemporaryError, match="does not hold all"):
                call()
    forget_sessions()
    (hub.folder / lost).unlink()
    hub.commit = "b" * 40
    with pytest.raises(InputError, match="ONNX export"):
        TextModel.open("team/words")


def test_an_unknown_model_and_a_cache_that_cannot_be_written_are_refused(hub):
    with pytest.raises(InputError, match="Check the name"):
        TextModel.open("team/other")
    hub.cache.write_text("")
    with pytest.raises(InputError, match="cannot be written"):
        TextModel.open("team/words")
