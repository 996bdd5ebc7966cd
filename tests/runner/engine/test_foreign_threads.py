import subprocess
import sys
from types import SimpleNamespace

import pytest

from taskiter_runner.engine.processes import foreign_threads
from taskiter_runner.task import workers

SCRIPT = """
import _thread, os, runpy, sys, threading
if os.fork():  # As a task's process is.
    sys.exit(os.wait()[1])
found = runpy.run_path(sys.argv[1])  # Importing the package would take longer.
found["native"].__globals__["_SECONDS_TO_END"] = 30
import numpy, polars
numpy.ones((300, 300)) @ numpy.ones((300, 300))
print(len(found["native"]() | found["of_python"]()))
has_begun = threading.Event()
_thread.start_new_thread(lambda: has_begun.set() or threading.Event().wait(), ())
has_begun.wait()
print(len(found["native"]()), len(found["of_python"]()))
polars.DataFrame({"k": [1, 2, 1]}).group_by("k").len()
print(bool(found["native"]()))
"""


def test_numpy_and_an_import_of_polars_leave_a_fork_safe_and_a_query_does_not():
    command = [sys.executable, "-P", "-c", SCRIPT, foreign_threads.__file__]
    output = subprocess.check_output(command, env={"OPENBLAS_NUM_THREADS": "2"}, text=True, timeout=120)
    assert output.split() == ["0", "0", "1", "True"]


def test_in_the_callers_process_workers_are_refused_beside_a_librarys_threads(monkeypatch):
    monkeypatch.setattr(foreign_threads, "native", lambda: {"polars-0"})
    steps = SimpleNamespace(builder=SimpleNamespace(parent=SimpleNamespace(name="work")), in_processes={})
    with pytest.raises(RuntimeError, match=r'under dag.test\(\).*polars-0.*run_in="thread"'):
        workers.start_pool(steps)
