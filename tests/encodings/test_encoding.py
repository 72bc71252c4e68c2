import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bigfkc.encodings.table import Encoding, bound_encoded_width
from bigfkc.engine.preparation import Scale
from tests.storage.formats.reading import opened, read_all

RNG, N = np.random.default_rng(0), 3000
SHARES = RNG.dirichlet(np.ones(5), N)


def encoded(cells, columns=("a",), scale="standard", impute=False):
    source = opened(pd.DataFrame(cells), columns=columns).with_layout(keeps_missing=impute)
    rows = read_all(source, N)
    encoding = Encoding.fit(source.layout, rows, np.ones(len(rows)), np.arange(len(rows)), scale)
    assert encoding.width <= bound_encoded_width(source.layout)
    return encoding, rows, encoding(rows)


@pytest.mark.parametrize("n_levels", [2, 5, 31, 32, 200])
def test_a_category_weighs_as_much_as_one_number(n_levels):
    _, rows, points = encoded({"a": RNG.integers(n_levels, size=N)}, ("a:category",))
    assert points.var(axis=0).sum() == pytest.approx(1, abs=0.05)
    assert len(np.unique(points, axis=0)) == len(np.unique(rows))


def test_rare_and_unseen_levels_are_equally_far_from_the_others():
    encoding, _, points = encoded({"a": ["odd", *["x", "y", "y"] * 100]})
    unseen = encoding(np.array([[12345.0]]))
    assert encoding.categories[0].names == ("y", "x")
    assert_allclose(unseen[0], points[0])
    assert_allclose(*np.linalg.norm(points[1:3] - unseen, axis=1))


def test_midnight_is_no_edge():
    at = pd.Timestamp("2030") + pd.to_timedelta([23.5, 0.5, 1.5], "h")
    encoding, rows, points = encoded({"a": at}, ("a:hour",))
    assert_allclose(*np.linalg.norm(np.diff(points, axis=0), axis=1), rtol=1e-4)
    assert_allclose(
        encoding.decode_means(encoding.compute_summands(rows).mean(axis=0, keepdims=True)), [[0.5]], atol=1e-4
    )


@pytest.mark.parametrize(
    ("values", "bent"),
    [
        (RNG.lognormal(0, 2, N) * 1e-6, True),
        (RNG.lognormal(8, 1, N) * (RNG.random(N) < 0.3), True),
        (RNG.standard_cauchy(N), True),
        (RNG.normal(100, 10, N), False),
        (RNG.normal(9 * (RNG.random(N) < 0.3)), False),
        (RNG.random(N), False),
    ],
)
def test_auto_bends_only_heavy_tails_and_can_be_undone(values, bent):
    encoding, rows, points = encoded({"a": values}, scale="auto")
    assert bool(encoding.choices) == bent
    assert points.std() == pytest.approx(1, abs=0.1)
    assert_allclose(
        encoding.decode(points), rows, rtol=1e-4, atol=1e-5 * np.median(np.abs(values[values != 0]))
    )


@pytest.mark.parametrize("amounts", [1, RNG.normal(2000, 100, N)])
def test_auto_does_not_let_a_rare_flag_or_amount_outweigh_the_rest(amounts):
    rare = np.arange(N) % 50 == 0
    points = encoded({"a": rare * amounts}, scale="auto")[2]
    assert points[rare].mean() - points[~rare].mean() == pytest.approx(2, abs=0.01)


def test_robust_scaling_ignores_outliers():
    _, _, points = encoded({"a": np.r_[RNG.normal(5, 3, N), 1e9]}, scale="robust")
    assert points[:-1].std() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("values", "constant"),
    [
        (SHARES.sum(axis=1), True),
        (SHARES.astype("f4").sum(axis=1), True),
        (SHARES.round(6).sum(axis=1), True),
        (SHARES.sum(axis=1) - 1, True),
        (1e20 * SHARES.sum(axis=1), True),
        (1e-12 * SHARES[:, 0], False),
        (51.5 + 1e-5 * SHARES[:, 0], False),
        (1.7e9 + RNG.integers(3, size=N), False),
    ],
)
def test_rounding_is_not_scaled_up_but_small_differences_are(values, constant):
    plain = Scale.fit_standard(values[:, None], np.full(N, 1 / N))
    for points in (plain(values[:, None]), encoded({"a": values})[2]):
        assert points.std() == pytest.approx(0 if constant else 1, abs=1e-4)


def test_a_missing_cell_is_borrowed_from_like_rows_and_left_out_of_the_means():
    side = np.where(RNG.random(N) < 0.5, -10, 10)
    b = np.where(np.arange(N) % 5 == 0, np.nan, RNG.normal(side))
    encoding, rows, points = encoded({"a": RNG.normal(side), "b": b}, ("a", "b"), impute=True)
    assert np.abs(encoding.decode(points)[::5, 1] - side[::5]).max() < 4
    assert_allclose(
        encoding.decode_means(encoding.compute_summands(rows).mean(axis=0)[None])[0], np.nanmean(rows, axis=0)
    )


def test_a_missing_category_takes_a_level_of_like_rows_and_is_still_counted():
    side = np.arange(N) % 2
    levels = np.array(["left", "right"], object)[side]
    cells = {"a": RNG.normal(20 * side), "b": np.where(np.arange(N) % 5 < 3, None, levels)}
    encoding, rows, points = encoded(cells, ("a", "b"), impute=True)
    assert_allclose(points[:, 1:], points[4 - side, 1:], atol=1e-6)
    assert points[:, 1:].var(axis=0).sum() == pytest.approx(1, abs=0.01)
    shares = encoding.decode_level_shares(encoding.compute_summands(rows).mean(axis=0)[None])
    assert shares["b"]["(missing)"] == pytest.approx(0.6)


def test_an_imputed_row_does_not_depend_on_the_rows_beside_it():
    answers = np.array(["a", "b", "c", None], object)[RNG.integers(4, size=(600, 8))]
    questions = tuple(f"q{j}" for j in range(8))
    encoding, rows, points = encoded(pd.DataFrame(answers).add_prefix("q"), questions, impute=True)
    assert_array_equal(np.vstack([encoding(row[None]) for row in rows]), points)


def test_a_column_without_any_value_counts_for_nothing():
    cells = {"a": RNG.normal(size=50), "b": np.full(50, np.nan), "c": pd.Series([None] * 50, dtype="string")}
    points = encoded(cells, ("a", "b", "c:category"), impute=True)[2]
    assert_array_equal(points[:, 1:], 0)
