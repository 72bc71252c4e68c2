"""Correcting a result's clusters, without its input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bigfkc.engine.editing import build_edited_fit
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.run import Run
from bigfkc.errors import InputError, translate_os_errors
from bigfkc.jobs.findings import as_json
from bigfkc.jobs.inventory import Inventory
from bigfkc.jobs.origin import input_location
from bigfkc.jobs.result import FitReference, Result, open_result, require_cluster
from bigfkc.jobs.run import Job, choose_output, run_job
from bigfkc.options import EditOptions, LabelOptions, OutputOptions, Path, accepts_options
from bigfkc.runtime.executor import Progress
from bigfkc.runtime.memory import MemoryEstimate
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.results.store import INDEX

if TYPE_CHECKING:
    from distributed import Client


@accepts_options(EditOptions)
def edit(
    result: Path | Result,
    output: Path | None = None,
    *,
    merge: str | Sequence[int] | Sequence[str | Sequence[int]] | None = None,
    split: int | str | Sequence[int | str] | Mapping[int, int] | None = None,
    drop: int | str | Sequence[int | str] | None = None,
    name: str | Sequence[str] | Mapping[int, str] | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: "str | Client | None" = None,
    patience: float | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Merge, split, drop and name a result's clusters. `predict` and `update` keep the edits.

    Parameters
    ----------
    result : Result or path-like
        The result whose numbers the edits use, which is left as it is.
    output : str or path-like, optional
        Where to write the new result. Without it, the result is held in memory.
    merge : list of int or list of list of int, optional
        Clusters to make one, under the lowest of their numbers, as in [0, 3]; or several such lists.
    split : int, list of int or dict of int to int, optional
        Clusters to divide in two along the tree, or a mapping from each to its number of parts.
    name : dict of int to str, optional
        A mapping from clusters to their names.
    progress : Progress, optional
        Is told of each phase.

    Returns
    -------
    Result
        The edited result.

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
    >>> edited = bigfkc.edit(result, "edited.zarr", merge=[0, 1], name={2: "water"})
    >>> edited.report["cluster_sizes"], edited.report["names"]
    ([400, 0, 200], [None, None, 'water'])
    """
    edits = EditOptions.parse(EditOptions.pick_given(locals()))
    earlier = open_result(result)
    _require_applicable(edits, earlier)
    location, edits = choose_output(output, edits)
    changes = as_json({option: value for option, value in edits if option not in OutputOptions.model_fields})
    with translate_os_errors():
        fitted = build_edited_fit(earlier.model, edits)
        job = plan_copy(earlier, fitted, edits, location, changes)
        refers_to = job.refers_to and job.refers_to.add_edits(changes)
        return run_job(replace(job, progress=progress, refers_to=refers_to))


def plan_copy(
    earlier: Result,
    fitted: Fitted,
    options: OutputOptions,
    output: Location,
    changes: dict[str, Any],
    search: MemoryEstimate | None = None,
) -> Job:
    """Plan a new result of the earlier one's arrays, as `fitted` edits them. It records the `changes`."""
    statistics = earlier.statistics
    mean_weights = statistics.weights / np.maximum(statistics.sizes, 1)
    source = replace(ResultReader.open(earlier.store.location), weight_by_cluster=mean_weights)
    resources = {option: getattr(options, option) for option in OutputOptions.model_fields}
    labelling = LabelOptions.parse(resources | {"top": earlier.options["top"]})
    run = Run.plan_edit(source, labelling, earlier.model, fitted, statistics, search)
    fit = FitReference.from_header(earlier.store, earlier.header) if "fit" in earlier.header else None
    # The input may not be read, but the output must not overwrite it.
    protected = (input_location(earlier), locate(fit.path) if fit else None)
    return Job(
        "edit",
        run,
        output,
        earlier.options | {"model": earlier.header["model"]} | changes,
        None,
        also_reads=tuple(filter(None, protected)),
        refers_to=fit,
        inventory=Inventory.load(earlier.store),
        index=earlier.store.read_attachment(INDEX),
    )


def _require_applicable(edits: EditOptions, earlier: Result) -> None:
    named = {
        "--merge": [cluster for group in edits.merge for cluster in group],
        "--split": [cluster for cluster, _ in edits.split],
        "--drop": list(edits.drop),
        "--name": [cluster for cluster, _ in edits.name],
    }
    if not any(named.values()):
        raise InputError("There is nothing to edit. Give --merge, --split, --drop or --name.")
    for option, clusters in named.items():
        for cluster in clusters:
            require_cluster(earlier, cluster, option)
    if edits.split and ("leaves" not in earlier.arrays or earlier.tree is None):
        raise InputError(
            f"--split needs a cluster tree, and {earlier.path} has none. Cluster those rows with "
            f"--within {earlier.path}:{edits.split[0][0]}, or fit again with the default algorithm."
        )
