"""Correcting a result's clusters, without its input."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from bigfkc.engine.editing import edited
from bigfkc.engine.run import Run
from bigfkc.errors import InputError, explained_faults
from bigfkc.jobs.findings import as_json
from bigfkc.jobs.origin import ReferredFit, origin_of
from bigfkc.jobs.result import Result, open_result, require_cluster
from bigfkc.jobs.run import Job, run_job
from bigfkc.options import EditOptions, LabelOptions, Path, ResourceOptions, takes
from bigfkc.runtime.executor import Progress
from bigfkc.storage.places.location import locate
from bigfkc.storage.results.reader import ResultReader

if TYPE_CHECKING:
    from distributed import Client


@takes(EditOptions)
def edit(
    result: Path | Result,
    output: Path,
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
    result
        The result whose numbers the edits use, which is left as it is.
    output
        Where to write the new result.
    merge
        Clusters to make one, under the lowest of their numbers, as in [0, 3]; or several such lists.
    split
        Clusters to divide in two along the tree, or a mapping from each to its number of parts.
    name
        A mapping from clusters to their names.
    progress
        A `Progress` that is told of each phase.
    """
    edits, earlier = EditOptions.parse(EditOptions.among(locals())), open_result(result)
    _require_applicable(edits, earlier)
    resources = {option: getattr(edits, option) for option in ResourceOptions.model_fields}
    asked = {option: value for option, value in edits if option not in resources}
    with explained_faults():
        before, fitted = earlier.statistics, edited(earlier.model, edits)
        mean_weights = before.weights / np.maximum(before.sizes, 1)
        source = replace(ResultReader.open(earlier.store.location), weight_by_cluster=mean_weights)
        options = LabelOptions.parse(resources | {"top": earlier.options["top"]})
        run = Run.editing(source, options, earlier.model, fitted, before)
        recorded = earlier.options | {"model": earlier.header["model"]} | as_json(asked)
        spared = tuple(filter(None, [origin_of(earlier)]))
        job = Job("edit", run, locate(output), recorded, progress, spared)
        if "fit" in earlier.header:
            fit = ReferredFit.behind(earlier.store, earlier.header).edited(as_json(asked))
            job = replace(job, also_reads=(*spared, locate(fit.path)), refers_to=fit)
        return run_job(job)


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
