"""Folding new rows into a fitted model, with each cluster keeping its number."""

from dataclasses import replace

import numpy as np

from bigfkc.engine.fitted import Fitted, Renumbered
from bigfkc.engine.learner import Learner
from bigfkc.engine.outliers import OutlierScale
from bigfkc.engine.plan import Plan, calibration_rows
from bigfkc.engine.scan import Scan, keyed_rng
from bigfkc.engine.strategies.catalogue import strategy_of
from bigfkc.engine.strategies.coresets import condensed_batches, within_clusters
from bigfkc.engine.strategies.single_pass import SinglePass
from bigfkc.metrics.indices import thinned
from bigfkc.metrics.matching import best_order
from bigfkc.notes import Notes
from bigfkc.numerics.coreset import Coreset, coreset_of
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.memberships import masses
from bigfkc.values import Array

LOYALTY = 0.25  # a fresh start replaces the old clusters only if its objective is lower by this share


def update_plan(old: Fitted) -> Plan:
    """New rows are condensed as under `sp`, whatever strategy made the model."""
    size, strategy = old.plan.summary_size, SinglePass()
    return replace(
        old.plan, strategy=strategy.name, prototypes=strategy.prototypes, sample_size=size, batch_size=size
    )


def updated(old: Fitted, learner: Learner, scan: Scan, decay: float, loyalty: float) -> Fitted:
    """The scaling and the hints stay. A coreset's kernel is fitted anew; that of medoids is kept."""
    size, seed, strategy = old.plan.summary_size, old.plan.seed, strategy_of(old.plan)
    batches, new_rows = condensed_batches(scan, update_plan(old), old.preparation, old.n_clusters)
    rng = keyed_rng(seed, "update")
    new = coreset_of(Coreset.joined(strategy.reduced(scan, learner, batches, size)), size, rng, rounds=2)
    data = _joined(strategy.carried(old, rng), new, decay)

    model = learner.final(scan, data, old.core_model, representative=strategy.representative, loyalty=loyalty)
    before, after = old.model.memberships(data.points), model.memberships(data.points)
    order = best_order((before.T * data.weights) @ after)
    movement = _movement(old, data, before, after[:, order], model.m)
    model = Renumbered(model, order, m=model.m, notes=model.notes + Notes(learned=movement))
    fitted = replace(old, model=model, summary=within_clusters(data, model, size, rng))
    if old.outliers is None or new_rows is None:
        return replace(fitted, outliers=None, drawn_rows=None)
    count = calibration_rows(data.points.shape[1])
    rows = thinned(_joined(thinned(old.raw_rows, count), new_rows, decay), count)
    return replace(fitted, outliers=OutlierScale.of(model, rows, seed), drawn_rows=rows)


def _joined(earlier: Coreset, new: Coreset, decay: float) -> Coreset:
    faded = np.maximum(earlier.weights * (1 - decay), 1e-12 * new.weights.max())
    return Coreset.joined([replace(earlier, weights=faded), new])


def _movement(old: Fitted, data: Coreset, before: Array, after: Array, m: float) -> dict[str, Array]:
    """Measured among the prepared points, since the two models' kernel spaces differ."""
    points = old.summary.points.astype(np.float64)
    mass = masses(old.model.memberships(old.summary.points).astype(np.float64), old.summary.weights, old.m)
    origin = points.mean(axis=0)
    points -= origin
    centres = mass.T @ points
    radii = np.sqrt(np.maximum(mass.T @ (sq_norms(points) + old.summary.scatter) - sq_norms(centres), 0))
    moved = np.sqrt(
        sq_norms(masses(after.astype(np.float64), data.weights, m).T @ (data.points - origin) - centres)
    )
    was, now, k = before.argmax(axis=1), after.argmax(axis=1), old.n_clusters
    kept = np.bincount(was, data.weights * (was == now), k) / np.maximum(
        np.bincount(was, data.weights, k), 1e-300
    )
    return {"moved": moved, "radius_before": radii, "share_kept": kept}
