"""The evidence that a survey gathers, and the traits and examples that follow from it at each level.

A cluster's typical rows are chosen to show its traits, to cover its bulk, and to differ from one another.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.descriptions.levels import Levels, make_indicator
from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.naming import choose_name_traits
from bigfkc.descriptions.picking import N_EXAMPLES, Picks
from bigfkc.descriptions.subjects import MAX_SHOWN_FEATURES
from bigfkc.descriptions.traits import (
    find_absence_traits,
    find_number_traits,
    find_term_traits,
    keep_strongest,
)
from bigfkc.descriptions.wording import MISSING, Trait, is_unspaced, to_category
from bigfkc.values import Array

if TYPE_CHECKING:
    from bigfkc.descriptions.columns import Column

_Example = dict[str, Any]  # a row's number, and its values by column

_NAME_WEIGHT = 4  # of a trait in the cluster's name, against its other traits
_FIRST_SHARE, _LAST_SHARE = 0.25, 0.5  # of the candidates that the first and the last row are chosen from
_MIN_JOINT_SHARE = 0.25  # of a cluster's rows, which must have all the traits in its name
_MIN_FIRMNESS_QUANTILE = 0.25
_MAX_COMPARED_CHARACTERS = 400
_SHINGLE_CHARACTERS = 3
_SEPARATORS = re.compile(r"[\s!-&(-/:-@\[-`{-~\u2000-\u206f\u3000-\u303f]+")


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows that stand for the data. Small clusters have more than their share of rows, which weigh less."""

    rows: Array
    clusters: Array  # in the finest partition, unless the sample is one level's own
    weights: Array


@dataclass(frozen=True, eq=False)
class Evidence:
    """The counts, picked rows and values from which every one of the levels can be described."""

    levels: Levels
    picks: Picks
    sample: Sample
    arrays: list[Measures]  # without categories
    columns: list["Column"] = field(default_factory=list)
    has_input: bool = True  # False if the sample is of the model's points, which have no row numbers
    # A level may have a sample of its own, by its own clusters, so that a page agrees with `describe`.
    own_samples: dict[int, Sample] = field(default_factory=dict)

    def count_rows(self, level: int) -> Array:
        """Return the size of each cluster at this level."""
        parents = self.levels.find_parents(level)
        return make_indicator(parents, self.levels.count_clusters(level)) @ self.picks.sizes

    def find_traits(self, level: int) -> list[list[Trait]]:
        """Return each cluster's strongest traits."""
        k = self.levels.count_clusters(level)
        parents = self.levels.find_parents(level)
        sample = self.own_samples.get(level) or replace(self.sample, clusters=parents[self.sample.clusters])
        rows, labels, weights = sample.rows, sample.clusters, sample.weights
        traits: list[list[Trait]] = [[] for _ in range(k)]
        for measures in self._all_measures:
            for find in (find_number_traits, find_absence_traits):
                for cluster, more in enumerate(find(measures, rows, labels, weights, k)):
                    traits[cluster] += more
        # Without the input, terms were counted only in the sample.
        sizes = self.count_rows(level) if self.has_input else np.bincount(labels, minlength=k)
        for column in self.columns:
            if column.kind == "text" and column.counts:
                kind, terms = column.counts.choose_counts()
                counts = (make_indicator(parents, k) @ terms.counts).sorted_indices()
                for cluster, more in enumerate(find_term_traits(column.name, kind, terms, counts, sizes)):
                    traits[cluster] = keep_strongest(traits[cluster] + more)
        return list(map(keep_strongest, traits))

    def choose_examples(
        self, level: int, cluster: int, traits: list[Trait], candidates: "Candidates"
    ) -> dict[str, list[_Example]]:
        """Return a cluster's typical, borderline and outlying rows, with their values."""
        borderline = self.picks.kept[level, "borderline"].get_rows(cluster)
        outlying = self.picks.kept[level, "outlying"].get_rows(cluster)
        taken = np.concatenate([borderline, outlying])
        typical = candidates.choose_typical(traits if self.has_input else [], N_EXAMPLES, taken)
        by_kind = {"typical": typical, "borderline": borderline, "outlying": outlying}
        return {kind: self._make_examples(rows, traits) for kind, rows in by_kind.items()}

    @cached_property
    def _all_measures(self) -> list[Measures]:
        numeric = [column.make_measures() for column in self.columns if column.kind in ("number", "time")]
        return [measures for measures in (*self.arrays, *numeric) if measures.names]

    def gather_candidates(self, level: int, cluster: int) -> "Candidates":
        rows, firmness = self.picks.get_candidates(level, cluster)
        if not self.has_input:
            return Candidates(rows, firmness, [], {}, {})
        cells: dict[str, dict[str, list[Any]]] = {"category": {}, "word": {}}
        for column in self.columns:
            if column.kind == "text" and column.counts:
                kind, _ = column.counts.choose_counts()
                cells[kind][column.name] = column.take_cells(rows)
        return Candidates(rows, firmness, self._all_measures, cells["category"], cells["word"])

    def _make_examples(self, rows: Array, traits: list[Trait]) -> list[_Example]:
        examples = [{"row": row} for row in rows.tolist()]
        if not self.has_input:
            return examples
        cells = {column.name: column.take_cells(rows) for column in self.columns}
        for measures in self.arrays:
            names = measures.names
            if not measures.kinds and len(names) > MAX_SHOWN_FEATURES:
                names = [trait["column"] for trait in traits if trait["column"] in measures.column_index]
            cells |= measures.take_cells(rows, names)
        for name, values in cells.items():
            for example, value in zip(examples, values, strict=True):
                example["input_row" if name == "row" else name] = value
        return examples


@dataclass(frozen=True, eq=False)
class Candidates:
    """Rows drawn from all over one cluster, which show what goes together in it, and which are typical."""

    rows: Array
    firmness: Array  # how firmly each row belongs to the cluster
    measures: Sequence[Measures]
    categories: Mapping[str, list[Any]]  # the rows' cells, by column
    texts: Mapping[str, list[Any]]

    def go_together(self, traits: list[Trait]) -> bool:
        """Tell whether many rows have all these traits. Without the rows' values, they are taken to."""
        has_values = len(self.rows) and (self.measures or self.categories or self.texts)
        if not has_values or len({trait["column"] for trait in traits}) < 2:
            return True
        return bool(np.all(self._flag_by_column(traits), axis=0).mean() >= _MIN_JOINT_SHARE)

    def choose_typical(self, traits: list[Trait], count: int, taken: Array) -> Array:
        """Choose rows in turn, as in k-medoids: each brings the candidates closest to their nearest example.

        Each is chosen among the rows that best show the traits. `taken` rows are examples of another kind.
        """
        n_rows = len(self.rows)
        if not n_rows:
            return self.rows
        distances = np.zeros((n_rows, n_rows))
        for part in self._compute_distances(traits):
            distances += part / (part.mean() or 1)

        in_name = choose_name_traits(traits, self.go_together)
        has_trait = [self._has_trait(trait) for trait in traits]
        has_named = [has_trait[traits.index(trait)] for trait in in_name]
        fits_name = self._flag_by_column(in_name)
        weights = np.array([t["score"] * (_NAME_WEIGHT if t in in_name else 1) for t in traits], float)
        discounted = [mask * self._discount_length(t) for t, mask in zip(traits, has_trait, strict=True)]
        matches = np.reshape(discounted, (-1, n_rows))  # (n_traits, n_rows)
        is_firm = self.firmness >= np.quantile(self.firmness, _MIN_FIRMNESS_QUANTILE, method="lower")
        is_free = ~np.isin(self.rows, taken)

        chosen: list[int] = []
        nearest = np.full(n_rows, np.inf)  # the distance to the nearest chosen row
        for share in np.linspace(_FIRST_SHARE, _LAST_SHARE, min(count, n_rows)):
            is_distinct = nearest > 0
            preferences = [*fits_name, is_distinct, is_free, is_firm]
            if not chosen:
                preferences += has_named[:2]
            allowed = ~np.isin(np.arange(n_rows), chosen)
            for preferred in preferences:
                if (allowed & preferred).any():
                    allowed &= preferred
            scores = (weights[:, None] * matches).sum(axis=0)
            allowed &= scores >= np.quantile(scores[allowed], 1 - share, method="lower")
            costs = np.minimum(nearest, distances).sum(axis=1).round(6)
            best = int(np.where(allowed, costs, np.inf).argmin())
            chosen.append(best)
            nearest = np.minimum(nearest, distances[best])
            weights[matches[:, best] > 0] /= 2  # The next row should show other traits.
        return self.rows[chosen]

    def _flag_by_column(self, traits: list[Trait]) -> list[Array]:
        """For each column, flag the rows that have any of its traits.

        A row cannot have two categories of one column, and need not hold every word of a topic.
        """
        flags: dict[str, Array] = {}
        for trait in traits:
            flags[trait["column"]] = self._has_trait(trait) | flags.get(trait["column"], False)
        return list(flags.values())

    @cached_property
    def _normalised_texts(self) -> dict[str, list[str]]:
        return {column: list(map(_normalise_text, cells)) for column, cells in self.texts.items()}

    def _discount_length(self, trait: Trait) -> Array | float:
        """Return a factor for each row, since a long text holds more words without being more typical."""
        if trait["kind"] != "word":
            return 1.0
        lengths = np.array([len(text) for text in self._normalised_texts[trait["column"]]])
        return np.minimum(1, np.median(lengths) / lengths)

    def _compute_distances(self, traits: list[Trait]) -> Iterator[Array]:
        """Yield the distances (n_rows, n_rows) between the candidates, for each array and each column."""
        for measures in self.measures:
            if measures.is_dense:
                values = measures.take_rows(self.rows)
            else:
                columns = (measures.column_index.get(trait["column"]) for trait in traits)
                values = measures.take_dense(self.rows, [column for column in columns if column is not None])
            ranks = _rank_columns(values)
            sq_norms = (ranks**2).sum(axis=1)
            yield np.sqrt(sq_norms[:, None] + sq_norms - 2 * ranks @ ranks.T)
        for cells in self.categories.values():
            _, codes = np.unique([to_category(cell) for cell in cells], return_inverse=True)
            yield (codes[:, None] != codes).astype(float)
        for texts in self._normalised_texts.values():
            yield _compute_text_distances(texts)

    def _has_trait(self, trait: Trait) -> Array:
        column, value = trait["column"], trait["value"]
        if trait["kind"] == "word":
            term = value if is_unspaced(value) else f" {value} "
            return np.array([term in text for text in self._normalised_texts[column]])
        if column in self.categories:
            return np.array([to_category(cell) == value for cell in self.categories[column]])
        measures = next((each for each in self.measures if column in each.column_index), None)
        if measures is None:
            return np.ones(len(self.rows), bool)
        x = measures.take_dense(self.rows, [measures.column_index[column]])[:, 0]
        if value is not None:
            return np.isnan(x) if value == MISSING else x == float(value)
        return _is_in_range(x, trait)


def _is_in_range(x: Array, trait: Trait) -> Array:
    """Return whether each value is as high, low, middling or extreme as the trait says."""
    dtype = "datetime64[s]" if trait["kind"] == "time" else float
    here, elsewhere = np.array([trait["quartiles"], trait["quartiles_elsewhere"]], dtype).astype(float)
    low, median, high = here
    other_low, other_median, other_high = elsewhere
    match trait["direction"]:
        case "high":
            return (x > other_median) & ((x >= median) | (x > other_high))
        case "low":
            return (x <= median) | (x < other_low)
        case "extreme":
            return (x < other_low) | (x > other_high)
    # On a circle the range may wrap around, as when it runs past midnight.
    return (x >= low) & (x <= high) if low <= high else (x >= low) | (x <= high)


def _rank_columns(values: Array) -> Array:
    """Rank the values in each column, so that no unit and no extreme value dominates. Ties share a rank."""
    order = np.argsort(values, axis=0)
    ordered = np.take_along_axis(values, order, axis=0)
    is_new_value = np.ones(values.shape, bool)
    is_new_value[1:] = (ordered[1:] != ordered[:-1]) & ~np.isnan(ordered[:-1])
    positions = np.arange(len(values))[:, None]
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, np.maximum.accumulate(positions * is_new_value, axis=0), axis=0)
    return ranks


def _compute_text_distances(texts: list[str]) -> Array:
    """Return Dice distances between the character shingles of the texts' starts. This suits any script."""
    ids: dict[str, int] = {}
    shingles_by_text = []
    for text in texts:
        starts = range(min(len(text), _MAX_COMPARED_CHARACTERS))
        shingles_by_text.append([ids.setdefault(text[i : i + _SHINGLE_CHARACTERS], len(ids)) for i in starts])
    incidence = np.zeros((len(texts), len(ids)), np.float32)
    for row, shingles in zip(incidence, shingles_by_text, strict=True):
        row[shingles] = 1
    shared = incidence @ incidence.T
    return 1 - 2 * shared / np.add.outer(shared.diagonal(), shared.diagonal())


def _normalise_text(cell: Any) -> str:
    """Return a text's words in lower case, with a space on either side of each."""
    text = unicodedata.normalize("NFC", str(cell or "")).lower().replace("’", "'")
    return f" {_SEPARATORS.sub(' ', text).strip()} "
