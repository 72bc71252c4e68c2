"""Answering rows in memory with a result's model, as `Result.predict` does."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bigfkc.engine.answers import answer_rows
from bigfkc.engine.label import LABELS, Labeller
from bigfkc.errors import translate_os_errors
from bigfkc.jobs.origin import inherit_options, open_as_fitted, recall_conventions
from bigfkc.jobs.result import Result
from bigfkc.options import LabelOptions
from bigfkc.storage.source import Conventions
from bigfkc.values import Array


@dataclass(frozen=True, eq=False)
class Predictor:
    """All that does not depend on the rows, which is worked out once. Threads may share it."""

    result: Result
    options: LabelOptions
    conventions: Conventions
    labeller: Labeller
    names: Array  # of each cluster, and last a None for the label -1

    @classmethod
    def from_result(cls, result: Result) -> Self:
        options = LabelOptions.parse(inherit_options(result, "top") | {"scheduler": "threads"})
        labeller = Labeller.from_fitted(result.model, options.top)
        names = np.array([*result.model.names, None], object)
        return cls(result, options, recall_conventions(result), labeller, names)

    def predict(self, rows: Any) -> dict[str, Any]:
        is_lazy = hasattr(rows, "__dask_graph__") and hasattr(rows, "chunksize")
        with translate_os_errors():
            source, options = open_as_fitted(rows, self.options, self.result, self.conventions)
            answers = answer_rows(source, options, self.result.model, self.labeller, lazy=is_lazy)
        return answers if is_lazy else answers | {"names": self.names[answers[LABELS.name]]}
