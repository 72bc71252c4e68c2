"""Labelling new rows with a stored model.

MERGED jobs.stored_model: What the jobs that start from a stored model share.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from bigfkc.engine.inputs import matching_source
from bigfkc.engine.run import Run
from bigfkc.errors import explained_faults
from bigfkc.jobs.changes import Baseline, fail_if_drifted, require_scores
from bigfkc.jobs.narrowing import narrowed, results_read
from bigfkc.jobs.origin import ReferredFit
from bigfkc.jobs.result import Result, open_result
from bigfkc.jobs.run import Job, as_first_run, recorded_options, run_job
from bigfkc.options import LabelOptions, Path, PredictOptions, takes
from bigfkc.runtime.executor import Progress
from bigfkc.storage.places.location import locate
from bigfkc.storage.source import Conventions, Source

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


_CORE_OPTIONS = ("algorithm", "kernel", "metric", "m", "gamma", "landmarks", "params")


def run_from(
    earlier: Result,
    command: str,
    data: Any,
    output: Path,
    options: PredictOptions,
    planned: Callable[[Source, LabelOptions], Run],
    progress: Progress | None,
) -> Result:
    if options.fail_on_drift:
        require_scores(earlier, "--fail-on-drift")
    with explained_faults():
        options, conventions = as_first_run(options, locate(output))
        # Whether chunks are absent on purpose is for the options to say.
        conventions = conventions or replace(Conventions.of(earlier.header), absent_chunks="missing")
        source, matched = _matching_source(data, options, earlier, conventions)
        recorded = {"model": earlier.header["model"]} | core_options(earlier) | recorded_options(matched)
        run = planned(narrowed(data, source, matched), matched)
        reads = (earlier.store.location, *results_read(options))
        fit = ReferredFit.behind(earlier.store, earlier.header)
        reads += (locate(fit.path),)
        job = Job(command, run, locate(output), recorded, progress, reads, Baseline(earlier))
        result = run_job(replace(job, refers_to=fit) if command == "predict" else job)
    if options.fail_on_drift:
        fail_if_drifted(result)
    return result


def core_options(earlier: Result) -> dict[str, Any]:
    return {name: earlier.options[name] for name in _CORE_OPTIONS if name in earlier.options}


def inherited(earlier: Result, *names: str) -> dict[str, Any]:
    """Those of these options that the store could record, and those that say what is missing."""
    stored = {name: earlier.options.get(name) for name in (*names, "nodata", "absent_chunks")}
    kept = {name: value for name, value in stored.items() if not isinstance(value, dict)}
    return kept | ({"missing": "impute"} if earlier.options["missing"] == "impute" else {})


def _matching_source(
    data: Any, options: LabelOptions, earlier: Result, conventions: Conventions
) -> tuple[Source, LabelOptions]:
    """The new input, read as the first one was unless the options say otherwise."""
    model, stored = earlier.model, earlier.options
    columns = tuple(stored["columns"] or model.feature_names or ()) or None
    if options.columns and set(options.columns) not in (set(columns or ()), set(model.feature_names or ())):
        columns = options.columns  # renamed, so they go by position
    as_before = {name: getattr(options, name) or stored[name] for name in ("array", "feature_dim")}
    alike = options.model_copy(update={**as_before, "columns": columns})
    return matching_source(data, alike, options, model, conventions)
