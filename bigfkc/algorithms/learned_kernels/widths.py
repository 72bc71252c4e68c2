"""What the multiple-kernel cores share: a bank of Gaussian widths, and each cluster's weights on them."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from bigfkc.algorithms.base import AboveOne
from bigfkc.values import Array


@dataclass(frozen=True, kw_only=True)
class SeveralWidths:
    widths: Annotated[int, Field(ge=1, le=16)] = 4  # how many Gaussian kernels
    spacing: AboveOne = 2.0  # the ratio of one kernel's gamma to the next one's; the middle is `gamma`

    @property
    def ratios(self) -> Array:
        return self.spacing ** (np.arange(self.widths) - (self.widths - 1) / 2)


def kernel_weights(within: Array) -> Array:
    """The w with Σ_g w_gi = 1 that minimises Σ_g w²_gi within_gi."""
    relevance = 1 / np.maximum(within, 1e-7)
    return relevance / relevance.sum(axis=0)
