"""A run's figures as a Prometheus text file, for the node exporter's textfile collector."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

_FIGURES = {
    "rows": ("rows", "Rows of the input, skipped ones included."),
    "rows_added": ("rows_added", "Rows that this append added."),
    "rows_skipped": ("rows_skipped", "Rows with a missing value, or outside the mask."),
    "rows_dropped": ("rows_dropped", "Rows of the clusters that an edit has dropped."),
    "n_clusters": ("clusters", "Number of clusters."),
    "blocks_labelled": ("blocks_labelled", "Blocks that this run labelled."),
    "blocks_reused": ("blocks_reused", "Blocks that an earlier run had finished."),
    "seconds": ("duration_seconds", "Wall time of this run."),
    "peak_memory_bytes": ("peak_memory_bytes", "Peak resident size of the driver."),
}
_DRIFT = {
    "drifted": ("drifted", "1 if the new rows differ from the fitted ones."),
    "outlier_share": ("outlier_share", "Share of the new rows that are outliers; 0.01 is usual."),
    "novel_share": ("novel_share", "Share of the new rows in dense groups that the fitted rows lack."),
}
_MAX_FEATURES = 10


class _Gauges:
    """A registry in which every series is labelled with the file's path.

    The collector rejects a series that two files share. A job's output changes by the day, but not this.
    """

    def __init__(self, path: str) -> None:
        self.registry = CollectorRegistry()
        self._file = os.fsencode(Path(path).absolute()).decode(errors="backslashreplace")

    def set(self, name: str, meaning: str, value: float) -> None:
        Gauge(f"bigfkc_{name}", meaning, ["file"], registry=self.registry).labels(self._file).set(value)

    def set_each(
        self, name: str, meaning: str, label: str, values: Iterable[tuple[Any, float | None]]
    ) -> None:
        gauge = Gauge(f"bigfkc_{name}", meaning, ["file", label], registry=self.registry)
        for key, value in values:
            if value is not None:
                gauge.labels(self._file, key).set(value)


def write_metrics(path: str, exit_status: int, report: dict[str, Any]) -> None:
    """Replace the file atomically. A failed run writes only its status and its time."""
    gauges = _Gauges(path)
    gauges.set("exit_status", "0 done, 2 bad input, 3 drift, 75 worth retrying, 1 a bug.", exit_status)
    gauges.set("end_timestamp_seconds", "When the run ended.", time.time())
    results = [step for step in report.get("steps", [report]) if "cluster_sizes" in step]
    if results:  # Of a job's steps, the first that judged drift says most, and otherwise the last.
        _set_figures(gauges, next((step for step in results if step.get("drift")), results[-1]))
    write_to_textfile(path, gauges.registry)


def _set_figures(gauges: _Gauges, report: dict[str, Any]) -> None:
    for key, (name, meaning) in _FIGURES.items():
        if key in report:
            gauges.set(name, meaning, report[key])
    gauges.set("warnings", "Number of warnings.", len(report["warnings"]))
    drift = report.get("drift") or {}
    for key, (name, meaning) in _DRIFT.items():
        if drift.get(key) is not None:
            gauges.set(name, meaning, drift[key])
    if report.get("new_clusters") is not None:
        gauges.set("new_clusters", "Clusters that this update added.", len(report["new_clusters"]))

    by_cluster = [
        ("cluster_share_before", "Each cluster's share of the fitted rows.", drift.get("shares_before")),
        ("cluster_share_now", "Each cluster's share of the new rows.", drift.get("shares_now")),
        ("cluster_rows", "Rows in each cluster.", report["cluster_sizes"]),
        ("cluster_moved", "How far an update moved each centre.", (report["movement"] or {}).get("moved")),
    ]
    for name, meaning, values in by_cluster:
        gauges.set_each(name, meaning, "cluster", enumerate(values or ()))
    ranks = [(name, rank) for rank, name in enumerate(drift.get("features", ())[:_MAX_FEATURES], 1)]
    gauges.set_each(
        "changed_feature_rank", "The features that changed, from 1 for the most.", "feature", ranks
    )
    gauges.set_each("validity_index", "Validity indices.", "index", report["indices"].items())
