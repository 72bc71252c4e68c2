"""Time and peak memory of the commands that take a large result: `python -m benchmarks.shaping ROWS`."""

import sys

from benchmarks.common import BIGFKC, MIB, generated, measured, publish, scratch, table

BUDGET = ("--memory", "1GiB", "--json")


def main(rows: int) -> None:
    with generated("blobs", rows, 8, 10) as data, scratch() as folder:
        first, edited = folder / "first", folder / "edited"
        found = []

        def run(name: str, *command: object) -> dict:
            done = measured(*BIGFKC, *command, *BUDGET, cap_mib=2048, timeout=7200)
            peak = max(done.peak_mib, done.report.get("peak_memory_bytes", 0) / MIB)
            found.append([name, f"{rows:,}", round(done.seconds, 1), round(peak)])
            return done.report

        # Ten blobs in eight clusters, so that the largest has parts to split.
        sizes = run("`cluster -k 8`", "cluster", data.path, first, "-k", 8)["cluster_sizes"]
        a, b, dropped, named, *_, split = sorted(range(8), key=sizes.__getitem__)
        edits = ["--merge", f"{a},{b}", "--split", split, "--drop", dropped, "--name", f"{named}=named"]
        run("`edit`, with one edit of each kind", "edit", first, edited, *edits)
        run("`sample -n 10000`", "sample", first, folder / "sample.parquet", "-n", 10_000)
        run("`dedupe`, exact", "dedupe", first, folder / "deduplicated")
        run("`compare`, with another result", "compare", first, "--with", edited)
        by_cluster = ["--partition-by", "label", "--keep", "*", "--layers", "label"]
        run("`export --partition-by label --keep '*'`", "export", first, folder / "clusters", *by_cluster)
    publish("shaping", table(["Command", "Rows", "Seconds", "Peak MiB"], found), "delivering.md")


if __name__ == "__main__":
    main(int(float(sys.argv[1])))
