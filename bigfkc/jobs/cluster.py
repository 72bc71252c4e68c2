"""The main job."""

import os
import time
from typing import Any

from bigfkc.algorithms.catalogue import core_for
from bigfkc.engine.run import Setup
from bigfkc.jobs.estimate import dry_run_report
from bigfkc.jobs.faults import explained_faults
from bigfkc.jobs.recording import recorded_options
from bigfkc.jobs.result import Result
from bigfkc.jobs.run import Job, check_output, run
from bigfkc.options import Options
from bigfkc.runtime.progress import Progress
from bigfkc.storage.places.location import locate


def cluster(
    input: Any,
    output: str | os.PathLike[str],
    n_clusters: int | str | tuple[int, int] | range | None = None,
    *,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Any:
    """Cluster `input` (a path, a URL, or an array or table in memory) into a result store at `output`.

    The keywords are the options of `bigfkc cluster`, with underscores. An unfinished result of the same call
    is resumed, and a finished one is returned as it is. Returns a Result, or with `dry_run` the plan as a
    dict. Raises InputError for what the caller must change, and TemporaryError for what is worth retrying.
    """
    began = time.monotonic()
    parsed = Options.parse({"n_clusters": n_clusters, **options})
    core, location = core_for(parsed), locate(output)
    with explained_faults():
        setup = Setup.of(input, parsed, core)
        job = Job(
            command="cluster",
            source=setup.source,
            output=location,
            options=parsed,
            recorded=recorded_options(parsed, setup.hints),
            blocks=setup.blocks,
            resources=setup.resources,
            fit=setup.fit,
            progress=progress or Progress(),
            began=began,
        )
        if dry_run:
            check_output(job)
            return dry_run_report(setup, began)
        result: Result = run(job)
        return result
