"""Object storage, against a real S3 server on loopback: SeaweedFS, if its `weed` program is on the PATH."""

import json
import os
import shutil
import signal
import subprocess
import time
import uuid
from unittest import mock

import pytest
import zarr

import bigfkc
from bigfkc import InputError, TemporaryError
from bigfkc.storage.places import lease
from bigfkc.storage.places.location import Lock, locate
from tests.support import BIGFKC, blobs, command, free_ports, running, same_result, stored, wait_for

pytestmark = pytest.mark.skipif(
    not shutil.which("weed") and not os.environ.get("BIGFKC_REQUIRE_S3"),
    reason="S3 tests need SeaweedFS: micromamba create -p .tools -c conda-forge seaweedfs",
)
KEY, SECRET = "dummy-key", "dummy-secret"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    flags += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", f"-s3.config={folder}/s3.json"]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ALLOW_HTTP": "true",
    }
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}

    def ready():
        try:
            locate("s3://tests").put("ready", b"1")  # SeaweedFS creates a bucket at an admin's first write
        except (OSError, InputError):
            time.sleep(0.5)
            return False
        return True

    with (
        running("weed", "server", "-s3", f"-dir={folder}", *flags, stderr=subprocess.DEVNULL, cwd=folder),
        mock.patch.dict(os.environ, others | environment, clear=True),
    ):
        wait_for(ready, 90)
        yield


@pytest.fixture
def prefix(server):
    return f"s3://tests/{uuid.uuid4().hex}"


def uploaded(url, x, chunk_rows=100):
    stored(locate(url).zarr_store(read_only=False), x, chunk_rows)
    return url


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_a_bucket_gives_the_same_result_as_a_folder(tmp_path, prefix, small_blocks, scheduler):
    x, options = blobs(900)[0], {"strategy": "sp", "sample_size": 200}
    source = uploaded(f"{prefix}/x.zarr", x)
    remote = bigfkc.cluster(source, f"{prefix}/out", 4, scheduler=scheduler, **options)
    assert same_result(remote, bigfkc.cluster(stored(tmp_path / "x", x), tmp_path / "out", 4, **options))
    assert bigfkc.cluster(source, f"{prefix}/out", 4, **options).report["blocks_labelled"] == 0
    assert (bigfkc.predict(f"{prefix}/out", source, f"{prefix}/again").labels[:] == remote.labels[:]).all()
    assert bigfkc.cluster(source, f"{prefix}/out", 3, overwrite=True).memberships.shape == (900, 3)
    place = locate(f"{prefix}/out")
    assert not any(SECRET.encode() in place.get(entry.key) for entry in place.entries())
    assert Lock.NAME not in place.children()


def test_other_objects_are_left_alone_and_faults_are_named(prefix, monkeypatch):
    source = uploaded(f"{prefix}/x.zarr", blobs(200)[0])
    locate(prefix).put("theirs/notes.txt", b"keep")
    for output in ("theirs", "theirs/notes.txt"):
        with pytest.raises(InputError, match="not a bigfkc result"):
            bigfkc.cluster(source, f"{prefix}/{output}", 2, overwrite=True)
    with pytest.raises(InputError, match="absent"):
        bigfkc.cluster(f"{prefix}/absent.zarr", f"{prefix}/out", 2)
    with pytest.raises(InputError, match="no-such-bucket"):
        bigfkc.cluster("s3://no-such-bucket/x.zarr", f"{prefix}/out", 2)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    done = command("cluster", source, f"{prefix}/out", "-k", 2)
    assert (done.returncode, "credentials" in done.stderr, "hunter2" in done.stderr) == (2, True, False)


def test_a_live_lease_excludes_and_a_dead_one_is_taken_over(prefix, monkeypatch):
    monkeypatch.setattr(lease, "TERM_SECONDS", 2.0)
    with locate(prefix).locked(), pytest.raises(TemporaryError, match="in use"), locate(prefix).locked():
        pass
    frozen = lease.Lease(locate(prefix))
    frozen.acquire()
    with locate(prefix).locked() as successor:
        with pytest.raises(TemporaryError, match="taken over"):
            frozen.check()
        successor.check()


def test_a_killed_run_resumes(tmp_path, prefix, monkeypatch):
    x, out = blobs(3_000_000, features=2)[0], f"{prefix}/out"
    source = uploaded(f"{prefix}/x.zarr", x, 2**17)
    with running(*BIGFKC, "cluster", source, out, "-k", 4, "--method", "rseKFCM", "--workers", 1) as process:
        wait_for(lambda: locate(out).get("progress/blocks/0"))
        process.send_signal(signal.SIGKILL)
    assert (
        zarr.open_group(locate(out).zarr_store(read_only=True), mode="r").attrs["bigfkc"]["status"]
        == "running"
    )
    monkeypatch.setattr(lease, "TERM_SECONDS", 2.0)
    resumed = bigfkc.cluster(source, out, 4, method="rseKFCM")
    assert resumed.report["blocks_reused"] >= 1
    assert same_result(
        resumed, bigfkc.cluster(stored(tmp_path / "x", x, 2**17), tmp_path / "out", 4, method="rseKFCM")
    )
