"""`--where` and `--within`: the rows that count, worked out once on the driver."""

from contextlib import suppress
from typing import Any

import numpy as np

from bigfkc.engine.inputs import RowTest, narrow_rows
from bigfkc.errors import InputError
from bigfkc.jobs.growth import arrange_like
from bigfkc.jobs.inventory import Inventory, compute_checksums
from bigfkc.jobs.origin import open_clustered_features
from bigfkc.jobs.relabelling import count_mismatches
from bigfkc.jobs.result import Result, open_result, require_cluster
from bigfkc.options import LabelOptions, ResourceOptions
from bigfkc.runtime.executor import log
from bigfkc.storage.parts import InputPart
from bigfkc.storage.places.base import is_unchanged
from bigfkc.storage.places.location import Location, locate
from bigfkc.storage.results.reader import ResultReader
from bigfkc.storage.source import Source

_MAX_OVERRULED_SHARE = 0.05  # of a result's labels that its model may fail to give again, if any may


def narrow_source(data: Any, source: Source, options: LabelOptions) -> Source:
    """Return the same source, with the other rows left out as a mask leaves them out."""
    if not options.where and not options.within:
        return source
    tests: dict[str, RowTest] = {}
    if options.within:
        path, _, clusters = options.within.rpartition(":")
        earlier = open_result(path)
        source = _check_same_rows(earlier, data, source, options)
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


def _check_same_rows(earlier: Result, data: Any, source: Source, options: LabelOptions) -> Source:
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
    has_same_rows = _compare_rows(earlier, data, options)
    if has_same_rows is None:
        doubt = f"{earlier.path} may be of another input. --within takes its rows to be these, in this order."
        return source.with_layout(warnings=(*layout.warnings, doubt))
    if not has_same_rows:
        raise InputError(
            f"--within {earlier.path} was made from other rows than those of {layout.name}, or from another "
            "order of them. Label this input with `bigfkc predict`, and give that result."
        )
    return source


def _compare_rows(earlier: Result, data: Any, options: LabelOptions) -> bool | None:
    """Tell whether every row has the earlier result's checksum, or else gets its label again.

    Returns None if the earlier model cannot read the input.
    """
    resources = {name: getattr(options, name) for name in ResourceOptions.model_fields}
    inventory = Inventory.load(earlier.store)
    with suppress(InputError):
        if inventory and inventory.checksums.all():
            source = open_clustered_features(earlier, data).as_stored()
            if (compute_checksums(source, inventory.segments.bounds) == inventory.checksums).all():
                return True
        length = earlier.labels.shape[0]
        part = data if isinstance(data, InputPart) else InputPart(data, 0, length, length)
        (n_other,) = count_mismatches(earlier, part, np.array([0, length]), resources, labels_only=True)
        is_reproducible = (not inventory or inventory.is_reproducible) and not earlier.model.hints.kinds
        return bool(n_other <= (0 if is_reproducible else _MAX_OVERRULED_SHARE * earlier.labels.size))
    return None
