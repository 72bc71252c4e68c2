"""A text model's tokenizer, and the test of whether its vocabulary can read a text."""

import json
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from bigfkc.errors import import_optional

_MAX_UNREAD_SHARE = 1 / 3  # of a text's letters
_JUDGED_WORDS = 64
_MIN_SPELLED_TOKENS = 3  # Any vocabulary may have to spell out a shorter word.
_BEYOND_LATIN = re.compile("[^\u0000-\u036f\u1e00-\u1eff]")
_SAMPLED_TOKENS = 2000
_MIN_MULTILINGUAL_SHARE = 0.05  # of a vocabulary that is words, or parts of them, beyond the Latin script
# A word is spelled out if it takes as many tokens as its characters add up to, by the start of their names.
# An ideograph or a Korean syllable deserves a token of its own, and many tokenizers drop combining marks.
_SPELLED_TOKENS = {"CJK": 1.2, "HANGUL": 1.5}
_SPELLED_TOKENS_BY_CATEGORY = {"Lo": 0.85, "Ll": 0.85, "Lu": 0.85, "Lm": 0.85, "Mn": 0.2, "Mc": 0.85}


@dataclass(frozen=True)
class Tokenizer:
    """The same interface to tokenizers 0.23 and 1.x, without padding."""

    backend: Any
    unknown_id: int | None
    special_ids: frozenset[int]

    @classmethod
    def load(cls, file: Path, max_tokens: int) -> Self:
        tokenizers = import_optional("tokenizers", "text")
        document = file.read_text("utf-8")
        backend = tokenizers.Tokenizer.from_str(document)
        if hasattr(backend, "compile"):
            backend.padding = None
            backend.truncation = tokenizers.Truncation(max_tokens)
            backend = backend.compile()
        else:
            backend.no_padding()
            backend.enable_truncation(max_tokens)
        saved = json.loads(document)
        unknown = saved["model"].get("unk_token")
        unknown_id = backend.token_to_id(unknown) if unknown else saved["model"].get("unk_id")
        special_ids = {token["id"] for token in saved.get("added_tokens", ()) if token.get("special")}
        return cls(backend, unknown_id, frozenset(special_ids.union(backend.encode("").ids)))

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text).ids

    def count_prompt_tokens(self, prompt: str) -> int:
        """Count as sentence-transformers does: with the special tokens before a prompt, but not one after."""
        ids = self.encode(prompt)
        return len(ids) - 1 if ids and ids[-1] in self.special_ids else len(ids)

    def can_read(self, text: str) -> bool:
        """Tell whether the vocabulary knows the script of most of a text.

        In a script that it does not know, words become the unknown token, or are spelled out in letters or
        bytes. The vectors of such texts say little but which script they are in. Every model is taken to
        know the Latin script.
        """
        if text.isascii():
            return True
        n_letters = 0
        n_unread = 0.0
        for word in text.split(maxsplit=_JUDGED_WORDS)[:_JUDGED_WORDS]:
            letters = _keep_letters(word)
            n_letters += len(letters)
            if _BEYOND_LATIN.search(letters):
                n_unread += len(letters) * self._measure_unread_share(word)
        return n_unread <= _MAX_UNREAD_SHARE * n_letters

    def _measure_unread_share(self, word: str) -> float:
        ids = self.backend.encode(word, add_special_tokens=False).ids
        if not ids:
            return 1.0
        is_spelled = len(ids) >= max(_MIN_SPELLED_TOKENS, sum(map(_count_spelled_tokens, word)))
        if is_spelled and not self._is_multilingual:  # A multilingual model has learned to read spellings.
            return 1.0
        return ids.count(self.unknown_id) / len(ids)

    @cached_property
    def _is_multilingual(self) -> bool:
        size = self.backend.get_vocab_size()
        sample = [self.backend.decode([token]) for token in range(0, size, 1 + size // _SAMPLED_TOKENS)]
        n_words = sum(len(_BEYOND_LATIN.findall(_keep_letters(token))) > 1 for token in sample)
        return n_words >= _MIN_MULTILINGUAL_SHARE * len(sample)


def _keep_letters(text: str) -> str:
    return "".join(filter(str.isalpha, text))


def _count_spelled_tokens(character: str) -> float:
    script = unicodedata.name(character, "").partition(" ")[0]
    return _SPELLED_TOKENS.get(script) or _SPELLED_TOKENS_BY_CATEGORY.get(unicodedata.category(character), 1)
