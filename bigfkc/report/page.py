"""The `write_report` function, and the values that it gathers from a result for the templates.

For each level there are cards and a summary of certainty. The tree, the drift and the account of the fit
belong to the whole page.
"""

import base64
import hashlib
import os
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.descriptions.describe import (
    describe_clusters,
    explain_coarse_level,
    explain_low_certainty,
    parse_level,
    parse_using,
)
from bigfkc.descriptions.evidence import Evidence
from bigfkc.descriptions.levels import Levels, choose_coarse_level, find_fitted_level
from bigfkc.descriptions.picking import EXAMPLE_KINDS
from bigfkc.descriptions.survey import Survey, run_survey
from bigfkc.descriptions.wording import (
    Trait,
    format_area,
    format_example,
    format_number,
    format_percent,
    format_trait,
    format_trait_figures,
    format_verdict,
    is_stop_word,
    make_feature_labels,
    shorten,
)
from bigfkc.engine.drift.reference import ScoredRows, thin_by_cluster
from bigfkc.engine.edited import extract_labels
from bigfkc.engine.fitted import Fitted
from bigfkc.errors import InputError, import_optional, translate_os_errors
from bigfkc.jobs.result import Result, load_model_if_available, open_result
from bigfkc.options import ResourceOptions
from bigfkc.report.charts import plot_curve, plot_histogram
from bigfkc.report.points import SIDE, build_points
from bigfkc.report.scene import build_scene, plot_spectra
from bigfkc.runtime.executor import Progress
from bigfkc.runtime.local import one_blas_thread
from bigfkc.storage.export.files import make_palette, replace_atomically
from bigfkc.storage.places.location import locate
from bigfkc.values import Array

_Card = dict[str, Any]  # a cluster's description, as the page shows it

_MAX_CARDS = 2000  # A level that was not requested is left out if the page would have more cards than this.
_MAX_FULL_CARDS = 300  # With more cards on the page, each one says less.
_MAX_NAME_CHARACTERS = 200
_MAX_HOVER_CHARACTERS = 140
_MAX_SHIFTS = 8
_MAX_OVERLAPS = 6
_MIN_OVERLAP = 0.01
_OVERLAP_POINTS = 2000
_MAX_TABLE_CELLS = 400
_MAX_TABLE_COLUMNS = 20
_FIRM_MEMBERSHIP = 0.8
_SCRIPTS = ("state", "search", "edits", "viewer", "map", "scene", "controls")
_FILTERS = {
    "area": format_area,
    "detail": format_trait_figures,
    "number": format_number,
    "percent": format_percent,
    "phrase": format_trait,
    "shorten": shorten,
}
_INDICES = {
    "normalised_partition_coefficient": ("Partition coefficient, normalised", "1 is crisp; 0 has collapsed"),
    "partition_coefficient": ("Partition coefficient", "the mean of Σ u², from 1/k to 1"),
    "partition_entropy": ("Partition entropy", "0 is crisp; ln k has collapsed"),
    "xie_beni": ("Kernel Xie-Beni", "spread over the smallest gap between centres; lower is better"),
    "fuzzy_silhouette": ("Fuzzy silhouette", "-1 to 1; Euclidean, so it undervalues rings and bands"),
    "objective": ("Objective", "Σ w u^m d² over all rows"),
}


def write_report(
    result: str | os.PathLike[str] | Result,
    file: str | os.PathLike[str],
    *,
    using: str | Sequence[str] = (),
    level: int | None = None,
    input: Any = None,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> None:
    """Write one HTML page, which needs no network, about what the clusters are and whether to trust them.

    Parameters
    ----------
    result : Result, str or path-like
        A complete result, or its path.
    file : str or path-like
        The page to write, whose name must end in .html.
    using : str or list of str, optional
        The columns or arrays that describe the clusters, as for `describe`.
    level : int, optional
        The cut of the tree that the page opens at.
    input : path-like, array-like or frame, optional
        The rows that were clustered, in the same order, if they have moved or were in memory.
    memory : int or str, optional
        The memory budget, as for `cluster`.
    workers : int, optional
        The most workers, as for `cluster`.
    scheduler : str or Client, optional
        Where to work, as for `cluster`.
    progress : Progress, optional
        Is told of each pass.

    Raises
    ------
    InputError
        If the file's name, a column or the level must be changed, or the `report` extra is not installed.

    Examples
    --------
    >>> import bigfkc
    >>> from sklearn.datasets import make_blobs
    >>> X, _ = make_blobs(600, centers=3, cluster_std=0.3, random_state=0)
    >>> result = bigfkc.cluster(X, "clusters.zarr")
    >>> bigfkc.write_report(result, "clusters.html", input=X)
    """
    environment = _make_environment()
    opened = open_result(result)
    target = Path(file).expanduser().absolute()
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"{target} is not the name of an HTML file. End it with .html.")
    options = ResourceOptions.parse({"memory": memory, "workers": workers, "scheduler": scheduler})
    # The page's security policy lets the script with this digest run and no other, whatever the data holds.
    script = "".join(environment.loader.get_source(environment, f"scripts/{name}.js")[0] for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    with translate_os_errors():
        coarse_level = choose_coarse_level(opened)
        cuts = _choose_levels(opened, parse_level(level), coarse_level)
        levels = Levels.from_result(opened, cuts, with_fitted=not coarse_level)
        progress = progress or Progress()
        opening_level = level or coarse_level or levels.fitted_level
        survey = run_survey(
            opened, parse_using(using), levels, input, options, progress, page_level=opening_level
        )
        context = _build_context(opened, survey, opening_level) | summarise_fit(opened)
        page = environment.get_template("page.html.jinja").render(context, script=script, digest=digest)
        target.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(locate(target)) as path:
            path.write_bytes(page.encode(errors="replace"))


def _make_environment() -> Any:
    jinja2 = import_optional("jinja2", "report")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(_FILTERS)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _choose_levels(result: Result, requested: list[int], coarse_level: int | None) -> list[int]:
    """Return the cuts of the tree that the page can switch between."""
    if (tree := result.tree) is None:
        return requested
    k = coarse_level or find_fitted_level(tree.labels)
    shown = {k, *requested}
    # A tree is worth a look even where no other level stands out.
    fallback = {max(2, round(k**0.5)), min(2 * k, tree.n_leaves)}
    for level in sorted(set(tree.levels) - {k}) or fallback:
        if level <= tree.n_leaves and sum(shown | {level}) <= _MAX_CARDS:
            shown.add(int(level))
    return sorted(shown)


def _build_context(result: Result, survey: Survey, opening_level: int) -> dict[str, Any]:
    """Return the templates' variables about the clusters. The page's script gets the one named "data"."""
    report, evidence = result.report, survey.evidence
    levels = evidence.levels
    with one_blas_thread():  # Sums over threads would round differently from run to run.
        points = build_points(survey, load_model_if_available(result))
    if points and points["rows"] and evidence.columns:
        points["texts"] = _format_hover_texts(evidence, points["rows"])

    input_name = report["input"].rstrip("/").rpartition("/")[2]
    cards, shown, certainty, level_data = {}, {}, {}, {}
    for level in levels.tables:
        cards[level] = _make_cards(describe_clusters(result, survey, level), sum(levels.tables))
        shown[level] = sorted((card for card in cards[level] if card["size"]), key=lambda card: -card["size"])
        certainty[level] = _summarise_certainty(survey, report, level)
        noun = "cluster" if len(shown[level]) == 1 else "clusters"
        level_data[level] = {
            "title": f"{len(shown[level]):,} {noun} in {input_name}",
            "summary": certainty[level]["sentence"],
            "parents": levels.find_parents(level).tolist(),
            "names": [card["name"] for card in cards[level]],
            "colours": [card["colour"] for card in cards[level]],
            "hasCertainty": levels.has_certainty(level).astype(int).tolist(),
        }

    has_fitted_level = levels.fitted_level in levels.tables
    warnings = [*survey.warnings, *report["warnings"]]
    if not has_fitted_level:
        warnings.append(explain_coarse_level(result, opening_level))
    drift = report.get("drift")
    return {
        "report": report,
        "name": input_name,
        "verdict": format_verdict(report["structure"], report["stability"] or (), report["cluster_sizes"]),
        "warnings": warnings,
        "unnamed": not evidence.columns
        and all(a.names and a.names[0].endswith("[0]") for a in evidence.arrays),
        "opening": opening_level,
        "cards": cards,
        "shown": shown,
        "certainty": certainty,
        "tree": _lay_out_tree(evidence, cards) if len(cards) > 1 else None,
        "spectra": {level: chart for level in cards if (chart := plot_spectra(survey, level))},
        "missing": _group_missing(survey),
        "input_read": evidence.has_input,
        "drift": drift,
        "shifts": _find_shifts(drift or {}, cards.get(levels.fitted_level, [])),
        "new_clusters": report.get("new_clusters") or [],
        "data": {
            "result": result.path,
            "model": result.header["model"],
            "opening": opening_level,
            "fitted": levels.fitted_level if has_fitted_level else None,
            "side": SIDE,
            "levels": level_data,
            "points": points,
            "pixels": build_scene(survey),
        },
    }


def _format_hover_texts(evidence: Evidence, rows: Array) -> list[str]:
    names = [column.name for column in evidence.columns]
    by_row = zip(*(column.take_cells(rows) for column in evidence.columns), strict=True)
    return [format_example(dict(zip(names, cells, strict=True)), _MAX_HOVER_CHARACTERS) for cells in by_row]


def _group_missing(survey: Survey) -> list[tuple[int, list[str]]]:
    """Group features by how many rows lack them, since the bands of a scene usually lack the same pixels."""
    labels = make_feature_labels(list(survey.missing), on_grid=len(survey.reader.dims) > 1)
    by_count: dict[int, list[str]] = {}
    for label, count in zip(labels, survey.missing.values(), strict=True):
        by_count.setdefault(count, []).append(label)
    return sorted(by_count.items(), reverse=True)


def _make_cards(clusters: list[dict[str, Any]], n_cards_on_page: int) -> list[_Card]:
    n_traits, n_examples, max_length = (5, 5, 200) if n_cards_on_page <= _MAX_FULL_CARDS else (3, 2, 100)
    cards = []
    for cluster, colour in zip(clusters, make_palette(len(clusters)), strict=True):
        traits = cluster["traits"]
        words = [trait for trait in traits if trait["kind"] == "word" and not is_stop_word(trait["value"])]
        others = [trait | {"bars": _size_bars(trait)} for trait in traits if trait["kind"] != "word"]
        card = {key: value for key, value in cluster.items() if key not in EXAMPLE_KINDS}
        card["name"] = shorten(cluster["name"], _MAX_NAME_CHARACTERS)
        card["colour"] = colour
        card["ink"] = _choose_ink(colour)
        card["words"] = words[: 2 * n_traits]
        card["traits"] = others[:n_traits]
        card["examples"] = {
            kind: [
                (row["row"], format_example(row, max_length, traits)) for row in cluster[kind][:n_examples]
            ]
            for kind in EXAMPLE_KINDS
        }
        cards.append(card)
    return cards


def _choose_ink(colour: str) -> str:
    """Return black or white, whichever has the higher contrast with the colour, as WCAG measures that."""
    parts = np.frombuffer(bytes.fromhex(colour[1:]), np.uint8) / 255
    linear = np.where(parts <= 0.04045, parts / 12.92, ((parts + 0.055) / 1.055) ** 2.4)
    luminance = linear @ [0.2126, 0.7152, 0.0722]
    return "#000" if (luminance + 0.05) / 0.05 > 1.05 / (luminance + 0.05) else "#fff"


def _size_bars(trait: Trait) -> list[tuple[int, int]]:
    """Return the start and the length, in per cent, of the cluster's bar and of the other rows' bar."""
    if "share" in trait:
        return [(0, round(100 * trait[key])) for key in ("share", "share_elsewhere")]
    ends = np.array([trait["quartiles"], trait["quartiles_elsewhere"]])[:, ::2]
    if trait["kind"] == "time":
        ends = ends.astype("datetime64[s]")
    ends = np.nan_to_num(ends.astype(float))
    positions = np.rint(97 * (ends - ends.min()) / (np.ptp(ends) or 1)).astype(int).tolist()
    return [(low, high - low) for low, high in positions]


def _summarise_certainty(survey: Survey, report: dict[str, Any], level: int) -> dict[str, Any]:
    """Return a sentence for the top of the page, and a histogram if the level has memberships."""
    evidence = survey.evidence
    has_rows = evidence.count_rows(level) > 0
    if not evidence.levels.has_certainty(level)[has_rows].all():
        k = sum(size > 0 for size in report["cluster_sizes"])
        sentence = (
            f"This level splits some of the {k:,} fitted clusters, and their parts have no memberships."
        )
        return {"sentence": sentence, "chart": None}
    is_fitted = level == evidence.levels.fitted_level
    counts = report["membership_histogram"] if is_fitted else evidence.picks.histograms.get(level)
    if counts is None:
        return {"sentence": "The result keeps no memberships to sum for this level.", "chart": None}
    firm_share = sum(counts[round(_FIRM_MEMBERSHIP * len(counts)) :]) / max(1, sum(counts))
    ending = "." if is_fitted else ", summed over the fitted clusters that this level joins."
    firm = format_percent(firm_share)
    sentences = [
        f"{firm} of the labelled rows have a membership of {_FIRM_MEMBERSHIP} or more{ending}",
        "That says how firmly they sit in their clusters, and not whether the clusters are real.",
        explain_low_certainty(survey, level),
    ]
    sentence = " ".join(filter(None, sentences)) if has_rows.sum() > 1 else "Every labelled row is in it."
    return {"sentence": sentence, "chart": plot_histogram(list(counts))}


def _lay_out_tree(
    evidence: Evidence, cards: dict[int, list[_Card]]
) -> dict[int, list[tuple[_Card, int, int]]]:
    """Return each level's cards, largest first, with their first line and their number of lines.

    The tree has one line for each cluster of the finest partition that has rows.
    """
    parents = {level: evidence.levels.find_parents(level)[evidence.picks.sizes > 0] for level in cards}
    sort_keys = []
    for level in sorted(cards):
        sizes = np.array([card["size"] for card in cards[level]])
        sort_keys += [-sizes[parents[level]], parents[level]]
    order = np.lexsort(sort_keys[::-1])
    tree = {}
    for level in sorted(cards):
        clusters, starts, lengths = np.unique(parents[level][order], return_index=True, return_counts=True)
        tree[level] = [
            (cards[level][clusters[i]], int(starts[i]), int(lengths[i])) for i in np.argsort(starts)
        ]
    return tree


def _find_shifts(drift: dict[str, Any], cards: list[_Card]) -> list[tuple[_Card, float, float]]:
    """Return the clusters whose shares have moved most, with those shares before and now."""
    shares = zip_longest(drift.get("shares_before") or (), drift.get("shares_now") or ())
    pairs = zip(cards, shares, strict=False)
    shifts = [(card, before or 0, now or 0) for card, (before, now) in pairs if before or now]
    return sorted(shifts, key=lambda shift: -abs(shift[2] - shift[1]))[:_MAX_SHIFTS]


def summarise_fit(result: Result) -> dict[str, Any]:
    """Return the templates' variables about the fit itself, which are the same at every level."""
    report = result.report
    fitted = load_model_if_available(result)
    history = report["convergence"] or []
    indices = report.get("indices") or {}
    tried = [entry["n_clusters"] for entry in report["sweep"] or []]
    scores = [entry["score"] for entry in report["sweep"] or []]
    return {
        "overlaps": _find_overlaps(fitted, report["cluster_sizes"]) if fitted else [],
        "convergence": plot_curve(range(1, len(history) + 1), history, "iteration"),
        "sweep": plot_curve(tried, scores, "clusters", report["n_clusters"]),
        "indices": [(*text, indices[key]) for key, text in _INDICES.items() if indices.get(key) is not None],
        "learned": {name: _crop_table(array) for name, array in report["learned"].items()},
    }


def _find_overlaps(fitted: Fitted, sizes: list[int]) -> list[tuple[int, int, float]]:
    """Return the pairs of clusters that overlap most, with the cosine between their memberships."""
    if len(sizes) > _OVERLAP_POINTS // 2:  # Each cluster would have too few points.
        return []
    # The sample must hold points of every rare cluster. Otherwise such a cluster would consist only of the
    # small memberships that distant points give to every cluster.
    labels = ScoredRows.from_fitted(fitted, fitted.summary).labels
    sample = thin_by_cluster(fitted.summary, labels, _OVERLAP_POINTS, np.random.default_rng(0))[0]
    answer = fitted.model.answer(sample.points)
    clusters = np.flatnonzero(sizes)
    u = answer.memberships[:, clusters]
    u *= np.sqrt((extract_labels(answer) >= 0) * sample.weights / sample.weights.max())[:, None]
    u /= np.maximum(np.linalg.norm(u, axis=0), 1e-15)
    cosines = np.triu(u.T @ u, 1)
    nearest = cosines.argmax(axis=1) if len(clusters) else clusters
    pairs = [(int(clusters[a]), int(clusters[b]), float(cosines[a, b])) for a, b in enumerate(nearest)]
    pairs = [pair for pair in pairs if pair[2] >= _MIN_OVERLAP]
    return sorted(pairs, key=lambda pair: -pair[2])[:_MAX_OVERLAPS]


def _crop_table(values: Any) -> dict[str, Any]:
    """Return as much of an array as the page lists, with its full shape."""
    table = np.atleast_2d(np.array(values, float))
    table = table.reshape(len(table), -1)
    n_columns = min(table.shape[1], _MAX_TABLE_COLUMNS)
    shown = table[: max(1, _MAX_TABLE_CELLS // n_columns), :n_columns]
    return {"rows": shown.tolist(), "shape": np.shape(values), "cut": shown.size < table.size}
