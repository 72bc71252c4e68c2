"""Adding to a result, in place, the rows that its input has gained.

The new rows are first labelled as by `predict` or `update`, into a result of their own in the work folder,
which resumes like any other. That result is then spliced on, through a journal.
"""

import json
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bigfkc.engine.inputs import narrow_rows
from bigfkc.engine.preparation import Embed
from bigfkc.engine.run import require_updatable
from bigfkc.engine.update import UpdateSettings
from bigfkc.errors import InputError, translate_os_errors
from bigfkc.jobs.changes import fail_if_drifted, require_scores
from bigfkc.jobs.findings import build_report, remove_fitted_values
from bigfkc.jobs.growth import Growth, find_growth
from bigfkc.jobs.inventory import Inventory
from bigfkc.jobs.origin import open_as_fitted, recall_reading_options
from bigfkc.jobs.predict import NewRows, plan_prediction
from bigfkc.jobs.result import Result, open_result
from bigfkc.jobs.run import Job, check_output, is_in_memory, record_index, run_under_lock
from bigfkc.jobs.splicing import splice_rows
from bigfkc.jobs.update import plan_update, rebuild_core
from bigfkc.metrics.statistics import Statistics
from bigfkc.options import AppendOptions, LabelOptions, Path, ResourceOptions, accepts_options
from bigfkc.protocol import Core
from bigfkc.runtime.executor import Progress, log
from bigfkc.runtime.memory import peak_resident_bytes
from bigfkc.storage.parts import InputPart
from bigfkc.storage.places.location import Lock, locate
from bigfkc.storage.results.journal import Journal, finish_change
from bigfkc.storage.results.store import INDEX, ResultStore, digest_value
from bigfkc.storage.source import Conventions, Layout

if TYPE_CHECKING:
    from distributed import Client

# The keys of a report that are about this run, and not about the whole result.
_OF_THIS_RUN = (
    "drift",
    "warnings",
    "movement",
    "new_clusters",
    "blocks_labelled",
    "blocks_reused",
    "projected_memory_bytes",
)


@accepts_options(AppendOptions)
def append(
    result: Path | Result,
    *,
    learn: bool = False,
    grow: bool = False,
    decay: float | None = None,
    fail_on_drift: bool = False,
    input: Any = None,
    embed: Path | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: "str | Client | None" = None,
    patience: float | None = None,
    algorithm: Core | None = None,
    progress: Progress | None = None,
) -> Result:
    """Label the rows that a result's input has gained, and add them to the result in place.

    Earlier rows keep their positions and their answers. A call that was cut short is finished by the next.

    Parameters
    ----------
    result : Result or path-like
        A fit, an edited result or a prediction.
    algorithm : Core, optional
        Only to learn with a result that was made with a core object, which a store cannot hold.
    progress : Progress, optional
        Is told of each phase.

    Returns
    -------
    Result
        The whole result. In its report, "rows_added" and "drift" are of this call's rows.

    Raises
    ------
    InputError
        If an earlier row has changed or gone, or an option must be changed. The result is untouched.
    TemporaryError
        If the run was stopped or lost a resource. The same call resumes it.
    DriftError
        With `fail_on_drift`, if the new rows have drifted. They are added first.

    Examples
    --------
    >>> import bigfkc
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(600, centers=3, cluster_std=0.3, random_state=0)
    >>> result = bigfkc.cluster(X[:500], "clusters.zarr")
    >>> grown = bigfkc.append(result, input=X)
    >>> grown.report["rows"], grown.report["rows_added"]
    (600, 100)
    """
    options = AppendOptions.parse(AppendOptions.pick_given(locals()))
    began = time.monotonic()
    earlier = open_result(result)
    core = _check_appendable(earlier, options, algorithm)
    store = ResultStore(locate(earlier.path))
    if is_in_memory(store):
        options = options.model_copy(update={"scheduler": "threads"})
    with translate_os_errors(), store.location.locked() as lock:
        has_finished_change = finish_change(store, lock)
        earlier = open_result(store.location)  # again, now that nobody else can change it
        growth = find_growth(earlier, options.input, "append", _pick_resources(options))
        if growth.added:
            job = _plan_job(earlier, growth.added, options, core)
            _add_rows(earlier, growth, replace(job, progress=progress, began=began), lock)
            appended = open_result(store.location)
        else:
            _record_nothing_new(earlier, growth, lock)
            # A run that was killed as it ended has not yet told anyone what it found.
            appended = earlier if has_finished_change else _report_nothing_new(earlier, began)
        if options.embed:
            appended = _record_text_model(appended, options.embed, lock)
    if options.fail_on_drift and appended.report["rows_added"]:
        fail_if_drifted(appended)
    return appended


def _check_appendable(earlier: Result, options: AppendOptions, algorithm: Core | None) -> Core | None:
    """Refuse what cannot be done. Return the core that is to learn, if any is."""
    if earlier.options.get("within"):
        raise InputError(
            f"{earlier.path} was made with --within, and cannot be appended to. Append to the result that it "
            "refines, and then predict with --within."
        )
    if "duplicate_of" in earlier.arrays:
        raise InputError(
            f"{earlier.path} was made by dedupe, which has not seen the new rows. Append to the result "
            "that it was made from, and then dedupe that again."
        )
    if isinstance(earlier.options["weights"], dict) and options.learn:
        raise InputError(
            f"The weights of {earlier.path} were in memory, so its new rows have none. Use update."
        )
    if (options.grow or options.decay) and not options.learn:
        raise InputError("--grow and --decay say how the model learns. Add --learn, or leave them out.")
    for is_given, option in ((options.fail_on_drift, "--fail-on-drift"), (options.grow, "--grow")):
        if is_given:
            require_scores(earlier, option)
    if not options.learn:
        return None
    if "fit" in earlier.header:
        raise InputError(
            f"{earlier.path} is a prediction, and holds no model that could --learn. Leave that out, or "
            "append to a fit or an update."
        )
    core = algorithm or rebuild_core(earlier)
    require_updatable(earlier.model, core)
    return core


def _pick_resources(options: AppendOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in (*ResourceOptions.model_fields, "embed")}


def _plan_job(earlier: Result, added: InputPart, options: AppendOptions, core: Core | None) -> Job:
    """Plan the result of the new rows alone, in a work folder that is named after all that shapes it."""
    given = recall_reading_options(earlier) | _pick_resources(options) | {"top": earlier.options["top"]}
    conventions = Conventions.from_header(earlier.header)
    source, matched = open_as_fitted(added, LabelOptions.parse(given), earlier, conventions)
    rows = NewRows(added, narrow_rows(added, source, matched), matched)
    learning = [options.learn, options.grow, options.decay]
    run = digest_value(
        json.dumps([earlier.header["model"], learning, rows.source.fingerprint()], sort_keys=True)
    )
    output = earlier.store.locate_work(run) / "rows"
    if core is None:
        return plan_prediction(earlier, rows, output)
    folding = UpdateSettings(options.decay, options.grow, may_be_empty=True)
    return plan_update(earlier, core, folding, None, rows, output)


def _add_rows(earlier: Result, growth: Growth, job: Job, lock: Lock) -> None:
    store = earlier.store
    run = job.output.url.split("/")[-2]
    store.discard_other_work(run)
    try:
        added = run_under_lock(job, check_output(job), lock, store)
        added_inventory = Inventory.load(added.store)
        assert added_inventory is not None
        inventory = growth.extend_inventory(added_inventory)
    except InputError:
        store.discard_work(run)
        raise
    learns = job.command == "update"
    inventory = replace(
        inventory, is_reproducible=inventory.is_reproducible and added_inventory.is_reproducible
    )
    fitted = added.model if learns else earlier.model
    owner = digest_value(fitted) if learns else earlier.header["model"]

    with Journal.begin(store, run) as journal:
        blocks = splice_rows(earlier, added, growth.whole, journal, job, owner, lock)
        if learns:
            journal.changes.save("model", fitted)
            inventory = replace(inventory, is_reproducible=False)
        statistics = earlier.statistics.extend(added.statistics, earlier.report["rows"])
        journal.changes.save("statistics", statistics)
        inventory.save(journal.changes)
        journal.changes.write_attachment(INDEX, record_index(growth.added))

        layout = job.run.source.layout
        rows_masked = earlier.report.get("rows_masked", 0) + layout.rows_masked
        layout = replace(layout, grid=blocks.grid, rows_masked=rows_masked, notes=())
        header = earlier.header | {
            "appends": earlier.header.get("appends", 0) + 1,
            "model": owner,
            "input": earlier.header["input"]
            | {"name": inventory.name, "fingerprint": added.header["input"]["fingerprint"]},
            "label_block_shape": list(blocks.shape),
            "report": _build_report(earlier, added, layout, statistics, job),
        }
        journal.commit(header, lock)


def _build_report(
    earlier: Result, added: Result, layout: Layout, statistics: Statistics, job: Job
) -> dict[str, Any]:
    fitted = added.model if job.command == "update" else earlier.model
    report = build_report("append", layout, fitted, statistics, ())
    if "fit" in earlier.header:
        report = remove_fitted_values(report)
    report |= {key: added.report[key] for key in _OF_THIS_RUN}
    return report | {"rows_added": added.report["rows"]} | _measure_effort(job.began)


def _record_nothing_new(earlier: Result, growth: Growth, lock: Lock) -> None:
    """Keep what has been verified, so that the next run need not verify it again."""
    log.info(f"{growth.inventory.name} has no new rows")
    store = earlier.store
    lock.check()
    store.discard_other_work(None)
    growth.inventory.save(store)
    if growth.inventory.name != earlier.header["input"]["name"]:
        store.complete(
            earlier.header | {"input": earlier.header["input"] | {"name": growth.inventory.name}}, []
        )


def _record_text_model(appended: Result, name: str, lock: Lock) -> Result:
    """Note in the header where the text model has moved. The stored model stays, as predictions cite it."""
    embed = appended.model.preparation.find_step(Embed)
    if embed is None:
        return appended
    header = appended.header | {"text_model": embed.model.locate(name).place}
    lock.check()
    appended.store.complete(header, [])
    return Result(appended.store, header, appended.report)


def _report_nothing_new(earlier: Result, began: float) -> Result:
    this_run = dict.fromkeys(_OF_THIS_RUN) | {"warnings": [], "blocks_labelled": 0, "blocks_reused": 0}
    this_run |= {"command": "append", "rows_added": 0} | _measure_effort(began)
    return Result(earlier.store, earlier.header, this_run)


def _measure_effort(began: float) -> dict[str, Any]:
    return {"seconds": round(time.monotonic() - began, 3), "peak_memory_bytes": peak_resident_bytes()}
