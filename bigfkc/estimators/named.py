"""The estimators: one with every choice open, and one for each of the papers' methods."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from bigfkc.algorithms.catalogue import core_for
from bigfkc.engine.update import updated
from bigfkc.estimators.base import Clusterer

_LOYALTY = (
    0.01  # early batches may be one corner of the data, so their solution gets little benefit of the doubt
)


@dataclass(repr=False, eq=False, kw_only=True)
class FuzzyKernelClustering(Clusterer):
    """Fuzzy kernel clustering with the defaults of `bigfkc cluster`, whose options the parameters are.

    `algorithm` is a name or a Core, and `scheduler` may be a `distributed.Client`. On Zarr or Dask input, or
    a path, every per-row result is a lazy Dask array. A row with NaN or infinity gets the label -1.

    Attributes after `fit`: `labels_`, `n_clusters_`, `cluster_centers_` (in the input's units), `n_iter_`,
    and `model_`, whose `notes` hold the automatic choices and what the core learned.
    """

    strategy: str = "auto"
    algorithm: Any = "kfcm"
    batch_size: int | None = None
    sampling: str = "uniform"
    prototypes: str = "summary"


@dataclass(repr=False, eq=False, kw_only=True)
class _SampleAndExtend(Clusterer):
    sampling: str = "uniform"


@dataclass(repr=False, eq=False, kw_only=True)
class _Incremental(Clusterer):
    batch_size: int | None = None
    prototypes: str = "summary"

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fold one more batch into the summary. Clusters keep their numbers; `labels_` are the batch's."""
        if not hasattr(self, "model_"):
            return self.fit(X, sample_weight=sample_weight)
        core = core_for(self._options())
        with self._scanning(X, sample_weight) as (scan, lazy):
            return self._adopt(updated(self.model_, core, scan, loyalty=_LOYALTY), scan, lazy)


class RseKFCM(_SampleAndExtend):
    """Kernel fuzzy c-means on a sample, extended to every row. See FuzzyKernelClustering."""

    method: ClassVar[str] = "rseKFCM"


class RseRFCMK(_SampleAndExtend):
    """Multiple-kernel relational clustering of a sample, extended to every row. See FuzzyKernelClustering."""

    method: ClassVar[str] = "rseRFCMK"


class SpKFCM(_Incremental):
    """Single-pass kernel fuzzy c-means. See FuzzyKernelClustering."""

    method: ClassVar[str] = "spKFCM"


class SpRFCMK(_Incremental):
    """Single-pass multiple-kernel relational clustering. See FuzzyKernelClustering."""

    method: ClassVar[str] = "spRFCMK"


class OKFCM(_Incremental):
    """Online kernel fuzzy c-means: batches are clustered independently. See FuzzyKernelClustering."""

    method: ClassVar[str] = "oKFCM"
