"""Reports as text for people."""

from typing import Any

from bigfkc.runtime.memory import size

_MOST_CLUSTERS_SHOWN, _MOST_SCORES_SHOWN = 30, 12
_STEADY = 0.75  # a stability
_STRUCTURES = {
    "clear": "clear: the rows fall into distinct groups",
    "weak": "weak: the groups overlap, so take their borders as one way to divide the rows",
    "none": "none: the rows form no distinct groups",
}


def _table(rows: dict[str, Any]) -> str:
    shown = {name: value for name, value in rows.items() if value is not None}
    width = max(map(len, shown))
    lines = (f"{name:<{width}}  {value}" for name, value in shown.items())
    # A name may hold a line break, or an escape sequence that a terminal would obey.
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)


def _numbers(values: list[Any], form: str = ",") -> str:
    more = " ..." if len(values) > _MOST_CLUSTERS_SHOWN else ""
    return "  ".join(f"{value:{form}}" for value in values[:_MOST_CLUSTERS_SHOWN]) + more


def _choices(report: dict[str, Any]) -> dict[str, str]:
    def value(choice: dict[str, Any]) -> str:
        return f"{choice['value']:.4g}" if isinstance(choice["value"], float) else str(choice["value"])

    return {f"chose {choice['name']}": f"{value(choice)}: {choice['reason']}" for choice in report["choices"]}


def _stability(report: dict[str, Any]) -> str | None:
    known = {j: value for j, value in enumerate(report["stability"] or ()) if value is not None}
    if len(known) < 2:
        return None
    unsteady = sorted((j for j in known if known[j] < _STEADY), key=known.__getitem__)
    told = f"another sample would find {len(known) - len(unsteady)} of {len(known)} clusters again"
    worst = ", ".join(f"{j} ({known[j]:.2f})" for j in unsteady[:5])
    return f"{told}; least stable: {worst}" if unsteady else told


def _findings(report: dict[str, Any], details: dict[str, str]) -> dict[str, Any]:
    movement, satisfied = report["movement"] or {}, report["hints_satisfied"]
    drift, freed = report.get("drift"), report["freed"]
    k, live, levels = report["n_clusters"], report["n_clusters"] - len(freed), report.get("levels")
    dropped = f", {report['rows_dropped']:,} dropped" * bool(report["rows_dropped"])
    return {
        "result": report["output"],
        "rows": f"{report['rows']:,} ({report['rows_skipped']:,} skipped{dropped})",
        "strategy": " with ".join(filter(None, [report["strategy"], report["prototypes"]])),
        "clusters": live,
        "freed numbers": _numbers(freed) if freed else None,
        "structure": _STRUCTURES.get(report["structure"]),
        "stability": _stability(report),
        "levels": _numbers(sorted({live if level == k else level for level in levels})) if levels else None,
        "sizes": _numbers(report["cluster_sizes"]),
        "new clusters": _numbers(report["new_clusters"]) if report.get("new_clusters") else None,
        "drift": drift and ("; ".join(drift["reasons"]) or "none"),
        "moved by": _numbers(movement["moved"], ".3g") if movement else None,
        "radius before": _numbers(movement["radius_before"], ".3g") if movement else None,
        "hints satisfied": None if satisfied is None else f"{satisfied:.1%}",
        **details,
        "time": f"{report['seconds']:.1f} s",
        "peak memory": size(report["peak_memory_bytes"]),
    }


def _named(report: dict[str, Any], names: dict[int, str]) -> dict[str, str]:
    sizes = report["cluster_sizes"]
    return {f"cluster {j}": f"{sizes[j] / (sum(sizes) or 1):6.1%}  {name}" for j, name in names.items()}


def _given_names(report: dict[str, Any]) -> dict[str, str]:
    given = [(j, name) for j, name in enumerate(report["names"]) if name]
    return _named(report, dict(given[:_MOST_CLUSTERS_SHOWN]))


def run(report: dict[str, Any]) -> str:
    if "file" in report:
        return f"Wrote {report['rows']:,} rows to {report['file']}"
    if report.get("command") == "edit":  # the parts of a split have no means to be named by
        return _table(_findings(report, _given_names(report)))
    if report["status"] == "complete":
        from bigfkc.descriptions.naming import largest_names
        from bigfkc.jobs.result import open_result

        return _table(_findings(report, _named(report, largest_names(open_result(report["output"])))))
    seconds = report["estimated_seconds"]
    return _table(
        {
            "input": f"{report['rows']:,} rows of {report['n_features']:,} features",
            "blocks": f"{report['blocks']:,}",
            "method": f"{report['algorithm']} under {report['strategy']}",
            "points": f"{report['sample_size']:,}",
            "passes": _planned_passes(report),
            "staged first": report["staged"],
            "workers": report["workers"],
            "memory": f"{size(report['projected_memory_bytes'])} of {size(report['memory_budget_bytes'])}",
            "output size": f"about {size(report['output_bytes'])} for {report['n_clusters']:,} clusters",
            "estimated time": "unknown" if seconds is None else f"{seconds:,.1f} s",
            **_choices(report),
            **{f"warning {number}": text for number, text in enumerate(report["warnings"], 1)},
        }
    )


def _planned_passes(report: dict[str, Any]) -> str:
    if report["iterates"]:
        return f"{report['passes']}, and one an iteration"
    if report["refits"]:
        return f"{report['passes']}, and more if the rows are sorted or hold rare clusters"
    return str(report["passes"])


def info(report: dict[str, Any]) -> str:
    options = " ".join(
        f"{name}={value}" for name, value in report["options"].items() if value not in (None, {})
    )
    rows = {"status": report["status"], "input": report["input"], "options": options}
    if report["status"] != "complete":
        return _table(rows | {"next": f"run the same `bigfkc {report['command']}` command to finish it"})
    best = sorted(report["sweep"] or (), key=lambda tried: -tried["score"])[:_MOST_SCORES_SHOWN]
    best.sort(key=lambda tried: tried["n_clusters"])
    sweep = "  ".join(f"{tried['n_clusters']}: {tried['score']:.3g}" for tried in best)
    warnings = {f"warning {number}": text for number, text in enumerate(report["warnings"], 1)}
    indices = {name.replace("_", " "): f"{x:.4g}" for name, x in report["indices"].items() if x is not None}
    rows |= _findings(report, _given_names(report) | indices)
    return _table(rows | _choices(report) | {"sweep": sweep or None} | warnings)


def demo(report: dict[str, Any]) -> str:
    return _table(
        {
            "data": f"{report['rows']:,} rows in two rings and two blobs, {size(report['data_bytes'])}",
            "found": f"{report['n_clusters']} clusters, without being told how many",
            "score": f"ARI {report['adjusted_rand_index']:.4f} against the generated classes",
            "budget": size(report["memory_budget_bytes"]),
            "peak memory": size(report["peak_memory_bytes"]),
            "time": f"{report['seconds']:.1f} s to cluster",
            "result": report["output"],
        }
    )
