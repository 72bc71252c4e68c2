"""Labelling new rows with a stored model, and what `update` shares with that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from bigfkc.engine.run import Run
from bigfkc.errors import translate_os_errors
from bigfkc.jobs.changes import Baseline, fail_if_drifted, require_scores
from bigfkc.jobs.inventory import Inventory
from bigfkc.jobs.narrowing import narrow_source, order_rows, within_locations
from bigfkc.jobs.origin import core_options, inherit_options, open_as_fitted, recall_conventions
from bigfkc.jobs.result import FitReference, Result, open_result
from bigfkc.jobs.run import Job, choose_output, recall_first_run, record_index, record_options, run_job
from bigfkc.options import LabelOptions, Path, PredictOptions, accepts_options
from bigfkc.runtime.executor import Progress
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.source import Source

if TYPE_CHECKING:
    from distributed import Client


@accepts_options(PredictOptions)
def predict(
    result: Path | Result,
    input: Any,
    output: Path | None = None,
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
    output : str or path-like, optional
        Where to write the new result. Without it, the result is held in memory.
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
    return run_with_model(earlier, input, output, options, partial(plan_prediction, earlier), progress)


@dataclass(frozen=True, eq=False)
class NewRows:
    """An input that has been opened for a stored model."""

    data: Any
    source: Source
    options: LabelOptions  # that opened it


def plan_prediction(earlier: Result, rows: NewRows, output: Location) -> Job:
    run = Run.plan_prediction(rows.source, rows.options, earlier.model)
    job = make_job(earlier, "predict", rows, run, output)
    # The offsets of new batches are estimated from all of their rows, and are not stored.
    inventory = job.inventory and replace(job.inventory, is_reproducible=not rows.options.batch)
    return replace(
        job, refers_to=FitReference.from_header(earlier.store, earlier.header), inventory=inventory
    )


def make_job(earlier: Result, command: str, rows: NewRows, run: Run, output: Location) -> Job:
    recorded = {"model": earlier.header["model"]} | core_options(earlier) | record_options(rows.options)
    inventory = Inventory.from_source(rows.source, rows.options)
    return Job(command, run, output, recorded, None, baseline=Baseline(earlier), inventory=inventory)


def run_with_model(
    earlier: Result,
    data: Any,
    output: Path | None,
    options: PredictOptions,
    plan_job: Callable[[NewRows, Location], Job],
    progress: Progress | None,
) -> Result:
    """Run a job that starts from the model of an earlier result, and judge the new rows' drift."""
    if options.fail_on_drift:
        require_scores(earlier, "--fail-on-drift")
    with translate_os_errors():
        location, options = choose_output(output, options)
        options, conventions = recall_first_run(options, location)
        data = order_rows(data, options)
        source, matched = open_as_fitted(data, options, earlier, conventions or recall_conventions(earlier))
        job = plan_job(NewRows(data, narrow_source(data, source, matched), matched), location)
        fit = locate(FitReference.from_header(earlier.store, earlier.header).path)
        also_reads = (earlier.store.location, *within_locations(options), fit)
        result = run_job(replace(job, progress=progress, also_reads=also_reads, index=record_index(data)))
    if options.fail_on_drift:
        fail_if_drifted(result)
    return result
