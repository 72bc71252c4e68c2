"""Counting the levels, words and phrases of a column of text, by cluster, in bounded memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, hstack

from bigfkc.descriptions.levels import indicator
from bigfkc.descriptions.wording import LEVEL_CHARACTERS, MISSING
from bigfkc.descriptions.words import UNSPACED, Words, pa, pc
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
