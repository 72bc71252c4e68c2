"""When a guided fit counts as collapsed."""

from typing import Any

import numpy as np

from bigfkc.algorithms.loop import Step
from bigfkc.numerics.memberships import collapse, memberships
from bigfkc.values import Array

_LEAST_CERTAINTY = 0.4  # of the way from equal to crisp memberships


def is_vague(step: Step[Any], weights: Array) -> bool:
    """Hinted rows hold the centres a little apart, so a collapse stops just short of equal memberships.

    Their own memberships are forced, and would hide it, so those that the centres give are judged instead.
    """
    u, even = memberships(step.d2, step.m), 1 / step.d2.shape[1]
    top = float(np.average(u.max(axis=1), weights=weights))
    return top - even < _LEAST_CERTAINTY * (1 - even) - 1e-6 or collapse(u, weights) is not None
