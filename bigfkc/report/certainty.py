"""How firmly the rows belong, at one level of the page."""

from typing import Any

from bigfkc.descriptions.describe import certainty_caveat
from bigfkc.descriptions.survey import Survey
from bigfkc.descriptions.wording import percent
from bigfkc.report.charts import histogram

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
