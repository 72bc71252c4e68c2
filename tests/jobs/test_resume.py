"""A run may die at any write, and any object of a result may be damaged."""

import errno
import itertools
import shutil
import signal
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import psutil
import pytest
import zarr
from zarr.storage import LocalStore

import bigfkc
from bigfkc import InputError, TemporaryError
from bigfkc.engine import scan
from bigfkc.engine.reading import BlockRange
from bigfkc.storage.places.location import Folder
from tests.support import BIGFKC, blobs, command, report_of, running, same_result, stored, wait_for

WAYS = {
    "rse": {"strategy": "rse", "sampling": "importance"},
    "sp": {"strategy": "sp"},
    "online": {"strategy": "online"},
    "sp-medoids": {"strategy": "sp", "prototypes": "medoids"},
    "online-medoids": {"strategy": "online", "prototypes": "medoids"},
    "approx": {"strategy": "approx"},
}
QUICK = {"kernel": "linear", "m": 2, "sample_size": 60, "batch_size": 100, "params": {"starts": 1}}


class Killed(BaseException):
    pass


@contextmanager
def before_each_write(act):
    """Every change to a local result goes through one of these."""

    def preceded(method):
        def call(*arguments, **keywords):
            act()
            return method(*arguments, **keywords)

        return call

    changes = [(Folder, "put"), (Folder, "remove"), (LocalStore, "set")]
    patches = [mock.patch.object(kind, name, preceded(getattr(kind, name))) for kind, name in changes]
    with patches[0], patches[1], patches[2]:
        yield


@pytest.fixture
def source(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr(scan, "WAVE_TASKS", 1)
    monkeypatch.setattr(scan, "_SAVING_SHARE", 1e9)  # a checkpoint after every wave
    return stored(tmp_path / "x", blobs(500, clusters=3)[0])


@pytest.mark.parametrize("way", [*WAYS, "overwrite"])
def test_a_run_killed_before_any_write_resumes_to_the_same_result(tmp_path, source, way):
    out, states, copying = tmp_path / "out", [], threading.Lock()
    options = {**QUICK, "workers": 1, **WAYS.get(way, {"overwrite": True})}
    old = bigfkc.cluster(source, out, 2, **QUICK).labels[:] if way == "overwrite" else None

    def keep_what_a_kill_would_leave():
        with copying:
            state = tmp_path / f"state{len(states)}"
            # The writes after fitting are the same under every strategy, so they are tried under two.
            if way in ("sp", "overwrite") or not (out / "model").exists():
                try:
                    states.append(shutil.copytree(out, state))
                except shutil.Error:  # Zarr renamed a partial file under us, which a kill could also show
                    states.append(state)

    with before_each_write(keep_what_a_kill_would_leave):
        whole = bigfkc.cluster(source, out, 3, **options)
    assert len(states) > 5
    for state in states:
        try:
            assert np.array_equal(bigfkc.open_result(state).labels[:], old)
        except InputError as fault:
            assert "unfinished" in str(fault) or "no bigfkc result" in str(fault)
        assert same_result(bigfkc.cluster(source, state, 3, **options), whole), state


@pytest.mark.parametrize("way", WAYS)
def test_a_resumed_run_reads_almost_nothing_twice(tmp_path, source, monkeypatch, way):
    options, read, reads = {**QUICK, "workers": 1, **WAYS[way]}, BlockRange.read, []

    def counted(block_range, index, box=None):
        reads.append(index)
        if len(reads) == fatal:
            raise Killed
        return read(block_range, index, box)

    monkeypatch.setattr(BlockRange, "read", counted)
    fatal = None
    bigfkc.cluster(source, tmp_path / "whole", 3, **options)
    needed = len(reads)
    for fatal in range(1, needed + 1):
        reads.clear()
        with pytest.raises(Killed):
            bigfkc.cluster(source, tmp_path / f"o{fatal}", 3, **options)
        bigfkc.cluster(source, tmp_path / f"o{fatal}", 3, **options)
        assert len(reads) <= needed + 3


@pytest.mark.parametrize("damage", ["flip", "empty", "remove"])
@pytest.mark.parametrize(
    ("victim", "redone"),
    [
        ("labels/c/2", 1),
        ("memberships/c/0/0", 1),
        ("memberships/c/2/0", 1),
        ("progress/blocks/1", 1),
        ("labels/zarr.json", 3),
        ("model/value.summary.points/c/0/0", 3),
        ("statistics/value.sizes/c/0", 0),
    ],
)
def test_damage_is_found_and_only_that_is_redone(tmp_path, source, damage, victim, redone):
    whole = bigfkc.cluster(source, tmp_path / "whole", 3, **QUICK)
    path = shutil.copytree(tmp_path / "whole", tmp_path / "out") / victim
    content = bytearray(path.read_bytes())
    content[len(content) // 8] ^= 0xFF
    path.unlink() if damage == "remove" else path.write_bytes(content if damage == "flip" else b"")
    mended = bigfkc.cluster(source, tmp_path / "out", 3, **QUICK)
    assert mended.report["blocks_labelled"] == redone
    assert same_result(mended, whole)
    assert mended.statistics.sizes.sum() == 500


def test_passing_faults_are_retried(tmp_path, source, monkeypatch):
    whole, writes = bigfkc.cluster(source, tmp_path / "whole", 3, **QUICK), itertools.count()
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    for fatal in range(0, 75, 4):
        writes = itertools.count()

        def flaky(writes=writes, fatal=fatal):
            if next(writes) == fatal:
                raise OSError(errno.EIO, "Input/output error")

        with before_each_write(flaky):
            assert same_result(bigfkc.cluster(source, tmp_path / f"o{fatal}", 3, **QUICK), whole)


def test_a_write_that_lands_after_its_place_was_cleared_is_cleared_again(tmp_path, source, monkeypatch):
    whole, remove = bigfkc.cluster(source, tmp_path / "whole", 3, **QUICK), Folder.remove
    late = [tmp_path / "out/statistics", tmp_path / "out/model"]

    def remove_then_land(place):
        remove(place)
        if late and str(place) == str(late[-1]):
            zarr.create_group(late.pop())

    monkeypatch.setattr(Folder, "remove", remove_then_land)
    assert same_result(bigfkc.cluster(source, tmp_path / "out", 3, **QUICK), whole)
    assert not late


def test_a_full_disk_is_named_and_the_run_resumes(tmp_path, source):
    def full():
        if (tmp_path / "out/progress/blocks/0").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with before_each_write(full), pytest.raises(TemporaryError, match="disk is full"):
        bigfkc.cluster(source, tmp_path / "out", 3, **QUICK)
    assert bigfkc.cluster(source, tmp_path / "out", 3, **QUICK).report["blocks_reused"] >= 1


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    source = stored(folder / "x", blobs(4_000_000, features=2)[0], 2**17)
    arguments = ["-k", 4, "--strategy", "sp", "--kernel", "rbf", "--sample-size", 500, "--workers", 1]
    report_of("cluster", source, folder / "whole", *arguments)
    return source, arguments, bigfkc.open_result(folder / "whole")


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda s: s.name)
def test_a_real_signal_leaves_a_resumable_result(tmp_path, long_run, stop):
    source, arguments, whole = long_run
    line = ["cluster", source, tmp_path / "out", *arguments]
    with running(*BIGFKC, *line) as process:
        wait_for((tmp_path / "out/progress/blocks/0").exists)
        process.send_signal(signal.SIGSTOP)
        second = command(*line)
        process.send_signal(stop)
        process.send_signal(signal.SIGCONT)
        assert process.wait(30) == (-9 if stop == signal.SIGKILL else 75)
        assert "Traceback" not in process.stderr.read()
    assert (second.returncode, "in use" in second.stderr) == (75, True)
    assert zarr.open_group(tmp_path / "out", mode="r").attrs["bigfkc"]["status"] == "running"
    assert report_of(*line)["blocks_reused"] >= 1
    assert same_result(bigfkc.open_result(tmp_path / "out"), whole)


@pytest.mark.parametrize("victim", ["worker", "driver"])
def test_worker_processes_are_replaced_and_never_orphaned(tmp_path, long_run, victim):
    source, arguments, whole = long_run
    with running(
        *BIGFKC, "cluster", source, tmp_path / "out", *arguments, "--scheduler", "processes"
    ) as process:
        wait_for((tmp_path / "out/progress/blocks/0").exists)
        (worker,) = [
            p for p in psutil.Process(process.pid).children() if "spawn_main" in " ".join(p.cmdline())
        ]
        if victim == "driver":
            process.kill()
            wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 30)
        else:
            worker.kill()
            assert process.wait(120) == 0
            assert same_result(bigfkc.open_result(tmp_path / "out"), whole)
