import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from airflow.sdk.exceptions import AirflowNotFoundException
from asgiref.sync import sync_to_async

from taskiter_runner.sdk import lookups as module
from taskiter_runner.sdk.lookups import Lookups


def counting():
    calls = []
    return calls, lambda: calls.append(None) or [len(calls)]


def test_an_answer_is_shared_until_it_expires_or_is_forgotten(monkeypatch):
    now = [0]
    monkeypatch.setattr(module, "monotonic", lambda: now[0])
    lookups, (_, fetch) = Lookups(5), counting()
    lookups.get("key", fetch).append("changed by the asker")
    now[0] = 4.9
    assert lookups.get("key", fetch) == [1]
    now[0] = 5
    assert lookups.get("key", fetch) == [2]
    lookups.forget("key")
    assert lookups.get("key", fetch) == [3]


def test_zero_seconds_turns_the_sharing_off():
    lookups, (_, fetch) = Lookups(0), counting()
    assert [lookups.get("key", fetch) for _ in range(2)] == [[1], [2]]


def test_a_miss_is_shared_and_another_error_is_not():
    lookups, raised = Lookups(5), []

    def fail(error):
        raised.append(error)
        raise error

    for error in [AirflowNotFoundException("none"), OSError("down")] * 2:
        with pytest.raises(type(error), match=str(error)):
            lookups.get(type(error), lambda error=error: fail(error))
    assert [type(error) for error in raised] == [AirflowNotFoundException, OSError, OSError]


def test_a_write_during_a_read_is_not_hidden_by_that_read():
    lookups, reading, written = Lookups(5), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        read = thread.submit(lookups.get, "key", lambda: (reading.set(), written.wait(), "old")[-1])
        reading.wait()
        lookups.forget("key")
        written.set()
        assert read.result() == "old"
    assert lookups.get("key", lambda: "new") == "new"


def test_a_sync_asker_on_the_loop_shares_the_lookup_of_a_cancelled_async_one():
    lookups, may_answer = Lookups(5), threading.Event()

    async def fetch():
        may_answer.wait()
        return "first"

    async def ask():
        first = asyncio.create_task(lookups.aget("key", fetch))
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        may_answer.set()
        return lookups.get("key", lambda: "second")

    assert asyncio.run(ask()) == "first"


def test_a_sync_asker_on_the_thread_of_sync_to_async_does_not_block_an_async_lookup():
    lookups, is_blocking = Lookups(5), threading.Event()

    async def fetch():
        is_blocking.wait()
        return await sync_to_async(str)("first")

    async def ask():
        blocking = sync_to_async(lambda: is_blocking.set() or lookups.get("key", lambda: "second"))
        return await asyncio.wait_for(asyncio.gather(lookups.aget("key", fetch), blocking()), 30)

    assert asyncio.run(ask()) == ["first", "first"]
