"""Real Dask clusters on loopback, and the ways in which they fail."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from distributed.security import Security

import bigfkc
from bigfkc import InputError, TemporaryError
from tests.support import blobs, free_ports, local_cluster, report_of, running, same_result, stored

pytestmark = pytest.mark.usefixtures("small_blocks")
OPTIONS = {"n_clusters": 4, "strategy": "online", "kernel": "linear", "sample_size": 100}
DASK = Path(sys.executable).with_name("dask")


@pytest.fixture
def source(tmp_path):
    return stored(tmp_path / "x", blobs(4000)[0])


class WhileLabelling(bigfkc.Progress):
    def __init__(self, act):
        self.act, self.phase = act, None

    def begin(self, phase, total, done=0):
        self.phase = phase

    def advance(self, steps):
        if self.phase == "labelling":
            self.phase = None
            self.act()


def test_a_killed_worker_changes_nothing(tmp_path, source):
    with local_cluster() as client:
        victim = next(iter(client.run(os.getpid).values()))
        kill = WhileLabelling(lambda: os.kill(victim, signal.SIGKILL))
        result = bigfkc.cluster(source, tmp_path / "out", scheduler=client, progress=kill, **OPTIONS)
    assert same_result(result, bigfkc.cluster(source, tmp_path / "whole", **OPTIONS))


@pytest.mark.parametrize(
    ("victim", "stop", "cause"),
    [
        ("scheduler", signal.SIGKILL, "was lost"),
        ("scheduler", signal.SIGSTOP, "was lost"),
        ("worker", 9, "no workers"),
    ],
)
def test_a_lost_cluster_leaves_a_resumable_result(tmp_path, source, victim, stop, cause):
    file = tmp_path / "scheduler.json"
    common = [
        "--scheduler-file",
        file,
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    with (
        running(DASK, "scheduler", "--port", 0, *common, stderr=subprocess.DEVNULL) as scheduler,
        running(DASK, "worker", "--no-nanny", "--nthreads", 1, *common, stderr=subprocess.DEVNULL) as worker,
    ):
        bigfkc.cluster(source, tmp_path / "whole", scheduler=file, **OPTIONS)
        fail = WhileLabelling(lambda: {"scheduler": scheduler, "worker": worker}[victim].send_signal(stop))
        with pytest.raises(TemporaryError, match=cause):
            bigfkc.cluster(
                source, tmp_path / "out", scheduler=file, patience=3, workers=1, progress=fail, **OPTIONS
            )
    resumed = bigfkc.cluster(source, tmp_path / "out", **OPTIONS)
    assert resumed.report["blocks_reused"] >= 1
    assert same_result(resumed, bigfkc.open_result(tmp_path / "whole"))


def test_an_absent_cluster_is_given_up_on(tmp_path, source, monkeypatch):
    with local_cluster(0) as client:
        for scheduler, cause in [(client, "no workers"), (tmp_path / "absent.json", "did not appear")]:
            with pytest.raises(TemporaryError, match=cause):
                bigfkc.cluster(source, tmp_path / "out", scheduler=scheduler, patience=1, **OPTIONS)
    monkeypatch.setenv("DASK_SCHEDULER_ADDRESS", f"tcp://127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(TemporaryError, match="cannot be reached"):
        bigfkc.cluster(source, tmp_path / "out", patience=1, **OPTIONS)
    assert not (tmp_path / "out").exists()


def test_an_adaptive_cluster_object_is_started(tmp_path, source):
    with local_cluster(
        0, processes=False, protocol="tcp://", memory_limit="4GiB", worker_dashboard_address="127.0.0.1:0"
    ) as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms")
        result = bigfkc.cluster(source, tmp_path / "out", scheduler=client.cluster, **OPTIONS)
    assert same_result(result, bigfkc.cluster(source, tmp_path / "whole", **OPTIONS))


def test_unfit_workers_are_named_before_work_starts(tmp_path, source):
    def misdirect(path):
        """As if that folder were on the driver's own disk."""
        from bigfkc.storage.places.location import Folder

        Folder.path = property(lambda self: Path(self.url.replace(path, f"{path}-elsewhere")))

    with local_cluster() as client:
        worker = min(client.nthreads())
        faults = [
            (lambda: misdirect(str(source)), f"{worker} cannot see {source}"),
            (lambda: misdirect(str(tmp_path / "out")), f"{worker} cannot see {tmp_path / 'out'}"),
            (lambda: setattr(sys.modules["bigfkc"], "__version__", "0.0"), f"{worker} has 0.0"),
        ]
        for fault, cause in faults:
            client.run(fault, workers=[worker])
            with pytest.raises(InputError, match=cause):
                bigfkc.cluster(source, tmp_path / "out", scheduler=client, **OPTIONS)
            assert not (tmp_path / "out").exists()


def test_a_damaged_chunk_on_a_worker_is_named(tmp_path, source, dask_client):
    (source / "c/7/0").write_bytes(b"not a chunk")
    for scheduler in (dask_client, "processes"):
        with pytest.raises(InputError, match="Chunk c/7/0") as fault:
            bigfkc.cluster(source, tmp_path / "out", scheduler=scheduler, **OPTIONS)
        assert "Traceback" not in str(fault.value)


def test_a_tls_cluster_admits_only_its_own_certificates(tmp_path, source):
    security, prefix = Security.temporary(), "DASK_DISTRIBUTED__COMM__TLS__"
    environment = dict(os.environ)
    for name, content in {
        "CA_FILE": "tls_ca_file",
        "CLIENT__CERT": "tls_client_cert",
        "CLIENT__KEY": "tls_client_key",
    }.items():
        (tmp_path / name).write_text(getattr(security, content))
        environment[prefix + name] = str(tmp_path / name)
    with local_cluster(1, security=security, protocol="tls://") as client:
        address = client.scheduler.address
        line = ["cluster", source, tmp_path / "out", "-k", 4, "--kernel", "linear", "--scheduler", address]
        assert report_of(*line, env=environment)["status"] == "complete"
        with pytest.raises(bigfkc.BigfkcError, match="tls://"):
            bigfkc.cluster(source, tmp_path / "other", scheduler=address, patience=2, **OPTIONS)
