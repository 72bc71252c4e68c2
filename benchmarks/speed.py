"""Whole processes beside the peers, with quality and peak memory."""

import subprocess
import sys

from tenacity import Retrying, stop_after_attempt

from benchmarks import peers
from benchmarks.common import BIGFKC, Data, RealData, Run, generated, measured, ours, publish, scored, table

DEFAULTS, UNTOLD, LINEAR = "bigfkc", "bigfkc, not told k", "bigfkc, linear kernel"
OURS = {
    DEFAULTS: [],
    UNTOLD: [],
    "bigfkc rseKFCM": ["--method", "rseKFCM", "--landmarks", 512],
    "bigfkc spKFCM": ["--method", "spKFCM", "--landmarks", 512],
    "bigfkc oKFCM": ["--method", "oKFCM", "--landmarks", 512],
    LINEAR: ["--kernel", "linear"],
}
NYSTROEM, MINIBATCH, FAISS, *WHOLE_DATA_PEERS, EVOC, UMAP, SUPER_KMEANS, SAMPLED_EVOC, SAMPLED_LEIDEN = (
    peers.PEERS
)
TIMEOUT = 300
REPEATED_BELOW = 15  # seconds; a short run suffers most from noise


def command_of(who: str, data: Data, *options: object) -> list[object]:
    if who not in OURS:
        return [sys.executable, "-m", "benchmarks.peers", who, data.path, "OUT", data.clusters]
    return ours(
        data, "--workers", peers.THREADS, "--memory", "1GiB", *OURS[who], *options, told=who != UNTOLD
    )


def timed(who: str, data: Data, command: list[object], warm: bool) -> tuple[Run, float]:
    # faiss now and then crashes when two threads call it, and a lock would slow it.
    for attempt in Retrying(stop=stop_after_attempt(4 if who == FAISS else 1), reraise=True):
        with attempt:
            run, score = scored(data, *command, timeout=TIMEOUT)
            if run.seconds < REPEATED_BELOW or not warm:
                run = min(run, scored(data, *command)[0], key=lambda run: run.seconds)
    return run, score


def compared(name: str, data: Data, names: list[str], *options: object) -> None:
    rows = []
    for who in names:
        try:
            run, score = timed(who, data, command_of(who, data, *options), warm=who != names[0])
        except subprocess.TimeoutExpired:
            rows.append([who, f"stopped at {TIMEOUT}", "", ""])
            continue
        rows.append([who, f"{run.seconds:.1f}", f"{run.peak_mib:,.0f}", f"{score:z.3f}"])
        print(rows[-1], flush=True)
    publish(name, table(["", "Seconds", "Peak MiB", "NMI" if isinstance(data, RealData) else "ARI"], rows))


def eight_million() -> None:
    with generated("blobs", 8_000_000, 32, 10) as data:
        compared(
            "speed-blobs", data, [*(name for name in OURS if name != UNTOLD), NYSTROEM, MINIBATCH, FAISS]
        )


def million() -> None:
    with generated("blobs", 1_000_000, 32, 10) as data:
        compared("speed-million", data, [DEFAULTS, LINEAR, FAISS, *WHOLE_DATA_PEERS])
    seconds = min(measured(*BIGFKC, "--help").seconds for _ in range(5))
    print(f"`bigfkc --help` takes {seconds:.2f} s.")


if __name__ == "__main__":
    {"speed": eight_million, "million": million}[sys.argv[1]]()
