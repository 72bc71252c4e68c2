"""Time and memory from a million rows to a billion, beyond the machine's memory, and at extreme shapes."""

import sys

from matplotlib.figure import Figure

from benchmarks.common import DOCS, MIB, Data, generated, measured, ours, publish, scored, table

HEADER = ["Data", "GB", "Options", "Seconds", "Dry run's estimate", "Peak MiB", "Projected MiB", "ARI"]


def row_of(shape: str, data: Data, *options: object) -> list[object]:
    command = ours(data, "--memory", "1GiB", *options)
    unwritten = [data.path.with_name("planned") if word == "OUT" else word for word in command]
    plan = measured(*unwritten, "--dry-run", cap_mib=2048).report
    run, score = scored(data, *command, cap_mib=2048)
    return [
        f"{data.clusters:,} {shape}, {data.rows:,} × {data.features:,}",
        f"{4 * data.rows * data.features / 1e9:.3g}",
        f"`{' '.join(map(str, options))}`" if options else "defaults",
        round(run.seconds, 1),
        plan["estimated_seconds"],
        round(max(run.peak_mib, run.report["peak_memory_bytes"] / MIB)),
        round(plan["projected_memory_bytes"] / MIB),
        f"{score:.4f}",
    ]


def growth() -> None:
    sizes, rows = [10**6, 10**7, 10**8, 10**9], []
    for size in sizes:
        with generated("rings", size, 2, 2) as data:
            rows.append(row_of("rings", data))
    publish("scale-rows", table(HEADER, rows))
    figure = Figure((8, 3), layout="constrained")
    time, memory = figure.subplots(1, 2)
    time.loglog(sizes, [row[3] for row in rows], "o-", color="#2f6fb3")
    time.set(xlabel="rows", ylabel="seconds, whole process")
    memory.semilogx(sizes, [row[5] for row in rows], "o-", color="#2f6fb3")
    memory.set(xlabel="rows", ylabel="peak MiB", ylim=(0, 1024))
    figure.savefig(DOCS / "images/scale.png", dpi=110)


def beyond_memory() -> None:
    with generated("blobs", 128_000_000, 64, 10) as data:
        publish("scale-large", table(HEADER, [row_of("blobs", data)]))


def extremes() -> None:
    with generated("blobs", 50_000, 10_000, 10) as data:
        rows = [row_of("blobs", data)]
    with generated("blobs", 2_000_000, 32, 1000) as data:
        rows += [row_of("blobs", data, "--top", 3), row_of("blobs", data, "--top", 3, "--method", "rseKFCM")]
    print(table(HEADER, rows))


if __name__ == "__main__":
    {"rows": growth, "beyond-memory": beyond_memory, "shapes": extremes}[sys.argv[1]]()
