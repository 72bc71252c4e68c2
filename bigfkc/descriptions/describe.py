"""The `describe` function, which says what each cluster of a result is."""

import math
import operator
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bigfkc.descriptions.levels import Levels, choose_coarse_level
from bigfkc.descriptions.naming import name_clusters
from bigfkc.descriptions.survey import Survey, run_survey
from bigfkc.descriptions.wording import make_feature_labels
from bigfkc.errors import BigfkcError, InputError, translate_os_errors
from bigfkc.jobs.result import Result, open_result
from bigfkc.options import ResourceOptions
from bigfkc.runtime.executor import Progress
from bigfkc.storage.results.reader import ResultReader

# Up to these sizes, a description takes about a second.
_MAX_QUICK_ROWS = 200_000
_MAX_QUICK_CLUSTERS = 300
_MAX_QUICK_VALUES = 2**24
_MAX_QUICK_WIDTH = 1000  # Wider rows are mostly sparse.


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
    result : Result, str or path-like
        A complete result, or its path.
    using : str or list of str, optional
        Columns of the input, clustered or not, or arrays such as AnnData's `X`: a list, or names separated
        by commas. The default is the clustered features.
    level : int, optional
        Describe the tree's cut into this many clusters, instead of the result's own. Above 4,096
        clusters the default is 100.
    input : path-like, array-like or frame, optional
        The rows that were clustered, in the same order, if they have moved or were in memory.
    memory : int or str, optional
        The memory budget, as for `cluster`. It never changes the answer.
    workers : int, optional
        The most workers, as for `cluster`.
    scheduler : str or Client, optional
        Where to work, as for `cluster`.
    progress : Progress, optional
        Is told of each pass.

    Returns
    -------
    dict
        What `bigfkc describe --json` prints. Under "clusters" is an entry for each cluster, in order, with
        its `name`, `size`, `share`, `stability`, `certainty`, `traits`, and its `typical`, `borderline` and
        `outlying` rows; on a projected grid also its `area_m2`, and with `batch` its `batches`. Under
        "structure" is the fit's verdict, and under "warnings" anything that limits the description.

    Raises
    ------
    InputError
        If a column or the level does not exist, or the columns need an input that cannot be read again.

    Examples
    --------
    >>> import bigfkc
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(600, centers=3, cluster_std=0.3, random_state=0)
    >>> result = bigfkc.cluster(X, "clusters.zarr")
    >>> [cluster["size"] for cluster in bigfkc.describe(result, input=X)["clusters"]]
    [200, 200, 200]
    """
    opened = open_result(result)
    options = ResourceOptions.parse({"memory": memory, "workers": workers, "scheduler": scheduler})
    with translate_os_errors():
        coarse_level = choose_coarse_level(opened) if level is None else None
        level = coarse_level or level
        levels = Levels.from_result(opened, parse_level(level))
        survey = run_survey(opened, parse_using(using), levels, input, options, progress or Progress())
        (described_level,) = levels.tables

        # Cluster numbers that an edit has freed are left out.
        if level is None:
            freed = set(opened.report.get("freed") or ())
        else:
            freed = set(range(described_level, levels.n_fitted))
        warnings = list(survey.warnings)
        if coarse_level:
            warnings.append(explain_coarse_level(opened, coarse_level))
        if caveat := explain_low_certainty(survey, described_level):
            warnings.append(caveat)
        entries = describe_clusters(opened, survey, described_level)
        return {
            "clusters": [entry for entry in entries if entry["cluster"] not in freed],
            "structure": opened.report.get("structure"),
            "warnings": warnings,
        }


def list_names(result: Result, **options: Any) -> list[str | None]:
    """Return each cluster's given name, or else the one that `describe` gives with these options."""
    names = list(result.report["names"])
    for entry in describe(result, **options)["clusters"]:
        if entry["size"]:
            names[entry["cluster"]] = entry["name"]
    return names


def name_clusters_if_quick(path: str, **resources: Any) -> list[str | None]:
    """Return the names for the summary of a run. Only given names are known of a large result."""
    result = open_result(path)
    report = result.report
    is_quick = report["rows"] <= _MAX_QUICK_ROWS and report["n_clusters"] <= _MAX_QUICK_CLUSTERS
    if is_quick and report["rows"] * min(report["n_features"], _MAX_QUICK_WIDTH) <= _MAX_QUICK_VALUES:
        with suppress(BigfkcError):  # The run has succeeded, even if its budget leaves no room for names.
            return list_names(result, scheduler="threads", **resources)
    return report["names"]


def describe_clusters(result: Result, survey: Survey, level: int) -> list[dict[str, Any]]:
    """Return an entry for each cluster at this level, with the keys that docs/describe.md lists."""
    evidence = survey.evidence
    pixel_area = measure_pixel_area(survey.reader)
    sizes = evidence.count_rows(level)
    has_certainty = evidence.levels.has_certainty(level)
    traits = evidence.find_traits(level)
    on_grid = len(survey.reader.labels.shape) > 1
    for cluster_traits in traits:
        for trait in cluster_traits:
            (trait["label"],) = make_feature_labels([trait["column"]], on_grid=on_grid)

    # The report's names, stabilities and batches apply to the clusters that this level leaves as they are.
    fitted_numbers = evidence.levels.map_to_fitted(level)
    given_names = _renumber(result.report.get("names"), fitted_numbers)
    stabilities = _renumber(result.report.get("stability"), fitted_numbers)
    batch_shares = result.report.get("batch_shares")
    unnamed = [c for c in range(len(traits)) if sizes[c] and given_names.get(c) is None]
    candidates = [evidence.gather_candidates(level, cluster) for cluster in range(len(traits))]
    tests = {cluster: candidates[cluster].go_together for cluster in unnamed}
    made_names = name_clusters({cluster: traits[cluster] for cluster in unnamed}, tests)

    entries = []
    for cluster, size in enumerate(sizes.tolist()):
        entry = {
            "cluster": cluster,
            "name": made_names.get(cluster) or given_names.get(cluster) or "no rows",
            "size": size,
            "share": size / max(1, int(sizes.sum())),
        }
        if pixel_area is not None:
            entry["area_m2"] = size * pixel_area
        if batch_shares:
            entry["batches"] = _rank_batches(batch_shares, fitted_numbers.get(cluster))
        entry["stability"] = stabilities.get(cluster)
        entry["certainty"] = (
            evidence.picks.average_certainty(level, cluster, size) if has_certainty[cluster] else None
        )
        entry["traits"] = traits[cluster]
        entries.append(entry | evidence.choose_examples(level, cluster, traits[cluster], candidates[cluster]))
    return entries


def explain_coarse_level(result: Result, level: int) -> str:
    return (
        f"There are {result.report['n_clusters']:,} clusters, so this is their tree's cut into {level:,}. "
        f"Choose another with --level; export --level {level} gives each row's."
    )


def explain_low_certainty(survey: Survey, level: int) -> str | None:
    """Return a warning if the certainty at this level may be too low, or else None."""
    levels = survey.evidence.levels
    listed = survey.reader.arrays.get("membership_clusters")
    if listed is None or listed.shape[-1] >= levels.n_fitted or level >= levels.fitted_level:
        return None
    return (
        f"The result keeps only each row's top {listed.shape[-1]} memberships, so the certainty of joined "
        "clusters may be too low. Predict again with a larger --top for the whole sums."
    )


def parse_using(using: str | Sequence[str] | None) -> list[str]:
    """Return the distinct names in the `using` option, in order."""
    names = [name.strip() for name in using.split(",")] if isinstance(using, str) else using or ()
    return list(dict.fromkeys(filter(None, map(str, names))))


def parse_level(level: Any) -> list[int]:
    """Return the `level` option as a list of cuts, which is empty if the option was not given."""
    try:
        return [] if level is None else [operator.index(level)]
    except TypeError:
        raise InputError(f"--level cannot be {level!r}. Give a whole number of clusters.") from None


def _renumber(values: list[Any] | None, fitted_numbers: dict[int, int]) -> dict[int, Any]:
    """Key a list of the report, which has a value for each fitted cluster, by the described clusters."""
    return {cluster: values[fitted] for cluster, fitted in fitted_numbers.items()} if values else {}


def _rank_batches(
    batch_shares: dict[str, list[float | None]], cluster: int | None
) -> dict[str, float] | None:
    """Return each batch's share of a fitted cluster, the largest first."""
    if cluster is None:
        return None
    shares = {batch: share for batch, by_cluster in batch_shares.items() if (share := by_cluster[cluster])}
    return dict(sorted(shares.items(), key=lambda item: -item[1])) or None


def measure_pixel_area(reader: ResultReader) -> float | None:
    """Return a pixel's area in square metres of the projection, or None without an even, projected grid.

    The area is divided by the length of any other axis, so that a cube's areas are their means over time.
    """
    grid = reader.labels.shape
    grid_mapping = reader.labels.attrs.get("grid_mapping")
    if len(grid) < 2 or grid_mapping is None:
        return None
    try:
        from bigfkc.storage.formats.gdal import Georeference

        georeference = Georeference.from_coordinates(grid, reader.dims, reader.arrays, grid_mapping)
    except InputError:  # The coordinates are uneven, or rasterio is not there to read the CRS.
        return None
    transform, crs = georeference.transform, georeference.crs
    if not (transform and crs and crs.is_projected):
        return None
    n_layers = math.prod(grid) // (grid[georeference.down] * grid[georeference.across])
    return abs(transform.determinant) * crs.linear_units_factor[1] ** 2 / n_layers
