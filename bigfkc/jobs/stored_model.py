"""What the jobs that start from a stored model share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bigfkc.engine.inputs import matching_source
from bigfkc.engine.run import Run
from bigfkc.jobs.changes import Baseline, fail_if_drifted, require_scores
from bigfkc.jobs.faults import explained_faults
from bigfkc.jobs.narrowing import narrowed, results_read
from bigfkc.jobs.recording import as_first_run, recorded_options
from bigfkc.jobs.referred_fit import ReferredFit
from bigfkc.jobs.result import Result
from bigfkc.jobs.run import Job, run_job
from bigfkc.jobs.signatures import Path
from bigfkc.options import LabelOptions, PredictOptions
from bigfkc.runtime.progress import Progress
from bigfkc.storage.conventions import Conventions
from bigfkc.storage.places.location import locate
from bigfkc.storage.source import Source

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
