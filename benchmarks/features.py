"""The time of every feature through the command line and through Python, on a small and a large table."""

import logging
import shutil
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import zarr

import bigfkc
from benchmarks.common import BIGFKC, measured, publish, scratch, table
from benchmarks.realistic import in_their_shape, labelled
from bigfkc.options import flag

SIZES = (20_000, 2_000_000)
ONLY_FEATURES = {"exclude": "site,day,kind"}
# For each feature: the command, its arguments as files in the working folder, and its options.
FEATURES: dict[str, tuple[str, tuple[str, ...], dict[str, Any]]] = {
    "`cluster`": ("cluster", ("x.zarr", "fit"), {}),
    "`cluster`, from Parquet": ("cluster", ("x.parquet", "out"), ONLY_FEATURES),
    "`cluster --strategy sp`": ("cluster", ("x.zarr", "out"), {"strategy": "sp"}),
    "`cluster --label-column`": (
        "cluster",
        ("x.parquet", "out"),
        {"exclude": "site,day", "label_column": "kind"},
    ),
    "`cluster --batch`, 10 batches": (
        "cluster",
        ("x.parquet", "out"),
        {"exclude": "day,kind", "batch": "site"},
    ),
    "`cluster --batch`, 1,000": ("cluster", ("x.parquet", "out"), {"exclude": "site,kind", "batch": "day"}),
    "`predict`": ("predict", ("fit", "x.zarr", "out"), {}),
    "`update`": ("update", ("fit", "x.zarr", "out"), {}),
    "`edit --merge`": ("edit", ("fit", "out"), {"merge": "0,1"}),
    "`export` to Parquet": ("export", ("fit", "out.parquet"), {}),
    "`sample`": ("sample", ("fit", "out.parquet"), {"n": 1000}),
    "`describe`": ("describe", ("fit",), {}),
    "`report`": ("report", ("fit", "out.html"), {}),
    "`cluster -k 4096 --top 3`": ("cluster", ("x.zarr", "many"), {"n_clusters": 4096, "top": 3}),
    "`describe` of those": ("describe", ("many",), {}),
    "`report` of those": ("report", ("many", "out.html"), {}),
}


def write_inputs(x: np.ndarray, classes: np.ndarray, folder: Path) -> None:
    """One row in a thousand has its class."""
    rng = np.random.default_rng(0)
    zarr.create_array(folder / "x.zarr", data=x, chunks=(2**17, x.shape[1]))
    frame = pd.DataFrame(x).add_prefix("x")
    frame["site"], frame["day"] = (rng.integers(n, size=len(x)).astype(str) for n in (10, 1000))
    frame["kind"] = pd.Series(classes.astype(str)).radd("class ").where(rng.random(len(x)) < 1e-3)
    frame.to_parquet(folder / "x.parquet")


def on_the_command_line(command: str, paths: list[Path], options: dict[str, Any]) -> None:
    flags = [word for name, value in options.items() for word in ("-n" if name == "n" else flag(name), value)]
    measured(*BIGFKC, command, *paths, *flags)


def in_python(command: str, paths: list[Path], options: dict[str, Any]) -> None:
    getattr(bigfkc, "write_report" if command == "report" else command)(*paths, **options)


def seconds_of(interface: Callable[..., None], folder: Path) -> list[str]:
    seconds = []
    for command, names, options in FEATURES.values():
        paths = [folder / name for name in names]
        if command in ("cluster", "predict", "update", "edit"):
            shutil.rmtree(paths[-1], ignore_errors=True)
        began = time.perf_counter()
        interface(command, paths, options)
        seconds.append(f"{time.perf_counter() - began:.1f}")
    print(folder, interface.__name__, seconds, file=sys.stderr)
    return seconds


def estimator_rows(small: np.ndarray, large: np.ndarray) -> list[list[str]]:
    estimator, lines = bigfkc.FuzzyKernelClustering("auto"), []
    for name, step in (("fit", estimator.fit), ("predict", estimator.predict)):
        seconds = [f"{timeit.timeit(partial(step, x), number=1):.2f}" for x in (small, large)]
        lines.append([f"An estimator's `{name}`", "", seconds[0], "", seconds[1]])
    one_row = timeit.timeit(partial(estimator.predict, small[:1]), number=1000) / 1000
    return [*lines, ["The same for one row", "", "", "", f"{one_row:.4f}"]]


def main(data: Path) -> None:
    columns, arrays = [], []
    for size in SIZES:
        with in_their_shape(*labelled(data, "pendigits"), 4, size) as drawn, scratch() as folder:
            arrays.append(zarr.open_array(drawn.path, mode="r")[:])
            write_inputs(arrays[-1], drawn.truth, folder)
            if size == min(SIZES):
                seconds_of(in_python, folder)  # pays for the imports, and fills the cache of compiled code
            columns += [seconds_of(interface, folder) for interface in (on_the_command_line, in_python)]
    header = ["Seconds", *(f"{size:,} rows, {name}" for size in SIZES for name in ("command", "Python"))]
    publish("features", table(header, [*zip(FEATURES, *columns, strict=True), *estimator_rows(*arrays)]))


if __name__ == "__main__":
    logging.getLogger("bigfkc").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        main(Path(sys.argv[1]))
