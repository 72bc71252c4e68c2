"""Clustering an input into a new result."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from bigfkc.algorithms.catalogue import build_core
from bigfkc.engine.inputs import open_input
from bigfkc.engine.run import Run
from bigfkc.errors import translate_os_errors
from bigfkc.jobs.inventory import Inventory
from bigfkc.jobs.narrowing import narrow_source, order_rows, within_locations
from bigfkc.jobs.result import Result
from bigfkc.jobs.run import (
    Job,
    check_output,
    choose_output,
    recall_first_run,
    record_index,
    record_options,
    run_job,
)
from bigfkc.options import Options, Path, accepts_options
from bigfkc.protocol import Core
from bigfkc.runtime.executor import Progress

if TYPE_CHECKING:
    from distributed import Client


@accepts_options(Options)
def cluster(
    input: Any,
    output: Path | None = None,
    n_clusters: int | str | tuple[int, int] | range | None = None,
    *,
    min_cluster_size: int | None = None,
    balanced: bool = False,
    method: str | None = None,
    strategy: str | None = None,
    algorithm: str | Core | None = None,
    kernel: str | None = None,
    metric: str | None = None,
    m: float | str | None = None,
    gamma: float | str | None = None,
    params: Mapping[str, Any] | None = None,
    sample_size: int | None = None,
    batch_size: int | None = None,
    landmarks: int | None = None,
    sampling: str | None = None,
    prototypes: str | None = None,
    scale: str | None = None,
    all_columns: bool = False,
    exclude: str | Sequence[str] | None = None,
    should_link: Path | ArrayLike | None = None,
    should_not_link: Path | ArrayLike | None = None,
    known_labels: Path | ArrayLike | Mapping[int, int | str] | None = None,
    label_column: str | None = None,
    seed: int | None = None,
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
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Result | Any:  # so that only a dry run's caller has to tell a type checker which it got
    """Cluster the rows of an input into a result store.

    An unfinished result of the same call is resumed, and a finished one is returned as it is. None leaves an
    option at its default.

    Parameters
    ----------
    input : path-like, array-like of shape (n_rows, n_features) or frame
        A path or a URL; or an array, sparse matrix, pandas, polars or Dask frame, or xarray or AnnData
        object.
    output : str or path-like, optional
        Where to write the result: a path or a URL. Without it, the result is held in memory.
    dry_run : bool, default False
        Write nothing, and return the plan with an estimate of its time.
    progress : Progress, optional
        Is told of each phase.

    Returns
    -------
    Result or dict
        The result, or with `dry_run` the plan.

    Raises
    ------
    InputError
        If the input or an option must be changed.
    TemporaryError
        If the run was stopped or lost a resource. The same call resumes it.

    Examples
    --------
    >>> import bigfkc
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(600, centers=3, cluster_std=0.3, random_state=0)
    >>> result = bigfkc.cluster(X, "clusters.zarr")
    >>> result.report["cluster_sizes"]
    [200, 200, 200]
    >>> result.memberships.shape
    (600, 3)
    """
    options = Options.parse(Options.pick_given(locals()))
    began = time.monotonic()
    core = build_core(options)
    location, options = choose_output(output, options)
    with translate_os_errors():
        options, conventions = recall_first_run(options, location)
        # A dry run needs no cluster, not even to list its input.
        opening_options = options.model_copy(update={"scheduler": "threads"}) if dry_run else options
        input = order_rows(input, options)
        source = open_input(input, opening_options, conventions=conventions)
        source = narrow_source(input, source, options)
        run = Run.plan_clustering(input, source, options, core)
        recorded = record_options(options, run.guidance)
        job = Job("cluster", run, location, recorded, progress, within_locations(options), began=began)
        if not dry_run:
            return run_job(
                replace(job, inventory=Inventory.from_source(source, options), index=record_index(input))
            )
        from bigfkc.jobs.dry_run import report_plan

        check_output(job)
        return report_plan(run, began)
