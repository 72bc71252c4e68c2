"""`--where` and `--within`: the rows that count, worked out once on the driver."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from bigfkc.engine.drift.reference import labels_of
from bigfkc.engine.inputs import selection_for
from bigfkc.engine.reading import BlockRange
from bigfkc.errors import InputError
from bigfkc.jobs.origin import clustered_input
from bigfkc.jobs.result import Result, open_result, require_cluster
from bigfkc.options import LabelOptions
from bigfkc.runtime.executor import log
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.dataset import with_mask
from bigfkc.storage.places.base import unchanged
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.row_codes import RowCodes, tiling_of
from bigfkc.storage.source import Source
from bigfkc.values import Array

_PROBED_ROWS, _AGREEING = 512, 0.8


def narrowed(data: Any, source: Source, options: LabelOptions) -> Source:
    """The same source, with the other rows left out as a mask leaves them out."""
    if not options.where and not options.within:
        return source
    tests: list[Callable[[Box], Array]] = [source.inside]
    asked, library_bytes = [f"--where {text!r}" for text in options.where or ()], 0
    if options.where:
        from bigfkc.storage.columns import open_column
        from bigfkc.storage.conditions import Condition

        for condition in map(Condition.parse, options.where):
            column = open_column(data, selection_for(options), source.layout, condition.column, "--where")
            tests.append(condition.test(column))
            library_bytes = column.library_bytes
    if options.within:
        path, _, clusters = options.within.rpartition(":")
        earlier = open_result(path)
        source = _checked_against(earlier, data, source)
        tests.append(_in_clusters(earlier, [int(cluster) for cluster in clusters.split(",")]))
        asked.append(f"--within {earlier.path}:{clusters}")
    inside = RowCodes.of(tiling_of(source.layout), lambda box: np.all([t(box) for t in tests], axis=0), bool)
    if not inside.tiles:
        raise InputError(
            f"No row of {source.layout.name} meets {' and '.join(asked)}. Check the values and their letter "
            "case, or leave a condition out."
        )
    source = with_mask(source, inside, f"meet {' and '.join(asked)}", library_bytes)
    log.info(source.layout.notes[-1])
    return source


def results_read(options: LabelOptions) -> tuple[Location, ...]:
    return (locate(options.within.rpartition(":")[0]),) if options.within else ()


def _in_clusters(earlier: Result, clusters: list[int]) -> Callable[[Box], Array]:
    for cluster in clusters:
        require_cluster(earlier, cluster, "--within")
    stored = ResultReader.open(earlier.store.location, ["labels"])
    return lambda box: np.isin(stored.read_array("labels", box), clusters)


def _checked_against(earlier: Result, data: Any, source: Source) -> Source:
    """Refuse other rows than the earlier result's. A copy will do, with a warning if it cannot be told."""
    layout, grid, recorded = source.layout, earlier.labels.shape, earlier.header["input"]["fingerprint"]
    if layout.grid != grid:
        raise InputError(
            f"--within {earlier.path} has rows of the shape {grid}, but {layout.name} has {layout.grid}. "
            "Give a result of this very input."
        )
    if layout.locations and unchanged(recorded.get("objects"), layout.fingerprint.get("objects")):
        return source
    if (agreeing := _share_labelled_alike(earlier, data)) is None:
        doubt = f"{earlier.path} may be of another input. --within takes its rows to be these, in this order."
        return source.described(warnings=(*layout.warnings, doubt))
    if agreeing < _AGREEING:
        raise InputError(
            f"--within {earlier.path} was made from other rows than those of {layout.name}, or from another "
            "order of them. Label this input with `bigfkc predict`, and give that result."
        )
    return source


def _share_labelled_alike(earlier: Result, data: Any) -> float | None:
    """Of the input's first rows, by the earlier model. None if it cannot read them, or labelled none."""
    with suppress(InputError):
        fitted, source = earlier.model, clustered_input(earlier, data, "--within")[1]
        layout = source.layout
        blocks = Blocks.following(layout.grid, layout.chunks, min(_PROBED_ROWS, tiling_of(layout).rows))
        rows = BlockRange(range(1), blocks, (source,), refuse_missing=False).read(0)
        stored = earlier.labels[blocks[0].slices].ravel()[blocks[0].positions(rows.numbers, layout.grid)]
        if layout.n_features == fitted.n_features and (labelled := stored >= 0).any():
            found = labels_of(fitted.model, fitted.preparation(rows[labelled].values))
            return float(np.mean(found == stored[labelled]))
    return None
