"""`sp` as published: each batch is clustered with the medoids of the one before."""

from dataclasses import dataclass, replace
from typing import Self

from bigfkc.engine.reading import BlockRange, no_usable_rows
from bigfkc.engine.sampling import Draw, run_and_sample
from bigfkc.engine.scan import Pass, Scan
from bigfkc.engine.strategies.medoids import Batching, Medoids, Passed
from bigfkc.model import Model
from bigfkc.numerics.coreset import Coreset

_Carried = tuple[Coreset | None, Model | None]  # the medoids plus the batch that is next; the last solution


class SinglePassMedoids(Medoids):
    name = "sp"

    def carried_through(self, scan: Scan, how: Batching, draw: Draw) -> Passed:
        (data, model), rows = run_and_sample(scan, _SinglePass(how, (None, how.pilot)), draw)
        if data is None:
            raise no_usable_rows(scan.source)
        return data, model, rows


@dataclass(frozen=True, eq=False)
class _SinglePass(Pass[_Carried, _Carried]):
    """Each batch needs the one before, so one task runs at a time. It still runs where the data is read."""

    phase = "folding"

    how: Batching
    carried: _Carried

    def start(self) -> _Carried:
        return self.carried

    def for_workers(self, state: _Carried) -> Self:
        return replace(self, carried=state)

    def map(self, block_range: BlockRange) -> _Carried:
        data, model = self.carried
        for position, batch in self.how.batches(block_range):
            if data is not None:
                data, model = self.how.reduced(data, model, *position)
            data = batch if data is None else Coreset.joined([data, batch])
        return data, model

    def combine(self, state: _Carried, parts: list[_Carried]) -> _Carried:
        return parts[0]

    def tasks_per_wave(self, scan: Scan) -> int:
        return 1
