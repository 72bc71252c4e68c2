"""`--where` and `--within`: the rows that count, worked out once on the driver."""

from contextlib import suppress
from typing import Any

import numpy as np

from bigfkc.engine.drift.reference import predict_labels
from bigfkc.engine.inputs import RowTest, narrow_rows
from bigfkc.engine.reading import BlockRange
from bigfkc.errors import InputError
from bigfkc.jobs.growth import arrange_like, reopen_input
from bigfkc.jobs.result import Result, open_result, require_cluster
from bigfkc.options import LabelOptions
from bigfkc.runtime.executor import log
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.places.base import is_unchanged
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.row_codes import choose_tiling
from bigfkc.storage.source import Source

_PROBED_ROWS = 512
_MIN_AGREEMENT = 0.8  # the share of the probed rows that the earlier model must label as it did


def narrow_source(data: Any, source: Source, options: LabelOptions) -> Source:
    """Return the same source, with the other rows left out as a mask leaves them out."""
    if not options.where and not options.within:
        return source
    tests: dict[str, RowTest] = {}
    if options.within:
        path, _, clusters = options.within.rpartition(":")
        earlier = open_result(path)
        source = _check_same_rows(earlier, data, source)
        numbers = [int(cluster) for cluster in clusters.split(",")]
        tests[f"--within {earlier.path}:{clusters}"] = _test_clusters(earlier, numbers)
    source = narrow_rows(data, source, options, tests)
    if not source.layout.n_inside:
        conditions = [*(f"--where {text!r}" for text in options.where or ()), *tests]
        raise InputError(
            f"No row of {source.layout.name} meets {' and '.join(conditions)}. Check the values and their "
            "letter case, or leave a condition out."
        )
    log.info(source.layout.notes[-1])
    return source


def order_rows(data: Any, options: LabelOptions) -> Any:
    """Return the input with its files in the order of the result that `--within` reads, if there is one."""
    return arrange_like(open_result(options.within.rpartition(":")[0]), data) if options.within else data


def within_locations(options: LabelOptions) -> tuple[Location, ...]:
    """Return the result that `--within` reads, if any."""
    return (locate(options.within.rpartition(":")[0]),) if options.within else ()


def _test_clusters(earlier: Result, clusters: list[int]) -> RowTest:
    for cluster in clusters:
        require_cluster(earlier, cluster, "--within")
    stored = ResultReader.open(earlier.store.location, ["labels"])
    return lambda box: np.isin(stored.read_array("labels", box), clusters)


def _check_same_rows(earlier: Result, data: Any, source: Source) -> Source:
    """Refuse other rows than the earlier result's. A copy will do, with a warning if it cannot be told."""
    layout = source.layout
    grid = earlier.labels.shape
    recorded = earlier.header["input"]["fingerprint"]
    if layout.grid != grid:
        raise InputError(
            f"--within {earlier.path} has rows of the shape {grid}, but {layout.name} has {layout.grid}. "
            "Give a result of this very input."
        )
    if layout.locations and is_unchanged(recorded.get("objects"), layout.fingerprint.get("objects")):
        return source
    agreement = _measure_agreement(earlier, data)
    if agreement is None:
        doubt = f"{earlier.path} may be of another input. --within takes its rows to be these, in this order."
        return source.with_layout(warnings=(*layout.warnings, doubt))
    if agreement < _MIN_AGREEMENT:
        raise InputError(
            f"--within {earlier.path} was made from other rows than those of {layout.name}, or from another "
            "order of them. Label this input with `bigfkc predict`, and give that result."
        )
    return source


def _measure_agreement(earlier: Result, data: Any) -> float | None:
    """Return the share of the input's first rows to which the earlier model gives their stored labels.

    Returns None if the model cannot read them, or labelled none of them.
    """
    with suppress(InputError):
        fitted = earlier.model
        source = reopen_input(earlier, data, "--within")[1]
        layout = source.layout
        blocks = Blocks.from_chunks(layout.grid, layout.chunks, min(_PROBED_ROWS, choose_tiling(layout).rows))
        rows = BlockRange(range(1), blocks, (source,), refuse_missing=False).read(0)
        stored = earlier.labels[blocks[0].slices].ravel()[blocks[0].locate_rows(rows.numbers, layout.grid)]
        labelled = stored >= 0
        if layout.n_features == fitted.n_features and labelled.any():
            labels = predict_labels(fitted.model, fitted.preparation(rows[labelled].values))
            return float(np.mean(labels == stored[labelled]))
    return None
