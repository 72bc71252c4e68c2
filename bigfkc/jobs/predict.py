"""Labelling new rows with a stored model, and what `update` shares with that."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from bigfkc.engine.inputs import open_matching_input
from bigfkc.engine.run import Run
from bigfkc.errors import translate_os_errors
from bigfkc.jobs.changes import Baseline, fail_if_drifted, require_scores
from bigfkc.jobs.narrowing import narrow_source, within_locations
from bigfkc.jobs.origin import FitReference
from bigfkc.jobs.result import Result, open_result
from bigfkc.jobs.run import Job, recall_first_run, record_options, run_job
from bigfkc.options import LabelOptions, Path, PredictOptions, accepts_options
from bigfkc.runtime.executor import Progress
from bigfkc.storage.places.location import locate
from bigfkc.storage.source import Conventions, Source

if TYPE_CHECKING:
    from distributed import Client

_CORE_OPTIONS = ("algorithm", "kernel", "metric", "m", "gamma", "landmarks", "params")


@accepts_options(PredictOptions)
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
    result : Result or path-like
        The result whose model to use, which is left as it is.
    input : path-like, array-like of shape (n_rows, n_features) or frame
        The new rows, in any form that `cluster` takes.
    output : str or path-like
        Where to write the new result.
    progress : Progress, optional
        Is told of each phase.

    Returns
    -------
    Result
        The new rows' labels and memberships. Its report says under "drift" whether they have changed.

    Raises
    ------
    InputError
        If the input or an option must be changed.
    TemporaryError
        If the run was stopped or lost a resource. The same call resumes it.
    DriftError
        With `fail_on_drift`, if the rows have drifted. The result is written first.

    Examples
    --------
    >>> import bigfkc
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(600, centers=3, cluster_std=0.3, random_state=0)
    >>> result = bigfkc.cluster(X, "clusters.zarr")
    >>> prediction = bigfkc.predict(result, X[:100], "prediction.zarr")
    >>> bool((prediction.labels[:] == result.labels[:100]).all())
    True
    """
    given = PredictOptions.pick_given(locals())
    earlier = open_result(result)
    options = PredictOptions.parse(inherit_options(earlier, "top") | given)
    plan_run = partial(Run.plan_prediction, fitted=earlier.model)
    return run_with_model(earlier, "predict", input, output, options, plan_run, progress)


def run_with_model(
    earlier: Result,
    command: str,
    data: Any,
    output: Path,
    options: PredictOptions,
    plan_run: Callable[[Source, LabelOptions], Run],
    progress: Progress | None,
) -> Result:
    """Run a job that starts from the model of an earlier result, and judge the new rows' drift."""
    if options.fail_on_drift:
        require_scores(earlier, "--fail-on-drift")
    with translate_os_errors():
        location = locate(output)
        options, conventions = recall_first_run(options, location)
        # Whether chunks are absent on purpose is for the options to say.
        conventions = conventions or replace(Conventions.from_header(earlier.header), absent_chunks="missing")
        source, matched = _open_as_fitted(data, options, earlier, conventions)
        recorded = {"model": earlier.header["model"]} | core_options(earlier) | record_options(matched)
        run = plan_run(narrow_source(data, source, matched), matched)
        fit = FitReference.from_header(earlier.store, earlier.header)
        also_reads = (earlier.store.location, *within_locations(options), locate(fit.path))
        job = Job(command, run, location, recorded, progress, also_reads, Baseline(earlier))
        result = run_job(replace(job, refers_to=fit) if command == "predict" else job)
    if options.fail_on_drift:
        fail_if_drifted(result)
    return result


def core_options(earlier: Result) -> dict[str, Any]:
    """Return the stored options from which the result's core is built."""
    return {name: earlier.options[name] for name in _CORE_OPTIONS if name in earlier.options}


def inherit_options(earlier: Result, *names: str) -> dict[str, Any]:
    """Return these options of a result, and those that say what is missing."""
    stored = {name: earlier.options.get(name) for name in (*names, "nodata", "absent_chunks")}
    # A dict stands for a value in memory, which the result could not record.
    inherited = {name: value for name, value in stored.items() if not isinstance(value, dict)}
    if earlier.options["missing"] == "impute":
        inherited["missing"] = "impute"
    return inherited


def _open_as_fitted(
    data: Any, options: LabelOptions, earlier: Result, conventions: Conventions
) -> tuple[Source, LabelOptions]:
    """Open the new input as the fitted one was opened, unless the options say otherwise."""
    model = earlier.model
    feature_names = model.feature_names or ()
    columns = tuple(earlier.options["columns"] or feature_names) or None
    if options.columns and set(options.columns) not in (set(columns or ()), set(feature_names)):
        columns = options.columns  # they were renamed, so they are matched by position
    axes = {name: getattr(options, name) or earlier.options[name] for name in ("array", "feature_dim")}
    as_fitted = options.model_copy(update={**axes, "columns": columns})
    return open_matching_input(data, as_fitted, options, model, conventions)
