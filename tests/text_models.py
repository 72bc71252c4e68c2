"""A tiny text model in a folder: each word has a vector, and a text's states are those of its words."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def text_model(folder, words, *, pooling="mean_tokens", most_tokens=16, seed=0):
    """Returns each word's vector."""
    vectors = np.random.default_rng(seed).normal(size=(len(words) + 1, 24)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["vectors", "input_ids"], ["states"])],
        "words",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["texts", "tokens"])],
        [helper.make_tensor_value_info("states", TensorProto.FLOAT, ["texts", "tokens", 24])],
        [numpy_helper.from_array(vectors, "vectors")],
    )
    (folder / "1_Pooling").mkdir(parents=True, exist_ok=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "model.onnx")
    vocabulary = {word: number for number, word in enumerate(["?", *words])}
    settings = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
        },
        "1_Pooling/config.json": {f"pooling_mode_{pooling}": True},
        "sentence_bert_config.json": {"max_seq_length": most_tokens},
    }
    for name, content in settings.items():
        (folder / name).write_text(json.dumps(content))
    return dict(zip(words, vectors[1:], strict=True))
