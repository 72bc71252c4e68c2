"""A worker process that is stopped with half of a result in the pipe."""

import os
import signal
import time
from contextlib import closing
from multiprocessing.connection import Connection

import pytest

from bigfkc.runtime.local import Processes
from tests.support import wait_for


def cut_the_next_message(marker, then):
    send = Connection._send

    def half(connection, message):
        send(connection, message[: len(message) // 2])
        marker.touch()
        then()

    Connection._send = half


def die_once_while_answering(marker, item):
    if item == 2 and not marker.exists():
        cut_the_next_message(marker, lambda: os.kill(os.getpid(), signal.SIGKILL))
    return item * item


def stall_while_answering(folder, item):
    if item == 1:
        wait_for((folder / "heard").exists)
        cut_the_next_message(folder / "cut", lambda: time.sleep(600))


def test_the_work_of_a_worker_that_dies_while_answering_is_redone(tmp_path):
    with closing(Processes(2)) as executor:
        assert executor.map(die_once_while_answering, tmp_path / "cut", range(5)) == [0, 1, 4, 9, 16]
    assert (tmp_path / "cut").exists()


def test_a_failed_run_ends_while_a_worker_is_answering(tmp_path):
    def fail(position):
        (tmp_path / "heard").touch()
        wait_for((tmp_path / "cut").exists)
        raise KeyError(position)

    with pytest.raises(KeyError), closing(Processes(2)) as executor:
        executor.map(stall_while_answering, tmp_path, range(2), fail)
