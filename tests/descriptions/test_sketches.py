import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from bigfkc.descriptions import terms, traits
from bigfkc.descriptions.measures import Measures
from bigfkc.descriptions.naming import choose_name_traits, name_clusters
from bigfkc.descriptions.terms import TextCounts
from bigfkc.descriptions.traits import compute_quartiles, find_number_traits, find_term_traits


def naive_kuiper(x, inside, weights):
    x, inside, weights = (array[np.isfinite(x)] for array in (x, inside, weights))
    gaps = [
        np.average(x[inside] <= cut, weights=weights[inside])
        - np.average(x[~inside] <= cut, weights=weights[~inside])
        for cut in np.unique(x)
    ]
    return max(gaps) - min(gaps)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_separation_is_kuipers_statistic(rng, monkeypatch, form):
    monkeypatch.setattr(traits, "_TILE_ENTRIES", 150)
    clusters, weights = rng.integers(3, size=80), rng.uniform(1, 9, 80)
    x = np.rint(rng.normal(clusters[:, None] - 1, 2, (80, 7))) * (rng.random((80, 7)) < 0.7) * 1e200
    x[rng.random(x.shape) < 0.1], x[:, 3] = np.nan, 5
    found = np.hstack([a + b for _, a, b, _ in traits.compute_separations(form(x), clusters, weights, 3)])
    naive = [[naive_kuiper(column, clusters == c, weights) for column in x.T] for c in range(3)]
    assert_allclose(found, naive, atol=1e-9)


def test_the_middle_of_a_scale_and_a_night_are_traits(rng):
    clusters, rows = np.arange(900) % 3, np.arange(900)
    x = np.c_[rng.normal(10 * clusters), rng.normal(8 * clusters, 1) % 24, rng.normal(size=900) * 1e9]
    measures = Measures(["depth", "at:hour", "noise"], rows, x, kinds=["number", "hour", "number"])
    traits = find_number_traits(measures, rows, clusters, np.ones(900), 3)
    depth, hour = ([t for own in traits for t in own if t["column"] == name] for name in measures.names[:2])
    assert [(t["direction"], t["score"]) for t in depth] == [("low", 1), ("middling", 1), ("high", 1)]
    assert_allclose(hour[0]["quartiles"][::2], [23.33, 0.67], atol=0.2)
    assert_allclose(depth[0]["quartiles_elsewhere"][::2], [10, 20], atol=0.3)
    assert all(
        own[-1]["column"] == "noise" and own[-1] not in choose_name_traits(own, lambda _: True)
        for own in traits
    )


def test_a_traits_quartiles_and_shares_are_those_of_its_weighted_rows(rng):
    clusters, weights = rng.integers(6, size=500), rng.uniform(1, 5, 500)
    x = np.c_[np.rint(rng.normal(clusters, 2)), rng.random(500) < clusters / 6]
    x[rng.random(x.shape) < 0.1] = np.nan
    traits = find_number_traits(
        Measures(["count", "flag"], np.arange(500), x), np.arange(500), clusters, weights, 6
    )
    for cluster, own in enumerate(traits):
        assert len(own) == 2
        for trait in own:
            values = x[:, int(trait["column"] == "flag")]
            for suffix, side in (("", clusters == cluster), ("_elsewhere", clusters != cluster)):
                side = side & ~np.isnan(values)
                assert trait[f"quartiles{suffix}"] == compute_quartiles(values[side], weights[side])
                if trait["column"] == "flag":
                    share = np.average(values[side] == int(trait["value"]), weights=weights[side])
                    assert trait[f"share{suffix}"] == pytest.approx(share)


def counted(texts, clusters, step=50):
    counts = TextCounts.empty(2)
    for i in range(0, len(texts), step):
        part = pa.array(texts[i : i + step], pa.string())
        counts = counts.merge(
            TextCounts.from_cells(part, np.asarray(clusters[i : i + step]), 2, categorical=False)
        )
    kind, found = counts.choose_counts()
    names, table = found.terms.to_pylist(), found.counts.tocoo()
    return kind, {(c, names[t]): n for c, t, n in zip(table.row, table.col, table.data, strict=True)}


def test_words_are_counted_once_a_row_in_lower_case(rng):
    words = ["Card,", "card", "don't", "ÉTÉ!", "top-up", "'quoted'", "a", "(pin)", "404", "\n"]
    texts, clusters = [" ".join(rng.choice(words, 9)) for _ in range(200)], rng.integers(2, size=200)
    naive = Counter(
        (cluster, word)
        for text, cluster in zip(texts, clusters, strict=True)
        for word in set(re.findall(r"\w+'\w+|\w\w+", text.lower()))
    )
    kind, counts = counted(texts, clusters)
    assert (kind, {key: count for key, count in counts.items() if " " not in key[1]}) == ("word", naive)


def test_phrases_stop_at_punctuation_stop_words_and_the_end_of_a_text():
    texts = [f"rate {i}x, the Exchange rate; of a top-up card fee exchange" for i in range(10)]
    phrases = {term: count for (_, term), count in counted(texts, [0] * 10)[1].items() if " " in term}
    expected = ["exchange rate", "top up", "top up card", "card fee", "fee exchange", "card fee exchange"]
    assert phrases == dict.fromkeys(expected, 10)


@pytest.mark.parametrize(
    ("gap", "topics", "fillers"),
    [
        (" ", ["exchange rate", "lost card"], ["the", "my", "of", "is"]),
        ("", ["信用卡", "汇率"], ["我", "的", "了", "怎么", "是"]),
        ("", ["ฟุตบอล", "เลือกตั้ง"], ["และ", "ที่", "ของ", "ใน", "วันนี้"]),
        ("", ["ບານເຕະ", "ເລືອກຕັ້ງ"], ["ແລະ", "ທີ່", "ຂອງ", "ໃນ", "ມື້ນີ້"]),
    ],
)
def test_a_cluster_is_named_by_whole_words_and_phrases_in_any_script(rng, gap, topics, fillers):
    clusters = np.arange(200) % 2
    texts = [gap.join(rng.permutation([topics[c], *rng.choice(fillers, 8)])) for c in clusters]
    kind, found = TextCounts.from_cells(pa.array(texts), clusters, 2, categorical=False).choose_counts()
    traits = find_term_traits("text", kind, found, found.counts, np.bincount(clusters))
    assert [name.split(", ")[0] for name in names_of(traits)] == topics


def names_of(traits):
    return list(name_clusters(dict(enumerate(traits)), [lambda _: True] * len(traits)).values())


def test_names_differ_and_hold_no_stop_word():
    def words(*values):
        same = {"column": "text", "kind": "word", "share": 0.5, "share_elsewhere": 0.01}
        return [same | {"value": value, "score": 0.5 - 0.01 * place} for place, value in enumerate(values)]

    twins = words("why", "card", "fee", "atm", "cash", "pin"), words("fee", "card", "atm", "cash", "app")
    assert names_of([*twins, [], []]) == [
        "card, fee, atm, pin",
        "fee, card, atm, app",
        "nothing stands out (cluster 2)",
        "nothing stands out (cluster 3)",
    ]


def test_short_cells_that_repeat_are_categories_and_missing_is_one():
    found = counted(["North America", None, " ", "Asia"] * 30, [0, 0, 1, 1] * 30)
    levels = [(0, "North America"), (0, "(missing)"), (1, "(missing)"), (1, "Asia")]
    assert found == ("category", dict.fromkeys(levels, 30))


@pytest.mark.parametrize("form", ["{}", "{0} is one of many words in {0}"])
def test_ids_cannot_grow_the_counts_or_push_out_a_common_term(monkeypatch, form):
    monkeypatch.setattr(terms, "MAX_TERMS", 20)
    texts = [form.format("common" if i % 10 == 1 else f"id{i}") for i in range(2000)]
    _, counts = counted(texts, np.arange(2000) % 2)
    assert len({term for _, term in counts}) <= 40
    assert counts[1, "common"] == 200
