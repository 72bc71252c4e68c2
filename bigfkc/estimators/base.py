"""scikit-learn's conventions over the strategies."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, check_random_state, validate_data

from bigfkc.algorithms.catalogue import core_for
from bigfkc.engine.fitted import Fitted
from bigfkc.engine.memory import labelling_needs
from bigfkc.engine.plan import blocks_for
from bigfkc.engine.run import Setup, source_for
from bigfkc.engine.scan import Scan
from bigfkc.errors import InputError
from bigfkc.estimators.per_row import Answer, gathered, lazily, objective, readable
from bigfkc.options import Options
from bigfkc.runtime.schedulers import Resources
from bigfkc.storage.blocks import Blocks
from bigfkc.storage.source import Source


@dataclass(repr=False, eq=False)
class Clusterer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    method: ClassVar[str | None] = None

    n_clusters: Any = 2
    _: KW_ONLY
    kernel: str | None = None
    m: float | str = "auto"
    gamma: float | str = "auto"
    params: dict[str, Any] | None = None
    sample_size: int | None = None
    landmarks: int | None = None
    scale: str | None = None
    missing: str = "skip"
    memory: int | str | None = None
    workers: int | None = None
    scheduler: Any = None
    random_state: Any = 0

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
        """Cluster X. The hints are pairs of row numbers, or of a row and its label; `y` is ignored."""
        data, weights, lazy = self._validated(X, sample_weight, reset=True)
        hints = {"should_link": should_link, "should_not_link": should_not_link, "known_labels": known_labels}
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        options = self._options(weights=weights, seed=seed, **hints)
        setup = Setup.of(data, options, core_for(options))
        with self._started(setup.source, setup.blocks, setup.resources) as scan:
            model = setup.fit(scan)[0]
            if lazy:
                self.n_features_in_ = model.n_features
                self.__dict__.pop("feature_names_in_", None)
            return self._adopt(model, scan, lazy)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None, **hints: Any) -> Any:
        return self.fit(X, sample_weight=sample_weight, **hints).transform(X)

    def predict(self, X: Any) -> Any:
        """Each row's cluster of largest membership."""
        return self._answer(X, "labels")

    def predict_proba(self, X: Any) -> Any:
        """Memberships, of shape (n_rows, n_clusters)."""
        return self._answer(X, "memberships")

    def transform(self, X: Any) -> Any:
        """Each row's distance to each cluster, in kernel space."""
        return self._answer(X, "distances")

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The negated objective, -Σ w u^m d²."""
        with self._scanning(X, sample_weight) as (scan, _):
            return -objective(scan, self.model_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing == "skip"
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

    def _options(self, **more: Any) -> Options:
        given = self.get_params(deep=False)
        del given["random_state"]
        return Options.parse({**given, "method": self.method, **more})

    def _validated(self, X: Any, weights: Any, *, reset: bool) -> tuple[Any, Any, bool]:
        """The data and its weights, and whether it lies outside memory."""
        chunked = getattr(X, "chunks", None) is not None and not issparse(X)
        if chunked or isinstance(X, str | os.PathLike):
            return X, weights, True
        X = validate_data(
            self, X, reset=reset, accept_sparse="csr", ensure_all_finite=self.missing == "error"
        )
        if weights is not None:
            weights = _check_sample_weight(weights, X, dtype=np.float64, ensure_non_negative=True)
        return X, weights, False

    @contextmanager
    def _started(self, source: Source, blocks: Blocks, resources: Resources) -> Iterator[Scan]:
        source = readable(source, blocks)
        with resources.executor() as executor:
            executor.require_visible(source.layout.name, source.part(blocks[0]).check_visible)
            yield Scan(source, blocks, executor, refuse_missing=self.missing == "error")

    @contextmanager
    def _scanning(self, X: Any, weights: Any = None) -> Iterator[tuple[Scan, bool]]:
        """A pass over new rows for the fitted model."""
        check_is_fitted(self, "model_")
        data, weights, lazy = self._validated(X, weights, reset=False)
        options, model = self._options(weights=weights), self.model_
        source = source_for(data, options)
        if source.layout.n_features != model.n_features:
            raise InputError(
                f"X has {source.layout.n_features} features, but {type(self).__name__} is expecting "
                f"{model.n_features} features as input."
            )
        blocks = blocks_for(source.layout, model.n_clusters, None)
        resources = Resources.of(options, labelling_needs(source, blocks, model.n_clusters, None))
        with self._started(source, blocks, resources) as scan:
            yield scan, lazy

    def _answer(self, X: Any, answer: Answer) -> Any:
        with self._scanning(X) as (scan, lazy):
            return (lazily if lazy else gathered)(scan, self.model_, answer)

    def _adopt(self, model: Fitted, scan: Scan, lazy: bool) -> Self:
        for warning in (*scan.source.layout.warnings, *model.notes.warnings):
            warnings.warn(warning, ConvergenceWarning, stacklevel=3)
        self.model_: Fitted = model
        self.n_clusters_ = self._n_features_out = model.n_clusters
        self.n_iter_ = len(model.notes.history)
        self.cluster_centers_ = model.centres()
        self.labels_ = (lazily if lazy else gathered)(scan, model, "labels")
        return self
