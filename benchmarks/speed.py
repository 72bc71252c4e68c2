"""Whole processes beside the peers, with quality and peak memory."""

import subprocess
import sys

from matplotlib.figure import Figure

from benchmarks import peers
from benchmarks.common import BIGFKC, DOCS, Data, RealData, generated, measured, ours, publish, scored, table

DEFAULTS, UNTOLD, LINEAR = "bigfkc", "bigfkc, not told k", "bigfkc, linear kernel"
OURS = {
    DEFAULTS: [],
    UNTOLD: [],
    "bigfkc rseKFCM": ["--method", "rseKFCM", "--landmarks", 512],
    "bigfkc spKFCM": ["--method", "spKFCM", "--landmarks", 512],
    "bigfkc oKFCM": ["--method", "oKFCM", "--landmarks", 512],
    LINEAR: ["--kernel", "linear"],
}
NYSTROEM, MINIBATCH, FAISS, *WHOLE_DATA_PEERS, EVOC, UMAP = peers.PEERS
TIMEOUT = 240
REPEATED_BELOW = 15  # seconds; a short run suffers most from noise
Figures = dict[str, tuple[float, float]]


def compared(name: str, data: Data, names: list[str], *options: object) -> Figures:
    rows, figures = [], {}
    for who in names:
        command = [sys.executable, "-m", "benchmarks.peers", who, data.path, "OUT", data.clusters]
        if who in OURS:
            limits = "--workers", peers.THREADS, "--memory", "1GiB"
            command = ours(data, *limits, *OURS[who], *options, told=who != UNTOLD)
        try:
            run, score = scored(data, *command, timeout=TIMEOUT)
            if run.seconds < REPEATED_BELOW or who == names[0]:  # the first may have had to compile
                run = min(run, scored(data, *command)[0], key=lambda run: run.seconds)
        except subprocess.SubprocessError as fault:
            print(fault)
            rows.append([who, f"failed, or over {TIMEOUT} s", "", ""])
            continue
        figures[who] = run.seconds, score
        rows.append([who, f"{run.seconds:.1f}", f"{run.peak_mib:,.0f}", f"{score:z.3f}"])
        print(rows[-1], flush=True)
    publish(name, table(["", "Seconds", "Peak MiB", "NMI" if isinstance(data, RealData) else "ARI"], rows))
    return figures


def draw(panels: dict[str, Figures]) -> None:
    heights = [len(figures) + 1 for figures in panels.values()]
    figure = Figure((8, 0.32 * sum(heights) + 0.5), layout="constrained")
    every = figure.subplots(len(panels), height_ratios=heights)
    for axes, (title, figures) in zip(every, panels.items(), strict=True):
        colours = ["#2f6fb3" if name in OURS else "#a9b2bd" for name in figures]
        bars = axes.barh(list(figures), [seconds for seconds, _ in figures.values()], color=colours)
        axes.bar_label(bars, [f" {s:.0f} s, NMI {score:.2f}" for s, score in figures.values()], fontsize=9)
        axes.set(title=title, xticks=[], frame_on=False, xlim=(0, 1.3 * max(figures.values())[0]))
        axes.tick_params(length=0)
        axes.invert_yaxis()
    figure.savefig(DOCS / "images/speed.png", dpi=110)


def eight_million() -> None:
    with generated("blobs", 8_000_000, 32, 10) as data:
        compared(
            "speed-blobs", data, [*(name for name in OURS if name != UNTOLD), NYSTROEM, MINIBATCH, FAISS]
        )


def million() -> None:
    with generated("blobs", 1_000_000, 32, 10) as data:
        compared("speed-million", data, [DEFAULTS, LINEAR, FAISS, *WHOLE_DATA_PEERS])
    seconds = min(measured(*BIGFKC, "--help").seconds for _ in range(5))
    publish("speed-help", f"`bigfkc --help` takes {seconds:.2f} s.\n")


if __name__ == "__main__":
    {"speed": eight_million, "million": million}[sys.argv[1]]()
