"""From the names in `--using` to the columns and the arrays of the input that they mean."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.wording import features_name, numbered
from bigfkc.engine.preparation.normalise import scaled_counts
from bigfkc.errors import InputError, unknown_name
from bigfkc.jobs.origin import selection_of
from bigfkc.jobs.result import Result
from bigfkc.storage.conventions import Conventions
from bigfkc.storage.formats.columns import positions
from bigfkc.storage.inputs import open_source
from bigfkc.storage.source import Selection, Source
from bigfkc.values import Array

if TYPE_CHECKING:
    from bigfkc.storage.columns import NamedColumns


@dataclass(frozen=True, eq=False)
class NamedArray:
    source: Source
    name: str = "feature"
    genes: bool = False
    counts: bool = False
    picks: list[int] | None = None  # of the genes, whose rows are still read whole for their sums

    @property
    def names(self) -> tuple[str, ...]:
        layout = self.source.layout
        return layout.feature_names or numbered(self.name, layout.n_features)

    @property
    def row_values(self) -> int:
        """The numbers that a row holds, less the zeros that a sparse one leaves out."""
        layout = self.source.layout
        return 1 + round(layout.n_features * (1 if layout.sparse_density is None else layout.sparse_density))

    def measures(self, rows: Array, values: Any) -> Measures:
        layout = self.source.layout
        return Measures(
            self.names, rows, values, self.genes or layout.sparse_density is not None, layout.kinds
        )

    def described(self, measures: Measures) -> Measures:
        """Counts are normalised, or a cluster of deeply sequenced cells would have every gene as a marker."""
        if not (self.counts or self.source.layout.holds_counts):
            return measures.without_categories()
        values, picks = scaled_counts(measures.values).log1p(), self.picks or slice(None)
        names = np.array(measures.names, object)[picks].tolist()
        return replace(measures, names=names, values=values[:, picks], abundances=True)


@dataclass(frozen=True, eq=False)
class Subjects:
    """What the clusters are described by."""

    arrays: list[NamedArray] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    offered: "NamedColumns | None" = None
    conventions: Conventions = field(default_factory=Conventions)  # under which the features were read


def clustered_array(result: Result, data: Any, source: Source) -> NamedArray:
    cells = hasattr(data, "obs_names") or source.layout.name.endswith(".h5ad")
    counts = any(
        (choice["name"], choice["value"]) == ("scale", "counts") for choice in result.report["choices"]
    )
    genes = _holds_genes(result.options["array"] or "X" * cells)
    return NamedArray(
        source, features_name(result.options), genes, counts or result.options.get("scale") == "counts"
    )


def named_array(data: Any, name: str, like: Source) -> NamedArray | None:
    """The array of this name, if the input has one with the rows of `like`."""
    with suppress(InputError):
        source = open_source(data, Selection(array=name))
        if source.layout.grid == like.layout.grid:
            return NamedArray(source, name, _holds_genes(name))
    return None


def subjects_of(result: Result, data: Any, clustered: NamedArray, using: list[str]) -> Subjects:
    """A name is looked for among the columns, then the arrays, then the clustered features and the genes."""
    like = clustered.source
    kinds = zip(clustered.names, like.layout.kinds or (), strict=False)
    categories = [name for name, kind in kinds if kind == "category"]
    if not using and not categories:
        return Subjects([clustered])
    from bigfkc.storage.columns import named_columns

    levels = [*categories, *filter(None, [result.options.get("batch")])]
    offered = named_columns(data, like.layout.grid, result.labels.metadata.dimension_names, levels)
    offered = replace(offered, categorical=offered.categorical | set(levels))
    if not using:
        numbers = [clustered] * (len(categories) < len(clustered.names))
        return Subjects(numbers, [name for name in categories if name in offered.names], offered)
    arrays, columns, features = [], [], []
    for name in using:
        column = _match(name, offered.names)
        if column in offered.vectors:
            arrays.append(NamedArray(open_source(data, Selection(columns=(column,))), column))
        elif column is not None:
            columns.append(column)
        elif array := named_array(data, name, like) or named_array(data, f"obsm/{name}", like):
            arrays.append(array)
        else:
            features.append(name)
    if features:
        arrays.append(_features(result, data, features, offered.names))
    return Subjects(arrays, list(dict.fromkeys(columns)), offered, like.layout.conventions)


def _features(result: Result, data: Any, names: list[str], columns: list[str]) -> NamedArray:
    """Some bands or genes, whether or not they were clustered."""
    known: list[str] = []
    own = replace(selection_of(result), columns=None, weights=None, all_columns=False, exclude=(), text=None)
    for selection in (own, Selection(array="X")):
        with suppress(InputError):
            if (whole := open_source(data, selection)).layout.holds_counts:
                return NamedArray(whole, picks=positions(names, whole.layout.feature_names or ()))
        with suppress(InputError):
            return NamedArray(open_source(data, replace(selection, columns=tuple(names))))
        with suppress(InputError):
            known += open_source(data, selection).layout.feature_names or ()
    absent = next((name for name in names if _match(name, known) is None), names[0])
    raise unknown_name("column or array", absent, [*columns, *known])


def _match(name: str, known: list[str]) -> str | None:
    with suppress(InputError):
        return known[positions([name], known)[0]]
    return None


def _holds_genes(array: str) -> bool:
    return array in ("X", "raw/X") or array.startswith("layers/")
