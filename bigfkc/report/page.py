"""What the report says, gathered from a result for the template."""

import base64
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bigfkc.descriptions import wording
from bigfkc.descriptions.describe import asked_levels, clusters_of, coarse_caveat, names_in
from bigfkc.descriptions.levels import Levels, coarse_level_of, own_level_of
from bigfkc.descriptions.survey import Survey, survey
from bigfkc.errors import InputError, optional
from bigfkc.jobs.faults import explained_faults
from bigfkc.jobs.result import Result, model_at_hand, open_result
from bigfkc.options import ResourceOptions
from bigfkc.report.cards import cards_of, shifts_of, tree_of
from bigfkc.report.certainty import certainty_of
from bigfkc.report.fit import fit_of
from bigfkc.report.plane import SIDE, map_of
from bigfkc.report.scene import pixels_of, spectra_of
from bigfkc.runtime.process import one_blas_thread
from bigfkc.runtime.progress import Progress
from bigfkc.storage.export.target import replacing
from bigfkc.storage.places.location import locate

_HOVER_CHARACTERS = 140
_MOST_CARDS = 2000  # a level that was not asked for is left out if it would pass this
_SCRIPTS = ("state", "search", "edits", "viewer", "map", "scene", "controls")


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
    jinja2 = optional("jinja2", "report")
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
    for name in ("area", "detail", "number", "percent", "phrase", "shortened", "verdict"):
        environment.filters[name] = getattr(wording, name)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    # The page's policy lets this script run and no other, whatever the data holds.
    script = "".join(environment.loader.get_source(environment, f"scripts/{name}.js")[0] for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    with explained_faults():
        coarse, asked = coarse_level_of(opened), asked_levels(level)
        level = level or coarse
        levels = Levels.of(opened, _levels_shown(opened, asked, coarse), with_own=not coarse)
        found = survey(opened, names_in(using), levels, input, options, progress or Progress(), for_page=True)
        contents = _findings(opened, found, level or levels.own_level) | fit_of(opened)
        page = environment.get_template("page.html.jinja").render(contents, script=script, digest=digest)
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(locate(target)) as path:
            path.write_bytes(page.encode(errors="replace"))


def _levels_shown(result: Result, asked: list[int], coarse: int | None) -> list[int]:
    if (tree := result.tree) is None:
        return asked
    k = coarse or own_level_of(tree.labels)
    shown = {k, *asked}
    # A tree is worth a look even where no other level stands out.
    for level in sorted(set(tree.levels) - {k}) or {max(2, round(k**0.5)), min(2 * k, tree.n_leaves)}:
        if level <= tree.n_leaves and sum(shown | {level}) <= _MOST_CARDS:
            shown.add(int(level))
    return sorted(shown)


def _findings(result: Result, found: Survey, opening: int) -> dict[str, Any]:
    report, levels, columns = result.report, found.evidence.levels, found.evidence.columns
    with one_blas_thread():  # sums over threads would round differently from run to run
        points = map_of(found, model_at_hand(result))
    drift = report.get("drift")
    has_own = levels.own_level in levels.tables
    cards = {
        level: cards_of(clusters_of(result, found, level), sum(levels.tables)) for level in levels.tables
    }
    shown = {
        level: sorted((c for c in own if c["size"]), key=lambda c: -c["size"]) for level, own in cards.items()
    }
    certainty = {level: certainty_of(found, report, level) for level in cards}
    name = report["input"].rstrip("/").rpartition("/")[2]
    lacking: dict[int, list[str]] = {}  # the bands of a scene usually lack the same pixels
    labels = wording.feature_labels(list(found.missing), on_grid=len(found.stored.dims) > 1)
    for column, count in zip(labels, found.missing.values(), strict=True):
        lacking.setdefault(count, []).append(column)
    if points and points["rows"] and columns:
        cells = zip(*(column.cells(points["rows"]) for column in columns), strict=True)
        rows = ({column.name: cell for column, cell in zip(columns, own, strict=True)} for own in cells)
        points["texts"] = [wording.cells_text(row, _HOVER_CHARACTERS) for row in rows]
    return {
        "report": report,
        "name": name,
        "warnings": [*found.warnings, *report["warnings"], *[coarse_caveat(result, opening)] * (not has_own)],
        "unnamed": not columns and all(a.names and a.names[0].endswith("[0]") for a in found.evidence.arrays),
        "opening": opening,
        "cards": cards,
        "shown": shown,
        "certainty": certainty,
        "tree": tree_of(found.evidence, cards) if len(cards) > 1 else None,
        "spectra": {level: chart for level in cards if (chart := spectra_of(found, level))},
        "missing": sorted(lacking.items(), reverse=True),
        "input_read": found.evidence.of_input,
        "drift": drift,
        "shifts": shifts_of(drift or {}, cards.get(levels.own_level, [])),
        "new_clusters": report.get("new_clusters") or [],
        "data": {
            "result": result.path,
            "opening": opening,
            "fitted": levels.own_level if has_own else None,
            "side": SIDE,
            "levels": {
                level: {
                    "title": f"{len(shown[level]):,} cluster{'s' * (len(shown[level]) != 1)} in {name}",
                    "summary": certainty[level]["sentence"],
                    "parents": levels.parents(level).tolist(),
                    "names": [card["name"] for card in own],
                    "colours": [card["colour"] for card in own],
                    "hasCertainty": levels.has_certainty(level).astype(int).tolist(),
                }
                for level, own in cards.items()
            },
            "points": points,
            "pixels": pixels_of(found),
        },
    }
