"""Finding the input that a result was made from, and making sure that its rows are still the same.

MERGED jobs.referred_fit: Where a prediction's model is. The prediction does not hold it, since a model holds fitted rows.
"""

import os
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from bigfkc.engine.editing import edited
from bigfkc.engine.fitted import Fitted
from bigfkc.errors import InputError, explained_faults
from bigfkc.options import EditOptions
from bigfkc.storage.inputs import open_source
from bigfkc.storage.places.base import unchanged
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.store import ResultStore
from bigfkc.storage.source import Conventions, Selection, Source


class Finished(Protocol):
    """What is read of a Result here and in `conversions`, both of which it imports."""

    @property
    def store(self) -> ResultStore: ...
    @property
    def header(self) -> dict[str, Any]: ...
    @property
    def path(self) -> str: ...
    @property
    def report(self) -> dict[str, Any]: ...
    @property
    def options(self) -> dict[str, Any]: ...
    @property
    def arrays(self) -> list[str]: ...
    def array(self, name: str) -> Any: ...


def origin_of(result: Finished) -> Location | None:
    """Where the input was, unless it was an object in memory."""
    name = result.header["input"]["name"]
    return locate(name) if "://" in name or os.path.isabs(name) else None  # noqa: PTH117


def selection_of(result: Finished, *, by_name: bool = False) -> Selection:
    """The options that chose the clustered features."""
    options = result.options
    weights = options["weights"] if isinstance(options["weights"], str) else None
    # Which columns are the default has changed since the first results, so the report's names say more.
    named = options["columns"] or (by_name and result.report["feature_names"]) or None
    columns, kinds = named and tuple(named), result.report.get("feature_kinds", {})
    if columns and len(columns) == len(names := result.report["feature_names"] or ()):
        kinds = {new: kinds[old] for new, old in zip(columns, names, strict=True) if old in kinds}
    roles: dict[str, Any] = {name: options.get(name) for name in ("label_column", "batch", "text")}
    chosen = {name: options[name] for name in ("all_columns", "exclude") if options.get(name) and not columns}
    chosen |= {"nodata": options.get("nodata"), "conventions": Conventions.of(result.header)}
    return Selection(
        options["array"], columns, options["feature_dim"], weights, **chosen, kinds=kinds, **roles
    )


def clustered_input(result: Finished, given: Any, wanted_by: str) -> tuple[Any, Source]:
    """The input, as a Location or an object in memory, and its clustered features.

    The user vouches for the order of the rows of an input that is `given`.
    """
    data = locate(given) if isinstance(given, str | os.PathLike) else given
    if data is None and (data := origin_of(result)) is None:
        raise InputError(
            f"{result.path} was made from data in memory, and {wanted_by} needs to read it again. "
            "Give it with --input, or in Python with input=."
        )
    try:
        source = open_source(data, selection_of(result))
        names = result.report["feature_names"]
        if source.layout.kinds and names and list(source.layout.feature_names or ()) != names:
            source = open_source(data, selection_of(result, by_name=True))
    except InputError as fault:
        remedy = f" The input is read again for {wanted_by}; if it has moved, give --input."
        raise InputError(f"{fault}{remedy * (given is None)}") from None
    layout = source.layout
    if layout.grid != (grid := result.array("labels").shape):
        raise InputError(
            f"{layout.name} has rows of the shape {layout.grid}, but the result has {grid}. "
            "Give the input that was clustered, or cluster this one."
        )
    if given is None and not unchanged(
        result.header["input"]["fingerprint"]["objects"], layout.fingerprint["objects"]
    ):
        raise InputError(
            f"{data} has changed since it was clustered, so its values may belong to other rows. Cluster it "
            "again, or if its rows are the same and in the same order, name it with --input."
        )
    return data, source


OUTLINE = "outline"  # what a prediction stores instead: the model's digest and its tree


@dataclass(frozen=True)
class ReferredFit:
    path: str
    digest: str
    edits: tuple[dict[str, Any], ...] = ()  # of the prediction, a round at a time

    @classmethod
    def behind(cls, store: ResultStore, header: dict[str, Any]) -> Self:
        """The fit that this result refers to, or else the result itself."""
        return cls(**header["fit"]) if "fit" in header else cls(str(store.location), header["model"])

    def edited(self, edits: dict[str, Any]) -> Self:
        return replace(self, edits=(*self.edits, edits))

    def model(self, prediction: str) -> Fitted:
        store, said = ResultStore(locate(self.path)), f"{prediction} is a prediction, and its fit {self.path}"
        with explained_faults():
            if (header := store.header()) is None:
                raise InputError(
                    f"{said} has gone. Put it back, or if it has moved, start from the fit itself."
                )
            fitted = store.load("model") if header.get("model") == self.digest else None
        if fitted is None:
            raise InputError(f"{said} has changed since, or is damaged. Restore it, or predict again.")
        for edits in self.edits:
            fitted = edited(fitted, EditOptions.parse(edits))
        return fitted
