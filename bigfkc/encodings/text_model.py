"""A text embedding model in ONNX form. Only its weights and its JSON settings are fetched or read."""

import hashlib
import json
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from bigfkc.errors import InputError, TemporaryError, import_optional, join_names
from bigfkc.runtime.executor import check_stopped
from bigfkc.runtime.memory import MIB, total_bytes
from bigfkc.values import Array, Value

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_WEIGHT_FILES = ("onnx/model.onnx", "model.onnx")
_FILE_PATTERNS = ["*.json", *_WEIGHT_FILES, *(f"{name}?data" for name in _WEIGHT_FILES)]
_POOLINGS = (
    "cls_token",
    "mean_tokens",
    "max_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_POOLED_OUTPUT = "sentence_embedding"  # An export that does its own pooling has this output.
_BATCH_TOKENS = 1024
_DEFAULT_MAX_TOKENS = 512
_CHARACTERS_PER_TOKEN = 32  # This generous bound spares reading the whole of a long document.
_LOADING_LOCK = threading.Lock()


@dataclass(frozen=True)
class TextModel(Value, name="text-model"):
    """The identity and the settings of a model. Its weights are loaded when it is first called."""

    name: str  # on the Hugging Face hub, or the absolute path of a folder
    revision: str  # the hub's commit, or a digest of the folder's files
    poolings: tuple[str, ...]  # empty if the model names none, and then the mean is taken
    most_tokens: int  # a longer text is truncated
    prompt: str
    lower_case: bool
    weight_bytes: int
    width: int = 0

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> Self:
        """Open a folder, or else a model on the hub, which is downloaded unless it is in the hub's cache."""
        local = Path(name).expanduser()
        if local.is_dir():
            name = str(local.resolve())
        folder = _fetch_folder(name, revision)
        files = sorted({path for pattern in _FILE_PATTERNS for path in folder.glob(pattern)})
        if not _has_weights(folder) or folder / "tokenizer.json" not in files:
            raise InputError(
                f"The model {name} lacks tokenizer.json, or its weights as {' or '.join(_WEIGHT_FILES)}. "
                f"Choose one that has an ONNX export, such as {DEFAULT_MODEL}."
            )
        modules = {m["type"].rpartition(".")[2]: m["path"] for m in _read_settings(folder / "modules.json")}
        pooling = _read_settings(folder / modules.get("Pooling", "1_Pooling") / "config.json")
        sentences = _read_settings(folder / "sentence_bert_config.json")
        prompts = _read_settings(folder / "config_sentence_transformers.json")
        token_limit = _read_token_limit(folder)
        model = cls(
            name=name,
            revision=_digest_files(files) if Path(name).is_absolute() else folder.name,
            poolings=tuple(mode for mode in _POOLINGS if pooling.get(f"pooling_mode_{mode}")),
            most_tokens=sentences.get("max_seq_length") or token_limit,
            prompt=prompts.get("prompts", {}).get(prompts.get("default_prompt_name"), ""),
            lower_case=bool(sentences.get("do_lower_case")),
            weight_bytes=sum(file.stat().st_size for file in files),
        )
        unsupported = modules.keys() - {"Transformer", "Pooling", "Normalize"}
        if unsupported and _POOLED_OUTPUT not in (output.name for output in model._load()[1].get_outputs()):
            lacking = join_names(sorted(unsupported))
            raise InputError(f"The ONNX export of {name} lacks its {lacking}. Choose another model.")
        vectors, _ = model(["a"])
        return replace(model, width=vectors.shape[1])

    @property
    def max_characters(self) -> int:
        return _CHARACTERS_PER_TOKEN * self.most_tokens

    @property
    def library_bytes(self) -> int:
        """The memory of the runtime and of the weights, which are held twice while they load."""
        return 100 * MIB + 2 * self.weight_bytes

    @property
    def batch_bytes(self) -> int:
        """The memory of one layer's activations and attention scores, with a head for every 32 dimensions."""
        hidden_state = 4 * max(_BATCH_TOKENS, self.most_tokens) * self.width
        return total_bytes(activations=32 * hidden_state, attention=3 * self.most_tokens // 32 * hidden_state)

    def __call__(self, texts: list[str]) -> tuple[Array, int]:
        """Return float32 vectors of length 1, and the number of texts that were cut to the model's limit."""
        tokenizer, session = self._load()
        distinct, inverse = np.unique(np.array(texts, object), return_inverse=True)
        prompted = (self.prompt + text.strip() for text in distinct)
        tokens = [tokenizer.encode(text.lower() if self.lower_case else text).ids for text in prompted]
        lengths = np.array([len(ids) for ids in tokens])
        # Texts of like length go together, so that little time is spent on padding.
        order = np.argsort(-lengths, kind="stable")
        parts = []
        n_done = 0
        while n_done < len(order):
            check_stopped()
            longest = max(lengths[order[n_done]], 1)
            batch = order[n_done : n_done + max(1, _BATCH_TOKENS // longest)]
            parts.append(self._embed_batch(session, [tokens[i] for i in batch]))
            n_done += len(batch)
        vectors = np.concatenate(parts)[np.argsort(order)].astype(np.float32)
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[inverse], int((lengths[inverse] >= self.most_tokens).sum())

    def _embed_batch(self, session: Any, tokens: list[list[int]]) -> Array:
        """Return one vector for each list of tokens. The longest list must come first."""
        lengths = np.array([len(ids) for ids in tokens])
        mask: Array = np.arange(max(lengths[0], 1)) < lengths[:, None]
        ids: Array = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(tokens)
        offered = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        offered["position_ids"] = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        inputs = session.get_inputs()
        unknown = [node.name for node in inputs if node.name not in offered]
        if unknown:
            raise InputError(
                f"{self.name} takes {join_names(unknown, 3)}, unlike a text encoder. Choose another model."
            )
        feed = {
            node.name: offered[node.name].astype("i4" if "int32" in node.type else "i8") for node in inputs
        }
        outputs = [node.name for node in session.get_outputs()]
        (states,) = session.run([_POOLED_OUTPUT if _POOLED_OUTPUT in outputs else outputs[0]], feed)
        if states.ndim == 2:
            return states
        return np.hstack([_pool_tokens(states, mask, mode) for mode in self.poolings or ("mean_tokens",)])

    def _load(self) -> tuple[Any, Any]:
        with _LOADING_LOCK:  # The threads share one copy.
            return _load_model(self.name, self.revision, self.most_tokens)


def _pool_tokens(states: Array, mask: Array, mode: str) -> Array:
    """Pool states of the shape (n_texts, n_tokens, width), as sentence-transformers defines each mode."""
    lengths = mask.sum(axis=1)
    if mode in ("cls_token", "lasttoken"):
        return states[np.arange(len(states)), 0 if mode == "cls_token" else lengths - 1]
    if mode == "max_tokens":
        return np.where(mask[..., None], states, -1e9).max(axis=1)
    weights = mask * (np.arange(mask.shape[1]) + 1 if mode == "weightedmean_tokens" else 1)
    totals = np.maximum(weights.sum(axis=1, keepdims=True), 1) ** (0.5 if "sqrt" in mode else 1)
    return np.einsum("nt,ntd->nd", (weights / totals).astype(np.float32), states)


@lru_cache(maxsize=1)
def _load_model(name: str, revision: str, max_tokens: int) -> tuple[Any, Any]:
    """Return the tokenizer and the ONNX session."""
    runtime, tokenizers = import_optional("onnxruntime", "text"), import_optional("tokenizers", "text")
    folder = _fetch_folder(name, revision)
    options = runtime.SessionOptions()
    # Pieces run in parallel, and one thread for each gives the same bits on any number of workers.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 3
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        weights = next(folder / file for file in _WEIGHT_FILES if (folder / file).is_file())
        session = runtime.InferenceSession(str(weights), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Neither library has a base class of its own for errors.
        raise InputError(
            f"The model {name} cannot be loaded: {error}. Fetch it again, or choose another."
        ) from None
    tokenizer.padding = None
    tokenizer.truncation = tokenizers.Truncation(max_tokens)
    return tokenizer.compile(), session


def _fetch_folder(name: str, revision: str | None) -> Path:
    """Return the folder that holds the model, after downloading it if need be."""
    if Path(name).is_absolute() or name.startswith((".", "~")):
        if not Path(name).is_dir():
            raise InputError(f"The model's folder {name} is not there. Give its place with --embed.")
        return Path(name)
    hub = import_optional("huggingface_hub", "text")
    download = partial(hub.snapshot_download, name, revision=revision, allow_patterns=_FILE_PATTERNS)
    if revision:  # A commit never changes, so the hub need not be asked again.
        with suppress(OSError):
            folder = Path(download(local_files_only=True))
            if _has_weights(folder):
                return folder
    try:
        return Path(download())
    except (OSError, ValueError) as error:
        responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        status = next((response.status_code for response in responses if response is not None), None)
        if status in (401, 403, 404) or isinstance(error, hub.errors.HFValidationError):
            raise InputError(
                f"{name!r} is neither a folder nor a model that the Hugging Face hub gives you. Check the "
                "name, or set HF_TOKEN for a private one."
            ) from None
        raise TemporaryError(
            f"The model {name} is not in this machine's cache, and the Hugging Face hub cannot be reached. "
            "Run again when it can, or copy the model here and give its folder to --embed."
        ) from None


def _has_weights(folder: Path) -> bool:
    return any((folder / file).is_file() for file in _WEIGHT_FILES)


def _read_token_limit(folder: Path) -> int:
    limits = (
        _read_settings(folder / "tokenizer_config.json").get("model_max_length"),
        _read_settings(folder / "config.json").get("max_position_embeddings"),
    )
    # A tokenizer without a limit gives it as 1e30.
    return min((int(limit) for limit in limits if limit and limit < 1e6), default=_DEFAULT_MAX_TOKENS)


def _read_settings(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError:
        raise InputError(f"{file} is not JSON. Fetch the model again.") from None


def _digest_files(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:40]
