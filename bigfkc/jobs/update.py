"""Folding new rows into a stored model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from bigfkc.algorithms.catalogue import build_core
from bigfkc.engine.run import Run
from bigfkc.engine.update import UpdateSettings
from bigfkc.errors import InputError
from bigfkc.jobs.changes import Baseline, require_scores
from bigfkc.jobs.growth import flag_unseen_rows
from bigfkc.jobs.inventory import Inventory
from bigfkc.jobs.origin import core_options, inherit_options
from bigfkc.jobs.predict import NewRows, make_job, run_with_model
from bigfkc.jobs.result import Result, open_fit, open_result
from bigfkc.jobs.run import Job
from bigfkc.options import Options, Path, UpdateOptions, accepts_options
from bigfkc.protocol import Core
from bigfkc.runtime.executor import Progress
from bigfkc.storage.places.location import Location
from bigfkc.storage.row_codes import RowCodes

if TYPE_CHECKING:
    from distributed import Client


@accepts_options(UpdateOptions)
def update(
    result: Path | Result,
    input: Any,
    output: Path | None = None,
    *,
    decay: float | None = None,
    grow: bool = False,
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
    algorithm: Core | None = None,
    progress: Progress | None = None,
) -> Result:
    """Fold new rows into a result's model, and label them. Clusters keep their numbers.

    Rows that the model has already learned are labelled, but not learned again. Columns are matched by name,
    and `top` and named `weights` are inherited.

    Parameters
    ----------
    result : Result or path-like
        The result whose model to use, which is left as it is.
    input : path-like, array-like of shape (n_rows, n_features) or frame
        The new rows, in any form that `cluster` takes.
    output : str or path-like, optional
        Where to write the new result. Without it, the result is held in memory.
    algorithm : Core, optional
        Only for a result that was made with a core object, which a store cannot hold.
    progress : Progress, optional
        Is told of each phase.

    Returns
    -------
    Result
        The updated model, with the new rows' labels and memberships.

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
    >>> result = bigfkc.cluster(X[:300], "clusters.zarr")
    >>> updated = bigfkc.update(result, X[300:], "updated.zarr")
    >>> updated.report["n_clusters"], updated.report["rows"]
    (3, 300)
    """
    given = UpdateOptions.pick_given(locals())
    earlier = open_result(result)
    options = UpdateOptions.parse(inherit_options(earlier, "top", "weights") | given)
    if options.grow:
        require_scores(earlier, "--grow")
    folding = UpdateSettings(options.decay, options.grow)
    core = algorithm or rebuild_core(earlier)

    def plan_job(rows: NewRows, location: Location) -> Job:
        unseen = flag_unseen_rows(earlier, rows.data, rows.source, rows.options)
        return plan_update(
            earlier, core, replace(folding, may_be_empty=unseen is not None), unseen, rows, location
        )

    return run_with_model(earlier, input, output, options, plan_job, progress)


def plan_update(
    earlier: Result,
    core: Core,
    folding: UpdateSettings,
    unseen: RowCodes | None,
    rows: NewRows,
    output: Location,
) -> Job:
    run = Run.plan_update(rows.source, rows.options, earlier.model, core, folding, unseen)
    job = make_job(earlier, "update", rows, run, output)
    learned = Inventory.load(open_fit(earlier).store)
    inventory = job.inventory and replace(job.inventory, ancestors=learned.list_lineage() if learned else ())
    return replace(job, baseline=Baseline(earlier, folding.decay), inventory=inventory)


def rebuild_core(earlier: Result) -> Core:
    stored = core_options(earlier)
    if isinstance(stored["algorithm"], dict):
        raise InputError(
            f"{earlier.path} was made with a core object, {stored['algorithm']['core']}. "
            "Learn from Python, with algorithm= set to it."
        )
    return build_core(Options.parse({"n_clusters": earlier.model.n_clusters, **stored}))
