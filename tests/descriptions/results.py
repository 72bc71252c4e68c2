"""A result with a known tree: three pairs of blobs along a line, which is far quicker than finding one."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import bigfkc
from bigfkc.model import LEAVES

TEXTS = [
    "my card was lost on the train",
    "a thief has stolen the card",
    "which exchange rate do you use",
    "a female caller asks about the rate",
    "one male caller has lost his pin",
    "我的信用卡丢了怎么办呢",
]
CENTRES = np.array([0, 10, 100, 110, 300, 310])
TREE = bigfkc.ClusterTree(np.array([[0, 1], [2, 3], [4, 5], [0, 2], [0, 4]]), np.arange(6) // 2, (2, 3, 6))


@dataclass(frozen=True, eq=False)
class Pairs(bigfkc.Model, name="test-pairs"):
    n_clusters, outputs, tree = 3, (LEAVES,), TREE

    def sq_distances(self, rows):
        return ((rows[:, :1] - CENTRES) ** 2).reshape(-1, 3, 2).min(axis=2)

    def answer(self, rows):
        leaves = np.abs(rows[:, :1] - CENTRES).argmin(axis=1).astype(np.int32)
        return bigfkc.Answer(*self.evaluate(rows), {"leaves": leaves})


class PairsCore(bigfkc.Core):
    def fit(self, problem, *, start, rng):
        return Pairs()


def paired(folder, **options):
    """The table, and its result. Row 0 is skipped, and row 1 lies between the first two pairs."""
    leaf = np.arange(300) % 6
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=list("abc"))
    table = table.assign(a=table.a + CENTRES[leaf], shop=[f"shop{i}" for i in leaf])
    table["text"] = np.array(TEXTS)[leaf]
    table.loc[:1, "a"] = np.nan, 54
    table.to_parquet(folder / "t.parquet")
    return table, bigfkc.cluster(
        folder / "t.parquet", folder / "out", 3, algorithm=PairsCore(), scale="none", **options
    )


def with_report(result, **entries):
    """The same result, as if its report held these."""
    return replace(result, header=result.header | {"report": result.header["report"] | entries})
