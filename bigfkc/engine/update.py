"""Folding new rows into a fitted model, with each cluster keeping its number."""

from dataclasses import replace

import numpy as np

from bigfkc.engine.fitted import Fitted, Renumbered
from bigfkc.engine.learner import Learner
from bigfkc.engine.plan import Plan
from bigfkc.engine.scan import Scan, keyed_rng
from bigfkc.engine.strategies.coresets import condensed_batches, prototypes_of, within_clusters
from bigfkc.engine.strategies.medoids import medoids
from bigfkc.metrics.matching import best_order
from bigfkc.notes import Notes
from bigfkc.numerics.coreset import Coreset, coreset_of
from bigfkc.numerics.distances import sq_norms
from bigfkc.numerics.memberships import masses
from bigfkc.protocol import Core
from bigfkc.values import Array

_LOYALTY = 0.25  # a fresh start replaces the old clusters only if its objective is lower by this share


def update_plan(old: Fitted) -> Plan:
    """New rows are condensed as under `sp`, whatever strategy made the model."""
    size = old.plan.summary_size
    return replace(old.plan, strategy="sp", prototypes="summary", sample_size=size, batch_size=size)


def updated(old: Fitted, core: Core, scan: Scan, decay: float = 0.0, loyalty: float = _LOYALTY) -> Fitted:
    """The scaling and the hints stay. A summary's kernel is fitted anew; that of medoids is kept."""
    size, seed, k = old.plan.summary_size, old.plan.seed, old.n_clusters
    learner = Learner(core, (k, k), seed, scan.source.layout.n_rows, old.hints, old.pinned)
    batches = condensed_batches(scan, update_plan(old), old.preparation, k)
    if old.plan.strategy == "online":
        batches = prototypes_of(scan, learner, batches, size)
    rng, published = keyed_rng(seed, "update"), old.plan.prototypes == "medoids"
    new = coreset_of(Coreset.joined(batches), size, rng, rounds=2)
    earlier = (
        medoids(old.summary, old.model) if published else within_clusters(old.summary, old.model, size, rng)
    )
    faded = np.maximum(earlier.weights * (1 - decay), 1e-12 * new.weights.max())
    data = Coreset.joined([replace(earlier, weights=faded), new])

    model = learner.final(scan, data, old.core_model, representative=not published, loyalty=loyalty)
    before, after = old.model.memberships(data.points), model.memberships(data.points)
    order = best_order((before.T * data.weights) @ after)
    movement = _movement(old, data, before, after[:, order], model.m)
    model = Renumbered(model, order, m=model.m, notes=model.notes + Notes(learned=movement))
    scan.progress.advance(1)
    return replace(old, model=model, summary=within_clusters(data, model, size, rng))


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
