"""Saying what each cluster of a result is.

MERGED descriptions.areas: The ground that a pixel covers.
"""

import math
import operator
import os
from collections.abc import Sequence
from typing import Any

from bigfkc.descriptions.levels import Levels, coarse_level_of
from bigfkc.descriptions.naming import names_of
from bigfkc.descriptions.survey import Survey, survey
from bigfkc.descriptions.wording import feature_labels
from bigfkc.errors import InputError, explained_faults
from bigfkc.jobs.result import Result, open_result
from bigfkc.options import ResourceOptions
from bigfkc.runtime.executor import Progress
from bigfkc.storage.results.reader import ResultReader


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
        Describe the tree's cut into this many clusters, instead of the result's own. Above 4,096
        clusters the default is 100.
    input
        The rows that were clustered, in the same order, if they have moved or were in memory.
    memory, workers, scheduler
        As for `cluster`. They never change the answer.
    progress
        Is told of each pass.

    Returns
    -------
    What `bigfkc describe --json` prints. Under "clusters" is an entry for each cluster, in order, with its
    `name`, `size`, `share`, `stability`, `certainty`, `traits`, and its `typical`, `borderline` and
    `outlying` rows; on a projected grid also its `area_m2`, and with `batch` its `batches`.
    Under "structure" is the fit's verdict, and under
    "warnings" anything that limits the description.
    """
    opened = open_result(result)
    options = ResourceOptions.parse({"memory": memory, "workers": workers, "scheduler": scheduler})
    with explained_faults():
        coarse = coarse_level_of(opened) if level is None else None
        level = coarse or level
        levels = Levels.of(opened, asked_levels(level))
        found = survey(opened, names_in(using), levels, input, options, progress or Progress())
        (described,) = levels.tables
        freed = set(opened.report.get("freed") or () if level is None else range(described, levels.n_own))
        caveats = [coarse and coarse_caveat(opened, coarse), certainty_caveat(found, described)]
        return {
            "clusters": [c for c in clusters_of(opened, found, described) if c["cluster"] not in freed],
            "structure": opened.report.get("structure"),
            "warnings": [*found.warnings, *filter(None, caveats)],
        }


def clusters_of(result: Result, found: Survey, level: int) -> list[dict[str, Any]]:
    evidence, area = found.evidence, pixel_area(found.stored)
    sizes, traits = evidence.sizes(level), evidence.traits(level)
    has_certainty = evidence.levels.has_certainty(level)
    for trait in (trait for own in traits for trait in own):
        (trait["label"],) = feature_labels([trait["column"]], on_grid=len(found.stored.labels.shape) > 1)
    # Given names and stabilities are those of the result's own clusters, and of no other level's.
    own_numbers = evidence.levels.own_numbers(level)
    given, stabilities = (
        {cluster: figures[own] for cluster, own in own_numbers.items()} if figures else {}
        for figures in map(result.report.get, ("names", "stability"))
    )
    mixes = result.report.get("batch_shares") or {}
    made = names_of({c: own for c, own in enumerate(traits) if sizes[c] and given.get(c) is None})
    return [
        {
            "cluster": cluster,
            "name": made.get(cluster) or given.get(cluster) or "no rows",
            "size": size,
            "share": size / max(1, int(sizes.sum())),
            **({} if area is None else {"area_m2": size * area}),
            **({"batches": _mix(mixes, own_numbers.get(cluster))} if mixes else {}),
            "stability": stabilities.get(cluster),
            "certainty": evidence.picks.certainty(level, cluster, size) if has_certainty[cluster] else None,
            "traits": traits[cluster],
            **evidence.examples(level, cluster, traits[cluster]),
        }
        for cluster, size in enumerate(sizes.tolist())
    ]


def _mix(shares: dict[str, list[float | None]], cluster: int | None) -> dict[str, float] | None:
    """The batches of one of the result's own clusters, the largest share first."""
    if cluster is None:
        return None
    own = {name: share for name, by_cluster in shares.items() if (share := by_cluster[cluster])}
    return dict(sorted(own.items(), key=lambda item: -item[1])) or None


def coarse_caveat(result: Result, level: int) -> str:
    return (
        f"There are {result.report['n_clusters']:,} clusters, so this is their tree's cut into {level:,}. "
        f"Choose another with --level; export --level {level} gives each row's."
    )


def certainty_caveat(found: Survey, level: int) -> str | None:
    """Why the certainty at this level is too low, if it may be."""
    levels, kept = found.evidence.levels, found.stored.arrays.get("membership_clusters")
    if kept is None or kept.shape[-1] >= levels.n_own or level >= levels.own_level:
        return None
    return (
        f"The result keeps only each row's top {kept.shape[-1]} memberships, so the certainty of joined "
        "clusters may be too low. Predict again with a larger --top for the whole sums."
    )


def names_in(using: str | Sequence[str] | None) -> list[str]:
    names = [name.strip() for name in using.split(",")] if isinstance(using, str) else using or ()
    return list(dict.fromkeys(filter(None, map(str, names))))


def asked_levels(level: Any) -> list[int]:
    try:
        return [] if level is None else [operator.index(level)]
    except TypeError:
        raise InputError(f"--level cannot be {level!r}. Give a whole number of clusters.") from None


def pixel_area(result: ResultReader) -> float | None:
    """In square metres of the projection; None unless the rows are the pixels of an even, projected grid.

    It is divided by the length of any other axis, so that a cube's areas are their means over time.
    """
    grid, mapping = result.labels.shape, result.labels.attrs.get("grid_mapping")
    if len(grid) < 2 or mapping is None:
        return None
    try:
        from bigfkc.storage.formats.gdal import Georeference

        place = Georeference.of(grid, result.dims, result.arrays, mapping)
    except InputError:  # uneven coordinates, or no rasterio to read the CRS with
        return None
    if not (place.transform and place.crs and place.crs.is_projected):
        return None
    layers = math.prod(grid) // (grid[place.down] * grid[place.across])
    return abs(place.transform.determinant) * place.crs.linear_units_factor[1] ** 2 / layers
