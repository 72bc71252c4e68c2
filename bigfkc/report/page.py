"""What the report says, gathered from a result for the template.

MERGED report.fit: What the page says of the fit itself, whatever level it shows.

MERGED report.cards: Descriptions as the page shows them: the cards, the tree, and what has drifted.

MERGED report.certainty: How firmly the rows belong, at one level of the page.
"""

import base64
import hashlib
import os
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from bigfkc.descriptions import wording
from bigfkc.descriptions.describe import asked_levels, certainty_caveat, clusters_of, coarse_caveat, names_in
from bigfkc.descriptions.evidence import Evidence
from bigfkc.descriptions.levels import Levels, coarse_level_of, own_level_of
from bigfkc.descriptions.picking import KINDS
from bigfkc.descriptions.survey import Survey, survey
from bigfkc.descriptions.wording import Trait, cells_text, is_stop_word, percent, shortened
from bigfkc.engine.drift.reference import Seen, thinned_by_cluster
from bigfkc.engine.edited import labels_in
from bigfkc.engine.fitted import Fitted
from bigfkc.errors import InputError, explained_faults, optional
from bigfkc.jobs.result import Result, model_at_hand, open_result
from bigfkc.options import ResourceOptions
from bigfkc.report.charts import curve, histogram
from bigfkc.report.plane import SIDE, map_of
from bigfkc.report.scene import pixels_of, spectra_of
from bigfkc.runtime.executor import Progress
from bigfkc.runtime.local import one_blas_thread
from bigfkc.storage.export.files import palette, replacing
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


_LISTED_CELLS, _OVERLAP_POINTS, _PAIRS_LISTED = 400, 2000, 6
_LEAST_OVERLAP = 0.01
_INDICES = {
    "normalised_partition_coefficient": ("Partition coefficient, normalised", "1 is crisp; 0 has collapsed"),
    "partition_coefficient": ("Partition coefficient", "the mean of Σ u², from 1/k to 1"),
    "partition_entropy": ("Partition entropy", "0 is crisp; ln k has collapsed"),
    "xie_beni": ("Kernel Xie-Beni", "spread over the smallest gap between centres; lower is better"),
    "fuzzy_silhouette": ("Fuzzy silhouette", "-1 to 1; Euclidean, so it undervalues rings and bands"),
    "objective": ("Objective", "Σ w u^m d² over all rows"),
}


def fit_of(result: Result) -> dict[str, Any]:
    report = result.report
    sweep, history, indices = report["sweep"] or [], report["convergence"] or [], report.get("indices") or {}
    tried, scores = ([entry[key] for entry in sweep] for key in ("n_clusters", "score"))
    return {
        "overlaps": _overlaps(fitted, report["cluster_sizes"]) if (fitted := model_at_hand(result)) else [],
        "convergence": curve(range(1, len(history) + 1), history, "iteration"),
        "sweep": curve(tried, scores, "clusters", report["n_clusters"]),
        "indices": [
            (*words, indices[key]) for key, words in _INDICES.items() if indices.get(key) is not None
        ],
        "learned": {name: _cells(array) for name, array in report["learned"].items()},
    }


def _overlaps(fitted: Fitted, sizes: list[int]) -> list[tuple[int, int, float]]:
    """The pairs of clusters that share most, with the cosine between their memberships."""
    if len(sizes) > _OVERLAP_POINTS // 2:  # too few points for each
        return []
    # A rare cluster needs rows of its own here, or it would consist of what strangers give to every cluster.
    labels, held = Seen.by(fitted, fitted.summary).labels, np.flatnonzero(sizes)
    sample = thinned_by_cluster(fitted.summary, labels, _OVERLAP_POINTS, np.random.default_rng(0))[0]
    answer = fitted.model.answer(sample.points)
    u = answer.memberships[:, held]
    u *= np.sqrt((labels_in(answer) >= 0) * sample.weights / sample.weights.max())[:, None]
    u /= np.maximum(np.linalg.norm(u, axis=0), 1e-15)
    shared = np.triu(u.T @ u, 1)
    nearest = shared.argmax(axis=1) if len(held) else held
    pairs = [(int(held[a]), int(held[b]), float(shared[a, b])) for a, b in enumerate(nearest)]
    pairs = [pair for pair in pairs if pair[2] >= _LEAST_OVERLAP]
    return sorted(pairs, key=lambda pair: -pair[2])[:_PAIRS_LISTED]


def _cells(values: Any) -> dict[str, Any]:
    table = np.atleast_2d(np.array(values, float))
    table = table.reshape(len(table), -1)
    shown = table[: max(1, _LISTED_CELLS // min(table.shape[1], 20)), :20]
    return {"rows": shown.tolist(), "shape": np.shape(values), "cut": shown.size < table.size}


Card = dict[str, Any]

_FULL_CARDS = 300  # beyond this many on a page, each says less
_SHIFTS_LISTED, _NAME_CHARACTERS = 8, 200


def cards_of(clusters: list[dict[str, Any]], cards_in_all: int) -> list[Card]:
    n_traits, n_examples, characters = (5, 5, 200) if cards_in_all <= _FULL_CARDS else (3, 2, 100)
    cards = []
    for cluster, colour in zip(clusters, palette(len(clusters)), strict=True):
        words = [t for t in cluster["traits"] if t["kind"] == "word" and not is_stop_word(t["value"])]
        others = [trait | _bars(trait) for trait in cluster["traits"] if trait["kind"] != "word"]
        examples = {
            kind: [
                (row["row"], cells_text(row, characters, cluster["traits"]))
                for row in cluster[kind][:n_examples]
            ]
            for kind in KINDS
        }
        shown: Card = {"words": words[: 2 * n_traits], "traits": others[:n_traits], "examples": examples}
        shown |= {"colour": colour, "name": shortened(cluster["name"], _NAME_CHARACTERS)}
        cards.append({key: value for key, value in cluster.items() if key not in KINDS} | shown)
    return cards


def _bars(trait: Trait) -> dict[str, Any]:
    """Where the cluster's bar and that of the other rows start, and their lengths, in per cent."""
    if "share" in trait:
        return {"bars": [(0, round(100 * trait[key])) for key in ("share", "share_elsewhere")]}
    ends = np.array([trait["quartiles"], trait["quartiles_elsewhere"]])[:, ::2]
    ends = np.nan_to_num((ends.astype("datetime64[s]") if trait["kind"] == "time" else ends).astype(float))
    ends = np.rint(97 * (ends - ends.min()) / (np.ptp(ends) or 1)).astype(int).tolist()
    return {"bars": [(low, high - low) for low, high in ends]}


def tree_of(evidence: Evidence, cards: dict[int, list[Card]]) -> dict[int, list[tuple[Card, int, int]]]:
    """For each level, its clusters with their first line and their number of lines, largest first."""
    parents = {level: evidence.levels.parents(level)[evidence.picks.sizes > 0] for level in cards}
    sizes = {level: np.array([card["size"] for card in cards[level]]) for level in cards}
    keys = [key for level in sorted(cards) for key in (-sizes[level][parents[level]], parents[level])]
    order = np.lexsort(keys[::-1])
    tree = {}
    for level in sorted(cards):
        spans = np.unique(parents[level][order], return_index=True, return_counts=True)
        nodes = np.transpose(spans)[np.argsort(spans[1])].tolist()
        tree[level] = [(cards[level][cluster], first, lines) for cluster, first, lines in nodes]
    return tree


def shifts_of(drift: dict[str, Any], cards: list[Card]) -> list[tuple[Card, float, float]]:
    """The clusters whose shares have moved most, with those shares before and now."""
    shares = zip_longest(drift.get("shares_before") or (), drift.get("shares_now") or ())
    shifts = [(card, before or 0, now or 0) for card, (before, now) in zip(cards, shares, strict=False)]
    shifts = [shift for shift in shifts if shift[1] or shift[2]]
    return sorted(shifts, key=lambda shift: -abs(shift[2] - shift[1]))[:_SHIFTS_LISTED]


_FIRM = 0.8


def certainty_of(found: Survey, report: dict[str, Any], level: int) -> dict[str, Any]:
    """A sentence for the top of the page, and a histogram if the level has memberships of its own."""
    levels, sizes = found.evidence.levels, found.evidence.sizes(level)
    fitted = sum(size > 0 for size in report["cluster_sizes"])
    own, counts = level == levels.own_level, found.evidence.picks.histograms.get(level)
    counts = report["membership_histogram"] if own else counts
    if not levels.has_certainty(level)[sizes > 0].all():
        sentence = (
            f"This level splits some of the {fitted:,} fitted clusters, and their parts have no memberships."
        )
        return {"sentence": sentence, "chart": None}
    if counts is None:
        return {"sentence": "The result keeps no memberships to sum for this level.", "chart": None}
    firm = sum(counts[round(_FIRM * len(counts)) :]) / max(1, sum(counts))
    sentences = [
        f"{percent(firm)} of the labelled rows have a membership of {_FIRM} or more"
        + ("." if own else ", summed over the fitted clusters that this level joins."),
        "That says how firmly they sit in their clusters, and not whether the clusters are real.",
        certainty_caveat(found, level),
    ]
    sentence = " ".join(filter(None, sentences)) if (sizes > 0).sum() > 1 else "Every labelled row is in it."
    return {"sentence": sentence, "chart": histogram(list(counts))}
