"""Time, memory and quality on a large table of numbers, categories, timestamps and missing cells."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import MIB, Data, ours, scored, scratch, table

ROWS, STEP = 20_000_000, 500_000
COLUMNS = "amount,age,score,plan,shop,at:hour"
PLANS, SHOPS = pa.array(["free", "gold", "team"]), pa.array([f"shop {number}" for number in range(300)])


def rows_of(data: Data, first: int) -> pa.Table:
    """No column tells all six classes apart, and `shop` tells nothing."""
    rng, y = np.random.default_rng(first), data.classes(first, min(first + STEP, data.rows))
    n, hours = len(y), rng.normal(8 * (y // 2), 1)
    seconds = 86_400 * rng.integers(20_000, 20_365, n) + 3600 * hours
    return pa.table(
        {
            "id": first + np.arange(n),
            "amount": np.exp(rng.normal(2 + 4 * (y % 2), 0.6)),
            "age": pa.array(rng.normal(25 + 20 * (y % 3), 3), mask=rng.random(n) < 0.1),
            "score": rng.normal(6 * (y // 3)),
            "plan": PLANS.take(pa.array(y % 3, mask=rng.random(n) < 0.01)),
            "shop": SHOPS.take(rng.integers(len(SHOPS), size=n)),
            "at": pa.array(seconds.astype(np.int64), pa.timestamp("s")),
        }
    )


def main(rows: int = ROWS) -> None:
    with scratch() as folder:
        data, lines = Data(folder / "table.parquet", rows, 6, 6), []
        with pq.ParquetWriter(data.path, rows_of(data, 0).schema) as writer:
            for first in range(0, rows, STEP):
                writer.write_table(rows_of(data, first))
        options = ["--columns", COLUMNS, "--scale", "auto", "--missing", "impute", "--memory", "1GiB"]
        for more in ([], ["--strategy", "sp"]):
            run, score = scored(data, *ours(data, *options, *more), cap_mib=2048)
            peak = max(run.peak_mib, run.report["peak_memory_bytes"] / MIB)
            lines.append(
                [f"{rows:,}", run.report["strategy"], round(run.seconds, 1), round(peak), f"{score:.4f}"]
            )
    print(table(["Rows", "Strategy", "Seconds", "Peak MiB", "ARI"], lines))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
