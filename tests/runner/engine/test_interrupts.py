import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from taskiter_runner.engine.interrupts import interrupt

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"


class Connection:
    cursor = commit = None
    cancels = 0

    def cancel(self):
        self.cancels += 1


def blocked_in(pool, function, *args):
    """Return the job and its thread, once that is inside the function."""
    threads = []
    job = pool.submit(lambda: threads.append(threading.get_ident()) or function(*args))
    while not (threads and sys._current_frames()[threads[0]].f_code is function.__code__):
        pass
    return job, threads[0]


def hold(connection, lock):
    with lock:
        pass


def test_a_query_is_found_through_its_cursor_and_ended():
    def query(cursor):
        cursor.execute(ENDLESS)

    with ThreadPoolExecutor() as pool:
        job, thread = blocked_in(pool, query, sqlite3.connect(":memory:", check_same_thread=False).cursor())
        while not job.done():  # SQLite ignores an interrupt that comes before the statement has begun.
            interrupt(thread, lambda: True)
        assert "interrupted" in str(job.exception())


@pytest.mark.parametrize(("holders", "is_wanted", "cancels"), [(1, True, 1), (2, True, 0), (1, False, 0)])
def test_a_connection_that_another_thread_uses_or_that_has_moved_on_is_left_alone(holders, is_wanted, cancels):
    connections, lock = [Connection()], threading.Lock()
    with ThreadPoolExecutor() as pool, lock:
        threads = [blocked_in(pool, hold, connections[0], lock)[1] for _ in range(holders)]
        interrupt(threads[0], lambda: is_wanted)
    assert connections[0].cancels == cancels
