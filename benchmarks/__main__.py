"""Run benchmarks, and rewrite their tables and plots in docs/. Use a quiet machine with 45 GB free."""

import argparse
import subprocess
import sys

from benchmarks.common import ENVIRONMENT

# Each runs in a process of its own, so that none inherits another's memory or BLAS settings.
MODULES = {
    "mnist": ["realistic", "mnist"],
    "digits": ["realistic", "digits"],
    "more-digits": ["realistic", "more-digits"],
    "embeddings": ["realistic", "embeddings"],
    "speed": ["speed", "speed"],
    "million": ["speed", "million"],
    "many-clusters": ["many_clusters", "many-clusters", "500_000", "20_000", "1GiB"],
    "most-clusters": ["many_clusters", "most-clusters", "10_000_000", "100_000", "2GiB"],
    "features": ["features"],
    "hot-loops": ["hot_loops"],
    "rows": ["scale", "rows"],
    "beyond-memory": ["scale", "beyond-memory"],
    "shapes": ["scale", "shapes"],
    "cluster": ["distributed_cost"],
    "soak": ["soak"],
    "formats": ["formats"],
    "mosaic": ["mosaic"],
    "mixed-table": ["mixed_table"],
    "describe": ["descriptions"],
    "shaping": ["shaping", "100_000_000"],
    "duplicates": ["duplicates", "500_000"],
    "nightly": ["nightly", "100_000_000"],
    "cells": ["cells", "1_000_000", "20_000", "10"],
    "texts": ["texts", "10_000"],
    "gallery": ["gallery"],
    "quality": ["quality"],
    "published": ["published"],
    "long-tail": ["long_tail"],
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODULES)}; default: all")
parser.add_argument("--data", metavar="FOLDER", help="labelled real data sets; see docs/quality.md")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(MODULES):
    parser.error(f"unknown benchmark {', '.join(unknown)}")
for name in arguments.names or MODULES:
    module, *more = MODULES[name]
    print(f"\n{name}\n", flush=True)
    if name == "quality":
        more += ["--data", arguments.data] if arguments.data else []
    if module in ("realistic", "many_clusters", "published", "long_tail", "features", "duplicates"):
        if not arguments.data:
            print("Left out: it needs --data.")
            continue
        more.append(arguments.data)
    subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *more], env=ENVIRONMENT, check=True)
