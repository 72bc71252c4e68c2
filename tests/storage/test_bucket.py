"""Object storage, against a real S3 server on loopback: SeaweedFS, if its `weed` program is on the PATH."""

import io
import json
import os
import shutil
import signal
import subprocess
import time
import urllib.request
import uuid
from unittest import mock

import deltalake
import obstore.store
import pandas as pd
import pytest
import zarr

import bigfkc
from bigfkc import InputError, TemporaryError
from bigfkc.storage.places import bucket
from bigfkc.storage.places.location import Lock, expand_pattern, locate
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
    anyone = {"name": "anonymous", "actions": ["Read:public", "List:public", "Write:public"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user, anyone]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    flags += ["-volume.max=40"]  # each bucket takes seven
    flags += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", f"-s3.config={folder}/s3.json"]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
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


def test_a_result_in_a_bucket_follows_an_array_and_a_table_there(prefix, small_blocks):
    x = blobs(900)[0]
    frame = pd.DataFrame(x).add_prefix("x")
    array, table = uploaded(f"{prefix}/x.zarr", x[:450]), locate(f"{prefix}/events")
    table.put("b.parquet", frame[:450].to_parquet())
    results = [bigfkc.cluster(source, f"{prefix}/out{i}", 4) for i, source in enumerate([array, table.url])]
    zarr.open_array(locate(array).zarr_store(read_only=False), mode="r+").append(x[450:])
    table.put("a.parquet", frame[450:].to_parquet(index=False))
    for result, learn in zip(results, (False, True), strict=True):
        grown = bigfkc.append(result.path, learn=learn)
        assert (grown.labels[:] == grown.predict(x)["labels"]).all()
        assert bigfkc.append(result.path).report["rows_added"] == 0
        assert not [e.key for e in locate(result.path).entries() if e.key.startswith((Lock.NAME, "work"))]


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
    monkeypatch.setattr(bucket, "TERM_SECONDS", 2.0)
    with locate(prefix).locked(), pytest.raises(TemporaryError, match="in use"), locate(prefix).locked():
        pass
    frozen = bucket.Lease(locate(prefix))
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
    monkeypatch.setattr(bucket, "TERM_SECONDS", 2.0)
    resumed = bigfkc.cluster(source, out, 4, method="rseKFCM")
    assert resumed.report["blocks_reused"] >= 1
    assert same_result(
        resumed, bigfkc.cluster(stored(tmp_path / "x", x, 2**17), tmp_path / "out", 4, method="rseKFCM")
    )


@pytest.fixture
def public(server):
    locate("s3://public").put("ready", b"1")
    return f"s3://public/{uuid.uuid4().hex}"


def mark_folder(url):
    """As a console's "Create folder" does. obstore cannot write a key that ends in a slash."""
    address = f"{os.environ['AWS_ENDPOINT_URL']}/{url.removeprefix('s3://')}/"
    urllib.request.urlopen(urllib.request.Request(address, b"", method="PUT"), timeout=10).close()


def test_a_partitioned_table_is_read_as_from_a_folder_through_one_client(tmp_path, public):
    table = pd.DataFrame(blobs(600)[0], columns=list("abcd"))
    parts = ["at=2024-01-01 00%3A00/p-0", "at=S%C3%A3o/p-1", "at=é #1+[x]/p-2", "top", "_temporary/0/p", ".p"]
    for number, part in enumerate(parts):
        for root in (public, tmp_path):
            locate(root).put(
                f"t/{part}.parquet", table[100 * number : 100 * number + 100].to_parquet(index=False)
            )
    mark_folder(f"{public}/t")
    bucket._client.cache_clear()
    with mock.patch.object(obstore.store, "from_url", wraps=obstore.store.from_url) as opened:
        for number, (pattern, rows) in enumerate([("t/**/*.parquet", 400), ("t/*.parquet", 100)]):
            results = [
                bigfkc.cluster(f"{root}/{pattern}", f"{root}/out-{number}", 4, kernel="linear")
                for root in (public, tmp_path)
            ]
            assert results[0].report["rows"] == rows
            assert same_result(*results)
    assert opened.call_count == 1
    for pattern in ("t/*/p-?.parquet", "t/_temporary/*/*", "t/**", "*/at=S*/*", "t/.*"):
        keys = [
            {str(f).removeprefix(str(root)) for f in expand_pattern(locate(f"{root}/{pattern}"))}
            for root in (public, tmp_path)
        ]
        assert keys[0] == keys[1] != set()


def test_folder_markers_are_not_data(public):
    source = uploaded(f"{public}/a%20b.zarr", blobs(300)[0])
    before = set(locate(source).entries())
    for folder in ("", "/c", "/c/1", "/c/7"):
        mark_folder(source.replace("%", "%25") + folder)
    locate(source).put("c_$folder$", b"")
    mark_folder(f"{public}/out")
    assert set(locate(source).entries()) == before
    assert bigfkc.cluster(source, f"{public}/out", 4, kernel="linear").report["warnings"] == []
    locate(source).put("c/1/0", b"")
    with pytest.raises(InputError, match=r"c/1/0 .* is empty"):
        bigfkc.cluster(source, f"{public}/other", 4, kernel="linear")


def test_a_long_listing_is_split_and_loses_nothing(prefix, monkeypatch):
    monkeypatch.setattr(bucket, "_PAGE_KEYS", 3)
    keys = sorted([*(f"c/{number}/0" for number in range(120)), "a", "c/x", "zarr.json"])
    for key in keys:
        locate(prefix).put(key, b"1")
    listings = locate(prefix).split_listing(100)
    assert len(listings) > 50
    assert sorted(entry.key for listing in listings for entry in listing()) == keys
    assert sorted(entry.key for entry in locate(prefix).entries()) == keys


def test_without_keys_a_public_bucket_opens_and_a_private_one_is_refused(
    tmp_path, prefix, public, monkeypatch
):
    x = blobs(300)[0]
    open_to_all, private = uploaded(f"{public}/x.zarr", x), uploaded(f"{prefix}/x.zarr", x)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    real = obstore.store.from_url

    def with_an_identity(url, **how):
        """Keys stand in for the machine's role, so that no metadata service is ever asked."""
        keys = {} if how.get("skip_signature") else {"access_key_id": KEY, "secret_access_key": SECRET}
        return real(url, **how, **keys)

    with mock.patch.object(obstore.store, "from_url", side_effect=with_an_identity) as opened:
        first = bigfkc.cluster(open_to_all, tmp_path / "public", 4, kernel="linear")
        with pytest.raises(InputError, match="credentials"):
            bigfkc.cluster(private, tmp_path / "private", 4, kernel="linear")
        assert all(call.kwargs["skip_signature"] for call in opened.call_args_list)
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        assert zarr.open_array(locate(private).zarr_store(read_only=True), mode="r").shape == x.shape
        assert same_result(bigfkc.cluster(private, f"{prefix}/out", 4, kernel="linear"), first)


@pytest.mark.parametrize("keys", [True, False])
def test_a_delta_table_in_a_bucket_is_its_current_rows(tmp_path, public, monkeypatch, keys):
    table = pd.DataFrame(blobs(300)[0], columns=list("abcd")).assign(part=["x y", "z/%"] * 150, id=range(300))
    deltalake.write_deltalake(tmp_path / "t", table, partition_by="part")
    deltalake.DeltaTable(tmp_path / "t").delete("id < 100")
    for entry in locate(tmp_path / "t").entries():
        locate(public).put(entry.key, (tmp_path / "t" / entry.key).read_bytes())
    for name in ("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):  # never the machine's own
        monkeypatch.setenv(name, os.environ["AWS_ENDPOINT_URL"])
    for name in () if keys else ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    remote = bigfkc.cluster(public, tmp_path / "remote", 4, kernel="linear")
    assert remote.report["rows"] == 200
    assert same_result(remote, bigfkc.cluster(tmp_path / "t", tmp_path / "local", 4, kernel="linear"))


def test_a_corpus_is_cleaned_and_written_back_in_a_bucket(prefix, small_blocks):
    source = uploaded(f"{prefix}/x.zarr", blobs(300)[0].repeat(2, axis=0))
    clean = bigfkc.dedupe(bigfkc.cluster(source, f"{prefix}/fit", 4), f"{prefix}/clean")
    for column in ("label_2", "label"):
        bigfkc.export(clean, f"{prefix}/back", partition_by=column, without="duplicates")
    folder = locate(f"{prefix}/back")
    keys = [entry.key for entry in folder.entries() if entry.key.endswith(".parquet")]
    assert sorted(key.partition("/")[0] for key in keys) == [f"label={j}" for j in range(4)]
    assert sum(len(pd.read_parquet(io.BytesIO(folder.get(key)))) for key in keys) == 300
