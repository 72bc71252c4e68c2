"""What is asked of a fit."""

from dataclasses import dataclass

from bigfkc.stages import Stages


@dataclass(frozen=True, eq=False)
class Request:
    fewest: int  # clusters
    most: int
    least_share: float  # of the weight, in any cluster
    n_rows: int  # that the model will label
    landmarks: int | None  # a cap
    thorough: bool  # False when the model only guides a later fit
    stages: Stages
    name: str = ""  # leads the names of its stages

    @property
    def told(self) -> bool:
        return self.fewest == self.most
