"""Tables of flags, categories and ratings, whose clusters show in how often each pattern of values occurs."""

import numpy as np
import pandas as pd
import pytest
from numpy.random import default_rng
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc.algorithms.graph.patterns import _find_saddles


def table(x):
    return pd.DataFrame(x).add_prefix("q")


def letters(codes):
    return table(np.array(list("abcdef"))[codes])


def flags(rng, classes, width=9, noise=0.07):
    """Class c sets every third flag, starting at c."""
    typical = np.arange(width) % 3 == classes[:, None]
    return table(typical ^ (rng.random(typical.shape) < noise))


def categories(rng, classes):
    codes = classes[:, None] + np.arange(6)
    return letters((codes + (rng.random(codes.shape) < 0.15) * rng.integers(1, 3, codes.shape)) % 3)


def ratings(rng, classes):
    means = np.array([[1.5, 1.5, 4.5, 4.5], [4.5, 4.5, 4.5, 1.5], [1.5, 4.5, 1.5, 1.5]])[classes]
    return table(np.clip(rng.normal(means, 0.6).round(), 1, 5).astype(int))


def score(truth, result):
    return adjusted_rand_score(truth, result.labels[:])


WITH_CLASSES = {
    "flags": flags,
    "twelve flags": lambda rng, classes: flags(rng, classes, 12, 0.1),
    "categories": categories,
    "ratings": ratings,
    "flags and an age": lambda rng, classes: flags(rng, classes).assign(
        age=rng.normal(45, 12, len(classes)).round()
    ),
    "flags with gaps": lambda rng, classes: (
        flags(rng, classes).astype(float).mask(rng.random((len(classes), 9)) < 0.05)
    ),
    "counts": lambda rng, classes: table(rng.poisson(np.where(np.arange(6) % 3 == classes[:, None], 6, 0.3))),
}
WITHOUT_CLASSES = {
    "skewed flags": lambda rng, n: table(rng.random((n, 9)) < rng.uniform(0.05, 0.5, 9)),
    "categories": lambda rng, n: letters(rng.integers(3, size=(n, 4))),
    "heaped ratings": lambda rng, n: table(rng.choice(5, (n, 4), p=[0.25, 0.15, 0.25, 0.15, 0.2])),
    "correlated counts": lambda rng, n: table(rng.poisson(np.exp(rng.normal(0, 0.6, (n, 1))), (n, 7))),
    "copied rows": lambda rng, n: table(
        (rng.random((n // 20, 14)) < 0.4).repeat(rng.integers(5, 35, n // 20), axis=0)
    ),
}


@pytest.mark.parametrize("n", [2000, 30_000])
@pytest.mark.parametrize("case", WITH_CLASSES)
def test_classes_are_found_however_many_rows_repeat_them(case, n):
    classes = np.arange(n) % 3
    result = bigfkc.cluster(WITH_CLASSES[case](default_rng(0), classes), all_columns=True, missing="impute")
    assert result.report["n_clusters"] == 3
    assert score(classes, result) > 0.9


@pytest.mark.parametrize("n", [3000, 20_000])
@pytest.mark.parametrize("case", WITHOUT_CLASSES)
def test_a_table_without_classes_is_one_cluster(case, n):
    report = bigfkc.cluster(WITHOUT_CLASSES[case](default_rng(0), n), all_columns=True).report
    assert (report["n_clusters"], report["structure"]) == (1, "none")


@pytest.mark.parametrize("strategy", ["rse", "sp", "online"])
def test_a_rare_class_is_kept_beside_a_giant(strategy, rng):
    classes = rng.choice(3, 40_000, p=[0.9, 0.09, 0.01])
    result = bigfkc.cluster(flags(rng, classes, 12), strategy=strategy)
    assert result.report["n_clusters"] == 3
    assert np.mean(result.labels[:][classes == 2] == 2) > 0.9


def test_a_table_of_counted_patterns_gives_the_clusters_of_its_rows(rng):
    rows = flags(rng, np.arange(3000) % 3)
    counted = rows.value_counts().rename("n").reset_index()
    by_weight = bigfkc.predict(bigfkc.cluster(counted, weights="n"), rows.assign(n=1))
    assert score(bigfkc.cluster(rows).labels[:], by_weight) > 0.99


@pytest.mark.parametrize("k", [2, 3, 5])
def test_a_given_k_is_kept(k, rng):
    result = bigfkc.cluster(flags(rng, np.arange(3000) % 3), n_clusters=k)
    assert len(np.unique(result.labels[:])) == k


def test_a_pattern_between_two_classes_belongs_to_both(rng):
    rows = flags(rng, np.arange(20_000) % 3, 12, 0.1)
    result = bigfkc.cluster(rows)
    typical = np.arange(12) % 3 == np.arange(2)[:, None]
    between = np.where(np.arange(12) < 6, *typical)
    memberships = bigfkc.predict(result, table(np.r_[typical, [between]])).memberships[:]
    assert memberships[:2].max(axis=1).min() > 0.95
    assert memberships[2, memberships[:2].argmax(axis=1)].min() > 0.25
    assert (result.report["structure"], result.report["warnings"]) == ("clear", [])


@pytest.mark.parametrize(("n", "n_seen"), [(3000, 150), (3000, 600), (20_000, 2000)])
def test_a_class_without_known_rows_gets_its_own_cluster_despite_strays(n, n_seen, rng):
    classes = np.arange(n) % 3
    known = np.where((np.arange(n) < n_seen) & (classes < 2), classes, -1)
    labels = bigfkc.cluster(flags(rng, classes, noise=0.1), known_labels=known).labels[:]
    assert np.mean(labels == classes) > 0.95


def test_a_far_group_among_sparse_counts_is_still_found(rng):
    counts = rng.poisson(0.15, (10_000, 6))
    is_far = np.arange(10_000) < 100
    counts[is_far, 0] += 40
    assert score(is_far, bigfkc.cluster(table(counts))) > 0.99


@pytest.mark.parametrize("seed", range(5))
def test_a_saddle_is_the_first_pattern_that_joins_a_peak_to_a_commoner_one(seed):
    is_adjacent = np.triu(default_rng(seed).random((40, 40)) < 0.05, 1)
    is_adjacent |= is_adjacent.T

    def find_saddle(pattern):
        for last in range(pattern, 40):
            components = connected_components(is_adjacent[: last + 1, : last + 1])[1]
            if components[pattern] in components[:pattern]:
                return last
        return -1

    assert _find_saddles(is_adjacent).tolist() == [find_saddle(pattern) for pattern in range(40)]


def test_a_new_class_takes_its_commonest_patterns_when_a_model_grows(rng, tmp_path):
    fitted = bigfkc.cluster(flags(rng, np.arange(6000) % 2, 24))
    classes = np.arange(6000) % 3
    grown = bigfkc.update(fitted, flags(rng, classes, 24), tmp_path / "grown", grow=True)
    assert score(classes, grown) > 0.97
