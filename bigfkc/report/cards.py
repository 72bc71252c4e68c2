"""Descriptions as the page shows them: the cards, the tree, and what has drifted."""

from itertools import zip_longest
from typing import Any

import numpy as np

from bigfkc.descriptions.evidence import Evidence
from bigfkc.descriptions.picking import KINDS
from bigfkc.descriptions.stop_words import is_stop_word
from bigfkc.descriptions.wording import Trait, cells_text, shortened
from bigfkc.storage.export.colours import palette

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
