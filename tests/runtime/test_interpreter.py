import subprocess
import sys

# Each round leaves a thread-local in a cycle, for a collection that the new frame objects set off.
PROFILING = """
import gc, sys, threading
import bigfkc.runtime.cluster

def profile():
    return sys._current_frames()

for threshold in range(1, 40):
    gc.set_threshold(1000)
    gc.collect(0)
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(threshold)
    assert threading.get_ident() in profile()
assert gc.isenabled()
"""


def test_a_collection_inside_dasks_profiler_does_not_freeze_a_worker():
    assert subprocess.run([sys.executable, "-c", PROFILING], timeout=60).returncode == 0
