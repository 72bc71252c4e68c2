import logging
import os

import numpy as np
import pytest

from bigfkc.engine import plan


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of 200 rows, so that a small input exercises waves, trees and checkpoints."""
    monkeypatch.setattr(plan, "_BLOCK_ROWS", 200)


@pytest.fixture(scope="module")
def dask_client():
    from tests.support import local_cluster

    with local_cluster() as client:
        yield client


@pytest.fixture(autouse=True)
def no_outside_scheduler(monkeypatch):
    if "DASK_SCHEDULER_ADDRESS" in os.environ:
        monkeypatch.delenv("DASK_SCHEDULER_ADDRESS")


@pytest.fixture(autouse=True)
def logging_left_as_found():
    """A command run in this process sets the log up for itself, which would reach every later test."""
    log = logging.getLogger("bigfkc")
    handlers, level, propagate = log.handlers[:], log.level, log.propagate
    yield
    log.handlers, log.propagate = handlers, propagate
    log.setLevel(level)


@pytest.fixture
def all_rows_are_new(monkeypatch):
    """Make an update learn its input, though the model was fitted on those very rows."""
    monkeypatch.setattr("bigfkc.jobs.update.flag_unseen_rows", lambda *_: None)
