"""The one place where strategies call the core."""

from dataclasses import dataclass, field

import numpy as np

from bigfkc.errors import TooFewRowsError
from bigfkc.model import Model
from bigfkc.notes import Choice, Notes
from bigfkc.numerics.coreset import Coreset
from bigfkc.numerics.distances import distinct
from bigfkc.numerics.memberships import collapse
from bigfkc.protocol import Core, Hints, Problem
from bigfkc.strategies import sweep
from bigfkc.strategies.scan import keyed_rng

_INSPECTED_POINTS = 4096
_MOST_MERGED_VALUES = 2**16


@dataclass(frozen=True, eq=False)
class Learner:
    core: Core
    n_clusters: tuple[int, int]  # the fewest and the most
    seed: int
    n_rows: int
    hints: Hints = field(default_factory=Hints)  # they index `pinned`
    pinned: Coreset | None = None  # the hinted rows, which lead every problem

    def step(
        self, data: Coreset, start: Model | None, *position: int, representative: bool = True
    ) -> Model | None:
        """A quick fit on the way, with the most clusters; None if the points are too few for them."""
        data, most = self._with_pinned(data), self.n_clusters[1]
        if _distinct_up_to(data, most) < most:
            return None
        problem = self._problem(data, most, final=False, representative=representative)
        return self.core.fit(problem, start=start, rng=keyed_rng(self.seed, "step", *position))

    def final(
        self, data: Coreset, start: Model | None = None, *, representative: bool = True, loyalty: float = 0.0
    ) -> Model:
        """The model that will label the rows: the best over the range of k, with its warnings."""
        given, (fewest, most) = data, self.n_clusters
        if len(data) * data.points.shape[1] <= _MOST_MERGED_VALUES and not self.core.takes_dissimilarities:
            data = data.merged()  # so that on small data a weight equals repeats to the last digit
        data = self._with_pinned(data)
        found = _distinct_up_to(data, most)
        if found < fewest:
            raise TooFewRowsError(
                f"Only {found} distinct usable rows were found, too few for {fewest} clusters. Lower -k; if "
                "the other values are rare, use --strategy sp, which sees every row."
            )
        memo = {"most_clusters": found}
        best, scores = None, {}
        for k in range(fewest, found + 1):
            problem = self._problem(data, k, representative=representative, loyalty=loyalty, memo=memo)
            model = self.core.fit(problem, start=start, rng=keyed_rng(self.seed, "final"))
            scores[k] = sweep.score(model, problem) if fewest < most else 0.0
            if best is None or scores[k] > scores[best.n_clusters]:
                best = model
        assert best is not None
        notes = Notes(warnings=_doubts(best, self._with_pinned(given)))
        if fewest < most:
            choice = Choice(
                "n_clusters", best.n_clusters, f"the best {sweep.CRITERION} from {fewest} to {found}"
            )
            notes += Notes((choice,), learned={"sweep": np.array(list(scores.items()), np.float64)})
        return best.noting(notes)

    def _with_pinned(self, data: Coreset) -> Coreset:
        return data if self.pinned is None else Coreset.joined([self.pinned, data])

    def _problem(self, data: Coreset, n_clusters: int, **more: object) -> Problem:
        return Problem(
            points=data.points,
            weights=data.weights,
            n_clusters=n_clusters,
            hints=self.hints,
            scatter=data.scatter if data.scatter.any() else None,
            n_rows=self.n_rows,
            **more,  # type: ignore[arg-type]
        )


def _distinct_up_to(data: Coreset, most: int) -> int:
    """The first few points nearly always settle it, which spares sorting them all."""
    if not len(data):
        return 0
    found = len(distinct(data.points[: 4 * most]))
    return min(most, found if found >= most else len(distinct(data.points)))


def _doubts(model: Model, data: Coreset) -> tuple[str, ...]:
    few, doubts = data[:: 1 + len(data) // max(_INSPECTED_POINTS, 4 * model.n_clusters)], []
    if fault := collapse(model.memberships(few.points), few.weights):
        doubts.append(
            f"The clusters have collapsed at m = {model.m:g}: {fault}. Lower --m or leave it at auto, "
            "or ask for fewer clusters."
        )
    if 2 * (n_distinct := len(distinct(few.points))) < len(few):
        doubts.append(
            f"The sample is mostly duplicates: {n_distinct:,} of {len(few):,} inspected points are distinct. "
            "If one value means 'no data', mark it as missing."
        )
    return tuple(doubts)
