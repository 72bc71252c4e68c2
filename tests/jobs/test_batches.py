"""`--batch`: what is removed, what must survive, and batches that come later."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc.encodings.batches import estimate_batch_offsets
from bigfkc.numerics.coreset import Coreset

PLAIN = {"kernel": "linear", "scale": "none", "batch": "site"}


def site(name, sizes, offset, seed=0):
    """Kinds that lie 14 apart, in so many rows each, with an offset in the first and the last two columns."""
    kind = np.repeat(np.arange(len(sizes)), sizes)
    x = np.random.default_rng([seed, *name.encode()]).normal(size=(len(kind), 6)) + 10 * np.eye(6)[kind]
    x[:, [0, 4, 5]] += offset
    return pd.DataFrame(x).add_prefix("x").assign(site=name, kind=kind)


SITES = pd.concat(
    [
        site("a", [150, 150, 150], 0),
        site("b", [100, 60, 0, 300], (0, 6, 3)),  # the only one with the fourth kind
        site("c", [0, 200, 40], (12, 0, -20)),
        site("few", [3, 3, 2], (0, -9, 0)),
    ],
    ignore_index=True,
).sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return bigfkc.cluster(SITES, tmp_path_factory.mktemp("sites") / "fit", 4, exclude="kind", **PLAIN)


@pytest.mark.parametrize("strategy", ["exact", "rse", "sp", "online"])
def test_kinds_are_found_across_batches_of_any_mix_and_size(strategy, small_blocks, tmp_path):
    found = bigfkc.cluster(SITES, tmp_path / "out", 4, exclude="kind", strategy=strategy, **PLAIN)
    assert adjusted_rand_score(SITES.kind, found.labels[:]) > 0.99
    expected = pd.crosstab(found.labels[:], SITES.site.to_numpy(), normalize="index")
    assert_allclose(pd.DataFrame(found.report["batch_shares"])[expected.columns], expected)


def test_an_offset_that_differs_by_kind_is_removed_for_each(rng):
    kind, batch = np.arange(1200) % 2, np.arange(1200) // 600
    x = rng.normal(size=(1200, 3)) + np.c_[20 * kind, batch * (6 * kind - 3), 0 * kind]
    estimate_batch_offsets(Coreset.from_rows(x), batch, None, rng).subtract_from(x, batch)
    means = pd.DataFrame(x).groupby([batch, kind]).mean()
    assert_allclose(means.loc[0], means.loc[1], atol=0.5)


def test_a_row_loses_the_blend_of_its_own_batchs_offsets(rng):
    batch, x = rng.integers(3, size=600), rng.normal(size=(600, 4))
    table = estimate_batch_offsets(Coreset.from_rows(x + batch[:, None]), batch, None, rng)
    is_own = np.repeat(np.arange(3), table.n_anchors) == batch[:, None]
    scores = table.log_rows - cdist(x, table.anchors, "sqeuclidean") / table.softness[0]
    expected = x - softmax(np.where(is_own, scores, -np.inf), axis=1) @ table.offsets
    expected[0], batch[0] = x[0], -1
    table.subtract_from(x, batch)
    assert_allclose(x, expected, atol=1e-6)


def test_more_batches_make_no_more_files(tmp_path, rng):
    frame = pd.DataFrame(rng.normal(size=(600, 2)), columns=["a", "b"])
    counts = []
    for n in (2, 40):
        bigfkc.cluster(frame.assign(day=np.arange(600) % n), tmp_path / str(n), 2, batch="day")
        counts.append(len(list((tmp_path / str(n)).rglob("*"))))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("seed", range(3))
def test_a_kind_of_one_batch_is_not_laid_on_its_neighbours(seed):
    rng = np.random.default_rng(seed)
    batch = rng.integers(4, size=4000)
    kind = rng.integers(batch > 0, 7)  # the kind 0 lies amid the others, 8 from each
    x = 8 * np.eye(7, 50, -1)[kind] + rng.normal(size=(4000, 50)) + rng.normal(0, 3, (4, 50))[batch]
    estimate_batch_offsets(Coreset.from_rows(x), batch, None, rng).subtract_from(x, batch)
    means = pd.DataFrame(x).groupby(kind).mean().to_numpy()
    assert np.linalg.norm(means[1:] - means[0], axis=1).min() > 6.5


@pytest.mark.parametrize("sizes", [[80, 80, 80, 80], [0, 20, 0, 200], [2, 2, 2]])
def test_a_new_batch_is_brought_onto_the_fitted_rows(fitted, sizes, tmp_path):
    new = site("new", sizes, (12, 5, 0))
    labels = np.r_[fitted.labels[:], bigfkc.predict(fitted, new, tmp_path / "out").labels[:]]
    assert bigfkc.predict(fitted, new, tmp_path / "out").report["blocks_labelled"] == 0
    assert adjusted_rand_score(np.r_[SITES.kind, new.kind], labels) == 1


def test_a_new_kind_in_a_new_batch_is_drift_and_an_update_keeps_the_batch(fitted, tmp_path):
    new = site("new", [100, 100, 100, 0, 100], (0, 0, 7))
    grown = bigfkc.update(fitted, new, tmp_path / "grown", grow=True)
    assert grown.report["drift"]["drifted"] and adjusted_rand_score(new.kind, grown.labels[:]) == 1
    one = bigfkc.predict(grown, new[-1:], tmp_path / "one")
    assert one.labels[0] == grown.labels[-1] == 4


def test_a_batch_of_one_kind_of_its_own_is_left_apart_with_a_warning(tmp_path):
    rows = pd.concat([site("a", [100, 100, 100], 0), site("b", [0, 0, 0, 200], 0)], ignore_index=True)
    found = bigfkc.cluster(rows, tmp_path / "out", 4, exclude="kind", **PLAIN)
    assert adjusted_rand_score(rows.kind, found.labels[:]) == 1
    assert any("site = b resemble no other" in warning for warning in found.report["warnings"])


def test_the_mix_is_described_shown_and_kept_by_an_edit(fitted, tmp_path):
    private = int(fitted.labels[:][SITES.kind == 3][0])
    assert bigfkc.describe(fitted, input=SITES)["clusters"][private]["batches"] == {"b": 1}
    bigfkc.write_report(fitted, tmp_path / "page.html", input=SITES)
    assert "Batches: b 100%" in (tmp_path / "page.html").read_text(encoding="utf-8")
    edited = bigfkc.edit(fitted, tmp_path / "edited", merge=[[0, 1, 2, 3]])
    assert_allclose(edited.report["batch_shares"]["b"][0], np.mean(SITES.site == "b"))


def test_a_new_batch_without_memberships_is_described_as_corrected(fitted, tmp_path):
    new = site("new", [50, 50, 50, 50], (12, 5, 0))
    found = [bigfkc.predict(fitted, new, tmp_path / f"top{top}", top=top) for top in (0, 4)]
    evaluated, stored = ([c["certainty"] for c in bigfkc.describe(r, input=new)["clusters"]] for r in found)
    assert_allclose(evaluated, stored, atol=1e-3)


def test_an_estimator_corrects_a_numeric_batch_and_does_not_cluster_it():
    rows = SITES.drop(columns="kind").assign(site=pd.factorize(SITES.site)[0])
    model = bigfkc.FuzzyKernelClustering(4, **PLAIN).fit(rows)
    assert model.model_.n_features == 6 and adjusted_rand_score(SITES.kind, model.predict(rows)) > 0.99
