"""A text embedding model in ONNX form. Only its weights and its JSON settings are read."""

import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from bigfkc.encodings.model_files import TOKENIZER_FILE, ModelFiles
from bigfkc.encodings.model_hub import fetch_snapshot
from bigfkc.encodings.model_settings import POOLED_OUTPUT, ModelSettings
from bigfkc.encodings.tokens import Tokenizer
from bigfkc.errors import BigfkcError, InputError, import_optional, join_names
from bigfkc.runtime.executor import check_stopped
from bigfkc.runtime.memory import MIB, total_bytes
from bigfkc.values import Array, Value

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_BATCH_TOKENS = 1024
_CHARACTERS_PER_TOKEN = 32  # This generous bound spares reading the whole of a long document.
_URL = re.compile(r"\w\w:/|:.*@")  # A path object has only one slash after the scheme.
_LOADING_LOCK = threading.Lock()


@dataclass(frozen=True)
class TextModel(Value, name="text-model"):
    """The identity and the settings of a model. Its weights are loaded when it is first called."""

    name: str  # on the Hugging Face hub, or the absolute path of a folder
    revision: str  # the hub's commit, or a folder's `released_digest`
    poolings: tuple[str, ...]  # empty if the model names none, and then the mean is taken
    most_tokens: int  # a longer text is truncated
    prompt: str
    lower_case: bool
    weight_bytes: int
    width: int = 0
    digest: str = ""  # of all its files. Release 0.2.0 stored none, and knew a model by its revision.
    output: str = ""  # of the graph. If empty, it is the pooled output, or else the first.
    unpooled_tokens: int = 0  # those of a prompt that the pooling leaves out
    full_width: int = 0  # of the vectors, before they are cut to `width`
    skips_unread: bool = False  # whether a text in a script that the model cannot read gets no vector
    is_read_as_released: bool = True  # whether release 0.2.0 made the same vectors from these files

    @classmethod
    def open(cls, name: str) -> Self:
        """Open a folder, or else a model on the hub, which is downloaded unless it is in the hub's cache."""
        name = _resolve_name(name)
        if _is_folder(name):
            files = ModelFiles(Path(name))
        else:
            files = fetch_snapshot(name, None, lambda files: not files.list_missing(with_settings=True))
        if missing := files.list_missing(with_settings=True):
            raise InputError(
                f"The model {name} lacks {join_names(missing, 3)}. Choose one that has a whole ONNX export, "
                f"such as {DEFAULT_MODEL}."
            )
        settings = ModelSettings.read(name, files)
        model = cls(
            name=name,
            revision=_read_revision(name, files),
            poolings=settings.poolings,
            most_tokens=settings.most_tokens,
            prompt=settings.prompt,
            lower_case=settings.lower_case,
            weight_bytes=files.n_bytes,
            digest=files.digest,
            skips_unread=True,
            is_read_as_released=settings.is_read_as_released,
        )
        return model._complete_by_trial(settings)

    def locate(self, name: str | None = None) -> Self:
        """Find this model's files at its own place, or at the named one. Its settings stay as they are."""
        name = _resolve_name(name) if name else self.name
        files = self._find_files(name)
        return replace(self, name=name, revision=_read_revision(name, files), digest=files.digest)

    @property
    def place(self) -> dict[str, Any]:
        """The fields that `locate` may change."""
        return {"name": self.name, "revision": self.revision, "digest": self.digest}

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
        hidden_state = 4 * max(_BATCH_TOKENS, self.most_tokens) * (self.full_width or self.width)
        return total_bytes(activations=32 * hidden_state, attention=3 * self.most_tokens // 32 * hidden_state)

    def load(self) -> tuple[Tokenizer, Any]:
        """Return the tokenizer and the ONNX session, which are kept for later calls."""
        identity = TextModel(self.name, self.revision, (), self.most_tokens, "", False, 0, digest=self.digest)
        with _LOADING_LOCK:  # The threads share one copy, and so do models that differ only in settings.
            return _load_model(identity)

    def can_read(self, text: str) -> bool:
        """Tell whether the text should be embedded, or is in a script that the model does not know."""
        return not self.skips_unread or self.load()[0].can_read(self._fold_case(text))

    def __call__(self, texts: list[str]) -> tuple[Array, int]:
        """Return float32 vectors of length 1, and the number of texts that were cut to the model's limit."""
        tokenizer, session = self.load()
        distinct, inverse = np.unique(np.array(texts, object), return_inverse=True)
        tokens = [tokenizer.encode(self._fold_case(self.prompt + text.strip())) for text in distinct]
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
        vectors = np.concatenate(parts)[np.argsort(order), : self.width].astype(np.float32)
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[inverse], int((lengths[inverse] >= self.most_tokens).sum())

    def _complete_by_trial(self, settings: ModelSettings) -> Self:
        """Add what only the loaded model shows, and refuse one that gives no embeddings."""
        tokenizer, session = self.load()
        model = replace(self, output=settings.choose_output([node.name for node in session.get_outputs()]))
        if settings.excludes_prompt:
            model = replace(
                model, unpooled_tokens=tokenizer.count_prompt_tokens(self._fold_case(self.prompt))
            )
        tokens = [tokenizer.encode("a")]
        settings.check_output(model.output, model._run_graph(session, tokens)[0].shape)
        full_width = model._embed_batch(session, tokens).shape[1]
        return replace(
            model, width=min(settings.truncate_dim or full_width, full_width), full_width=full_width
        )

    def _fold_case(self, text: str) -> str:
        return text.lower() if self.lower_case else text

    def _embed_batch(self, session: Any, tokens: list[list[int]]) -> Array:
        """Return one vector for each list of tokens. The longest list must come first."""
        states, mask = self._run_graph(session, tokens)
        if states.ndim == 2:
            return states
        mask[:, : self.unpooled_tokens] = False
        return np.hstack([_pool_tokens(states, mask, mode) for mode in self.poolings or ("mean_tokens",)])

    def _run_graph(self, session: Any, tokens: list[list[int]]) -> tuple[Array, Array]:
        """Return the model's output, and the mask of shape (n_texts, n_tokens) that is false for padding."""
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
        output = self.output or (POOLED_OUTPUT if POOLED_OUTPUT in outputs else outputs[0])
        return session.run([output], feed)[0], mask

    def _find_files(self, name: str) -> ModelFiles:
        """Return the files at a place, or refuse them if they are not this model's."""
        if _is_folder(name):
            files = ModelFiles(_require_folder(name))
        elif _is_folder(self.name):
            files = fetch_snapshot(name, None, self._matches)
        else:
            files = self._fetch_commit(name)
        if missing := files.list_missing(with_settings=False):
            raise InputError(f"The model {name} lacks {join_names(missing, 3)}. Give all of it to --embed.")
        if not self._matches(files):
            is_known_by_commit = not self.digest and not _is_folder(self.name)
            wanted = f"a copy of it in a folder named {self.revision}" if is_known_by_commit else "that model"
            raise InputError(
                f"The clusters were fitted with {self.name} at revision {self.revision}, and what is now in "
                f"{name} differs from that. Give {wanted} to --embed, or cluster the texts again."
            )
        return files

    def _fetch_commit(self, name: str) -> ModelFiles:
        """Fetch this model's commit. If that cannot be had, the latest may hold the same files."""
        try:
            return fetch_snapshot(name, self.revision, self._matches)
        except BigfkcError:
            with suppress(BigfkcError):
                latest = fetch_snapshot(name, None, self._matches)
                if self._matches(latest):
                    return latest
            raise

    def _matches(self, files: ModelFiles) -> bool:
        if files.list_missing(with_settings=False):
            return False
        if self.digest:
            return files.digest == self.digest
        return self.revision == files.folder.name or self.revision == files.released_digest


def _pool_tokens(states: Array, mask: Array, mode: str) -> Array:
    """Pool states of the shape (n_texts, n_tokens, width), as sentence-transformers defines each mode."""
    rows = np.arange(len(states))
    if mode == "cls_token":
        return states[rows, mask.argmax(axis=1)]
    if mode == "lasttoken":
        return states[rows, (mask * np.arange(mask.shape[1])).argmax(axis=1)]
    if mode == "max_tokens":
        return np.where(mask[..., None], states, -1e9).max(axis=1)
    weights = mask * (np.arange(mask.shape[1]) + 1 if mode == "weightedmean_tokens" else 1)
    totals = np.maximum(weights.sum(axis=1, keepdims=True), 1) ** (0.5 if "sqrt" in mode else 1)
    return np.einsum("nt,ntd->nd", (weights / totals).astype(np.float32), states)


@lru_cache(maxsize=1)
def _load_model(model: TextModel) -> tuple[Tokenizer, Any]:
    """Return the tokenizer and the ONNX session. A worker's own copy of the files is checked here."""
    runtime = _import_runtime()
    files = model._find_files(model.name)
    options = runtime.SessionOptions()
    # Pieces run in parallel, and one thread for each gives the same bits on any number of workers.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 3
    try:
        tokenizer = Tokenizer.load(files.folder / TOKENIZER_FILE, model.most_tokens)
        graph = str(files.folder / files.graph)
        return tokenizer, runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except BigfkcError:
        raise
    except Exception as error:  # Neither library has a base class of its own for errors.
        raise InputError(
            f"The model {model.name} cannot be loaded: {error}. Fetch it again, or choose another."
        ) from None


def _import_runtime() -> Any:
    """Import onnxruntime with its telemetry off, unless the environment asks for it."""
    is_off = os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1"
    runtime = import_optional("onnxruntime", "text")
    if is_off:  # The variable is too late if the caller has imported it already.
        runtime.disable_telemetry_events()
    return runtime


def _resolve_name(name: str) -> str:
    """Return the absolute path of the folder that the user has named, or else the name for the hub."""
    path = os.path.expanduser(name)  # noqa: PTH111, since Path's methods raise on odd names
    if os.path.isdir(path):  # noqa: PTH112
        return str(Path(path).resolve())
    if _URL.search(name):  # It is not repeated, since it may hold a password.
        raise InputError(
            f"--embed takes a folder, or a name on the Hugging Face hub such as {DEFAULT_MODEL}, and not a "
            "URL. Download the model, or set HF_ENDPOINT to use another hub."
        )
    if _is_folder(name) or name.startswith((".", "~")):
        _require_folder(name)
    return name


def _is_folder(name: str) -> bool:
    return Path(name).is_absolute()


def _require_folder(name: str) -> Path:
    if not Path(name).is_dir():
        raise InputError(f"The model's folder {name} is not there. Give its place with --embed.")
    return Path(name)


def _read_revision(name: str, files: ModelFiles) -> str:
    return files.released_digest if _is_folder(name) else files.folder.name
