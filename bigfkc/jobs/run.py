"""The life of one result store: claim it, fit, label, and declare it whole. Any step may be cut short."""

import json
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.label import Labelled, Labeller, all_intact, label_into
from bigfkc.engine.scan import Scan
from bigfkc.errors import InputError, listing
from bigfkc.jobs.findings import findings
from bigfkc.jobs.result import Result
from bigfkc.options import LabelOptions, flag
from bigfkc.retry import retried
from bigfkc.runtime.local import Threads
from bigfkc.runtime.memory import peak_resident_bytes
from bigfkc.runtime.progress import Progress, log
from bigfkc.runtime.schedulers import Resources
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.places.fingerprint import objects_digest
from bigfkc.storage.places.location import Location
from bigfkc.storage.results.checkpoints import Checkpoints
from bigfkc.storage.results.row_arrays import RowArrays, trailing_shapes
from bigfkc.storage.results.store import ResultStore, digest_of
from bigfkc.storage.source import Source
from bigfkc.version import __version__


@dataclass(frozen=True, eq=False)
class Job:
    command: str
    source: Source
    output: Location
    options: LabelOptions
    recorded: dict[str, Any]  # the options that shape the result, as JSON
    blocks: Blocks
    resources: Resources
    # The model, and the rows themselves if fitting has left all of them in memory.
    fit: Callable[[Scan], tuple[Fitted, Source | None]]
    progress: Progress
    also_reads: tuple[Location, ...] = ()
    began: float = field(default_factory=time.monotonic)


def check_output(job: Job) -> dict[str, Any]:
    """Refuse an output that the job may not write, and return the header of its unfinished result."""
    for read in (*job.source.layout.locations, *job.also_reads):
        if job.output.overlaps(read):
            raise InputError(
                f"The output {job.output} overlaps the input {read}. Write the result elsewhere."
            )
    fingerprint = job.source.fingerprint()
    header = {
        "status": "running",
        "version": __version__,
        "command": job.command,
        "options": job.recorded,
        "input": {"name": job.source.layout.name, "fingerprint": fingerprint},
        "block_shape": list(job.blocks.shape),
        "run": digest_of(json.dumps([job.command, job.recorded, fingerprint], sort_keys=True)),
    }
    _existing(job, header)
    return header


def run(job: Job) -> Result:
    header, store = check_output(job), ResultStore(job.output)
    with job.output.locked() as lock:
        found = _existing(job, header)  # again, now that nobody else can change it
        own = found if found and found["run"] == header["run"] else None
        if own and own["status"] == "complete" and job.options.overwrite:
            own = None
        if own:
            header["block_shape"] = own["block_shape"]
        work, blocks = store.work(header["run"]), Blocks(job.blocks.grid, tuple(header["block_shape"]))
        try:
            with job.resources.executor() as executor:
                executor.require_visible(job.source.layout.name, job.source.part(blocks[0]).check_visible)
                executor.require_visible(str(job.output), store.check_visible)
                if found is None:
                    store.mark(header)
                refuse = job.options.missing == "error"
                scan = Scan(
                    job.source,
                    blocks,
                    executor,
                    refuse,
                    Checkpoints(work),
                    job.progress,
                    lock,
                    job.resources.workers or 1,
                )
                return _Attempt(job, store, scan, header).finish(own)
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
    header: dict[str, Any]

    def finish(self, own: dict[str, Any] | None) -> Result:
        """`own` is the header that an earlier attempt at this very job has left."""
        job, store, scan = self.job, self.store, self.scan
        fitted = store.load("model") if own else None
        if fitted and own and own.get("model") != digest_of(fitted):
            fitted = None  # an overwritten result's, which a kill left behind
        if own and own["status"] == "complete":
            if fitted and self._is_whole(self._arrays(fitted)):
                log.info(f"{job.output} is already complete")
                return Result(store, own, self._effort(0, len(scan.blocks)))
            log.warning(f"Part of {job.output} is damaged, and will be redone")
            store.mark(self.header | {"model": own["model"]})
        elif own:
            log.info(f"Resuming {job.output}")

        state = self._input_state()
        scan, retained = self._staged(), None
        if fresh := fitted is None:
            fitted, retained = job.fit(scan)
        arrays = self._arrays(fitted)
        for choice in fitted.notes.choices * (job.command != "predict"):
            log.info(choice)
        if fresh or not arrays.intact():
            scan.lock.check()  # a result that is being overwritten has stayed whole until now
            store.mark(self.header | {"model": arrays.owner})
            store.lay_out(arrays, job.source, fitted)

        labelled = self._label(scan, retained, Labeller.of(fitted, job.options.top), arrays)
        if self._input_state() != state:
            raise InputError(
                f"{job.source.layout.name} changed while it was being read. Run again when it is at rest."
            )
        report = findings(job.command, job.source.layout, fitted, labelled.statistics, scan.executor.warnings)
        for warning in report["warnings"]:
            log.warning(warning)
        header = self.header | {"status": "complete", "model": arrays.owner}
        header["report"] = report | self._effort(labelled.labelled, labelled.reused)
        scan.lock.check()
        store.save("statistics", labelled.statistics)
        store.complete(header)
        return Result(store, header)

    def _is_whole(self, arrays: RowArrays) -> bool:
        return arrays.intact() and self.store.load("statistics") is not None and all_intact(self.scan, arrays)

    def _arrays(self, fitted: Fitted) -> RowArrays:
        shapes = trailing_shapes(fitted.n_clusters, self.job.options.top)
        return RowArrays(self.job.output, self.scan.blocks, shapes, digest_of(fitted))

    def _staged(self) -> Scan:
        source, blocks = self.scan.source, self.scan.blocks
        if not (reason := source.staging_reason(blocks)):
            return self.scan
        log.info(f"Staging the input once as Zarr inside the result: {reason}")
        return replace(
            self.scan, source=retried(source.staged)(self.store.work(self.header["run"]) / "input", blocks)
        )

    def _label(self, scan: Scan, retained: Source | None, labeller: Labeller, arrays: RowArrays) -> Labelled:
        if retained is None:
            return label_into(scan, labeller, arrays)
        with closing(Threads(1)) as here:
            return label_into(replace(scan, source=retained, executor=here), labeller, arrays)

    def _input_state(self) -> list[Any]:
        return [retried(_objects_at)(location) for location in self.job.source.layout.locations]

    def _effort(self, labelled: int, reused: int) -> dict[str, Any]:
        return {
            "blocks_labelled": labelled,
            "blocks_reused": reused,
            "seconds": round(time.monotonic() - self.job.began, 3),
            "peak_memory_bytes": peak_resident_bytes(),
            "projected_memory_bytes": self.job.resources.peak,
        }


def _objects_at(location: Location) -> Any:
    return objects_digest(location.entries())


def _existing(job: Job, header: dict[str, Any]) -> dict[str, Any] | None:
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
    if found["run"] == header["run"] or job.options.overwrite:
        return found
    before, now = found["options"], header["options"]
    if found["command"] != job.command:
        cause = f"by `bigfkc {found['command']}`"
    elif changed := [name for name in now if before.get(name) != now[name]]:
        cause = "with another " + listing("model" if name == "model" else flag(name) for name in changed)
    else:
        cause = "from another input, or the input has changed since"
    raise InputError(f"{job.output} holds a result made {cause}. Choose another output, or add --overwrite.")
