import importlib
import sys

import pytest
from numba.core import config

from bigfkc.numerics import lanes

LOOP = """
from bigfkc.numerics.lanes import compiled
from cached_helper import FACTOR, shifted

@compiled
def loop(x):
    return FACTOR * shifted(x)
"""
HELPER = """
from bigfkc.numerics.lanes import inlined

FACTOR, STEP = {factor}, {step}

@inlined
def shifted(x):
    return x {sign} STEP
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Import the two modules afresh, as a new process would. Give loop(10), and whether it was cached."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cached_loop.py").write_text(LOOP)

    def fresh(factor=2, step=1, sign="+"):
        (tmp_path / "cached_helper.py").write_text(HELPER.format(factor=factor, step=step, sign=sign))
        importlib.invalidate_caches()
        loop = importlib.import_module("cached_loop").loop
        answer = loop(10), bool(loop.stats.cache_hits)
        del sys.modules["cached_loop"], sys.modules["cached_helper"]
        return answer

    assert fresh() == (22, False)
    return fresh


def test_a_change_in_another_module_compiles_again(run):
    assert run() == (22, True)
    assert run(factor=3) == (33, False)
    assert run(factor=3, step=2) == (36, False)
    assert run(factor=3, step=2, sign="-") == (24, False)


def test_each_width_keeps_its_own_code_until_the_intrinsics_change(run, monkeypatch):
    with monkeypatch.context() as other_host:
        other_host.setattr(lanes, "WIDTH", 2 * lanes.WIDTH)
        assert run() == (22, False)
    assert run() == (22, True)
    monkeypatch.setattr(lanes, "_SOURCE", lanes._SOURCE + b"\n")
    assert run() == (22, False)


def test_a_damaged_file_is_compiled_again_and_mended(run, tmp_path):
    (path,) = (tmp_path / "cache").rglob("*.nbc")
    whole = path.read_bytes()
    for damaged in (b"", whole[:-99], whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]):
        path.write_bytes(damaged)
        assert run() == (22, False)
    assert run() == (22, True)


def test_code_that_cannot_be_saved_still_runs(run, tmp_path):
    (path,) = (tmp_path / "cache").rglob("*.nbc")
    path.unlink()
    path.mkdir()
    assert run() == (22, False)
    assert list(path.parent.iterdir()) == [path]
