"""`sp` as published: each batch is clustered with the medoids of the one before."""

from bigfkc.engine.reading import BlockRange, no_usable_rows
from bigfkc.engine.sampling import Draw, fold_drawing
from bigfkc.engine.scan import Scan
from bigfkc.engine.strategies.medoids import Batching, Medoids, Passed
from bigfkc.model import Model
from bigfkc.numerics.coreset import Coreset

_Carried = tuple[Coreset | None, Model | None]  # the medoids plus the batch that is next; the last solution


class SinglePassMedoids(Medoids):
    name = "sp"

    def carried_through(self, scan: Scan, how: Batching, draw: Draw) -> Passed:
        """The fold is serial, but it runs where the data is read."""
        (data, model), drawn = fold_drawing(
            scan,
            draw,
            "folding",
            (None, how.pilot),
            work=_fold,
            shared=lambda carried: (how, carried),
            absorb=lambda _, results: results[0],
            width=1,
        )
        if data is None:
            raise no_usable_rows(scan.source)
        return data, model, drawn.sample(draw.size)[0] if drawn else None


def _fold(context: tuple[Batching, _Carried], block_range: BlockRange) -> _Carried:
    how, (data, model) = context
    for position, batch in how.batches(block_range):
        if data is not None:
            data, model = how.reduced(data, model, *position)
        data = batch if data is None else Coreset.joined([data, batch])
    return data, model
