"""All that the passes gather, and the descriptions that follow from it at any of its levels.

MERGED descriptions.typical: Choosing a cluster's typical rows: they show its traits, cover its bulk, and differ from one another.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.descriptions.levels import Levels, indicator
from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.naming import named_traits
from bigfkc.descriptions.picking import EXAMPLES, Picks
from bigfkc.descriptions.traits import absence_traits, number_traits, strongest, term_traits
from bigfkc.descriptions.wording import MISSING, Trait, is_unspaced, level_of
from bigfkc.values import Array

if TYPE_CHECKING:
    from bigfkc.descriptions.columns import Column

_NAME_WEIGHT = 4  # of a trait in the cluster's name, against its other traits
_FIRST_SHARE, _LAST_SHARE = 0.25, 0.5  # of the candidates that the first and the last row are chosen from
_LOOSEST_SHARE = 0.25
_COMPARED_CHARACTERS, _SHINGLE = 400, 3
_GAPS = re.compile(r"[\s!-&(-/:-@\[-`{-~\u2000-\u206f\u3000-\u303f]+")


@dataclass(frozen=True, eq=False)
class Candidates:
    """Rows drawn from all over one cluster, with what is known of them."""

    rows: Array
    firmness: Array  # how firmly each belongs
    numbers: Sequence[Measures]
    levels: Mapping[str, list[Any]]  # the cells of each category
    texts: Mapping[str, list[Any]]

    def typical(self, traits: list[Trait], count: int, spared: Array) -> Array:
        """Each row in turn brings the candidates closest to their nearest example, as in k-medoids.

        It is chosen among those that best show the traits. `spared` rows are examples of another kind.
        """
        if not len(self.rows):
            return self.rows
        distances = np.zeros((len(self.rows), len(self.rows)))
        for part in self._distances(traits):
            distances += part / (part.mean() or 1)
        named, has = named_traits(traits), [self._has(trait) for trait in traits]
        has_named = [has[traits.index(trait)] for trait in named]
        # A row cannot have two levels of one column, and need not hold every word of a name.
        by_column = [
            np.any([own for trait, own in zip(named, has_named, strict=True) if trait["column"] == column], 0)
            for column in dict.fromkeys(trait["column"] for trait in named)
        ]
        weights = np.array([t["score"] * (_NAME_WEIGHT if t in named else 1) for t in traits], float)
        shown = np.reshape(
            [own * self._brevity(t) for t, own in zip(traits, has, strict=True)], (-1, len(self.rows))
        )
        firm = self.firmness >= np.quantile(self.firmness, _LOOSEST_SHARE, method="lower")
        nearest, chosen = np.full(len(self.rows), np.inf), list[int]()
        for share in np.linspace(_FIRST_SHARE, _LAST_SHARE, min(count, len(self.rows))):
            allowed = ~np.isin(np.arange(len(self.rows)), chosen)
            is_no_copy, is_free = nearest > 0, ~np.isin(self.rows, spared)
            for wish in (*by_column, is_no_copy, is_free, firm, *([] if chosen else has_named[:2])):
                allowed = allowed & wish if (allowed & wish).any() else allowed
            shows = (weights[:, None] * shown).sum(axis=0)
            allowed &= shows >= np.quantile(shows[allowed], 1 - share, method="lower")
            costs = np.minimum(nearest, distances).sum(axis=1).round(6)
            chosen.append(int(np.where(allowed, costs, np.inf).argmin()))
            nearest = np.minimum(nearest, distances[chosen[-1]])
            weights[shown[:, chosen[-1]] > 0] /= 2  # so that the next row shows other traits
        return self.rows[chosen]

    @cached_property
    def _plain_texts(self) -> dict[str, list[str]]:
        return {column: list(map(_plain, cells)) for column, cells in self.texts.items()}

    def _brevity(self, trait: Trait) -> Array | float:
        """A long text holds more of the words without being more typical."""
        if trait["kind"] != "word":
            return 1.0
        lengths = np.array([len(text) for text in self._plain_texts[trait["column"]]])
        return np.minimum(1, np.median(lengths) / lengths)

    def _distances(self, traits: list[Trait]) -> Iterator[Array]:
        """Between the candidates, for each array and each column of text."""
        for measures in self.numbers:
            if measures.is_dense:
                values = measures.at(self.rows)
            else:
                places = (measures.places.get(trait["column"]) for trait in traits)
                values = measures.dense(self.rows, [place for place in places if place is not None])
            ranks = _ranks(values)
            squares = (ranks**2).sum(axis=1)
            yield np.sqrt(squares[:, None] + squares - 2 * ranks @ ranks.T)
        for cells in self.levels.values():
            codes = np.unique([level_of(cell) for cell in cells], return_inverse=True)[1]
            yield (codes[:, None] != codes).astype(float)
        for texts in self._plain_texts.values():
            yield _text_distances(texts)

    def _has(self, trait: Trait) -> Array:
        column, value = trait["column"], trait["value"]
        if trait["kind"] == "word":
            sought = value if is_unspaced(value) else f" {value} "
            return np.array([sought in text for text in self._plain_texts[column]])
        if column in self.levels:
            return np.array([level_of(cell) == value for cell in self.levels[column]])
        holder = next((measures for measures in self.numbers if column in measures.places), None)
        if holder is None:
            return np.ones(len(self.rows), bool)
        x = holder.dense(self.rows, [holder.places[column]])[:, 0]
        if value is not None:
            return np.isnan(x) if value == MISSING else x == float(value)
        return _in_range(x, trait)


def _in_range(x: Array, trait: Trait) -> Array:
    """Whether each value is as high, low, middling or extreme as the trait says."""
    quartiles = [trait["quartiles"], trait["quartiles_elsewhere"]]
    ends = np.array(quartiles, "datetime64[s]" if trait["kind"] == "time" else float).astype(float)
    (low, middle, high), (other_low, other_middle, other_high) = ends
    match trait["direction"]:
        case "high":
            return (x > other_middle) & ((x >= middle) | (x > other_high))
        case "low":
            return (x <= middle) | (x < other_low)
        case "extreme":
            return (x < other_low) | (x > other_high)
    # On a circle the range may run past midnight.
    return (x >= low) & (x <= high) if low <= high else (x >= low) | (x <= high)


def _ranks(values: Array) -> Array:
    """Each column's values by their order, so that no unit and no wild value rules. Ties share a rank."""
    order = np.argsort(values, axis=0)
    ordered, places = np.take_along_axis(values, order, axis=0), np.arange(len(values))[:, None]
    steps = np.ones(values.shape, bool)
    steps[1:] = (ordered[1:] != ordered[:-1]) & ~np.isnan(ordered[:-1])
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, np.maximum.accumulate(places * steps, axis=0), axis=0)
    return ranks


def _text_distances(texts: list[str]) -> Array:
    """Dice's, between the runs of a few characters that the texts start with. It serves any script."""
    numbers: dict[str, int] = {}
    runs = [
        [
            numbers.setdefault(text[i : i + _SHINGLE], len(numbers))
            for i in range(len(text[:_COMPARED_CHARACTERS]))
        ]
        for text in texts
    ]
    holds = np.zeros((len(texts), len(numbers)), np.float32)
    for row, own in zip(holds, runs, strict=True):
        row[own] = 1
    shared = holds @ holds.T
    return 1 - 2 * shared / np.add.outer(shared.diagonal(), shared.diagonal())


def _plain(cell: Any) -> str:
    """A text's words in lower case, with a space on either side of each."""
    text = unicodedata.normalize("NFC", str(cell or "")).lower().replace("’", "'")
    return f" {_GAPS.sub(' ', text).strip()} "


_WIDEST_SHOWN = 20  # of a wider array, an example holds only the columns of its cluster's traits


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows that stand for the data. Small clusters have more than their share, and weigh less."""

    rows: Array
    clusters: Array  # of the finest partition
    weights: Array


@dataclass(frozen=True, eq=False)
class Evidence:
    levels: Levels
    picks: Picks
    sample: Sample
    arrays: list[Measures]  # without categories
    columns: list["Column"] = field(default_factory=list)
    of_input: bool = True  # False if the sample is the model's own, whose rows have no numbers

    def sizes(self, level: int) -> Array:
        return indicator(self.levels.parents(level), self.levels.width(level)) @ self.picks.sizes

    def traits(self, level: int) -> list[list[Trait]]:
        parents, sample, k = self.levels.parents(level), self.sample, self.levels.width(level)
        found = [
            traits_of(measures, sample.rows, parents[sample.clusters], sample.weights, k)
            for measures in self._numbers
            for traits_of in (number_traits, absence_traits)
        ]
        # Without the input, only the sample was counted.
        sizes = self.sizes(level) if self.of_input else np.bincount(parents[sample.clusters], minlength=k)
        best: list[list[Trait]] = [[t for part in found for t in part[cluster]] for cluster in range(k)]
        for column in self.columns:
            if column.kind == "text" and column.counts:
                kind, terms = column.counts.chosen()
                counts = (indicator(parents, k) @ terms.counts).sorted_indices()
                more = term_traits(column.name, kind, terms, counts, sizes)
                best = [strongest(own + others) for own, others in zip(best, more, strict=True)]
        return list(map(strongest, best))

    def examples(self, level: int, cluster: int, traits: list[Trait]) -> dict[str, list[dict[str, Any]]]:
        rows = {kind: self.picks.kept[level, kind].rows_of(cluster) for kind in ("borderline", "outlying")}
        spared = np.concatenate(list(rows.values()))
        typical = self._candidates(level, cluster).typical(traits if self.of_input else [], EXAMPLES, spared)
        return {kind: self._cells(own, traits) for kind, own in ({"typical": typical} | rows).items()}

    @cached_property
    def _numbers(self) -> list[Measures]:
        named = (column.measures() for column in self.columns if column.kind in ("number", "time"))
        return [measures for measures in (*self.arrays, *named) if measures.names]

    def _candidates(self, level: int, cluster: int) -> Candidates:
        rows, firmness = self.picks.candidates(level, cluster)
        if not self.of_input:
            return Candidates(rows, firmness, [], {}, {})
        cells: dict[str, dict[str, list[Any]]] = {"category": {}, "word": {}}
        for column in self.columns:
            if column.kind == "text" and column.counts:
                cells[column.counts.chosen()[0]][column.name] = column.cells(rows)
        return Candidates(rows, firmness, self._numbers, cells["category"], cells["word"])

    def _cells(self, rows: Array, traits: list[Trait]) -> list[dict[str, Any]]:
        if not self.of_input:
            return [{"row": row} for row in rows.tolist()]
        cells = {column.name: column.cells(rows) for column in self.columns}
        for measures in self.arrays:
            narrow = measures.kinds or len(measures.names) <= _WIDEST_SHOWN
            of_traits = [trait["column"] for trait in traits if trait["column"] in measures.places]
            cells |= measures.cells(rows, measures.names if narrow else of_traits)
        return [
            {"row": row} | {"input_row" if name == "row" else name: own[i] for name, own in cells.items()}
            for i, row in enumerate(rows.tolist())
        ]
