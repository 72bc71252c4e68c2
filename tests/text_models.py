"""A tiny text model in a folder, and a hub on loopback that serves it.

Each word has a vector, and a text's states are those of its words.
"""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def text_model(
    folder, words, *, pooling="mean_tokens", most_tokens=16, seed=0, output="states", weights=None, files=None
):
    """Returns each word's vector. `weights` names a second file for them, and `files` holds more JSON."""
    vectors = np.random.default_rng(seed).normal(size=(len(words) + 1, 24)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["vectors", "input_ids"], [output])],
        "words",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["texts", "tokens"])],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["texts", "tokens", 24])],
        [numpy_helper.from_array(vectors, "vectors")],
    )
    (folder / "1_Pooling").mkdir(parents=True, exist_ok=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "model.onnx", save_as_external_data=bool(weights), location=weights)
    vocabulary = {word: number for number, word in enumerate(["?", *words])}
    settings = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": {
                "type": "WordPiece",
                "vocab": vocabulary,
                "unk_token": "?",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
            },
        },
        "1_Pooling/config.json": {f"pooling_mode_{pooling}": True},
        "sentence_bert_config.json": {"max_seq_length": most_tokens},
    }
    for name, content in (settings | (files or {})).items():
        (folder / name).write_text(json.dumps(content))
    return dict(zip(words, vectors[1:], strict=True))


class HubHandler(BaseHTTPRequestHandler):
    """Serves its server's `folder` as team/words, at its `commit`. The file named `cut` breaks off."""

    def do_GET(self):
        folder, commit = self.server.folder, self.server.commit
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        path = unquote(urlsplit(self.path).path)
        name = path.split("/", 5)[-1]
        if "/team/words" not in path or set(re.findall("[0-9a-f]{40}", path)) - {commit}:
            body = None
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(c), "oid": _digest(c)} for n, c in files.items()]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "team/words", "sha": commit, "siblings": siblings}).encode()
        else:
            body = files.get(name)
        self.send_response(404 if body is None else 200)
        body = body or b""
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{_digest(body)}"')
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET" and name != self.server.cut:
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()
