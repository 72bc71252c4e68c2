"""Texts a second, beside a plain onnxruntime loop: `python -m benchmarks.texts ROWS [FILE COLUMN]`.

Both are whole processes on every core, with the default model. Without a Parquet FILE, texts are made up.
"""

import sys

import numpy as np
import pandas as pd

from benchmarks.common import BIGFKC, measured, scratch, table
from bigfkc.encodings.text_model import DEFAULT_MODEL, TextModel

PLAIN_LOOP = """
import sys
import numpy as np, onnxruntime, pyarrow.parquet, tokenizers
from huggingface_hub import hf_hub_download

tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(sys.argv[2], "tokenizer.json"))
tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(512)
tokenizer = tokenizer.compile()
session = onnxruntime.InferenceSession(hf_hub_download(sys.argv[2], "onnx/model.onnx"))
texts, vectors = pyarrow.parquet.read_table(sys.argv[1])["text"].to_pylist(), []
for first in range(0, len(texts), 32):
    tokens = [tokenizer.encode(text).ids for text in texts[first : first + 32]]
    ids = np.array([own + [0] * (max(map(len, tokens)) - len(own)) for own in tokens])
    mask = (ids > 0).astype(np.int64)
    states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
    vectors.append((states * mask[..., None]).sum(axis=1) / mask.sum(axis=1, keepdims=True))
"""
WORDS = "my card bank transfer refund has not arrived why was the fee charged please help with this account"


def main(rows: int, file: str | None = None, column: str = "text") -> None:
    rng = np.random.default_rng(0)
    if file:
        texts = pd.read_parquet(file, columns=[column])[column].sample(rows, random_state=0).tolist()
    else:
        texts = [" ".join(rng.choice(WORDS.split(), 3 + int(n))) for n in rng.lognormal(2.3, 0.7, rows)]
    TextModel.open(DEFAULT_MODEL)  # so that neither pays for the download
    with scratch() as folder:
        pd.DataFrame({"text": texts}).to_parquet(path := folder / "texts.parquet")
        ours = *BIGFKC, "cluster", path, folder / "result", "--text", "text", "-k", 2, "--kernel", "linear"
        runs = {
            "`cluster --text -k 2 --kernel linear`": measured(*ours),
            "A plain loop in batches of 32, which only embeds": measured(
                sys.executable, "-c", PLAIN_LOOP, path, DEFAULT_MODEL
            ),
        }
    found = [
        [name, f"{rows:,}", round(rows / run.seconds), round(rows / run.cpu_seconds), round(run.peak_mib)]
        for name, run in runs.items()
    ]
    print(table(["Program", "Texts", "Texts a second", "Texts a CPU second", "Peak MiB"], found))


if __name__ == "__main__":
    main(int(float(sys.argv[1])), *sys.argv[2:])
