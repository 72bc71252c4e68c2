"""Whole processes beside the peers, with quality and peak memory."""

import subprocess
import sys

from matplotlib.figure import Figure

from benchmarks import peers
from benchmarks.common import BIGFKC, DOCS, Data, generated, measured, ours, publish, scored, table

OURS = {
    "bigfkc, defaults": [],
    "bigfkc rseKFCM": ["--method", "rseKFCM", "--landmarks", 512],
    "bigfkc spKFCM": ["--method", "spKFCM", "--landmarks", 512],
    "bigfkc oKFCM": ["--method", "oKFCM", "--landmarks", 512],
    "bigfkc, linear kernel": ["--kernel", "linear"],
}
NYSTROEM, MINIBATCH, FAISS, *WHOLE_DATA_PEERS = peers.PEERS
PEER_TIMEOUT = 120


def compared(name: str, data: Data, names: list[str]) -> dict[str, tuple[float, float]]:
    rows, figures = [], {}
    for who in names:
        command = [sys.executable, peers.__file__, who, data.path, "OUT", data.clusters]
        if who in OURS:
            command = ours(data, "--workers", peers.THREADS, *OURS[who])
        try:
            repeats = 1 if who in WHOLE_DATA_PEERS else 2
            run, score = scored(data, *command, repeats=repeats, timeout=PEER_TIMEOUT)
        except subprocess.SubprocessError as fault:
            print(fault)
            rows.append([who, f"failed, or over {PEER_TIMEOUT} s", "", ""])
            continue
        figures[who] = run.seconds, score
        rows.append([who, f"{run.seconds:.1f}", f"{run.peak_mib:,.0f}", f"{score:.3f}"])
    publish(name, table(["", "Seconds", "Peak MiB", "ARI"], rows))
    return figures


def draw(panels: dict[str, dict[str, tuple[float, float]]]) -> None:
    figure = Figure((11, 3.6), layout="constrained")
    for axes, (title, figures) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        colours = ["#2f6fb3" if name in OURS else "#a9b2bd" for name in figures]
        bars = axes.barh(list(figures), [seconds for seconds, _ in figures.values()], color=colours)
        axes.bar_label(
            bars, [f" {s:.1f} s, ARI {abs(score):.2f}" for s, score in figures.values()], fontsize=9
        )
        axes.set(title=title, xticks=[], frame_on=False, xlim=(0, 1.6 * max(figures.values())[0]))
        axes.tick_params(length=0)
        axes.invert_yaxis()
    figure.savefig(DOCS / "images/speed.png", dpi=110)


def eight_million() -> None:
    with generated("blobs", 8_000_000, 32, 10) as data:
        blobs = compared("speed-blobs", data, [*OURS, NYSTROEM, MINIBATCH, FAISS])
    with generated("rings", 8_000_000, 2, 2) as data:
        rings = compared("speed-rings", data, ["bigfkc, defaults", NYSTROEM, MINIBATCH, FAISS])
    draw({"Ten blobs, 8M × 32": blobs, "Two rings, 8M × 2": rings})


def million() -> None:
    with generated("blobs", 1_000_000, 32, 10) as data:
        compared(
            "speed-million", data, ["bigfkc, defaults", "bigfkc, linear kernel", FAISS, *WHOLE_DATA_PEERS]
        )
    seconds = min(measured(*BIGFKC, "--help").seconds for _ in range(5))
    publish("speed-help", f"`bigfkc --help` takes {seconds:.2f} s.\n")


if __name__ == "__main__":
    {"speed": eight_million, "million": million}[sys.argv[1]]()
