"""Jobs that start from a stored model: labelling new rows, and folding them in."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bigfkc.algorithms.catalogue import core_for
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.memory import labelling_needs, needs_of
from bigfkc.engine.plan import blocks_for
from bigfkc.engine.run import source_for
from bigfkc.engine.scan import Scan
from bigfkc.engine.update import update_plan, updated
from bigfkc.errors import InputError, listing
from bigfkc.jobs.faults import explained_faults
from bigfkc.jobs.recording import recorded_options
from bigfkc.jobs.result import Result, open_result
from bigfkc.jobs.run import Job, run
from bigfkc.options import LabelOptions, Options, UpdateOptions
from bigfkc.protocol import Core
from bigfkc.runtime.memory import MemoryEstimate
from bigfkc.runtime.progress import Progress
from bigfkc.runtime.schedulers import Resources
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.places.location import locate
from bigfkc.storage.source import Source
from bigfkc.values import flatten

Path = str | os.PathLike[str]
_CORE_OPTIONS = ("algorithm", "kernel", "m", "gamma", "landmarks", "params")


def predict(
    result: Path | Result, input: Any, output: Path, *, progress: Progress | None = None, **options: Any
) -> Result:
    """Label the rows of `input` with a result's model. Columns are matched by name."""
    earlier = open_result(result)
    parsed = LabelOptions.parse(_inheriting(options, earlier, "top"))

    def needs(source: Source, blocks: Blocks) -> MemoryEstimate:
        held = 3 * sum(array.nbytes for array in flatten(earlier.model)[1].values())
        return labelling_needs(source, blocks, earlier.model.n_clusters, parsed.top, held)

    return _run("predict", earlier, input, output, parsed, needs, lambda scan: earlier.model, progress)


def update(
    result: Path | Result,
    input: Any,
    output: Path,
    *,
    algorithm: Core | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Fold the rows of `input` into a result's model, and label them. Clusters keep their numbers.

    `algorithm` is only for a result that was made with a core object, which a store cannot hold.
    """
    earlier = open_result(result)
    parsed = UpdateOptions.parse(_inheriting(options, earlier, "top", "weights"))
    core = algorithm or _core_of(earlier)
    if core.takes_dissimilarities:
        raise InputError(
            "A model of a precomputed matrix cannot be updated. Cluster the enlarged matrix instead."
        )

    def needs(source: Source, blocks: Blocks) -> MemoryEstimate:
        old = earlier.model
        plan = replace(update_plan(old), block_shape=blocks.shape)
        return needs_of(plan, source, core, old.n_clusters, parsed.top, len(old.summary))

    def fit(scan: Scan) -> Fitted:
        return updated(earlier.model, core, scan, parsed.decay)

    return _run("update", earlier, input, output, parsed, needs, fit, progress)


def _run(
    command: str,
    earlier: Result,
    data: Any,
    output: Path,
    options: LabelOptions,
    needs: Callable[[Source, Blocks], MemoryEstimate],
    fit: Callable[[Scan], Fitted],
    progress: Progress | None,
) -> Result:
    with explained_faults():
        source, options = _matching_source(data, options, earlier)
        blocks = blocks_for(source.layout, earlier.model.n_clusters, options.top)
        inherited = {name: earlier.options[name] for name in _CORE_OPTIONS}
        job = Job(
            command=command,
            source=source,
            output=locate(output),
            options=options,
            recorded={"model": earlier.header["model"]} | inherited | recorded_options(options),
            blocks=blocks,
            resources=Resources.of(options, needs(source, blocks)),
            fit=lambda scan: (fit(scan), None),
            progress=progress or Progress(),
            also_reads=(earlier.store.location,),
        )
        return run(job)


def _inheriting(given: dict[str, Any], earlier: Result, *names: str) -> dict[str, Any]:
    kept = {name: earlier.options[name] for name in names if not isinstance(earlier.options[name], dict)}
    return kept | {name: value for name, value in given.items() if value is not None}


def _core_of(earlier: Result) -> Core:
    stored = {name: earlier.options[name] for name in _CORE_OPTIONS}
    if isinstance(stored["algorithm"], dict):
        raise InputError(
            f"{earlier.path} was made with a core object, {stored['algorithm']['core']}. "
            "Call bigfkc.update from Python with algorithm= set to it."
        )
    return core_for(Options.parse({"n_clusters": earlier.model.n_clusters, **stored}))


def _matching_source(data: Any, options: LabelOptions, earlier: Result) -> tuple[Source, LabelOptions]:
    """The new input, read as the first one was unless the options say otherwise."""
    model, stored = earlier.model, earlier.options
    columns = tuple(stored["columns"] or model.feature_names or ()) or None
    if options.columns and set(options.columns) != set(columns or ()):
        columns = options.columns  # renamed, so they go by position
    as_before = {name: getattr(options, name) or stored[name] for name in ("array", "feature_dim")}
    try:
        alike = options.model_copy(update={**as_before, "columns": columns})
        source, options = source_for(data, alike), alike
    except InputError as fault:
        # The new input may be of another kind, such as a bare array, that has no names to match.
        try:
            source = source_for(data, options)
        except InputError:
            raise fault from None
        if model.feature_names and source.layout.feature_names not in (None, model.feature_names):
            raise fault from None
    if source.layout.n_features != model.n_features:
        names = f" ({listing(model.feature_names)})" if model.feature_names else ""
        raise InputError(
            f"The model was fitted on {model.n_features} features{names}, but {source.layout.name} has "
            f"{source.layout.n_features}. Choose the same ones with --columns, --array or --feature-dim."
        )
    return source, options
