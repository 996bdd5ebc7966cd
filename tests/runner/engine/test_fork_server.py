import threading

import pytest

from taskiter_runner.core.stop import Stop
from taskiter_runner.engine.processes.server import ForkServer
from taskiter_runner.sdk import execution


def test_no_worker_is_forked_beside_a_thread_that_may_hold_a_lock(monkeypatch):
    monkeypatch.setattr(execution, "has_own_process", lambda: True)
    monkeypatch.setattr("os.fork", lambda: pytest.fail("it forked"))
    over = threading.Event()
    thread = Stop().thread("feed", over.wait)
    try:
        with pytest.raises(RuntimeError, match=r"can't be forked beside .*taskiter-feed"):
            ForkServer.forked(print)
    finally:
        over.set()
        thread.join()
