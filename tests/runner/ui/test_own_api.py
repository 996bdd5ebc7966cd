"""The way from the tab's routes to Airflow's, against an application that stands in for Airflow's."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from taskiter_runner.report.rest import RestError
from taskiter_runner.ui import own_api

INSTANCE = {"dag_id": "d", "dag_run_id": "r", "task_id": "t", "map_index": -1}


@pytest.fixture
def ask(monkeypatch):
    def ask(app, work):
        async def as_a_user():
            async with own_api.rest_as(None) as rest:
                return await work(rest)

        monkeypatch.setitem(sys.modules, "airflow.api_fastapi.main", SimpleNamespace(app=app))
        monkeypatch.setattr(own_api, "get_auth_manager", lambda: SimpleNamespace(generate_jwt=str))
        with ThreadPoolExecutor(1) as thread:  # Playwright has a loop on this one.
            return thread.submit(asyncio.run, as_a_user()).result()

    return ask


def test_an_endless_log_is_made_only_as_fast_as_it_is_read_and_ends_with_its_reader(ask):
    sent, ended = [], asyncio.Event()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        try:
            while True:
                sent.append(await send({"type": "http.response.body", "body": b"line\n", "more_body": True}))
        finally:
            ended.set()

    async def read_some(rest):
        log = rest.log(INSTANCE, 1)
        lines = [await anext(log) for _ in range(100)]
        await log.aclose()
        await ended.wait()
        return lines

    assert ask(app, read_some) == [b"line"] * 100
    assert len(sent) < 105


def test_an_application_that_fails_without_an_answer_is_an_error(ask):
    async def app(scope, receive, send):
        raise RuntimeError

    with pytest.raises(RestError, match="answered 500"):
        ask(app, lambda rest: rest.request("GET", "/version", {}))
