"""A run's figures as a Prometheus text file, for the node exporter's textfile collector."""

import os
import time
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

_FIGURES = {
    "rows": ("rows", "Rows of the input, skipped ones included."),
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
_MOST_FEATURES = 10


def write_metrics(path: str, exit_status: int, report: dict[str, Any]) -> None:
    """The file is replaced atomically. A failed run has an empty report, and writes only its status."""
    registry = CollectorRegistry()
    # The collector rejects a series that two files share. A job's output changes by the day; this does not.
    file = os.fsencode(Path(path).absolute()).decode(errors="backslashreplace")

    def family(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"bigfkc_{name}", meaning, ("file", *labels), registry=registry)

    def gauge(name: str, meaning: str) -> Gauge:
        return family(name, meaning).labels(file)

    gauge("exit_status", "0 done, 2 bad input, 3 drift, 75 worth retrying, 1 a bug.").set(exit_status)
    gauge("end_timestamp_seconds", "When the run ended.").set(time.time())
    if "cluster_sizes" in report:
        for key, (name, meaning) in _FIGURES.items():
            gauge(name, meaning).set(report[key])
        gauge("warnings", "Number of warnings.").set(len(report["warnings"]))
        drift = report.get("drift") or {}
        for key, (name, meaning) in _DRIFT.items():
            if drift.get(key) is not None:
                gauge(name, meaning).set(drift[key])
        if (grown := report.get("new_clusters")) is not None:
            gauge("new_clusters", "Clusters that this update added.").set(len(grown))
        by_label = {
            ("cluster_share_before", "Each cluster's share of the fitted rows.", "cluster"): dict(
                enumerate(drift.get("shares_before") or ())
            ),
            ("cluster_share_now", "Each cluster's share of the new rows.", "cluster"): dict(
                enumerate(drift.get("shares_now") or ())
            ),
            ("changed_feature_rank", "The features that changed, from 1 for the most.", "feature"): {
                name: rank for rank, name in enumerate(drift.get("features", ())[:_MOST_FEATURES], 1)
            },
            ("cluster_rows", "Rows in each cluster.", "cluster"): dict(enumerate(report["cluster_sizes"])),
            ("validity_index", "Validity indices.", "index"): report["indices"],
            ("cluster_moved", "How far an update moved each centre.", "cluster"): dict(
                enumerate((report["movement"] or {}).get("moved", ()))
            ),
        }
        for description, values in by_label.items():
            series = family(*description)
            for label, value in values.items():
                if value is not None:
                    series.labels(file, label).set(value)
    write_to_textfile(path, registry)
