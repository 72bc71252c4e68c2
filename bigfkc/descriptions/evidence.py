"""All that the passes gather, and the descriptions that follow from it at any of its levels."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.descriptions.levels import Levels, indicator
from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.picking import EXAMPLES, Picks
from bigfkc.descriptions.traits import absence_traits, number_traits, strongest, term_traits
from bigfkc.descriptions.typical import Candidates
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
