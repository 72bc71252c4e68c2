"""Cutting texts into words and phrases, in any script."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from bigfkc.descriptions.stop_words import is_stop_word
from bigfkc.errors import optional
from bigfkc.values import Array

pa, pc = optional("pyarrow", "tables"), optional("pyarrow.compute", "tables")

# These scripts put no space between words. They are cut into characters, each with the vowels and marks that
# cannot stand alone, and a word is then a phrase of those.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_CHARACTER = rf"[เ-ไເ-ໄ]?{UNSPACED}[\pMะาำະາຳ]*"
_PUNCTUATION = r"('*[^\pL\pN\pM' ]'*)+|(^| )'+|'+( |$)"

_WORD_CHARACTERS = 40
_PHRASE_WORDS, _PHRASE_CHARACTERS = 3, 6
_MOST_PHRASES = 2**15  # of each length
_NO_PHRASE, _SPACED, _JOINED = range(3)


@dataclass(frozen=True, eq=False)
class Words:
    """Texts as one run of words. Punctuation is a word too, which ends a phrase and is never counted."""

    vocabulary: Any  # an Arrow array of distinct strings
    run: Array  # places in the vocabulary
    texts: Array  # the text that each word of the run is in
    n_texts: int
    is_word: Array  # for each entry of the vocabulary
    is_character: Array  # of a script without spaces

    @classmethod
    def of(cls, texts: Any) -> Self:
        """Splitting at spaces is far faster than a regular expression, which so sees each token only once."""
        lists = pc.utf8_split_whitespace(texts)
        tokens = pc.dictionary_encode(lists.flatten())
        tidy = pc.replace_substring(pc.utf8_lower(pc.utf8_normalize(tokens.dictionary, "NFC")), "’", "'")
        tidy = pc.replace_substring_regex(pc.replace_substring(tidy, "-", " "), _PUNCTUATION, " . ")
        parts = pc.utf8_split_whitespace(pc.replace_substring_regex(tidy, f"({_CHARACTER})", r" \1 "))
        words = pc.dictionary_encode(parts.flatten())
        runs = pa.ListArray.from_arrays(parts.offsets, words.indices).take(tokens.indices)
        counts = np.diff(runs.offsets.to_numpy()[lists.offsets.to_numpy()])
        lengths = pc.utf8_length(words.dictionary).to_numpy()
        is_character = pc.match_substring_regex(words.dictionary, UNSPACED).to_numpy(zero_copy_only=False)
        is_word = (lengths > 1) & (lengths <= _WORD_CHARACTERS) & ~is_character
        owners = np.repeat(np.arange(len(texts), dtype=np.int32), counts)
        return cls(words.dictionary, runs.flatten().to_numpy(), owners, len(texts), is_word, is_character)

    @property
    def lengths(self) -> Array:
        """Of each text in words, for which two characters pass in a script without spaces."""
        return np.bincount(self.texts, (self.is_word + 0.5 * self.is_character)[self.run], self.n_texts)

    def terms(self) -> Iterator[tuple[Any, Any]]:
        """Words, then ever longer phrases, each with a matrix of ones (n_texts, n_terms) for who holds it."""
        places = np.flatnonzero(self.is_word[self.run])
        numbers = (np.cumsum(self.is_word, dtype=np.int32) - 1)[self.run[places]]
        yield self.vocabulary.filter(self.is_word), self._holders(places, numbers, self.is_word.sum())
        yield from self._phrases()

    def _phrases(self) -> Iterator[tuple[Any, Any]]:
        """Those that occur more than once and hold no stop word. Each extends one that is a word shorter."""
        run, size = self.run, len(self.vocabulary)
        opens, follows = self._roles(ends_phrase=False), self._roles(ends_phrase=True)
        starts = np.flatnonzero(opens[run]).astype(np.int32)
        numbers, phrases = run[starts], self.vocabulary
        for length in range(2, _PHRASE_CHARACTERS + 1):
            ends, role = np.minimum(starts + (length - 1), len(run) - 1), opens[run[starts]]
            goes_on = (ends - starts == length - 1) & (self.texts[ends] == self.texts[starts])
            goes_on &= (follows[run[ends]] == role) & ((role == _JOINED) | (length <= _PHRASE_WORDS))
            coded = pc.dictionary_encode(numbers[goes_on] * np.int64(size) + run[ends[goes_on]])
            starts, numbers = starts[goes_on], coded.indices.to_numpy()
            counts = np.bincount(numbers)
            kept = np.flatnonzero(counts > 1)
            kept = np.sort(kept[np.argsort(-counts[kept], kind="stable")[:_MOST_PHRASES]])
            if not len(kept):
                return
            renumbered = np.full(len(counts), -1, np.int32)
            renumbered[kept] = np.arange(len(kept))
            starts, numbers = starts[(numbers := renumbered[numbers]) >= 0], numbers[numbers >= 0]
            first, last = np.divmod(coded.dictionary.to_numpy()[kept], size)
            gaps = pc.if_else(self.is_character[last], "", " ")
            phrases = pc.binary_join_element_wise(phrases.take(first), self.vocabulary.take(last), gaps)
            yield phrases, self._holders(starts, numbers, len(kept))

    def _roles(self, *, ends_phrase: bool) -> Array:
        stops = [is_stop_word(word, ends_phrase=ends_phrase) for word in self.vocabulary.to_pylist()]
        spaced = self.is_word & ~np.array(stops, bool)
        return np.select([self.is_character, spaced], [_JOINED, _SPACED], _NO_PHRASE).astype(np.int8)

    def _holders(self, places: Array, numbers: Array, n_terms: int) -> Any:
        starts = np.searchsorted(self.texts[places], np.arange(self.n_texts + 1)).astype(np.int32)
        parts = np.ones(len(places), np.int32), numbers, starts
        holders = csr_array(parts, shape=(self.n_texts, n_terms), copy=True)
        holders.sum_duplicates()
        holders.data[:] = 1
        return holders
