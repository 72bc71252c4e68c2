"""Labelling new rows with a stored model."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from bigfkc.engine.run import Run
from bigfkc.jobs.result import Result, open_result
from bigfkc.jobs.signatures import Path, takes
from bigfkc.jobs.stored_model import inherited, run_from
from bigfkc.options import PredictOptions
from bigfkc.runtime.progress import Progress

if TYPE_CHECKING:
    from distributed import Client


@takes(PredictOptions)
def predict(
    result: Path | Result,
    input: Any,
    output: Path,
    *,
    fail_on_drift: bool = False,
    array: str | None = None,
    columns: str | Sequence[str] | None = None,
    text: str | None = None,
    embed: Path | None = None,
    batch: str | None = None,
    feature_dim: str | int | None = None,
    weights: str | ArrayLike | None = None,
    mask: Path | None = None,
    where: str | Sequence[str] | None = None,
    within: "str | tuple[Path | Result, int | Sequence[int]] | None" = None,
    missing: str | None = None,
    nodata: float | None = None,
    absent_chunks: str | None = None,
    top: int | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: "str | Client | None" = None,
    patience: float | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Label new rows with a result's model. Columns are matched by name, and `top` is inherited.

    Parameters
    ----------
    result
        The result whose model to use, which is left as it is.
    input
        The new rows, in any form that `cluster` takes.
    output
        Where to write the new result.
    progress
        A `Progress` that is told of each phase.
    """
    given, earlier = PredictOptions.among(locals()), open_result(result)
    options = PredictOptions.parse(inherited(earlier, "top") | given)
    planned = partial(Run.predicting, fitted=earlier.model)
    return run_from(earlier, "predict", input, output, options, planned, progress)
