"""What `predict` and `update` add to a report: how the new rows differ from the fitted ones."""

from dataclasses import dataclass
from typing import Any

from bigfkc.engine.drift.verdict import Drift
from bigfkc.engine.fitted import Fitted
from bigfkc.errors import DriftError, InputError, join_names
from bigfkc.jobs.findings import as_json
from bigfkc.jobs.result import Result
from bigfkc.metrics.comparisons import SMALL_EFFECT, has_risen
from bigfkc.metrics.statistics import Statistics
from bigfkc.storage.source import Layout

_SKIPPED_JUMP = 1.75 * SMALL_EFFECT  # from none to 3%, or from 5% to 15%


@dataclass(frozen=True, eq=False)
class Baseline:
    """The result whose model a job starts from."""

    result: Result
    decay: float = 0.0  # of an update

    def add_drift(
        self, report: dict[str, Any], fitted: Fitted, layout: Layout, statistics: Statistics
    ) -> dict[str, Any]:
        """Add the drift, and warnings of it, to a report. `layout` and `statistics` are the new rows'."""
        old = self.result.model
        is_update = report["command"] == "update"
        if old.outliers is None or (statistics.sample is None and statistics.weights.any()):
            return report  # a released model, or blocks that were labelled without a sample
        any_dropped = statistics.skipped + statistics.sizes.sum() < layout.n_rows
        drift = Drift.from_statistics(
            old, statistics, own_scores=not is_update, may_be_empty=any_dropped or not layout.n_inside
        )
        before, n_before = self._skipped_before()
        n_now = layout.n_inside
        now = (statistics.skipped - layout.rows_masked) / max(n_now, 1)
        after, n_after = before, n_before
        if is_update and n_now:
            n_after = n_before * (1 - self.decay) + n_now
            after = before + (now - before) * n_now / n_after
        reasons = list(drift.reasons)
        if n_now and has_risen(before, n_before, now, n_now, least=_SKIPPED_JUMP):
            reasons.insert(0, f"{now:.1%} of the rows were skipped, against {before:.1%} before")
        warnings = []
        if reasons:
            warnings.append(f"The data has drifted: {'; '.join(reasons)}.")
        if is_update and drift.fading:
            fading = join_names(map(fitted.format_cluster, drift.fading), 10)
            warnings.append(
                f"Cluster {fading} is fading: it has few of the new rows, or none. It keeps its number."
            )
        verdict = {
            "drifted": bool(reasons),
            "reasons": reasons,
            "outlier_share": drift.outlier_share,
            "novel_share": drift.novel_share,
            "shares_before": drift.shares_before,
            "shares_now": drift.shares_now,
            "fading": drift.fading,
            "features": drift.features,
            "skipped_before": before,
            "skipped_now": now,
            "rows_before": n_before,
            "skipped_after": after,
            "rows_after": n_after,
        }
        return report | {"drift": as_json(verdict), "warnings": [*warnings, *report["warnings"]]}

    def _skipped_before(self) -> tuple[float, float]:
        """Return the share of the rows behind the model that were skipped, and the number of those rows."""
        report = self.result.report
        drift = report.get("drift")
        if not drift:
            return _skipped_share(report)
        if "rows_after" in drift:
            return drift["skipped_after"], drift["rows_after"]
        if report["command"] == "predict":  # This report, and the next, are of an earlier release.
            return drift["skipped_before"], drift["rows_before"]
        n_earlier = drift["rows_before"] * (1 - report["options"]["decay"])
        share, n_rows = _skipped_share(report)
        n_skipped = drift["skipped_before"] * n_earlier + share * n_rows
        return n_skipped / (n_earlier + n_rows), n_earlier + n_rows


def _skipped_share(report: dict[str, Any]) -> tuple[float, float]:
    """Return the share of the rows that were skipped, and their number. Rows outside a mask do not count."""
    masked = report.get("rows_masked", 0)
    inside = max(report["rows"] - masked, 1)
    return (report["rows_skipped"] - masked) / inside, inside


def require_scores(result: Result, option: str) -> None:
    if result.model.outliers is None:
        raise InputError(
            f"{option} needs outlier scores, and the model in {result.path} is from a version without them. "
            "Fit it again, or leave the option out."
        )


def fail_if_drifted(result: Result) -> None:
    drift = result.report.get("drift")
    if not drift:
        raise InputError(f"{result.path} was made by a version that did not judge drift. Add --overwrite.")
    if drift["drifted"]:
        cause = "; ".join(drift["reasons"])
        raise DriftError(f"{result.path} is written, but the data has drifted: {cause}.", result)
