"""A text model's settings, read as sentence-transformers reads them. Each is obeyed, harmless or refused."""

import re
from dataclasses import dataclass
from typing import Any, Self

from bigfkc.encodings.model_files import TOKENIZER_FILE, ModelFiles
from bigfkc.errors import InputError, join_names

POOLED_OUTPUT = "sentence_embedding"  # An export that runs all of its modules has this output.
_TOKEN_OUTPUTS = ("token_embeddings", "last_hidden_state")
_EMBEDDING_NAME = re.compile("embed|hidden|pool", re.IGNORECASE)
_SCORE_NAME = re.compile("logit|score|prob|prediction|label", re.IGNORECASE)
_ARCHITECTURE_WITH_HEAD = re.compile("For[A-Z]|LMHead")  # such as BertForMaskedLM
_HIDDEN_SIZE_KEYS = ("hidden_size", "d_model", "dim", "n_embd")
_DEFAULT_MAX_TOKENS = 512

# Each value of `pooling_mode`, and the older flag's name for it, which is the one that is stored.
# Several flags give vectors that are joined in this order.
_POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_POOLING_KEYS = {
    "pooling_mode",
    "include_prompt",
    "embedding_dimension",
    "word_embedding_dimension",
    *(f"pooling_mode_{flag}" for flag in _POOLINGS.values()),
}
_ENCODER_KEYS = {"max_seq_length", "do_lower_case"}
# These change only how the encoder is run, or how it takes what is not a plain text. They may be nested.
_HARMLESS_KEYS = {
    *("backend", "unpad_inputs", "trust_remote_code", "dtype", "torch_dtype", "attn_implementation"),
    *("use_cache", "padding_side", "query_length", "document_length", "image", "audio", "video"),
}
_ENCODER_DEFAULTS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config.text.method": "forward",
    "modality_config.text.method_output_name": "last_hidden_state",
}
# transformers lets these keys of tokenizer_config.json override those of BERT's normaliser.
_NORMALISER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


@dataclass(frozen=True)
class ModelSettings:
    """What a model's files say about the way from a text to its vector."""

    name: str
    poolings: tuple[str, ...]  # empty if the model names none
    most_tokens: int
    prompt: str
    excludes_prompt: bool  # from the pooling
    lower_case: bool
    truncate_dim: int | None
    other_modules: tuple[str, ...]  # which only the export itself can run
    has_head: bool  # whether the weights were saved with a classifier or a language model on top
    hidden_size: int | None
    is_read_as_released: bool  # whether release 0.2.0 took the same settings from these files

    @classmethod
    def read(cls, name: str, files: ModelFiles) -> Self:
        try:
            configs = {role: files.read_json(file) for role, file in files.settings.items()}
            refused = _list_unsupported(configs, files.read_json(TOKENIZER_FILE))
            settings = None if refused else cls._from_configs(name, configs, files)
        except InputError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"The settings of {name} are not as sentence-transformers saves them ({error!r}). "
                "Fetch the model again, or give another to --embed."
            ) from None
        if settings is None:
            raise InputError(
                f"The model {name} sets {join_names(refused, 3)}, which would change its vectors in a way "
                "that bigfkc cannot follow. Give another model to --embed, or cluster vectors that you "
                "have made with it."
            )
        return settings

    @classmethod
    def _from_configs(cls, name: str, configs: dict[str, Any], files: ModelFiles) -> Self:
        pooling, sentences, architecture = configs["pooling"], configs["sentences"], configs["architecture"]
        class_name = (architecture.get("architectures") or [""])[0]
        flagged = tuple(flag for flag in _POOLINGS.values() if pooling.get(f"pooling_mode_{flag}"))
        poolings = tuple(_POOLINGS[mode] for mode in _list_modes(pooling)) or flagged
        if not pooling and class_name.endswith("ForCausalLM") and architecture.get("is_causal", True):
            poolings = ("lasttoken",)  # the only token that has seen the whole text
        prompt_name = sentences.get("default_prompt_name")
        prompt = (sentences["prompts"][prompt_name] or "") if prompt_name else ""
        excludes_prompt = bool(prompt) and not pooling.get("include_prompt", True)
        truncate_dim = sentences.get("truncate_dim")
        pools_as_released = len(poolings) <= 1 and poolings in (flagged, flagged or ("mean_tokens",))
        return cls(
            name=name,
            poolings=poolings,
            most_tokens=_read_token_limit(configs),
            prompt=prompt,
            excludes_prompt=excludes_prompt,
            lower_case=bool(configs["encoder"].get("do_lower_case")),
            truncate_dim=None if truncate_dim is None else _to_count(truncate_dim),
            other_modules=_list_other_modules([kind for kind, _ in files.modules]),
            has_head=bool(_ARCHITECTURE_WITH_HEAD.search(class_name)),
            hidden_size=next((architecture[key] for key in _HIDDEN_SIZE_KEYS if key in architecture), None),
            is_read_as_released=pools_as_released and not excludes_prompt and truncate_dim is None,
        )

    def choose_output(self, outputs: list[str]) -> str:
        """Return the output of the graph that holds the vectors, or the states that are pooled into them."""
        if POOLED_OUTPUT in outputs and (self.other_modules or not self.excludes_prompt):
            return POOLED_OUTPUT
        if self.other_modules:
            raise InputError(
                f"The ONNX export of {self.name} lacks its {join_names(self.other_modules)}. "
                "Give another model to --embed."
            )
        return next((name for name in _TOKEN_OUTPUTS if name in outputs), outputs[0])

    def check_output(self, output: str, shape: tuple[int, ...]) -> None:
        """Refuse a model whose output, of this shape for a batch of texts, cannot give its embeddings."""
        if len(shape) not in (2, 3) or self._holds_scores(output, shape[-1]):
            raise InputError(
                f"The model {self.name} gives {output!r}, which are scores and not embeddings, as a "
                "classifier, a reranker or a language model does. Give an embedding model to --embed."
            )
        if self.excludes_prompt and len(shape) == 2:
            raise InputError(
                f"The model {self.name} sets include_prompt to false, but its ONNX export pools all the "
                "tokens. Give another model to --embed."
            )

    def _holds_scores(self, output: str, width: int) -> bool:
        if width == 1 or _SCORE_NAME.search(output):
            return True
        if output == POOLED_OUTPUT or not self.has_head:
            return False
        # An export may have left the head out.
        return width != self.hidden_size if self.hidden_size else not _EMBEDDING_NAME.search(output)


def _list_unsupported(configs: dict[str, Any], tokenizer: dict[str, Any]) -> list[str]:
    """Describe the settings that would change the vectors, and that are not obeyed."""
    found = {key: value for key, value in configs["pooling"].items() if value and key not in _POOLING_KEYS}
    if not set(_list_modes(configs["pooling"])) <= _POOLINGS.keys():
        found["pooling_mode"] = configs["pooling"]["pooling_mode"]
    for key, value in _flatten_settings(configs["encoder"]).items():
        if key not in _ENCODER_KEYS and value != _ENCODER_DEFAULTS.get(key):
            found[key] = value
    if configs["sentences"].get("model_type") not in (None, "SentenceTransformer"):
        found["model_type"] = configs["sentences"]["model_type"]

    overrides = configs["tokenizer"]
    saved_side = (tokenizer.get("truncation") or {}).get("direction", "right")
    if overrides.get("truncation_side", saved_side).lower() == "left":
        found["truncation_side"] = "left"
    normaliser = tokenizer.get("normalizer") or {}
    if normaliser.get("type") == "BertNormalizer":
        for key, own_key in _NORMALISER_KEYS.items():
            saved = normaliser.get(own_key)
            if saved is None:  # Accents are then stripped along with the case.
                saved = normaliser.get("lowercase")
            if overrides.get(key) not in (None, saved):
                found[key] = overrides[key]
    return [f"{key} to {value!r}" for key, value in found.items()]


def _flatten_settings(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested settings that may matter, under keys with dots."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key in _HARMLESS_KEYS:
            continue
        if isinstance(value, dict):
            flat |= _flatten_settings(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _list_modes(pooling: dict[str, Any]) -> list[str]:
    modes = pooling.get("pooling_mode") or []
    return [modes] if isinstance(modes, str) else modes


def _list_other_modules(kinds: list[str]) -> tuple[str, ...]:
    """Return the modules that follow, or take the place of, the usual three."""
    rest = list(kinds)
    for usual in ("Transformer", "Pooling"):
        if rest[:1] == [usual]:
            del rest[0]
    while rest[-1:] == ["Normalize"]:
        del rest[-1]
    return tuple(rest)


def _read_token_limit(configs: dict[str, Any]) -> int:
    if limit := configs["encoder"].get("max_seq_length"):
        return _to_count(limit)
    limits = (
        configs["tokenizer"].get("model_max_length"),
        configs["architecture"].get("max_position_embeddings"),
    )
    # No limit is written as 1e30, or as -1.
    return min((int(limit) for limit in limits if limit and 0 < limit < 1e6), default=_DEFAULT_MAX_TOKENS)


def _to_count(value: Any) -> int:
    if value != int(value) or value < 1:
        raise ValueError(f"{value!r} is not a positive integer")
    return int(value)
