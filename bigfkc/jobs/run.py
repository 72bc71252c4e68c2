"""The life of one result store: claim it, fit, label, and declare it whole. Any step may be cut short.

MERGED jobs.recording: The options that shape a result, as the JSON that the result keeps and that a resumed run must match.
"""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from bigfkc.engine.drift.reference import Watch
from bigfkc.engine.embedding import staged
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.hints import Guidance
from bigfkc.engine.label import Labeller, all_intact, label_into, outputs_of
from bigfkc.engine.run import Labelling, Run
from bigfkc.engine.scan import Scan
from bigfkc.errors import InputError, listing
from bigfkc.jobs.changes import Baseline
from bigfkc.jobs.findings import as_json, findings, without_fitted_values
from bigfkc.jobs.origin import OUTLINE, ReferredFit
from bigfkc.jobs.result import Result
from bigfkc.notes import Choice
from bigfkc.options import LabelOptions, ResourceOptions, flag
from bigfkc.protocol import Core, Hints
from bigfkc.runtime.executor import Progress, log
from bigfkc.runtime.memory import peak_resident_bytes
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.places.base import joined_digest, objects_digest, unchanged
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.results.row_arrays import RowArrays, row_array_names
from bigfkc.storage.results.store import ResultStore, digest_of, digest_of_joined, half_written
from bigfkc.storage.source import Conventions
from bigfkc.values import Value
from bigfkc.version import __version__

Header = dict[str, Any]
_KEPT_ON_RESUMING = ("run", "options", "defaults", "block_shape")


@dataclass(frozen=True, eq=False)
class Job:
    command: str
    run: Run
    output: Location
    recorded: dict[str, Any]  # the options that shape the result, as JSON
    progress: Progress | None
    also_reads: tuple[Location, ...] = ()
    baseline: Baseline | None = None  # what the rows are compared with, if they are new to the model
    refers_to: ReferredFit | None = None  # where the model is, if the result must not hold it
    began: float = field(default_factory=time.monotonic)


def check_output(job: Job) -> Header:
    """Refuse an output that the job may not write, and return the header of its unfinished result."""
    source = job.run.source
    for read in (*source.layout.locations, *job.also_reads):
        if job.output.overlaps(read):
            raise InputError(
                f"The output {job.output} overlaps the input {read}. Write the result elsewhere."
            )
    fingerprint = source.fingerprint()
    defaults = [name for name in defaults_among(job.run.options) if name in job.recorded]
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
        "run": digest_of(json.dumps([job.command, given, fingerprint], sort_keys=True)),  # its work folder
    }
    if job.refers_to:
        header["fit"] = asdict(job.refers_to)
    _existing(job, header)
    return header


def run_job(job: Job) -> Result:
    header, store = check_output(job), ResultStore(job.output)
    with job.output.locked() as lock:
        found = _existing(job, header)  # again, now that nobody else can change it
        own = found if found and _difference(found, header) is None else None
        if own and own["status"] == "complete" and job.run.options.overwrite:
            own = None
        if own:
            header = {key: value for key, value in header.items() if key not in _KEPT_ON_RESUMING}
            header |= {key: own[key] for key in _KEPT_ON_RESUMING if key in own}
            if own["status"] == "complete" and "fit" not in own:  # an earlier release's keeps its model
                header.pop("fit", None)
        run = replace(job.run, plan=replace(job.run.plan, block_shape=tuple(header["block_shape"])))
        try:
            with run.started() as scan:
                scan.executor.require_visible(str(job.output), store.check_visible)
                if found is None:
                    store.mark(header)
                checkpoints, progress = Checkpoints(store.work(header["run"])), job.progress or Progress()
                scan = replace(scan, checkpoints=checkpoints, progress=progress, lock=lock)
                return _Attempt(replace(job, run=run), store, scan, header).finish(own)
        except InputError:
            # Running again cannot help, so leave nothing that the corrected command would have to overwrite.
            with suppress(OSError):
                if found is None:
                    store.discard()
                elif own is None:
                    store.discard_work(header["run"])
            raise


@dataclass(frozen=True, eq=False)
class _Attempt:
    job: Job
    store: ResultStore
    scan: Scan
    header: Header

    def finish(self, own: Header | None) -> Result:
        """`own` is the header that an earlier attempt at this very job has left."""
        job, store, source = self.job, self.store, self.job.run.source
        fitted = self._stored_model(own) if own else None
        stored = self._stored_arrays(fitted, own) if fitted and own else None
        if own and own["status"] == "complete":
            if stored and self._is_whole(stored):
                log.info(f"{job.output} is already complete")
                return Result(store, own, self._effort(0, len(stored.blocks)))
            log.warning(f"Part of {job.output} is damaged, and will be redone")
            store.mark(self._header_of(stored) if stored else self.header)
        elif own:
            log.info(f"Resuming {job.output}")

        state, scan = self._input_state(), self._staged()
        rounds = None if own and own["status"] == "complete" else job.run.rounds(scan)
        announced: tuple[Choice, ...] = ()
        while True:
            with job.run.labelling(scan, partial(self._labeller, own if stored else None), fitted) as ready:
                fitted, keeper = ready.fitted, rounds.keeper(ready.fitted) if rounds else None
                self._announce(fitted, announced)
                arrays = stored if stored and stored.intact() else self._laid_out(ready, stored)
                pass_scan = replace(ready.scan, blocks=arrays.blocks).in_round(fitted.refits)
                labelled = label_into(pass_scan, ready.labeller, arrays, keeper)
            if not (rounds and keeper and labelled.kept):
                break
            kept, labelled = keeper.sample(labelled.kept), replace(labelled, kept=None)
            if not (better := rounds.improved(fitted, kept)):
                break
            announced, fitted, stored = fitted.notes.choices, better, None
        if self._input_state() != state:
            raise InputError(
                f"{source.layout.name} changed while it was being read. Run again when it is at rest."
            )
        statistics = ready.labeller.completed(labelled.statistics)
        report = findings(job.command, scan.source.layout, fitted, statistics, scan.executor.warnings)
        if job.refers_to:
            report = without_fitted_values(report)
        if job.baseline:
            report = job.baseline.compared(report, fitted, statistics)
        for warning in report["warnings"]:
            log.warning(warning)
        header = self._header_of(arrays) | {"status": "complete"}
        header["report"] = report | self._effort(labelled.labelled, labelled.reused)
        scan.lock.check()
        store.save("statistics", replace(statistics, sample=None))
        store.complete(header, [key for keys in scan.listed(job.output, half_written) for key in keys])
        return Result(store, header)

    def _announce(self, fitted: Fitted, announced: tuple[Choice, ...]) -> None:
        """Log the choices of a fit, but for those that the fit before it made too."""
        if self.job.command in ("cluster", "update"):
            for choice in fitted.notes.choices:
                if choice not in announced:
                    log.info(choice)

    def _stored_model(self, own: Header) -> Fitted | None:
        """None also for an overwritten result's, which a kill left behind."""
        if "fit" in self.header:
            outline = self.store.load(OUTLINE)
            return (
                self.job.run.fit(self.scan)[0] if outline and outline["model"] == own.get("model") else None
            )
        fitted = self.store.load("model")
        return fitted if fitted and own.get("model") == self.store.digest("model") else None

    def _labeller(self, own: Header | None, fitted: Fitted) -> Labeller:
        """A stored model keeps the arrays that its result began with."""
        run, top = self.job.run, self.job.run.options.top
        outputs = tuple(o for o in outputs_of(fitted, top) if own is None or o.name in row_array_names(own))
        watch = Watch.of(fitted, run.source.layout) if self.job.baseline else None
        return replace(run.labeller(fitted, top, outputs), watch=watch)

    def _stored_arrays(self, fitted: Fitted, own: Header) -> RowArrays:
        blocks = Blocks(self.scan.blocks.grid, tuple(own.get("label_block_shape") or own["block_shape"]))
        return RowArrays(self.job.output, blocks, self._labeller(own, fitted).outputs, own["model"])

    def _laid_out(self, ready: Labelling, stored: RowArrays | None) -> RowArrays:
        """Empty arrays beside the model. A result that is being overwritten has stayed whole until now."""
        blocks = stored.blocks if stored else ready.scan.blocks
        arrays = RowArrays(self.job.output, blocks, ready.labeller.outputs, digest_of(ready.fitted))
        self.scan.lock.check()
        self.store.mark(self._header_of(arrays))
        outline = {"model": arrays.owner, "tree": ready.fitted.model.tree}
        kept = (OUTLINE, outline) if "fit" in self.header else ("model", ready.fitted)
        self.store.lay_out(arrays, self.job.run.source, *kept)
        return arrays

    def _header_of(self, arrays: RowArrays) -> Header:
        names, shape = [output.name for output in arrays.outputs], list(arrays.blocks.shape)
        return self.header | {"model": arrays.owner, "arrays": names, "label_block_shape": shape}

    def _is_whole(self, arrays: RowArrays) -> bool:
        scan = replace(self.scan, blocks=arrays.blocks)
        return arrays.intact() and self.store.load("statistics") is not None and all_intact(scan, arrays)

    def _staged(self) -> Scan:
        source, blocks = self.scan.source, self.scan.blocks
        if not (reason := source.staging_reason(blocks)):
            return self.scan
        log.info(f"Staging the input once inside the result: {reason}")
        return staged(self.scan, self.store.work(self.header["run"]) / "input")

    def _input_state(self) -> list[Any]:
        places = self.job.run.source.layout.locations
        return [joined_digest(self.scan.listed(place, objects_digest)) for place in places]

    def _effort(self, labelled: int, reused: int) -> dict[str, Any]:
        return {
            "blocks_labelled": labelled,
            "blocks_reused": reused,
            "seconds": round(time.monotonic() - self.job.began, 3),
            "peak_memory_bytes": peak_resident_bytes(),
            "projected_memory_bytes": self.job.run.resources.peak,
        }


def _existing(job: Job, header: Header) -> Header | None:
    """The header of the result at the output, if there is one that this job may resume or replace."""
    store = ResultStore(job.output)
    if (found := store.header()) is None:
        if store.is_vacant():
            return None
        # Another run may have written its header between those two looks.
        if (found := store.header()) is None:
            raise InputError(
                f"{job.output} exists and is not a bigfkc result, so even --overwrite leaves it alone. "
                "Choose another output, or remove it yourself."
            )
    if job.run.options.overwrite or (cause := _difference(found, header)) is None:
        return found
    raise InputError(f"{job.output} holds a result made {cause}. Choose another output, or add --overwrite.")


def _difference(found: Header, header: Header) -> str | None:
    """How the job that left `found` differs from this one, if it does."""
    if found["command"] != header["command"]:
        return f"by `bigfkc {found['command']}`"
    if changed := changed_options(found, header):
        return "with another " + listing("model" if name == "model" else flag(name) for name in changed)
    if not unchanged(found["input"]["fingerprint"], header["input"]["fingerprint"]):
        return "from another input, or the input has changed since"
    return None


LabelOptionsT = TypeVar("LabelOptionsT", bound=LabelOptions)

_HINTS = tuple(vars(Hints()))
_UNRECORDED = (*ResourceOptions.model_fields, "method", "fail_on_drift")
_PLAIN = (str, int, float, tuple, dict, type(None))


def recorded_options(options: LabelOptions, guidance: Guidance | None = None) -> dict[str, Any]:
    """Hints, weights in memory and a user's own core are recorded by their digests."""
    record = {name: value for name, value in options if name not in _UNRECORDED}
    if guidance is not None:
        hints = guidance.hints
        record |= {kind: digest_of(getattr(hints, kind)) if kind in hints.kinds else None for kind in _HINTS}
        if known := guidance.known:  # all of them shape the result, and not only those that the core is shown
            digest = digest_of_joined(np.c_[numbers, labels] for numbers, labels in known.rows())
            record["known_labels"] = digest_of([digest, known.names]) if known.names else digest
    if not isinstance(options.weights, str | None):
        record["weights"] = {"in_memory": True}  # the source's fingerprint covers their values
    if isinstance(core := record.get("algorithm"), Core):
        record["algorithm"] = {"core": core.name, "settings": digest_of(_settings(vars(core)))}
    return as_json(record)


def as_first_run(options: LabelOptionsT, output: Location) -> tuple[LabelOptionsT, Conventions | None]:
    """A rerun reads its input as the first run did, also without being told of absent chunks again."""
    if options.overwrite or (found := ResultStore(output).header()) is None:
        return options, None
    told = options.absent_chunks or found["options"].get("absent_chunks")
    return options.model_copy(update={"absent_chunks": told}), Conventions.of(found)


def defaults_among(options: LabelOptions) -> list[str]:
    fields = type(options).model_fields
    return [name for name, value in options if isinstance(value, _PLAIN) and value == fields[name].default]


def changed_options(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Between two headers. An option that both left alone is unchanged, even if it or its default is new."""

    def left_alone(header: dict[str, Any], name: str) -> bool:
        return name not in header["options"] or name in header.get("defaults", ())

    return [
        name
        for name in now["options"] | before["options"]
        if before["options"].get(name) != now["options"].get(name)
        and not (left_alone(before, name) and left_alone(now, name))
    ]


def _settings(value: Any) -> Any:
    """What can be told of an object's state without its address, which would differ on every run."""
    match value:
        case None | bool() | int() | float() | str() | np.generic() | np.ndarray() | Value():
            return value
        case dict():
            return {str(key): _settings(item) for key, item in value.items()}
        case list() | tuple():
            return [_settings(item) for item in value]
    return getattr(value, "__qualname__", type(value).__qualname__)
