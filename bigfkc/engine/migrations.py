"""The engine's values as earlier releases stored them, turned into today's as they are loaded."""

from dataclasses import replace
from typing import Any

import numpy as np

from bigfkc.encodings.batches import Offsets
from bigfkc.encodings.table import Encoding
from bigfkc.engine.edited import Edited
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.plan import Plan
from bigfkc.engine.preparation.chain import Preparation
from bigfkc.engine.preparation.correct import Correct
from bigfkc.engine.preparation.encode import Encode
from bigfkc.engine.preparation.project import Project
from bigfkc.engine.preparation.scale import Scale
from bigfkc.engine.preparation.unit_length import UnitLength
from bigfkc.model import Model
from bigfkc.values import Array, migration

_OF_AN_UPDATE = ("moved", "radius_before", "share_kept", "new_clusters", "left_out", "held_back")


@migration("preparation")
def _preparation(
    offset: Array | None,
    factor: Array | None,
    components: Array | None,
    unit: bool,
    encoding: Encoding | None = None,
) -> Preparation:
    """It was one formula, of which every part was optional."""
    chain = Preparation((Encode(encoding),) if encoding else ())
    if offset is not None and factor is not None:
        scale = Scale(offset, factor)
        chain = chain.then(scale if components is None else Project(scale, components))
    return chain.then(UnitLength()) if unit else chain


@migration("batch-offsets")
def _one_batch(
    anchors: Array, offsets: Array, log_rows: Array, softness: float, apart: bool = False
) -> Offsets:
    return Offsets(
        np.array([len(anchors)]), anchors, offsets, log_rows, np.array([softness]), np.array([apart])
    )


@migration("correct-step")
def _correct(offsets: tuple[Offsets, ...] | Offsets | None, **fields: Any) -> Correct:
    """Each batch had arrays of its own."""
    if isinstance(offsets, tuple):
        offsets = Offsets.joined(offsets) if offsets else None
    return Correct(offsets=offsets, **fields)


@migration("edited")
def _edited(inner: Model, size: int, targets: Array, leaf_targets: Array | None, **fields: Any) -> Model:
    """Each edit wrapped the model once more."""
    return replace(Edited.after(inner, size, targets, leaf_targets), **fields)


@migration("plan")
def _plan(most_clusters: int | None = None, **fields: Any) -> Plan:
    """A tight budget once lowered the top of `-k auto`."""
    return Plan(**fields)


@migration("fitted")
def _fitted(model: Model, **fields: Any) -> Fitted:
    """What an update had done was noted among what the core had learned."""
    if "updated" not in fields:
        learned = {name: array for name, array in model.notes.learned.items() if name not in _OF_AN_UPDATE}
        model = replace(model, notes=replace(model.notes, learned=learned))
    return Fitted(model=model, **fields)
