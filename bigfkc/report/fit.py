"""What the page says of the fit itself, whatever level it shows."""

from typing import Any

import numpy as np

from bigfkc.engine.drift.reference import Seen, thinned_by_cluster
from bigfkc.engine.edited import labels_in
from bigfkc.engine.fitted import Fitted
from bigfkc.jobs.result import Result, model_at_hand
from bigfkc.report.charts import curve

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
