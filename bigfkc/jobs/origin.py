"""Finding what a result was made from: its input and, for a prediction, the fit that holds its model."""

import os
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from bigfkc.engine.editing import build_edited_fit
from bigfkc.engine.fitted import Fitted
from bigfkc.errors import InputError, translate_os_errors
from bigfkc.options import EditOptions
from bigfkc.storage.inputs import open_source
from bigfkc.storage.places.base import is_unchanged
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.store import ResultStore
from bigfkc.storage.source import Conventions, Selection, Source

OUTLINE = "outline"  # what a prediction stores in place of a model: the model's digest and its tree


class ResultLike(Protocol):
    """The part of `Result` that is read here. That class imports this module, so it cannot be named."""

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


def input_location(result: ResultLike) -> Location | None:
    """Return where the input was, or None if it was an object in memory."""
    name = result.header["input"]["name"]
    return locate(name) if "://" in name or os.path.isabs(name) else None  # noqa: PTH117


def stored_selection(result: ResultLike, *, by_name: bool = False) -> Selection:
    """Return the selection that chose the clustered features, with `by_name` by their stored names."""
    options = result.options
    feature_names = result.report["feature_names"] or ()
    columns = tuple(options["columns"] or (feature_names if by_name else ())) or None
    kinds = result.report.get("feature_kinds", {})
    if columns and len(columns) == len(feature_names):  # a prediction's columns may have been renamed
        kinds = {new: kinds[old] for new, old in zip(columns, feature_names, strict=True) if old in kinds}
    keywords: dict[str, Any] = {
        name: options.get(name) for name in ("label_column", "batch", "text", "nodata")
    }
    if not columns:
        keywords |= {name: options[name] for name in ("all_columns", "exclude") if options.get(name)}
    weights = options["weights"] if isinstance(options["weights"], str) else None
    conventions = Conventions.from_header(result.header)
    return Selection(
        options["array"],
        columns,
        options["feature_dim"],
        weights,
        kinds=kinds,
        conventions=conventions,
        **keywords,
    )


def reopen_input(result: ResultLike, given: Any, wanted_by: str) -> tuple[Any, Source]:
    """Open a result's input again, and check that its rows are still the same.

    Returns the input, as a Location or an object in memory, and the source of its clustered features. The
    user vouches for the order of the rows of an input that is `given`.
    """
    data = locate(given) if isinstance(given, str | os.PathLike) else given
    if data is None:
        data = input_location(result)
    if data is None:
        raise InputError(
            f"{result.path} was made from data in memory, and {wanted_by} needs to read it again. "
            "Give it with --input, or in Python with input=."
        )
    try:
        source = open_source(data, stored_selection(result))
        names = result.report["feature_names"]
        # Which columns are the default has changed since the first results, so the report's names say more.
        if source.layout.kinds and names and list(source.layout.feature_names or ()) != names:
            source = open_source(data, stored_selection(result, by_name=True))
    except InputError as error:
        remedy = f" The input is read again for {wanted_by}; if it has moved, give --input."
        raise InputError(f"{error}{remedy}" if given is None else str(error)) from None
    layout = source.layout
    grid = result.array("labels").shape
    if layout.grid != grid:
        raise InputError(
            f"{layout.name} has rows of the shape {layout.grid}, but the result has {grid}. "
            "Give the input that was clustered, or cluster this one."
        )
    if given is not None:
        return data, source
    if not is_unchanged(result.header["input"]["fingerprint"]["objects"], layout.fingerprint["objects"]):
        raise InputError(
            f"{data} has changed since it was clustered, so its values may belong to other rows. Cluster it "
            "again, or if its rows are the same and in the same order, name it with --input."
        )
    return data, source


@dataclass(frozen=True)
class FitReference:
    """Where a prediction's model is. The prediction does not hold it, since a model holds fitted rows."""

    path: str
    digest: str
    edits: tuple[dict[str, Any], ...] = ()  # those made to the prediction, one `edit` command at a time

    @classmethod
    def from_header(cls, store: ResultStore, header: dict[str, Any]) -> Self:
        """Return the fit that this result refers to, or else the result itself."""
        return cls(**header["fit"]) if "fit" in header else cls(str(store.location), header["model"])

    def add_edits(self, edits: dict[str, Any]) -> Self:
        return replace(self, edits=(*self.edits, edits))

    def load_model(self, prediction: str) -> Fitted:
        """Load the fit's model, and apply the edits. `prediction` is the path that errors name."""
        store = ResultStore(locate(self.path))
        subject = f"{prediction} is a prediction, and its fit {self.path}"
        with translate_os_errors():
            header = store.read_header()
            if header is None:
                raise InputError(
                    f"{subject} has gone. Put it back, or if it has moved, start from the fit itself."
                )
            fitted = store.load("model") if header.get("model") == self.digest else None
        if fitted is None:
            raise InputError(f"{subject} has changed since, or is damaged. Restore it, or predict again.")
        for edits in self.edits:
            fitted = build_edited_fit(fitted, EditOptions.parse(edits))
        return fitted
