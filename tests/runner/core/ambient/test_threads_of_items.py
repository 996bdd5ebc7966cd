"""Whose context a thread, a timer or a pool's job has."""

import asyncio
import multiprocessing
import queue
import sys
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
from airflow.sdk import get_current_context, task
from airflow.sdk.exceptions import AirflowTaskTimeout

from taskiter_runner import ItemPolicy, resource, source
from taskiter_runner.testing import run_task

FORK = multiprocessing.get_context("fork")
JOBS = None


def index(*_):
    try:
        return get_current_context()["ti"].map_index
    except RuntimeError as error:
        assert "can't tell which item" in str(error)
        return "raises"


def results(function, concurrency=2, **partial):
    """Items that run side by side meet before and after, so that each one's threads are alive for the other."""
    together = threading.Barrier(concurrency, timeout=20)

    @task(task_concurrency=concurrency)
    def work(x, given=None):
        together.wait()
        found = function() if given is None else function(given)
        together.wait()
        return found

    return list(run_task(work.partial(**partial), {"x": [0, 1]}).result)


def in_thread(make):
    found = Future()
    make(lambda: found.set_result(index())).start()
    return found.result(20)


def in_executor(make):
    with make() as executor:
        return executor.submit(index).result()


def in_pool(make):
    with make(1) as pool:
        return pool.apply(index)


def through_own_queue():
    jobs, found = queue.Queue(), Future()
    threading.Thread(target=lambda: jobs.get().set_result(index())).start()
    jobs.put(found)
    return found.result(20)


OWN = {
    "thread": lambda: in_thread(lambda run: threading.Thread(target=run)),
    "timer": lambda: in_thread(lambda run: threading.Timer(0, run)),
    "executor": lambda: in_executor(ThreadPoolExecutor),
    "thread pool": lambda: in_pool(ThreadPool),
    "thread of a job": lambda: ThreadPoolExecutor(1).submit(OWN["thread"]).result(),
    "queue": through_own_queue,
    "process executor": lambda: in_executor(lambda: ProcessPoolExecutor(1, FORK)),
    "process pool": lambda: in_pool(FORK.Pool),
}


@pytest.mark.parametrize("kind", OWN)
def test_what_an_item_starts_has_its_context(kind):
    assert results(OWN[kind], concurrency=1 if "process" in kind else 2) == [0, 1]


def test_a_shared_executors_jobs_and_callbacks_have_their_submitters_context():
    def submit():
        go, called_back = threading.Event(), Future()
        job = shared.submit(lambda: go.wait(20) and index())
        job.add_done_callback(lambda _: called_back.set_result(index()))
        go.set()
        return [job.result(), called_back.result(20)]

    with ThreadPoolExecutor(1) as shared:
        assert results(submit) == [[0, 0], [1, 1]]


def test_a_resources_thread_pool_has_the_submitters_context():
    @resource
    def pool():
        with ThreadPool(1) as made:
            yield made

    def use(shared):
        called_back = Future()
        shared.apply_async(int, (), {}, lambda _: called_back.set_result(index()))
        return [shared.apply(index), *shared.map(index, [1]), *shared.imap(index, [1]), called_back.result(20)]

    assert results(use, given=pool()) == [[0] * 4, [1] * 4]


def test_an_async_item_passes_its_context_to_a_shared_executor():
    @task
    async def work(x):
        return await asyncio.get_running_loop().run_in_executor(shared, index)

    with ThreadPoolExecutor(1) as shared:
        assert run_task(work, {"x": [0, 1]}).result == [0, 1]


def test_a_shared_process_pool_does_not_have_the_context_of_the_item_that_forked_it():
    with ProcessPoolExecutor(1, FORK) as shared:
        assert results(lambda: shared.submit(index).result(), concurrency=1) == [0, "raises"]


def serve():
    while (job := JOBS.get()) is not None:
        job.set_result(index())


def ask():
    JOBS.put(job := Future())
    return job.result(20)


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_a_thread_that_one_item_starts_and_another_feeds_raises(kind, monkeypatch):
    monkeypatch.setitem(globals(), "JOBS", kind())

    def start_or_feed():
        return threading.Thread(target=serve).start() if index() == 0 else ask()

    try:
        assert results(start_or_feed) == [None, "raises"]
    finally:
        JOBS.put(None)


def test_a_thread_that_outlives_its_item_raises():
    go, found = threading.Event(), Future()

    def start_or_wake():
        if index() == 0:
            return threading.Thread(target=lambda: go.wait(20) and found.set_result(index())).start()
        go.set()
        return found.result(20)

    assert results(start_or_wake, concurrency=1) == [None, "raises"]


def test_a_resources_thread_never_has_the_tasks_context(monkeypatch):
    monkeypatch.setitem(globals(), "JOBS", queue.Queue())

    @resource
    def server():
        threading.Thread(target=serve).start()
        yield "running"
        JOBS.put(None)

    assert results(lambda _: ask(), given=server()) == ["raises", "raises"]


def test_a_connection_that_a_sibling_has_put_back_does_not_make_a_thread_shared():
    connections = queue.LifoQueue()

    def use():
        connections.put("connection")
        return ThreadPoolExecutor(1).submit(lambda: connections.get() and index()).result()

    assert results(use, concurrency=1) == [0, 1]


def test_a_sources_threads_have_the_tasks_context():
    @source
    def found():
        yield OWN["thread"]()
        yield OWN["executor"]()

    assert run_task(task(lambda x: x, task_id="same"), {"x": found()}).result == [-1, -1]


def test_a_client_that_a_sibling_has_returned_to_a_queue_does_not_make_a_thread_shared():
    (clients := queue.Queue()).put("client")

    def borrow():
        clients.put(clients.get())
        return index()

    assert results(lambda: ThreadPoolExecutor(1).submit(borrow).result(), concurrency=1) == [0, 1]


def serve_a_list():
    while not JOBS:
        time.sleep(0.002)
    JOBS.pop().set_result(index())


def test_a_thread_that_another_item_feeds_through_a_list_raises(monkeypatch):
    monkeypatch.setitem(globals(), "JOBS", [])

    def start_or_feed():
        if index() == 0:
            return threading.Thread(target=serve_a_list).start()
        JOBS.append(job := Future())
        return job.result(20)

    assert results(start_or_feed) == [None, "raises"]


@pytest.mark.parametrize("width", [1, 2])
def test_an_asyncio_task_that_one_item_starts_and_another_feeds_raises(width):
    jobs, go, done, servers = asyncio.Queue(), asyncio.Event(), asyncio.Event(), []

    async def serve():
        await (jobs.get() if width == 2 else go.wait())
        done.set()
        return index()

    @task(task_concurrency=width)
    async def work(x):
        if x == 0:
            servers.append(asyncio.create_task(serve()))
            return [await done.wait() if width == 2 else True, index()]
        await jobs.put(go.set())
        await done.wait()
        return [await servers[0], index()]

    assert run_task(work, {"x": [0, 1]}).result == [[True, 0], ["raises", 1]]


@pytest.mark.parametrize("kind", ["queue", "semaphore"])
def test_a_timeout_reaches_an_item_that_waits_for_a_queue_or_a_semaphore(kind):
    raised = Future()

    @task(item_policy=ItemPolicy(timeout=0.2))
    def work(x):
        try:
            queue.Queue().get(timeout=5) if kind == "queue" else threading.Semaphore(0).acquire(timeout=5)
        finally:
            raised.set_result(sys.exception())

    run_task(work, {"x": [1]})
    assert isinstance(raised.result(20), AirflowTaskTimeout)


def test_a_timeout_ends_the_jobs_that_the_item_has_submitted():
    sent, jobs = [], []

    def send(part):
        threading.Event().wait(3 if part == 0 else 0)
        sent.append(part)

    @task(item_policy=ItemPolicy(timeout=0.5))
    def work(x):
        jobs.extend(shared.submit(send, part) for part in range(2))
        jobs[0].result()

    with ThreadPoolExecutor(1) as shared:
        assert run_task(work, {"x": [1]}).state == "failed"
        assert shared.submit(int).result() == 0
    assert len(jobs) == 2 and not sent
