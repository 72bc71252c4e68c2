"""The life of one result store: claim it, fit, label, and declare it whole. Any step may be cut short."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from bigfkc.engine.answers import stage_temporarily
from bigfkc.engine.drift.reference import DriftSampler
from bigfkc.engine.embedding import stage_input
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.hints import Guidance
from bigfkc.engine.label import (
    DUPLICATE_OF,
    Labeller,
    LabelOutcome,
    are_blocks_intact,
    gather_statistics,
    list_outputs,
    remove_marker_samples,
    run_label_pass,
)
from bigfkc.engine.run import Labelling, Run, keep_unseen_rows
from bigfkc.engine.scan import Scan
from bigfkc.errors import InputError, join_names
from bigfkc.jobs.changes import Baseline
from bigfkc.jobs.findings import as_json, build_report, remove_fitted_values
from bigfkc.jobs.inventory import Inventory
from bigfkc.jobs.result import OUTLINE, FitReference, Result
from bigfkc.metrics.statistics import Statistics
from bigfkc.notes import Choice
from bigfkc.options import LabelOptions, OutputOptions, Path, flag, requested_scheduler
from bigfkc.protocol import Core, Hints
from bigfkc.runtime.executor import Progress, log
from bigfkc.runtime.memory import peak_resident_bytes
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.formats.frames import pack_index
from bigfkc.storage.parts import get_whole_input
from bigfkc.storage.places.base import digest_objects, is_unchanged, join_digests
from bigfkc.storage.places.location import Location, Lock, Memory, locate
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.results.row_arrays import RowArrays, list_row_arrays
from bigfkc.storage.results.store import (
    INDEX,
    ResultStore,
    digest_concatenation,
    digest_value,
    find_partial_keys,
)
from bigfkc.storage.source import Conventions
from bigfkc.values import Value
from bigfkc.version import __version__

Header = dict[str, Any]
LabelOptionsT = TypeVar("LabelOptionsT", bound=LabelOptions)
OptionsT = TypeVar("OptionsT", bound=OutputOptions)

_KEPT_ON_RESUMING = ("run", "options", "defaults", "block_shape")
_HINT_KINDS = tuple(vars(Hints()))
_UNRECORDED_OPTIONS = (*OutputOptions.model_fields, "method", "fail_on_drift")
_PLAIN_TYPES = (str, int, float, tuple, dict, type(None))


@dataclass(frozen=True, eq=False)
class Job:
    """A run, and the result that it is to write."""

    command: str
    run: Run
    output: Location
    recorded: dict[str, Any]  # the options that shape the result, as JSON
    progress: Progress | None
    also_reads: tuple[Location, ...] = ()  # places beside the input that the output must not overlap
    baseline: Baseline | None = None  # what the rows are compared with, if they are new to the model
    refers_to: FitReference | None = None  # where the model is, if the result must not hold it
    inventory: Inventory | None = None  # of the input; an edit's is that of the result that it edits
    index: bytes | None = None  # of the pandas frame that is the input
    # Replaces the staging of the input. It is given a scan and a work folder, and returns the scan to label.
    stage: Callable[[Scan, Location], Scan] | None = None
    began: float = field(default_factory=time.monotonic)


def run_job(job: Job) -> Result:
    """Lock the output, and then begin, resume or reopen the job's result."""
    header = check_output(job)
    if isinstance(job.output, Memory) and job.refers_to:
        job.output.keep_alive(locate(job.refers_to.path))
    with job.output.locked() as lock:
        return run_under_lock(job, header, lock, ResultStore(job.output))


def run_under_lock(job: Job, header: Header, lock: Lock, locked: ResultStore) -> Result:
    """Run a job whose output is, or lies inside, the store that is `locked`."""
    store = ResultStore(job.output)
    existing = _check_existing(job, header)  # again, now that nobody else can change it
    earlier = existing if existing and _can_resume(job, existing, header) else None
    if earlier:
        header = _resumed_header(header, earlier)
    run = replace(job.run, plan=replace(job.run.plan, block_shape=tuple(header["block_shape"])))
    try:
        with run.start_workers() as scan:
            scan.executor.require_visible(str(locked.location), locked.check_visible)
            if existing is None:
                store.write_header(header)
            checkpoints = Checkpoints(None if is_in_memory(store) else store.locate_work(header["run"]))
            scan = replace(scan, checkpoints=checkpoints, progress=job.progress or Progress(), lock=lock)
            return _Attempt(replace(job, run=run), store, scan, header, earlier).finish()
    except InputError:
        # Running again cannot help, so leave nothing that the corrected command would have to overwrite.
        with suppress(OSError):
            if existing is None:
                store.discard()
            elif earlier is None:
                store.discard_work(header["run"])
        raise


def choose_output(output: Path | None, options: OptionsT) -> tuple[Location, OptionsT]:
    """Return where to write. With no path that is this process's memory, which only its threads can see."""
    if output is not None:
        return locate(output), options
    if requested_scheduler(options) != "threads":
        log.info("Working on threads, since the result is held in memory. Give an output to use a scheduler.")
    return Memory.create(), options.model_copy(update={"scheduler": "threads"})


def is_in_memory(store: ResultStore) -> bool:
    return isinstance(store.location, Memory)


def record_index(data: Any) -> bytes | None:
    """Return the index of a pandas frame, as a result keeps it."""
    try:
        return pack_index(get_whole_input(data))
    except InputError as error:
        log.warning(f"{error} to_dataframe() will be indexed by position.")
        return None


def check_output(job: Job) -> Header:
    """Refuse an output that the job may not write, and return the header of its unfinished result."""
    source = job.run.source
    for place in (*source.layout.locations, *job.also_reads):
        if job.output.overlaps(place):
            raise InputError(
                f"The output {job.output} overlaps the input {place}. Write the result elsewhere."
            )
    fingerprint = source.fingerprint()
    defaults = [name for name in _options_at_default(job.run.options) if name in job.recorded]
    given = {name: value for name, value in job.recorded.items() if name not in defaults}
    header = {
        "status": "running",
        "version": __version__,
        "command": job.command,
        "options": job.recorded,
        "defaults": defaults,
        "input": {
            "name": source.layout.name,
            "fingerprint": fingerprint,
            "conventions": asdict(source.layout.conventions),
        },
        "block_shape": list(job.run.blocks.shape),
        "run": digest_value(json.dumps([job.command, given, fingerprint], sort_keys=True)),  # its work folder
    }
    if job.refers_to:
        header["fit"] = asdict(job.refers_to)
    _check_existing(job, header)
    return header


@dataclass(frozen=True, eq=False)
class _Attempt:
    """One try at a job, which goes on from whatever an earlier try has left."""

    job: Job
    store: ResultStore
    scan: Scan
    header: Header
    earlier: Header | None  # the header that an earlier attempt at this very job has left

    @property
    def _was_complete(self) -> bool:
        return self.earlier is not None and self.earlier["status"] == "complete"

    def finish(self) -> Result:
        job = self.job
        fitted, arrays = self._load_progress()
        if self.earlier and self._was_complete:
            if arrays and self._is_whole(arrays):
                log.info(f"{job.output} is already complete")
                self.store.write_attachment(INDEX, job.index)  # The same values may have come with another.
                return Result(self.store, self.earlier, self._measure_effort(0, len(arrays.blocks)))
            log.warning(f"Part of {job.output} is damaged, and will be redone")
            self.store.write_header(self._header_with(arrays) if arrays else self.header)
        elif self.earlier:
            log.info(f"Resuming {job.output}")

        input_digests = self._digest_input()
        scan = self._stage_input()
        ready, arrays, labelled = self._fit_and_label(scan, fitted, arrays)
        inventory = job.inventory
        if inventory and not isinstance(job.run.source, ResultReader):
            inventory = inventory.take_checksums(scan.source)
        if self._digest_input() != input_digests:
            raise InputError(
                f"{job.run.source.layout.name} changed while it was being read. Run again when it is at rest."
            )

        statistics = ready.labeller.complete_statistics(labelled.statistics)
        report = self._build_report(scan, ready, statistics)
        if DUPLICATE_OF in arrays.outputs:
            report["rows_duplicate"] = self._count_duplicates(arrays.blocks)
        report |= self._measure_effort(labelled.labelled, labelled.reused)
        header = self._header_with(arrays) | {"status": "complete", "report": report}
        if ready.labeller.watch:
            remove_marker_samples(replace(scan, blocks=arrays.blocks), arrays)
        scan.lock.check()
        self.store.save("statistics", replace(statistics, sample=None))
        if inventory:
            inventory.save(self.store)
        self.store.write_attachment(INDEX, job.index)
        litter = [key for keys in scan.summarise_listing(job.output, find_partial_keys) for key in keys]
        self.store.complete(header, litter)
        return Result(self.store, header)

    def _fit_and_label(
        self, scan: Scan, fitted: Fitted | None, stored: RowArrays | None
    ) -> tuple[Labelling, RowArrays, LabelOutcome]:
        """Fit, label every row while keeping some, and go round again while the kept rows show more clusters.

        `fitted` and `stored` are the model and the arrays of an earlier attempt, if it got that far.
        """
        run = self.job.run
        rounds = None if self._was_complete else run.make_rounds(scan)
        baseline = self.job.baseline
        logged = baseline.result.model.notes.choices if baseline else ()
        while True:
            make_labeller = partial(self._make_labeller, self.earlier if stored else None)
            with run.labelling(scan, make_labeller, fitted) as ready:  # this fits, unless a model is given
                self._log_choices(ready.fitted, logged)
                keeper = rounds.choose_keeper(ready.fitted) if rounds else None
                arrays = stored if stored and stored.is_intact() else self._lay_out(ready, stored)
                pass_scan = replace(ready.scan, blocks=arrays.blocks).in_round(ready.fitted.refits)
                labelled = run_label_pass(pass_scan, ready.labeller, arrays, keeper)
            if not (rounds and keeper and labelled.kept):
                return ready, arrays, labelled

            kept = keeper.build_sample(labelled.kept)
            labelled = replace(labelled, kept=None)  # to free its memory for the next fit
            fitted = rounds.find_better_fit(ready.fitted, kept)
            if fitted is None:
                return ready, arrays, labelled
            logged = ready.fitted.notes.choices
            stored = None

    def _build_report(self, scan: Scan, ready: Labelling, statistics: Statistics) -> dict[str, Any]:
        job, fitted = self.job, ready.fitted
        report = build_report(job.command, scan.source.layout, fitted, statistics, scan.executor.warnings)
        if job.refers_to:
            report = remove_fitted_values(report)
        if job.baseline:
            new_rows = keep_unseen_rows(scan.source, job.run.unseen)
            if job.run.unseen:  # The rows that the model had learned would dilute any change.
                watch = DriftSampler.from_fitted(fitted, new_rows.layout)
                labeller = replace(ready.labeller, watch=watch)
                statistics = gather_statistics(replace(ready.scan, source=new_rows), labeller)
                report["notes"].append(f"{new_rows.layout.n_inside:,} of the rows were new to the model.")
            report = job.baseline.add_drift(report, fitted, new_rows.layout, statistics)
        for warning in report["warnings"]:
            log.warning(warning)
        return report

    def _count_duplicates(self, blocks: Blocks) -> int:
        duplicate_of = self.store.open_array(DUPLICATE_OF.name)
        return sum(int((duplicate_of[box.slices] >= 0).sum()) for box in blocks)

    def _log_choices(self, fitted: Fitted, logged: tuple[Choice, ...]) -> None:
        """Log the choices of a fit, but for those that the fit before it made too."""
        if self.job.command in ("cluster", "update"):
            for choice in fitted.notes.choices:
                if choice not in logged:
                    log.info(choice)

    def _load_progress(self) -> tuple[Fitted | None, RowArrays | None]:
        """Return the model and the arrays of the earlier attempt, if it stored them."""
        earlier = self.earlier
        fitted = self._load_model(earlier) if earlier else None
        if not (earlier and fitted):
            return None, None
        block_shape = earlier.get("label_block_shape") or earlier["block_shape"]
        blocks = Blocks(self.scan.blocks.grid, tuple(block_shape))
        outputs = self._make_labeller(earlier, fitted).outputs
        return fitted, RowArrays(self.job.output, blocks, outputs, earlier["model"])

    def _load_model(self, earlier: Header) -> Fitted | None:
        """Return the saved model, or None if it is missing or is left over from an overwritten result."""
        if "fit" in self.header:
            outline = self.store.load(OUTLINE)
            is_current = outline and outline["model"] == earlier.get("model")
            return self.job.run.fit(self.scan)[0] if is_current else None
        fitted = self.store.load("model")
        return fitted if fitted and earlier.get("model") == self.store.read_digest("model") else None

    def _make_labeller(self, earlier: Header | None, fitted: Fitted) -> Labeller:
        run = self.job.run
        outputs = list_outputs(fitted, run.options.top)
        if earlier is not None:  # a resumed result keeps the arrays that it began with
            outputs = tuple(output for output in outputs if output.name in list_row_arrays(earlier))
        watch = DriftSampler.from_fitted(fitted, run.source.layout) if self.job.baseline else None
        return replace(run.labeller(fitted, run.options.top, outputs), watch=watch)

    def _lay_out(self, ready: Labelling, stored: RowArrays | None) -> RowArrays:
        """Store the model beside empty arrays. A result that is being overwritten stays whole until now."""
        blocks = stored.blocks if stored else ready.scan.blocks
        arrays = RowArrays(self.job.output, blocks, ready.labeller.outputs, digest_value(ready.fitted))
        self.scan.lock.check()
        self.store.write_header(self._header_with(arrays))
        if "fit" in self.header:
            outline = {"model": arrays.owner, "tree": ready.fitted.model.tree}
            self.store.initialise(arrays, self.job.run.source, OUTLINE, outline)
        else:
            self.store.initialise(arrays, self.job.run.source, "model", ready.fitted)
        return arrays

    def _header_with(self, arrays: RowArrays) -> Header:
        return self.header | {
            "model": arrays.owner,
            "arrays": [output.name for output in arrays.outputs],
            "label_block_shape": list(arrays.blocks.shape),
        }

    def _is_whole(self, arrays: RowArrays) -> bool:
        scan = replace(self.scan, blocks=arrays.blocks)
        return (
            arrays.is_intact()
            and self.store.load("statistics") is not None
            and are_blocks_intact(scan, arrays)
        )

    def _stage_input(self) -> Scan:
        """Return a scan of a staged copy, if the input's own form makes ranges of rows expensive."""
        work = self.store.locate_work(self.header["run"])
        if self.job.stage:
            return self.job.stage(self.scan, work)
        reason = self.scan.source.staging_reason(self.scan.blocks)
        if not reason:
            return self.scan
        if is_in_memory(self.store):
            return stage_temporarily(self.scan)
        log.info(f"Staging the input once inside the result: {reason}")
        return stage_input(self.scan, work / "input")

    def _digest_input(self) -> list[Any]:
        places = self.job.run.source.layout.locations
        return [join_digests(self.scan.summarise_listing(place, digest_objects)) for place in places]

    def _measure_effort(self, n_labelled: int, n_reused: int) -> dict[str, Any]:
        return {
            "blocks_labelled": n_labelled,
            "blocks_reused": n_reused,
            "seconds": round(time.monotonic() - self.job.began, 3),
            "peak_memory_bytes": peak_resident_bytes(),
            "projected_memory_bytes": self.job.run.resources.peak,
        }


def _check_existing(job: Job, header: Header) -> Header | None:
    """Return the header of any result at the output, and refuse one that this job may not replace."""
    store = ResultStore(job.output)
    existing = store.read_header()
    if existing is None:
        if store.is_vacant():
            return None
        existing = store.read_header()  # another run may have written it between those two looks
    if existing is None:
        raise InputError(
            f"{job.output} exists and is not a bigfkc result, so even --overwrite leaves it alone. "
            "Choose another output, or remove it yourself."
        )
    difference = _describe_difference(existing, header)
    if difference and not job.run.options.overwrite:
        raise InputError(
            f"{job.output} holds a result made {difference}. Choose another output, or add --overwrite."
        )
    return existing


def _can_resume(job: Job, existing: Header, header: Header) -> bool:
    if existing["status"] == "complete" and job.run.options.overwrite:
        return False
    return _describe_difference(existing, header) is None


def _resumed_header(header: Header, earlier: Header) -> Header:
    header = {key: value for key, value in header.items() if key not in _KEPT_ON_RESUMING}
    header |= {key: earlier[key] for key in _KEPT_ON_RESUMING if key in earlier}
    if earlier["status"] == "complete" and "fit" not in earlier:
        header.pop("fit", None)  # a prediction of an earlier release holds its own model
    return header


def _describe_difference(existing: Header, header: Header) -> str | None:
    """Say how the job that left the existing header differs from this one, or return None."""
    if existing["command"] != header["command"]:
        return f"by `bigfkc {existing['command']}`"
    if existing.get("appends"):
        return "earlier, and appended to since"
    if changed := _changed_options(existing, header):
        return "with another " + join_names("model" if name == "model" else flag(name) for name in changed)
    if not is_unchanged(existing["input"]["fingerprint"], header["input"]["fingerprint"]):
        return "from another input, or the input has changed since"
    return None


def _changed_options(before: Header, now: Header) -> list[str]:
    """List the options that differ. One that both runs left alone does not, even if its default is new."""

    def left_alone(header: Header, name: str) -> bool:
        return name not in header["options"] or name in header.get("defaults", ())

    return [
        name
        for name in now["options"] | before["options"]
        if before["options"].get(name) != now["options"].get(name)
        and not (left_alone(before, name) and left_alone(now, name))
    ]


def _options_at_default(options: LabelOptions) -> list[str]:
    fields = type(options).model_fields
    return [
        name for name, value in options if isinstance(value, _PLAIN_TYPES) and value == fields[name].default
    ]


def recall_first_run(options: LabelOptionsT, output: Location) -> tuple[LabelOptionsT, Conventions | None]:
    """Return the options and conventions with which a rerun reads its input as the first run did."""
    existing = None if options.overwrite else ResultStore(output).read_header()
    if existing is None:
        return options, None
    absent_chunks = options.absent_chunks or existing["options"].get("absent_chunks")
    return options.model_copy(update={"absent_chunks": absent_chunks}), Conventions.from_header(existing)


def record_options(options: LabelOptions, guidance: Guidance | None = None) -> dict[str, Any]:
    """Return the options that shape a result, as the JSON that it keeps and that a resumed run must match.

    Hints, weights in memory and a user's own core are recorded by their digests.
    """
    record = {name: value for name, value in options if name not in _UNRECORDED_OPTIONS}
    if guidance is not None:
        hints = guidance.hints
        for kind in _HINT_KINDS:
            record[kind] = digest_value(getattr(hints, kind)) if kind in hints.kinds else None
        if known := guidance.known:  # all of them shape the result, and not only those that the core is shown
            digest = digest_concatenation(np.c_[numbers, labels] for numbers, labels in known.iter_rows())
            record["known_labels"] = digest_value([digest, known.names]) if known.names else digest
    if not isinstance(options.weights, str | None):
        record["weights"] = {"in_memory": True}  # the source's fingerprint covers their values
    core = record.get("algorithm")
    if isinstance(core, Core):
        record["algorithm"] = {"core": core.name, "settings": digest_value(_stable_state(vars(core)))}
    return as_json(record)


def _stable_state(value: Any) -> Any:
    """Describe an object's state without its address, which would differ on every run."""
    match value:
        case None | bool() | int() | float() | str() | np.generic() | np.ndarray() | Value():
            return value
        case dict():
            return {str(key): _stable_state(item) for key, item in value.items()}
        case list() | tuple():
            return [_stable_state(item) for item in value]
    return getattr(value, "__qualname__", type(value).__qualname__)
