"""`--batch`: what is removed, what must survive, and batches that come later."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.metrics import adjusted_rand_score

import bigfkc
from bigfkc.encodings.batches import estimate_batch_offsets
from bigfkc.engine.preparation import Correct
from bigfkc.numerics.coreset import Coreset

PLAIN = {"kernel": "linear", "scale": "none", "batch": "site"}


def site(name, sizes, offset, seed=0):
    """Kinds that lie 14 apart, in so many rows each, with an offset in the first and the last two columns."""
    kind = np.repeat(np.arange(len(sizes)), sizes)
    x = np.random.default_rng([seed, *name.encode()]).normal(size=(len(kind), 6)) + 10 * np.eye(6)[kind]
    x[:, [0, 4, 5]] += offset
    return pd.DataFrame(x).add_prefix("x").assign(site=name, kind=kind)


def estimate(x, batch, rng):
    return estimate_batch_offsets([Coreset.from_rows(x[batch == b]) for b in np.unique(batch)], None, rng)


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
    estimate(x, batch, rng).subtract_from(x, batch)
    means = pd.DataFrame(x).groupby([batch, kind]).mean()
    assert_allclose(means.loc[0], means.loc[1], atol=0.5)


def test_a_row_loses_the_blend_of_its_own_batchs_offsets(rng):
    batch, x = rng.integers(3, size=600), rng.normal(size=(600, 4))
    table = estimate(x + batch[:, None], batch, rng)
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
    estimate(x, batch, rng).subtract_from(x, batch)
    means = pd.DataFrame(x).groupby(kind).mean().to_numpy()
    assert np.linalg.norm(means[1:] - means[0], axis=1).min() > 6.5


@pytest.mark.parametrize(
    ("n_shared", "n_batches", "width", "shift"), [(3, 2, 10, 7), (2, 2, 40, 7), (4, 4, 6, 15), (1, 2, 10, 0)]
)
def test_two_kinds_that_each_lie_in_one_batch_stay_apart(n_shared, n_batches, width, shift, rng):
    kind = np.arange(1500) % (n_shared + 2)
    batch = np.where(kind < 2, kind, rng.integers(n_batches, size=1500))
    centres = 20 * np.eye(n_shared + 2, width, -1)
    centres[1] = 7 * np.eye(width)[0]
    x = centres[kind] + rng.normal(size=(1500, width))
    x[:, -1] += shift * batch
    estimate(x, batch, rng).subtract_from(x, batch)
    means = pd.DataFrame(x).groupby([kind, batch]).mean()
    assert np.linalg.norm(means.loc[0, 0] - means.loc[1, 1]) == pytest.approx(7, abs=1)
    assert np.linalg.norm(means.loc[2, 0] - means.loc[2, 1]) < 1


def test_a_far_kind_that_a_batchs_gain_has_moved_is_still_one_kind(rng):
    kind, batch = np.arange(1600) % 4, np.arange(1600) // 800
    centres = np.array([[0, 0, 0], [10, 0, 0], [0, 10, 0], [50, 50, 0]])
    x = (centres[kind] + rng.normal(size=(1600, 3))) * (1 + 0.1 * batch[:, None])
    estimate(x, batch, rng).subtract_from(x, batch)
    means = pd.DataFrame(x).groupby([batch, kind]).mean()
    assert_allclose(means.loc[0], means.loc[1], atol=1)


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


@pytest.mark.parametrize("command", [bigfkc.predict, bigfkc.update])
def test_a_batch_that_was_met_with_three_rows_is_corrected_once_it_brings_more(command, fitted, tmp_path):
    first = site("new", [3], (-10, 0, 0)).assign(
        x1=lambda rows: rows.x1 + 10
    )  # They pass for the second kind.
    met = bigfkc.update(fitted, first, tmp_path / "met")
    assert_array_equal(bigfkc.predict(met, first).memberships[:], met.memberships[:])
    more = site("new", [80, 80, 80, 80], (-10, 0, 0), seed=1).assign(x1=lambda rows: rows.x1 + 10)
    later = command(met, more, tmp_path / "later")
    assert adjusted_rand_score(np.r_[SITES.kind, more.kind], np.r_[fitted.labels[:], later.labels[:]]) == 1


def test_a_batch_that_is_appended_a_few_rows_at_a_time_is_corrected_by_them_all(tmp_path):
    rows = site("a", [100, 100, 100], 0)
    result = bigfkc.cluster(rows, tmp_path / "fit", 3, exclude="kind", **PLAIN)
    new = site("b", [5, 5, 5], (-10, 0, 0)).assign(x1=lambda rows: rows.x1 + 10)
    for _, night in new.groupby("kind"):
        rows = pd.concat([rows, night], ignore_index=True)
        result = bigfkc.append(result, input=rows, learn=True)
    assert result.model.preparation.find_step(Correct).provisional == {"b": 15}
    assert_array_equal(bigfkc.predict(result, new).labels[:], result.labels[:][100 * new.kind])


def test_a_batch_of_many_rows_keeps_its_offsets_so_that_its_shift_is_drift(fitted):
    assert bigfkc.predict(fitted, site("a", [300, 300, 300], (0, 0, 9))).report["drift"]["drifted"]


def test_a_condition_does_not_thin_the_sample_of_a_batch_that_it_mostly_leaves_out(monkeypatch):
    monkeypatch.setattr("bigfkc.engine.batches.batch_sample_rows", lambda layout: 200)
    rows = pd.concat([site("a", [100, 100, 100], 0), site("b", [5000] * 3, (12, 0, -20))], ignore_index=True)
    rows["used"] = np.where((rows.site == "a") | (rows.index % 300 == 0), "yes", "no")
    labels = bigfkc.cluster(rows, None, 3, exclude="kind", where="used=yes", **PLAIN).labels[:]
    assert adjusted_rand_score(rows.kind[labels >= 0], labels[labels >= 0]) == 1


@pytest.mark.parametrize("option", ["where", "within"])
def test_a_prediction_names_only_the_batches_of_its_own_rows(option, tmp_path):
    apart = site("SECRET-apart", [0, 0, 0, 100], 0)  # The fit warns of this one.
    fitted_rows = pd.concat([site("SECRET-fitted", [60, 60, 60], 0), apart], ignore_index=True)
    fit = bigfkc.cluster(fitted_rows, tmp_path / "fit", 4, exclude="kind", **PLAIN)
    new = [site("ours", [30, 30, 30], 0), apart, site("SECRET-new", [0, 0, 0, 30], 0)]
    rows = pd.concat(new, ignore_index=True)
    rows.to_parquet(file := tmp_path / "rows", partition_cols=["site"], index=False)
    everyone = bigfkc.predict(fit, file, tmp_path / "everyone")
    ways = {"where": "kind<3", "within": (everyone, np.unique(everyone.labels[-90:]).tolist())}
    ours = bigfkc.predict(fit, file, tmp_path / "ours", **{option: ways[option]})
    bigfkc.write_report(ours, tmp_path / "page.html")
    assert list(ours.report["batch_shares"]) == ["ours"]
    files = [tmp_path / "page.html", *(tmp_path / "ours").rglob("*")]
    assert [path for path in files if path.is_file() and b"SECRET" in path.read_bytes()] == []


def test_a_folder_whose_partitions_are_not_named_can_still_grow(fitted, tmp_path):
    def add(name):
        site(name, [20, 20, 20], 0).to_parquet(tmp_path / "rows", partition_cols=["site"], index=False)

    add("m")
    result = bigfkc.predict(fitted, tmp_path / "rows", tmp_path / "out", where="kind<2")
    for name in ("a", "z"):
        add(name)
        assert bigfkc.append(result.path).report["rows_added"] == 60
    assert bigfkc.append(result.path).report["rows_added"] == 0


def test_rows_that_are_all_left_out_can_be_appended(tmp_path):
    rows = site("a", [50, 50, 50], 0)
    result = bigfkc.cluster(rows, tmp_path / "fit", 3, exclude="kind", where="kind<3", **PLAIN)
    grown = bigfkc.append(result, input=pd.concat([rows, site("b", [0, 0, 0, 9], 0)], ignore_index=True))
    assert grown.report["batch_shares"] == {"a": [1, 1, 1]}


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
