"""A text embedding model in ONNX form. Only its weights and its JSON settings are fetched or read."""

import hashlib
import json
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, TemporaryError, listing, optional
from bigfkc.runtime.executor import check_stopped
from bigfkc.runtime.memory import MIB
from bigfkc.values import Array, Value

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_WEIGHTS = ("onnx/model.onnx", "model.onnx")
_FILES = ["*.json", *_WEIGHTS, *(f"{name}?data" for name in _WEIGHTS)]
_POOLINGS = (
    "cls_token",
    "mean_tokens",
    "max_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_POOLED = "sentence_embedding"  # the output of an export that holds its own pooling
_BATCH_TOKENS, _USUAL_TOKENS = 1024, 512
_CHARACTERS_PER_TOKEN = 32  # a generous bound, so that a long document need not be read whole
_LOADING = threading.Lock()


@dataclass(frozen=True)
class TextModel(Value, name="text-model"):
    name: str  # on the Hugging Face hub, or the absolute path of a folder
    revision: str  # the hub's commit, or a digest of the folder's files
    poolings: tuple[str, ...]  # none if the model does not say, and then the mean is taken
    most_tokens: int
    prompt: str
    lower_case: bool
    weight_bytes: int
    width: int = 0

    @classmethod
    def named(cls, name: str, revision: str | None = None) -> Self:
        """A folder, or else a name on the hub, which is downloaded unless it is in the hub's cache."""
        name = str(local.resolve()) if (local := Path(name).expanduser()).is_dir() else name
        folder = _folder(name, revision)
        files = sorted({path for pattern in _FILES for path in folder.glob(pattern)})
        if not any((folder / file).is_file() for file in _WEIGHTS) or folder / "tokenizer.json" not in files:
            raise InputError(
                f"The model {name} lacks tokenizer.json, or its weights as {' or '.join(_WEIGHTS)}. Choose "
                f"one that has an ONNX export, such as {DEFAULT_MODEL}."
            )
        modules = {m["type"].rpartition(".")[2]: m["path"] for m in _settings(folder / "modules.json")}
        pooling = _settings(folder / modules.get("Pooling", "1_Pooling") / "config.json")
        sentences = _settings(folder / "sentence_bert_config.json")
        prompts = _settings(folder / "config_sentence_transformers.json")
        limits = (
            _settings(folder / "tokenizer_config.json").get("model_max_length"),
            _settings(folder / "config.json").get("max_position_embeddings"),
        )
        limit = min((int(n) for n in limits if n and n < 1e6), default=_USUAL_TOKENS)  # 1e30 stands for none
        model = cls(
            name,
            _digest(files) if Path(name).is_absolute() else folder.name,
            tuple(mode for mode in _POOLINGS if pooling.get(f"pooling_mode_{mode}")),
            sentences.get("max_seq_length") or limit,
            prompts.get("prompts", {}).get(prompts.get("default_prompt_name"), ""),
            bool(sentences.get("do_lower_case")),
            sum(file.stat().st_size for file in files),
        )
        others = modules.keys() - {"Transformer", "Pooling", "Normalize"}
        if others and _POOLED not in (output.name for output in model._loaded()[1].get_outputs()):
            raise InputError(
                f"The ONNX export of {name} lacks its {listing(sorted(others))}. Choose another model."
            )
        return replace(model, width=model(["a"])[0].shape[1])

    @property
    def most_characters(self) -> int:
        return _CHARACTERS_PER_TOKEN * self.most_tokens

    @property
    def library_bytes(self) -> int:
        """Loading holds the weights twice."""
        return 100 * MIB + 2 * self.weight_bytes

    @property
    def batch_bytes(self) -> int:
        """One layer's activations and attention scores, with a head for every 32 dimensions."""
        tokens = max(_BATCH_TOKENS, self.most_tokens)
        return 4 * tokens * self.width * (32 + 3 * self.most_tokens // 32)

    def __call__(self, texts: list[str]) -> tuple[Array, int]:
        """Float32 vectors of length 1, and how many of the texts were cut to the model's limit."""
        tokenizer, session = self._loaded()
        distinct, places = np.unique(np.array(texts, object), return_inverse=True)
        prompted = (self.prompt + text.strip() for text in distinct)
        encoded = [tokenizer.encode(text.lower() if self.lower_case else text) for text in prompted]
        tokens = [each.ids for each in encoded]
        lengths = np.array([len(ids) for ids in tokens])
        # Texts of like length go together, so that little time is spent on padding.
        order, parts, done = np.argsort(-lengths, kind="stable"), [], 0
        while done < len(order):
            check_stopped()
            batch = order[done : done + max(1, _BATCH_TOKENS // max(lengths[order[done]], 1))]
            parts.append(self._vectors(session, [tokens[i] for i in batch]))
            done += len(batch)
        vectors = np.concatenate(parts)[np.argsort(order)].astype(np.float32)
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[places], int((lengths[places] >= self.most_tokens).sum())

    def _vectors(self, session: Any, tokens: list[list[int]]) -> Array:
        """The longest comes first."""
        lengths = np.array([len(ids) for ids in tokens])
        mask: Array = np.arange(max(lengths[0], 1)) < lengths[:, None]
        ids: Array = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(tokens)
        offered = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        offered["position_ids"] = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        if unknown := [given.name for given in session.get_inputs() if given.name not in offered]:
            raise InputError(
                f"{self.name} takes {listing(unknown, 3)}, unlike a text encoder. Choose another model."
            )
        feed = {
            i.name: offered[i.name].astype("i4" if "int32" in i.type else "i8") for i in session.get_inputs()
        }
        names = [output.name for output in session.get_outputs()]
        (states,) = session.run([_POOLED if _POOLED in names else names[0]], feed)
        if states.ndim == 2:
            return states
        return np.hstack([_pooled(states, mask, mode) for mode in self.poolings or ("mean_tokens",)])

    def _loaded(self) -> tuple[Any, Any]:
        with _LOADING:  # threads share one copy
            return _load(self.name, self.revision, self.most_tokens)


def _pooled(states: Array, mask: Array, mode: str) -> Array:
    """As sentence-transformers defines each mode. `states` is (texts, tokens, width)."""
    lengths = mask.sum(axis=1)
    if mode in ("cls_token", "lasttoken"):
        return states[np.arange(len(states)), 0 if mode == "cls_token" else lengths - 1]
    if mode == "max_tokens":
        return np.where(mask[..., None], states, -1e9).max(axis=1)
    weights = mask * (np.arange(mask.shape[1]) + 1 if mode == "weightedmean_tokens" else 1)
    totals = np.maximum(weights.sum(axis=1, keepdims=True), 1) ** (0.5 if "sqrt" in mode else 1)
    return np.einsum("nt,ntd->nd", (weights / totals).astype(np.float32), states)


@lru_cache(maxsize=1)
def _load(name: str, revision: str, most_tokens: int) -> tuple[Any, Any]:
    runtime, tokenizers = optional("onnxruntime", "text"), optional("tokenizers", "text")
    folder = _folder(name, revision)
    options = runtime.SessionOptions()
    # Pieces run in parallel, and one thread for each gives the same bits on any number of workers.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena, options.log_severity_level = False, 3
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        weights = next(folder / file for file in _WEIGHTS if (folder / file).is_file())
        session = runtime.InferenceSession(str(weights), options, providers=["CPUExecutionProvider"])
    except Exception as fault:  # neither library has a base class of its own for errors
        raise InputError(
            f"The model {name} cannot be loaded: {fault}. Fetch it again, or choose another."
        ) from None
    tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(most_tokens)
    return tokenizer.compile(), session


def _folder(name: str, revision: str | None) -> Path:
    if Path(name).is_absolute() or name.startswith((".", "~")):
        if not Path(name).is_dir():
            raise InputError(f"The model's folder {name} is not there. Give its place with --embed.")
        return Path(name)
    hub = optional("huggingface_hub", "text")
    if revision:  # a commit never changes, so the hub need not be asked again
        with suppress(OSError):
            folder = Path(
                hub.snapshot_download(name, revision=revision, allow_patterns=_FILES, local_files_only=True)
            )
            if any((folder / file).is_file() for file in _WEIGHTS):
                return folder
    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=_FILES))
    except (OSError, ValueError) as fault:
        answers = (getattr(cause, "response", None) for cause in (fault, fault.__cause__))
        status = next((answer.status_code for answer in answers if answer is not None), None)
        if status in (401, 403, 404) or isinstance(fault, hub.errors.HFValidationError):
            raise InputError(
                f"{name!r} is neither a folder nor a model that the Hugging Face hub gives you. Check the "
                "name, or set HF_TOKEN for a private one."
            ) from None
        raise TemporaryError(
            f"The model {name} is not in this machine's cache, and the Hugging Face hub cannot be reached. "
            "Run again when it can, or copy the model here and give its folder to --embed."
        ) from None


def _settings(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError:
        raise InputError(f"{file} is not JSON. Fetch the model again.") from None


def _digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:40]
