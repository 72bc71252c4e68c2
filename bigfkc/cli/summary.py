"""Reports as text for people."""

from collections.abc import Callable, Iterable
from typing import Any

from bigfkc.runtime.memory import format_bytes

_MAX_CLUSTERS_SHOWN = 30
_MAX_SCORES_SHOWN = 12
_MAX_TRAITS_SHOWN = 6
_MAX_MOVES_SHOWN = 3
_NOTABLE_MOVE = 0.05  # of a cluster's radius
_EXAMPLE_CHARACTERS = 100
_MAX_NAMES_SHOWN = 5
_MAX_VALUES_SHOWN = 6
_STRUCTURES = {
    "clear": "clear: the rows fall into distinct groups",
    "weak": "weak: the groups overlap, so take their borders as one way to divide the rows",
    "none": "none: the rows form no distinct groups",
}


def _format_table(rows: dict[str, Any]) -> str:
    shown = {name: value for name, value in rows.items() if value is not None}
    width = max(map(len, shown))
    return _join_lines(f"{name:<{width}}  {value}" for name, value in shown.items())


def _join_lines(lines: Iterable[str]) -> str:
    # A name or a cell may hold a line break, or an escape sequence that a terminal would obey.
    return "\n".join("".join(c if c.isprintable() else " " for c in line).rstrip() for line in lines)


def _format_numbers(values: list[Any], form: str = ",") -> str:
    more = " ..." if len(values) > _MAX_CLUSTERS_SHOWN else ""
    return "  ".join(f"{value:{form}}" for value in values[:_MAX_CLUSTERS_SHOWN]) + more


def _list_choices(report: dict[str, Any]) -> dict[str, str]:
    def value(choice: dict[str, Any]) -> str:
        return f"{choice['value']:.4g}" if isinstance(choice["value"], float) else str(choice["value"])

    return {f"chose {choice['name']}": f"{value(choice)}: {choice['reason']}" for choice in report["choices"]}


def _format_stability(report: dict[str, Any]) -> str | None:
    from bigfkc.descriptions.wording import FIRM_STABILITY

    known = {j: value for j, value in enumerate(report["stability"] or ()) if value is not None}
    if len(known) < 2:
        return None
    unsteady = sorted((j for j in known if known[j] < FIRM_STABILITY), key=known.__getitem__)
    text = f"another sample would find {len(known) - len(unsteady)} of {len(known)} clusters again"
    worst = ", ".join(f"{j} ({known[j]:.2f})" for j in unsteady[:5])
    return f"{text}; least stable: {worst}" if unsteady else text


def _name_cluster(report: dict[str, Any], cluster: int) -> str:
    name = report["names"][cluster]
    return f"cluster {cluster} ({name})" if name else f"cluster {cluster}"


def _format_movement(report: dict[str, Any]) -> str | None:
    """Say which clusters an update has moved, the farthest first."""
    if not report["movement"]:
        return None
    pairs = zip(report["movement"]["moved"], report["movement"]["radius_before"], strict=True)
    shares = {j: moved / radius for j, (moved, radius) in enumerate(pairs) if moved and radius}
    moved = sorted((j for j in shares if shares[j] >= _NOTABLE_MOVE), key=lambda j: -shares[j])
    if not moved:
        return f"no cluster moved by as much as {_NOTABLE_MOVE:.0%} of its radius"
    parts = [
        f"{_name_cluster(report, j)} moved by {shares[j]:.0%} of its radius" for j in moved[:_MAX_MOVES_SHOWN]
    ]
    if len(moved) > _MAX_MOVES_SHOWN:
        parts.append(f"{len(moved) - _MAX_MOVES_SHOWN} more moved less far")
    return "; ".join(parts)


def _list_changes(report: dict[str, Any]) -> dict[str, str | None]:
    drift = report.get("drift")
    sizes = report["cluster_sizes"]
    new = [f"{_name_cluster(report, j)}, with {sizes[j]:,} rows" for j in report.get("new_clusters") or ()]
    return {
        "drift": drift and ("; ".join(drift["reasons"]) or "none"),
        "new clusters": "; ".join(new) or None,
        "movement": _format_movement(report),
    }


def _list_findings(report: dict[str, Any], details: dict[str, str]) -> dict[str, Any]:
    satisfied = report["hints_satisfied"]
    levels = report.get("levels")
    freed = report["freed"]
    k = report["n_clusters"]
    live = k - len(freed)
    dropped = f", {report['rows_dropped']:,} dropped" if report["rows_dropped"] else ""
    return {
        "result": report["output"],
        "rows": f"{report['rows']:,} ({report['rows_skipped']:,} skipped{dropped})",
        "strategy": " with ".join(filter(None, [report["strategy"], report["prototypes"]])),
        "clusters": live,
        "freed numbers": _format_numbers(freed) if freed else None,
        "structure": _STRUCTURES.get(report["structure"]),
        "stability": _format_stability(report),
        "levels": _format_numbers(sorted({live if level == k else level for level in levels}))
        if levels
        else None,
        "sizes": _format_sizes(report),
        **_list_changes(report),
        "hints satisfied": None if satisfied is None else f"{satisfied:.1%}",
        **details,
        "time": f"{report['seconds']:.1f} s",
        "peak memory": format_bytes(report["peak_memory_bytes"]),
    }


def _format_sizes(report: dict[str, Any]) -> str:
    """Where some numbers are empty, give each of the others with its size."""
    sizes, freed = report["cluster_sizes"], set(report["freed"])
    if not freed:
        return _format_numbers(sizes)
    return _format_numbers([f"{j}: {size:,}" for j, size in enumerate(sizes) if j not in freed], "")


def _list_names(report: dict[str, Any], names: dict[int, str]) -> dict[str, str]:
    sizes = report["cluster_sizes"]
    return {f"cluster {j}": f"{sizes[j] / (sum(sizes) or 1):6.1%}  {name}" for j, name in names.items()}


def _list_given_names(report: dict[str, Any]) -> dict[str, str]:
    given = [(j, name) for j, name in enumerate(report["names"]) if name]
    return _list_names(report, dict(given[:_MAX_CLUSTERS_SHOWN]))


def format_written(report: dict[str, Any]) -> str:
    from bigfkc.descriptions.wording import format_area, format_percent

    text = f"Wrote {report['rows']:,} rows to {report['file']}"
    areas = {}
    for entry in report.get("classes", ()):
        size = format_area(entry["area_m2"]) if "area_m2" in entry else f"{entry['size']:,} pixels"
        areas[f"class {entry['cluster']}"] = (
            f"{size:>14}  {format_percent(entry['share']):>6}  {entry['name'] or ''}"
        )
    return f"{text}\n{_format_table(areas)}" if areas else text


def format_dedupe(report: dict[str, Any]) -> str:
    n_rows, n_duplicates = report["rows"], report["rows_duplicate"]
    similarity = report["options"]["similarity"]
    count = f"{n_duplicates:,} of {n_rows:,} rows ({n_duplicates / n_rows:.1%})"
    relation = "equal" if similarity == "exact" else f"have a cosine of {similarity} or more with"
    return _format_table(
        {
            "result": report["output"],
            "duplicates": f"{count} {relation} a kept row",
            "time": f"{report['seconds']:.1f} s",
            "peak memory": format_bytes(report["peak_memory_bytes"]),
        }
    )


def format_comparison(comparison: dict[str, Any]) -> str:
    """Give each cluster a line, with all the values in order if they are few or periods, or its commonest."""
    from bigfkc.descriptions.wording import format_number, format_percent, shorten

    values = [shorten(str(value), 40) for value in comparison["values"]]
    lists_all = len(values) <= _MAX_VALUES_SHOWN or comparison["period"]
    lines = {}
    for cluster, counts in enumerate(comparison["counts"]):
        if not (size := sum(counts)):
            continue
        present = [column for column, count in enumerate(counts) if count]
        shown = (
            range(len(values)) if lists_all else sorted(present, key=lambda j: -counts[j])[:_MAX_VALUES_SHOWN]
        )
        parts = [f"{values[j]}: {counts[j]:,} ({format_percent(counts[j] / size)})" for j in shown]
        if len(shown) < len(present):
            parts.append(f"and {len(present) - len(shown):,} more")
        lines[_name_cluster(comparison, cluster)] = "  ".join(parts)
    scores = {key.upper(): format_number(comparison[key]) for key in ("ari", "nmi")}
    return _format_table(lines | scores)


def format_edit(report: dict[str, Any]) -> str:
    return _format_table(_list_findings(report, _list_given_names(report)))


def format_append(report: dict[str, Any]) -> str:
    if not report["rows_added"]:
        return f"Nothing is new: {report['output']} has all {report['rows']:,} rows of its input."
    return _format_table(
        {
            "result": report["output"],
            "rows": f"{report['rows_added']:,} added, which makes {report['rows']:,}",
            **_list_changes(report),
            "time": f"{report['seconds']:.1f} s",
        }
    )


def format_run(report: dict[str, Any]) -> str:
    if report["status"] != "complete":
        return _format_plan(report)
    sizes, names = report["cluster_sizes"], report["names"]
    largest = sorted(range(len(sizes)), key=lambda j: -sizes[j])[:_MAX_NAMES_SHOWN]
    named = _list_names(report, {j: names[j] for j in largest if names[j] and sizes[j]})
    return _format_table(_list_findings(report, named or {"names": "`bigfkc describe` gives them"}))


def _format_plan(report: dict[str, Any]) -> str:
    seconds = report["estimated_seconds"]
    needed, budget = report["projected_memory_bytes"], report["memory_budget_bytes"]
    output_size = format_bytes(report["output_bytes"])
    return _format_table(
        {
            "input": f"{report['rows']:,} rows of {report['n_features']:,} features",
            "blocks": f"{report['blocks']:,}",
            "method": f"{report['algorithm']} under {report['strategy']}",
            "points": f"{report['sample_size']:,}",
            "passes": _format_planned_passes(report),
            "staged first": report["staged"],
            "workers": report["workers"],
            "memory": f"{format_bytes(needed)} of {format_bytes(budget)}",
            "output size": f"about {output_size} for {report['n_clusters']:,} clusters",
            "estimated time": "unknown" if seconds is None else f"{seconds:,.1f} s",
            **_list_choices(report),
            **{f"warning {number}": text for number, text in enumerate(report["warnings"], 1)},
        }
    )


def _format_planned_passes(report: dict[str, Any]) -> str:
    if report["iterates"]:
        return f"{report['passes']}, and one an iteration"
    if report["refits"]:
        return f"{report['passes']}, and more if the rows are sorted or hold rare clusters"
    return str(report["passes"])


def format_info(report: dict[str, Any]) -> str:
    options = " ".join(
        f"{name}={value}" for name, value in report["options"].items() if value not in (None, {})
    )
    rows = {"status": report["status"], "input": report["input"], "options": options}
    if report["status"] != "complete":
        return _format_table(
            rows | {"next": f"run the same `bigfkc {report['command']}` command to finish it"}
        )
    best = sorted(report["sweep"] or (), key=lambda tried: -tried["score"])[:_MAX_SCORES_SHOWN]
    best.sort(key=lambda tried: tried["n_clusters"])
    sweep = "  ".join(f"{tried['n_clusters']}: {tried['score']:.3g}" for tried in best)
    warnings = {f"warning {number}": text for number, text in enumerate(report["warnings"], 1)}
    indices = {name.replace("_", " "): f"{x:.4g}" for name, x in report["indices"].items() if x is not None}
    rows |= _list_findings(report, _list_given_names(report) | indices)
    return _format_table(rows | _list_choices(report) | {"sweep": sweep or None} | warnings)


def format_demo(report: dict[str, Any]) -> str:
    size = format_bytes(report["data_bytes"])
    return _format_table(
        {
            "data": f"{report['rows']:,} rows in two rings and two blobs, {size}",
            "found": f"{report['n_clusters']} clusters, without being told how many",
            "score": f"ARI {report['adjusted_rand_index']:.4f} against the generated classes",
            "budget": format_bytes(report["memory_budget_bytes"]),
            "peak memory": format_bytes(report["peak_memory_bytes"]),
            "time": f"{report['seconds']:.1f} s to cluster",
            "result": report["output"],
        }
    )


def format_description(description: dict[str, Any]) -> str:
    from bigfkc.descriptions.wording import format_area, format_percent, format_verdict

    clusters = description["clusters"]
    forms: dict[str, tuple[str, Callable[[Any], str]]] = {
        "cluster": ("cluster", str),
        "size": ("rows", "{:,}".format),
        "share": ("share", format_percent),
        "area_m2": ("area", format_area),
        "stability": ("stability", "{:.2f}".format),
        "certainty": ("certainty", "{:.2f}".format),
    }
    columns = []
    for key, (title, form) in forms.items():
        values = [cluster.get(key) for cluster in clusters]
        if any(value is not None for value in values):
            columns.append([title, *("-" if value is None else form(value) for value in values)])
    widths = [max(map(len, column)) for column in columns]
    titles, *figures = ("  ".join(map(str.rjust, row, widths)) for row in zip(*columns, strict=True))

    stabilities, sizes = ([entry[key] for entry in clusters] for key in ("stability", "size"))
    structure = format_verdict(description["structure"], stabilities, sizes)
    lines = [structure] if structure else []
    lines.append(f"{titles}  name, and what sets it apart")
    for numbers, cluster in zip(figures, clusters, strict=True):
        lines.append(f"{numbers}  {cluster['name']}")
        lines += [f"{' ' * len(numbers)}  {text}" for text in _list_evidence(cluster)]
    return _join_lines(lines)


def _list_evidence(cluster: dict[str, Any]) -> list[str]:
    """Return a cluster's words, its other traits and a typical row, each as a line."""
    from bigfkc.descriptions.wording import format_example, format_trait, format_trait_figures

    traits = cluster["traits"][:_MAX_TRAITS_SHOWN]
    words = [trait["value"] for trait in traits if trait["kind"] == "word"]
    lines = [f"words: {', '.join(words)}"] if words else []
    lines += [
        f"{format_trait(trait)}: {format_trait_figures(trait)}" for trait in traits if trait["kind"] != "word"
    ]
    for row in cluster["typical"][:1]:
        lines.append(f"e.g. row {row['row']:,}  {format_example(row, _EXAMPLE_CHARACTERS, traits)}")
    return lines
