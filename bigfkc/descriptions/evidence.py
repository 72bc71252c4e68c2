"""All that the passes gather, and the descriptions that follow from it at any of its levels."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.descriptions.levels import Levels, indicator
from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.naming import names_of
from bigfkc.descriptions.picking import KINDS, Picks
from bigfkc.descriptions.traits import absence_traits, number_traits, strongest, term_traits
from bigfkc.descriptions.wording import Trait
from bigfkc.values import Array

if TYPE_CHECKING:
    from bigfkc.descriptions.columns import Column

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
    arrays: list[Measures]
    columns: list["Column"] = field(default_factory=list)
    of_input: bool = True  # False if the sample is the model's own, whose rows have no numbers

    def sizes(self, level: int) -> Array:
        return indicator(self.levels.parents(level), level) @ self.picks.sizes

    def clusters(self, level: int) -> list[dict[str, Any]]:
        sizes, described = self.sizes(level), []
        found = self._traits(level, sizes)
        names = names_of({cluster: traits for cluster, traits in enumerate(found) if sizes[cluster]})
        for cluster, traits in enumerate(found):
            name = names.get(cluster, "no rows")
            entry = {"cluster": cluster, "name": name, "size": int(sizes[cluster])}
            entry |= {"share": float(sizes[cluster] / max(1, sizes.sum())), "traits": traits}
            rows = {kind: self.picks.examples[level, kind].rows_of(cluster) for kind in KINDS}
            described.append(entry | {kind: self._examples(rows[kind], traits) for kind in KINDS})
        return described

    def _traits(self, level: int, sizes: Array) -> list[list[Trait]]:
        parents, sample = self.levels.parents(level), self.sample
        numbers = [*self.arrays, *(c.measures() for c in self.columns if c.kind in ("number", "time"))]
        found = [
            traits_of(measures, sample.rows, parents[sample.clusters], sample.weights, level)
            for measures in numbers
            for traits_of in (number_traits, absence_traits)
        ]
        if not self.of_input:  # then only the sample was counted
            sizes = np.bincount(parents[sample.clusters], minlength=level)
        for column in self.columns:
            if column.kind == "text" and column.counts:
                kind, terms = column.counts.chosen()
                counts = (indicator(parents, level) @ terms.counts).sorted_indices()
                found.append(term_traits(column.name, kind, terms, counts, sizes))
        return [strongest([trait for part in found for trait in part[cluster]]) for cluster in range(level)]

    def _examples(self, rows: Array, traits: list[Trait]) -> list[dict[str, Any]]:
        if not self.of_input:
            return [{"row": row} for row in rows.tolist()]
        cells = {column.name: [column.shown[row] for row in rows.tolist()] for column in self.columns}
        for measures in self.arrays:
            places, narrow = measures.places, measures.kinds or len(measures.names) <= _WIDEST_SHOWN
            names = places if narrow else [trait["column"] for trait in traits if trait["column"] in places]
            cells |= {name: measures.cells(rows, name) for name in names}
        return [
            {"row": row} | {"input_row" if name == "row" else name: own[i] for name, own in cells.items()}
            for i, row in enumerate(rows.tolist())
        ]
