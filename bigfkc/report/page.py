"""What the report says, gathered from a result for the template."""

import base64
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.descriptions import wording
from bigfkc.descriptions.describe import asked_levels, clusters_of, names_in
from bigfkc.descriptions.survey import Survey, levels_of, survey
from bigfkc.errors import InputError, optional
from bigfkc.jobs.faults import explained_faults
from bigfkc.jobs.result import Result, open_result
from bigfkc.metrics.indices import thinned
from bigfkc.options import ResourceOptions
from bigfkc.runtime.progress import Progress
from bigfkc.storage.places.location import locate

_LISTED_CELLS, _OVERLAP_POINTS, _HOVER_CHARACTERS = 400, 2000, 140
_MOST_CARDS = 2000  # a level that was not asked for is left out if it would pass this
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

    The keywords are those of `describe`; `level` is the one that the page opens at.
    """
    jinja2, _ = optional("jinja2", "report"), optional("matplotlib", "report")
    opened, target = open_result(result), Path(file).expanduser().absolute()
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"{target} is not the name of an HTML file. End it with .html.")
    options = ResourceOptions.parse({"memory": memory, "workers": workers, "scheduler": scheduler})
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    for name in ("area", "detail", "number", "percent", "phrase", "shortened"):
        environment.filters[name] = getattr(wording, name)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    # The page's policy lets this script run and no other, whatever the data holds.
    script = environment.loader.get_source(environment, "page.js")[0]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    with explained_faults():
        levels = levels_of(opened, _levels_shown(opened, asked_levels(level)))
        found = survey(opened, names_in(using), levels, input, options, progress or Progress(), for_page=True)
        contents = _findings(opened, found, level or opened.report["n_clusters"]) | _fit(opened)
        page = environment.get_template("page.html.jinja").render(contents, script=script, digest=digest)
        locate(target.parent).put(target.name, page.encode(errors="replace"))


def _levels_shown(result: Result, asked: list[int]) -> list[int]:
    if (tree := result.model.model.tree) is None:
        return asked
    k = result.report["n_clusters"]
    shown = {k, *asked}
    # A tree is worth a look even where no other level stands out.
    for level in sorted(set(tree.levels) - {k}) or {max(2, round(k**0.5)), min(2 * k, tree.n_leaves)}:
        if level <= tree.n_leaves and sum(shown | {level}) <= _MOST_CARDS:
            shown.add(int(level))
    return sorted(shown)


def _findings(result: Result, found: Survey, opening: int) -> dict[str, Any]:
    from bigfkc.report.cards import cards_of, shifts_of, tree_of
    from bigfkc.report.plane import SIDE, map_of
    from bigfkc.report.scene import pixels_of, spectra_of

    report, levels, columns = result.report, found.evidence.levels, found.evidence.columns
    cards = {level: cards_of(clusters_of(found, level), sum(levels.tables)) for level in levels.tables}
    points, drift = map_of(found, result.model, report["n_clusters"]), report.get("drift")
    lacking: dict[int, list[str]] = {}  # the bands of a scene usually lack the same pixels
    for column, count in found.missing.items():
        lacking.setdefault(count, []).append(column)
    if points and points["rows"] and columns:
        cells = ({column.name: column.shown[row] for column in columns} for row in points["rows"])
        points["texts"] = [wording.cells_text(own, _HOVER_CHARACTERS) for own in cells]
    return {
        "report": report,
        "name": report["input"].rstrip("/").rpartition("/")[2],
        "warnings": [*found.warnings, *report["warnings"]],
        "unnamed": not columns and all(array.names[0].endswith("[0]") for array in found.evidence.arrays),
        "opening": opening,
        "cards": cards,
        "tree": tree_of(levels, cards) if len(cards) > 1 else None,
        "spectra": {level: curves for level in cards if (curves := spectra_of(found, level))},
        "missing": sorted(lacking.items(), reverse=True),
        "input_read": found.evidence.of_input,
        "drift": drift,
        "shifts": shifts_of(drift or {}, cards[report["n_clusters"]]),
        "new_clusters": report.get("new_clusters") or [],
        "data": {
            "level": opening,
            "side": SIDE,
            "parents": {level: levels.parents(level).tolist() for level in cards},
            "clusters": {level: [[c["name"], c["colour"]] for c in own] for level, own in cards.items()},
            "points": points,
            "pixels": pixels_of(found),
        },
    }


def _fit(result: Result) -> dict[str, Any]:
    from bigfkc.report import figures

    report, fitted = result.report, result.model
    k, sweep, history = fitted.n_clusters, report["sweep"], report["convergence"]
    sample, counts = thinned(fitted.summary, _OVERLAP_POINTS), report["membership_histogram"]
    u = fitted.model.memberships(sample.points)
    shared = (u.T * (sample.weights / sample.weights.max()).astype(u.dtype)) @ u
    norms = np.maximum(np.sqrt(np.diagonal(shared)), 1e-15)
    shared /= np.outer(norms, norms)
    closest = np.unravel_index(np.triu(shared, 1).argmax(), shared.shape)
    return {
        "histogram": figures.histogram(counts),
        "sure": sum(counts[len(counts) * 4 // 5 :]) / max(1, sum(counts)),
        "overlap": figures.overlap(shared) if k > 1 else None,
        "closest": (*map(int, closest), float(shared[closest])),
        "convergence": history
        and figures.curve(range(1, len(history) + 1), history, ("iteration", "objective")),
        "sweep": sweep
        and figures.curve(
            [s["n_clusters"] for s in sweep], [s["score"] for s in sweep], ("clusters", "score"), k
        ),
        "indices": [(*_INDICES[key], report["indices"][key]) for key in _INDICES if key in report["indices"]],
        "learned": {name: _cells(array) for name, array in report["learned"].items()},
    }


def _cells(values: Any) -> dict[str, Any]:
    table = np.atleast_2d(np.array(values, float))
    table = table.reshape(len(table), -1)
    shown = table[: max(1, _LISTED_CELLS // min(table.shape[1], 20)), :20]
    return {"rows": shown.tolist(), "shape": np.shape(values), "cut": shown.size < table.size}
