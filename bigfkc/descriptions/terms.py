"""Counting the levels and the words of a column of text, by cluster, in bounded memory."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from bigfkc.descriptions.levels import indicator
from bigfkc.descriptions.wording import MISSING
from bigfkc.errors import optional
from bigfkc.values import Array

pa, pc = optional("pyarrow", "tables"), optional("pyarrow.compute", "tables")

MOST_TERMS, MOST_COUNTS = 2**16, 2**20  # what a pruning keeps; twice as many are held before the next
_LEVEL_CHARACTERS, _WORD_CHARACTERS = 200, 40
_PHRASE_WORDS, _SENTENCE_WORDS = 1.5, 4.5  # in the average cell
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}]"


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

    def pruned(self) -> Self:
        """Keep the terms that rank highest in some cluster, with their counts in every cluster."""
        counts, n_terms = self.counts, len(self.terms)
        if n_terms <= 2 * MOST_TERMS and counts.nnz <= 2 * MOST_COUNTS:
            return self
        clusters = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
        best = np.full(n_terms, counts.nnz)
        by_count = np.lexsort((-counts.data, clusters))
        np.minimum.at(best, counts.indices[by_count], np.arange(counts.nnz) - counts.indptr[clusters])
        order = np.argsort(best, kind="stable")[:MOST_TERMS]
        kept = np.sort(order[np.cumsum(np.bincount(counts.indices, minlength=n_terms)[order]) <= MOST_COUNTS])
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
        words = TermCounts.empty(n_clusters)
        if not categorical and pc.any(pc.match_substring_regex(distinct, rf"\s|{_UNSPACED}")).as_py():
            vocabulary, holds = _words(distinct)
            words = TermCounts(vocabulary, (counts @ holds).sorted_indices())
        n_words, levels = int(words.counts.sum()), None
        if n_words <= 2 * _SENTENCE_WORDS * n_cells:
            names = pc.if_else(blank, MISSING, pc.utf8_slice_codeunits(distinct, 0, _LEVEL_CHARACTERS))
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

    def chosen(self) -> tuple[str, TermCounts]:
        """Words for sentences, and for phrases that seldom repeat; otherwise categories."""
        length = self.n_words / max(1, self.n_cells)
        varied = self.levels is None or len(self.levels.terms) > min(200, self.n_cells / 5)
        if self.levels is None or length >= (_PHRASE_WORDS if varied else _SENTENCE_WORDS):
            return "word", self.words
        return "category", self.levels


def _words(texts: Any) -> tuple[Any, Any]:
    """The vocabulary, and a matrix of ones (n_texts, n_words) that says which text holds which word.

    Splitting at spaces is many times faster than a regular expression, which so sees each token only once.
    """
    tokens, has_token = _split(pc.utf8_split_whitespace(texts))
    tokens = pc.replace_substring(pc.utf8_lower(pc.utf8_normalize(tokens, "NFC")), "’", "'")
    # These scripts put no space between words, so they are cut into pairs of characters.
    tokens = pc.replace_substring_regex(tokens, f"({_UNSPACED}{{1,2}})", r" \1 ")
    words, has_word = _split(pc.split_pattern_regex(tokens, r"'*([^\pL\pN\pM']'*)+|'+$"), trimmed="'")
    lengths = pc.utf8_length(words).to_numpy()
    kept = np.flatnonzero((lengths > 1) & (lengths <= _WORD_CHARACTERS))
    holds = has_token @ has_word[:, kept]
    holds.data[:] = 1
    return words.take(kept), holds


def _split(lists: Any, trimmed: str = "") -> tuple[Any, Any]:
    flat = lists.flatten()
    encoded = pc.dictionary_encode(pc.utf8_ltrim(flat, trimmed) if trimmed else flat)
    parts = np.ones(len(encoded), np.int32), encoded.indices.to_numpy(), lists.offsets.to_numpy()
    return encoded.dictionary, csr_array(parts, shape=(len(lists), len(encoded.dictionary)), copy=True)
