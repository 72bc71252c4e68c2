"""The scikit-learn estimators: one with every choice open, and one for each of the papers' methods."""

import json
import os
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, check_random_state, validate_data

from bigfkc.algorithms.catalogue import build_core
from bigfkc.engine.answers import answer_rows, collect_answers, stage_temporarily, start_labelling
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.inputs import open_input, open_matching_input
from bigfkc.engine.label import DISTANCES, LABELS, Labeller, gather_statistics, list_outputs
from bigfkc.engine.run import Run
from bigfkc.engine.scan import Scan
from bigfkc.engine.update import UpdateSettings
from bigfkc.errors import InputError, unknown_name
from bigfkc.options import Options, accepts_options
from bigfkc.protocol import Core
from bigfkc.storage.formats.column_roles import find_lat_lon_names
from bigfkc.storage.source import Source, has_non_numeric_columns, is_named_frame


@dataclass(repr=False, eq=False)
class Clusterer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """The base of the estimators. A field that has an option's name is that option."""

    method: ClassVar[str | None] = None

    n_clusters: int | str | tuple[int, int] | range = 2
    _: KW_ONLY
    min_cluster_size: int | None = None
    kernel: str | None = None
    metric: str = "euclidean"
    m: float | str = "auto"
    gamma: float | str = "auto"
    params: dict[str, Any] | None = None
    sample_size: int | None = None
    landmarks: int | None = None
    columns: str | Sequence[str] | None = None
    all_columns: bool = False
    exclude: str | Sequence[str] | None = None
    label_column: str | None = None
    text: str | None = None
    embed: str | os.PathLike[str] | None = None
    batch: str | None = None
    scale: str | None = None
    missing: str = "skip"
    memory: int | str | None = None
    workers: int | None = None
    scheduler: Any = None
    random_state: int | np.random.RandomState | None = 0

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        should_link: Any = None,
        should_not_link: Any = None,
        known_labels: Any = None,
    ) -> Self:
        """Cluster the rows.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features), frame or path-like
            The rows, in any form that `bigfkc.cluster` takes.
        y : None
            Ignored, as in scikit-learn's other clusterers.
        sample_weight : array-like of shape (n_rows,), optional
            A weight acts as that many repeats of its row.
        should_link, should_not_link : array-like of shape (n_pairs, 2), optional
            Pairs of row numbers that belong together, and pairs that belong apart.
        known_labels : array-like of shape (n_known, 2) or dict, optional
            Pairs of a row's number and its class.

        Returns
        -------
        self
            The fitted estimator.
        """
        data, weights, lazy = self._validate(X, sample_weight, reset=True)
        hints = {"should_link": should_link, "should_not_link": should_not_link, "known_labels": known_labels}
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        options = self._parse_options(weights=weights, seed=seed, **hints)
        if hasattr(data, "columns") and options.columns is None and not options.text:
            options = options.model_copy(update={"all_columns": True})
        core, source = build_core(options), open_input(data, options)
        if is_named_frame(X) and data is not X:
            source = source.with_layout(feature_names=tuple(X.columns))
        self._fit(Run.plan_clustering(data, source, options, core), lazy)
        if lazy or _is_anndata(X):
            self.n_features_in_ = self.model_.n_features
            self.__dict__.pop("feature_names_in_", None)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, **hints: Any) -> Any:
        """Cluster the rows, and return their distances to the clusters.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features), frame or path-like
            The rows, in any form that `bigfkc.cluster` takes.
        y : None
            Ignored, as in scikit-learn's other clusterers.
        sample_weight : array-like of shape (n_rows,), optional
            A weight acts as that many repeats of its row.
        **hints : array-like
            The keywords of `fit`.

        Returns
        -------
        ndarray of shape (n_rows, n_clusters)
            What `transform` gives.
        """
        return self.fit(X, sample_weight=sample_weight, **hints).transform(X)

    def predict(self, X: Any) -> Any:
        """Label rows with their cluster of largest membership.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features), frame or path-like
            The rows, in any form that `bigfkc.cluster` takes.

        Returns
        -------
        ndarray of shape (n_rows,)
            The labels, with -1 for a row that has a missing value.
        """
        return self.predict_array(X, "labels")

    def predict_proba(self, X: Any) -> Any:
        """Return each row's membership in each cluster.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features), frame or path-like
            The rows, in any form that `bigfkc.cluster` takes.

        Returns
        -------
        ndarray of shape (n_rows, n_clusters)
            Each row sums to 1.
        """
        return self.predict_array(X, "memberships")

    def transform(self, X: Any) -> Any:
        """Return each row's distance to each cluster.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features), frame or path-like
            The rows, in any form that `bigfkc.cluster` takes.

        Returns
        -------
        ndarray of shape (n_rows, n_clusters)
            Distances in kernel space.
        """
        return self.predict_array(X, "distances")

    def score_samples(self, X: Any) -> Any:
        """Return each row's outlier score, negated.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features), frame or path-like
            The rows, in any form that `bigfkc.cluster` takes.

        Returns
        -------
        ndarray of shape (n_rows,)
            From -1 to 0. The lower, the more abnormal.
        """
        return -self.predict_array(X, "outlier_scores")

    def predict_array(self, X: Any, name: str) -> Any:
        """Return any per-row array that a result of this model would hold.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features), frame or path-like
            The rows, in any form that `bigfkc.cluster` takes.
        name : str
            The array's name, such as "leaves" or "typicalities".

        Returns
        -------
        ndarray of shape (n_rows, ...)
            An entry for each row.
        """
        source, options, lazy = self._open_new_rows(X)
        outputs = {output.name: output for output in (*list_outputs(self.model_, None), DISTANCES)}
        if name not in outputs:
            raise unknown_name("array", name, outputs)
        labeller = Labeller.from_fitted(self.model_, None, (outputs[name],))
        return answer_rows(source, options, self.model_, labeller, lazy=lazy)[name]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negated objective of fuzzy c-means.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features), frame or path-like
            The rows, in any form that `bigfkc.cluster` takes.
        y : None
            Ignored, as in scikit-learn's other clusterers.
        sample_weight : array-like of shape (n_rows,), optional
            A weight acts as that many repeats of its row.

        Returns
        -------
        float
            The sum -Σ w u^m d² over rows and clusters.
        """
        source, options, _ = self._open_new_rows(X, sample_weight)
        labeller = Labeller.from_fitted(self.model_, None, outputs=())
        with start_labelling(source, options, self.model_, labeller) as ready:
            return -gather_statistics(ready.scan, ready.labeller).objective

    def __getstate__(self) -> dict[str, Any]:
        """A live client is kept as its address, and lazy labels stay lazy unless they read a passing copy."""
        state = dict(super().__getstate__())
        if hasattr(self.scheduler, "scheduler_info"):
            state["scheduler"] = self.scheduler.scheduler.address
        if hasattr(labels := state.get("labels_"), "compute"):
            state["labels_"] = self.labels_.compute() if self._staged else _ByValue(labels)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(labels := state.get("labels_"), _ByValue):  # a shallow copy has not been through pickle
            state = state | {"labels_": labels.value}
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "error"
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def __sklearn_clone__(self) -> Self:
        """A client is a live connection, which clones share."""
        params = self.get_params(deep=False)
        twin = type(self)(**{n: v if n == "scheduler" else clone(v, safe=False) for n, v in params.items()})
        for setting in ("_metadata_request", "_sklearn_output_config"):
            if hasattr(self, setting):
                setattr(twin, setting, clone(getattr(self, setting), safe=False))
        return twin

    def _parse_options(self, **more: Any) -> Options:
        given = self.get_params(deep=False)
        del given["random_state"]
        return Options.parse({**given, "method": self.method, **more})

    def _validate(self, X: Any, weights: Any, *, reset: bool) -> tuple[Any, Any, bool]:
        """Return the data and its weights, and whether the data lies outside memory."""
        chunked = getattr(X, "chunks", None) is not None and not issparse(X)
        if chunked or isinstance(X, str | os.PathLike):
            return X, weights, True
        if _is_anndata(X):
            return X, weights, False
        if np.ma.is_masked(X):  # scikit-learn would drop the mask, and keep the values under it
            X = X.astype(np.result_type(X.dtype, np.float32)).filled(np.nan)
        if np.ma.is_masked(weights):
            weights = weights.filled(0)
        if not hasattr(X, "columns"):
            X = self._as_numbers(X, reset=reset)
        elif reset:  # a frame of numbers is an array with names, and any other a table
            validate_data(self, X, reset=True, skip_check_array=True)
            if not self._reads_as_table(X):
                with suppress(TypeError, ValueError):
                    X = self._as_numbers(X, reset=True)
        elif not self._matches_by_name(X):
            X = self._as_numbers(X, reset=False)
        if weights is not None:
            weights = _check_sample_weight(weights, X, dtype=np.float64, ensure_non_negative=True)
        return X, weights, False

    def _reads_as_table(self, frame: Any) -> bool:
        """Tell whether a frame to be fitted needs its columns' names or types."""
        options = (self.columns, self.exclude, self.all_columns, self.label_column, self.batch, self.text)
        return bool(
            any(options) or has_non_numeric_columns(frame) or find_lat_lon_names(map(str, frame.columns))
        )

    def _matches_by_name(self, frame: Any) -> bool:
        """Tell whether a frame of new rows is matched with the fitted columns by their names."""
        if self.model_.needs_table or self.text or self.batch:
            return True
        return bool(self.model_.feature_names and is_named_frame(frame))

    def _as_numbers(self, X: Any, *, reset: bool) -> Any:
        finite = self.missing == "error"
        return validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=finite)

    def _open_new_rows(self, X: Any, weights: Any = None) -> tuple[Source, Options, bool]:
        check_is_fitted(self, "model_")
        data, weights, lazy = self._validate(X, weights, reset=False)
        options = self._parse_options(weights=weights)
        names = self.model_.feature_names
        has_names = lazy or hasattr(data, "columns") or _is_anndata(data)
        if self.text or (names and (has_names or self.model_.kinds or self.columns or self.exclude)):
            as_fitted = options.model_copy(update={"columns": names, "all_columns": False, "exclude": None})
            source, _ = open_matching_input(data, as_fitted, options, self.model_, self._conventions)
            return source, options, lazy
        source = open_input(data, options, conventions=self._conventions)
        if source.layout.n_features != self.model_.n_features:
            raise InputError(
                f"X has {source.layout.n_features} features, but {type(self).__name__} is expecting "
                f"{self.model_.n_features} features as input."
            )
        return source, options, lazy

    def _fit(self, run: Run, lazy: bool) -> Self:
        build_labeller = partial(Labeller.from_fitted, top=None, outputs=(LABELS,))
        with (
            _start(run) as scan,
            run.labelling(scan, build_labeller, _fit_all_rounds(run, scan)) as ready,
        ):
            model = ready.fitted
            for warning in (*scan.source.layout.warnings, *model.notes.warnings):
                warnings.warn(warning, ConvergenceWarning, stacklevel=3)
            self.model_: Fitted = model
            self.n_clusters_ = self._n_features_out = model.n_clusters
            self.cluster_names_ = model.names
            self.n_iter_ = len(model.notes.history)
            self.cluster_centers_ = model.centres()
            self.labels_: Any = collect_answers(ready, lazy=lazy)[LABELS.name]
            self._conventions = run.source.layout.conventions
            self._staged = scan.source is not run.source
        return self


def _is_anndata(data: Any) -> bool:
    return hasattr(data, "obs_names")


def _fit_all_rounds(run: Run, scan: Scan) -> Fitted | None:
    """Fit in all the rounds, if there may be several. `labels_` may be lazy, so its pass cannot help."""
    rounds = run.make_rounds(scan)
    return rounds.refit_until_settled(run.fit(scan)[0]) if rounds else None


@contextmanager
def _start(run: Run) -> Iterator[Scan]:
    with run.start_workers() as scan:
        yield stage_temporarily(scan)


@dataclass(frozen=True)
class _ByValue:
    """Unpickles as the value, whose graph may hold functions that plain pickle cannot name."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return pickle.loads, (cloudpickle.dumps(self.value),)


_SHARED_DOCSTRING = """

On Zarr or Dask input, or a path, every per-row result is a lazy Dask array. A row with NaN, infinity or a
masked value gets the label -1.

Parameters
----------
n_clusters : int, str, range or tuple of (int, int), default {default}
    How many clusters; or "auto" or a range, for the data to decide.
scheduler : str or distributed.Client, optional
    One of "threads" (the default) and "processes", an address, a scheduler file or a client.
random_state : int, numpy.random.RandomState or None, default 0
    The seed of all randomness.

Attributes
----------
labels_ : ndarray of shape (n_rows,)
    Each row's cluster.
n_clusters_ : int
    How many there are.
cluster_names_ : tuple of str or None
    The name of each one's known class, or None.
cluster_centers_ : ndarray of shape (n_clusters, n_features)
    Their weighted means, in the input's units.
n_iter_ : int
    The core's iterations.
model_ : object
    The fitted model, whose `notes` hold the automatic choices and what the core learned.

Examples
--------
>>> from sklearn.datasets import make_blobs
>>> from bigfkc import {name}
>>> X, _ = make_blobs(300, centers=3, cluster_std=0.3, random_state=0)
>>> {name}(3).fit(X).predict_proba(X[:5]).shape
(5, 3)"""

Kind = TypeVar("Kind", bound=type[Clusterer])


def _document(kind: Kind) -> Kind:
    shared = _SHARED_DOCSTRING.format(name=kind.__name__, default=json.dumps(kind.n_clusters))
    kind.__doc__ = f"{kind.__doc__}{shared}"
    return accepts_options(Options)(kind)


@_document
@dataclass(repr=False, eq=False)
class FuzzyKernelClustering(Clusterer):
    """Fuzzy kernel clustering, with the options and defaults of `bigfkc cluster`."""

    n_clusters: int | str | tuple[int, int] | range = "auto"
    _: KW_ONLY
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
        """Fold one more batch into the coreset. Clusters keep their numbers.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features), frame or path-like
            The rows, in any form that `bigfkc.cluster` takes.
        y : None
            Ignored, as in scikit-learn's other clusterers.
        sample_weight : array-like of shape (n_rows,), optional
            A weight acts as that many repeats of its row.

        Returns
        -------
        self
            The updated estimator, whose `labels_` are the batch's.
        """
        if not hasattr(self, "model_"):
            return self.fit(X, sample_weight=sample_weight)
        source, options, lazy = self._open_new_rows(X, sample_weight)
        # Early batches may be one corner of the data, so their solution gets little benefit of the doubt.
        folding = UpdateSettings(provisional=True)
        return self._fit(Run.plan_update(source, options, self.model_, build_core(options), folding), lazy)


@_document
class RseKFCM(_SampleAndExtend):
    """Kernel fuzzy c-means on a sample, extended to every row."""

    method: ClassVar[str] = "rseKFCM"


@_document
class RseRFCMK(_SampleAndExtend):
    """Multiple-kernel relational clustering of a sample, extended to every row."""

    method: ClassVar[str] = "rseRFCMK"


@_document
class SpKFCM(_Incremental):
    """Single-pass kernel fuzzy c-means."""

    method: ClassVar[str] = "spKFCM"


@_document
class SpRFCMK(_Incremental):
    """Single-pass multiple-kernel relational clustering."""

    method: ClassVar[str] = "spRFCMK"


@_document
class OKFCM(_Incremental):
    """Online kernel fuzzy c-means: batches are clustered independently."""

    method: ClassVar[str] = "oKFCM"


# For sklearn.utils.estimator_checks.check_estimator. Every other check passes.
EXPECTED_FAILED_CHECKS = dict.fromkeys(
    ["check_estimator_sparse_array", "check_estimator_sparse_matrix"],
    "the check takes any estimator with predict_proba for a classifier, and reads its classifier tags",
)

__all__ = [
    "EXPECTED_FAILED_CHECKS",
    "OKFCM",
    "FuzzyKernelClustering",
    "RseKFCM",
    "RseRFCMK",
    "SpKFCM",
    "SpRFCMK",
]
