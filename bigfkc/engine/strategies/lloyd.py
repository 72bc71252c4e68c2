"""`lloyd`: seed the centres on a sample, then move them to the means of all the rows, a pass at a time."""

from dataclasses import dataclass, replace

import numpy as np

from bigfkc.engine.fitted import Fitted
from bigfkc.engine.plan import Plan, point_width
from bigfkc.engine.scan import WAVE_BYTES, Scan, keyed_rng
from bigfkc.engine.stages import OnDriver
from bigfkc.engine.strategies.assignment import LISTING_BYTES, Assigning, Assignment, assigned
from bigfkc.engine.strategies.base import Fitting, Load, Sizes, Strategy
from bigfkc.engine.strategies.framed_rows import Framing, distinct_sample, hashes, points_at
from bigfkc.neighbours.balancing import Choices, rebalanced
from bigfkc.neighbours.codebook import TABLE_COPIES, Codebook
from bigfkc.neighbours.k_means import nearest_of
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.centring import Centring, narrowest
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import sq_norms
from bigfkc.options import Options
from bigfkc.protocol import Quantising
from bigfkc.runtime.memory import MemoryEstimate
from bigfkc.storage.source import Source
from bigfkc.values import Array, Value

_MOST_PASSES, _LEAST_GAIN, _PROBES = 8, 0.02, 4
_MOST_BALANCING_PASSES, _PATIENCE, _BETTER = 24, 4, 0.95
_BALANCED, _NEARLY_BALANCED = 0.05, 0.1  # of the mean weight
_LISTED_ROWS, _LISTED_FOR_EACH = (2**18, 2**20), (64, 256)  # the least, and the most
_MOST_REPAIRS, _GENTLE_REPAIRS = 64, 3


@dataclass(frozen=True, eq=False)
class _Start(Value, name="lloyd-start"):
    rows: Coreset  # a few prepared ones, which stand for the data
    spares: Array  # the numbers of as many distinct rows as there are clusters
    spare_hashes: Array


class Lloyd(Strategy):
    name = "lloyd"
    options = ("sample_size",)
    iterates = True

    def sizes(self, options: Options, defaults: Sizes) -> tuple[int, int, int]:
        return options.sample_size or defaults.sample, defaults.coreset, defaults.coreset

    def passes(self, plan: Plan) -> int:
        """Two for the sample, one iteration, the witnesses and the labels."""
        return 5 + plan.batches

    def needs_pilot(self, plan: Plan) -> bool:
        return True

    def memory(self, plan: Plan, load: Load) -> MemoryEstimate:
        """The seeds, the centres, their table and their sums are held, and each task has sums too."""
        core, k, width = load.learner.core, load.learner.n_clusters[0], point_width(load.layout)
        assert isinstance(core, Quantising)
        centres, listings = k * (4 * width + 64), LISTING_BYTES * _listed_rows(k, load.layout.n_rows)
        held = 4 * centres + 7 * listings * core.balanced + WAVE_BYTES
        tables = (TABLE_COPIES + 2 * core.balanced) * centres
        seeding = (sample := 4 * width * plan.sample_size) + max(load.fit, sample)
        return MemoryEstimate(
            libraries=0,
            held=held,
            fit=max(seeding + WAVE_BYTES - held, tables - 2 * centres),
            task=load.task + centres,
            remedy="lower -k",
            copied=2 * centres + tables,
        )

    def fit(self, fitting: Fitting) -> tuple[Fitted, Source | None]:
        scan, core = fitting.scan, fitting.learner.core
        assert isinstance(core, Quantising)
        preparation, pilot = fitting.pilot()
        framing = Framing(preparation, frame := Centring.of(pilot.points))
        start, codebook = scan.once("seeds", lambda: _seeded(fitting, core, framing))
        key = int(keyed_rng(fitting.plan.seed, "listed rows").integers(2**63))
        how = Assigning(framing, codebook, float(pilot.weights.mean()), key=key)
        codebook, last, notes = (_balanced if core.balanced else _converged)(fitting, how)
        del how  # with the seeds
        if not (core.balanced and last.weights.all()):
            witnesses = points_at(scan, "checking the clusters", framing, _witnesses(last, start))
            codebook = _with_none_empty(scan, codebook, witnesses)
            del witnesses
        rows = replace(start.rows, points=narrowest(start.rows.points))
        model = core.model(frame, codebook, last.weights, frame(rows.points)).noting(notes)
        return fitting.fitted(preparation, fitting.learner, model, rows, rows), None


def _seeded(fitting: Fitting, core: Quantising, framing: Framing) -> tuple[_Start, Codebook]:
    scan, plan, k = fitting.scan, fitting.plan, fitting.learner.n_clusters[0]
    sample, numbers, drawn = distinct_sample(scan, framing, plan.sample_size, k, plan.seed)
    start = _Start(drawn, numbers[:k], hashes(sample.points[:k]))
    scan.progress.begin("seeding", 1)
    codebook = core.seeded(sample, k, keyed_rng(plan.seed, "seeds"), OnDriver(scan))
    scan.progress.advance(1)
    return start, codebook


def _converged(fitting: Fitting, how: Assigning) -> tuple[Codebook, Assignment, Notes]:
    codebook, errors = how.codebook, list[float]()
    while True:
        phase = f"iteration {len(errors) + 1}"
        last = assigned(fitting.scan, phase, replace(how, codebook=codebook.probing(_PROBES)))
        codebook, gain = _moved(fitting.scan, codebook, last)
        last = replace(last, shifts=last.shifts[:, :0].copy())
        errors.append(float(last.errors.sum()) * how.unit_weight * how.framing.frame.unit**2)
        if gain < _LEAST_GAIN or len(errors) == _MOST_PASSES:
            choice = Choice("passes", len(errors), f"the last lowered the squared error by {gain:.1%}")
            return codebook, last, Notes((choice,), history=tuple(errors))


def _moved(scan: Scan, codebook: Codebook, sums: Assignment) -> tuple[Codebook, float]:
    """With each centre at its rows' mean, and the share of the error saved. It overwrites the sums."""
    centres = sums.shifts
    centres /= np.maximum(sums.pulls, 1e-30).astype(np.float32)[:, None]
    gain = float(sums.weights @ sq_norms(centres) / (sums.errors.sum() or 1))
    centres += codebook.centres
    return codebook.moved(centres, OnDriver(scan)), gain


def _listed_rows(n_clusters: int, n_rows: int) -> int:
    """How many rows the offsets are fitted to. Fewer for each cluster would leave its size to chance."""
    fewest, wanted = (count * n_clusters for count in _LISTED_FOR_EACH)
    return min(n_rows, max(fewest, int(np.clip(wanted, *_LISTED_ROWS))))


def _balanced(fitting: Fitting, how: Assigning) -> tuple[Codebook, Assignment, Notes]:
    """Passes adjust the offsets until the sizes are even. The centres move once, when they nearly are."""
    scan, codebook, k = fitting.scan, how.codebook, len(how.codebook)
    n_rows, best, choices, began = scan.source.layout.n_inside, None, None, 0
    how = replace(how, listed_share=_listed_rows(k, n_rows) / n_rows)
    for turn in range(_MOST_BALANCING_PASSES):
        last = assigned(scan, f"iteration {turn + 1}", replace(how, codebook=replace(codebook)))
        listed, d2, weights = map(np.concatenate, zip(*last.listings, strict=True))
        last, mean, one_row = replace(last, listings=()), last.weights.mean(), float(np.median(weights))
        excess = np.maximum(np.abs(last.weights - mean) - one_row, 0) / mean
        if how.moving and (excess.mean() < _BALANCED or turn == _PATIENCE):
            codebook, how = _moved(scan, codebook, last)[0], replace(how, moving=False)
            choices, began = None, turn + 1
            continue
        if not how.moving:
            fault = float(excess @ excess)
            if not best or fault < _BETTER * best[0]:
                best = fault, turn, codebook, last, excess.max()
            if best[-1] <= _BALANCED or turn - best[1] >= _PATIENCE:
                break
        # The listed rows must move as the true sizes demand, whatever share of a cluster they happen to be.
        targets = np.bincount(listed[:, 0], weights, k) + (mean - last.weights) * weights.sum() / (k * mean)
        codebook, choices = rebalanced(codebook, Choices(listed, d2), choices, weights, targets, turn - began)
    assert best is not None
    _, _, codebook, last, worst = best
    spread = f"none differs from the mean by more than {np.abs(last.weights / mean - 1).max():.0%}"
    doubt = (
        f"The clusters could not be balanced: one is off by {worst:.0%} of the mean. Equal rows share a "
        "cluster, so look for copies and heavy weights. Otherwise lower -k, or try --scale auto."
    )
    doubts = (doubt,) * bool(worst > _NEARLY_BALANCED)
    return codebook, last, Notes((Choice("passes", turn + 1, f"to balance the clusters; {spread}"),), doubts)


def _witnesses(last: Assignment, start: _Start) -> Array:
    """The number of a row for each cluster. No two of them are equal rows."""
    numbers, empty = last.witnesses.copy(), last.witnesses < 0
    numbers[empty] = start.spares[~np.isin(start.spare_hashes, last.witness_hashes[~empty])][: empty.sum()]
    return numbers


def _with_none_empty(scan: Scan, codebook: Codebook, witnesses: Array) -> Codebook:
    """A cluster that holds its witness is not empty. A centre that does not is put on it."""
    for turn in range(_MOST_REPAIRS):
        holders = nearest_of(lambda rows, _, own=codebook: own.nearest(rows), witnesses, OnDriver(scan))  # type: ignore[misc]
        if not len(astray := np.flatnonzero(holders != np.arange(len(holders)))):
            break
        offsets, codebook = codebook.offsets.copy(), replace(codebook)  # which frees its table
        if turn < _GENTLE_REPAIRS:
            offsets[astray] = offsets[holders[astray]]
        else:  # the holder may lie on the witness too, or too near to it for products
            astray, codebook = np.union1d(astray, holders[astray]), replace(codebook, by_products=False)
            offsets[astray] = 0
        centres = codebook.centres.copy()
        centres[astray] = witnesses[astray]
        codebook = replace(codebook, offsets=offsets).moved(centres, OnDriver(scan))
    return codebook
