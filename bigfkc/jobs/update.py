"""Folding new rows into a stored model."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from bigfkc.algorithms.catalogue import core_for
from bigfkc.engine.run import Run
from bigfkc.engine.update import Folding
from bigfkc.errors import InputError
from bigfkc.jobs.changes import require_scores
from bigfkc.jobs.predict import core_options, inherited, run_from
from bigfkc.jobs.result import Result, open_result
from bigfkc.options import Options, Path, UpdateOptions, takes
from bigfkc.protocol import Core
from bigfkc.runtime.executor import Progress

if TYPE_CHECKING:
    from distributed import Client


@takes(UpdateOptions)
def update(
    result: Path | Result,
    input: Any,
    output: Path,
    *,
    decay: float | None = None,
    grow: bool = False,
    fail_on_drift: bool = False,
    array: str | None = None,
    columns: str | Sequence[str] | None = None,
    text: str | None = None,
    embed: Path | None = None,
    batch: str | None = None,
    feature_dim: str | int | None = None,
    weights: str | ArrayLike | None = None,
    mask: Path | None = None,
    where: str | Sequence[str] | None = None,
    within: "str | tuple[Path | Result, int | Sequence[int]] | None" = None,
    missing: str | None = None,
    nodata: float | None = None,
    absent_chunks: str | None = None,
    top: int | None = None,
    memory: int | str | None = None,
    workers: int | None = None,
    scheduler: "str | Client | None" = None,
    patience: float | None = None,
    overwrite: bool = False,
    algorithm: Core | None = None,
    progress: Progress | None = None,
) -> Result:
    """Fold new rows into a result's model, and label them. Clusters keep their numbers.

    Columns are matched by name, and `top` and named `weights` are inherited.

    Parameters
    ----------
    result
        The result whose model to use, which is left as it is.
    input
        The new rows, in any form that `cluster` takes.
    output
        Where to write the new result.
    algorithm
        Only for a result that was made with a core object, which a store cannot hold.
    progress
        A `Progress` that is told of each phase.
    """
    given, earlier = UpdateOptions.among(locals()), open_result(result)
    options = UpdateOptions.parse(inherited(earlier, "top", "weights") | given)
    if options.grow:
        require_scores(earlier, "--grow")
    how = Folding(options.decay, options.grow)
    planned = partial(Run.updating, old=earlier.model, core=algorithm or _core_of(earlier), how=how)
    return run_from(earlier, "update", input, output, options, planned, progress)


def _core_of(earlier: Result) -> Core:
    stored = core_options(earlier)
    if isinstance(stored["algorithm"], dict):
        raise InputError(
            f"{earlier.path} was made with a core object, {stored['algorithm']['core']}. "
            "Call bigfkc.update from Python with algorithm= set to it."
        )
    return core_for(Options.parse({"n_clusters": earlier.model.n_clusters, **stored}))
