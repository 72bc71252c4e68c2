"""Marking the rows that repeat an earlier one, in a copy of a result."""

from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from bigfkc.engine.preparation import UnitLength
from bigfkc.engine.scan import Scan
from bigfkc.errors import InputError, join_names, translate_os_errors
from bigfkc.jobs.edit import plan_copy
from bigfkc.jobs.growth import reopen_input
from bigfkc.jobs.origin import open_stored_vectors
from bigfkc.jobs.result import Result, open_result
from bigfkc.jobs.run import choose_output, run_job
from bigfkc.options import DedupeOptions, Path, accepts_options
from bigfkc.runtime.executor import Progress, log
from bigfkc.storage.places.base import with_retries
from bigfkc.storage.places.location import Location, Memory, locate
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import Layout, Source

if TYPE_CHECKING:
    from distributed import Client

_DEFAULT_SIMILARITY = 0.95


@accepts_options(DedupeOptions)
def dedupe(
    result: Path | Result,
    output: Path | None = None,
    *,
    similarity: float | str | None = None,
    input: Any = None,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: "str | Client | None" = None,
    patience: float | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Find the rows that are equal or nearly equal to an earlier one. It needs the `tables` extra.

    Parameters
    ----------
    result : Result or path-like
        A complete result, which is left as it is.
    output : str or path-like, optional
        Where to write the new result. Without it, the result is held in memory.
    progress : Progress, optional
        Is told of each phase.

    Returns
    -------
    Result
        A copy with the array "duplicate_of", which has -1 for a row that is kept, and otherwise the number of
        the kept row that it repeats. Its report has "rows_duplicate".

    Raises
    ------
    InputError
        If an option must be changed, or the input has gone or changed.
    TemporaryError
        If the run was stopped or lost a resource. The same call resumes it.

    Examples
    --------
    >>> import bigfkc
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(600, centers=3, cluster_std=0.3, random_state=0)
    >>> X[599] = X[7]
    >>> clean = bigfkc.dedupe(bigfkc.cluster(X), input=X)
    >>> clean.report["rows_duplicate"], int(clean.array("duplicate_of")[599])
    (1, 7)
    """
    options = DedupeOptions.parse(DedupeOptions.pick_given(locals()))
    from bigfkc.engine.duplicates.search import estimate_search_memory

    earlier = open_result(result)
    location, options = choose_output(output, options)
    with translate_os_errors(), TemporaryDirectory(prefix="bigfkc-") as folder:
        source, cosine = _open_compared_rows(earlier, options)
        reader = ResultReader.open(earlier.store.location)
        changes = {"similarity": cosine or "exact"}
        search = estimate_search_memory(source, reader.blocks)
        job = plan_copy(earlier, earlier.model, options, location, changes, search)
        scratch = locate(folder) if isinstance(location, Memory) else None
        stage = partial(_search_rows, source, cosine, scratch)
        also_reads = (*job.also_reads, *source.layout.locations)
        return run_job(replace(job, command="dedupe", progress=progress, also_reads=also_reads, stage=stage))


def _open_compared_rows(result: Result, options: DedupeOptions) -> tuple[Source, float | None]:
    """Return the rows to compare, and the least cosine of two duplicates, or None if they must be equal."""
    similarity: float | str | None = options.similarity
    if result.report["embedding"] and similarity != "exact":
        source = open_stored_vectors(result)
    else:
        source = reopen_input(result, options.input, "dedupe")[1]
    similarity = similarity or _choose_similarity(result, source.layout)
    if isinstance(similarity, str):
        return source, None
    if source.layout.is_mixed:
        names = join_names(result.report["feature_kinds"])
        raise InputError(
            f"Rows with more than plain numbers have no cosine: {names}. Use --similarity exact."
        )
    return source, similarity


def _choose_similarity(result: Result, layout: Layout) -> float | str:
    is_compared_by_direction = result.model.preparation.find_step(UnitLength) and not layout.is_mixed
    if result.report["embedding"] or layout.is_list_column or is_compared_by_direction:
        log.info(f"similarity = {_DEFAULT_SIMILARITY}: the rows are embeddings, or are compared by direction")
        return _DEFAULT_SIMILARITY
    log.info("similarity = exact: the rows of a plain table or array may all point much the same way")
    return "exact"


def _search_rows(
    source: Source, cosine: float | None, scratch: Location | None, scan: Scan, work: Location
) -> Scan:
    """Return the scan of the earlier result, whose rows now come with their `duplicate_of`."""
    from bigfkc.engine.duplicates.search import find_duplicates

    assert isinstance(scan.source, ResultReader)
    work = scratch or work
    scan.executor.require_visible(source.layout.name, source.part(scan.blocks[0]).check_visible)
    if reason := source.staging_reason(scan.blocks):
        log.info(f"Staging the input once: {reason}")
        source = with_retries(source.stage)(work / "input", scan.blocks)
    found = find_duplicates(replace(scan, source=source), scan.source, cosine, work / "duplicates")
    return replace(scan, source=found)
