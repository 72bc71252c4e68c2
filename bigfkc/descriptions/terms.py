"""Counting the levels, words and phrases of a column of text, by cluster, in bounded memory.

MERGED descriptions.words: Cutting texts into words and phrases, in any script.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, hstack

from bigfkc.descriptions.levels import indicator
from bigfkc.descriptions.wording import LEVEL_CHARACTERS, MISSING, is_stop_word
from bigfkc.errors import optional
from bigfkc.values import Array

MOST_TERMS, MOST_COUNTS = 2**16, 2**20  # what a pruning keeps; twice as many are held before the next
_PHRASE_CELL_WORDS, _SENTENCE_CELL_WORDS = 1.5, 4.5  # in the average cell


@dataclass(frozen=True, eq=False)
class TermCounts:
    """How many rows of each cluster hold each term. Exact until there are too many terms to keep."""

    terms: Any  # an Arrow array of distinct strings
    counts: Any  # CSR, (n_clusters, n_terms)

    @classmethod
    def empty(cls, n_clusters: int) -> Self:
        return cls(pa.array([], pa.string()), csr_array((n_clusters, 0), dtype=np.int64))

    def merge(self, later: Self) -> Self:
        """Pruning makes the order matter, so parts are merged in the order of the file."""
        joined = pc.dictionary_encode(pa.concat_arrays([self.terms, later.terms]))
        shape = (self.counts.shape[0], len(joined.dictionary))
        places = joined.indices.to_numpy()[len(self.terms) :][later.counts.indices]
        counts = csr_array((self.counts.data, self.counts.indices, self.counts.indptr), shape=shape)
        added = csr_array((later.counts.data, places, later.counts.indptr), shape=shape).sorted_indices()
        return type(self)(joined.dictionary, counts + added).pruned()

    @property
    def nbytes(self) -> int:
        return self.terms.nbytes + 16 * self.counts.nnz

    def pruned(self) -> Self:
        if len(self.terms) <= 2 * MOST_TERMS and self.counts.nnz <= 2 * MOST_COUNTS:
            return self
        return self.best(MOST_TERMS, MOST_COUNTS)

    def best(self, most_terms: int, most_counts: int) -> Self:
        """The terms that rank highest in some cluster, with their counts in every cluster."""
        counts, n_terms = self.counts, len(self.terms)
        clusters = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
        best = np.full(n_terms, counts.nnz)
        by_count = np.lexsort((-counts.data, clusters))
        np.minimum.at(best, counts.indices[by_count], np.arange(counts.nnz) - counts.indptr[clusters])
        order = np.argsort(best, kind="stable")[:most_terms]
        kept = np.sort(order[np.cumsum(np.bincount(counts.indices, minlength=n_terms)[order]) <= most_counts])
        return type(self)(self.terms.take(kept), counts[:, kept])


@dataclass(frozen=True, eq=False)
class TextCounts:
    """A column is counted both as categories and as words, since only all of it can tell which it holds."""

    levels: TermCounts | None  # None once the cells are plainly sentences
    words: TermCounts
    n_cells: int = 0  # that are not missing
    n_words: int = 0

    @classmethod
    def empty(cls, n_clusters: int) -> Self:
        return cls(TermCounts.empty(n_clusters), TermCounts.empty(n_clusters))

    @classmethod
    def of(cls, cells: Any, clusters: Array, n_clusters: int, *, categorical: bool) -> Self:
        encoded = pc.dictionary_encode(cells.fill_null(""))
        distinct, ones = encoded.dictionary, np.ones(len(cells), np.int64)
        counts = csr_array((ones, (clusters, encoded.indices.to_numpy())), shape=(n_clusters, len(distinct)))
        blank = pc.equal(pc.utf8_trim_whitespace(distinct), "")
        n_cells = len(cells) - int(counts.sum(axis=0) @ blank.to_numpy(zero_copy_only=False))
        words, n_words, levels = TermCounts.empty(n_clusters), 0, None
        if not categorical and pc.any(pc.match_substring_regex(distinct, rf"\s|{UNSPACED}")).as_py():
            found = Words.of(distinct)
            terms, tables = zip(*((own, counts @ holders) for own, holders in found.terms()), strict=True)
            words = TermCounts(pa.concat_arrays(terms), hstack(tables, format="csr").sorted_indices())
            n_words = int(counts.sum(axis=0) @ found.lengths)
        if n_words <= 2 * _SENTENCE_CELL_WORDS * n_cells:
            names = pc.if_else(blank, MISSING, pc.utf8_slice_codeunits(distinct, 0, LEVEL_CHARACTERS))
            same = pc.dictionary_encode(names)
            merged = counts @ indicator(same.indices.to_numpy(), len(same.dictionary)).T
            levels = TermCounts(same.dictionary, merged.tocsr().sorted_indices()).pruned()
        return cls(levels, words.pruned(), n_cells, n_words)

    def merge(self, later: Self) -> Self:
        return type(self)(
            self.levels and later.levels and self.levels.merge(later.levels),
            self.words.merge(later.words),
            self.n_cells + later.n_cells,
            self.n_words + later.n_words,
        )

    @cached_property
    def nbytes(self) -> int:
        return self.words.nbytes + (self.levels.nbytes if self.levels else 0)

    def halved(self) -> Self:
        levels, words = (
            own and own.best(len(own.terms) // 2, own.counts.nnz // 2) for own in (self.levels, self.words)
        )
        return replace(self, levels=levels, words=words or self.words)

    def chosen(self) -> tuple[str, TermCounts]:
        """Words for sentences, and for phrases that seldom repeat; otherwise categories."""
        length = self.n_words / max(1, self.n_cells)
        varied = self.levels is None or len(self.levels.terms) > min(200, self.n_cells / 5)
        if self.levels is None or length >= (_PHRASE_CELL_WORDS if varied else _SENTENCE_CELL_WORDS):
            return "word", self.words
        return "category", self.levels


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
