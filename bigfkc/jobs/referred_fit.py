"""Where a prediction's model is. The prediction does not hold it, since a model holds fitted rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

from bigfkc.engine.editing import edited
from bigfkc.engine.fitted import Fitted
from bigfkc.errors import InputError
from bigfkc.jobs.faults import explained_faults
from bigfkc.options import EditOptions
from bigfkc.storage.places.location import locate
from bigfkc.storage.results.store import ResultStore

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
