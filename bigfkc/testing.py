"""The conformance suite for cores. Call `check_core(MyCore())` from a test."""

import json
import pickle
import tracemalloc
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from bigfkc.errors import unknown_name
from bigfkc.model import LEAVES, Model
from bigfkc.numerics.distances import sq_norms
from bigfkc.protocol import Core, Hints, Problem
from bigfkc.values import Array, flatten, rebuild

_K = 3  # blobs
_MEMORY_POINTS = 600
_MEMORY_SLACK = 2**20  # bytes
CHECKS: dict[str, Callable[["_Case"], None]] = {}


def check_core(core: Core, *, skip: Collection[str] = ()) -> None:
    """Check that a core keeps the promises on which the engine relies.

    Parameters
    ----------
    core : Core
        The core to check.
    skip : collection of str, optional
        The names of checks to leave out.

    Raises
    ------
    AssertionError
        If any check fails. The message lists each promise that is broken.
    """
    for name in set(skip) - CHECKS.keys():
        raise unknown_name("check", name, CHECKS)
    case = _Case.make_blobs(core, per_cluster=30)
    failures = {}
    for name, check in CHECKS.items():
        if name in skip:
            continue
        try:
            check(case)
        except Exception as error:
            failures[name] = error
    if failures:
        lines = [f"- {name}: {CHECKS[name].__doc__}\n  {error!r:.400}" for name, error in failures.items()]
        message = "\n".join([f"{core.name} fails {len(failures)} of the checks:", *lines])
        raise AssertionError(message) from next(iter(failures.values()))


@dataclass(frozen=True, eq=False)
class _Case:
    """Blobs that any clusterer should find, whether it goes by distance or by direction."""

    core: Core
    rows: Array
    truth: Array

    @classmethod
    def make_blobs(cls, core: Core, per_cluster: int) -> "_Case":
        truth = np.tile(np.arange(_K), per_cluster)
        noise = np.random.default_rng(0).normal(size=(len(truth), _K))
        return cls(core, 12 * np.eye(_K)[truth] + noise, truth)

    def as_input(self, rows: Array) -> Array:
        """Return rows in the form that the core takes. They are read-only, as the engine may share them."""
        if self.core.takes_dissimilarities:
            rows = np.array([np.sqrt(sq_norms(self.rows - row)) for row in rows]).reshape(-1, len(self.rows))
        rows = rows.copy()
        rows.flags.writeable = False
        return rows

    def problem(self, **fields: Any) -> Problem:
        n = len(self.rows)
        usual: dict[str, Any] = {"weights": np.ones(n), "n_clusters": _K, "n_rows": n}
        return Problem(points=self.as_input(self.rows), **(usual | fields))

    def fit(self, start: Model | None = None, **fields: Any) -> Model:
        return self.core.fit(self.problem(**fields), start=start, rng=np.random.default_rng(0))

    def memberships(self, model: Model, rows: Array | None = None) -> Array:
        given = self.as_input(self.rows if rows is None else rows)
        d2, u = model.evaluate(given)
        assert d2.shape == u.shape == (len(given), model.n_clusters), f"shapes {d2.shape} and {u.shape}"
        assert np.isfinite(d2).all() and (d2 >= 0).all(), "a squared distance is negative or not finite"
        assert (u >= 0).all() and np.allclose(u.sum(axis=1), 1, atol=1e-4), "memberships do not sum to 1"
        return u

    def match_blobs(self, model: Model, rows: Array | None = None) -> Array:
        """Assert that the blobs were found, and return memberships with the clusters in their order."""
        labels = self.memberships(model).argmax(axis=1)
        order = np.array([np.bincount(labels[self.truth == j]).argmax() for j in range(_K)])
        assert len(set(order)) == _K and (order[self.truth] == labels).mean() > 0.97, "the blobs were missed"
        return self.memberships(model, rows)[:, order]


def _check(function: Callable[[_Case], None]) -> Callable[[_Case], None]:
    CHECKS[function.__name__.lstrip("_")] = function
    return function


@_check
def _blobs(case: _Case) -> None:
    """It finds three separate blobs, in float32 and in float64, and labels new rows near them."""
    for rows in (case.rows, case.rows.astype(np.float32)):
        typed = replace(case, rows=rows)
        assert_array_equal(typed.match_blobs(typed.fit(), 12 * np.eye(_K)).argmax(axis=1), np.arange(_K))


@_check
def _determinism(case: _Case) -> None:
    """The same problem and seed give the same model, also once the core has been pickled for a worker."""
    copy = replace(case, core=pickle.loads(pickle.dumps(case.core)))
    assert_array_equal(case.memberships(case.fit()), copy.memberships(copy.fit()))


@_check
def _storage(case: _Case) -> None:
    """The model is the same after being stored as JSON and arrays, and after being sent to a worker."""
    model = case.fit()
    expected = case.memberships(model)
    document, arrays = flatten(model)
    assert not any(array.dtype.hasobject for array in arrays.values()), "an array holds Python objects"
    stored = rebuild(json.loads(json.dumps(document, allow_nan=False)), arrays)
    for copy in (stored, pickle.loads(pickle.dumps(model))):
        assert_array_equal(case.memberships(copy), expected)


@_check
def _rows_are_independent(case: _Case) -> None:
    """A row's result does not depend on the rows beside it; there may be none, or remote ones."""
    model = case.fit()
    whole = case.memberships(model, np.r_[case.rows, 1e6 * case.rows])
    for part in (slice(0, 0), slice(5, 6), slice(7, 40)):
        assert_allclose(case.memberships(model, case.rows[part]), whole[part], atol=1e-5)
    rows = case.as_input(case.rows)
    assert_allclose(model.sq_distances(rows), model.evaluate(rows)[0], rtol=1e-5)


@_check
def _outputs(case: _Case) -> None:
    """`answer` agrees with `evaluate`, gives each declared output, and puts rows in their labels' leaves."""
    model = case.fit()
    rows = case.as_input(case.rows)
    answer = model.answer(rows)
    assert_allclose(answer.memberships, model.evaluate(rows)[1], atol=1e-6)
    for output in model.outputs:
        shape = (len(rows), *((model.n_clusters,) if output.per_cluster else output.shape))
        assert answer.outputs[output.name].shape == shape, f"{output.name} does not have the shape {shape}"
    if (distances := answer.distance_from_data) is not None:
        assert distances.shape == (len(rows),) and np.isfinite(distances).all(), "a bad distance_from_data"
    if tree := model.tree:
        assert LEAVES.name in [output.name for output in model.outputs], "a tree without the output LEAVES"
        assert_array_equal(tree.cut(model.n_clusters), tree.labels)
        assert_array_equal(tree.labels[answer.outputs[LEAVES.name]], answer.memberships.argmax(axis=1))


@_check
def _weight_scale(case: _Case) -> None:
    """Multiplying every weight by one number changes nothing."""
    weights = 1.0 + np.arange(len(case.rows)) % 4
    usual, *scaled = (
        case.match_blobs(case.fit(weights=weights * factor)) for factor in (1, 2.0**-40, 2.0**40)
    )
    for u in scaled:
        assert_allclose(u, usual, atol=1e-3)


@_check
def _weights_are_repeats(case: _Case) -> None:
    """A point of weight 6 acts as six copies of it."""
    blob_offsets = 12 * (np.eye(_K)[case.truth] @ [1, -1, 0])
    is_heavy = case.rows[:, 0] > case.rows[:, 1] + blob_offsets  # one side of each blob
    counts = np.where(is_heavy, 6, 1)
    repeated = _Case(case.core, case.rows.repeat(counts, axis=0), case.truth.repeat(counts))
    expected = repeated.match_blobs(repeated.fit(), case.rows)
    error = np.abs(case.match_blobs(case.fit(weights=counts.astype(np.float64))) - expected).mean()
    assert error < 2e-3, f"memberships differ by {error:.2g} on average"


@_check
def _scales(case: _Case) -> None:
    """Values near 1e-25 or 1e25 do no harm."""
    for factor in (1e-25, 1e25):
        scaled = replace(case, rows=case.rows * factor)
        scaled.match_blobs(scaled.fit())


@_check
def _duplicates(case: _Case) -> None:
    """Most of the points may be copies of one, and there may be only as many distinct ones as clusters."""
    for index in (np.r_[np.arange(len(case.rows)), np.zeros(200, int)], np.arange(_K).repeat(5)):
        piled = _Case(case.core, case.rows[index], case.truth[index])
        piled.match_blobs(piled.fit())


@_check
def _extreme_counts(case: _Case) -> None:
    """There may be one cluster, or as many clusters as points."""
    assert case.memberships(case.fit(n_clusters=1)).shape[1] == 1
    few = _Case(case.core, case.rows[:_K], case.truth[:_K])
    few.match_blobs(few.fit())
    one = _Case(case.core, case.rows[:1], case.truth[:1])
    one.memberships(one.fit(n_clusters=1))


@_check
def _warm_start(case: _Case) -> None:
    """It goes on from an earlier model, also one that was fitted as a mere step, on a part of the data."""
    step = case.fit(final=False)
    case.match_blobs(case.fit(case.fit(step, representative=False, final=False), representative=False))
    case.match_blobs(case.fit(step, scatter=np.full(len(case.rows), 0.1), loyalty=0.05))


@_check
def _hints(case: _Case) -> None:
    """It keeps the hints that it accepts, though each hinted point weighs a thousandth of the others."""
    if not case.core.accepted_hints:
        return
    corner = np.arange(120) % 4
    noise = np.random.default_rng(0).normal(size=(120, 2))
    square = replace(case, rows=10 * np.c_[corner // 2, corner % 2] + noise)
    weights = np.where(np.arange(120) < 24, 1.0, 1000.0)
    pairs = np.c_[np.arange(23), np.arange(1, 24)]
    pairs = np.r_[pairs, pairs[:-1] + np.array([0, 1])]
    for truth in (corner // 2, corner % 2):
        same = truth[pairs[:, 0]] == truth[pairs[:, 1]]
        known = np.c_[np.arange(24), truth[:24]]
        given = {"should_link": pairs[same], "should_not_link": pairs[~same], "known_labels": known}
        hints = Hints(**{kind: given[kind] for kind in case.core.accepted_hints})
        labels = square.memberships(square.fit(weights=weights, n_clusters=2, hints=hints)).argmax(axis=1)
        assert hints.satisfied(labels) == 1, f"it keeps {hints.satisfied(labels):.0%} of the hints"


@_check
def _memory(case: _Case) -> None:
    """`fit` allocates no more than `memory` declares."""
    large = _Case.make_blobs(case.core, _MEMORY_POINTS // _K)
    problem = large.problem()
    traced = tracemalloc.is_tracing()
    large.fit()  # imports and compilation are not the core's to declare
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        case.core.fit(problem, start=None, rng=np.random.default_rng(0))
        peak = tracemalloc.get_traced_memory()[1] - before
    finally:
        if not traced:
            tracemalloc.stop()
    declared = case.core.memory(len(problem.points), problem.points.shape[1], _K)
    assert peak <= declared + _MEMORY_SLACK, f"it took {peak:,} bytes, and declares {declared:,}"
