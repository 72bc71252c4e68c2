"""Hints where classes are not the data's clusters, and an automatic m that must not collapse."""

from dataclasses import replace

import numpy as np
import pytest

import bigfkc
from bigfkc.algorithms.catalogue import CORES
from bigfkc.algorithms.kfcm import KernelMeansRule
from bigfkc.numerics.memberships import describe_collapse
from bigfkc.protocol import Hints
from tests.algorithms.cases import PLAIN, fit, groups, sq

WIDE = groups([30] * 4, 6 * np.eye(4, 400))


def first_of_each(y, count):
    rows = np.concatenate([np.flatnonzero(y == label)[:count] for label in np.unique(y)])
    return np.c_[rows, y[rows]]


def stripes():
    """Two classes that lie side by side across two far groups."""
    x, corner = groups([60] * 4, [[0, 0], [0, 4], [9, 0], [9, 4]])
    return x, corner % 2


@pytest.mark.parametrize(("x", "y"), [WIDE, stripes()], ids=["wide", "stripes"])
def test_known_labels_do_as_well_as_their_nearest_mean(x, y):
    known = first_of_each(y, 6)
    means = [x[known[known[:, 1] == label, 0]].mean(axis=0) for label in np.unique(y)]
    u = fit(CORES["ss-kfcm"](), x, y.max() + 1, hints=Hints(known_labels=known)).memberships(x)
    assert np.mean(u.argmax(axis=1) == y) >= np.mean(sq(x, means).argmin(axis=1) == y) - 0.01
    assert u.max(axis=1).mean() > 0.55


def test_held_out_rows_give_the_other_rows_a_say_where_they_help():
    x, y = groups([60] * 6, 4.5 * np.eye(6, 200))
    hints = Hints(known_labels=first_of_each(y, 5))
    chosen, anchored = (fit(CORES["ss-kfcm"](trust=trust), x, 6, hints=hints) for trust in (None, 100))
    right = [np.mean(model.memberships(x).argmax(axis=1) == y) for model in (chosen, anchored)]
    assert right[0] > right[1] + 0.05
    assert next(choice.value for choice in chosen.notes.choices if choice.name == "trust") < 1


@pytest.mark.parametrize("n_clusters", [3, 5])
def test_every_row_may_be_known_even_if_clusters_are_left_over(n_clusters):
    x, y = groups([30] * 3, 10 * np.eye(3))
    model = fit(CORES["ss-kfcm"](), x, n_clusters, hints=Hints(known_labels=first_of_each(y, 30)))
    assert np.mean(model.memberships(x).argmax(axis=1) == y) > 0.9


@pytest.mark.parametrize("strategy", ["exact", "rse", "sp"])
def test_a_run_in_which_every_row_is_known_keeps_them_without_a_warning(strategy, tmp_path):
    x, y = groups([50] * 3, 10 * np.eye(3))
    result = bigfkc.cluster(x, tmp_path / "out", 3, algorithm="ss-kfcm", known_labels=y, strategy=strategy)
    assert result.report["hints_satisfied"] == 1 and not result.report["warnings"]


def test_pairs_that_the_rows_cannot_keep_are_warned_of(tmp_path, rng):
    x, _ = groups([100, 100], [[0], [9]])
    pairs = rng.choice(200, (60, 2), replace=False)
    options = {"algorithm": "ss-rfcmk", "gamma": 0.02, "m": 1.5, "params": {"starts": 1}}
    result = bigfkc.cluster(
        x, tmp_path / "out", 2, should_link=pairs[:30], should_not_link=pairs[30:], **options
    )
    assert any("of the hints" in warning for warning in result.report["warnings"])


def test_pairs_cannot_hide_a_collapse():
    x, y = WIDE
    pairs = np.c_[np.arange(0, 120, 2), np.arange(1, 120, 2)]
    together = y[pairs[:, 0]] == y[pairs[:, 1]]
    core = CORES["ss-rfcmk"](gamma=1 / 800, starts=1, max_iterations=20)
    assert (
        fit(core, x, 4, hints=Hints(pairs[together], pairs[~together])).memberships(x).max(axis=1).mean()
        > 0.55
    )


def test_an_automatic_m_is_lowered_when_only_the_last_iterations_collapse(monkeypatch):
    def late(rule, step):
        return step.m > 1.2 and len(step.history) > 60

    monkeypatch.setattr(KernelMeansRule, "is_collapsed", late)
    x, _ = groups([30] * 3, 10 * np.eye(3))
    (choice,) = (
        c for c in fit(replace(PLAIN, tolerance=0, max_iterations=70), x, 3).notes.choices if c.name == "m"
    )
    assert (choice.value, choice.reason) == (1.2, "the memberships collapsed at 1.35")


def test_an_inherited_m_is_lowered_if_it_was_automatic():
    x, _ = WIDE
    near = 0.02 * x + 6 * np.eye(4, 400)[WIDE[1]]
    for m, collapses in [(None, False), (2.0, True)]:
        core = replace(PLAIN, m=m, gamma=1e-3, starts=1)
        later = fit(core, x, 4, start=fit(core, near, 4), representative=False)
        assert bool(describe_collapse(later.memberships(x), np.ones(len(x)))) == collapses
