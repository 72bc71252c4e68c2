"""Saying what each cluster of a result is."""

import operator
import os
from collections.abc import Sequence
from typing import Any

from bigfkc.descriptions.areas import pixel_area
from bigfkc.descriptions.survey import Survey, levels_of, survey
from bigfkc.errors import InputError
from bigfkc.jobs.faults import explained_faults
from bigfkc.jobs.result import Result, open_result
from bigfkc.options import ResourceOptions
from bigfkc.runtime.progress import Progress


def describe(
    result: str | os.PathLike[str] | Result,
    *,
    using: str | Sequence[str] = (),
    level: int | None = None,
    input: Any = None,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Say what sets each cluster apart, and which rows show it.

    Parameters
    ----------
    result
        A complete result, or its path.
    using
        Columns of the input, clustered or not, or arrays such as AnnData's `X`: a list, or names separated
        by commas. The default is the clustered features.
    level
        Describe the tree's cut into this many clusters, instead of the result's own.
    input
        The rows that were clustered, in the same order, if they have moved or were in memory.
    memory, workers, scheduler
        As for `cluster`. They never change the answer.
    progress
        Is told of each pass.

    Returns
    -------
    What `bigfkc describe --json` prints. Under "clusters" is an entry for each cluster, in order, with its
    `name`, `size`, `share`, `traits`, and its `typical`, `borderline` and `outlying` rows; on a projected
    grid also its `area_m2`. Under "warnings" is anything that limits the description.
    """
    opened = open_result(result)
    options = ResourceOptions.parse({"memory": memory, "workers": workers, "scheduler": scheduler})
    with explained_faults():
        levels = levels_of(opened, asked_levels(level))
        found = survey(opened, names_in(using), levels, input, options, progress or Progress())
        return {"clusters": clusters_of(found, levels.finest), "warnings": list(found.warnings)}


def clusters_of(found: Survey, level: int) -> list[dict[str, Any]]:
    clusters = found.evidence.clusters(level)
    if (area := pixel_area(found.stored)) is None:
        return clusters
    return [cluster | {"area_m2": cluster["size"] * area} for cluster in clusters]


def names_in(using: str | Sequence[str] | None) -> list[str]:
    names = [name.strip() for name in using.split(",")] if isinstance(using, str) else using or ()
    return list(dict.fromkeys(filter(None, map(str, names))))


def asked_levels(level: Any) -> list[int]:
    try:
        return [] if level is None else [operator.index(level)]
    except TypeError:
        raise InputError(f"--level cannot be {level!r}. Give a whole number of clusters.") from None
