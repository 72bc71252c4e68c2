"""Counting the terms of a column of text by cluster, in bounded memory and in any script.

A *term* is a category (a whole cell), a word or a phrase.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, hstack

from bigfkc.descriptions.levels import make_indicator
from bigfkc.descriptions.wording import MAX_CATEGORY_CHARACTERS, MISSING, is_stop_word
from bigfkc.errors import import_optional
from bigfkc.values import Array

pa = import_optional("pyarrow", "tables")
pc = import_optional("pyarrow.compute", "tables")

# Pruning keeps this many terms and non-zero counts. Twice as many are held before the next pruning.
MAX_TERMS = 2**16
_MAX_COUNTS = 2**20
# With this many words in the average cell, a column holds phrases or sentences.
_PHRASE_CELL_WORDS, _SENTENCE_CELL_WORDS = 1.5, 4.5
_MAX_WORD_CHARACTERS = 40
_MAX_PHRASE_WORDS = 3
_MAX_PHRASE_CHARACTERS = 6  # in a script without spaces
_MAX_PHRASES = 2**15  # of each length
_NO_PHRASE, _SPACED, _JOINED = range(3)  # the kinds of phrase that a word can be part of

# These scripts put no space between words. They are cut into characters, each with the vowels and marks that
# cannot stand alone, and a word is then a phrase of those.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_CHARACTER = rf"[เ-ไເ-ໄ]?{_UNSPACED}[\pMะาำະາຳ]*"
_PUNCTUATION = r"('*[^\pL\pN\pM' ]'*)+|(^| )'+|'+( |$)"


@dataclass(frozen=True, eq=False)
class TermCounts:
    """How many rows of each cluster hold each term. The counts are exact until there are too many terms."""

    terms: Any  # an Arrow array of distinct strings
    counts: Any  # CSR, (n_clusters, n_terms)

    @classmethod
    def empty(cls, n_clusters: int) -> Self:
        return cls(pa.array([], pa.string()), csr_array((n_clusters, 0), dtype=np.int64))

    @property
    def nbytes(self) -> int:
        return self.terms.nbytes + 16 * self.counts.nnz

    def merge(self, later: Self) -> Self:
        """Add the counts of later rows. Pruning makes the order matter, so merge in the order of the file."""
        joined = pc.dictionary_encode(pa.concat_arrays([self.terms, later.terms]))
        shape = (self.counts.shape[0], len(joined.dictionary))
        columns = joined.indices.to_numpy()[len(self.terms) :][later.counts.indices]
        counts = csr_array((self.counts.data, self.counts.indices, self.counts.indptr), shape=shape)
        added = csr_array((later.counts.data, columns, later.counts.indptr), shape=shape).sorted_indices()
        return type(self)(joined.dictionary, counts + added).prune_if_large()

    def prune_if_large(self) -> Self:
        if len(self.terms) <= 2 * MAX_TERMS and self.counts.nnz <= 2 * _MAX_COUNTS:
            return self
        return self._prune(MAX_TERMS, _MAX_COUNTS)

    def prune_by_half(self) -> Self:
        return self._prune(len(self.terms) // 2, self.counts.nnz // 2)

    def _prune(self, max_terms: int, max_counts: int) -> Self:
        """Keep the terms that rank highest in some cluster, with their counts in every cluster."""
        counts = self.counts
        clusters = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
        best_ranks = np.full(len(self.terms), counts.nnz)
        by_count = np.lexsort((-counts.data, clusters))
        np.minimum.at(best_ranks, counts.indices[by_count], np.arange(counts.nnz) - counts.indptr[clusters])
        best_terms = np.argsort(best_ranks, kind="stable")[:max_terms]
        counts_per_term = np.bincount(counts.indices, minlength=len(self.terms))[best_terms]
        kept = np.sort(best_terms[np.cumsum(counts_per_term) <= max_counts])
        return type(self)(self.terms.take(kept), counts[:, kept])


@dataclass(frozen=True, eq=False)
class TextCounts:
    """A column counted both as categories and as words, since only the whole column shows which it holds."""

    categories: TermCounts | None  # None once the cells are plainly sentences
    words: TermCounts  # and phrases
    n_cells: int = 0  # that are not missing
    n_words: int = 0

    @classmethod
    def empty(cls, n_clusters: int) -> Self:
        return cls(TermCounts.empty(n_clusters), TermCounts.empty(n_clusters))

    @classmethod
    def from_cells(cls, cells: Any, clusters: Array, n_clusters: int, *, categorical: bool) -> Self:
        """Count an Arrow array of strings. Each distinct cell is cut into words only once."""
        encoded = pc.dictionary_encode(cells.fill_null(""))
        distinct = encoded.dictionary
        ones = np.ones(len(cells), np.int64)
        counts = csr_array((ones, (clusters, encoded.indices.to_numpy())), shape=(n_clusters, len(distinct)))
        is_blank = pc.equal(pc.utf8_trim_whitespace(distinct), "")
        n_cells = len(cells) - int(counts.sum(axis=0) @ is_blank.to_numpy(zero_copy_only=False))

        words = TermCounts.empty(n_clusters)
        n_words = 0
        if not categorical and pc.any(pc.match_substring_regex(distinct, rf"\s|{_UNSPACED}")).as_py():
            corpus = _Corpus.from_texts(distinct)
            by_length = [(terms, counts @ incidence) for terms, incidence in corpus.find_terms()]
            terms, tables = zip(*by_length, strict=True)
            words = TermCounts(pa.concat_arrays(terms), hstack(tables, format="csr").sorted_indices())
            n_words = int(counts.sum(axis=0) @ corpus.text_lengths)

        categories = None
        if n_words <= 2 * _SENTENCE_CELL_WORDS * n_cells:
            # Cells that are blank, or equal once they are shortened, fall into one category.
            names = pc.utf8_slice_codeunits(distinct, 0, MAX_CATEGORY_CHARACTERS)
            names = pc.if_else(is_blank, MISSING, names)
            codes = pc.dictionary_encode(names)
            merged = counts @ make_indicator(codes.indices.to_numpy(), len(codes.dictionary)).T
            categories = TermCounts(codes.dictionary, merged.tocsr().sorted_indices()).prune_if_large()
        return cls(categories, words.prune_if_large(), n_cells, n_words)

    @cached_property
    def nbytes(self) -> int:
        return self.words.nbytes + (self.categories.nbytes if self.categories else 0)

    def merge(self, later: Self) -> Self:
        categories = self.categories.merge(later.categories) if self.categories and later.categories else None
        words = self.words.merge(later.words)
        return type(self)(categories, words, self.n_cells + later.n_cells, self.n_words + later.n_words)

    def prune_by_half(self) -> Self:
        categories = self.categories.prune_by_half() if self.categories else None
        return replace(self, categories=categories, words=self.words.prune_by_half())

    def choose_counts(self) -> tuple[str, TermCounts]:
        """Return the kind of trait and its counts: words for sentences or varied phrases, else categories."""
        if self.categories is None:
            return "word", self.words
        words_per_cell = self.n_words / max(1, self.n_cells)
        is_varied = len(self.categories.terms) > min(200, self.n_cells / 5)
        if words_per_cell >= (_PHRASE_CELL_WORDS if is_varied else _SENTENCE_CELL_WORDS):
            return "word", self.words
        return "category", self.categories


@dataclass(frozen=True, eq=False)
class _Corpus:
    """Texts as one sequence of tokens. Punctuation is a token that ends a phrase and is never counted."""

    vocabulary: Any  # an Arrow array of distinct strings
    tokens: Array  # (n_tokens,): indices into the vocabulary
    token_texts: Array  # (n_tokens,): the text that each token is in
    n_texts: int
    is_word: Array  # for each entry of the vocabulary
    is_character: Array  # for each entry: whether it is a character of a script without spaces

    @classmethod
    def from_texts(cls, texts: Any) -> Self:
        # Splitting at spaces is far faster than a regular expression. So the texts are first split into
        # fragments, and the regular expressions see each distinct fragment only once.
        by_text = pc.utf8_split_whitespace(texts)
        fragments = pc.dictionary_encode(by_text.flatten())
        cleaned = pc.utf8_lower(pc.utf8_normalize(fragments.dictionary, "NFC"))
        cleaned = pc.replace_substring(cleaned, "’", "'")
        cleaned = pc.replace_substring(cleaned, "-", " ")
        cleaned = pc.replace_substring_regex(cleaned, _PUNCTUATION, " . ")
        cleaned = pc.replace_substring_regex(cleaned, f"({_CHARACTER})", r" \1 ")
        by_fragment = pc.utf8_split_whitespace(cleaned)
        encoded = pc.dictionary_encode(by_fragment.flatten())
        token_lists = pa.ListArray.from_arrays(by_fragment.offsets, encoded.indices).take(fragments.indices)
        tokens_per_text = np.diff(token_lists.offsets.to_numpy()[by_text.offsets.to_numpy()])
        token_texts = np.repeat(np.arange(len(texts), dtype=np.int32), tokens_per_text)

        vocabulary = encoded.dictionary
        lengths = pc.utf8_length(vocabulary).to_numpy()
        is_character = pc.match_substring_regex(vocabulary, _UNSPACED).to_numpy(zero_copy_only=False)
        is_word = (lengths > 1) & (lengths <= _MAX_WORD_CHARACTERS) & ~is_character
        tokens = token_lists.flatten().to_numpy()
        return cls(vocabulary, tokens, token_texts, len(texts), is_word, is_character)

    @property
    def text_lengths(self) -> Array:
        """Each text's length in words. In a script without spaces, two characters count as a word."""
        lengths = self.is_word + 0.5 * self.is_character
        return np.bincount(self.token_texts, lengths[self.tokens], self.n_texts)

    def find_terms(self) -> Iterator[tuple[Any, Any]]:
        """Yield the words, and then the phrases of each length, each with their incidence matrix."""
        positions = np.flatnonzero(self.is_word[self.tokens])
        term_ids = (np.cumsum(self.is_word, dtype=np.int32) - 1)[self.tokens[positions]]
        words = self.vocabulary.filter(self.is_word)
        yield words, self._make_incidence(positions, term_ids, len(words))
        yield from self._find_phrases()

    def _find_phrases(self) -> Iterator[tuple[Any, Any]]:
        """Yield the phrases that repeat and hold no stop word. Each extends one that is a token shorter."""
        tokens = self.tokens
        vocabulary_size = len(self.vocabulary)
        kind_as_first = self._classify_vocabulary(ends_phrase=False)
        kind_as_last = self._classify_vocabulary(ends_phrase=True)
        # `starts` and `phrase_ids` have an entry for each occurrence of a phrase of the present length.
        starts = np.flatnonzero(kind_as_first[tokens]).astype(np.int32)
        phrase_ids = tokens[starts]
        phrases = self.vocabulary
        for length in range(2, _MAX_PHRASE_CHARACTERS + 1):
            ends = np.minimum(starts + (length - 1), len(tokens) - 1)
            kinds = kind_as_first[tokens[starts]]
            extends = (ends - starts == length - 1) & (self.token_texts[ends] == self.token_texts[starts])
            extends &= kind_as_last[tokens[ends]] == kinds
            extends &= (kinds == _JOINED) | (length <= _MAX_PHRASE_WORDS)
            # One integer codes both the shorter phrase and the token that extends it.
            encoded = pc.dictionary_encode(
                phrase_ids[extends] * np.int64(vocabulary_size) + tokens[ends[extends]]
            )
            starts = starts[extends]
            phrase_ids = encoded.indices.to_numpy()

            counts = np.bincount(phrase_ids)
            kept = np.flatnonzero(counts > 1)
            kept = np.sort(kept[np.argsort(-counts[kept], kind="stable")[:_MAX_PHRASES]])
            if not len(kept):
                return
            new_ids = np.full(len(counts), -1, np.int32)
            new_ids[kept] = np.arange(len(kept))
            phrase_ids = new_ids[phrase_ids]
            starts = starts[phrase_ids >= 0]
            phrase_ids = phrase_ids[phrase_ids >= 0]

            shorter, last = np.divmod(encoded.dictionary.to_numpy()[kept], vocabulary_size)
            gaps = pc.if_else(self.is_character[last], "", " ")
            phrases = pc.binary_join_element_wise(phrases.take(shorter), self.vocabulary.take(last), gaps)
            yield phrases, self._make_incidence(starts, phrase_ids, len(kept))

    def _classify_vocabulary(self, *, ends_phrase: bool) -> Array:
        """Return the kind of phrase that each entry of the vocabulary can start, or can end."""
        is_stop = [is_stop_word(word, ends_phrase=ends_phrase) for word in self.vocabulary.to_pylist()]
        is_spaced = self.is_word & ~np.array(is_stop, bool)
        return np.select([self.is_character, is_spaced], [_JOINED, _SPACED], _NO_PHRASE).astype(np.int8)

    def _make_incidence(self, positions: Array, term_ids: Array, n_terms: int) -> Any:
        """Return a CSR matrix (n_texts, n_terms) that is 1 where a text holds a term, however often."""
        indptr = np.searchsorted(self.token_texts[positions], np.arange(self.n_texts + 1)).astype(np.int32)
        ones = np.ones(len(positions), np.int32)
        incidence = csr_array((ones, term_ids, indptr), shape=(self.n_texts, n_terms), copy=True)
        incidence.sum_duplicates()
        incidence.data[:] = 1
        return incidence
