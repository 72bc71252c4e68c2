"""The estimators: one with every choice open, and one for each of the papers' methods."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

from bigfkc.algorithms.catalogue import core_for
from bigfkc.engine.run import Run
from bigfkc.engine.update import Folding
from bigfkc.estimators.base import Clusterer
from bigfkc.jobs.signatures import takes
from bigfkc.options import Options
from bigfkc.protocol import Core

# Early batches may be one corner of the data, so their solution gets little benefit of the doubt.
_SHARED = """

On Zarr or Dask input, or a path, every per-row result is a lazy Dask array. A row with NaN, infinity or a
masked value gets the label -1.

Parameters
----------
n_clusters
    How many clusters; or "auto" or a range, for the data to decide. Default: 2.
scheduler
    "threads" (the default), "processes", an address, a scheduler file or a `distributed.Client`.
random_state
    The seed of all randomness. Default: 0.

Attributes
----------
labels_
    Each row's cluster.
n_clusters_
    How many there are.
cluster_names_
    The name of each one's known class, or None.
cluster_centers_
    Their weighted means, in the input's units.
n_iter_
    The core's iterations.
model_
    The fitted model, whose `notes` hold the automatic choices and what the core learned."""

Kind = TypeVar("Kind", bound=type[Clusterer])


def _documented(kind: Kind) -> Kind:
    kind.__doc__ = f"{kind.__doc__}{_SHARED}"
    return takes(Options)(kind)


@_documented
@dataclass(repr=False, eq=False, kw_only=True)
class FuzzyKernelClustering(Clusterer):
    """Fuzzy kernel clustering, with the options and defaults of `bigfkc cluster`."""

    balanced: bool = False
    strategy: str = "auto"
    algorithm: str | Core = "kfcm"
    batch_size: int | None = None
    sampling: str = "auto"
    prototypes: str = "summary"


@dataclass(repr=False, eq=False, kw_only=True)
class _SampleAndExtend(Clusterer):
    sampling: str = "uniform"


@dataclass(repr=False, eq=False, kw_only=True)
class _Incremental(Clusterer):
    batch_size: int | None = None
    prototypes: str = "summary"

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fold one more batch into the coreset. Clusters keep their numbers; `labels_` are the batch's."""
        if not hasattr(self, "model_"):
            return self.fit(X, sample_weight=sample_weight)
        source, options, lazy = self._new_rows(X, sample_weight)
        return self._fit(
            Run.updating(source, options, self.model_, core_for(options), Folding(provisional=True)), lazy
        )


@_documented
class RseKFCM(_SampleAndExtend):
    """Kernel fuzzy c-means on a sample, extended to every row."""

    method: ClassVar[str] = "rseKFCM"


@_documented
class RseRFCMK(_SampleAndExtend):
    """Multiple-kernel relational clustering of a sample, extended to every row."""

    method: ClassVar[str] = "rseRFCMK"


@_documented
class SpKFCM(_Incremental):
    """Single-pass kernel fuzzy c-means."""

    method: ClassVar[str] = "spKFCM"


@_documented
class SpRFCMK(_Incremental):
    """Single-pass multiple-kernel relational clustering."""

    method: ClassVar[str] = "spRFCMK"


@_documented
class OKFCM(_Incremental):
    """Online kernel fuzzy c-means: batches are clustered independently."""

    method: ClassVar[str] = "oKFCM"
