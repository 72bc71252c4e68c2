"""Data, processes and clusters that many tests need."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import zarr

BIGFKC = [sys.executable, "-m", "bigfkc"]
ROOT = Path(__file__).parent.parent


def blobs(rows=2000, features=4, clusters=4, *, seed=0, ordered=False):
    rng = np.random.default_rng(seed)
    y = np.arange(rows) * clusters // rows if ordered else rng.integers(clusters, size=rows)
    centres = np.zeros((clusters, features))
    centres[np.arange(clusters), np.arange(clusters) % features] = 12 * (1 + np.arange(clusters) // features)
    return (centres[y] + rng.standard_normal((rows, features))).astype(np.float32), y


def stored(path, x, chunk_rows=100, **how):
    zarr.create_array(path, data=x, **{"chunks": (chunk_rows, *x.shape[1:]), **how})
    return path


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def same_result(a, b):
    return (
        np.array_equal(a.labels[:], b.labels[:])
        and np.array_equal(a.memberships[:], b.memberships[:], equal_nan=True)
        and a.report["indices"] == b.report["indices"]
        and a.report["typical_rows"] == b.report["typical_rows"]
    )


def command(*arguments, **how):
    return subprocess.run([*BIGFKC, *map(str, arguments)], capture_output=True, text=True, timeout=240, **how)


def report_of(*arguments, **how):
    done = command(*arguments, "--json", **how)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextmanager
def running(*arguments, **how):
    how = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, **how}
    with subprocess.Popen(list(map(str, arguments)), **how) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the awaited condition never came"
        time.sleep(0.005)


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


@contextmanager
def local_cluster(n_workers=2, **how):
    from distributed import Client, LocalCluster

    how = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", **how}
    with (
        mock.patch.dict(os.environ),  # LocalCluster writes thread counts into it
        LocalCluster(n_workers=n_workers, **how) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client
